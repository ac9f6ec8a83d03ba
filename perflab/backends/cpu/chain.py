"""Jobs that run one after another without a return to Python, on our pool or on another library's OpenMP threads.

OpenMP's threads spin for milliseconds after their work. So where our steps alternate with that library's, two pools
would each take the other's cores, and it is better to borrow its threads.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import int64

from perflab.backends.cpu import scheduler
from perflab.backends.cpu.job import Job, scratch_of
from perflab.backends.cpu.machine import atomic_read, atomic_swap, call, data_of, integers_at
from perflab.backends.cpu.pool import POOL, native, new_board, pauses_per_spell
from perflab.backends.cpu.records import routine

# What a team is told, as 64-bit words.
THREAD_NUMBER, LAUNCH, SERVE, BOARD, LINKS, SCRATCH, FIRST, END = range(8)


class Team(NamedTuple):
    """An OpenMP runtime's `GOMP_parallel`, the address of its `omp_get_thread_num`, and how many threads it uses."""

    parallel: Callable[..., Any]
    thread_number: int
    threads: Callable[[], int]


def join_team(orders_address: int) -> int:
    """What each of a team's threads runs. The first leads, and the others serve until it is done."""
    orders = integers_at(orders_address)
    me, board = call(orders[THREAD_NUMBER]) & 0xFFFFFFFF, integers_at(data_of(orders[BOARD]))
    if me == 0:
        call(orders[LAUNCH], orders[BOARD], orders[LINKS], orders[SCRATCH], orders[FIRST], orders[END])
        atomic_swap(board, scheduler.RETIRED, 1)
    while not atomic_read(board, scheduler.RETIRED):
        call(orders[SERVE], orders[BOARD], me)
    return 0


class Chain:
    """For one caller at a time. Each job must be given its arrays before it runs."""

    def __init__(self, jobs: Sequence[Job], team: Team | None = None) -> None:
        self._jobs, self._arrays, self._team = jobs, list[tuple[Any, ...]]([()] * len(jobs)), team
        self._links = np.array([word for job in jobs for word in (id(job.words), 0)], np.int64)
        self._threads = max((job.threads for job in jobs), default=1)
        self._scratch_bytes = max((job.scratch_bytes for job in jobs), default=0)
        self._launch = native(scheduler.launch_chain, 3, 2)
        if team:
            self._board, self._join = new_board(), ctypes.c_void_p(int(routine(join_team, int64)))
            self._board[scheduler.PAUSES_PER_SPELL] = pauses_per_spell()
            self._board[scheduler.SEATED] = self._threads
            launch, serve = routine(scheduler.launch_chain, *[int64] * 5), routine(scheduler.serve, int64, int64)
            self._orders = (ctypes.c_int64 * 8)(
                team.thread_number, int(launch), int(serve), id(self._board), id(self._links)
            )

    def give(self, number: int, arrays: tuple[Any, ...]) -> None:
        self._arrays[number], self._links[2 * number + 1] = arrays, id(arrays)

    def run(self, first: int, end: int) -> None:
        scratch, team = scratch_of(self._scratch_bytes), self._team
        if team and 1 < self._threads <= (threads := team.threads()):
            self._board[scheduler.RETIRED] = 0
            self._orders[SCRATCH:] = [id(scratch), first, end]
            team.parallel(self._join, self._orders, threads, 0)
            return
        if self._threads > POOL.seated:
            POOL.start_workers(self._threads)
        self._launch(POOL.board, self._links, scratch, first, end)
