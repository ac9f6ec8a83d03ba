"""What a tuning has learnt so far, and what that says of a size it has yet to try."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from perflab.core.errors import InputError, TuningWarning
from perflab.core.example import REFERENCE
from perflab.measure.journal import Journal
from perflab.measure.timing import best
from perflab.tuning.sizes import Point, Sizes

# Below this, trying a candidate is cheaper than reasoning about it.
CHEAP_SECONDS = 0.004
# A candidate that takes this many times the fastest's time is far behind.
HOPELESS = 4.0
MAX_EXPONENT = 3
# After a search over parameters, the winner and the baseline meet in so many more rounds.
FINAL_ROUNDS = 6


@dataclass
class Trial:
    """Every candidate on one size. One that was too slow to be worth running has an entry in `estimates`.

    The `baseline` is what runs with no tuning. `returns_none` says that the reference did.
    """

    point: Point
    kind: str
    numbers: dict[str, float]
    problem: str
    host: str
    machine: Mapping[str, Any]
    seconds: float = 0.0
    rejected: dict[str, str] = field(default_factory=dict)
    work: dict[str, dict[str, float]] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[list[float]]] = field(default_factory=dict)
    estimates: dict[str, float] = field(default_factory=dict)
    details: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, dict[str, Any]] = field(default_factory=dict)
    baseline: str = REFERENCE
    returns_none: bool = False

    @cached_property
    def times(self) -> dict[str, float]:
        return {name: best(rounds) for name, rounds in self.rounds.items()}


class Findings:
    """Each finding goes into the journal as it is made, so that a killed run can go on."""

    def __init__(self, sizes: Sizes, journal: Journal, entries: Iterable[Mapping[str, Any]] = ()) -> None:
        self.sizes, self.journal = sizes, journal
        self._is_journalled = True
        self.trials: list[Trial] = []
        self.failures: dict[str, str] = {}
        # The fingerprint of each compiled library that the worker has loaded.
        self.loaded: dict[str, str] = {}
        # Sizes for which the user has no arguments.
        self.absent: list[str] = []
        for entry in (*entries, *journal.notes):
            self._take(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        self._take(entry)
        if self._is_journalled:
            try:
                self.journal.note(entry)
            except OSError as error:
                # A journal with a gap could resume without a failure that had been found.
                self._is_journalled = False
                message = f"The tuning goes on, but its progress is no longer saved: {error}"
                warnings.warn(message, TuningWarning, stacklevel=2)

    def _take(self, entry: Mapping[str, Any]) -> None:
        self.failures = {**entry.get("failures", {}), **self.failures}
        self.loaded = {**entry.get("loaded", {}), **self.loaded}
        self.absent += entry.get("absent", [])
        self.trials += [Trial(**entry["trial"])] if "trial" in entry else []

    def need_trials(self, operation: str) -> None:
        if not self.trials:
            raise InputError(f"{operation}: inputs returned None for every size, and must return a tuple of arguments")

    def in_brief(self) -> list[Mapping[str, Any]]:
        """As entries for another host's findings, with only the best sample of each candidate."""
        briefs = (replace(t, rounds={name: [[seconds]] for name, seconds in t.times.items()}) for t in self.trials)
        return [{"failures": self.failures}, *({"trial": vars(brief)} for brief in briefs)]

    def likely_order(self, point: Point, names: Iterable[str]) -> list[str]:
        """The fastest first, as the latest smaller size had them."""
        last = next((t.times for t in reversed(self.trials) if self.sizes.is_within(t.point, point)), {})
        return sorted(names, key=lambda name: last.get(name, float("inf")))

    def likely_seconds(self, point: Point) -> float:
        """For a whole trial, if it grows in step with the volume from the largest size below it."""
        below = (trial for trial in self.trials if self.sizes.is_within(trial.point, point))
        if not (nearest := max(below, key=lambda trial: self.sizes.volume(trial.point), default=None)):
            return 0.0
        growth = self.sizes.volume(point) / self.sizes.volume(nearest.point)
        return nearest.seconds + (7 * min(nearest.times.values()) + 3 * nearest.times[nearest.baseline]) * (growth - 1)

    def hopeless(self, name: str, point: Point, fastest: float, affordable: float) -> float | None:
        """An estimate of its time, if it cannot come near the `fastest` candidate's at this size."""
        below = [trial for trial in self.trials if name in trial.times and self.sizes.is_within(trial.point, point)]
        behind = [t for t in below if t.times[name] > max(CHEAP_SECONDS, HOPELESS * min(t.times.values()))]
        if not behind:
            return None
        worst = max(behind, key=lambda trial: trial.times[name])
        # It is taken to grow as it has so far, but no faster than its rivals have.
        own_growth = (self.sizes.volume(point) / self.sizes.volume(worst.point)) ** self._exponent(name, worst)
        least = worst.times[name]
        estimate = least * max(min(own_growth, fastest / min(worst.times.values())), 1)
        return estimate if least > HOPELESS * fastest or estimate > max(HOPELESS**2 * fastest, affordable) else None

    def _exponent(self, name: str, last: Trial) -> float:
        """Of its time in the volume. It is zero for a fixed cost, such as starting a pool."""
        quicker = [
            trial
            for trial in self.trials
            if trial.times.get(name, math.inf) < last.times[name] / HOPELESS
            and self.sizes.volume(trial.point) < self.sizes.volume(last.point)
        ]
        if not quicker:
            return 0.0
        first = max(quicker, key=lambda trial: self.sizes.volume(trial.point))
        growth = self.sizes.volume(last.point) / self.sizes.volume(first.point)
        return min(max(math.log(last.times[name] / first.times[name], growth), 1), MAX_EXPONENT)
