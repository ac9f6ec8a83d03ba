"""Finds which remedies gain, alone or only together. It starts no timer."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from perflab.diagnosis.causes import Cause, Remedies, Remedy
from perflab.measure.paired import Speedup, paired_speedup
from perflab.measure.timing import best

# Where its code lies can change a short loop's time by a tenth, in every round alike.
MIN_GAIN = 1.15
AS_WRITTEN: Remedies = frozenset()
_SAME, _FAILED = Speedup(1.0, 1.0, 1.0), Speedup(0.0, 0.0, 0.0)


class Sampled(NamedTuple):
    """Builds with one `digest` have the same instructions."""

    rounds: list[list[float]]
    digest: int


class Bench(Protocol):
    def fault(self, remedies: Remedies) -> str:
        """What is wrong with the build that has these remedies, if anything is."""

    def sample(self, builds: Collection[Remedies]) -> Mapping[Remedies, Sampled]:
        """Times them in turns. Those with a fault are left out."""


class Gain(NamedTuple):
    """Over the function as written, or over it with the remedies that this one `needs`."""

    speedup: Speedup
    needs: Remedies = AS_WRITTEN


class Step(NamedTuple):
    """The function with this remedy and all those before it."""

    remedy: Remedy
    seconds: float
    speedup: Speedup


class Outcome(NamedTuple):
    """`steps` lead from the function as written, which took `seconds`, to the fastest that holds for every input."""

    seconds: float | None
    gains: dict[Remedy, Gain]
    steps: list[Step]
    faults: dict[Remedy, str]


class _Times:
    def __init__(self, bench: Bench, builds: Collection[Remedies]) -> None:
        self.sampled = bench.sample(list(dict.fromkeys([AS_WRITTEN, *builds])))

    def speedup(self, before: Remedies, after: Remedies) -> Speedup:
        if after not in self.sampled or before not in self.sampled:
            return _FAILED
        first, other = self.sampled[before], self.sampled[after]
        return _SAME if first.digest == other.digest else paired_speedup(first.rounds, other.rounds)

    def gains(self, before: Remedies, after: Remedies) -> bool:
        return self.speedup(before, after).low > MIN_GAIN

    def gain_of(self, remedy: Remedy, among: Remedies) -> Gain | None:
        alone, others = frozenset({remedy}), among - {remedy}
        if self.gains(AS_WRITTEN, alone):
            return Gain(self.speedup(AS_WRITTEN, alone))
        if self.gains(others, among) and self.gains(AS_WRITTEN, among):
            # The others may be slower without this one than the function as written is, and that is no gain.
            return Gain(min(self.speedup(others, among), self.speedup(AS_WRITTEN, among)), others)
        return None

    def earns_its_place(self, remedy: Remedy, among: Remedies) -> bool:
        does_harm = among not in self.sampled or self.gains(among, among - {remedy})
        return not does_harm and self.gain_of(remedy, among) is not None


def search(remedies: Sequence[Remedy], bench: Bench) -> Outcome:
    """A gain must show twice: when the remedies are picked, and in the last timing, whose figures are given."""
    measurable = [remedy for remedy in remedies if remedy.can_be_measured]
    faults = {remedy: fault for remedy in measurable if (fault := bench.fault(frozenset({remedy})))}
    usable = [remedy for remedy in measurable if remedy not in faults]
    if not usable:
        return Outcome(None, {}, [], faults)
    # A parallel loop has no division checks, so threads would take the credit of other remedies.
    threads = [remedy for remedy in usable if remedy.cause == Cause.ONE_THREAD]
    singles = [remedy for remedy in usable if remedy not in threads]
    kept = frozenset(remedy for remedy in singles if remedy.is_proven)

    first = _Times(bench, [*_each_alone(singles), kept])
    promising = [remedy for remedy in singles if first.gains(AS_WRITTEN, frozenset({remedy}))]
    # Of two remedies, every combination has now been timed.
    if len(kept) < 3 and not first.gains(AS_WRITTEN, kept):
        kept &= frozenset(promising)
    kept = _pruned(kept, bench)
    threaded = _Times(bench, [kept, *(kept | {remedy} for remedy in threads)]) if threads else first
    threads = [remedy for remedy in threads if threaded.gains(kept, kept | {remedy})]

    gains: dict[Remedy, Gain] = {}
    while kept or promising or threads:
        order = sorted(kept, key=lambda remedy: (-first.speedup(AS_WRITTEN, frozenset({remedy})).estimate, remedy))
        path = [frozenset(order[: count + 1]) for count in range(len(order))]
        builds = [*_each_alone([*promising, *kept]), *_each_left_out(kept), *path]
        last = _Times(bench, [*builds, *(kept | {remedy} for remedy in threads)])
        gains = {remedy: gain for remedy in {*promising, *kept} if (gain := last.gain_of(remedy, kept))}
        if unconfirmed := kept - gains.keys():
            kept -= unconfirmed
            continue
        for remedy in threads:
            if last.gains(kept, kept | {remedy}):
                gains[remedy] = Gain(last.speedup(kept, kept | {remedy}), kept)
                if remedy.is_proven and len(order) == len(kept):
                    order, path = [*order, remedy], [*path, kept | {remedy}]
        steps = [
            Step(remedy, best(last.sampled[build].rounds), last.speedup(AS_WRITTEN, build))
            for remedy, build in zip(order, path, strict=True)
            if build in last.sampled
        ]
        return Outcome(best(last.sampled[AS_WRITTEN].rounds), gains, steps, faults)
    return Outcome(best(first.sampled[AS_WRITTEN].rounds), {}, [], faults)


def _pruned(kept: Remedies, bench: Bench) -> Remedies:
    """Less those that gain neither alone nor with the rest. Of two that can stand in for each other, one stays."""
    while len(kept) > 1:
        times = _Times(bench, [*_each_alone(kept), *_each_left_out(kept), kept])
        idle = frozenset(remedy for remedy in kept if not times.earns_its_place(remedy, kept))
        if not idle:
            break
        worst = max(sorted(idle), key=lambda remedy: times.speedup(AS_WRITTEN, kept - {remedy}).estimate)
        # To drop them all at once saves many builds, if it loses nothing.
        rest, others = kept - idle, kept - {worst}
        is_as_good = others in times.sampled and not _Times(bench, [rest, others]).gains(rest, others)
        kept = rest if is_as_good else others
    return kept


def _each_alone(remedies: Collection[Remedy]) -> list[Remedies]:
    return [frozenset({remedy}) for remedy in remedies]


def _each_left_out(remedies: Remedies) -> list[Remedies]:
    return [remedies - {remedy} for remedy in remedies]
