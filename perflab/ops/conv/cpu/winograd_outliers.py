"""Finds the squares that an outlier would spoil.

Every input of a square takes part in every one of its outputs, and is meant to cancel where the filter does not reach.
Rounding leaves about a millionth of it behind, and of a no-data fill value that is more than the true result. So an
input's size is taken as its magnitude times its channel's gain, the largest weight on that channel. A square is spoilt
if the largest size in it is over MAX_CONTRAST times the largest in the window of one of its outputs. The verdict comes
from one square alone, so it does not depend on the blocks or on the thread count.
"""

from collections.abc import Iterable
from itertools import product

import numpy as np

from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.records import Record, compiled
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import any_lane, lanes_of, load, splat
from perflab.core.layout import Shape
from perflab.ops.conv.cpu.winograd_transforms import Axis

# An input 1e5 times the usual size is still past this where a window holds a value of four deviations.
MAX_CONTRAST = 4096.0


def largest_of(column: Pointer, step: int, length: int) -> Vector:
    largest = abs(load(column, 0))
    for i in range(1, length):
        largest = max(largest, abs(load(column, i * step)))
    return largest


class Pixels(Record):
    """The offsets in the window of each pair of a row and a column."""

    def __init__(self, steps: Shape, *axes: Iterable[int]) -> None:
        self.at = np.array([row * steps[0] + column * steps[1] for row, column in product(*axes)], np.int64)
        self.length = len(self.at)


class Outliers(Record):
    def __init__(self, down: Axis, across: Axis, steps: Shape, channels: int) -> None:
        self.down, self.across, self.steps, self.channels = down, across, steps, channels
        self.taps = Pixels(steps, range(down.length), range(across.length))
        # The window of each of a square's outputs holds one of the probes.
        axes = ([min(n + a.length, a.side) - 1 for n in range(0, a.side, a.length)] for a in (down, across))
        self.probes = Pixels((steps[0] * down.stride, steps[1] * across.stride), *axes)

    @compiled
    def spoil(self, square: Pointer, gains: Pointer, peak: float, rows: int, columns: int) -> bool:
        """`peak` is the largest size in the square. The block has so many `rows` and `columns` left from its origin."""
        floor, ordinary, down, across = peak / MAX_CONTRAST, True, self.down, self.across
        # Ordinary input is settled by a look at the first vector of each probe.
        for probe in range(self.probes.length):
            ordinary &= any_lane(abs(load(square, self.probes.at[probe])) * load(gains, 0) >= floor)
        for i in range(0 if ordinary else min(-(-rows // down.dilation), down.side)):
            for j in range(min(-(-columns // across.dilation), across.side)):
                if self.drown(square + (i * self.steps[0] + j * self.steps[1]) * down.stride, gains, floor):
                    return True
        return False

    @compiled
    def drown(self, window: Pointer, gains: Pointer, floor: float) -> bool:
        """Whether all sizes in an output's window are under `floor`. A window of zeros, having no size, counts as 1."""
        largest = splat(window, 0.0)
        for tap in range(self.taps.length):
            for c in starts(self.channels, lanes_of(window)):
                largest = max(largest, abs(load(window, self.taps.at[tap] + c)) * load(gains, c))
            if any_lane(largest >= floor):
                return False
        return floor > 1 or any_lane(largest > 0)
