"""Plans sweep.cu."""

import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.source import Source, type_constants
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import ceil_divide
from perflab.core.target import Gpu
from perflab.ops.upsample.cuda.tables import contributor_tables, neighbour_tables
from perflab.ops.upsample.problem import UpsampleProblem

FILE = Path(__file__).with_suffix(".cu")
WIDTH = 4
# The depth is cut until there are this many threads for each multiprocessor, but each cut repeats a plane's work.
_THREADS_WANTED, _SHORTEST_SWEEP = 8192, 4


def _sweep(problem: UpsampleProblem, gpu: Gpu, planes: int = 0) -> dict[str, Any]:
    batch, channels, depth, rows, columns = problem.output_shape
    inner = channels if problem.layout == "channels_last" else 1
    row_threads = ceil_divide(columns * inner, 1 if problem.backward else WIDTH)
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
        "input": problem.input_shape[2:],
        "output": problem.size,
    }


def work(problem: UpsampleProblem, gpu: Gpu, planes: int = 0) -> Work:
    sweep, (depth, *plane) = _sweep(problem, gpu, planes), (axis.outputs / axis.inputs for axis in problem.volumes.axes)
    written = sweep["planes_per_piece"]
    if problem.backward:
        read = (written + 1) * depth
        loads = read * (4 + 2 * math.prod(2 * growth for growth in plane))
    else:
        read = min(written / depth + 1, 2 * written)
        loads = 4 * (WIDTH * (read + 1) + written)
    return grid_work(
        gpu,
        problem.dtype,
        sweep["threads"],
        multiply_adds=3 * loads,
        loads=loads,
        round_trips=read + 1,
        memory_bytes=problem.least_bytes,
    )


def build(problem: UpsampleProblem, gpu: Gpu, strides: object, planes: int = 0) -> Executable:
    sweep = _sweep(problem, gpu, planes)
    # The tables hold up to three entries for each position along an axis.
    largest = max(
        math.prod(problem.source_shape), math.prod(problem.output_shape), 3 * sum(problem.size + problem.input_shape)
    )
    types = type_constants(problem.dtype, largest)
    index_type = np.dtype(np.int32 if types["offset"] == "int" else np.int64)
    source = Source.read(FILE, one_voxel=sweep["inner"] % WIDTH == 0, **types)
    makers = [neighbour_tables, contributor_tables][: 1 + problem.backward]
    tables = cache(lambda: [table for make in makers for table in make(problem.volumes, index_type)])
    launch = Launch.of(source, "sweep_backward" if problem.backward else "sweep_forward", sweep["threads"], sweep)
    return on_dense_arrays(problem, gpu, lambda volume, out: launch(volume, out, *tables()), launch)


def parameters(problem: UpsampleProblem, gpu: Gpu) -> dict[str, Parameter]:
    planes = _sweep(problem, gpu)["planes_per_piece"]
    return {"planes": Parameter(planes, (1, 4, 16, 64), "the most planes that one thread sweeps")}


FORWARD, BACKWARD = (
    Kernel(name, summary, work, build, parameters=parameters, device="cuda")
    for name, summary in (
        ("cuda_sweep", "threads sweep the depth, reusing two blended planes, with vector stores"),
        ("cuda_gather", "threads sweep the depth and gather, with no atomics"),
    )
)
