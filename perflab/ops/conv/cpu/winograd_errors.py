"""Finds the outputs of a Winograd square whose rounding may be out of proportion to their own terms.

Every input of a square takes part in every one of its outputs, and is meant to cancel where the filter does not reach.
So rounding follows the square's largest terms, while an output is promised TOLERANCE of its own: of T + |bias|, where T
is the sum of |x||w| over its window. An output is kept only if a lower bound on that covers a bound on its rounding.
Roundings are given here as the T that would excuse them.

T is at least the output's own magnitude. It is also at least level * (total - shortfall * norm), from the total and the
Euclidean norm of the window's sizes (`winograd_sizes.py`) and the filter's figures (`winograd_weights.py`). That is
the Cauchy-Schwarz inequality, applied to what the weights lack of the level. It holds however the input's zeros meet
the filter's.

The sum at each point is rounded n times, each time by at most u of the running sum. The bound is the larger of two:

    drift   The roundings all fall one way, as they can when equal terms are added. That is up to n * u of the sum.
    noise   The terms cancel, so the sum hides how large it has been. The roundings are then taken as independent, and
            each as one of the terms' whole norm. The filter's peak and the transformed inputs bound that norm.

The points' errors are taken to add in quadrature, since a worst case over all of them at once would reject any input.
`benchmarks/conv_contrast.py` measures how near to TOLERANCE the outputs that are kept then come.

Each verdict comes from one square and one vector of filters, so it does not depend on the blocks or the thread count.
Every comparison is written so that a NaN or an overflow fails it.
"""

import math

import numpy as np

from perflab.backends.cpu.gemm.macrokernel import Tile
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.maths.primitives import rint, sqrt, where
from perflab.backends.cpu.records import Record, compiled, routine
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import (
    any_lane,
    broadcast,
    first_lanes,
    fma,
    lane_sums,
    lanes_of,
    load,
    load_each,
    splat,
    store,
)
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.convolution import TOLERANCE, Convolution
from perflab.ops.conv.cpu.operands import Window
from perflab.ops.conv.cpu.winograd_sizes import ENERGIES, FRACTIONS, TOTALS, Sizes, sum_of
from perflab.ops.conv.cpu.winograd_transforms import Transform
from perflab.ops.conv.cpu.winograd_weights import LEVELS, PEAKS, SHORTFALLS, WHOLE

# This is float32's u. Float64 is held to the same multiple of its own.
ROUNDOFF = 2.0**-24
# Those of the three transforms, beside the sum's.
TRANSFORM_ROUNDINGS = 8
# In units of u: two standard deviations of one rounding. It multiplies a bound that is several times the typical norm.
ROUNDING_SPREAD = 0.85
# A point's drift lies anywhere within its worst case. Half as much again is 3.5 standard deviations of their sum.
DRIFT_SPREAD = 1.5
INFINITY = math.inf

# The rows of an output plane's table, after TOTALS and FRACTIONS.
NORMS, MARGINS, OUTPUT_ROWS = ENERGIES, 3, 4
# Places among the constants, and in the summary of a group.
UNDERFLOW, NOISE, DRIFT, ROUNDABLE = range(4)
WORST_SHORTFALL, ANY_WHOLE, SUMMARY_SIZE = range(3)


class Errors(Record):
    """A task calls `summarise` once, and `bound` for each output plane. It then asks `is_clear` of each square and
    vector of filters, and calls `screen` if the answer is no."""

    def __init__(
        self,
        design: Convolution,
        transform: Transform,
        window: Window,
        tile: Tile,
        images: int,
        tops: np.ndarray,
        lefts: np.ndarray,
    ) -> None:
        """For blocks of so many `images`, whose squares start at `tops` and `lefts`."""
        down, across, stack, dtype = transform.down, transform.across, design.stack, design.dtype
        self.sizes = sizes = Sizes(design, transform, window, images)
        self.filters, self.stride = round_up(design.problem.filters, design.lanes), down.stride
        self.tops, self.lefts = tops, lefts
        rows, columns = np.arange(down.side) * sizes.down[1], np.arange(across.side) * across.dilation
        self.places, self.outputs = np.add.outer(rows, columns).ravel() * self.stride, down.side * across.side

        self.input_weights = down.input_weights().astype(dtype)
        self.shares = np.outer(down.shares(), across.shares()).ravel().astype(dtype)

        additions, per_rounding = tile.kc + tile.chunks, ROUNDOFF / TOLERANCE
        underflow = np.finfo(dtype).tiny * transform.points * tile.k
        noise = ROUNDING_SPREAD * math.sqrt(additions + TRANSFORM_ROUNDINGS) * per_rounding
        drift = (DRIFT_SPREAD * additions + TRANSFORM_ROUNDINGS) * per_rounding
        roundable = 0.5 * per_rounding / np.finfo(dtype).epsneg
        self.constants = np.array([underflow, noise, drift, roundable], dtype)

        self.squares = round_up(len(self.tops) * len(self.lefts), design.lanes)
        self.depth, self.gap, self.next_image = stack.taps, stack.dilation, stack.stride
        self.summary_at, self.table = design.reserve(SUMMARY_SIZE), OUTPUT_ROWS * sizes.pixels
        self.energies_at = design.reserve(stack.window(images) * self.squares * design.lanes)
        self.tables_at = design.reserve(images * self.table)
        self.noises_at, self.margins_at = design.reserve(images * self.squares), design.reserve(images * self.squares)

        pointer = design.computed
        self.bounding = routine(type(self).bound, self, pointer, 0, 0, 0, 0, 0)
        self.screening = routine(type(self).screen, self, pointer, pointer, pointer, pointer, pointer, pointer)

    @compiled
    def summarise(self, filters: Pointer, scratch: Pointer) -> None:
        shortfall = whole = splat(scratch, 0.0)
        for f in starts(self.filters, lanes_of(scratch)):
            shortfall = max(shortfall, load(filters, SHORTFALLS * self.filters + f))
            whole = max(whole, load(filters, WHOLE * self.filters + f))
        summary = scratch + self.summary_at
        summary[WORST_SHORTFALL], summary[ANY_WHOLE] = max(shortfall), max(whole)

    @compiled
    def has_whole_filters(self, scratch: Pointer) -> int:
        return 1 if scratch[self.summary_at + ANY_WHOLE] != 0 else 0

    @compiled
    def energies_of(self, scratch: Pointer, plane: int) -> Pointer:
        """A vector for each square of an input plane: the energy of its transformed inputs, each times its gain."""
        return scratch + (self.energies_at + plane * self.squares * lanes_of(scratch))

    @compiled
    def bound(self, scratch: Pointer, image: int, rows: int, columns: int, high: int, wide: int) -> int:
        """Sums over the depth of the filter, for a block of `rows` x `columns` outputs in `high` x `wide` squares.

        A margin is the lower bound on T in units of the level, under the group's worst filter. It is minus
        infinity where `screen` must see the output in any case.
        """
        sizes, lanes, summary = self.sizes, lanes_of(scratch), scratch + self.summary_at
        source = scratch + (sizes.tables_at + image * self.next_image * sizes.table)
        table, depth = scratch + (self.tables_at + image * self.table), (self.depth, self.gap * sizes.table)
        last = self.square_at(self.tops[high - 1], self.lefts[wide - 1]) + self.places[self.outputs - 1]
        for row in range(last // sizes.columns + 1):
            # Squares at the edges reach past the outputs. What lies there passes for a window of zeros.
            end = columns * self.stride if row < rows * self.stride else 0
            for column in starts(last % sizes.columns + 1, lanes):
                at = row * sizes.columns + column
                total = sum_of(source + (TOTALS * sizes.pixels + at), depth)
                norm = sqrt(sum_of(source + (ENERGIES * sizes.pixels + at), depth))
                margin = total - norm * summary[WORST_SHORTFALL]
                margin = where(margin > 0, margin, -INFINITY)
                if self.has_whole_filters(scratch):
                    fractions = sum_of(source + (FRACTIONS * sizes.pixels + at), depth)
                    store(table, FRACTIONS * sizes.pixels + at, fractions)
                    margin = where(fractions == 0, -INFINITY, margin)
                store(table, TOTALS * sizes.pixels + at, first_lanes(end - column, total, splat(scratch, 0.0)))
                store(table, NORMS * sizes.pixels + at, norm)
                store(table, MARGINS * sizes.pixels + at, first_lanes(end - column, margin, splat(scratch, INFINITY)))
        self.bound_squares(scratch, image, high, wide)
        return 0

    @compiled
    def bound_squares(self, scratch: Pointer, image: int, high: int, wide: int) -> None:
        """Each one's least margin, and its noise under a filter whose peak is 1."""
        table, sizes, lanes = scratch + (self.tables_at + image * self.table), self.sizes, lanes_of(scratch)
        for i in range(high):
            for j in range(wide):
                square = table + (MARGINS * sizes.pixels + self.square_at(self.tops[i], self.lefts[j]))
                least = broadcast(square, 0)
                for output in range(1, self.outputs):
                    least = min(least, broadcast(square, self.places[output]))
                store(scratch, self.margins_at + image * self.squares + i * wide + j, least, 1)
        for first in starts(high * wide, lanes):
            energy = splat(scratch, 0.0)
            for tap in range(self.depth):
                energy += lane_sums(self.energies_of(scratch, image * self.next_image + tap * self.gap) + first * lanes)
            # Squares can underflow before they meet the gains, which add up to the number of filters at most.
            energy += self.constant(UNDERFLOW, scratch) * (self.filters * self.filters)
            noise = sqrt(energy) * self.constant(NOISE, scratch)
            store(scratch, self.noises_at + image * self.squares + first, noise)

    @compiled
    def square_at(self, top: int, left: int) -> int:
        """The place in a table of the square whose first output is there."""
        return (top * self.sizes.columns + left) * self.stride

    @compiled
    def noise(self, filters: Pointer, scratch: Pointer, image: int, square: int) -> Vector:
        peak = load(filters, LEVELS * self.filters) * load(filters, PEAKS * self.filters)
        return peak * broadcast(scratch, self.noises_at + image * self.squares + square)

    @compiled
    def is_clear(self, energy: Vector, noise: Vector, filters: Pointer, scratch: Pointer, image: int, at: int) -> bool:
        """Whether the worst T of square `at` covers its worst rounding, and no output must be zero or whole."""
        level = load(filters, LEVELS * self.filters)
        least = level * broadcast(scratch, self.margins_at + image * self.squares + at)
        drift = sqrt(energy + self.lost_energy(level, scratch)) * self.constant(DRIFT, scratch)
        is_covered = (drift - least <= 0) & (noise - least <= 0)
        return not any_lane(~is_covered)

    @compiled
    def screen(
        self, values: Pointer, wanted: Pointer, extras: Pointer, filters: Pointer, square: Pointer, scratch: Pointer
    ) -> int:
        """Mends those of a square's `values` that must be zero or whole. `extras` has its noise and the bias.

        `wanted` starts with the energy of each output's terms. It gets the T that each has yet to be shown to have,
        and the result is 1 unless all are 0.
        """
        lanes, zero, pixels = lanes_of(scratch), splat(scratch, 0.0), self.sizes.pixels
        level, shortfall, _, whole = load_each(filters, self.filters, 4)
        noise, bias = load(extras, 0), abs(load(extras, lanes))
        is_finite, has_whole_filters = not any_lane(level * 0 != 0), any_lane(whole != 0)
        underflow, drift = self.lost_energy(level, scratch), self.constant(DRIFT, scratch)
        doubts, per_drift = zero, 1 / drift
        for output in range(self.outputs):
            own, at = square + self.places[output], output * lanes
            value, energy, lacking = load(values, at), load(wanted, at) + underflow, zero
            least = level * (broadcast(own, TOTALS * pixels) - shortfall * broadcast(own, NORMS * pixels))
            shown, own_noise = max(least, abs(value)) + bias, noise * self.shares[output]
            is_covered = (energy - (shown * per_drift) * (shown * per_drift) <= 0) & (own_noise - shown <= 0)
            is_whole = has_whole_filters and own[FRACTIONS * pixels] == 0
            if own[TOTALS * pixels] == 0 and is_finite:
                store(values, at, zero)
            elif is_whole or any_lane(~is_covered):
                needed = larger(own_noise, sqrt(energy) * drift)
                lacking = where(is_covered, zero, needed - bias)
                if is_whole:
                    # The true sum is whole, so rounding finds it if the error is under a half.
                    is_near = needed < self.constant(ROUNDABLE, scratch)
                    store(values, at, where((whole != 0) & is_near, rint(value), value))
                    lacking = where(whole != 0, where(is_near, zero, INFINITY), lacking)
                doubts += abs(lacking)
            store(wanted, at, lacking)
        return 1 if any_lane(doubts != 0) else 0

    @compiled
    def lost_energy(self, level: Vector, like: Pointer) -> Vector:
        """What the squares of a filter's sums can lose to underflow. A filter of zeros has none to lose."""
        return min(level, self.constant(UNDERFLOW, like))

    @compiled
    def constant(self, place: int, like: Pointer) -> Vector:
        return broadcast(retyped(self.constants, like), place)


def larger(a: Vector, b: Vector) -> Vector:
    """A NaN in either stays, where `max` keeps only that of `b`."""
    return fma(a, 0.0, max(a, b))
