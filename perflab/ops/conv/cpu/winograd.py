"""Winograd's minimal filtering, F(2x2, 3x3) and F(4x4, 3x3), with vectors along channels.

A square of 4x4 outputs takes 36 products per channel and filter in place of 144 (2x2: 16 in place of 36).
A task transforms its block's squares, runs one matrix product per point, and transforms the products back,
all within the core's cache. The price is weights four times as large (2x2: 16/9), which a small image
cannot repay, so small images of a batch share a block.

An outlier, a NaN or an overflow spoils a whole square. On seeing one the task returns 1, and the whole call is
redone by the direct sum.
"""

import math
from collections.abc import Iterable
from functools import cache, partial
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
from numba import int64

from perflab.backends.cpu.boxes import clear
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import call, retyped
from perflab.backends.cpu.memory import odd_lines
from perflab.backends.cpu.records import routine, type_of
from perflab.backends.cpu.traffic import summed
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, load, store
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
from perflab.ops.conv.cpu.winograd_stages import (
    Axis,
    Grid,
    Inputs,
    Offsets,
    Squares,
    input_stage,
    output_stage,
    squares_in,
    window_of,
)
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, PLAIN, STRIDED, Transforms
from perflab.ops.conv.cpu.winograd_weights import group_elements, transformed, transformed_elements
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
    input_transform: int
    inputs: Inputs
    output_transform: int
    outputs: Grid
    down: Axis
    across: Axis
    points: int
    channels: int
    batch: int
    images: int
    x_image: int
    out_image: int
    inputs_at: int
    products_at: int
    halfway_at: int
    zeros_at: int
    gains_at: int
    results_at: int
    group_weights: int
    gain_rows: int
    result_image: int


def winograd(
    p: Parameters, x: Pointer, weights: Pointer, bias: Pointer, out: Pointer, scratch: Pointer, index: int
) -> int:
    frame, lanes, depth, panel = p.frame, lanes_of(scratch), p.product.depth, p.product.panel
    inputs, products, halfway = scratch + p.inputs_at, scratch + p.products_at, scratch + p.halfway_at
    block = locate(frame, index)
    first_image = index // (frame.counts[0] * frame.counts[1] * frame.counts[2] * frame.groups) * p.images
    images = min(p.images, p.batch - first_image)
    squares = Squares(squares_in(p.down, block.rows), squares_in(p.across, block.columns), block.rows, block.columns)
    count = squares.down * squares.across
    rows, columns = window_of(p.down, block.rows, frame.stride[0]), window_of(p.across, block.columns, frame.stride[1])
    if meets_padding(frame, block.top, block.left, rows, columns) or p.channels < p.window.column:
        clear(scratch, p.inputs_at)

    weights += block.group * p.group_weights
    zeros, gains = scratch + p.zeros_at, scratch + p.gains_at
    clear(zeros, p.results_at - p.zeros_at)
    for row in range(p.gain_rows):
        for c in starts(p.channels, lanes):
            store(gains, c, max(load(gains, c), load(weights, row * p.channels + c, p.channels - c)))
    for image in range(images):
        source = x + (block.x + image * p.x_image)
        read_window(frame, p.window, source, scratch, block.top, block.left, (rows, columns, p.channels))
        if call(
            p.input_transform, p.inputs, squares, scratch, gains, inputs + image * count * p.inputs.grid.square, halfway
        ):
            return 1

    results = scratch + p.results_at if frame.write.address else retyped(out + block.out, scratch)
    weights += ((p.gain_rows * p.channels + 15) & -16) + block.filter * depth * p.points
    bias += block.group * frame.whole[2] + block.filter
    for first in starts(block.filters, panel):
        filters = min(panel, block.filters - first)
        if filters % lanes:
            clear(products, p.points * p.outputs.point)
        for point in range(p.points):
            multiply_channels(
                p.product, inputs + point * p.inputs.grid.point, weights, zeros, products + point * p.outputs.point,
                1, images * count, filters, 0, p.inputs.grid.square, 0, panel,
            )  # fmt: skip
            weights += depth * ((filters + lanes - 1) & -lanes)
        for image in range(images):
            sums, target = products + image * count * panel, results + (image * p.result_image + first)
            if call(p.output_transform, p.outputs, squares, sums, bias + first, target, halfway, filters):
                return 1
    for image in range(images):
        finish(frame, results + image * p.result_image, out + image * p.out_image, block)
    return 0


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
        rows, columns = map(window_of, self.axes, self.blocking.block[:2], problem.stride)
        self.window = Window((1, 1), columns * channels, channels)
        self.read = read_box(setting, self.window, (rows, columns, problem.channels), 1)
        self.results = Results.of(setting, self.blocking.block)
        self.input_point = odd_lines(squares * self.pieces * channels, lanes)
        self.product_point = odd_lines(squares * self.tiling.panel, lanes)
        areas = [self.points * size for size in (self.input_point, self.product_point, lanes)]
        *self.starts, self.scratch = accumulate(
            [rows * self.window.row, *areas, self.tiling.panel, channels, self.blocking.images * self.results.scratch]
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
        window, dilation = self.window, tuple(axis.dilation for axis in self.axes)
        tops, lefts = map(Axis.origins, self.axes, self.blocking.block)

        def pixels(*steps: Iterable[int]) -> Offsets:
            at = [i * dilation[0] * window.row + j * dilation[1] * window.column for i, j in product(*steps)]
            return Offsets(np.array(at, np.int64), len(at))

        forms = list(zip((self.down, self.across), problem.filter_size, strict=True))
        inputs = Inputs(
            Grid(tops, lefts, dilation, window.row, window.column, self.pieces * window.column, self.input_point),
            window.column,
            pixels(*(range(0, taps, form.taps) for form, taps in forms)),
            pixels(*map(range, problem.filter_size)),
            pixels(*(form.probes(taps) for form, taps in forms)),
        )
        outputs = Grid(
            tops, lefts, dilation, self.results.row, self.results.column, self.tiling.panel, self.product_point
        )
        inputs_at, products_at, halfway_at, zeros_at, gains_at, results_at = self.starts
        squares, pointers = type_of(Squares(0, 0, 0, 0)), [setting.computed] * 4
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box),
            window,
            self.tiling.compile([block[:2] for block in self.blocks()], offsets, setting.dtype),
            int(routine(input_stage(self.down, self.across), inputs, squares, *pointers)),
            inputs,
            int(routine(output_stage(self.down, self.across), outputs, squares, *pointers, int64)),
            outputs,
            self.axes[0],
            self.axes[1],
            self.points,
            problem.channels,
            problem.output_shape[0],
            images,
            setting.strides.x[0],
            setting.strides.out[0],
            inputs_at,
            products_at,
            halfway_at,
            zeros_at,
            gains_at,
            results_at,
            group_elements(setting, self.down, self.across, self.tiling.panel),
            self.pieces * ceil_divide(problem.filters, self.tiling.panel),
            self.results.scratch or setting.strides.out[0],
        )
        job = make_job(setting, winograd, parameters, self.blocking, self.scratch)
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
