"""Direct convolution with vectors along the pixels.

A block's window is copied into padded planes, one per channel. Read as one long row, a plane shifted by a
tap lines up with the output, so tiles run across row ends, and the few sums that fall on the padding are
dropped afterwards. A stride splits each plane into phases, in which the shifts are again by whole elements.
The weights are broadcast from where they lie, so a call that cannot keep packed weights pays nothing.
"""

from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.traffic import summed
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Work
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.blocks import block_output
from perflab.ops.conv.cpu.frame import Frame, Window, finish, locate, make_frame, make_job, read_box, read_window
from perflab.ops.conv.cpu.packing import in_place
from perflab.ops.conv.cpu.product import Product, Tiling, multiply_pixels
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel


class Parameters(NamedTuple):
    """`phases` lists (row, column) pairs. `reach` is how far the taps go beyond a block, within a phase."""

    frame: Frame
    window: Window
    product: Product
    phases: Pointer
    phase_count: int
    reach: tuple[int, ...]
    channels: int
    phase_size: int
    needs_clearing: int
    result_filter: int


def direct_pixels(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame = p.frame
    block = locate(frame, index)
    window_size = p.phase_count * p.phase_size
    if p.needs_clearing:
        clear(scratch, window_size)
    extents = block.rows + p.reach[0], block.columns + p.reach[1], p.channels
    for phase in range(p.phase_count):
        top, left = block.top + p.phases[2 * phase], block.left + p.phases[2 * phase + 1]
        read_window(frame, p.window, x + block.x, scratch + phase * p.phase_size, top, left, extents)

    results = scratch + window_size if frame.write.address else retyped(out + block.out, scratch)
    first = block.group * frame.whole[2] + block.filter
    pixels = (block.rows - 1) * p.window.row + block.columns
    weights += first * p.product.depth
    multiply_pixels(p.product, scratch, weights, bias + first, results, block.filters, pixels, p.result_filter)
    finish(frame, results, out, block)
    return 0


class DirectPixels:
    def __init__(self, setting: Setting) -> None:
        self.setting, problem, lanes = setting, setting.problem, setting.lanes
        _, _, height, width = problem.output_shape
        self.tiling = Tiling.choose(
            "pixels", problem.filters, round_up(height * width, 4 * lanes), setting.target, setting.dtype
        )
        axes = list(zip(problem.tap_positions, problem.stride, strict=True))
        self.phases = [np.unique(taps % stride) for taps, stride in axes]
        self.reach = tuple(int(taps[-1]) // stride for taps, stride in axes)
        self.phase_count = len(self.phases[0]) * len(self.phases[1])
        per_pixel = problem.channels * self.phase_count + problem.filters
        most_pixels = max(setting.cache_elements(1 / 4) // per_pixel, self.tiling.panel)
        self.blocking = block_output(setting, most_pixels, self.tiling.rows, (1, self.tiling.panel), filter_cost=16)

        rows, columns, filters = self.blocking.block
        self.window = Window(problem.stride, columns + self.reach[1], 1)
        self.plane = odd_lines((rows + self.reach[0]) * self.window.row, lanes)
        extents = rows + self.reach[0], self.window.row, problem.channels
        self.read = read_box(setting, self.window, extents, self.plane)
        self.scratch = self.phase_count * problem.channels * self.plane

        _, out_channel, out_row, out_column = setting.strides.out
        if out_column == 1 and (rows == 1 or out_row == columns == self.window.row) and not setting.converts:
            self.write, self.result_filter = None, out_channel
        else:
            self.result_filter = odd_lines(rows * self.window.row, lanes)
            source = self.window.row, 1, self.result_filter
            self.write = Box(self.blocking.block, source, (out_row, out_column, out_channel))
            self.scratch += filters * self.result_filter

    def blocks(self) -> list[tuple[int, int, float]]:
        return [
            (filters, (rows - 1) * self.window.row + columns, count)
            for (rows, columns, filters), count in self.blocking.shapes()
        ]

    def work(self) -> Work:
        setting, problem, turns = self.setting, self.setting.problem, self.blocking.full_turns
        return summed(
            self.blocking.work(setting, problem.weight_shape[0] * problem.depth),
            self.read.work(setting.lanes, turns * self.phase_count),
            self.write.work(setting.lanes, turns) if self.write else {},
            *(self.tiling.work(filters, pixels, problem.depth, count) for filters, pixels, count in self.blocks()),
        )

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        phase_size = problem.channels * self.plane
        phase_steps, steps = (len(self.phases[1]) * phase_size, phase_size), (self.window.row, 1)
        tap_offsets = [
            np.searchsorted(self.phases[axis], taps % stride) * phase_steps[axis] + taps // stride * steps[axis]
            for axis, (taps, stride) in enumerate(zip(problem.tap_positions, problem.stride, strict=True))
        ]
        offsets = setting.sum_offsets(np.arange(problem.channels) * self.plane, *tap_offsets)
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.write),
            self.window,
            self.tiling.compile([block[:2] for block in self.blocks()], offsets, setting.dtype),
            np.array([(row, column) for row in self.phases[0] for column in self.phases[1]], np.int64),
            self.phase_count,
            self.reach,
            problem.channels,
            phase_size,
            # The dropped sums read elements that no copy writes, and stale ones may be slow subnormals.
            problem.is_padded or (self.phase_count > 1 and self.reach != (0, 0)),
            self.result_filter,
        )
        return Program(make_job(setting, direct_pixels, parameters, self.blocking, self.scratch), in_place(setting))


KERNEL = conv_kernel("direct_pixels", "direct sum, vectors along pixels", DirectPixels)
