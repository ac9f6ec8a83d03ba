"""Depthwise convolution: each output channel sees one input channel.

An output costs 8 bytes of traffic in float32 and only 9 to 49 multiply-adds, so there is little arithmetic to hide
memory behind, and packing a window first can double the time. So microkernels read the image where it lies whenever
they can. Vectors go along channels, which suits channels-last and small images, or along pixels.

A block's window fits L1 if it is packed, and L2 if it is read in place.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.gemm.macrokernel import UNBOUNDED
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.printer import Signature, generated
from perflab.backends.cpu.records import Record, compiled, type_of
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.conv.cpu.convolution import Block, Convolution, offset
from perflab.ops.conv.cpu.depthwise_blocks import block_depthwise
from perflab.ops.conv.cpu.depthwise_tiles import ARGUMENTS, Along, DepthwiseTile, depthwise_schedule

# Eight accumulators keep the multiply-add units busy. Seven divides the sizes that halving 224 gives.
TILE_LENGTHS = (8, 7, 4, 1)


class Image(NamedTuple):
    """What the microkernel reads: x or the packed window. The block's `start` is at (`top`, `left`) within `size`."""

    start: Pointer
    walk: Any
    top: int
    left: int
    size: Shape


class Depthwise(Convolution):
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

        # Under a dilation, the outputs that share inputs lie `phases` apart, and a tile takes those.
        self.along_channels = run_axis = along == "channels"
        self.members, self.filter_size, self.dilation = members, problem.filter_size, problem.dilation
        self.phases, outputs = problem.dilation[run_axis] if side else 1, problem.output_shape[2 + run_axis]
        shortest, longest = max(outputs // self.phases, 1), ceil_divide(outputs, self.phases)
        length = min((n for n in TILE_LENGTHS if n <= shortest), key=lambda n: ceil_divide(longest, n) * (n + 2))
        self.length = self.parameter("mr", length, range(1, 9)[:shortest], "outputs in a tile, a vector for each")
        fixed, ragged = (side, problem.stride[0]) if side else None, not run_axis or problem.groups % lanes > 0
        deep = not self.stack.is_flat
        self._tile = tile = DepthwiseTile(along, fixed, problem.filters, self.length, ragged, lanes, members > 1, deep)
        self.in_place = self.strides[0][1 if run_axis else 3] == 1 and not self.converts
        pads = zip(problem.padding, problem.dilation, strict=True)
        self.clips = problem.is_padded and all(max(sides) <= tile.clips * dilation for sides, dilation in pads)
        packs = not self.in_place or (problem.is_padded and not self.clips)
        self.cut(block_depthwise(self, tile, packs, self.phases), depthwise=True)

        (rows, columns), (height, width, channels) = problem.window_of(self.blocking.block), self.blocking.block
        if self.along_channels:
            pixel, depth = round_up(channels, lanes), members * problem.depth
            plane = rows * columns * pixel
            self.place_window((rows, columns, channels), (columns * pixel, pixel, 1), packs * self.stack.taps * plane)
            self.place_results_by_pixel()
            self.weight_step = lanes if members > 1 else round_up(problem.groups, lanes)
            steps = depth, problem.filters * depth
            packer = Packer(self, problem.filters, problem.groups, depth, self.weight_step, steps)
            self.pack_weights(packer, depth if members > 1 else 1)
        else:
            row, self.weight_step = round_up(columns, lanes), problem.depth
            plane = channels * rows * row
            self.place_window((rows, columns, channels), (row, 1, rows * row), packs * self.stack.taps * plane)
            self.place_results((width, 1, height * width), height * width * channels, self.out_steps[4] == 1)
        self.next_tap = plane

    def weight_elements(self) -> int:
        return self.problem.filters * round_up(self.problem.groups, self.lanes) * self.members * self.problem.depth

    def blocks_copied(self) -> float:
        return sum(map(math.prod, self.blocking.shapes())) / math.prod(self.blocking.block)

    def arithmetic(self) -> Iterator[Work]:
        filter_rows, filter_columns = self.filter_size
        length, taps, step = self.length, self.problem.taps, self.stride[1]
        loads = filter_rows * ((length - 1) * step + filter_columns) * step if self._tile.fixed else length * taps
        for rows, columns, channels, count in self.blocking.shapes():
            lines, outputs, width = (rows, columns, channels) if self.along_channels else (channels, rows, columns)
            runs = min(self.phases, outputs) * ceil_divide(ceil_divide(outputs, self.phases), length)
            tiles = count * lines * ceil_divide(width, self.lanes) * runs
            yield {
                "multiply-adds": tiles * self.members * self.stack.taps * max(length, 7) * taps,
                "tile loads": tiles * self.members * self.stack.taps * loads,
                "tile stores": tiles * length,
                "tile calls": count * runs,
            }

    def build(self) -> Executable:
        lanes, members, member_step = self.lanes, self.members, self.lanes * self.problem.taps
        if members > 1 and self.weight_layout == "channels_last":
            self.weight_step, member_step = lanes * members, lanes
        picks = (np.arange(lanes) // members * members + np.arange(members)[:, None]).astype(self.dtype)
        inline = self.inline_epilogue()
        bounds = np.array(inline.bounds if inline else UNBOUNDED, self.dtype)

        def walk(name: str, strides: Shape, stride: Shape) -> dict[str, int]:
            """Lengthening the stride along the tile takes it through one phase. `_next` leads to the next output."""
            row, column, channel = strides
            steps = row * self.phases, channel, row * stride[0]
            if self.along_channels:
                steps = row, column * self.phases, column * stride[1]
            return dict(zip((f"{name}_row", f"{name}_step", f"{name}_next"), steps, strict=True))

        weight_plane = self.problem.taps * (self.weight_step if self.along_channels else 1)
        planes = self.x_plane * self.stack.dilation, self.next_tap
        self.in_x, self.in_window = (
            Record(
                **walk("image", strides, self.stride), **walk("out", self.results.reads, (1, 1)),
                image_plane=plane, weight_plane=weight_plane, weight_step=self.weight_step, members=members,
                member_step=member_step, picks=picks, bounds=bounds, filter_columns=self.filter_size[1],
                stride_y=self.stride[0], stride_x=self.stride[1],
                dilation_y=self.dilation[0], dilation_x=self.dilation[1],
            )
            for strides, plane in zip((self.x_strides, self.window.writes), planes, strict=True)
        )  # fmt: skip
        # The innermost loop is then over a few taps, which do not repay unrolling for a count that is not known.
        name, unroll = f"microkernel_{self._tile.along}", 1 if self.along_channels else None
        signature = Signature(name, ARGUMENTS, self.dtype, record=type_of(self.in_x), unroll=unroll)
        self.microkernel = generated(depthwise_schedule, self._tile._replace(clamps=bool(inline)), signature)
        return super().build()

    @compiled
    def task(
        self, x: Pointer, weights: Pointer, bias: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        block = self.locate(index, 0)
        window = self.window_of(block)
        padded = self.meets_padding(block, window)
        if self.in_place and (self.clips or not padded):
            start = retyped(self.input_at(block, x), scratch)
            image = Image(start, self.in_x, block.top, block.left, self.input_size)
        else:
            if padded:
                clear(scratch, self.window_size)
            self.pack_window(block, x, scratch, (0, 0), (window[0], window[1], block.filters))
            image = Image(scratch, self.in_window, 0, 0, window)

        results = self.results_of(block, out, scratch)
        weights, bias = weights + offset(block, self.weight_steps), bias + offset(block, self.bias_steps)
        self.tiles(block, image, weights, bias, results)
        self.finish(block, results, arrays, out, scratch)
        return 0

    @compiled
    def tiles(self, block: Block, image: Image, weights: Pointer, bias: Pointer, results: Pointer) -> None:
        """A call of the microkernel makes one tile of a run of `outputs`, in each of `count` lines."""
        walk, phases, (height, width) = image.walk, self.phases, image.size
        (stride_y, stride_x), (filter_rows, filter_columns), dilation = self.stride, self.filter_size, self.dilation[0]
        lines, outputs, lanes = block.filters, block.rows, block.columns
        if self.along_channels:
            lines, outputs, lanes = block.rows, block.columns, block.filters
        # Planes of padding are left out of the sum.
        front, planes = self.stack.taps_inside(block.front)
        weights += front * walk.weight_plane
        line = 0
        while line < lines:
            # Rows that meet the padding go one at a time, each with the filter rows that fall inside the image.
            first, rows, count = 0, filter_rows, lines - line
            if self.clips:
                top = image.top + line * stride_y
                first = max(-(top // dilation), 0)
                rows = min(filter_rows, ceil_divide(height - top, dilation)) - first
                count = min(count, (height - self.span[0] - top) // stride_y + 1) if rows == filter_rows else 1
            sources = image.start + (front * walk.image_plane + (line * stride_y + first * dilation) * walk.image_row)
            taps = weights + first * filter_columns * self.weight_step
            for phase in range(min(phases, outputs)):
                own = ceil_divide(outputs - phase, phases)
                for start in starts(own, self.length):
                    # The last tile moves back to end on the last output, and repeats a few.
                    at = phase + min(start, own - self.length) * phases
                    source = sources + at * walk.image_next
                    target = results + (line * walk.out_row + at * walk.out_next)
                    left = image.left + at * stride_x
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
