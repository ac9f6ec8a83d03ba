"""The compiled half of the thread pool: how a job is announced, shared out and finished.

Each thread starts on its own run of tasks, so repeated calls find their data in the same core's cache,
and then takes what is left of the others'. The caller works too, so a sleeping worker delays nothing.

A word that many cores write passes from cache to cache, one core at a time. So a thread writes only its own seat on
the board, except to take a task from another or to wake it.
"""

from perflab.backends.cpu.machine import atomic_add, atomic_read, atomic_swap, call, data_of, integers_at, pause
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.types import Pointer

LINE = CACHE_LINE // 8
MAX_THREADS = 1024

# A job, as 64-bit words. The task's record follows.
TASK, TASK_COUNT, THREADS, SCRATCH_BYTES, RECORD = range(5)

# The board that threads share. Words written by different threads lie on different cache lines.
# ROUND counts jobs in steps of ROUND_STEP. While a job is open, the remainder is how many threads it takes.
ROUND, JOB, SCRATCH, ARRAYS = range(4)
ROUND_STEP = 2 * MAX_THREADS
TAKEN = LINE
# These seldom change: how many threads there are, how many pauses last a spell, and the addresses of three functions.
RETIRED, SEATED, PAUSES_PER_SPELL, YIELD_CORE, AWAIT_ALARM, RING_ALARM = range(2 * LINE, 2 * LINE + 6)
FIRST_SEAT, SEAT = 3 * LINE, 2 * LINE
BOARD_WORDS = FIRST_SEAT + MAX_THREADS * SEAT
# A thread's seat: the tasks taken from its run, whether it is in a job, whether it sleeps, and the lock that wakes it.
CLAIMED, INSIDE, ASLEEP, ALARM = 0, 1, LINE, LINE + 1

# After each spell of waiting a thread offers its core, in case the one that it waits for has none.
SPELL_SECONDS = 50e-6
# Longer than the gap between two layers, and short enough to leave the core idle.
SPELLS_BEFORE_SLEEP = 10
# A wake is a system call, so each thread makes only this many, and those that it wakes make the rest.
WAKES_EACH = 4


def seat_of(board: Pointer, thread: int) -> Pointer:
    return board + (FIRST_SEAT + thread * SEAT)


def wait_a_moment(board: Pointer, pauses: int) -> int:
    """Takes and gives the count of pauses in this spell, which is 0 once the spell has ended."""
    if pauses < board[PAUSES_PER_SPELL]:
        pause()
        return pauses + 1
    call(board[YIELD_CORE])
    return 0


def wake(board: Pointer, first: int, end: int) -> None:
    """Whoever clears a thread's ASLEEP owes it one ring of its alarm."""
    for thread in range(first, end):
        seat = seat_of(board, thread)
        if atomic_read(seat, ASLEEP) and atomic_swap(seat, ASLEEP, 0):
            call(board[RING_ALARM], seat[ALARM])


def take_part(board: Pointer, me: int, threads: int) -> None:
    """One thread's share of the open job."""
    wake(board, me * WAKES_EACH + 1, min((me + 1) * WAKES_EACH + 1, threads))
    job = integers_at(board[JOB])
    count, scratch = job[TASK_COUNT], board[SCRATCH] + me * job[SCRATCH_BYTES]
    for turn in range(threads):
        owner = (me + turn) % threads
        seat = seat_of(board, owner)
        first, end = count * owner // threads, count * (owner + 1) // threads
        # A read leaves a spent run's counter in every cache, where an add would take it from all the others.
        while first + atomic_read(seat, CLAIMED) < end:
            index = first + atomic_add(seat, CLAIMED, 1)
            if index < end:
                call(job[TASK], job + RECORD, board[ARRAYS], scratch, index)


def run_job(board: Pointer, job_array: int, scratch: int, arrays: int, shared: bool) -> None:
    """Only the thread that has taken the board may share a job."""
    job = integers_at(data_of(job_array))
    threads = min(job[THREADS], board[SEATED])
    if threads == 1 or not shared:
        for index in range(job[TASK_COUNT]):
            call(job[TASK], job + RECORD, arrays, scratch, index)
        return

    for thread in range(threads):
        seat_of(board, thread)[CLAIMED] = 0
    board[JOB], board[SCRATCH], board[ARRAYS] = data_of(job_array), scratch, arrays
    atomic_add(board, ROUND, ROUND_STEP + threads)
    take_part(board, 0, threads)
    atomic_add(board, ROUND, -threads)
    pauses = 0
    for thread in range(1, threads):
        while atomic_read(seat_of(board, thread), INSIDE):
            pauses = wait_a_moment(board, pauses)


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
    """Join each job that takes this thread, and return when none has for a while."""
    board = integers_at(data_of(board_array))
    seat = seat_of(board, me)
    served, pauses, spells = 0, 0, 0
    while not atomic_read(board, RETIRED):
        current = atomic_read(board, ROUND)
        threads = current % ROUND_STEP
        if me < threads and current != served:
            # Announce, then look again: the caller either waits for us or has already closed the job.
            atomic_swap(seat, INSIDE, 1)
            if atomic_read(board, ROUND) == current:
                take_part(board, me, threads)
            atomic_swap(seat, INSIDE, 0)
            served, pauses, spells = current, 0, 0
        pauses = wait_a_moment(board, pauses)
        if pauses == 0:
            spells += 1
            # While a call is still running, another job of its chain may follow.
            if spells >= SPELLS_BEFORE_SLEEP and not atomic_read(board, TAKEN):
                break
    return 0


def work(board_array: int, me: int) -> int:
    """A worker's whole life. It sleeps here and not in Python, so that waking it takes no turn at the interpreter."""
    board = integers_at(data_of(board_array))
    seat = seat_of(board, me)
    while not atomic_read(board, RETIRED):
        serve(board_array, me)
        atomic_swap(seat, ASLEEP, 1)
        # Whoever came just before that saw a thread that was awake, and rang no alarm.
        is_wanted = atomic_read(board, RETIRED) != 0 or me < atomic_read(board, ROUND) % ROUND_STEP
        if not (is_wanted and atomic_swap(seat, ASLEEP, 0) != 0):
            call(board[AWAIT_ALARM], seat[ALARM], 1)
    return 0


def retire(board_array: int) -> int:
    """Have every worker leave."""
    board = integers_at(data_of(board_array))
    atomic_swap(board, RETIRED, 1)
    wake(board, 1, board[SEATED])
    return 0


def pause_for(pauses: int) -> int:
    for _ in range(pauses):
        pause()
    return 0
