"""From a tuning's trials to the regions that each candidate was checked on, which dispatch/coverage.py reads."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any

from perflab.dispatch.coverage import Region
from perflab.tuning.findings import Trial

Facts = Mapping[str, Any]
# With so many different values a number was swept, and the values between them count as checked.
SWEPT_FLOATS, SWEPT_WHOLE_NUMBERS = 16, 64


def checked_regions(trials: Sequence[Trial], names: Sequence[str]) -> dict[str, list[Region]]:
    """By the kind of the arguments. Candidates that ran in the same trials share a region."""
    regions: dict[str, list[Region]] = {}
    for kind in dict.fromkeys(trial.kind for trial in trials):
        members = [trial for trial in trials if trial.kind == kind]
        calls: list[Facts] = [trial.numbers | trial.details for trial in members]
        columns = {fact: [call.get(fact) for call in calls] for fact in sorted(set().union(*calls))}
        steps = {fact: step for fact, values in columns.items() if (step := _sweep_step(values)) is not None}
        varying = {fact: values for fact, values in columns.items() if len(set(values)) > 1}
        # Of numbers that are always equal, the first stands for all. The model holds a call to that equality.
        whole = {tuple(values): fact for fact, values in reversed(varying.items()) if _are_whole(values)}
        axes = sorted(whole.values())
        relations = list(_relations({fact: columns[fact] for fact in axes}))
        sharing = defaultdict(list)
        for name in names:
            sharing[tuple(place for place, trial in enumerate(members) if name in trial.rounds)].append(name)
        regions[kind] = [
            {"candidates": candidates, "relations": relations, **_extent([calls[at] for at in places], steps, axes)}
            for places, candidates in sharing.items()
            if places
        ]
    return regions


def _are_whole(values: Sequence[Any]) -> bool:
    return all(isinstance(value, int) for value in values)


def _sweep_step(values: Sequence[Any]) -> int | None:
    """None if only the values themselves were checked, as with a short list or powers of two. Zero for floats.

    A sweep of whole numbers shows in neighbours among its larger values, which the awkward sizes of a range include.
    """
    if not all(isinstance(value, int | float) for value in values) or len(different := sorted(set(values))) < 2:
        return None
    if not _are_whole(values):
        return 0 if len(different) >= SWEPT_FLOATS else None
    step = math.gcd(*(value - different[0] for value in different))
    middle_squared = max(different[0], 1) * different[-1]
    has_neighbours = any(high - low == step and high**2 > middle_squared for low, high in pairwise(different))
    return step if has_neighbours or len(different) >= SWEPT_WHOLE_NUMBERS else None


def _relations(columns: Mapping[str, Sequence[Any]]) -> Iterator[list[Any]]:
    """`inputs` may never make a filter longer than its signal, say, or always make one length twice another."""
    for first, second in combinations(columns, 2):
        pairs = list(zip(columns[first], columns[second], strict=True))
        differences = [a - b for a, b in pairs]
        ratios = [a / b for a, b in pairs] if min(columns[second]) > 0 else []
        yield [first, second, [min(differences), max(differences)], [min(ratios), max(ratios)] if ratios else None]


def _extent(calls: Sequence[Facts], steps: Mapping[str, int], axes: Sequence[str]) -> dict[str, Any]:
    values, ranges = {}, {}
    for fact in sorted(set().union(*calls)):
        column = [call.get(fact) for call in calls]
        if fact in steps:
            ranges[fact] = [min(call[fact] for call in calls), max(call[fact] for call in calls), steps[fact]]
        else:
            values[fact] = list(dict.fromkeys(column))
    largest: list[tuple[int, ...]] = []
    for point in sorted({tuple(call[axis] for axis in axes) for call in calls}, reverse=True):
        if not any(all(own <= other for own, other in zip(point, each, strict=True)) for each in largest):
            largest.append(point)
    return {"values": values, "ranges": ranges, "largest": [dict(zip(axes, each, strict=True)) for each in largest]}


class ScalarKeys:
    """Gives one key to scalars that one plan serves, so that a learning rate or a count of steps, which changes on
    every call, does not make each call a new one. `floats_matter` if a plan may turn on a float's exact value."""

    def __init__(self, regions: Mapping[str, Sequence[Region]], floats_matter: bool) -> None:
        spans = []
        for region in (region for members in regions.values() for region in members):
            own = [(name, (least, most)) for name, (least, most, _) in region["ranges"].items()]
            own += [(name, (value, value)) for name, values in region["values"].items() for value in values]
            spans += [span for name, span in own if ".shape[" not in name and isinstance(span[0], int | float)]
        self._floats_matter = floats_matter
        self._edges = sorted({-math.inf, math.inf, *(edge for span in spans for edge in span)})
        wide = {(least, most) for least, most in spans if least < most}
        self._is_checked_below = [any(least < edge <= most for least, most in wide) for edge in self._edges]

    def key(self, value: int | float, is_named: bool) -> tuple[object, ...]:
        """A call that `is_named` runs its candidate whether or not it was checked on such a value."""
        below, above = bisect_left(self._edges, value), bisect_right(self._edges, value)
        is_checked = self._is_checked_below[below]
        if (is_checked or is_named) and (self._floats_matter or type(value) is int):
            return type(value), value
        if is_checked:
            # A price changes smoothly with a float, so its leading bits are enough.
            fraction, exponent = math.frexp(value)
            return float, below, above, exponent, int(fraction * 16)
        return type(value), below, above
