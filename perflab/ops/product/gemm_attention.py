"""Attention as two GEMMs with a softmax between them, for one panel of queries and one chunk of keys at a time.

Everything is transposed, so that vectors run along the queries:

    scores   keys x queries    = key    (keys x depth, in place)   times the queries' panel (depth x queries)
    sums     width x queries  += value  (width x keys, in place)   times exp(scores - most)  (keys x queries)

The first product's result is then already the second's packed panel, and the softmax adds up no vector's lanes. Only
the queries and the output are ever copied. The scores of a chunk stay in L1, and never reach memory.

`most` is each query's largest score so far. When a chunk raises it, the sums and the total of the weights so far are
scaled down to match, as in Milakov and Gimelshein's online softmax.
"""

import math

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Design
from perflab.backends.cpu.gemm.macrokernel import Gemm, Macrokernel, Product, choose_tile
from perflab.backends.cpu.internals import starts
from perflab.backends.cpu.machine import data_of, integers_at, retyped
from perflab.backends.cpu.maths.activations import exp_of_negative
from perflab.backends.cpu.maths.primitives import where
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.backends.cpu.types import Pointer, Vector
from perflab.backends.cpu.vectors import broadcast, lanes_of, load, load_each, splat, store, store_each
from perflab.core.kernel import Executable, Work
from perflab.core.layout import Shape, ceil_divide, pieces, round_up
from perflab.ops.product.problem import AttentionProblem
from perflab.ops.product.stacks import starts_of_matrices

# The share of L1 that a chunk's scores may fill.
SCORES_SHARE = 1 / 2
# Places in `numbers`.
SCALE, LOWEST, HIDDEN = range(3)


def larger(a: Vector, b: Vector) -> Vector:
    """A NaN in `a` is passed over. It reaches the result through its own weight."""
    return where(a > b, a, b)


def largest(scores: Pointer, step: int, keys: int, most: Vector) -> Vector:
    """Four maxima hide the latency of each."""
    a = b = c = d = most
    for key in starts(keys & -4, 4):
        p, q, r, s = load_each(scores + key * step, step, 4)
        a, b, c, d = larger(p, a), larger(q, b), larger(r, c), larger(s, d)
    for key in range(keys & -4, keys):
        a = larger(load(scores, key * step), a)
    return larger(larger(a, b), larger(c, d))


def weigh(scores: Pointer, step: int, keys: int, most: Vector) -> Vector:
    """Turns the scores into weights, and gives their total."""
    total = splat(scores, 0.0)
    for key in starts(keys & -4, 4):
        p, q, r, s = load_each(scores + key * step, step, 4)
        p, q = exp_of_negative(p - most), exp_of_negative(q - most)
        r, s = exp_of_negative(r - most), exp_of_negative(s - most)
        store_each(scores + key * step, step, (p, q, r, s))
        total += (p + q) + (r + s)
    for key in range(keys & -4, keys):
        p = exp_of_negative(load(scores, key * step) - most)
        store(scores, key * step, p)
        total += p
    return total


def scale_column(column: Pointer, step: int, rows: int, factor: Vector) -> None:
    for row in range(rows):
        store(column, row * step, load(column, row * step) * factor)


class Attention(Design):
    """A task takes a `block` of queries through all the keys, a `chunk` at a time.

    Scratch has the queries' panel, the scores, the sums, and each query's `most` and total. All their rows are `block`
    long. `rows` has the stride from one matrix row to the next in the query, the key, the value and the output.
    """

    problem: AttentionProblem
    # From `plan`.
    queries: int
    keys: int
    depth: int
    width: int
    is_masked: bool
    is_causal: bool
    zeroes_blind_queries: bool
    numbers: np.ndarray
    block: int
    blocks: int
    chunk: int
    rows: Shape
    mask_steps: Shape
    scores_at: int
    sums_at: int
    most_at: int
    totals_at: int
    panel: Box
    mask: Box
    results: Box
    scoring_gemm: Gemm
    mixing_gemms: dict[int, Gemm]
    tasks: int
    threads: int
    # From `build`.
    starts: np.ndarray
    scoring: Macrokernel
    mixing: Macrokernel
    last_mixing: Macrokernel

    def plan(self) -> None:
        problem, lanes = self.problem, self.lanes
        query, key, value, *mask, out = (tuple(steps[-2:]) for steps in self.strides)
        self.queries, self.keys, self.depth, self.width = problem.queries, problem.keys, problem.depth, problem.width
        self.is_masked = problem.is_masked
        scale, self.is_causal, self.zeroes_blind_queries = problem.settings
        self.numbers = np.array([scale, np.finfo(self.dtype).min, -np.inf], self.dtype)
        self.rows = query[0], key[0], value[0], out[0]
        self.mask_steps = mask[0] if mask else (0, 0)

        # The last block is filled up with idle lanes, so a narrower one may do less. It loads more for each product.
        widths = range(lanes, (self.target.registers // 8 + 1) * lanes, lanes)
        widest = min(widths, key=lambda width: round_up(self.queries, width) * (1 + (lanes / width) ** 2))
        tile = choose_tile(self, self.keys, widest, self.depth)
        self.block = block = min(tile.nr, widest)
        self.blocks = ceil_divide(self.queries, block)
        fitting = int(self.target.l1_bytes * SCORES_SHARE) // (block * self.dtype.itemsize)
        self.chunk = min(round_up(ceil_divide(self.keys, ceil_divide(self.keys, fitting)), tile.mr), self.keys)
        self.tasks = math.prod(problem.batch) * self.blocks
        self.threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, self.target)

        self.reserve(self.depth * block)
        self.scores_at, self.sums_at = self.reserve(self.chunk * block), self.reserve(self.width * block)
        self.most_at, self.totals_at = self.reserve(block), self.reserve(block)
        pointers, packed, filled = (self.computed, self.computed), (0, block, 1), min(block, self.queries)
        self.panel = Box((1, self.depth, filled), (0, *query[::-1]), packed, pointers)
        self.results = Box((1, self.width, filled), packed, (0, *out[::-1]), pointers)
        mask_reads = 0, *self.mask_steps[::-1]
        self.mask = Box((1, self.chunk, filled), mask_reads, packed, pointers if self.mask_steps[0] else ())

        chunks = [(keys, times * self._passes()) for keys, times in pieces(self.keys, self.chunk)]
        products = [Product(keys, block, times) for keys, times in chunks]
        self.scoring_gemm = Gemm(tile, products, (0, key[0]), (0, block), accumulates=self.is_masked)
        self.mixing_gemms = {
            keys: Gemm(
                tile._replace(k=keys, kc=keys, chunks=1),
                [Product(self.width, block, times)],
                (0, value[1]),
                (0, block),
                accumulates=True,
            )
            for keys, times in chunks
        }

    def _passes(self) -> float:
        """How often the busiest thread goes through all the keys."""
        turns = ceil_divide(self.tasks, self.threads)
        return turns * min((self.queries + self.chunk) / 2 / self.keys, 1) if self.is_causal else turns

    def work(self) -> Work:
        turns = ceil_divide(self.tasks, self.threads)
        return summed(
            {"tasks": turns, "exponentials": self._passes() * self.keys * self.block / self.lanes},
            traffic(self.problem.least_bytes, self.threads, self.target),
            self.panel.work(self.lanes, turns),
            self.results.work(self.lanes, turns),
            self.mask.work(self.lanes, self._passes() * self.keys / self.chunk),
            *self.scoring_gemm.work(),
            *(work for gemm in self.mixing_gemms.values() for work in gemm.work()),
        )

    def build(self) -> Executable:
        query, key, value, *mask, out = self.strides
        self.starts = starts_of_matrices(self.problem.batch, [query, key, value, out, *(mask or [out])])
        self.scoring = self.scoring_gemm.link(np.arange(self.depth) * key[-1])
        mixing = [gemm.link(np.arange(keys) * value[-2]) for keys, gemm in self.mixing_gemms.items()]
        self.mixing, self.last_mixing = mixing[0], mixing[-1]
        job = self.job([*[self.computed] * 3, ..., *[self.computed] * 2], self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(
        self, query: Pointer, key: Pointer, value: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        at, first = self.starts + index // self.blocks * 5, index % self.blocks * self.block
        queries = min(self.block, self.queries - first)
        mask = retyped(integers_at(data_of(arrays[3])), scratch) + (at[4] + first * self.mask_steps[0])
        scores, sums, zeros = scratch + self.scores_at, scratch + self.sums_at, retyped(self.scoring.zeros, scratch)
        self.begin(query + (at[0] + first * self.rows[0]), queries, scratch)

        for start in starts(min(self.keys, first + queries) if self.is_causal else self.keys, self.chunk):
            keys = min(self.chunk, self.keys - start)
            if self.is_masked:
                self.copy_mask(mask + start * self.mask_steps[1], scores, keys, queries)
            some_keys, some_values = key + (at[1] + start * self.rows[1]), value + (at[2] + start * self.rows[2])
            self.scoring.multiply(some_keys, scratch, zeros, scores, zeros, keys, self.block, 1)
            if self.is_causal:
                self.hide_later_keys(scores, keys, start - first)
            self.soften(scratch, keys, start > 0)
            mixing = self.mixing if keys == self.chunk else self.last_mixing
            mixing.multiply(some_values, scores, zeros, sums, zeros, self.width, self.block, 1)

        for j in starts(self.block, lanes_of(scratch)):
            total = load(scratch, self.totals_at + j)
            factor = where(total == 0, 0.0, 1 / total) if self.zeroes_blind_queries else 1 / total
            scale_column(sums + j, self.block, self.width, factor)
        self.results.copy(sums, out + (at[3] + first * self.rows[3]), (1, self.width, queries))
        return 0

    @compiled
    def begin(self, query: Pointer, queries: int, scratch: Pointer) -> None:
        """`most` starts from a finite number, so that a hidden key weighs zero even before any other is seen."""
        numbers = retyped(self.numbers, scratch)
        if queries < self.block:
            clear(scratch, self.sums_at)
        self.panel.copy(query, scratch, (1, self.depth, queries))
        clear(scratch + self.sums_at, self.width * self.block)
        clear(scratch + self.totals_at, self.block)
        for j in starts(self.block, lanes_of(scratch)):
            scale_column(scratch + j, self.block, self.depth, broadcast(numbers, SCALE))
            store(scratch, self.most_at + j, broadcast(numbers, LOWEST))

    @compiled
    def copy_mask(self, mask: Pointer, scores: Pointer, keys: int, queries: int) -> None:
        if self.mask.copier:
            self.mask.copy(mask, scores, (1, keys, queries))
            return
        # All the queries share one row.
        for key in range(keys):
            for j in starts(self.block, lanes_of(scores)):
                store(scores, key * self.block + j, broadcast(mask, key * self.mask_steps[1]))

    @compiled
    def hide_later_keys(self, scores: Pointer, keys: int, lead: int) -> None:
        """The chunk's first key comes `lead` places after the block's first query."""
        hidden = broadcast(retyped(self.numbers, scores), HIDDEN)
        for key in range(max(-lead, 0), keys):
            for j in starts(min(lead + key, self.block), lanes_of(scores)):
                store(scores, key * self.block + j, hidden, lead + key - j)

    @compiled
    def soften(self, scratch: Pointer, keys: int, has_sums: bool) -> None:
        for j in starts(self.block, lanes_of(scratch)):
            scores, earlier = scratch + (self.scores_at + j), load(scratch, self.most_at + j)
            most = largest(scores, self.block, keys, earlier)
            decay = exp_of_negative(earlier - most)
            total = load(scratch, self.totals_at + j) * decay + weigh(scores, self.block, keys, most)
            store(scratch, self.most_at + j, most)
            store(scratch, self.totals_at + j, total)
            if has_sums:
                scale_column(scratch + (self.sums_at + j), self.block, self.width, decay)


KERNEL = Attention.kernel("gemm_attention", "two matrix products and a softmax, on scores that stay in the cache")
