"""The compiled half of the thread pool: how a job is announced, shared out and finished.

Each thread starts on its own run of tasks, so repeated calls find their data in the same core's cache,
and then takes what is left of the others'. The caller works too, so a sleeping worker delays nothing.
"""

from perflab.backends.cpu.machine import atomic_add, atomic_read, atomic_swap, call, data_of, integers_at, pause
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.types import Pointer

LINE = CACHE_LINE // 8

# A job, as 64-bit words. The task's record follows.
TASK, TASK_COUNT, THREADS, SCRATCH_BYTES, RECORD = range(5)

# The board that threads share. Words written by different threads lie on different cache lines.
ROUND, JOB, SCRATCH, ARRAYS = range(4)  # ROUND is odd while a job is open
TAKEN, INSIDE, RETIRED = LINE, 2 * LINE, LINE - 1
CLAIMED = 3 * LINE  # then one counter per thread

# About half a millisecond: longer than the gap between two layers, and short enough to leave the core idle.
SPINS_BEFORE_SLEEP = 25_000


def take_tasks(board: Pointer, me: int) -> None:
    job = integers_at(board[JOB])
    count, threads = job[TASK_COUNT], job[THREADS]
    scratch = board[SCRATCH] + me * job[SCRATCH_BYTES]
    for turn in range(threads if me < threads else 0):
        owner = (me + turn) % threads
        first, end = count * owner // threads, count * (owner + 1) // threads
        for _ in range(first, end):
            index = first + atomic_add(board, CLAIMED + owner * LINE, 1)
            if index >= end:
                break
            call(job[TASK], job + RECORD, board[ARRAYS], scratch, index)


def run_job(board: Pointer, job_array: int, scratch: int, arrays: int, shared: bool) -> None:
    """Only the thread that has taken the board may share a job."""
    job = integers_at(data_of(job_array))
    if job[THREADS] == 1 or not shared:
        for index in range(job[TASK_COUNT]):
            call(job[TASK], job + RECORD, arrays, scratch, index)
        return

    for thread in range(job[THREADS]):
        board[CLAIMED + thread * LINE] = 0
    board[JOB], board[SCRATCH], board[ARRAYS] = data_of(job_array), scratch, arrays
    atomic_add(board, ROUND, 1)
    take_tasks(board, 0)
    atomic_add(board, ROUND, 1)
    while atomic_read(board, INSIDE):
        pause()


def launch(board_array: int, job_array: int, scratch_array: int, arrays: int) -> int:
    """Run a job on a tuple of arrays."""
    board = integers_at(data_of(board_array))
    shared = integers_at(data_of(job_array))[THREADS] > 1 and not atomic_swap(board, TAKEN, 1)
    run_job(board, job_array, data_of(scratch_array), arrays, shared)
    if shared:
        atomic_swap(board, TAKEN, 0)
    return 0


def launch_chain(board_array: int, links_array: int, scratch_array: int, first: int, end: int) -> int:
    """Run jobs in turn. `links` has the addresses of each one's words and of its tuple of arrays."""
    board, links, scratch = integers_at(data_of(board_array)), integers_at(data_of(links_array)), data_of(scratch_array)
    shared = not atomic_swap(board, TAKEN, 1)
    for number in range(first, end):
        run_job(board, links[2 * number], scratch, links[2 * number + 1], shared)
    if shared:
        atomic_swap(board, TAKEN, 0)
    return 0


def serve(board_array: int, me: int) -> int:
    """A worker's waking life: join each job that opens, and return when none has for a while."""
    board, served, spins = integers_at(data_of(board_array)), 0, 0
    while spins < SPINS_BEFORE_SLEEP and not atomic_read(board, RETIRED):
        current = atomic_read(board, ROUND)
        if current & 1 and current != served:
            # Announce, then look again: the caller either waits for us or has already closed the job.
            atomic_add(board, INSIDE, 1)
            if atomic_read(board, ROUND) == current:
                take_tasks(board, me)
            atomic_add(board, INSIDE, -1)
            served, spins = current, 0
        pause()
        # Between the jobs of a chain there is nobody to wake a worker.
        spins += spins < SPINS_BEFORE_SLEEP - 1 or not atomic_read(board, TAKEN)
    return 0
