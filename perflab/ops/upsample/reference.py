"""The definition of resampling, in float64: a weighted sum along each axis in turn."""

import numpy as np

from perflab.ops.upsample.splines import Taps
from perflab.ops.upsample.volumes import Resampled, as_result


def reference(problem: Resampled, source: np.ndarray) -> np.ndarray:
    """Integers and labels come back in the result's type, and all else in float64."""
    volumes, (result,) = problem.volumes, problem.outputs
    if 0 in result.shape:
        return np.zeros(result.shape)
    is_exact = volumes.copies and result.dtype.kind in "biu"
    array = source if is_exact else source.astype(np.float64)
    rules = {place: axis for place, axis in zip(volumes.places[2:], volumes.axes, strict=True) if place is not None}
    for place, axis in rules.items():
        lines = np.moveaxis(array, place, 0)
        if volumes.backward:
            lines = _scattered(lines, axis.taps, axis.inputs)
        elif volumes.order == 0:
            lines = lines[axis.positions().astype(np.int64)]
        else:
            lines = _gathered(lines, axis.taps, volumes.cval)
        array = np.moveaxis(lines, 0, place)
    for place, axis in rules.items() if not volumes.backward else ():
        lines, inside = np.moveaxis(array, place, 0), axis.inside()
        lines[: inside.start] = lines[inside.stop :] = volumes.constant()[0] if is_exact else volumes.cval
    if volumes.takes_argmax:
        logits = array.astype(volumes.dtype) if "float16" in volumes.dtype.name else array
        return logits.argmax(axis=1).astype(result.dtype)
    return as_result(array, result.dtype) if result.dtype.kind in "iu" and not is_exact else array


def _gathered(lines: np.ndarray, taps: Taps, cval: float) -> np.ndarray:
    result = np.zeros((len(taps.first), *lines.shape[1:]))
    with np.errstate(invalid="ignore"):
        for i, first in enumerate(taps.first):
            for k, weight in enumerate(taps.weight[taps.start[i] : taps.start[i + 1]]):
                result[i] += weight * lines[(first + k) % len(lines)]
            if taps.outside[i]:
                result[i] += taps.outside[i] * cval
    return result


def _scattered(lines: np.ndarray, taps: Taps, length: int) -> np.ndarray:
    result = np.zeros((length, *lines.shape[1:]))
    with np.errstate(invalid="ignore"):
        for i, first in enumerate(taps.first):
            for k, weight in enumerate(taps.weight[taps.start[i] : taps.start[i + 1]]):
                result[first + k] += weight * lines[i]
    return result
