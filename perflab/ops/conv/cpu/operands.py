"""Where a task finds its block's input and weights, and where it puts the results.

Packing a window into scratch pads it, aligns it, widens float16 and changes its memory order in one pass. Results
go straight to the output if they can, and through scratch if not. That is how each kernel serves every layout and view
with one inner loop. Triples are (rows, columns, channels).
"""

from dataclasses import dataclass
from typing import NamedTuple

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.machine import call, data_of, integers_at, retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.layout import Layout, Shape
from perflab.ops.conv.cpu.epilogue import Sweep
from perflab.ops.conv.cpu.grid import Block, Coordinates, offset
from perflab.ops.conv.cpu.stack import Stack


class Input(NamedTuple):
    """x where it lies. Its planes have `size` and `strides`, and lie `plane` apart. `steps` lead to a block's channels.

    The filter moves over a plane by `stride`, and covers `span` of it.
    """

    stack: Stack
    size: Shape
    strides: Shape
    plane: int
    steps: Coordinates
    stride: Shape
    span: Shape

    @compiled
    def seen_by(self, block: Block) -> Shape:
        """The rows and columns of the block's window."""
        return (block.rows - 1) * self.stride[0] + self.span[0], (block.columns - 1) * self.stride[1] + self.span[1]

    @compiled
    def meets_padding(self, block: Block) -> bool:
        height, width = self.size
        rows, columns = self.seen_by(block)
        return min(block.top, block.left, height - block.top - rows, width - block.left - columns) < 0

    @compiled
    def corner(self, block: Block, x: Pointer) -> Pointer:
        """That of the block's window, which may lie in the padding."""
        corner = block.top * self.strides[0] + block.left * self.strides[1] - self.stack.padding * self.plane
        return x + (offset(block, self.steps) + corner)


class Source(NamedTuple):
    """What a task packs its window from. A prologue also needs all the job's `arrays`, and the task's `scratch`."""

    x: Pointer
    arrays: Pointer
    scratch: Pointer


class Window(NamedTuple):
    """A block's `input`, packed with `strides` into the first `size` elements of scratch. With no size, x is read
    where it lies.

    A task `packs` so many boxes for each plane. A `box` holds every `skip`-th row and column of one plane, and that of
    the next tap in depth starts `next_tap` further on. A `prologue` does the box's copying, with its table in scratch
    at `table_at`.
    """

    input: Input
    box: Box
    strides: Shape
    size: int
    skip: Shape
    packs: int
    next_tap: int
    prologue: Sweep
    table_at: int

    @compiled
    def clear_padding(self, block: Block, scratch: Pointer) -> None:
        stack = self.input.stack
        if self.input.meets_padding(block) or stack.taps_inside(block.front)[1] < stack.taps:
            clear(scratch, self.size)

    @compiled
    def pack(self, block: Block, source: Source, target: Pointer, shift: Shape, extents: Shape) -> None:
        """The same box of each plane under the filter."""
        stack = self.input.stack
        first, taps = stack.taps_inside(block.front)
        for tap in range(first, first + taps):
            self.pack_plane(block, source, tap * stack.dilation, target + tap * self.next_tap, shift, extents)

    @compiled
    def pack_plane(
        self, block: Block, source: Source, plane: int, target: Pointer, shift: Shape, extents: Shape
    ) -> None:
        """Copy a box that starts `shift` from the corner of a `plane` of the block's window. Padding is left alone."""
        skip_y, skip_x = self.skip
        down, across = shift
        rows, columns, channels = extents
        height, width = self.input.size
        top, left = block.top + down, block.left + across
        row, column = max(-(top // skip_y), 0), max(-(left // skip_x), 0)
        rows = min(rows, -((top - height) // skip_y)) - row
        columns = min(columns, -((left - width) // skip_x)) - column
        if min(rows, columns) <= 0:
            return
        down, across = down + row * skip_y, across + column * skip_x
        start = plane * self.input.plane + down * self.input.strides[0] + across * self.input.strides[1]
        x, extents = self.input.corner(block, source.x) + start, (rows, columns, channels)
        target += row * self.strides[0] + column * self.strides[1]
        if self.prologue.apply:
            at = block.at.volume, block.front + plane, block.at.group, block.top + down, block.left + across, 0
            table = source.scratch + self.table_at
            call(self.prologue.apply, self.prologue, at, extents, x, target, source.arrays, table)
        else:
            self.box.copy(x, target, extents)


@dataclass(frozen=True)
class WeightForm:
    """The weights are first brought into `layout`. With no `packer`, a task reads them so."""

    layout: Layout
    packer: Packer | None


class Weights(NamedTuple):
    """`steps` lead to a block's weights in their `form`, and `bias_steps` to its bias."""

    form: WeightForm
    steps: Coordinates
    bias_steps: Coordinates

    @compiled
    def of(self, block: Block, weights: Pointer, bias: Pointer) -> tuple[Pointer, Pointer]:
        return weights + offset(block, self.steps), bias + offset(block, self.bias_steps)


class Results(NamedTuple):
    """A block's sums have `strides`. Those of each image take `size` elements of scratch from `at`, and `box` copies
    them out. With no size, they are written in place."""

    box: Box
    strides: Shape
    at: int
    size: int
    out_steps: Coordinates

    @compiled
    def of(self, block: Block, out: Pointer, scratch: Pointer) -> Pointer:
        if self.box.copier:
            return scratch + self.at
        return retyped(out + offset(block, self.out_steps), scratch)

    @compiled
    def copy_out(self, block: Block, results: Pointer, out: Pointer) -> None:
        if self.box.copier:
            self.box.copy(results, out + offset(block, self.out_steps), (block.rows, block.columns, block.filters))


class BlockEpilogue(NamedTuple):
    """If it `is_inlined`, the kernel adds the array at the place `addend`, unless that is 0, and clamps to `bounds`.

    Any other epilogue is a `sweep` over the finished block, whose table is in scratch at `table_at`.
    """

    is_inlined: bool
    addend: int
    addend_steps: Coordinates
    bounds: Pointer
    sweep: Sweep
    table_at: int

    @compiled
    def addend_of(self, block: Block, arrays: Pointer, like: Pointer) -> Pointer:
        """The block's part of the residual, if the kernel is to add one."""
        return retyped(integers_at(data_of(arrays[self.addend])), like) + offset(block, self.addend_steps)

    @compiled
    def apply(self, block: Block, results: Pointer, arrays: Pointer, scratch: Pointer) -> None:
        if self.sweep.apply:
            extents = block.rows, block.columns, block.filters
            call(self.sweep.apply, self.sweep, block.at, extents, results, results, arrays, scratch + self.table_at)
