"""The task of every depthwise kernel: walks one block of outputs with a tile."""

from typing import NamedTuple

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.types import Pointer
from perflab.ops.conv.cpu.frame import Frame, Window, finish, locate, meets_padding, read_window


class Walk(NamedTuple):
    """Strides of rows, of the axis that is neither rows nor lanes, and from one output of a tile to the next."""

    row: int
    other: int
    output: int


class Parameters(NamedTuple):
    """The image is read where it lies if `in_place`, and if the tile `clips` or the block needs no padding.

    Outputs along a tile are `phases` apart: under a dilation, those are the ones that share inputs.
    """

    frame: Frame
    window: Window
    tile: int
    length: int
    phases: int
    along_channels: int
    filter_size: tuple[int, ...]
    dilation: tuple[int, ...]
    span: tuple[int, ...]
    window_size: int
    in_place: int
    clips: int
    group_weights: int
    channel_weights: int
    weight_step: int
    members: int
    member_step: int
    picks: Pointer
    in_window: Walk
    in_x: Walk
    in_results: Walk


def depthwise(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame = p.frame
    block = locate(frame, index)
    (stride_y, stride_x), (filter_rows, filter_columns) = frame.stride, p.filter_size
    rows, columns = (block.rows - 1) * stride_y + p.span[0], (block.columns - 1) * stride_x + p.span[1]
    padded = meets_padding(frame, block.top, block.left, rows, columns)
    if p.in_place and (p.clips or not padded):
        image = retyped(x + (block.x + block.top * frame.x.row + block.left * frame.x.column), scratch)
        read, top, left, (height, width) = p.in_x, block.top, block.left, frame.input_size
    else:
        if padded:
            clear(scratch, p.window_size)
        read_window(frame, p.window, x + block.x, scratch, block.top, block.left, (rows, columns, block.filters))
        image, read, top, left, height, width = scratch, p.in_window, 0, 0, rows, columns

    results = scratch + p.window_size if frame.write.address else retyped(out + block.out, scratch)
    weights += block.group * p.group_weights + block.filter * p.channel_weights
    bias += block.group + block.filter * frame.groups
    lines, outputs, lanes, write = block.filters, block.rows, block.columns, p.in_results
    if p.along_channels:
        lines, outputs, lanes = block.rows, block.columns, block.filters

    # Lengthening the stride along the tile takes it through one phase.
    phases, dilation_y = p.phases, p.dilation[0]
    row_factor, other_factor = (1, phases) if p.along_channels else (phases, 1)
    line = 0
    while line < lines:
        # Rows that meet the padding go one at a time, each with the filter rows that fall inside the image.
        first, end, count = 0, filter_rows, lines - line
        if p.clips:
            row = top + line * stride_y
            first, end = max(-(row // dilation_y), 0), min(filter_rows, -((row - height) // dilation_y))
            count = min(count, (height - p.span[0] - row) // stride_y + 1) if end - first == filter_rows else 1
        source, target = image + (line * stride_y + first * dilation_y) * read.row, results + line * write.row
        taps = weights + first * filter_columns * p.weight_step
        for phase in range(min(phases, outputs)):
            own = -((phase - outputs) // phases)
            for start in starts(own, p.length):
                # The last tile moves back to end on the last output, and repeats a few.
                at = phase + min(start, own - p.length) * phases
                column = left + at * stride_x
                call(
                    p.tile, source + at * read.output, taps, bias, target + at * write.output, count, lanes,
                    read.row * row_factor, read.other * other_factor, p.weight_step,
                    write.row * row_factor, write.other * other_factor,
                    max(-(column // phases), 0), -((column - width) // phases), p.members, p.member_step, p.picks,
                    end - first, filter_columns, stride_y, stride_x, dilation_y, p.dilation[1],
                )  # fmt: skip
        line += count
    finish(frame, results, out, block)
    return 0
