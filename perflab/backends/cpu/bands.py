"""One job made of many small ones. Each task runs a band's jobs in turn on its own thread, so what they hand each
other stays in that core's cache, and no thread waits for another between them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from perflab.backends.cpu.internals import DATA, ITEMS, LENGTH
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import call, data_of, integers_at
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.scheduler import RECORD, TASK, TASK_COUNT
from perflab.backends.cpu.types import Pointer
from perflab.core.layout import round_up

# Where an array may lie, besides in one of the whole job's: in the thread's own buffer, or at a fixed address.
BUFFER, FIXED = -1, -2


class Piece(NamedTuple):
    """Each of the job's arrays is a place, and an offset in bytes from there."""

    job: Job
    arrays: Sequence[tuple[int, int]]


class Bands(NamedTuple):
    """Each band is `length` pieces in the `table`, from its entry in `starts`. Offsets count bytes of scratch."""

    table: Pointer
    starts: Pointer
    length: int
    buffer_at: int
    scratch_at: int


def run_band(bands: Bands, arrays: Pointer, scratch: int, index: int) -> int:
    """Tasks take a tuple of NumPy arrays. Scratch starts with as much of one as they read."""
    items, piece = integers_at(scratch), bands.table + bands.starts[index]
    for _ in range(bands.length):
        job, count = integers_at(piece[0]), piece[1]
        items[LENGTH] = count
        for i in range(count):
            place, offset = piece[2 + 2 * i], piece[3 + 2 * i]
            start = 0 if place == FIXED else scratch + bands.buffer_at if place == BUFFER else data_of(arrays[place])
            items[ITEMS + i], items[ITEMS + count + i] = scratch + 8 * (ITEMS + count + i - DATA), start + offset
        for task in range(job[TASK_COUNT]):
            call(job[TASK], job + RECORD, scratch, scratch + bands.scratch_at, task)
        piece += 2 + 2 * count
    return 0


def job_of_bands(bands: Sequence[Sequence[Piece]], buffer_bytes: int, threads: int, kept: Any) -> Job:
    """The bands are equally long. `kept` is whatever lies at the fixed addresses."""
    table: list[int] = []
    starts, pieces = [], [piece for band in bands for piece in band]
    for band in bands:
        starts.append(len(table))
        for job, arrays in band:
            table += job.words.ctypes.data, len(arrays), *(word for array in arrays for word in array)
    buffer_at = round_up(8 * (ITEMS + 2 * max(len(piece.arrays) for piece in pieces)), CACHE_LINE)
    scratch_at = buffer_at + round_up(buffer_bytes, CACHE_LINE)
    record = Bands(np.array(table, np.int64), np.array(starts, np.int64), len(bands[0]), buffer_at, scratch_at)
    scratch_bytes = scratch_at + max(piece.job.scratch_bytes for piece in pieces)
    job = Job(run_band, [..., int64], record, len(bands), threads, scratch_bytes)
    job.kept += pieces, kept
    return job
