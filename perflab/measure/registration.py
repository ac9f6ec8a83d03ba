"""Makes a user's function a candidate: checks it against the reference, times it, and adds it to the plans."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from perflab.backends.cuda.work import HOST
from perflab.core.errors import InputError
from perflab.core.kernel import Kernel
from perflab.core.layout import FLOAT_TYPES
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem
from perflab.dispatch.fit import fit_rates
from perflab.measure.calibration import time_kernels
from perflab.measure.checking import check_kernel
from perflab.measure.devices import Device, device_named
from perflab.ops.conv.op import conv2d
from perflab.runtime.explain import operation_of
from perflab.runtime.foreign import REGISTERED, foreign_kernel
from perflab.runtime.state import all_kernels, forget_plans

_RESERVED = "torch", "onnxruntime", "chosen", "perflab", HOST
MAX_TIMED = 40
# Timing goes from small problems to large, and stops at a call this slow or after this long in all.
SLOW_CALL_SECONDS, MAX_SECONDS = 0.1, 15.0


def register(
    kernel: Callable[..., Any] | None = None,
    *,
    operation: Callable[..., Any] = conv2d,
    name: str | None = None,
    rejects: Callable[[Any], str | None] | None = None,
    dtypes: Sequence[str] = ("float32",),
    device: str = "cpu",
) -> Any:
    """Add `kernel` to this process's candidates for `operation`, and return it. Also works as a decorator.

    `rejects(problem)` gives the reason that it cannot run a problem, or None. With `device="cuda"` it gets
    CuPy arrays. A wrong answer raises `WrongAnswerError`. See docs/your-own-work.md for the signatures.
    """
    if kernel is None:
        return partial(register, operation=operation, name=name, rejects=rejects, dtypes=dtypes, device=device)
    name = name or getattr(kernel, "__name__", "")
    if not callable(kernel):
        raise TypeError(f"register takes a function, got {kernel!r}")
    known, taken = operation_of(operation), [k.name for k in all_kernels() if k.summary != REGISTERED]
    if not (isinstance(name, str) and name.isidentifier()) or name in (*taken, *_RESERVED):
        raise InputError(f"name={name!r} must be an identifier that perflab does not use itself")
    if not dtypes or not set(dtypes) <= set(FLOAT_TYPES) or device not in ("cpu", "cuda"):
        raise InputError(
            f"dtypes must be among {FLOAT_TYPES} and device 'cpu' or 'cuda', got {dtypes!r} and {device!r}"
        )

    measured_on, before = device_named(device), known.kernels
    candidate = foreign_kernel(name, kernel, rejects, tuple(dtypes), device)
    try:
        # With no rates it can be named, but is never chosen.
        _set_kernels(known, [*(k for k in before if k.name != name), candidate])
        for problem in _accepted(candidate, known.awkward(), dtypes, measured_on):
            check_kernel(name, problem)
        rates = _fit(candidate, known, dtypes[0], measured_on)
    finally:
        _set_kernels(known, before)
    _remove(name)
    _set_kernels(known, [*known.kernels, replace(candidate, rates=rates)])
    return kernel


def unregister(name: str) -> None:
    """Take a registered kernel out of the plans."""
    if name not in (registered := sorted(k.name for k in all_kernels() if k.summary == REGISTERED)):
        raise InputError(f"name={name!r} is not a registered kernel; those are {registered}")
    _remove(name)


def _remove(name: str) -> None:
    for operation in OPERATIONS.values():
        _set_kernels(operation, [kernel for kernel in operation.kernels if kernel.name != name])


def _set_kernels(operation: Operation, kernels: Sequence[Kernel]) -> None:
    operation.kernels = tuple(kernels)
    forget_plans()


def _accepted(kernel: Kernel, problems: Iterable[Any], dtypes: Sequence[str], device: Device) -> list[Problem]:
    typed = (replace(problem, dtype=np.dtype(dtype)) for problem, dtype in product(problems, dtypes))
    return [problem for problem in typed if not kernel.rejects(problem, device.target)]


def _fit(kernel: Kernel, operation: Operation, dtype: str, device: Device) -> dict[str, float]:
    problems = _accepted(kernel, operation.awkward(), [dtype], device)[:3]
    problems += _accepted(kernel, operation.samples(np.random.default_rng(0), "cpu"), [dtype], device)[:MAX_TIMED]
    if not problems:
        raise InputError(f"{kernel.name} rejects every problem that perflab could check it on")
    samples, deadline = [], time.monotonic() + MAX_SECONDS
    for problem in sorted(problems, key=lambda problem: problem.flops):
        check_kernel(kernel.name, problem)
        samples += [sample for _, sample in time_kernels([problem], {operation.name: [kernel]}, device)[0]]
        if samples[-1].seconds > SLOW_CALL_SECONDS or time.monotonic() > deadline:
            break
    rates = fit_rates(samples)
    # Fitted on small problems alone, a slow kernel could look as if size cost it nothing.
    least = min(sample.seconds / sample.work["flops"] for sample in samples) / 2
    return rates | {"flops": max(rates["flops"], least)}
