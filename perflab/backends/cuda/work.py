"""What a GPU kernel's cost is counted in, and what each unit costs on a GPU known only from its specification."""

import numpy as np

from perflab.backends.cuda.launch import THREADS
from perflab.backends.cuda.specs import tensor_lanes
from perflab.core.kernel import Work
from perflab.core.layout import ceil_divide
from perflab.core.target import Gpu

# The name under which a cost model keeps the host's side of a GPU call: Python, and the copies.
HOST = "host"
# Assumed, not published: round figures, which `perflab calibrate` replaces.
CALL_SECONDS, LAUNCH_SECONDS, COPY_SECONDS, CUBLAS_SECONDS = 25e-6, 3e-6, 50e-6, 15e-6
# A kernel may count these, but they are the host's time, which the GPU's clock does not see.
HOST_TERMS = "call", "cuBLAS calls"
MEMORY_EFFICIENCY, PAGEABLE_EFFICIENCY = 0.85, 0.4
LOADS_PER_CYCLE, CYCLES_PER_ROUND_TRIP, RESIDENT_THREADS = 32, 300, 1024


def grid_work(
    gpu: Gpu,
    dtype: np.dtype,
    items: int,
    *,
    multiply_adds: float,
    loads: float,
    round_trips: float,
    memory_bytes: float,
    launches: int = 1,
) -> Work:
    """The first three counts are one thread's. A round trip is a wait for memory that the thread cannot overlap.

    Blocks run in waves, and the last wave takes as long as a full one, so work is that of the busiest multiprocessor.
    """
    threads = ceil_divide(ceil_divide(items, THREADS), gpu.multiprocessors) * THREADS
    slowness = gpu.float32_lanes / gpu.float64_lanes if dtype == np.float64 else 1
    return {
        "launches": launches,
        "multiply-adds": threads * multiply_adds * slowness,
        "loads": threads * loads,
        "latency": ceil_divide(threads, RESIDENT_THREADS) * round_trips,
        "memory bytes": memory_bytes,
    }


def host_work(uploads: list[int], downloads: list[int]) -> Work:
    """Each list has the bytes of one copy after another."""
    copies = len(uploads) + len(downloads)
    return {"call": 1, "copies": copies, "upload bytes": sum(uploads), "download bytes": sum(downloads)}


def modelled_kernel_rates(gpu: Gpu) -> dict[str, float]:
    return {
        "launches": LAUNCH_SECONDS,
        "multiply-adds": 1 / (gpu.float32_lanes * gpu.hertz),
        "tensor-core multiply-adds": 1 / (tensor_lanes(gpu) * gpu.hertz),
        "loads": 1 / (LOADS_PER_CYCLE * gpu.hertz),
        "latency": CYCLES_PER_ROUND_TRIP / gpu.hertz,
        "memory bytes": 1 / (MEMORY_EFFICIENCY * gpu.memory_bandwidth),
    }


def modelled_host_rates(gpu: Gpu) -> dict[str, float]:
    per_byte = 1 / (PAGEABLE_EFFICIENCY * gpu.link_bandwidth)
    calls = {"call": CALL_SECONDS, "cuBLAS calls": CUBLAS_SECONDS, "copies": COPY_SECONDS}
    return calls | {"upload bytes": per_byte, "download bytes": per_byte}
