"""Measurements, and the JSON Lines file that keeps them with their raw samples."""

from __future__ import annotations

import json
import math
import platform
import socket
import statistics
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.backends.cpu.host import host_target
from perflab.core.arguments import hashable
from perflab.core.errors import InputError
from perflab.core.files import locked, read_named
from perflab.core.target import Target, fingerprint
from perflab.core.version import VERSION
from perflab.measure.timing import best
from perflab.runtime.state import get_num_threads

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 2
# The operation of the measurements that `perflab.timeit` takes.
TIMEIT = "timeit"


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """One contender on one problem. docs/file-formats.md describes each field."""

    run: str
    workload: str
    layer: str
    count: int = 1
    operation: str
    problem: str
    flops: int | None = None
    least_bytes: int | None = None
    limit_seconds: float | None = None
    limits: Mapping[str, float] | None = None
    contender: str
    peer: bool = False
    chosen: bool
    predicted_seconds: float | None = None
    largest_costs: str | None = None
    relative_error: float | None = None
    compile_seconds: float | None = None
    rounds: list[list[float]]
    control: list[float] = field(default_factory=list)
    threads: int
    host: str
    machine: Mapping[str, Any]
    versions: Mapping[str, str]
    source_hash: str | None = None
    gpu: Mapping[str, list[float]] | None = None
    # Format 1 has none of these.
    problem_fields: Mapping[str, Any] | None = None
    parameters: Mapping[str, Any] | None = None
    layers: int | None = None
    contenders: int | None = None
    busy: bool | None = None
    labels: Mapping[str, Any] | None = None
    # Of a tuning.
    held_out: bool | None = None
    # Of a gate.
    side: str | None = None
    restarts: list[int] | None = None
    failures: list[str] | None = None


def new_run() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def checked_labels(labels: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """As they will be read back. A value that JSON lacks becomes its text."""
    if not (labels is None or (isinstance(labels, Mapping) and all(isinstance(name, str) for name in labels))):
        raise InputError(f"labels must map the names of columns to values, got {labels!r}")

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(dict(labels or {}), default=plain), parse_constant=str) or None


def provenance() -> dict[str, Any]:
    """The fields of a measurement that say where it was taken, for one taken now on this CPU."""
    machine = describe_machine(host_target())
    return {
        "threads": get_num_threads(),
        "host": socket.gethostname(),
        "machine": machine,
        "versions": library_versions(),
    }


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
    """Runs that share a file take turns, so that none writes into the middle of another's line."""
    with locked(path):
        append_lines(path, as_lines(measurements))


def as_lines(records: Iterable[Measurement | Mapping[str, Any]]) -> bytes:
    plain = ({"format": FORMAT, **asdict(each)} if isinstance(each, Measurement) else each for each in records)
    return "".join(json.dumps(record, allow_nan=False) + "\n" for record in plain).encode()


def append_lines(path: Path, lines: bytes) -> None:
    """In one write, and on a fresh line even if a killed run left half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab+") as file:
        if size := file.seek(0, 2):
            file.seek(size - 1)
            lines = lines if file.read(1) == b"\n" else b"\n" + lines
        file.write(lines)


def _checked(m: Measurement) -> Measurement:
    times = [*m.control, *(seconds for samples in m.rounds for seconds in samples)]
    if m.gpu is not None and not (isinstance(m.gpu, dict) and all(m.gpu.values())):
        raise InputError("gpu must map each kind of time to its samples")
    times += [seconds for samples in (m.gpu or {}).values() for seconds in samples]
    if not all(isinstance(part, dict | None) for part in (m.problem_fields, m.parameters, m.labels)):
        raise InputError("problem_fields, parameters and labels must be JSON objects")
    in_step = all(len(each) == len(m.rounds) for each in (m.control, m.restarts) if each)
    if not (m.rounds and all(m.rounds) and in_step and all(0 < t < math.inf for t in times)):
        raise InputError("rounds and control must hold positive times, round for round")
    return m


def read_measurements(path: Path) -> list[Measurement]:
    """A line that a killed run cut short is passed over. Anything else that is not a measurement is an error."""
    measurements = []
    for number, line in enumerate(read_named(path).splitlines(), start=1):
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
    """A problem's fields, a kernel's parameters and a run's labels get columns, in which sequences are tuples."""
    import pandas as pd

    runs = defaultdict(list)
    for m in measurements:
        runs[m.run].append(m)
    finished = {run: not shortfall(members) for run, members in runs.items()}
    rows = []
    for m in measurements:
        seconds, median = best(m.rounds), statistics.median(map(min, m.rounds))
        row = vars(m) | {"seconds": seconds, "median_seconds": median}
        row |= {
            "share_of_limit": m.limit_seconds and m.limit_seconds / seconds,
            "finished": m.layers and finished[m.run],
        }
        fields = {
            name: hashable(value) for part in (m.parameters, m.problem_fields) for name, value in (part or {}).items()
        }
        if m.held_out is None and m.operation != TIMEIT:
            row = row | fields | row
        else:
            # A user named these, and may well have a size `count` or a parameter `threads`.
            row |= {f"perflab_{name}": row[name] for name in fields if name in row} | fields
        rows.append(row)
    taken = {name for row in rows for name in row}
    rows = [row | label_columns(_labels_in_effect(m), taken) for m, row in zip(measurements, rows, strict=True)]
    return pd.DataFrame(rows).astype({"predicted_seconds": float, "share_of_limit": float} if rows else {})


def _labels_in_effect(m: Measurement) -> Mapping[str, Any]:
    """A `batch` of None kept each layer's own. As a missing value, `groupby` would drop its rows."""
    labels, shape = m.labels or {}, (m.problem_fields or {}).get("input_shape")
    if labels.get("batch", 0) is None and m.flops and shape:
        return {**labels, "batch": shape[0]}
    return labels


def label_columns(labels: Mapping[str, Any], taken: Container[str]) -> dict[str, Any]:
    """A label never hides what was measured."""
    return {f"given_{name}" if name in taken else name: hashable(value) for name, value in labels.items()}
