"""Plans depthwise.cu."""

import math
from functools import partial

from perflab.backends.cuda.executable import on_dense_arrays
from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import Shape, ceil_divide
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.arguments import conv_of, source_for, threads_of, with_residual
from perflab.ops.conv.problem import ConvProblem

# Channels-first threads lie along a row, so a wider tile would spread a warp's loads.
TILES = {"channels_first": (4, 1), "channels_last": (4, 2)}
# The generic kernel adds a filter row's products one by one.
_WIDEST_FILTER = 1024
# Testing and addressing an input costs about this many multiply-adds.
_INDEXING = 4


def _rejects(size: int | None, problem: ConvProblem, gpu: Gpu, **sides: int) -> str | None:
    if not problem.is_depthwise:
        return "not depthwise"
    if problem.rank > 2:
        return "needs an image, not a volume"
    if size is None:
        return f"a filter side over {_WIDEST_FILTER}" if max(problem.filter_size) > _WIDEST_FILTER else None
    if problem.filter_size != (size, size):
        return f"needs a {size}x{size} filter"
    if problem.stride not in ((1, 1), (2, 2)) or problem.dilation != (1, 1) or problem.filters != 1:
        return "needs stride 1 or 2, no dilation and one filter for each channel"
    return None


def _parameters(size: int | None, problem: ConvProblem, gpu: Gpu) -> dict[str, Parameter]:
    sides = zip(("rows", "columns"), TILES[problem.layout], strict=True) if size else ()
    return {name: Parameter(side, (1, 2, 4), f"output {name} in a thread's tile") for name, side in sides}


def _tile(size: int | None, problem: ConvProblem, rows: int = 0, columns: int = 0) -> Shape:
    return (rows or TILES[problem.layout][0], columns or TILES[problem.layout][1]) if size else (1, 1)


def _threads(problem: ConvProblem, tile: Shape) -> dict[str, int]:
    return threads_of(*problem.output_shape[:2], *map(ceil_divide, problem.output_shape[2:], tile))


def _work(size: int | None, problem: ConvProblem, gpu: Gpu, **sides: int) -> Work:
    tile = _tile(size, problem, **sides)
    inputs = math.prod(problem.window_of(tile)) if size else problem.taps
    return grid_work(
        gpu,
        problem.dtype,
        _threads(problem, tile)["count"],
        multiply_adds=problem.taps * math.prod(tile) + _INDEXING * inputs,
        loads=inputs + problem.taps,
        round_trips=2 if size else 1 + problem.filter_size[0],
        memory_bytes=problem.least_bytes,
    )


def _build(size: int | None, problem: ConvProblem, gpu: Gpu, strides: object, **sides: int) -> Executable:
    rows, columns = tile = _tile(size, problem, **sides)
    threads, conv = _threads(problem, tile), conv_of(problem)
    if size:
        source = source_for("depthwise.cu", problem, size=size, stride=problem.stride[0], rows=rows, columns=columns)
        launch = Launch.of(source, "depthwise_tiled", threads["count"], conv, threads)
    else:
        source = source_for("depthwise.cu", problem)
        launch = Launch.of(source, "depthwise_generic", threads["count"], conv, threads, problem.filters)
    weight_axes = (1, 2, 3, 0) if problem.layout == "channels_last" else (0, 1, 2, 3)
    return on_dense_arrays(problem, gpu, with_residual(launch), launch, axes={1: weight_axes})


KERNELS = tuple(
    Kernel(
        name,
        summary,
        partial(_work, size),
        partial(_build, size),
        partial(_rejects, size),
        partial(_parameters, size),
        device="cuda",
    )
    for name, summary, size in (
        ("cuda_depthwise_generic", "a thread for each output, any filter", None),
        ("cuda_depthwise_3x3", "a tile of outputs to a thread, 3x3 unrolled", 3),
        ("cuda_depthwise_5x5", "a tile of outputs to a thread, 5x5 unrolled", 5),
    )
)
