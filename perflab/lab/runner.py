"""Runs notebooks through papermill, after checking what papermill would let pass."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
import papermill
import yaml
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from traitlets.config import Config

from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError
from perflab.core.files import bundled
from perflab.lab import (
    CompareRuns,
    ConvDispatch,
    Depthwise,
    DeviceCrossover,
    Fusion,
    LaunchBounds,
    LoopSchedules,
    Trilinear,
    WholeModel,
    YourOperation,
)
from perflab.lab.grid import Grid, named_points, split_grid
from perflab.lab.pages import write_index, write_page
from perflab.lab.parameters import literal

# In the order of the report. Making one of these classes checks its notebook's parameters.
BUNDLED = {
    "whole_model": WholeModel,
    "conv_dispatch": ConvDispatch,
    "depthwise": Depthwise,
    "loop_schedules": LoopSchedules,
    "trilinear": Trilinear,
    "fusion": Fusion,
    "device_crossover": DeviceCrossover,
    "launch_bounds": LaunchBounds,
    "your_operation": YourOperation,
    "compare_runs": CompareRuns,
}
CELL_SECONDS = 3600


class _Run(NamedTuple):
    """`point` has those of the `values` that come from the grid."""

    source: Path
    values: dict[str, Any]
    point: dict[str, Any]


def read_parameter_file(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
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
    folder.mkdir(parents=True, exist_ok=True)
    failures = {}
    for name, (source, values, point) in runs.items():
        print(f"Running {name}", file=sys.stderr, flush=True)
        executed = folder / f"{name}.ipynb"
        with _own_kernel() as config:
            try:
                papermill.execute_notebook(
                    source, executed, values, kernel_name="python3", progress_bar=sys.stderr.isatty(),
                    execution_timeout=CELL_SECONDS, request_save_on_cell_execute=False, config=config,
                )  # fmt: skip
            except papermill.PapermillExecutionError as error:
                failures[name] = f"{error.ename}: {error.evalue}"
            except (CellTimeoutError, DeadKernelError) as error:
                failures[name] = str(error)
        write_page(executed, point)
        write_index(folder, list(BUNDLED))
    return failures


def _source(name: str) -> Path:
    if name in BUNDLED:
        return bundled("notebooks") / f"{name}.ipynb"
    if not (name.endswith(".ipynb") and Path(name).is_file()):
        raise InputError(
            f"notebook {name!r} is neither an .ipynb file nor one of {', '.join(BUNDLED)}.{did_you_mean(name, BUNDLED)}"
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
                if "results" in names:
                    values.setdefault("results", str(folder / f"{stem}.jsonl"))
            else:
                # A user's notebook may have no parser of its own.
                values = {name: literal(value) for name, value in values.items()}
            runs[stem] = _Run(source, values, point)
    return runs


@contextlib.contextmanager
def _own_kernel() -> Iterator[Config]:
    """Makes "python3" mean this interpreter, whatever other kernels the user has installed."""
    before = os.environ.get("JUPYTER_PATH", "")
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "kernels", "python3", "kernel.json")
        spec.parent.mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec.write_text(json.dumps({"argv": command, "display_name": "Python 3", "language": "python"}))
        os.environ["JUPYTER_PATH"] = os.pathsep.join(filter(None, [folder, before]))
        try:
            # A socket in a private folder, where the default is a TCP port that other users can see.
            private = {"transport": "ipc", "ip": str(Path(folder, "k"))} if os.name == "posix" else {}
            yield Config({"KernelManager": private})
        finally:
            os.environ["JUPYTER_PATH"] = before
