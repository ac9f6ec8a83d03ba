"""Fits the GPU's part of the cost model: its kernels, the host's call, and the copies."""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from perflab.api import planner
from perflab.api.fuse import fuse
from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.work import HOST
from perflab.bench.gpu_timing import caller_seconds, take_gpu_turn, warm_up
from perflab.bench.timing import Call
from perflab.core.kernel import Problem, Work
from perflab.core.sampling import log_uniform
from perflab.dispatch.rates import GpuCalibration
from perflab.fusion.gpu_loop import NAME
from perflab.ops import OPERATIONS
from perflab.studies.contenders import public_call
from perflab.studies.formulas import FORMULAS
from perflab.studies.progress import progress_bar

PROBLEMS, MOST_SECONDS, TURN_SECONDS = 400, 25.0, 0.0002
# The CPU's problems would leave a GPU idle, so their batches grow up to these sizes.
MOST_BYTES, MOST_FLOPS = 256 << 20, 2e10
COPY_BYTES = 1 << 10, 32 << 20
Rivals = dict[str, tuple[Call, Work]]


def gpu_problems(problems: list[Problem]) -> list[Problem]:
    rng, grown = np.random.default_rng(2024), []
    for problem in problems[:PROBLEMS]:
        most = min(MOST_BYTES // problem.least_bytes, int(MOST_FLOPS // problem.flops), 256)
        sized: Any = problem
        batch, *rest = sized.input_shape
        grown.append(replace(sized, input_shape=(batch * log_uniform(rng, 1, max(most, 1)), *rest)))
    return grown


def measure_gpu(problems: list[Problem], progress: bool) -> GpuCalibration:
    from perflab.dispatch.fit import Sample, fit_kernels

    gpu, problems = device.current().gpu, gpu_problems(problems)
    samples, overheads, spent = defaultdict(list), [], 0.0
    # Times do not depend on the values, so every input is a view of one array.
    pool = arrays.upload(np.full(MOST_BYTES // 4, 0.5, np.float32))
    warm_up()
    with progress_bar(f"Calibrating the {gpu.name}", len(problems), progress) as advance:
        for rivals in chain(_fused_rivals(pool), map(partial(_rivals, pool), problems)):
            for call, _ in rivals.values():
                call()  # compiles
            start = time.perf_counter()
            times = {name: min(take_gpu_turn(call, TURN_SECONDS)) for name, (call, _) in rivals.items()}
            fastest = min(times, key=times.__getitem__)
            overheads.append(min(take_gpu_turn(rivals[fastest][0], TURN_SECONDS, caller_seconds)) - times[fastest])
            for name, (_, work) in rivals.items():
                samples[name].append(Sample(work, times[name], times[fastest]))
            advance()
            if (spent := spent + time.perf_counter() - start) > MOST_SECONDS:
                break
    rates = fit_kernels(samples)
    return GpuCalibration(gpu, rates | {HOST: {"call": max(statistics.median(overheads), 0.0), **_copy_rates()}})


def _rivals(pool: DeviceArray, problem: Problem) -> Rivals:
    operation, gpu = OPERATIONS[problem.operation], device.current()
    inputs = []
    for shape in operation.input_shapes(problem):
        strides = [4 * step for step in arrays.steps_in(shape, problem.layout) or (1,)]
        memory = pool if math.prod(shape) <= pool.size else arrays.empty(shape, problem.dtype)
        inputs.append(gpu.cupy.ndarray(shape, problem.dtype, memory.data, strides))
    call = public_call(problem, inputs)
    return {
        kernel.name: (partial(call, kernel=kernel.name), kernel.work(problem, gpu.gpu))
        for kernel in operation.gpu_kernels
        if not kernel.rejects(problem, gpu.gpu) and kernel.name not in planner.State.registered
    }


def _fused_rivals(pool: DeviceArray) -> Iterator[Rivals]:
    for formula in FORMULAS.values():
        function, count = fuse(formula.function, strict=True), len(formula.inputs(1))
        for elements in (max((pool.size // count >> shift) // 4 * 4, 4) for shift in range(0, 14, 2)):
            inputs = [pool[number * elements : (number + 1) * elements] for number in range(count)]
            yield {NAME: (partial(function, *inputs), formula.gpu_loop(elements).work(device.current().gpu))}


def _copy_rates() -> dict[str, float]:
    """A line through a small copy and a large one, each way. Downloads land in fresh memory, as results do."""
    seconds: dict[tuple[str, int], float] = {}
    for size in COPY_BYTES:
        host = np.ones(size, np.uint8)
        calls = {"upload": partial(arrays.upload, host), "download": partial(arrays.download, arrays.upload(host))}
        seconds |= {(way, size): min(take_gpu_turn(call, 0.03, caller_seconds)) for way, call in calls.items()}
    small, large = COPY_BYTES
    rates = {f"{way} bytes": max(seconds[way, large] - seconds[way, small], 0.0) / (large - small) for way in calls}
    return rates | {"copies": statistics.mean(seconds[way, small] for way in calls)}
