"""Runs a GPU kernel on host arrays, standing where a compiled job does."""

from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import Device, DeviceArray
from perflab.core.kernel import Problem
from perflab.core.layout import arranged
from perflab.ops.conv.cpu.setting import Epilogue, Packing, Program
from perflab.ops.conv.cuda.setting import GpuConv
from perflab.ops.conv.problem import ConvProblem


class _OffloadedJob(NamedTuple):
    gpu: Device
    program: Any
    problem: Problem
    epilogue: Epilogue | None

    def run(self, source: np.ndarray, weights: DeviceArray, bias: np.ndarray, out: np.ndarray) -> int:
        problem, shape = self.problem, self.problem.output_shape
        if source.ndim == 3:
            source, out = source[None], out[None]
        with self.gpu.selected():
            x = arrays.upload(arranged(source, problem.layout))
            result = arrays.empty_in(problem.layout, shape, problem.dtype)
            if isinstance(self.program, GpuConv):
                self.program.run(x, weights, arrays.upload(bias.astype(problem.dtype)), result)
            else:
                self.program(x, result)
            arrays.download(result, out)
        if self.epilogue:
            out[...] = self.epilogue.applied_to(out, bias.dtype)
        return 0


def offloaded(gpu: Device, program: Any, problem: Problem, strides: Any) -> Any:
    job: Any = _OffloadedJob(gpu, program, problem, getattr(strides, "epilogue", None))
    if not isinstance(problem, ConvProblem):
        return job
    return Program(job, weights_on(gpu, program, kept=problem.prepared))


def weights_on(gpu: Device, program: GpuConv, kept: bool) -> Packing:
    def upload(weights: np.ndarray) -> DeviceArray:
        with gpu.selected():
            return arrays.upload(np.ascontiguousarray(weights.transpose(program.weight_axes)), kept)

    return Packing((gpu, program.weight_axes), upload)
