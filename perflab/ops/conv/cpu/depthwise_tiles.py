"""The one source of every depthwise tile.

Fixing the filter size and stride at compile time changes nothing in the nest. It lets the schedule unroll
the taps along the tile, and then neighbouring outputs share their loads: eight outputs of a five-tap row
load 12 vectors in place of 40.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.printer import compile_program
from perflab.loops.index import Index, size, stride
from perflab.loops.lowering import lower
from perflab.loops.nest import Buffer, Nest, axis
from perflab.loops.schedule import Schedule
from perflab.ops.conv.cpu.tiles import Along

PARAMETERS = (
    "window weights bias out rows columns channels window_row window_step weight_step out_row out_step "
    "filter_rows filter_columns stride_y stride_x dilation_y dilation_x"
)


class DepthwiseTile(NamedTuple):
    """`length` outputs in a line: along a row if lanes are channels, down a column if they are pixels.

    `fixed` is (filter size, stride), or None to take them at run time. The flags say that a block
    may end in part of a tile, or in part of a vector.
    """

    along: Along
    fixed: tuple[int, int] | None
    multiplier: int
    length: int
    partial_tile: bool
    partial_vector: bool
    lanes: int


def _extent(name: str, unit: int, partial: bool) -> Index:
    return size(name) if partial else size(name).floor_divide(unit) * unit


def depthwise_schedule(tile: DepthwiseTile) -> Schedule:
    geometry: list[Index | int] = [size(name) for name in PARAMETERS.split()[-6:]]
    if tile.fixed:
        geometry = [tile.fixed[0], tile.fixed[0], tile.fixed[1], tile.fixed[1], 1, 1]
    filter_rows, filter_columns, stride_y, stride_x, dilation_y, dilation_x = geometry
    i, j = axis("i", filter_rows), axis("j", filter_columns)
    tap = i * filter_columns + j

    if tile.along == "channels":
        y = axis("y", size("rows"))
        x = axis("x", _extent("columns", tile.length, tile.partial_tile))
        c = axis("c", _extent("channels", tile.lanes, tile.partial_vector))
        window = Buffer("window", strides=(stride("window_row"), stride("window_step"), 1))
        out = Buffer("out", strides=(stride("out_row"), stride("out_step"), 1))
        weight = Buffer("weights", strides=(size("weight_step"), 1))[tap, c]
        tiled, vector, along_tile, order = "x", "c", "j", ("y", "x_outer", "c_outer", "i", "j")
    else:
        y = axis("y", _extent("rows", tile.length, tile.partial_tile))
        x = axis("x", _extent("columns", tile.lanes, tile.partial_vector))
        c = axis("c", size("channels"))
        window = Buffer("window", strides=(stride("window_row"), 1, stride("window_step")))
        out = Buffer("out", strides=(stride("out_row"), 1, stride("out_step")))
        weight = Buffer("weights", strides=(1, size("weight_step")))[tap, c]
        tiled, vector, along_tile, order = "y", "x", "i", ("c", "y_outer", "x_outer", "j", "i")

    bias = Buffer("bias", strides=(tile.multiplier,))
    product = weight * window[y * stride_y + i * dilation_y, x * stride_x + j * dilation_x, c]
    schedule = (
        Schedule(Nest(out[y, x, c], product, [i, j], lambda total: total + bias[c]))
        .split(tiled, tile.length, "tail")
        .split(vector, tile.lanes, "mask")
        .reorder(*order, f"{tiled}_inner", f"{vector}_inner")
        .unroll(f"{tiled}_inner")
        .vectorize(f"{vector}_inner")
    )
    return schedule.unroll(along_tile) if tile.fixed else schedule


@cache
def compile_depthwise_tile(tile: DepthwiseTile, dtype: np.dtype) -> int:
    return compile_program(lower(depthwise_schedule(tile)), PARAMETERS.split(), dtype, f"depthwise_{tile.along}")
