"""Times on a GPU: the device's own between events, and the caller's by the clock. Also the GPU's limits."""

import statistics
import time
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from perflab.backends.cuda import arrays, blas, device
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.recording import RECORDING, Recording
from perflab.backends.cuda.source import HEADERS, Source
from perflab.measure.limits import FLOAT32, Limits
from perflab.measure.timing import Call, take_samples

# For Python to queue a call. One that takes longer is timed again, with more.
HEAD_START_SECONDS, HEAD_START_TRIES = 200e-6, 4
# Events resolve about half a microsecond, and can read zero.
_LEAST_SECONDS = 0.5e-6
# An idle GPU drops its clocks, and takes about this long to raise them.
WARM_UP_SECONDS = 0.2
COPY_BYTES = 1 << 10, 32 << 20
PEAK_CHAINS, PEAK_STEPS, PEAK_THREADS_PER_MULTIPROCESSOR = 8, 4096, 4096


def device_seconds(call: Call, before: Call = lambda: None) -> float:
    """With L2 hot: it holds what the last call left there.

    No head start is enough for a call that itself waits for the GPU, whose time then includes the host's.
    """
    head_start = HEAD_START_SECONDS
    for _ in range(HEAD_START_TRIES):
        before()
        seconds, was_ahead = device.current().seconds(call, head_start)
        if was_ahead:
            break
        head_start = 2 * (head_start + seconds)
    return max(seconds, _LEAST_SECONDS)


def cold_seconds(call: Call) -> float:
    """After a copy that has pushed everything out of L2."""
    return device_seconds(call, _flush(device.current()))


def caller_seconds(call: Call, gpus: Sequence[device.Device] = ()) -> float:
    """From the call until the `gpus` are idle, or by default the current one. So Python and the launches count too.

    The call may work on any stream, such as torch's or one of its own.
    """
    gpus = gpus or [device.current()]
    for gpu in gpus:
        gpu.synchronize_all()
    start = time.perf_counter()
    call()
    for gpu in gpus:
        gpu.synchronize_all()
    return time.perf_counter() - start


def warm_up() -> None:
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        caller_seconds(control())


def control() -> Call:
    """Fixed arithmetic. Its time says how fast the GPU is just now."""
    return _multiply_adds(device.current())


@cache
def measure_limits(gpu: device.Device) -> Limits:
    """Bandwidth is that of a copy, with every byte read or written counted once. Only sizes beyond L2 are bound by
    memory's, and smaller ones get the best that any size reached."""
    warm_up()
    l2 = gpu.gpu.l2_bytes
    sizes = l2 // 8, l2 // 4, l2 // 2, min(16 * l2, gpu.gpu.memory_bytes // 8)
    speeds = [size / min(take_samples(_copy_of(gpu, size), 0.01, device_seconds)) for size in sizes]
    flops = 2 * PEAK_CHAINS * PEAK_STEPS * PEAK_THREADS_PER_MULTIPROCESSOR * gpu.gpu.multiprocessors
    peak, slowdown = (
        flops / min(take_samples(control(), 0.01, device_seconds)),
        gpu.gpu.float32_lanes / gpu.gpu.float64_lanes,
    )
    return Limits(peak, {0: max(speeds), 2 * l2: speeds[-1]}, float64_slowdown=slowdown)


def copy_rates() -> dict[str, float]:
    """A line through a small copy and a large one, each way. Downloads land in fresh memory, as results do."""
    seconds: dict[tuple[str, int], float] = {}
    for size in COPY_BYTES:
        host = np.ones(size, np.uint8)
        calls = {"upload": partial(arrays.upload, host), "download": partial(arrays.download, arrays.upload(host))}
        seconds |= {(way, size): min(take_samples(call, 0.03, caller_seconds)) for way, call in calls.items()}
    small, large = COPY_BYTES
    rates = {f"{way} bytes": max(seconds[way, large] - seconds[way, small], 0.0) / (large - small) for way in calls}
    return rates | {"copies": statistics.mean(seconds[way, small] for way in calls)}


def cublas_call_rate() -> dict[str, float]:
    """The host's time for each of a run of tiny products, queued as a repeated call queues them."""
    if not (gpu := device.current()).gpu.has_cublas:
        return {}
    token = RECORDING.set(recording := Recording())
    try:
        blas.multiply(*(arrays.upload(np.ones((1, 8, 8), FLOAT32)) for _ in range(3)))
    finally:
        RECORDING.reset(token)
    return {"cuBLAS calls": min(take_samples(partial(gpu.submit, *recording.commands[0]), 0.01))}


@cache
def _flush(gpu: device.Device) -> Call:
    return _copy_of(gpu, 4 * gpu.gpu.l2_bytes)


def _copy_of(gpu: device.Device, size_bytes: int) -> Call:
    source, target = (arrays.empty((size_bytes // 2,), np.dtype(np.uint8), kept=True) for _ in range(2))
    return partial(gpu.copy, source, target)


@cache
def _multiply_adds(gpu: device.Device) -> Call:
    source, threads = Source.read(HEADERS / "peak.cu", chains=PEAK_CHAINS), PEAK_THREADS_PER_MULTIPROCESSOR
    launch = Launch.of(source, "multiply_add", threads * gpu.gpu.multiprocessors, PEAK_STEPS)
    return partial(launch, arrays.upload(np.full(PEAK_CHAINS + 1, 1e-3, FLOAT32), kept=True))
