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

from itertools import product

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, KC, Gemm
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable
from perflab.core.layout import Shape, pieces, round_up
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Convolution, offset

# Copying a result out costs about as much as so many steps of its sum.
COPY_STEPS = 6
ALIASING_BYTES, ALIASED_BAND = 4096, 16


class DirectPixels(Convolution):
    def plan(self) -> None:
        problem, lanes, (height, width) = self.problem, self.lanes, self.problem.output_shape[2:]
        # Along each axis: the phases that the taps fall in, and how far they reach beyond a block, within a phase.
        self._axes = [
            (taps, np.unique(taps % step), step)
            for taps, step in zip(problem.tap_positions, problem.stride, strict=True)
        ]
        self.reach = tuple(int(taps[-1]) // step for taps, _, step in self._axes)
        self.phases = np.array(list(product(*(phases for _, phases, _ in self._axes))), np.int64)
        (out_row, out_column), depth = self.strides[-1][2:], problem.depth
        is_short = out_column == 1 and depth <= KC and not self.converts
        is_wide = round_up(width, 2 * lanes) * depth < (width + self.reach[1]) * (depth + COPY_STEPS)
        self.by_rows = is_short and is_wide and height > 1 and (self.reach[1] > 0 or out_row != width)
        pixels = width if self.by_rows else round_up(height * width, 4 * lanes)
        self.gemm = gemm = Gemm(self, problem.filters, pixels, depth, packed_b=False)
        fitting = max(self.in_l2(1 / 4) // (problem.channels * len(self.phases) + problem.filters), gemm.nr)
        nc = self.parameter("nc", fitting, BLOCK_SIZES, "most pixels in a block")
        self.cut(block_output(self, nc, (1, gemm.nr, gemm.mr), filter_cost=16, side="mc"))

        rows, columns, filters = self.blocking.block
        tall, row = rows + self.reach[0], columns + self.reach[1]
        plane, result_plane = odd_lines(tall * row, lanes), odd_lines(rows * row, lanes)
        self.phase_size, count = problem.channels * plane, len(self.phases)
        self.place_window((tall, row, self.channels), (row, 1, plane), count * self.phase_size, self.stride, count)
        in_place = out_column == 1 and (self.by_rows or rows == 1 or out_row == columns == row)
        self.place_results((row, 1, result_plane), filters * result_plane, in_place)
        # The dropped sums read elements that no copy writes, and stale ones may be slow subnormals.
        self.needs_clearing = self.given.is_padded or (count > 1 and self.reach != (0, 0))
        aliases = is_short and self.results.reads[2] * self.dtype.itemsize % ALIASING_BYTES == 0
        band = round_up(ALIASED_BAND, gemm.mr) if aliases else problem.filters
        self.band = self.parameter("band", band, (8, *BLOCK_SIZES), "most filters written at once")
        blocks = [
            (band, pixels, runs * bands * count)
            for rows, columns, filters, count in self.blocking.shapes()
            for runs, pixels in [self.runs(rows, columns)]
            for band, bands in pieces(filters, self.band)
        ]
        gemm.cover(blocks, (0, gemm.k), (0, self.results.reads[2]))

    def build(self) -> Executable:
        (row, _, plane), phase_steps = self.window.writes, (len(self._axes[1][1]) * self.phase_size, self.phase_size)
        tap_rows, tap_columns = (
            np.searchsorted(phases, taps % step) * phase_step + taps // step * stride
            for (taps, phases, step), phase_step, stride in zip(self._axes, phase_steps, (row, 1), strict=True)
        )
        self.link_gemm(np.arange(self.channels) * plane, tap_rows, tap_columns, lambda steps: False)
        return super().build()

    @compiled
    def runs(self, rows: int, columns: int) -> Shape:
        """A block as so many runs of so many pixels."""
        return (rows, columns) if self.by_rows else (1, (rows - 1) * self.window.writes[0] + columns)

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block = self.locate(index, 0)
        if self.needs_clearing:
            clear(scratch, self.window_size)
        extents = block.rows + self.reach[0], block.columns + self.reach[1], self.channels
        for phase in range(self.packs):
            shift = self.phases[2 * phase], self.phases[2 * phase + 1]
            self.pack_window(block, x, scratch + phase * self.phase_size, shift, extents)

        results, (runs, pixels) = self.results_of(block, out, scratch), self.runs(block.rows, block.columns)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        for first in starts(block.filters, self.band):
            a, filters = weights + first * self.gemm.k, min(self.band, block.filters - first)
            for run in range(runs):
                b = scratch + run * self.window.writes[0]
                c = results + (run * self.results.reads[0] + first * self.results.reads[2])
                self.gemm.multiply(a, b, bias + first, c, c, filters, pixels, 1)
        self.finish(block, results, arrays, out, scratch)
        return 0


KERNEL = DirectPixels.kernel("direct_pixels", "direct sum, vectors along pixels")
