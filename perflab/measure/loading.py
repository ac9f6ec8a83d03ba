"""Results files, and folders of them, as one table."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from perflab.core.errors import InputError
from perflab.measure.records import Measurement, as_table, read_measurements

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]
# Where a report keeps each run's own copy of its results.
RUNS_FOLDER = "runs"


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
        files |= _results_in(each) if each.is_dir() else {each: read_measurements(each)}
    table = as_table([m for measurements in files.values() for m in measurements])
    if isinstance(path, str | os.PathLike) and list(files) == [Path(path)] and not more:
        return table
    return table.assign(file=[str(file) for file, measurements in files.items() for _ in measurements])


def _results_in(folder: Path) -> dict[Path, list[Measurement]]:
    files = {}
    for file in sorted(folder.rglob("*.jsonl")):
        # JupyterLab keeps copies in hidden folders.
        if any(part.startswith(".") for part in file.relative_to(folder).parts):
            continue
        try:
            files[file] = read_measurements(file)
        except InputError as error:
            warnings.warn(f"Left out: {error}", stacklevel=3)
    at_top = {m.run for file, found in files.items() if file.parent.name != RUNS_FOLDER for m in found}
    files = {
        file: found
        for file, found in files.items()
        if not (file.with_suffix(".run.json").exists() and {m.run for m in found} <= at_top)
    }
    if not files:
        raise InputError(f"the folder {folder} has no results files, whose names end in .jsonl")
    return files
