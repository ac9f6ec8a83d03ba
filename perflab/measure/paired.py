"""The change between two sides that were timed in turns, with an interval that allows for each process's luck."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Rounds = Sequence[Sequence[float]]

# The chance that any interval of a comparison misses the truth on a given side.
ERROR_RATE = 0.02
MIN_RESTARTS = 4
# The share of restarts left out at each end, since a process now and then has very bad luck.
TRIMMED = 0.15
# However small the threshold, a change this near to it may be decided either way.
MIN_MARGIN = 0.01
# The share of the intervals of speed-ups that hold the truth.
CONFIDENCE = 0.95
# Two copies of one function differ a little by where their code lies, in every round alike.
PLACEMENT_ERROR = 0.005


class Change(NamedTuple):
    """Relative: 0.25 is 25% slower."""

    estimate: float
    low: float
    high: float

    def verdict(self, threshold: float) -> str:
        """The estimate picks a side of the threshold, and the interval must not reach far into the other."""
        margin = max(threshold / 2, MIN_MARGIN)
        if self.estimate > threshold and self.low > max(threshold - margin, 0):
            return "slower"
        if self.high > threshold + margin or self.estimate > max(threshold, MIN_MARGIN):
            return "too noisy"
        return "faster" if self.high < 0 and self.estimate < -threshold / (1 + threshold) else "no clear change"


class Speedup(NamedTuple):
    """How many times as fast: 2 takes half the time."""

    estimate: float
    low: float
    high: float


def paired_change(old: Rounds, new: Rounds, restarts: Sequence[int], benchmarks: int) -> Change:
    """Each restart is one observation: the median ratio of its rounds."""
    ratios = np.log([min(after) / min(before) for before, after in zip(old, new, strict=True)])
    medians = [np.median(ratios[np.equal(restarts, restart)]) for restart in set(restarts)]
    mean, reach = _trimmed_mean(medians, ERROR_RATE / benchmarks)
    if len(medians) < MIN_RESTARTS:
        reach = math.inf
    return Change(*map(float, np.expm1([mean, mean - reach, mean + reach])))


def paired_speedup(first: Rounds, other: Rounds) -> Speedup:
    """Of `other` over `first`, in one process. Each round that both took part in is one observation."""
    ratios = [math.log(min(theirs) / min(own)) for theirs, own in zip(first, other, strict=False)]
    mean, reach = _trimmed_mean(ratios, (1 - CONFIDENCE) / 2)
    reach = math.hypot(reach, PLACEMENT_ERROR)
    return Speedup(*map(float, np.exp([mean, mean - reach, mean + reach])))


def _trimmed_mean(observations: Sequence[float], error_rate: float) -> tuple[float, float]:
    """The mean, and how far Yuen's interval reaches on each side, where it misses the truth at `error_rate`."""
    from scipy.special import stdtrit

    ordered = np.sort(observations)
    cut = int(TRIMMED * len(ordered))
    kept = ordered[cut : len(ordered) - cut]
    if len(kept) < 2:
        return float(kept.mean()), math.inf
    winsorised = np.clip(ordered, kept[0], kept[-1])
    error = math.sqrt(winsorised.var() * len(ordered) / (len(kept) * (len(kept) - 1)))
    return float(kept.mean()), error * stdtrit(len(kept) - 1, 1 - error_rate)
