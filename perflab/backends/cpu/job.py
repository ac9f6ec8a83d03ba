"""A job: one compiled task, its parameters, and how many times to run it.

A task is `task(parameters, a, b, c, d, scratch, index) -> int`, with a pointer to each of four arrays and
to scratch memory of its own thread. `parameters` is a NamedTuple of integers, tables and other such
tuples. Tasks run in any order, on any thread, and must not write the same element.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import int64

from perflab.backends.cpu.compiler import routine
from perflab.backends.cpu.memory import CACHE_LINE, aligned_empty
from perflab.backends.cpu.pool import POOL, launcher
from perflab.backends.cpu.types import PointerType, type_of
from perflab.core.layout import round_up

UNUSED = np.zeros(1)


class _Arena(threading.local):
    """One calling thread's scratch, which it lends to the workers. It grows to the largest job."""

    memory = aligned_empty((0,), np.dtype(np.uint8))


_arena = _Arena()


class Job:
    def __init__(
        self,
        task: Callable[..., int],
        pointers: Sequence[PointerType],
        parameters: tuple[Any, ...],
        count: int,
        threads: int,
        scratch_bytes: int,
        on_tuple: bool = False,
    ) -> None:
        """`pointers` are the types of the four arrays and of the scratch."""
        self._threads = max(min(threads, count), 1)
        stride = round_up(scratch_bytes, CACHE_LINE)
        self.scratch_bytes = stride * self._threads
        self._parameters = parameters  # keeps the tables alive
        address = routine(task, [type_of(parameters), *pointers, int64])
        self._words = np.array([address, count, self._threads, stride, *_words_of(parameters)], np.int64)
        self._launch = launcher(on_tuple)

    def run(self, *operands: Any) -> int:
        """On four arrays, or one tuple of them if made `on_tuple`. Returns 1 if any task did not return 0."""
        scratch = _arena.memory
        if len(scratch) < self.scratch_bytes:
            scratch = _arena.memory = aligned_empty((self.scratch_bytes,), scratch.dtype, what="scratch memory")
        if self._threads > 1 and (POOL.sleepers or POOL.workers < self._threads - 1):
            POOL.wake(self._threads)
        return self._launch(POOL.board, self._words, scratch, *operands)


def _words_of(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for field in value:
            yield from _words_of(field)
    else:
        yield value.ctypes.data if isinstance(value, np.ndarray) else int(value)
