"""Between the type that an array is stored in and the type of the arithmetic, a strip at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from perflab.backends.cpu.boxes import Box
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.records import Record, compiled, routine
from perflab.backends.cpu.types import Emitter, Pointer, PointerType, VectorType, primitive
from perflab.backends.cpu.vectors import lanes_of, load, store
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide
from perflab.ops.upsample.volumes import integer_range


def _held_by(value: Any, pointer: PointerType) -> Any:
    return pointer.vector if isinstance(value, VectorType) else pointer.vector.scalar


@primitive(_held_by)
def converted(e: Emitter, value: ir.Value, pointer: ir.Value) -> ir.Value:
    """A vector or a number, in the type that `pointer` stores. It becomes an integer as `as_result` says."""
    b, is_vector = e.builder, isinstance(e.types[0], VectorType)
    given, wanted = np.dtype(e.types[0].element if is_vector else str(e.types[0])), np.dtype(e.types[1].vector.element)
    result = e.types[1].vector.llvm if is_vector else e.types[1].vector.llvm.element
    if given == wanted:
        return value
    if given.kind != "f":
        return (b.sitofp if given.kind == "i" else b.uitofp)(value, result)
    if wanted.kind == "f":
        return (b.fpext if wanted.itemsize > given.itemsize else b.fptrunc)(value, result)

    def number(constant: float) -> ir.Value:
        return value.type([constant] * value.type.count if is_vector else constant)

    least, greatest = map(number, integer_range(wanted))
    moved = b.fadd(value, b.select(b.fcmp_ordered(">", value, number(0.0)), number(0.5), number(-0.5)))
    moved = b.select(b.fcmp_ordered("==", moved, moved), moved, number(0.0))
    moved = b.select(b.fcmp_ordered("<", moved, least), least, moved)
    moved = b.select(b.fcmp_ordered(">", moved, greatest), greatest, moved)
    return (b.fptosi if wanted.kind == "i" else b.fptoui)(moved, result)


def convert_run(source: Pointer, target: Pointer, length: int) -> int:
    lanes = lanes_of(source)
    whole = length & -lanes
    for at in range(0, whole, lanes):
        store(target, at, converted(load(source, at), target))
    if whole < length:
        store(target, whole, converted(load(source, whole, length - whole), target), length - whole)
    return 0


class Transfer(Record):
    """Copies a box into scratch or out of it, from one of the `pointers` to the other. With none it does nothing.

    If their types differ, the box is moved as it is stored, and is converted on its way through a spare area.
    """

    def __init__(
        self,
        extents: Shape,
        reads: Shape,
        writes: Shape,
        pointers: tuple[PointerType, ...],
        is_inward: bool,
        reserve: Callable[[int], int],
    ) -> None:
        self.is_needed, self.is_inward = bool(pointers), is_inward
        self.converter: Any = 0
        self.spare_at = 0
        self.steps = writes if is_inward else reads
        if pointers and pointers[0].vector != pointers[1].vector:
            stored, computed = pointers if is_inward else pointers[::-1]
            widening = ceil_divide(np.dtype(stored.element).itemsize, np.dtype(computed.element).itemsize)
            self.converter = routine(convert_run, *pointers, 0)
            self.spare_at = reserve(widening * span_of(extents, self.steps))
            pointers = stored, stored
        self.box = Box(extents, reads, writes, pointers)

    @compiled
    def copy(self, source: Pointer, target: Pointer, extents: Shape, scratch: Pointer) -> None:
        spare = scratch + self.spare_at
        if not self.converter:
            self.box.copy(source, target, extents)
        elif self.is_inward:
            self.box.copy(source, spare, extents)
            call(self.converter, spare, target, span_of(extents, self.steps))
        else:
            call(self.converter, source, spare, span_of(extents, self.steps))
            self.box.copy(spare, target, extents)

    def work(self, lanes: int, times: float) -> Work:
        work = self.box.work(lanes, times)
        if self.converter:
            work["copied vectors"] += 2 * times * span_of(self.box.extents, self.steps) / lanes
        return work


def span_of(extents: Shape, steps: Shape) -> int:
    """The elements from a box's first to its last."""
    return (extents[0] - 1) * steps[0] + (extents[1] - 1) * steps[1] + (extents[2] - 1) * steps[2] + 1
