"""Plans voxel.cu, the kernels of the launch-bounds study."""

import math
from functools import cache, partial
from pathlib import Path

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.source import Source, type_constants
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import compute_type, dense_strides
from perflab.core.target import Gpu
from perflab.ops.upsample.cuda.tables import neighbour_tables
from perflab.ops.upsample.problem import UpsampleProblem

FILE = Path(__file__).with_suffix(".cu")
FORWARD_BOUND, BACKWARD_BOUND = 512, 256
_LONGEST_AXIS = 2**31 - 1
# An atomic addition takes about as long as this many loads.
_LOADS_PER_ATOMIC = 4


def rejects(problem: UpsampleProblem, gpu: Gpu, bound: int = 0) -> str | None:
    return "an axis is too long for an int" if max(*problem.size, *problem.input_shape) > _LONGEST_AXIS else None


def parameters(problem: UpsampleProblem, gpu: Gpu) -> dict[str, Parameter]:
    bound = BACKWARD_BOUND if problem.backward else FORWARD_BOUND
    return {"bound": Parameter(bound, (128, 256, 512, 768, 1024), "the launch bound, and the threads in a block")}


def work(problem: UpsampleProblem, gpu: Gpu, bound: int = 0) -> Work:
    volumes = math.prod(problem.input_shape[:2])
    # Neighbouring threads are a voxel apart, which in channels-last is up to a 32-byte sector for each.
    spread = min(problem.input_shape[1], 32 // problem.dtype.itemsize) if problem.layout == "channels_last" else 1
    return grid_work(
        gpu,
        problem.dtype,
        math.prod(problem.size),
        multiply_adds=200 + 40 * volumes,
        loads=12 + 9 * volumes * spread * (_LOADS_PER_ATOMIC if problem.backward else 1),
        round_trips=1 + volumes,
        memory_bytes=problem.least_bytes,
        launches=1 + problem.backward,
    )


def build(problem: UpsampleProblem, gpu: Gpu, strides: object, bound: int = 0, offset: str = "long long") -> Executable:
    """The block is as large as the bound, since the bound is a promise about the block."""
    bound = bound or parameters(problem, gpu)["bound"].value
    source = Source.read(FILE, threads=bound, **type_constants(problem.dtype, 0) | {"offset": offset})
    shapes = problem.input_shape, (*problem.input_shape[:2], *problem.size)
    tensors = [{"sizes": shape, "strides": dense_strides(shape, problem.layout)} for shape in shapes]
    name = "voxel_backward" if problem.backward else "voxel_forward"
    launch = Launch.of(source, name, math.prod(problem.size), *tensors, block=bound)
    tables = cache(partial(neighbour_tables, problem.volumes, np.dtype(np.int32)))
    sum_type = compute_type(problem.dtype)

    def scatter(grad: DeviceArray, out: DeviceArray) -> None:
        sums = out if out.dtype == sum_type else arrays.empty_in(problem.layout, out.shape, sum_type)
        arrays.copy(None, sums)
        launch(grad, sums, *tables())
        if sums is not out:
            arrays.copy(sums, out)

    run = scatter if problem.backward else lambda volume, out: launch(volume, out, *tables())
    return on_dense_arrays(problem, gpu, run, launch)


FORWARD = Kernel(
    "cuda_voxel", "a thread for each voxel, through nested accessors", work, build, rejects, parameters, "cuda"
)
BACKWARD = Kernel(
    "cuda_scatter", "atomic additions, in no fixed order", work, build, rejects, parameters, "cuda", repeatable=False
)
