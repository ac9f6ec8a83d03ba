"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), with vectors along channels.

A square of 4x4 outputs takes 36 multiplications per channel and filter in place of 144 (2x2: 16 in place of 36). A task
has three stages. It transforms the inputs of its block's squares into points, runs one GEMM for each point, with the
squares as the rows of A, and transforms the sums back into outputs.

A square brings 36 points of `channels` inputs and of NR sums, which is 11 KiB at 64 and 16 in float32. A block takes
half of L2, so the stages meet in the cache. The price is weights four times as large (2x2: 16/9), which every block
reads and a small image cannot repay. So small images of a batch share a block.

In a volume the taps in depth are further channels. A block is a run of planes, so each input plane is transformed once
for all the output planes that see it, and the GEMM finds the next tap's points one plane further on.

An outlier, a NaN or an overflow spoils a whole square. On seeing one the task returns 1, and the whole call is redone
by the direct sum.
"""

import math
from collections.abc import Iterator
from functools import cache, partial, reduce

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, UNBOUNDED, Gemm
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import any_lane, broadcast, clamp, fma, lanes_of, load, splat, store, store_each
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, pieces, round_up
from perflab.ops.conv.cpu import gemm_im2col
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Block, Convolution, offset
from perflab.ops.conv.cpu.winograd_outliers import Outliers, Pixels, largest_of
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, Axis, Strided
from perflab.ops.conv.cpu.winograd_weights import WinogradPacker

# Each block reads all the transformed weights, so it takes this many squares even if they overflow the cache.
MIN_SQUARES = 64
# A block transforms two planes more than it makes, under three taps.
PLANES = 8


class Winograd(Convolution):
    def plan(self, form: type[Axis]) -> None:
        problem, lanes, size = self.problem, self.lanes, self.problem.filter_size
        if form.stride == 2 and (size, problem.stride, problem.dilation) != ((3, 3), (2, 2), (1, 1)):
            raise Rejected("needs a 3x3 filter with stride 2 and no dilation")
        if form.stride == 1 and (problem.stride != (1, 1) or max(size) < 3):
            raise Rejected("needs stride 1, and three taps or more along an axis")
        if form.side == 2 and min(size) == 1:
            raise Rejected("along one axis alone it saves too little")
        if self.given.is_depthwise:
            raise Rejected("a depthwise layer has no channels to share the transforms")
        self.down, self.across = down, across = [
            (form if n > 1 else Axis)(n, d) for n, d in zip(size, problem.dilation, strict=True)
        ]
        self.points, self.batch, area = down.points * across.points, problem.output_shape[0], down.side * across.side
        self.pixel = round_up(self.given.channels, lanes)
        self.square = down.pieces * across.pieces * self.pixel

        fitting = max(self.in_l2(1 / 2) // (self.points * (self.square + 4 * lanes)), MIN_SQUARES)
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most squares in a block")
        images = min(mc, MIN_SQUARES) // self.squares(*problem.output_shape[2:])
        if self.stack.taps > 1:
            images = self.parameter("planes", max(images, PLANES), (1, 2, 4, 8, 16, 32), "most planes in a block")
            mc = ceil_divide(mc, min(images, self.batch))
        cut = partial(block_output, self, mc * area, pixel_cost=24, filter_cost=4 * area, max_images=images)
        # The microkernel suits the block, and the block must then hold whole panels of that microkernel.
        trial, depth = cut((down.run, across.run, lanes)), down.pieces * across.pieces * problem.channels
        rows = self.squares(*trial.block[:2]) * (trial.images if self.stack.stride == 1 else 1)
        self.gemm = gemm = Gemm(self, rows, problem.filters, depth)
        self.cut(blocking := cut((down.run, across.run, gemm.nr)))
        self.pack_weights(packer := WinogradPacker(self), packer.k)
        self._cut_weights = math.prod(problem.weight_shape) * (packer.is_cut and not problem.prepared)
        self.gain_steps, self.packed_gains = (0, 0, packer.group_size, 0, 0, 0), packer.gains_at
        self.gain_rows = packer.panels * depth // self.channels
        self.lay_out_scratch()

        self._blocks = [
            (images, self.squares(rows, columns), filters, count * self.points * times / (self.bundles or 1))
            for rows, columns, filters, count in blocking.shapes()
            for images, times in pieces(self.batch or 1, blocking.images)
        ]
        products = [(self.lines(images, squares), filters, times) for images, squares, filters, times in self._blocks]
        a_strides, c_strides = (
            (self.stack.stride * self.pitch * self.square, self.square),
            (self.pitch * gemm.nr, gemm.nr),
        )
        gemm.cover([(m, n, lines * times) for (lines, m), n, times in products], a_strides, c_strides)

    def lay_out_scratch(self) -> None:
        """Transformed inputs and sums each lie point after point, and within a point square after square.

        In a volume, planes lie `pitch` squares apart even in a block that has fewer.
        """
        block, lanes, nr = self.blocking.block, self.lanes, self.gemm.nr
        rows, columns = self.down.window(block[0]), self.across.window(block[1])
        row = columns * self.pixel
        self.place_window((rows, columns, self.channels), (row, self.pixel, 1), rows * row)
        self.place_results_by_pixel()
        images, squares = self.blocking.images, self.squares(*block[:2])
        self.pitch = squares * (self.given.rank == 3)
        self.input_point = odd_lines(self.stack.window(images) * squares * self.square, lanes)
        self.sum_point = odd_lines(images * squares * nr, lanes)
        self.inputs_at = self.reserve(self.points * self.input_point)
        self.sums_at = self.reserve(self.points * self.sum_point)
        self.halfway_at, self.zeros_at, self.gains_at = map(self.reserve, (self.points * lanes, nr, self.pixel))

    def arithmetic(self) -> Iterator[Work]:
        yield from self.gemm.work()
        yield {"weights cut into pieces": self._cut_weights}
        for images, squares, filters, times in self._blocks:
            yield {
                "input transforms": times * images * self.planes_packed() * squares * (self.square // self.lanes),
                "output transforms": times * images * squares * ceil_divide(filters, self.lanes),
            }

    def planes_packed(self) -> float:
        return min(self.stack.window(self.blocking.images) / self.blocking.images, self.stack.taps)

    def gemm_rows(self) -> int:
        return self.squares(*self.problem.output_shape[2:]) * self.planes_of_one()

    def build(self) -> Executable:
        axes, (row, column, _) = (self.down, self.across), self.window.writes
        self.tops, self.lefts = (
            a.origin(np.arange(a.squares(n))) for a, n in zip(axes, self.blocking.block, strict=False)
        )
        self.taps = self.down.dilation * row, self.across.dilation * column
        self.pieces = Pixels(self.taps, *(range(0, axis.length, axis.taps) for axis in axes))
        self.outliers = Outliers(*axes, self.taps, self.pixel)
        planes = np.arange(self.stack.taps) * self.stack.dilation * self.pitch * self.square
        offsets = reduce(np.add.outer, (planes, np.arange(self.pieces.length) * self.pixel, np.arange(self.channels)))
        self.gemm.link(offsets, self.prefetches())
        inline = self.inline_epilogue(lambda steps: steps[2] == 1)
        self.bounds = np.array(inline.bounds if inline else UNBOUNDED, self.dtype)
        fallback = partial(gemm_im2col.KERNEL.build, self.given, self.target, self._given_strides)
        return super().build()._replace(fallback=cache(fallback))

    @compiled
    def squares(self, rows: int, columns: int) -> int:
        return self.down.squares(rows) * self.across.squares(columns)

    @compiled
    def lines(self, images: int, squares: int) -> Shape:
        """A block's rows of A as so many lines of so many rows. Planes with no gaps between them make one line."""
        return (1, images * squares) if self.pitch <= squares and self.stack.stride == 1 else (images, squares)

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, lanes, nr = self.locate(index, 0), lanes_of(scratch), self.gemm.nr
        images, squares = min(self.blocking.images, self.batch - block.at[1]), self.squares(block.rows, block.columns)
        pitch, (lines, m) = max(self.pitch, squares), self.lines(images, squares)
        inputs, sums, zeros = scratch + self.inputs_at, scratch + self.sums_at, scratch + self.zeros_at
        rows, columns = window = self.down.window(block.rows), self.across.window(block.columns)
        if self.meets_padding(block, window) or self.channels < self.pixel:
            clear(scratch, self.window_size)
        clear(zeros, nr)
        self.gather_gains(weights + (offset(block, self.gain_steps) + self.packed_gains), scratch + self.gains_at)

        for plane in range(self.stack.window(images)):
            if not self.stack.is_seen(plane, images):
                continue
            if 0 <= block.front + plane < self.stack.length:
                self.pack_plane(block, x + plane * self.x_plane, scratch, (0, 0), (rows, columns, self.channels))
            else:
                clear(scratch, self.window_size)
            if not self.input_transform(block, inputs + plane * pitch * self.square, scratch):
                return 1

        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        next_image = self.results_size or self.out_steps[1]
        for first in starts(block.filters, nr):
            filters = min(nr, block.filters - first)
            if filters % lanes:
                clear(sums, self.points * self.sum_point)
            for point in range(self.points):
                a, c = inputs + point * self.input_point, sums + point * self.sum_point
                self.gemm.multiply(a, weights, zeros, c, c, m, filters, lines)
                weights += self.gemm.k * round_up(filters, lanes)
            for image in range(images):
                source, target = sums + image * pitch * nr, results + (image * next_image + first)
                addend = self.addend_of(block, arrays, scratch) + (image * self.addend_steps[1] + first)
                if not self.output_transform(block, source, bias + first, addend, target, filters, scratch):
                    return 1

        for image in range(images):
            self.finish(self.locate(index, image), results + image * next_image, arrays, out, scratch)
        return 0

    @compiled
    def gather_gains(self, packed: Pointer, gains: Pointer) -> None:
        """Each channel's largest weight in any panel and piece."""
        for c in starts(self.channels, lanes_of(gains)):
            gain = splat(gains, 0.0)
            for row in range(self.gain_rows):
                gain = max(gain, load(packed, row * self.channels + c, self.channels - c))
            store(gains, c, gain)

    @compiled
    def input_transform(self, block: Block, points: Pointer, scratch: Pointer) -> bool:
        """From the window: down each column of a square, then across each row. False if there is an outlier."""
        down, across, lanes, (row, column, _) = self.down, self.across, lanes_of(scratch), self.window.writes
        halfway, gains, line = scratch + self.halfway_at, scratch + self.gains_at, across.points * lanes
        step_down, step_across = self.taps
        wide = across.squares(block.columns)
        for i in range(down.squares(block.rows)):
            for j in range(wide):
                top, left = self.tops[i], self.lefts[j]
                square, peaks = scratch + (top * row + left * column) * down.stride, splat(scratch, 0.0)
                for piece in range(self.pieces.length):
                    for c in starts(self.pixel, lanes):
                        largest = splat(scratch, 0.0)
                        for v in range(across.points):
                            source = square + (self.pieces.at[piece] + v * step_across + c)
                            largest = max(largest, largest_of(source, step_down, down.points))
                            store_each(halfway + v * lanes, line, down.inputs(source, step_down))
                        for u in range(down.points):
                            target = points + (u * across.points * self.input_point + c)
                            store_each(target, self.input_point, across.inputs(halfway + u * line, lanes))
                        peaks = max(peaks, largest * load(gains, c))
                    points += self.pixel
                if self.outliers.spoil(square, gains, max(peaks), block.rows - top, block.columns - left):
                    return False
        return True

    @compiled
    def output_transform(
        self,
        block: Block,
        sums: Pointer,
        bias: Pointer,
        addend: Pointer,
        results: Pointer,
        filters: int,
        scratch: Pointer,
    ) -> bool:
        """Of one panel, likewise down and then across. False if a result is not finite."""
        down, across, lanes, (row, column, _) = self.down, self.across, lanes_of(scratch), self.results.reads
        halfway, line, poison = scratch + self.halfway_at, across.points * lanes, splat(scratch, 0.0)
        bounds, (_, _, _, addend_row, addend_column, _) = retyped(self.bounds, scratch), self.addend_steps
        low, high, wide = broadcast(bounds, 0), broadcast(bounds, 1), across.squares(block.columns)
        for i in range(down.squares(block.rows)):
            for j in range(wide):
                top, left = self.tops[i], self.lefts[j]
                for f in starts(filters, lanes):
                    for v in range(across.points):
                        source = sums + (v * self.sum_point + f)
                        store_each(halfway + v * lanes, line, down.outputs(source, across.points * self.sum_point))
                    shift = load(bias, f, filters - f)
                    for u in range(down.side):
                        if top + u * down.dilation >= block.rows:
                            break
                        target = results + ((top + u * down.dilation) * row + left * column + f)
                        added = addend + ((top + u * down.dilation) * addend_row + left * addend_column + f)
                        for v, value in enumerate(across.outputs(halfway + u * line, lanes)):
                            if left + v * across.dilation < block.columns:
                                poison, total = fma(value, 0.0, poison), value + shift
                                if self.addend:
                                    total += load(added, v * across.dilation * addend_column, filters - f)
                                store(target, v * across.dilation * column, clamp(total, low, high), filters - f)
                sums += self.gemm.nr
        return not any_lane(poison != poison)


KERNELS = (
    Winograd.kernel("winograd_f2", "Winograd F(2,3), vectors along channels", F2),
    Winograd.kernel("winograd_f4", "Winograd F(4,3), vectors along channels", F4),
    Winograd.kernel("winograd_stride_2", "Winograd F(2,2) on the even inputs, vectors along channels", Strided),
)
