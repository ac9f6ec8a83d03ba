"""Convolution as one GEMM for each tap, over just the outputs for which that tap falls inside the image.

Under a large dilation most taps fall in the padding: at 12 on a 14 x 14 image, four products in five are with a zero.
The other kernels compute those. This one pays instead for loading and storing the sums once more for each tap.

Each pixel of a block brings `channels` inputs and `filters` results. A block takes half of L2.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, MAX_MR, Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, load, store
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window
from perflab.ops.conv.cpu.stack import inside

# With less padding than this, whole microkernels matter more.
MAX_SHARE_INSIDE = 0.85
# A block of whole rows needs fewer microkernels, so a row this long may overflow the cache.
MAX_ROW = 256


class Taps(NamedTuple):
    filter_size: Shape
    dilation: Shape


class GemmTaps(Convolution):
    # From `plan`.
    grid: Grid
    weights: Weights
    window: Window
    results: Results
    gemm: Gemm
    taps: Taps
    # From `build`.
    epilogue: BlockEpilogue
    macrokernel: Macrokernel

    def plan(self) -> None:
        problem, channels = self.problem, self.channels
        height, width = problem.output_shape[2:]
        if problem.groups > 1:
            raise Rejected("needs one group")
        self.needs_flat_filter()
        heights, widths = self._runs(0, height), self._runs(1, width)
        if sum(heights) * sum(widths) > MAX_SHARE_INSIDE * problem.taps * height * width or not max(widths):
            raise Rejected(f"needs {1 - MAX_SHARE_INSIDE:.0%} of its taps to fall in the padding, and some not to")
        tile = choose_tile(self, max(widths), problem.filters, channels)
        self.needs_short_sum(tile.kc + problem.taps * tile.chunks)
        fitting = max(self.in_l2(1 / 2) // (channels + problem.filters), 16 * tile.mr, min(width, MAX_ROW))
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most pixels in a block")
        blocking = block_output(self, mc, (1, tile.mr, tile.nr), filter_cost=16)
        self.grid = self.cut(blocking)
        self.taps = Taps(problem.filter_size, problem.dilation)
        # Each tap's weights are packed as a group of their own.
        packer = Packer(self, problem.taps, problem.filters, channels, tile.nr, (channels, problem.depth))
        self.weights = self.packed_weights(self.grid, packer, channels, "channels_last")

        rows, columns, _ = blocking.block
        row = columns * channels
        # The taps share the work unevenly among the blocks, and each block is priced at the average.
        packs = sum(heights) * sum(widths) // (height * width) + 1
        extents = rows, columns, channels
        self.window = self.place_window(self.grid, extents, (row, channels, 1), rows * row, problem.stride, packs)
        self.results = self.place_results_by_pixel(self.grid)
        products = [
            Product(run, shape.filters, shape.times * shape.rows / height * sum(heights) * times, shape.rows)
            for shape in blocking.shapes()
            for run, times in self._runs_in_block(shape.columns, widths)
        ]
        self.gemm = Gemm(tile, products, (row, channels), self.results.strides[:2], accumulates=True)

    def _runs(self, axis: int, outputs: int) -> list[int]:
        """For each tap along an axis, how many outputs it reaches."""
        problem = self.problem
        starts = problem.tap_positions[axis] - problem.padding[axis][0]
        return [inside(int(start), problem.stride[axis], outputs, problem.input_shape[2 + axis])[1] for start in starts]

    def _runs_in_block(self, columns: int, widths: list[int]) -> Iterator[tuple[int, float]]:
        """A block of whole rows sees `widths`. A narrower one may see any run, and so needs every microkernel."""
        width = self.problem.output_shape[3]
        if columns == width:
            yield from ((run, 1.0) for run in widths if run)
        else:
            yield columns, sum(widths) / width
            yield from ((run, 0.0) for run in range(1, min(columns, MAX_MR) + 1))

    def arithmetic(self) -> Iterator[Work]:
        return self.gemm.work()

    def build(self) -> Executable:
        self.epilogue = self.place_epilogue(can_clamp=False)
        self.macrokernel = self.gemm.link(np.arange(self.channels), self.prefetches())
        return self.executable()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, window = self.grid.locate(index, 0), self.window
        row, column, _ = self.results.strides
        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        for i in range(block.rows):
            for j in range(block.columns):
                for f in starts(block.filters, lanes_of(bias)):
                    store(results, i * row + j * column + f, load(bias, f, block.filters - f), block.filters - f)

        taps_down, taps_across = self.taps.filter_size
        for tap in range(taps_down * taps_across):
            down, across = tap // taps_across * self.taps.dilation[0], tap % taps_across * self.taps.dilation[1]
            top, rows = inside(block.top + down, window.input.stride[0], block.rows, window.input.size[0])
            left, columns = inside(block.left + across, window.input.stride[1], block.columns, window.input.size[1])
            if rows and columns:
                window.pack(
                    block,
                    Source(x, arrays, scratch),
                    scratch,
                    (down, across),
                    (block.rows, block.columns, self.channels),
                )
                a = scratch + (top * window.strides[0] + left * self.channels)
                b = weights + tap * self.weights.steps.group
                c = results + (top * row + left * column)
                self.macrokernel.multiply(a, b, c, c, c, columns, block.filters, rows)
        self.epilogue.apply(block, results, arrays, scratch)
        self.results.copy_out(block, results, out)
        return 0


KERNEL = GemmTaps.kernel("gemm_taps", "a matrix product for each tap, which skips the padding")
