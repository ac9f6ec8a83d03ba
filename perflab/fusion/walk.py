"""Walks arrays of any strides with one two-level loop: axes are ordered as they lie in memory, and merged."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import address_of, call, data_of
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.core.problem import Spec
from perflab.fusion.variant import Motion, Variant

# Some microseconds of work, so that threads share evenly. A multiple of every vector's lanes.
TASK_ELEMENTS = 16384


def spread(shape: Shape, own_shape: Shape, strides: Shape) -> Shape:
    """An array's strides when it is broadcast to `shape`."""
    kept = (0 if length == 1 else step for length, step in zip(own_shape, strides, strict=True))
    return (*[0] * (len(shape) - len(own_shape)), *kept)


def memory_order(shape: Shape, strides: Sequence[Shape]) -> list[int]:
    """Outermost first. As in NumPy, an axis moves out only if every operand that moves along both agrees."""
    order: list[int] = []
    for axis in range(len(shape)):
        place = len(order)
        for at in reversed(range(len(order))):
            votes = [abs(steps[axis]) > abs(steps[order[at]]) for steps in strides if steps[axis] and steps[order[at]]]
            if not all(votes):
                break
            place = at if votes else place
        order.insert(place, axis)
    return order


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """In elements, with no gaps."""
    return tuple(
        math.prod(max(shape[inner], 1) for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )


class Walk(NamedTuple):
    """Merged axes, innermost first, and at least two. `steps[array][axis]` counts bytes."""

    lengths: list[int]
    steps: list[list[int]]
    itemsizes: list[int]

    @staticmethod
    def over(shape: Shape, order: Sequence[int], strides: Sequence[Sequence[int]], itemsizes: list[int]) -> "Walk":
        lengths: list[int] = []
        axes: list[list[int]] = []
        for axis in (axis for axis in reversed(order) if shape[axis] != 1):
            steps = [array[axis] for array in strides]
            if axes and steps == [step * lengths[-1] for step in axes[-1]]:
                lengths[-1] *= shape[axis]
            else:
                lengths.append(shape[axis])
                axes.append(steps)
        while len(lengths) < 2:
            lengths.append(1)
            axes.append([0] * len(strides))
        return Walk(lengths, [list(steps) for steps in zip(*axes, strict=True)], itemsizes)

    def motions(self, moving: Sequence[bool]) -> tuple[Motion, ...]:
        """With a single element any motion will do, so `moving` picks those that more elements would have."""
        motions: list[Motion] = []
        for steps, itemsize, moves in zip(self.steps, self.itemsizes, moving, strict=True):
            step = steps[0] if self.lengths[0] > 1 else itemsize * moves
            motions.append("contiguous" if step == itemsize else "strided" if step else "broadcast")
        return tuple(motions)

    def with_rows_along(self, axis: int) -> "Walk":
        order = [0, axis, *(other for other in range(1, len(self.lengths)) if other != axis)]
        lengths, *steps = ([each[at] for at in order] for each in (self.lengths, *self.steps))
        return Walk(lengths, steps, self.itemsizes)

    def block(self, longest: int) -> tuple[int, int]:
        """The length and the rows that one call of the routine takes."""
        length = min(self.lengths[0], longest)
        return length, min(self.lengths[1], max(TASK_ELEMENTS // length, 1))

    def job(self, variant: Variant, threads: int, longest: int, partials: tuple[int, int]) -> Job:
        """`partials` is an axis, and the further bytes that the last array moves for each block along it."""
        length, rows = self.block(longest)
        pieces = ceil_divide(self.lengths[0], length), ceil_divide(self.lengths[1], rows), *self.lengths[2:]
        blocks, per_task = math.prod(pieces), max(TASK_ELEMENTS // (length * rows), 1)
        arrays = [
            [steps[1] // itemsize, steps[0] // itemsize, steps[0] * length, steps[1] * rows, *steps[2:]]
            for steps, itemsize in zip(self.steps, self.itemsizes, strict=True)
        ]
        arrays[-1][2 + partials[0]] += partials[1]
        # A thread's scratch holds the routine's table, and then its own buffers.
        sizes = [t.itemsize * (length if name.startswith("saved") else 1) for name, t in variant.scratch.items()]
        *offsets, total = accumulate(round_up(size, CACHE_LINE) for size in (24 * len(arrays) + 8 * len(sizes), *sizes))
        parameters = Parameters(
            variant.routine(), np.array(arrays, np.int64), len(arrays), np.array(pieces, np.int64), len(pieces),
            (length, rows), tuple(self.lengths[:2]), blocks, per_task, np.array(offsets, np.int64), len(offsets),
        )  # fmt: skip
        tasks = ceil_divide(blocks, per_task)
        return Job(elementwise, [..., INTEGERS], parameters, tasks, threads, total)


def walk_over(shape: Shape, arrays: Sequence[Spec]) -> Walk:
    strides = [spread(shape, array.shape, array.strides) for array in arrays]
    itemsizes = [array.dtype.itemsize for array in arrays]
    return Walk.over(tuple(n or 1 for n in shape), memory_order(shape, strides), strides, itemsizes)


class Parameters(NamedTuple):
    """A row of `arrays` is the routine's two strides, then bytes per piece of each axis."""

    routine: Routine
    arrays: Pointer
    array_count: int
    pieces: Pointer
    axes: int
    block: tuple[int, ...]
    whole: tuple[int, ...]
    blocks: int
    per_task: int
    scratch: Pointer
    scratch_count: int


def elementwise(p: Parameters, items: Pointer, table: Pointer, index: int) -> int:
    for i in range(p.scratch_count):
        table[3 * p.array_count + i] = address_of(table) + p.scratch[i]
    for block in range(index * p.per_task, min((index + 1) * p.per_task, p.blocks)):
        width, rest = 2 + p.axes, block
        for i in range(p.array_count):
            array = p.arrays + i * width
            table[3 * i], table[3 * i + 1], table[3 * i + 2] = data_of(items[i]), array[0], array[1]
        for axis in range(p.axes):
            rest, piece = rest // p.pieces[axis], rest % p.pieces[axis]
            for i in range(p.array_count):
                table[3 * i] += piece * p.arrays[i * width + 2 + axis]
        length = min(p.block[0], p.whole[0] - block % p.pieces[0] * p.block[0])
        rows = min(p.block[1], p.whole[1] - block // p.pieces[0] % p.pieces[1] * p.block[1])
        call(p.routine, rows, length, table)
    return 0
