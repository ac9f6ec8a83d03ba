"""Runs notebooks through papermill, after checking what papermill would let pass."""

import ast
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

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
)
from perflab.lab.pages import write_index, write_page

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
    "compare_runs": CompareRuns,
}
CELL_SECONDS = 3600


def read_parameter_file(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold `name: value` lines, got a {type(content).__name__}")
    return {str(name): value for name, value in (content or {}).items()}


def run_notebooks(names: Sequence[str], parameters: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Each notebook gets the parameters that it declares. Returns the errors of those that failed."""
    sources = list(dict.fromkeys(map(_source, names or BUNDLED)))
    settings = _settings(sources, parameters, folder)
    folder.mkdir(parents=True, exist_ok=True)
    failures = {}
    for source, values in settings.items():
        print(f"Running {source.stem}", file=sys.stderr, flush=True)
        executed = folder / source.name
        with _own_kernel() as config:
            try:
                papermill.execute_notebook(
                    source, executed, values, kernel_name="python3", progress_bar=sys.stderr.isatty(),
                    execution_timeout=CELL_SECONDS, request_save_on_cell_execute=False, config=config,
                )  # fmt: skip
            except papermill.PapermillExecutionError as error:
                failures[source.stem] = f"{error.ename}: {error.evalue}"
            except (CellTimeoutError, DeadKernelError) as error:
                failures[source.stem] = str(error)
        write_page(executed)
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


def _settings(sources: Sequence[Path], parameters: Mapping[str, Any], folder: Path) -> dict[Path, dict[str, Any]]:
    declared = {source: list(papermill.inspect_notebook(str(source))) for source in sources}
    known = list(dict.fromkeys(name for names in declared.values() for name in names))
    for name in parameters:
        if name not in known:
            raise InputError(
                f"unknown parameter {name!r}.{did_you_mean(name, known)} "
                f"The parameters are {', '.join(known) or 'none'}"
            )
    settings = {}
    for source, names in declared.items():
        if (folder / source.name).resolve() == source:
            raise InputError(f"--out {folder} would overwrite the notebook {source}")
        if source.stem == "index" or [other.stem for other in sources].count(source.stem) > 1:
            raise InputError(f"{source} would share the page {source.stem}.html with another; rename it")
        values = {name: value for name, value in parameters.items() if name in names}
        if source.parent == bundled("notebooks") and source.stem in BUNDLED:
            BUNDLED[source.stem](**values)
            if "results" in names:
                values.setdefault("results", str(folder / f"{source.stem}.jsonl"))
        else:
            # As bare papermill does: a user's notebook may have no parser of its own.
            values = {name: _resolve_type(value) if isinstance(value, str) else value for name, value in values.items()}
        settings[source] = values
    return settings


def _resolve_type(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(value := ast.literal_eval(text), int | float | None):
            return value
    return text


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
