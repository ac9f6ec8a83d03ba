"""The register tiles of every dense conv kernel, stated as loop nests.

A tile keeps `rows` x `vectors` sums in registers. Each step of the sum loads `vectors` vectors and
broadcasts `rows` numbers, for `rows * vectors` multiply-adds. The image is read through a table of offsets,
one per step, so one tile serves every filter size, stride and dilation, and plain matrix products too.

One call runs `tiles` tiles, each `rows` rows below the last. Sums start at zero and join the bias, or the
sums so far, at the end: short partial sums round less than one long one.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from perflab.backends.cpu.printer import Signature, generated
from perflab.core.layout import ceil_divide
from perflab.loops.index import Index, lookup, size, stride
from perflab.loops.nest import Buffer, Choice, Nest, axis
from perflab.loops.schedule import Schedule

Along = Literal["channels", "pixels"]

PARAMETERS = {
    "channels": "image offsets weights start out tiles depth last_lanes image_step start_step out_step",
    "pixels": "image offsets weights bias out tiles depth last_lanes weight_step first out_step",
}


class Tile(NamedTuple):
    """In a `ragged` tile only `last_lanes` of the last vector are in use."""

    along: Along
    rows: int
    vectors: int
    ragged: bool
    lanes: int

    @staticmethod
    def covering(along: Along, rows: int, columns: int, lanes: int) -> "Tile":
        return Tile(along, rows, ceil_divide(columns, lanes), columns % lanes != 0, lanes)


def channels_nest(pixel: Index, filter_: Index, k: Index, panel_width: int) -> Nest:
    """Rows are pixels, and lanes are filters. `start` is the bias (with step 0) or the output so far."""
    image = Buffer("image", strides=(stride("image_step"), 1))
    weights = Buffer("weights", strides=(panel_width, 1))
    start = Buffer("start", strides=(stride("start_step"), 1))
    out = Buffer("out", strides=(stride("out_step"), 1))
    product = weights[k, filter_] * image[pixel, lookup("offsets", k)]
    return Nest(out[pixel, filter_], product, [k], lambda total: total + start[pixel, filter_])


def pixels_nest(filter_: Index, pixel: Index, k: Index) -> Nest:
    """Rows are filters, and lanes are pixels. The weights are read where they lie."""
    image = Buffer("image", strides=(1,))
    weights = Buffer("weights", strides=(stride("weight_step"), 1))
    bias = Buffer("bias", strides=(1,))
    out = Buffer("out", strides=(stride("out_step"), 1))
    product = image[lookup("offsets", k) + pixel] * weights[filter_, k]
    start = Choice(size("first"), bias[filter_], out[filter_, pixel])
    return Nest(out[filter_, pixel], product, [k], lambda total: total + start)


def tile_schedule(tile: Tile) -> Schedule:
    last_lanes = size("last_lanes", 1, tile.lanes - 1) if tile.ragged else tile.lanes
    row = axis("row", size("tiles") * tile.rows)
    column = axis("column", last_lanes + (tile.vectors - 1) * tile.lanes)
    k = axis("k", size("depth"))
    if tile.along == "channels":
        nest = channels_nest(row, column, k, tile.vectors * tile.lanes)
    else:
        nest = pixels_nest(row, column, k)
    return (
        Schedule(nest)
        .split("row", tile.rows)
        .split("column", tile.lanes, "mask")
        .reorder("row_outer", "k", "row_inner", "column_outer", "column_inner")
        .unroll("row_inner")
        .unroll("column_outer")
        .vectorize("column_inner")
    )


def compile_tile(tile: Tile, dtype: np.dtype) -> Any:
    name = f"tile_{tile.along}_{tile.rows}x{tile.vectors}"
    return generated(tile_schedule, tile, Signature(name, PARAMETERS[tile.along].split(), dtype))
