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
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Design
from perflab.backends.cpu.gemm.macrokernel import Gemm, Macrokernel, Product, Tile, choose_tile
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


class Panel(NamedTuple):
    """So many `lanes` of queries: how they, their mask and their results are copied, and their products.

    The `mixings` are for a whole chunk of keys, and for any shorter one at the end.
    """

    lanes: int
    queries: Box
    mask: Box
    results: Box
    scoring: Gemm
    mixings: list[Gemm]


class LinkedPanel(NamedTuple):
    """A `Panel` as the task gets it."""

    lanes: int
    queries: Box
    mask: Box
    results: Box
    scoring: Macrokernel
    mixing: Macrokernel
    last_mixing: Macrokernel


class Attention(Design):
    """A task takes a `block` of queries through all the keys, a `chunk` at a time. The last block may be narrower.

    Scratch has the queries' panel, the scores, the sums, and each query's `most` and total. All their rows are as long
    as the panel is wide. `rows` has the stride between matrix rows in the query, the key, the value and the output.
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
    tasks: int
    threads: int
    _panels: list[tuple[Panel, float]]
    # From `build`.
    starts: np.ndarray
    whole: LinkedPanel
    last: LinkedPanel

    def plan(self) -> None:
        problem, lanes = self.problem, self.lanes
        query, key, value, *mask, out = (tuple(steps[-2:]) for steps in self.strides)
        self.queries, self.keys, self.depth, self.width = problem.queries, problem.keys, problem.depth, problem.width
        self.is_masked = problem.is_masked
        scale, self.is_causal, self.zeroes_blind_queries = problem.settings
        self.numbers = np.array([scale, np.finfo(self.dtype).min, -np.inf], self.dtype)
        self.rows = query[0], key[0], value[0], out[0]
        self.mask_steps = mask[0] if mask else (0, 0)

        tile = choose_tile(self, self.keys, self.queries, self.depth)
        self.block = block = min(tile.nr, round_up(self.queries, lanes))
        self.blocks = ceil_divide(self.queries, block)
        fitting = max(int(self.target.l1_bytes * SCORES_SHARE) // (block * self.dtype.itemsize), 1)
        self.chunk = min(round_up(ceil_divide(self.keys, ceil_divide(self.keys, fitting)), tile.mr), self.keys)
        self.tasks = math.prod(problem.batch) * self.blocks
        self.threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, self.target)

        self.reserve(self.depth * block)
        self.scores_at, self.sums_at = self.reserve(self.chunk * block), self.reserve(self.width * block)
        self.most_at, self.totals_at = self.reserve(block), self.reserve(block)
        share = ceil_divide(self.tasks, self.threads) / self.blocks
        self._panels = [(self._panel(tile, queries), times * share) for queries, times in pieces(self.queries, block)]

    def _panel(self, tile: Tile, queries: int) -> Panel:
        query, key, value, *_, out = (tuple(steps[-2:]) for steps in self.strides)
        lanes, chunks = round_up(queries, self.lanes), pieces(self.keys, self.chunk)
        pointers, packed = (self.computed, self.computed), (0, lanes, 1)

        def mixing(keys: int, times: int) -> Gemm:
            one_chunk = tile._replace(k=keys, kc=keys, chunks=1)
            return Gemm(one_chunk, [Product(self.width, lanes, times)], (0, value[1]), (0, lanes), accumulates=True)

        scores = [Product(keys, lanes, times) for keys, times in chunks]
        mask_pointers = pointers if self.mask_steps[0] else ()
        return Panel(
            lanes=lanes,
            queries=Box((1, self.depth, queries), (0, *query[::-1]), packed, pointers),
            mask=Box((1, self.chunk, queries), (0, *self.mask_steps[::-1]), packed, mask_pointers),
            results=Box((1, self.width, queries), packed, (0, *out[::-1]), pointers),
            scoring=Gemm(tile, scores, (0, key[0]), (0, lanes), accumulates=self.is_masked),
            mixings=[mixing(keys, times) for keys, times in chunks],
        )

    def work(self) -> Work:
        seen = min((self.queries + self.chunk) / 2 / self.keys, 1) if self.is_causal else 1
        parts: list[Work] = [traffic(self.problem.least_bytes, self.threads, self.target)]
        for panel, times in self._panels:
            through_keys = summed(
                {"exponentials": self.keys * panel.lanes / self.lanes},
                panel.mask.work(self.lanes, self.keys / self.chunk),
                *(work for gemm in (panel.scoring, *panel.mixings) for work in gemm.work()),
            )
            parts += [{"tasks": times}, panel.queries.work(self.lanes, times), panel.results.work(self.lanes, times)]
            parts.append({term: count * times * seen for term, count in through_keys.items()})
        return summed(*parts)

    def build(self) -> Executable:
        query, key, value, *mask, out = self.strides

        def linked(panel: Panel) -> LinkedPanel:
            scoring = panel.scoring.link(np.arange(self.depth) * key[-1])
            mixings = [gemm.link(np.arange(gemm.tile.k) * value[-2]) for gemm in panel.mixings]
            return LinkedPanel(panel.lanes, panel.queries, panel.mask, panel.results, scoring, mixings[0], mixings[-1])

        self.starts = starts_of_matrices(self.problem.batch, [query, key, value, out, *(mask or [out])])
        self.whole, self.last = linked(self._panels[0][0]), linked(self._panels[-1][0])
        job = self.job([*[self.computed] * 3, ..., *[self.computed] * 2], self.tasks, self.threads)
        return Executable(job.run, job.routines)

    @compiled
    def task(
        self, query: Pointer, key: Pointer, value: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer, index: int
    ) -> int:
        at, first = self.starts + index // self.blocks * 5, index % self.blocks * self.block
        queries = min(self.block, self.queries - first)
        panel = self.whole if queries == self.block else self.last
        mask = retyped(integers_at(data_of(arrays[3])), scratch) + (at[4] + first * self.mask_steps[0])
        scores, sums, zeros = scratch + self.scores_at, scratch + self.sums_at, retyped(panel.scoring.zeros, scratch)
        self.begin(panel, query + (at[0] + first * self.rows[0]), queries, scratch)

        for start in starts(min(self.keys, first + queries) if self.is_causal else self.keys, self.chunk):
            keys = min(self.chunk, self.keys - start)
            if self.is_masked:
                self.copy_mask(panel, mask + start * self.mask_steps[1], scores, keys, queries)
            some_keys, some_values = key + (at[1] + start * self.rows[1]), value + (at[2] + start * self.rows[2])
            panel.scoring.multiply(some_keys, scratch, zeros, scores, zeros, keys, panel.lanes, 1)
            if self.is_causal:
                self.hide_later_keys(scores, panel.lanes, keys, start - first)
            self.soften(scratch, panel.lanes, keys, start > 0)
            mixing = panel.mixing if keys == self.chunk else panel.last_mixing
            mixing.multiply(some_values, scores, zeros, sums, zeros, self.width, panel.lanes, 1)

        for j in starts(panel.lanes, lanes_of(scratch)):
            total = load(scratch, self.totals_at + j)
            factor = where(total == 0, 0.0, 1 / total) if self.zeroes_blind_queries else 1 / total
            scale_column(sums + j, panel.lanes, self.width, factor)
        panel.results.copy(sums, out + (at[3] + first * self.rows[3]), (1, self.width, queries))
        return 0

    @compiled
    def begin(self, panel: LinkedPanel, query: Pointer, queries: int, scratch: Pointer) -> None:
        """`most` starts from a finite number, so that a hidden key weighs zero even before any other is seen."""
        numbers = retyped(self.numbers, scratch)
        if queries < panel.lanes:
            clear(scratch, self.sums_at if self.is_masked else self.scores_at)
        panel.queries.copy(query, scratch, (1, self.depth, queries))
        clear(scratch + self.sums_at, self.width * panel.lanes)
        clear(scratch + self.totals_at, panel.lanes)
        for j in starts(panel.lanes, lanes_of(scratch)):
            scale_column(scratch + j, panel.lanes, self.depth, broadcast(numbers, SCALE))
            store(scratch, self.most_at + j, broadcast(numbers, LOWEST))

    @compiled
    def copy_mask(self, panel: LinkedPanel, mask: Pointer, scores: Pointer, keys: int, queries: int) -> None:
        if panel.mask.copier:
            panel.mask.copy(mask, scores, (1, keys, queries))
            return
        # All the queries share one row.
        for key in range(keys):
            for j in starts(panel.lanes, lanes_of(scores)):
                store(scores, key * panel.lanes + j, broadcast(mask, key * self.mask_steps[1]))

    @compiled
    def hide_later_keys(self, scores: Pointer, step: int, keys: int, lead: int) -> None:
        """The chunk's first key comes `lead` places after the block's first query."""
        hidden = broadcast(retyped(self.numbers, scores), HIDDEN)
        for key in range(max(-lead, 0), keys):
            for j in starts(min(lead + key, step), lanes_of(scores)):
                store(scores, key * step + j, hidden, lead + key - j)

    @compiled
    def soften(self, scratch: Pointer, step: int, keys: int, has_sums: bool) -> None:
        for j in starts(step, lanes_of(scratch)):
            scores, earlier = scratch + (self.scores_at + j), load(scratch, self.most_at + j)
            most = largest(scores, step, keys, earlier)
            decay = exp_of_negative(earlier - most)
            total = load(scratch, self.totals_at + j) * decay + weigh(scores, step, keys, most)
            store(scratch, self.most_at + j, most)
            store(scratch, self.totals_at + j, total)
            if has_sums:
                scale_column(scratch + (self.sums_at + j), step, self.width, decay)


KERNEL = Attention.kernel("gemm_attention", "two matrix products and a softmax, on scores that stay in the cache")
