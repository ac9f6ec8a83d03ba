"""One part of a trace, fitted to the shapes and strides of a call."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import output_allocator
from perflab.backends.cpu.traffic import threads_for
from perflab.core.layout import Shape
from perflab.core.target import Target
from perflab.fusion.costs import costs_of
from perflab.fusion.graph import Graph
from perflab.fusion.kernel import Variant, span_of
from perflab.fusion.walk import walk_through

Geometry = tuple[Shape, Shape]


class Loop:
    """Making one compiles nothing. `operands` are (shape, strides), and `given` the strides of `out=` arrays."""

    def __init__(
        self, graph: Graph, shape: Shape, operands: tuple[Geometry, ...], given: tuple[Shape, ...], target: Target
    ) -> None:
        self.costs = costs_of(graph, [own for own, _ in operands], shape)
        self.is_empty = 0 in shape
        self.walk, dense = walk_through(graph, shape, operands, given)
        self.allocators = [output_allocator(shape, dtype, dense) for dtype in graph.output_types]
        moving = [own != () for own, _ in operands] + [True] * len(graph.outputs)
        self.variant = Variant(graph, self.walk.motions(moving), span_of(target))
        self._threads = threads_for(
            self.costs.operations / target.lanes(np.dtype(np.float32)), self.costs.fused_bytes, target
        )
        self._jobs: dict[tuple[int, ...], Job] = {}

    def job(self, places: tuple[int, ...]) -> Job:
        """It runs on a tuple, in which `places` finds each operand and then each output."""
        if places not in self._jobs:
            self._jobs[places] = self.walk.job(self.variant.compile(), places, self._threads)
        return self._jobs[places]

    def run(self, operands: Sequence[np.ndarray], given: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        outputs = given or [allocate() for allocate in self.allocators]
        if not self.is_empty:
            self.job(tuple(range(len(operands) + len(outputs)))).run(*operands, *outputs)
        return outputs


_cached_loop = lru_cache(512)(Loop)


def loop_for(
    graph: Graph, shape: Shape, operands: Sequence[np.ndarray], given: Sequence[np.ndarray], target: Target
) -> Loop:
    geometries = tuple((array.shape, array.strides) for array in operands)
    return _cached_loop(graph, shape, geometries, tuple(array.strides for array in given), target)
