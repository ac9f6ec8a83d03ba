"""Cache blocking around the register tiles: a block of outputs as a matrix product.

The columns (the axis along the lanes) are cut into panels one tile wide, and the sum into chunks. A panel's
chunk stays in the nearest cache while tiles sweep down the rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of
from perflab.core.layout import ceil_divide
from perflab.core.target import Target
from perflab.ops.conv.cpu.tiles import Along, Tile, compile_tile

# Each row needs an address register, and x86 has 16.
MOST_ROWS = 8
MOST_VECTORS = 4
# Two multiply-add units, each four cycles deep, need this many independent sums.
SUMS_IN_FLIGHT = 8
# Steps of the sum in one chunk. Longer chunks gain under 1% and round more. It must not depend on the
# thread count, because it decides the order of the additions.
CHUNK = 256


class Product(NamedTuple):
    """`tiles` holds routine addresses, placed by `slot`."""

    tiles: Pointer
    offsets: Pointer
    tile_rows: int
    panel: int
    depth: int
    chunk: int


def slot(rows: int, columns: int, lanes: int) -> int:
    return (rows - 1) * 2 * MOST_VECTORS + (columns - 1) // lanes + columns // lanes


def multiply_channels(
    product: Product, image: Pointer, weights: Pointer, bias: Pointer, out: Pointer,
    lines: int, pixels: int, filters: int, image_line: int, image_step: int, out_line: int, out_step: int,
) -> None:  # fmt: skip
    """`out[line, pixel, filter]` for packed weights: panel after panel, each `depth` x its width."""
    lanes, height = lanes_of(out), product.tile_rows
    tiles = pixels // height
    done = tiles * height
    for first in starts(filters, product.panel):
        width = min(product.panel, filters - first)
        tall = product.tiles[slot(height, width, lanes)]
        short = product.tiles[slot(max(pixels - done, 1), width, lanes)]
        last_lanes = width % lanes
        for k in starts(product.depth, product.chunk):
            depth, offsets = min(product.chunk, product.depth - k), product.offsets + k
            panel = weights + (first * product.depth + k * ((width + lanes - 1) & -lanes))
            for line in range(lines):
                a, c = image + line * image_line, out + (line * out_line + first)
                start, step = (c, out_step) if k else (bias + first, 0)
                if tiles:
                    call(tall, a, offsets, panel, start, c, tiles, depth, last_lanes, image_step, step, out_step)
                if done < pixels:
                    a, start, c = a + done * image_step, start + done * step, c + done * out_step
                    call(short, a, offsets, panel, start, c, 1, depth, last_lanes, image_step, step, out_step)


def multiply_pixels(
    product: Product, image: Pointer, weights: Pointer, bias: Pointer, out: Pointer,
    filters: int, pixels: int, out_step: int,
) -> None:  # fmt: skip
    """`out[filter, pixel]` for weights that lie filter after filter."""
    lanes, height, step = lanes_of(out), product.tile_rows, product.depth
    tiles = filters // height
    done = tiles * height
    for first in starts(pixels, product.panel):
        width = min(product.panel, pixels - first)
        tall = product.tiles[slot(height, width, lanes)]
        short = product.tiles[slot(max(filters - done, 1), width, lanes)]
        last_lanes = width % lanes
        for k in starts(product.depth, product.chunk):
            depth, offsets, fresh = min(product.chunk, product.depth - k), product.offsets + k, 0 if k else 1
            b, a, c = image + first, weights + k, out + first
            if tiles:
                call(tall, b, offsets, a, bias, c, tiles, depth, last_lanes, step, fresh, out_step)
            if done < filters:
                a, c = a + done * step, c + done * out_step
                call(short, b, offsets, a, bias + done, c, 1, depth, last_lanes, step, fresh, out_step)


@dataclass(frozen=True)
class Tiling:
    """The tile that a product uses, away from its edges."""

    along: Along
    rows: int
    vectors: int
    lanes: int

    @staticmethod
    def choose(along: Along, rows: int, columns: int, target: Target, dtype: np.dtype) -> "Tiling":
        """The shape that fits the registers and covers a `rows` x `columns` block in the fewest slots."""
        shapes = []
        for vectors in range(min(MOST_VECTORS, target.registers // 8), 0, -1):
            # Besides the sums: one register for each loaded vector, and one for the broadcast.
            tallest = min((target.registers - vectors - 1) // vectors, MOST_ROWS)
            shapes += [(height, vectors) for height in range(tallest, max(tallest - 3, 0), -1)]
        tilings = [Tiling(along, height, vectors, target.lanes(dtype)) for height, vectors in shapes]
        return min(tilings, key=lambda tiling: tiling.slots(rows, columns, load_cost=0.15))

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    def slots(self, rows: int, columns: int, load_cost: float = 0.0) -> float:
        """Multiply-add slots for one step of the sum, those that narrow tiles leave empty included."""
        return sum(
            down * across * (max(height * width, height + width, SUMS_IN_FLIGHT) + load_cost * (height + 2 * width))
            for height, down in _pieces(rows, self.rows)
            for width, across in _pieces(ceil_divide(columns, self.lanes), self.vectors)
        )

    def work(self, rows: int, columns: int, depth: int, times: float) -> dict[str, float]:
        chunks, vectors = ceil_divide(depth, CHUNK), ceil_divide(columns, self.lanes)
        panels, tiles_down = ceil_divide(columns, self.panel), ceil_divide(rows, self.rows)
        return {
            "multiply-adds": times * depth * self.slots(rows, columns),
            "tile loads": times * depth * (tiles_down * vectors + panels * rows),
            "tile stores": times * chunks * rows * vectors,
            "tile calls": times * chunks * panels * (1 + (rows > self.rows and rows % self.rows > 0)),
        }

    def compile(self, blocks: Iterable[tuple[int, int]], offsets: np.ndarray, dtype: np.dtype) -> Product:
        """Compile just the tiles that these (rows, columns) blocks need."""
        table = np.zeros(MOST_ROWS * 2 * MOST_VECTORS, np.int64)
        for rows, columns in set(blocks):
            for height, _ in _pieces(rows, self.rows):
                for width, _ in _pieces(columns, self.panel):
                    tile = Tile.covering(self.along, height, width, self.lanes)
                    table[slot(height, width, self.lanes)] = compile_tile(tile, dtype)
        depth = offsets.size
        chunk = ceil_divide(depth, ceil_divide(depth, CHUNK))
        return Product(table, np.ascontiguousarray(offsets, np.int64).ravel(), self.rows, self.panel, depth, chunk)


def _pieces(length: int, piece: int) -> list[tuple[int, int]]:
    """(size, how many) for the whole pieces and for the remainder."""
    whole, remainder = divmod(length, piece)
    return [(piece, whole)] * (whole > 0) + [(remainder, 1)] * (remainder > 0)
