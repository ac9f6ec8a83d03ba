"""Makes a user's function a candidate: checks it against the reference, times it, and adds it to the plans."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from perflab.api import planner
from perflab.api.conv import conv2d
from perflab.api.upsample import upsample_trilinear, upsample_trilinear_backward
from perflab.backends.cpu.pool import current_target
from perflab.backends.cuda import arrays
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.work import HOST
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.gpu_timing import take_gpu_turn
from perflab.bench.timing import Effort, best, race
from perflab.core.errors import InputError
from perflab.core.kernel import Kernel, Problem
from perflab.core.layout import FLOAT_TYPES, LAYOUTS
from perflab.ops import OPERATIONS
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.foreign import foreign_kernel
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.studies.calibration import calibration_problems
from perflab.studies.contenders import public_call, random_inputs

_OPERATIONS = conv2d, upsample_trilinear, upsample_trilinear_backward
_RESERVED = "torch", "onnxruntime", "chosen", "perflab", "fused", HOST
MOST_TIMED = 40
# Timing goes from small problems to large, and stops at a call this slow or after this long in all.
SLOW_CALL_SECONDS, MOST_SECONDS = 0.1, 15.0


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
    if not callable(kernel) or operation not in _OPERATIONS:
        raise TypeError(
            f"register takes a function, for perflab's conv2d or either upsample; got {kernel!r} for {operation!r}"
        )
    taken = {k.name for each in OPERATIONS.values() for k in each.all_kernels} - set(planner.State.registered)
    if not (isinstance(name, str) and name.isidentifier()) or name in (*taken, *_RESERVED):
        raise InputError(f"name={name!r} must be an identifier that perflab does not use itself")
    if not dtypes or not set(dtypes) <= set(FLOAT_TYPES) or device not in ("cpu", "cuda"):
        raise InputError(
            f"dtypes must be among {FLOAT_TYPES} and device 'cpu' or 'cuda', got {dtypes!r} and {device!r}"
        )

    if device == "cuda":
        cuda.current()
    candidate = foreign_kernel(name, kernel, rejects, tuple(dtypes), device)
    with _on_trial(operation.__name__, candidate):
        _check(candidate, list(_accepted(candidate, _awkward(operation.__name__), dtypes)))
        rates = _fit(candidate, operation.__name__, dtypes[0])
    planner.add_kernel(operation.__name__, candidate, rates)
    return kernel


def unregister(name: str) -> None:
    """Take a registered kernel out of the plans."""
    if name not in planner.State.registered:
        raise InputError(f"name={name!r} is not a registered kernel; those are {sorted(planner.State.registered)}")
    planner.remove_kernel(name)


@contextlib.contextmanager
def _on_trial(operation: str, kernel: Kernel[Any]) -> Iterator[None]:
    """It can be named but is never chosen. Afterwards all is as it was, an earlier kernel of that name included."""
    operations, registered = dict(OPERATIONS), dict(planner.State.registered)
    planner.add_kernel(operation, kernel, {"calls": 1e6})
    try:
        yield
    finally:
        OPERATIONS.update(operations)
        planner.State.registered = registered
        planner.State.epoch += 1


def _awkward(operation: str) -> Iterator[Any]:
    """Axes that all differ, sizes that divide by nothing, and every option."""
    if operation != "conv2d":
        sizes = (6, 10, 14), (7, 3, 11), (3, 5, 7), (1, 1, 1)
        for size, align, layout in product(sizes, (False, True), LAYOUTS):
            yield UpsampleProblem(
                operation.endswith("backward"), (2, 3, 3, 5, 7), size, None, align, np.dtype("f4"), layout
            )
        return
    geometries = (1, 0, 1), (1, "same", 1), (2, 1, 1), ((2, 1), ((0, 2), (1, 0)), 1), (1, "same", (1, 2))
    channels = (5, 7, 1), (16, 16, 1), (6, 9, 3), (5, 5, 5)
    for side, (inputs, filters, groups), geometry, layout in product(
        ((1, 1), (3, 3), (5, 5), (7, 7), (2, 3)), channels, geometries, LAYOUTS
    ):
        options = ConvOptions.checked((filters, inputs // groups, *side), *geometry, groups)
        yield ConvProblem.of(options, (2, inputs, 8, 9), "float32", layout, prepared=False)


def _accepted(kernel: Kernel[Any], problems: Iterator[Any], dtypes: Sequence[str]) -> Iterator[Problem]:
    for problem, dtype in product(problems, dtypes):
        if not kernel.rejects(typed := replace(problem, dtype=np.dtype(dtype)), current_target()):
            yield typed


def _check(kernel: Kernel[Any], problems: Sequence[Problem]) -> None:
    for problem in problems:
        inputs = random_inputs(problem)
        try:
            answer = public_call(problem, inputs)(kernel=kernel.name)
        except Exception as error:
            error.add_note(f"while perflab checked {kernel.name} on {problem}")
            raise
        expected = OPERATIONS[problem.operation].reference(problem, *inputs)
        check_answer(f"{kernel.name} on {problem}", answer, expected, TOLERANCES[problem.dtype.name])


def _seconds(kernel: Kernel[Any], problem: Problem) -> float:
    inputs = random_inputs(problem)
    if kernel.device == "cuda":
        call = partial(public_call(problem, [arrays.upload(array) for array in inputs]), kernel=kernel.name)
        return min(take_gpu_turn(call, 0.001))
    return best(race({"": partial(public_call(problem, inputs), kernel=kernel.name)}, Effort(2, 0.001))[""])


def _fit(kernel: Kernel[Any], operation: str, dtype: str) -> dict[str, float]:
    from perflab.dispatch.fit import Sample, fit_rates

    generated = (problem for problem in calibration_problems() if problem.operation == operation)
    problems = [
        *list(_accepted(kernel, _awkward(operation), [dtype]))[:3],
        *list(_accepted(kernel, generated, [dtype]))[:MOST_TIMED],
    ]
    if not problems:
        raise InputError(f"{kernel.name} rejects every problem that perflab could check it on")
    samples, deadline = [], time.monotonic() + MOST_SECONDS
    for problem in sorted(problems, key=lambda problem: problem.flops):
        _check(kernel, [problem])
        seconds = _seconds(kernel, problem)
        samples.append(Sample(kernel.work(problem, current_target()), seconds, seconds))
        if seconds > SLOW_CALL_SECONDS or time.monotonic() > deadline:
            break
    rates = fit_rates(samples)
    # Fitted on small problems alone, a slow kernel could look as if size cost it nothing.
    least = min(sample.seconds / sample.work["flops"] for sample in samples) / 2
    return rates | {"flops": max(rates["flops"], least)}
