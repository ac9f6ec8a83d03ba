"""A sweep as plain rows, as a DataFrame and as text."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.cudalab.advice import advise, why_no_launch
from perflab.cudalab.records import BoundRecord, grouped, read_bound_records

if TYPE_CHECKING:
    import pandas as pd


def bounds_rows(records: Sequence[BoundRecord]) -> list[dict[str, Any]]:
    """Plain data. A recommended row has the `reason`, and so has every row of a group with none to recommend."""
    advised = {rivals[0].group: advise(rivals) for rivals in grouped(records)}
    rows = []
    for record in records:
        best, _, reason = advised[record.group]
        verdict = {"recommended": best is record, "reason": reason if best is record or best is None else None}
        rows.append(record.to_dict() | {"seconds": record.seconds, "fits": record.can_launch} | verdict)
    return rows


def bounds_table(records: Sequence[BoundRecord]) -> pd.DataFrame:
    import pandas as pd

    table = pd.DataFrame(bounds_rows(records))
    optional = ["min_blocks", "loop_local_loads", "loop_local_stores", "block_size"]
    usual = "bound", "registers", "stack_bytes", "spill_store_bytes", "spill_load_bytes", "shared_bytes", "threads"
    optional += [name for name in usual if table[name].isna().any()]
    return table.astype(dict.fromkeys(optional, "Int64") | {"seconds": "float64"})


def load_bounds(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a recorded launch-bounds sweep. It needs no compiler and no GPU.

    Args:
        path: A file that `launch_bounds(..., out=path)` or `perflab bounds --out` wrote.

    Returns:
        The DataFrame that `launch_bounds` gave.

    Example:
        >>> table = perflab.load_bounds("sweep.jsonl")
        >>> advised = table[table.recommended]
    """
    return bounds_table(read_bound_records(Path(path)))


def bounds_cells(record: BoundRecord) -> dict[str, str]:
    """A row as text, by heading."""
    in_loop = record.loop_local_loads, record.loop_local_stores
    cells = {
        "bound": record.label,
        "registers": record.registers,
        "stack B": record.stack_bytes,
        "spill stores B": record.spill_store_bytes,
        "spill loads B": record.spill_load_bytes,
        "inner loop LDL/STL": "no disassembler" if None in in_loop else "{}/{}".format(*in_loop),
        "shared B": record.all_shared_bytes,
        "block": record.threads,
        "occupancy": f"{record.occupancy:.0%}",
        "limited by": record.limited_by,
        "time us": f"{record.seconds * 1e6:,.1f}" if record.seconds else "not taken",
    }
    if record.error:
        return dict.fromkeys(cells, "-") | {"bound": record.label, "limited by": record.limited_by}
    return {heading: "unknown" if cell is None else str(cell) for heading, cell in cells.items()}


def configuration_cells(record: BoundRecord) -> dict[str, str]:
    """A row of a Triton kernel as text, by heading."""
    cells = {heading: cell for heading, cell in bounds_cells(record).items() if heading not in ("bound", "time us")}
    return {"configuration": record.setting or "as given", "fits": "yes" if record.can_launch else "no", **cells}


def configuration_notes(records: Sequence[BoundRecord]) -> list[str]:
    """Why each that does not fit does not, and the findings of each."""
    notes = []
    for record in records:
        texts = record.findings if record.can_launch else (why_no_launch(record), *record.findings)
        notes += [f"{record.setting}: {text}" if record.setting else text for text in texts]
    return notes


def specialisation(records: Sequence[BoundRecord]) -> list[str]:
    """What the example arguments made of a kernel in Python. Heuristics can make several things of them."""
    return [f"Specialised for {each}." for each in dict.fromkeys(r.signature for r in records if r.signature)]


def other_findings(rivals: Sequence[BoundRecord]) -> list[str]:
    """Those that the advice does not give, each with the bounds that it is true of."""
    said, labels = advise(rivals).reason, dict[str, list[str]]()
    for record in rivals:
        for finding in [why_no_launch(record)] if record.error else record.findings:
            if finding not in said:
                labels.setdefault(finding, []).append("as written" if record.as_written else f"at {record.label}")
    return [f"{' and '.join(where).capitalize()}: {text[0].lower()}{text[1:]}" for text, where in labels.items()]
