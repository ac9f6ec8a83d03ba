"""Measurements, and the JSON Lines file that keeps them with their raw samples."""

from __future__ import annotations

import json
import math
import platform
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.bench.timing import best
from perflab.core.errors import InputError
from perflab.core.target import Target, fingerprint
from perflab.core.version import VERSION

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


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
        if (version := record.pop("format")) != FORMAT:
            raise InputError(f"{path}, line {number}: format {version!r}, and this version of perflab reads {FORMAT}")
        try:
            measurements.append(_checked(Measurement(**record)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path}, line {number}: not a perflab measurement ({error})") from None
    return measurements


def latest_run(measurements: Sequence[Measurement]) -> list[Measurement]:
    return [m for m in measurements if m.run == measurements[-1].run]


def as_table(measurements: Iterable[Measurement]) -> pd.DataFrame:
    import pandas as pd

    rows = []
    for m in measurements:
        seconds, median = best(m.rounds), statistics.median(map(min, m.rounds))
        rows.append(
            vars(m) | {"seconds": seconds, "median_seconds": median, "share_of_limit": m.limit_seconds / seconds}
        )
    return pd.DataFrame(rows)


def load_results(path: str | Path) -> pd.DataFrame:
    """A results file as a table: a row for each measurement, with its best time in `seconds`."""
    return as_table(read_measurements(Path(path)))
