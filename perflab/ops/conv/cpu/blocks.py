"""Cuts the output into blocks, one per task: a rectangle of pixels by a run of filters."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES
from perflab.backends.cpu.records import Record
from perflab.backends.cpu.traffic import threads_for
from perflab.core.layout import Shape, ceil_divide, pieces, round_up


class Blocking(Record):
    """`whole` and `block` are (rows, columns, filters). There are `repeats` wholes: the groups, times the planes in
    bundles of `images`. The busiest thread runs `turns` tasks."""

    def __init__(self, whole: Shape, block: Shape, repeats: int, threads: int, images: int = 1) -> None:
        self.whole, self.block, self.repeats, self.threads, self.images = whole, block, repeats, threads, images
        self.counts = tuple(map(ceil_divide, whole, block))
        self.tasks = repeats * math.prod(self.counts)
        self.turns = ceil_divide(self.tasks, threads)

    def shapes(self) -> Iterator[tuple[int, int, int, float]]:
        """Each shape of block, smaller at the edges, with how many of them fall to the busiest thread."""
        share = self.repeats * self.turns / max(self.tasks, 1)
        for (rows, a), (columns, b), (filters, c) in product(*map(pieces, self.whole, self.block)):
            yield rows, columns, filters, a * b * c * share


def threads_of(design: Any) -> int:
    return threads_for(design.given.flops / 2 / design.lanes, design.given.least_bytes, design.target)


def block_output(
    design: Any,
    max_pixels: int,
    unit: Shape,
    pixel_cost: float = 8,
    filter_cost: float = 8,
    max_images: int = 1,
    side: str = "nc",
) -> Blocking:
    """Blocks of whole rows, or of part of one `unit`'s rows, that share evenly among the threads.

    Smaller blocks repeat work. Each block pays again for its pixels, at the price of `pixel_cost` more
    filters, and for its filters, at the price of `filter_cost` more pixels. `side` names the limit on the filters.
    """
    problem, threads, (unit_rows, unit_columns, unit_filters) = design.problem, threads_of(design), unit
    batch, _, height, width = problem.output_shape
    max_filters = design.parameter(side, problem.filters, BLOCK_SIZES, "most filters in a block, to a whole tile")
    whole_rows = min(height, unit_rows) * width <= max_pixels and height > 1
    length, step, other = (height, unit_rows, width) if whole_rows else (width, unit_columns, min(height, unit_rows))
    parts = ceil_divide(length, max(max_pixels // other // step, 1) * step)
    bundles = max(ceil_divide(batch, max(max_images, 1)), 1)

    def even(length: int, parts: int, unit: int) -> int:
        return min(round_up(ceil_divide(length, parts), unit), length)

    def option(cuts: int, filter_parts: int, images: int) -> Blocking:
        piece = even(length, cuts, step)
        filters = even(problem.filters, max(filter_parts, ceil_divide(problem.filters, max_filters)), unit_filters)
        block = (piece, other, filters) if whole_rows else (other, piece, filters)
        repeats = design.stack.volumes * ceil_divide(batch, images) * problem.groups
        return Blocking((height, width, problem.filters), block, repeats, threads, images)

    def cost(blocking: Blocking) -> float:
        rows, columns, filters = blocking.block
        return blocking.turns * (blocking.images * rows * columns + filter_cost) * (filters + pixel_cost)

    choices = product(
        sorted({parts, round_up(parts, threads), round_up(parts + threads, threads)}),
        sorted({1, threads, *(n for n in (2, 4, 8) if n < threads)}),
        sorted({ceil_divide(batch, n) or 1 for n in (bundles, round_up(bundles, threads))}),
    )
    return min((option(*choice) for choice in choices), key=cost)
