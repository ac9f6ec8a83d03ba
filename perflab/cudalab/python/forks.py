"""Runs compiles in forked copies of this process.

Both compilers ask the driver which GPU there is, so a stand-in has to answer. In a copy, it is never seen by the user's
own launches. A copy has every kernel without pickling, those of a notebook's cell too. And when a compiler aborts, as
LLVM does on an instruction that an architecture lacks, only that one compile is lost.
"""

import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple, TypeVar

from perflab.core.errors import InputError

Result = TypeVar("Result")


class Crash(NamedTuple):
    """Stands for the result of a job whose process died."""

    reason: str


class _Worker(NamedTuple):
    """`waiting` has the numbers of its jobs that have no result yet."""

    process: BaseProcess
    waiting: list[int]
    log: Path


def in_forks(jobs: Sequence[Callable[[], Result]]) -> list[Result | Crash]:
    """The result of each job. What they print is dropped, and their temporary files are removed."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise InputError("Triton and numba-cuda kernels are compiled in forked processes. On Windows, use WSL")
    results: dict[int, Result | Crash] = {}
    workers: dict[Connection, _Worker] = {}

    def start(numbers: list[int]) -> None:
        reader, writer = multiprocessing.Pipe(duplex=False)
        log = Path(scratch, f"{numbers[0]}.log")
        own = [jobs[number] for number in numbers]
        process = multiprocessing.get_context("fork").Process(target=_work, args=(own, writer, log))
        with writer:
            process.start()
        workers[reader] = _Worker(process, numbers, log)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            count = min(len(jobs), os.cpu_count() or 1)
            for first in range(count):
                start(list(range(first, len(jobs), count)))
            while workers:
                ready = wait(list(workers))
                reader = next(each for each in workers if each in ready)
                process, waiting, log = workers[reader]
                try:
                    result = reader.recv()
                except EOFError:
                    del workers[reader]
                    reader.close()
                    process.join()
                    if waiting:
                        results[waiting.pop(0)] = _crash(process, log)
                    if waiting:
                        start(waiting)
                else:
                    results[waiting.pop(0)] = result
        finally:
            for worker in workers.values():
                worker.process.kill()
                worker.process.join()
    return [results[number] for number in range(len(jobs))]


def _work(jobs: Sequence[Callable[[], object]], results: Connection, log: Path) -> None:
    sys.stdout = sys.stderr = output = log.open("a", buffering=1, errors="replace")
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    faulthandler.disable()
    warnings.simplefilter("ignore")
    tempfile.tempdir = str(log.parent)
    # A user's hook may call torch, whose threads were not copied.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    for job in jobs:
        output.truncate(0)
        results.send(job())


def _crash(process: BaseProcess, log: Path) -> Crash:
    status = process.exitcode or 0
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    last_words = log.read_text(errors="replace").strip().splitlines()
    errors = [line for line in last_words if "error" in line.lower()] or last_words
    return Crash(": ".join([f"the compiler died ({how})", *errors[-1:]]))
