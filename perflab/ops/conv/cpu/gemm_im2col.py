"""Convolution as a GEMM: each pixel's patch becomes a row of A, and the packed weights are B.

Patches repeat each input element once per tap, so they are made one block at a time, never for the whole image. In
return the pixels form one long run, and microkernels stay full however narrow the image is.

Each pixel of a block brings `channels * taps` inputs and `filters` results, which is 2.5 KiB for a 3x3 filter at 64 and
64 in float32. A block takes half of L2, but has at least 16 microkernels' rows, to repay reading the weights.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window


class Patch(NamedTuple):
    """A row of A has the channels of each tap in turn, `tap_pitch` apart."""

    filter_size: Shape
    dilation: Shape
    tap_pitch: int


class Im2col(Convolution):
    # From `plan`.
    grid: Grid
    weights: Weights
    window: Window
    results: Results
    gemm: Gemm
    patch: Patch
    # From `build`.
    epilogue: BlockEpilogue
    macrokernel: Macrokernel

    # Its scratch is a few patches, whatever the dilation, so this is the kernel that takes every problem.
    max_scratch_bytes = math.inf

    def plan(self) -> None:
        """An input that already is the matrix of patches is read where it lies."""
        problem, depth, x = self.problem, self.problem.depth, self.arrays.x
        pixels = math.prod(problem.output_shape[2:])
        tile = choose_tile(self, pixels, problem.filters, depth)
        fitting = max(self.in_l2(1 / 2) // (depth + problem.filters), 16 * tile.mr)
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most pixels in a block")
        # With one block for each thread, equal shares matter more than whole microkernels.
        unit = 1 if pixels <= mc * self.target.threads else tile.mr
        blocking = block_output(self, mc, (1, unit, tile.nr), filter_cost=16)
        self.grid = self.cut(blocking)
        packer = Packer(self, problem.groups, problem.filters, depth, tile.nr)
        self.weights = self.packed_weights(self.grid, packer, depth)

        rows, columns, _ = blocking.block
        x_steps = x.row * problem.stride[0], x.column * problem.stride[1], x.channel
        is_pointwise = self.given.taps == 1 and not self.given.is_padded
        in_place = is_pointwise and not (self.converts or problem.prologue) and is_one_run(blocking.block, x_steps)
        self.patch = Patch(problem.filter_size, problem.dilation, self.tap_pitch())
        patch = problem.taps * self.patch.tap_pitch
        extents, strides = (rows, columns, self.channels), (columns * patch, patch, 1)
        size = 0 if in_place else rows * columns * patch
        self.window = self.place_window(self.grid, extents, strides, size, problem.stride, packs=problem.taps)
        self.results = self.place_results_by_pixel(self.grid, flat=True)
        products = [Product(shape.rows * shape.columns, shape.filters, shape.times) for shape in blocking.shapes()]
        self.gemm = Gemm(tile, products, (0, x_steps[1] if in_place else patch), self.results.strides[:2])

    def arithmetic(self) -> Iterator[Work]:
        return self.gemm.work()

    def build(self) -> Executable:
        block = self.grid.blocking.block
        tap_rows, tap_columns = (np.arange(length) * self.patch.tap_pitch for length in self.patch.filter_size)
        offsets = np.arange(self.channels), tap_rows * len(tap_columns), tap_columns
        self.epilogue = self.place_epilogue(can_add=lambda steps: is_one_run(block, steps.within_block))
        self.macrokernel = self.link_gemm(self.gemm, self.epilogue, *offsets)
        return self.executable()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, window, patch = self.grid.locate(index, 0), self.window, self.patch
        patches = scratch if window.box.copier else retyped(window.input.corner(block, x), scratch)
        window.clear_padding(block, scratch)
        taps_across = patch.filter_size[1]
        for tap in range(window.packs if window.box.copier else 0):
            shift = tap // taps_across * patch.dilation[0], tap % taps_across * patch.dilation[1]
            window.pack(
                block,
                Source(x, arrays, scratch),
                patches + tap * patch.tap_pitch,
                shift,
                (block.rows, block.columns, self.channels),
            )

        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        addend = self.epilogue.addend_of(block, arrays, scratch)
        self.macrokernel.multiply(patches, weights, bias, results, addend, block.rows * block.columns, block.filters, 1)
        self.epilogue.apply(block, results, arrays, scratch)
        self.results.copy_out(block, results, out)
        return 0


def is_one_run(block: Shape, steps: Shape) -> bool:
    """Whether a block of an array with these steps is evenly spaced pixels, each of neighbouring channels."""
    rows, columns, _ = block
    row, column, channel = steps
    return channel == 1 and (rows == 1 or row == columns * column)


KERNEL = Im2col.kernel("gemm_im2col", "blocks of patches times packed weights")
