"""A product of two activations. Neither can be packed ahead of the call, so a task packs its own panel of B.

A is read where it lies, whatever its strides. Where the result's columns are the neighbours in memory, or its rows are
too short to fill a vector, the kernel makes the transposed product instead.
"""

import math

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Design
from perflab.backends.cpu.gemm.macrokernel import KC, Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import retyped
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, pieces, round_up
from perflab.ops.product.problem import ProductProblem
from perflab.ops.product.stacks import starts_of_matrices

# A task's rows of A repay the packing of its panel. More would only make the threads' shares less even.
MAX_ROWS = 512
# A longer sum, such as one over all the pixels, is packed a part at a time, so that its panel stays in L2.
MAX_DEPTH = 4 * KC


class Stacked(Design):
    """C = A B is m x n, and is the result itself unless it `is_transposed`. A task makes one `block` of one C.

    A panel is always as wide as a block, and has up to `depth` terms of the sum. `a`, `b` and `c` are strides. The sums
    go through scratch at `sums_at` if `results` has something to copy.
    """

    problem: ProductProblem
    # From `plan`.
    is_transposed: bool
    m: int
    n: int
    k: int
    block: Shape
    counts: Shape
    depth: int
    a: Shape
    b: Shape
    c: Shape
    panel: Box
    results: Box
    sums_at: int
    _gemms: list[Gemm]
    tasks: int
    threads: int
    # From `build`.
    starts: np.ndarray
    macrokernel: Macrokernel
    last_macrokernel: Macrokernel

    def plan(self) -> None:
        problem, lanes = self.problem, self.lanes
        a, b, c = (tuple(steps[-2:]) for steps in self.strides)
        m, n, k = problem.m, problem.n, problem.k
        self.is_transposed = m > n if min(m, n) < lanes else c[0] == 1
        if self.is_transposed:
            m, n = n, m
            a, b, c = b[::-1], a[::-1], c[::-1]
        self.m, self.n, self.k = m, n, k
        self.a, self.b, self.c = a, b, c
        self.depth = depth = min(k, MAX_DEPTH)

        tile = choose_tile(self, m, n, depth)
        columns = min(tile.nr, round_up(n, lanes))
        panels = math.prod(problem.batch) * ceil_divide(n, columns)
        self.threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, self.target)
        cuts = max(ceil_divide(m, MAX_ROWS), self.threads // math.gcd(self.threads, panels))
        rows = min(round_up(ceil_divide(m, cuts), tile.mr), m)
        self.block = rows, columns
        self.counts = ceil_divide(m, rows), ceil_divide(n, columns)
        self.tasks = panels * self.counts[0]

        pointers = self.computed, self.computed
        self.reserve(depth * columns)
        self.panel = Box((1, depth, min(n, columns)), (0, *b), (0, columns, 1), pointers)
        in_place = c[1] == 1 and n % columns == 0 and k == depth
        self.results = Box((1, rows, min(n, columns)), (0, columns, 1), (0, *c), () if in_place else pointers)
        self.sums_at = self.reserve(0 if in_place else rows * columns)
        share = ceil_divide(self.tasks, self.threads) / self.counts[0]
        self._gemms = [
            Gemm(
                tile._replace(k=terms, chunks=ceil_divide(terms, tile.kc)),
                [Product(length, columns, parts * times * share) for length, times in pieces(m, rows)],
                (0, a[0]),
                (0, c[0] if in_place else columns),
                accumulates=k > depth,
            )
            for terms, parts in pieces(k, depth)
        ]

    def work(self) -> Work:
        turns = ceil_divide(self.tasks, self.threads)
        return summed(
            {"tasks": turns},
            traffic(self.problem.least_bytes, self.threads, self.target),
            self.panel.work(self.lanes, turns * self.k / self.depth),
            self.results.work(self.lanes, turns),
            *(work for gemm in self._gemms for work in gemm.work()),
        )

    def build(self) -> Executable:
        self.starts = starts_of_matrices(self.problem.batch, self.strides)
        linked = [gemm.link(np.arange(gemm.tile.k) * self.a[1]) for gemm in self._gemms]
        self.macrokernel, self.last_macrokernel = linked[0], linked[-1]
        job = self.job([self.computed] * 4, self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(self, left: Pointer, right: Pointer, out: Pointer, scratch: Pointer, index: int) -> int:
        rest, row = index // self.counts[0], index % self.counts[0] * self.block[0]
        item, column = rest // self.counts[1], rest % self.counts[1] * self.block[1]
        rows, columns = min(self.block[0], self.m - row), min(self.block[1], self.n - column)
        left += self.starts[3 * item]
        right += self.starts[3 * item + 1]
        out += self.starts[3 * item + 2] + row * self.c[0] + column * self.c[1]
        a = (right if self.is_transposed else left) + row * self.a[0]
        b = (left if self.is_transposed else right) + column * self.b[1]

        sums = scratch + self.sums_at if self.results.copier else out
        zeros = retyped(self.macrokernel.zeros, scratch)
        if columns < self.block[1]:
            clear(scratch, self.depth * self.block[1])
        if self.k > self.depth:
            clear(sums, rows * self.block[1])
        for first in starts(self.k, self.depth):
            terms = min(self.depth, self.k - first)
            self.panel.copy(b + first * self.b[0], scratch, (1, terms, columns))
            macrokernel = self.macrokernel if terms == self.depth else self.last_macrokernel
            macrokernel.multiply(a + first * self.a[1], scratch, zeros, sums, zeros, rows, self.block[1], 1)
        if self.results.copier:
            self.results.copy(sums, out, (1, rows, columns))
        return 0


KERNEL = Stacked.kernel("gemm_stacked", "a stack of matrix products, each task packing one panel")
