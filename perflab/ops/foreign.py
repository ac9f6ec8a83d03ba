"""Wraps a user's function so that it can stand where a compiled job does."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from perflab.core.errors import WrongAnswerError
from perflab.core.kernel import Kernel, Problem, Work
from perflab.core.target import Target
from perflab.ops.conv.cpu.setting import Epilogue, Packing, Program
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem


class _ForeignJob(NamedTuple):
    function: Callable[..., Any]
    problem: Problem
    epilogue: Epilogue | None

    def run(self, source: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> int:
        problem = self.problem
        if isinstance(problem, ConvProblem):
            arrays = source.reshape(problem.input_shape), weight, bias.astype(problem.dtype)
            result = self.function(
                *map(_read_only, arrays), problem.stride, problem.padding, problem.dilation, problem.groups
            )
        else:
            assert isinstance(problem, UpsampleProblem)
            shape = problem.input_shape if problem.backward else problem.size
            result = self.function(_read_only(source), shape, problem.scale_factor, problem.align_corners)
        if np.shape(result) != problem.output_shape:
            raise WrongAnswerError(
                f"the kernel gave shape {np.shape(result)}, where {problem} has {problem.output_shape}"
            )
        if self.epilogue:
            result = self.epilogue.applied_to(result, bias.dtype)
        out[...] = np.reshape(result, out.shape)
        return 0


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def foreign_kernel(
    name: str, function: Callable[..., Any], rejects: Callable[[Any], str | None] | None, dtypes: tuple[str, ...]
) -> Kernel[Any]:
    def reason(problem: Problem, target: Target) -> str | None:
        if problem.dtype.name not in dtypes:
            return f"registered for {', '.join(dtypes)} only"
        refusal = rejects(problem) if rejects else None
        return str(refusal) if refusal else None

    def work(problem: Problem, target: Target) -> Work:
        return {
            "calls": 1,
            "flops": problem.flops,
            "bytes": problem.least_bytes,
            "outputs": math.prod(problem.output_shape),
        }

    def build(problem: Problem, target: Target, strides: Any) -> Any:
        job: Any = _ForeignJob(function, problem, getattr(strides, "epilogue", None))
        return Program(job, Packing("as given", lambda weight: weight)) if isinstance(problem, ConvProblem) else job

    return Kernel(name, "a registered function", reason, work, build)
