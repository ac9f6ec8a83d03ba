"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), with vectors along channels.

A square of 4x4 outputs takes 36 products per channel and filter in place of 144 (2x2: 16 in place of 36).
A task transforms its block's squares, runs one matrix product per point, and transforms the products back,
all within the core's cache. The price is weights four times as large (2x2: 16/9), which a small image
cannot repay, so small images of a batch share a block. winograd_axes.py extends this to other filters.

The transforms smear a NaN over its square and can overflow where the direct sum does not. Both show as a
non-finite output, on which the task returns 1 and the whole call is redone by the direct sum.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from itertools import accumulate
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
from perflab.ops.conv.cpu.winograd_axes import Axis, count_squares, find_origin, squares_in
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, PLAIN, STRIDED, Transforms
from perflab.ops.conv.cpu.winograd_weights import transformed, transformed_elements
from perflab.ops.conv.problem import ConvProblem

# Each block reads all the transformed weights, so it takes this many squares even if they overflow the cache.
FEWEST_SQUARES = 64


class Parameters(NamedTuple):
    """Scratch holds the window, then the areas that start at the offsets `*_at`.

    The frame steps over `images` images at a time, and the `*_image` strides step among them.
    """

    frame: Frame
    window: Window
    product: Product
    down: Axis
    across: Axis
    channels: int
    batch: int
    images: int
    x_image: int
    out_image: int
    inputs_at: int
    products_at: int
    halfway_at: int
    zeros_at: int
    results_at: int
    input_square: int
    input_point: int
    product_point: int
    group_weights: int
    result_image: int
    result_row: int
    result_column: int


@cache
def task_for(down: Transforms, across: Transforms) -> Callable[..., int]:
    tall, wide, points = down.points, across.points, down.points * across.points
    inputs_down, inputs_across, outputs_down, outputs_across = down.inputs, across.inputs, down.outputs, across.outputs
    rows_in_square, taps_down, taps_across, stride = down.side, down.taps, across.taps, down.stride

    def winograd(
        p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        frame, window, lanes, depth, panel = p.frame, p.window, lanes_of(scratch), p.product.depth, p.product.panel
        inputs, products, halfway = scratch + p.inputs_at, scratch + p.products_at, scratch + p.halfway_at
        block = locate(frame, index)
        first_image = index // (frame.counts[0] * frame.counts[1] * frame.counts[2] * frame.groups) * p.images
        images = min(p.images, p.batch - first_image)
        high, broad = count_squares(p.down, block.rows), count_squares(p.across, block.columns)
        rows = find_origin(p.down, high - 1) * stride + p.down.reach
        columns = find_origin(p.across, broad - 1) * stride + p.across.reach
        if meets_padding(frame, block.top, block.left, rows, columns) or p.channels < window.column:
            clear(scratch, p.inputs_at)

        step_down, step_across, target = p.down.dilation * window.row, p.across.dilation * window.column, inputs
        for image in range(images):
            source = x + (block.x + image * p.x_image)
            read_window(frame, window, source, scratch, block.top, block.left, (rows, columns, p.channels))
            for square in range(high * broad):
                top, left = (
                    find_origin(p.down, square // broad) * stride,
                    find_origin(p.across, square % broad) * stride,
                )
                for piece in range(p.down.pieces * p.across.pieces):
                    corner = scratch + (top * window.row + piece // p.across.pieces * taps_down * step_down)
                    corner += left * window.column + piece % p.across.pieces * taps_across * step_across
                    for c in range(0, p.channels, lanes):
                        for j in range(wide):
                            inputs_down(corner + (j * step_across + c), step_down, halfway + j * lanes, wide * lanes)
                        for i in range(tall):
                            line = target + (i * wide * p.input_point + c)
                            inputs_across(halfway + i * wide * lanes, lanes, line, p.input_point)
                    target += window.column

        results = scratch + p.results_at if frame.write.address else retyped(out + block.out, scratch)
        weights += block.group * p.group_weights + block.filter * depth * points
        bias += block.group * frame.whole[2] + block.filter
        zeros, poison = scratch + p.zeros_at, splat(scratch, 0.0)
        clear(zeros, panel)
        for first in starts(block.filters, panel):
            filters = min(panel, block.filters - first)
            if filters % lanes:
                clear(products, points * p.product_point)
            for point in range(points):
                multiply_channels(
                    p.product, inputs + point * p.input_point, weights, zeros, products + point * p.product_point,
                    1, images * high * broad, filters, 0, p.input_square, 0, panel,
                )  # fmt: skip
                weights += depth * ((filters + lanes - 1) & -lanes)

            for square in range(images * high * broad):
                top, left = find_origin(p.down, square // broad % high), find_origin(p.across, square % broad)
                corner = results + (square // (high * broad) * p.result_image + left * p.result_column + first)
                for f in range(0, filters, lanes):
                    for j in range(wide):
                        sums = products + (j * p.product_point + square * panel + f)
                        for i, value in enumerate(outputs_down(sums, wide * p.product_point)):
                            store(halfway, (i * wide + j) * lanes, value)
                    shift = load(bias, first + f, filters - f)
                    for i in range(rows_in_square):
                        row = top + i * p.down.dilation
                        if row >= block.rows:
                            break
                        line = corner + (row * p.result_row + f)
                        for j, value in enumerate(outputs_across(halfway + i * wide * lanes, lanes)):
                            if left + j * p.across.dilation < block.columns:
                                poison = fma(value, 0.0, poison)
                                store(line, j * p.across.dilation * p.result_column, value + shift, filters - f)
        for image in range(images):
            finish(frame, results + image * p.result_image, out + image * p.out_image, block)
        return int(any_nan(poison))

    return winograd


class Winograd:
    def __init__(self, transforms: Transforms, setting: Setting) -> None:
        self.setting, problem, lanes = setting, setting.problem, setting.lanes
        self.down, self.across = both = [transforms if taps > 1 else PLAIN for taps in problem.filter_size]
        self.axes = list(map(Axis.of, both, problem.filter_size, problem.dilation))
        self.points, self.pieces = self.down.points * self.across.points, self.axes[0].pieces * self.axes[1].pieces
        channels, area = round_up(problem.channels, lanes), self.down.side * self.across.side
        per_square = self.points * (self.pieces * channels + 4 * lanes)
        most_squares = max(setting.cache_elements(1 / 2) // per_square, FEWEST_SQUARES)
        cut = partial(
            block_output,
            setting,
            most_squares * area,
            pixel_unit=(self.axes[0].run, self.axes[1].run),
            pixel_cost=24,
            filter_cost=4 * area,
            most_images=FEWEST_SQUARES // self.squares(*problem.output_shape[2:]),
        )
        # The tile suits the block, and the block must then hold whole panels of that tile.
        trial = cut(lanes)
        squares = trial.images * self.squares(*trial.block[:2])
        self.tiling = Tiling.choose("channels", squares, problem.filters, setting.target, setting.dtype)
        self.blocking = cut(self.tiling.panel)
        squares = self.blocking.images * self.squares(*self.blocking.block[:2])
        rows, columns = map(Axis.window, self.axes, self.blocking.block[:2], problem.stride)
        self.window = Window((1, 1), columns * channels, channels)
        self.read = read_box(setting, self.window, (rows, columns, problem.channels), 1)
        self.results = Results.of(setting, self.blocking.block)
        self.input_point = odd_lines(squares * self.pieces * channels, lanes)
        self.product_point = odd_lines(squares * self.tiling.panel, lanes)
        areas = [self.points * size for size in (self.input_point, self.product_point, lanes)]
        *self.starts, self.scratch = accumulate(
            [rows * self.window.row, *areas, self.tiling.panel, self.blocking.images * self.results.scratch]
        )

    def squares(self, rows: int, columns: int) -> int:
        return squares_in(self.axes[0], rows) * squares_in(self.axes[1], columns)

    def blocks(self) -> list[tuple[int, int, float]]:
        return [
            (images * self.squares(rows, columns), filters, count * share)
            for (rows, columns, filters), count in self.blocking.shapes()
            for images, share in self.blocking.bundles(self.setting.problem.output_shape[0])
        ]

    def work(self) -> Work:
        setting, problem, lanes = self.setting, self.setting.problem, self.setting.lanes
        weights, turns = transformed_elements(setting, self.down, self.across), self.blocking.full_turns
        is_cut = problem.filter_size != (self.down.taps, self.across.taps)
        parts: list[Work] = [
            self.blocking.work(setting, weights),
            packing_work(setting, weights),
            {"weights cut into pieces": math.prod(problem.weight_shape) * (is_cut and not problem.prepared)},
            self.read.work(lanes, turns * self.blocking.images),
            self.results.work(lanes, turns * self.blocking.images),
        ]
        for squares, filters, count in self.blocks():
            parts.append(self.tiling.work(squares, filters, self.pieces * problem.channels, count * self.points))
            points = count * squares * self.points
            parts.append({"input transforms": points * self.pieces * ceil_divide(problem.channels, lanes)})
            parts.append({"output transforms": points * ceil_divide(filters, lanes)})
        return summed(*parts)

    def build(self) -> Program:
        setting, problem, images = self.setting, self.setting.problem, self.blocking.images
        offsets = np.arange(self.pieces)[:, None] * self.window.column + np.arange(problem.channels)
        inputs_at, products_at, halfway_at, zeros_at, results_at = self.starts
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box),
            self.window,
            self.tiling.compile([block[:2] for block in self.blocks()], offsets, setting.dtype),
            self.axes[0],
            self.axes[1],
            problem.channels,
            problem.output_shape[0],
            images,
            setting.strides.x[0],
            setting.strides.out[0],
            inputs_at,
            products_at,
            halfway_at,
            zeros_at,
            results_at,
            self.pieces * self.window.column,
            self.input_point,
            self.product_point,
            transformed_elements(setting, self.down, self.across) // problem.groups,
            self.results.scratch or setting.strides.out[0],
            self.results.row,
            self.results.column,
        )
        job = make_job(setting, task_for(self.down, self.across), parameters, self.blocking, self.scratch)
        packing = transformed(setting, self.down, self.across, self.tiling.panel)
        return Program(job, packing, cache(lambda: Im2col(setting).build()))


def rejects(transforms: Transforms, problem: ConvProblem) -> str | None:
    if transforms is STRIDED:
        if (problem.filter_size, problem.stride, problem.dilation) != ((3, 3), (2, 2), (1, 1)):
            return "needs a 3x3 filter with stride 2 and no dilation"
    elif problem.stride != (1, 1) or max(problem.filter_size) < 3:
        return "needs stride 1, and three taps or more along an axis"
    if transforms is F2 and min(problem.filter_size) == 1:
        return "along one axis alone it saves too little"
    return "a depthwise layer has no channels to share the transforms" if problem.is_depthwise else None


KERNELS = tuple(
    conv_kernel(name, f"Winograd {form}, vectors along channels", partial(Winograd, t), partial(rejects, t))
    for name, form, t in (
        ("winograd_f2", "F(2,3)", F2),
        ("winograd_f4", "F(4,3)", F4),
        ("winograd_stride_2", "F(2,2) on the even inputs", STRIDED),
    )
)
