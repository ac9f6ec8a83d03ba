"""Runs a lowered nest on whole arrays, with its parallel loop on the thread pool."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.machine import call
from perflab.backends.cpu.maths.library import FUNCTIONS
from perflab.backends.cpu.pool import working_threads
from perflab.backends.cpu.printer import Signature, definition, print_program
from perflab.backends.cpu.records import Record
from perflab.backends.cpu.types import INTEGERS, Pointer
from perflab.core.identity import loaded_digest
from perflab.loops.program import For, Program, walk


def run_part(p: Any, addresses: Pointer, _: Pointer, index: int) -> int:
    return call(p.nest, index, p.parts, addresses)


class NestRunner:
    def __init__(self, program: Program, buffers: Sequence[str], dtype: np.dtype) -> None:
        signature = Signature("nest", ["_part", "_parts"], dtype, packed=buffers)
        self.source = print_program(program, signature)
        functions = {name: FUNCTIONS[name] for name in ("exp", "maximum")}
        nest = Routine(
            "nest",
            lambda: f"{program} {signature} {[*map(loaded_digest, functions.values())]}",
            lambda: definition(program, signature, functions),
        )
        self._parallel = any(isinstance(statement, For) and statement.parallel for statement in walk(program.body))
        self._job = cache(lambda parts: Job(run_part, [INTEGERS] * 2, Record(nest=nest, parts=parts), parts, parts, 0))
        self._job(1)

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        self._job(working_threads() if self._parallel else 1).run(addresses)
