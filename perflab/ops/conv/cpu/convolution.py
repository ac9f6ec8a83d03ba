"""What every conv kernel shares. A task finds its block, packs a window of the input, computes, and finishes the block.

Packing a window into scratch pads it, aligns it, widens float16 and changes its memory order in one pass. Results
go straight to the output if they can, and through scratch if not. That is how each kernel serves every layout and view
with one inner loop.
"""

import math
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.boxes import Box, clear
from perflab.backends.cpu.design import Design, Rejected
from perflab.backends.cpu.gemm.macrokernel import Gemm
from perflab.backends.cpu.gemm.pack import Packer
from perflab.backends.cpu.machine import call, data_of, integers_at, retyped
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.records import compiled
from perflab.backends.cpu.traffic import summed, traffic
from perflab.backends.cpu.types import Pointer
from perflab.core.kernel import Executable, Packing, Work
from perflab.core.layout import Shape, arranged, ceil_divide, dense_strides, layout_of, round_up
from perflab.ops.conv.cpu.blocks import Blocking
from perflab.ops.conv.cpu.epilogue import NO_SWEEP, Inline
from perflab.ops.conv.cpu.stack import Stack
from perflab.ops.conv.problem import ConvProblem

# Each output is within this share of the sum of its own terms' sizes.
TOLERANCE = 1e-4
# A core multiplies a weight by about so many rows of A in the time that memory takes to deliver it.
ROWS_TO_HIDE_MEMORY = 32
MAX_ROWS_TO_PREFETCH = 256
# A calibration calls cold layers from Python, which is then cold too. A chain of jobs does not pay that.
COLD_CALLS = "cold calls"


class Block(NamedTuple):
    """`at` is its first output's (volume, plane, group, row, column, filter).

    `front`, `top` and `left` place its first window.
    """

    at: Shape
    rows: int
    columns: int
    filters: int
    front: int
    top: int
    left: int


def offset(block: Block, steps: Shape) -> int:
    """Where a block starts in an array that has these steps for the six coordinates."""
    (volume, plane, group, row, column, filter_), (a, b, c, d, e, f) = block.at, steps
    return volume * a + plane * b + group * c + row * d + column * e + filter_ * f


class Convolution(Design):
    """A `plan` calls `cut`, `place_window` and `place_results`, in that order. Triples are (rows, columns, channels).

    The `task` takes x, the weights, the bias, all arrays for the epilogue, and the output. With no `_packer`, it reads
    the weights where they lie.

    `given` is the problem as it was posed. `problem` and `strides` are those of its planes, as a batch of images.
    """

    # A block shrinks to one pixel and no further, so a huge dilation can still ask for a huge window.
    max_scratch_bytes: float = 64 << 20
    problem: ConvProblem
    gemm: Gemm
    _packer: Packer | None = None

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        given, (x, weight, bias, *others) = self.problem, self.strides
        self.given, self._given_strides, self.stack = given, self.strides, Stack(given)
        self.converts, self.addend, self.addend_steps, self._is_inlined = self.dtype != given.dtype, 0, (0,) * 6, False
        # With one channel or one tap the two orders are the same, and count as channels-first.
        self.weight_layout = layout_of(given.weight_shape, weight) if given.channels > 1 else "channels_first"
        self._volume_steps = [steps[0] * (given.rank == 3) for steps in (x, *others)]
        if given.rank == 3:
            x, *others = ((steps[2], steps[1], *steps[3:]) for steps in (x, *others))
            self.problem = given.by_planes()
        self.x_plane, self.strides = x[0], [(x[0] * self.stack.stride, *x[1:]), weight, bias, *others]

    def needs_flat_filter(self) -> None:
        if not self.stack.is_flat:
            raise Rejected("needs a filter one plane deep, and no padding along the depth")

    def needs_short_sum(self, additions: int) -> None:
        """For a kernel that makes so many `additions` to one running sum, whose roundings may all fall one way."""
        if additions > (most := int(TOLERANCE / np.finfo(self.dtype).epsneg)):
            raise Rejected(f"one running sum of over {most:,} terms would round too much")

    def cut(self, blocking: Blocking, depthwise: bool = False) -> None:
        """In `depthwise` blocks the filters are the channels, and the groups are the channel multiplier."""
        problem, (plane, channel, row, column), volumes = self.problem, self.strides[0], self._volume_steps
        self.blocking, self.channels = blocking, problem.channels // self.stack.taps
        self.bundles = ceil_divide(problem.input_shape[0], blocking.images)
        self.groups = problem.filters if depthwise else problem.groups
        self.input_size, self.stride, self.span = problem.input_shape[2:], problem.stride, problem.span
        self.padding, self.x_strides = (problem.padding[0][0], problem.padding[1][0]), (row, column, channel)
        self.x_steps = volumes[0], plane, *((0, 0, 0, channel) if depthwise else (channel * self.channels, 0, 0, 0))
        group, filter_ = (1, problem.filters) if depthwise else (problem.filters, 1)
        arrays = zip((0, *volumes[1:]), ((0, 1, 0, 0), *self.strides[3:]), strict=True)
        self.bias_steps, *self._operand_steps, self.out_steps = (
            (volume, plane, channel * group, row, column, channel * filter_)
            for volume, (plane, channel, row, column) in arrays
        )
        self.weight_steps = tuple(step * problem.depth for step in self.bias_steps)

    def inline_epilogue(self, can_add: Callable[[Shape], bool] = lambda steps: False) -> Inline | None:
        """Takes the epilogue into the kernel's own arithmetic if it can. `can_add` is asked of a residual's steps."""
        inline = self.problem.epilogue and self.problem.epilogue.inline
        steps = self._operand_steps[inline.addend - 3] if inline and inline.addend else self.addend_steps
        if not inline or (inline.addend and (self.converts or not can_add(steps[3:]))):
            return None
        self.addend, self.addend_steps, self._is_inlined = inline.addend, steps, True
        return inline

    def pack_weights(self, packer: Packer, depth: int) -> None:
        """Each filter takes `depth` elements of a panel."""
        self._packer, self.weight_steps = packer, (0, 0, packer.group_size, 0, 0, depth)

    def place_window(self, extents: Shape, strides: Shape, size: int, skip: Shape = (1, 1), packs: int = 1) -> None:
        """Scratch starts with `size` elements of window, into which a task `packs` so many boxes of `extents`.

        A box holds every `skip`-th row and column of one plane, and that of the next tap in depth starts `next_tap`
        further on. With no size, x is read where it lies.
        """
        self.next_tap = extents[2] * strides[2]
        (row, column, channel), self.skip, self.packs, self.window_size = self.x_strides, skip, packs, size
        reads = row * skip[0], column * skip[1], channel
        self.window = Box(extents, reads, strides, (self.stored, self.computed) if size else ())
        self.reserve(size)

    def place_results(self, strides: Shape, size: int, in_place: bool) -> None:
        """Results have `strides` in `size` elements of scratch, unless they can be written `in_place`."""
        out, pointers = self.out_steps[3:], (self.computed, self.stored)
        if in_place and not self.converts:
            strides, size, pointers = out, 0, ()  # type: ignore[assignment]
        self.results, self.results_size = Box(self.blocking.block, strides, out, pointers), size
        self.results_at = self.reserve(size * self.blocking.images)

    def place_results_by_pixel(self, flat: bool = False) -> None:
        """For vectors along the filters. `flat` asks that the block's pixels be evenly spaced from row to row."""
        (rows, columns, filters), (row, column, channel) = self.blocking.block, self.out_steps[3:]
        pixel, evenly = round_up(filters, self.lanes), not flat or rows == 1 or row == columns * column
        self.place_results((columns * pixel, pixel, 1), rows * columns * pixel, 1 in (channel, filters) and evenly)

    @compiled
    def locate(self, index: int, image: int) -> Block:
        """The block of a task, in one `image` of its bundle. Neighbouring tasks share their weights."""
        (height, width, total), (rows, columns, filters) = self.blocking.whole, self.blocking.block
        down, across, deep = self.blocking.counts
        rest, column = index // across, index % across * columns
        rest, row = rest // down, rest % down * rows
        rest, first = rest // deep, rest % deep * filters
        rest, group = rest // self.groups, rest % self.groups
        volume, plane = rest // self.bundles, rest % self.bundles * self.blocking.images + image
        top, left = row * self.stride[0] - self.padding[0], column * self.stride[1] - self.padding[1]
        return Block(
            (volume, plane, group, row, column, first),
            min(rows, height - row), min(columns, width - column), min(filters, total - first),
            plane * self.stack.stride - self.stack.padding, top, left,
        )  # fmt: skip

    @compiled
    def window_of(self, block: Block) -> Shape:
        return (block.rows - 1) * self.stride[0] + self.span[0], (block.columns - 1) * self.stride[1] + self.span[1]

    @compiled
    def meets_padding(self, block: Block, window: Shape) -> bool:
        (height, width), (rows, columns) = self.input_size, window
        return min(block.top, block.left, height - block.top - rows, width - block.left - columns) < 0

    @compiled
    def input_at(self, block: Block, x: Pointer) -> Pointer:
        """The corner of the block's first window, which may lie in the padding."""
        corner = block.top * self.x_strides[0] + block.left * self.x_strides[1] - self.stack.padding * self.x_plane
        return x + (offset(block, self.x_steps) + corner)

    @compiled
    def clear_padding(self, block: Block, scratch: Pointer) -> None:
        if self.meets_padding(block, self.window_of(block)) or self.stack.taps_inside(block.front)[1] < self.stack.taps:
            clear(scratch, self.window_size)

    @compiled
    def pack_window(self, block: Block, x: Pointer, target: Pointer, shift: Shape, extents: Shape) -> None:
        """The same box of each plane under the filter."""
        first, taps = self.stack.taps_inside(block.front)
        for tap in range(first, first + taps):
            source = x + tap * self.stack.dilation * self.x_plane
            self.pack_plane(block, source, target + tap * self.next_tap, shift, extents)

    @compiled
    def pack_plane(self, block: Block, x: Pointer, target: Pointer, shift: Shape, extents: Shape) -> None:
        """Copy a box that starts `shift` from the block's first window. What falls on padding is left alone."""
        (skip_y, skip_x), (down, across), (rows, columns, channels), window = self.skip, shift, extents, self.window
        top, left = block.top + down, block.left + across
        row, column = max(-(top // skip_y), 0), max(-(left // skip_x), 0)
        rows = min(rows, -((top - self.input_size[0]) // skip_y)) - row
        columns = min(columns, -((left - self.input_size[1]) // skip_x)) - column
        if min(rows, columns) > 0:
            start = (down + row * skip_y) * self.x_strides[0] + (across + column * skip_x) * self.x_strides[1]
            target += row * window.writes[0] + column * window.writes[1]
            window.copy(self.input_at(block, x) + start, target, (rows, columns, channels))

    @compiled
    def results_of(self, block: Block, out: Pointer, scratch: Pointer) -> Pointer:
        if self.results.copier:
            return scratch + self.results_at
        return retyped(out + offset(block, self.out_steps), scratch)

    @compiled
    def addend_of(self, block: Block, arrays: Pointer, like: Pointer) -> Pointer:
        """The block's part of the residual, if the kernel is to add one."""
        return retyped(integers_at(data_of(arrays[self.addend])), like) + offset(block, self.addend_steps)

    @compiled
    def finish(self, block: Block, results: Pointer, arrays: Pointer, out: Pointer, scratch: Pointer) -> None:
        """Apply the epilogue, and copy the results out if they are in scratch."""
        extents = block.rows, block.columns, block.filters
        if self.sweep.apply:
            call(self.sweep.apply, self.sweep, block.at, extents, results, arrays, scratch + self.sweep_at)
        if self.results.copier:
            self.results.copy(results, out + offset(block, self.out_steps), extents)

    def arithmetic(self) -> Iterable[Work]:
        return self.gemm.work()

    def blocks_copied(self) -> float:
        """The busiest thread's pixels, counted in whole blocks."""
        pixels = sum(rows * columns * count for rows, columns, _, count in self.blocking.shapes())
        return self.blocking.images * pixels / math.prod(self.blocking.block[:2])

    def planes_packed(self) -> float:
        """For each plane of the output."""
        return self.stack.taps

    def work(self) -> Work:
        problem, blocking, packer, copied = self.problem, self.blocking, self._packer, self.blocks_copied()
        plain, (rows, columns, filter_blocks) = math.prod(problem.weight_shape), blocking.counts
        weights = self.weight_elements() * self.dtype.itemsize
        # A task's weights are still there for the next task only if they fit in the core's own cache.
        spill = weights / (problem.groups * filter_blocks) > self.target.l2_bytes / 2
        rereads = spill * (blocking.repeats // problem.groups * rows * columns)
        threads = min(blocking.threads, blocking.tasks or 1)
        return summed(
            {"tasks": blocking.turns, "weight bytes reread": weights * rereads / threads},
            self.fetching(weights / min(threads, problem.groups * filter_blocks)),
            traffic(self.given.least_bytes - plain * problem.dtype.itemsize + weights, threads, self.target),
            packer.work() if packer and not problem.prepared else {},
            self.window.work(self.lanes, copied * self.packs * self.planes_packed()),
            self.results.work(self.lanes, copied),
            *self.arithmetic(),
        )

    def fetching(self, size_bytes: float) -> Work:
        """Cold weights come from memory. Prefetching hides that behind the arithmetic, as far as there is enough."""
        exposed = max(1 - self.gemm_rows() / ROWS_TO_HIDE_MEMORY, 0.0)
        size_bytes *= self.problem.cold
        fetched = {"cold weight bytes": size_bytes, "cold weight bytes exposed": size_bytes * exposed}
        return {COLD_CALLS: self.problem.cold, **fetched}

    def tap_pitch(self) -> int:
        """How far apart a packed window keeps its taps' channels. The sum visits all the taps for one channel in turn,
        so at a large power of two they would all compete for one set of L1."""
        channels = self.problem.channels
        collides = self.problem.taps > 1 and channels * self.dtype.itemsize % (8 * CACHE_LINE) == 0
        return channels + collides * CACHE_LINE // self.dtype.itemsize

    def gemm_rows(self) -> int:
        """How many rows of A share a weight, in one image or volume."""
        return math.prod(self.problem.output_shape[2:]) * self.planes_of_one()

    def planes_of_one(self) -> int:
        return self.problem.input_shape[0] if self.given.rank == 3 else 1

    def prefetches(self) -> bool:
        """It costs two instructions in each step of the sum, which a weight that many rows share does not repay."""
        spills = self.weight_elements() > self.in_l2(self.blocking.threads)
        return (self.problem.cold or spills) and self.gemm_rows() < MAX_ROWS_TO_PREFETCH

    def weight_elements(self) -> int:
        return self._packer.size if self._packer else math.prod(self.problem.weight_shape)

    def link_gemm(
        self, channels: np.ndarray, rows: np.ndarray, columns: np.ndarray, can_add: Callable[[Shape], bool]
    ) -> None:
        """From the offsets in the window of each channel and tap. The sum runs in the order that the weights lie in."""
        if inline := self.inline_epilogue(can_add):
            self.gemm.finish_with(inline.bounds, self.addend_steps[3:5] if inline.addend else None)
        offsets = reduce(np.add.outer, (channels, np.arange(self.stack.taps) * self.next_tap, rows, columns))
        in_order = offsets if self.weight_layout == "channels_first" else np.moveaxis(offsets, 0, -1)
        self.gemm.link(in_order, self.prefetches())

    def build(self) -> Executable:
        """Weights may have gaps, and the bias may have gaps, be float16 or be left out."""
        epilogue, packer, dtype, layout = self.problem.epilogue, self._packer, self.dtype, self.weight_layout
        self.sweep = (
            epilogue.sweep(self.results, self._operand_steps) if epilogue and not self._is_inlined else NO_SWEEP
        )
        self.sweep_at = self.reserve(6 * self.sweep.length)
        pointers = self.stored, self.computed, self.computed, ..., self.stored, self.computed
        job = self.job(pointers, self.blocking.tasks, self.blocking.threads)

        shape = self.given.weight_shape
        steps = zip(shape, self.strides[1], dense_strides(shape, layout), strict=True)
        has_gaps, packings = any(length > 1 and step != dense for length, step, dense in steps), {}
        if packer:
            pack = (lambda weight: packer.pack(arranged(weight, layout))) if has_gaps else packer.pack
            packings[1] = Packing(packer.key, pack)
        elif has_gaps or self.converts:
            packings[1] = Packing("in place", lambda weight: arranged(weight, layout, dtype))
        if self.strides[2] != (1,) or self.converts:
            zeros = np.zeros(shape[0], dtype)
            packings[2] = Packing("bias", lambda bias: zeros if bias is None else np.ascontiguousarray(bias, dtype))
        return Executable(job.run, job.routines + (packer.link() if packer else []), packings)
