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

    def gains_over(self, kept: Remedies, extra: Remedies) -> dict[Remedy, Gain]:
        """Those of some remedies that were added together."""
        whole, gains = kept | extra, {}
        for remedy in extra:
            if self.gains(kept, whole) and self.gains(others := whole - {remedy}, whole):
                gains[remedy] = Gain(min(self.speedup(others, whole), self.speedup(kept, whole)), others)
        return gains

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
    # Edits are tried on top of the rest. So are threads, which drop division checks and would take the credit for it.
    late = [remedy for remedy in usable if remedy.cause == Cause.ONE_THREAD or not remedy.is_proven]
    proven = frozenset(usable) - frozenset(late)

    first = _Times(bench, [*_each_alone(proven), proven])
    promising = frozenset(remedy for remedy in proven if first.gains(AS_WRITTEN, frozenset({remedy})))
    # Of two remedies, every combination has now been timed.
    kept = _pruned(proven if len(proven) > 2 or first.gains(AS_WRITTEN, proven) else promising, bench)
    extras = [extra for remedy in late if (extra := _on_top(remedy, kept, proven, bench))]

    while kept or promising or extras:
        order = sorted(kept, key=lambda remedy: (-first.speedup(AS_WRITTEN, frozenset({remedy})).estimate, remedy))
        builds = [*_each_alone(promising | kept), *_each_left_out(kept), *_path(order)]
        for extra in extras:
            builds += [kept | part for part in (extra, *_each_left_out(extra))]
        last = _Times(bench, builds)
        gains = {remedy: gain for remedy in promising | kept if (gain := last.gain_of(remedy, kept))}
        if unconfirmed := kept - gains.keys():
            kept -= unconfirmed
            continue
        for extra in extras:
            gains = last.gains_over(kept, extra) | gains
        threads = [remedy for remedy in late if remedy.is_proven and remedy in gains]
        order += threads[:1]
        steps = [
            Step(remedy, best(last.sampled[build].rounds), last.speedup(AS_WRITTEN, build))
            for remedy, build in zip(order, _path(order), strict=True)
            if build in last.sampled
        ]
        return Outcome(best(last.sampled[AS_WRITTEN].rounds), gains, steps, faults)
    return Outcome(best(first.sampled[AS_WRITTEN].rounds), {}, [], faults)


def _on_top(remedy: Remedy, kept: Remedies, proven: Remedies, bench: Bench) -> Remedies:
    """The remedy, if it gains over those `kept`. An edit brings along any others that gain only once it is made."""
    plain = kept | {remedy}
    whole = plain if remedy.cause == Cause.ONE_THREAD else proven | {remedy}
    times = _Times(bench, [kept, plain, whole])
    if times.gains(plain, whole) and times.gains(kept, whole):
        return _pruned(whole, bench) - kept
    return plain - kept if times.gains(kept, plain) else AS_WRITTEN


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


def _path(order: Sequence[Remedy]) -> list[Remedies]:
    return [frozenset(order[: count + 1]) for count in range(len(order))]
