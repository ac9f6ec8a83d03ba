"""One problem's arguments, with all that is needed to check and time any kernel on them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Problem

# The kernel of a user's operation that defines the right answer.
REFERENCE = "reference"


class Tolerance(NamedTuple):
    """With no `rtol`, the coarsest type among the arguments and the results sets it."""

    rtol: float | None = None
    atol: float = 0.0


@dataclass(frozen=True)
class Example:
    """
    - `arrays` are the arguments that hold values, by name. Kernels may write only to those named in `written`.
    - `call(kernel)` gives the call of that kernel on them.
    - `call_afresh(kernel)` does too, but reads again any array that `call` keeps in a packed form.
    - `redrawn` has other values that are valid for the arrays, and `usual_shapes` their shapes at a middling size.
    - `exact(*values)` is the answer in float64. Without it, the kernel `REFERENCE` gives it, within the `tolerance`.
    """

    problem: Problem
    arrays: Mapping[str, Any]
    call: Callable[[str], Callable[[], Any]]
    call_afresh: Callable[[str], Callable[[], Any]]
    redrawn: Mapping[str, np.ndarray]
    exact: Callable[..., np.ndarray] | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    written: Collection[str] = ()
    usual_shapes: Mapping[str, Shape] = field(default_factory=dict)
