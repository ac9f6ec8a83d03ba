"""Vector loads, stores and shuffles for compiled code. Offsets and steps count elements.

A vector is as wide as the pointer it came through. `count` makes only the first `count` lanes active:
the others read as zero and touch no memory. No address needs to be aligned.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from perflab.backends.cpu import operators  # noqa: F401  (gives vectors their operators)
from perflab.backends.cpu.host import has_feature
from perflab.backends.cpu.types import I32, I64, Emitter, PointerType, primitive, suffix

_VOID = ir.VoidType()


def _mask(e: Emitter, count: ir.Value, lanes: int) -> ir.Value:
    clamped = e.call("llvm.smax.i64", I64, e.call("llvm.smin.i64", I64, count, I64(lanes)), I64(0))
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return e.builder.icmp_signed("<", numbers, e.splat(e.builder.trunc(clamped, I32), lanes))


def _address(e: Emitter, pointer: ir.Value, offset: ir.Value, lanes: int) -> ir.Value:
    stored = ir.VectorType(pointer.type.pointee, lanes)
    return e.builder.bitcast(e.builder.gep(pointer, [offset]), stored.as_pointer())


def _widened(e: Emitter, value: ir.Value) -> ir.Value:
    return e.convert(value, e.types[0].vector.llvm.element)


def read_lanes(e: Emitter, pointer: ir.Value, offset: ir.Value, lanes: int, count: ir.Value | None) -> ir.Value:
    address = _address(e, pointer, offset, lanes)
    if count is None:
        return _widened(e, e.builder.load(address, align=1))
    stored = address.type.pointee
    name = f"llvm.masked.load.{suffix(stored)}.p0"
    return _widened(e, e.call(name, stored, address, I32(1), _mask(e, count, lanes), stored(None)))


def write_lanes(e: Emitter, pointer: ir.Value, offset: ir.Value, value: ir.Value, count: ir.Value | None) -> None:
    lanes = value.type.count
    address, value = _address(e, pointer, offset, lanes), e.convert(value, pointer.type.pointee)
    if count is None:
        e.builder.store(value, address, align=1)
        return

    def masked() -> None:
        name = f"llvm.masked.store.{suffix(value.type)}.p0"
        e.call(name, _VOID, value, address, I32(1), _mask(e, count, lanes))

    if has_feature("avx512f"):
        masked()
        return
    # Without mask registers a masked store is many times slower than a plain one.
    with e.builder.if_else(e.builder.icmp_signed(">=", count, I64(lanes))) as (whole, partial):
        with whole:
            e.builder.store(value, address, align=1)
        with partial:
            masked()


def _loaded(pointer: PointerType, offset: Any, count: Any = None) -> Any:
    return pointer.vector


@primitive(_loaded)
def load(e: Emitter, pointer: ir.Value, offset: ir.Value, count: ir.Value | None = None) -> ir.Value:
    return read_lanes(e, pointer, offset, e.result.lanes, count)


@primitive(lambda pointer, offset, value, count=None: types.none)
def store(e: Emitter, pointer: ir.Value, offset: ir.Value, value: ir.Value, count: Any = None) -> None:
    write_lanes(e, pointer, offset, value, count)


@primitive(lambda pointer, offset: types.none)
def prefetch(e: Emitter, pointer: ir.Value, offset: ir.Value) -> None:
    """Into the second cache, for reading. Any address will do."""
    address = e.builder.bitcast(e.builder.gep(pointer, [offset]), ir.IntType(8).as_pointer())
    e.call("llvm.prefetch.p0", _VOID, address, I32(0), I32(2), I32(1))


@primitive(lambda value, low, high: value)
def clamp(e: Emitter, value: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """A NaN passes through. Spelt so, each bound takes one instruction."""
    raised = e.builder.select(e.builder.fcmp_ordered(">", low, value), low, value)
    return e.builder.select(e.builder.fcmp_ordered("<", high, raised), high, raised)


@primitive(lambda p, step, n: types.UniTuple(p.vector, n.literal_value) if isinstance(n, types.Literal) else None)
def load_each(e: Emitter, pointer: ir.Value, step: ir.Value, number: ir.Value) -> ir.Value:
    """A tuple of a constant `number` of vectors that lie `step` apart."""
    offsets = (e.builder.mul(step, I64(i)) for i in range(len(e.result)))
    return e.context.make_tuple(
        e.builder, e.result, [read_lanes(e, pointer, at, e.types[0].lanes, None) for at in offsets]
    )


@primitive(lambda pointer, step, values: types.none)
def store_each(e: Emitter, pointer: ir.Value, step: ir.Value, values: ir.Value) -> None:
    for i in range(len(e.types[2])):
        write_lanes(e, pointer, e.builder.mul(step, I64(i)), e.builder.extract_value(values, i), None)


@primitive(lambda values: values)
def square_each(e: Emitter, values: ir.Value) -> ir.Value:
    vectors = (e.builder.extract_value(values, i) for i in range(len(e.result)))
    return e.context.make_tuple(e.builder, e.result, [e.builder.fmul(vector, vector) for vector in vectors])


@primitive(_loaded)
def broadcast(e: Emitter, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    """One element in every lane."""
    return e.shuffle(single := read_lanes(e, pointer, offset, 1, None), single, [0] * e.result.lanes)


@primitive(_loaded)
def load_even(e: Emitter, pointer: ir.Value, offset: ir.Value, count: ir.Value) -> ir.Value:
    """Every second element: two loads and a shuffle, where a gather would load lane by lane."""
    lanes = e.result.lanes
    span = e.builder.sub(e.builder.shl(e.call("llvm.smin.i64", I64, count, I64(lanes)), I64(1)), I64(1))
    low = read_lanes(e, pointer, offset, lanes, span)
    high = read_lanes(e, pointer, e.builder.add(offset, I64(lanes)), lanes, e.builder.sub(span, I64(lanes)))
    return e.shuffle(low, high, list(range(0, 2 * lanes, 2)))


def _lane_addresses(e: Emitter, pointer: ir.Value, offset: ir.Value, step: ir.Value) -> ir.Value:
    lanes = e.types[0].lanes
    first = e.splat(e.builder.ptrtoint(e.builder.gep(pointer, [offset]), I64), lanes)
    size = np.dtype(e.types[0].element).itemsize
    distances = e.builder.mul(e.splat(step, lanes), first.type([size * lane for lane in range(lanes)]))
    return e.builder.inttoptr(e.builder.add(first, distances), ir.VectorType(pointer.type, lanes))


@primitive(lambda pointer, offset, step, count: pointer.vector)
def gather(e: Emitter, pointer: ir.Value, offset: ir.Value, step: ir.Value, count: ir.Value) -> ir.Value:
    lanes = e.result.lanes
    stored = ir.VectorType(e.types[0].stored, lanes)
    arguments = _lane_addresses(e, pointer, offset, step), I32(1), _mask(e, count, lanes), stored(None)
    return _widened(e, e.call(f"llvm.masked.gather.{suffix(stored)}.v{lanes}p0", stored, *arguments))


@primitive(lambda pointer, offset, step, value, count: types.none)
def scatter(e: Emitter, pointer: ir.Value, offset: ir.Value, step: ir.Value, value: Any, count: Any) -> None:
    value, lanes = e.convert(value, e.types[0].stored), e.types[0].lanes
    arguments = value, _lane_addresses(e, pointer, offset, step), I32(1), _mask(e, count, lanes)
    e.call(f"llvm.masked.scatter.{suffix(value.type)}.v{lanes}p0", _VOID, *arguments)


@primitive(lambda pointer, value: pointer.vector)
def splat(e: Emitter, pointer: ir.Value, value: ir.Value) -> ir.Value:
    """A number in every lane of a vector like those that `pointer` loads."""
    return e.as_vector(1, value, e.result)


@primitive(lambda pointer: types.int64)
def lanes_of(e: Emitter, pointer: ir.Value) -> ir.Value:
    return I64(e.types[0].lanes)


@primitive(lambda pointer, like: PointerType(pointer.element, like.instance_type.lanes))
def as_wide_as(e: Emitter, pointer: ir.Value, like: ir.Value) -> ir.Value:
    """The same address, loading as many lanes as the pointer type `like` does."""
    return pointer


@primitive(lambda a, b, c: c)
def fma(e: Emitter, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """`a * b + c`, rounded once where the processor has the instruction."""
    a, b = e.as_vector(0, a, e.result), e.as_vector(1, b, e.result)
    return e.call(f"llvm.fmuladd.{suffix(c.type)}", c.type, a, b, c)


@primitive(lambda flag, chosen, otherwise: chosen)
def select(e: Emitter, flag: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return e.builder.select(e.builder.icmp_signed("!=", flag, flag.type(0)), chosen, otherwise)


@primitive(lambda count, chosen, otherwise: chosen)
def first_lanes(e: Emitter, count: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return e.builder.select(_mask(e, count, e.result.lanes), chosen, otherwise)


@primitive(lambda mask: types.boolean)
def any_lane(e: Emitter, mask: ir.Value) -> ir.Value:
    return e.call(f"llvm.vector.reduce.or.{suffix(mask.type)}", ir.IntType(1), mask)


@primitive(lambda value: value)
def across_lanes(e: Emitter, value: ir.Value) -> ir.Value:
    """The sum of the lanes, in every lane."""
    lanes = e.result.lanes
    for power in range(1, lanes.bit_length()):
        value = e.builder.fadd(value, e.shuffle(value, value, [lane ^ lanes >> power for lane in range(lanes)]))
    return value


@primitive(lambda pointer: pointer.vector)
def lane_sums(e: Emitter, pointer: ir.Value) -> ir.Value:
    """Lane n is the sum of the lanes of the n-th vector from `pointer`. Each sum is added up in the same order."""
    lanes = e.result.lanes
    even, odd = list(range(0, 2 * lanes, 2)), list(range(1, 2 * lanes, 2))
    vectors = [read_lanes(e, pointer, I64(n * lanes), lanes, None) for n in range(lanes)]
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [e.builder.fadd(e.shuffle(a, b, even), e.shuffle(a, b, odd)) for a, b in pairs]
    return vectors[0]


@primitive(lambda even, odd: types.UniTuple(even, 2))
def interleave(e: Emitter, even: ir.Value, odd: ir.Value) -> ir.Value:
    """The lanes of two vectors taken in turn, as two vectors."""
    lanes = even.type.count
    picks = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
    return e.context.make_tuple(
        e.builder, e.result, [e.shuffle(even, odd, picks[at : at + lanes]) for at in (0, lanes)]
    )


@primitive(lambda source, source_step, target, target_step, rows, columns: types.none)
def transpose(
    e: Emitter, source: Any, source_step: Any, target: Any, target_step: Any, rows: Any, columns: Any
) -> None:
    """Copy from one to lanes x lanes elements, so that the source's rows become the target's columns."""
    b, lanes = e.builder, e.types[0].lanes

    def copy(whole: bool) -> None:
        # Past the last row it is read again, so that one mask serves every load.
        last = I64(lanes - 1) if whole else b.sub(rows, I64(1))
        offsets = [b.mul(source_step, e.call("llvm.smin.i64", I64, I64(i), last)) for i in range(lanes)]
        vectors = [read_lanes(e, source, offset, lanes, None if whole else columns) for offset in offsets]
        # Each round swaps the off-diagonal blocks of one size: 1, 2, 4 and so on.
        for block in (1 << power for power in range(lanes.bit_length() - 1)):
            upper = [lanes + n - block if n & block else n for n in range(lanes)]
            lower = [lanes + n if n & block else n + block for n in range(lanes)]
            for i in (i for i in range(lanes) if not i & block):
                pair = vectors[i], vectors[i + block]
                vectors[i], vectors[i + block] = e.shuffle(*pair, upper), e.shuffle(*pair, lower)
        for i, vector in enumerate(vectors):
            if whole:
                write_lanes(e, target, b.mul(target_step, I64(i)), vector, None)
                continue
            with b.if_then(b.icmp_signed("<", I64(i), columns)):
                write_lanes(e, target, b.mul(target_step, I64(i)), vector, rows)

    least = e.call("llvm.smin.i64", I64, rows, columns)
    with b.if_else(b.icmp_signed(">=", least, I64(lanes))) as (whole, partial):
        with whole:
            copy(whole=True)
        with partial:
            copy(whole=False)


@primitive(lambda values, picks: values)
def permute(e: Emitter, values: ir.Value, picks: ir.Value) -> ir.Value:
    """Lane n is `values[picks[n]]`. LLVM has no such operation, but it knows this spelling for one shuffle."""
    b, result = e.builder, values
    width = 8 * np.dtype(e.result.element).itemsize
    positions = b.fptosi(picks, ir.VectorType(ir.IntType(width), e.result.lanes))
    for lane in map(I32, range(e.result.lanes)):
        result = b.insert_element(result, b.extract_element(values, b.extract_element(positions, lane)), lane)
    return result
