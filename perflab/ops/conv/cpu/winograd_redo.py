"""The direct sum, for the outputs of a Winograd square that `winograd_errors.py` could not vouch for.

It adds up an output's terms and their sizes together. As soon as the sizes are enough to excuse Winograd's rounding it
stops, and Winograd's value stands. On a trained network that is after a few terms. If they never are, the sum is done.

Most calls need none of this, so the weights are not packed for it. A task packs those that it reaches.
"""

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import address_of, integers_at
from perflab.backends.cpu.records import Record, compiled, routine
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import any_lane, broadcast, lanes_of, load, splat, store
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.operands import Window
from perflab.ops.conv.cpu.winograd_transforms import Transform


class Redo(Record):
    """Its inputs are the windows of all of a block's planes, one after another.

    Each vector of a panel's filters has a strip in scratch. That starts with the number of channels packed so far, and
    goes on with a run of `lanes` channels for each tap in turn.
    """

    def __init__(self, design: Convolution, transform: Transform, window: Window, nr: int) -> None:
        down, across, stack, lanes = transform.down, transform.across, design.stack, design.lanes
        row, column, _ = window.strides
        rows, columns = row * down.dilation, column * across.dilation
        self.taps = _offsets((stack.taps, stack.dilation * window.size), (down.length, rows), (across.length, columns))
        self.windows = _offsets((down.side, rows * down.stride), (across.side, columns * across.stride))
        self.tap_count, self.outputs, self.channels = len(self.taps), len(self.windows), design.channels

        self.filter_size = self.tap_count * self.channels
        tap, channel = (1, self.tap_count) if design.weight_layout == "channels_first" else (self.channels, 1)
        extents, pointers = (self.tap_count, lanes, lanes), (design.stored, design.computed)
        self.read = Box(extents, (tap, self.filter_size, channel), (lanes * lanes, 1, lanes), pointers)
        self.itemsize = design.problem.dtype.itemsize
        self.strip = (1 + self.tap_count * transform.pixel) * lanes
        self.strips_at = design.reserve(nr // lanes * self.strip)
        self.redoing = routine(type(self).redo, self, *[design.computed] * 5, 0, 0)

    @compiled
    def strip_of(self, scratch: Pointer, first: int) -> Pointer:
        """For the vector that starts at a panel's `first` filter."""
        return scratch + (self.strips_at + first // lanes_of(scratch) * self.strip)

    @compiled
    def start_panel(self, scratch: Pointer, filters: int) -> None:
        for first in starts(filters, lanes_of(scratch)):
            integers_at(address_of(self.strip_of(scratch, first)))[0] = 0

    @compiled
    def redo(
        self,
        values: Pointer,
        wanted: Pointer,
        square: Pointer,
        strip: Pointer,
        levels: Pointer,
        weight: int,
        count: int,
    ) -> int:
        """For `count` filters, whose weights as they were given start at the address `weight`."""
        lanes = lanes_of(values)
        # A run of zeros adds nothing, unless a weight is a NaN or an infinity.
        skips_zeros = not any_lane(load(levels, 0) * 0 != 0)
        for output in range(self.outputs):
            lacking, total = load(wanted, output * lanes), splat(values, 0.0)
            window, first = square + self.windows[output], 0
            while first < self.channels and is_lacking(lacking):
                weights, subtotal = self.packed(strip, weight, count, first), splat(values, 0.0)
                for tap in range(self.tap_count):
                    x = window + (self.taps[tap] + first)
                    if any_lane(load(x, 0) != 0) or not skips_zeros:
                        terms, sizes = sum_of_run(x, weights + tap * lanes * lanes)
                        subtotal, lacking = subtotal + terms, lacking - sizes
                        if not is_lacking(lacking):
                            break
                total += subtotal
                first += lanes
            if is_lacking(lacking):
                store(values, output * lanes, total)
        return 0

    @compiled
    def packed(self, strip: Pointer, weight: int, count: int, first: int) -> Pointer:
        """The weights of the run of channels that starts at `first`."""
        lanes, done = lanes_of(strip), integers_at(address_of(strip))
        run = strip + (1 + first * self.tap_count) * lanes
        if done[0] <= first:
            channels = min(lanes, self.channels - first)
            if min(count, channels) < lanes:
                clear(run, self.tap_count * lanes * lanes)
            self.read.copy(weight + first * self.read.reads[2] * self.itemsize, run, (self.tap_count, count, channels))
            done[0] = first + lanes
        return run


def is_lacking(lacking: Vector) -> bool:
    """A NaN is never made up for."""
    return any_lane(~(lacking <= 0))


def sum_of_run(x: Pointer, weights: Pointer) -> tuple[Vector, Vector]:
    """The sum of one tap's terms over a run of channels, and the sum of their sizes."""
    terms = sizes = splat(x, 0.0)
    for c in range(lanes_of(x)):
        term = broadcast(x, c) * load(weights, c * lanes_of(x))
        terms, sizes = terms + term, sizes + abs(term)
    return terms, sizes


def _offsets(*axes: tuple[int, int]) -> np.ndarray:
    """Of each element of a grid, whose axes are given by their length and their step."""
    lengths, steps = zip(*axes, strict=True)
    return np.array(steps, np.int64) @ np.indices(lengths).reshape(len(axes), -1)
