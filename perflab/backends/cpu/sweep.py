"""The job that takes a loop through the blocks of a tiling: fill the tiles, run the loop, and empty the tiles.

The loop is a routine of `rows`, `length` and a table. That has an address, a row stride and a step for each array, and
then the address of each of the loop's own buffers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import address_of, call, data_of
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.records import Record, compiled
from perflab.backends.cpu.reordering import Copy
from perflab.backends.cpu.tiling import Tiling
from perflab.backends.cpu.traffic import summed
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.core.kernel import Work
from perflab.core.layout import round_up

# A row of `views`: the start that the loop is given for an array, its strides in elements, and its bytes to a plane.
START, ROW, STEP, PLANE, VIEW_WORDS = range(5)
# A row of `moves`: two starts and the size of an element, and then three words for each field of the copy.
SOURCE, TARGET, ITEMSIZE, AXES, READS, WRITES, FLIPS, MOVE_WORDS = 0, 1, 2, 3, 6, 9, 12, 15
# What a task keeps of each move: the addresses and the extents with which it was last made.
LAST_EXTENTS, LAST_WORDS = 2, 5
NO_MEMORY = -1


class Move(NamedTuple):
    """A copy between two starts. The arrays' are numbered first, and then their tiles'."""

    source: int
    target: int
    copy: Copy


def moves_of(tiling: Tiling, is_copy: bool) -> list[Move]:
    """If the loop only `is_copy` of one array to another, one move does all the work, with no tile."""
    if is_copy:
        return [Move(0, 1, tiling.copy(0, *tiling.walk.steps))]
    count = len(tiling.walk.steps)
    return [
        Move(array, count + array, copy) if array < tiling.inputs else Move(count + array, array, copy)
        for array, copy in tiling.copies.items()
    ]


def sweep_work(tiling: Tiling, is_copy: bool) -> Work:
    """All that the job does beside the loop itself, on all threads together."""
    walk, advancing, parts = tiling.walk, tiling.advancing, list[Work]()
    # Those at the edges are smaller.
    whole_blocks = math.prod(walk.lengths) / math.prod(tiling.block)
    for source, _, copy in moves_of(tiling, is_copy):
        stays = source < tiling.inputs and not is_copy and walk.steps[source][advancing] == 0
        times = whole_blocks / min(tiling.blocks_per_task, tiling.pieces[advancing]) if stays else whole_blocks
        parts.append({"block calls": times} | {term: count * times for term, count in copy.work.items()})
    planes = 0 if is_copy else tiling.seen.lengths[2]
    return summed({"block calls": tiling.blocks + whole_blocks * planes}, *parts)


class Sweep(Record):
    """Without a `loop`, it copies the first array to the second. `buffers` are the sizes of the loop's own, in bytes.

    A reduction that blocks cut short has partial results, which lie `partial_bytes` apart in the last array.
    """

    def __init__(self, tiling: Tiling, loop: Routine | None, buffers: Sequence[int], partial_bytes: int = 0) -> None:
        walk, seen, moves = tiling.walk, tiling.seen, moves_of(tiling, loop is None)
        arrays = range(len(walk.steps))
        self.loop, self.is_flat = loop or 0, int(tiling.is_flat)
        self.array_count, self.axes = len(arrays), len(tiling.pieces)
        self.blocks, self.per_task = tiling.blocks, tiling.blocks_per_task
        self.block, self.lengths, self.pieces = _table(tiling.block), _table(walk.lengths), _table(tiling.pieces)

        given = [array for array in arrays if array not in tiling.counted]
        self.places = _table([given.index(array) if array in given else NO_MEMORY for array in arrays])
        self.advances = _table(walk.steps) * [*tiling.block, *[1] * (self.axes - 3)]
        if tiling.reduced is not None:
            self.advances[-1, tiling.reduced] += partial_bytes
        starts = [array + len(arrays) if array in tiling.tiled else array for array in arrays]
        by_array = zip(starts, seen.steps, walk.itemsizes, strict=True)
        self.views = _table([[start, row // size, step // size, plane] for start, (step, row, plane), size in by_array])

        self.copiers = [move.copy.routine() for move in moves]
        self.moves = _table([_words_of(move) for move in moves])
        self.move_count = len(moves)
        self.moves_before = sum(move.source < tiling.inputs for move in moves)

        # A thread's scratch starts with its words: the loop's table, the starts, the extents and the last moves.
        self.buffer_count = len(buffers)
        self.starts_at = 3 * len(arrays) + len(buffers)
        words = self.starts_at + 2 * len(arrays) + 3 + LAST_WORDS * len(moves)
        tiles = [tiling.tile_bytes(array, tiling.block) if loop and array in tiling.tiled else 0 for array in arrays]
        *offsets, total = accumulate(round_up(size, CACHE_LINE) for size in (8 * words, *buffers, *tiles))
        self.offsets, self._scratch_bytes, self._tasks = _table(offsets), total, tiling.tasks

    def job(self, threads: int) -> Job:
        return Job(Sweep.task, [..., INTEGERS], self, self._tasks, threads, self._scratch_bytes)

    @compiled
    def task(self, items: Pointer, table: Pointer, index: int) -> int:
        starts = table + self.starts_at
        extents = starts + 2 * self.array_count
        last_moves = extents + 3
        for i in range(self.buffer_count):
            table[3 * self.array_count + i] = address_of(table) + self.offsets[i]
        for i in range(self.array_count):
            starts[self.array_count + i] = address_of(table) + self.offsets[self.buffer_count + i]
            table[3 * i + 1], table[3 * i + 2] = self.views[i * VIEW_WORDS + ROW], self.views[i * VIEW_WORDS + STEP]
        for move in range(self.move_count):
            last_moves[move * LAST_WORDS + TARGET] = 0
        for block in range(index * self.per_task, min((index + 1) * self.per_task, self.blocks)):
            self.locate(block, items, starts, extents)
            for move in range(self.moves_before):
                self.move(move, starts, extents, last_moves + move * LAST_WORDS)
            if self.loop:
                self.run_loop(table, starts, extents)
            for move in range(self.moves_before, self.move_count):
                self.move(move, starts, extents, last_moves + move * LAST_WORDS)
        return 0

    @compiled
    def locate(self, block: int, items: Pointer, starts: Pointer, extents: Pointer) -> None:
        for i in range(self.array_count):
            starts[i] = 0 if self.places[i] == NO_MEMORY else data_of(items[self.places[i]])
        for axis in range(self.axes):
            block, piece = block // self.pieces[axis], block % self.pieces[axis]
            for i in range(self.array_count):
                starts[i] += piece * self.advances[i * self.axes + axis]
            if axis < 3:
                extents[axis] = min(self.block[axis], self.lengths[axis] - piece * self.block[axis])

    @compiled
    def run_loop(self, table: Pointer, starts: Pointer, extents: Pointer) -> None:
        length, rows, planes = extents[0], extents[1], extents[2]
        if self.is_flat:
            length, rows, planes = length * rows, planes, 1
        for plane in range(planes):
            for i in range(self.array_count):
                view = self.views + i * VIEW_WORDS
                table[3 * i] = starts[view[START]] + plane * view[PLANE]
            call(self.loop, rows, length, table)

    @compiled
    def move(self, number: int, starts: Pointer, extents: Pointer, last: Pointer) -> None:
        """A tile of something broadcast may already hold what the block needs."""
        move = self.moves + number * MOVE_WORDS
        source, target = starts[move[SOURCE]], starts[move[TARGET]]
        is_made = last[SOURCE] == source and last[TARGET] == target
        last[SOURCE], last[TARGET] = source, target
        for i in range(3):
            extent = extents[move[AXES + i]] if move[WRITES + i] else 1
            is_made = is_made and last[LAST_EXTENTS + i] == extent
            last[LAST_EXTENTS + i] = extent
            if move[FLIPS + i]:
                source -= (extent - 1) * move[READS + i] * move[ITEMSIZE]
                target -= (extent - 1) * move[WRITES + i] * move[ITEMSIZE]
        if not is_made:
            call(self.copiers[number], source, target, last + LAST_EXTENTS, move + READS, move + WRITES)


def _words_of(move: Move) -> list[int]:
    copy = move.copy
    itemsize = np.dtype(copy.source.element).itemsize
    return [move.source, move.target, itemsize, *copy.axes, *copy.reads, *copy.writes, *copy.flips]


def _table(numbers: Sequence[int] | Sequence[Sequence[int]]) -> np.ndarray:
    return np.array(numbers, np.int64)
