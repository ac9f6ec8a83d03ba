"""What a tuning has learnt so far, and what that says of a size it has yet to try."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from perflab.measure.journal import Journal
from perflab.measure.timing import best
from perflab.tuning.problem import REFERENCE
from perflab.tuning.sizes import Point, Sizes

# Below this, trying a candidate is cheaper than reasoning about it.
CHEAP_SECONDS = 0.004
HOPELESS = 4.0


@dataclass
class Trial:
    """Every candidate on one size. One that was too slow to be worth running has an entry in `estimates`."""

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

    @cached_property
    def times(self) -> dict[str, float]:
        return {name: best(rounds) for name, rounds in self.rounds.items()}


class Findings:
    """Each finding goes into the journal as it is made, so that a killed run can go on."""

    def __init__(self, sizes: Sizes, journal: Journal, entries: Iterable[Mapping[str, Any]] = ()) -> None:
        self.sizes, self.journal = sizes, journal
        self.trials: list[Trial] = []
        self.failures: dict[str, str] = {}
        # Sizes for which the user has no arguments.
        self.absent: list[str] = []
        for entry in (*entries, *journal.notes):
            self._take(entry)

    def add(self, entry: Mapping[str, Any]) -> None:
        self.journal.note(entry)
        self._take(entry)

    def _take(self, entry: Mapping[str, Any]) -> None:
        self.failures = {**entry.get("failures", {}), **self.failures}
        self.absent += entry.get("absent", [])
        self.trials += [Trial(**entry["trial"])] if "trial" in entry else []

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
        return nearest.seconds + (5 * min(nearest.times.values()) + 2 * nearest.times[REFERENCE]) * (growth - 1)

    def hopeless(self, name: str, point: Point, fastest: float, affordable: float) -> float | None:
        """An estimate of its time, if it cannot come near the `fastest` candidate's at this size."""
        slow = [trial for trial in self.trials if trial.times.get(name, 0) > CHEAP_SECONDS]
        below = [
            t for t in slow if self.sizes.is_within(t.point, point) and t.times[name] > HOPELESS * min(t.times.values())
        ]
        if not below:
            return None
        worst = max(below, key=lambda trial: trial.times[name])
        least = worst.times[name]
        # A fixed cost, such as starting a pool, does not grow. Any other is taken to grow as its rivals' did.
        grows = least > HOPELESS * min(trial.times.get(name, least) for trial in self.trials)
        growth = min(fastest / min(worst.times.values()), self.sizes.volume(point) / self.sizes.volume(worst.point))
        estimate = least * max(growth, 1) if grows else least
        return estimate if least > HOPELESS * fastest or estimate > max(HOPELESS**2 * fastest, affordable) else None
