"""Direct convolution with vectors along the output channels.

A block's input window is packed once, padded and channels-last. Each output row is then a GEMM: its pixels are the
rows of A, read from the window through the offsets of the taps, and the packed weights are B. No lane is wasted on a
small image, but a group with few filters leaves most lanes empty.

Each pixel of a block brings `channels * stride_y * stride_x` inputs and `filters` results, which is 512 bytes at 64
and 64 in float32. A block takes a quarter of L2, and leaves the rest to the weights, which every block reads.
"""

import numpy as np

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, Gemm
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution, offset


class DirectChannels(Convolution):
    def plan(self) -> None:
        problem, channels, (stride_y, stride_x) = self.problem, self.problem.channels, self.problem.stride
        self.gemm = gemm = Gemm(self, problem.output_shape[3], problem.filters, problem.depth)
        fitting = self.in_l2(1 / 4) // (channels * stride_y * stride_x + problem.filters)
        mc = self.parameter("mc", fitting or 1, BLOCK_SIZES, "most pixels in a block")
        self.cut(block_output(self, mc, (1, gemm.mr, gemm.nr), pixel_cost=2))
        self.pack_weights(Packer(self, problem.groups, problem.filters, gemm.k, gemm.nr), gemm.k)

        rows, columns = problem.window_of(self.blocking.block)
        row = columns * (pixel := self.tap_pitch())
        self.place_window((rows, columns, self.channels), (row, pixel, 1), rows * row)
        self.place_results_by_pixel()
        blocks = [(columns, filters, rows * count) for rows, columns, filters, count in self.blocking.shapes()]
        gemm.cover(blocks, (stride_y * row, stride_x * pixel), self.results.reads[:2])

    def build(self) -> Executable:
        (tap_rows, tap_columns), (row, column, _) = self.problem.tap_positions, self.window.writes
        self.link_gemm(np.arange(self.channels), tap_rows * row, tap_columns * column, lambda steps: steps[2] == 1)
        return super().build()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block = self.locate(index, 0)
        rows, columns = self.window_of(block)
        self.clear_padding(block, scratch)
        self.pack_window(block, x, scratch, (0, 0), (rows, columns, self.channels))

        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        addend = self.addend_of(block, arrays, scratch)
        self.gemm.multiply(scratch, weights, bias, results, addend, block.columns, block.filters, block.rows)
        self.finish(block, results, arrays, out, scratch)
        return 0


KERNEL = DirectChannels.kernel("direct_channels", "direct sum, vectors along output channels")
