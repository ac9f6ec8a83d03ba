"""The thread pool: workers spin briefly in compiled code after a job, then sleep in Python.

Numba's `parallel=True` is no option in a library. Depending on its threading layer it kills forked
children, aborts when two threads call in, or overwrites torch's thread count.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from numbers import Integral
from queue import SimpleQueue

import numpy as np
from numba import int64

from perflab.backends.cpu import scheduler
from perflab.backends.cpu.host import host_target, usable_cores
from perflab.backends.cpu.memory import aligned_empty
from perflab.backends.cpu.records import routine
from perflab.core.errors import InputError
from perflab.core.target import Target

MAX_THREADS = 1024


@cache
def launcher() -> Callable[..., int]:
    """Arrays go in as objects, which is quicker than asking NumPy for addresses. The GIL is released."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * 4)(int(routine(scheduler.launch, *[int64] * 4)))


def new_board() -> np.ndarray:
    board = aligned_empty((scheduler.CLAIMED + MAX_THREADS * scheduler.LINE,), np.dtype(np.int64))
    board[:] = 0
    return board


class Pool:
    def __init__(self) -> None:
        self.threads = 0
        self.reset()

    def reset(self) -> None:
        """Start again with no workers. Any old ones keep their own board, and leave on seeing it retired."""
        self.board = new_board()
        self.sleepers: list[SimpleQueue[None]] = []
        self.workers = 0
        self._lock = threading.Lock()

    def resize(self, threads: int) -> None:
        if threads <= self.workers:
            self.board[scheduler.RETIRED] = 1
            self.wake(0)
            self.reset()
        self.threads = threads

    def wake(self, threads: int) -> None:
        """Have `threads - 1` workers awake soon, without waiting for them."""
        with self._lock:
            while self.sleepers:
                self.sleepers[0].put(None)
                del self.sleepers[0]
            while self.workers < threads - 1:
                signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int64)
                serve = signature(int(routine(scheduler.serve, int64, int64)))
                self.workers += 1
                arguments = serve, self.board, self.sleepers, self.workers
                threading.Thread(target=_work, args=arguments, name="perflab", daemon=True).start()


def _work(serve: Callable[..., int], board: np.ndarray, sleepers: list[SimpleQueue[None]], me: int) -> None:
    alarm: SimpleQueue[None] = SimpleQueue()
    while True:
        serve(board, me)
        # Work may have begun while this thread was waiting for the interpreter.
        if board[scheduler.TAKEN] and not board[scheduler.RETIRED]:
            continue
        sleepers.append(alarm)
        if board[scheduler.RETIRED]:
            return
        alarm.get()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)


def thread_count() -> int:
    if not POOL.threads:
        text = os.environ.get("PERFLAB_NUM_THREADS", "").strip()
        chosen = int(text) if text.isdecimal() else text
        POOL.resize(checked_thread_count(chosen, "PERFLAB_NUM_THREADS") if text else usable_cores())
    return POOL.threads


def checked_thread_count(count: object, name: str) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= int(count) <= MAX_THREADS:
        raise InputError(f"{name} must be an integer from 1 to {MAX_THREADS}, got {count!r}")
    return int(count)


def current_target() -> Target:
    return host_target(thread_count())
