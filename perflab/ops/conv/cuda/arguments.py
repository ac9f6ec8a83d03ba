"""What every GPU conv kernel passes to conv.cuh."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from perflab.backends.cuda.source import Source, type_constants
from perflab.core.layout import Shape
from perflab.ops.conv.problem import ConvProblem

# Outputs past the edge whose addresses a tile may work out, though it never reads them.
_TILE_OVERHANG = 4
_AXES = "planes", "rows", "columns"


def filter_by_filter(problem: ConvProblem) -> dict[int, Shape]:
    """The order of the weight's axes in memory, by its place among the inputs."""
    taps = range(2, 2 + problem.rank)
    return {1: (0, *taps, 1) if problem.layout == "channels_last" else (0, 1, *taps)}


def source_for(file: str, problem: ConvProblem, workspace: int = 0, **constants: object) -> Source:
    """`workspace` is the size of any further array that the kernel indexes."""
    batch, channels, *size = problem.input_shape
    axes = zip(size, problem.padding, problem.stride, strict=True)
    padded = batch * channels * math.prod(length + sum(pads) + _TILE_OVERHANG * stride for length, pads, stride in axes)
    sizes = padded, math.prod(problem.output_shape), math.prod(problem.weight_shape), workspace, *problem.dilation
    types = type_constants(problem.dtype, max(sizes))
    kind = {"channels_last": problem.layout == "channels_last", "volume": problem.rank == 3}
    return Source.read(Path(__file__).parent / file, **kind, **types, **constants)


def by_axis(values: Sequence[int], names: Sequence[str] = _AXES, flat: int = 1) -> dict[str, int]:
    """An image has `flat` for its depth."""
    return dict(zip(names, (flat, *values)[-3:], strict=True))


def conv_of(problem: ConvProblem) -> dict[str, Any]:
    x, out = ({"channels": shape[1], **by_axis(shape[2:])} for shape in (problem.input_shape, problem.output_shape))
    return (
        {"x": x, "out": out, "channels": problem.channels, "filters": problem.filters}
        | by_axis(problem.filter_size, [f"filter_{axis}" for axis in _AXES])
        | by_axis(problem.stride, [f"stride_{axis}" for axis in "zyx"])
        | by_axis([before for before, _ in problem.padding], ("front", "top", "left"), flat=0)
        | by_axis(problem.dilation, [f"dilation_{axis}" for axis in "zyx"])
    )


def terms_of(problem: ConvProblem) -> dict[str, int]:
    return {"channels": problem.channels, **by_axis(problem.filter_size)}


def threads_of(images: int, channels: int, *size: int) -> dict[str, int]:
    return {"count": images * channels * math.prod(size), "channels": channels, **by_axis(size)}
