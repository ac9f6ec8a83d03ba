"""Convolution as one GEMM for each tap, over just the outputs for which that tap falls inside the image.

Under a large dilation most taps fall in the padding: at 12 on a 14 x 14 image, four products in five are with a zero.
The other kernels compute those. This one pays instead for loading and storing the sums once more for each tap.

Each pixel of a block brings `channels` inputs and `filters` results. A block takes half of L2.
"""

from collections.abc import Iterator

import numpy as np

from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, MAX_MR, Gemm
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, load, store
from perflab.core.kernel import Executable
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution, offset
from perflab.ops.conv.cpu.stack import inside

# With less padding than this, whole microkernels matter more.
MAX_SHARE_INSIDE = 0.85
# A block of whole rows needs fewer microkernels, so a row this long may overflow the cache.
MAX_ROW = 256


class GemmTaps(Convolution):
    def plan(self) -> None:
        problem, (height, width) = self.problem, self.problem.output_shape[2:]
        if problem.groups > 1:
            raise Rejected("needs one group")
        self.needs_flat_filter()
        heights, widths = self._runs(0, height), self._runs(1, width)
        if sum(heights) * sum(widths) > MAX_SHARE_INSIDE * problem.taps * height * width or not max(widths):
            raise Rejected(f"needs {1 - MAX_SHARE_INSIDE:.0%} of its taps to fall in the padding, and some not to")
        self.gemm = gemm = Gemm(self, max(widths), problem.filters, problem.channels, accumulates=True)
        self.needs_short_sum(gemm.kc + problem.taps * gemm.chunks)
        fitting = max(self.in_l2(1 / 2) // (problem.channels + problem.filters), 16 * gemm.mr, min(width, MAX_ROW))
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most pixels in a block")
        self.cut(block_output(self, mc, (1, gemm.mr, gemm.nr), filter_cost=16))
        self.weight_layout, self.filter_size, self.dilation = "channels_last", problem.filter_size, problem.dilation
        packer = Packer(self, problem.taps, problem.filters, self.channels, gemm.nr, (self.channels, problem.depth))
        self.pack_weights(packer, self.channels)

        rows, columns, _ = self.blocking.block
        row = columns * self.channels
        self.place_window((rows, columns, self.channels), (row, self.channels, 1), rows * row, self.stride)
        self.place_results_by_pixel()
        # The taps share the work unevenly among the blocks, and each block is priced at the average.
        self.packs = sum(heights) * sum(widths) // (height * width) + 1
        blocks = [
            (run, filters, count * rows / height * sum(heights) * times)
            for rows, columns, filters, count in self.blocking.shapes()
            for run, times in self._runs_in_block(columns, widths)
        ]
        gemm.cover(blocks, (row, self.channels), self.results.reads[:2])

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

    def build(self) -> Executable:
        self.gemm.link(np.arange(self.channels), self.prefetches())
        return super().build()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, (row, column, _), taps_across = self.locate(index, 0), self.results.reads, self.filter_size[1]
        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        for i in range(block.rows):
            for j in range(block.columns):
                for f in starts(block.filters, lanes_of(bias)):
                    store(results, i * row + j * column + f, load(bias, f, block.filters - f), block.filters - f)

        for tap in range(self.filter_size[0] * taps_across):
            down, across = tap // taps_across * self.dilation[0], tap % taps_across * self.dilation[1]
            top, rows = inside(block.top + down, self.stride[0], block.rows, self.input_size[0])
            left, columns = inside(block.left + across, self.stride[1], block.columns, self.input_size[1])
            if rows and columns:
                self.pack_window(block, x, scratch, (down, across), (block.rows, block.columns, self.channels))
                a = scratch + (top * self.window.writes[0] + left * self.channels)
                b, c = weights + tap * self.weight_steps[2], results + (top * row + left * column)
                self.gemm.multiply(a, b, c, c, c, columns, block.filters, rows)
        self.finish(block, results, arrays, out, scratch)
        return 0


KERNEL = GemmTaps.kernel("gemm_taps", "a matrix product for each tap, which skips the padding")
