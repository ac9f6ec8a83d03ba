"""The two stages around Winograd's GEMM: squares of the input to points, and points to squares of the output.

Every input of a square takes part in every one of its outputs, and is meant to cancel where the filter does not reach.
Rounding leaves about a millionth of it behind, and a NaN does not cancel at all. So each stage returns 1 if it sees
a square that may be spoilt: the first for an outlier, the second for a result that is not finite. Both look at one
square at a time, so the verdict does not depend on the blocks, or on the thread count.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import any_lane, fma, lanes_of, load, splat, store
from perflab.core.layout import ceil_divide
from perflab.ops.conv.cpu.winograd_transforms import Transforms

# How far a square's largest term may exceed that of any one of its outputs. An input 1e5 times the usual size is
# still past this where a window of thousands of values holds one of four deviations.
MAX_CONTRAST = 4096.0


class Axis(NamedTuple):
    """Where squares lie along one axis. A square's inputs span `reach`, and `origins` has its first output.

    A filter longer than three taps is cut into `pieces` of three, the last filled up with zeros. Each piece sees the
    input shifted, and counts as further channels. Under a dilation of d, outputs that are d apart form a plain conv of
    their own, so d squares interleave to cover a `run` of outputs.
    """

    pieces: int
    dilation: int
    run: int
    reach: int

    @staticmethod
    def of(transforms: Transforms, taps: int, dilation: int) -> "Axis":
        pieces, dilation = ceil_divide(taps, transforms.taps), dilation if taps > 1 else 1
        reach = (transforms.points + (pieces - 1) * transforms.taps - 1) * dilation + 1
        return Axis(pieces, dilation, transforms.side * dilation, reach)

    def origins(self, outputs: int) -> np.ndarray:
        return origin_of(self, np.arange(squares_in(self, outputs)))


def squares_in(axis: Axis, outputs: int) -> int:
    return outputs // axis.run * axis.dilation + min(outputs % axis.run, axis.dilation)


def origin_of(axis: Axis, square: Any) -> Any:
    return square // axis.dilation * axis.run + square % axis.dilation


def window_of(axis: Axis, outputs: int, stride: int) -> int:
    return origin_of(axis, squares_in(axis, outputs) - 1) * stride + axis.reach


class Squares(NamedTuple):
    """The squares of one image of a block: how many go down and across, and the outputs that they must cover."""

    down: int
    across: int
    rows: int
    columns: int


class Grid(NamedTuple):
    """Square (i, j) starts at output (`tops[i]`, `lefts[j]`).

    `row` and `column` are strides in the image that a stage reads or writes, and `square` and `point` among the points.
    """

    tops: Pointer
    lefts: Pointer
    dilation: tuple[int, ...]
    row: int
    column: int
    square: int
    point: int


class Offsets(NamedTuple):
    """Of some pixels, from the first input of a square or of a window."""

    at: Pointer
    length: int


class Inputs(NamedTuple):
    """The window of each of a square's outputs holds one of the `probes`."""

    grid: Grid
    channels: int
    pieces: Offsets
    taps: Offsets
    probes: Offsets


@cache
def input_stage(down: Transforms, across: Transforms) -> Callable[..., int]:
    tall, wide, stride, transform_down, transform_across = (
        down.points,
        across.points,
        down.stride,
        down.inputs,
        across.inputs,
    )
    high, broad = down.side, across.side

    def input_transform(
        p: Inputs, squares: Squares, window: Pointer, gains: Pointer, points: Pointer, halfway: Pointer
    ) -> int:
        grid, lanes = p.grid, lanes_of(window)
        step_down, step_across = grid.dilation[0] * grid.row, grid.dilation[1] * grid.column
        for i in range(squares.down):
            for j in range(squares.across):
                top, left = grid.tops[i], grid.lefts[j]
                corner, peaks = window + (top * grid.row + left * grid.column) * stride, splat(window, 0.0)
                for piece in range(p.pieces.length):
                    for c in starts(p.channels, lanes):
                        largest = splat(window, 0.0)
                        for v in range(wide):
                            column = corner + (p.pieces.at[piece] + v * step_across + c)
                            largest = max(largest, largest_of(column, step_down, tall))
                            transform_down(column, step_down, halfway + v * lanes, wide * lanes)
                        for u in range(tall):
                            transform_across(
                                halfway + u * wide * lanes, lanes, points + (u * wide * grid.point + c), grid.point
                            )
                        peaks = max(peaks, largest * load(gains, c))
                    points += p.channels

                # Ordinary input is settled by a look at the first vector of each probe.
                floor, doubtful = max(peaks) / MAX_CONTRAST, False
                for probe in range(p.probes.length):
                    doubtful |= not any_lane(abs(load(corner, p.probes.at[probe])) * load(gains, 0) >= floor)
                if doubtful:
                    for u in range(high):
                        for v in range(broad):
                            wanted = (
                                top + u * grid.dilation[0] < squares.rows
                                and left + v * grid.dilation[1] < squares.columns
                            )
                            if wanted and _is_drowned(
                                p, corner + (u * step_down + v * step_across) * stride, gains, floor
                            ):
                                return 1
        return 0

    return input_transform


def largest_of(column: Pointer, step: int, length: int) -> Vector:
    largest = abs(load(column, 0))
    for u in range(1, length):
        largest = max(largest, abs(load(column, u * step)))
    return largest


def _is_drowned(p: Inputs, window: Pointer, gains: Pointer, floor: float) -> bool:
    """Whether all of one output's terms are under `floor`. A window of zeros, having no size, counts as 1."""
    largest = splat(window, 0.0)
    for tap in range(p.taps.length):
        for c in starts(p.channels, lanes_of(window)):
            largest = max(largest, abs(load(window, p.taps.at[tap] + c)) * load(gains, c))
        if any_lane(largest >= floor):
            return False
    return floor > 1 or any_lane(largest > 0)


@cache
def output_stage(down: Transforms, across: Transforms) -> Callable[..., int]:
    wide, high, transform_down, transform_across = across.points, down.side, down.outputs, across.outputs

    def output_transform(
        grid: Grid, squares: Squares, points: Pointer, bias: Pointer, results: Pointer, halfway: Pointer, filters: int
    ) -> int:
        lanes, poison = lanes_of(points), splat(points, 0.0)
        for i in range(squares.down):
            for j in range(squares.across):
                top, left = grid.tops[i], grid.lefts[j]
                for f in starts(filters, lanes):
                    for v in range(wide):
                        for u, value in enumerate(transform_down(points + (v * grid.point + f), wide * grid.point)):
                            store(halfway, (u * wide + v) * lanes, value)
                    shift = load(bias, f, filters - f)
                    for u in range(high):
                        row = top + u * grid.dilation[0]
                        if row >= squares.rows:
                            break
                        line = results + (row * grid.row + left * grid.column + f)
                        for v, value in enumerate(transform_across(halfway + u * wide * lanes, lanes)):
                            if left + v * grid.dilation[1] < squares.columns:
                                poison = fma(value, 0.0, poison)
                                store(line, v * grid.dilation[1] * grid.column, value + shift, filters - f)
                points += grid.square
        return any_lane(poison != poison)

    return output_transform
