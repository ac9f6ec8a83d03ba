"""Chooses the size of a block, for a kernel whose filters share their input."""

from itertools import product

from perflab.backends.cpu.gemm.macrokernel import BLOCK_SIZES
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.grid import Blocking


def block_output(
    design: Convolution,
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
    problem, threads = design.problem, design.threads()
    unit_rows, unit_columns, unit_filters = unit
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
