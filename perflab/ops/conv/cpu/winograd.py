"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), with vectors along channels.

A square of 4x4 outputs takes 36 products per channel and filter in place of 144 (2x2: 16 in place of 36).
A task transforms its block's squares, runs one matrix product per point, and transforms the products back,
all within the core's cache. The price is weights four times as large (2x2: 16/9), which a small image
cannot repay.

The transforms smear a NaN over its square and can overflow where the direct sum does not. Both show as a
non-finite output, on which the task returns 1 and the whole call is redone by the direct sum.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.compiler import starts
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.traffic import summed
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import any_nan, fma, lanes_of, load, splat, store
from perflab.core.kernel import Work
from perflab.core.layout import ceil_divide, round_up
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
from perflab.ops.conv.cpu.gemm_im2col import Im2col
from perflab.ops.conv.cpu.packing import packing_work
from perflab.ops.conv.cpu.product import Product, Tiling, multiply_channels
from perflab.ops.conv.cpu.results import Results
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, Transforms
from perflab.ops.conv.cpu.winograd_weights import transformed, transformed_elements
from perflab.ops.conv.problem import ConvProblem

# Each block reads all the transformed weights, so it takes this many squares even if they overflow the cache.
FEWEST_SQUARES = 64


class Parameters(NamedTuple):
    """Scratch holds the window, then the areas that start at the offsets `*_at`."""

    frame: Frame
    window: Window
    product: Product
    inputs_at: int
    products_at: int
    halfway_at: int
    zeros_at: int
    results_at: int
    input_point: int
    product_point: int
    group_weights: int
    result_row: int
    result_column: int


@cache
def task_for(transforms: Transforms) -> Callable[..., int]:
    side, points = transforms.side, transforms.side + 2
    transform_inputs, transform_outputs = transforms.inputs, transforms.outputs

    def winograd(
        p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        frame, window, lanes, channels, panel = (p.frame, p.window, lanes_of(scratch), p.product.depth, p.product.panel)
        inputs, products, halfway = scratch + p.inputs_at, scratch + p.products_at, scratch + p.halfway_at
        block = locate(frame, index)
        down, across = -(-block.rows // side), -(-block.columns // side)
        squares, rows, columns = down * across, down * side + 2, across * side + 2
        if meets_padding(frame, block.top, block.left, rows, columns) or channels < window.column:
            clear(scratch, p.inputs_at)
        read_window(frame, window, x + block.x, scratch, block.top, block.left, (rows, columns, channels))

        for square in range(squares):
            corner = scratch + (square // across * window.row + square % across * window.column) * side
            for c in range(0, channels, lanes):
                for j in range(points):
                    transform_inputs(corner + (j * window.column + c), window.row, halfway + j * lanes, points * lanes)
                for i in range(points):
                    target = inputs + (i * points * p.input_point + square * window.column + c)
                    transform_inputs(halfway + i * points * lanes, lanes, target, p.input_point)

        results = scratch + p.results_at if frame.write.address else retyped(out + block.out, scratch)
        weights += block.group * p.group_weights + block.filter * channels * points * points
        bias += block.group * frame.whole[2] + block.filter
        zeros, poison = scratch + p.zeros_at, splat(scratch, 0.0)
        clear(zeros, panel)
        for first in starts(block.filters, panel):
            filters = min(panel, block.filters - first)
            if filters % lanes:
                clear(products, points * points * p.product_point)
            for point in range(points * points):
                multiply_channels(
                    p.product, inputs + point * p.input_point, weights, zeros, products + point * p.product_point,
                    1, squares, filters, 0, window.column, 0, panel,
                )  # fmt: skip
                weights += channels * ((filters + lanes - 1) & -lanes)

            for square in range(squares):
                row, column = square // across * side, square % across * side
                for f in range(0, filters, lanes):
                    for j in range(points):
                        source = products + (j * p.product_point + square * panel + f)
                        values = transform_outputs(source, points * p.product_point)
                        for i, value in enumerate(values):
                            store(halfway, (i * points + j) * lanes, value)
                    shift = load(bias, first + f, filters - f)
                    for i in range(min(side, block.rows - row)):
                        values = transform_outputs(halfway + i * points * lanes, lanes)
                        target = results + ((row + i) * p.result_row + column * p.result_column + first + f)
                        for j, value in enumerate(values):
                            if column + j < block.columns:
                                poison = fma(value, 0.0, poison)
                                store(target, j * p.result_column, value + shift, filters - f)
        finish(frame, results, out, block)
        return int(any_nan(poison))

    return winograd


class Winograd:
    def __init__(self, transforms: Transforms, setting: Setting) -> None:
        self.transforms, self.setting = transforms, setting
        problem, lanes, side = setting.problem, setting.lanes, transforms.side
        self.points = (side + 2) ** 2
        channels = round_up(problem.channels, lanes)
        most_squares = max(setting.cache_elements(1 / 2) // (self.points * (channels + 4 * lanes)), FEWEST_SQUARES)
        cut = partial(
            block_output,
            setting,
            most_squares * side**2,
            pixel_unit=(side, side),
            pixel_cost=24,
            filter_cost=4 * side**2,
        )
        # The tile suits the block, and the block must then hold whole panels of that tile.
        squares = math.prod(ceil_divide(length, side) for length in cut(lanes).block[:2])
        self.tiling = Tiling.choose("channels", squares, problem.filters, setting.target, setting.dtype)
        self.blocking = cut(self.tiling.panel)
        down, across = (ceil_divide(length, side) for length in self.blocking.block[:2])
        rows, columns = down * side + 2, across * side + 2
        self.window = Window((1, 1), columns * channels, channels)
        self.read = read_box(setting, self.window, (rows, columns, problem.channels), 1)
        self.results = Results.of(setting, self.blocking.block)
        self.input_point = odd_lines(down * across * channels, lanes)
        self.product_point = odd_lines(down * across * self.tiling.panel, lanes)
        areas = [self.points * size for size in (self.input_point, self.product_point, lanes)]
        *self.starts, self.scratch = np.cumsum(
            [rows * self.window.row, *areas, self.tiling.panel, self.results.scratch]
        ).tolist()

    def blocks(self) -> list[tuple[int, int, float]]:
        side = self.transforms.side
        return [
            (ceil_divide(rows, side) * ceil_divide(columns, side), filters, count)
            for (rows, columns, filters), count in self.blocking.shapes()
        ]

    def work(self) -> Work:
        setting, lanes, channels = self.setting, self.setting.lanes, self.setting.problem.channels
        weights = transformed_elements(setting, self.transforms)
        parts = [
            self.blocking.work(setting, weights),
            packing_work(setting, weights),
            self.read.work(lanes, self.blocking.full_turns),
            self.results.work(lanes, self.blocking.full_turns),
        ]
        for squares, filters, count in self.blocks():
            parts.append(self.tiling.work(squares, filters, channels, count * self.points))
            parts.append({"input transforms": count * squares * ceil_divide(channels, lanes)})
            parts.append({"output transforms": count * squares * ceil_divide(filters, lanes)})
        return summed(*parts)

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        blocks = [block[:2] for block in self.blocks()]
        inputs_at, products_at, halfway_at, zeros_at, results_at = self.starts
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box),
            self.window,
            self.tiling.compile(blocks, np.arange(problem.channels), setting.dtype),
            inputs_at,
            products_at,
            halfway_at,
            zeros_at,
            results_at,
            self.input_point,
            self.product_point,
            transformed_elements(setting, self.transforms) // problem.groups,
            self.results.row,
            self.results.column,
        )
        job = make_job(setting, task_for(self.transforms), parameters, self.blocking, self.scratch)
        packing = transformed(setting, self.transforms, self.tiling.panel)
        return Program(job, packing, cache(lambda: Im2col(setting).build()))


def rejects(problem: ConvProblem) -> str | None:
    if (problem.filter_size, problem.stride, problem.dilation) != ((3, 3), (1, 1), (1, 1)):
        return "needs a 3x3 filter with stride 1 and no dilation"
    return "a depthwise layer has no channels to share the transforms" if problem.is_depthwise else None


KERNELS = tuple(
    conv_kernel(f"winograd_f{t.side}", f"Winograd F({t.side},3), vectors along channels", partial(Winograd, t), rejects)
    for t in (F2, F4)
)
