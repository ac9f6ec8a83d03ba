"""Decides whether kernels spill more, or have lost occupancy, since a recorded sweep. It needs no GPU."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perflab.core.errors import InputError
from perflab.cudalab.records import BoundRecord, is_sweep, read_bound_records
from perflab.measure import comparison
from perflab.measure.comparison import Comparison, markdown_text

# GitHub takes a job summary of up to 1 MiB, and a library's names are long.
MAX_LISTED = 200
_FIGURES = {
    "registers": "registers",
    "spill_bytes": "spills B",
    "stack_bytes": "stack B",
    "shared_bytes": "shared B",
    "occupancy": "occupancy",
}
_COLUMNS = ["kernel", "arch", "bound", *(f"{side}_{name}" for name in _FIGURES for side in ("old", "new")), "verdict"]
_WORSE = "spills more", "more stack", "loses occupancy"

# By kernel and architecture, and then by bound.
_Index = dict[tuple[str, str], dict[str, BoundRecord]]


@dataclass(frozen=True, eq=False)
class SweepComparison(Comparison):
    """`table` has a row for each kernel, architecture and bound that both sweeps have: the regressions first."""

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def markdown(self) -> str:
        lines = [f"### perflab bounds: {self.verdict}", "", *(markdown_text(note) + "\n" for note in self.notes)]
        changed = self.table[self.table.verdict != "unchanged"].to_dict("records")
        if changed:
            lines += [f"| kernel | arch | bound | {' | '.join(_FIGURES.values())} | verdict |"]
            lines += [f"|---|---|---|{'--:|' * len(_FIGURES)}---|", *_at_most(list(map(_table_line, changed))), ""]
        for heading, kernels in (("New kernels", self.added), ("Kernels that are gone", self.removed)):
            lines += (
                [f"{heading}:", "", *_at_most([f"- {markdown_text(name)}" for name in kernels]), ""] if kernels else []
            )
        return "\n".join(lines)

    _repr_markdown_ = markdown


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], threshold: float | None = None) -> Comparison:
    """Compare the last run in each of two results files, or two recorded launch-bounds sweeps.

    `threshold` is the least slowdown that counts: by default that of the gate which wrote the files, or else 0.1.
    A sweep's figures have no noise, so any change in them counts.
    """
    sweeps = [path for path in (old, new) if os.path.exists(path) and is_sweep(Path(path))]
    if len(sweeps) == 1 and os.path.exists(old) and os.path.exists(new):
        raise InputError(f"{sweeps[0]} is a launch-bounds sweep, and the other file is not")
    if sweeps:
        return compare_sweeps(read_bound_records(Path(old)), read_bound_records(Path(new)))
    return comparison.compare(old, new, threshold)


def compare_sweeps(old: Sequence[BoundRecord], new: Sequence[BoundRecord]) -> SweepComparison:
    import pandas as pd

    # A file may be renamed or a define changed, so these name a kernel only where a sweep has several.
    telling = [
        name for name in ("source", "defines") if any(len({getattr(r, name) for r in s}) > 1 for s in (old, new))
    ]
    before, after = _indexed(old, telling), _indexed(new, telling)
    rows, pairs, unmatched = [], [], []
    for key in (key for key in after if key in before):
        shared = [(before[key][bound], record) for bound, record in after[key].items() if bound in before[key]]
        unmatched += [key] * (not shared)
        pairs += shared
        for a, b in shared:
            bound = b.label if a.label == b.label else f"{a.label} → {b.label}"
            figures = (getattr(record, name) for name in _FIGURES for record in (a, b))
            rows.append((*key, bound, *figures, _verdict(a, b)))
    worse = [row for row in rows if any(word in row[-1] for word in _WORSE)]
    rows.sort(key=lambda row: not any(word in row[-1] for word in _WORSE))

    changed = sum(row[-1] != "unchanged" for row in rows)
    notes = [f"{len(rows)} row(s) of {len({row[0] for row in rows})} kernel(s): {changed} changed, {len(worse)} worse."]
    notes = notes if rows else ["The sweeps have no kernel in common with the same architecture, defines and bound."]
    notes += _differences(pairs)
    if unmatched:
        notes.append(f"Not compared, for want of a bound in common: {', '.join(_named(unmatched)[:MAX_LISTED])}.")
    verdict: Any = "regression" if worse else "no regression" if rows else "could not compare"
    added, removed = (
        _named(key for key in one if key not in other) for one, other in ((after, before), (before, after))
    )
    table = pd.DataFrame(rows, columns=_COLUMNS)
    return SweepComparison(verdict, tuple(notes), 0.0, table, added=added, removed=removed)


def _indexed(records: Sequence[BoundRecord], telling: Sequence[str]) -> _Index:
    """Of copies of one kernel in a library, the worst stands for all."""
    index: _Index = {}
    for record in records:
        name = (
            f"{record.source}: " * ("source" in telling) + record.kernel + f" {record.defines}" * ("defines" in telling)
        )
        bounds = index.setdefault((name.strip(), record.arch), {})
        bound = "as written" if record.as_written else record.label
        rivals = record, bounds.get(bound, record)
        bounds[bound] = max(rivals, key=lambda r: (r.spill_bytes or 0, -r.occupancy, r.stack_bytes, r.registers))
    return index


def _verdict(old: BoundRecord, new: BoundRecord) -> str:
    """Where a binary does not tell its spills, the stack that holds them stands in."""
    if old.spill_bytes is None or new.spill_bytes is None:
        growth, words = new.stack_bytes - old.stack_bytes, ("more stack", "less stack")
    else:
        growth, words = new.spill_bytes - old.spill_bytes, ("spills more", "spills less")
    changes = [words[growth < 0]] * bool(growth)
    changes += ["loses occupancy" if new.occupancy < old.occupancy else "gains occupancy"] * (
        old.occupancy != new.occupancy
    )
    is_same = old.label == new.label and all(getattr(old, name) == getattr(new, name) for name in _FIGURES)
    return ", ".join(changes) or ("unchanged" if is_same else "changed")


def _differences(pairs: Sequence[tuple[BoundRecord, BoundRecord]]) -> list[str]:
    """In how the two were made. Each can move the figures with no change to the source."""
    settings: dict[str, Callable[[BoundRecord], object]] = {
        "Another compiler": lambda record: record.compiler,
        "Other defines": lambda record: record.defines or "none",
        "Other options": lambda record: record.options or "none",
        "Another block size": lambda record: record.block_size or "not stated",
        "Other dynamic shared memory": lambda record: f"{record.dynamic_shared_bytes} bytes",
    }
    return [
        f"{what}: {was} then, {now} now. That alone can change the figures."
        for what, setting in settings.items()
        for was, now in dict.fromkeys((setting(a), setting(b)) for a, b in pairs)
        if was != now
    ]


def _named(keys: Iterable[tuple[str, str]]) -> tuple[str, ...]:
    architectures: dict[str, list[str]] = {}
    for name, architecture in keys:
        architectures.setdefault(name, []).append(architecture)
    return tuple(f"{name} ({', '.join(own)})" for name, own in architectures.items())


def _table_line(row: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        is_missing = value is None or value != value
        return "unknown" if is_missing else f"{value:.0%}" if name == "occupancy" else f"{value:.0f}"

    figures = [" → ".join(dict.fromkeys(shown(n, row[f"{side}_{n}"]) for side in ("old", "new"))) for n in _FIGURES]
    return f"| {' | '.join([markdown_text(row['kernel']), row['arch'], row['bound'], *figures, row['verdict']])} |"


def _at_most(lines: list[str]) -> list[str]:
    return lines[:MAX_LISTED] + ["", f"And {len(lines) - MAX_LISTED} more."] * (len(lines) > MAX_LISTED)
