"""Tables with any number of taps: for cubic B-splines, and for edges that two neighbours cannot serve.

A cubic spline passes through the samples only after a prefilter, which SciPy runs over a float64 copy of the whole
array. That filter's response falls by a factor of 3.7 with each sample, so beyond a short radius it is lost in
rounding. Here it is cut there, and multiplied into the spline's four weights. What results is one longer table.
"""

import math
from typing import NamedTuple

import numpy as np

from perflab.ops.upsample.edges import EXTENSIONS, folded

POLE = math.sqrt(3) - 2
# Beyond these distances the prefilter's response is under 1e-7 and 1e-14.
RADII = {"float32": 12, "float64": 24}
# For these modes SciPy pads each end with so many samples, and its prefilter then continues the padded axis so.
_PADDING, _BEYOND_PADDING = 12, {"nearest": "reflect", "grid-constant": "mirror"}


class Taps(NamedTuple):
    """Line i sums the lines `first[i]`, `first[i] + 1` and so on, with the weights `weight[start[i]:start[i + 1]]`.

    The line after the last is the first. `outside[i]` is the weight of the constant that lies beyond the ends.
    """

    first: np.ndarray
    start: np.ndarray
    weight: np.ndarray
    outside: np.ndarray

    def bias(self, cval: float) -> np.ndarray:
        """What the constant adds to each line. A NaN reaches only those that give it weight."""
        return self.outside * np.where(self.outside == 0, 0, float(cval))


def spline_taps(positions: np.ndarray, length: int, order: int, mode: str, radius: int) -> Taps:
    """Of order 1 or 3. With a `radius` of 0 there is no prefilter."""
    padding = _PADDING if radius and mode in _BEYOND_PADDING else 0
    whole = np.floor(positions)
    basis = _basis(positions - whole, order)
    first = whole.astype(np.int64) - order // 2
    outside = np.zeros(len(positions))
    if mode in _BEYOND_PADDING:
        knots = first[:, None] + np.arange(order + 1)
        held = np.clip(knots, -padding, length - 1 + padding)
        if mode == "grid-constant":
            outside += basis.sum(axis=1, where=held != knots)
            basis = np.where(held == knots, basis, 0)
        first, basis = _merged(held, basis)

    weights, first = basis @ _prefilter(order, radius), first - radius
    if mode == "grid-wrap":
        return _trimmed(first, weights, outside, length)
    near_ends = np.flatnonzero((first < 0) | (first + weights.shape[1] > length))
    samples, shares = first[near_ends, None] + np.arange(weights.shape[1]), weights[near_ends]
    if padding:
        samples = folded(samples + padding, length + 2 * padding, _BEYOND_PADDING[mode]) - padding
    inside = folded(samples, length, EXTENSIONS[mode])
    if mode == "grid-constant":
        outside[near_ends] += shares.sum(axis=1, where=inside != samples)
        shares = np.where(inside == samples, shares, 0)
    if EXTENSIONS[mode] == "reflect" and 1 < length <= radius:
        knots = folded(first[:, None] + radius + np.arange(order + 1), length, "reflect")
        shares += _short_reflection(length, knots, basis, inside)
    first[near_ends], weights[near_ends] = _merged(inside, shares)
    return _trimmed(first, weights, outside, length)


def _basis(fractions: np.ndarray, order: int) -> np.ndarray:
    """The weights of the `order + 1` knots around each position."""
    after, before = fractions, 1 - fractions
    if order == 1:
        return np.stack([before, after], axis=1)
    inner = [4 - 3 * distance**2 * (2 - distance) for distance in (after, before)]
    return np.stack([before**3, *inner, after**3], axis=1) / 6


def _prefilter(order: int, radius: int) -> np.ndarray:
    """A row for each knot, with the share that each sample of the window has in its coefficient."""
    distances = abs(np.arange(order + 1 + 2 * radius) - radius - np.arange(order + 1)[:, None])
    response = np.where(distances <= radius, POLE**distances, 0)
    return response / response.sum(axis=1, keepdims=True)


def _short_reflection(length: int, knots: np.ndarray, basis: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """What SciPy's prefilter adds to the exact weights of `samples`, a window that holds all of a reflected axis.

    The sum that starts its forward recursion ends with its own running total in place of the first sample. That
    shows in the fourth digit on an axis of two samples, and in the twelfth on one of ten.
    """
    powers = POLE ** np.arange(length)
    in_total = np.concatenate([[0], powers[1:-1] + POLE**length * powers[-2:0:-1], [POLE**length]])
    in_start = 6 * POLE ** (2 * length) / (1 - POLE ** (2 * length)) * in_total
    in_coefficients = (powers + POLE**length * powers[::-1]) * POLE / (POLE**2 - 1)
    repeats = (samples[:, :, None] == samples[:, None, :]).sum(axis=2)
    return (basis * in_coefficients[knots]).sum(axis=1, keepdims=True) * in_start[samples] / repeats


def _merged(samples: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's first sample, and its weights from there on. Those of a sample that is named twice are added."""
    rows, width = weights.shape
    first = samples.min(axis=1)
    places = samples - first[:, None] + width * np.arange(rows)[:, None]
    return first, np.bincount(places.ravel(), weights.ravel(), weights.size).reshape(rows, width)


def _trimmed(first: np.ndarray, weights: np.ndarray, outside: np.ndarray, length: int) -> Taps:
    """Less the taps at either end of a row that have no weight, through which a NaN would spread."""
    matters = weights != 0
    after_first = np.logical_or.accumulate(matters, axis=1)
    kept = after_first & np.logical_or.accumulate(matters[:, ::-1], axis=1)[:, ::-1]
    start = np.concatenate([[0], np.cumsum(kept.sum(axis=1))])
    return Taps((first + matters.argmax(axis=1)) % length, start, weights[kept], outside)
