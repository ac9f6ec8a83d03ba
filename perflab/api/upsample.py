"""upsample_trilinear and its backward pass."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from perflab.api.arrays import (
    Frozen,
    Spec,
    checked_out,
    element_strides,
    fill,
    frozen,
    like,
    readable,
    strides_of,
    view_of,
)
from perflab.api.gpu_arrays import beside, checked_gpu_out, gpu_view, is_on_gpu, produce
from perflab.api.planner import PLANS_KEPT, State, build, build_on_gpu, check_names, plan_for
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.backends.cuda import arrays as cuda_arrays
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.device import DeviceArray
from perflab.core.layout import Shape, dense_strides, layout_of
from perflab.core.target import Gpu
from perflab.dispatch.plan import Plan
from perflab.ops.upsample.cpu.setting import Strides
from perflab.ops.upsample.cuda.tables import GpuResampling
from perflab.ops.upsample.problem import UpsampleProblem, check_volume


def upsample_trilinear(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """Resample `x` (N, C, D, H, W) to `size`, or by `scale_factor`, with PyTorch's coordinates.

    Each takes one number or three, and may grow or shrink. The result has the type and memory order of `x`.
    """
    return _run(False, x, (size, scale_factor, align_corners, recompute_scale_factor), out, kernel, device)


def upsample_trilinear_backward(
    grad: Any,
    input_shape: Any,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    """The gradient with respect to the input of `upsample_trilinear`, given `grad` for its output.

    Pass the options that the forward call had. The result has the same bits at every thread count.
    """
    return _run(True, grad, (input_shape, scale_factor, align_corners, recompute_scale_factor), out, kernel, device)


def plan_forward(
    x: Any, size: Any = None, scale_factor: Any = None, align_corners: bool = False, **keywords: Any
) -> Plan:
    return _plan(False, x, (size, scale_factor, align_corners), **keywords)


def plan_backward(
    grad: Any, input_shape: Any, scale_factor: Any = None, align_corners: bool = False, **keywords: Any
) -> Plan:
    return _plan(True, grad, (input_shape, scale_factor, align_corners), **keywords)


def _plan(
    backward: bool, source: Any, options: tuple[Any, ...], *,
    recompute_scale_factor: bool = False, out: Any = None, kernel: Any = None, device: Any = None,
    gpu: Gpu | None = None,
) -> Plan:  # fmt: skip
    resident = is_on_gpu(source)
    volume = (gpu_view if resident else view_of)(_name(backward), source)
    problem = _problem(backward, volume.shape, volume.strides, volume.dtype, frozen(*options, recompute_scale_factor))
    if out is not None:
        (checked_gpu_out if resident else checked_out)(out, problem.output_shape, problem.dtype)
    return plan_for(problem, kernel, device, resident=resident, gpu=gpu)


def _run(
    backward: bool, source: Any, options: tuple[Any, ...], out: Any, kernel: str | None, device: str | None
) -> Any:
    check_names(kernel, device)
    if type(source) is not np.ndarray and is_on_gpu(source):
        return _run_on_gpu(backward, source, options, out, kernel, device)
    volume = readable(_name(backward), source)
    key = frozen(*options)

    def compute(target: np.ndarray | None) -> np.ndarray:
        job, allocate = _bind(
            backward,
            volume.shape,
            volume.strides,
            volume.dtype,
            strides_of(target),
            kernel,
            device,
            State.epoch,
            key,
        )
        if target is None:
            target = allocate()
        if job:
            job.run(volume, target)
        return target

    if out is None:
        return like(source, compute(None))
    problem = _problem(backward, volume.shape, volume.strides, volume.dtype, key)
    fill(checked_out(out, problem.output_shape, problem.dtype), (volume,), compute)
    return out


def _run_on_gpu(
    backward: bool, source: Any, options: tuple[Any, ...], out: Any, kernel: str | None, device: str | None
) -> Any:
    with beside(source):
        volume = gpu_view(_name(backward), source)
        spec = volume.shape, volume.strides, volume.dtype
        problem, program = _bind_on_gpu(backward, spec, kernel, device, cuda.current(), State.epoch, frozen(*options))

        def compute(result: DeviceArray) -> None:
            if program:
                program(cuda_arrays.dense(volume, problem.layout), result)
            else:
                answer = _run(backward, cuda_arrays.download(volume), options, None, kernel, "cpu")
                cuda_arrays.copy(cuda_arrays.upload(answer), result)

        return produce(problem, source, [volume], out, compute)


def _name(backward: bool) -> str:
    return "grad" if backward else "x"


def _problem(backward: bool, shape: Shape, strides: Shape, dtype: np.dtype, options: Frozen) -> UpsampleProblem:
    check_volume(_name(backward), shape)
    checked = UpsampleProblem.backward_of if backward else UpsampleProblem.forward_of
    return checked(shape, dtype.name, layout_of(shape, strides), *options[0])


@lru_cache(PLANS_KEPT)
def _bind(
    backward: bool, shape: Shape, strides: Shape, dtype: np.dtype, out_strides: Shape | None,
    kernel: str | None, device: str | None, epoch: int, options: Frozen,
) -> tuple[Job | None, Callable[[], np.ndarray]]:  # fmt: skip
    """The compiled plan, or None for an empty batch, and a maker of outputs."""
    problem = _problem(backward, shape, strides, dtype, options)
    if out_strides is None:
        check_fits("the output", problem.output_shape, dtype)
    out_steps = (
        element_strides(out_strides, dtype) if out_strides else dense_strides(problem.output_shape, problem.layout)
    )
    plan = plan_for(problem, kernel, device)
    job = build(plan, Strides(element_strides(strides, dtype), out_steps)) if 0 not in shape else None
    return job, output_allocator(problem.output_shape, dtype, out_steps)


@lru_cache(PLANS_KEPT)
def _bind_on_gpu(
    backward: bool, spec: Spec, kernel: str | None, device: str | None, gpu: cuda.Device, epoch: int, options: Frozen
) -> tuple[UpsampleProblem, GpuResampling | None]:
    """There is no program for an empty batch, or if the caller asks for the CPU."""
    problem = _problem(backward, *spec, options)
    plan = plan_for(problem, kernel, device, resident=True)
    cuda_arrays.check_fits(problem.output_shape, problem.dtype)
    return problem, build_on_gpu(plan) if plan.device == "cuda" and 0 not in spec[0] else None
