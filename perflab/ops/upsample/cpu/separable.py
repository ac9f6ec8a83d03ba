"""Trilinear resampling as three passes, one for each axis.

Doubling then costs 1 + 1/2 + 1/4 two-tap blends for each output in place of seven, and every blend is a whole vector.
What is left is the traffic of the larger volume: 4.5 bytes for each output in float32. A strip's rows take half of L1,
so they stay in the cache between the passes, and scratch does not grow with the depth.

The pass along the width is the costly one, because its neighbours share a vector. So both directions run it where the
volume is smallest when growing: first going forward, and last going backward. The kernels differ in how they get
vectors for it: by transposing a strip so that its rows are the lanes, by shuffles when the width exactly doubles, or
along the channels of a channels-last volume.
"""

import math
from typing import Any, Literal, NamedTuple

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import fma, lanes_of, load, store
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.cpu.lines import (
    blend,
    blend_across,
    collect,
    collect_across,
    double_across,
    halve_across,
    taps_of,
)
from perflab.ops.upsample.cpu.resampling import STRIP_SIZES, Resampling, Strips

# Longer float32 sums could round by more than the promised 2e-5.
MAX_CONTRIBUTORS = 256
# Input rows that a strip reads beyond its own span: one on each side, and one for rounding.
OVERLAP = 3

Method = Literal["transposed", "doubled", "channels"]


class Lines(NamedTuple):
    """A strip draws on at most `source_rows` rows of the source. Each row has so many `channels`.

    Scratch starts with three areas of `area` elements, in which a row is `row` long. `staging` copies between an area
    and the resized volume, if that has gaps. Boxes are (rows, width, channels).
    """

    channels: int
    source_rows: int
    row: int
    area: int
    staging: Box


class WidthPass(NamedTuple):
    """It resizes at most so many `rows`, from `inputs` lines to `outputs` lines that lie `step` apart.

    `enter` copies rows to `entered_at`, in the order that the pass wants. `leave` copies them out from `resized_at`.
    """

    is_transposed: bool
    rows: int
    inputs: int
    outputs: int
    step: int
    entered_at: int
    resized_at: int
    enter: Box
    leave: Box


class Separable(Resampling):
    # From `plan`.
    method: Method
    strips: Strips
    lines: Lines
    across: WidthPass

    resize: Any

    def plan(self, method: Method) -> None:
        problem = self.problem
        if method == "doubled" and not problem.axes[2].doubles:
            raise Rejected("needs the width exactly doubled, without align_corners")
        if method == "channels" and problem.layout != "channels_last":
            raise Rejected("needs a channels-last volume")
        if problem.backward and any(min(a.outputs, 2 / (a.step or 1e-9)) > MAX_CONTRIBUTORS for a in problem.axes):
            raise Rejected(f"would sum more than {MAX_CONTRIBUTORS} terms along one axis")
        channels = max(problem.input_shape[1], 1) if method == "channels" else 1
        is_transposed = method == "transposed"
        threads = threads_for(0, problem.least_bytes, self.target)
        rows = self.parameter("rows", self.strip_rows(channels, is_transposed), STRIP_SIZES, "rows in a strip")
        rows = min(rows, problem.output_shape[3])
        planes = self.parameter("planes", self.run_planes(channels, rows, threads), STRIP_SIZES, "planes in a task")
        self.method = method
        self.strips = self.cut(channels, planes, rows, threads)
        self.lines = self.place_lines(channels, rows)
        self.across = self.place_width_pass(self.lines, rows, is_transposed)

    def strip_rows(self, channels: int, is_transposed: bool) -> int:
        """As many rows as the nearest cache holds, and enough that strips overlap little and lanes are full."""
        problem, rows = self.problem, self.problem.output_shape[3]
        source_per_row = problem.source_shape[3] / rows
        row_bytes = max(problem.input_shape[4], problem.size[2]) * channels * self.dtype.itemsize
        fitting = self.target.l1_bytes / 2 / (row_bytes * max(source_per_row, 1))
        if problem.backward:
            fewest = self.lanes if is_transposed else 4.0
        else:
            fewest = (self.lanes - OVERLAP if is_transposed else 4) / source_per_row
        return ceil_divide(rows, ceil_divide(rows, int(max(fitting, fewest, 1))))

    def run_planes(self, strip_channels: int, strip_rows: int, threads: int) -> int:
        """Short runs keep every thread busy on a single channel, and write fresh pages while the zeroes that the
        system put there are still cached. Each run resizes one input plane again, so they are not very short."""
        batch, channels, planes, rows, width = self.problem.output_shape
        strips = batch * channels // strip_channels * ceil_divide(rows, strip_rows)
        for_threads = ceil_divide(4 * threads, max(strips, 1)) if threads > 1 else 1
        volume_bytes = planes * rows * width * strip_channels * self.problem.dtype.itemsize
        runs = max(for_threads, 4 * volume_bytes // self.target.l3_bytes)
        return max(ceil_divide(planes, runs), min(planes, 8) if strips >= threads else 1)

    def place_lines(self, channels: int, rows: int) -> Lines:
        problem = self.problem
        source_rows, row = self.reach(problem.axes[1], rows), problem.size[2] * channels
        area = round_up(max(rows, source_rows) * row, self.lanes)
        # A spare vector comes before the first row of the pass along the width, so that the row can repeat its start.
        self.reserve(3 * area + self.lanes)
        source, out = map(_as_box, self.strides)
        staged: Shape = row, channels, 1
        if problem.backward:
            extents = source_rows, problem.source_shape[4], channels
            reads, writes, pointers = source, staged, (self.stored, self.computed)
        else:
            extents = rows, problem.output_shape[4], channels
            reads, writes, pointers = staged, out, (self.computed, self.stored)
        is_dense = all(n == 1 or read == write for n, read, write in zip(extents, reads, writes, strict=True))
        return Lines(channels, source_rows, row, area, Box(extents, reads, writes, () if is_dense else pointers))

    def place_width_pass(self, lines: Lines, strip_rows: int, is_transposed: bool) -> WidthPass:
        problem, channels = self.problem, lines.channels
        rows = strip_rows if problem.backward else lines.source_rows
        inputs, outputs = problem.source_shape[4], problem.output_shape[4]
        if is_transposed:
            step, entered_row, resized_row = round_up(rows, self.lanes), 1, 1
            entered_at, resized_at = self.reserve(inputs * step), self.reserve(outputs * step)
        else:
            step = channels
            # Two spare elements in each row let it repeat its ends.
            entered_row, resized_row = (round_up(width * channels + 2, self.lanes) for width in (inputs, outputs))
            entered_at, resized_at = self.reserve(rows * entered_row), self.reserve(rows * resized_row)

        source, out = map(_as_box, self.strides)
        area = lines.row, channels, 1
        before, reading = (area, self.computed) if problem.backward else (source, self.stored)
        after, writing = (out, self.stored) if problem.backward else (area, self.computed)
        enter = Box((rows, inputs, channels), before, (entered_row, step, 1), (reading, self.computed))
        leave = Box((rows, outputs, channels), (resized_row, step, 1), after, (self.computed, writing))
        return WidthPass(is_transposed, rows, inputs, outputs, step, entered_at, resized_at, enter, leave)

    def reach(self, axis: Axis, count: int) -> int:
        """The most source lines that `count` consecutive lines of the result draw on."""
        if not self.problem.backward:
            return min(math.ceil((count - 1) * axis.step) + OVERLAP, axis.inputs)
        return min(math.ceil((count + 1) / axis.step) + 2, axis.outputs) if axis.step else axis.outputs

    def work(self) -> Work:
        problem, lanes, strips, across = self.problem, self.lanes, self.strips, self.across
        turns = ceil_divide(strips.tasks, strips.threads)
        planes = turns * strips.shape[2] / strips.counts[1]
        depth, height, width = (2 * axis.outputs / axis.inputs if problem.backward else 2 for axis in problem.axes)
        if problem.backward:
            passes, depth_rows = planes, self.lines.source_rows
        else:
            passes, depth_rows = turns * min(self.reach(problem.axes[0], strips.planes), 2 * strips.planes), strips.rows
        lines, length = {
            "transposed": (across.outputs, across.rows),
            "channels": (across.rows * across.outputs, self.lines.channels),
            "doubled": (across.rows, across.outputs),
        }[self.method]
        return summed(
            traffic(problem.least_bytes, strips.threads, self.target),
            {
                "tasks": turns,
                "planes": passes,
                "depth taps": planes * depth * depth_rows * self.lines.row / lanes,
                "height lines": passes * strips.rows,
                "height taps": passes * strips.rows * height * ceil_divide(self.lines.row, lanes),
                "width lines": passes * lines,
                "width taps": passes * lines * ceil_divide(length, lanes) * width,
            },
            across.enter.work(lanes, passes),
            across.leave.work(lanes, passes),
            self.lines.staging.work(lanes, planes * (depth if problem.backward else 1)),
        )

    @compiled
    def along_width(self, source: Pointer, target: Pointer, scratch: Pointer, rows: int) -> None:
        """If the pass is transposed, one call takes all rows at once, as lanes. If not, each row takes a call."""
        across, channels = self.across, self.lines.channels
        entered, resized = scratch + across.entered_at, scratch + across.resized_at
        across.enter.copy(source, entered, (rows, across.inputs, channels))
        calls, length = (1, rows) if across.is_transposed else (rows, channels)
        for row in range(calls):
            self.resize(entered + row * across.enter.writes[0], resized + row * across.leave.reads[0], length)
        across.leave.copy(resized, target, (rows, across.outputs, channels))


def _as_box(strides: Shape) -> Shape:
    """A volume's strides along (rows, width, channels)."""
    return strides[3], strides[4], strides[1]


class Forward(Separable):
    resize = blend_across

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip, lines = self.strips, self.strips.locate(index), self.lines
        depth, height = self.tables.depth, self.tables.height
        row = lines.row
        widened = scratch + 2 * lines.area
        first = height.low[strip.top]
        source_rows = height.high[strip.top + strip.rows - 1] + 1 - first
        x += strip.source + first * strips.source[3]
        # Input planes, resized in width and height, are kept while outputs need them: even ones in the
        # first area and odd ones in the second. Later outputs never need earlier planes.
        newest = -1
        for d in strip.planes:
            near, far = depth.low[d], depth.high[d]
            for plane in range(max(near, newest + 1), far + 1):
                self.along_width(x + plane * strips.source[2], widened, scratch, source_rows)
                for h in range(strip.top, strip.top + strip.rows):
                    above, below = widened + (height.low[h] - first) * row, widened + (height.high[h] - first) * row
                    blend(above, below, height, h, scratch + ((plane & 1) * lines.area + (h - strip.top) * row), row)
            newest, target = far, out + (strip.out + d * strips.out[2])
            low, high = scratch + (near & 1) * lines.area, scratch + (far & 1) * lines.area
            if lines.staging.copier:
                blend(low, high, depth, d, widened, strip.rows * row)
                lines.staging.copy(widened, target, (strip.rows, self.across.outputs, lines.channels))
            else:
                blend(low, high, depth, d, target, strip.rows * row)
        return 0


class Backward(Separable):
    resize = collect_across

    @compiled
    def task(self, grad: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strips, strip, lines = self.strips, self.strips.locate(index), self.lines
        depth, height = self.tables.depth, self.tables.height
        row, plane = lines.row, strips.source[2]
        flattened, shortened, staged = scratch, scratch + lines.area, scratch + 2 * lines.area
        first, last = height.first[strip.top], strip.top + strip.rows - 1
        source_rows = height.first[last] + height.start[last + 1] - height.start[last] - first
        grad += strip.source + first * strips.source[3]
        length = source_rows * row
        for d in strip.planes:
            planes = grad + depth.first[d] * plane
            if lines.staging.copier:
                clear(flattened, length)
                weights, count = taps_of(depth, d)
                for k in range(count):
                    lines.staging.copy(planes + k * plane, staged, (source_rows, self.across.inputs, lines.channels))
                    weight = weights[k]
                    for at in range(0, length, lanes_of(scratch)):
                        store(flattened, at, fma(weight, load(staged, at, length - at), load(flattened, at)))
            else:
                collect(planes, plane, depth, d, flattened, length)
            for h in range(strip.top, last + 1):
                contributors = flattened + (height.first[h] - first) * row
                collect(contributors, row, height, h, shortened + (h - strip.top) * row, row)
            self.along_width(shortened, out + (strip.out + d * strips.out[2]), scratch, strip.rows)
        return 0


class ForwardDoubled(Forward):
    resize = double_across


class BackwardDoubled(Backward):
    resize = halve_across


def _kernels(prefix: str, general: type[Separable], doubled: type[Separable]) -> tuple[Kernel, ...]:
    return (
        general.kernel(prefix, "one axis at a time, the width on transposed strips", "transposed"),
        doubled.kernel(f"{prefix}_2x", "one axis at a time, an exactly doubled width by shuffles", "doubled"),
        general.kernel(f"{prefix}_channels", "one axis at a time, vectors along channels", "channels"),
    )


FORWARD = _kernels("separable", Forward, ForwardDoubled)
BACKWARD = _kernels("gather_separable", Backward, BackwardDoubled)
