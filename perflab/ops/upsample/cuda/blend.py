"""Plans blend.cu."""

import math
from functools import cache
from pathlib import Path

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.source import C_TYPES, Source, offset_type
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.target import Gpu
from perflab.ops.upsample.cuda.orders import in_orders, order_of_layout
from perflab.ops.upsample.cuda.tables import blend_tables
from perflab.ops.upsample.volumes import Resampled, Volumes, integer_range, memory_order

FILE = Path(__file__).with_suffix(".cu")


def rejects(problem: Resampled, gpu: Gpu) -> str | None:
    return "a cubic spline has no GPU kernel; pass device='cpu'" if problem.volumes.order > 1 else None


def work(problem: Resampled, gpu: Gpu) -> Work:
    volumes = problem.volumes
    classes = volumes.channels if volumes.takes_argmax else 1
    return grid_work(
        gpu,
        np.dtype(np.float32) if volumes.copies else volumes.arithmetic,
        math.prod(volumes.output_shape),
        multiply_adds=40 if volumes.copies else 40 + 24 * classes,
        loads=5 if volumes.copies else 16 + 8 * classes,
        round_trips=1 + classes,
        memory_bytes=volumes.least_bytes,
    )


def build(problem: Resampled, gpu: Gpu, strides: object) -> Executable:
    volumes, (source,), (result,) = problem.volumes, problem.inputs, problem.outputs
    _, channels, depth, height, width = volumes.output_shape
    inner = channels if volumes.layout == "channels_last" else 1
    insides = [axis.inside() for axis in volumes.axes]
    grid = {
        "threads": math.prod(result.shape),
        "classes": volumes.channels,
        "inner": inner,
        "width": width,
        "height": height,
        "depth": depth,
        "outer": channels // inner,
        "source_steps": volumes.lifted(source.steps, result.steps)[0],
        "starts": [inside.start for inside in insides],
        "stops": [inside.stop for inside in insides],
    }
    offset = offset_type(max(math.prod(source.shape), math.prod(result.shape), 3 * (depth + height + width)))
    launch = Launch.of(Source.read(FILE, offset=offset, **_constants(volumes)), "blend", math.prod(result.shape), grid)
    index_type = np.dtype(np.int32 if offset == "int" else np.int64)
    tables = cache(lambda: [*blend_tables(volumes, index_type), arrays.upload(volumes.constant(), kept=True)])
    orders = memory_order(source), order_of_layout(problem)
    return in_orders(problem, gpu, lambda x, out: launch(x, out, *tables()), launch, *orders)


def _constants(volumes: Volumes) -> dict[str, object]:
    stored, computed = C_TYPES[volumes.dtype.name], C_TYPES[volumes.arithmetic.name]
    constants: dict[str, object] = {"real": stored, "sum": computed, "result": C_TYPES[volumes.result_dtype.name]}
    if volumes.takes_argmax:
        constants["logit"] = stored if "float" in volumes.dtype.name else computed
    elif volumes.result_dtype.kind in "iu":
        constants["least"], constants["greatest"] = integer_range(volumes.result_dtype)
    return constants | {"copies": volumes.copies, "argmax": volumes.takes_argmax}


BLEND = Kernel("cuda_blend", "a thread for each output, of any type", work, build, rejects, device="cuda")
ARGMAX = Kernel("cuda_argmax", "a thread for each label, which blends one class at a time", work, build, device="cuda")
