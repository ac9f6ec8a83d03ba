"""What the pool asks of many cores, counted by running the scheduler's own source in Python."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

import perflab
from perflab.backends.cpu import host, pool, scheduler
from perflab.backends.cpu.scheduler import ASLEEP, CLAIMED, FIRST_SEAT, INSIDE, LINE, ROUND, SEAT
from tests.helpers import randn

JOB = scheduler.BOARD_WORDS
TASK, YIELD, RING = 101, 102, 103


class Pointer:
    def __init__(self, machine, address):
        self.machine, self.address = machine, address

    def __add__(self, words):
        return Pointer(self.machine, self.address + words)

    def __getitem__(self, index):
        return self.machine.memory[self.address + index]

    def __setitem__(self, index, value):
        self.machine.memory[self.address + index] = value
        self.machine.writes[(self.address + index) // LINE, self.machine.running] += 1


class Machine:
    """One job on a board. `meanwhile(index)` runs inside each task, and lets other threads have their turn."""

    def __init__(self, monkeypatch, seated, threads, tasks):
        self.memory, self.writes, self.running = Counter(), Counter(), 0
        self.done, self.rings, self.yields, self.pauses = [], [], 0, 0
        self.meanwhile = self.on_yield = lambda *index: None
        self.memory.update({scheduler.SEATED: seated, scheduler.PAUSES_PER_SPELL: 3})
        self.memory.update({scheduler.YIELD_CORE: YIELD, scheduler.RING_ALARM: RING})
        self.memory.update({JOB: TASK, JOB + scheduler.TASK_COUNT: tasks, JOB + scheduler.THREADS: threads})
        self.memory.update({FIRST_SEAT + n * SEAT + scheduler.ALARM: n for n in range(seated)})
        primitives = {
            "atomic_read": lambda pointer, index: pointer[index],
            "atomic_add": lambda pointer, index, amount: self.swap(pointer, index, pointer[index] + amount),
            "atomic_swap": self.swap,
            "call": self.call,
            "data_of": int,
            "integers_at": partial(Pointer, self),
            "pause": self.pause,
        }
        for name, primitive in primitives.items():
            monkeypatch.setattr(scheduler, name, primitive)

    def swap(self, pointer, index, value):
        before, pointer[index] = pointer[index], value
        return before

    def pause(self):
        self.pauses += 1

    def call(self, function, *arguments):
        if function == TASK:
            self.done.append(arguments[-1])
            self.meanwhile(arguments[-1])
        elif function == RING:
            self.rings.append((self.running, arguments[0]))
        else:
            self.yields += 1
            self.on_yield()

    def launch(self):
        scheduler.launch(0, JOB, 0, 0)

    def serve(self, me):
        """Until it has waited for one spell."""
        before, self.running = self.running, me
        self.on_yield = lambda: self.memory.update({scheduler.RETIRED: 1})
        scheduler.serve(0, me)
        self.memory[scheduler.RETIRED], self.running = 0, before


def test_threads_with_even_shares_write_only_their_own_seats(monkeypatch):
    machine = Machine(monkeypatch, seated=64, threads=64, tasks=64)
    machine.meanwhile = lambda index: index < 63 and machine.serve(index + 1)
    machine.launch()
    assert machine.done == list(range(64))
    of_workers = {where: count for where, count in machine.writes.items() if where[1] != 0}
    # In, one claim, and out.
    assert of_workers == {((FIRST_SEAT + me * SEAT) // LINE, me): 3 for me in range(1, 64)}


def test_a_caller_left_alone_claims_each_task_once(monkeypatch):
    machine = Machine(monkeypatch, seated=64, threads=64, tasks=200)
    machine.launch()
    assert machine.done == list(range(200))
    assert sum(machine.memory[FIRST_SEAT + n * SEAT + CLAIMED] for n in range(64)) == 200


@pytest.mark.parametrize("threads", [2, 5, 17, 64])
def test_a_job_wakes_only_the_threads_that_it_takes_and_they_share_the_waking(monkeypatch, threads):
    machine = Machine(monkeypatch, seated=64, threads=threads, tasks=threads)
    machine.memory.update({FIRST_SEAT + n * SEAT + ASLEEP: 1 for n in range(1, 64)})

    def run_the_woken(index):
        for _, woken in machine.rings if machine.running == 0 and index == 0 else ():
            machine.serve(woken)

    machine.meanwhile = run_the_woken
    machine.launch()
    assert sorted(woken for _, woken in machine.rings) == list(range(1, threads))
    assert max(Counter(waker for waker, _ in machine.rings).values()) <= scheduler.WAKES_EACH
    assert sorted(machine.done) == list(range(threads))


def test_a_worker_that_a_job_does_not_take_writes_nothing(monkeypatch):
    machine = Machine(monkeypatch, seated=64, threads=2, tasks=8)
    machine.meanwhile = lambda index: machine.serve(2)
    machine.launch()
    assert {thread for _, thread in machine.writes} == {0}


def test_a_caller_offers_its_core_to_a_worker_that_is_still_inside(monkeypatch):
    machine, inside = Machine(monkeypatch, seated=2, threads=2, tasks=2), FIRST_SEAT + SEAT + INSIDE
    machine.memory[inside] = 1
    machine.on_yield = lambda: machine.memory.pop(inside)
    machine.launch()
    assert (machine.pauses, machine.yields) == (3, 1)
    assert machine.memory[ROUND] % scheduler.ROUND_STEP == 0


def test_calls_are_planned_for_the_processors_that_there_are(monkeypatch):
    layer, x = perflab.Conv2d(randn(64, 64, 3, 3), padding=1), randn(1, 64, 56, 56)
    on_two = perflab.explain(layer, x)
    monkeypatch.setattr(pool, "allowed_processors", lambda: 2)
    perflab.set_num_threads(64)
    assert perflab.get_num_threads() == 64
    assert [each.seconds for each in perflab.explain(layer, x).candidates] == [c.seconds for c in on_two.candidates]


@pytest.mark.slow
def test_many_threads_on_few_cores_give_the_same_bits_across_sleeps():
    layer, x = perflab.Conv2d(randn(32, 32, 1, 1)), randn(2, 32, 96, 96)
    expected = layer(x, kernel="gemm_1x1")
    for threads in (64, 7, 33):
        perflab.set_num_threads(threads)
        for _ in range(20):
            np.testing.assert_array_equal(layer(x, kernel="gemm_1x1"), expected)
    assert pool.POOL.seated > 7


@pytest.mark.parametrize(("text", "count"), [("3", 3), (" 4,2", 4), ("", 6), ("0", 6), ("auto", 6), ("9999", 1024)])
def test_the_count_that_is_set_for_openmp_is_the_default(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    monkeypatch.setattr(pool, "fast_cores", lambda: 6)
    monkeypatch.setattr(pool.POOL, "threads", 0)
    assert perflab.get_num_threads() == count


@pytest.mark.parametrize(("allowed", "cores"), [(range(8), 4), ((0, 4), 1), ((0, 1, 4), 2), ((8, 9), 2)])
def test_the_two_threads_of_a_core_count_once(monkeypatch, tmp_path, allowed, cores):
    for number in range(8):
        (folder := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(host.sys, "platform", "linux")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda process: set(allowed), raising=False)
    assert host.fast_cores() == cores
