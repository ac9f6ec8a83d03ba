"""Primitives below the level of arrays: calls through an address, atomics and raw addresses."""

from llvmlite import ir
from numba import types

from perflab.backends.cpu import operators  # noqa: F401  (defines min and max)
from perflab.backends.cpu.host import is_arm
from perflab.backends.cpu.internals import DATA, mark_loop
from perflab.backends.cpu.types import I32, I64, INTEGERS, Emitter, primitive


def _spilled(e: Emitter, value: ir.Value) -> ir.Value:
    with e.builder.goto_entry_block():
        e.builder.position_at_start(e.builder.block)
        slot = e.builder.alloca(value.type)
    e.builder.store(value, slot)
    return slot


@primitive(lambda address, *arguments: types.int64)
def call(e: Emitter, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call a separately compiled routine. An argument is a pointer, a 64-bit integer, a record or a tuple."""
    arguments = tuple(_spilled(e, a) if isinstance(a.type, ir.Aggregate) else a for a in arguments)
    function = ir.FunctionType(I64, [argument.type for argument in arguments])
    return e.builder.call(e.builder.inttoptr(address, function.as_pointer()), arguments)


@primitive(lambda address: INTEGERS)
def integers_at(e: Emitter, address: ir.Value) -> ir.Value:
    return e.builder.inttoptr(address, I64.as_pointer())


@primitive(lambda pointer: types.int64)
def address_of(e: Emitter, pointer: ir.Value) -> ir.Value:
    return e.builder.ptrtoint(pointer, I64)


def data_of(array: int) -> int:
    """The address of the first element of a NumPy array, from the address of the object."""
    return integers_at(array)[DATA]


@primitive(lambda address, kind: kind.instance_type)
def pointer_at(e: Emitter, address: ir.Value, kind: ir.Value) -> ir.Value:
    return e.builder.inttoptr(address, e.result.stored.as_pointer())


@primitive(lambda pointer, index: types.int64)
def atomic_read(e: Emitter, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return e.builder.load_atomic(e.builder.gep(pointer, [index]), "seq_cst", 8)


@primitive(lambda pointer, index, amount: types.int64)
def atomic_add(e: Emitter, pointer: ir.Value, index: ir.Value, amount: ir.Value) -> ir.Value:
    """Returns the value before the addition."""
    return e.builder.atomic_rmw("add", e.builder.gep(pointer, [index]), amount, "seq_cst")


@primitive(lambda pointer, index, value: types.int64)
def atomic_swap(e: Emitter, pointer: ir.Value, index: ir.Value, value: ir.Value) -> ir.Value:
    return e.builder.atomic_rmw("xchg", e.builder.gep(pointer, [index]), value, "seq_cst")


@primitive(lambda: types.none)
def pause(e: Emitter) -> None:
    """Idle for some tens of cycles inside a spin loop."""
    if is_arm():
        e.call("llvm.aarch64.isb", ir.VoidType(), I32(15))
    else:
        e.call("llvm.x86.sse2.pause", ir.VoidType())


@primitive(lambda pointer: pointer)
def pinned(e: Emitter, pointer: ir.Value) -> ir.Value:
    """The same address, whose origin LLVM cannot see. It would work each row out from the last, on every step."""
    return e.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], side_effect=False)


@primitive(lambda times: types.none if isinstance(times, types.Literal) else None)
def unroll(e: Emitter, times: ir.Value) -> None:
    """As the last statement of a loop, asks LLVM to unroll it a constant number of `times`."""
    mark_loop(e.builder, ["llvm.loop.unroll.count", I32(e.types[0].literal_value)])


@primitive(lambda pointer, like: like)
def retyped(e: Emitter, pointer: ir.Value, like: ir.Value) -> ir.Value:
    """The same address as the type of `like`, for a branch that is taken only when the two types agree."""
    return e.builder.bitcast(pointer, like.type)
