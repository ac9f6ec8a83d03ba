"""What a tuning measured, and how well its choices do."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from perflab.measure.paired import Speedup, paired_speedup
from perflab.measure.records import Measurement, as_table
from perflab.tuning.findings import FINAL_ROUNDS, Trial
from perflab.tuning.sizes import Sizes, spelled

if TYPE_CHECKING:
    import pandas as pd

# So many sizes can give an interval.
ENOUGH_SIZES = 4


@dataclass(frozen=True, eq=False, repr=False)
class Scores:
    name: str
    baseline: str
    speedup: float
    speedup_interval: tuple[float, float]
    regret: float
    best_single: str
    single_regret: float
    failures: dict[str, str]
    notes: tuple[str, ...]
    measured_on: str
    sizes: Sizes
    measurements: Sequence[Measurement]

    @cached_property
    def results(self) -> pd.DataFrame:
        """As `load_results` gives them, with a column for each size and each parameter."""
        return as_table(self.measurements)


def regret(choices: Sequence[tuple[Trial, str]]) -> float:
    """Where a candidate rejects a size, the baseline runs in its place."""
    ratios = [(t.estimates | t.times).get(name, t.times[t.baseline]) / min(t.times.values()) for t, name in choices]
    return statistics.geometric_mean(ratios) if ratios else math.nan


def speedup(trials: Sequence[Trial], chosen: Mapping[str, str]) -> Speedup:
    """Of the `chosen` candidate at each size, over the baseline.

    Each size is one observation, or each round if the sizes are too few. The last rounds count, since the earlier
    ones picked the candidates that were worth more.
    """
    pairs: dict[str, list[tuple[float, float]]] = {size: [] for size in chosen}
    for trial in trials:
        if (size := spelled(trial.point)) in chosen:
            name, baseline = chosen[size], trial.rounds[trial.baseline]
            own = [[trial.estimates[name]]] if name in trial.estimates else trial.rounds.get(name, baseline)
            from_the_end = zip(map(min, baseline[::-1]), map(min, own[::-1]), strict=False)
            pairs[size] += islice(from_the_end, FINAL_ROUNDS)
    if len(pairs) < ENOUGH_SIZES:
        observations = [pair for rounds in pairs.values() for pair in rounds]
    else:
        observations = [_middle(rounds) for rounds in pairs.values()]
    return paired_speedup([[before] for before, _ in observations], [[after] for _, after in observations])


def _middle(pairs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The pair of times with the median ratio."""
    return sorted(pairs, key=lambda pair: pair[0] / pair[1])[(len(pairs) - 1) // 2]
