"""What every conv task starts and ends with: find its block, copy a window in, copy the results out.

Copying a window into scratch pads it, aligns it, widens float16 and changes its memory order in one pass.
That is how each kernel serves every layout and view with one inner loop.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import NO_COPY, Box, Copy, copy_box, pick
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.types import Pointer
from perflab.ops.conv.cpu.blocks import Blocking
from perflab.ops.conv.cpu.setting import Setting


class Steps(NamedTuple):
    """Elements from one image, group, filter, row and column to the next."""

    image: int
    group: int
    filter: int
    row: int
    column: int


class Sweep(NamedTuple):
    """An epilogue's routine, or 0 for none, and its way through a block: `axes` ends with the contiguous one."""

    routine: int
    table: Pointer
    axes: tuple[int, ...]
    strides: tuple[int, ...]


class Frame(NamedTuple):
    """Triples are (rows, columns, filters) and pairs are (rows, columns). A copy's address is 0 if unused."""

    whole: tuple[int, ...]
    block: tuple[int, ...]
    counts: tuple[int, ...]
    groups: int
    input_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    x: Steps
    out: Steps
    read: Copy
    write: Copy
    sweep: Sweep


class Block(NamedTuple):
    """`top` and `left` place its first window in the input, and `x` and `out` are offsets."""

    group: int
    filter: int
    rows: int
    columns: int
    filters: int
    top: int
    left: int
    x: int
    out: int


def locate(frame: Frame, index: int) -> Block:
    """Neighbouring tasks share their weights, so a thread's run of tasks keeps them in its cache."""
    rest, column = index // frame.counts[1], index % frame.counts[1] * frame.block[1]
    rest, row = rest // frame.counts[0], rest % frame.counts[0] * frame.block[0]
    rest, first = rest // frame.counts[2], rest % frame.counts[2] * frame.block[2]
    image, group, x, out = rest // frame.groups, rest % frame.groups, frame.x, frame.out
    return Block(
        group,
        first,
        min(frame.block[0], frame.whole[0] - row),
        min(frame.block[1], frame.whole[1] - column),
        min(frame.block[2], frame.whole[2] - first),
        row * frame.stride[0] - frame.padding[0],
        column * frame.stride[1] - frame.padding[1],
        image * x.image + group * x.group + first * x.filter,
        image * out.image + group * out.group + first * out.filter + row * out.row + column * out.column,
    )


def meets_padding(frame: Frame, top: int, left: int, rows: int, columns: int) -> bool:
    return (top < 0) | (left < 0) | (top + rows > frame.input_size[0]) | (left + columns > frame.input_size[1])


class Window(NamedTuple):
    """Scratch that holds every `skip`-th row and column of the input, `row` and `column` elements apart."""

    skip: tuple[int, ...]
    row: int
    column: int


def read_window(
    frame: Frame, window: Window, x: Pointer, scratch: Pointer, top: int, left: int, extents: tuple[int, int, int]
) -> None:
    """Copy the part of a (rows, columns, channels) window that lies inside the image. The rest is left alone."""
    skip_y, skip_x = window.skip
    row, column = max(-(top // skip_y), 0), max(-(left // skip_x), 0)
    rows = min(extents[0], -((top - frame.input_size[0]) // skip_y)) - row
    columns = min(extents[1], -((left - frame.input_size[1]) // skip_x)) - column
    if rows > 0 and columns > 0:
        source = x + ((top + row * skip_y) * frame.x.row + (left + column * skip_x) * frame.x.column)
        copy_box(frame.read, source, scratch + (row * window.row + column * window.column), (rows, columns, extents[2]))


def finish(frame: Frame, results: Pointer, out: Pointer, block: Block) -> None:
    """Apply the activation while the block is still in the core's cache, and copy it out if it is in scratch."""
    extents, sweep = (block.rows, block.columns, block.filters), frame.sweep
    if sweep.routine:
        planes, rows, length = pick(extents, sweep.axes[0]), pick(extents, sweep.axes[1]), pick(extents, sweep.axes[2])
        step = sweep.strides[1]
        if step == length:
            rows, length = 1, rows * length
        for plane in range(planes):
            first = results + plane * sweep.strides[0]
            call(sweep.routine, rows, length, first, step, first, step, sweep.table)
    if frame.write.address:
        copy_box(frame.write, results, out + block.out, extents)


def _sweep(setting: Setting, block: tuple[int, ...], strides: Sequence[int]) -> Sweep:
    """Results are contiguous along some axis, even if that is one of length 1."""
    epilogue = setting.strides.epilogue
    axes = sorted(
        range(3),
        key=lambda axis: (
            strides[axis] == 1,
            block[axis] == 1 and 1 not in strides,
            block[axis] > 1,
            -abs(strides[axis]),
        ),
    )
    routine, table = (epilogue.routine, epilogue.table) if epilogue else (0, np.zeros(0, np.int64))
    return Sweep(routine, table, tuple(axes), tuple(strides[axis] for axis in axes))


def read_box(setting: Setting, window: Window, extents: tuple[int, int, int], channel_step: int) -> Box:
    _, channel, row, column = setting.strides.x
    source = row * window.skip[0], column * window.skip[1], channel
    return Box(extents, source, (window.row, window.column, channel_step))


def make_frame(
    setting: Setting, blocking: Blocking, read: Box | None, write: Box | None, depthwise: bool = False
) -> Frame:
    """In a `depthwise` frame the filters are the channels, and the groups are the channel multiplier."""
    problem = setting.problem
    (x_image, x_channel, *x_pixel), (out_image, out_channel, *out_pixel) = (setting.strides.x, setting.strides.out)
    if depthwise:
        x, out = (0, x_channel), (out_channel, out_channel * problem.filters)
    else:
        x, out = (x_channel * problem.channels, 0), (out_channel * problem.filters, out_channel)
    return Frame(
        blocking.whole,
        blocking.block,
        blocking.counts,
        problem.filters if depthwise else problem.groups,
        problem.input_shape[2:],
        problem.stride,
        tuple(before for before, _ in problem.padding),
        Steps(x_image * blocking.images, *x, *x_pixel),
        Steps(out_image * blocking.images, *out, *out_pixel),
        read.compile(setting.stored, setting.computed) if read else NO_COPY,
        write.compile(setting.computed, setting.stored) if write else NO_COPY,
        _sweep(setting, blocking.block, write.source_strides if write else (*out_pixel, out[1])),
    )


def make_job(
    setting: Setting, task: Callable[..., int], parameters: tuple[Any, ...], blocking: Blocking, scratch: int
) -> Job:
    stored, computed = setting.stored, setting.computed
    pointers = stored, computed, computed, stored, computed
    return Job(task, pointers, parameters, blocking.tasks, blocking.threads, scratch * setting.dtype.itemsize)
