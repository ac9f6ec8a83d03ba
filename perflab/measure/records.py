"""Measurements, and the JSON Lines file that keeps them with their raw samples."""

from __future__ import annotations

import json
import math
import platform
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.core.arguments import hashable
from perflab.core.errors import InputError
from perflab.core.target import Target, fingerprint
from perflab.core.version import VERSION
from perflab.measure.timing import best

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 2


@dataclass(frozen=True)
class Measurement:
    """One contender on one problem. docs/file-formats.md describes each field."""

    run: str
    workload: str
    layer: str
    count: int
    operation: str
    problem: str
    flops: int
    least_bytes: int
    limit_seconds: float
    limits: Mapping[str, float]
    contender: str
    peer: bool
    chosen: bool
    predicted_seconds: float | None
    largest_costs: str | None
    relative_error: float
    compile_seconds: float
    rounds: list[list[float]]
    control: list[float]
    threads: int
    host: str
    machine: Mapping[str, Any]
    versions: Mapping[str, str]
    source_hash: str | None
    gpu: Mapping[str, list[float]] | None = None
    # Format 1 has none of these.
    problem_fields: Mapping[str, Any] | None = None
    parameters: Mapping[str, int] | None = None
    layers: int | None = None
    contenders: int | None = None
    busy: bool | None = None


def describe_machine(target: Target) -> dict[str, Any]:
    return fingerprint(target) | {"system": f"{platform.system()} {platform.machine()}"}


@cache
def library_versions(*peers: str) -> dict[str, str]:
    versions = {"perflab": VERSION, "python": platform.python_version()}
    for name in ("numpy", "numba", "llvmlite", *peers):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "unknown"
    return versions


def append_measurements(path: Path, measurements: Iterable[Measurement]) -> None:
    append_lines(path, ({"format": FORMAT, **asdict(measurement)} for measurement in measurements))


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """In one write, and on a fresh line even if a killed run left half of one."""
    lines = "".join(json.dumps(record, allow_nan=False) + "\n" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        if size := file.seek(0, 2):
            file.seek(size - 1)
            lines = lines if file.read(1) == b"\n" else "\n" + lines
        file.write(lines.encode())


def _checked(m: Measurement) -> Measurement:
    times = [*m.control, *(seconds for samples in m.rounds for seconds in samples)]
    if m.gpu is not None and not (isinstance(m.gpu, dict) and all(m.gpu.values())):
        raise InputError("gpu must map each kind of time to its samples")
    times += [seconds for samples in (m.gpu or {}).values() for seconds in samples]
    if not all(isinstance(part, dict | None) for part in (m.problem_fields, m.parameters)):
        raise InputError("problem_fields and parameters must be JSON objects")
    if not (m.rounds and all(m.rounds) and len(m.control) == len(m.rounds) and all(0 < t < math.inf for t in times)):
        raise InputError("rounds and control must hold positive times, round for round")
    return m


def read_measurements(path: Path) -> list[Measurement]:
    """A line that a killed run cut short is passed over. Anything else that is not a measurement is an error."""
    measurements = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            record = json.loads(line)
        except ValueError:
            if b'{"format": '.startswith(line.strip()[:11]):
                continue
            record = None
        if not isinstance(record, dict) or "format" not in record:
            raise InputError(f"{path}, line {number}: not a perflab measurement")
        if (version := record.pop("format")) not in (1, FORMAT):
            raise InputError(
                f"{path}, line {number}: format {version!r}, and this version of perflab reads 1 and {FORMAT}"
            )
        try:
            measurements.append(_checked(Measurement(**record)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}, line {number}: not a perflab measurement ({error})") from None
    return measurements


def latest_run(measurements: Sequence[Measurement]) -> list[Measurement]:
    return [m for m in measurements if m.run == measurements[-1].run]


def whole_layers(run: Sequence[Measurement]) -> set[str]:
    """Those of which every contender is there."""
    counts = Counter(m.layer for m in run)
    return {m.layer for m in run if counts[m.layer] >= (m.contenders or 0)}


def shortfall(run: Sequence[Measurement]) -> str | None:
    """How much there is of a run that did not finish. A format 1 run cannot say."""
    done, planned = len(whole_layers(run)), max((m.layers or 0 for m in run), default=0)
    return f"{done} of {planned} layers" if done < planned else None


def why_unfinished(path: Path, run: Sequence[Measurement]) -> str | None:
    """For the last `run` in a file. A later one may have been stopped before it wrote a whole line."""
    if part := shortfall(run):
        return f"its last run has {part}"
    if journal_path(path).exists():
        return f"a sweep into it has not finished, as {journal_path(path).name} shows"
    try:
        json.loads(path.read_bytes().strip().rpartition(b"\n")[2] or "0")
    except ValueError:
        return "its last line is cut short"
    return None


def journal_path(results: Path) -> Path:
    return results.with_name(f"{results.name}.unfinished")


def as_table(measurements: Sequence[Measurement]) -> pd.DataFrame:
    """Each field of a problem gets a column, in which sequences are tuples, so that rows can be grouped by it."""
    import pandas as pd

    finished = {run: not shortfall([m for m in measurements if m.run == run]) for run in {m.run for m in measurements}}
    rows = []
    for m in measurements:
        seconds, median = best(m.rounds), statistics.median(map(min, m.rounds))
        derived = {"seconds": seconds, "median_seconds": median, "share_of_limit": m.limit_seconds / seconds}
        row = vars(m) | derived | {"finished": m.layers and finished[m.run]}
        fields = {name: hashable(value) for name, value in (m.problem_fields or {}).items() if name not in row}
        rows.append(row | fields)
    return pd.DataFrame(rows).astype({"predicted_seconds": float} if rows else {})


def load_results(path: str | Path) -> pd.DataFrame:
    """A results file as a table: a row for each measurement, with its best time in `seconds`."""
    return as_table(read_measurements(Path(path)))
