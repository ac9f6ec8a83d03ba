"""Direct convolution with vectors along the pixels.

A block's window is packed into padded planes, one per channel. Read as one long row, a plane shifted by a tap lines
up with the output, and is a row of B. So microkernels run across row ends, and the few sums that fall on the padding
are dropped afterwards. A stride splits each plane into phases, in which the shifts are again by whole elements. The
weights are A, and are read where they lie, so a call that cannot keep packed weights pays nothing.

A short sum cannot repay the copy that drops them, so each row is then a GEMM of its own, written in place. Planes that
lie a multiple of 4 KiB apart all compete for one set of L1, so those are written a band of filters at a time.

Each pixel of a block brings `channels * phases` inputs and `filters` results, which is 512 bytes at 64 and 64 in
float32 with one phase. A block takes a quarter of L2, and leaves the rest to the weights, which every block reads.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, KC, Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, pieces, round_up
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window

# Copying a result out costs about as much as so many steps of its sum.
COPY_STEPS = 6
ALIASING_BYTES, ALIASED_BAND = 4096, 16


class Phases(NamedTuple):
    """A stride splits the window into so many phases, each of `size` elements. `shifts` has each one's row and column.

    Within a phase, the taps `reach` so many rows and columns beyond the block. The dropped sums may read elements that
    no copy writes, and stale ones may be slow subnormals: the window then `needs_clearing`.
    """

    shifts: np.ndarray
    size: int
    reach: Shape
    needs_clearing: bool


class Runs(NamedTuple):
    """A block is one run of pixels, or one for each row. Its rows lie `row` apart. Filters go a `band` at a time."""

    by_rows: bool
    row: int
    band: int

    @compiled
    def of(self, rows: int, columns: int) -> Shape:
        """A block as so many runs of so many pixels."""
        return (rows, columns) if self.by_rows else (1, (rows - 1) * self.row + columns)


class DirectPixels(Convolution):
    # From `plan`.
    grid: Grid
    weights: Weights
    window: Window
    results: Results
    gemm: Gemm
    phases: Phases
    runs: Runs
    # From `build`.
    epilogue: BlockEpilogue
    macrokernel: Macrokernel

    def plan(self) -> None:
        problem, lanes, out = self.problem, self.lanes, self.arrays.out
        height, width = problem.output_shape[2:]
        shifts = np.array(list(product(*self._phases_by_axis())), np.int64)
        reach = tuple((span - 1) // stride for span, stride in zip(problem.span, problem.stride, strict=True))
        is_short = out.column == 1 and problem.depth <= KC and not self.converts
        is_wide = round_up(width, 2 * lanes) * problem.depth < (width + reach[1]) * (problem.depth + COPY_STEPS)
        by_rows = is_short and is_wide and height > 1 and (reach[1] > 0 or out.row != width)
        pixels = width if by_rows else round_up(height * width, 4 * lanes)
        tile = choose_tile(self, problem.filters, pixels, problem.depth, packed_b=False)
        fitting = max(self.in_l2(1 / 4) // (problem.channels * len(shifts) + problem.filters), tile.nr)
        nc = self.parameter("nc", fitting, BLOCK_SIZES, "most pixels in a block")
        blocking = block_output(self, nc, (1, tile.nr, tile.mr), filter_cost=16, side="mc")
        self.grid = self.cut(blocking)
        self.weights = self.plain_weights(self.grid)

        rows, columns, filters = blocking.block
        tall, row = rows + reach[0], columns + reach[1]
        plane, result_plane = odd_lines(tall * row, lanes), odd_lines(rows * row, lanes)
        needs_clearing = self.given.is_padded or (len(shifts) > 1 and reach != (0, 0))
        self.phases = Phases(shifts, problem.channels * plane, reach, needs_clearing)
        extents, size = (tall, row, self.channels), len(shifts) * self.phases.size
        self.window = self.place_window(self.grid, extents, (row, 1, plane), size, problem.stride, packs=len(shifts))
        in_place = out.column == 1 and (by_rows or rows == 1 or out.row == columns == row)
        self.results = self.place_results(self.grid, (row, 1, result_plane), filters * result_plane, in_place)

        next_filter = self.results.strides[2]
        aliases = is_short and next_filter * self.dtype.itemsize % ALIASING_BYTES == 0
        band = round_up(ALIASED_BAND, tile.mr) if aliases else problem.filters
        self.runs = Runs(by_rows, row, self.parameter("band", band, (8, *BLOCK_SIZES), "most filters written at once"))
        products = []
        for shape in blocking.shapes():
            runs, pixels = self.runs.of(shape.rows, shape.columns)
            for band, bands in pieces(shape.filters, self.runs.band):
                products.append(Product(band, pixels, runs * bands * shape.times))
        self.gemm = Gemm(tile, products, (0, tile.k), (0, next_filter))

    def _phases_by_axis(self) -> list[np.ndarray]:
        """Along the rows and along the columns, the phases that the taps fall in."""
        axes = zip(self.problem.tap_positions, self.problem.stride, strict=True)
        return [np.unique(taps % stride) for taps, stride in axes]

    def arithmetic(self) -> Iterator[Work]:
        return self.gemm.work()

    def build(self) -> Executable:
        row, _, plane = self.window.strides
        tap_rows, tap_columns = self.problem.tap_positions
        stride_y, stride_x = self.problem.stride
        down, across = self._phases_by_axis()
        rows = np.searchsorted(down, tap_rows % stride_y) * len(across) * self.phases.size + tap_rows // stride_y * row
        columns = np.searchsorted(across, tap_columns % stride_x) * self.phases.size + tap_columns // stride_x
        self.epilogue = self.place_epilogue()
        self.macrokernel = self.link_gemm(self.gemm, self.epilogue, np.arange(self.channels) * plane, rows, columns)
        return self.executable()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, phases = self.grid.locate(index, 0), self.phases
        if phases.needs_clearing:
            clear(scratch, self.window.size)
        extents = block.rows + phases.reach[0], block.columns + phases.reach[1], self.channels
        for phase in range(self.window.packs):
            shift = phases.shifts[2 * phase], phases.shifts[2 * phase + 1]
            self.window.pack(block, Source(x, arrays, scratch), scratch + phase * phases.size, shift, extents)

        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        runs, pixels = self.runs.of(block.rows, block.columns)
        for first in starts(block.filters, self.runs.band):
            a = weights + first * self.macrokernel.tile.k
            filters = min(self.runs.band, block.filters - first)
            for run in range(runs):
                b = scratch + run * self.runs.row
                c = results + (run * self.results.strides[0] + first * self.results.strides[2])
                self.macrokernel.multiply(a, b, bias + first, c, c, filters, pixels, 1)
        self.epilogue.apply(block, results, arrays, scratch)
        self.results.copy_out(block, results, out)
        return 0


KERNEL = DirectPixels.kernel("direct_pixels", "direct sum, vectors along pixels")
