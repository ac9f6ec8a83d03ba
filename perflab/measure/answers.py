"""The one comparison of an outcome with the right one. References differ only in how far they may be missed."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.example import Formula, Tolerance
from perflab.measure.inputs import Inputs, Outcome, element_at, host_array, type_name
from perflab.measure.rounding import rounding_of
from perflab.measure.timing import Call

# Against an exact reference, one element may be off by so many tolerances of its own size, and of the typical one.
OWN_SLACK, TYPICAL_SLACK = 10, 30
# The typical size of a large result is taken from a sample, if that has enough different sizes in it.
SAMPLED_SIZES, ENOUGH_SIZES = 1 << 14, 100
# Against a reference that rounds, of an element's own size plus the typical one. Integers must be equal.
RELATIVE_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4, "complex64": 1e-4}
FINEST_TOLERANCE = 1e-10
PERTURBATIONS = 3
# A result that moves smoothly with its inputs moves at least twice as far when they move this many times as far.
FURTHER = 8
# Numbers that are all whole multiples of this were chosen, not measured, and may lie exactly on a threshold.
GRID = 2.0**-8


class Expected:
    """The right outcome, part by part, and the `bounds` on how far each of its elements may be missed."""

    def __init__(self, outcome: Outcome) -> None:
        # While the outcome is held, its memory cannot be handed to a candidate.
        self.outcome = outcome
        self.parts = {where: host_array(part) for where, part in self._parts_of(outcome).items()}
        self._masks = {where: np.ma.getmask(part).copy() for where, part in self._parts_of(outcome).items()}
        self.bounds: dict[str, Any] = {}
        # The type that a part must have, where that is fixed.
        self._types: dict[str, str] = {}
        self._norm_tolerance: float | None = None
        # These widen the bounds. They are costly, so each waits until an answer needs it.
        self._allowances: list[Callable[[], None]] = []

    def check(self, who: str, outcome: Outcome) -> float:
        """The largest relative error of any part. Raises `WrongAnswerError` if one is wrong."""
        wanted, given = _count(self.outcome.returned), _count(outcome.returned)
        if self.outcome.returned is not None and given != wanted:
            gave = type(outcome.returned).__name__ if given is None else f"a tuple of {given}"
            reference = "one result" if wanted is None else f"a tuple of {wanted}"
            raise WrongAnswerError(f"{who} gave {gave}, and the reference {reference}")
        parts = self._parts_of(outcome).items()
        return max((self._check_part(who + where, where, part) for where, part in parts), default=0.0)

    def is_near(self, other: "Expected") -> bool:
        """Whether two of the reference's answers differ by no more than rounding."""
        if _shapes(self.parts) != _shapes(other.parts):
            return False
        return all(np.all(_errors(other.parts[at], part) <= self.bounds[at]) for at, part in self.parts.items())

    def _parts_of(self, outcome: Outcome) -> dict[str, Any]:
        """Each under the words that place it in a message. If the reference only writes, nothing returned counts."""
        parts = {f", in {name},": values for name, values in outcome.written.items()}
        if self.outcome.returned is None and self.outcome.written:
            return parts
        if _count(outcome.returned) is None:
            return parts | {"": outcome.returned}
        return parts | {f", in result {place},": part for place, part in enumerate(outcome.returned)}

    def _check_part(self, who: str, where: str, part: Any) -> float:
        who, got, expected = who.replace(",,", ","), host_array(part), self.parts[where]
        if got.dtype.kind not in "biufc":
            raise WrongAnswerError(f"{who} gave {part!r:.60}, which is no array and no number")
        if got.shape != expected.shape:
            raise WrongAnswerError(f"{who} gave shape {got.shape}, and the reference {expected.shape}")
        if where in self._types and self._types[where] != type_name(part):
            raise WrongAnswerError(f"{who} gave {type_name(part)}, and the reference {self._types[where]}")
        if np.any(np.ma.getmask(part) != self._masks[where]):
            raise WrongAnswerError(f"{who} masks other elements than the reference does")

        errors = _errors(got, expected)
        while self._allowances and not np.all(errors <= self.bounds[where]):
            self._allowances.pop(0)()
        wrong = ~(errors <= self.bounds[where])
        measure = _largest if self._norm_tolerance is None else _norm
        if error := measure(errors):
            error /= measure(_magnitudes(expected)) or 1.0
        if self._norm_tolerance is not None and not error <= self._norm_tolerance:
            extent = f"by {error:.2g} in relative norm, and {self._norm_tolerance:g} is allowed"
        elif wrong.any():
            extent = f"in {wrong.sum():,} of {wrong.size:,} elements" if got.shape else "in its value"
        else:
            return error

        worst = element_at(np.argmax(np.where(wrong, errors, 0) if wrong.any() else errors), got.shape)
        element = f". The worst element is {worst}" if worst else ""
        message = f"{who} is off {extent}{element}: {got[worst]!s}, where the reference has {expected[worst]!s}"
        if wrong.any():
            allowed = np.broadcast_to(self.bounds[where], got.shape)[worst]
            message += f". The error is {errors[worst]:.3g}, and {allowed:.3g} is allowed"
        raise WrongAnswerError(message)


class Exact(Expected):
    """From a reference that rounds far less than what is checked.

    `tolerance` bounds the error in relative norm. A norm hides one wrong element among millions, so each has a bound.
    """

    def __init__(self, answer: np.ndarray, tolerance: float) -> None:
        super().__init__(Outcome(answer))
        sizes = _magnitudes(answer)
        self.bounds = {"": tolerance * (OWN_SLACK * sizes + TYPICAL_SLACK * _typical_size(sizes))}
        self._norm_tolerance = tolerance


class Rounded(Expected):
    """From a reference that rounds as much as what is checked. `outcome` is what `reference` made of the `inputs`."""

    def __init__(
        self, outcome: Outcome, reference: Call, inputs: Inputs, tolerance: Tolerance, formula: Formula | None = None
    ) -> None:
        super().__init__(outcome)
        self._reference = reference
        self._inputs = inputs
        # The reference may return a view of an argument, or a buffer that it uses again.
        self.parts = {where: part.copy("K") for where, part in self.parts.items()}
        if strange := [part.tolist() for part in self.parts.values() if part.dtype.kind not in "biufc"]:
            hint = ". Name in writes= the arguments that hold its results" if strange[0] is None else ""
            raise InputError(f"a result must be an array, a number or a tuple of them, got {strange[0]!r:.60}{hint}")
        given = self._parts_of(outcome)
        self._types = {where: type_name(part) for where, part in given.items() if getattr(part, "shape", ())}
        # A sum of float32 numbers is no more exact for being returned as a Python float.
        types = map(type_name, (*inputs.named.values(), *given.values()))
        usual = max((RELATIVE_TOLERANCES.get(name, FINEST_TOLERANCE) for name in types), default=FINEST_TOLERANCE)
        self._rtol = usual if tolerance.rtol is None else tolerance.rtol
        self._perturbation = min(self._rtol, usual)
        self._floats = [where for where, part in self.parts.items() if part.dtype.kind in "fc"]
        self.bounds = dict.fromkeys(self.parts, np.float64(tolerance.atol))
        self.bounds |= {where: _magnitudes(self.parts[where]) * self._rtol + tolerance.atol for where in self._floats}
        self._allowances = [self._allow_near_zero, self._allow_for_cancellation]
        if formula and self._floats and tolerance.rtol is None:
            self._allowances.append(partial(self._allow_for_own_rounding, formula))

    def _allow_near_zero(self) -> None:
        """A formula such as 1 + tanh(x) loses all the digits of a result near zero, whatever the inputs' last bits.

        The limit of 1 keeps large elements from hiding an error in the small ones, however many they are. It is
        lifted if no input can be moved, since nothing else then allows for terms that cancel.
        """
        limit = 1.0 if self._movable() else np.inf
        for where in self._floats:
            typical = _typical_size(_magnitudes(self.parts[where]))
            self.bounds[where] = self.bounds[where] + self._rtol * min(typical, limit)

    def _allow_for_cancellation(self) -> None:
        """Where terms cancel, rounding decides the result. So an element may also be as far off as the reference's
        moves when the inputs move by the tolerance.

        Round numbers may be a mask, labels or ties, which the reference compares exactly. The jump that moving them
        causes is no rounding, so for them only a smooth movement counts.
        """
        if not (self._floats and self._perturbation):
            return
        movable, rng, usual = self._movable(), np.random.default_rng(0), dict(self.bounds)
        on_grid = [name for name, values in movable.items() if _is_on_grid(values)]
        for names in filter(None, ([name for name in movable if name not in on_grid], on_grid)):
            for _ in range(PERTURBATIONS):
                noise = {name: rng.standard_normal(movable[name].shape, np.float32) for name in names}
                # Both ways, because a result that is clipped moves in only one.
                for share in (self._perturbation, -self._perturbation):
                    near = self._movement(noise, share)
                    far = self._movement(noise, FURTHER * share) if names is on_grid else None
                    for where in self._floats:
                        allowed = near[where] if far is None else np.where(far[where] > 2 * near[where], near[where], 0)
                        self.bounds[where] = np.maximum(self.bounds[where], usual[where] + allowed)

    def _allow_for_own_rounding(self, formula: Formula) -> None:
        def parts_for(*arguments: object) -> dict[str, np.ndarray]:
            parts = self._parts_of(formula.outcome_of(*arguments))
            return {where: host_array(part).copy("K") for where, part in parts.items()}

        for where, allowed in rounding_of(parts_for, formula.arguments, self.parts).items():
            self.bounds[where] = np.maximum(self.bounds[where], allowed)

    def _movable(self) -> dict[str, np.ndarray]:
        inputs = self._inputs
        floats = {name: values for name, values in inputs.copies.items() if values.dtype.kind in "fc"}
        return {
            name: values for name, values in floats.items() if inputs.may_change(name) and name not in inputs.outputs
        }

    def _movement(self, noise: Mapping[str, np.ndarray], share: float) -> dict[str, np.ndarray]:
        """Of each part of the reference's answer, when each input moves by `share` of its `noise`."""
        copies, still = self._inputs.copies, dict.fromkeys(self.parts, np.zeros(()))
        with np.errstate(all="ignore"):
            moved = {name: copies[name] * (1 + np.float64(share) * each) for name, each in noise.items()}
            with self._inputs.holding({name: values.astype(copies[name].dtype) for name, values in moved.items()}):
                try:
                    outcome = self._inputs.run(self._reference)
                    parts = {where: host_array(part) for where, part in self._parts_of(outcome).items()}
                except Exception:
                    # It may insist on inputs that are sorted, say, or sum to one.
                    return still
                if _shapes(parts) != _shapes(self.parts):
                    return still
                return {at: np.nan_to_num(_errors(part, self.parts[at]), posinf=0) for at, part in parts.items()}


def _count(returned: Any) -> int | None:
    """How many results are in a tuple of them. None for a single result."""
    return len(returned) if isinstance(returned, tuple | list) else None


def _is_on_grid(values: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        steps = (values - values.round()) / GRID
    return np.array_equal(steps, steps.round(), equal_nan=True)


def _shapes(parts: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {where: part.shape for where, part in parts.items()}


def _typical_size(sizes: np.ndarray) -> float:
    """The lower quartile of the different sizes other than zero. Outliers and a mask's fill do not move it."""
    sizes = sizes.ravel("K")
    is_large = sizes.size > SAMPLED_SIZES
    different = np.unique(np.random.default_rng(0).choice(sizes, SAMPLED_SIZES) if is_large else sizes)
    if is_large and len(different) < ENOUGH_SIZES:
        different = np.unique(sizes)
    different = different[different > 0]
    if len(different) < 4:
        # So few say nothing of the scale: they may all be fills, beside zeros.
        return float(different.min(initial=1))
    return float(different[len(different) // 4])


def _largest(sizes: np.ndarray) -> float:
    return float(sizes.max(initial=0))


def _norm(sizes: np.ndarray) -> float:
    # Not BLAS, whose threads would still be spinning when the timing starts.
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.square(sizes, dtype=np.float64).sum()))


def _magnitudes(array: np.ndarray) -> np.ndarray:
    sizes = np.abs(array.astype(np.result_type(array, np.float32), copy=False))
    return sizes if np.isfinite(sizes.max(initial=0)) else np.nan_to_num(sizes, posinf=0)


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
