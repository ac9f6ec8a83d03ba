"""What `diagnose` gives: the figures for a program, and the sentences that its two displays share."""

import inspect
import linecache
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from perflab.diagnosis.causes import CHANGES, Function, Place, Remedy
from perflab.diagnosis.machine_code import Loop
from perflab.diagnosis.roof import Roof
from perflab.diagnosis.search import Outcome
from perflab.figures.tables import duration, listed, ratio
from perflab.measure.paired import CONFIDENCE

# From here on, little is left for any rewrite to gain.
NEAR_THE_LIMIT = 0.6


@dataclass(frozen=True)
class Finding:
    """One cause of slowness, at one line.

    Attributes:
        cause: Its kind, such as "reduction".
        line: Its line, counted from the top of `file`.
        function: The name of the function that it is in.
        why: What happens there, in words.
        remedy: The change to make, in words.
        edit: That change as code, where a few lines can show it.
        gain: How many times as fast the remedy made the whole call, or None if it could not be measured.
        interval: The low and the high end of the gain.
        needs: The causes whose remedies were in place, before and after. Most gains are over the function as written.
        other_lines: The further lines that the same remedy changed, whose gain this is too.
        is_in_faster: Whether `faster` has the remedy. If not, it is yours to make, unless it `is_outdone`.
        is_outdone: Whether `faster` could have had the remedy, and gains more with others in its place.
    """

    cause: str
    file: str
    line: int
    function: str
    why: str = field(repr=False)
    remedy: str
    edit: str = field(repr=False)
    gain: float | None
    interval: tuple[float, float] | None = field(repr=False)
    needs: tuple[str, ...] = field(repr=False)
    other_lines: tuple[int, ...] = field(repr=False)
    is_in_faster: bool = field(repr=False)
    is_outdone: bool = field(default=False, repr=False)

    @property
    def verdict(self) -> str:
        """The gain, in words."""
        if self.gain is None or self.interval is None:
            return "Not measured, since it needs your edit."
        words = f"{ratio(self.gain)} times as fast ({' to '.join(map(ratio, self.interval))})"
        if self.other_lines:
            words += f", together with line(s) {', '.join(map(str, self.other_lines))}"
        if self.needs:
            words += f", on top of the remedies for {listed(self.needs)}"
        if self.is_outdone:
            return f"{words}. It is not in faster, whose remedies gain more without it."
        return f"{words}." if self.is_in_faster else f"{words}. It is not in faster: make this change yourself."


class Report:
    """The figures and the sentences of a `Diagnosis`, which documents them."""

    def __init__(
        self,
        functions: Sequence[Function],
        remedies: Sequence[Remedy],
        outcome: Outcome,
        loops: Sequence[Loop],
        roofs: Sequence[Roof],
        notes: Sequence[str],
        faster: Callable[[], Callable[..., Any]],
    ) -> None:
        """The first of the `functions` is the one diagnosed. There is a roof for it, and one for each step."""
        self.name, self.loops, self.seconds = functions[0].name, list(loops), outcome.seconds or 0.0
        self._steps, self._roofs, self._faster, self._home = outcome.steps, roofs, faster, functions[0].start.file
        self.share_of_limit, self.limit = roofs[0].share(self.seconds), roofs[0].limit
        self.flops, self.bytes, self.counted, _ = roofs[0].work
        self.speedup = self._steps[-1].speedup.estimate if self._steps else 1.0
        causes = dict.fromkeys(step.remedy.cause for step in self._steps)
        self.changes = [f"With the remedy for {cause}, {CHANGES[cause]}." for cause in causes if cause in CHANGES]

        # A signature may refuse the copies by which an edit would have been measured.
        unmeasured = [each for each in remedies if not each.needs_gain or (each.orders and each in outcome.faults)]
        found = [each for each in remedies if each in outcome.gains or each in unmeasured]
        findings = [finding for remedy in found for finding in _findings(remedy, outcome)]
        self.findings = sorted(findings, key=lambda finding: -(finding.gain or 0))
        self.notes = [*self._tried([each for each in remedies if each not in found], outcome), *notes]
        if any(roof.limits.busy for roof in roofs):
            self.notes.append("The host was busy, so its limits read too low, and the shares too high.")
        shown = dict.fromkeys([*functions, *(remedy.function for remedy in found)])
        self.sources = {function: lines for function in shown if (lines := _source_of(function))}

    @cached_property
    def faster(self) -> Callable[..., Any]:
        """The function with the remedies that gained and gave its answer, or the function itself if none did."""
        return self._faster()

    def summary(self) -> list[str]:
        """The result, in a few sentences."""
        sentences = [f"{self.name} takes {duration(self.seconds)}{self._share(self._roofs[0], self.seconds)}."]
        if self._steps:
            last, causes = self._steps[-1], dict.fromkeys(str(step.remedy.cause) for step in self._steps)
            sentences.append(
                f"With the remedies for {listed(causes)}, it is {ratio(self.speedup)} times as fast, and takes "
                f"{duration(last.seconds)}{self._share(self._roofs[-1], last.seconds)}."
            )
        if edits := dict.fromkeys(each.cause for each in self.findings if not (each.is_in_faster or each.is_outdone)):
            sentences.append(f"An edit of yours would deal with {listed(edits)}.")
        if not self.findings and self.counted:
            sentences.append(f"There is nothing to gain here{self._why_nothing()}.")
        return sentences

    def steps(self) -> list[list[str]]:
        """The table from before to after, with its headings first. Each row adds a remedy to those above it."""
        rows = [["version", "time", "speed-up", f"{CONFIDENCE:.0%} interval", "of limit"]]
        for (name, seconds, roof), step in zip(self.points(), [None, *self._steps], strict=True):
            estimate, low, high = map(ratio, step.speedup if step else (1, 1, 1))
            share = "" if (part := roof.share(seconds)) is None else _percent(part)
            rows.append([name, duration(seconds), estimate, f"{low} to {high}" if step else "", share])
        return rows

    def points(self) -> list[tuple[str, float, Roof]]:
        """The name, the seconds and the roof of the function as written, and of each step after it."""
        names = [f"+ {step.remedy.cause}, {self.where(step.remedy.sites[0].place)}" for step in self._steps]
        times = [self.seconds, *(step.seconds for step in self._steps)]
        return list(zip(["as written", *names], times, self._roofs, strict=True))

    def where(self, place: Place) -> str:
        return f"line {place.line}" if place.file == self._home else f"line {place.line} of {Path(place.file).name}"

    def method(self) -> list[str]:
        """How the figures were had."""
        roof = self._roofs[0]
        limits = (
            f"On {roof.target.threads} thread(s) of {roof.target.name}, the {roof.dtype} peak was measured at "
            f"{roof.peak / 1e9:.0f} GFLOP/s, and {roof.level} at {roof.bandwidth / 1e9:.0f} GB/s."
        )
        work = f"One call has {self.flops:,} operations and {self.bytes:,} bytes. {self.counted}"
        return [work, limits] if self.counted else [limits]

    def _share(self, roof: Roof, seconds: float) -> str:
        if roof.is_beaten_by(seconds):
            return f", which is less than the limit from {roof.limit} allows for the work counted, so it has no share"
        if (share := roof.share(seconds)) is None:
            return ""
        threads = f" on {roof.target.threads} threads" if roof.target.threads > 1 else ""
        return f", at {_percent(share)} of the limit that {roof.limit} sets{threads}"

    def _why_nothing(self) -> str:
        inner = [loop for loop in self.loops if loop.is_innermost]
        reasons = []
        if (self.share_of_limit or 0) >= NEAR_THE_LIMIT:
            reasons.append("it runs near the limit")
        if inner and all(loop.lanes > 1 and not loop.reason for loop in inner):
            reasons.append("each inner loop is vectorised")
        if reasons:
            return f": {', '.join(reasons)}, and no remedy was measured to gain"
        scalar = [
            f"the loop of {self.where(Place(each.file, each.line))} is scalar" for each in inner if each.lanes == 1
        ]
        return " by the remedies that perflab knows" + "".join(f", though {each}" for each in scalar[:1])

    def _tried(self, remedies: Sequence[Remedy], outcome: Outcome) -> Iterator[str]:
        def named(remedy: Remedy) -> str:
            return f"{remedy.cause} ({self.where(remedy.sites[0].place)})"

        if idle := [named(remedy) for remedy in remedies if remedy not in outcome.faults]:
            yield f"Tried, with no clear gain: {', '.join(idle)}."
        for remedy in (remedy for remedy in remedies if remedy in outcome.faults):
            yield f"The remedy for {named(remedy)} was set aside, because {outcome.faults[remedy]}."


def _findings(remedy: Remedy, outcome: Outcome) -> Iterator[Finding]:
    gain, is_in_faster = outcome.gains.get(remedy), any(step.remedy == remedy for step in outcome.steps)
    gains_less = bool(gain and not gain.needs and outcome.steps and gain.speedup.low < outcome.steps[-1].speedup.low)
    for place, advice in remedy.sites:
        yield Finding(
            str(remedy.cause),
            *place,
            remedy.function.name,
            *advice,
            gain=gain.speedup.estimate if gain else None,
            interval=(gain.speedup.low, gain.speedup.high) if gain else None,
            needs=tuple(sorted({str(other.cause) for other in gain.needs})) if gain else (),
            other_lines=tuple(site.place.line for site in remedy.sites if site.place != place),
            is_in_faster=is_in_faster,
            is_outdone=remedy.is_proven and gains_less and not is_in_faster,
        )


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%" if share >= 1e-4 else "under 0.01%"


def _source_of(function: Function) -> list[str]:
    """Its lines. Code from `exec` has none, and its file may have changed since it was loaded."""
    lines = linecache.getlines(function.start.file)[function.start.line - 1 :]
    try:
        block = inspect.getblock(lines)
    except Exception:
        return []
    is_its_own = any(f"def {function.name}" in line or "lambda" in line for line in block)
    return [line.rstrip() for line in block] if is_its_own else []
