"""Transforms weights for Winograd: panel after panel, each point after point, each channels x NR.

A group ends with what `winograd_errors.py` must know of its weights, and with their address for `winograd_redo.py`.

    gain        of a channel: the usual size of its weights, relative to their filters. It is 0 only if they all are.
    level       of a filter: a low size for its weights, once each is divided by its channel's gain
    shortfall   the Euclidean norm of what those lack of the level, in units of the level
    peak        the largest norm of one channel's taps in one piece, in the same units
    whole       1 if its weights are whole numbers, and not all zero

The bounds hold for any gains and levels. Good ones make them tight.
"""

from typing import Any

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.gemm.macrokernel import Tile
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import address_of, integers_at, retyped
from perflab.backends.cpu.maths.primitives import rint, sqrt, where
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import (
    across_lanes,
    any_lane,
    broadcast,
    fma,
    lanes_of,
    load,
    splat,
    store,
    store_each,
)
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.winograd_transforms import Transform

CHANNELS_AT_ONCE = 16
# Of the mean size. A higher level suits dense inputs, and a lower one sparse inputs.
LEVEL = 0.3
# A shortfall is a difference of long sums, whose rounding must not make it too small.
SHORTFALL_ALLOWANCE = 1 + 2.0**-10

# The rows of the table of filters.
LEVELS, SHORTFALLS, PEAKS, WHOLE, FILTER_ROWS = range(5)
# A group's header starts with an address, which takes up to two elements.
LIVE_WEIGHTS = 2


class PackedWeights(np.ndarray):
    """It holds the address of its `source`, and so keeps that alive."""

    source: np.ndarray


class WinogradPacker(Packer):
    def __init__(self, design: Convolution, transform: Transform, tile: Tile) -> None:
        """`read` copies (taps, filters, channels) into scratch, where the filters are contiguous."""
        problem, nr = design.problem, tile.nr
        self.down, self.across = transform.down, transform.across
        self.channels, taps = tile.k, self.down.taps * self.across.taps
        # All the points are written at once. A power of two apart, they would compete for one set of the cache.
        self.rows = self.channels | 1
        super().__init__(design, problem.groups, problem.filters, self.rows * transform.points, nr)
        self.key = self.key, self.down.points, self.across.points
        self._filter_shape = design.channels, design.stack.taps, *problem.filter_size
        self.is_cut = self._filter_shape[1:] != (1, self.down.taps, self.across.taps)
        if design.weight_layout == "channels_first" and not self.is_cut:
            reads, writes = (1, taps * self.channels, taps), (nr, 1, taps * nr)
        else:
            reads, writes = (self.channels, taps * self.channels, 1), (CHANNELS_AT_ONCE * nr, 1, nr)
        extents = taps, min(nr, self.n), min(CHANNELS_AT_ONCE, self.channels)
        self.read = Box(extents, reads, writes, (design.stored, design.computed))
        self.halfway_at = taps * CHANNELS_AT_ONCE * nr
        self.tallies_at = self.halfway_at + transform.points * design.lanes
        self.scratch = self.tallies_at + 2 * nr

        self.given_channels, self.given_size = design.channels, problem.depth
        self.given_taps = self.given_size // self.given_channels
        is_channels_first = design.weight_layout == "channels_first"
        self.given_steps = (self.given_taps, 1) if is_channels_first else (1, self.given_channels)
        self.filter_row, self.header_at = round_up(self.n, design.lanes), self.group_size
        self.gains_at = self.header_at + CACHE_LINE
        self.filters_at = self.gains_at + transform.pixel
        self.group_size = round_up(self.filters_at + FILTER_ROWS * self.filter_row, CACHE_LINE)
        self.smallest = np.array([np.finfo(design.dtype).tiny], design.dtype)

    @compiled
    def find_gains(self, weight: Pointer, packed: Pointer, sums: Pointer, group: int) -> int:
        """And each filter's level, and whether it is whole. Every filter counts alike in a gain, whatever its scale."""
        lanes, size, (channel_step, tap_step) = lanes_of(packed), self.given_size, self.given_steps
        weight += group * self.n * size
        packed += group * self.group_size
        header, gains, table = packed + self.header_at, packed + self.gains_at, packed + self.filters_at
        clear(header, self.group_size - self.header_at)
        integers_at(address_of(header))[0] = address_of(weight)
        clear(sums, size)
        for f in range(self.n):
            total = total_size(weight + f * size, size)
            if any_lane(total != 0):
                total = max(self.least_normal(sums), total)
                scale = 1 / total
                for i in range(0, size, lanes):
                    store(sums, i, fma(abs(load(weight, f * size + i, size - i)), scale, load(sums, i)))
                store(table, LEVELS * self.filter_row + f, total * LEVEL / (self.n * self.given_taps), 1)
                table[WHOLE * self.filter_row + f] = 1.0 if is_whole(weight + f * size, size) else 0.0
        live = 0
        for c in range(self.given_channels):
            for tap in range(self.given_taps):
                gains[c] += sums[c * channel_step + tap * tap_step]
            if gains[c] != 0:
                live += 1
        header[LIVE_WEIGHTS] = live * self.given_taps
        return 0

    @compiled
    def pack_panel(self, weight: Pointer, packed: Pointer, scratch: Pointer, index: int) -> int:
        down, across, lanes, halfway = self.down, self.across, lanes_of(packed), scratch + self.halfway_at
        group, first, (tap, _, channel) = index // self.panels, index % self.panels * self.nr, self.read.writes
        filters, line = min(self.nr, self.n - first), across.taps * lanes
        width = round_up(filters, lanes)
        weight += (group * self.n + first) * self.read.reads[1]
        packed += group * self.group_size
        header, gains, table = packed + self.header_at, packed + self.gains_at, packed + (self.filters_at + first)
        packed += first * self.k
        point, tallies = self.rows * width, scratch + self.tallies_at
        clear(scratch, self.tallies_at + 2 * self.nr)
        for start in range(0, self.channels, CHANNELS_AT_ONCE):
            channels = min(CHANNELS_AT_ONCE, self.channels - start)
            self.read.copy(weight + start * self.read.reads[2], scratch, (down.taps * across.taps, filters, channels))
            for c in range(channels):
                gain = broadcast(gains, (start + c) % self.given_channels)
                for f in range(0, width, lanes):
                    own, target = scratch + (c * channel + f), packed + ((start + c) * width + f)
                    self.add_channel(own, tap, gain * load(table, LEVELS * self.filter_row + f), tallies + f)
                    for j in range(across.taps):
                        store_each(halfway + j * lanes, line, down.weights(own + j * tap, across.taps * tap))
                    for i in range(down.points):
                        store_each(target + i * across.points * point, point, across.weights(halfway + i * line, lanes))
        for f in range(0, width, lanes):
            self.finish_filters(header, tallies + f, table + f)
        return 0

    @compiled
    def add_channel(self, taps: Pointer, step: int, level: Vector, tallies: Pointer) -> None:
        """A weight of size s under 1, in units of the `level`, lacks 1 - s. The square of that is 1 - s * (2 - s).

        The first of the `tallies` sums the second part, to which the zeros that fill a piece add nothing. The other
        is the square of the peak.
        """
        scale = 1 / max(self.least_normal(taps), level)
        covered = energy = splat(taps, 0.0)
        for tap in range(self.down.taps * self.across.taps):
            size = abs(load(taps, tap * step)) * scale
            capped = min(size, splat(taps, 1.0))
            covered, energy = fma(capped, 2 - capped, covered), fma(size, size, energy)
        store_each(tallies, self.nr, (load(tallies, 0) + covered, max(load(tallies, self.nr), energy)))

    @compiled
    def finish_filters(self, header: Pointer, tallies: Pointer, table: Pointer) -> None:
        """A filter of zeros gives zeros, so it has no shortfall to make up for."""
        lacking = broadcast(header, LIVE_WEIGHTS) * SHORTFALL_ALLOWANCE - load(tallies, 0)
        is_zero = load(table, LEVELS * self.filter_row) == 0
        store(table, SHORTFALLS * self.filter_row, where(is_zero, 0.0, sqrt(lacking)))
        store(table, PEAKS * self.filter_row, sqrt(load(tallies, self.nr)))

    @compiled
    def least_normal(self, like: Pointer) -> Vector:
        return broadcast(retyped(self.smallest, like), 0)

    def link(self) -> Any:
        design = self._design
        pointers = design.stored, design.computed, design.computed
        sums_bytes = round_up(self.given_size, design.lanes) * design.dtype.itemsize
        self._gains_job = Job(type(self).find_gains, pointers, self, self.groups, self._threads(), sums_bytes)
        return super().link() + self._gains_job.routines[:1]

    def pack(self, b: np.ndarray) -> np.ndarray:
        packed = self._allocate().view(PackedWeights)
        packed.source = b
        self._gains_job.run(b, packed)
        self._job.run(self._in_pieces(b) if self.is_cut else b, packed)
        return packed

    def _in_pieces(self, weight: np.ndarray) -> np.ndarray:
        """Each plane and piece of the filter as a run of further channels."""
        down, across, weight = self.down, self.across, weight.reshape(-1, *self._filter_shape)
        filters, channels, planes = weight.shape[:3]
        pieces = np.zeros((filters, down.taps, across.taps, planes, down.pieces, across.pieces, channels), weight.dtype)
        for i, j in np.ndindex(down.pieces, across.pieces):
            part = weight[..., i * down.taps :, j * across.taps :][..., : down.taps, : across.taps]
            pieces[:, : part.shape[3], : part.shape[4], :, i, j] = part.transpose(0, 3, 4, 2, 1)
        return pieces


def total_size(weights: Pointer, length: int) -> Vector:
    """The sum of their magnitudes, in every lane."""
    lanes, even, odd = lanes_of(weights), splat(weights, 0.0), splat(weights, 0.0)
    for i in range(0, length, 2 * lanes):
        even += abs(load(weights, i, length - i))
        odd += abs(load(weights, i + lanes, length - i - lanes))
    return across_lanes(even + odd)


def is_whole(weights: Pointer, length: int) -> bool:
    for i in starts(length, lanes_of(weights)):
        if any_lane(load(weights, i, length - i) != rint(load(weights, i, length - i))):
            return False
    return True
