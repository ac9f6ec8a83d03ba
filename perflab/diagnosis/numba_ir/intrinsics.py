"""Facts about arrays as they lie in memory, for the checks and the probes that are added to a user's function."""

from itertools import combinations
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np import arrayobj


def _axes(builder: ir.IRBuilder, array: Any) -> tuple[list[ir.Value], list[ir.Value]]:
    return cgutils.unpack_tuple(builder, array.shape), cgutils.unpack_tuple(builder, array.strides)


def _bounds(context: Any, builder: ir.IRBuilder, kind: types.Array, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    array = context.make_array(kind)(context, builder, value)
    return arrayobj.get_array_memory_extents(context, builder, kind, array, *_axes(builder, array), array.data)


@intrinsic
def bounds_of(_: object, array: types.Array) -> Any:
    """The address of its first byte, and the one after its last."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return context.make_tuple(builder, signature.return_type, _bounds(context, builder, array, values[0]))

    return types.UniTuple(types.intp, 2)(array), emit


@intrinsic
def are_apart(_: object, first: types.Array, second: types.Array) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        ends = *_bounds(context, builder, first, values[0]), *_bounds(context, builder, second, values[1])
        return builder.not_(arrayobj.extents_may_overlap(context, builder, *ends))

    return types.boolean(first, second), emit


@intrinsic
def has_distinct_elements(_: object, kind: types.Array) -> Any:
    """That is so if, of any two axes, one lies wholly within a step of the other."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        holds, array = cgutils.true_bit, context.make_array(kind)(context, builder, values[0])
        if kind.is_contig:
            return holds
        # An element's own bytes are one more axis.
        axes = [(array.itemsize.type(1), array.itemsize)]
        for length, stride in zip(*_axes(builder, array), strict=True):
            step = builder.select(cgutils.is_neg_int(builder, stride), builder.neg(stride), stride)
            holds = builder.and_(holds, cgutils.is_not_null(builder, step))
            axes.append((step, builder.mul(step, length)))
        for (step, span), (other_step, other_span) in combinations(axes, 2):
            fits = builder.icmp_signed("<=", span, other_step), builder.icmp_signed("<=", other_span, step)
            holds = builder.and_(holds, builder.or_(*fits))
        return holds

    return types.boolean(kind), emit


@intrinsic
def owner_of(_: object, kind: types.Array) -> Any:
    """A number that an array shares with its views. It is 0 for a constant."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(context.make_array(kind)(context, builder, values[0]).meminfo, cgutils.intp_t)

    return types.intp(kind), emit


@intrinsic
def address_of(_: object, kind: types.Array, index: types.Type) -> Any:
    """That of one element."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        array, is_tuple = context.make_array(kind)(context, builder, values[0]), isinstance(index, types.BaseTuple)
        kinds, indices = (list(index), cgutils.unpack_tuple(builder, values[1])) if is_tuple else ([index], values[1:])
        return builder.ptrtoint(
            arrayobj.basic_indexing(context, builder, kind, array, kinds, indices)[0], cgutils.intp_t
        )

    return types.intp(kind, index), emit


@intrinsic
def keep_alive(_: object, kind: types.Type) -> Any:
    """Does nothing, but Numba takes it to read its argument."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return context.get_dummy_value()

    return types.none(kind), emit


@intrinsic
def integers_at(_: object, address: types.Integer) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], ir.IntType(64).as_pointer())

    return types.CPointer(types.int64)(types.intp), emit
