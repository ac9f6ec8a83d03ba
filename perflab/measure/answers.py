"""Checks a result of any structure and type against a reference that rounds as much as the candidate does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.core.errors import InputError, WrongAnswerError
from perflab.runtime.tensors import is_tensor

# Of an element's own size plus the typical one. Integers must be equal.
RELATIVE_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "complex64": 1e-4}
FINEST_TOLERANCE = 1e-10
PERTURBATIONS = 4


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

    def perturb(self, share: float, rng: np.random.Generator) -> None:
        for name, values in self.copies.items():
            if values.dtype.kind in "fc":
                self._write(name, (values * (1 + share * rng.standard_normal(values.shape))).astype(values.dtype))

    def restore(self) -> None:
        for name, values in self.copies.items():
            self._write(name, values)

    def _write(self, name: str, values: np.ndarray) -> None:
        array = self.named[name]
        if is_tensor(array):
            array.detach().copy_(array.new_tensor(values))
        elif arrays.is_device_array(array) or array.flags.writeable:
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

    def check(self, who: str, answer: Any) -> float:
        """The largest error, relative to the largest element."""
        parts = _parts(answer)
        if isinstance(answer, tuple | list) != self.is_tuple or len(parts) != len(self.parts):
            gave = f"a tuple of {len(parts)}" if isinstance(answer, tuple | list) else type(answer).__name__
            wanted = f"a tuple of {len(self.parts)}" if self.is_tuple else "one result"
            raise WrongAnswerError(f"{who} gave {gave}, and the reference {wanted}")
        names = [f"{who}, in result {place}," if self.is_tuple else who for place in range(len(parts))]
        return max(map(self._check_part, names, range(len(parts)), parts), default=0.0)

    def _check_part(self, who: str, place: int, part: Any) -> float:
        got, expected = host_array(part), self.parts[place]
        if got.dtype.kind not in "biufc":
            raise WrongAnswerError(f"{who} gave {part!r:.60}, which is no array and no number")
        if got.shape != expected.shape:
            raise WrongAnswerError(f"{who} gave shape {got.shape}, and the reference {expected.shape}")
        if self.types[place] not in (None, _type_name(part)):
            raise WrongAnswerError(f"{who} gave {_type_name(part)}, and the reference {self.types[place]}")
        errors = _errors(got, expected)
        if not np.all(errors <= self.bounds[place]):
            self._allow_for_cancellation()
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

    def _allow_for_cancellation(self) -> None:
        """Where terms cancel, rounding decides the result. So an answer may also be as far off as the reference
        moves when its inputs move by the tolerance."""
        share, self.perturbation = self.perturbation, 0.0
        rng, usual = np.random.default_rng(0), list(self.bounds)
        for _ in range(PERTURBATIONS * (share > 0 and any(part.dtype.kind in "fc" for part in self.parts))):
            self.inputs.perturb(share, rng)
            try:
                moved = [host_array(part).copy() for part in _parts(self.reference())]
            except Exception:
                # It may insist on inputs that are sorted, say, or sum to one.
                continue
            finally:
                self.inputs.restore()
            for place, (part, expected) in enumerate(zip(moved, self.parts, strict=False)):
                if expected.dtype.kind in "fc" and part.shape == expected.shape:
                    movement = np.nan_to_num(_errors(part, expected), posinf=0)
                    self.bounds[place] = np.maximum(self.bounds[place], usual[place] + movement)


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
    sizes = _magnitudes(expected)
    return sizes * rtol + float(rtol * sizes.sum(dtype=np.float64) / max(sizes.size, 1) + atol)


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
