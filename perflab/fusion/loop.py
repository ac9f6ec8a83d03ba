"""A fused problem as jobs on the CPU."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.traffic import threads_for
from perflab.core.kernel import Executable
from perflab.core.layout import Shape, ceil_divide
from perflab.core.problem import Spec
from perflab.core.target import Target
from perflab.fusion.graph import Graph, Step
from perflab.fusion.problem import FusedProblem
from perflab.fusion.variant import Variant, span_of
from perflab.fusion.walk import TASK_ELEMENTS, Walk, walk_over

# Fewer would not repay compiling another loop.
MANY_ROWS = 4096
# A long row is one task only if there are enough to share out, and its scratch is bounded.
ENOUGH_ROWS, LONGEST_ROW = 8, 1 << 20
# A block of a reduction down the columns is at least this tall, so that its partial results are few.
LEAST_HEIGHT = 32


class Loop:
    """Making one compiles nothing.

    A graph is one job, unless it has reductions whose elements do not lie in rows. Each of those is then taken block
    by block, and its partial results are reduced in turn. Blocks depend on the shape alone, and never on the threads.
    """

    def __init__(self, problem: FusedProblem, target: Target, strides: Sequence[Shape]) -> None:
        self.variants: list[Variant] = []
        self._target, self._jobs, self._temporaries = target, list[tuple[Any, list[int]]](), list[Any]()
        # The arrays of the call, and then the temporary ones.
        self._arrays = problem.laid_out(strides)
        self._given, graph, costs = len(self._arrays), problem.graph, problem.costs
        lanes = target.lanes(np.dtype(np.float32))
        self._threads = 1 if problem.one_thread else threads_for(costs.operations / lanes, costs.fused_bytes, target)
        marker = [problem.laid_like(problem.kept_shape, problem.dtype)] if problem.axes else []
        self.walk = walk = walk_over(problem.shape, [*self._arrays, *marker])
        everything, length = [*range(self._given)], walk.lengths[0]
        if not problem.axes:
            self._add(graph, walk, everything)
        elif _reduced_axes(walk) == [0] and (
            length <= TASK_ELEMENTS or (length <= LONGEST_ROW and math.prod(walk.lengths[1:]) >= ENOUGH_ROWS)
        ):
            self._add(graph, walk._replace(steps=walk.steps[:-1], itemsizes=walk.itemsizes[:-1]), everything, length)
        else:
            self._add_one_by_one(problem)

    def build(self) -> Executable:
        jobs: list[tuple[Job, list[int]]] = [(make(), places) for make, places in self._jobs]
        routines, temporaries = [routine for job, _ in jobs for routine in job.routines], self._temporaries

        def run(*given: np.ndarray) -> int:
            arrays = [*given, *[np.empty(elements, dtype) for elements, dtype in temporaries]]
            for job, places in jobs:
                job.run(*[arrays[place] for place in places])
            return 0

        return Executable(run if temporaries else jobs[0][0].run, routines)

    def _add_one_by_one(self, problem: FusedProblem) -> None:
        graph, places = problem.graph, [*range(len(problem.operands))]
        for number in graph.reductions:
            result = self._temporary(problem.laid_like(problem.kept_shape, graph.steps[number].dtype))
            part, operands = Graph.reaching(graph.steps, [number])
            arrays = [*(places[operand] for operand in operands), result]
            self._reduce(part, walk_over(problem.shape, [self._arrays[place] for place in arrays]), arrays)
            steps = [*graph.steps]
            steps[number] = Step("operand", (len(places),), steps[number].dtype)
            graph, places = Graph(tuple(steps), graph.outputs), [*places, result]
        for shape in problem.shape, problem.kept_shape:
            if outputs := [place for place, spec in enumerate(problem.outputs) if spec.shape == shape]:
                part, operands = Graph.reaching(graph.steps, [graph.outputs[place] for place in outputs])
                arrays = [*(places[operand] for operand in operands), *(len(problem.operands) + n for n in outputs)]
                self._add(part, walk_over(shape, [self._arrays[place] for place in arrays]), arrays)

    def _reduce(self, graph: Graph, walk: Walk, places: list[int]) -> None:
        """One axis at a time: the innermost if it is reduced, and otherwise the longest."""
        reduced, (function, _, dtype) = _reduced_axes(walk), graph.steps[graph.outputs[0]]
        axis = int(0 not in reduced)
        if axis:
            walk = walk.with_rows_along(max(reduced, key=walk.lengths.__getitem__))
        length = min(walk.lengths[0], TASK_ELEMENTS // (LEAST_HEIGHT if axis else 1))
        lengths = [*walk.lengths]
        lengths[axis] = ceil_divide(lengths[axis], walk.block(length)[axis])
        if lengths[axis] == 1 and len(reduced) == 1:
            return self._add(graph, walk, places, length, axis)
        partials = self._temporary(Spec.dense(tuple(lengths[::-1]), dtype))
        steps = [*self._arrays[partials].strides[::-1]]
        within = [0 if each == axis else step for each, step in enumerate(steps)]
        first = walk._replace(steps=[*walk.steps[:-1], within])
        self._add(graph, first, [*places[:-1], partials], length, axis, steps[axis])
        rest = Walk.over(tuple(lengths), range(len(lengths))[::-1], [steps, walk.steps[-1]], [dtype.itemsize] * 2)
        again = Graph((Step("operand", (0,), dtype), Step(function, (0,), dtype)), (1,))
        self._reduce(again, rest, [partials, places[-1]])

    def _add(
        self, graph: Graph, walk: Walk, places: list[int], length: int = TASK_ELEMENTS, axis: int = 0, apart: int = 0
    ) -> None:
        """Blocks are up to `length` long. Along `axis`, the output of each lies `apart` so many bytes from the last."""
        moving = [self._arrays[place].shape != () or place >= len(graph.operand_types) for place in places]
        variant = Variant(graph, walk.motions(moving), span_of(self._target), bool(axis))
        # Many short rows, such as the channels of a narrow layer, would leave most of each step's lanes empty.
        while (
            walk.lengths[1] >= MANY_ROWS
            and variant.lanes >= 2 * walk.lengths[0]
            and variant.span_bytes > self._target.vector_bytes
        ):
            variant = variant._replace(span_bytes=variant.span_bytes // 2)
        self.variants.append(variant)
        self._jobs.append((partial(walk.job, variant, self._threads, length, (axis, apart)), places))

    def _temporary(self, spec: Spec) -> int:
        self._temporaries.append((math.prod(spec.shape), spec.dtype))
        self._arrays.append(spec)
        return len(self._arrays) - 1


def _reduced_axes(walk: Walk) -> list[int]:
    """Those along which its last array stands still."""
    return [axis for axis, step in enumerate(walk.steps[-1]) if step == 0 and walk.lengths[axis] > 1]
