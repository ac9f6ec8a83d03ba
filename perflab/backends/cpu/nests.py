"""Runs a lowered nest on whole arrays, with its parallel loop on the thread pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.job import UNUSED, Job
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.pool import thread_count
from perflab.backends.cpu.printer import Signature, compile_program, print_program
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.loops.program import For, Program, walk


class Parameters(NamedTuple):
    routine: int
    parts: int


def run_part(p: Parameters, at: Pointer, _b: Pointer, _c: Pointer, _d: Pointer, _: Pointer, index: int) -> int:
    return call(p.routine, index, p.parts, at)


class NestRunner:
    def __init__(self, program: Program, buffers: Sequence[str], dtype: np.dtype) -> None:
        signature = Signature("nest", ["_part", "_parts"], dtype, packed=buffers)
        self.source = print_program(program, signature)
        self._routine = compile_program(program, signature)
        self._parallel = any(isinstance(statement, For) and statement.parallel for statement in walk(program.body))
        self._jobs: dict[int, Job] = {}

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        parts = thread_count() if self._parallel else 1
        if parts not in self._jobs:
            self._jobs[parts] = Job(run_part, [INTEGERS] * 5, Parameters(self._routine, parts), parts, parts, 0)
        addresses = [array.ctypes.data for array in arrays]
        self._jobs[parts].run(np.array(addresses, np.int64), UNUSED, UNUSED, UNUSED)
