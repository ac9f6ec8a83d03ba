"""The bounds gate: matches a sweep's kernels with those of a recorded one, and sums up what changed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perflab.core.errors import InputError
from perflab.cudalab.advice import why_no_launch
from perflab.cudalab.changes import AS_WRITTEN, CANNOT_LAUNCH, FIGURES, Change, changes, findings_compare
from perflab.cudalab.records import COUNTS_CALLEES, BoundRecord, is_sweep, read_bound_records
from perflab.measure import comparison
from perflab.measure.comparison import Comparison, markdown_text

# GitHub takes a job summary of up to 1 MiB, and a library's names are long.
MAX_LISTED = 200
_HEADINGS = "registers | spills B | stack B | shared B | occupancy"
_COLUMNS = ["kernel", "arch", "bound", *(f"{side}_{name}" for name in FIGURES for side in ("old", "new")), "verdict"]

# A kernel's name, and its architecture.
_Key = tuple[str, str]
# Each kernel's rows, by their bounds.
_Index = dict[_Key, dict[str, BoundRecord]]


@dataclass(frozen=True, eq=False)
class SweepComparison(Comparison):
    """`table` has a row for each kernel, architecture and bound that both sweeps have, and for any other that fails.

    The regressions come first.
    """

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def markdown(self) -> str:
        lines = [f"### perflab bounds: {self.verdict}", "", *(markdown_text(note) + "\n" for note in self.notes)]
        changed = self.table[self.table.verdict != "unchanged"].to_dict("records")
        if changed:
            lines += [f"| kernel | arch | bound | {_HEADINGS} | verdict |"]
            lines += [f"|---|---|---|{'--:|' * len(FIGURES)}---|", *_at_most(list(map(_table_line, changed))), ""]
        for heading, kernels in (("New kernels", self.added), ("Kernels that are gone", self.removed)):
            lines += (
                [f"{heading}:", "", *_at_most([f"- {markdown_text(name)}" for name in kernels]), ""] if kernels else []
            )
        return "\n".join(lines)

    _repr_markdown_ = markdown


def compare(old: str | os.PathLike[str], new: str | os.PathLike[str], threshold: float | None = None) -> Comparison:
    """Say whether a recorded run, or a recorded launch-bounds sweep, is worse than an earlier one.

    Two runs must both have finished, be from one kind of machine and thread count, and have a layer in common. Each
    layer is a row, for the kernel that each run chose, and one more row is their geometric mean. A kernel that slowed
    where it is not chosen is in `.unchosen`, and does not sway the verdict. The notes say if the host was busy.

    1. A run's time is the mean of the fastest quarter of its rounds, because noise only adds time.
    2. The change is net of the host's drift, which some fixed arithmetic shows after every round.
    3. Its interval combines the noise among the rounds, the scatter among the layers, and an allowance for arrays that
       other tenants can push out of the shared cache. It is widened for the number of rows (Bonferroni, 5% in all).
    4. A row is a regression if it took longer, its change is above the threshold, and its interval is above zero.

    Two sweeps' rows are matched by kernel, configuration, architecture and bound. The kernel as written matches itself
    whatever bound it declares. A new configuration is compared with the most similar one that is gone, since an edit
    renames it. A new instance of a template is a new kernel, and one that only moved to another file is not. Whether a
    kernel can launch, and whether a new one spills, are judged as it is written, or else on the bounds given. Where
    spills are unknown, the stack stands in. Kernels that came or went are in `.added` and `.removed`. Another compiler
    version, options, arguments, defines or block size is stated, and does not alone make a regression.

    Args:
        old: A results file, whose last run is taken; a gate's old.jsonl; or a sweep from `launch_bounds`.
        new: A later file of the same kind.
        threshold: The least slowdown that counts: by default that of the gate which wrote the files, or else 0.1.
            A sweep's figures have no noise, so any change in them counts.

    Returns:
        A comparison, with `.verdict`, `.notes`, `.table` and `.markdown()`.

    Example:
        >>> perflab.compare("before.jsonl", "after.jsonl", threshold=0.05).verdict
        'no regression'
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
    after = _indexed(new, telling)
    before = _following_edits(_following_moves(_indexed(old, telling), after), after)
    tunable = {_tuner(r) for r in new if r.language == "triton" and r.configuration and r.can_launch}
    found = [
        (key, change)
        for key, rows in after.items()
        for change in changes(before.get(key, {}), rows, _tuner(_first(rows)) in tunable)
    ]
    found.sort(key=lambda each: not each[1].faults)
    pairs = [(change.old, change.new) for _, change in found if change.old]

    worse, doubts = sum(bool(change.faults) for _, change in found), list(_doubts(before, after))
    notes = []
    if found:
        kernels = len({name for (name, _), _ in found})
        changed = sum(change.verdict != "unchanged" for _, change in found)
        notes.append(f"{len(found)} row(s) of {kernels} kernel(s): {changed} changed, {worse} worse.")
    if not pairs:
        doubts.insert(0, "The sweeps have no kernel in common with the same architecture, defines and bound.")
    notes += [*doubts, *_at_most(list(_causes(found))), *_differences(pairs)]
    verdict: Any = "regression" if worse else "could not compare" if doubts else "no regression"
    added, removed = (
        _named(key for key in one if key not in other) for one, other in ((after, before), (before, after))
    )
    table = pd.DataFrame([_table_row(*each) for each in found], columns=_COLUMNS)
    return SweepComparison(verdict, tuple(filter(None, notes)), 0.0, table, added=added, removed=removed)


def _indexed(records: Sequence[BoundRecord], telling: Sequence[str]) -> _Index:
    index: _Index = {}
    for record in records:
        source = f"{record.source}:" if "source" in telling else ""
        defines = record.defines if "defines" in telling else ""
        name = " ".join(filter(None, (source, record.kernel, defines, record.configuration)))
        bounds = index.setdefault((name, record.arch), {})
        bound = AS_WRITTEN if record.as_written else record.label
        bounds[bound] = _worst(record, bounds.get(bound, record))
    return index


def _worst(*copies: BoundRecord) -> BoundRecord:
    """Of copies of one kernel in a library, the worst stands for all. A linked copy has what an unlinked one lacks."""
    worst = max(copies, key=lambda r: (not r.can_launch, r.spill_bytes or 0, -r.occupancy, r.stack_bytes, r.registers))
    return replace(
        worst,
        findings=tuple(dict.fromkeys(finding for copy in copies for finding in copy.findings)),
        missing_functions=min((copy.missing_functions for copy in copies), key=len),
    )


def _following_moves(before: _Index, after: _Index) -> _Index:
    """The baseline, where a kernel that has only changed its file has its new name. It is not a new kernel."""

    def without_file(rows: Mapping[str, BoundRecord]) -> tuple[str, ...]:
        return _first(rows).group[1:]

    arrivals: dict[tuple[str, ...], list[_Key]] = {}
    for key, rows in after.items():
        if key not in before:
            arrivals.setdefault(without_file(rows), []).append(key)
    followed = {}
    for key, rows in before.items():
        places = [] if key in after else arrivals.get(without_file(rows), [])
        followed[places.pop(0) if places else key] = rows
    return followed


def _following_edits(before: _Index, after: _Index) -> _Index:
    """The baseline, where a configuration that is gone has the name of the new one that is most like it.

    A configuration is named by its values, so an edit renames it. As a new kernel it could grow unnoticed.
    """
    gone = {key: _first(rows) for key, rows in before.items() if key not in after}
    arrived = {key: _first(rows) for key, rows in after.items() if key not in before}
    edits = sorted(
        (len({*old.configuration.split()} ^ {*new.configuration.split()}), old_key, new_key)
        for old_key, old in gone.items()
        if old.language != "cuda"
        for new_key, new in arrived.items()
        if (old.kernel, old.arch) == (new.kernel, new.arch) and old.configuration != new.configuration
    )
    followed = dict(before)
    for _, old_key, new_key in edits:
        if old_key in followed and new_key not in followed:
            followed[new_key] = followed.pop(old_key)
    return followed


def _first(rows: Mapping[str, BoundRecord]) -> BoundRecord:
    return next(iter(rows.values()))


def _tuner(record: BoundRecord) -> tuple[str, ...]:
    """Rows that share it are those that one autotuner chooses among."""
    return record.source, record.kernel, record.arch, record.defines


def _doubts(before: _Index, after: _Index) -> Iterator[str]:
    """Why some kernels cannot be passed, though nothing is known against them."""
    if unmatched := [key for key in after if key in before and not after[key].keys() & before[key].keys()]:
        yield f"Not compared, for want of a bound in common: {', '.join(_named(unmatched)[:MAX_LISTED])}."
    if unlinked := [key for key, rows in after.items() if any(row.missing_functions for row in rows.values())]:
        yield (
            f"These call functions in other files, which are not counted: {', '.join(_named(unlinked)[:MAX_LISTED])}. "
            "Gate the linked library or program."
        )


def _causes(found: Sequence[tuple[_Key, Change]]) -> Iterator[str]:
    """Of the faults that the table's figures do not show."""
    for (name, architecture), change in found:
        where = f"{name} on {architecture}"
        if change.new.language != "triton":
            where += f", {change.new.label}"
        if CANNOT_LAUNCH in change.faults:
            yield f"{where}: {why_no_launch(change.new)}"
        yield from (f"{where}: {finding}" for finding in change.new_findings)


def _table_row(key: _Key, change: Change) -> tuple[object, ...]:
    sides = change.old, change.new
    bound = " → ".join(dict.fromkeys(side.label for side in sides if side))
    return *key, bound, *(side and side.figure(name) for name in FIGURES for side in sides), change.verdict


def _differences(pairs: Sequence[tuple[BoundRecord, BoundRecord]]) -> list[str]:
    """In how the two were made. Each can move the figures with no change to the source."""
    settings: dict[str, Callable[[BoundRecord], object]] = {
        "Another compiler": lambda record: record.compiler,
        "Another configuration": lambda record: record.configuration or "none",
        "Other arguments": lambda record: record.signature or "none",
        "Other defines": lambda record: record.defines or "none",
        "Other options": lambda record: record.options or "none",
        "Another block size": lambda record: record.block_size or "not stated",
        "Other dynamic shared memory": lambda record: f"{record.dynamic_shared_bytes} bytes",
    }
    notes = [
        f"{what}: {was} then, {now} now. That alone can change the figures."
        for what, setting in settings.items()
        for was, now in dict.fromkeys((setting(a), setting(b)) for a, b in pairs if not (a.error or b.error))
        if was != now
    ]
    if any(old.format < COUNTS_CALLEES <= new.format for old, new in pairs):
        notes.append("The baseline is from a version that did not count the functions that a kernel calls.")
    if not all(findings_compare(*pair) for pair in pairs):
        notes.append("Some findings were not compared: one side has none recorded, or had no disassembler.")
    return notes


def _named(keys: Iterable[_Key]) -> tuple[str, ...]:
    architectures: dict[str, list[str]] = {}
    for name, architecture in keys:
        architectures.setdefault(name, []).append(architecture)
    return tuple(f"{name} ({', '.join(own)})" for name, own in architectures.items())


def _table_line(row: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        is_missing = value is None or value != value
        return "unknown" if is_missing else f"{value:.0%}" if name == "occupancy" else f"{value:.0f}"

    sides = ["new"] if shown("registers", row["old_registers"]) == "unknown" else ["old", "new"]
    figures = [" → ".join(dict.fromkeys(shown(name, row[f"{side}_{name}"]) for side in sides)) for name in FIGURES]
    return f"| {' | '.join([markdown_text(row['kernel']), row['arch'], row['bound'], *figures, row['verdict']])} |"


def _at_most(lines: list[str]) -> list[str]:
    return lines[:MAX_LISTED] + ["", f"And {len(lines) - MAX_LISTED} more."] * (len(lines) > MAX_LISTED)
