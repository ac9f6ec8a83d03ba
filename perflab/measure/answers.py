"""Checks a result of any structure and type against a reference that rounds as much as the candidate does."""

import contextlib
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.core.errors import InputError, WrongAnswerError
from perflab.measure.checking import typical_size
from perflab.runtime.tensors import is_tensor

# Of an element's own size plus the typical one. Integers must be equal.
RELATIVE_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "complex64": 1e-4}
FINEST_TOLERANCE = 1e-10
PERTURBATIONS = 3
# A result that moves smoothly with its inputs moves at least twice as far when they move this many times as far.
FURTHER = 8


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float = 0.0


def host_array(value: Any) -> np.ndarray:
    """A view if it can be."""
    if is_tensor(value):
        return (value.float() if _type_name(value) == "bfloat16" else value).numpy(force=True)
    return arrays.download(value) if arrays.is_device_array(value) else np.asarray(value)


class Inputs:
    """Arguments, with a copy of what they held."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        self.named, self.copies = named, {name: host_array(array).copy("K") for name, array in named.items()}

    def check(self, who: str) -> None:
        """A changed argument is also put right, for the next candidate."""
        for name, before in self.copies.items():
            after = host_array(self.named[name])
            if (after.shape, after.dtype) != (before.shape, before.dtype):
                raise WrongAnswerError(f"{who} changed its input {name} to {after.dtype}{list(after.shape)}")
            if np.array_equal(after, before):
                continue
            # A NaN that is still NaN has not changed.
            if (changed := (after != before) & ((after == after) | (before == before))).any():
                place = _place(np.argmax(changed), before.shape)
                message = f"{who} changed its input {name}: element {place} was {before[place]} and is {after[place]}"
                self.restore()
                raise WrongAnswerError(message)

    @contextlib.contextmanager
    def holding(self, values: Mapping[str, np.ndarray]) -> Iterator[None]:
        """The same arrays, with other values in some of them for a while."""
        values = {name: each for name, each in values.items() if self.may_change(name)}
        try:
            for name, each in values.items():
                self._write(name, each)
            yield
        finally:
            for name in values:
                self._write(name, self.copies[name])

    def restore(self) -> None:
        for name, values in self.copies.items():
            if not np.array_equal(host_array(self.named[name]), values):
                self._write(name, values)

    def may_change(self, name: str) -> bool:
        """Not if it maps a file, which a crash would leave with our values in it."""
        holder = self.named[name]
        while isinstance(holder, np.ndarray):
            holder = holder.base
        return self._is_writable(name) and not isinstance(holder, mmap.mmap)

    def _is_writable(self, name: str) -> bool:
        """A broadcast view is not, and nor is a view of memory that is read-only."""
        array, host = self.named[name], self.copies[name]
        steps = array.stride() if is_tensor(array) else array.strides
        if any(step == 0 and length > 1 for step, length in zip(steps, host.shape, strict=True)):
            return False
        return not isinstance(array, np.ndarray) or array.flags.writeable or array.flags.owndata

    def _write(self, name: str, values: np.ndarray) -> None:
        array = self.named[name]
        if not self._is_writable(name):
            return
        if is_tensor(array):
            array.detach().copy_(array.new_tensor(values))
        elif isinstance(array, np.ndarray):
            was_writeable, array.flags.writeable = array.flags.writeable, True
            np.asarray(array)[...] = values
            array.flags.writeable = was_writeable
        else:
            arrays.transfer(values, array)


class Expected:
    """The reference's answer, and how far each of its elements may be missed."""

    def __init__(self, answer: Any, reference: Callable[[], Any], inputs: Inputs, tolerance: Tolerance) -> None:
        self.is_tuple, self.reference, self.inputs = isinstance(answer, tuple | list), reference, inputs
        self.parts = [host_array(part).copy("K") for part in _parts(answer)]
        if strange := [part for part in self.parts if part.dtype.kind not in "biufc"]:
            raise InputError(f"a result must be an array, a number or a tuple of them, got {strange[0].tolist()!r:.60}")
        self.types = [_type_name(part) if getattr(part, "shape", ()) else None for part in _parts(answer)]
        # A sum of float32 numbers is no more exact for being returned as a Python float.
        usual = max(
            RELATIVE_TOLERANCES.get(_type_name(each), FINEST_TOLERANCE)
            for each in (*inputs.named.values(), *_parts(answer))
        )
        self.rtol = usual if tolerance.rtol is None else tolerance.rtol
        self.perturbation = min(self.rtol, usual)
        self.bounds = [_bounds(part, self.rtol, tolerance.atol) for part in self.parts]
        # These widen the bounds. They are costly, so each waits until an answer needs it.
        self._allowances = [self._allow_near_zero, self._allow_for_cancellation]
        # While it is held, its memory cannot be handed to a candidate.
        self._answer = answer

    def check(self, who: str, answer: Any) -> float:
        """The largest error, relative to the largest element."""
        parts = _parts(answer)
        if isinstance(answer, tuple | list) != self.is_tuple or len(parts) != len(self.parts):
            gave = f"a tuple of {len(parts)}" if isinstance(answer, tuple | list) else type(answer).__name__
            wanted = f"a tuple of {len(self.parts)}" if self.is_tuple else "one result"
            raise WrongAnswerError(f"{who} gave {gave}, and the reference {wanted}")
        names = [f"{who}, in result {place}," if self.is_tuple else who for place in range(len(parts))]
        return max(map(self._check_part, names, range(len(parts)), parts), default=0.0)

    def is_near(self, other: "Expected") -> bool:
        """Whether two of the reference's answers differ by no more than rounding."""
        if [part.shape for part in self.parts] != [part.shape for part in other.parts]:
            return False
        return all(
            np.all(_errors(*pair) <= bound) for *pair, bound in zip(other.parts, self.parts, self.bounds, strict=True)
        )

    def _check_part(self, who: str, place: int, part: Any) -> float:
        got, expected = host_array(part), self.parts[place]
        if got.dtype.kind not in "biufc":
            raise WrongAnswerError(f"{who} gave {part!r:.60}, which is no array and no number")
        if got.shape != expected.shape:
            raise WrongAnswerError(f"{who} gave shape {got.shape}, and the reference {expected.shape}")
        if self.types[place] not in (None, _type_name(part)):
            raise WrongAnswerError(f"{who} gave {_type_name(part)}, and the reference {self.types[place]}")
        errors = _errors(got, expected)
        while self._allowances and not np.all(errors <= self.bounds[place]):
            self._allowances.pop(0)()
        if (wrong := ~(errors <= self.bounds[place])).any():
            worst = _place(np.argmax(np.where(wrong, errors, 0)), got.shape)
            where = f"in {wrong.sum():,} of {wrong.size:,} elements. The worst element is {worst}"
            allowed = np.broadcast_to(self.bounds[place], got.shape)[worst]
            raise WrongAnswerError(
                f"{who} is off {where if worst else 'in its value'}: {got[worst]!s}, where the reference has "
                f"{expected[worst]!s}. The error is {errors[worst]:.3g}, and {allowed:.3g} is allowed"
            )
        largest = float(errors.max(initial=0))
        return largest and largest / (float(_magnitudes(expected).max()) or 1)

    def _allow_near_zero(self) -> None:
        """A formula such as 1 + tanh(x) loses all the digits of a result near zero, whatever the inputs' last bits.

        The limit of 1 keeps large elements from hiding an error in the small ones, however many they are. It is
        lifted if no input can be moved, since nothing else then allows for terms that cancel.
        """
        limit = 1.0 if self._movable() else np.inf
        for place, part in enumerate(self.parts):
            if part.dtype.kind in "fc":
                self.bounds[place] = self.bounds[place] + self.rtol * min(typical_size(_magnitudes(part)), limit)

    def _allow_for_cancellation(self) -> None:
        """Where terms cancel, rounding decides the result. So an element may also be as far off as the reference's
        moves when the inputs move by the tolerance.

        Whole numbers may be a mask or labels, which the reference compares exactly. The jump that moving them causes
        is no rounding, so for them only a smooth movement counts.
        """
        floats = [place for place, part in enumerate(self.parts) if part.dtype.kind in "fc"]
        if not (floats and self.perturbation):
            return
        movable, rng, usual = self._movable(), np.random.default_rng(0), list(self.bounds)
        whole = [name for name, values in movable.items() if np.array_equal(values, values.round())]
        for names in filter(None, ([name for name in movable if name not in whole], whole)):
            for _ in range(PERTURBATIONS):
                noise = {name: rng.standard_normal(movable[name].shape, np.float32) for name in names}
                # Both ways, because a result that is clipped moves in only one.
                for share in (self.perturbation, -self.perturbation):
                    near = self._movement(noise, share)
                    far = self._movement(noise, FURTHER * share) if names is whole else None
                    for place in floats:
                        allowed = near[place] if far is None else np.where(far[place] > 2 * near[place], near[place], 0)
                        self.bounds[place] = np.maximum(self.bounds[place], usual[place] + allowed)

    def _movable(self) -> dict[str, np.ndarray]:
        copies = self.inputs.copies.items()
        return {name: values for name, values in copies if values.dtype.kind in "fc" and self.inputs.may_change(name)}

    def _movement(self, noise: Mapping[str, np.ndarray], share: float) -> list[np.ndarray]:
        """Of each part of the reference's answer, when each input moves by `share` of its `noise`."""
        copies, still = self.inputs.copies, [np.zeros(())] * len(self.parts)
        with np.errstate(all="ignore"):
            moved = {name: copies[name] * (1 + np.float64(share) * each) for name, each in noise.items()}
            with self.inputs.holding({name: values.astype(copies[name].dtype) for name, values in moved.items()}):
                try:
                    parts = [host_array(part) for part in _parts(self.reference())]
                except Exception:
                    # It may insist on inputs that are sorted, say, or sum to one.
                    return still
                if [part.shape for part in parts] != [part.shape for part in self.parts]:
                    return still
                return [np.nan_to_num(each, posinf=0) for each in map(_errors, parts, self.parts)]


def _parts(answer: Any) -> Sequence[Any]:
    return answer if isinstance(answer, tuple | list) else [answer]


def _type_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def _place(index: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(index, shape)))


def _magnitudes(array: np.ndarray) -> np.ndarray:
    sizes = np.abs(array.astype(np.result_type(array, np.float32), copy=False))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.nan_to_num(sizes, posinf=0)


def _bounds(expected: np.ndarray, rtol: float, atol: float) -> Any:
    if expected.dtype.kind not in "fc":
        return np.float64(atol)
    return _magnitudes(expected) * rtol + atol


def _errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Zero where both have the same infinity or both have NaN."""
    if got.dtype.kind in "biu" and expected.dtype.kind in "biu":
        if np.array_equal(got, expected):
            return np.zeros((), np.float32)
        # Floats cannot tell large integers apart.
        return np.maximum(np.abs(got.astype(float) - expected), got != expected)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(np.subtract(got, expected, dtype=np.result_type(got, expected, np.float32)))
    if not np.isnan(errors.max(initial=0)):
        return errors
    return np.where((got == expected) | (np.isnan(got) & np.isnan(expected)), 0, errors)
