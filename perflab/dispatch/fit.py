"""Fits rates to measured times."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from perflab.core.kernel import Work

# A sample that the model misses by more than this share counts for less on the next pass.
_OUTLIER = 0.1
_PASSES = 5
_SAMPLES_PER_TERM = 1.5


class Sample(NamedTuple):
    """`best_seconds` is the time of the fastest kernel on the same problem."""

    work: Work
    seconds: float
    best_seconds: float


def fit_rates(samples: Sequence[Sample]) -> dict[str, float]:
    """One kernel's non-negative rates, by least squares on relative error.

    Only near ties decide a plan, so problems on which the kernel is far behind weigh less.
    """
    from scipy.optimize import nnls

    terms = sorted({term for sample in samples for term, count in sample.work.items() if count})
    counts = np.array([[sample.work.get(term, 0.0) / sample.seconds for term in terms] for sample in samples])
    scale = np.linalg.norm(counts, axis=0)
    importance = np.array([max(sample.best_seconds / sample.seconds, 0.1) for sample in samples])
    weights = importance
    for _ in range(_PASSES):
        rates = nnls(counts / scale * weights[:, None], weights, maxiter=100 * len(terms))[0] / scale
        weights = importance / np.sqrt(np.maximum(np.abs(counts @ rates - 1) / _OUTLIER, 1))
    return {term: float(f"{rate:.4g}") for term, rate in zip(terms, rates, strict=True)}


def fit_kernels(samples: Mapping[str, Sequence[Sample]]) -> dict[str, dict[str, float]]:
    """The rates of each kernel that has samples enough. The others keep what they had.

    A term that none of a kernel's samples exercised would look free, so it gets the other kernels' median rate.
    """
    fitted = {kernel: fit_rates(rows) for kernel, rows in sorted(samples.items())}
    kept = {kernel: rates for kernel, rates in fitted.items() if len(samples[kernel]) >= _SAMPLES_PER_TERM * len(rates)}

    def borrowed(kernel: str) -> dict[str, float]:
        terms = sorted({term for sample in samples[kernel] for term in sample.work})
        known = {term: [rates[term] for rates in kept.values() if rates.get(term)] for term in terms}
        return {term: statistics.median_low(rates) for term, rates in known.items() if rates}

    return {kernel: borrowed(kernel) | rates for kernel, rates in kept.items()}
