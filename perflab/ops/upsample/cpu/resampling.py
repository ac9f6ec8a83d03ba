"""What every resampling kernel shares. A task makes a strip: some rows of a run of planes of the result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.design import Design, Rejected
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer, PointerType
from perflab.core.kernel import Executable
from perflab.core.layout import Shape, ceil_divide
from perflab.core.target import Target
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.cpu.lines import Pairs, Picks, Runs, WrappingRuns
from perflab.ops.upsample.splines import Taps
from perflab.ops.upsample.volumes import Resampled, Volumes

# The counts of rows and of planes that are worth trying.
STRIP_SIZES = 1, 2, 4, 8, 16, 32, 64, 128
# Types that move the bits of any element, by its size. The wider two share their copy routines with the blends.
_CARRIERS: dict[int, np.dtype] = {
    1: np.dtype(np.uint8),
    2: np.dtype(np.uint16),
    4: np.dtype(np.float32),
    8: np.dtype(np.float64),
}


class Strip(NamedTuple):
    """`source` is the offset of its volume, and `out` that of its first row in the volume's first plane."""

    source: int
    out: int
    planes: range
    top: int
    rows: int


class Strips(NamedTuple):
    """The result, of `shape`, as so many `tasks`. `source` and `out` are the strides of the two arrays.

    A strip has at most so many `planes` and `rows`. An image has `counts` volumes, runs of planes, and runs of rows.
    """

    shape: Shape
    source: Shape
    out: Shape
    planes: int
    rows: int
    counts: Shape
    tasks: int
    threads: int

    @compiled
    def locate(self, index: int) -> Strip:
        volumes, runs, strips = self.counts
        rest, top = index // strips, index % strips * self.rows
        rest, plane = rest // runs, rest % runs * self.planes
        image, channel = rest // volumes, rest % volumes
        source = image * self.source[0] + channel * self.source[1]
        out = image * self.out[0] + channel * self.out[1] + top * self.out[3]
        planes = range(plane, min(plane + self.planes, self.shape[2]))
        return Strip(source, out, planes, top, min(self.rows, self.shape[3] - top))


class Tables(NamedTuple):
    """One of the kinds in `lines.py`, for each axis."""

    depth: Any
    height: Any
    width: Any


class Margin(NamedTuple):
    """Outputs before `starts` or from `stops` on, along any axis, are the `constant`."""

    is_there: bool
    starts: Shape
    stops: Shape
    constant: Pointer

    @compiled
    def fill(self, out: Pointer, strips: Strips, strip: Strip, channels: int) -> None:
        width = strips.shape[4]
        for d in strip.planes:
            for h in range(strip.top, strip.top + strip.rows):
                line = out + (strip.out + d * strips.out[2] + (h - strip.top) * strips.out[3])
                is_sampled = self.starts[0] <= d < self.stops[0] and self.starts[1] <= h < self.stops[1]
                start, stop = (self.starts[2], self.stops[2]) if is_sampled else (width, width)
                for n in range(start + width - stop):
                    w = n if n < start else n - start + stop
                    for channel in range(channels):
                        line[w * strips.out[4] + channel * strips.out[1]] = self.constant[0]


class Resampling(Design):
    """A kernel's `plan` assigns the `strips`, from `cut`. `stored` points into the source, and `written` the result.

    A kernel that `gathers` takes any number of taps. The others take two adjacent ones, or one.
    """

    problem: Resampled
    volumes: Volumes
    written: PointerType
    strips: Strips
    # From `build`.
    tables: Tables
    margin: Margin

    gathers = False

    def __init__(self, problem: Resampled, target: Target, strides: Sequence[Any], chosen: Mapping[str, int]) -> None:
        volumes = problem.volumes
        super().__init__(problem, target, volumes.lifted(*strides), chosen)
        self.volumes = volumes
        if volumes.copies:
            self.dtype = source = result = _CARRIERS[volumes.dtype.itemsize]
        else:
            source = np.dtype(np.uint8) if volumes.dtype.kind == "b" else volumes.dtype
            self.dtype, result = volumes.arithmetic, volumes.result_dtype
        # A strip is transposed in squares of this side, which must fit the registers however small an element is.
        self.lanes = target.lanes(_CARRIERS[max(self.dtype.itemsize, 4)])
        self.stored, self.computed, self.written = (PointerType(t, self.lanes) for t in (source, self.dtype, result))

    def check_taps(self) -> None:
        if self.gathers and self.volumes.copies:
            raise Rejected("does arithmetic, and each output here is a copy")
        if not (self.gathers or self.volumes.has_neighbours):
            raise Rejected("takes two adjacent inputs, and a cubic or this edge mode needs others")

    def cut(self, channels: int, planes: int, rows: int, threads: int) -> Strips:
        """A task takes one channel, or all of them."""
        shape = self.volumes.output_shape
        source, out = self.strides
        counts = shape[1] // channels, ceil_divide(shape[2], planes), ceil_divide(shape[3], rows)
        return Strips(shape, source, out, planes, rows, counts, shape[0] * math.prod(counts), threads)

    def taps_along(self, axis: Axis) -> Taps:
        return axis.contributors if self.volumes.backward else axis.taps

    def table_of(self, axis: Axis) -> Pairs | Picks | Runs:
        if self.gathers:
            taps = self.taps_along(axis)
            weight, bias = taps.weight.astype(self.dtype), taps.bias(self.volumes.cval).astype(self.dtype)
            # One kind for all axes keeps the tasks to compile few.
            wraps = any(each.mode == "grid-wrap" for each in self.volumes.axes)
            return (WrappingRuns if wraps else Runs)(taps.first, taps.start, weight, bias, axis.inputs)
        if self.volumes.order == 0:
            nearest = axis.positions().astype(np.int64)
            return Picks(nearest, nearest)
        return Pairs(*axis.neighbours(self.dtype))

    def build(self) -> Executable:
        volumes, insides = self.volumes, [axis.inside() for axis in self.volumes.axes]
        self.tables = Tables(*map(self.table_of, volumes.axes))
        self.margin = Margin(
            is_there=volumes.has_margin,
            starts=tuple(inside.start for inside in insides),
            stops=tuple(inside.stop for inside in insides),
            constant=volumes.constant().view(self.written.element),
        )
        job = self.job((self.stored, self.written, self.computed), self.strips.tasks, self.strips.threads)
        return Executable(job.run, job.routines)
