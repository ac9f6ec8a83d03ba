"""A norm's statistics. A block takes two passes, for its mean and then for the deviations from that.

The first pass reads memory, and the second the cache. Vectors go along the pixels if those are neighbours in memory,
and otherwise along the channels.
"""

import math

import numpy as np

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.maths.primitives import sqrt
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import fma, gather, lanes_of, load, load_each, splat, store
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide
from perflab.ops.moments.problem import BlockMoments, GroupMoments


def added(total: Vector, value: Vector, centre: Vector, squares: bool) -> Vector:
    return fma(value - centre, value - centre, total) if squares else total + (value - centre)


def sum_of(first: Pointer, step: int, vectors: int, centre: Vector, squares: bool) -> Vector:
    """Of the deviations of whole vectors from `centre`, or of their `squares`. Four sums hide the latency of each."""
    a = b = c = d = splat(first, 0.0)
    for i in starts(vectors & -4, 4):
        p, q, r, s = load_each(first + i * step, step, 4)
        a, b = added(a, p, centre, squares), added(b, q, centre, squares)
        c, d = added(c, r, centre, squares), added(d, s, centre, squares)
    for i in range(vectors & -4, vectors):
        a = added(a, load(first, i * step), centre, squares)
    return (a + b) + (c + d)


class OfBlocks(Design):
    """The input has `shape` and the strides `x`. A task takes a `block` of a plane. A volume has `counts` of them."""

    problem: BlockMoments
    # From `plan`.
    x: Shape
    shape: Shape
    block: Shape
    counts: Shape
    along_pixels: bool
    tasks: int
    threads: int

    def plan(self) -> None:
        problem = self.problem
        self.x = tuple(self.strides[0])
        self.shape, self.block, self.counts = problem.input_shape, problem.block, problem.counts
        self.along_pixels = self.x[4] == 1 and (self.x[1] != 1 or self.shape[1] == 1)
        self.tasks = self.shape[0] * math.prod(self.counts)
        self.threads = threads_for(problem.flops / self.lanes, problem.least_bytes, self.target)
        self.reserve(self.lanes)

    def work(self) -> Work:
        turns, channels = ceil_divide(self.tasks, self.threads), self.shape[1]
        rows, columns = self.block
        sums = turns * (channels if self.along_pixels else ceil_divide(channels, self.lanes))
        return traffic(self.problem.least_bytes, self.threads, self.target) | {
            "vectors loaded": sums * rows * columns / (self.lanes if self.along_pixels else 1),
            "sums across lanes": sums if self.along_pixels else 0,
        }

    def build(self) -> Executable:
        job = self.job((self.stored, self.stored, self.computed), self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(self, x: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        _, channels, _, height, width = self.shape
        deep, down, across = self.counts
        rows, columns = self.block
        rest, left = index // across, index % across * columns
        rest, top = rest // down, rest % down * rows
        x += rest // deep * self.x[0] + rest % deep * self.x[2] + top * self.x[3] + left * self.x[4]
        out += index * 3 * channels
        rows, columns = min(rows, height - top), min(columns, width - left)
        pixels = rows * columns
        if self.x[3] == columns * self.x[4]:
            rows, columns = 1, pixels
        if self.along_pixels:
            for c in range(channels):
                mean = self.of_channel(x + c * self.x[1], rows, columns, 0.0, False, scratch) / pixels
                out[c], out[channels + c] = pixels, mean
                out[2 * channels + c] = self.of_channel(x + c * self.x[1], rows, columns, mean, True, scratch)
            return 0
        for c in starts(channels, lanes_of(x)):
            first, count = x + c * self.x[1], channels - c
            means = self.of_channels(first, rows, columns, splat(x, 0.0), False, count) / pixels
            store(out, c, splat(x, pixels), count)
            store(out, channels + c, means, count)
            store(out, 2 * channels + c, self.of_channels(first, rows, columns, means, True, count), count)
        return 0

    @compiled
    def of_channel(self, x: Pointer, rows: int, columns: int, centre: float, squares: bool, spilled: Pointer) -> float:
        lanes, sums, total = lanes_of(x), splat(x, 0.0), 0.0
        for row in range(rows):
            line = x + row * self.x[3]
            sums += sum_of(line, lanes, columns // lanes, splat(x, centre), squares)
            for i in range(columns & -lanes, columns):
                total += (line[i] - centre) * (line[i] - centre if squares else 1.0)
        store(spilled, 0, sums)
        for lane in range(lanes):
            total += spilled[lane]
        return total

    @compiled
    def of_channels(self, x: Pointer, rows: int, columns: int, centre: Vector, squares: bool, count: int) -> Vector:
        sums, step = splat(x, 0.0), self.x[4]
        for row in range(rows):
            line = x + row * self.x[3]
            if self.x[1] == 1 and count >= lanes_of(x):
                sums += sum_of(line, step, columns, centre, squares)
                continue
            for i in range(columns):
                value = load(line, i * step, count) if self.x[1] == 1 else gather(line, i * step, self.x[1], count)
                sums = added(sums, value, centre, squares)
        return sums


class OfGroups(Design):
    """A task pools one group of one sample, in float64."""

    problem: GroupMoments
    # From `plan`.
    blocks: int
    channels: int
    groups: int
    eps: np.ndarray
    tasks: int
    threads: int

    def plan(self) -> None:
        problem = self.problem
        batch, numbers, self.channels = problem.input_shape
        self.blocks = numbers // 3
        self.groups = problem.groups
        self.eps = np.array([problem.eps])
        self.tasks = batch * problem.groups
        self.threads = threads_for(problem.flops, problem.least_bytes, self.target)

    def work(self) -> Work:
        turns = ceil_divide(self.tasks, self.threads)
        pooled = turns * self.blocks * self.channels / self.groups
        return {"calls": 1, "hand-offs": float(self.threads > 1), "tasks": turns, "blocks pooled": pooled}

    def build(self) -> Executable:
        job = self.job((self.stored, self.stored, self.computed), self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(self, blocks: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        channels, members = self.channels, self.channels // self.groups
        sample, first = index // self.groups, index % self.groups * members
        blocks += sample * self.blocks * 3 * channels + first
        out += sample * 2 * channels + first
        count = total = squares = 0.0
        for block in range(self.blocks):
            own = blocks + block * 3 * channels
            for c in range(members):
                count, total = count + own[c], total + 1.0 * own[c] * own[channels + c]
        mean = total / count
        for block in range(self.blocks):
            own = blocks + block * 3 * channels
            for c in range(members):
                squares += own[2 * channels + c] + own[c] * (own[channels + c] - mean) * (own[channels + c] - mean)
        factor = 1 / sqrt(splat(out, squares / count + self.eps[0]))
        for c in starts(members, lanes_of(out)):
            store(out, c, splat(out, mean), members - c)
            store(out, channels + c, factor, members - c)
        return 0


OF_BLOCKS = OfBlocks.kernel("block_moments", "the mean and the squared deviations of each channel in each block")
OF_GROUPS = OfGroups.kernel("group_moments", "pools the blocks of each group of channels")
