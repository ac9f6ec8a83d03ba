"""Makes a user's function a candidate: checks it against the reference, times it, and adds it to the plans."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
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
from perflab.runtime.foreign import REGISTERED, foreign_kernel, variants
from perflab.runtime.state import all_kernels, forget_plans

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
    """Add `kernel` to this process's candidates for `operation`, and return it. Also works as a decorator.

    For a user's operation this is its `.kernel`. For one of ours, the function is checked and timed at once, and a
    wrong answer raises `WrongAnswerError`. It is checked again before its first call on any other problem. See
    docs/your-own-work.md for the signatures.
    """
    options: dict[str, Any] = {"name": name, "params": params, "rejects": rejects, "work": work, "device": device}
    if kernel is None:
        return partial(register, operation=operation, dtypes=dtypes, **options)
    if isinstance(operation, Operation):
        return operation.kernel(kernel, **options)  # type: ignore[attr-defined]
    builds = [CheckedBuild(foreign_kernel(variant, tuple(dtypes))) for variant in variants(kernel, **options)]
    candidates = [build.kernel() for build in builds]
    known, name = operation_of(operation), plain_name(candidates[0].name)
    if name in (*(k.name for k in all_kernels() if k.summary != REGISTERED), *_RESERVED):
        raise InputError(f"name={name!r} must be one that perflab does not use itself")
    if not dtypes or not set(dtypes) <= set(FLOAT_TYPES):
        raise InputError(f"dtypes must be among {FLOAT_TYPES}, got {dtypes!r}")

    measured_on, before, priced = device_named(device), known.kernels, []
    try:
        # With no rates they can be named, but are never chosen.
        _set_kernels(known, [*(k for k in before if plain_name(k.name) != name), *candidates])
        for build, candidate in zip(builds, candidates, strict=True):
            for problem in _accepted(candidate, known.awkward(), dtypes, measured_on):
                build.check(problem, measured_on.target)
            priced.append(replace(candidate, rates=_fit(build, known, dtypes[0], measured_on)))
    finally:
        _set_kernels(known, before)
    _remove(name)
    _set_kernels(known, [*known.kernels, *priced])
    return kernel


def unregister(name: str) -> None:
    """Take a kernel that was registered for an operation of ours out of the plans, with all its settings."""
    if name not in (registered := sorted({plain_name(k.name) for k in all_kernels() if k.summary == REGISTERED})):
        raise InputError(f"name={name!r} is not a registered kernel; those are {registered}")
    _remove(name)


def _remove(name: str) -> None:
    for operation in OPERATIONS.values():
        _set_kernels(operation, [kernel for kernel in operation.kernels if plain_name(kernel.name) != name])


def _set_kernels(operation: Operation, kernels: Sequence[Kernel]) -> None:
    operation.kernels = tuple(kernels)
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
