"""Depthwise convolution: each output channel sees one input channel.

With 9 to 49 multiply-adds per element there is little arithmetic to hide memory behind. So a task works on
a window small enough for the nearest cache: it copies the window in, padded and aligned, and runs the tiles.
Vectors go along channels, which suits channels-last and small images, or along pixels.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from perflab.backends.cpu.boxes import Box, clear, copy_box
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.traffic import summed, threads_for
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide, round_up
from perflab.ops.conv.cpu.blocks import Blocking
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile, compile_depthwise_tile
from perflab.ops.conv.cpu.frame import Frame, Window, locate, make_frame, make_job, meets_padding, read_box, read_window
from perflab.ops.conv.cpu.packing import Panels, in_panels, in_place, packing_work
from perflab.ops.conv.cpu.results import Results
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel
from perflab.ops.conv.cpu.tiles import Along
from perflab.ops.conv.problem import ConvProblem
import os
FIXED_SIZES = (3, 5, 7)


class Parameters(NamedTuple):
    """A `*_step` is the stride of the axis that is neither the rows nor along the lanes."""

    frame: Frame
    window: Window
    tile: int
    filter_size: tuple[int, ...]
    dilation: tuple[int, ...]
    span: tuple[int, ...]
    window_size: int
    window_step: int
    group_weights: int
    channel_weights: int
    weight_step: int
    result_row: int
    result_step: int


def depthwise(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame = p.frame
    block = locate(frame, index)
    rows = (block.rows - 1) * frame.stride[0] + p.span[0]
    columns = (block.columns - 1) * frame.stride[1] + p.span[1]
    if meets_padding(frame, block.top, block.left, rows, columns):
        clear(scratch, p.window_size)
    read_window(frame, p.window, x + block.x, scratch, block.top, block.left, (rows, columns, block.filters))

    results = scratch + p.window_size if frame.write.address else retyped(out + block.out, scratch)
    weights += block.group * p.group_weights + block.filter * p.channel_weights
    bias += block.group + block.filter * frame.groups
    call(
        p.tile, scratch, weights, bias, results, block.rows, block.columns, block.filters,
        p.window.row, p.window_step, p.weight_step, p.result_row, p.result_step,
        p.filter_size[0], p.filter_size[1], frame.stride[0], frame.stride[1], p.dilation[0], p.dilation[1],
    )  # fmt: skip
    if frame.write.address:
        copy_box(frame.write, results, out + block.out, (block.rows, block.columns, block.filters))
    return 0


class Depthwise:
    def __init__(self, along: Along, fixed: bool, setting: Setting) -> None:
        self.along, self.setting, problem, lanes = along, setting, setting.problem, setting.lanes
        batch, _, height, width = problem.output_shape
        whole = height, width, problem.groups
        tiled, vector = (width, problem.groups) if along == "channels" else (height, width)
        length = max((8, 7, 6), key=lambda n: (tiled - tiled % n, n)) if tiled > 5 else tiled
        shape = (problem.filter_size[0], problem.stride[0]) if fixed else None
        self.tile = DepthwiseTile(along, shape, problem.filters, length, tiled % length > 0, vector % lanes > 0, lanes)

        budget = int(float(os.environ.get("DS",0.6)) * setting.target.l1_bytes) // setting.dtype.itemsize
        if along == "channels":
            channels = min(problem.groups, int(os.environ.get("DC",4)) * lanes)
            block = [height, width, channels]
            units = (1, length)
        else:
            block = [height, width, 1]
            units = (length, lanes)
        def size(block):
            r, c = problem.window_of(block)
            return r * c * block[2]
        while size(block) > budget:
            options = [a for a in (0, 1) if block[a] > units[a]]
            if not options: break
            axis = max(options, key=lambda a: block[a] / (1, float(os.environ.get("DA",2)) if along == "channels" else 32)[a])
            parts = ceil_divide(whole[axis], block[axis] - units[axis]) if block[axis] >= 2*units[axis] else ceil_divide(whole[axis], units[axis])
            block[axis] = min(round_up(ceil_divide(whole[axis], parts), units[axis]), block[axis]-1)
        unit = lanes if along == "channels" else 1
        block[2] = min(max(block[2], block[2] * budget // size(block) // unit * unit), problem.groups)
        threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, setting.target)
        self.blocking = Blocking(whole, tuple(block), batch * problem.filters, threads)

        rows, columns = problem.window_of(self.blocking.block)
        channels = self.blocking.block[2]
        if along == "channels":
            self.window_step = round_up(channels, lanes)
            self.window, channel_step = Window((1, 1), columns * self.window_step, self.window_step), 1
            self.window_size = rows * self.window.row
            self.results = Results.of(setting, self.blocking.block, filter_step=problem.filters)
        else:
            self.window = Window((1, 1), round_up(columns, lanes), 1)
            self.window_step = channel_step = rows * self.window.row
            self.window_size = channels * self.window_step
            self.results = _planar_results(setting, self.blocking.block)
        self.read = read_box(setting, self.window, (rows, columns, channels), channel_step)
        self.panels = Panels(
            problem.filters, problem.groups, problem.taps, round_up(problem.groups, lanes),
            problem.taps, problem.filters * problem.taps,
        )  # fmt: skip
        self.scratch = self.window_size + self.results.scratch

    def work(self) -> Work:
        setting, lanes, length = self.setting, self.setting.lanes, self.tile.length
        weights = self.panels.elements(lanes)
        parts = [self.blocking.work(setting, weights), packing_work(setting, weights) if self.along == "channels" else {}]
        for (rows, columns, channels), count in self.blocking.shapes():
            lines, tiled, vector = (rows, columns, channels) if self.along == "channels" else (channels, rows, columns)
            sweeps = count * lines * ceil_divide(vector, lanes)
            share = count * rows * columns * channels / math.prod(self.blocking.block)
            parts += [self.read.work(lanes, share), self.results.work(lanes, share)]
            parts.append({
                "multiply-adds": sweeps * (tiled // length) * max(length, 8) * setting.problem.taps,
                "multiply-adds in partial tiles": sweeps * (tiled % length > 0) * 8 * setting.problem.taps,
                "strided multiply-adds": sweeps * tiled * setting.problem.taps * (setting.problem.stride[1] > 1),
                "tile stores": sweeps * tiled,
            })
        return summed(*parts)

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        if self.along == "channels":
            packing = in_panels(setting, self.panels)
            weight_steps = problem.taps * self.panels.panel, 1, self.panels.panel
        else:
            packing, weight_steps = in_place(setting), (0, problem.taps, problem.taps)
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box, depthwise=True),
            self.window,
            compile_depthwise_tile(self.tile, setting.dtype),
            problem.filter_size,
            problem.dilation,
            problem.span,
            self.window_size,
            self.window_step,
            *weight_steps,
            self.results.row,
            self.results.column,
        )
        return Program(make_job(setting, depthwise, parameters, self.blocking, self.scratch), packing)


def _planar_results(setting: Setting, block: tuple[int, int, int]) -> Results:
    rows, columns, channels = block
    _, channel, row, column = setting.strides.out
    if column == 1 and not setting.converts:
        return Results(None, row, channel, 0)
    box = Box(block, (columns, 1, rows * columns), (row, column, channel))
    return Results(box, columns, rows * columns, rows * columns * channels)


def rejects_generic(problem: ConvProblem) -> str | None:
    return None if problem.is_depthwise else "needs several groups of one input channel"


def rejects_fixed(side: int, problem: ConvProblem) -> str | None:
    if reason := rejects_generic(problem):
        return reason
    if problem.filter_size != (side, side):
        return f"needs a {side}x{side} filter"
    if problem.stride not in ((1, 1), (2, 2)) or problem.dilation != (1, 1):
        return "needs stride 1 or 2 on both axes and no dilation"
    return "needs one filter per channel" if problem.filters > 1 else None


def _kernels() -> Iterator[Kernel[ConvProblem]]:
    summary = "depthwise, any filter, vectors along channels"
    yield conv_kernel("depthwise_generic", summary, partial(Depthwise, "channels", False), rejects_generic)
    directions: dict[Along, str] = {"channels": "", "pixels": "_pixels"}
    for side in FIXED_SIZES:
        for along, suffix in directions.items():
            name, summary = f"depthwise_{side}x{side}{suffix}", f"depthwise, {side}x{side} unrolled, vectors along {along}"
            yield conv_kernel(name, summary, partial(Depthwise, along, True), partial(rejects_fixed, side))


KERNELS = tuple(_kernels())
