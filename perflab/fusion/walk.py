"""The order in memory of a formula's axes, and the walk through its arrays in that order."""

import math
from collections.abc import Sequence

from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.loops.walk import Walk


def spread(shape: Shape, own_shape: Shape, strides: Shape) -> Shape:
    """An array's strides when it is broadcast to `shape`."""
    kept = (0 if length == 1 else step for length, step in zip(own_shape, strides, strict=True))
    return (*[0] * (len(shape) - len(own_shape)), *kept)


def memory_order(shape: Shape, strides: Sequence[Shape]) -> list[int]:
    """Outermost first. As in NumPy's ufuncs, an axis moves in only if every operand that moves along both agrees."""
    order: list[int] = []
    for axis in reversed(range(len(shape))):
        place = 0
        for at, inner in enumerate(order):
            votes = [abs(steps[axis]) < abs(steps[inner]) for steps in strides if steps[axis] and steps[inner]]
            if not all(votes):
                break
            place = at + 1 if votes else place
        order.insert(place, axis)
    return order


def strides_in_order(shape: Shape, order: Sequence[int]) -> Shape:
    """In elements, with no gaps."""
    return tuple(
        math.prod(max(shape[inner], 1) for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )


def walk_over(shape: Shape, arrays: Sequence[Spec]) -> Walk:
    strides = [spread(shape, array.shape, array.strides) for array in arrays]
    itemsizes = [array.dtype.itemsize for array in arrays]
    return Walk.over(tuple(n or 1 for n in shape), memory_order(shape, strides), strides, itemsizes)
