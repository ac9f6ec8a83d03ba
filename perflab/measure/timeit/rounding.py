"""How much of a reference's answer is its own rounding.

Where a formula cancels, as exp(y) - 1 does near 0, two right answers can differ in every digit, though the true one
hardly moves with the inputs. The same formula in a wider type shows where that is so.
"""

from collections.abc import Callable, Sequence

import numpy as np

WIDER = {np.dtype(np.float16): np.float32, np.dtype(np.float32): np.float64, np.dtype(np.float64): np.longdouble}
# An element may round well by luck, so the inputs are also scaled by these.
SCALES = 1.0, 0.993, 1.005, 1.011
# A vector library's exp may be off by 4 ulp where NumPy's is off by a half.
SLACK = 16


def rounding_of(reference: Callable[..., np.ndarray], arguments: Sequence[object], answer: np.ndarray) -> np.ndarray:
    """How far each element of the `answer` that `reference` gave for the `arguments` may be missed."""

    def scaled(argument: object, scale: float, widen: bool) -> object:
        if not (type(argument) is np.ndarray and argument.dtype in WIDER):
            return argument
        return np.asarray(argument * scale, WIDER[argument.dtype] if widen else argument.dtype)

    errors = np.zeros(answer.shape)
    try:
        # The difference between two random answers is no rounding.
        if not np.array_equal(reference(*arguments), answer, equal_nan=True):
            return errors
        for scale in SCALES:
            narrow = reference(*(scaled(argument, scale, widen=False) for argument in arguments))
            wide = reference(*(scaled(argument, scale, widen=True) for argument in arguments))
            if narrow.shape == wide.shape == answer.shape:
                errors = np.maximum(errors, np.nan_to_num(np.abs(narrow - wide), posinf=0))
    except Exception:
        # The reference may take only the types and the values that it was given.
        return np.zeros(answer.shape)
    return SLACK * errors
