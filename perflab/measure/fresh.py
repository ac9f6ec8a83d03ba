"""Other values for an example's arrays, so that a candidate cannot pass by remembering what it was given before."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from perflab.core.layout import Shape
from perflab.measure.inputs import Inputs

# Gives new values for some of the arrays, by name.
Change = Callable[[], dict[str, np.ndarray]]
# Each group costs a call of the reference and of every candidate.
MAX_GROUPS = 4
# It is no power of two, so the digits change too, and it is below one, so that values keep within their bounds.
SCALE = 0.8125
# In a shorter axis, properties coincide: one share is also a constant, and two values are always in order.
SHORT_AXIS = 8


def changes(inputs: Inputs, redrawn: Mapping[str, np.ndarray], usual_shapes: Mapping[str, Shape]) -> list[list[Change]]:
    """The ways to change each group of the arrays. `redrawn` is from a second call of `inputs`.

    If that gives other values, they are sure to be valid. Other changes may break what a candidate relies on: scaling
    keeps an array's zeros, reversing keeps its sum, and bending keeps its order and its ends. So a candidate need be
    right after only one of a group's.
    """
    values = {name: each for name, each in inputs.copies.items() if name not in inputs.outputs}
    drawn = [name for name in values if name in redrawn and redrawn[name].tobytes() != values[name].tobytes()]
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
    # An output may have held zeros, or the right answer. A total may have started at zero, which no change above moves.
    if outputs := {name: inputs.copies[name] for name in inputs.outputs}:
        groups.append([partial(_each, rubbish, outputs)])
    if totals := {name: values[name] for name in inputs.written if name in values and not values[name].any()}:
        groups.append([partial(_each, swapped, totals)])
    return groups


def rubbish(array: np.ndarray) -> np.ndarray:
    """NaN, which even a product with zero keeps. Other types get their largest value."""
    if array.dtype.kind in "iu":
        return np.full_like(array, np.iinfo(array.dtype).max)
    return np.full_like(array, np.nan if array.dtype.kind in "fc" else 1)


def swapped(array: np.ndarray) -> np.ndarray:
    """Every element changes, and stays within the array's own range unless that is a single value."""
    if array.dtype.kind == "b":
        return np.asarray(~array)
    finite = np.nan_to_num(array, posinf=0, neginf=0)
    if not finite.size or finite.min() == finite.max():
        return np.asarray(finite == 0, array.dtype)
    return np.where(finite == finite.max(), finite.min(), finite.max())


def _each(change: Callable[[np.ndarray], np.ndarray], values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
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
