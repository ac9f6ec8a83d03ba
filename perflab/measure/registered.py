"""Keeps a registered kernel from any problem that it has not been checked on."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from perflab.backends.cuda import arrays
from perflab.core.errors import TuningWarning, WrongAnswerError
from perflab.core.example import Example
from perflab.core.identity import Snapshot
from perflab.core.kernel import Executable, Kernel, Work
from perflab.core.layout import Shape
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu, Target
from perflab.measure.checking import Checker
from perflab.runtime.planner import plan_for
from perflab.runtime.state import forget_plans

Strides = Sequence[Shape | None]
# A check costs many calls. After so many, a kernel is chosen only for problems that it has already passed on.
MAX_CHECKS_IN_CALLS = 256


class CheckedBuild:
    """Stands for a kernel's `build`, and first checks the kernel on that problem, with those strides."""

    def __init__(self, unchecked: Kernel) -> None:
        self._unchecked, self._code = unchecked, Snapshot(unchecked.code)
        self._digest, self._checks_in_calls = self._code.digest, 0
        self._passed: dict[Problem, set[tuple[Shape, ...]]] = {}
        self._failed: dict[Problem, str] = {}

    def kernel(self) -> Kernel:
        return replace(self._unchecked, build=self, rejects=self.rejects, work=self.work, code=self._code)

    def rejects(self, problem: Problem, target: Target | Gpu) -> str | None:
        return self._failed.get(_plain(problem)) or self._unchecked.rejects(problem, target)

    def work(self, problem: Problem, target: Target | Gpu) -> Work:
        """A term with no rate keeps the kernel from being chosen, and it can still be named."""
        work = self._unchecked.work(problem, target)
        if self._checks_in_calls < MAX_CHECKS_IN_CALLS or _plain(problem) in self._passed:
            return work
        return {**work, "a check on yet another problem": 1}

    def __call__(self, problem: Problem, target: Target | Gpu, strides: Strides) -> Executable:
        name, device = self._unchecked.name, self._unchecked.device
        try:
            if self.check(problem, target, strides):
                self._checks_in_calls += 1
                if self._checks_in_calls == MAX_CHECKS_IN_CALLS:
                    forget_plans()
        except Exception as error:
            plan = partial(plan_for, problem, None, device, device == "cuda")
            if plan().chosen != name:
                # The caller named it, and wants no other.
                raise
            reason = str(error) if isinstance(error, WrongAnswerError) else f"{name} on {problem} raised {error!r}"
            self._failed[_plain(problem)] = f"failed its check: {reason}"
            forget_plans()
            other = plan()
            warnings.warn(f"{other.chosen} runs instead, because {reason}", TuningWarning, stacklevel=2)
            return other[other.chosen].build(strides)
        executable, holds = self._unchecked.build(problem, target, strides), self._code.holds

        def run(*given: Any) -> bool:
            """After an edit it leaves the work to its fallback, which is built, and so checked, anew."""
            if not holds():
                forget_plans()
                return True
            executable.run(*given)
            return False

        return executable._replace(run=run, fallback=partial(self, problem, target, strides))

    def check(self, problem: Problem, target: Target | Gpu, strides: Strides | None = None) -> bool:
        """Raises `WrongAnswerError` if it is wrong. Returns False if it had passed already."""
        if self._digest != self._code.digest:
            self._digest, self._passed, self._failed = self._code.digest, {}, {}
        problem = _plain(problem)
        # A GPU's kernel is given arrays with no gaps, whatever the caller's are.
        given = strides if strides and isinstance(target, Target) else [None] * len(problem.inputs)
        steps = tuple(map(_steps_that_matter, problem.inputs, given))
        if steps in self._passed.get(problem, ()):
            return False
        try:
            kernel = self._unchecked
            checker = Checker(_example(kernel, problem, target, steps))
            checker.check(f"{kernel.name} on {problem}", kernel.name, uses_gpu=kernel.device == "cuda")
        except Exception as error:
            error.add_note(f"while perflab checked {self._unchecked.name} on {problem}")
            raise
        self._passed.setdefault(problem, set()).add(steps)
        return True


def _plain(problem: Any) -> Problem:
    """Without an activation, which is not the kernel's work."""
    return replace(problem, epilogue=None) if getattr(problem, "epilogue", None) else problem


def _steps_that_matter(spec: Spec, steps: Shape | None) -> Shape:
    triples = zip(spec.shape, steps or spec.steps, spec.steps, strict=True)
    return tuple(step if length > 1 else usual for length, step, usual in triples)


def _example(kernel: Kernel, problem: Problem, target: Target | Gpu, steps: Sequence[Shape]) -> Example:
    """Its arrays are the memory under the inputs, so fresh values reach an input that is broadcast too."""
    operation, rng = OPERATIONS[problem.operation], np.random.default_rng(0)
    executable = kernel.build(problem, target, None)
    (result,) = problem.outputs

    def drawn() -> dict[str, np.ndarray]:
        triples = zip(operation.arrays, problem.inputs, steps, strict=True)
        return {name: _random_memory(spec, own, rng) for name, spec, own in triples}

    def viewed(*memories: np.ndarray) -> list[np.ndarray]:
        return list(map(_strided, memories, problem.inputs, steps))

    def call() -> Any:
        given = viewed(*memories.values())
        for place, packing in executable.packings.items():
            given[place] = packing.pack(given[place])
        on_gpu = kernel.device == "cuda"
        out = arrays.empty(result.shape, result.dtype, result.steps) if on_gpu else np.empty(result.shape, result.dtype)
        executable.run(*given, out)
        return out

    memories = drawn()
    return Example(
        problem,
        memories,
        call=lambda name: call,
        call_afresh=lambda name: call,
        redrawn=drawn(),
        exact=lambda *values: operation.reference(problem, *viewed(*values)),
    )


def _reaches(spec: Spec, steps: Shape) -> list[int]:
    """How many elements each axis moves from the first to the last."""
    return [max(length - 1, 0) * step for length, step in zip(spec.shape, steps, strict=True)]


def _random_memory(spec: Spec, steps: Shape, rng: np.random.Generator) -> np.ndarray:
    size = 1 + sum(map(abs, _reaches(spec, steps)))
    return (rng.random(size, np.promote_types(spec.dtype, np.float32)) - 0.5).astype(spec.dtype, copy=False)


def _strided(memory: np.ndarray, spec: Spec, steps: Shape) -> np.ndarray:
    start = -sum(reach for reach in _reaches(spec, steps) if reach < 0)
    return as_strided(memory[start:], spec.shape, [step * memory.itemsize for step in steps])
