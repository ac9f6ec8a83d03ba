"""Runs notebooks through papermill, after checking what papermill would let pass."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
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
from perflab.lab.base.parameters import is_unset
from perflab.report.declared import declared_parameters
from perflab.report.execution import Execution
from perflab.report.folder import Report
from perflab.report.grid import Grid, named_points, split_grid
from perflab.report.record import INDEX, run_of
from perflab.report.samples import Samples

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
    """`point` has those of the `values` that come from the grid. `settings` has the defaults too."""

    source: Path
    values: dict[str, Any]
    point: dict[str, Any]
    settings: dict[str, Any]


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
        return _run_into(folder, runs)


def _run_into(folder: Path, runs: Mapping[str, _Run]) -> dict[str, str]:
    report = Report(folder, list(BUNDLED))
    report.bring_up_to_date()
    failures = {name: _run_one(report, name, run, folder) for name, run in runs.items()}
    return {name: failure for name, failure in failures.items() if failure}


def _run_one(report: Report, name: str, run: _Run, folder: Path) -> str:
    """Gives its failure, if any. However it ends, the report gets what ran."""
    given = Path(str(run.values.get("results") or ""))
    samples = Samples(given if given.suffix == ".jsonl" else folder / f"{name}.jsonl")
    execution, started = Execution(name, run.source), datetime.now(UTC).isoformat()
    with tempfile.TemporaryDirectory() as scratch:
        reported = Path(scratch, "samples.jsonl")
        try:
            execution.run(run.values, reported)
        finally:
            point = ", ".join(f"{key} = {value}" for key, value in run.point.items())
            record = replace(run_of(execution.notebook, name, started, point, run.settings), failure=execution.failure)
            page = report.add(record, execution.notebook, samples.collected(reported, run.settings))
            print(f"Wrote {page}", file=sys.stderr)
    return execution.failure


def _source(name: str) -> Path:
    if name in BUNDLED:
        return bundled("notebooks") / f"{name}.ipynb"
    path = Path(f"{name.removesuffix('.ipynb')}.ipynb")
    if not path.is_file():
        raise InputError(
            f"notebook {name!r} is neither an .ipynb file{where_sought(name)} nor one of {', '.join(BUNDLED)}."
            f"{did_you_mean(name, BUNDLED)}"
        )
    try:
        nbformat.validate(nbformat.read(path, 4))
    except Exception as error:
        raise InputError(f"{name} is not a valid notebook: {error}") from None
    return path.resolve()


def _runs(sources: Sequence[Path], parameters: Mapping[str, Any], grid: Grid, folder: Path) -> dict[str, _Run]:
    """By the name of their files. Every parameter of every run is checked here."""
    declared = {source: declared_parameters(source) for source in sources}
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
            else:
                values = {name: names[name].typed(value) for name, value in values.items()}
            settings = {name: each.default for name, each in names.items()} | values
            if "results" in settings and settings["results"] in (None, ""):
                del settings["results"]
                if "results" not in values and is_unset(values.get("replay")):
                    values["results"] = str(folder / f"{stem}.jsonl")
            runs[stem] = _Run(source, values, point, settings)
    return runs
