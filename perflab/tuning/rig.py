"""What runs in the worker: it makes the arguments of one size, and checks and times candidates on them."""

import importlib
import pickle
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba.core import event

from perflab.core.errors import InputError
from perflab.dispatch.choice import describe
from perflab.measure.answers import Expected, Inputs, Tolerance
from perflab.measure.gpu import caller_seconds
from perflab.measure.serving import Watchdog, serve, standard_pipes
from perflab.measure.timing import Call, Timer, take_samples, wall_seconds
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.foreign import Variant, signature_of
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

    def prepare(self, point: Point) -> tuple[str, dict[str, float], str] | None:
        """The arguments' kind and numbers, and the call in words. None if the user has no arguments of this size."""
        self.calls.clear()
        given = self.subject.inputs(**self.subject.sizes.values(point))
        if given is None:
            return None
        signature = signature_of(self.subject.variants[0].function)
        self.problem = UserProblem(self.subject.name, signature, given if isinstance(given, tuple) else (given,), {})
        self.where, self.inputs = spelled(point), Inputs(self.problem.arrays)
        self.timer: Timer = caller_seconds if any(map(is_on_gpu, self.inputs.named.values())) else wall_seconds
        return *describe(self.problem.arguments), str(self.problem)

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
        if name != REFERENCE:
            self._spoil_free_memory()
        start = time.perf_counter()
        try:
            answer = self.calls[name]()
            seconds = time.perf_counter() - start
        finally:
            self.inputs.check(who)
        if name != REFERENCE:
            return seconds, self.expected.check(who, answer)
        self.expected = Expected(answer, self.calls[name], self.inputs, self.subject.tolerance)
        return seconds, 0.0

    def sample(self, name: str, seconds: float | None) -> list[float]:
        """Just one, if it is given no seconds."""
        return take_samples(self.calls[name], seconds, self.timer) if seconds else [self.timer(self.calls[name])]

    def _spoil_free_memory(self) -> None:
        """An element that a candidate leaves unwritten could hold the last candidate's right answer."""
        sizes = [part.nbytes for part in self.expected.parts]
        # NumPy and malloc each keep several small blocks of a size.
        blocks = [np.empty(size, np.uint8) for size in sizes for _ in range(8 if size < 1 << 20 else 1)]
        for block in blocks:
            block.fill(0x7F)


def main() -> None:
    serve(Rig(), *standard_pipes())
