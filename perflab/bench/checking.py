"""No contender is timed before its answer is checked."""

from typing import Any

import numpy as np

from perflab.core.errors import WrongAnswerError

# In relative norm. For float16 it is the rounding of the result.
TOLERANCES = {"float16": 1e-3, "float32": 2e-5, "float64": 1e-12}


def check_answer(who: str, answer: Any, expected: np.ndarray, tolerance: float) -> float:
    """The relative error. If it is too large, or is NaN, raises with the place of the worst element."""
    got = np.asarray(answer, np.float64)
    if got.shape != expected.shape:
        raise WrongAnswerError(f"{who} gave shape {got.shape}, and the reference {expected.shape}")
    difference = got - expected
    error = _norm(difference) / (_norm(expected) or 1.0)
    if not error <= tolerance:
        worst = tuple(map(int, np.unravel_index(np.argmax(np.abs(difference)), got.shape)))
        raise WrongAnswerError(
            f"{who} is off by {error:.2g} in relative norm, and {tolerance:g} is allowed. "
            f"The worst element is {worst}: {got[worst]:.8g}, where the reference has {expected[worst]:.8g}"
        )
    return error


def _norm(array: np.ndarray) -> float:
    # Not BLAS, whose threads would still be spinning when the timing starts.
    return float(np.sqrt(np.square(array).sum()))
