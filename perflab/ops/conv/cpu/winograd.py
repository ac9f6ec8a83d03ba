"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), with vectors along channels.

A square of 4x4 outputs takes 36 multiplications per channel and filter in place of 144 (2x2: 16 in place of 36). A task
has three stages. It transforms the inputs of its block's squares into points, runs one GEMM for each point, with the
squares as the rows of A, and transforms the sums back into outputs.

A square brings 36 points of `channels` inputs and of NR sums, which is 11 KiB at 64 and 16 in float32. A block takes
half of L2, so the stages meet in the cache. The price is weights four times as large (2x2: 16/9), which every block
reads and a small image cannot repay. So small images of a batch share a block.

In a volume the taps in depth are further channels. A block is a run of planes, so each input plane is transformed once
for all the output planes that see it, and the GEMM finds the next tap's points one plane further on.

A bright spot, a NaN or an overflow spoils a whole square. `winograd_errors.py` finds the outputs that may have
suffered, and `winograd_redo.py` gives those the direct sum, before the square is stored.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES, KC, UNBOUNDED, Gemm
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import address_of, call, integers_at, retyped
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import (
    broadcast,
    clamp,
    fma,
    lanes_of,
    load,
    prefetch,
    splat,
    square_each,
    store,
    store_each,
)
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, pieces, round_up
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.convolution import Block, Convolution, offset
from perflab.ops.conv.cpu.winograd_errors import Errors, larger
from perflab.ops.conv.cpu.winograd_redo import Redo
from perflab.ops.conv.cpu.winograd_sizes import PIXELS_AT_ONCE
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, Axis, Strided
from perflab.ops.conv.cpu.winograd_weights import WinogradPacker

# Each block reads all the transformed weights, so it takes this many squares even if they overflow the cache.
MIN_SQUARES = 64
# A block transforms two planes more than it makes, under three taps.
PLANES = 8
# The bound on rounding grows with the length of a chunk, and F(4, 3) magnifies it most. Longer ones would gain 1%.
F4_KC = 64


class Square(NamedTuple):
    """One of a block's, for one vector of `filters`. Its `number` counts within its image."""

    image: int
    number: int
    top: int
    left: int
    first: int
    filters: int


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
        self.gemm = gemm = Gemm(self, rows, problem.filters, depth, kc=F4_KC if form is F4 else KC)
        self.cut(blocking := cut((down.run, across.run, gemm.nr)))
        self.pack_weights(packer := WinogradPacker(self), packer.k)
        self._cut_weights = math.prod(problem.weight_shape) * (packer.is_cut and not problem.prepared)
        self.weight_rows = packer.rows
        self.group_steps = 0, 0, packer.group_size, 0, 0, 0
        self.header_at, self.gains_at, self.filters_at = packer.header_at, packer.gains_at, packer.filters_at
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
        # Measuring the sizes reads past the window's last pixel.
        self.reserve(PIXELS_AT_ONCE * self.pixel)
        self.place_results_by_pixel()
        images, squares = self.blocking.images, self.squares(*block[:2])
        self.pitch = squares * (self.given.rank == 3)
        self.input_point = odd_lines(self.stack.window(images) * squares * self.square, lanes)
        self.sum_point = odd_lines(images * squares * nr, lanes)
        if block[2] <= nr:
            # With one panel, a point's inputs are read only once. The next point's sums take their place in the cache.
            self.input_point = self.sum_point = max(self.input_point, self.sum_point)
            self.sums_at = self.reserve((self.points + 1) * self.sum_point)
            self.inputs_at = self.sums_at + self.sum_point
        else:
            self.inputs_at = self.reserve(self.points * self.input_point)
            self.sums_at = self.reserve(self.points * self.sum_point)
        self.halfway_at, self.zeros_at = self.reserve((self.points + self.across.points) * lanes), self.reserve(nr)
        outputs = self.down.side * self.across.side
        self.values_at, self.wanted_at = self.reserve(outputs * lanes), self.reserve(outputs * lanes)
        self.extras_at, self.has_planes_at = self.reserve(2 * lanes), self.reserve(1)
        # A lone plane stays in the window. Several take turns there, and are packed again for a redo.
        planes = self.stack.window(images)
        self.planes_at = self.reserve(planes * self.window_size) if planes > 1 else 0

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
        down, across, (row, column, _) = self.down, self.across, self.window.writes
        self.tops = down.origin(np.arange(down.squares(self.blocking.block[0])))
        self.lefts = across.origin(np.arange(across.squares(self.blocking.block[1])))
        self.taps = down.dilation * row, across.dilation * column
        piece_rows, piece_columns = np.arange(0, down.length, down.taps), np.arange(0, across.length, across.taps)
        self.pieces = np.add.outer(piece_rows * self.taps[0], piece_columns * self.taps[1]).ravel()
        self.piece_count = len(self.pieces)
        self.errors, self.redo = Errors(self), Redo(self)
        planes = np.arange(self.stack.taps) * self.stack.dilation * self.pitch * self.square
        offsets = reduce(np.add.outer, (planes, np.arange(self.piece_count) * self.pixel, np.arange(self.channels)))
        self.gemm.link(offsets, self.prefetches())
        inline = self.inline_epilogue(lambda steps: steps[2] == 1)
        self.bounds = np.array(inline.bounds if inline else UNBOUNDED, self.dtype)
        return super().build()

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
        group, errors = weights + offset(block, self.group_steps), self.errors
        high, wide = self.down.squares(block.rows), self.across.squares(block.columns)
        clear(zeros, nr)
        scratch[self.has_planes_at] = 0.0 if self.planes_at else 1.0
        errors.summarise(group + self.filters_at, scratch)

        self.clear_margins(block, scratch)
        for plane in range(self.stack.window(images)):
            if self.stack.is_seen(plane, images):
                self.fill_window(block, x, plane, scratch)
                rows, gains, sizes = self.down.window(block.rows), group + self.gains_at, errors.sizes
                call(sizes.measuring, sizes, scratch, gains, plane, rows, errors.has_whole_filters(scratch))
                points = inputs + plane * pitch * self.square
                self.input_transform(block, points, gains, errors.energies_of(scratch, plane), scratch)
        for image in range(images):
            call(errors.bounding, errors, scratch, image, block.rows, block.columns, high, wide)

        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        next_image = self.results_size or self.out_steps[1]
        for first in starts(block.filters, nr):
            filters = min(nr, block.filters - first)
            for point in range(self.points):
                a, c = inputs + point * self.input_point, sums + point * self.sum_point
                if filters % lanes:
                    clear(c, self.sum_point)
                self.gemm.multiply(a, weights, zeros, c, c, m, filters, lines)
                weights += self.weight_rows * round_up(filters, lanes)
            self.redo.start_panel(scratch, filters)
            for image in range(images):
                source, target = sums + image * pitch * nr, results + (image * next_image + first)
                addend = self.addend_of(block, arrays, scratch) + (image * self.addend_steps[1] + first)
                for i in range(high):
                    for j in range(wide):
                        for f in starts(filters, lanes):
                            count = min(lanes, filters - f)
                            square = Square(image, i * wide + j, self.tops[i], self.lefts[j], first + f, count)
                            shift = load(bias, square.first, square.filters)
                            energy = self.output_transform(source + f, scratch)
                            if self.is_in_doubt(block, square, source + f, energy, shift, group, scratch):
                                self.fill_planes(block, x, images, scratch)
                                self.redo_square(block, square, group, scratch)
                            self.store_square(block, square, shift, addend + f, target + f, scratch)
                        source += nr

        for image in range(images):
            self.finish(self.locate(index, image), results + image * next_image, arrays, out, scratch)
        return 0

    @compiled
    def clear_margins(self, block: Block, window: Pointer) -> None:
        """Zeros where `fill_window` writes nothing: in the padding, and in the lanes after the last channel."""
        (height, width), row_step = self.input_size, self.window.writes[0]
        columns = self.across.window(block.columns)
        before, end = min(max(-block.left, 0), columns), min(max(width - block.left, 0), columns)
        for row in range(self.down.window(block.rows)):
            if 0 <= block.top + row < height and self.channels == self.pixel:
                clear(window + row * row_step, before * self.pixel)
                clear(window + (row * row_step + end * self.pixel), (columns - end) * self.pixel)
            else:
                clear(window + row * row_step, columns * self.pixel)

    @compiled
    def fill_window(self, block: Block, x: Pointer, plane: int, window: Pointer) -> None:
        if 0 <= block.front + plane < self.stack.length:
            extents = self.down.window(block.rows), self.across.window(block.columns), self.channels
            self.pack_plane(block, x + plane * self.x_plane, window, (0, 0), extents)
        else:
            clear(window, self.window_size)

    @compiled
    def fill_planes(self, block: Block, x: Pointer, images: int, scratch: Pointer) -> None:
        """The window of every plane at once, unless this task has them already."""
        if scratch[self.has_planes_at] == 0:
            scratch[self.has_planes_at] = 1.0
            for plane in range(self.stack.window(images)):
                if self.stack.is_seen(plane, images):
                    window = scratch + (self.planes_at + plane * self.window_size)
                    self.clear_margins(block, window)
                    self.fill_window(block, x, plane, window)

    @compiled
    def input_transform(
        self, block: Block, points: Pointer, gains: Pointer, energies: Pointer, scratch: Pointer
    ) -> None:
        """From the window: down each column of a square, then across each row. Each square's energy is kept too."""
        down, across, lanes, (row, column, _) = self.down, self.across, lanes_of(scratch), self.window.writes
        halfway, line = scratch + self.halfway_at, across.points * lanes
        (step_down, step_across), weights = self.taps, retyped(self.errors.input_weights, scratch)
        wide = across.squares(block.columns)
        for i in range(down.squares(block.rows)):
            for j in range(wide):
                square = scratch + (self.tops[i] * row + self.lefts[j] * column) * down.stride
                energy = splat(scratch, 0.0)
                for piece in range(self.piece_count):
                    for c in starts(self.pixel, lanes):
                        for v in range(across.points):
                            source = square + (self.pieces[piece] + v * step_across + c)
                            store_each(halfway + v * lanes, line, down.inputs(source, step_down))
                        own = splat(scratch, 0.0)
                        for u in range(down.points):
                            target = points + (u * across.points * self.input_point + c)
                            transformed = across.inputs(halfway + u * line, lanes)
                            store_each(target, self.input_point, transformed)
                            own = fma(across.input_energy(square_each(transformed)), broadcast(weights, u), own)
                        energy = fma(own * load(gains, c), load(gains, c), energy)
                    points += self.pixel
                store(energies, (i * wide + j) * lanes, energy)

    @compiled
    def output_transform(self, sums: Pointer, scratch: Pointer) -> Vector:
        """Turns one square's sums for a vector of filters into its values in scratch.

        It gives a bound on the `output_energies`. Along an axis, the first or the last output has the most.
        """
        down, across, lanes = self.down, self.across, lanes_of(scratch)
        halfway, line, step = scratch + self.halfway_at, across.points * lanes, across.points * self.sum_point
        largest = halfway + self.points * lanes
        for v in range(across.points):
            column = sums + v * self.sum_point
            outputs, energies = down.outputs(column, step), down.energies(square_each(down.load(column, step)))
            store_each(halfway + v * lanes, line, outputs)
            store(largest, v * lanes, larger(energies[0], energies[-1]))
        row_energies = across.energies(across.load(largest, lanes))
        for u in range(down.side):
            row = scratch + (self.values_at + u * across.side * lanes)
            store_each(row, lanes, across.outputs(halfway + u * line, lanes))
        return larger(row_energies[0], row_energies[-1])

    @compiled
    def output_energies(self, sums: Pointer, scratch: Pointer) -> None:
        """For each of a square's outputs, the sum of the squares of the terms that `output_transform` adds up."""
        down, across, lanes = self.down, self.across, lanes_of(scratch)
        halfway, line, step = scratch + self.halfway_at, across.points * lanes, across.points * self.sum_point
        for v in range(across.points):
            store_each(
                halfway + v * lanes, line, down.energies(square_each(down.load(sums + v * self.sum_point, step)))
            )
        for u in range(down.side):
            row = scratch + (self.wanted_at + u * across.side * lanes)
            store_each(row, lanes, across.energies(across.load(halfway + u * line, lanes)))

    @compiled
    def is_in_doubt(
        self,
        block: Block,
        square: Square,
        sums: Pointer,
        energy: Vector,
        bias: Vector,
        group: Pointer,
        scratch: Pointer,
    ) -> bool:
        """Whether a value of the square needs `redo_square`. `energy` is what `output_transform` gave."""
        errors, filters = self.errors, group + (self.filters_at + block.at[5] + square.first)
        noise = errors.noise(filters, scratch, square.image, square.number)
        if errors.is_clear(energy, noise, filters, scratch, square.image, square.number):
            return False
        values, wanted, extras = scratch + self.values_at, scratch + self.wanted_at, scratch + self.extras_at
        store_each(extras, lanes_of(scratch), (noise, bias))
        self.output_energies(sums, scratch)
        windows = scratch + (errors.tables_at + square.image * errors.table + errors.square_at(square.top, square.left))
        return call(errors.screening, errors, values, wanted, extras, filters, windows, scratch) != 0

    @compiled
    def redo_square(self, block: Block, square: Square, group: Pointer, scratch: Pointer) -> None:
        (row, column, _), redo, first = self.window.writes, self.redo, block.at[5] + square.first
        plane = scratch + (self.planes_at + square.image * self.stack.stride * self.window_size)
        inputs = plane + (square.top * row + square.left * column) * self.down.stride
        weight = integers_at(address_of(group + self.header_at))[0] + first * redo.filter_size * redo.itemsize
        values, wanted, levels = scratch + self.values_at, scratch + self.wanted_at, group + (self.filters_at + first)
        strip = redo.strip_of(scratch, square.first % self.gemm.nr)
        call(redo.redoing, redo, values, wanted, inputs, strip, levels, weight, square.filters)

    @compiled
    def store_square(
        self, block: Block, square: Square, bias: Vector, addend: Pointer, results: Pointer, scratch: Pointer
    ) -> None:
        """The values in scratch, with the bias and any residual and clamp."""
        down, across, lanes, (row, column, _) = self.down, self.across, lanes_of(scratch), self.results.reads
        bounds, (_, _, _, addend_row, addend_column, _) = retyped(self.bounds, scratch), self.addend_steps
        low, high = broadcast(bounds, 0), broadcast(bounds, 1)
        top, left, count = square.top, square.left, square.filters
        for u in range(down.side):
            if top + u * down.dilation >= block.rows:
                break
            target = results + ((top + u * down.dilation) * row + left * column)
            added = addend + ((top + u * down.dilation) * addend_row + left * addend_column)
            for v in range(across.side):
                if left + v * across.dilation < block.columns:
                    total = load(scratch, self.values_at + (u * across.side + v) * lanes) + bias
                    # A large output is not in the cache, and a store that misses holds up those behind it.
                    prefetch(target, (v + 2 * across.side) * across.dilation * column)
                    if self.addend:
                        total += load(added, v * across.dilation * addend_column, count)
                    store(target, v * across.dilation * column, clamp(total, low, high), count)


KERNELS = (
    Winograd.kernel("winograd_f2", "Winograd F(2,3), vectors along channels", F2),
    Winograd.kernel("winograd_f4", "Winograd F(4,3), vectors along channels", F4),
    Winograd.kernel("winograd_stride_2", "Winograd F(2,2) on the even inputs, vectors along channels", Strided),
)
