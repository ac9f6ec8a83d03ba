"""How much of a reference's answer is its own rounding.

Where a formula cancels, as exp(y) - 1 does near 0, two right answers can differ in every digit, though the true one
hardly moves with the inputs. The same formula in a wider type shows where that is so.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from perflab.measure.inputs import type_name
from perflab.runtime.tensors import is_tensor

WIDER = {"float16": np.float32, "float32": np.float64, "float64": np.longdouble}
# An element may round well by luck, so the inputs are also scaled by these.
SCALES = 1.0, 0.993, 1.005, 1.011
# A vector library's exp may be off by 4 ulp where NumPy's is off by a half.
SLACK = 16
# An answer that moves by more of its size in a wider type is another answer: the reference may read raw memory, say.
MAX_SHARE = 0.5 / SLACK

Parts = Mapping[str, np.ndarray]


def rounding_of(reference: Callable[..., Parts], arguments: Sequence[object], answer: Parts) -> Parts:
    """How far each element of the `answer` that `reference` gave for the `arguments` may be missed.

    It has only the parts for which that could be found.
    """
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            again = reference(*arguments)
            narrow = [reference(*_scaled(tuple(arguments), scale, widen=False)) for scale in SCALES]
            wide = [reference(*_scaled(tuple(arguments), scale, widen=True)) for scale in SCALES]
    except Exception:
        # The reference may take only the types and the values that it was given.
        return {}
    allowed = {}
    for where, part in answer.items():
        # The difference between two random answers is no rounding.
        if part.dtype.kind in "fc" and where in again and np.array_equal(again[where], part, equal_nan=True):
            errors = [_rounding(a.get(where), b.get(where), part) for a, b in zip(narrow, wide, strict=True)]
            allowed[where] = SLACK * np.max(errors, axis=0)
    return allowed


def _rounding(narrow: np.ndarray | None, wide: np.ndarray | None, answer: np.ndarray) -> np.ndarray:
    if narrow is not None and wide is not None and narrow.shape == wide.shape == answer.shape:
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(narrow)
            errors = np.where(is_finite, np.abs(narrow - wide), 0).astype(np.float64)
            if errors.sum() <= MAX_SHARE * np.abs(narrow).sum(dtype=np.float64, where=is_finite):
                return errors
    return np.zeros(answer.shape)


def _scaled(value: Any, scale: float, widen: bool) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_scaled(item, scale, widen) for item in value)
    if is_tensor(value) and value.is_floating_point():
        scaled = value.detach() * scale
        return scaled.double() if widen else scaled
    if type(value) is np.ndarray and type_name(value) in WIDER:
        # The product is rounded first, so that both types start from the same numbers.
        return np.asarray(value * scale, WIDER[type_name(value)] if widen else value.dtype)
    return value
