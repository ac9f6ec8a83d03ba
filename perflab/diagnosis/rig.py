"""The worker's side of a diagnosis: all that runs or compiles the user's function."""

import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np

from perflab.core.errors import WrongAnswerError
from perflab.diagnosis import plain
from perflab.diagnosis.causes import Function, Remedies, Remedy, Work
from perflab.diagnosis.counts import Call, Counts, remedies_for
from perflab.diagnosis.machine_code import Loop, loops_in
from perflab.diagnosis.numba_ir import listing
from perflab.diagnosis.numba_ir.builds import Build, Dispatcher, compiled_for
from perflab.diagnosis.numba_ir.counting import count
from perflab.diagnosis.search import AS_WRITTEN, Sampled
from perflab.diagnosis.subject import Subject
from perflab.measure.sending import Receiver
from perflab.measure.serving import serve, standard_pipes
from perflab.measure.timeit.arguments import Arguments
from perflab.measure.timeit.call import check_function, timeit
from perflab.measure.timing import wall_seconds

_COUNTED = (
    "Operations were counted in one instrumented call: one for each arithmetic operator or maths function on floats, "
    "or on integers read from an array, less those that their loop does not change. Bytes are the parts of the "
    "arguments that the call touched, and its result, each once."
)
_COUNTED_PLAIN = (
    "Operations are one for each element of each NumPy operation that fuse knows. Bytes are the arguments and the "
    "result, each once."
)


class Survey(NamedTuple):
    """What is known of a call without timing a remedy."""

    work: Work
    remedies: list[Remedy]
    notes: list[str]


class Rig(Receiver):
    def take(self, subject: Subject) -> None:
        self.subject, self.function = subject, subject.function
        self.is_compiled = isinstance(self.function, Dispatcher) and bool(self.function.targetoptions.get("nopython"))
        self._copy, self._result_bytes = Arguments(subject.arguments), 0
        self._builds: dict[Remedies, Callable[..., Any]] = {AS_WRITTEN: self.function}
        self._digests: dict[Remedies, int] = {}
        if subject.threads < numba.config.NUMBA_NUM_THREADS:
            numba.set_num_threads(subject.threads)

    def run(self) -> float:
        """The seconds of one call, after one that compiles."""
        result = self.function(*self._fresh())
        own = [array for array in _arrays_in(result) if not any(np.may_share_memory(array, a) for a in self._arrays)]
        self._result_bytes = sum(array.nbytes for array in own)
        self._copy.note_writes()
        return wall_seconds(partial(self.function, *self._fresh()))

    def survey(self, seconds: float) -> Survey:
        return self._survey_compiled(seconds) if self.is_compiled else self._survey_plain()

    def loops(self) -> tuple[list[Loop], list[Function]]:
        """With the functions that they are in. From here on, standard error is kept for LLVM's remarks."""
        if not self.is_compiled:
            return [], []
        with tempfile.TemporaryFile() as remarks:
            os.dup2(remarks.fileno(), 2)
            found = listing.listing_of(self.function, self._copy.values)
            remarks.seek(0)
            return loops_in(found, remarks.read().decode(errors="replace")), [loop.function for loop in found.loops]

    def fault(self, remedies: Remedies) -> str:
        try:
            build = self._built(remedies)
        except Exception as error:
            return f"it does not compile ({_first_sentence(error)})"
        try:
            check_function("it", _seeded(build), *self.subject.arguments, reference=_seeded(self.function))
        except WrongAnswerError as error:
            return f"its answer differs: {error}"
        except Exception as error:
            return f"it raised {type(error).__name__} ({_first_sentence(error)})"
        return ""

    def sample(self, builds: Collection[Remedies]) -> dict[Remedies, Sampled]:
        names = {each: f"build {number}" if each else self.subject.name for number, each in enumerate(builds)}
        contenders = {name: self._built(remedies) for remedies, name in names.items()}
        results = timeit(contenders, *self.subject.arguments, check=False, effort=self.subject.effort).results
        rounds = dict(zip(results.contender, results.rounds, strict=True))
        return {remedies: Sampled(rounds[name], self._digest(remedies)) for remedies, name in names.items()}

    @property
    def _arrays(self) -> list[np.ndarray]:
        return [array for array in self._copy.arrays if isinstance(array, np.ndarray)]

    def _fresh(self) -> tuple[Any, ...]:
        self._copy.restore()
        return self._copy.values

    def _survey_compiled(self, seconds: float) -> Survey:
        allocations = listing.allocations_of(self.function, self._fresh())
        counts, threads = count(self.function, self._fresh()), listing.threads_of(self.function, self._copy.values)
        could_use_threads = threads == 1 and self.subject.threads > 1
        call = Call(
            Function.of(self.function), self._fresh(), self._copy.written, seconds, allocations, could_use_threads
        )
        return Survey(self._work(counts)._replace(threads=threads), remedies_for(counts, call), _uncounted(counts))

    def _survey_plain(self) -> Survey:
        if (loop := plain.loop_line(self.function)) and not self.fault(
            frozenset({plain.compiling(self.function, loop)})
        ):
            counts = count(numba.njit(self.function), self._fresh())
            # A loop over whole arrays is still NumPy's work.
            if counts.walks or not counts.spans:
                return Survey(self._work(counts), [plain.compiling(self.function, loop)], _uncounted(counts))
        operations, remedies, notes = plain.fusing(self.function, self._fresh())
        size = sum(array.nbytes for array in self._arrays) + self._result_bytes
        return Survey(Work(operations, size, _COUNTED_PLAIN) if remedies else Work(0, 0, ""), remedies, notes)

    def _work(self, counts: Counts) -> Work:
        return Work(sum(counts.operations), counts.bytes_of(self._arrays) + self._result_bytes, _COUNTED)

    def _built(self, remedies: Remedies) -> Callable[..., Any]:
        if remedies not in self._builds:
            self._builds[remedies] = self._build(remedies)
        return self._builds[remedies]

    def _build(self, remedies: Remedies) -> Callable[..., Any]:
        first = min(remedies, key=lambda remedy: not remedy.orders)
        if first.orders:
            return _with_copies(self._built(remedies - {first}), self.subject, first)
        if not self.is_compiled:
            return plain.COMPILERS[first.cause](self.function)
        build = Build()
        kernel = build.of(self.function, remedies)
        compiled_for(kernel, self._copy.values)
        if build.failures:
            raise build.failures[0]
        return kernel

    def _digest(self, remedies: Remedies) -> int:
        if remedies not in self._digests:
            build = self._builds[remedies]
            is_comparable = self.is_compiled and isinstance(build, Dispatcher)
            self._digests[remedies] = listing.digest_of(build, self._copy.values) if is_comparable else id(build)
        return self._digests[remedies]


def _with_copies(function: Callable[..., Any], subject: Subject, remedy: Remedy) -> Callable[..., Any]:
    """The function on arguments that are stored in other orders. The copies are made once, and are not timed."""
    copies = {
        position: np.ascontiguousarray(np.transpose(np.asarray(subject.arguments[position]), order)).transpose(
            np.argsort(order)
        )
        for position, order in remedy.orders
    }
    return lambda *arguments: function(*(copies.get(position, given) for position, given in enumerate(arguments)))


def _seeded(function: Callable[..., Any]) -> Callable[..., Any]:
    """So that a function that draws random numbers has one answer."""

    def call(*arguments: object) -> Any:
        listing.seed_generators()
        np.random.seed(0)
        return function(*arguments)

    return call


def _arrays_in(result: object) -> Iterator[np.ndarray]:
    if isinstance(result, np.ndarray):
        yield result
    elif isinstance(result, tuple | list):
        for part in result:
            yield from _arrays_in(part)


def _uncounted(counts: Counts) -> list[str]:
    lines = ", ".join(str(place.line) for place in sorted(counts.uncounted))
    note = f"The work of the library calls or the lists in line(s) {lines} was not counted, so the share is too low."
    return [note] if lines else []


def _first_sentence(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip() and not line.startswith("Failed in")]
    return lines[0].strip() if lines else type(error).__name__


def main() -> None:
    warnings.simplefilter("ignore")
    serve(Rig(), *standard_pipes())
