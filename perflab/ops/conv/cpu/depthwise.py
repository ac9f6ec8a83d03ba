"""Depthwise convolution: each output channel sees one input channel.

With 9 to 49 multiply-adds per element there is little arithmetic to hide memory behind, and copying a
window first can double the time. So tiles read the image where it lies whenever they can. Vectors go along
channels, which suits channels-last and small images, or along pixels.
"""

import math
from collections.abc import Iterator
from functools import partial

from perflab.backends.cpu.boxes import Box
from perflab.backends.cpu.traffic import summed, threads_for
from perflab.core.kernel import Kernel, Work
from perflab.core.layout import ceil_divide, round_up
from perflab.ops.conv.cpu.blocks import Blocking, Extents
from perflab.ops.conv.cpu.depthwise_task import Parameters, Walk, depthwise
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile, compile_depthwise_tile
from perflab.ops.conv.cpu.frame import Window, make_frame, make_job, read_box
from perflab.ops.conv.cpu.packing import Panels, in_panels, in_place, packing_work
from perflab.ops.conv.cpu.results import Results
from perflab.ops.conv.cpu.setting import Program, Setting, conv_kernel
from perflab.ops.conv.cpu.tiles import Along
from perflab.ops.conv.problem import ConvProblem

FIXED_SIZES = (3, 5, 7)
# Eight sums keep the multiply-add units busy. Seven divides the sizes that halving 224 gives.
TILE_LENGTHS = (8, 7, 4, 1)
# Of a block with lanes along channels. Whole pixels stream best from memory, until their weights crowd the
# image out of the nearest cache. A tile walks down the rows, and prefetchers follow only so many of them.
MOST_VECTORS, MOST_ROWS = 12, 16


class Depthwise:
    def __init__(self, along: Along, fixed: bool, setting: Setting) -> None:
        self.along, self.setting, problem, lanes = along, setting, setting.problem, setting.lanes
        outputs = problem.output_shape[3 if along == "channels" else 2]
        length = min((n for n in TILE_LENGTHS if n <= outputs), key=lambda n: ceil_divide(outputs, n) * (n + 2))
        shape = (problem.filter_size[0], problem.stride[0]) if fixed else None
        partial_vector = along == "pixels" or problem.groups % lanes > 0
        self.tile = DepthwiseTile(along, shape, problem.filters, length, partial_vector, lanes)
        self.in_place = setting.strides.x[1 if along == "channels" else 3] == 1 and not setting.converts
        self.clips = 0 < max(map(max, problem.padding)) <= self.tile.clips
        self.copies = not self.in_place or (problem.is_padded and not self.clips)
        self.blocking = self.cut()

        rows, columns = problem.window_of(self.blocking.block)
        channels = self.blocking.block[2]
        if along == "channels":
            pixel = round_up(channels, lanes)
            self.window, self.window_channel = Window((1, 1), columns * pixel, pixel), 1
            window_size = rows * self.window.row
            self.results = Results.of(setting, self.blocking.block, filter_step=problem.filters)
        else:
            self.window = Window((1, 1), round_up(columns, lanes), 1)
            self.window_channel = rows * self.window.row
            window_size = channels * self.window_channel
            self.results = _planar_results(setting, self.blocking.block)
        self.read = read_box(setting, self.window, (rows, columns, channels), self.window_channel) if self.copies else None
        self.window_size = window_size if self.copies else 0
        self.scratch = self.window_size + self.results.scratch
        self.panels = Panels(
            problem.filters, problem.groups, problem.taps, round_up(problem.groups, lanes),
            problem.taps, problem.filters * problem.taps,
        )  # fmt: skip

    def cut(self) -> Blocking:
        """Blocks whose window fits the nearest cache if it is copied, and the next one if it is not."""
        setting, problem, lanes, length = self.setting, self.setting.problem, self.setting.lanes, self.tile.length
        batch, _, height, width = problem.output_shape
        budget = setting.target.l1_bytes // setting.dtype.itemsize if self.copies else setting.cache_elements(1)

        def fits(rows: int, columns: int, channels: int) -> bool:
            return math.prod(problem.window_of((rows, columns))) * channels <= budget

        if self.along == "channels":
            unit, most = lanes, (1 if setting.strides.x[1] != 1 else MOST_VECTORS) * lanes
            channels = _even_pieces(problem.groups, lanes, 1, most)[0]
            columns = next((n for n in _even_pieces(width, length, length) if fits(min(height, 4), n, channels)), None) or _even_pieces(width, length, length)[-1]
            row_options = _even_pieces(height, 1, 1, MOST_ROWS)
        else:
            unit, channels = 1, 1
            columns = _even_pieces(width, lanes, 1, 32 * lanes)[0]
            row_options = _even_pieces(height, length, length)
        rows = next((n for n in row_options if fits(n, columns, channels)), row_options[-1])
        if self.copies:
            spare = budget // math.prod(problem.window_of((rows, columns))) // unit * unit
            channels = _even_pieces(problem.groups, unit, 1, max(spare, channels))[0]

        threads = threads_for(problem.flops / 2 / lanes, problem.least_bytes, setting.target)
        blocking = partial(Blocking, (height, width, problem.groups), repeats=batch * problem.filters, threads=threads)
        options = [blocking((r, columns, c)) for r in [n for n in row_options if n <= rows][:threads] for c in _even_pieces(problem.groups, unit, 1, channels)[: threads if rows == height else 1]]
        return min(options, key=lambda option: option.turns * (math.prod(option.block) + 64 * lanes))

    def work(self) -> Work:
        setting, problem, lanes, length = self.setting, self.setting.problem, self.setting.lanes, self.tile.length
        weights = self.panels.elements(lanes)
        parts = [self.blocking.work(setting, weights), packing_work(setting, weights) if self.along == "channels" else {}]
        for (rows, columns, channels), count in self.blocking.shapes():
            lines, outputs, width = (rows, columns, channels) if self.along == "channels" else (channels, rows, columns)
            tiles = count * lines * ceil_divide(width, lanes) * ceil_divide(outputs, length)
            share = count * rows * columns * channels / math.prod(self.blocking.block)
            shared_loads = problem.filter_size[0] * ((length - 1) * problem.stride[1] + problem.filter_size[1])
            parts += [self.read.work(lanes, share) if self.read else {}, self.results.work(lanes, share)]
            parts.append({
                "multiply-adds": tiles * max(length, 7) * problem.taps,
                "tile loads": tiles * (shared_loads * problem.stride[1] if self.tile.fixed else length * problem.taps),
                "tile stores": tiles * length,
                "tile calls": count * ceil_divide(outputs, length),
            })
        return summed(*parts)

    def walk(self, channel: int, row: int, column: int, stride: tuple[int, ...]) -> Walk:
        if self.along == "channels":
            return Walk(row, column, column * stride[1])
        return Walk(row, channel, row * stride[0])

    def build(self) -> Program:
        setting, problem = self.setting, self.setting.problem
        if self.along == "channels":
            packing = in_panels(setting, self.panels)
            weight_steps = problem.taps * self.panels.panel, 1, self.panels.panel
        else:
            packing, weight_steps = in_place(setting), (0, problem.taps, problem.taps)
        parameters = Parameters(
            make_frame(setting, self.blocking, self.read, self.results.box, depthwise=True),
            self.window,
            compile_depthwise_tile(self.tile, setting.dtype),
            self.tile.length,
            self.along == "channels",
            problem.filter_size,
            problem.dilation,
            problem.span,
            self.window_size,
            self.in_place,
            self.clips,
            *weight_steps,
            self.walk(self.window_channel, self.window.row, self.window.column, problem.stride),
            self.walk(setting.strides.x[1], *setting.strides.x[2:], stride=problem.stride),
            self.walk(self.results.column, self.results.row, self.results.column, (1, 1)),
        )
        return Program(make_job(setting, depthwise, parameters, self.blocking, self.scratch), packing)


def _even_pieces(length: int, unit: int, least_remainder: int, most: int = 1 << 10) -> list[int]:
    """Sizes, largest first, that cut `length` into near-equal runs of `unit` with a usable remainder."""
    units = ceil_divide(length, unit)
    evenly = {ceil_divide(units, ceil_divide(units, n)) for n in range(1, min(units, max(most // unit, 1)) + 1)}
    sizes = sorted({min(n * unit, length) for n in evenly}, reverse=True)
    usable = [size for size in sizes if not 0 < length % size < least_remainder]
    return usable or [next(size for size in range(sizes[0], length + 1) if not 0 < length % size < least_remainder)]


def _planar_results(setting: Setting, block: Extents) -> Results:
    rows, columns, channels = block
    _, channel, row, column = setting.strides.out
    if column == 1 and not setting.converts:
        return Results(None, row, channel, 0)
    box = Box(block, (columns, 1, rows * columns), (row, column, channel))
    return Results(box, columns, rows * columns, rows * columns * channels)


def rejects_generic(problem: ConvProblem) -> str | None:
    return None if problem.is_depthwise else "needs several groups of one input channel"


def rejects_fixed(side: int, problem: ConvProblem) -> str | None:
    if reason := rejects_generic(problem):
        return reason
    if problem.filter_size != (side, side):
        return f"needs a {side}x{side} filter"
    if problem.stride not in ((1, 1), (2, 2)) or problem.dilation != (1, 1):
        return "needs stride 1 or 2 on both axes and no dilation"
    return "needs one filter per channel" if problem.filters > 1 else None


def _kernels() -> Iterator[Kernel[ConvProblem]]:
    summary = "depthwise, any filter, vectors along channels"
    yield conv_kernel("depthwise_generic", summary, partial(Depthwise, "channels", False), rejects_generic)
    directions: dict[Along, str] = {"channels": "", "pixels": "_pixels"}
    for side in FIXED_SIZES:
        for along, suffix in directions.items():
            name, summary = f"depthwise_{side}x{side}{suffix}", f"depthwise, {side}x{side} unrolled, vectors along {along}"
            yield conv_kernel(name, summary, partial(Depthwise, along, True), partial(rejects_fixed, side))


KERNELS = tuple(_kernels())
