"""Pooling with vectors along the channels. A task makes one row of outputs, for a run of channels.

There is one operation for each element loaded, so memory sets the pace. Where the channels are not neighbours in
memory, a vector is gathered lane by lane.
"""

import math

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.maths.primitives import where
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import gather, lanes_of, load, load_each, scatter, splat, store, store_each
from perflab.core.kernel import Executable, Work
from perflab.core.layout import ceil_divide, round_up
from perflab.ops.pool.problem import PoolProblem


def larger(so_far: Vector, value: Vector) -> Vector:
    """A NaN wins, and stays."""
    return where(value != value, value, max(value, so_far))


class Pooling(Design):
    problem: PoolProblem

    def plan(self) -> None:
        problem, (batch, self.channels, self.height, self.width) = self.problem, self.problem.output_shape
        self.x, self.out = map(tuple, self.strides)
        self.averages, self.dilation = problem.averages, tuple(each.dilation for each in problem.windows)
        self.threads = threads_for(2 * problem.flops / self.lanes, problem.least_bytes, self.target)
        # Only with too few rows to go round are the channels shared out too.
        parts = self.threads if batch * self.height < 4 * self.threads else 1
        self.run = round_up(ceil_divide(self.channels, parts), self.lanes)
        self.runs = ceil_divide(self.channels, self.run)
        self.tasks = batch * self.height * self.runs

    def work(self) -> Work:
        problem, share = self.problem, 1 / min(self.threads, self.tasks or 1)
        loads, stores = problem.flops * share, math.prod(problem.output_shape) * share
        vectors = ceil_divide(self.channels, self.lanes) / self.channels
        return traffic(problem.least_bytes, self.threads, self.target) | {
            "vectors loaded": loads * vectors,
            "vectors stored": stores * vectors,
            "elements gathered": loads * (self.x[1] != 1),
            "elements scattered": stores * (self.out[1] != 1),
        }

    def build(self) -> Executable:
        self.down, self.across = self.problem.tables
        job = self.job((self.stored, self.stored, self.computed), self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        rest, first = index // self.runs, index % self.runs * self.run
        image, row, channels = rest // self.height, rest % self.height, min(self.run, self.channels - first)
        down = self.down + 3 * row
        x += image * self.x[0] + first * self.x[1] + down[0] * self.x[2]
        out += image * self.out[0] + first * self.out[1] + row * self.out[2]
        lanes = lanes_of(x)
        in_fours = channels - channels % (4 * lanes) if self.x[1] == self.out[1] == 1 and not self.averages else 0
        for column in range(self.width):
            across = self.across + 3 * column
            for c in starts(in_fours, 4 * lanes):
                results = self.four_largest(x + (across[0] * self.x[3] + c), down[1], across[1])
                store_each(out + (column * self.out[3] + c), lanes, results)
            for rest in starts(channels - in_fours, lanes):
                c = in_fours + rest
                window, count = x + (across[0] * self.x[3] + c * self.x[1]), channels - c
                if self.averages:
                    result = self.total(window, down[1], across[1], count) / (down[2] * across[2])
                else:
                    result = self.largest(window, down[1], across[1], count)
                if self.out[1] == 1:
                    store(out, column * self.out[3] + c, result, count)
                else:
                    scatter(out, column * self.out[3] + c * self.out[1], self.out[1], result, count)
        return 0

    @compiled
    def total(self, window: Pointer, rows: int, columns: int, count: int) -> Vector:
        """Row by row, since short sums round less than long ones."""
        total = splat(window, 0.0)
        for i in range(rows):
            part = splat(window, 0.0)
            for j in range(columns):
                part += self.tap(window, i, j, count)
            total += part
        return total

    @compiled
    def largest(self, window: Pointer, rows: int, columns: int, count: int) -> Vector:
        largest = splat(window, -math.inf)
        for i in range(rows):
            for j in range(columns):
                largest = larger(largest, self.tap(window, i, j, count))
        return largest

    @compiled
    def four_largest(self, window: Pointer, rows: int, columns: int) -> tuple[Vector, ...]:
        """Of four whole vectors at once, since a window's loops are too short to run fast for one."""
        a = b = c = d = splat(window, -math.inf)
        for i in range(rows):
            for j in range(columns):
                p, q, r, s = load_each(window + self.offset(i, j), lanes_of(window), 4)
                a, b, c, d = larger(a, p), larger(b, q), larger(c, r), larger(d, s)
        return a, b, c, d

    @compiled
    def offset(self, i: int, j: int) -> int:
        return i * self.dilation[0] * self.x[2] + j * self.dilation[1] * self.x[3]

    @compiled
    def tap(self, window: Pointer, i: int, j: int, count: int) -> Vector:
        at = self.offset(i, j)
        return load(window, at, count) if self.x[1] == 1 else gather(window, at, self.x[1], count)


KERNEL = Pooling.kernel("pool_channels", "max or average of each window, vectors along channels")
