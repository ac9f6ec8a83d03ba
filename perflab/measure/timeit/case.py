"""One set of arguments, and the check of each contender's answer on it."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import device
from perflab.backends.cuda.arrays import is_device_array
from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.example import Formula, Tolerance
from perflab.measure.answers import Rounded
from perflab.measure.deferred import deferred_part
from perflab.measure.fresh import swapped
from perflab.measure.inputs import Inputs, Outcome, host_array
from perflab.measure.spoiling import FILLS, spoilt_memory
from perflab.measure.timeit.arguments import Arguments
from perflab.measure.timeit.contents import Contents, Path, at, contents_of, part_at, unequal_numbers
from perflab.measure.timeit.memory import Array, is_plain_array
from perflab.runtime.tensors import is_tensor

Function = Callable[..., Any]
# Stands for the returned value, where an argument's place could be.
RETURNED = -1


class Answer(NamedTuple):
    """`parts` has what a call returned, and by its place each argument that the call changed."""

    parts: dict[int, Contents]
    returns_argument: bool

    @property
    def written(self) -> set[int]:
        return set(self.parts) - {RETURNED}


class Erased(NamedTuple):
    """A `case` with other values in an output, and the answer that the output `held` when it was given."""

    case: "Case"
    held: np.ndarray


class Case:
    """`sizes` names the case. With no `reference`, answers are not compared."""

    def __init__(
        self, given: Sequence[object], sizes: Mapping[str, Any], reference: Function | None, tolerance: Tolerance
    ) -> None:
        self.arguments, self.sizes = Arguments(given), sizes
        self.notes: list[str] = []
        self._reference, self._tolerance = reference, tolerance
        self._expected: Answer | None = None
        self._result_bytes: set[int] = set()
        self._gpu_waits: dict[Hashable, Callable[[], None]] = {}
        for array in self.arguments.arrays:
            self._note_device(array)

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.sizes.items())

    @property
    def uses_gpu(self) -> bool:
        return bool(self._gpu_waits)

    def wait_for_gpu(self) -> None:
        """A call on a GPU returns once its work is queued."""
        for wait in self._gpu_waits.values():
            wait()

    @contextlib.contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """An error from a user's function says which it was."""
        try:
            yield
        except Exception as error:
            where = f" on {self}" if self.sizes else ""
            error.add_note(f"while perflab.timeit ran {name}{where}")
            raise

    def check(self, name: str, function: Function, fill: int, is_repeat: bool = False) -> None:
        """Calls `function` once, with new memory full of the byte `fill`, and compares its answer."""
        if self._expected is None and self._reference is not None and self._reference is not function:
            self._expected = self._spoilt_answer("the reference", self._reference, fill)
        answer = self._spoilt_answer(name, function, fill)
        if self._expected is not None:
            try:
                self._compare(name, answer, self._expected)
            except WrongAnswerError as error:
                if self.sizes:
                    error.add_note(f"This was on {self}.")
                if is_repeat:
                    error.add_note("Its first call passed, so its answer changes from call to call.")
                raise
        elif self._reference is not None:
            self._expected = answer
        if not is_repeat:
            for place, (case, _) in self._with_answer_erased.items():
                try:
                    case.check(name, function, fill)
                except WrongAnswerError as error:
                    error.add_note(f"Argument {place + 1} already held the answer, so this check gave it other values.")
                    raise

    @cached_property
    def _with_answer_erased(self) -> dict[int, Erased]:
        """An `out` may hold the answer from an earlier call, and then a function that writes nothing looks right.

        The keys are the places of such arguments.
        """
        reference, expected, cases = self._reference, self._expected, dict[int, Erased]()
        if reference is None or expected is None or expected.written:
            return cases
        if not (expected.parts[RETURNED] is None or expected.returns_argument):
            return cases
        self.arguments.restore()
        for place, value in enumerate(self.arguments.values):
            if not (is_plain_array(value) and host_array(value).dtype.kind in "biufc"):
                continue
            inputs = Inputs({"out": value})
            held = inputs.copies["out"]
            # Whole numbers may be links or offsets, with which any value but zero could make the reference hang.
            with inputs.holding({"out": swapped(held) if held.dtype.kind in "fc" else np.zeros_like(held)}):
                erased = Arguments(self.arguments.values)
            case = Case(erased.values, self.sizes, reference, self._tolerance)
            # The reference may refuse these values, and then the argument is no output.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                case._expected = answer = case._spoilt_answer("the reference", reference, FILLS[0])
                if place in answer.written and np.array_equal(answer.parts[place], held, equal_nan=True):
                    cases[place] = Erased(case, held)
        return cases

    def _spoilt_answer(self, name: str, function: Function, fill: int) -> Answer:
        self.arguments.restore()
        has_cupy_arrays = any(isinstance(gpu, int) for gpu in self._gpu_waits)
        with self.naming(name):
            with spoilt_memory(fill, self._result_bytes, has_cupy_arrays):
                result = function(*self.arguments.values)
            return self._answer(name, result, self.arguments)

    def _answer(self, name: str, result: object, arguments: Arguments) -> Answer:
        if lazy := deferred_part(result):
            raise InputError(
                f"{name} returns a lazy {lazy.__name__}, whose work would not be timed. Finish that work in the "
                "function, as list, asyncio.run or a future's result does"
            )
        parts = {RETURNED: result} | {place: arguments.values[place] for place in arguments.note_writes()}
        for place, part in parts.items():
            try:
                parts[place] = contents_of(part, self._note_array)
            except Exception as error:
                if self._reference is not None:
                    raise InputError(
                        f"{name} gives a {type(part).__name__}, which cannot be compared: {error}. Pass check=False"
                    ) from None
        return Answer(parts, any(result is value for value in arguments.values))

    def _note_array(self, array: Array) -> None:
        self._note_device(array)
        self._result_bytes.add(getattr(array, "nbytes", 0))

    def _note_device(self, array: Array) -> None:
        if is_device_array(array):
            self._gpu_waits[array.data.device_id] = device.numbered(array.data.device_id).synchronize_all
        elif is_tensor(array) and not array.is_cpu:
            self._gpu_waits[array.device] = partial(sys.modules["torch"].accelerator.synchronize, array.device)

    def _compare(self, name: str, answer: Answer, expected: Answer) -> None:
        """The returned values must agree, and so must each argument that both functions write.

        One may work in place where the other makes a copy. But if the reference's answer is what it writes,
        then a contender must write the same, and what it returns does not count.
        """
        # An argument that held the answer counts as written, though no change shows.
        held = {place: erased.held for place, erased in self._with_answer_erased.items()}
        answer, expected = (each._replace(parts=held | each.parts) for each in (answer, expected))
        returns_nothing = expected.parts[RETURNED] is None
        both_in_place = expected.returns_argument and answer.parts[RETURNED] is None
        if returns_nothing and answer.written and not expected.written:
            raise WrongAnswerError(f"{name} writes to argument {min(answer.written) + 1}, and the reference to none")
        if expected.written and (returns_nothing or both_in_place):
            places = expected.written
        else:
            places = {RETURNED} | (expected.written & answer.written)
        self.arguments.restore()
        for place in sorted(places):
            if place not in answer.parts:
                raise WrongAnswerError(f"{name} leaves argument {place + 1} as it was, and the reference writes to it")
            who = name if place == RETURNED else f"{name}, in argument {place + 1},"
            for path, got in unequal_numbers(who, answer.parts[place], expected.parts[place]):
                self._check_numbers(at(who, path), got, expected, (place, *path))

        for place in sorted((expected.written ^ answer.written) - places):
            writer, other = (name, "the reference") if place in answer.written else ("The reference", name)
            self.notes.append(f"{writer} writes to argument {place + 1}, and {other} does not.")
        if returns_nothing and not expected.written:
            self.notes.append("There was no answer to check: the reference returns None and writes to no argument.")

    @cached_property
    def _inputs(self) -> Inputs:
        """The checker may move the values in these arrays a little, to see how far the reference's answer moves."""
        return Inputs({f"array {place}": array for place, array in enumerate(self.arguments.arrays)})

    def _check_numbers(self, who: str, got: np.ndarray, expected: Answer, path: Path) -> None:
        def reference(*values: object) -> np.ndarray:
            """The same part of the reference's answer, for other arguments. They are not written."""
            assert self._reference
            own = Arguments(values)
            return part_at(self._answer("the reference", self._reference(*own.values), own).parts, path)

        wanted, values = part_at(expected.parts, path), self.arguments.values
        formula = Formula(lambda *others: Outcome(reference(*others)), values)
        right = Rounded(Outcome(wanted), partial(reference, *values), self._inputs, self._tolerance, formula)
        right.check(who, Outcome(_in_type_of(wanted, got)))


def _in_type_of(wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
    """A contender may answer in another type, if that does not hide an error."""
    if wanted.dtype.kind in "fc" and np.can_cast(got.dtype, wanted.dtype, "same_kind"):
        with np.errstate(over="ignore"):
            return got.astype(wanted.dtype, copy=False)
    with np.errstate(invalid="ignore"):
        converted = got.real.astype(wanted.dtype)
    return converted if np.array_equal(converted, got) else got
