"""Wraps a user's function so that it can stand where a compiled job does."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.core.errors import WrongAnswerError
from perflab.core.kernel import Kernel, Problem, Work
from perflab.core.target import Gpu, Target
from perflab.ops.conv.cpu.setting import Epilogue, Packing, Program
from perflab.ops.conv.cuda.setting import GpuConv
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem


class _ForeignJob(NamedTuple):
    function: Callable[..., Any]
    problem: Problem
    epilogue: Epilogue | None

    def run(self, source: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> int:
        result = _called(self.function, self.problem, _read_only, source, weight, bias.astype(self.problem.dtype))
        if self.epilogue:
            result = self.epilogue.applied_to(result, bias.dtype)
        out[...] = np.reshape(result, out.shape)
        return 0


def _called(
    function: Callable[..., Any], problem: Problem, guard: Callable[[Any], Any], source: Any, *weights: Any
) -> Any:
    if isinstance(problem, ConvProblem):
        inputs = map(guard, (source.reshape(problem.input_shape), *weights))
        result = function(*inputs, problem.stride, problem.padding, problem.dilation, problem.groups)
    else:
        assert isinstance(problem, UpsampleProblem)
        shape = problem.input_shape if problem.backward else problem.size
        result = function(guard(source), shape, problem.scale_factor, problem.align_corners)
    if (shape := getattr(result, "shape", None) or np.shape(result)) != problem.output_shape:
        raise WrongAnswerError(f"the kernel gave shape {shape}, where {problem} has {problem.output_shape}")
    return result


def _on_gpu(function: Callable[..., Any], problem: Problem) -> Any:
    def run(*given: Any) -> None:
        *inputs, out = given
        if inputs[-1] is None:
            inputs[-1] = arrays.upload(np.zeros(out.shape[1], out.dtype))
        result = _called(function, problem, lambda array: array, *inputs)
        if not arrays.is_device_array(result):
            raise WrongAnswerError(f"a kernel for device='cuda' must return a CuPy array, got {type(result).__name__}")
        arrays.copy(result, out)

    return GpuConv(run, (0, 1, 2, 3)) if isinstance(problem, ConvProblem) else run


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def foreign_kernel(
    name: str,
    function: Callable[..., Any],
    rejects: Callable[[Any], str | None] | None,
    dtypes: tuple[str, ...],
    device: str,
) -> Kernel[Any]:
    def reason(problem: Problem, target: Target | Gpu) -> str | None:
        if problem.dtype.name not in dtypes:
            return f"registered for {', '.join(dtypes)} only"
        refusal = rejects(problem) if rejects else None
        return str(refusal) if refusal else None

    def work(problem: Problem, target: Target | Gpu) -> Work:
        return {
            "calls": 1,
            "flops": problem.flops,
            "bytes": problem.least_bytes,
            "outputs": math.prod(problem.output_shape),
        }

    def build(problem: Problem, target: Target | Gpu, strides: Any) -> Any:
        if device == "cuda":
            return _on_gpu(function, problem)
        job: Any = _ForeignJob(function, problem, getattr(strides, "epilogue", None))
        return Program(job, Packing("as given", lambda weight: weight)) if isinstance(problem, ConvProblem) else job

    return Kernel(name, "a registered function", reason, work, build, device)
