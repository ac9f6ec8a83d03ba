"""Direct convolution with vectors along the output channels.

A block's input window is copied once into padded, channels-last scratch. Tiles then run along each output
row: a few pixels by a panel of filters, with each input element broadcast to all lanes. No lane is wasted
on a small image, but a group with few filters leaves most lanes empty.
"""

from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.traffic import summed
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Work
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.frame import (
    Frame,
    Window,
    finish,
    locate,
    make_frame,
    make_job,
    meets_padding,
    read_box,
    read_window,
)
from perflab.ops.conv.cpu.packing import Panels, in_panels, packing_work
from perflab.ops.conv.cpu.product import Product, Tiling, multiply_channels
from perflab.ops.conv.cpu.results import Results
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel


class Parameters(NamedTuple):
    frame: Frame
    window: Window
    product: Product
    span: tuple[int, ...]
    channels: int
    window_size: int
    group_weights: int
    result_row: int
    result_column: int


def direct_channels(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame, window = p.frame, p.window
    block = locate(frame, index)
    rows = (block.rows - 1) * frame.stride[0] + p.span[0]
    columns = (block.columns - 1) * frame.stride[1] + p.span[1]
    if meets_padding(frame, block.top, block.left, rows, columns):
        clear(scratch, p.window_size)
    read_window(frame, window, x + block.x, scratch, block.top, block.left, (rows, columns, p.channels))

    results = scratch + p.window_size if frame.write.address else retyped(out + block.out, scratch)
    weights += block.group * p.group_weights + block.filter * p.product.depth
    bias += block.group * frame.whole[2] + block.filter
    multiply_channels(
        p.product, scratch, weights, bias, results, block.rows, block.columns, block.filters,
        frame.stride[0] * window.row, frame.stride[1] * window.column, p.result_row, p.result_column,
    )  # fmt: skip
    finish(frame, results, out, block)
    return 0


class DirectChannels:
    def __init__(self, setting: Setting) -> None:
        self.setting, problem = setting, setting.problem
        self.tiling = Tiling.choose("channels", problem.output_shape[3], problem.filters, setting.target, setting.dtype)
        per_pixel = problem.channels * problem.stride[0] * problem.stride[1] + problem.filters
        most_pixels = setting.cache_elements(1 / 4) // per_pixel
        self.blocking = block_output(setting, most_pixels, self.tiling.panel, (1, self.tiling.rows), pixel_cost=2)
        rows, columns = problem.window_of(self.blocking.block)
        self.window = Window((1, 1), columns * problem.channels, problem.channels)
        self.window_size = round_up(rows * self.window.row, setting.lanes)
        self.read = read_box(setting, self.window, (rows, columns, problem.channels), 1)
        self.results = Results.of(setting, self.blocking.block)
        self.panels = Panels.of(setting, self.tiling.panel)
        self.scratch = self.window_size + self.results.scratch

    def work(self) -> Work:
        setting, blocking, lanes = self.setting, self.blocking, self.setting.lanes
        weights = self.panels.elements(lanes)
        return summed(
            blocking.work(setting, weights),
            packing_work(setting, weights),
            self.read.work(lanes, blocking.full_turns),
            self.results.work(lanes, blocking.full_turns),
            *(
                self.tiling.work(columns, filters, setting.problem.depth, rows * count)
                for (rows, columns, filters), count in blocking.shapes()
            ),
        )

    def build(self) -> Program:
        setting, problem, window = self.setting, self.setting.problem, self.window
        tap_rows, tap_columns = problem.tap_positions
        offsets = setting.sum_offsets(np.arange(problem.channels), tap_rows * window.row, tap_columns * window.column)
        blocks = [(columns, filters) for (_, columns, filters), _ in self.blocking.shapes()]
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box),
            window,
            self.tiling.compile(blocks, offsets, setting.dtype),
            problem.span,
            problem.channels,
            self.window_size,
            self.panels.elements(setting.lanes) // problem.groups,
            self.results.row,
            self.results.column,
        )
        job = make_job(setting, direct_channels, parameters, self.blocking, self.scratch)
        return Program(job, in_panels(setting, self.panels))


KERNEL = conv_kernel("direct_channels", "direct sum, vectors along output channels", DirectChannels)
