"""No contender is timed before its answer is checked."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.core.errors import WrongAnswerError
from perflab.core.example import REFERENCE, Example
from perflab.core.operation import OPERATIONS, Operation
from perflab.core.problem import Problem
from perflab.measure import fresh
from perflab.measure.answers import Exact, Expected, Rounded
from perflab.measure.devices import Device
from perflab.measure.fresh import Change
from perflab.measure.gpu import caller_seconds
from perflab.measure.inputs import Containers, Inputs, Outcome, host_array
from perflab.measure.spoiling import FILLS, spoilt_memory
from perflab.measure.timing import Call, Timer
from perflab.runtime.arrays import gpu_of, is_on_gpu

# In relative norm, against an exact reference. For the 16-bit types it is the rounding of the result.
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 2e-5, "float64": 1e-12}


def check_answer(who: str, answer: Any, expected: np.ndarray, tolerance: float) -> float:
    """The error in relative norm of one array, against an exact one."""
    return Exact(expected, tolerance).check(who, Outcome(np.asarray(host_array(answer), np.float64)))


class Passed(NamedTuple):
    """The first call may have compiled."""

    error: float
    first_seconds: float


class _Changed(NamedTuple):
    """The inputs after a change, and the right answer for them, which may be the same as before."""

    inputs: Inputs
    expected: Expected
    is_same: bool


class Checker:
    """Checks kernels on one example: ours and a user's, for a benchmark, a tuning or a plan.

    Making it runs the reference, which `who` names in messages. `on_call` is called before each call.
    """

    def __init__(self, example: Example, who: str = REFERENCE, on_call: Callable[[], None] = lambda: None) -> None:
        self.example = example
        self.inputs = Inputs(example.arrays, example.written)
        self.is_on_gpu = any(map(is_on_gpu, example.arrays.values()))
        self._on_call = on_call
        self._containers = Containers(example.formula.arguments if example.formula else ())
        self._changed: dict[Change, _Changed | None] = {}
        self.expected, self.reference_seconds = self._expect(who, self.inputs)
        self.inputs.outputs = [name for name in example.written if self._is_ignored(name)]
        self._groups = fresh.changes(self.inputs, example.redrawn, example.usual_shapes)

    def check(self, who: str, kernel: str, uses_gpu: bool = False) -> Passed:
        """Twice into spoilt memory, and then on fresh values. Raises `WrongAnswerError` if it is wrong."""
        if kernel == REFERENCE and not self.example.exact:
            return Passed(0.0, self.reference_seconds)
        passed, first = self._check_twice(who, self.example.call(kernel), self.expected, uses_gpu)
        for group in self._groups:
            self._check_after(group, f"{who}, with fresh values in the same arrays,", kernel, uses_gpu)
        self.expected.check(f"{who} overwrote its first result in a later call. That result", first)
        return passed

    def check_peer(self, who: str, call: Call, tolerance: float) -> Passed:
        """Another library's call may hold its own copy of the weights, so it gets no fresh values."""
        return self._check_twice(who, call, Exact(self.expected.outcome.returned, tolerance), False)[0]

    def timer_on(self, where: Device) -> Timer:
        """Each call that it times gets the arguments as they were. A user's arrays may be on a GPU wherever it runs."""
        if not self.is_on_gpu or where.name != "cpu":
            return self.inputs.restoring(where.timer)
        gpus = {gpu_of(array) for array in self.example.arrays.values() if is_on_gpu(array)}
        return self.inputs.restoring(partial(caller_seconds, gpus=list(gpus)))

    def _check_twice(self, who: str, call: Call, expected: Expected, uses_gpu: bool) -> tuple[Passed, Outcome]:
        """Also gives the first outcome. The second call shows any state that the first left."""
        with self._spoilt(FILLS[0], uses_gpu):
            first, seconds = self._run(who, call, self.inputs)
        error = expected.check(who, first)
        again = f"{who}, called again,"
        with self._spoilt(FILLS[1], uses_gpu):
            second, _ = self._run(again, call, self.inputs)
        return Passed(max(error, expected.check(again, second)), seconds), first

    def _check_after(self, group: Sequence[Change], who: str, kernel: str, uses_gpu: bool) -> None:
        """It must be right after one of the group's changes. Of several, one that keeps the answer shows nothing."""
        failures: list[Exception] = []
        for change in group:
            with self.inputs.holding(change()):
                if change not in self._changed:
                    self._changed[change] = self._as_changed()
                changed = self._changed[change]
                if not changed or (changed.is_same and len(group) > 1):
                    continue
                try:
                    with self._spoilt(FILLS[0], uses_gpu):
                        outcome, _ = self._run(who, self.example.call_afresh(kernel), changed.inputs)
                    changed.expected.check(who, outcome)
                except WrongAnswerError as error:
                    failures.append(error)
                except Exception as error:
                    failures.append(WrongAnswerError(f"{who} raised {type(error).__name__}: {error}"))
                else:
                    return
        if failures:
            raise failures[0]

    def _is_ignored(self, name: str) -> bool:
        """Whether the reference gives the same answer whatever this array holds."""
        # Rubbish comes second, since a reference that does read the array might never return from it.
        for other in (fresh.swapped, fresh.rubbish):
            with self.inputs.holding({name: other(self.inputs.copies[name])}):
                changed = self._as_changed()
            if not (changed and changed.is_same):
                return False
        return True

    def _as_changed(self) -> _Changed | None:
        """For the values that are in the arrays now. None if the reference refuses them."""
        inputs = Inputs(self.inputs.named, self.inputs.written, self.inputs.outputs)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            expected, _ = self._expect(REFERENCE, inputs)
            return _Changed(inputs, expected, self.expected.is_near(expected))
        return None

    def _expect(self, who: str, inputs: Inputs) -> tuple[Expected, float]:
        """The right answer for the values in place, and the seconds of a reference that is also a candidate."""
        if exact := self.example.exact:
            return Exact(exact(*inputs.copies.values()), TOLERANCES[self.example.problem.dtype.name]), 0.0
        reference = self.example.call(REFERENCE)
        try:
            outcome, seconds = self._run(who, reference, inputs)
        except WrongAnswerError as error:
            raise WrongAnswerError(f"{error}. Name in writes= the arguments that hold results") from None
        return Rounded(outcome, reference, inputs, self.example.tolerance, self.example.formula), seconds

    def _run(self, who: str, call: Call, inputs: Inputs) -> tuple[Outcome, float]:
        self._on_call()
        start = time.perf_counter()
        try:
            return inputs.run(call), time.perf_counter() - start
        except Exception as error:
            error.add_note(f"while perflab checked {who.rstrip(',')}")
            raise
        finally:
            inputs.check_unchanged(who)
            self._containers.check_unchanged(who)

    def _spoilt(self, fill: int, uses_gpu: bool) -> contextlib.AbstractContextManager[None]:
        if self.example.exact:
            sizes = [spec.nbytes for spec in self.example.problem.outputs]
        else:
            sizes = [array.nbytes for array in (*self.expected.parts.values(), *self.inputs.copies.values())]
        return spoilt_memory(fill, sizes, uses_gpu or self.is_on_gpu)


def check_kernel(kernel: str, problem: Problem) -> float:
    """One call of a kernel of ours, to show that it works on this machine."""
    operation, inputs = OPERATIONS[problem.operation], problem.random_inputs()
    try:
        answer = operation.call(problem, inputs)(kernel=kernel)
    except Exception as error:
        error.add_note(f"while perflab checked {kernel} on {problem}")
        raise
    expected = operation.reference(problem, *problem.random_inputs())
    return check_answer(f"{kernel} on {problem}", answer, expected, TOLERANCES[problem.dtype.name])


class Check(NamedTuple):
    operation: str
    kernel: str
    passed: bool
    detail: str


def check_kernels(operation: Operation) -> Iterator[Check]:
    """Each kernel that this machine can run, on the first awkward problem that it takes."""
    for kernel in operation.kernels_on("cpu") if device.why_unavailable() else operation.kernels:
        target = host_target() if kernel.device == "cpu" else device.current().gpu
        if problem := next((each for each in operation.awkward() if not kernel.rejects(each, target)), None):
            try:
                error = check_kernel(kernel.name, problem)
            except Exception as failure:
                yield Check(operation.name, kernel.name, False, f"{type(failure).__name__}: {failure}")
            else:
                yield Check(operation.name, kernel.name, True, f"relative error {error:.1e}")
