"""Spends a tuning's time: first on the awkward sizes, and then on sizes scattered over the ranges."""

import contextlib
import pickle
import time
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

from perflab.core.errors import InputError
from perflab.measure.cluster import on_cluster
from perflab.measure.journal import Journal
from perflab.tuning.findings import Findings
from perflab.tuning.sizes import Point, Sizes, spelled
from perflab.tuning.subjects import Layers, Subject
from perflab.tuning.trials import Pace, Runner, pickled

# More would make the model slow to fit and to ask, and hardly better.
MAX_SIZES = 700
# Where there are few sizes, each is tried so many times.
PASSES = 4
# The share of the budget that is kept for the fit.
FIT_SHARE = 0.06
# The awkward sizes are what catches wrong answers, so they may overrun a short budget by this much.
GRACE_SECONDS = 4.0
# A size is costly if it would take more than this share of the budget. Scattered ones get a quarter at most.
COSTLY_SHARE = 0.02
SIZES_PER_JOB = 12
# On a cluster's worker: the runner of each tuning, which outlives a job so that nothing compiles twice.
_runners: dict[str, Runner] = {}


class Search:
    def __init__(
        self, findings: Findings, seconds: float, lost: Callable[[], float] = lambda: 0.0, passes: int = PASSES
    ) -> None:
        self.findings = findings
        self.seconds = seconds
        self.lost = lost
        self.passes = passes
        self.start = time.monotonic()

    @property
    def spent(self) -> float:
        """Compiling and hanging count, but may take only half of the budget."""
        return time.monotonic() - self.start - max(self.lost() - self.seconds / 2, 0)

    def points(self) -> Iterator[Point]:
        """Those that there is time for. Costly awkward sizes wait a while, or they could leave none for the rest."""
        end, awkward = self.seconds * (1 - FIT_SHARE), self.findings.sizes.awkward()
        put_off, costly = [], 0.0
        for point in self._not_done():
            cost = self.findings.likely_seconds(point)
            is_costly = cost > COSTLY_SHARE * self.seconds
            if point in awkward:
                awkward.remove(point)
                if is_costly:
                    put_off.append(point)
                else:
                    yield from self._affordable([point])
                continue
            if self.spent > self.seconds / 3:
                yield from self._affordable(put_off)
                put_off = []
            if self.spent > end:
                break
            if self.spent + cost < end and not (is_costly and costly + cost > self.spent / 4):
                if is_costly:
                    costly += cost
                yield point
        yield from self._affordable(put_off)

    def _affordable(self, awkward: Iterable[Point]) -> Iterator[Point]:
        for point in awkward:
            finish = self.spent + self.findings.likely_seconds(point)
            if not self.findings.trials or finish < self.seconds + GRACE_SECONDS:
                yield point

    def _not_done(self) -> Iterator[Point]:
        """By an earlier run that was stopped."""
        done = Counter(spelled(trial.point) for trial in self.findings.trials)
        for point in _agenda(self.findings.sizes, self.passes):
            done[spelled(point)] -= 1
            if done[spelled(point)] < 0:
                yield point


def _agenda(sizes: Sizes, passes: int) -> list[Point]:
    scattered = sizes.scattered()
    points: dict[str, Point] = {}
    for point in chain(sizes.awkward(), islice(scattered, 16), sizes.ladders(), scattered):
        points.setdefault(spelled(point), point)
        if len(points) >= min(MAX_SIZES, sizes.count):
            break
    return list(points.values()) * min(MAX_SIZES // len(points), passes)


def search_here(subject: Subject, pace: Pace, findings: Findings) -> Generator[float, None, None]:
    """Yields the seconds spent, after each size."""
    with contextlib.closing(Runner(subject, pace)) as runner:
        # A layer's one trial takes all its share of the time.
        search = Search(findings, pace.budget or 0, lambda: runner.lost, 1 if isinstance(subject, Layers) else PASSES)
        for point in search.points():
            runner.run(point, findings)
            yield search.spent


class _Job(NamedTuple):
    name: str
    points: list[Point]
    known: list[Mapping[str, Any]]
    seconds: float


def search_on_cluster(client: Any, subject: Subject, pace: Pace, findings: Findings) -> Generator[float, None, None]:
    if isinstance(subject, Layers):
        raise InputError(
            f"client is for an operation of yours: the tiles of {subject.name} are tuned where they will run"
        )
    try:
        content, token = pickled(subject), uuid.uuid4().hex
    except Exception as error:
        raise InputError(f"{subject.name} cannot be sent to the cluster: {error}") from error
    lost = 0.0
    search = Search(findings, pace.budget or 0, lambda: lost)

    def jobs() -> Iterator[_Job]:
        points, batch, cost = search.points(), [], 0.0
        for point in chain(points, [{}]):
            if point:
                batch.append(point)
                cost += findings.likely_seconds(point)
            # Early jobs are short, since what they find decides which larger sizes are safe to try.
            is_full = len(batch) > min(len(findings.trials) // 4, SIZES_PER_JOB) or cost > search.seconds / 50
            if batch and (is_full or not point):
                yield _Job(spelled(batch[0]), batch, findings.in_brief(), search.seconds - search.spent + GRACE_SECONDS)
                batch, cost = [], 0.0

    try:
        for entries, lost_there in on_cluster(client, jobs(), _run_job, token, content, pace):
            lost = max(lost, lost_there)
            for entry in entries:
                findings.add(entry)
            yield search.spent
    finally:
        client.run(_close_runner, token, on_error="ignore")


def _run_job(job: _Job, token: str, content: bytes, pace: Pace) -> tuple[list[Mapping[str, Any]], float]:
    if token not in _runners:
        _runners[token] = Runner(pickle.loads(content), pace)
    runner = _runners[token]
    findings = Findings(runner.subject.sizes, Journal(), job.known)
    deadline = time.monotonic() + job.seconds - runner.lost
    for point in job.points:
        if point is job.points[0] or time.monotonic() - runner.lost < deadline:
            runner.run(point, findings)
    return findings.journal.notes, runner.lost


def _close_runner(token: str) -> None:
    if runner := _runners.pop(token, None):
        runner.close()
