"""upsample_trilinear and its backward pass."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from perflab.api.arrays import Frozen, checked_out, element_strides, fill, frozen, like, readable, strides_of, view_of
from perflab.api.planner import PLANS_KEPT, State, build, check_names, plan_for
from perflab.backends.cpu.job import UNUSED, Job
from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.core.layout import Shape, dense_strides, layout_of
from perflab.dispatch.plan import Plan
from perflab.ops.upsample.cpu.setting import Strides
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
) -> Plan:  # fmt: skip
    volume = view_of(_name(backward), source)
    problem = _problem(backward, volume.shape, volume.strides, volume.dtype, frozen(*options, recompute_scale_factor))
    if out is not None:
        checked_out(out, problem.output_shape, problem.dtype)
    return plan_for(problem, kernel, device)


def _run(
    backward: bool, source: Any, options: tuple[Any, ...], out: Any, kernel: str | None, device: str | None
) -> Any:
    volume = readable(_name(backward), source)
    check_names(kernel, device)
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
            job.run(volume, UNUSED, UNUSED, target)
        return target

    if out is None:
        return like(source, compute(None))
    problem = _problem(backward, volume.shape, volume.strides, volume.dtype, key)
    fill(checked_out(out, problem.output_shape, problem.dtype), (volume,), compute)
    return out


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
