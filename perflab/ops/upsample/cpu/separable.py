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
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.core.kernel import Executable, Kernel, Work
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
# Input rows that a strip reads beyond its own span: one on each side, and one for rounding.
OVERLAP = 3


class Separable:
    def __init__(self, method: Method, setting: Setting) -> None:
        self.method, self.setting, problem = method, setting, setting.problem
        self.channels = max(problem.input_shape[1], 1) if method == "channels" else 1
        self.row = problem.size[2] * self.channels
        self.threads = threads_for(0, problem.least_bytes, setting.target)
        self.rows = self.strip_rows()
        self.source_rows = self.reach(problem.axes[1], self.rows)
        self.width_rows = self.rows if problem.backward else self.source_rows
        self.planes, self.tasks = self.share_planes()
        self.lay_out_scratch()
        self.plan_copies()

    def strip_rows(self) -> int:
        """As many rows as the nearest cache holds, and enough that strips overlap little and lanes are full."""
        problem, lanes = self.setting.problem, self.setting.lanes
        rows = problem.output_shape[3]
        source_per_row = problem.source_shape[3] / rows
        row_bytes = max(problem.input_shape[4], problem.size[2]) * self.channels * self.setting.dtype.itemsize
        fitting = self.setting.target.l1_bytes / 2 / (row_bytes * max(source_per_row, 1))
        if problem.backward:
            fewest = lanes if self.method == "transposed" else 4.0
        else:
            fewest = (lanes - OVERLAP if self.method == "transposed" else 4) / source_per_row
        return ceil_divide(rows, ceil_divide(rows, int(max(fitting, fewest, 1))))

    def share_planes(self) -> tuple[int, int]:
        """Planes in a task, and tasks in all.

        Short runs keep every thread busy on a single channel, and write fresh pages while the zeroes that the
        system put there are still cached. Each run resizes one input plane again, so they are not very short.
        """
        problem = self.setting.problem
        batch, channels, planes, rows, width = problem.output_shape
        strips = batch * channels // self.channels * ceil_divide(rows, self.rows)
        for_threads = ceil_divide(4 * self.threads, max(strips, 1)) if self.threads > 1 else 1
        volume_bytes = planes * rows * width * self.channels * problem.dtype.itemsize
        runs = max(for_threads, 4 * volume_bytes // self.setting.target.l3_bytes)
        run = max(ceil_divide(planes, runs), min(planes, 8) if strips >= self.threads else 1)
        return run, strips * ceil_divide(planes, run)

    def lay_out_scratch(self) -> None:
        problem, lanes = self.setting.problem, self.setting.lanes
        widths = problem.source_shape[4], problem.output_shape[4]
        if self.method == "transposed":
            self.step, self.entered_row, self.resized_row = round_up(self.width_rows, lanes), 1, 1
            entered, resized = (width * self.step for width in widths)
        else:
            # Two spare elements in each row, and one vector before the first, let a row repeat its ends.
            self.step = self.channels
            self.entered_row, self.resized_row = (round_up(width * self.channels + 2, lanes) for width in widths)
            entered, resized = self.width_rows * self.entered_row, self.width_rows * self.resized_row
        self.area = round_up(max(self.rows, self.source_rows) * self.row, lanes)
        self.entered_at = 3 * self.area + lanes
        self.resized_at = self.entered_at + entered
        self.scratch = self.resized_at + resized

    def plan_copies(self) -> None:
        """Each box is (rows, width, channels)."""
        problem, channels = self.setting.problem, self.channels
        inputs, outputs = problem.source_shape[4], problem.output_shape[4]
        source, out = ((strides[3], strides[4], strides[1]) for strides in self.setting.strides)
        area = self.row, channels, 1
        if problem.backward:
            before, after, staging = area, out, Box((self.source_rows, inputs, channels), source, area)
        else:
            before, after, staging = source, area, Box((self.rows, outputs, channels), area, out)
        self.enter = Box((self.width_rows, inputs, channels), before, (self.entered_row, self.step, 1))
        self.leave = Box((self.width_rows, outputs, channels), (self.resized_row, self.step, 1), after)
        same_strides = all(extent == 1 or a == b for extent, a, b in zip(*staging, strict=True))
        self.staging = None if same_strides else staging

    def reach(self, axis: Axis, count: int) -> int:
        """The most source lines that `count` consecutive lines of the result draw on."""
        if not self.setting.problem.backward:
            return min(math.ceil((count - 1) * axis.step) + OVERLAP, axis.inputs)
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

    def build(self) -> Executable:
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


def _kernel(name: str, summary: str, method: Method) -> Kernel:
    def rejects(problem: UpsampleProblem, target: Target) -> str | None:
        if method == "doubled" and not problem.axes[2].doubles:
            return "needs the width exactly doubled, without align_corners"
        if method == "channels" and problem.layout != "channels_last":
            return "needs a channels-last volume"
        if problem.backward and any(
            min(axis.outputs, 2 / (axis.step or 1e-9)) > MOST_CONTRIBUTORS for axis in problem.axes
        ):
            return f"would sum more than {MOST_CONTRIBUTORS} terms along one axis"
        return None

    return Kernel(
        name,
        summary,
        lambda problem, target: Separable(method, Setting(problem, target, Strides.dense(problem))).work(),
        lambda problem, target, strides: Separable(method, Setting(problem, target, Strides(*strides))).build(),
        rejects,
    )


FORWARD, BACKWARD = (
    (
        _kernel(prefix, "one axis at a time, the width on transposed strips", "transposed"),
        _kernel(f"{prefix}_2x", "one axis at a time, an exactly doubled width by shuffles", "doubled"),
        _kernel(f"{prefix}_channels", "one axis at a time, vectors along channels", "channels"),
    )
    for prefix in ("separable", "gather_separable")
)
