"""Direct convolution with vectors along the output channels.

A block's input window is packed once, padded and channels-last. Each output row is then a GEMM: its pixels are the
rows of A, read from the window through the offsets of the taps, and the packed weights are B. No lane is wasted on a
small image, but a group with few filters leaves most lanes empty.

Each pixel of a block brings `channels * stride_y * stride_x` inputs and `filters` results, which is 512 bytes at 64
and 64 in float32. A block takes a quarter of L2, and leaves the rest to the weights, which every block reads.
"""

from collections.abc import Iterator

import numpy as np

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window

# Each plane of a window is one more cache line for every row of the filter.
MAX_PLANES = 12


class DirectChannels(Convolution):
    # From `plan`.
    grid: Grid
    weights: Weights
    window: Window
    results: Results
    gemm: Gemm
    # From `build`.
    epilogue: BlockEpilogue
    macrokernel: Macrokernel

    def plan(self) -> None:
        problem = self.problem
        stride_y, stride_x = problem.stride
        tile = choose_tile(self, problem.output_shape[3], problem.filters, problem.depth)
        fitting = self.in_l2(1 / 4) // (problem.channels * stride_y * stride_x + problem.filters)
        mc = self.parameter("mc", fitting or 1, BLOCK_SIZES, "most pixels in a block")
        blocking = block_output(self, mc, (1, tile.mr, tile.nr), pixel_cost=2)
        self.grid = self.cut(blocking)
        packer = Packer(self, problem.groups, problem.filters, tile.k, tile.nr)
        self.weights = self.packed_weights(self.grid, packer, tile.k)

        rows, columns = problem.window_of(blocking.block)
        row, pixel, channel = strides = self.window_strides(rows, columns)
        size = rows * row if channel == 1 else problem.channels * channel
        self.window = self.place_window(self.grid, (rows, columns, self.channels), strides, size)
        self.results = self.place_results_by_pixel(self.grid)
        products = [
            Product(columns, filters, rows * times, rows) for rows, columns, filters, times in blocking.shapes()
        ]
        self.gemm = Gemm(tile, products, (stride_y * row, stride_x * pixel), self.results.strides[:2])

    def window_strides(self, rows: int, columns: int) -> Shape:
        """A first layer's few planes stay apart. They are then copied by vectors, and not element by element."""
        x, problem = self.arrays.x, self.problem
        if x.column == 1 and problem.channels <= MAX_PLANES and not problem.prologue:
            return columns, 1, odd_lines(rows * columns, self.lanes)
        return columns * self.tap_pitch(), self.tap_pitch(), 1

    def arithmetic(self) -> Iterator[Work]:
        return self.gemm.work()

    def build(self) -> Executable:
        tap_rows, tap_columns = self.problem.tap_positions
        row, column, channel = self.window.strides
        offsets = np.arange(self.channels) * channel, tap_rows * row, tap_columns * column
        self.epilogue = self.place_epilogue(can_add=lambda steps: steps.filter == 1)
        self.macrokernel = self.link_gemm(self.gemm, self.epilogue, *offsets)
        return self.executable()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block = self.grid.locate(index, 0)
        rows, columns = self.window.input.seen_by(block)
        self.window.clear_padding(block, scratch)
        self.window.pack(block, Source(x, arrays, scratch), scratch, (0, 0), (rows, columns, self.channels))

        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        addend = self.epilogue.addend_of(block, arrays, scratch)
        self.macrokernel.multiply(scratch, weights, bias, results, addend, block.columns, block.filters, block.rows)
        self.epilogue.apply(block, results, arrays, scratch)
        self.results.copy_out(block, results, out)
        return 0


KERNEL = DirectChannels.kernel("direct_channels", "direct sum, vectors along output channels")
