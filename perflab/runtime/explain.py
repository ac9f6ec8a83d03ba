"""explain: the plan of a call, without the call."""

import inspect
from collections.abc import Callable
from typing import Any

from perflab.backends.cuda.specs import published_gpu
from perflab.core.arguments import frozen
from perflab.core.operation import OPERATIONS, Operation
from perflab.dispatch.plan import Plan
from perflab.runtime.arrays import beside, is_on_gpu
from perflab.runtime.call import Call, Constants


def explain(operation: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan that `operation(*args, **kwargs)` would follow. Nothing is compiled, run or timed.

    Args:
        operation: One of perflab's, a layer such as `Conv2d`, your own, a fused function or an optimised model.
        *args, **kwargs: Those of the call. For a conv or a resampling, `gpu="H100"` plans as if that GPU were here,
            from its published specification.

    Example:
        plan = perflab.explain(perflab.conv2d, x, weight, padding=1)
        plan.chosen, plan.candidates[0].seconds
    """
    with beside(next(filter(is_on_gpu, (*args, *kwargs.values())), None)):
        if own := getattr(type(operation), "__perflab_plan__", None):
            return own(operation, *args, **kwargs)
        known, gpu = operation_of(operation), kwargs.pop("gpu", None)
        bound = inspect.signature(operation).bind(*args, **kwargs)
        bound.apply_defaults()
        *arguments, out, kernel, device = known.settled(*bound.arguments.values())
        values, options = arguments[: len(known.arrays)], arguments[len(known.arrays) :]
        return plan_of_call(known, values, options, None, out=out, kernel=kernel, device=device, gpu=gpu)


def operation_of(function: Callable[..., Any]) -> Operation:
    for operation in OPERATIONS.values():
        if operation.function is function:
            return operation
    raise TypeError(f"operation must be one of perflab's, such as conv2d or upsample_trilinear, got {function!r}")


def plan_of_call(
    operation: Operation,
    values: Any,
    options: Any,
    constants: Constants | None,
    *,
    out: Any = None,
    kernel: Any = None,
    device: Any = None,
    gpu: Any = None,
) -> Plan:
    named = None if gpu is None else published_gpu(gpu)
    return Call(operation, values, frozen(*options), out, kernel, device, constants, named).plan
