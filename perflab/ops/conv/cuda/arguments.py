"""What every GPU conv kernel passes to conv.cuh."""

import math
from pathlib import Path
from typing import Any

from perflab.backends.cuda.source import Source, type_constants
from perflab.core.layout import Shape
from perflab.ops.conv.problem import ConvProblem

# Outputs past the edge whose addresses a tile may work out, though it never reads them.
_TILE_OVERHANG = 4


def filter_by_filter(problem: ConvProblem) -> dict[int, Shape]:
    """The order of the weight's axes in memory, by its place among the inputs."""
    return {1: (0, 2, 3, 1) if problem.layout == "channels_last" else (0, 1, 2, 3)}


def source_for(file: str, problem: ConvProblem, workspace: int = 0, **constants: object) -> Source:
    """`workspace` is the size of any further array that the kernel indexes."""
    batch, channels, *size = problem.input_shape
    axes = zip(size, problem.padding, problem.stride, strict=True)
    padded = batch * channels * math.prod(length + sum(pads) + _TILE_OVERHANG * stride for length, pads, stride in axes)
    sizes = padded, math.prod(problem.output_shape), math.prod(problem.weight_shape), workspace, *problem.dilation
    types = type_constants(problem.dtype, max(sizes))
    return Source.read(
        Path(__file__).parent / file, channels_last=problem.layout == "channels_last", **types, **constants
    )


def conv_of(problem: ConvProblem) -> dict[str, Any]:
    x, out = (
        dict(zip(("channels", "rows", "columns"), shape[1:], strict=True))
        for shape in (problem.input_shape, problem.output_shape)
    )
    fields = {
        ("x", "out"): (x, out),
        ("channels", "filters"): (problem.channels, problem.filters),
        ("filter_rows", "filter_columns"): problem.filter_size,
        ("stride_y", "stride_x"): problem.stride,
        ("top", "left"): (problem.padding[0][0], problem.padding[1][0]),
        ("dilation_y", "dilation_x"): problem.dilation,
    }
    return {name: value for names, values in fields.items() for name, value in zip(names, values, strict=True)}


def terms_of(problem: ConvProblem) -> dict[str, int]:
    return dict(zip(("channels", "rows", "columns"), problem.weight_shape[1:], strict=True))


def threads_of(images: int, channels: int, rows: int, columns: int) -> dict[str, int]:
    return {"count": images * channels * rows * columns, "channels": channels, "rows": rows, "columns": columns}
