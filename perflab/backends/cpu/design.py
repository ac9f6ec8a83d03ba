"""A CPU kernel's decisions for one problem. Its cost, its parameters and its code all come from the same ones."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from perflab.backends.cpu.job import Job
from perflab.backends.cpu.records import Record
from perflab.backends.cpu.types import PointerType
from perflab.core.kernel import Executable, Kernel, Parameter, Work
from perflab.core.layout import compute_type, round_up
from perflab.core.target import Target


class Rejected(Exception):
    """Why a kernel cannot run a problem."""


class Design(Record):
    """A kernel is a subclass. `plan` chooses its blocks and lays out its scratch, or raises `Rejected`. `work` counts
    what that costs, and `build` compiles it. The task is a `@compiled` method.

    The subclass declares the fields that its task is given, and its own `plan` and `build` assign them. A step that
    kernels share returns a record, and sets no field. It may only name a `parameter`, and `reserve` scratch.

    `dtype` is that of the arithmetic, the scratch and any packed form. `stored` and `computed` are the types of
    pointers into the caller's arrays and into those. `scratch` counts elements for one thread.
    """

    problem: Any
    target: Target
    strides: Sequence[Any]
    chosen: Mapping[str, int]
    parameters: dict[str, Parameter]
    dtype: np.dtype
    lanes: int
    stored: PointerType
    computed: PointerType
    scratch: int

    max_scratch_bytes = math.inf
    plan: Callable[..., None]
    work: Callable[..., Work]
    build: Callable[..., Executable]
    task: Any

    def __init__(self, problem: Any, target: Target, strides: Sequence[Any], chosen: Mapping[str, int]) -> None:
        self.problem, self.target, self.strides, self.chosen = problem, target, strides, chosen
        self.dtype = compute_type(problem.dtype)
        self.lanes, self.scratch = target.lanes(self.dtype), 0
        self.stored, self.computed = PointerType(problem.dtype, self.lanes), PointerType(self.dtype, self.lanes)
        self.parameters = {}

    def parameter(self, name: str, default: int, values: Iterable[int], meaning: str) -> int:
        """Name a decision that the caller may take in the kernel's place, and get the value in force."""
        self.parameters[name] = Parameter(self.chosen.get(name, default), tuple(values), meaning)
        return self.parameters[name].value

    def reserve(self, elements: int) -> int:
        """The offset of a new area of scratch, which starts on a whole vector."""
        start = self.scratch
        self.scratch += round_up(elements, self.lanes)
        return start

    def in_l2(self, share: float) -> int:
        """How many elements fit in this share of the core's second cache."""
        return int(self.target.l2_bytes * share) // self.dtype.itemsize

    def job(self, pointers: Sequence[Any], tasks: int, threads: int) -> Job:
        return Job(type(self).task, pointers, self, tasks, threads, self.scratch * self.dtype.itemsize)

    @classmethod
    def kernel(cls, name: str, summary: str, *variant: Any) -> Kernel:
        """`variant` is passed to `plan`. Plans assume arrays with no gaps, so a view gets the kernel of its copy."""

        def planned(problem: Any, target: Target, strides: Sequence[Any] = (), **chosen: int) -> Design:
            # Setting one parameter leaves the others at the values that the plan shows.
            defaults = {key: each.value for key, each in dense(problem, target).parameters.items()} if chosen else {}
            strides = strides or [spec.steps for spec in (*problem.inputs, *problem.outputs)]
            design = _reloaded(cls)(problem, target, strides, defaults | chosen)
            design.plan(*map(_reloaded, variant))
            return design

        dense = lru_cache(1)(planned)

        def rejects(problem: Any, target: Target, **chosen: int) -> str | None:
            try:
                design = dense(problem, target, **chosen)
            except Rejected as reason:
                return str(reason)
            if design.scratch * design.dtype.itemsize > design.max_scratch_bytes:
                return f"its window would need more than {design.max_scratch_bytes / 2**20:.0f} MiB of scratch"
            return None

        return Kernel(
            name,
            summary,
            lambda *arguments, **chosen: dense(*arguments, **chosen).work(),
            lambda *arguments, **chosen: planned(*arguments, **chosen).build(),
            rejects,
            lambda problem, target: {} if rejects(problem, target) else dense(problem, target).parameters,
            code=cls,
        )


def _reloaded(value: Any) -> Any:
    """A class as its module has it now, so that an edit to a kernel runs once that module is reloaded."""
    return getattr(sys.modules[value.__module__], value.__name__, value) if isinstance(value, type) else value
