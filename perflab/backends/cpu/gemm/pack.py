"""Packs B: panel after panel, each k x NR. The last is narrower, and is filled up to whole vectors with zeros."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from perflab.backends.cpu.design import Design
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import aligned_empty
from perflab.backends.cpu.records import Record, compiled
from perflab.backends.cpu.traffic import threads_for, traffic
from perflab.backends.cpu.types import Pointer
from perflab.backends.cpu.vectors import lanes_of, transpose
from perflab.core.kernel import Work
from perflab.core.layout import Shape, ceil_divide, round_up


class Packer(Record):
    """For `groups` matrices, each given as n columns of k contiguous elements. A task packs one panel.

    `steps` lead to the next group and to the next column, if those do not simply follow one another.
    """

    scratch = 0

    def __init__(self, design: Design, groups: int, n: int, k: int, nr: int, steps: Shape = ()) -> None:
        self._design, self.groups, self.n, self.k, self.nr, self.steps = design, groups, n, k, nr, steps or (n * k, k)
        self.panels, self.group_size = ceil_divide(n, nr), round_up(n, design.lanes) * k
        self.size = groups * self.group_size
        self.key: Hashable = groups, n, k, nr, self.steps

    @compiled
    def pack_panel(self, b: Pointer, packed: Pointer, scratch: Pointer, index: int) -> int:
        lanes, group, first = lanes_of(packed), index // self.panels, index % self.panels * self.nr
        columns, (group_step, step) = min(self.nr, self.n - first), self.steps
        width = round_up(columns, lanes)
        b += group * group_step + first * step
        packed += group * self.group_size + first * self.k
        for j in range(0, columns, lanes):
            for p in range(0, self.k, lanes):
                transpose(b + (j * step + p), step, packed + (p * width + j), width, columns - j, self.k - p)
        return 0

    def work(self) -> Work:
        design, threads = self._design, self._threads()
        moved = traffic(2 * self.size * design.dtype.itemsize, threads, design.target)
        beyond = {f"packed {term}": moved[term] for term in ("bytes beyond L2", "bytes beyond L3")}
        return {"packings": 1, "packed vectors": self.size / design.lanes / threads, **beyond}

    def link(self) -> Any:
        """Compiles the job, and gives its routines."""
        design, tasks = self._design, self.groups * self.panels
        pointers, scratch = (design.stored, design.computed, design.computed), self.scratch * design.dtype.itemsize
        self._job = Job(type(self).pack_panel, pointers, self, tasks, self._threads(), scratch)
        return self._job.routines

    def pack(self, b: np.ndarray) -> np.ndarray:
        packed = self._allocate()
        self._job.run(b, packed)
        return packed

    def _allocate(self) -> np.ndarray:
        return aligned_empty((self.groups * self.group_size,), self._design.dtype, what="the packed weight")

    def _threads(self) -> int:
        return threads_for(0, 2 * self.size * self._design.dtype.itemsize, self._design.target)
