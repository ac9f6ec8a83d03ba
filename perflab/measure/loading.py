"""Results files, and folders of them, as one table."""

from __future__ import annotations

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from perflab.core.errors import InputError
from perflab.measure.records import Measurement, as_table, read_measurements

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
# Where a report keeps each run's own copy of its results.
RUNS_FOLDER, RECORD = "runs", ".run.json"
# Beside a report's index. It says which rows of the results files there are copies of which run's.
COPIED_RUNS = ".copied-runs.json"


class Copied(TypedDict):
    """The `file` at the top of a report that has a copy of one run's samples, and the values of `run` in those."""

    file: str
    runs: list[str]


def load_results(path: PathLike | Iterable[PathLike], *more: PathLike) -> pd.DataFrame:
    """Read results files as one table.

    Args:
        path: A results file, a folder, which stands for the results files in it and below it, or a list of either.
        *more: Further files and folders.

    Returns:
        A DataFrame with a row for each measurement, and its best time in `seconds`. Unless one file is given, the
        column `file` says where a row is from.

    Example:
        >>> table = perflab.load_results("resnet18.jsonl")
        >>> total_seconds = table[table.chosen].seconds.sum()
    """
    paths = [Path(each) for each in ([path] if isinstance(path, str | os.PathLike) else path)] + list(map(Path, more))
    if not paths:
        raise InputError("path must name at least one results file or folder")
    files: dict[Path, list[Measurement]] = {}
    for each in paths:
        files |= _results_in(each) if each.is_dir() else {each: read_results(each)}
    table = as_table([m for measurements in files.values() for m in measurements])
    if isinstance(path, str | os.PathLike) and list(files) == [Path(path)] and not more:
        return table
    return table.assign(file=[str(file) for file, measurements in files.items() for _ in measurements])


def read_results(path: Path) -> list[Measurement]:
    """The file's measurements, less those of any run that has been deleted from the report that the file is in."""
    deleted = deleted_runs(path.parent).get(path.name, ())
    return [m for m in read_measurements(path) if m.run not in deleted]


def copied_runs(report: Path) -> dict[str, Copied]:
    """By the stem of each run's files. It is empty for a folder that is no report, or was copied without its runs."""
    if not (report / RUNS_FOLDER).exists():
        return {}
    try:
        return json.loads((report / COPIED_RUNS).read_bytes())
    except (OSError, ValueError):
        return {}


def deleted_runs(report: Path) -> dict[str, set[str]]:
    """For each results file at the top, the values of `run` that only deleted records had."""
    deleted: dict[str, set[str]] = defaultdict(set)
    kept: dict[str, set[str]] = defaultdict(set)
    for stem, entry in copied_runs(report).items():
        has_record = (report / RUNS_FOLDER / f"{stem}{RECORD}").exists()
        # The name alone is taken, so that no entry leads out of the folder.
        (kept if has_record else deleted)[Path(entry["file"]).name].update(entry["runs"])
    # A sweep that one run began and another resumed belongs to both.
    return {file: runs - kept[file] for file, runs in deleted.items()}


def _results_in(folder: Path) -> dict[Path, list[Measurement]]:
    files = {}
    for file in sorted(folder.rglob("*.jsonl")):
        # JupyterLab keeps copies in hidden folders.
        if any(part.startswith(".") for part in file.relative_to(folder).parts):
            continue
        try:
            files[file] = read_results(file)
        except InputError as error:
            warnings.warn(f"Left out: {error}", stacklevel=3)
    at_top = {m.run for file, found in files.items() if file.parent.name != RUNS_FOLDER for m in found}
    files = {
        file: found
        for file, found in files.items()
        if not (file.with_suffix(RECORD).exists() and {m.run for m in found} <= at_top)
    }
    if not files:
        raise InputError(f"the folder {folder} has no results files, whose names end in .jsonl")
    return files
