"""Plans sweep.cu."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.source import Source, type_constants
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import ceil_divide
from perflab.core.target import Gpu
from perflab.ops.upsample.cuda.orders import in_orders, order_of_layout
from perflab.ops.upsample.cuda.tables import contributor_tables, neighbour_tables
from perflab.ops.upsample.volumes import Resampled, Volumes

FILE = Path(__file__).with_suffix(".cu")
WIDTH = 4
# The depth is cut until there are this many threads for each multiprocessor, but each cut repeats a plane's work.
_THREADS_WANTED, _SHORTEST_SWEEP = 8192, 4


def _sweep(volumes: Volumes, gpu: Gpu, planes: int = 0) -> dict[str, Any]:
    batch, channels, depth, rows, columns = volumes.output_shape
    inner = channels if volumes.layout == "channels_last" else 1
    row_threads = ceil_divide(columns * inner, 1 if volumes.backward else WIDTH)
    per_piece = batch * channels // max(inner, 1) * rows * row_threads
    wanted = ceil_divide(_THREADS_WANTED * gpu.multiprocessors, max(per_piece, 1))
    planes = min(planes or max(ceil_divide(depth, wanted), _SHORTEST_SWEEP), depth)
    return {
        "threads": per_piece * ceil_divide(depth, planes),
        "planes_per_piece": planes,
        "row_threads": row_threads,
        "rows": rows,
        "pieces": ceil_divide(depth, planes),
        "inner": inner,
        "input": volumes.input_shape[2:],
        "output": volumes.resized_shape[2:],
    }


def rejects(problem: Resampled, gpu: Gpu, planes: int = 0) -> str | None:
    volumes = problem.volumes
    if volumes.dtype != volumes.result_dtype or "float" not in volumes.dtype.name:
        return "reads and writes floats of one type"
    if volumes.copies or not volumes.has_neighbours or volumes.has_margin:
        return "only blends two adjacent inputs"
    return None


def work(problem: Resampled, gpu: Gpu, planes: int = 0) -> Work:
    volumes = problem.volumes
    sweep, (depth, *plane) = _sweep(volumes, gpu, planes), (axis.outputs / axis.inputs for axis in volumes.axes)
    written = sweep["planes_per_piece"]
    if volumes.backward:
        read = (written + 1) * depth
        loads = read * (4 + 2 * math.prod(2 * growth for growth in plane))
    else:
        read = min(written / depth + 1, 2 * written)
        loads = 4 * (WIDTH * (read + 1) + written)
    return grid_work(
        gpu,
        volumes.dtype,
        sweep["threads"],
        multiply_adds=3 * loads,
        loads=loads,
        round_trips=read + 1,
        memory_bytes=volumes.least_bytes,
    )


def build(problem: Resampled, gpu: Gpu, strides: object, planes: int = 0) -> Executable:
    volumes = problem.volumes
    sweep = _sweep(volumes, gpu, planes)
    # The tables hold up to three entries for each position along an axis.
    positions = sum(axis.inputs + axis.outputs for axis in volumes.axes)
    largest = max(math.prod(volumes.source_shape), math.prod(volumes.output_shape), 3 * positions)
    types = type_constants(volumes.dtype, largest)
    index_type = np.dtype(np.int32 if types["offset"] == "int" else np.int64)
    source = Source.read(FILE, one_voxel=sweep["inner"] % WIDTH == 0, **types)
    makers = [neighbour_tables, contributor_tables][: 1 + volumes.backward]
    tables = cache(lambda: [table for make in makers for table in make(volumes, index_type)])
    launch = Launch.of(source, "sweep_backward" if volumes.backward else "sweep_forward", sweep["threads"], sweep)
    order = order_of_layout(problem)
    return in_orders(problem, gpu, lambda volume, out: launch(volume, out, *tables()), launch, order, order)


def parameters(problem: Resampled, gpu: Gpu) -> dict[str, Parameter]:
    planes = _sweep(problem.volumes, gpu)["planes_per_piece"]
    return {"planes": Parameter(planes, (1, 4, 16, 64), "the most planes that one thread sweeps")}


FORWARD, BACKWARD = (
    Kernel(name, summary, work, build, rejects, parameters, "cuda")
    for name, summary in (
        ("cuda_sweep", "threads sweep the depth, reusing two blended planes, with vector stores"),
        ("cuda_gather", "threads sweep the depth and gather, with no atomics"),
    )
)
