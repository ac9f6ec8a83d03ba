"""Measures the inputs in each output's window, for the lower bound on its terms in `winograd_errors.py`.

An input's size is |x| times its channel's gain. A table has three rows, each with an entry for every pixel of a block's
window: the total of the sizes, the sum of their squares, and a number that is 0 if the inputs are all whole. Summing
the entries under the filter moves an output's figures to the first pixel of its window.
"""

import numpy as np

from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.maths.primitives import rint
from perflab.backends.cpu.records import Record, compiled, routine
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import broadcast, fma, lane_sums, lanes_of, load, load_each, splat, store, store_each
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.operands import Window
from perflab.ops.conv.cpu.winograd_transforms import Transform

# The most lanes that a vector has. The last such run of pixels reads past the window's end.
PIXELS_AT_ONCE = 16
TOTALS, ENERGIES, FRACTIONS, ROWS = range(4)


class Sizes(Record):
    """Each input plane has a table, whose rows are `pixels` long."""

    def __init__(self, design: Convolution, transform: Transform, window: Window, images: int) -> None:
        down, across = transform.down, transform.across
        rows, self.columns, _ = window.box.extents
        self.pixel, self.pixels = transform.pixel, round_up(rows * self.columns + design.lanes, PIXELS_AT_ONCE)
        self.down = down.length, down.dilation * self.columns
        self.across = across.length, across.dilation
        self.underflow = np.array([np.finfo(design.dtype).tiny * self.pixel], design.dtype)
        self.partial_sums_at = design.reserve(2 * PIXELS_AT_ONCE * design.lanes)
        self.table = ROWS * self.pixels
        self.tables_at = design.reserve(design.stack.window(images) * self.table)
        self.measuring = routine(type(self).measure, self, design.computed, design.computed, 0, 0, 0)

    @compiled
    def measure(self, scratch: Pointer, gains: Pointer, plane: int, rows: int, wants_fractions: int) -> int:
        """The plane that is in the window, which has so many `rows`."""
        table, sums = scratch + (self.tables_at + plane * self.table), scratch + self.partial_sums_at
        length = rows * self.columns
        for first in range(0, length, PIXELS_AT_ONCE):
            self.measure_pixels(scratch + first * self.pixel, gains, table + first, sums)
            if wants_fractions:
                self.find_fractions(scratch + first * self.pixel, table + first, sums)
        for row in range(ROWS if wants_fractions else FRACTIONS):
            remaining = sum_taps(table + row * self.pixels, length, self.down)
            sum_taps(table + row * self.pixels, remaining, self.across)
        return 0

    @compiled
    def measure_pixels(self, x: Pointer, gains: Pointer, table: Pointer, totals: Pointer) -> None:
        """`totals` is scratch, for sums that keep their lanes apart."""
        lanes = lanes_of(x)
        energies = totals + PIXELS_AT_ONCE * lanes
        for first in range(0, PIXELS_AT_ONCE, 4):
            total_0 = total_1 = total_2 = total_3 = energy_0 = energy_1 = energy_2 = energy_3 = splat(x, 0.0)
            for c in starts(self.pixel, lanes):
                gain = load(gains, c)
                x_0, x_1, x_2, x_3 = load_each(x + (first * self.pixel + c), self.pixel, 4)
                total_0, energy_0 = with_size(total_0, energy_0, x_0 * gain)
                total_1, energy_1 = with_size(total_1, energy_1, x_1 * gain)
                total_2, energy_2 = with_size(total_2, energy_2, x_2 * gain)
                total_3, energy_3 = with_size(total_3, energy_3, x_3 * gain)
            store_each(totals + first * lanes, lanes, (total_0, total_1, total_2, total_3))
            store_each(energies + first * lanes, lanes, (energy_0, energy_1, energy_2, energy_3))
        for first in starts(PIXELS_AT_ONCE, lanes):
            total = lane_sums(totals + first * lanes)
            # Squares can underflow where the sizes themselves do not.
            lost = min(total, broadcast(retyped(self.underflow, x), 0))
            store(table, TOTALS * self.pixels + first, total)
            store(table, ENERGIES * self.pixels + first, lane_sums(energies + first * lanes) + lost)

    @compiled
    def find_fractions(self, x: Pointer, table: Pointer, sums: Pointer) -> None:
        lanes = lanes_of(x)
        for pixel in range(PIXELS_AT_ONCE):
            fractions = splat(x, 0.0)
            for c in starts(self.pixel, lanes):
                value = load(x, pixel * self.pixel + c)
                fractions += abs(value - rint(value))
            store(sums, pixel * lanes, fractions)
        for first in starts(PIXELS_AT_ONCE, lanes):
            store(table, FRACTIONS * self.pixels + first, lane_sums(sums + first * lanes))


def with_size(total: Vector, energy: Vector, value: Vector) -> tuple[Vector, Vector]:
    return total + abs(value), fma(value, value, energy)


def sum_of(entries: Pointer, taps: tuple[int, int]) -> Vector:
    """`taps` is their number and their step."""
    count, step = taps
    total = load(entries, 0)
    for tap in range(1, count):
        total += load(entries, tap * step)
    return total


def sum_taps(entries: Pointer, length: int, taps: tuple[int, int]) -> int:
    """In place. Gives how many of the entries have all their taps."""
    count, step = taps
    length -= (count - 1) * step
    for first in starts(length, lanes_of(entries)):
        store(entries, first, sum_of(entries + first, taps))
    return length
