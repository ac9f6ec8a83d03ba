"""Cuts the output into blocks, one per task: a rectangle of pixels by a run of filters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.core.layout import ceil_divide, round_up
from perflab.ops.conv.cpu.setting import Setting

Extents = tuple[int, int, int]


@dataclass(frozen=True)
class Blocking:
    """`whole` and `block` are (rows, columns, filters). There are `repeats` wholes: the groups, times the
    batch in bundles of `images`."""

    whole: Extents
    block: Extents
    repeats: int
    threads: int
    images: int = 1

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(map(ceil_divide, self.whole, self.block))

    @property
    def tasks(self) -> int:
        return self.repeats * math.prod(self.counts)

    @property
    def turns(self) -> int:
        """Tasks that the busiest thread runs."""
        return ceil_divide(self.tasks, self.threads)

    @property
    def full_turns(self) -> float:
        """The busiest thread's pixels, counted in whole blocks."""
        rows, columns, _ = self.block
        return sum(count * shape[0] * shape[1] for shape, count in self.shapes()) / (rows * columns)

    def shapes(self) -> Iterator[tuple[Extents, float]]:
        """Each shape of block, smaller at the edges, with how many of them fall to the busiest thread."""
        share = self.repeats * self.turns / max(self.tasks, 1)
        axes = [
            [(length, count) for length, count in ((block, whole // block), (whole % block, 1)) if length]
            for whole, block in zip(self.whole, self.block, strict=True)
        ]
        for (rows, a), (columns, b), (filters, c) in product(*axes):
            yield (rows, columns, filters), a * b * c * share

    def bundles(self, batch: int) -> list[tuple[int, float]]:
        """The images in a bundle, fewer in the last, with the share of bundles that have so many."""
        whole, left = divmod(batch, self.images)
        total = max(whole + (left > 0), 1)
        return [(self.images, whole / total), *[(left, 1 / total)] * (left > 0)]

    def work(self, setting: Setting, weight_elements: int) -> dict[str, float]:
        """The terms that all kernels share: overheads, and bytes from beyond each cache."""
        problem, target = setting.problem, setting.target
        rows, columns, filter_blocks = self.counts
        weights = weight_elements * setting.dtype.itemsize
        images = problem.least_bytes - math.prod(problem.weight_shape) * problem.dtype.itemsize
        # A task's weights are still there for the next task only if they fit in the core's own cache.
        per_task = weights / (problem.groups * filter_blocks)
        rereads = self.repeats // problem.groups * rows * columns if per_task > target.l2_bytes / 2 else 0
        threads = min(self.threads, max(self.tasks, 1))
        return {
            "tasks": self.turns,
            "weight bytes reread": weights * rereads / threads,
            **traffic(images + weights, threads, target),
        }


def block_output(
    setting: Setting,
    most_pixels: int,
    filter_unit: int,
    pixel_unit: tuple[int, int] = (1, 1),
    pixel_cost: float = 8,
    filter_cost: float = 8,
    most_images: int = 1,
) -> Blocking:
    """Blocks of whole rows, or of part of one unit's rows, that share evenly among the threads.

    Smaller blocks repeat work. Each block pays again for its pixels, at the price of `pixel_cost` more
    filters, and for its filters, at the price of `filter_cost` more pixels.
    """
    problem = setting.problem
    batch, _, height, width = problem.output_shape
    unit_rows, unit_columns = pixel_unit
    threads = threads_for(problem.flops / 2 / setting.lanes, problem.least_bytes, setting.target)

    def even(length: int, parts: int, unit: int) -> int:
        return min(round_up(ceil_divide(length, parts), unit), length)

    def options() -> Iterator[Blocking]:
        whole_rows = min(height, unit_rows) * width <= most_pixels and height > 1
        length, unit = (height, unit_rows) if whole_rows else (width, unit_columns)
        most = most_pixels // (width if whole_rows else min(height, unit_rows))
        parts = ceil_divide(length, max(most // unit, 1) * unit)
        bundles = ceil_divide(batch, max(most_images, 1))
        for cuts, filter_parts, images in product(
            sorted({parts, round_up(parts, threads), round_up(parts + threads, threads)}),
            sorted({1, threads, *(n for n in (2, 4, 8) if n < threads)}),
            sorted({ceil_divide(batch, max(n, 1)) or 1 for n in (bundles, round_up(bundles, threads))}),
        ):
            piece = even(length, cuts, unit)
            rows, columns = (piece, width) if whole_rows else (min(height, unit_rows), piece)
            block = rows, columns, even(problem.filters, filter_parts, filter_unit)
            repeats = ceil_divide(batch, images) * problem.groups
            yield Blocking((height, width, problem.filters), block, repeats, threads, images)

    def cost(blocking: Blocking) -> float:
        rows, columns, filters = blocking.block
        return blocking.turns * (blocking.images * rows * columns + filter_cost) * (filters + pixel_cost)

    return min(options(), key=cost)
