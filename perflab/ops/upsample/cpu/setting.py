"""What every resampling kernel is given to plan with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.types import PointerType
from perflab.core.layout import Shape, compute_type, dense_strides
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
class Setting:
    problem: UpsampleProblem
    target: Target
    strides: Strides

    @property
    def dtype(self) -> np.dtype:
        return compute_type(self.problem.dtype)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def stored(self) -> PointerType:
        return PointerType(self.problem.dtype, self.lanes)

    @property
    def computed(self) -> PointerType:
        return PointerType(self.dtype, self.lanes)

    def tables(self) -> list[Neighbours | Contributors]:
        """For depth, height and width."""
        backward = self.problem.backward
        return [
            axis.contributors(self.dtype) if backward else axis.neighbours(self.dtype) for axis in self.problem.axes
        ]

    def job(self, task: Callable[..., int], parameters: tuple[Any, ...], count: int, threads: int, scratch: int) -> Job:
        """A job that reads its first array and writes its last."""
        pointers = self.stored, self.computed, self.computed, self.stored, self.computed
        return Job(task, pointers, parameters, count, threads, scratch * self.dtype.itemsize)
