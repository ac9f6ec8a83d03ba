"""Fits the model that dispatch/choice.py reads.

Rates come first, as for our own kernels. What they miss, such as the step at a cache's size, is then interpolated
(a Gaussian process on the logarithm of the error). Every candidate is smoothed alike, so a slow spell that all of
them met at one size cancels from their differences.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from perflab.dispatch.choice import Model, clamped, coordinates, products
from perflab.dispatch.fit import Sample, fit_rates
from perflab.tuning.findings import Trial

MAX_TERMS = 32
# A float argument is an axis only if it follows some size at least this closely.
MIN_CORRELATION = 0.9
# The smoothing is chosen on at most so many sizes, since each try inverts a matrix of that order.
MAX_TRIED_ON = 350
LEAST_NOISE, LEAST_SECONDS = 1e-3, 1e-8


def fit_models(trials: Sequence[Trial], names: Sequence[str], is_exhaustive: bool = False) -> dict[str, Model]:
    """One for each kind of arguments. If every size there is was measured, the measurements are not smoothed."""
    kinds = defaultdict(list)
    for trial in trials:
        kinds[trial.kind].append(trial)
    return {kind: _fit(members, names, is_exhaustive) for kind, members in kinds.items()}


def _fit(trials: Sequence[Trial], names: Sequence[str], is_exhaustive: bool) -> Model:
    model = _axes(trials)
    places = [clamped(model, trial.numbers) for trial in trials]
    seconds = np.array([[(trial.estimates | trial.times).get(name, math.nan) for name in names] for trial in trials])
    usual = [products(model, place) for place in places]
    rates, residuals = {}, np.full(seconds.shape, math.nan)
    for column, name in enumerate(names):
        if rows := np.flatnonzero(~np.isnan(seconds[:, column])).tolist():
            counts = [{"call": 1, **trials[row].work[name]} if trials[row].work[name] else usual[row] for row in rows]
            times = seconds[rows, column]
            fitted = fit_rates([Sample(work, time, time) for work, time in zip(counts, times, strict=True)])
            rates[name] = {term: rate for term, rate in fitted.items() if rate}
            rates[name]["call"] = max(fitted["call"], LEAST_SECONDS)
            modelled = [sum(rate * work.get(term, 0) for term, rate in rates[name].items()) for work in counts]
            residuals[rows, column] = np.log(times / modelled)

    points = np.array([coordinates(model, place) for place in places]).reshape(len(trials), -1)
    closeness = np.nan_to_num(np.nanmin(seconds, axis=1, keepdims=True) / seconds) ** 2
    scales, noise = _smoothing(points[:MAX_TRIED_ON], residuals[:MAX_TRIED_ON], closeness[:MAX_TRIED_ON])
    weights, _ = _solved(points * scales, residuals, LEAST_NOISE if is_exhaustive else noise)
    candidates = {
        name: {"rates": rates[name], "weights": weights[:, column].round(5).tolist()}
        for column, name in enumerate(names)
        if name in rates
    }
    return model | {"scales": scales.tolist(), "centres": (points * scales).round(5).tolist(), "candidates": candidates}


def _axes(trials: Sequence[Trial]) -> dict[str, Any]:
    """Which of the arguments' numbers matter, their ranges, and the sizes that they stand for."""
    sizes = {size: [trial.point[size] for trial in trials] for size in trials[0].point}
    numeric = [values for values in sizes.values() if all(type(value) in (int, float) for value in values)]
    columns = {}
    for name in trials[0].numbers:
        if all(name in trial.numbers for trial in trials):
            values = [trial.numbers[name] for trial in trials]
            if all(isinstance(value, int) for value in values) or any(_follows(values, size) for size in numeric):
                columns[name] = values
    names = {name: size for name, values in columns.items() for size in sizes if sizes[size] == values}
    # Of numbers that are always equal, such as two arrays' shared length, the first stands for all.
    varying: dict[tuple[float, ...], str] = {}
    for name, values in columns.items():
        if len(set(values)) > 1:
            varying.setdefault(tuple(values), name)
    axes = list(varying.values())
    terms = {_term([names.get(axis, axis) for axis in axes], powers): powers for powers in _powers(len(axes))}
    ranges = {name: [min(values), max(values)] for name, values in columns.items()}
    equals = {name: varying[tuple(values)] for name, values in columns.items() if tuple(values) in varying}
    return {"ranges": ranges, "names": names, "axes": axes, "equals": equals, "terms": terms}


def _term(axes: Sequence[str], powers: Sequence[int]) -> str:
    factors = [f"{axis}**{power}" if power > 1 else axis for axis, power in zip(axes, powers, strict=True) if power]
    return " * ".join(factors) or "call"


def _follows(values: Sequence[float], size: Sequence[float]) -> bool:
    """By rank. A float that is the same throughout, or is drawn at random, says nothing of the size."""
    if len(set(values)) < 2 or len(set(size)) < 2:
        return False
    ranks = [np.unique(each, return_inverse=True)[1] for each in (values, size)]
    return abs(np.corrcoef(ranks[0], ranks[1])[0, 1]) > MIN_CORRELATION


def _powers(axes: int) -> Iterator[list[int]]:
    """Products of the axes, to as high a power as keeps them few."""
    if highest := next((power for power in (3, 2, 1) if (power + 1) ** axes <= MAX_TERMS), 0):
        yield from map(list, product(range(highest + 1), repeat=axes))
    else:
        yield from ([0] * axes, [1] * axes, *np.eye(axes, dtype=int).tolist())


def _solved(points: np.ndarray, residuals: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Each size's weight for each candidate, and the error there of a fit that left that size out."""
    from scipy.spatial.distance import cdist

    nearness, known = np.exp(-cdist(points, points)), ~np.isnan(residuals)
    weights, errors = np.zeros(residuals.shape), np.zeros(residuals.shape)
    for rows in {tuple(np.flatnonzero(column).tolist()) for column in known.T} - {()}:
        columns = [number for number, column in enumerate(known.T) if tuple(np.flatnonzero(column)) == rows]
        inverse, part = np.linalg.inv(nearness[np.ix_(rows, rows)] + noise * np.eye(len(rows))), np.ix_(rows, columns)
        weights[part] = inverse @ residuals[part]
        errors[part] = weights[part] / np.diag(inverse)[:, None]
    return weights, errors


def _smoothing(points: np.ndarray, residuals: np.ndarray, closeness: np.ndarray) -> tuple[np.ndarray, float]:
    """A scale for each coordinate, and the noise: those that best tell near rivals apart at a size left out."""

    def loss(settings: np.ndarray) -> float:
        errors = _solved(points * settings[:-1], residuals, settings[-1])[1]
        common = (errors * closeness).sum(axis=1, keepdims=True) / closeness.sum(axis=1, keepdims=True)
        return float((closeness * np.abs(errors - common)).sum() + 0.1 * np.abs(common).sum())

    spans = np.maximum(np.ptp(points, axis=0), 1e-9)
    settings = np.append(np.resize([2.0, 0.02], len(spans)) / spans, 0.05)
    least = loss(settings)
    for place in reversed(range(len(settings))):
        for factor in (3, 1 / 3):
            start = settings
            for _ in range(3):
                tried = np.where(np.arange(len(settings)) == place, settings * factor, settings)
                if (score := loss(tried)) > 0.997 * least:
                    break
                settings, least = tried, score
            if settings is not start:
                break
    return settings[:-1].round(5), float(settings[-1])
