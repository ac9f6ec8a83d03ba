"""`kernel`, `remove` and `tune` for the operations that perflab ships, and `register`, which spells `kernel`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from perflab.backends.cuda.work import HOST
from perflab.core.errors import InputError
from perflab.core.kernel import Kernel, plain_name
from perflab.core.layout import FLOAT_TYPES
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem
from perflab.dispatch.fit import fit_rates
from perflab.measure.calibration import time_kernels
from perflab.measure.devices import Device, device_named
from perflab.measure.registered import CheckedBuild
from perflab.ops.conv.op import conv2d
from perflab.runtime.explain import operation_of
from perflab.runtime.foreign import REGISTERED, Variant, foreign_kernel
from perflab.runtime.planner import check_device
from perflab.runtime.state import all_kernels, forget_plans
from perflab.tuning.subjects import Layers
from perflab.tuning.tunable import Tunable
from perflab.workloads.workload import Workload, load_workload

_RESERVED = "torch", "onnxruntime", "chosen", "perflab", HOST
MAX_TIMED = 40
# Timing goes from small problems to large, and stops at a call this slow or after this long in all.
SLOW_CALL_SECONDS, MAX_SECONDS = 0.1, 15.0


def register(
    kernel: Callable[..., Any] | None = None,
    *,
    operation: Any = conv2d,
    name: str | None = None,
    params: Mapping[str, Sequence[Any]] | None = None,
    rejects: Callable[..., str | None] | None = None,
    work: Callable[..., Any] | None = None,
    dtypes: Sequence[str] = ("float32",),
    device: str = "cpu",
) -> Any:
    """Add a function to this process's candidates for an operation, and return it. This is `operation.kernel`.

    For an operation of perflab's, the function returns the result, and is given these arguments:

    - A conv gives `x, weight, bias, stride, padding, dilation, groups`. `x` has a batch axis, `bias` is never None, and
      in 2D `padding` is `((top, bottom), (left, right))`. A transposed conv gives its own arguments in the same form.
    - `upsample_trilinear` gives `x, size, scale_factor, align_corners`, and its backward pass `grad, input_shape,
      scale_factor, align_corners`. `scale_factor` is three numbers if it sets the coordinates, or else None.
    - `interpolate`, `interpolate_argmax`, `zoom` and `resample` give their own arguments in order, keywords included,
      less `recompute_scale_factor`. Their problems have no `layout`.

    The arrays may have any strides, and must not be written to. Whether the function is repeatable, and what it does
    with NaN, is up to it.

    It is checked again before its first call with other shapes, options or strides, and after an edit to what it calls.
    That costs three calls of it and two of the reference. If it fails, the next best kernel runs, with a
    `TuningWarning`; a benchmark raises instead, and so does a call that names it where the plan would choose another.
    After 256 such checks it is chosen only for problems that it has passed on, so shapes that never repeat stay fast.

    Args:
        kernel: The function. Without it, this is a decorator.
        operation: One of perflab's, or one made by `perflab.operation`.
        name, params, rejects, work, dtypes, device: As for `perflab.conv2d.kernel`.

    Example:
        @perflab.register(rejects=only_plain_1x1)
        def blas_1x1(x, weight, bias, stride, padding, dilation, groups): ...
    """
    tunable = operation if isinstance(operation, Tunable) else Shipped(operation_of(operation))
    return tunable.kernel(kernel, name=name, params=params, rejects=rejects, work=work, dtypes=dtypes, device=device)


def unregister(name: str) -> None:
    """Take the kernel that was registered under `name` out of perflab's operations, with all its settings.

    Example:
        perflab.unregister("blas_1x1")
    """
    if name not in (registered := sorted({plain_name(k.name) for k in all_kernels() if k.summary == REGISTERED})):
        raise InputError(f"name={name!r} is not a registered kernel; those are {registered}")
    _remove_everywhere(name)


def add_tuning_calls() -> None:
    """Our operations stay plain functions, which are quicker to call and which torch can trace."""
    for operation in OPERATIONS.values():
        shipped = Shipped(operation)
        vars(operation.function).update(kernel=shipped.kernel, remove=shipped.remove, tune=shipped.tune)


class Shipped(Tunable):
    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def _subject(self, workload: Any, device: str | None) -> Layers:
        check_device(device)
        if workload is None:
            raise InputError(
                f"{self._operation.name} is tuned on the layers of a workload, such as workload='resnet18'"
            )
        loaded = workload if isinstance(workload, Workload) else load_workload(workload)
        return Layers(self._operation, loaded, device_named(device))

    def _replace(self, name: str, added: Sequence[Variant], dtypes: Sequence[str]) -> None:
        """Plans reach beyond any tuning, so a candidate needs its checks and its rates before it joins them."""
        if name in (*(k.name for k in all_kernels() if k.summary != REGISTERED), *_RESERVED):
            raise InputError(f"name={name!r} must be one that perflab does not use itself")
        if added and not (dtypes and set(dtypes) <= set(FLOAT_TYPES)):
            raise InputError(f"dtypes must be among {FLOAT_TYPES}, got {dtypes!r}")
        operation, before, priced = self._operation, self._operation.kernels, []
        builds = [CheckedBuild(foreign_kernel(variant, tuple(dtypes))) for variant in added]
        try:
            # With no rates they can be named, but are never chosen.
            operation.replace_kernels(name, [build.kernel() for build in builds])
            forget_plans()
            for build in builds:
                kernel = build.kernel()
                device = device_named(kernel.device)
                for problem in _accepted(kernel, operation.awkward(), dtypes, device):
                    build.check(problem, device.target)
                priced.append(replace(kernel, rates=_fit(build, operation, dtypes[0], device)))
        finally:
            operation.kernels = before
            forget_plans()
        _remove_everywhere(name)
        operation.replace_kernels(name, priced)
        forget_plans()


def _remove_everywhere(name: str) -> None:
    """A name stands for one kernel among all our operations."""
    for operation in OPERATIONS.values():
        operation.replace_kernels(name, [])
    forget_plans()


def _accepted(kernel: Kernel, problems: Iterable[Any], dtypes: Sequence[str], device: Device) -> list[Problem]:
    typed = (replace(problem, dtype=np.dtype(dtype)) for problem, dtype in product(problems, dtypes))
    return [problem for problem in typed if not kernel.rejects(problem, device.target)]


def _fit(build: CheckedBuild, operation: Operation, dtype: str, device: Device) -> dict[str, float]:
    kernel = build.kernel()
    problems = _accepted(kernel, operation.awkward(), [dtype], device)[:3]
    problems += _accepted(kernel, operation.samples(np.random.default_rng(0), "cpu"), [dtype], device)[:MAX_TIMED]
    if not problems:
        raise InputError(f"{kernel.name} rejects every problem that perflab could check it on")
    samples, deadline = [], time.monotonic() + MAX_SECONDS
    for problem in sorted(problems, key=lambda problem: problem.flops):
        build.check(problem, device.target)
        samples += [sample for _, sample in time_kernels([problem], {operation.name: [kernel]}, device)[0]]
        if samples[-1].seconds > SLOW_CALL_SECONDS or time.monotonic() > deadline:
            break
    rates = fit_rates(samples)
    # Fitted on small problems alone, a slow kernel could look as if size cost it nothing.
    least = min(sample.seconds / sample.work["flops"] for sample in samples) / 2
    return rates | {"flops": max(rates["flops"], least)}
