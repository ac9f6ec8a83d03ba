"""A fused problem as a job on the CPU."""

from collections.abc import Sequence

import numpy as np

from perflab.backends.cpu.traffic import threads_for
from perflab.core.kernel import Executable
from perflab.core.layout import Shape
from perflab.core.target import Target
from perflab.ops.fusion.problem import FusedProblem
from perflab.ops.fusion.variant import Variant, span_of


class Loop:
    """Making one compiles nothing."""

    def __init__(self, problem: FusedProblem, target: Target, strides: Sequence[Shape]) -> None:
        self.walk, costs = problem.walk(strides), problem.costs
        moving = [spec.shape != () for spec in problem.inputs] + [True] * len(problem.outputs)
        self.variant = Variant(problem.graph, self.walk.motions(moving), span_of(target))
        self._threads = threads_for(costs.operations / target.lanes(np.dtype(np.float32)), costs.fused_bytes, target)

    def build(self) -> Executable:
        job = self.walk.job(self.variant.routine(), self._threads)
        return Executable(job.run, job.routines)
