"""A fused problem as a job on the CPU."""

from collections.abc import Sequence

import numpy as np

from perflab.backends.cpu.traffic import threads_for
from perflab.core.kernel import Executable
from perflab.core.layout import Shape
from perflab.core.target import Target
from perflab.ops.fusion.problem import FusedProblem
from perflab.ops.fusion.variant import Variant, span_of

# Fewer would not repay compiling another loop.
MANY_ROWS = 4096


class Loop:
    """Making one compiles nothing."""

    def __init__(self, problem: FusedProblem, target: Target, strides: Sequence[Shape]) -> None:
        self.walk, costs = problem.walk(strides), problem.costs
        moving = [spec.shape != () for spec in problem.inputs] + [True] * len(problem.outputs)
        self.variant = Variant(problem.graph, self.walk.motions(moving), span_of(target))
        # Many short rows, such as the channels of a narrow layer, would leave most of each step's lanes empty.
        (length, rows, *_), variant = self.walk.lengths, self.variant
        while rows >= MANY_ROWS and variant.lanes >= 2 * length and variant.span_bytes > target.vector_bytes:
            self.variant = variant = variant._replace(span_bytes=variant.span_bytes // 2)
        self._threads = threads_for(costs.operations / target.lanes(np.dtype(np.float32)), costs.fused_bytes, target)

    def build(self) -> Executable:
        job = self.walk.job(self.variant.routine(), self._threads)
        return Executable(job.run, job.routines)
