"""What the separable kernels share: their strips, the areas that hold one between passes, and the pass along the width.

That pass is the costly one, because its neighbours share a vector. The kernels differ in how they get vectors for it:
by transposing a strip so that its rows are the lanes, by shuffles when the width exactly doubles, or along the
channels of a channels-last volume. An axis that does not change has no pass.
"""

from typing import Literal, NamedTuple

import numpy as np

from perflab.backends.cpu.design import Rejected
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.backends.cpu.types import Pointer, PointerType
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.cpu.conversions import Transfer
from perflab.ops.upsample.cpu.resampling import STRIP_SIZES, Resampling, Strip, Strips

Method = Literal["transposed", "doubled", "channels"]


class Side(NamedTuple):
    """One end of a copy: strides along (rows, width, channels), and the type of its elements."""

    steps: Shape
    pointer: PointerType


class Lines(NamedTuple):
    """The n-th strip of a plane draws on `counts[n]` rows of the source from `firsts[n]` on, at most `source_rows`.

    Scratch starts with three areas of `area` elements, in which a row is `row` long and has so many `channels`.
    `staging` copies between an area and the array that the pass along the depth works on, if that pass cannot.
    """

    channels: int
    firsts: Pointer
    counts: Pointer
    source_rows: int
    row: int
    area: int
    keeps_depth: bool
    keeps_height: bool
    staging: Transfer


class WidthPass(NamedTuple):
    """It resizes at most so many `rows`, from `inputs` lines to `outputs` lines that lie `step` apart.

    `enter` copies rows to `entered_at`, in the order that the pass wants, and `leave` copies them out from
    `resized_at`. Rows that already lie so need neither. If the width `is_kept`, `enter` is the whole pass.
    """

    is_kept: bool
    is_transposed: bool
    rows: int
    inputs: int
    outputs: int
    step: int
    entered_at: int
    entered_row: int
    resized_at: int
    resized_row: int
    enter: Transfer
    leave: Transfer


class Separable(Resampling):
    # From `plan`.
    method: Method
    strips: Strips
    lines: Lines
    across: WidthPass

    def plan(self, method: Method) -> None:
        volumes, width = self.volumes, self.volumes.axes[2]
        self.check_taps()
        if method == "doubled" and not (width.doubles and (volumes.order or not volumes.backward)):
            raise Rejected("needs the width exactly doubled, without align_corners")
        if method == "channels" and volumes.layout != "channels_last":
            raise Rejected("needs a channels-last volume")
        channels = max(volumes.channels, 1) if method == "channels" else 1
        is_transposed = method == "transposed" and not width.is_kept
        threads = threads_for(self.least_operations(), volumes.least_bytes, self.target)
        rows = self.parameter("rows", self.strip_rows(channels, is_transposed), STRIP_SIZES, "rows in a strip")
        rows = min(rows, volumes.output_shape[3])
        planes = self.parameter("planes", self.run_planes(channels, rows, threads), STRIP_SIZES, "planes in a task")
        self.method = method
        self.strips = self.cut(channels, planes, rows, threads)
        self.lines = self.place_lines(channels, rows)
        self.across = self.place_width_pass(self.lines, rows, is_transposed, method == "doubled")

    def least_operations(self) -> float:
        """Vector operations beyond those that the traffic stands for."""
        return 0

    def fewest_rows(self, is_transposed: bool) -> float:
        """Enough that strips overlap little and lanes are full."""
        raise NotImplementedError

    def planes_read(self) -> float:
        """How many planes pass along the height and the width in one task."""
        raise NotImplementedError

    def taps_per_line(self, axis: Axis) -> float:
        if axis.is_kept:
            return 0
        return axis.most_taps * axis.outputs / axis.inputs if self.volumes.backward else axis.most_taps

    @property
    def source_per_row(self) -> float:
        """How many rows of the source one row of the result moves on by."""
        volumes = self.volumes
        ratio = volumes.source_shape[3] / volumes.output_shape[3]
        return ratio if volumes.backward else abs(volumes.axes[1].step) or ratio

    def strip_rows(self, channels: int, is_transposed: bool) -> int:
        """As many rows as the nearest cache holds, unless that is too few."""
        rows, width = self.volumes.output_shape[3], self.volumes.axes[2]
        row_bytes = max(width.inputs, width.outputs) * channels * self.dtype.itemsize
        fitting = self.target.l1_bytes / 2 / (row_bytes * max(self.source_per_row, 1))
        return ceil_divide(rows, ceil_divide(rows, int(min(max(fitting, self.fewest_rows(is_transposed), 1), rows))))

    def run_planes(self, strip_channels: int, strip_rows: int, threads: int) -> int:
        """Short runs keep every thread busy on a single channel, and write fresh pages while the zeroes that the
        system put there are still cached. Each run resizes one input plane again, so they are not very short."""
        batch, channels, planes, rows, width = self.volumes.output_shape
        strips = batch * channels // strip_channels * ceil_divide(rows, strip_rows)
        for_threads = ceil_divide(4 * threads, max(strips, 1)) if threads > 1 else 1
        volume_bytes = planes * rows * width * strip_channels * self.volumes.result_dtype.itemsize
        runs = max(for_threads, 4 * volume_bytes // self.target.l3_bytes)
        return max(ceil_divide(planes, runs), min(planes, 8) if strips >= threads else 1)

    def rows_read(self, strip_rows: int) -> tuple[np.ndarray, np.ndarray]:
        """For each strip of a plane, the first row of the source that it draws on, and how many."""
        height, length = self.volumes.axes[1], self.volumes.source_shape[3]
        if self.gathers:
            first, start = self.taps_along(height)[:2]
            end = first + np.diff(start)
        else:
            positions = height.positions()
            first, end = np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64) + 1
        tops = np.arange(0, len(first), strip_rows)
        firsts, ends = np.minimum.reduceat(first, tops), np.maximum.reduceat(end, tops)
        # Taps that go on from the last row to the first need all that lies between.
        firsts[ends > length] = 0
        return firsts, np.minimum(ends, length) - firsts

    def sides(self) -> tuple[Side, Side]:
        """The source and the result."""
        source, out = ((strides[3], strides[4], strides[1]) for strides in self.strides)
        return Side(source, self.stored), Side(out, self.written)

    def transfer(self, extents: Shape, before: Side, after: Side, is_needed: bool = True) -> Transfer:
        pointers = (before.pointer, after.pointer) if is_needed else ()
        is_inward = after.pointer is self.computed
        return Transfer(extents, before.steps, after.steps, pointers, is_inward, self.reserve)

    def place_lines(self, channels: int, rows: int) -> Lines:
        volumes, (source, out) = self.volumes, self.sides()
        depth, height, _ = volumes.axes
        firsts, counts = self.rows_read(rows)
        source_rows = max(int(counts.max()), 1)
        width = (volumes.source_shape if self.gathers else volumes.output_shape)[4]
        row = width * channels
        area = round_up(max(rows, source_rows) * row, self.lanes)
        self.reserve(3 * area)
        staged = Side((row, channels, 1), self.computed)
        if self.gathers:
            extents = source_rows, width, channels
            # The pass along the depth converts as it reads.
            is_direct = _lie_alike(extents, source, staged) and (self.stored == self.computed or not depth.is_kept)
            staging = self.transfer(extents, source, staged, not is_direct)
        else:
            extents = rows, width, channels
            is_direct = _lie_alike(extents, out, staged) and self.written == self.computed
            staging = self.transfer(extents, staged, out, not is_direct)
        return Lines(channels, firsts, counts, source_rows, row, area, depth.is_kept, height.is_kept, staging)

    def place_width_pass(self, lines: Lines, strip_rows: int, is_transposed: bool, doubles: bool) -> WidthPass:
        volumes, channels, is_kept = self.volumes, lines.channels, self.volumes.axes[2].is_kept
        rows = strip_rows if self.gathers else lines.source_rows
        inputs, outputs = volumes.source_shape[4], volumes.output_shape[4]
        (source, out), area = self.sides(), Side((lines.row, channels, 1), self.computed)
        before, after = (area, out) if self.gathers else (source, area)
        step = round_up(rows, self.lanes) if is_transposed else channels

        def place(width: int, side: Side, may_stay: bool) -> tuple[bool, int, Side]:
            """Whether rows of this width need a place in scratch, where that is, and how they then lie."""
            if is_transposed:
                return True, self.reserve(width * step), Side((1, step, 1), self.computed)
            # Two spare elements in each row let it repeat its ends.
            own = Side((round_up(width * channels + 2, self.lanes), step, 1), self.computed)
            if is_kept or (may_stay and side.pointer == self.computed and _lie_alike((1, width, channels), side, own)):
                return False, 0, side
            return True, self.reserve(rows * own.steps[0]), own

        # A spare vector comes before the first row, so that the row can repeat its start.
        self.reserve(self.lanes)
        enters, entered_at, entered = place(inputs, before, may_stay=not doubles)
        leaves, resized_at, resized = place(outputs, after, may_stay=True)
        return WidthPass(
            is_kept,
            is_transposed,
            rows,
            inputs,
            outputs,
            step,
            entered_at,
            entered.steps[0],
            resized_at,
            resized.steps[0],
            enter=self.transfer((rows, inputs, channels), before, after if is_kept else entered, enters or is_kept),
            leave=self.transfer((rows, outputs, channels), resized, after, leaves),
        )

    def work(self) -> Work:
        volumes, lanes, strips, across = self.volumes, self.lanes, self.strips, self.across
        turns = ceil_divide(strips.tasks, strips.threads) * (volumes.channels if volumes.takes_argmax else 1)
        planes, passes = turns * strips.shape[2] / strips.counts[1], turns * self.planes_read()
        depth, height, width = map(self.taps_per_line, volumes.axes)
        depth_rows = self.lines.source_rows if self.gathers else strips.rows
        lines, length = {
            "transposed": (across.outputs, across.rows),
            "channels": (across.rows * across.outputs, self.lines.channels),
            "doubled": (across.rows, across.outputs),
        }[self.method]
        stagings = planes * max(depth, 1) if self.gathers else planes
        return summed(
            traffic(volumes.least_bytes, strips.threads, self.target),
            {
                "tasks": turns,
                "planes": passes,
                "depth taps": planes * depth * depth_rows * self.lines.row / lanes,
                "height lines": passes * strips.rows if height else 0,
                "height taps": passes * strips.rows * height * ceil_divide(self.lines.row, lanes),
                "width lines": passes * lines if width else 0,
                "width taps": passes * lines * ceil_divide(length, lanes) * width,
            },
            across.enter.work(lanes, passes),
            across.leave.work(lanes, passes),
            self.lines.staging.work(lanes, stagings / volumes.channels if volumes.takes_argmax else stagings),
        )

    @compiled
    def rows_of(self, strip: Strip) -> tuple[int, int]:
        """The first row of the source that it draws on, and how many."""
        number = strip.top // self.strips.rows
        return self.lines.firsts[number], self.lines.counts[number]

    @compiled
    def along_width(self, source: Pointer, target: Pointer, scratch: Pointer, rows: int) -> None:
        """If the pass is transposed, one call takes all rows at once, as lanes. If not, each row takes a call."""
        across, channels = self.across, self.lines.channels
        if across.is_kept:
            across.enter.copy(source, target, (rows, across.inputs, channels), scratch)
            return
        entered = scratch + across.entered_at if across.enter.is_needed else retyped(source, scratch)
        resized = scratch + across.resized_at if across.leave.is_needed else retyped(target, scratch)
        if across.enter.is_needed:
            across.enter.copy(source, entered, (rows, across.inputs, channels), scratch)
        calls, length = (1, rows) if across.is_transposed else (rows, channels)
        for row in range(calls):
            self.resize(entered + row * across.entered_row, resized + row * across.resized_row, length)
        if across.leave.is_needed:
            across.leave.copy(resized, target, (rows, across.outputs, channels), scratch)

    @compiled
    def resize(self, source: Pointer, out: Pointer, length: int) -> None:
        table, step = self.tables.width, self.across.step
        for i in range(self.across.outputs):
            table.make_line(source, step, i, out + i * step, length)


@compiled
def resize_doubled(kernel: Separable, source: Pointer, out: Pointer, length: int) -> None:
    """The `resize` of a kernel whose width exactly doubles. Its lines are single elements."""
    kernel.tables.width.make_row(source, kernel.across.inputs, out)


def _lie_alike(extents: Shape, one: Side, other: Side) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(extents, one.steps, other.steps, strict=True))
