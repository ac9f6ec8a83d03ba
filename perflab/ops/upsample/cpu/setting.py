"""What every resampling kernel is given to plan with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.precision import Precision
from perflab.core.kernel import Executable
from perflab.core.layout import Shape, dense_strides
from perflab.core.target import Target
from perflab.ops.upsample.coordinates import Contributors, Neighbours
from perflab.ops.upsample.problem import UpsampleProblem


class Strides(NamedTuple):
    """In elements."""

    source: Shape
    out: Shape

    @staticmethod
    def dense(problem: UpsampleProblem) -> "Strides":
        return Strides(
            *(dense_strides(shape, problem.layout) for shape in (problem.source_shape, problem.output_shape))
        )


@dataclass(frozen=True)
class Setting(Precision):
    problem: UpsampleProblem
    target: Target
    strides: Strides

    def tables(self) -> list[Neighbours | Contributors]:
        """For depth, height and width."""
        backward = self.problem.backward
        self.problem.check_tables_fit()
        return [
            axis.contributors(self.dtype) if backward else axis.neighbours(self.dtype) for axis in self.problem.axes
        ]

    def job(
        self, task: Callable[..., int], parameters: tuple[Any, ...], count: int, threads: int, scratch: int
    ) -> Executable:
        """A job that reads its first array and writes its last."""
        pointers = self.stored, self.stored, self.computed
        return Executable(Job(task, pointers, parameters, count, threads, scratch * self.dtype.itemsize).run)
