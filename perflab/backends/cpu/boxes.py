"""Copies a three-axis box between any two sets of strides: how kernels pad, pack and change layout."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numba import int64

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.records import routine
from perflab.backends.cpu.types import Pointer, PointerType
from perflab.backends.cpu.vectors import lanes_of, load, load_even, splat, store, transpose
from perflab.core.layout import ceil_divide


def copy_runs(
    source: Pointer, target: Pointer, planes: int, rows: int, length: int,
    source_plane: int, source_row: int, source_step: int, target_plane: int, target_row: int, target_step: int,
) -> int:  # fmt: skip
    """For a last axis that is contiguous on both sides."""
    lanes = lanes_of(source)
    if source_row == length and target_row == length:
        rows, length = 1, rows * length
    whole = length & -lanes
    for plane in range(planes):
        read, write = source + plane * source_plane, target + plane * target_plane
        for _ in range(rows):
            for i in range(0, whole, lanes):
                store(write, i, load(read, i))
            if whole < length:
                store(write, whole, load(read, whole, length - whole), length - whole)
            read += source_row
            write += target_row
    return 0


def copy_transposing(
    source: Pointer, target: Pointer, planes: int, rows: int, length: int,
    source_plane: int, source_row: int, source_step: int, target_plane: int, target_row: int, target_step: int,
) -> int:  # fmt: skip
    """For a last axis that is contiguous in the source, and a middle one that is in the target."""
    lanes = lanes_of(source)
    if source_plane == length and target_plane == length * target_step:
        planes, length = 1, planes * length
    elif target_plane == rows and source_plane == rows * source_row:
        planes, rows = 1, planes * rows
    for row in range(0, rows, lanes):
        for plane in range(planes):
            read, write = (source + plane * source_plane + row * source_row, target + plane * target_plane + row)
            for i in range(0, length, lanes):
                transpose(read + i, source_row, write + i * target_step, target_step, rows - row, length - i)
    return 0


def copy_strided(
    source: Pointer, target: Pointer, planes: int, rows: int, length: int,
    source_plane: int, source_row: int, source_step: int, target_plane: int, target_row: int, target_step: int,
) -> int:  # fmt: skip
    """For any strides."""
    lanes = lanes_of(source)
    for plane in range(planes):
        for row in range(rows):
            read = source + plane * source_plane + row * source_row
            write = target + plane * target_plane + row * target_row
            if source_step == 2 and target_step == 1:
                for i in range(0, length, lanes):
                    store(write, i, load_even(read, 2 * i, length - i), length - i)
            else:
                for i in range(length):
                    write[i * target_step] = read[i * source_step]
    return 0


def clear(target: Pointer, length: int) -> None:
    """Zero `length` elements, rounded up to whole vectors."""
    for i in range(0, length, lanes_of(target)):
        store(target, i, splat(target, 0.0))


class Copy(NamedTuple):
    """One of the routines above, with the caller's three axes in the order that it wants them."""

    address: Routine | int
    axes: tuple[int, ...]
    source_strides: tuple[int, ...]
    target_strides: tuple[int, ...]


def pick(extents: tuple[int, int, int], axis: int) -> int:
    return extents[0] if axis == 0 else extents[1] if axis == 1 else extents[2]


def copy_box(copy: Copy, source: Pointer, target: Pointer, extents: tuple[int, int, int]) -> None:
    axes, read, write = copy.axes, copy.source_strides, copy.target_strides
    call(
        copy.address, source, target, pick(extents, axes[0]), pick(extents, axes[1]), pick(extents, axes[2]),
        read[0], read[1], read[2], write[0], write[1], write[2],
    )  # fmt: skip


NO_COPY = Copy(0, (0, 1, 2), (0, 0, 0), (0, 0, 0))


class Box(NamedTuple):
    """The largest box that a kernel will copy, and its strides on each side."""

    extents: Sequence[int]
    source_strides: Sequence[int]
    target_strides: Sequence[int]

    def compile(self, source: PointerType, target: PointerType) -> Copy:
        function, axes = self._method()
        strides = (tuple(side[axis] for axis in axes) for side in (self.source_strides, self.target_strides))
        return Copy(routine(function, source, target, *[int64] * 9), axes, *strides)

    def work(self, lanes: int, times: float) -> dict[str, float]:
        function, axes = self._method()
        planes, rows, length = (self.extents[axis] for axis in axes)
        source_plane, source_row, source_step = (self.source_strides[axis] for axis in axes)
        target_plane, target_row, target_step = (self.target_strides[axis] for axis in axes)
        if function is copy_transposing:
            if source_plane == length and target_plane == length * target_step:
                planes, length = 1, planes * length
            elif target_plane == rows and source_plane == rows * source_row:
                planes, rows = 1, planes * rows
            return {"transposes": times * planes * ceil_divide(rows, lanes) * ceil_divide(length, lanes)}
        if function is copy_strided and (source_step, target_step) != (2, 1):
            return {"copied elements": times * planes * rows * length}
        if source_row == target_row == length:
            rows, length = 1, rows * length
        runs = times * planes * rows
        return {"copied vectors": runs * ceil_divide(length, lanes) * source_step, "copied runs": runs}

    def _method(self) -> tuple[Callable[..., int], tuple[int, ...]]:
        moving = [axis for axis in range(3) if self.extents[axis] > 1] or [2]
        read = min(moving, key=lambda axis: (self.source_strides[axis] != 1, abs(self.source_strides[axis])))
        write = min(moving, key=lambda axis: abs(self.target_strides[axis]))
        contiguous = self.source_strides[read] == self.target_strides[write] == 1
        # Transposing a few rows of a square costs more than moving their elements one at a time.
        if contiguous and read != write and min(self.extents[read], self.extents[write]) > 3:
            return copy_transposing, (3 - read - write, write, read)
        if read != write and self.extents[write] <= 3:
            write = max(moving, key=lambda axis: self.extents[axis])
        others = sorted({0, 1, 2} - {write}, key=lambda axis: -abs(self.target_strides[axis]))
        runs = self.source_strides[write] == self.target_strides[write] == 1
        return copy_runs if runs else copy_strided, (*others, write)
