"""`argmax` and `argmin` as two reductions: the extreme, and then the least position at which it stands.

So they take every order and every split that other reductions do, and give the first of a tie in all of them.
"""

import math
from functools import lru_cache

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.graph import POSITION_REDUCTIONS, Graph, Step

_BOOL = np.dtype(bool)


def positions_of(shape: Shape, axes: Shape) -> Spec:
    """An array with no memory, whose element is its own offset: its number in C's order over the reduced `axes`."""
    lengths = tuple(length if axis in axes else 1 for axis, length in enumerate(shape))
    dtype = np.dtype(np.uint32 if math.prod(lengths) < 2**32 else np.uint64)
    return Spec(lengths, tuple(math.prod(lengths[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))), dtype)


@lru_cache(256)
def with_positions(graph: Graph, dtype: np.dtype) -> Graph:
    """The same outputs by plain reductions. The positions, of that `dtype`, are one more operand after the others."""
    steps: list[Step] = []

    def add(function: str, dtype: np.dtype, *arguments: int) -> int:
        steps.append(Step(function, arguments, dtype))
        return len(steps) - 1

    operands = {number: step for number, step in enumerate(graph.steps) if step.function == "operand"}
    places = {number: add("operand", step.dtype, *step.arguments) for number, step in operands.items()}
    position = add("operand", dtype, len(operands))
    for number, step in enumerate(graph.steps):
        if step.function in POSITION_REDUCTIONS:
            term = places[step.arguments[0]]
            extreme = add(POSITION_REDUCTIONS[step.function], steps[term].dtype, term)
            misses = add("not_equal", _BOOL, term, extreme)
            if steps[term].dtype.kind == "f":
                # A NaN is the extreme wherever there is one, though it equals nothing.
                misses = add("bitwise_and", _BOOL, misses, add("equal", _BOOL, term, term))
            all_ones = add("negative", dtype, add("cast", dtype, misses))
            places[number] = add("cast", step.dtype, add("min", dtype, add("bitwise_or", dtype, position, all_ones)))
        elif number not in operands:
            places[number] = add(step.function, step.dtype, *(places[argument] for argument in step.arguments))
    return Graph(tuple(steps), tuple(places[number] for number in graph.outputs))
