"""Transforms weights for Winograd: panel after panel, each point after point, each channels x NR.

A group ends with its gains: for each panel, the largest weight on each channel.
"""

from typing import Any

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, splat, store_each
from perflab.core.layout import round_up
from perflab.ops.conv.cpu.winograd_outliers import largest_of

CHANNELS_AT_ONCE = 16


class WinogradPacker(Packer):
    def __init__(self, design: Any) -> None:
        """`read` copies (taps, filters, channels) into scratch, where the filters are contiguous."""
        problem, self.down, self.across, nr = design.problem, design.down, design.across, design.gemm.nr
        self.channels, taps = design.gemm.k, self.down.taps * self.across.taps
        super().__init__(design, problem.groups, problem.filters, self.channels * design.points, nr)
        self.key, self.gains_at = (self.key, self.down.points, self.across.points), self.group_size
        self.group_size += round_up(self.panels * self.channels, CACHE_LINE)
        self._filter_shape = design.channels, design.stack.taps, *problem.filter_size
        self.is_cut = self._filter_shape[1:] != (1, self.down.taps, self.across.taps)
        if design.weight_layout == "channels_first" and not self.is_cut:
            reads, writes = (1, taps * self.channels, taps), (nr, 1, taps * nr)
        else:
            reads, writes = (self.channels, taps * self.channels, 1), (CHANNELS_AT_ONCE * nr, 1, nr)
        extents = taps, min(nr, self.n), min(CHANNELS_AT_ONCE, self.channels)
        self.read = Box(extents, reads, writes, (design.stored, design.computed))
        self.halfway_at = taps * CHANNELS_AT_ONCE * nr
        self.scratch = self.halfway_at + design.points * design.lanes

    @compiled
    def pack_panel(self, weight: Pointer, packed: Pointer, scratch: Pointer, index: int) -> int:
        down, across, lanes, halfway = self.down, self.across, lanes_of(packed), scratch + self.halfway_at
        group, panel, (tap, _, channel) = index // self.panels, index % self.panels, self.read.writes
        filters, line = min(self.nr, self.n - panel * self.nr), across.taps * lanes
        width = round_up(filters, lanes)
        weight += (group * self.n + panel * self.nr) * self.read.reads[1]
        gains = packed + (group * self.group_size + self.gains_at + panel * self.channels)
        packed += group * self.group_size + panel * self.nr * self.k
        point = self.channels * width
        clear(scratch, self.halfway_at)
        for start in range(0, self.channels, CHANNELS_AT_ONCE):
            channels = min(CHANNELS_AT_ONCE, self.channels - start)
            self.read.copy(weight + start * self.read.reads[2], scratch, (down.taps * across.taps, filters, channels))
            for c in range(channels):
                gain = splat(packed, 0.0)
                for f in range(0, width, lanes):
                    own, target = scratch + (c * channel + f), packed + ((start + c) * width + f)
                    for j in range(across.taps):
                        gain = max(gain, largest_of(own + j * tap, across.taps * tap, down.taps))
                        store_each(halfway + j * lanes, line, down.weights(own + j * tap, across.taps * tap))
                    for i in range(down.points):
                        store_each(target + i * across.points * point, point, across.weights(halfway + i * line, lanes))
                gains[start + c] = max(gain)
        return 0

    def pack(self, b: np.ndarray) -> np.ndarray:
        return super().pack(self._in_pieces(b) if self.is_cut else b)

    def _in_pieces(self, weight: np.ndarray) -> np.ndarray:
        """Each plane and piece of the filter as a run of further channels."""
        down, across, weight = self.down, self.across, weight.reshape(-1, *self._filter_shape)
        filters, channels, planes = weight.shape[:3]
        pieces = np.zeros((filters, down.taps, across.taps, planes, down.pieces, across.pieces, channels), weight.dtype)
        for i, j in np.ndindex(down.pieces, across.pieces):
            part = weight[..., i * down.taps :, j * across.taps :][..., : down.taps, : across.taps]
            pieces[:, : part.shape[3], : part.shape[4], :, i, j] = part.transpose(0, 3, 4, 2, 1)
        return pieces
