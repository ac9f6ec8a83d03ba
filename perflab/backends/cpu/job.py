"""A job: one compiled task, the record that it reads, and how many times to run it.

A task is `task(record, *arrays, scratch, index) -> int`, with a pointer to each array and to scratch memory of its own
thread. Its result is ignored. Tasks run in any order, on any thread, and must not write the same element.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import int64

from perflab.backends.cpu.compiler import Definition, Routine, from_source
from perflab.backends.cpu.internals import ITEMS, LENGTH
from perflab.backends.cpu.machine import data_of, pointer_at
from perflab.backends.cpu.memory import CACHE_LINE, aligned_empty
from perflab.backends.cpu.pool import POOL, native
from perflab.backends.cpu.records import type_of, words_of
from perflab.backends.cpu.scheduler import launch
from perflab.backends.cpu.types import INTEGERS
from perflab.core.identity import loaded_digest
from perflab.core.layout import round_up


class _Arena(threading.local):
    """One calling thread's scratch, which it lends to the workers. It grows to the largest job."""

    memory = aligned_empty((0,), np.dtype(np.uint8))


_arena = _Arena()


def scratch_of(size_bytes: int) -> np.ndarray:
    """The calling thread's."""
    scratch = _arena.memory
    if len(scratch) < size_bytes:
        scratch = _arena.memory = aligned_empty((size_bytes,), scratch.dtype, what="scratch memory")
    return scratch


class Job:
    def __init__(
        self,
        task: Callable[..., int],
        pointers: Sequence[Any],
        record: Any,
        count: int,
        threads: int,
        scratch_bytes: int,
    ) -> None:
        """`pointers` are the types of the arrays and then of the scratch.

        One of them may be `...`, for any number of arrays. The task then gets all of the job's arrays in that place,
        as a pointer to words that it can pass to `data_of`.
        """
        self.threads = max(min(threads, count), 1)
        stride = round_up(scratch_bytes, CACHE_LINE)
        self.scratch_bytes = stride * self.threads
        kind = type_of(record)
        entry = Routine(
            task.__name__, lambda: f"{loaded_digest(task)} {kind} {pointers}", lambda: _entry(task, kind, pointers)
        )
        words: list[Any] = [entry, count, self.threads, stride, *words_of(record)]
        parts = (part for word in words for part in (word if isinstance(word, list) else [word]))
        self.routines = list({part.symbol: part for part in parts if isinstance(part, Routine)}.values())
        # Kept, because the words hold the addresses of these tables.
        self.kept: list[Any] = [
            np.fromiter(map(int, word), np.int64) if isinstance(word, list) else word for word in words
        ]
        self.words = np.array([w.ctypes.data if isinstance(w, np.ndarray) else int(w) for w in self.kept], np.int64)
        self._launch = native(launch, 4)

    def run(self, *arrays: Any) -> None:
        scratch = _arena.memory
        if len(scratch) < self.scratch_bytes:
            scratch = scratch_of(self.scratch_bytes)
        if self.threads > POOL.seated:
            POOL.start_workers(self.threads)
        self._launch(POOL.board, self.words, scratch, arrays)


def _entry(task: Callable[..., int], record: Any, pointers: Sequence[Any]) -> Definition:
    """The scheduler hands every task the tuple of arrays. Those that come after a `...` count from its end."""
    *arrays, scratch = pointers
    places = [f"arrays[{LENGTH}] + {n - len(arrays)}" if ... in arrays[:n] else n for n in range(len(arrays))]
    given = "".join(
        f"arrays + {ITEMS}, " if kind is ... else f"pointer_at(data_of(arrays[{ITEMS} + {place}]), type_{n}), "
        for n, (kind, place) in enumerate(zip(arrays, places, strict=True))
    )
    scope = {
        "task": task,
        "pointer_at": pointer_at,
        "data_of": data_of,
        **{f"type_{n}": a for n, a in enumerate(arrays)},
    }
    source = f"def entry(record, arrays, scratch, index):\n    return task(record, {given}scratch, index)\n"
    return from_source(source, "entry", scope), [record, INTEGERS, scratch, int64]
