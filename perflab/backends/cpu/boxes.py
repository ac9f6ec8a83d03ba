"""Copies a three-axis box between any two sets of strides: how kernels pad, pack and change layout."""

from collections.abc import Callable

from perflab.backends.cpu.machine import call
from perflab.backends.cpu.records import Record, compiled, routine
from perflab.backends.cpu.types import Pointer, PointerType
from perflab.backends.cpu.vectors import lanes_of, load, load_even, splat, store, transpose
from perflab.core.layout import Shape, ceil_divide


class Box(Record):
    """The largest box that a kernel will copy, with its strides on each side and the types of the two `pointers`.

    Without them there is nothing to copy, and `copier` is 0.
    """

    def __init__(self, extents: Shape, reads: Shape, writes: Shape, pointers: tuple[PointerType, ...]) -> None:
        self.extents, self.reads, self.writes = extents, reads, writes
        self._function, self.axes = _method(extents, reads, writes)
        self.copier = routine(self._function, *pointers, extents, reads, writes) if pointers else 0

    @compiled
    def copy(self, source: Pointer, target: Pointer, extents: Shape) -> None:
        reads, writes = in_order(self.reads, self.axes), in_order(self.writes, self.axes)
        call(self.copier, source, target, in_order(extents, self.axes), reads, writes)

    def work(self, lanes: int, times: float) -> dict[str, float]:
        extents, reads, writes = (in_order(each, self.axes) for each in (self.extents, self.reads, self.writes))
        # Each term is named even at zero, so that a calibration gives it a rate.
        work = dict.fromkeys(("transposes", "copied elements", "copied vectors", "copied runs"), 0.0)
        if not self.copier:
            return work
        if self._function is copy_transposing:
            planes, rows, length = _merged_squares(extents, reads, writes)
            return work | {"transposes": times * planes * ceil_divide(rows, lanes) * ceil_divide(length, lanes)}
        planes, rows, length = _merged_rows(extents, reads, writes)
        runs = times * planes * rows
        if self._function is copy_strided and (reads[2], writes[2]) != (2, 1):
            return work | {"copied elements": runs * length}
        return work | {"copied vectors": runs * ceil_divide(length, lanes) * reads[2], "copied runs": runs}


def in_order(three: Shape, axes: Shape) -> Shape:
    return _pick(three, axes[0]), _pick(three, axes[1]), _pick(three, axes[2])


def _pick(three: Shape, axis: int) -> int:
    """`three[axis]` could raise."""
    first, second, third = three
    return first if axis == 0 else second if axis == 1 else third


def _method(extents: Shape, reads: Shape, writes: Shape) -> tuple[Callable[..., int], Shape]:
    """One of the routines below, and the box's axes in the order that it wants them."""
    moving = [axis for axis in range(3) if extents[axis] > 1] or [2]
    read = min(moving, key=lambda axis: (reads[axis] != 1, abs(reads[axis])))
    write = min(moving, key=lambda axis: abs(writes[axis]))
    # Transposing a few rows of a square costs more than moving their elements one at a time.
    if reads[read] == writes[write] == 1 and read != write and min(extents[read], extents[write]) > 3:
        return copy_transposing, (3 - read - write, write, read)
    if read != write and extents[write] <= 3:
        write = max(moving, key=lambda axis: extents[axis])
    others = sorted({0, 1, 2} - {write}, key=lambda axis: -abs(writes[axis]))
    return copy_runs if reads[write] == writes[write] == 1 else copy_strided, (*others, write)


def _merged_rows(extents: Shape, reads: Shape, writes: Shape) -> Shape:
    planes, rows, length = extents
    return (planes, 1, rows * length) if reads[1] == length == writes[1] else extents


def _merged_squares(extents: Shape, reads: Shape, writes: Shape) -> Shape:
    planes, rows, length = extents
    if reads[0] == length and writes[0] == length * writes[2]:
        return 1, rows, planes * length
    return (1, planes * rows, length) if writes[0] == rows and reads[0] == rows * reads[1] else extents


def copy_runs(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a last axis that is contiguous on both sides."""
    lanes, (planes, rows, length) = lanes_of(source), _merged_rows(extents, reads, writes)
    whole = length & -lanes
    for plane in range(planes):
        read, write = source + plane * reads[0], target + plane * writes[0]
        for _ in range(rows):
            for i in range(0, whole, lanes):
                store(write, i, load(read, i))
            if whole < length:
                store(write, whole, load(read, whole, length - whole), length - whole)
            read += reads[1]
            write += writes[1]
    return 0


def copy_transposing(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For a last axis that is contiguous in the source, and a middle one that is in the target."""
    lanes, (planes, rows, length) = lanes_of(source), _merged_squares(extents, reads, writes)
    for row in range(0, rows, lanes):
        for plane in range(planes):
            read, write = source + (plane * reads[0] + row * reads[1]), target + (plane * writes[0] + row)
            for i in range(0, length, lanes):
                transpose(read + i, reads[1], write + i * writes[2], writes[2], rows - row, length - i)
    return 0


def copy_strided(source: Pointer, target: Pointer, extents: Shape, reads: Shape, writes: Shape) -> int:
    """For any strides."""
    planes, rows, length = extents
    for plane in range(planes):
        for row in range(rows):
            read, write = source + (plane * reads[0] + row * reads[1]), target + (plane * writes[0] + row * writes[1])
            if reads[2] == 2 and writes[2] == 1:
                for i in range(0, length, lanes_of(source)):
                    store(write, i, load_even(read, 2 * i, length - i), length - i)
            else:
                for i in range(length):
                    write[i * writes[2]] = read[i * reads[2]]
    return 0


def clear(target: Pointer, length: int) -> None:
    """Zero `length` elements, rounded up to whole vectors."""
    for i in range(0, length, lanes_of(target)):
        store(target, i, splat(target, 0.0))
