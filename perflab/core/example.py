"""One problem's arguments, with all that is needed to check and time any kernel on them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from perflab.core.errors import InputError
from perflab.core.layout import Shape
from perflab.core.problem import Problem

# The kernel of a user's operation that defines the right answer.
REFERENCE = "reference"


class Tolerance(NamedTuple):
    """With no `rtol`, the coarsest type among the arguments and the results sets it."""

    rtol: float | None = None
    atol: float = 0.0

    def checked(self) -> "Tolerance":
        for what, number in {"rtol": 0 if self.rtol is None else self.rtol, "atol": self.atol}.items():
            if not (isinstance(number, Real) and 0 <= number < math.inf):
                raise InputError(f"{what} must be a number that is not negative, got {number!r}")
        return self


class Formula(NamedTuple):
    """A reference that can be given other `arguments` than these. `outcome_of` leaves what it is given unchanged."""

    outcome_of: Callable[..., Any]
    arguments: Sequence[object]


@dataclass(frozen=True)
class Example:
    """
    - `arrays` are the arguments that hold values, by name. Kernels may write only to those named in `written`.
    - `call(kernel)` gives the call of that kernel on them.
    - `call_afresh(kernel)` does too, but reads again any array that `call` keeps in a packed form.
    - `redrawn` has other values that are valid for the arrays, and `usual_shapes` their shapes at a middling size.
    - `exact(*values)` is the answer in float64. Without it, the kernel `REFERENCE` gives it, within the `tolerance`.
    - `formula` is that kernel, for finding how much it rounds.
    """

    problem: Problem
    arrays: Mapping[str, Any]
    call: Callable[[str], Callable[[], Any]]
    call_afresh: Callable[[str], Callable[[], Any]]
    redrawn: Mapping[str, np.ndarray]
    exact: Callable[..., np.ndarray] | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    formula: Formula | None = None
    written: Collection[str] = ()
    usual_shapes: Mapping[str, Shape] = field(default_factory=dict)
