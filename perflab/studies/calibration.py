"""Times every kernel on generated problems and fits this machine's cost model."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from perflab.api import planner
from perflab.backends.cpu.compiler import CompileLog
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device as cuda
from perflab.bench.timing import Effort, best, race
from perflab.core.errors import CalibrationWarning
from perflab.core.kernel import Problem
from perflab.core.target import fingerprint
from perflab.dispatch.rates import Calibration, Rates, calibration_path
from perflab.ops import OPERATIONS
from perflab.studies.contenders import public_call, random_inputs
from perflab.studies.gpu_calibration import measure_gpu
from perflab.studies.progress import progress_bar

if TYPE_CHECKING:
    from perflab.dispatch.fit import Sample

# Compiling is not counted. On a slow machine the fit makes do with the problems timed so far.
MOST_SECONDS = 90.0
# Racing several problems at once spreads each one's rounds over more time than a slow spell lasts.
PROBLEMS_PER_RACE = 20
EFFORT = Effort(rounds=4, turn_seconds=0.0008)


def calibrate(*, device: str | None = None, progress: bool = True) -> None:
    """Measure this machine at the current thread count, store its cost model, and plan with it from now on.

    It covers the GPU too if there is one; `device` limits it to "cpu" or "cuda". It takes under two minutes once
    the kernels are compiled. What is not measured again keeps its rates.
    """
    calibration = extended(planner.own_calibration(), device, progress)
    planner.use_calibration(calibration)
    try:
        calibration.write(calibration_path())
    except OSError as error:
        message = f"The calibration holds only for this process, because it could not be stored: {error}"
        warnings.warn(message, CalibrationWarning, stacklevel=2)


def ensure_calibrated(progress: bool) -> None:
    own = planner.own_calibration()
    if own is None or planner.get_num_threads() not in own.rates:
        calibrate(device="cpu", progress=progress)


def extended(earlier: Calibration | None, device: str | None, progress: bool) -> Calibration:
    """With fresh rates for the current thread count, for the GPU, or for both."""
    planner.check_device(device)
    rates, gpu = (dict(earlier.rates), earlier.gpu) if earlier else ({}, None)
    if device == "cuda" or (device is None and not cuda.why_unavailable()):
        gpu = measure_gpu(calibration_problems(), progress)
    if device != "cuda":
        rates[planner.get_num_threads()] = measure_rates(progress)
    return Calibration(fingerprint(host_target()), rates, gpu)


def calibration_problems() -> list[Problem]:
    """The same on every machine, and shuffled so that any prefix holds every operation."""
    rng = np.random.default_rng(2025)
    problems = [op.sample(rng) for op in OPERATIONS.values() for _ in range(op.calibration_samples)]
    return [problems[i] for i in rng.permutation(len(problems))]


def measure_rates(progress: bool) -> Rates:
    from perflab.dispatch.fit import fit_kernels

    problems = calibration_problems()
    samples: dict[str, list[Sample]] = defaultdict(list)
    measuring_time = _stopwatch()
    with progress_bar(f"Calibrating at {planner.get_num_threads()} thread(s)", len(problems), progress) as advance:
        for first in range(0, len(problems), PROBLEMS_PER_RACE):
            if measuring_time() > MOST_SECONDS:
                break
            for kernel, sample in measure(problems[first : first + PROBLEMS_PER_RACE], advance):
                samples[kernel].append(sample)
    return fit_kernels(samples)


def measure(problems: Sequence[Problem], advance: Callable[[], None]) -> Iterator[tuple[str, Sample]]:
    from perflab.dispatch.fit import Sample

    calls = {}
    for problem in problems:
        call = public_call(problem, random_inputs(problem))
        for candidate in planner.plan_for(problem, device="cpu").candidates:
            if not candidate.rejected and candidate.name not in planner.State.registered:
                calls[problem, candidate.name] = partial(call, kernel=candidate.name)
                calls[problem, candidate.name]()
        advance()
    times = {key: best(rounds) for key, rounds in race(calls, EFFORT).items()}
    target = host_target(planner.get_num_threads())
    for (problem, name), seconds in times.items():
        fastest = min(time for (other, _), time in times.items() if other == problem)
        yield name, Sample(OPERATIONS[problem.operation].kernel(name).work(problem, target), seconds, fastest)


def _stopwatch() -> Callable[[], float]:
    """Seconds since now, less those spent compiling."""
    start = time.perf_counter() - CompileLog.seconds
    return lambda: time.perf_counter() - CompileLog.seconds - start


@contextlib.contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    """Use so many threads for a while. None leaves the count alone."""
    before = planner.get_num_threads()
    planner.set_num_threads(before if threads is None else threads)
    try:
        yield
    finally:
        planner.set_num_threads(before)
