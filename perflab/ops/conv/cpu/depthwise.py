"""Depthwise convolution: each output channel sees one input channel.

With 9 to 49 multiply-adds per element there is little arithmetic to hide memory behind, and copying a
window first can double the time. So tiles read the image where it lies whenever they can. Vectors go along
channels, which suits channels-last and small images, or along pixels.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from perflab.backends.cpu.boxes import Box
from perflab.backends.cpu.traffic import summed
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide, compute_type, round_up
from perflab.core.target import Target
from perflab.ops.conv.cpu.blocks import Extents
from perflab.ops.conv.cpu.depthwise_blocks import block_depthwise
from perflab.ops.conv.cpu.depthwise_task import Parameters, Walk, depthwise
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile, compile_depthwise_tile
from perflab.ops.conv.cpu.frame import Window, make_frame, make_job, read_box
from perflab.ops.conv.cpu.packing import Panels, in_panels, in_place, packing_work
from perflab.ops.conv.cpu.results import Results
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel
from perflab.ops.conv.cpu.tiles import Along
from perflab.ops.conv.problem import ConvProblem

FIXED_SIZES = (3, 5, 7)
# Eight sums keep the multiply-add units busy. Seven divides the sizes that halving 224 gives.
TILE_LENGTHS = (8, 7, 4, 1)


class Depthwise:
    def __init__(self, along: Along, fixed: bool, setting: Setting, members: int = 1) -> None:
        """With several `members`, `setting` is that of a depthwise layer with as many channels as the grouped one."""
        self.along, self.setting, problem, lanes = along, setting, setting.problem, setting.lanes
        run_axis, self.members = int(along == "channels"), members
        self.phases = problem.dilation[run_axis] if fixed else 1
        outputs = max(problem.output_shape[2 + run_axis] // self.phases, 1)
        longest = ceil_divide(problem.output_shape[2 + run_axis], self.phases)
        length = min((n for n in TILE_LENGTHS if n <= outputs), key=lambda n: ceil_divide(longest, n) * (n + 2))
        shape = (problem.filter_size[0], problem.stride[0]) if fixed else None
        partial_vector = along == "pixels" or problem.groups % lanes > 0
        self.tile = DepthwiseTile(along, shape, problem.filters, length, partial_vector, lanes, members > 1)
        self.in_place = setting.strides.x[1 if along == "channels" else 3] == 1 and not setting.converts
        pads = zip(problem.padding, problem.dilation, strict=True)
        self.clips = problem.is_padded and all(max(sides) <= self.tile.clips * dilation for sides, dilation in pads)
        self.copies = not self.in_place or (problem.is_padded and not self.clips)
        self.blocking = block_depthwise(setting, self.tile, self.copies, self.phases)

        rows, columns = problem.window_of(self.blocking.block)
        channels = self.blocking.block[2]
        if along == "channels":
            pixel = round_up(channels, lanes)
            self.window, self.window_channel = Window((1, 1), columns * pixel, pixel), 1
            window_size = rows * self.window.row
            self.results = Results.of(setting, self.blocking.block, filter_step=problem.filters)
        else:
            self.window = Window((1, 1), round_up(columns, lanes), 1)
            self.window_channel = rows * self.window.row
            window_size = channels * self.window_channel
            self.results = _planar_results(setting, self.blocking.block)
        self.read = (
            read_box(setting, self.window, (rows, columns, channels), self.window_channel) if self.copies else None
        )
        self.window_size = window_size if self.copies else 0
        self.scratch = self.window_size + self.results.scratch
        depth = members * problem.taps
        self.panels = Panels(
            problem.filters, problem.groups, depth, lanes if members > 1 else round_up(problem.groups, lanes),
            depth, problem.filters * depth,
        )  # fmt: skip

    def work(self) -> Work:
        setting, problem, lanes, length = (self.setting, self.setting.problem, self.setting.lanes, self.tile.length)
        weights = self.panels.elements(lanes)
        parts = [
            self.blocking.work(setting, weights),
            packing_work(setting, weights) if self.along == "channels" else {},
        ]
        for (rows, columns, channels), count in self.blocking.shapes():
            lines, outputs, width = (rows, columns, channels) if self.along == "channels" else (channels, rows, columns)
            runs = min(self.phases, outputs) * ceil_divide(ceil_divide(outputs, self.phases), length)
            tiles = count * lines * ceil_divide(width, lanes) * runs
            share = count * rows * columns * channels / math.prod(self.blocking.block)
            shared_loads = problem.filter_size[0] * ((length - 1) * problem.stride[1] + problem.filter_size[1])
            parts += [self.read.work(lanes, share) if self.read else {}, self.results.work(lanes, share)]
            parts.append(
                {
                    "multiply-adds": tiles * self.members * max(length, 7) * problem.taps,
                    "tile loads": tiles
                    * self.members
                    * (shared_loads * problem.stride[1] if self.tile.fixed else length * problem.taps),
                    "tile stores": tiles * length,
                    "tile calls": count * runs,
                }
            )
        return summed(*parts)

    def walk(self, channel: int, row: int, column: int, stride: tuple[int, ...]) -> Walk:
        if self.along == "channels":
            return Walk(row, column, column * stride[1])
        return Walk(row, channel, row * stride[0])

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        lanes, members, member_step = setting.lanes, self.members, 0
        if members > 1:
            packing, by_member = in_panels(setting, self.panels), setting.strides.weight_layout == "channels_first"
            tap_step, member_step = (lanes, lanes * problem.taps) if by_member else (lanes * members, lanes)
            weight_steps = 0, self.panels.depth, tap_step
        elif self.along == "channels":
            packing = in_panels(setting, self.panels)
            weight_steps = problem.taps * self.panels.panel, 1, self.panels.panel
        else:
            packing, weight_steps = in_place(setting), (0, problem.taps, problem.taps)
        _, x_channel, x_row, x_column = setting.strides.x
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box, depthwise=True),
            self.window,
            compile_depthwise_tile(self.tile, setting.dtype),
            self.tile.length,
            self.phases,
            self.along == "channels",
            problem.filter_size,
            problem.dilation,
            problem.span,
            self.window_size,
            self.in_place,
            self.clips,
            *weight_steps,
            members,
            member_step,
            (np.arange(lanes) // members * members + np.arange(members)[:, None]).astype(setting.dtype).ravel(),
            self.walk(self.window_channel, self.window.row, self.window.column, problem.stride),
            self.walk(x_channel, x_row, x_column, problem.stride),
            self.walk(self.results.column, self.results.row, self.results.column, (1, 1)),
        )
        return Program(make_job(setting, depthwise, parameters, self.blocking, self.scratch), packing)


def _planar_results(setting: Setting, block: Extents) -> Results:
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
    if reason := _rejects_geometry(problem):
        return reason
    return "needs one filter per channel" if problem.filters > 1 else None


def _rejects_geometry(problem: ConvProblem) -> str | None:
    if problem.stride == (1, 1) or (problem.stride, problem.dilation) == ((2, 2), (1, 1)):
        return None
    return "needs stride 1 on both axes, or stride 2 and no dilation"


def narrow_groups(setting: Setting) -> Depthwise:
    problem = setting.problem
    channels = problem.input_shape[1]
    depthwise = replace(problem, groups=channels, weight_shape=(channels, 1, *problem.filter_size))
    return Depthwise("channels", True, replace(setting, problem=depthwise), problem.channels)


def rejects_narrow_groups(problem: ConvProblem, target: Target) -> str | None:
    lanes = target.lanes(compute_type(problem.dtype))
    if problem.groups == 1 or not (1 < problem.channels == problem.filters <= lanes and lanes % problem.channels == 0):
        return f"needs groups that keep their channels, with a width from 2 that divides {lanes}"
    return "needs a 3x3 filter" if problem.filter_size != (3, 3) else _rejects_geometry(problem)


def _kernels() -> Iterator[Kernel]:
    summary = "depthwise, any filter, vectors along channels"
    yield conv_kernel("depthwise_generic", summary, partial(Depthwise, "channels", False), rejects_generic)
    directions: dict[Along, str] = {"channels": "", "pixels": "_pixels"}
    for side in FIXED_SIZES:
        for along, suffix in directions.items():
            name, summary = (
                f"depthwise_{side}x{side}{suffix}",
                f"depthwise, {side}x{side} unrolled, vectors along {along}",
            )
            yield conv_kernel(name, summary, partial(Depthwise, along, True), partial(rejects_fixed, side))
    kernel = conv_kernel(
        "grouped_3x3", "several narrow groups in a vector, with a shuffle for each member", narrow_groups
    )
    yield replace(kernel, rejects=lambda p, target: rejects_narrow_groups(p, target) or kernel.rejects(p, target))


KERNELS = tuple(_kernels())
