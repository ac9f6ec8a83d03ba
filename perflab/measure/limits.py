"""Measures what this machine can do at best: multiply-adds per second, and bytes per second by size."""

import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.host import usable_cores
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import aligned_empty, output_allocator
from perflab.backends.cpu.types import Pointer, PointerType
from perflab.backends.cpu.vectors import fma, lanes_of, load, splat, store
from perflab.core.errors import BusyHostWarning
from perflab.core.layout import ceil_divide
from perflab.core.target import Target
from perflab.measure.timing import PROCESS_TICK_SECONDS, Call, Effort, best, take_samples, time_calls

SUMS = 12
STEPS, CONTROL_STEPS = 100_000, 50_000
FLOAT32 = np.dtype(np.float32)
# One rival thread leaves two of ours about three quarters.
MIN_SHARE_OF_CORES = 0.85
CLEARLY_FASTER = 1.15
# A smaller array fills in little more than the time of the call.
MIN_FILLED_BYTES = 256 << 10
# A small working set is passed over until this much has moved, so that the call's own time does not count.
MIN_MOVED_BYTES = 8 << 20
# A roofline's cache is the one that holds this much, since few layers fit the first.
ROOFLINE_CACHE_BYTES = 256 << 10
_measured: dict[Target, "Limits"] = {}


@dataclass(frozen=True)
class Limits:
    """`flops` is the float32 peak. `bandwidth` maps a working set in bytes to bytes per second.

    `busy` says that other work had a share of the cores, so that both are too low. `fills` has the seconds that it
    takes to write a new result, for some sizes in bytes.
    """

    flops: float
    bandwidth: Mapping[int, float]
    busy: bool = False
    fills: Mapping[int, float] = field(default_factory=dict)
    float64_slowdown: float = 2.0

    def bandwidth_at(self, size_bytes: int) -> float:
        """That of the next smaller working set measured, which errs towards a limit that nothing beats."""
        return self.bandwidth[max((size for size in self.bandwidth if size <= size_bytes), default=min(self.bandwidth))]

    def or_higher(self, other: "Limits") -> "Limits":
        fills = {size: min(seconds, other.fills[size]) for size, seconds in self.fills.items()}
        return replace(max(self, other, key=lambda limits: limits.flops), fills=fills)

    def summary(self) -> dict[str, float]:
        cached = [rate for size, rate in self.bandwidth.items() if size >= ROOFLINE_CACHE_BYTES]
        bandwidths = {
            "cache_bandwidth": max(cached or self.bandwidth.values()),
            "memory_bandwidth": self.bandwidth[max(self.bandwidth)],
        }
        return {"flops": self.flops, **bandwidths}

    def peak(self, dtype: np.dtype) -> float:
        return self.flops / (self.float64_slowdown if dtype == np.float64 else 1)

    def seconds(self, flops: int, size_bytes: int, dtype: np.dtype, result_bytes: int = 0) -> float:
        """The longest of the arithmetic at peak, the traffic at full speed, and the filling of the result."""
        traffic = size_bytes / self.bandwidth_at(size_bytes)
        return max(flops / self.peak(dtype), traffic, self.fills.get(result_bytes, 0.0))


def level_of(size_bytes: int, target: Target) -> str:
    """The nearest level of memory that holds so much."""
    sizes = {1: target.l1_bytes * target.threads, 2: target.l2_bytes * target.threads, 3: target.l3_bytes}
    return next((f"L{level} cache" for level, size in sizes.items() if size_bytes <= size), "main memory")


class Span(NamedTuple):
    length: int
    passes: int = 1


def multiply_add(p: Span, data: Pointer, out: Pointer, index: int) -> int:
    """Twelve chains that start from different loads, so that the compiler cannot merge them."""
    x = load(data, 0)
    a, b, c, d, e, f = (load(data, 1), load(data, 2), load(data, 3), load(data, 4), load(data, 5), load(data, 6))
    g, h, i, j, k, m = (load(data, 7), load(data, 8), load(data, 9), load(data, 10), load(data, 11), load(data, 12))
    for _ in range(p.length):
        a, b, c, d, e, f = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e), fma(x, x, f)
        g, h, i, j, k, m = fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j), fma(x, x, k), fma(x, x, m)
    store(out, 0, a + b + c + d + e + f + g + h + i + j + k + m)
    return 0


def read_all(p: Span, data: Pointer, out: Pointer, index: int) -> int:
    lanes, data = lanes_of(data), data + index * p.length
    a = b = c = d = splat(data, 0.0)
    for _ in range(p.passes):
        for at in range(0, p.length, 8 * lanes):
            a = a + (load(data, at) + load(data, at + lanes))
            b = b + (load(data, at + 2 * lanes) + load(data, at + 3 * lanes))
            c = c + (load(data, at + 4 * lanes) + load(data, at + 5 * lanes))
            d = d + (load(data, at + 6 * lanes) + load(data, at + 7 * lanes))
    store(out, 0, a + b + c + d)
    return 0


def copy_half(p: Span, data: Pointer, out: Pointer, index: int) -> int:
    data, half = data + index * p.length, p.length // 2
    for _ in range(p.passes):
        for at in range(0, half, lanes_of(data)):
            store(data, half + at, load(data, at) + 0.0)  # the addition keeps this from becoming a library call
    return 0


def fill_share(p: Span, out: Pointer, _: Pointer, index: int) -> int:
    for at in range(index * p.length, (index + 1) * p.length, lanes_of(out)):
        store(out, at, splat(out, 1.0))
    return 0


def fill_seconds(target: Target, sizes_bytes: Iterable[int]) -> dict[int, float]:
    """The time to allocate an array of each size and fill it, as a call with such a result must.

    That is slower than reading one, and jumps at a cache's size and where page faults begin. So each size is measured.
    """
    threads, lanes = target.threads, target.lanes(FLOAT32)

    def fill(job: Job, allocate: Callable[[], np.ndarray]) -> None:
        job.run(allocate())

    calls = {}
    for size in {size for size in sizes_bytes if size >= MIN_FILLED_BYTES}:
        length = ceil_divide(size // FLOAT32.itemsize, threads * lanes) * lanes
        job = Job(fill_share, [PointerType(FLOAT32, lanes)] * 2, Span(length), threads, threads, 0)
        calls[size] = partial(fill, job, output_allocator((length * threads,), FLOAT32, (1,)))
    return {size: best(rounds) for size, rounds in time_calls(calls, Effort(6, 0.001)).items()}


def _on_each_thread(task: Callable[..., int], span: Span, data: np.ndarray, target: Target) -> Call:
    pointers = [PointerType(FLOAT32, target.lanes(FLOAT32))] * 2
    job = Job(task, pointers, span, target.threads, target.threads, target.vector_bytes)
    return partial(job.run, data)


def flops_in(target: Target, steps: int) -> int:
    """Those of `multiply_add` on every thread."""
    return 2 * SUMS * steps * target.lanes(FLOAT32) * target.threads


@cache
def control(target: Target) -> Call:
    """Fixed arithmetic on every thread, for about 0.1 ms. Its time says how fast the host is just now."""
    return _on_each_thread(multiply_add, Span(CONTROL_STEPS), np.full(64, 1e-3, FLOAT32), target)


def share_of_cores(target: Target, seconds: float) -> float:
    """How much of the cores' time this process gets when it asks for all of it."""
    steady, start, used = control(target), time.perf_counter(), time.process_time()
    while (elapsed := time.perf_counter() - start) < max(seconds, 20 * PROCESS_TICK_SECONDS):
        steady()
    return (time.process_time() - used) / elapsed / min(target.threads, usable_cores())


def warn_if_busy(shares: Sequence[float], what: str) -> bool:
    if busy := (share := statistics.mean(shares)) < MIN_SHARE_OF_CORES:
        message = f"The host was busy while {what} was measured: perflab got {share:.0%} of its cores' time."
        warnings.warn(f"{message} Measure again with nothing else running.", BusyHostWarning, stacklevel=2)
    return busy


def measure_limits(target: Target, results_bytes: Iterable[int] = ()) -> Limits:
    """The peaks are taken once for a process, unless the host was busy then or is clearly faster now.

    A shared host can halve the peak for seconds, with nothing to see in the CPU time.
    """
    known = _measured.get(target)
    if known is None or known.busy or _flops_just_now(target) > CLEARLY_FASTER * known.flops:
        before, limits, after = share_of_cores(target, 0.1), _limits(target), share_of_cores(target, 0.1)
        _measured[target] = replace(limits, busy=warn_if_busy([before, after], "its peak"))
    return replace(_measured[target], fills=fill_seconds(target, results_bytes))


def _flops_just_now(target: Target) -> float:
    return flops_in(target, CONTROL_STEPS) / min(take_samples(control(target), 0.003))


def _limits(target: Target) -> Limits:
    """Bandwidth is the better of a read and a copy, with every byte read or written counted once."""
    threads, lanes = target.threads, target.lanes(FLOAT32)
    sizes = [16 << 10 << power for power in range(16) if 16 << 10 << power <= max(8 * target.l3_bytes, 64 << 20)]
    data = aligned_empty((sizes[-1] // 4,), FLOAT32)
    data[:] = 1e-3

    job = partial(_on_each_thread, data=data, target=target)
    lengths = {size: size // 4 // threads // (8 * lanes) * (8 * lanes) for size in sizes}
    spans = {size: Span(length, ceil_divide(MIN_MOVED_BYTES, size)) for size, length in lengths.items() if length}
    calls = {(size, task): job(task, span) for size, span in spans.items() for task in (read_all, copy_half)}
    calls[0, multiply_add] = job(multiply_add, Span(STEPS))
    seconds = {key: best(rounds) for key, rounds in time_calls(calls, Effort(12, 0.003)).items()}
    bandwidth = {
        size: 4 * span.length * span.passes * threads / min(seconds[size, read_all], seconds[size, copy_half])
        for size, span in spans.items()
    }
    # Less data is never slower, so a size that had bad luck takes the rate of a larger one.
    bandwidth = {size: max(rate for other, rate in bandwidth.items() if other >= size) for size in bandwidth}
    return Limits(flops_in(target, STEPS) / seconds[0, multiply_add], bandwidth)
