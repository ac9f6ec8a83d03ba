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


def paired_change(old: Rounds, new: Rounds, restarts: Sequence[int], benchmarks: int) -> Change:
    """Each restart is one observation: the median ratio of its rounds. The interval is Yuen's, of a trimmed mean."""
    from scipy.special import stdtrit

    ratios = np.log([min(after) / min(before) for before, after in zip(old, new, strict=True)])
    medians = np.sort([np.median(ratios[np.equal(restarts, restart)]) for restart in set(restarts)])
    cut = int(TRIMMED * len(medians))
    kept = medians[cut : len(medians) - cut]
    if len(medians) < MIN_RESTARTS:
        return Change(math.expm1(kept.mean()), -1.0, math.inf)
    winsorised = np.clip(medians, kept[0], kept[-1])
    error = math.sqrt(winsorised.var() * len(medians) / (len(kept) * (len(kept) - 1)))
    reach = error * stdtrit(len(kept) - 1, 1 - ERROR_RATE / benchmarks)
    return Change(*map(float, np.expm1(kept.mean() + np.array([0, -reach, reach]))))
