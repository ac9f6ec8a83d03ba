"""Runs notebooks through papermill, after checking what papermill would let pass."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
import yaml

from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError
from perflab.core.files import bundled, locked, read_named, where_sought
from perflab.lab import (
    CompareRuns,
    ConvDispatch,
    Depthwise,
    DeviceCrossover,
    Fusion,
    InsideAKernel,
    LaunchBounds,
    LoopSchedules,
    Trilinear,
    WholeModel,
    WhySlow,
    YourOperation,
)
from perflab.lab.base.parameters import is_unset, literal
from perflab.report.execution import Execution
from perflab.report.folder import Report
from perflab.report.grid import Grid, named_points, split_grid
from perflab.report.pages import INDEX

# In the order of the report. Making one of these classes checks its notebook's parameters.
BUNDLED = {
    "why_slow": WhySlow,
    "inside_a_kernel": InsideAKernel,
    "conv_dispatch": ConvDispatch,
    "whole_model": WholeModel,
    "your_operation": YourOperation,
    "fusion": Fusion,
    "launch_bounds": LaunchBounds,
    "depthwise": Depthwise,
    "loop_schedules": LoopSchedules,
    "trilinear": Trilinear,
    "device_crossover": DeviceCrossover,
    "compare_runs": CompareRuns,
}


class _Run(NamedTuple):
    """`point` has those of the `values` that come from the grid."""

    source: Path
    values: dict[str, Any]
    point: dict[str, Any]


def read_parameter_file(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(read_named(path))
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `name: value` lines, got a {type(content).__name__}")
    return {str(name): value for name, value in (content or {}).items()}


def run_notebooks(
    names: Sequence[str], parameters: Mapping[str, Any], folder: Path, grid: Grid | None = None
) -> dict[str, str]:
    """Each notebook gets the parameters that it declares, and runs once for each point that it has of the `grid`.

    Returns the errors of the runs that failed.
    """
    runs = _runs(list(dict.fromkeys(map(_source, names or BUNDLED))), parameters, grid or {}, folder)
    # This comes before the lock, so that a folder which is refused does not gain even the lock's file.
    Report(folder, list(BUNDLED)).check_room_for(runs)
    refusal = f"another `perflab run` is writing to {folder}. Wait for it, or give this one another --out"
    with locked(folder / INDEX, refusal):
        return _run_into(Report(folder, list(BUNDLED)), runs)


def _run_into(report: Report, runs: Mapping[str, _Run]) -> dict[str, str]:
    failures = {}
    report.take_in_old_pages()
    for name, (source, values, point) in runs.items():
        results = Path(str(values.get("results") or ""))
        execution, started, before = Execution(name, source), datetime.now(UTC), len(_content(results))
        try:
            execution.run(values)
        finally:
            report.add(name, execution.notebook, started, point, execution.failure, _content(results)[before:].lstrip())
        if execution.failure:
            failures[name] = execution.failure
    report.link_pages()
    return failures


def _content(results: Path) -> bytes:
    return results.read_bytes() if results.suffix == ".jsonl" and results.is_file() else b""


def _source(name: str) -> Path:
    if name in BUNDLED:
        return bundled("notebooks") / f"{name}.ipynb"
    if not (name.endswith(".ipynb") and Path(name).is_file()):
        raise InputError(
            f"notebook {name!r} is neither an .ipynb file{where_sought(name)} nor one of {', '.join(BUNDLED)}."
            f"{did_you_mean(name, BUNDLED)}"
        )
    try:
        nbformat.validate(nbformat.read(name, 4))
    except Exception as error:
        raise InputError(f"{name} is not a valid notebook: {error}") from None
    return Path(name).resolve()


def _runs(sources: Sequence[Path], parameters: Mapping[str, Any], grid: Grid, folder: Path) -> dict[str, _Run]:
    """By the name of their files. Every parameter of every run is checked here."""
    declared = {source: list(papermill.inspect_notebook(str(source))) for source in sources}
    known = list(dict.fromkeys(name for names in declared.values() for name in names))
    parameters, grid = split_grid(parameters, grid, known)
    for name in (*parameters, *grid):
        if name not in known:
            raise InputError(
                f"unknown parameter {name!r}.{did_you_mean(name, known)} "
                f"The parameters are {', '.join(known) or 'none'}"
            )
    runs = {}
    for source, names in declared.items():
        for stem, point in named_points(source.stem, {name: grid[name] for name in grid if name in names}).items():
            if (folder / f"{stem}.ipynb").resolve() in sources:
                raise InputError(f"--out {folder} would overwrite the notebook {(folder / stem).resolve()}.ipynb")
            if stem == "index" or stem in runs:
                raise InputError(f"{source} would share the page {stem}.html with another; rename it")
            values = {name: value for name, value in parameters.items() if name in names} | point
            if source.parent == bundled("notebooks") and source.stem in BUNDLED:
                BUNDLED[source.stem](**values)
                if "results" in names and is_unset(values.get("replay")):
                    values.setdefault("results", str(folder / f"{stem}.jsonl"))
            else:
                # A user's notebook may have no parser of its own.
                values = {name: literal(value) for name, value in values.items()}
            runs[stem] = _Run(source, values, point)
    return runs
