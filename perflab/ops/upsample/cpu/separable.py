"""Trilinear resampling as three passes, one for each axis.

Doubling then costs 1 + 1/2 + 1/4 two-tap blends for each output in place of seven, and every blend is a
whole vector. What is left is the traffic of the larger volume. Strips of a few planes stay in the cache
between the passes, so scratch does not grow with the depth.

The kernels differ in how they get vectors along the width: by transposing a strip so that its rows are the
lanes, by shuffles when the width exactly doubles, or along the channels of a channels-last volume.
"""

import math
from typing import Literal

from perflab.backends.cpu.boxes import NO_COPY, Box
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide, round_up
from perflab.core.target import Target
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.cpu.lines import blend_across, collect_across, double_across, halve_across
from perflab.ops.upsample.cpu.separable_tasks import Across, Parameters, backward_task, forward_task
from perflab.ops.upsample.cpu.setting import Setting, Strides
from perflab.ops.upsample.problem import UpsampleProblem

Method = Literal["transposed", "doubled", "channels"]

# Longer float32 sums could round by more than the promised 2e-5.
MOST_CONTRIBUTORS = 256


class Separable:
    def __init__(self, method: Method, setting: Setting) -> None:
        self.method, self.setting, problem, lanes = method, setting, setting.problem, setting.lanes
        batch, all_channels, planes, rows, outputs = problem.output_shape
        inputs = problem.source_shape[4]
        self.channels = channels = max(all_channels, 1) if method == "channels" else 1
        self.row = problem.size[2] * channels
        self.threads = threads_for(0, problem.least_bytes, setting.target)

        # Enough rows to fill the lanes of a transposed pass, or else as many as the nearest cache holds.
        growth = 1 / max(problem.axes[1].step, 1 / problem.size[1])
        per_row = max(inputs, outputs) * channels * max(growth if problem.backward else 1 / growth, 1)
        fewest = (lanes if problem.backward else (lanes - 3) * growth) if method == "transposed" else 4 * (1 if problem.backward else growth)
        most = max(int(setting.target.l1_bytes / 2 / setting.dtype.itemsize / per_row), int(fewest), 1)
        self.rows = ceil_divide(rows, ceil_divide(rows, most))
        self.source_rows = self.reach(problem.axes[1], self.rows)
        strips = batch * all_channels // channels * ceil_divide(rows, self.rows)
        # Short runs of planes keep all threads busy, and write fresh pages while the system's zeroes are cached.
        plane_bytes = rows * outputs * channels * problem.dtype.itemsize
        runs = max(ceil_divide(4 * self.threads, max(strips, 1)) * (self.threads > 1), planes * plane_bytes * 4 // setting.target.l3_bytes, 1)
        self.planes = max(ceil_divide(planes, runs), min(planes, 8) if strips >= self.threads else 1)
        self.tasks = strips * ceil_divide(planes, self.planes)

        self.width_rows = self.rows if problem.backward else self.source_rows
        self.area = round_up(max(self.rows, self.source_rows) * self.row, lanes)
        if method == "transposed":
            self.step, self.entered_row, self.resized_row = round_up(self.width_rows, lanes), 1, 1
            entered_size, resized_size = inputs * self.step, outputs * self.step
        else:
            self.step = channels
            self.entered_row, self.resized_row = (round_up(n * channels + 2, lanes) for n in (inputs, outputs))
            entered_size, resized_size = self.width_rows * self.entered_row, self.width_rows * self.resized_row
        self.entered_at = 3 * self.area + lanes
        self.resized_at = self.entered_at + entered_size
        self.scratch = self.resized_at + resized_size

        source, out = ((strides[3], strides[4], strides[1]) for strides in setting.strides)
        in_area = self.row, channels, 1
        self.enter = Box((self.width_rows, inputs, channels), in_area if problem.backward else source, (self.entered_row, self.step, 1))
        self.leave = Box((self.width_rows, outputs, channels), (self.resized_row, self.step, 1), out if problem.backward else in_area)
        staging = Box((self.source_rows, inputs, channels), source, in_area) if problem.backward else Box((self.rows, outputs, channels), in_area, out)
        sides = zip(staging.extents, staging.source_strides, staging.target_strides, strict=True)
        self.staging = staging if any(extent > 1 and a != b for extent, a, b in sides) else None

    def reach(self, axis: Axis, count: int) -> int:
        """The most source lines that `count` consecutive lines of the result draw on."""
        if not self.setting.problem.backward:
            return min(math.ceil((count - 1) * axis.step) + 3, axis.inputs)
        return min(math.ceil((count + 1) / axis.step) + 2, axis.outputs) if axis.step else axis.outputs

    def work(self) -> Work:
        problem, lanes = self.setting.problem, self.setting.lanes
        turns = ceil_divide(self.tasks, self.threads)
        planes = turns * problem.output_shape[2] / ceil_divide(problem.output_shape[2], self.planes)
        depth, height, width = (2 * axis.outputs / axis.inputs if problem.backward else 2 for axis in problem.axes)
        passes = planes if problem.backward else turns * min(self.reach(problem.axes[0], self.planes), 2 * self.planes)
        outputs, row_vectors = problem.output_shape[4], ceil_divide(self.row, lanes)
        if self.method == "transposed":
            lines, vectors = outputs, ceil_divide(self.width_rows, lanes)
        elif self.method == "channels":
            lines, vectors = self.width_rows * outputs, ceil_divide(self.channels, lanes)
        else:
            lines, vectors = self.width_rows, ceil_divide(outputs, lanes)
        return summed(
            traffic(problem.least_bytes, self.threads, self.setting.target),
            {
                "tasks": turns,
                "planes": passes,
                "depth taps": planes * depth * (self.source_rows if problem.backward else self.rows) * self.row / lanes,
                "height lines": passes * self.rows,
                "height taps": passes * self.rows * height * row_vectors,
                "width lines": passes * lines,
                "width taps": passes * lines * vectors * width,
            },
            self.enter.work(lanes, passes),
            self.leave.work(lanes, passes),
            self.staging.work(lanes, planes * (depth if problem.backward else 1)) if self.staging else {},
        )

    def build(self) -> Job:
        setting, problem = self.setting, self.setting.problem
        stored, computed = setting.stored, setting.computed
        if problem.backward:
            task = backward_task(halve_across if self.method == "doubled" else collect_across)
            enter, leave, staging = (computed, computed), (computed, stored), (stored, computed)
        else:
            task = forward_task(double_across if self.method == "doubled" else blend_across)
            enter, leave, staging = (stored, computed), (computed, computed), (computed, stored)
        across = Across(
            self.enter.compile(*enter), self.leave.compile(*leave), self.method == "transposed", self.step,
            self.entered_at, self.entered_row, self.resized_at, self.resized_row,
        )  # fmt: skip
        depth, height, width = setting.tables()
        parameters = Parameters(
            depth, height, width, across, self.staging.compile(*staging) if self.staging else NO_COPY,
            problem.source_shape, problem.output_shape, *setting.strides,
            self.channels, (self.planes, self.rows), self.row, self.area,
        )  # fmt: skip
        return setting.job(task, parameters, self.tasks, self.threads, self.scratch)


def _kernel(name: str, summary: str, method: Method) -> Kernel[UpsampleProblem]:
    def rejects(problem: UpsampleProblem, target: Target) -> str | None:
        if method == "doubled" and not problem.axes[2].doubles:
            return "needs the width exactly doubled, without align_corners"
        if method == "channels" and problem.layout != "channels_last":
            return "needs a channels-last volume"
        if problem.backward and any(min(axis.outputs, 2 / (axis.step or 1e-9)) > MOST_CONTRIBUTORS for axis in problem.axes):
            return f"would sum more than {MOST_CONTRIBUTORS} terms along one axis"
        return None

    return Kernel(
        name,
        summary,
        rejects,
        lambda problem, target: Separable(method, Setting(problem, target, Strides.dense(problem))).work(),
        lambda problem, target, strides: Separable(method, Setting(problem, target, strides)).build(),
    )


FORWARD, BACKWARD = (
    (
        _kernel(prefix, "one axis at a time, the width on transposed strips", "transposed"),
        _kernel(f"{prefix}_2x", "one axis at a time, an exactly doubled width by shuffles", "doubled"),
        _kernel(f"{prefix}_channels", "one axis at a time, vectors along channels", "channels"),
    )
    for prefix in ("separable", "gather_separable")
)
