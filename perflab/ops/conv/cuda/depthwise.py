"""Plans depthwise.cu."""

import math
from functools import partial

from perflab.backends.cuda.launch import Launch
from perflab.backends.cuda.work import grid_work
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import Shape, ceil_divide
from perflab.core.target import Gpu
from perflab.ops.conv.cuda.setting import GpuConv, conv_of, source_for, threads_of
from perflab.ops.conv.problem import ConvProblem

# Channels-first threads lie along a row, so a wider tile would spread a warp's loads.
TILES = {"channels_first": (4, 1), "channels_last": (4, 2)}
# The generic kernel adds a filter row's products one by one.
_WIDEST_FILTER = 1024
# Testing and addressing an input costs about this many multiply-adds.
_INDEXING = 4


def _rejects(size: int | None, problem: ConvProblem, gpu: Gpu) -> str | None:
    if not problem.is_depthwise:
        return "not depthwise"
    if size is None:
        return f"a filter side over {_WIDEST_FILTER}" if max(problem.filter_size) > _WIDEST_FILTER else None
    if problem.filter_size != (size, size):
        return f"needs a {size}x{size} filter"
    if problem.stride not in ((1, 1), (2, 2)) or problem.dilation != (1, 1) or problem.filters != 1:
        return "needs stride 1 or 2, no dilation and one filter for each channel"
    return None


def _tile(size: int | None, problem: ConvProblem) -> Shape:
    return TILES[problem.layout] if size else (1, 1)


def _threads(size: int | None, problem: ConvProblem) -> dict[str, int]:
    return threads_of(*problem.output_shape[:2], *map(ceil_divide, problem.output_shape[2:], _tile(size, problem)))


def _work(size: int | None, problem: ConvProblem, gpu: Gpu) -> Work:
    inputs = math.prod(problem.window_of(_tile(size, problem))) if size else problem.taps
    return grid_work(
        gpu,
        problem.dtype,
        _threads(size, problem)["count"],
        multiply_adds=problem.taps * math.prod(_tile(size, problem)) + _INDEXING * inputs,
        loads=inputs + problem.taps,
        round_trips=2 if size else 1 + problem.filter_size[0],
        memory_bytes=problem.least_bytes,
    )


def _build(size: int | None, problem: ConvProblem, gpu: Gpu, strides: None) -> GpuConv:
    threads, conv = _threads(size, problem), conv_of(problem)
    if size:
        rows, columns = _tile(size, problem)
        source = source_for("depthwise.cu", problem, size=size, stride=problem.stride[0], rows=rows, columns=columns)
        launch = Launch.of(source, "depthwise_tiled", threads["count"], conv, threads)
    else:
        source = source_for("depthwise.cu", problem)
        launch = Launch.of(source, "depthwise_generic", threads["count"], conv, threads, problem.filters)
    return GpuConv(launch, (1, 2, 3, 0) if problem.layout == "channels_last" else (0, 1, 2, 3))


KERNELS = tuple(
    Kernel(name, summary, partial(_rejects, size), partial(_work, size), partial(_build, size), "cuda")
    for name, summary, size in (
        ("cuda_depthwise_generic", "a thread for each output, any filter", None),
        ("cuda_depthwise_3x3", "a tile of outputs to a thread, 3x3 unrolled", 3),
        ("cuda_depthwise_5x5", "a tile of outputs to a thread, 5x5 unrolled", 5),
    )
)
