"""Other values for a trial's arrays, so that a candidate cannot pass by remembering what it was given before."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from perflab.core.layout import Shape

# Gives new values for some of the arrays, by name.
Change = Callable[[], dict[str, np.ndarray]]
# Each group costs a call of the reference and of every candidate.
MAX_GROUPS = 4
# It is no power of two, so the digits change too, and it is below one, so that values keep within their bounds.
SCALE = 0.8125
# In a shorter axis, properties coincide: one share is also a constant, and two values are always in order.
SHORT_AXIS = 8


def changes(
    values: Mapping[str, np.ndarray], redrawn: Mapping[str, np.ndarray], usual_shapes: Mapping[str, Shape]
) -> list[list[Change]]:
    """The ways to change each group of the arrays. `redrawn` is from a second call of `inputs`.

    If that gives other values, they are sure to be valid. Other changes may break what a candidate relies on: scaling
    keeps an array's zeros, reversing keeps its sum, and bending keeps its order and its ends. So a candidate need be
    right after only one of a group's.
    """
    drawn = [name for name in redrawn if redrawn[name].tobytes() != values[name].tobytes()]
    groups: list[list[Change]] = [[partial(dict, redrawn)]] if drawn else []
    rest = [
        name for name in values if name not in drawn and not _is_cut_short(values[name], usual_shapes.get(name, ()))
    ]
    if len(values) > 1:
        # Whole numbers in order are often offsets into another array, with which the reference itself could crash.
        rest = [name for name in rest if not (values[name].dtype.kind in "iu" and _is_in_order(values[name]))]
    for start in range(min(len(rest), MAX_GROUPS)):
        group = {name: values[name] for name in rest[start::MAX_GROUPS]}
        groups.append([partial(_each, change, group) for change in (_scaled, _reversed, _bent)])
    return groups


def _each(change: Callable[[np.ndarray], np.ndarray], values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: change(array) for name, array in values.items()}


def _scaled(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "fc":
        return np.asarray(array * SCALE, array.dtype)
    return np.asarray(array - array // 4, array.dtype) if array.dtype.kind in "iu" else array


def _reversed(array: np.ndarray) -> np.ndarray:
    return array if _is_in_order(array) else np.array(np.flip(array))


def _bent(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "f" or not array.size:
        return array
    least, most = float(array.min()), float(array.max())
    if not 0 < most - least < math.inf:
        return array
    return np.asarray(least + (array.astype(np.float64) - least) ** 2 / (most - least), array.dtype)


def _is_in_order(array: np.ndarray) -> bool:
    """Along its last axis, either way."""
    if not array.ndim or array.dtype.kind not in "iuf":
        return False
    return bool(np.all(array[..., 1:] >= array[..., :-1]) or np.all(array[..., 1:] <= array[..., :-1]))


def _is_cut_short(array: np.ndarray, usual_shape: Shape) -> bool:
    return any(length < min(usual, SHORT_AXIS) for length, usual in zip(array.shape, usual_shape, strict=False))
