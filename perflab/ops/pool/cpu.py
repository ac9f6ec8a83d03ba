"""Pooling with vectors along the channels. A task makes one row of outputs, for a run of channels.

There is one operation for each element loaded, so memory sets the pace. Where the channels are not neighbours in
memory, a vector is gathered lane by lane. An image is a volume of one plane.
"""

import math
from typing import NamedTuple

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.maths.primitives import where
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer, Vector, Vectors
from perflab.backends.cpu.vectors import gather, lanes_of, load, load_each, prefetch, scatter, splat, store, store_each
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.pool.problem import PoolProblem, Windows

# A window's short loops keep the processor from running far enough ahead to hide memory by itself.
WINDOWS_AHEAD = 8


def larger(so_far: Vector, value: Vector) -> Vector:
    """A NaN wins, and stays."""
    return where(value != value, value, max(value, so_far))


def add_four(a: Vectors, b: Vectors) -> Vectors:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


class Rows(NamedTuple):
    """The output, whose volumes have `size`, as so many `tasks`. Its `channels` make so many `runs` of `run`."""

    size: Shape
    channels: int
    run: int
    runs: int
    tasks: int
    threads: int


class Pooling(Design):
    """`x` and `out` are strides along (batch, channels, planes, rows, columns). `taps` are a window's numbers of
    planes, rows and columns, which lie `tap_steps` apart. A load prefetches what lies so far `ahead`."""

    problem: PoolProblem
    # From `plan`.
    x: Shape
    out: Shape
    averages: bool
    tap_steps: Shape
    ahead: int
    rows: Rows
    # From `build`: the table of each axis's windows.
    deep: Pointer
    down: Pointer
    across: Pointer

    def plan(self) -> None:
        problem = self.problem
        self.x, self.out = ((*steps[:2], *(0, *steps[2:])[-3:]) for steps in self.strides)
        self.averages = problem.averages
        dilations = (1, *(each.dilation for each in problem.windows))[-3:]
        self.tap_steps = tuple(step * dilation for step, dilation in zip(self.x[2:], dilations, strict=True))
        self.ahead = WINDOWS_AHEAD * problem.windows[-1].stride * self.x[4]
        self.rows = self.cut()

    def cut(self) -> Rows:
        batch, channels, *size = self.problem.output_shape
        threads = threads_for(2 * self.problem.flops / self.lanes, self.problem.least_bytes, self.target)
        # Only with too few rows to go round are the channels shared out too.
        rows = batch * math.prod(size[:-1])
        run = round_up(ceil_divide(channels, threads if rows < 4 * threads else 1), self.lanes)
        runs = ceil_divide(channels, run)
        return Rows((1, *size)[-3:], channels, run, runs, rows * runs, threads)

    def work(self) -> Work:
        problem, rows = self.problem, self.rows
        share = 1 / min(rows.threads, rows.tasks or 1)
        loads, stores = problem.flops * share, math.prod(problem.output_shape) * share
        vectors = ceil_divide(rows.channels, self.lanes) / rows.channels
        return traffic(problem.least_bytes, rows.threads, self.target) | {
            "vectors loaded": loads * vectors,
            "vectors stored": stores * vectors,
            "elements gathered": loads if self.x[1] != 1 else 0.0,
            "elements scattered": stores if self.out[1] != 1 else 0.0,
        }

    def build(self) -> Executable:
        self.deep, self.down, self.across = [Windows(1).table(1), *self.problem.tables][-3:]
        job = self.job((self.stored, self.stored, self.computed), self.rows.tasks, self.rows.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        rows, lanes = self.rows, lanes_of(x)
        depth, height, width = rows.size
        rest, first = index // rows.runs, index % rows.runs * rows.run
        rest, row = rest // height, rest % height
        image, plane = rest // depth, rest % depth
        channels = min(rows.run, rows.channels - first)
        deep, down = self.deep + 3 * plane, self.down + 3 * row
        x += image * self.x[0] + first * self.x[1] + deep[0] * self.x[2] + down[0] * self.x[3]
        out += image * self.out[0] + first * self.out[1] + plane * self.out[2] + row * self.out[3]
        in_fours = channels - channels % (4 * lanes) if self.x[1] == self.out[1] == 1 else 0
        for column in range(width):
            across = self.across + 3 * column
            window, target, taps = x + across[0] * self.x[4], out + column * self.out[4], (deep[1], down[1], across[1])
            divisor = deep[2] * down[2] * across[2]
            for c in starts(in_fours, 4 * lanes):
                if self.averages:
                    p, q, r, s = self.four_totals(window + c, taps)
                    store_each(target + c, lanes, (p / divisor, q / divisor, r / divisor, s / divisor))
                else:
                    store_each(target + c, lanes, self.four_largest(window + c, taps))
            for rest in starts(channels - in_fours, lanes):
                c, count = in_fours + rest, channels - in_fours - rest
                if self.averages:
                    result = self.total(window + c * self.x[1], taps, count) / divisor
                else:
                    result = self.largest(window + c * self.x[1], taps, count)
                if self.out[1] == 1:
                    store(target, c, result, count)
                else:
                    scatter(target, c * self.out[1], self.out[1], result, count)
        return 0

    @compiled
    def total(self, window: Pointer, taps: Shape, count: int) -> Vector:
        """Row by row and plane by plane, since short sums round less than long ones."""
        total = splat(window, 0.0)
        for d in range(taps[0]):
            plane = splat(window, 0.0)
            for i in range(taps[1]):
                row = splat(window, 0.0)
                for j in range(taps[2]):
                    row += self.tap(window + self.offset(d, i, j), count)
                plane += row
            total += plane
        return total

    @compiled
    def four_totals(self, window: Pointer, taps: Shape) -> Vectors:
        """Of four whole vectors at once, each added up as `total` does."""
        zero = splat(window, 0.0)
        total = zero, zero, zero, zero
        for d in range(taps[0]):
            plane = zero, zero, zero, zero
            for i in range(taps[1]):
                row = zero, zero, zero, zero
                for j in range(taps[2]):
                    row = add_four(row, load_each(window + self.offset(d, i, j), lanes_of(window), 4))
                plane = add_four(plane, row)
            total = add_four(total, plane)
        return total

    @compiled
    def largest(self, window: Pointer, taps: Shape, count: int) -> Vector:
        largest = splat(window, -math.inf)
        for d in range(taps[0]):
            for i in range(taps[1]):
                for j in range(taps[2]):
                    largest = larger(largest, self.tap(window + self.offset(d, i, j), count))
        return largest

    @compiled
    def four_largest(self, window: Pointer, taps: Shape) -> Vectors:
        """Of four whole vectors at once, since a window's loops are too short to run fast for one."""
        a = b = c = e = splat(window, -math.inf)
        for d in range(taps[0]):
            for i in range(taps[1]):
                for j in range(taps[2]):
                    p, q, r, s = load_each(window + self.offset(d, i, j), lanes_of(window), 4)
                    a, b, c, e = larger(a, p), larger(b, q), larger(c, r), larger(e, s)
        return a, b, c, e

    @compiled
    def offset(self, d: int, i: int, j: int) -> int:
        return d * self.tap_steps[0] + i * self.tap_steps[1] + j * self.tap_steps[2]

    @compiled
    def tap(self, first: Pointer, count: int) -> Vector:
        if self.x[1] != 1:
            return gather(first, 0, self.x[1], count)
        prefetch(first, self.ahead)
        return load(first, 0) if count >= lanes_of(first) else load(first, 0, count)


KERNEL = Pooling.kernel("pool_channels", "max or average of each window, vectors along channels")
