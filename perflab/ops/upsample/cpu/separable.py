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
from typing import Any, Literal

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import fma, lanes_of, load, store
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide, round_up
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
from perflab.ops.upsample.cpu.resampling import STRIP_SIZES, Resampling

# Longer float32 sums could round by more than the promised 2e-5.
MAX_CONTRIBUTORS = 256
# Input rows that a strip reads beyond its own span: one on each side, and one for rounding.
OVERLAP = 3


class Separable(Resampling):
    """Scratch starts with three areas of `area` elements, in which a row is `row` long."""

    resize: Any

    def plan(self, method: Literal["transposed", "doubled", "channels"]) -> None:
        problem, self.method, self.transposed = self.problem, method, method == "transposed"
        if method == "doubled" and not problem.axes[2].doubles:
            raise Rejected("needs the width exactly doubled, without align_corners")
        if method == "channels" and problem.layout != "channels_last":
            raise Rejected("needs a channels-last volume")
        if problem.backward and any(min(a.outputs, 2 / (a.step or 1e-9)) > MAX_CONTRIBUTORS for a in problem.axes):
            raise Rejected(f"would sum more than {MAX_CONTRIBUTORS} terms along one axis")
        self.channels = max(problem.input_shape[1], 1) if method == "channels" else 1
        self.threads, self.row = threads_for(0, problem.least_bytes, self.target), problem.size[2] * self.channels
        rows = min(self.parameter("rows", self.strip_rows(), STRIP_SIZES, "rows in a strip"), problem.output_shape[3])
        self.cut(self.channels, self.parameter("planes", self.run_planes(rows), STRIP_SIZES, "planes in a task"), rows)
        self.source_rows = self.reach(problem.axes[1], rows)
        self.width_rows = rows if problem.backward else self.source_rows
        self.lay_out_scratch()

    def strip_rows(self) -> int:
        """As many rows as the nearest cache holds, and enough that strips overlap little and lanes are full."""
        problem, rows = self.problem, self.problem.output_shape[3]
        source_per_row = problem.source_shape[3] / rows
        row_bytes = max(problem.input_shape[4], problem.size[2]) * self.channels * self.dtype.itemsize
        fitting = self.target.l1_bytes / 2 / (row_bytes * max(source_per_row, 1))
        if problem.backward:
            fewest = self.lanes if self.transposed else 4.0
        else:
            fewest = (self.lanes - OVERLAP if self.transposed else 4) / source_per_row
        return ceil_divide(rows, ceil_divide(rows, int(max(fitting, fewest, 1))))

    def run_planes(self, strip_rows: int) -> int:
        """Short runs keep every thread busy on a single channel, and write fresh pages while the zeroes that the
        system put there are still cached. Each run resizes one input plane again, so they are not very short."""
        batch, channels, planes, rows, width = self.problem.output_shape
        strips = batch * channels // self.channels * ceil_divide(rows, strip_rows)
        for_threads = ceil_divide(4 * self.threads, max(strips, 1)) if self.threads > 1 else 1
        volume_bytes = planes * rows * width * self.channels * self.problem.dtype.itemsize
        runs = max(for_threads, 4 * volume_bytes // self.target.l3_bytes)
        return max(ceil_divide(planes, runs), min(planes, 8) if strips >= self.threads else 1)

    def lay_out_scratch(self) -> None:
        """Boxes are (rows, width, channels). `enter` copies rows into the order that the pass along the width wants,
        and `leave` copies them out. `staging` copies between an area and the resized volume, if that has gaps."""
        problem, lanes, channels, rows = self.problem, self.lanes, self.channels, self.width_rows
        stored, computed = self.stored, self.computed
        self.widths = inputs, outputs = problem.source_shape[4], problem.output_shape[4]
        self.step = round_up(rows, lanes) if self.transposed else channels
        self.area = round_up(max(self.rows, self.source_rows) * self.row, lanes)
        # Two spare elements in each row, and one vector before the first, let a row repeat its ends.
        entered, resized = (1 if self.transposed else round_up(width * channels + 2, lanes) for width in self.widths)
        self.reserve(3 * self.area + lanes)
        self.entered_at = self.reserve(inputs * self.step if self.transposed else rows * entered)
        self.resized_at = self.reserve(outputs * self.step if self.transposed else rows * resized)

        (source, out), area = ((steps[3], steps[4], steps[1]) for steps in self.strides), (self.row, channels, 1)
        if problem.backward:
            staged = (self.source_rows, inputs, channels), source, area
            before, after, reading, writing, staging = area, out, computed, stored, (stored, computed)
        else:
            staged = (self.rows, outputs, channels), area, out
            before, after, reading, writing, staging = source, area, stored, computed, (computed, stored)
        self.enter = Box((rows, inputs, channels), before, (entered, self.step, 1), (reading, computed))
        self.leave = Box((rows, outputs, channels), (resized, self.step, 1), after, (computed, writing))
        self.staging = Box(*staged, () if all(n == 1 or a == b for n, a, b in zip(*staged, strict=True)) else staging)

    def reach(self, axis: Axis, count: int) -> int:
        """The most source lines that `count` consecutive lines of the result draw on."""
        if not self.problem.backward:
            return min(math.ceil((count - 1) * axis.step) + OVERLAP, axis.inputs)
        return min(math.ceil((count + 1) / axis.step) + 2, axis.outputs) if axis.step else axis.outputs

    def work(self) -> Work:
        problem, lanes, turns, outputs = self.problem, self.lanes, ceil_divide(self.tasks, self.threads), self.widths[1]
        planes = turns * self.shape[2] / self.counts[1]
        depth, height, width = (2 * axis.outputs / axis.inputs if problem.backward else 2 for axis in problem.axes)
        passes = planes if problem.backward else turns * min(self.reach(problem.axes[0], self.planes), 2 * self.planes)
        lines, length = {
            "transposed": (outputs, self.width_rows),
            "channels": (self.width_rows * outputs, self.channels),
            "doubled": (self.width_rows, outputs),
        }[self.method]
        return summed(
            traffic(problem.least_bytes, self.threads, self.target),
            {
                "tasks": turns,
                "planes": passes,
                "depth taps": planes * depth * (self.source_rows if problem.backward else self.rows) * self.row / lanes,
                "height lines": passes * self.rows,
                "height taps": passes * self.rows * height * ceil_divide(self.row, lanes),
                "width lines": passes * lines,
                "width taps": passes * lines * ceil_divide(length, lanes) * width,
            },
            self.enter.work(lanes, passes),
            self.leave.work(lanes, passes),
            self.staging.work(lanes, planes * (depth if problem.backward else 1)),
        )

    @compiled
    def along_width(self, source: Pointer, target: Pointer, scratch: Pointer, rows: int) -> None:
        """If `transposed`, one call takes all rows at once, as lanes. If not, each row takes a call."""
        entered, resized = scratch + self.entered_at, scratch + self.resized_at
        self.enter.copy(source, entered, (rows, self.widths[0], self.channels))
        calls, length = (1, rows) if self.transposed else (rows, self.channels)
        for row in range(calls):
            self.resize(entered + row * self.enter.writes[0], resized + row * self.leave.reads[0], length)
        self.leave.copy(resized, target, (rows, self.widths[1], self.channels))


class Forward(Separable):
    resize = blend_across

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strip, depth, height, row = self.locate(index), self.depth, self.height, self.row
        widened = scratch + 2 * self.area
        first = height.low[strip.top]
        source_rows = height.high[strip.top + strip.rows - 1] + 1 - first
        x += strip.source + first * self.source[3]
        # Input planes, resized in width and height, are kept while outputs need them: even ones in the
        # first area and odd ones in the second. Later outputs never need earlier planes.
        newest = -1
        for d in strip.planes:
            near, far = depth.low[d], depth.high[d]
            for plane in range(max(near, newest + 1), far + 1):
                self.along_width(x + plane * self.source[2], widened, scratch, source_rows)
                for h in range(strip.top, strip.top + strip.rows):
                    above, below = widened + (height.low[h] - first) * row, widened + (height.high[h] - first) * row
                    blend(above, below, height, h, scratch + ((plane & 1) * self.area + (h - strip.top) * row), row)
            newest, target = far, out + (strip.out + d * self.out[2])
            low, high = scratch + (near & 1) * self.area, scratch + (far & 1) * self.area
            if self.staging.copier:
                blend(low, high, depth, d, widened, strip.rows * row)
                self.staging.copy(widened, target, (strip.rows, self.widths[1], self.channels))
            else:
                blend(low, high, depth, d, target, strip.rows * row)
        return 0


class Backward(Separable):
    resize = collect_across

    @compiled
    def task(self, grad: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        strip, depth, height, row, plane = self.locate(index), self.depth, self.height, self.row, self.source[2]
        flattened, shortened, staged = scratch, scratch + self.area, scratch + 2 * self.area
        first, last = height.first[strip.top], strip.top + strip.rows - 1
        source_rows = height.first[last] + height.start[last + 1] - height.start[last] - first
        grad += strip.source + first * self.source[3]
        length = source_rows * row
        for d in strip.planes:
            planes = grad + depth.first[d] * plane
            if self.staging.copier:
                clear(flattened, length)
                weights, count = taps_of(depth, d)
                for k in range(count):
                    self.staging.copy(planes + k * plane, staged, (source_rows, self.widths[0], self.channels))
                    weight = weights[k]
                    for at in range(0, length, lanes_of(scratch)):
                        store(flattened, at, fma(weight, load(staged, at, length - at), load(flattened, at)))
            else:
                collect(planes, plane, depth, d, flattened, length)
            for h in range(strip.top, last + 1):
                contributors = flattened + (height.first[h] - first) * row
                collect(contributors, row, height, h, shortened + (h - strip.top) * row, row)
            self.along_width(shortened, out + (strip.out + d * self.out[2]), scratch, strip.rows)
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
