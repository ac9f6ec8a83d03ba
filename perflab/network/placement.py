"""Where a view's elements lie in its tensor's memory, and where they lie once that tensor has other strides.

So a view that was traced on one layout serves on any other that can express it, whichever operators made it.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from perflab.core.layout import Shape, dense_strides


class Inexpressible(Exception):
    """No strides give this view of this layout, as none flatten an image's channels into its pixels."""


class Placement(NamedTuple):
    """`steps` and `shift` count elements, from the first element of the tensor that is viewed."""

    shape: Shape
    steps: Shape
    shift: int = 0

    @staticmethod
    def dense(shape: Shape) -> Placement:
        return Placement(shape, dense_strides(shape, "channels_first"))

    @property
    def order(self) -> list[int]:
        """The axes that are longer than one, outermost first."""
        moving = [axis for axis, length in enumerate(self.shape) if length > 1]
        return sorted(moving, key=lambda axis: -abs(self.steps[axis]))

    @property
    def is_dense(self) -> bool:
        """Whether it has every element from the tensor's first to its own last, each once."""
        order = self.order
        inner = (math.prod(self.shape[axis] for axis in order[place + 1 :]) for place in range(len(order)))
        return self.shift == 0 and all(self.steps[axis] == size for axis, size in zip(order, inner, strict=True))

    def is_same_as(self, other: Placement) -> bool:
        """The step of an axis of length one means nothing."""
        is_alike = (self.shape, self.shift) == (other.shape, other.shift)
        return is_alike and all(self.steps[axis] == other.steps[axis] for axis in self.order)

    def of(self, array: np.ndarray) -> np.ndarray:
        start = as_strided(array, (2,), (self.shift * array.itemsize,))[1:] if self.shift else array
        return as_strided(start, self.shape, [step * array.itemsize for step in self.steps])


class _Run(NamedTuple):
    """Axes of a tensor that are one axis in both of its layouts."""

    length: int
    old_step: int
    new_step: int


@lru_cache(4096)
def moved(view: Placement, old: Placement, new: Placement) -> Placement:
    """The same elements of a tensor that lay as `old`, now that it lies as `new`."""
    if all(old.steps[axis] == new.steps[axis] for axis in old.order):
        return view._replace(shift=view.shift - old.shift + new.shift)
    if not old.is_dense:
        raise Inexpressible
    runs = _runs(old, new)
    first = _coordinates(view.shift, runs)
    least, most, steps = first.copy(), first.copy(), []
    new_steps = np.array([run.new_step for run in runs])
    for length, step in zip(view.shape, view.steps, strict=True):
        move = _coordinates(view.shift + (step if length > 1 else 0), runs) - first
        least += np.minimum(move, 0) * (length - 1)
        most += np.maximum(move, 0) * (length - 1)
        steps.append(int(move @ new_steps))
    # Within these bounds no step carries from one run into the next, so every step along an axis is like its first.
    if (least < 0).any() or (most >= [run.length for run in runs]).any():
        raise Inexpressible
    return Placement(view.shape, tuple(steps), new.shift + int(first @ new_steps))


def _runs(old: Placement, new: Placement) -> list[_Run]:
    """Innermost first."""
    runs: list[_Run] = []
    for axis in reversed(old.order):
        if runs and new.steps[axis] == runs[-1].new_step * runs[-1].length:
            runs[-1] = runs[-1]._replace(length=runs[-1].length * old.shape[axis])
        else:
            runs.append(_Run(old.shape[axis], old.steps[axis], new.steps[axis]))
    return runs


def _coordinates(offset: int, runs: list[_Run]) -> np.ndarray:
    return np.array([offset // run.old_step % run.length for run in runs])
