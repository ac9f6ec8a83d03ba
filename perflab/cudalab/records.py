"""The rows of a launch-bounds sweep, the file that keeps them, and the bound that they speak for."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.core.errors import InputError
from perflab.core.files import write_atomically

if TYPE_CHECKING:
    import pandas as pd

FORMAT, KIND = 1, "launch bounds"


@dataclass(frozen=True)
class BoundRecord:
    """One compile of one kernel. docs/launch-bounds.md describes each field."""

    source: str
    kernel: str
    arch: str
    defines: str
    bound: int
    min_blocks: int | None
    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int
    dynamic_shared_bytes: int
    blocks: int
    occupancy: float
    limited_by: str
    loop_local_loads: int | None
    loop_local_stores: int | None
    compiler: str
    gpu: str | None = None
    rounds: tuple[tuple[float, ...], ...] = ()

    @property
    def seconds(self) -> float | None:
        return min(map(min, self.rounds), default=None)

    @property
    def spill_bytes(self) -> int:
        return self.spill_store_bytes + self.spill_load_bytes


def recommendation(rivals: Sequence[BoundRecord]) -> tuple[BoundRecord | None, str]:
    """Among compiles that differ only in their bounds. In a tie the smaller block wins: it leaves less of a tail."""
    runnable = [record for record in rivals if record.blocks]
    if not runnable:
        return None, "At none of these bounds does a block fit on a multiprocessor."
    if timed := [record for record in runnable if record.rounds]:
        fastest = min(timed, key=lambda record: record.seconds or 0)
        return fastest, f"It is the fastest, measured on {fastest.gpu}."
    chosen = min(runnable, key=lambda record: (record.spill_bytes, -record.occupancy, record.bound))
    if chosen.spill_bytes:
        reason = "Every bound spills, and it spills least."
    else:
        reason = f"It does not spill, and no other such bound passes its occupancy of {chosen.occupancy:.0%}."
    return chosen, f"{reason} Fewer spills is evidence, not a speed-up: no times were taken."


def bounds_rows(records: Sequence[BoundRecord]) -> list[dict[str, Any]]:
    """Plain data. A recommended row has the `reason`, and so has every row of a group with none to recommend."""
    rows = []
    for record in records:
        group = record.kernel, record.arch, record.defines
        chosen, reason = recommendation([r for r in records if (r.kernel, r.arch, r.defines) == group])
        verdict = {"recommended": chosen is record, "reason": reason if chosen in (record, None) else None}
        rows.append(asdict(record) | {"seconds": record.seconds} | verdict)
    return rows


def spelled_bound(row: Mapping[str, Any]) -> str:
    return f"{row['bound']}, {row['min_blocks']}" if row["min_blocks"] else str(row["bound"])


def advice(rivals: Sequence[Mapping[str, Any]]) -> str:
    row = next(row for row in rivals if row["reason"])
    return f"Use __launch_bounds__({spelled_bound(row)}). " * row["recommended"] + row["reason"]


def bounds_cells(row: Mapping[str, Any]) -> dict[str, str]:
    """A row as text, by heading."""
    in_loop = row["loop_local_loads"], row["loop_local_stores"]
    cells = {
        "bound": spelled_bound(row),
        "registers": row["registers"],
        "stack B": row["stack_bytes"],
        "spill stores B": row["spill_store_bytes"],
        "spill loads B": row["spill_load_bytes"],
        "inner loop LDL/STL": "no disassembler" if None in in_loop else "{}/{}".format(*in_loop),
        "shared B": row["shared_bytes"] + row["dynamic_shared_bytes"],
        "occupancy": f"{row['occupancy']:.0%}",
        "limited by": row["limited_by"],
        "time us": f"{row['seconds'] * 1e6:,.1f}" if row["seconds"] else "not taken",
    }
    return {heading: str(cell) for heading, cell in cells.items()}


def bounds_table(records: Sequence[BoundRecord]) -> pd.DataFrame:
    import pandas as pd

    optional = dict.fromkeys(("min_blocks", "loop_local_loads", "loop_local_stores"), "Int64")
    return pd.DataFrame(bounds_rows(records)).astype(optional | {"seconds": "float64"})


def write_bound_records(path: Path, records: Sequence[BoundRecord]) -> None:
    """It replaces an earlier sweep, and nothing else."""
    if path.exists() and path.stat().st_size:
        try:
            read_bound_records(path)
        except ValueError as error:
            raise InputError(f"out would overwrite a file that is not a sweep: {error}") from None
    lines = (json.dumps({"format": FORMAT, "kind": KIND, **asdict(record)}) + "\n" for record in records)
    write_atomically(path, "".join(lines).encode())


def read_bound_records(path: Path) -> list[BoundRecord]:
    records = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            records += [_record(json.loads(line))] if line.strip() else []
        except (TypeError, ValueError, KeyError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not a row of a launch-bounds sweep ({error})") from None
    if not records:
        raise InputError(f"{path} is empty")
    return records


def load_bounds(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A recorded sweep, as `launch_bounds` gave it. It needs no compiler and no GPU."""
    return bounds_table(read_bound_records(Path(path)))


def _record(fields: Any) -> BoundRecord:
    if not isinstance(fields, dict) or fields.pop("kind", None) != KIND:
        raise InputError(f'it has no "kind": "{KIND}"')
    if (version := fields.pop("format", None)) != FORMAT:
        raise InputError(f"format {version!r}, and this version of perflab reads {FORMAT}")
    fields["rounds"] = tuple(map(tuple, fields["rounds"]))
    record = BoundRecord(**fields)
    counts = record.bound, record.registers, record.stack_bytes, record.spill_bytes, record.blocks, record.occupancy
    if not (all(n >= 0 for n in counts) and all(times and 0 < min(times) < math.inf for times in record.rounds)):
        raise InputError("it has a negative count, or a time that is not positive")
    return record
