"""What every conv kernel shares. A task finds its block, packs a window of the input, computes, and finishes the block.

Each step of a plan takes the records that it depends on, and returns its own:

    cut                                 Grid            which block each task makes
    packed_weights, plain_weights       Weights         where the block's weights lie
    place_window                        Window          how its input is packed into scratch
    place_results                       Results         where its sums go
    place_epilogue, when building       BlockEpilogue   what is then done to them

Triples are (rows, columns, channels).
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from perflab.backends.cpu.boxes import Box
from perflab.backends.cpu.design import Design, Rejected
from perflab.backends.cpu.gemm.macrokernel import UNBOUNDED, Gemm, Macrokernel
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.traffic import summed, threads_for, traffic
from perflab.core.kernel import Executable, Packing, Work
from perflab.core.layout import Layout, Shape, arranged, ceil_divide, dense_strides, layout_of, round_up
from perflab.core.target import Target
from perflab.ops.conv.cpu.epilogue import NO_SWEEP, Sweep
from perflab.ops.conv.cpu.grid import Blocking, Coordinates, Grid, Strides
from perflab.ops.conv.cpu.operands import BlockEpilogue, Input, Results, WeightForm, Weights, Window
from perflab.ops.conv.cpu.stack import Stack
from perflab.ops.conv.problem import ConvProblem

# Each output is within this share of the sum of its own terms' sizes.
TOLERANCE = 1e-4
# A core multiplies a weight by about so many rows of A in the time that memory takes to deliver it.
ROWS_TO_HIDE_MEMORY = 16
MAX_ROWS_TO_PREFETCH = 256
# A calibration calls cold layers from Python, which is then cold too. A chain of jobs does not pay that.
COLD_CALLS = "cold calls"
# The place of the first array after x, the weights and the bias.
FIRST_OPERAND = 3
# The bias, as an array of the output's shape.
_BIAS = Strides(volume=0, plane=0, channel=1, row=0, column=0)


@dataclass(frozen=True)
class Arrays:
    """The strides of x, of the prologue's operands `beside_x`, of the epilogue's `operands`, and of the output.

    That of an input's planes leads to the first that the next plane of the output sees. x's own lie `x_plane` apart.
    """

    x: Strides
    x_plane: int
    beside_x: Sequence[Strides]
    operands: Sequence[Strides]
    out: Strides


class Convolution(Design):
    """The `task` takes x, the weights, the bias, all arrays for the prologue and the epilogue, and the output.

    `given` is the problem as it was posed, with so many `channels` in a group. `problem` is that of its planes, as a
    batch of images. If it `converts`, the arrays have a narrower type than the arithmetic.
    """

    given: ConvProblem
    problem: ConvProblem
    stack: Stack
    arrays: Arrays
    channels: int
    converts: bool
    weight_layout: Layout

    # Every kernel assigns these, and `work` and `executable` read them.
    grid: Grid
    weights: Weights
    window: Window
    results: Results

    # A block shrinks to one pixel and no further, so a huge dilation can still ask for a huge window.
    max_scratch_bytes: float = 64 << 20

    def __init__(self, given: ConvProblem, target: Target, strides: Sequence[Any], chosen: Mapping[str, int]) -> None:
        super().__init__(given, target, strides, chosen)
        self.given = given
        self.problem = given.by_planes() if given.rank == 3 else given
        self.stack = Stack(given)
        self.channels = given.channels
        self.converts = self.dtype != given.dtype
        # With one channel or one tap the two orders are the same, and count as channels-first.
        self.weight_layout = layout_of(given.weight_shape, strides[1]) if given.channels > 1 else "channels_first"
        x, *further, out = map(_by_planes, (strides[0], *strides[FIRST_OPERAND:]))
        count = given.prologue.array_count if given.prologue else 0
        strided, *beside_x = (each._replace(plane=each.plane * self.stack.stride) for each in (x, *further[:count]))
        self.arrays = Arrays(strided, x.plane, beside_x, further[count:], out)

    def needs_flat_filter(self) -> None:
        if not self.stack.is_flat:
            raise Rejected("needs a filter one plane deep, and no padding along the depth")

    def needs_short_sum(self, additions: int) -> None:
        """For a kernel that makes so many `additions` to one running sum, whose roundings may all fall one way."""
        if additions > (most := int(TOLERANCE / np.finfo(self.dtype).epsneg)):
            raise Rejected(f"one running sum of over {most:,} terms would round too much")

    def threads(self) -> int:
        """How many the problem has work for."""
        return threads_for(self.given.flops / 2 / self.lanes, self.given.least_bytes, self.target)

    def tap_pitch(self) -> int:
        """How far apart a packed window keeps its taps' channels. The sum visits all the taps for one channel in turn,
        so at a large power of two they would all compete for one set of L1."""
        channels = self.problem.channels
        if self.problem.taps > 1 and channels * self.dtype.itemsize % (8 * CACHE_LINE) == 0:
            return channels + CACHE_LINE // self.dtype.itemsize
        return channels

    def cut(self, blocking: Blocking, is_depthwise: bool = False) -> Grid:
        problem, planes = self.problem, self.problem.input_shape[0]
        (top, _), (left, _) = problem.padding
        return Grid(
            blocking=blocking,
            groups=problem.filters if is_depthwise else problem.groups,
            planes=planes,
            bundles=ceil_divide(planes, blocking.images),
            stride=(self.stack.stride, *problem.stride),
            padding=(self.stack.padding, top, left),
            is_depthwise=is_depthwise,
        )

    def plain_weights(self, grid: Grid) -> Weights:
        """For a task that reads them filter after filter, as they were given."""
        steps = grid.steps_of(_BIAS._replace(channel=self.problem.depth))
        return Weights(WeightForm(self.weight_layout, None), steps, grid.steps_of(_BIAS))

    def packed_weights(self, grid: Grid, packer: Packer, depth: int, layout: Layout | None = None) -> Weights:
        """Each filter takes `depth` elements of a panel. The packer takes any layout, unless one is named."""
        steps = Coordinates(group=packer.group_size, filter=depth)
        return Weights(WeightForm(layout or self.weight_layout, packer), steps, grid.steps_of(_BIAS))

    def place_window(
        self,
        grid: Grid,
        extents: Shape,
        strides: Shape,
        size: int,
        skip: Shape = (1, 1),
        packs: int = 1,
        next_tap: int | None = None,
    ) -> Window:
        """For boxes of `extents`. By default, the taps in depth follow one another as further channels."""
        problem, x = self.problem, self.arrays.x
        if self.reserve(size) != 0:
            raise RuntimeError("the window must be the first area of scratch")
        if grid.is_depthwise:
            steps = Coordinates(x.volume, x.plane, filter=x.channel)
        else:
            steps = Coordinates(x.volume, x.plane, group=x.channel * self.channels)
        source = Input(
            stack=self.stack,
            size=problem.input_shape[2:],
            strides=(x.row, x.column, x.channel),
            plane=self.arrays.x_plane,
            steps=steps,
            stride=problem.stride,
            span=problem.span,
        )
        reads = x.row * skip[0], x.column * skip[1], x.channel
        box = Box(extents, reads, strides, (self.stored, self.computed) if size else ())
        if problem.prologue and (grid.is_depthwise or self.converts or not size or strides[2] != 1):
            raise Rejected("a prologue needs a kernel that packs all its input, with vectors along the channels")
        prologue = problem.prologue.sweep(box, self.steps_beside_x(), skip) if problem.prologue else NO_SWEEP
        next_tap = next_tap or extents[2] * strides[2]
        return Window(source, box, strides, size, skip, packs, next_tap, prologue, self.reserve_table(prologue))

    def steps_beside_x(self) -> dict[int, Coordinates]:
        """By place, for a position in the input."""
        return {
            place: Coordinates(volume, plane // self.stack.stride, channel * self.channels, row, column, channel)
            for place, (volume, plane, channel, row, column) in enumerate(self.arrays.beside_x, FIRST_OPERAND)
        }

    def reserve_table(self, sweep: Sweep) -> int:
        """Three 64-bit words for each array."""
        return self.reserve(6 * sweep.length)

    def place_results(self, grid: Grid, strides: Shape, size: int, in_place: bool) -> Results:
        """Results have `strides` in `size` elements of scratch, unless they can be written `in_place`."""
        block, out_steps = grid.blocking.block, grid.steps_of(self.arrays.out)
        out = out_steps.within_block
        if in_place and not self.converts:
            return Results(Box(block, out, out, ()), out, at=0, size=0, out_steps=out_steps)
        box = Box(block, strides, out, (self.computed, self.stored))
        return Results(box, strides, self.reserve(size * grid.blocking.images), size, out_steps)

    def place_results_by_pixel(self, grid: Grid, flat: bool = False) -> Results:
        """For vectors along the filters. `flat` asks that the block's pixels be evenly spaced from row to row."""
        rows, columns, filters = grid.blocking.block
        out, pixel = grid.steps_of(self.arrays.out), round_up(filters, self.lanes)
        is_even = not flat or rows == 1 or out.row == columns * out.column
        in_place = 1 in (out.filter, filters) and is_even
        return self.place_results(grid, (columns * pixel, pixel, 1), rows * columns * pixel, in_place)

    def arithmetic(self) -> Iterable[Work]:
        """The work of the kernel's own loops."""
        raise NotImplementedError

    def work(self) -> Work:
        problem, blocking, packer = self.problem, self.grid.blocking, self.weights.form.packer
        rows, columns, filter_blocks = blocking.counts
        given_bytes = math.prod(problem.weight_shape) * problem.dtype.itemsize
        weight_bytes = self.weight_elements() * self.dtype.itemsize
        # A task's weights are still there for the next task only if they fit in the core's own cache.
        spills = weight_bytes / (problem.groups * filter_blocks) > self.target.l2_bytes / 2
        rereads = blocking.repeats // problem.groups * rows * columns if spills else 0
        threads, copied = min(blocking.threads, blocking.tasks or 1), self.blocks_copied()
        return summed(
            {"tasks": blocking.turns, "weight bytes reread": weight_bytes * rereads / threads},
            self.fetching(weight_bytes / min(threads, problem.groups * filter_blocks)),
            traffic(self.given.least_bytes - given_bytes + weight_bytes, threads, self.target),
            packer.work() if packer and not problem.prepared else {},
            self.window.box.work(self.lanes, copied * self.window.packs * self.planes_packed()),
            self.results.box.work(self.lanes, copied),
            *self.arithmetic(),
        )

    def blocks_copied(self) -> float:
        """The busiest thread's pixels, counted in whole blocks."""
        blocking = self.grid.blocking
        pixels = sum(shape.rows * shape.columns * shape.times for shape in blocking.shapes())
        return blocking.images * pixels / math.prod(blocking.block[:2])

    def planes_packed(self) -> float:
        """For each plane of the output."""
        return self.stack.taps

    def fetching(self, size_bytes: float) -> Work:
        """Cold weights come from memory. Prefetching hides that behind the arithmetic, as far as there is enough."""
        exposed = max(1 - self.gemm_rows() / ROWS_TO_HIDE_MEMORY, 0.0)
        cold_bytes = size_bytes if self.problem.cold else 0.0
        fetched = {"cold weight bytes": cold_bytes, "cold weight bytes exposed": cold_bytes * exposed}
        return {COLD_CALLS: self.problem.cold, **fetched}

    def gemm_rows(self) -> int:
        """How many rows of A share a weight, in one image or volume."""
        return math.prod(self.problem.output_shape[2:]) * self.planes_of_one()

    def planes_of_one(self) -> int:
        return self.problem.input_shape[0] if self.given.rank == 3 else 1

    def weight_elements(self) -> int:
        packer = self.weights.form.packer
        return packer.size if packer else math.prod(self.problem.weight_shape)

    def prefetches(self) -> bool:
        """It costs a few instructions in each step of the sum, which a weight that many rows share does not repay."""
        spills = self.weight_elements() > self.in_l2(self.grid.blocking.threads)
        return (self.problem.cold or spills) and self.gemm_rows() < MAX_ROWS_TO_PREFETCH

    def place_epilogue(
        self, can_clamp: bool = True, can_add: Callable[[Coordinates], bool] = lambda steps: False
    ) -> BlockEpilogue:
        """Takes the epilogue into the kernel's own arithmetic if it can. `can_add` is asked of a residual's steps."""
        epilogue = self.problem.epilogue
        operands = dict(
            enumerate(map(self.grid.steps_of, self.arrays.operands), FIRST_OPERAND + len(self.arrays.beside_x))
        )
        if epilogue and epilogue.inline and can_clamp:
            addend, bounds = epilogue.inline
            steps = operands[addend] if addend else Coordinates()
            if not addend or (not self.converts and can_add(steps)):
                return BlockEpilogue(True, addend, steps, np.array(bounds, self.dtype), NO_SWEEP, 0)
        block = Box(self.results.box.extents, self.results.strides, self.results.strides, ())
        sweep = epilogue.sweep(block, operands) if epilogue else NO_SWEEP
        unbounded = np.array(UNBOUNDED, self.dtype)
        return BlockEpilogue(False, 0, Coordinates(), unbounded, sweep, self.reserve_table(sweep))

    def link_gemm(
        self, gemm: Gemm, epilogue: BlockEpilogue, channels: np.ndarray, rows: np.ndarray, columns: np.ndarray
    ) -> Macrokernel:
        """From the offsets in the window of each channel and tap. The sum runs in the order that the weights lie in."""
        planes = np.arange(self.stack.taps) * self.window.next_tap
        offsets = reduce(np.add.outer, (channels, planes, rows, columns))
        if self.weights.form.layout == "channels_last":
            offsets = np.moveaxis(offsets, 0, -1)
        bounds = epilogue.bounds.tolist() if epilogue.is_inlined else None
        addend_strides = (epilogue.addend_steps.row, epilogue.addend_steps.column) if epilogue.addend else None
        return gemm.link(offsets, self.prefetches(), bounds, addend_strides)

    def executable(self) -> Executable:
        """Weights may have gaps, and the bias may have gaps, be float16 or be left out."""
        pointers = self.stored, self.computed, self.computed, ..., self.stored, self.computed
        job = self.job(pointers, self.grid.blocking.tasks, self.grid.blocking.threads)

        shape, dtype = self.given.weight_shape, self.dtype
        packer, layout = self.weights.form.packer, self.weights.form.layout
        steps = zip(shape, self.strides[1], dense_strides(shape, layout), strict=True)
        has_gaps = any(length > 1 and step != dense for length, step, dense in steps)
        packings = {}
        if packer:
            pack = (lambda weight: packer.pack(arranged(weight, layout))) if has_gaps else packer.pack
            packings[1] = Packing(packer.key, pack)
        elif has_gaps or self.converts:
            packings[1] = Packing("in place", lambda weight: arranged(weight, layout, dtype))
        if self.strides[2] != (1,) or self.converts:
            zeros = np.zeros(shape[0], dtype)
            packings[2] = Packing("bias", lambda bias: zeros if bias is None else np.ascontiguousarray(bias, dtype))
        return Executable(job.run, job.routines + (packer.link() if packer else []), packings)


def _by_planes(strides: Shape) -> Strides:
    """From those of a batch of images or of volumes."""
    if len(strides) == 4:
        return Strides(0, *strides)
    volume, channel, plane, row, column = strides
    return Strides(volume, plane, channel, row, column)
