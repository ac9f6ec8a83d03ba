"""Decides whether a new run is slower than an old one, without crying wolf.

A layer regresses only if its chosen kernel took longer, its time relative to the control grew by more than the
threshold, and the interval of that change excludes zero. The same holds for all layers together.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal

import numpy as np

from perflab.backends.cpu.traffic import missed_share
from perflab.core.errors import InputError
from perflab.measure.records import Measurement, latest_run, read_measurements, why_unfinished

if TYPE_CHECKING:
    import pandas as pd

ALL_LAYERS = "(all layers)"
# The chance of any false alarm in a comparison, shared among its rows.
FALSE_ALARM_RATE = 0.05
# An underscore inside a word is no markup.
_MARKUP = re.compile(r"[<>&|\[\]`*\\!~$^#@]|(?<![^\W_])_|_(?![^\W_])|(?<=\S):(?=\S)|(?<=www)\.")
_COLUMNS = "layer threads old_kernel new_kernel old_seconds new_seconds host_drift change low high verdict"


@dataclass(frozen=True, eq=False)
class Comparison:
    """In `table`, `change`, `low` and `high` are net of `host_drift`, and relative: 0.25 is 25% slower."""

    verdict: Literal["no regression", "regression", "could not compare"]
    notes: tuple[str, ...]
    threshold: float
    table: pd.DataFrame

    def markdown(self) -> str:
        lines = [f"### perflab: {self.verdict}", "", *(_escaped(note) + "\n" for note in self.notes)]
        if len(self.table):
            lines += [
                "| layer | kernel | old µs | new µs | host drift | change | interval | verdict |",
                "|---|---|--:|--:|--:|--:|--:|---|",
            ]
        for row in self.table.itertuples():
            kernel = row.new_kernel if row.old_kernel == row.new_kernel else f"{row.old_kernel} → {row.new_kernel}"
            lines.append(
                f"| {_escaped(row.layer)} | {_escaped(kernel)} | "
                f"{row.old_seconds * 1e6:,.1f} | {row.new_seconds * 1e6:,.1f} | "
                f"{row.host_drift:+.0%} | {row.change:+.0%} | {row.low:+.0%} to {row.high:+.0%} | {row.verdict} |"
            )
        return "\n".join(lines) + "\n"

    _repr_markdown_ = markdown


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], threshold: float = 0.1) -> Comparison:
    """Compare the last run in each of two results files. `threshold` is the least slowdown that counts."""
    if isinstance(threshold, bool) or not isinstance(threshold, int | float) or not 0 <= threshold < math.inf:
        raise InputError(f"threshold must be a share, such as 0.1 for 10%, got {threshold!r}")
    runs = [latest_run(read_measurements(Path(path))) for path in (old, new)]
    for side, path, run in zip(("old", "new"), (old, new), runs, strict=True):
        if reason := why_unfinished(Path(path), run):
            return _no_comparison(f"The {side} file is not whole: {reason}.", threshold)
    return compare_measurements(*runs, threshold=threshold)


def _no_comparison(reason: str, threshold: float) -> Comparison:
    import pandas as pd

    return Comparison("could not compare", (reason,), threshold, pd.DataFrame(columns=_COLUMNS.split()))


def compare_measurements(old: Sequence[Measurement], new: Sequence[Measurement], *, threshold: float) -> Comparison:
    import pandas as pd

    before, after = ({_key(m): m for m in run if m.chosen} for run in (old, new))
    pairs = [(before[key], after[key]) for key in after if key in before]
    if not pairs:
        return _no_comparison(_why_not(old, new), threshold)

    # All of these are logarithms of ratios.
    measured = np.log([_typical(b) / _typical(a) for a, b in pairs])
    drift = np.array([_fast_mean(np.log(b.control)) - _fast_mean(np.log(a.control)) for a, b in pairs])
    changes = measured - drift
    # Separate processes differ by more than their rounds show. How much shows in the scatter among the layers.
    errors = np.array([math.hypot(_noise(a), _noise(b), _spread(changes), _exposure(a)) for a, b in pairs])
    z = NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / (len(pairs) + 1))

    def judged(measured: float, drift: float, error: float) -> tuple[object, ...]:
        change = measured - drift
        clear = abs(change) > max(math.log1p(threshold), z * error) and change * measured > 0
        verdict = ("slower" if change > 0 else "faster") if clear else "no clear change"
        return (*np.expm1([drift, change, change - z * error, change + z * error]), verdict)

    rows = [
        (b.layer, b.threads, a.contender, b.contender, _typical(a), _typical(b), *judged(*figures))
        for (a, b), *figures in zip(pairs, measured, drift, errors, strict=True)
    ]
    if len(pairs) > 1:
        totals = [sum(m.count * _typical(m) for m in run) for run in zip(*pairs, strict=True)]
        overall = judged(measured.mean(), drift.mean(), math.hypot(*errors) / len(pairs))
        rows.append((ALL_LAYERS, pairs[0][1].threads, "", "", *totals, *overall))
    table = pd.DataFrame(rows, columns=_COLUMNS.split())
    notes = [f"{len(pairs)} layer(s) compared, with a threshold of {threshold:.0%}."]
    notes += [
        f"The host was busy during the {side} run."
        for side, run in (("old", old), ("new", new))
        if any(m.busy for m in run)
    ]
    if unmatched := sorted(
        {m.layer for run, other in ((before, after), (after, before)) for key, m in run.items() if key not in other}
    ):
        notes.append(f"Not in both runs on the same kind of machine: {', '.join(unmatched)}.")
    return Comparison(
        "regression" if (table.verdict == "slower").any() else "no regression", tuple(notes), threshold, table
    )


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
    return _spread(np.log([min(samples) for samples in m.rounds]) - np.log(m.control)) / math.sqrt(4)


def _exposure(m: Measurement) -> float:
    """Other tenants can push arrays out of the shared cache, which the control does not feel.

    This is half of what reading them all from main memory would add, for arrays too large for the cores' own caches.
    """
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


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", "".join(c if c.isprintable() else " " for c in text))
