"""Convolution as a GEMM: each pixel's patch becomes a row of A, and the packed weights are B.

Patches repeat each input element once per tap, so they are made one block at a time, never for the whole image. In
return the pixels form one long run, and microkernels stay full however narrow the image is.

Each pixel of a block brings `channels * taps` inputs and `filters` results, which is 2.5 KiB for a 3x3 filter at 64 and
64 in float32. A block takes half of L2, but has at least 16 microkernels' rows, to repay reading the weights.
"""

import math

import numpy as np

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, Gemm
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution, offset


class Im2col(Convolution):
    # Its scratch is a few patches, whatever the dilation, so this is the kernel that takes every problem.
    max_scratch_bytes = math.inf

    def plan(self) -> None:
        """An input that already is the matrix of patches is read where it lies."""
        problem, depth, (height, width) = self.problem, self.problem.depth, self.problem.output_shape[2:]
        self.gemm = gemm = Gemm(self, height * width, problem.filters, depth)
        fitting = max(self.in_l2(1 / 2) // (depth + problem.filters), 16 * gemm.mr)
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most pixels in a block")
        # With one block for each thread, equal shares matter more than whole microkernels.
        unit = 1 if height * width <= mc * self.target.threads else gemm.mr
        self.cut(block_output(self, mc, (1, unit, gemm.nr), filter_cost=16))
        self.pack_weights(Packer(self, problem.groups, problem.filters, depth, gemm.nr), depth)

        (rows, columns, _), (x_row, x_column, x_channel) = self.blocking.block, self.x_strides
        x_steps = x_row * self.stride[0], x_column * self.stride[1], x_channel
        in_place = self.given.taps == 1 and not (self.given.is_padded or self.converts) and self.is_one_run(x_steps)
        self.filter_size, self.dilation, self.stacked = problem.filter_size, problem.dilation, self.tap_pitch()
        patch = depth // problem.channels * self.stacked
        size = 0 if in_place else rows * columns * patch
        self.place_window((rows, columns, self.channels), (columns * patch, patch, 1), size, self.stride, problem.taps)
        self.place_results_by_pixel(flat=True)
        blocks = [(rows * columns, filters, count) for rows, columns, filters, count in self.blocking.shapes()]
        gemm.cover(blocks, (0, x_steps[1] if in_place else patch), self.results.reads[:2])

    def build(self) -> Executable:
        tap_rows, tap_columns = (np.arange(length) * self.stacked for length in self.filter_size)
        self.link_gemm(np.arange(self.channels), tap_rows * len(tap_columns), tap_columns, self.is_one_run)
        return super().build()

    def is_one_run(self, steps: Shape) -> bool:
        """Whether a block of an array with these steps is evenly spaced pixels, each of neighbouring channels."""
        (rows, columns, _), (row, column, channel) = self.blocking.block, steps
        return channel == 1 and (rows == 1 or row == columns * column)

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, taps_across = self.locate(index, 0), self.filter_size[1]
        patches = scratch if self.window.copier else retyped(self.input_at(block, x), scratch)
        self.clear_padding(block, scratch)
        for tap in range(self.packs if self.window.copier else 0):
            shift = tap // taps_across * self.dilation[0], tap % taps_across * self.dilation[1]
            self.pack_window(block, x, patches + tap * self.stacked, shift, (block.rows, block.columns, self.channels))

        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        addend = self.addend_of(block, arrays, scratch)
        self.gemm.multiply(patches, weights, bias, results, addend, block.rows * block.columns, block.filters, 1)
        self.finish(block, results, arrays, out, scratch)
        return 0


KERNEL = Im2col.kernel("gemm_im2col", "blocks of patches times packed weights")
