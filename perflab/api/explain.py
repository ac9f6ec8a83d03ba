"""explain: the plan of a call, without the call."""

import contextlib
from collections.abc import Callable
from typing import Any

from perflab.api.conv import Conv2d, conv2d, plan_conv2d, plan_layer
from perflab.api.fuse import FusedFunction
from perflab.api.fusion_plan import plan_fused
from perflab.api.gpu_arrays import beside, is_on_gpu
from perflab.api.upsample import plan_backward, plan_forward, upsample_trilinear, upsample_trilinear_backward
from perflab.backends.cuda.specs import published_gpu
from perflab.dispatch.plan import Plan

_PLANNERS: dict[Callable[..., Any], Callable[..., Plan]] = {
    conv2d: plan_conv2d,
    upsample_trilinear: plan_forward,
    upsample_trilinear_backward: plan_backward,
}


def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan that `operation(*args, **kwargs)` would follow. Nothing is compiled, run or timed.

    For a conv or a resampling, `gpu="H100"` plans as if that GPU were here, from its published specification.
    """
    if not isinstance(operation, FusedFunction) and kwargs.get("gpu") is not None:
        kwargs["gpu"] = published_gpu(kwargs["gpu"])
    resident = next(filter(is_on_gpu, (*args, *kwargs.values())), None)
    with contextlib.nullcontext() if resident is None else beside(resident):
        return _plan(operation, args, kwargs)


def _plan(operation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan:
    if isinstance(operation, Conv2d):
        return plan_layer(operation, *args, **kwargs)
    if isinstance(operation, FusedFunction):
        return plan_fused(operation, *args, **kwargs)
    for function, planner in _PLANNERS.items():
        if operation is function:
            return planner(*args, **kwargs)
    names = ", ".join(function.__name__ for function in _PLANNERS)
    raise TypeError(f"operation must be a Conv2d, a fused function or one of perflab's {names}, got {operation!r}")
