"""Arrays of any strides that one loop moves through together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from perflab.core.layout import Shape

Motion = Literal["contiguous", "broadcast", "strided"]


class Walk(NamedTuple):
    """Merged axes, innermost first, and at least two. `steps[array][axis]` counts bytes."""

    lengths: list[int]
    steps: list[list[int]]
    itemsizes: list[int]

    @staticmethod
    def over(shape: Shape, order: Sequence[int], strides: Sequence[Sequence[int]], itemsizes: list[int]) -> Walk:
        """`order` has the outermost axis first. Neighbours merge where every array runs on from one to the next."""
        lengths: list[int] = []
        axes: list[list[int]] = []
        for axis in (axis for axis in reversed(order) if shape[axis] != 1):
            steps = [array[axis] for array in strides]
            if axes and steps == [step * lengths[-1] for step in axes[-1]]:
                lengths[-1] *= shape[axis]
            else:
                lengths.append(shape[axis])
                axes.append(steps)
        by_array = [[steps[array] for steps in axes] for array in range(len(strides))]
        return Walk(lengths, by_array, itemsizes).with_rank(2)

    def with_rank(self, least: int) -> Walk:
        """Outer axes of length one make up the number."""
        lacking = least - len(self.lengths)
        return Walk(self.lengths + [1] * lacking, [steps + [0] * lacking for steps in self.steps], self.itemsizes)

    def starting_with(self, axes: Iterable[int]) -> Walk:
        """These axes become the innermost, and the others keep their order."""
        order = list(dict.fromkeys([*axes, *range(len(self.lengths))]))
        steps = [[steps[axis] for axis in order] for steps in self.steps]
        return Walk([self.lengths[axis] for axis in order], steps, self.itemsizes)

    def in_memory_order(self, array: int) -> list[int]:
        """The axes along which an array moves, from its shortest step to its longest."""
        steps = self.steps[array]
        return sorted((axis for axis, step in enumerate(steps) if step), key=lambda axis: abs(steps[axis]))

    def size_of(self, array: int) -> int:
        """The bytes of an array's distinct elements."""
        moving = (length for length, step in zip(self.lengths, self.steps[array], strict=True) if step)
        return self.itemsizes[array] * math.prod(moving)

    def motions(self, moving: Sequence[bool]) -> tuple[Motion, ...]:
        """With a single element any motion will do, so `moving` picks those that more elements would have."""
        motions: list[Motion] = []
        for steps, itemsize, moves in zip(self.steps, self.itemsizes, moving, strict=True):
            step = steps[0] if self.lengths[0] > 1 else itemsize if moves else 0
            motions.append("contiguous" if step == itemsize else "strided" if step else "broadcast")
        return tuple(motions)
