"""The epilogue: a fused elementwise loop, run on each block of sums while that is still in the core's cache.

The loop's other operands are constants, or further arrays of the job. Those are read at the block's coordinates, so
one can be a residual, or a value for each channel.
"""

import ctypes
from collections.abc import Callable, Sequence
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
    """`loop(motions)` gives the routine of a fused loop, for arrays that move so along its rows.

    It has an entry in `places` and in `itemsizes` for each operand and then for its result. A place is `SUMS`,
    `CONSTANT` for the operand's word of `constants`, or the position of an array among the job's. Such arrays come
    between the bias and the output, broadcast to the output's shape. If the loop does no more than a kernel can do
    `inline`, it need not run. GPU kernels are compiled with its `graph`, and `on_gpu(problem, result)` applies it
    to another kernel's result.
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
        loop = self.loop(tuple("broadcast" if place else "contiguous" for place in self.places))
        ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(int(loop))(1, result.size, table.ctypes.data)
        return result

    def sweep(self, results: Box, steps: Sequence[Coordinates]) -> "Sweep":
        """`steps` are those of the job's further arrays."""
        axes = tuple(sorted(range(3), key=lambda axis: (results.extents[axis] > 1, -abs(results.reads[axis]))))
        table, motions = [], []
        for i, (place, size) in enumerate(zip(self.places, self.itemsizes, strict=True)):
            own = steps[place - 3] if place > 0 else Coordinates()
            plane, row, step = in_order(results.reads if place == SUMS else own.within_block, axes)
            table.append((place, self._constant(i), plane * size, row, step, *(each * size for each in own)))
            motions.append("contiguous" if step == 1 else "strided" if step or place == SUMS else "broadcast")
        apply = routine(apply_epilogue, NO_SWEEP, tuple(Coordinates()), axes, 0, INTEGERS, INTEGERS)
        return Sweep(apply, self.loop(tuple(motions)), np.array(table, np.int64), len(table), axes, self.constants)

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


def apply_epilogue(sweep: Sweep, at: Shape, extents: Shape, sums: int, arrays: Pointer, table: Pointer) -> int:
    """`table` is scratch for what the loop takes: each array's address, row stride and step."""
    (planes, rows, length), one_row = in_order(extents, sweep.axes), True
    for i in range(sweep.length):
        array, entry = sweep.arrays + 11 * i, table + 3 * i
        entry[0] = sums if array[0] == SUMS else array[1] if array[0] == CONSTANT else data_of(arrays[array[0]])
        entry[1], entry[2] = array[3], array[4]
        for axis, coordinate in enumerate(at):
            entry[0] += coordinate * array[5 + axis]
        one_row &= array[3] == length * array[4]
    for _ in range(planes):
        call(sweep.loop, 1 if one_row else rows, rows * length if one_row else length, table)
        for i in range(sweep.length):
            table[3 * i] += sweep.arrays[11 * i + 2]
    return 0
