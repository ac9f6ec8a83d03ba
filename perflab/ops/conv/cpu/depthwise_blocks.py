"""Cuts a depthwise output into blocks. Its filters are the channels, so every cut divides the input too."""

import math

from perflab.core.layout import ceil_divide
from perflab.ops.conv.cpu.convolution import Convolution
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile
from perflab.ops.conv.cpu.grid import Blocking

# With lanes along channels, whole pixels stream best from memory, until their weights crowd the image out of
# the nearest cache. A tile walks down the rows, and prefetchers follow only so many of them.
MIN_VECTORS, MAX_VECTORS, MAX_ROWS = 4, 12, 16
# Of the nearest cache, for the weights and the window of one tile in each of a block's vectors.
TILE_SHARE = 2 / 3
# Starting a task costs about as much as this many vectors of output.
TASK_VECTORS = 64
# The counts of rows and of vectors that are worth trying.
SIZES = 1, 2, 4, 8, 16, 32, 64


def block_depthwise(design: Convolution, tile: DepthwiseTile, packs: bool, phases: int) -> Blocking:
    problem, lanes = design.problem, design.lanes
    length = tile.length * phases if tile.length > 1 else 1
    planes, _, height, width = problem.output_shape
    batch = design.stack.volumes * planes
    budget = design.target.l1_bytes // design.dtype.itemsize if packs else design.in_l2(1)

    def room(rows: int, columns: int) -> int:
        """How many channels of such a block's window fit."""
        return budget // math.prod(problem.window_of((rows, columns)), start=design.stack.taps)

    if tile.along == "channels":
        unit, max_rows = lanes, design.parameter("rows", MAX_ROWS, SIZES, "most rows in a block")
        meaning = "most vectors of channels in a block that is read in place"
        tile_bytes = (math.prod(problem.window_of((1, tile.length))) + problem.taps) * design.target.vector_bytes
        fitting = min(max(int(TILE_SHARE * design.target.l1_bytes / tile_bytes), MIN_VECTORS), MAX_VECTORS)
        vectors = 1 if tile.grouped else design.parameter("vectors", fitting, SIZES, meaning)
        channels = _even_pieces(problem.groups, lanes, most=lanes if packs else vectors * lanes)[0]
        widths = _even_pieces(width, length, least=length)
        columns = next((n for n in widths if room(min(height, 4), n) >= channels), widths[-1])
        heights = _even_pieces(height, 1, most=max_rows)
    else:
        unit = channels = 1
        vectors = design.parameter("vectors", 32, SIZES, "most vectors along a row of a block")
        columns = _even_pieces(width, lanes, most=vectors * lanes)[0]
        heights = _even_pieces(height, length, length, design.parameter("rows", 1024, SIZES, "most rows in a block"))
    heights = [n for n in heights if room(n, columns) >= channels] or heights[-1:]
    if (packs and not tile.grouped) or tile.along == "pixels":
        channels = max(room(heights[0], columns), channels)

    # A slightly smaller block may share more evenly among the threads.
    threads = design.threads()
    options = [
        Blocking((height, width, problem.groups), (rows, columns, run), batch * problem.filters, threads)
        for rows in heights[:threads]
        for run in _even_pieces(problem.groups, unit, most=channels)[: threads if rows == height else 1]
    ]
    return min(options, key=lambda option: option.turns * (math.prod(option.block) + TASK_VECTORS * lanes))


def _even_pieces(length: int, unit: int, least: int = 1, most: int = 1024) -> list[int]:
    """Sizes, largest first, that cut `length` into near-equal runs of `unit`, the last at `least` so long."""
    units = ceil_divide(length, unit)
    evenly = {ceil_divide(units, ceil_divide(units, n)) for n in range(1, min(units, max(most // unit, 1)) + 1)}
    sizes = sorted({min(n * unit, length) for n in evenly}, reverse=True)

    def usable(size: int) -> bool:
        return not 0 < length % size < least

    return list(filter(usable, sizes)) or [next(filter(usable, range(sizes[0], length + 1)))]
