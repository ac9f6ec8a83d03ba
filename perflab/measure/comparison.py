"""Decides whether a new run is slower than an old one, without crying wolf.

A layer regresses only if its chosen kernel took longer, its time relative to the control grew by more than the
threshold, and the interval of that change excludes zero. The same holds for all layers together. The two sides of a
gate were timed in turns, so they need no control, and are compared round by round.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from perflab.backends.cpu.traffic import missed_share
from perflab.core.errors import InputError
from perflab.measure.paired import paired_change
from perflab.measure.records import Measurement, latest_run, read_measurements, why_unfinished

if TYPE_CHECKING:
    import pandas as pd

ALL_LAYERS = "(all layers)"
DEFAULT_THRESHOLD = 0.1
# The label under which a gate names the benchmarks that only its new tree can run.
ONLY_NEW = "only_new"
# The chance of any false alarm in a comparison, shared among its rows.
FALSE_ALARM_RATE = 0.05
# An underscore inside a word is no markup.
_MARKUP = re.compile(r"[<>&|\[\]`*\\!~$^#@]|(?<![^\W_])_|_(?![^\W_])|(?<=\S):(?=\S)|(?<=www)\.")
_COLUMNS = "layer threads old_kernel new_kernel old_seconds new_seconds host_drift change low high verdict"
Pair = tuple[Measurement, Measurement]


@dataclass(frozen=True, eq=False)
class Comparison:
    """In `table`, `change`, `low` and `high` are net of `host_drift`, and relative: 0.25 is 25% slower.

    `unchosen` has the same columns, for kernels that slowed but that no caller gets. They do not sway the verdict.
    """

    verdict: Literal["no regression", "regression", "could not compare"]
    notes: tuple[str, ...]
    threshold: float
    table: pd.DataFrame
    unchosen: pd.DataFrame = field(default_factory=lambda: _table([]))
    paired: bool = False

    def markdown(self) -> str:
        lines = [f"### perflab: {self.verdict}", "", *(markdown_text(note) + "\n" for note in self.notes)]
        lines += self._lines(self.table)
        if len(self.unchosen):
            lines += ["", "Slower, but not chosen:", "", *self._lines(self.unchosen)]
        return "\n".join(lines) + "\n"

    _repr_markdown_ = markdown

    def _lines(self, table: pd.DataFrame) -> list[str]:
        first = "benchmark" if self.paired else "layer"
        rows = [[first, "kernel", "old µs", "new µs", "host drift", "change", "interval", "verdict"]]
        rows.append(["---", "---", "--:", "--:", "--:", "--:", "--:", "---"])
        for row in table.itertuples():
            kernel = row.new_kernel if row.old_kernel == row.new_kernel else f"{row.old_kernel} → {row.new_kernel}"
            times = (
                f"{seconds * 1e6:,.{1 if seconds > 1e-5 else 3}f}" for seconds in (row.old_seconds, row.new_seconds)
            )
            changes = f"{row.host_drift:+z.0%}", f"{row.change:+z.0%}", f"{row.low:+z.0%} to {row.high:+z.0%}"
            rows.append([markdown_text(row.layer), markdown_text(kernel), *times, *changes, row.verdict])
        shown = [place for place, name in enumerate(rows[0]) if not (self.paired and name in ("kernel", "host drift"))]
        return [f"| {' | '.join(row[place] for place in shown)} |" for row in rows] if len(table) else []


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], threshold: float | None = None) -> Comparison:
    """Compare the last run in each of two results files. `threshold` is the least slowdown that counts."""
    if threshold is not None:
        check_threshold(threshold)
    runs = [latest_run(read_measurements(Path(path))) for path in (old, new)]
    for side, path, run in zip(("old", "new"), (old, new), runs, strict=True):
        if reason := why_unfinished(Path(path), run):
            return no_comparison(threshold, f"The {side} file is not whole: {reason}.")
    return compare_measurements(*runs, threshold=threshold)


def check_threshold(threshold: object) -> None:
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
        raise InputError(f"threshold must be a share, such as 0.1 for 10%, got {threshold!r}")


def no_comparison(threshold: float | None, *reasons: str) -> Comparison:
    return Comparison("could not compare", reasons, _first_given(threshold), _table([]))


def _first_given(*thresholds: float | None) -> float:
    return next((threshold for threshold in thresholds if threshold is not None), DEFAULT_THRESHOLD)


def compare_measurements(
    old: Sequence[Measurement], new: Sequence[Measurement], *, threshold: float | None = None
) -> Comparison:
    """With no `threshold`, the two sides of a gate are judged by the one that it ran with."""
    before, after = ({_key(m): m for m in run if m.chosen} for run in (old, new))
    pairs = [(before[key], after[key]) for key in after if key in before]
    if not pairs:
        return no_comparison(threshold, _why_not(old, new))
    if all(a.restarts and (a.run, a.restarts) == (b.run, b.restarts) for a, b in pairs):
        return _in_turns(pairs, threshold)
    threshold = _first_given(threshold, _gates_threshold(new[0]))

    # Separate processes differ by more than their rounds show. How much shows in the scatter among the layers.
    scatter = _spread(np.array([measured - drift for measured, drift, _ in (_figures(*pair, 0) for pair in pairs)]))
    figures = [_figures(*pair, scatter) for pair in pairs]
    rows = [_row(*pair, *_judged(*each, threshold, len(pairs) + 1)) for pair, each in zip(pairs, figures, strict=True)]
    if len(pairs) > 1:
        totals = [sum(m.count * _typical(m) for m in run) for run in zip(*pairs, strict=True)]
        measured, drift, errors = np.transpose(figures)
        overall = _judged(measured.mean(), drift.mean(), math.hypot(*errors) / len(pairs), threshold, len(pairs) + 1)
        rows.append((ALL_LAYERS, pairs[0][1].threads, "", "", *totals, *overall))
    table, unchosen = _table(rows), _slower_unchosen(old, new, scatter, threshold)

    notes = [f"{len(pairs)} layer(s) compared, with a threshold of {_percent(threshold)}."]
    notes += [
        f"The host was busy during the {side} run."
        for side, run in (("old", old), ("new", new))
        if any(m.busy for m in run)
    ]
    if unmatched := sorted(
        {m.layer for run, other in ((before, after), (after, before)) for key, m in run.items() if key not in other}
    ):
        notes.append(f"Not in both runs on the same kind of machine: {', '.join(unmatched)}.")
    if len(unchosen):
        notes.append(f"Kernels that slowed where they are not chosen: {', '.join(unchosen.new_kernel.unique())}.")
    is_slower = (table.verdict == "slower").any()
    return Comparison("regression" if is_slower else "no regression", tuple(notes), threshold, table, unchosen)


def _in_turns(pairs: Sequence[Pair], asked: float | None) -> Comparison:
    recorded = _gates_threshold(pairs[0][1])
    threshold = _first_given(asked, recorded)
    changes = [paired_change(a.rounds, b.rounds, a.restarts or [], len(pairs)) for a, b in pairs]
    table = _table(
        [_row(*pair, 0.0, *each, each.verdict(threshold)) for pair, each in zip(pairs, changes, strict=True)]
    )
    restarts, doubts = max(len(set(m.restarts or ())) for m, _ in pairs), list(pairs[0][1].failures or ())
    if noisy := list(table[table.verdict == "too noisy"].layer):
        doubts.append(f"Too noisy to decide: {', '.join(noisy)}. Allow more seconds, or use a quieter machine.")
    timed = f"{len(pairs)} benchmark(s) timed in {restarts} pairs of processes"
    notes = [f"{timed}, with a threshold of {_percent(threshold)}.", *doubts]
    notes += unjudged_notes(pairs[0][1].labels or {})
    if recorded is None and asked is None:
        notes.append("These files do not record the gate's own threshold. If it had another, give that one.")
    elif recorded is not None and recorded != threshold:
        notes.append(f"The gate itself had a threshold of {_percent(recorded)}, so its verdict may differ.")
    comparison = Comparison(
        "could not compare" if doubts else "no regression", tuple(notes), threshold, table, paired=True
    )
    return replace(comparison, verdict="regression") if (table.verdict == "slower").any() else comparison


def unjudged_notes(labels: Mapping[str, Any]) -> list[str]:
    """From a gate's labels. A benchmark with nothing to be compared with does not sway the verdict."""
    return [f"Only in the new tree, and so not judged: {labels[ONLY_NEW]}."] if ONLY_NEW in labels else []


def _gates_threshold(m: Measurement) -> float | None:
    """None unless a gate recorded one. Any other run's labels are its user's own."""
    threshold = m.labels.get("threshold") if m.side and m.labels else None
    if threshold is not None:
        check_threshold(threshold)
    return threshold


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _slower_unchosen(
    old: Sequence[Measurement], new: Sequence[Measurement], scatter: float, threshold: float
) -> pd.DataFrame:
    """A kernel that slows may lose its place in the plan by doing so, and then no chosen kernel need show it."""
    before = {(_key(m), m.contender): m for m in old if not m.peer}
    pairs = [(a, b) for b in new if (a := before.get((_key(b), b.contender))) and not b.chosen]
    table = _table([_row(*pair, *_judged(*_figures(*pair, scatter), threshold, len(pairs))) for pair in pairs])
    return table[table.verdict == "slower"].reset_index(drop=True)


def _figures(old: Measurement, new: Measurement, scatter: float) -> tuple[float, float, float]:
    """The change as measured, the host's drift, and the standard error. All are logarithms of ratios."""
    drift = _fast_mean(np.log(new.control)) - _fast_mean(np.log(old.control)) if old.control and new.control else 0
    error = math.hypot(_noise(old), _noise(new), scatter, _exposure(old))
    return math.log(_typical(new) / _typical(old)), float(drift), error


def _judged(measured: float, drift: float, error: float, threshold: float, rows: int) -> tuple[object, ...]:
    change, reach = measured - drift, error * NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / rows)
    clear = abs(change) > max(math.log1p(threshold), reach) and change * measured > 0
    verdict = ("slower" if change > 0 else "faster") if clear else "no clear change"
    return (*np.expm1([drift, change, change - reach, change + reach]), verdict)


def _row(old: Measurement, new: Measurement, *judgement: object) -> tuple[object, ...]:
    return new.layer, new.threads, old.contender, new.contender, _typical(old), _typical(new), *judgement


def _table(rows: Sequence[tuple[object, ...]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=_COLUMNS.split())


def _key(m: Measurement) -> tuple[object, ...]:
    return json.dumps(m.machine, sort_keys=True), m.threads, m.layer, m.problem


def _fast_mean(values: np.ndarray) -> np.ndarray:
    """Of the fastest quarter of the rounds, along the last axis. Noise only adds time."""
    return np.sort(values)[..., : math.ceil(values.shape[-1] / 4)].mean(axis=-1)


def _typical(m: Measurement) -> float:
    return float(np.exp(_fast_mean(np.log([min(samples) for samples in m.rounds]))))


def _spread(values: np.ndarray) -> float:
    """A standard deviation that a few outliers do not move."""
    return float(1.4826 * np.median(np.abs(values - np.median(values))))


def _noise(m: Measurement) -> float:
    """Slow spells outlast rounds, so a run counts as four independent looks however many rounds it has."""
    return _spread(np.log([min(samples) for samples in m.rounds]) - np.log(m.control or 1)) / math.sqrt(4)


def _exposure(m: Measurement) -> float:
    """Other tenants can push arrays out of the shared cache, which the control does not feel.

    This is half of what reading them all from main memory would add, for arrays too large for the cores' own caches.
    """
    if not (m.limits and m.least_bytes):
        return 0.0
    beyond = missed_share(m.least_bytes / m.threads, m.machine["l2_bytes"])
    return 0.5 * beyond * m.least_bytes / m.limits["memory_bandwidth"] / _typical(m)


def _why_not(old: Sequence[Measurement], new: Sequence[Measurement]) -> str:
    if not old or not new:
        return f"The {'new' if old else 'old'} file has no measurements."
    for what, describe in (
        ("machines", lambda m: json.dumps(m.machine, sort_keys=True)),
        ("thread counts", lambda m: str(m.threads)),
    ):
        before, after = (set(map(describe, run)) for run in (old, new))
        if not before & after:
            return f"The runs are from different {what}: {', '.join(sorted(before))} and {', '.join(sorted(after))}."
    return "The runs have no layer in common with the same name, shapes, type and layout."


def markdown_text(text: str) -> str:
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", "".join(c if c.isprintable() else " " for c in text))
