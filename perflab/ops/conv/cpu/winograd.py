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
from perflab.backends.cpu.gemm.macrokernel import (
    BLOCK_SIZES,
    KC,
    MAX_VECTORS,
    Gemm,
    Macrokernel,
    Product,
    Tile,
    choose_tile,
)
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
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Block, Blocking, Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window
from perflab.ops.conv.cpu.stack import Stack
from perflab.ops.conv.cpu.winograd_errors import Errors, larger
from perflab.ops.conv.cpu.winograd_redo import Redo
from perflab.ops.conv.cpu.winograd_sizes import PIXELS_AT_ONCE
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, Axis, Strided, Transform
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


class Areas(NamedTuple):
    """The offsets of a task's areas of scratch, besides the window and the results.

    Transformed inputs and sums each lie point after point, and within a point square after square. In a volume, planes
    lie `pitch` squares apart even in a block that has fewer.
    """

    pitch: int
    inputs: int
    input_point: int
    sums: int
    sum_point: int
    # A square that has been transformed along one axis.
    halfway: int
    # The bias of the GEMMs.
    zeros: int
    # One square's outputs, the size that each has yet to be shown to have, and its noise and bias.
    values: int
    wanted: int
    extras: int
    # The windows of all the planes for a redo, and whether they have been packed.
    planes: int
    has_planes: int


class Origins(NamedTuple):
    """The first output of each of a block's squares is at `tops` and `lefts`.

    In the window, a square's inputs lie `steps` apart, and each piece of the filter starts at its entry in `pieces`.
    """

    tops: np.ndarray
    lefts: np.ndarray
    steps: Shape
    pieces: np.ndarray
    piece_count: int


class Bundle(NamedTuple):
    """A shape of block, and how many `times` the busiest thread meets it, counting each point."""

    images: int
    squares: int
    filters: int
    times: float


class Winograd(Convolution):
    # From `plan`.
    transform: Transform
    grid: Grid
    packer: WinogradPacker
    weights: Weights
    window: Window
    results: Results
    areas: Areas
    gemm: Gemm
    # From `build`.
    origins: Origins
    errors: Errors
    redo: Redo
    macrokernel: Macrokernel
    epilogue: BlockEpilogue

    def plan(self, form: type[Axis]) -> None:
        problem, size = self.problem, self.problem.filter_size
        if form.stride == 2 and (size, problem.stride, problem.dilation) != ((3, 3), (2, 2), (1, 1)):
            raise Rejected("needs a 3x3 filter with stride 2 and no dilation")
        if form.stride == 1 and (problem.stride != (1, 1) or max(size) < 3):
            raise Rejected("needs stride 1, and three taps or more along an axis")
        if form.side == 2 and min(size) == 1:
            raise Rejected("along one axis alone it saves too little")
        if self.given.is_depthwise:
            raise Rejected("a depthwise layer has no channels to share the transforms")
        self.transform = transform = Transform.of(form, problem, pixel=round_up(self.channels, self.lanes))
        tile, blocking = self.choose_blocks(transform, kc=F4_KC if form is F4 else KC)
        self.grid = self.cut(blocking)
        self.packer = WinogradPacker(self, transform, tile)
        self.weights = self.packed_weights(self.grid, self.packer, self.packer.k)

        rows, columns = transform.down.window(blocking.block[0]), transform.across.window(blocking.block[1])
        row = columns * transform.pixel
        strides = row, transform.pixel, 1
        self.window = self.place_window(self.grid, (rows, columns, self.channels), strides, rows * row)
        # Measuring the sizes reads past the window's last pixel.
        self.reserve(PIXELS_AT_ONCE * transform.pixel)
        self.results = self.place_results_by_pixel(self.grid)
        self.areas = self.lay_out_scratch(transform, blocking, self.window, tile.nr)

        pitch, products = self.areas.pitch, []
        for bundle in bundles_of(self.grid, transform):
            lines, m = as_lines(bundle.images, bundle.squares, pitch, self.stack)
            products.append(Product(m, bundle.filters, lines * bundle.times, lines))
        a_strides = self.stack.stride * pitch * transform.square, transform.square
        self.gemm = Gemm(tile, products, a_strides, (pitch * tile.nr, tile.nr))

    def choose_blocks(self, transform: Transform, kc: int) -> tuple[Tile, Blocking]:
        problem, down, across = self.problem, transform.down, transform.across
        area = down.side * across.side
        panel = min(round_up(problem.filters, self.lanes), MAX_VECTORS * self.lanes)
        fitting = max(self.in_l2(1 / 2) // (transform.points * (transform.square + panel)), MIN_SQUARES)
        mc = self.parameter("mc", fitting, BLOCK_SIZES, "most squares in a block")
        images = min(mc, MIN_SQUARES) // transform.squares(*problem.output_shape[2:])
        if self.stack.taps > 1:
            images = self.parameter("planes", max(images, PLANES), (1, 2, 4, 8, 16, 32), "most planes in a block")
            mc = ceil_divide(mc, min(images, problem.output_shape[0]))
        blocks = partial(block_output, self, mc * area, pixel_cost=24, filter_cost=4 * area, max_images=images)
        # The microkernel suits the block, and the block must then hold whole panels of that microkernel.
        trial = blocks((down.run, across.run, self.lanes))
        rows = transform.squares(*trial.block[:2]) * (trial.images if self.stack.stride == 1 else 1)
        tile = choose_tile(self, rows, problem.filters, down.pieces * across.pieces * problem.channels, kc=kc)
        return tile, blocks((down.run, across.run, tile.nr))

    def lay_out_scratch(self, transform: Transform, blocking: Blocking, window: Window, nr: int) -> Areas:
        lanes, points = self.lanes, transform.points
        rows, columns, filters = blocking.block
        squares, planes = transform.squares(rows, columns), self.stack.window(blocking.images)
        input_point = odd_lines(planes * squares * transform.square, lanes)
        sum_point = odd_lines(blocking.images * squares * nr, lanes)
        if filters <= nr:
            # With one panel, a point's inputs are read only once. The next point's sums take their place in the cache.
            input_point = sum_point = max(input_point, sum_point)
            sums = self.reserve((points + 1) * sum_point)
            inputs = sums + sum_point
        else:
            inputs = self.reserve(points * input_point)
            sums = self.reserve(points * sum_point)
        outputs = transform.down.side * transform.across.side
        return Areas(
            pitch=squares if self.given.rank == 3 else 0,
            inputs=inputs,
            input_point=input_point,
            sums=sums,
            sum_point=sum_point,
            halfway=self.reserve((points + transform.across.points) * lanes),
            zeros=self.reserve(nr),
            values=self.reserve(outputs * lanes),
            wanted=self.reserve(outputs * lanes),
            extras=self.reserve(2 * lanes),
            has_planes=self.reserve(1),
            # A lone plane stays in the window. Several take turns there, and are packed again for a redo.
            planes=self.reserve(planes * window.size) if planes > 1 else 0,
        )

    def arithmetic(self) -> Iterator[Work]:
        yield from self.gemm.work()
        cuts_weights = self.packer.is_cut and not self.problem.prepared
        yield {"weights cut into pieces": math.prod(self.problem.weight_shape) if cuts_weights else 0}
        vectors = self.transform.square // self.lanes
        for images, squares, filters, times in bundles_of(self.grid, self.transform):
            yield {
                "input transforms": times * images * self.planes_packed() * squares * vectors,
                "output transforms": times * images * squares * ceil_divide(filters, self.lanes),
            }

    def planes_packed(self) -> float:
        images = self.grid.blocking.images
        return min(self.stack.window(images) / images, self.stack.taps)

    def gemm_rows(self) -> int:
        return self.transform.squares(*self.problem.output_shape[2:]) * self.planes_of_one()

    def build(self) -> Executable:
        transform, tile, blocking = self.transform, self.gemm.tile, self.grid.blocking
        self.origins = origins = origins_of(transform, blocking, self.window)
        self.errors = Errors(self, transform, self.window, tile, blocking.images, origins.tops, origins.lefts)
        self.redo = Redo(self, transform, self.window, tile.nr)
        planes = np.arange(self.stack.taps) * self.stack.dilation * self.areas.pitch * transform.square
        shifts = np.arange(origins.piece_count) * transform.pixel
        offsets = reduce(np.add.outer, (planes, shifts, np.arange(self.channels)))
        self.macrokernel = self.gemm.link(offsets, self.prefetches())
        self.epilogue = self.place_epilogue(can_add=lambda steps: steps.filter == 1)
        return self.executable()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        transform, areas, errors, packer = self.transform, self.areas, self.errors, self.packer
        block, lanes, nr = self.grid.locate(index, 0), lanes_of(scratch), self.macrokernel.tile.nr
        images = min(self.grid.blocking.images, self.grid.planes - block.at.plane)
        high, wide = transform.down.squares(block.rows), transform.across.squares(block.columns)
        pitch = max(areas.pitch, high * wide)
        lines, m = as_lines(images, high * wide, areas.pitch, self.stack)
        inputs, sums, zeros = scratch + areas.inputs, scratch + areas.sums, scratch + areas.zeros
        group = weights + block.at.group * packer.group_size
        clear(zeros, nr)
        scratch[areas.has_planes] = 0.0 if areas.planes else 1.0
        errors.summarise(group + packer.filters_at, scratch)

        given = Source(x, arrays, scratch)
        self.clear_margins(block, scratch)
        for plane in range(self.stack.window(images)):
            if self.stack.is_seen(plane, images):
                self.fill_window(block, given, plane, scratch)
                rows, gains, sizes = transform.down.window(block.rows), group + packer.gains_at, errors.sizes
                call(sizes.measuring, sizes, scratch, gains, plane, rows, errors.has_whole_filters(scratch))
                points = inputs + plane * pitch * transform.square
                self.input_transform(block, points, gains, errors.energies_of(scratch, plane), scratch)
        for image in range(images):
            call(errors.bounding, errors, scratch, image, block.rows, block.columns, high, wide)

        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        next_image = self.results.size or self.results.out_steps.plane
        tops, lefts = self.origins.tops, self.origins.lefts
        for first in starts(block.filters, nr):
            filters = min(nr, block.filters - first)
            for point in range(transform.points):
                a, c = inputs + point * areas.input_point, sums + point * areas.sum_point
                if filters % lanes:
                    clear(c, areas.sum_point)
                self.macrokernel.multiply(a, weights, zeros, c, c, m, filters, lines)
                weights += packer.rows * round_up(filters, lanes)
            self.redo.start_panel(scratch, filters)
            for image in range(images):
                source, target = sums + image * pitch * nr, results + (image * next_image + first)
                addend = self.epilogue.addend_of(block, arrays, scratch)
                addend += image * self.epilogue.addend_steps.plane + first
                for i in range(high):
                    for j in range(wide):
                        for f in starts(filters, lanes):
                            square = Square(image, i * wide + j, tops[i], lefts[j], first + f, min(lanes, filters - f))
                            shift = load(bias, square.first, square.filters)
                            energy = self.output_transform(source + f, scratch)
                            if self.is_in_doubt(block, square, source + f, energy, shift, group, scratch):
                                self.fill_planes(block, given, images, scratch)
                                self.redo_square(block, square, group, scratch)
                            self.store_square(block, square, shift, addend + f, target + f, scratch)
                        source += nr

        for image in range(images):
            finished = self.grid.locate(index, image)
            self.epilogue.apply(finished, results + image * next_image, arrays, scratch)
            self.results.copy_out(finished, results + image * next_image, out)
        return 0

    @compiled
    def clear_margins(self, block: Block, window: Pointer) -> None:
        """Zeros where `fill_window` writes nothing: in the padding, and in the lanes after the last channel."""
        height, width = self.window.input.size
        row_step, pixel, _ = self.window.strides
        columns = self.transform.across.window(block.columns)
        before, end = min(max(-block.left, 0), columns), min(max(width - block.left, 0), columns)
        for row in range(self.transform.down.window(block.rows)):
            if 0 <= block.top + row < height and self.channels == pixel:
                clear(window + row * row_step, before * pixel)
                clear(window + (row * row_step + end * pixel), (columns - end) * pixel)
            else:
                clear(window + row * row_step, columns * pixel)

    @compiled
    def fill_window(self, block: Block, source: Source, plane: int, window: Pointer) -> None:
        if 0 <= block.front + plane < self.stack.length:
            rows, columns = self.transform.down.window(block.rows), self.transform.across.window(block.columns)
            self.window.pack_plane(block, source, plane, window, (0, 0), (rows, columns, self.channels))
        else:
            clear(window, self.window.size)

    @compiled
    def fill_planes(self, block: Block, source: Source, images: int, scratch: Pointer) -> None:
        """The window of every plane at once, unless this task has them already."""
        if scratch[self.areas.has_planes] == 0:
            scratch[self.areas.has_planes] = 1.0
            for plane in range(self.stack.window(images)):
                if self.stack.is_seen(plane, images):
                    window = scratch + (self.areas.planes + plane * self.window.size)
                    self.clear_margins(block, window)
                    self.fill_window(block, source, plane, window)

    @compiled
    def input_transform(
        self, block: Block, points: Pointer, gains: Pointer, energies: Pointer, scratch: Pointer
    ) -> None:
        """From the window: down each column of a square, then across each row. Each square's energy is kept too."""
        down, across, lanes = self.transform.down, self.transform.across, lanes_of(scratch)
        row, column, _ = self.window.strides
        halfway, line = scratch + self.areas.halfway, across.points * lanes
        step_down, step_across = self.origins.steps
        weights = retyped(self.errors.input_weights, scratch)
        wide = across.squares(block.columns)
        for i in range(down.squares(block.rows)):
            for j in range(wide):
                square = scratch + (self.origins.tops[i] * row + self.origins.lefts[j] * column) * down.stride
                energy = splat(scratch, 0.0)
                for piece in range(self.origins.piece_count):
                    for c in starts(self.transform.pixel, lanes):
                        for v in range(across.points):
                            source = square + (self.origins.pieces[piece] + v * step_across + c)
                            store_each(halfway + v * lanes, line, down.inputs(source, step_down))
                        own = splat(scratch, 0.0)
                        for u in range(down.points):
                            target = points + (u * across.points * self.areas.input_point + c)
                            transformed = across.inputs(halfway + u * line, lanes)
                            store_each(target, self.areas.input_point, transformed)
                            own = fma(across.input_energy(square_each(transformed)), broadcast(weights, u), own)
                        energy = fma(own * load(gains, c), load(gains, c), energy)
                    points += self.transform.pixel
                store(energies, (i * wide + j) * lanes, energy)

    @compiled
    def output_transform(self, sums: Pointer, scratch: Pointer) -> Vector:
        """Turns one square's sums for a vector of filters into its values in scratch.

        It gives a bound on the `output_energies`. Along an axis, the first or the last output has the most.
        """
        down, across, lanes = self.transform.down, self.transform.across, lanes_of(scratch)
        halfway, line = scratch + self.areas.halfway, across.points * lanes
        step = across.points * self.areas.sum_point
        largest = halfway + self.transform.points * lanes
        for v in range(across.points):
            column = sums + v * self.areas.sum_point
            outputs, energies = down.outputs(column, step), down.energies(square_each(down.load(column, step)))
            store_each(halfway + v * lanes, line, outputs)
            store(largest, v * lanes, larger(energies[0], energies[-1]))
        row_energies = across.energies(across.load(largest, lanes))
        for u in range(down.side):
            row = scratch + (self.areas.values + u * across.side * lanes)
            store_each(row, lanes, across.outputs(halfway + u * line, lanes))
        return larger(row_energies[0], row_energies[-1])

    @compiled
    def output_energies(self, sums: Pointer, scratch: Pointer) -> None:
        """For each of a square's outputs, the sum of the squares of the terms that `output_transform` adds up."""
        down, across, lanes = self.transform.down, self.transform.across, lanes_of(scratch)
        halfway, line = scratch + self.areas.halfway, across.points * lanes
        step = across.points * self.areas.sum_point
        for v in range(across.points):
            column = down.load(sums + v * self.areas.sum_point, step)
            store_each(halfway + v * lanes, line, down.energies(square_each(column)))
        for u in range(down.side):
            row = scratch + (self.areas.wanted + u * across.side * lanes)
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
        errors, filters = self.errors, group + (self.packer.filters_at + block.at.filter + square.first)
        noise = errors.noise(filters, scratch, square.image, square.number)
        if errors.is_clear(energy, noise, filters, scratch, square.image, square.number):
            return False
        values, wanted, extras = scratch + self.areas.values, scratch + self.areas.wanted, scratch + self.areas.extras
        store_each(extras, lanes_of(scratch), (noise, bias))
        self.output_energies(sums, scratch)
        windows = scratch + (errors.tables_at + square.image * errors.table + errors.square_at(square.top, square.left))
        return call(errors.screening, errors, values, wanted, extras, filters, windows, scratch) != 0

    @compiled
    def redo_square(self, block: Block, square: Square, group: Pointer, scratch: Pointer) -> None:
        row, column, _ = self.window.strides
        redo, first = self.redo, block.at.filter + square.first
        plane = scratch + (self.areas.planes + square.image * self.stack.stride * self.window.size)
        inputs = plane + (square.top * row + square.left * column) * self.transform.down.stride
        given = integers_at(address_of(group + self.packer.header_at))[0]
        weight = given + first * redo.filter_size * redo.itemsize
        values, wanted = scratch + self.areas.values, scratch + self.areas.wanted
        levels = group + (self.packer.filters_at + first)
        strip = redo.strip_of(scratch, square.first % self.macrokernel.tile.nr)
        call(redo.redoing, redo, values, wanted, inputs, strip, levels, weight, square.filters)

    @compiled
    def store_square(
        self, block: Block, square: Square, bias: Vector, addend: Pointer, results: Pointer, scratch: Pointer
    ) -> None:
        """The values in scratch, with the bias and any residual and clamp."""
        down, across, lanes = self.transform.down, self.transform.across, lanes_of(scratch)
        row, column, _ = self.results.strides
        addend_row, addend_column = self.epilogue.addend_steps.row, self.epilogue.addend_steps.column
        bounds = retyped(self.epilogue.bounds, scratch)
        low, high = broadcast(bounds, 0), broadcast(bounds, 1)
        top, left, count = square.top, square.left, square.filters
        for u in range(down.side):
            if top + u * down.dilation >= block.rows:
                break
            target = results + ((top + u * down.dilation) * row + left * column)
            added = addend + ((top + u * down.dilation) * addend_row + left * addend_column)
            for v in range(across.side):
                if left + v * across.dilation < block.columns:
                    total = load(scratch, self.areas.values + (u * across.side + v) * lanes) + bias
                    # A large output is not in the cache, and a store that misses holds up those behind it.
                    prefetch(target, (v + 2 * across.side) * across.dilation * column)
                    if self.epilogue.addend:
                        total += load(added, v * across.dilation * addend_column, count)
                    store(target, v * across.dilation * column, clamp(total, low, high), count)


def bundles_of(grid: Grid, transform: Transform) -> Iterator[Bundle]:
    for shape in grid.blocking.shapes():
        squares = transform.squares(shape.rows, shape.columns)
        for images, times in pieces(grid.planes or 1, grid.blocking.images):
            yield Bundle(images, squares, shape.filters, shape.times * transform.points * times / (grid.bundles or 1))


def origins_of(transform: Transform, blocking: Blocking, window: Window) -> Origins:
    down, across = transform.down, transform.across
    tops = down.origin(np.arange(down.squares(blocking.block[0])))
    lefts = across.origin(np.arange(across.squares(blocking.block[1])))
    steps = down.dilation * window.strides[0], across.dilation * window.strides[1]
    piece_rows, piece_columns = np.arange(0, down.length, down.taps), np.arange(0, across.length, across.taps)
    corners = np.add.outer(piece_rows * steps[0], piece_columns * steps[1]).ravel()
    return Origins(tops, lefts, steps, corners, len(corners))


def as_lines(images: int, squares: int, pitch: int, stack: Stack) -> Shape:
    """A block's rows of A as so many lines of so many rows. Planes with no gaps between them make one line."""
    return (1, images * squares) if pitch <= squares and stack.stride == 1 else (images, squares)


KERNELS = (
    Winograd.kernel("winograd_f2", "Winograd F(2,3), vectors along channels", F2),
    Winograd.kernel("winograd_f4", "Winograd F(4,3), vectors along channels", F4),
    Winograd.kernel("winograd_stride_2", "Winograd F(2,2) on the even inputs, vectors along channels", Strided),
)
