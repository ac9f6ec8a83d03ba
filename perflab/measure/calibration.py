"""Times every kernel on generated problems and fits this machine's cost model."""

from __future__ import annotations

import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

import perflab.ops.moments.op
import perflab.ops.pool.op
import perflab.ops.product.op  # noqa: F401  (only whole models call these)
from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.pool import current_target
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.work import HOST, HOST_TERMS
from perflab.core.errors import CalibrationWarning
from perflab.core.kernel import Kernel
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem
from perflab.core.target import Gpu, fingerprint
from perflab.dispatch.fit import Sample, fit_kernels
from perflab.dispatch.rates import Calibration, GpuCalibration, Rates, code_key, store_calibration
from perflab.measure.devices import Device, device_named
from perflab.measure.gpu import caller_seconds, copy_rates, cublas_call_rate
from perflab.measure.limits import share_of_cores, warn_if_busy
from perflab.measure.progress import progress_bar
from perflab.measure.tiles import best_tiles, spelled_out
from perflab.measure.timing import Effort, best, in_batches, take_samples, time_calls
from perflab.runtime import state
from perflab.runtime.planner import check_device

# Compiling is not counted. On a slow machine the fit makes do with the problems timed so far.
MAX_SECONDS = {"cpu": 75.0, "cuda": 25.0}
PROBLEMS_PER_BATCH = 20
# Their kernels' packed weights come to some hundreds of megabytes, and so push each other out of any cache.
COLD_PROBLEMS_PER_BATCH, COLD_ROUNDS = 40, 5
EFFORTS = {"cpu": Effort(rounds=4, seconds=0.0008), "cuda": Effort(rounds=1, seconds=0.0002)}


def calibrate(*, device: str | None = None, progress: bool = True) -> None:
    """Measure this machine at the current thread count, store its cost model, and plan with it from now on.

    It takes under two minutes once the kernels are compiled. What is not measured again keeps its rates.

    Args:
        device: "cpu" or "cuda". By default it covers the GPU too if there is one, and tunes its kernels' tiles.
        progress: Whether to show progress on standard error.

    Example:
        perflab.calibrate(device="cpu")
    """
    fresh = measure_calibration(device, progress)
    try:
        state.use_calibration(store_calibration(fresh, state.all_kernels()))
    except OSError as error:
        earlier = state.own_calibration()
        state.use_calibration(earlier.updated(fresh) if earlier else fresh)
        message = f"The calibration holds only for this process, because it could not be stored: {error}"
        warnings.warn(message, CalibrationWarning, stacklevel=2)


def ensure_calibrated(progress: bool) -> None:
    own = state.own_calibration()
    if own is None or current_target().threads not in own.rates:
        calibrate(device="cpu", progress=progress)


def measure_calibration(device: str | None, progress: bool) -> Calibration:
    """It has fresh rates for the current thread count, for the GPU, or for both."""
    check_device(device)
    result = Calibration(fingerprint(host_target()), {})
    for each in map(device_named, [device] if device else ["cpu"] if cuda.why_unavailable() else ["cuda", "cpu"]):
        tuned = GpuCalibration(each.target, {}, best_tiles(each, progress)) if isinstance(each.target, Gpu) else None
        rates, busy = measure_rates(each, progress, tuned)
        part: int | str = "cuda"
        if isinstance(each.target, Gpu):
            host = copy_rates() | cublas_call_rate() | _call_rate(each)
            result = replace(result, gpu=tuned and replace(tuned, rates={**rates, HOST: host}))
        else:
            part = each.target.threads
            result = replace(result, rates={part: rates})
        code = {code_key(k): k.digest for k in state.all_kernels() if k.device == each.name and k.name in rates}
        result = replace(result, code={**result.code, **code}, busy=(*result.busy, part) if busy else result.busy)
    return result


def calibration_problems(device: str) -> list[Problem]:
    """The same on every machine, and shuffled so that any prefix holds every operation."""
    rng = np.random.default_rng(2025)
    problems = [problem for operation in OPERATIONS.values() for problem in operation.samples(rng, device)]
    return [problems[i] for i in rng.permutation(len(problems))]


def measure_rates(device: Device, progress: bool, tuned: GpuCalibration | None = None) -> tuple[Rates, bool]:
    """The rates of each kernel, and whether the host was busy while they were measured."""
    problems, samples, shares, spent = calibration_problems(device.name), defaultdict(list), [], 0.0
    warm = in_batches((p for p in problems if not p.is_cold), PROBLEMS_PER_BATCH, lambda problem: problem.least_bytes)
    cold = in_batches((p for p in problems if p.is_cold), COLD_PROBLEMS_PER_BATCH, lambda problem: 0)
    kernels = {name: [k for k in op.kernels_on(device.name) if k.rates is None] for name, op in OPERATIONS.items()}
    device.warm_up()
    title = f"Calibrating the {device.target.name} at {current_target().threads} thread(s)"
    with progress_bar(title, len(problems), progress) as advance:
        for batch in chain(cold, warm):
            timed, seconds = time_kernels(batch, kernels, device, tuned)
            for name, sample in timed:
                samples[name].append(sample)
            shares.append(share_of_cores(current_target(), 0.05))
            for _ in batch:
                advance()
            if (spent := spent + seconds) > MAX_SECONDS[device.name]:
                break
    return fit_kernels(samples), warn_if_busy(shares, "the calibration")


def time_kernels(
    problems: Sequence[Problem],
    kernels: Mapping[str, Sequence[Kernel]],
    device: Device,
    tuned: GpuCalibration | None = None,
) -> tuple[list[tuple[str, Sample]], float]:
    """A sample of each operation's `kernels` on each problem that it takes, and the seconds spent after compiling."""
    calls, work = {}, {}
    for problem in problems:
        call = OPERATIONS[problem.operation].call(problem, device.blank_inputs(problem))
        for kernel in kernels[problem.operation]:
            if not kernel.rejects(problem, device.target):
                key, name = (problem, kernel.name), kernel.name
                if tuned:
                    name = spelled_out(kernel := tuned.as_tuned(kernel, problem, tuned.spec), problem, tuned.spec)
                counts = kernel.work(problem, device.target).items()
                calls[key], work[key] = partial(call, kernel=name), {t: n for t, n in counts if t not in HOST_TERMS}
                calls[key]()
    start = time.perf_counter()
    if problems[0].is_cold:
        rounds = [{key: device.timer(call) for key, call in calls.items()} for _ in range(COLD_ROUNDS)]
        times = {key: min(each[key] for each in rounds) for key in calls}
    else:
        times = {key: best(each) for key, each in time_calls(calls, EFFORTS[device.name], device.timer).items()}
    fastest = {problem: seconds for (problem, _), seconds in sorted(times.items(), key=lambda item: -item[1])}
    samples = [(name, Sample(work[p, name], seconds, fastest[p])) for (p, name), seconds in times.items()]
    return samples, time.perf_counter() - start


def _call_rate(gpu: Device) -> dict[str, float]:
    """What the host adds to the GPU's own time, for a small call of each operation."""
    overheads = []
    for operation in OPERATIONS.values():
        for problem in islice(operation.awkward(), bool(operation.kernels_on("cuda"))):
            call = operation.call(problem, gpu.inputs(problem))
            overheads.append(min(take_samples(call, 0.01, caller_seconds)) - min(take_samples(call, 0.01, gpu.timer)))
    return {"call": max(statistics.median(overheads), 0.0)}
