"""What one call did, and the remedies that this suggests. Nothing here is timed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from perflab.diagnosis.causes import Advice, Cause, Function, Place, Remedy, Site

CACHE_LINE_BYTES = 64
# A statement is worth a remedy if it runs so often, and for this share of the runs of the busiest one.
MIN_RUNS, MIN_SHARE_OF_RUNS = 32, 0.01
# Where no timing can confirm the gain, the share must be this.
MIN_SHARE_UNMEASURED = 0.25
# A shorter loop has no direction to speak of.
MIN_WALK = 8
# An allocation and its release take at least this long. They are blamed if that is this share of the call.
ALLOCATION_SECONDS, MIN_SHARE_OF_TIME = 15e-9, 0.03
# Threads are not suggested for a shorter call, unless its author asked for them.
MIN_THREADED_SECONDS = 1e-3


class Candidate(NamedTuple):
    """A statement that may have a cause, in the `loop` at that place. It ran so many times, or on so many elements."""

    cause: Cause
    function: Function
    loop: Place | None
    site: Site
    is_likely: bool
    runs: int


class Span(NamedTuple):
    """The addresses between which a statement moved so many bytes."""

    low: int
    high: int
    bytes: int


class Walk(NamedTuple):
    """How an access to elements moved, in bytes: by `step` within its loop, if that was steady, and by `across` from
    one of the loop's `starts` to the next. `can_swap` says that the `loop` and the `outer` one may be swapped.
    """

    function: Function
    place: Place
    loop: Place | None
    outer: Place | None
    array: str
    itemsize: int
    can_swap: bool
    runs: int = 0
    starts: int = 0
    step: int | None = None
    across: int = 0
    address: int = 0

    @property
    def is_long(self) -> bool:
        return self.step is not None and self.runs >= MIN_WALK * self.starts

    @property
    def goes_the_long_way(self) -> bool:
        step = abs(self.step or 0)
        return self.is_long and self.starts >= MIN_WALK and step >= CACHE_LINE_BYTES and 0 < abs(self.across) < step

    @property
    def would_go_the_long_way(self) -> bool:
        return abs(self.across) >= CACHE_LINE_BYTES and 0 < abs(self.step or 0) < abs(self.across)


@dataclass
class Counts:
    """`uncounted` has the lines at which a library did work that is in neither `operations` nor `spans`."""

    operations: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    walks: list[Walk] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    wide_sums: list[Candidate] = field(default_factory=list)
    pranges: list[tuple[Function, Site]] = field(default_factory=list)
    uncounted: set[Place] = field(default_factory=set)

    def bytes_of(self, arrays: Iterable[np.ndarray]) -> int:
        """How much of these arrays was read or written, with each byte counted once."""
        total = 0
        for (low, high), size in {byte_bounds(array): array.nbytes for array in arrays}.items():
            spans = sorted(span for span in self.spans if span.low < high and low < span.high)
            covered, reached = 0, low
            for span in spans:
                covered += max(min(span.high, high) - max(span.low, reached), 0)
                reached = max(reached, span.high)
            total += min(size, covered, sum(span.bytes for span in spans))
        return total


class Call(NamedTuple):
    """What else is known of the call. `written` has the positions of the arguments that it changes."""

    function: Function
    arguments: Sequence[object]
    written: set[int]
    seconds: float
    allocations: int
    could_use_threads: bool


def remedies_for(counts: Counts, call: Call) -> list[Remedy]:
    busiest = max([*counts.operations, *(walk.runs for walk in counts.walks)], default=0)
    least = max(MIN_RUNS, MIN_SHARE_OF_RUNS * busiest)
    walks = [walk for walk in counts.walks if walk.runs >= least]
    groups: dict[tuple[Cause, Function, Place | None], list[Candidate]] = defaultdict(list)
    for each in counts.candidates:
        if each.runs >= least and each.cause not in (Cause.ONE_THREAD, Cause.ALLOCATION):
            # Each loop has its own trial where it can, so that one loop's gain is not claimed for another.
            is_option = each.cause in (Cause.REDUCTION, Cause.DIVISION, Cause.BOUNDS)
            groups[each.cause, each.function, None if is_option else each.loop].append(each)

    remedies = [*_strided(walks, call, busiest), *_allocations(counts, call), *_threads(counts, call)]
    for (cause, function, _), candidates in groups.items():
        if cause == Cause.LAYOUT:
            remedies += _layouts(function, candidates, walks, call)
        else:
            remedies.append(Remedy(cause, function, _sites(candidates)))
    for function in dict.fromkeys(each.function for each in counts.wide_sums if each.runs >= least):
        own = [each for each in counts.wide_sums if each.function == function and each.runs >= least]
        remedies.append(Remedy(Cause.FLOAT64, function, _sites(own), is_proven=False))
    return remedies


def _sites(candidates: Sequence[Candidate]) -> tuple[Site, ...]:
    """One for each line."""
    blamed = [each for each in candidates if each.is_likely] or candidates
    return tuple(sorted({each.site.place: each.site for each in reversed(blamed)}.values()))


def _strided(walks: Sequence[Walk], call: Call, busiest: int) -> Iterator[Remedy]:
    """Where the other order would be as bad for another array, as in a transposition, there is nothing to say."""
    loops: dict[tuple[Function, Place | None], list[Walk]] = defaultdict(list)
    for walk in walks:
        loops[walk.function, walk.loop].append(walk)
    for (function, _), own in loops.items():
        wrong = [walk for walk in own if walk.goes_the_long_way]
        if sum(walk.runs for walk in wrong) <= sum(walk.runs for walk in own if walk.would_go_the_long_way):
            continue
        sites = tuple(sorted({walk.place: Site(walk.place, _swap_advice(walk)) for walk in wrong}.values()))
        if wrong[0].can_swap:
            yield Remedy(Cause.STRIDED, function, sites)
        elif orders := _orders(wrong, call):
            yield Remedy(Cause.STRIDED, function, sites, is_proven=False, is_compiled=False, orders=orders)
        elif max(walk.runs for walk in wrong) >= MIN_SHARE_UNMEASURED * busiest:
            yield Remedy(Cause.STRIDED, function, sites, is_proven=False, is_compiled=False, needs_gain=False)


def _swap_advice(walk: Walk) -> Advice:
    why = (
        f"The inner loop moves {abs(walk.step or 0):,} bytes through {walk.array} at each step, and the loop around it "
        f"only {abs(walk.across):,}. So each element comes from another cache line, and no vector can load them."
    )
    lines = f" of lines {walk.outer.line} and {walk.loop.line}" if walk.loop and walk.outer else ""
    if walk.can_swap:
        return Advice(why, f"Swap the loops{lines}.")
    return Advice(why, f"Store {walk.array} with its axes in the other order, or rework the loops{lines} to swap them.")


def _layouts(function: Function, candidates: list[Candidate], walks: Sequence[Walk], call: Call) -> Iterator[Remedy]:
    """Elements that are adjacent need only be known to be. Others need a copy, which is for the caller to make."""
    own = [walk for walk in walks if walk.loop == candidates[0].loop and walk.is_long]
    apart = [walk for walk in own if walk.itemsize not in (walk.step, walk.across) and walk.step]
    if adjacent := [each for each in candidates if each.site.place not in {walk.place for walk in apart}]:
        yield Remedy(Cause.LAYOUT, function, _sites(adjacent))
    gapped = [walk for walk in apart if not walk.goes_the_long_way and _is_gapped(walk, call)]
    sites = _sites([each for each in candidates if each.site.place in {walk.place for walk in gapped}])
    if sites and (orders := _orders(gapped, call)):
        array, step = gapped[0].array, abs(gapped[0].step or 0)
        why = f"The elements of {array} are {step} bytes apart, so each is fetched on its own."
        advice = Advice(why, f"Keep {array} contiguous: np.ascontiguousarray makes such a copy.")
        sites = tuple(Site(site.place, advice) for site in sites)
        yield Remedy(Cause.LAYOUT, function, sites, is_proven=False, is_compiled=False, orders=orders)


def _is_gapped(walk: Walk, call: Call) -> bool:
    return any(not array.flags.forc for _, array in _arguments_under(walk, call))


def _arguments_under(walk: Walk, call: Call) -> Iterator[tuple[int, np.ndarray]]:
    for position, array in enumerate(call.arguments):
        if isinstance(array, np.ndarray) and walk.address in range(*byte_bounds(array)) and walk.step in array.strides:
            yield position, array


def _orders(walks: Sequence[Walk], call: Call) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """For each argument that is only read, its axes from the slowest to the fastest, which is the one walked."""
    orders = {}
    for walk in walks:
        for position, array in _arguments_under(walk, call):
            speeds = [(stride == walk.step, -abs(stride)) for stride in array.strides]
            orders[position] = tuple(sorted(range(array.ndim), key=speeds.__getitem__))
    return tuple((position, order) for position, order in orders.items() if position not in call.written)


def _allocations(counts: Counts, call: Call) -> Iterator[Remedy]:
    lines: dict[tuple[Function, Site], int] = defaultdict(int)
    for each in counts.candidates:
        if each.cause == Cause.ALLOCATION:
            lines[each.function, each.site] = max(lines[each.function, each.site], each.runs)
    if call.allocations * ALLOCATION_SECONDS < MIN_SHARE_OF_TIME * call.seconds:
        return
    busiest = max(lines.values(), default=0)
    for (function, (place, advice)), runs in lines.items():
        if min(runs, call.allocations) >= max(MIN_RUNS, busiest / 10):
            why = f"{advice.why} One call allocates {call.allocations:,} times."
            site = Site(place, advice._replace(why=why))
            yield Remedy(Cause.ALLOCATION, function, (site,), is_proven=False, is_compiled=False, needs_gain=False)


def _threads(counts: Counts, call: Call) -> Iterator[Remedy]:
    """A helper's plain loop is left alone, since its caller may be threaded."""
    if not call.could_use_threads:
        return
    proven = [each for each in counts.candidates if each.cause == Cause.ONE_THREAD and each.runs]
    for function in dict.fromkeys(function for function, _ in counts.pranges):
        sites = tuple(dict.fromkeys(site for owner, site in counts.pranges if owner == function))
        own = [each for each in proven if each.function == function and each.is_likely]
        yield Remedy(Cause.ONE_THREAD, function, _sites(own) or sites, is_proven=bool(own))
    if not counts.pranges and call.seconds >= MIN_THREADED_SECONDS:
        own = [each for each in proven if each.function == call.function]
        if own:
            yield Remedy(Cause.ONE_THREAD, call.function, _sites(own))
