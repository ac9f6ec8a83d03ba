"""Depthwise convolution: each output channel sees one input channel.

An output costs 8 bytes of traffic in float32 and only 9 to 49 multiply-adds, so there is little arithmetic to hide
memory behind, and packing a window first can double the time. So microkernels read the image where it lies whenever
they can. Vectors go along channels, which suits channels-last and small images, or along pixels.

A block's window fits L1 if it is packed, and L2 if it is read in place.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.printer import Signature, generated
from perflab.backends.cpu.records import compiled, type_of
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.depthwise_blocks import block_depthwise
from perflab.ops.conv.cpu.depthwise_tiles import ARGUMENTS, Along, DepthwiseTile, depthwise_schedule
from perflab.ops.conv.cpu.grid import Block, Grid
from perflab.ops.conv.cpu.operands import BlockEpilogue, Results, Source, Weights, Window

# Eight accumulators keep the multiply-add units busy. Seven divides the sizes that halving 224 gives.
TILE_LENGTHS = (8, 7, 4, 1)


class Tiling(NamedTuple):
    """A tile is `length` outputs that lie `phases` apart, since under a dilation those share their inputs.

    The sum also runs over the `members` of a group. A microkernel may read x `in_place`. If it `clips`, it leaves the
    padding out of its sums, and so can read x at the edges too.
    """

    along_channels: bool
    length: int
    phases: int
    members: int
    in_place: bool
    clips: bool


class Walk(NamedTuple):
    """The record that a microkernel takes. `_step` is the stride along a tile, and `_next` leads to the next output."""

    image_plane: int
    image_row: int
    image_step: int
    image_next: int
    out_row: int
    out_step: int
    out_next: int
    weight_plane: int
    weight_step: int
    members: int
    member_step: int
    picks: np.ndarray
    bounds: np.ndarray
    taps_down: int
    filter_columns: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int


class Image(NamedTuple):
    """What the microkernel reads: x or the packed window. The block's `start` is at (`top`, `left`) within `size`."""

    start: Pointer
    walk: Walk
    top: int
    left: int
    size: Shape


class Depthwise(Convolution):
    # From `plan`.
    _tile: DepthwiseTile
    tiling: Tiling
    grid: Grid
    weights: Weights
    window: Window
    results: Results
    # From `build`.
    epilogue: BlockEpilogue
    in_x: Walk
    in_window: Walk
    microkernel: Routine

    def plan(self, along: Along, side: int, members: int = 1) -> None:
        """`side` is the filter size to compile in, or 0 for any. Groups may have several `members`."""
        problem, lanes = self.problem, self.lanes
        if problem.groups == 1 or problem.channels > self.stack.taps:
            raise Rejected("needs several groups of one input channel")
        if side and problem.filter_size != (side, side):
            raise Rejected(f"needs a {side}x{side} filter")
        if side and problem.stride != (1, 1) and (problem.stride, problem.dilation) != ((2, 2), (1, 1)):
            raise Rejected("needs stride 1 on both axes, or stride 2 and no dilation")
        if side and problem.filters > 1:
            raise Rejected("needs one filter per channel")
        self.needs_short_sum(members * problem.depth)

        self._tile, self.tiling = self.choose_tiling(along, side, members)
        packs = not self.tiling.in_place or (problem.is_padded and not self.tiling.clips)
        blocking = block_depthwise(self, self._tile, packs, self.tiling.phases)
        self.grid = self.cut(blocking, is_depthwise=True)

        height, width, channels = blocking.block
        rows, columns = problem.window_of(blocking.block)
        if along == "channels":
            pixel = round_up(channels, lanes)
            strides, plane = (columns * pixel, pixel, 1), rows * columns * pixel
        else:
            row = round_up(columns, lanes)
            strides, plane = (row, 1, rows * row), channels * rows * row
        size = self.stack.taps * plane if packs else 0
        self.window = self.place_window(self.grid, (rows, columns, channels), strides, size, next_tap=plane)

        if along == "channels":
            depth = members * problem.depth
            panel = lanes if members > 1 else round_up(problem.groups, lanes)
            packer = Packer(self, problem.filters, problem.groups, depth, panel, (depth, problem.filters * depth))
            self.weights = self.packed_weights(self.grid, packer, depth if members > 1 else 1)
            self.results = self.place_results_by_pixel(self.grid)
        else:
            strides, in_place = (width, 1, height * width), self.arrays.out.column == 1
            self.weights = self.plain_weights(self.grid)
            self.results = self.place_results(self.grid, strides, height * width * channels, in_place)

    def choose_tiling(self, along: Along, side: int, members: int) -> tuple[DepthwiseTile, Tiling]:
        """The tile as its microkernel is compiled, and as the task sees it."""
        problem, along_channels = self.problem, along == "channels"
        run_axis = 1 if along_channels else 0
        phases = problem.dilation[run_axis] if side else 1
        outputs = problem.output_shape[2 + run_axis]
        shortest, longest = max(outputs // phases, 1), ceil_divide(outputs, phases)
        length = min((n for n in TILE_LENGTHS if n <= shortest), key=lambda n: ceil_divide(longest, n) * (n + 2))
        tile = DepthwiseTile(
            along=along,
            fixed=(side, problem.stride[0]) if side else None,
            multiplier=problem.filters,
            length=self.parameter("mr", length, range(1, 9)[:shortest], "outputs in a tile, a vector for each"),
            partial_vector=not along_channels or problem.groups % self.lanes > 0,
            lanes=self.lanes,
            grouped=members > 1,
            deep=not self.stack.is_flat,
        )
        next_lane = self.arrays.x.channel if along_channels else self.arrays.x.column
        in_place = next_lane == 1 and not self.converts
        pads = zip(problem.padding, problem.dilation, strict=True)
        clips = problem.is_padded and all(max(sides) <= tile.clips * dilation for sides, dilation in pads)
        return tile, Tiling(along_channels, tile.length, phases, members, in_place, clips)

    def weight_elements(self) -> int:
        problem = self.problem
        return problem.filters * round_up(problem.groups, self.lanes) * self.tiling.members * problem.depth

    def blocks_copied(self) -> float:
        return sum(map(math.prod, self.grid.blocking.shapes())) / math.prod(self.grid.blocking.block)

    def arithmetic(self) -> Iterator[Work]:
        tiling, length = self.tiling, self.tiling.length
        filter_rows, filter_columns = self.problem.filter_size
        taps, step = self.problem.taps, self.problem.stride[1]
        loads = filter_rows * ((length - 1) * step + filter_columns) * step if self._tile.fixed else length * taps
        for rows, columns, channels, times in self.grid.blocking.shapes():
            lines, outputs, width = (rows, columns, channels) if tiling.along_channels else (channels, rows, columns)
            runs = min(tiling.phases, outputs) * ceil_divide(ceil_divide(outputs, tiling.phases), length)
            tiles = times * lines * ceil_divide(width, self.lanes) * runs
            yield {
                "multiply-adds": tiles * tiling.members * self.stack.taps * max(length, 7) * taps,
                "tile loads": tiles * tiling.members * self.stack.taps * loads,
                "tile stores": tiles * length,
                "tile calls": times * runs,
            }

    def build(self) -> Executable:
        self.epilogue = self.place_epilogue()
        source = self.window.input
        self.in_x = self.walk(source.strides, source.plane * self.stack.dilation, self.epilogue.bounds)
        self.in_window = self.walk(self.window.strides, self.window.next_tap, self.epilogue.bounds)
        # The innermost loop is then over a few taps, which do not repay unrolling for a count that is not known.
        unroll = 1 if self.tiling.along_channels else None
        name = f"microkernel_{self._tile.along}"
        signature = Signature(name, ARGUMENTS, self.dtype, record=type_of(self.in_x), unroll=unroll)
        tile = self._tile._replace(clamps=self.epilogue.is_inlined)
        self.microkernel = generated(depthwise_schedule, tile, signature)
        return self.executable()

    def walk(self, strides: Shape, plane: int, bounds: np.ndarray) -> Walk:
        """For an image with these `strides`, whose taps in depth lie `plane` apart."""
        problem, lanes, members = self.problem, self.lanes, self.tiling.members
        member_step = lanes * problem.taps
        if not self.tiling.along_channels:
            weight_step = problem.depth
        elif members == 1:
            weight_step = round_up(problem.groups, lanes)
        elif self.weight_layout == "channels_first":
            weight_step = lanes
        else:
            weight_step, member_step = lanes * members, lanes
        image_row, image_step, image_next = self.steps_along_tile(strides, problem.stride)
        out_row, out_step, out_next = self.steps_along_tile(self.results.strides, (1, 1))
        return Walk(
            image_plane=plane,
            image_row=image_row,
            image_step=image_step,
            image_next=image_next,
            out_row=out_row,
            out_step=out_step,
            out_next=out_next,
            weight_plane=problem.taps * (weight_step if self.tiling.along_channels else 1),
            weight_step=weight_step,
            members=members,
            member_step=member_step,
            picks=(np.arange(lanes) // members * members + np.arange(members)[:, None]).astype(self.dtype),
            bounds=bounds,
            taps_down=problem.filter_size[0],
            filter_columns=problem.filter_size[1],
            stride_y=problem.stride[0],
            stride_x=problem.stride[1],
            dilation_y=problem.dilation[0],
            dilation_x=problem.dilation[1],
        )

    def steps_along_tile(self, strides: Shape, stride: Shape) -> Shape:
        """An array's `_row`, `_step` and `_next`. Lengthening the stride along the tile takes it through one phase."""
        row, column, channel = strides
        if self.tiling.along_channels:
            return row, column * self.tiling.phases, column * stride[1]
        return row * self.tiling.phases, channel, row * stride[0]

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block, source = self.grid.locate(index, 0), self.window.input
        is_padded = source.meets_padding(block)
        if self.tiling.in_place and (self.tiling.clips or not is_padded):
            image = Image(retyped(source.corner(block, x), scratch), self.in_x, block.top, block.left, source.size)
        else:
            if is_padded:
                clear(scratch, self.window.size)
            rows, columns = source.seen_by(block)
            self.window.pack(block, Source(x, arrays, scratch), scratch, (0, 0), (rows, columns, block.filters))
            image = Image(scratch, self.in_window, 0, 0, (rows, columns))

        results = self.results.of(block, out, scratch)
        weights, bias = self.weights.of(block, weights, bias)
        self.tiles(block, image, weights, bias, results)
        self.epilogue.apply(block, results, arrays, scratch)
        self.results.copy_out(block, results, out)
        return 0

    @compiled
    def tiles(self, block: Block, image: Image, weights: Pointer, bias: Pointer, results: Pointer) -> None:
        """A call of the microkernel makes one tile of a run of `outputs`, in each of `count` lines."""
        walk, phases, length = image.walk, self.tiling.phases, self.tiling.length
        height, width = image.size
        stride_y, dilation, span = walk.stride_y, walk.dilation_y, self.window.input.span[0]
        lines, outputs, lanes = block.filters, block.rows, block.columns
        if self.tiling.along_channels:
            lines, outputs, lanes = block.rows, block.columns, block.filters
        # Planes of padding are left out of the sum.
        front, planes = self.stack.taps_inside(block.front)
        weights += front * walk.weight_plane
        line = 0
        while line < lines:
            # Rows that meet the padding go one at a time, each with the filter rows that fall inside the image.
            first, rows, count = 0, walk.taps_down, lines - line
            if self.tiling.clips:
                top = image.top + line * stride_y
                first = max(-(top // dilation), 0)
                rows = min(walk.taps_down, ceil_divide(height - top, dilation)) - first
                count = min(count, (height - span - top) // stride_y + 1) if rows == walk.taps_down else 1
            sources = image.start + (front * walk.image_plane + (line * stride_y + first * dilation) * walk.image_row)
            taps = weights + first * walk.filter_columns * walk.weight_step
            for phase in range(min(phases, outputs)):
                own = ceil_divide(outputs - phase, phases)
                for start in starts(own, length):
                    # The last tile moves back to end on the last output, and repeats a few.
                    at = phase + min(start, own - length) * phases
                    source = sources + at * walk.image_next
                    target = results + (line * walk.out_row + at * walk.out_next)
                    left = image.left + at * walk.stride_x
                    missing, present = max(-(left // phases), 0), ceil_divide(width - left, phases)
                    call(
                        self.microkernel, walk, source, taps, bias, target, count, lanes, planes, rows, missing, present
                    )
            line += count


class NarrowGroups(Depthwise):
    def plan(self, along: Along, side: int, members: int = 1) -> None:
        """As a depthwise layer with as many channels, whose sum also runs over the members of a group."""
        problem, channels = self.problem, self.problem.input_shape[1]
        self.needs_flat_filter()
        if problem.groups == 1 or not 1 < problem.channels == problem.filters or self.lanes % problem.channels:
            raise Rejected(f"needs groups that keep their channels, with a width from 2 that divides {self.lanes}")
        self.problem = replace(problem, groups=channels, weight_shape=(channels, 1, *problem.filter_size))
        super().plan(along, side, problem.channels)


KERNELS = (
    Depthwise.kernel("depthwise_generic", "depthwise, any filter, vectors along channels", "channels", 0),
    *(
        Depthwise.kernel(f"depthwise_{n}x{n}{suffix}", f"depthwise, {n}x{n} unrolled, vectors along {along}", along, n)
        for n in (3, 5, 7)
        for along, suffix in (("channels", ""), ("pixels", "_pixels"))
    ),
    NarrowGroups.kernel(
        "grouped_3x3", "several narrow groups in a vector, with a shuffle for each member", "channels", 3
    ),
)
