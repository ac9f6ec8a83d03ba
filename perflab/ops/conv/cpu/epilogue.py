"""The epilogue: a fused elementwise loop, run on each block of sums while that is still in the core's cache.

The loop's other operands are constants, or further arrays of the job. Those are read at the block's coordinates, so
one can be a residual, or a value for each channel.

A prologue is the same kind of loop over the input. It packs a block's window, in place of the plain copy.
"""

import ctypes
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import Box, in_order
from perflab.backends.cpu.machine import call, data_of
from perflab.backends.cpu.records import routine
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.grid import Coordinates

SUMS, CONSTANT = 0, -1


class Inline(NamedTuple):
    """What a kernel can do in its registers: add the array at the place `addend`, unless that is 0, and then clamp."""

    addend: int
    bounds: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Epilogue:
    """`loop(motions, length)` gives the routine of a fused loop, for arrays that move so along rows of that length.

    It has an entry in `places` and in `itemsizes` for each operand and then for its result. A place is `SUMS`
    (x, in a prologue), `CONSTANT` for the operand's word of `constants`, or the position of an array among the job's.
    Such arrays come between the bias and the output: first the prologue's, broadcast to x's shape, and then the
    epilogue's, broadcast to the output's. If the loop does no more than a kernel can do `inline`, it need not run. GPU
    kernels are compiled with its `graph`, and `on_gpu(problem, result)` applies it to another kernel's result.
    """

    loop: Callable[..., Any]
    places: Shape
    itemsizes: Shape
    constants: np.ndarray
    inline: Inline | None
    graph: Any
    on_gpu: Callable[[Any, Any], None]

    def applied_to(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """For results that no task of ours has made. There must be no further arrays."""
        result, table = np.array(values, dtype, order="C"), np.zeros((len(self.places), 3), np.int64)
        table[:, 0] = [self._constant(i) if place else result.ctypes.data for i, place in enumerate(self.places)]
        loop = self.loop(tuple("broadcast" if place else "contiguous" for place in self.places), None)
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(int(loop))(1, result.size, table.ctypes.data)
        return result

    @property
    def array_count(self) -> int:
        return len({place for place in self.places if place > 0})

    def sweep(self, box: Box, steps: Mapping[int, Coordinates], skip: Shape = (1, 1)) -> "Sweep":
        """From the side of the `box` that is read to the side that is written.

        `steps` are those of the job's further arrays, by place. The box holds every `skip`-th row and column of them.
        """
        axes = tuple(sorted(range(3), key=lambda axis: (box.extents[axis] > 1, -abs(box.writes[axis]))))
        table, motions, length, one_row = [], [], box.extents[axes[2]], True
        for i, (place, size) in enumerate(zip(self.places, self.itemsizes, strict=True)):
            own = steps.get(place, Coordinates())
            strides: Shape = own.row * skip[0], own.column * skip[1], own.filter
            if place == SUMS:
                strides = box.writes if i == len(self.places) - 1 else box.reads
            plane, row, step = in_order(strides, axes)
            table.append((place, self._constant(i), plane * size, row, step, *(each * size for each in own)))
            motions.append("contiguous" if step == 1 else "strided" if step or place == SUMS else "broadcast")
            one_row &= row == length * step
        apply = routine(run_sweep, NO_SWEEP, tuple(Coordinates()), axes, 0, 0, INTEGERS, INTEGERS)
        loop = self.loop(tuple(motions), None if one_row else length)
        return Sweep(apply, loop, np.array(table, np.int64), len(table), axes, self.constants)

    def _constant(self, operand: int) -> int:
        return self.constants.ctypes.data + 8 * operand


class Sweep(NamedTuple):
    """An epilogue's way through a block, in which `axes` ends with the one that the loop's vectors run along.

    Each array has eleven words in `arrays`: its place, its address if it is a constant, bytes to the next plane,
    elements to the next row and along it, and bytes for each of the block's six coordinates.
    """

    apply: Any
    loop: Any
    arrays: Pointer
    length: int
    axes: Shape
    constants: np.ndarray


NO_SWEEP = Sweep(0, 0, np.zeros(0, np.int64), 0, (0, 1, 2), np.zeros(0, np.int64))


def run_sweep(
    sweep: Sweep, at: Shape, extents: Shape, source: int, target: int, arrays: Pointer, table: Pointer
) -> int:
    """`table` is scratch for what the loop takes: each array's address, row stride and step."""
    (planes, rows, length), one_row = in_order(extents, sweep.axes), True
    for i in range(sweep.length):
        array, entry = sweep.arrays + 11 * i, table + 3 * i
        if array[0] == SUMS:
            entry[0] = target if i == sweep.length - 1 else source
        else:
            entry[0] = array[1] if array[0] == CONSTANT else data_of(arrays[array[0]])
        entry[1], entry[2] = array[3], array[4]
        for axis, coordinate in enumerate(at):
            entry[0] += coordinate * array[5 + axis]
        one_row &= array[3] == length * array[4]
    for _ in range(planes):
        call(sweep.loop, 1 if one_row else rows, rows * length if one_row else length, table)
        for i in range(sweep.length):
            table[3 * i] += sweep.arrays[11 * i + 2]
    return 0
