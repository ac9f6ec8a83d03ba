"""Resampling as three passes, one for each axis.

Doubling then costs 1 + 1/2 + 1/4 two-tap blends for each output in place of seven, and every blend is a whole vector.
What is left is the traffic of the larger volume: 4.5 bytes for each output in float32. A strip's rows take half of L1,
so they stay in the cache between the passes, and scratch does not grow with the depth.

With one or two taps the width comes first, where a growing volume is smallest, and two resized planes are kept. With
any number of taps the depth comes first, and nothing is kept. That serves the backward pass, and cubic splines.
"""

import math

from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Kernel
from perflab.ops.upsample.cpu.passes import Separable, resize_doubled
from perflab.ops.upsample.cpu.resampling import Strip

# Longer float32 sums could round by more than the promised 2e-5.
MAX_CONTRIBUTORS = 256
# Input lines that a run of outputs reads beyond its own span: one on each side, and one for rounding.
OVERLAP = 3
# Beside so many rows of the result, a pass along the width costs little even if its lanes are mostly empty.
ENOUGH_ROWS = 128
# A scan's planes often lie a power of two apart, and a cache holds only so many lines of that kind. So a long sum along
# the depth takes a few planes at a time, over a run of elements whose sums stay in L1.
PLANES_AT_ONCE, RUN = 8, 2048


class Forward(Separable):
    def fewest_rows(self, is_transposed: bool) -> float:
        overlap = 0 if self.volumes.axes[1].is_kept else OVERLAP
        source_rows = self.lanes - overlap if is_transposed else overlap + 1
        return min(source_rows / self.source_per_row, ENOUGH_ROWS)

    def planes_read(self) -> float:
        depth, planes = self.volumes.axes[0], self.strips.shape[2] / self.strips.counts[1]
        if depth.is_kept:
            return planes
        return min(math.ceil((planes - 1) * abs(depth.step)) + OVERLAP, depth.inputs, depth.most_taps * planes)

    @compiled
    def resize_plane(self, source: Pointer, target: Pointer, scratch: Pointer, strip: Strip) -> None:
        """A strip of one input plane, along the width and then the height."""
        lines, (first, source_rows) = self.lines, self.rows_of(strip)
        widened = target if lines.keeps_height else scratch + 2 * lines.area
        self.along_width(source + first * self.strips.source[3], widened, scratch, source_rows)
        if not lines.keeps_height:
            rows = widened + -first * lines.row
            for h in range(strip.rows):
                self.tables.height.make_line(rows, lines.row, strip.top + h, target + h * lines.row, lines.row)

    @compiled
    def area_of(self, plane: int, scratch: Pointer) -> Pointer:
        """An output lies between adjacent planes, so even ones are kept in one area and odd ones in another."""
        return scratch + (plane & 1) * self.lines.area

    @compiled
    def hold_planes(self, x: Pointer, scratch: Pointer, strip: Strip, d: int, held: tuple[int, int]) -> tuple[int, int]:
        """Resizes the input planes around output d, unless they are the even and the odd one that are `held`."""
        even, odd = held
        for plane in range(self.tables.depth.low[d], self.tables.depth.high[d] + 1):
            if plane != even and plane != odd:
                self.resize_plane(x + plane * self.strips.source[2], self.area_of(plane, scratch), scratch, strip)
                even, odd = (even, plane) if plane & 1 else (plane, odd)
        return even, odd

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip, lines, depth = self.strips, self.strips.locate(index), self.lines, self.tables.depth
        x += strip.source
        staged = scratch if lines.keeps_depth else scratch + 2 * lines.area
        held = -1, -1
        for d in strip.planes:
            target = out + (strip.out + d * strips.out[2])
            finished = staged if lines.staging.is_needed else retyped(target, scratch)
            if lines.keeps_depth:
                self.resize_plane(x + d * strips.source[2], finished, scratch, strip)
            else:
                held = self.hold_planes(x, scratch, strip, d, held)
                low, high = self.area_of(depth.low[d], scratch), self.area_of(depth.high[d], scratch)
                depth.blend(low, high, d, finished, strip.rows * lines.row)
            if lines.staging.is_needed:
                lines.staging.copy(finished, target, (strip.rows, self.across.outputs, lines.channels), scratch)
        if self.margin.is_there:
            self.margin.fill(out, strips, strip, lines.channels)
        return 0


class Gather(Separable):
    gathers = True

    def check_taps(self) -> None:
        super().check_taps()
        axes = self.volumes.axes
        if self.volumes.backward and any(min(a.outputs, 2 / (a.step or 1e-9)) > MAX_CONTRIBUTORS for a in axes):
            raise Rejected(f"would sum more than {MAX_CONTRIBUTORS} terms along one axis")

    def least_operations(self) -> float:
        volumes = self.volumes
        taps = 0 if volumes.backward else sum(map(self.taps_per_line, volumes.axes))
        return taps * math.prod(volumes.output_shape) / self.lanes

    def fewest_rows(self, is_transposed: bool) -> float:
        depth, height, width = self.volumes.axes
        # A long sum waits on itself, unless a line has four vectors.
        for_lanes = (4 * self.lanes if width.radius else self.lanes) if is_transposed else 4
        return max(for_lanes, 0 if depth.is_kept else 4 * height.radius / self.source_per_row)

    def planes_read(self) -> float:
        return self.strips.shape[2] / self.strips.counts[1]

    @compiled
    def along_depth(self, source: Pointer, scratch: Pointer, d: int, rows: int) -> Pointer:
        """So many `rows` of output plane d, with no gaps. They are made in the first area, if anything is to do."""
        lines, depth, plane = self.lines, self.tables.depth, self.strips.source[2]
        extents, length = (rows, self.across.inputs, lines.channels), rows * lines.row
        _, taps = depth.taps_of(d)
        if lines.keeps_depth and not lines.staging.is_needed:
            return retyped(source + d * plane, scratch)
        if lines.keeps_depth:
            lines.staging.copy(source + d * plane, scratch, extents, scratch)
        elif lines.staging.is_needed and taps:
            staged, number = scratch + 2 * lines.area, depth.first[d]
            for k in range(taps):
                lines.staging.copy(source + number * plane, staged, extents, scratch)
                number = depth.add_lines(staged, 0, number, d, (k, k + 1), scratch, length)
        elif taps <= PLANES_AT_ONCE:
            depth.make_line(source, plane, d, scratch, length)
        else:
            for at in range(0, length, RUN):
                number, run = depth.first[d], min(length - at, RUN)
                for k in range(0, taps, PLANES_AT_ONCE):
                    group = k, min(k + PLANES_AT_ONCE, taps)
                    number = depth.add_lines(source + at, plane, number, d, group, scratch + at, run)
        return scratch

    @compiled
    def task(self, source: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip, lines = self.strips, self.strips.locate(index), self.lines
        first, source_rows = self.rows_of(strip)
        source += strip.source + first * strips.source[3]
        for d in strip.planes:
            shortened = self.along_depth(source, scratch, d, source_rows)
            if not lines.keeps_height:
                rows, shortened = shortened + -first * lines.row, scratch + lines.area
                for h in range(strip.rows):
                    self.tables.height.make_line(rows, lines.row, strip.top + h, shortened + h * lines.row, lines.row)
            self.along_width(shortened, out + (strip.out + d * strips.out[2]), scratch, strip.rows)
        if self.margin.is_there:
            self.margin.fill(out, strips, strip, lines.channels)
        return 0


class ForwardDoubled(Forward):
    resize = resize_doubled


class GatherDoubled(Gather):
    resize = resize_doubled


def _kernels(prefix: str, general: type[Separable], doubled: type[Separable]) -> tuple[Kernel, ...]:
    return (
        general.kernel(prefix, "one axis at a time, the width on transposed strips", "transposed"),
        doubled.kernel(f"{prefix}_2x", "one axis at a time, an exactly doubled width by shuffles", "doubled"),
        general.kernel(f"{prefix}_channels", "one axis at a time, vectors along channels", "channels"),
    )


FORWARD = _kernels("separable", Forward, ForwardDoubled)
GATHER = _kernels("gather_separable", Gather, GatherDoubled)
