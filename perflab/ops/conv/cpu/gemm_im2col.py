"""Convolution as a matrix product: each pixel's patch becomes a row, multiplied by packed weights.

Patches repeat each input element once per tap, so they are made one cache-sized block at a time, never
for the whole image. In return the pixels form one long run, and tiles stay full however narrow the image is.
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
    filter_size: tuple[int, ...]
    dilation: tuple[int, ...]
    span: tuple[int, ...]
    channels: int
    patches_size: int
    group_weights: int
    result_column: int


def gemm_im2col(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame = p.frame
    block = locate(frame, index)
    patches = scratch
    if frame.read.address:
        rows = (block.rows - 1) * frame.stride[0] + p.span[0]
        columns = (block.columns - 1) * frame.stride[1] + p.span[1]
        if meets_padding(frame, block.top, block.left, rows, columns):
            clear(patches, p.patches_size)
        extents = block.rows, block.columns, p.channels
        for tap in range(p.filter_size[0] * p.filter_size[1]):
            top = block.top + tap // p.filter_size[1] * p.dilation[0]
            left = block.left + tap % p.filter_size[1] * p.dilation[1]
            read_window(frame, p.window, x + block.x, patches + tap * p.channels, top, left, extents)
    else:
        patches = retyped(x + (block.x + block.top * frame.x.row + block.left * frame.x.column), scratch)

    results = scratch + p.patches_size if frame.write.address else retyped(out + block.out, scratch)
    weights += block.group * p.group_weights + block.filter * p.product.depth
    bias += block.group * frame.whole[2] + block.filter
    multiply_channels(
        p.product, patches, weights, bias, results, 1, block.rows * block.columns, block.filters,
        0, p.window.column, 0, p.result_column,
    )  # fmt: skip
    finish(frame, results, out, block)
    return 0


class Im2col:
    """With `in_place`, an input that already is the matrix of patches is read where it lies."""

    def __init__(self, setting: Setting, in_place: bool = False) -> None:
        self.setting, problem, lanes = setting, setting.problem, setting.lanes
        _, _, height, width = problem.output_shape
        self.tiling = Tiling.choose("channels", height * width, problem.filters, setting.target, setting.dtype)
        # However deep the patches, a block has enough tiles to repay reading the weights.
        most_pixels = max(setting.cache_elements(1 / 2) // (problem.depth + problem.filters), 16 * self.tiling.rows)
        # With one block for each thread, equal shares matter more than whole tiles.
        unit = 1 if height * width <= most_pixels * setting.target.threads else self.tiling.rows
        self.blocking = block_output(setting, most_pixels, self.tiling.panel, (1, unit), filter_cost=16)
        rows, columns, _ = self.blocking.block
        _, x_channel, _, x_column = setting.strides.x
        if in_place and height == 1 and x_channel == 1 and not setting.converts:
            self.window, self.read, self.patches_size = (Window((1, 1), 0, x_column * problem.stride[1]), None, 0)
        else:
            self.window = Window(problem.stride, columns * problem.depth, problem.depth)
            self.read = read_box(setting, self.window, (rows, columns, problem.channels), 1)
            self.patches_size = round_up(rows * self.window.row, lanes)
        self.results = Results.of(setting, self.blocking.block, flat=True)
        self.panels = Panels.of(setting, self.tiling.panel)
        self.scratch = self.patches_size + self.results.scratch

    def work(self) -> Work:
        setting, blocking, lanes = self.setting, self.blocking, self.setting.lanes
        weights = self.panels.elements(lanes)
        return summed(
            blocking.work(setting, weights),
            packing_work(setting, weights),
            self.read.work(lanes, blocking.full_turns * setting.problem.taps) if self.read else {},
            self.results.work(lanes, blocking.full_turns),
            *(
                self.tiling.work(rows * columns, filters, setting.problem.depth, count)
                for (rows, columns, filters), count in blocking.shapes()
            ),
        )

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        tap_rows, tap_columns = (np.arange(length) * problem.channels for length in problem.filter_size)
        offsets = setting.sum_offsets(np.arange(problem.channels), tap_rows * len(tap_columns), tap_columns)
        blocks = [(rows * columns, filters) for (rows, columns, filters), _ in self.blocking.shapes()]
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box),
            self.window,
            self.tiling.compile(blocks, offsets, setting.dtype),
            problem.filter_size,
            problem.dilation,
            problem.span,
            problem.channels,
            self.patches_size,
            self.panels.elements(setting.lanes) // problem.groups,
            self.results.column,
        )
        job = make_job(setting, gemm_im2col, parameters, self.blocking, self.scratch)
        return Program(job, in_panels(setting, self.panels))


# Its scratch is a few patches, whatever the dilation, so this is the kernel that takes every problem.
KERNEL = conv_kernel("gemm_im2col", "blocks of patches times packed weights", Im2col, needs_window=False)
