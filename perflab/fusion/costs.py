"""What a graph costs in NumPy, fused, and to compile.

Those for NumPy and for a loop are round figures, which only tell a group that cannot gain from one that may. A loop's
price comes from `work.py`. When to compile, and whether to go on fusing, come from timing the calls.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import REDUCTIONS, TRANSCENDENTAL, Graph

SECONDS_PER_BYTE = 1 / 30e9
NUMPY_STEP_SECONDS, FUSED_CALL_SECONDS = 0.5e-6, 1.5e-6
NUMPY_TRANSCENDENTAL_SECONDS, FUSED_TRANSCENDENTAL_SECONDS = 1e-9, 0.25e-9
NUMPY_REDUCTION_SECONDS = 2e-6
# What NumPy loses on each element where arrays differ in order, or rows are short.
NUMPY_AWKWARD_SECONDS = 0.5e-9
# For a loop, each of its steps, and each reduction or kind of transcendental. A process's first also starts Numba.
COMPILE_SECONDS, COMPILE_STEP_SECONDS, COMPILE_HEAVY_SECONDS, FIRST_COMPILE_SECONDS = 0.05, 0.004, 0.06, 0.3


class Costs(NamedTuple):
    """Times are by named term."""

    unfused_bytes: int
    fused_bytes: int
    numpy: dict[str, float]
    fused: dict[str, float]
    operations: float

    @property
    def saving(self) -> float:
        return sum(self.numpy.values()) - sum(self.fused.values())


@lru_cache(256)
def costs_of(
    graph: Graph, operand_shapes: tuple[Shape, ...], shape: Shape, axes: Shape, kept: frozenset[int], is_awkward: bool
) -> Costs:
    kept_shape = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    # NumPy makes no wide copy of what it sums.
    widened = {n for at in graph.reductions for n in graph.steps[at].arguments if graph.steps[n].function == "cast"}
    shapes: list[Shape] = []
    sizes: list[int] = []
    unfused = fused = calls = transcendentals = 0
    for at, (function, arguments, dtype) in enumerate(graph.steps):
        if function == "operand":
            shapes.append(operand_shapes[arguments[0]])
        else:
            shapes.append(
                kept_shape if function in REDUCTIONS else np.broadcast_shapes(*(shapes[n] for n in arguments))
            )
        sizes.append(sizes[arguments[0]] if at in widened else math.prod(shapes[-1]) * dtype.itemsize)
        if function == "operand":
            fused += sizes[-1]
        elif at not in widened:
            unfused += sizes[-1] + sum(sizes[number] for number in set(arguments))
            calls += 1
            transcendentals += math.prod(shapes[-1]) * (function in TRANSCENDENTAL)
    elements = math.prod(shape)
    for place, dtype in enumerate(graph.output_types):
        fused += math.prod(kept_shape if place in kept else shape) * dtype.itemsize
    # Fused, a step is repeated for every element of the result, even one whose own inputs are broadcast.
    repeated = elements * sum(step.function in TRANSCENDENTAL for step in graph.steps)
    return Costs(
        unfused,
        fused,
        {
            "calls": calls * NUMPY_STEP_SECONDS + len(graph.reductions) * NUMPY_REDUCTION_SECONDS,
            "memory traffic": unfused * SECONDS_PER_BYTE,
            "transcendentals": transcendentals * NUMPY_TRANSCENDENTAL_SECONDS,
            "strides": elements * NUMPY_AWKWARD_SECONDS if is_awkward else 0.0,
        },
        {
            "calls": FUSED_CALL_SECONDS,
            "memory traffic": fused * SECONDS_PER_BYTE,
            "transcendentals": repeated * FUSED_TRANSCENDENTAL_SECONDS,
        },
        elements * calls + 20 * repeated,
    )


def compile_seconds(graph: Graph) -> float:
    kinds = {(step.function, step.dtype) for step in graph.steps if step.function in TRANSCENDENTAL}
    heavy = len(kinds) + len(graph.reductions)
    return COMPILE_SECONDS + len(graph.steps) * COMPILE_STEP_SECONDS + heavy * COMPILE_HEAVY_SECONDS
