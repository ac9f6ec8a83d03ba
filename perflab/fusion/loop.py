"""A fused problem as jobs on the CPU."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.sweep import Sweep, sweep_work
from perflab.backends.cpu.tiling import LONG_ROW, TASK_ELEMENTS, Tiling, tilings
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.core.problem import Spec
from perflab.core.target import Target
from perflab.fusion.graph import POSITION_REDUCTIONS, Graph, Step
from perflab.fusion.positions import positions_of, with_positions
from perflab.fusion.problem import FusedProblem
from perflab.fusion.variant import Variant, span_of
from perflab.fusion.walk import walk_over
from perflab.fusion.work import bytes_moved, in_cycles, loop_work, scattered_runs
from perflab.loops.walk import Walk

# Fewer would not repay compiling another loop.
MANY_ROWS = 1024
# A long row is one task only if there are enough to share out, and its scratch is bounded.
ENOUGH_ROWS, LONGEST_ROW = 8, 1 << 20
# A strip of columns this tall stays in the second cache between passes. A lone pass does better in wide, low blocks.
TALLEST_STRIP, TALLEST_LONE_STRIP = 2048, 128
# The place of the array that has no memory.
POSITIONS = -1


class Stage(NamedTuple):
    """One job as it is planned. `work` counts the cycles of all its threads."""

    tiling: Tiling
    variant: Variant
    is_copy: bool
    work: Work

    def job(self, threads: int, partial_bytes: int) -> Job:
        if self.is_copy:
            return Sweep(self.tiling, None, []).job(threads)
        length, rows, _ = self.tiling.seen.lengths
        buffers = self.variant.scratch_bytes(rows, length)
        return Sweep(self.tiling, self.variant.routine(), buffers, partial_bytes).job(threads)


class Loop:
    """Making one compiles nothing. Without `strides`, it is for the problem's own.

    A graph is one job, unless it has reductions that no block can hold whole. Each of those is then taken block by
    block, and its partial results are reduced in turn. Blocks depend on the shape alone, and never on the threads.

    Each of `jobs` is a function that makes one, and the places of its arrays: among the call's, and then `temporaries`.
    """

    def __init__(self, problem: FusedProblem, target: Target, strides: Sequence[Shape] = ()) -> None:
        self.variants: list[Variant] = []
        self.jobs: list[tuple[Callable[[], Job], list[int]]] = []
        self.temporaries: list[tuple[int, np.dtype]] = []
        self._problem, self._target, self._stages = problem, target, list[tuple[Stage, int]]()
        given = problem.laid_out(strides) if strides else [*problem.inputs, *problem.outputs]
        self._arrays, self._given = dict(enumerate(given)), len(given)
        graph, operands = problem.graph, [*range(len(problem.operands))]
        outputs = [*range(len(operands), len(given))]
        if any(step.function in POSITION_REDUCTIONS for step in graph.steps):
            self._arrays[POSITIONS] = positions_of(problem.shape, problem.axes)
            graph = with_positions(graph, self._arrays[POSITIONS].dtype)
            operands.append(POSITIONS)
        if not problem.axes:
            self._add_elementwise(graph, problem.shape, operands + outputs)
        elif stage := self._whole_reductions(graph, operands + outputs):
            self._add(stage, operands + outputs)
        else:
            self._add_one_by_one(graph, operands, outputs)

    @property
    def walk(self) -> Walk:
        """A block of the first job, as its routine sees it."""
        return self._stages[0][0].tiling.seen

    @property
    def is_one_call(self) -> bool:
        """Whether one call of the routine, on the arrays themselves, does all the work."""
        tiling = self._stages[0][0].tiling
        return tiling.blocks == self.walk.lengths[2] == 1 and not (tiling.tiled or self._problem.axes)

    def work(self) -> Work:
        parts = list[Work]()
        for stage, threads in self._stages:
            share = ceil_divide(stage.tiling.tasks, threads) / stage.tiling.tasks
            parts.append({term: count * share for term, count in stage.work.items()})
            parts.append(traffic(bytes_moved(stage.tiling), threads, self._target))
        return summed(*parts)

    def build(self) -> Executable:
        jobs = [(make(), places) for make, places in self.jobs]
        routines, temporaries = [routine for job, _ in jobs for routine in job.routines], self.temporaries

        def run(*given: np.ndarray) -> int:
            arrays = [*given, *[np.empty(elements, dtype) for elements, dtype in temporaries]]
            for job, places in jobs:
                job.run(*[arrays[place] for place in places])
            return 0

        return Executable(run if temporaries else jobs[0][0].run, routines)

    def _add_elementwise(self, graph: Graph, shape: Shape, places: list[int]) -> None:
        walk = walk_over(shape, [self._arrays[place] for place in places])
        self._add(min(self._options(graph, walk, places), key=_cycles), places)

    def _whole_reductions(self, graph: Graph, places: list[int]) -> Stage | None:
        """One job for the whole graph, if its reduced axes merge into one, and a block can hold that."""
        problem = self._problem
        marker = problem.laid_like(problem.kept_shape, problem.dtype)
        walk = walk_over(problem.shape, [*(self._arrays[place] for place in places), marker])
        walk, (axis, *others) = _reduced_axes(walk)
        if others:
            return None
        walk = walk._replace(steps=walk.steps[:-1], itemsizes=walk.itemsizes[:-1])
        length, elements = walk.lengths[axis], math.prod(walk.lengths)
        is_innermost = axis == 0
        is_lone = len(graph.reductions) == 1 and len(problem.kept) == len(graph.outputs)
        tallest = TALLEST_LONE_STRIP if is_lone and not is_innermost else TALLEST_STRIP
        if length <= tallest or elements <= TASK_ELEMENTS:
            return min(self._options(graph, walk, places, axis, whole=True), key=_cycles)
        is_one_task = length <= TASK_ELEMENTS or (length <= LONGEST_ROW and elements >= ENOUGH_ROWS * length)
        if not (is_innermost and is_one_task):
            return None
        # Tiles of such long rows would not stay in cache.
        plain = self._options(graph, walk, places, axis, whole=True)[0]
        return None if "strided" in plain.variant.motions else plain

    def _add_one_by_one(self, graph: Graph, operands: list[int], outputs: list[int]) -> None:
        problem = self._problem
        for number in graph.reductions:
            result = self._temporary(problem.laid_like(problem.kept_shape, graph.steps[number].dtype))
            part, used = Graph.reaching(graph.steps, [number])
            places = [*(operands[operand] for operand in used), result]
            self._reduce(part, walk_over(problem.shape, [self._arrays[place] for place in places]), places)
            steps = [*graph.steps]
            steps[number] = Step("operand", (len(operands),), steps[number].dtype)
            graph, operands = Graph(tuple(steps), graph.outputs), [*operands, result]
        for shape in dict.fromkeys((problem.shape, problem.kept_shape)):
            if alike := [n for n, spec in enumerate(problem.outputs) if spec.shape == shape]:
                part, used = Graph.reaching(graph.steps, [graph.outputs[n] for n in alike])
                self._add_elementwise(part, shape, [*(operands[n] for n in used), *(outputs[n] for n in alike)])

    def _reduce(self, graph: Graph, walk: Walk, places: list[int]) -> None:
        """One axis at a time: the innermost if it is reduced and long, and otherwise the longest."""
        walk, reduced = _reduced_axes(walk)
        axis = 0 if reduced[0] == 0 and walk.lengths[0] >= LONG_ROW else max(reduced, key=walk.lengths.__getitem__)
        if len(reduced) == 1:
            stage = min(self._options(graph, walk, places, axis), key=_cycles)
            if stage.tiling.partial_results == 1:
                return self._add(stage, places)
        # Each block along the axis has its own array of partial results, which lies in the order of the walk.
        function, _, dtype = graph.steps[graph.outputs[0]]
        lengths = [1 if each == axis else length for each, length in enumerate(walk.lengths)]
        steps = [0 if n == 1 else math.prod(lengths[:each]) * dtype.itemsize for each, n in enumerate(lengths)]
        stage = min(self._options(graph, walk._replace(steps=[*walk.steps[:-1], steps]), places, axis), key=_cycles)
        steps[axis] = math.prod(lengths) * dtype.itemsize
        lengths[axis] = stage.tiling.partial_results
        partials = self._temporary(Spec(tuple(lengths), tuple(steps), dtype))
        self._add(stage, [*places[:-1], partials], steps[axis])
        order = [axis, *(each for each in reversed(range(len(lengths))) if each != axis)]
        rest = Walk.over(tuple(lengths), order, [steps, walk.steps[-1]], [dtype.itemsize] * 2)
        again = Graph((Step("operand", (0,), dtype), Step(function, (0,), dtype)), (1,))
        self._reduce(again, rest, [partials, places[-1]])

    def _options(
        self, graph: Graph, walk: Walk, places: list[int], reduced: int | None = None, whole: bool = False
    ) -> list[Stage]:
        """A stage for each tiling that is worth pricing. The first is the plain one."""
        inputs, counted = len(graph.operand_types), [n for n, place in enumerate(places) if place == POSITIONS]
        moving = [self._arrays[place].shape != () or n >= inputs for n, place in enumerate(places)]
        stages = []
        for tiling in tilings(walk.with_rank(3), self._target, inputs, reduced, whole, counted):
            variant = self._variant(graph, tiling, moving)
            is_copy = len(graph.steps) == len(graph.outputs) == 1 and bool(tiling.tiled)
            work = in_cycles(
                sweep_work(tiling, is_copy), scattered_runs(tiling), {} if is_copy else loop_work(variant, tiling)
            )
            stages.append(Stage(tiling, variant, is_copy, work))
        return stages

    def _variant(self, graph: Graph, tiling: Tiling, moving: list[bool]) -> Variant:
        seen = tiling.seen
        down = tuple(steps[1] != 0 for steps in seen.steps) if tiling.reduced else ()
        variant = Variant(graph, seen.motions(moving), span_of(self._target), down)
        length = seen.lengths[0]
        if math.prod(tiling.walk.lengths) < MANY_ROWS * length:
            return variant
        # Many short rows, such as the channels of a narrow layer, would leave much of their last step empty.
        spans = [variant.span_bytes >> n for n in range((variant.span_bytes // self._target.vector_bytes).bit_length())]
        narrower = [variant._replace(span_bytes=span) for span in spans]
        least = round_up(length, narrower[-1].lanes)
        return next(each for each in narrower if round_up(length, each.lanes) <= 1.2 * least)

    def _add(self, stage: Stage, places: list[int], partial_bytes: int = 0) -> None:
        threads = min(threads_for(_cycles(stage), bytes_moved(stage.tiling), self._target), stage.tiling.tasks)
        if self._problem.one_thread:
            threads = 1
        self._stages.append((stage, threads))
        self.variants.append(stage.variant)
        self.jobs.append((partial(stage.job, threads, partial_bytes), [n for n in places if n != POSITIONS]))

    def _temporary(self, spec: Spec) -> int:
        place = self._given + len(self.temporaries)
        self.temporaries.append((math.prod(spec.shape), spec.dtype))
        self._arrays[place] = spec
        return place


def _cycles(stage: Stage) -> float:
    return sum(stage.work.values())


def _reduced_axes(walk: Walk) -> tuple[Walk, list[int]]:
    """Those along which its last array stands still. If there is none, the walk gets one of length one."""
    if axes := [axis for axis, step in enumerate(walk.steps[-1]) if step == 0 and walk.lengths[axis] > 1]:
        return walk, axes
    return walk.with_rank(len(walk.lengths) + 1), [len(walk.lengths)]
