"""Cuts a walk into blocks that a loop over rows can take with whole vectors, whatever the arrays' orders.

An array whose elements are not neighbours along a row goes through a *tile*: its part of the block, copied into scratch
in the loop's order. That one means transposes an operand, spreads RGB pixels into three long rows, and repeats a few
constants along a row. The loop is the same as for arrays that agree, and the copies are shared by all loops.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.reordering import MAX_SHUFFLED_LANES, Copy, plan_copy
from perflab.core.layout import Shape, ceil_divide, round_up
from perflab.core.target import Target
from perflab.loops.schedule import MAX_LANES
from perflab.loops.walk import Walk

# Some microseconds of work, so that threads share evenly. A multiple of every vector's lanes.
TASK_ELEMENTS = 16384
# Along a shorter row, starting it and masking its tail may cost more than a copy would.
LONG_ROW = 256
# Fewer elements would not repay looking for another order.
MANY_ELEMENTS = 4096
# A block of a reduction down the columns is at least this tall, so that its partial results are few.
LEAST_HEIGHT = 32
# Memory gives its full speed only to runs of about this many bytes.
LONG_RUN = 8192
# A copy has about this many reads under way at once, so it minds short runs less than a loop does.
READS_UNDER_WAY = 32
# Blocks grow beyond a task's size only while there are this many to share out.
LEAST_BLOCKS = 8


class Tiling:
    """The first three axes of `walk` are a block's: along its rows, from row to row, and from plane to plane.

    If it `is_flat`, the first two make one long row between them, and the third goes from row to row. `reduced` is the
    axis of a reduction, and `whole` says that no block may end inside it. The arrays from `inputs` on are written.
    `tiled` are those that go through a tile. One that is `counted` has no memory: each element is its own offset.
    """

    def __init__(
        self,
        walk: Walk,
        target: Target,
        inputs: int,
        tiled: Collection[int] = (),
        is_flat: bool = False,
        reduced: int | None = None,
        whole: bool = False,
        counted: Collection[int] = (),
    ) -> None:
        self.walk, self.target, self.inputs, self.tiled = walk, target, inputs, sorted(tiled)
        self.is_flat, self.reduced, self.counted = is_flat, reduced, counted
        self._whole = reduced if whole else None
        self.block = self._block_with_tiles() if is_flat or {*tiled} - {*counted} else self._plain_block()
        self.pieces = [*map(ceil_divide, walk.lengths, self.block), *walk.lengths[3:]]
        self.blocks = math.prod(self.pieces)
        # The axis along which each block follows the last.
        self.advancing = next((axis for axis, pieces in enumerate(self.pieces) if pieces > 1), 0)
        # A task fills a tile again only when its source moves, so a longer one fills it less often.
        task_elements = 4 * TASK_ELEMENTS if tiled and math.prod(walk.lengths) > 64 * TASK_ELEMENTS else TASK_ELEMENTS
        self.blocks_per_task = max(task_elements // math.prod(self.block), 1)
        self.tasks = ceil_divide(self.blocks, self.blocks_per_task)

    @property
    def partial_results(self) -> int:
        """How many blocks share each result of the reduction."""
        return 1 if self.reduced is None else self.pieces[self.reduced]

    @cached_property
    def seen(self) -> Walk:
        """A whole block as the loop sees it, tiles and all: its length, its rows and its planes."""
        steps = [own[:3] for own in self.walk.steps]
        for array in self.tiled:
            steps[array] = self._tile_steps(array, self.block)
        if not self.is_flat:
            return Walk([*self.block], steps, self.walk.itemsizes)
        lengths = [self.block[0] * self.block[1], self.block[2], 1]
        return Walk(lengths, [[each[0], each[2], 0] for each in steps], self.walk.itemsizes)

    @cached_property
    def copies(self) -> dict[int, Copy]:
        """For each array that is tiled, the copy into its tile, or out of it."""
        copies = {}
        for array in self.tiled:
            own, tile = self.walk.steps[array], self._tile_steps(array, self.block)
            copies[array] = self.copy(array, own, tile) if array < self.inputs else self.copy(array, tile, own)
        return copies

    def copy(self, array: int, reads: Sequence[int], writes: Sequence[int]) -> Copy:
        """Of a block of an array, between these steps in bytes."""
        itemsize = self.walk.itemsizes[array]
        reads, writes = ([step // itemsize for step in steps[:3]] for steps in (reads, writes))
        return plan_copy(self.block, reads, writes, itemsize, self.target.vector_bytes, array in self.counted)

    def tile_bytes(self, array: int, block: Sequence[int]) -> int:
        spans = (step * extent for step, extent in zip(self._tile_steps(array, block), block, strict=True))
        return max(*spans, self.walk.itemsizes[array])

    def runs(self, block: Sequence[int]) -> dict[int, tuple[int, int | None]]:
        """For each array beyond the first cache: the bytes of it that a block takes in one sweep, and the axis along
        which that could go further. A run that a copy reads from the last cache counts as longer than it is.
        """
        found = {}
        for array in range(len(self.walk.steps)):
            size = self.walk.size_of(array)
            if size > self.target.l1_bytes and array not in self.counted:
                run, axis = self._run_of(array, block)
                is_hidden = array in self.tiled and array < self.inputs and size <= self.target.l3_bytes // 4
                found[array] = run * READS_UNDER_WAY if is_hidden else run, axis
        return found

    def _run_of(self, array: int, block: Sequence[int]) -> tuple[int, int | None]:
        walk, run = self.walk, self.walk.itemsizes[array]
        for axis in walk.in_memory_order(array):
            step = abs(walk.steps[array][axis])
            if step > run + CACHE_LINE:
                break
            if axis > 2:
                continue
            run = max(run, step * block[axis])
            if block[axis] < walk.lengths[axis]:
                return run, axis
        return run, None

    def _tile_steps(self, array: int, block: Sequence[int]) -> list[int]:
        """A tile has no copies of what is broadcast, except within a flat row."""
        moves = [step != 0 for step in self.walk.steps[array][:3]]
        if self.is_flat and (moves[0] or moves[1]):
            moves[0] = moves[1] = True
        steps, size = [0, 0, 0], self.walk.itemsizes[array]
        for axis in range(3):
            if moves[axis]:
                steps[axis] = size
                size *= block[axis]
                if moves[0] and not (self.is_flat and axis == 0):
                    # Rows that lay a power of two apart would fight over a few sets of the cache.
                    size = (ceil_divide(size, CACHE_LINE) | 1) * CACHE_LINE
        return steps

    def _plain_block(self) -> Shape:
        lengths = self.walk.lengths
        if self._whole == 0:
            length = lengths[0]
        elif self.reduced == 1:
            height = lengths[1] if self._whole else LEAST_HEIGHT
            length = min(lengths[0], round_up(ceil_divide(TASK_ELEMENTS, height), MAX_LANES))
        else:
            length = min(lengths[0], TASK_ELEMENTS)
        rows = lengths[1] if self._whole == 1 else min(lengths[1], max(TASK_ELEMENTS // length, 1))
        return length, rows, min(lengths[2], max(TASK_ELEMENTS // (length * rows), 1))

    def _block_with_tiles(self) -> Shape:
        """It doubles along the shortest run. Tiles stay in the first cache, unless that would leave a run short."""
        walk, lengths = self.walk, self.walk.lengths
        least = [lengths[0], MAX_LANES // math.gcd(MAX_LANES, lengths[0]), 1] if self.is_flat else [MAX_LANES, 1, 1]
        for array in self.tiled:
            for axis in walk.in_memory_order(array)[:1]:
                if axis < 3:
                    least[axis] = max(least[axis], MAX_SHUFFLED_LANES)
        if self.reduced is not None:
            least[self.reduced] = max(least[self.reduced], LEAST_HEIGHT)
        block = [lengths[axis] if axis == self._whole else min(least[axis], lengths[axis]) for axis in range(3)]
        most = min(4 * TASK_ELEMENTS, max(math.prod(lengths) // LEAST_BLOCKS, TASK_ELEMENTS))
        while unfinished := [axis for axis in range(3) if block[axis] < lengths[axis]]:
            runs = self.runs(block).values()
            run, axis = min(((run, axis) for run, axis in runs if axis is not None), default=(LONG_RUN, unfinished[0]))
            grown = [*block]
            grown[axis] = min(2 * block[axis], lengths[axis])
            # With one axis left to cut, each block takes up its runs where the last left off, so they can be shorter.
            is_scattered = run < (LONG_RUN if len(unfinished) > 1 else LONG_RUN // 8)
            room = self.target.l2_bytes // 3 if is_scattered else self.target.l1_bytes // 2
            size = sum(self.tile_bytes(array, grown) for array in self.tiled)
            if size > room or math.prod(grown) > most:
                break
            block = grown
        return tuple(block)


def tilings(
    walk: Walk, target: Target, inputs: int, reduced: int | None, whole: bool, counted: Collection[int]
) -> Iterator[Tiling]:
    """Those that are worth pricing, for a walk of three axes or more. The first keeps its rows, and copies nothing.

    A reduction is along the rows or from row to row. The `counted` arrays have no memory, so they always take a tile.
    """
    arrays, lengths = range(len(walk.steps)), walk.lengths

    def tiling(axes: Sequence[int], may_copy: bool, is_flat: bool = False) -> Tiling:
        turned = walk.starting_with(axes)
        tiled = [n for n in arrays if n in counted or (may_copy and not _runs_along_rows(turned, n, is_flat))]
        place = None if reduced is None else axes.index(reduced)
        return Tiling(turned, target, inputs, tiled, is_flat, place, whole, counted)

    def block_axes(*first: int) -> list[int]:
        """After the `first` come those that a tile needs, and then the next in memory, unless the block is tiny."""
        axes = list(dict.fromkeys([*first, *needed, *fastest]))[:3]
        while len(axes) < 3:
            others = [axis for axis in range(len(lengths)) if axis not in axes]
            is_tiny = len(axes) == 2 and math.prod(lengths[axis] for axis in (*axes, others[0])) < MANY_ELEMENTS
            axes.append(max(others, key=lengths.__getitem__) if is_tiny else others[0])
        return axes

    needed = [] if reduced is None else [reduced]
    yield tiling([*dict.fromkeys([0, *needed, 1, 2])][:3], may_copy=False)
    is_short = lengths[0] < LONG_ROW and lengths[1] > 1
    is_crossed = not all(_runs_along_rows(walk, n) for n in arrays)
    if math.prod(lengths) < MANY_ELEMENTS or not (is_short or is_crossed):
        return
    fastest = [axis for n in arrays if n not in counted for axis in walk.in_memory_order(n)[:1]]
    longer = [1, max(range(len(lengths)), key=lengths.__getitem__)] if is_short else []
    for along in dict.fromkeys([0, *fastest, *longer]):
        along, down, planes = block_axes(along)
        if down != reduced and lengths[down] < min(lengths[planes], MAX_SHUFFLED_LANES):
            down, planes = planes, down
        yield tiling([along, down, planes], may_copy=True)
    if is_short and reduced not in (0, 1):
        yield tiling(block_axes(0, 1), may_copy=True, is_flat=True)


def _runs_along_rows(walk: Walk, array: int, is_flat: bool = False) -> bool:
    """Whether its elements along a row are neighbours, or are all one."""
    along, down = walk.steps[array][:2]
    return along in (0, walk.itemsizes[array]) and (not is_flat or down == along * walk.lengths[0])
