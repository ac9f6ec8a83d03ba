"""Runs a lowered nest on whole arrays, with its parallel loop on the thread pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.job import UNUSED, Job
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.pool import thread_count
from perflab.backends.cpu.printer import compile_program, print_program
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.core.errors import ScheduleError
from perflab.loops.program import For, Program, walk

MOST_BUFFERS = 12


class Parameters(NamedTuple):
    routine: int
    parts: int


def run_part(p: Parameters, at: Pointer, _b: Pointer, _c: Pointer, _d: Pointer, _: Pointer, index: int) -> int:
    """A routine with fewer buffers ignores the extra arguments, as any C function would."""
    return call(
        p.routine, index, p.parts, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], at[9], at[10], at[11]
    )  # fmt: skip


class NestRunner:
    def __init__(self, program: Program, buffers: Sequence[str], dtype: np.dtype) -> None:
        if len(buffers) > MOST_BUFFERS:
            raise ScheduleError(f"a compiled nest takes at most {MOST_BUFFERS} buffers, got {len(buffers)}")
        parameters = ["_part", "_parts", *buffers]
        self.source = print_program(program, parameters, "nest")
        self._routine = compile_program(program, parameters, dtype, "nest")
        self._parallel = any(isinstance(statement, For) and statement.parallel for statement in walk(program.body))
        self._jobs: dict[int, Job] = {}

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        parts = thread_count() if self._parallel else 1
        if parts not in self._jobs:
            self._jobs[parts] = Job(run_part, [INTEGERS] * 5, Parameters(self._routine, parts), parts, parts, 0)
        addresses = [array.ctypes.data for array in arrays] + [0] * (MOST_BUFFERS - len(arrays))
        self._jobs[parts].run(np.array(addresses, np.int64), UNUSED, UNUSED, UNUSED)
