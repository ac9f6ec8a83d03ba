"""What runs in the worker: it makes the arguments of one size, and checks and times candidates on them."""

import contextlib
import importlib
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from numba.core import event

from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.layout import Shape
from perflab.dispatch.choice import describe
from perflab.measure.answers import Expected, Inputs, Tolerance, host_array
from perflab.measure.gpu import caller_seconds
from perflab.measure.serving import Watchdog, serve, standard_pipes
from perflab.measure.spoiling import FILLS, spoilt_memory
from perflab.measure.timing import Call, Timer, take_samples, wall_seconds
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.foreign import Variant, signature_of
from perflab.tuning.coverage import details
from perflab.tuning.fresh import Change, changes
from perflab.tuning.libraries import Libraries, loaded_libraries
from perflab.tuning.problem import REFERENCE, UserProblem, user_kernel
from perflab.tuning.sizes import Point, Sizes, spelled

COMPILE_SECONDS = 600.0


class Subject(NamedTuple):
    """All that the user has defined. The reference is the first of the `variants`."""

    name: str
    inputs: Callable[..., Any]
    sizes: Sizes
    tolerance: Tolerance
    variants: tuple[Variant, ...]


class NoHang(event.Listener):
    """Neither a compile by Numba nor a long import is a hang."""

    depth = 0

    def on_start(self, _: object) -> None:
        self.depth += 1
        Watchdog.restart(COMPILE_SECONDS)

    def on_end(self, _: object) -> None:
        self.depth -= 1
        self.find_spec()

    def find_spec(self, *_: object) -> None:
        if not self.depth:
            Watchdog.restart()


class Rig:
    expected: Expected

    def __init__(self, subject: Subject | None = None) -> None:
        self.inherited = subject
        self.calls: dict[str, Call] = {}

    def load(self, path: list[str], pickled: bytes | None, torch_threads: int | None) -> None:
        listener: Any = NoHang()
        event.register("numba:compile", listener)
        sys.meta_path.insert(0, listener)
        sys.path[:] = path
        importlib.invalidate_caches()
        self.subject: Subject = self.inherited or pickle.loads(pickled or b"")
        if torch_threads and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(torch_threads)
        self.kernels = {variant.name: user_kernel(variant) for variant in self.subject.variants}

    def prepare(self, point: Point) -> tuple[str, dict[str, float], dict[str, str], str] | None:
        """The arguments' kind, numbers and details, and the call in words. None if the user has none of this size."""
        self.calls.clear()
        usual_shapes = self._usual_shapes
        if not (problem := self._problem_at(point)):
            return None
        self.problem, self.where, self.inputs = problem, spelled(point), Inputs(problem.arrays)
        self.timer: Timer = caller_seconds if any(map(is_on_gpu, self.inputs.named.values())) else wall_seconds
        facts, redrawn = (*describe(problem.arguments), details(problem.arguments)), {}
        # Values that were drawn for other scalars may not suit these.
        if (again := self._problem_at(point)) and (*describe(again.arguments), details(again.arguments)) == facts:
            redrawn = {name: host_array(array).copy() for name, array in again.arrays.items()}
        # It may have drawn them into the same arrays.
        self.inputs.restore()
        self.changes = changes(self.inputs.copies, redrawn, usual_shapes)
        self.expected_after: dict[Change, Expected | None] = {}
        return *facts, str(problem)

    def consider(self, name: str) -> tuple[str | None, dict[str, float]]:
        """Why it cannot run, or else its work."""
        kernel = self.kernels[name]
        if reason := kernel.rejects(self.problem, None):
            if name == REFERENCE or reason.startswith("it does not take"):
                raise InputError(reason)
            return reason, {}
        self.calls[name] = partial(kernel.build(self.problem, None, None).run, *self.problem.args)
        return None, dict(kernel.work(self.problem, None))

    def check(self, name: str) -> tuple[float, float]:
        """The seconds of its first call, and its error. The reference must come first."""
        who = f"{name} on {self.where}"
        if name == REFERENCE:
            answer, seconds = self._run(name, who, self.inputs)
            self.expected = Expected(answer, self.calls[name], self.inputs, self.subject.tolerance)
            return seconds, 0.0
        answer, seconds = self._run(name, who, self.inputs, FILLS[0])
        error = self.expected.check(who, answer)
        again = f"{who}, called again,"
        self.expected.check(again, self._run(name, again, self.inputs, FILLS[1])[0])
        for group in self.changes:
            self._check_after(group, name, f"{who}, with fresh values in the same arrays,")
        self.expected.check(f"{who} overwrote its first result in a later call. That result", answer)
        return seconds, error

    def libraries(self) -> Libraries:
        return loaded_libraries()

    def sample(self, name: str, seconds: float | None) -> list[float]:
        """Just one, if it is given no seconds."""
        return take_samples(self.calls[name], seconds, self.timer) if seconds else [self.timer(self.calls[name])]

    @cached_property
    def _usual_shapes(self) -> dict[str, Shape]:
        """The arrays' shapes at the middle of the sizes. If `inputs` fails there, that size's own trial says so."""
        with contextlib.suppress(Exception):
            if problem := self._problem_at(self.subject.sizes.middle):
                return {name: tuple(array.shape) for name, array in problem.arrays.items()}
        return {}

    def _problem_at(self, point: Point) -> UserProblem | None:
        given = self.subject.inputs(**self.subject.sizes.values(point))
        if given is None:
            return None
        signature = signature_of(self.subject.variants[0].function)
        return UserProblem(self.subject.name, signature, given if isinstance(given, tuple) else (given,), {})

    def _run(self, name: str, who: str, inputs: Inputs, fill: int | None = None) -> tuple[Any, float]:
        """Its answer and its seconds. New memory is spoilt with the byte `fill`, if there is one."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(inputs.check, who)
            if fill is not None:
                sizes = [array.nbytes for array in (*self.expected.parts, *inputs.copies.values())]
                on_gpu = self.kernels[name].device == "cuda" or self.timer is caller_seconds
                cleanup.enter_context(spoilt_memory(fill, sizes, on_gpu))
            Watchdog.restart()
            start = time.perf_counter()
            answer = self.calls[name]()
            return answer, time.perf_counter() - start

    def _check_after(self, group: Sequence[Change], name: str, who: str) -> None:
        """It must be right after one of these changes, of those that change the answer."""
        failures: list[Exception] = []
        for change in group:
            with self.inputs.holding(change()):
                if not (expected := self._expected_after(change)):
                    continue
                try:
                    expected.check(who, self._run(name, who, expected.inputs, FILLS[0])[0])
                except WrongAnswerError as error:
                    failures.append(error)
                except Exception as error:
                    failures.append(WrongAnswerError(f"{who} raised {type(error).__name__}: {error}"))
                else:
                    return
        if failures:
            raise failures[0]

    def _expected_after(self, change: Change) -> Expected | None:
        """With the change in place. None if the reference refuses the new values, or gives the old answer."""
        if change not in self.expected_after:
            self.expected_after[change], inputs = None, Inputs(self.inputs.named)
            Watchdog.restart()
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                expected = Expected(self.calls[REFERENCE](), self.calls[REFERENCE], inputs, self.subject.tolerance)
                if not self.expected.is_near(expected):
                    self.expected_after[change] = expected
        return self.expected_after[change]


def main() -> None:
    serve(Rig(), *standard_pipes())
