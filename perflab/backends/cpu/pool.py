"""The thread pool: its workers, the board that they share, and how many threads a call may use.

Numba's `parallel=True` is no option in a library. Depending on its threading layer it kills forked
children, aborts when two threads call in, or overwrites torch's thread count.
"""

import ctypes
import os
import sys
import threading
import timeit
from collections.abc import Callable
from functools import cache, partial
from numbers import Integral

import numpy as np
from numba import int64

from perflab.backends.cpu import scheduler
from perflab.backends.cpu.host import allowed_processors, fast_cores, host_target
from perflab.backends.cpu.memory import aligned_empty
from perflab.backends.cpu.records import routine
from perflab.backends.cpu.scheduler import MAX_THREADS
from perflab.core.errors import InputError
from perflab.core.target import Target

_TIMED_PAUSES = 1000
_YIELD_CORE = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
# An alarm is one of the interpreter's own locks, which compiled code can use without the GIL on any system.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


@cache
def native(function: Callable[..., int], arrays: int, numbers: int = 0) -> Callable[..., int]:
    """Arrays go in as objects, which is quicker than asking NumPy for addresses. The GIL is released."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.py_object] * arrays, *[ctypes.c_int64] * numbers)
    return signature(int(routine(function, *[int64] * (arrays + numbers))))


def new_board() -> np.ndarray:
    """With a seat for the caller alone."""
    board = aligned_empty((scheduler.BOARD_WORDS,), np.dtype(np.int64))
    board[:] = 0
    board[scheduler.SEATED] = 1
    functions = {
        scheduler.YIELD_CORE: _YIELD_CORE,
        scheduler.AWAIT_ALARM: _acquire,
        scheduler.RING_ALARM: ctypes.pythonapi.PyThread_release_lock,
    }
    for word, function in functions.items():
        board[word] = ctypes.cast(function, ctypes.c_void_p).value
    return board


@cache
def pauses_per_spell() -> int:
    """A pause takes 10 to 140 cycles, depending on the processor, so it is timed."""
    seconds = min(timeit.repeat(partial(native(scheduler.pause_for, 0, 1), _TIMED_PAUSES), number=1, repeat=3))
    return round(_TIMED_PAUSES * scheduler.SPELL_SECONDS / seconds)


class Pool:
    """`threads` is the most that a call may use. `seated` counts the caller and the workers that have been started."""

    def __init__(self) -> None:
        self.threads, self.processors = 0, 0
        self.reset()

    def reset(self) -> None:
        """Start again with no workers. Any old ones keep their own board, and leave on seeing it retired."""
        self._lock = threading.Lock()
        self.board, self.seated = new_board(), 1

    def resize(self, threads: int) -> None:
        with self._lock:
            if threads < self.seated:
                native(scheduler.retire, 1)(self.board)
                self.board, self.seated = new_board(), 1
            self.processors, self.threads = allowed_processors(), threads

    def start_workers(self, threads: int) -> None:
        with self._lock:
            board = self.board
            for me in range(self.seated, threads):
                work = native(scheduler.work, 1, 1)
                # It is never freed, since the thread that rings it may outlast the one that it wakes.
                alarm = _new_lock()
                _acquire(alarm, 1)
                board[scheduler.FIRST_SEAT + me * scheduler.SEAT + scheduler.ALARM] = alarm
                board[scheduler.PAUSES_PER_SPELL] = pauses_per_spell()
                board[scheduler.SEATED] = self.seated = me + 1
                threading.Thread(target=work, args=(board, me), name="perflab", daemon=True).start()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)


def thread_count() -> int:
    if not POOL.threads:
        POOL.resize(_first_thread_count())
    return POOL.threads


def _first_thread_count() -> int:
    if own := os.environ.get("PERFLAB_NUM_THREADS", "").strip():
        return checked_thread_count(int(own) if own.isdecimal() else own, "PERFLAB_NUM_THREADS")
    # This is how joblib and Dask limit their workers. It may list a count for each level of nesting.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    is_a_count = outermost.isdecimal() and int(outermost) > 0
    return min(int(outermost) if is_a_count else fast_cores(), MAX_THREADS)


def checked_thread_count(count: object, name: str) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= int(count) <= MAX_THREADS:
        raise InputError(f"{name} must be an integer from 1 to {MAX_THREADS}, got {count!r}")
    return int(count)


def working_threads() -> int:
    """Threads beyond the processors would only take turns, and a kernel that suits so many may not suit the few."""
    return min(thread_count(), POOL.processors)


def current_target() -> Target:
    return host_target(working_threads())
