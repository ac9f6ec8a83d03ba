"""What every notebook shares: threads and effort, where results go, and how things are shown."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.io as pio
from IPython import get_ipython
from IPython.display import display

from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.pool import MAX_THREADS
from perflab.core.errors import InputError
from perflab.figures.findings import USED, Finding
from perflab.figures.style import PLOT_CONFIG
from perflab.lab.base import parameters
from perflab.lab.base.controls import is_live
from perflab.lab.base.replay import Recorded
from perflab.measure.calibration import ensure_calibrated
from perflab.measure.records import (
    Measurement,
    append_measurements,
    as_table,
    checked_labels,
    label_columns,
    new_run,
    provenance,
)
from perflab.measure.reporting import is_in_report
from perflab.measure.sweeps import benchmark
from perflab.measure.timing import EFFORTS
from perflab.runtime.state import get_num_threads, thread_count
from perflab.workloads.workload import Workload

# These say where the samples are, and not what was measured.
_PLACES = "results", "replay", "run", "old_run", "new_run"
# The label of a larger array is its type and shape.
_MOST_LISTED = 64


def shows_progress() -> bool:
    return is_live() or is_in_report()


class Notebook:
    """Making one only checks its parameters. The first figure that needs times takes them."""

    _labels: dict[str, Any]
    # The parameters that the user set, less the places.
    _chosen: dict[str, Any]
    _statistic = "Each time is the least of its samples."

    def __init_subclass__(cls) -> None:
        """Each notebook keeps its parameters as labels, and its `results` get a column for each."""
        cls.__init__ = _keeping_labels(cls.__init__)  # type: ignore[method-assign]
        if results := vars(cls).get("results"):
            labelled = type(results)(_with_labels(getattr(results, "func", None) or results.fget))
            labelled.__set_name__(cls, "results")
            cls.results = labelled  # type: ignore[attr-defined]

    def __init__(
        self, threads: Any, effort: Any, results: Any = None, replay: Any = None, run: Any = None, operation: str = ""
    ) -> None:
        """Of a `replay` file's `run`, the measurements whose operation starts with `operation` are used."""
        unset = parameters.is_unset(threads)
        self._threads = get_num_threads() if unset else parameters.count("threads", threads, MAX_THREADS)
        self._effort_name = parameters.choice("effort", effort, EFFORTS)
        self._effort = EFFORTS[self._effort_name]
        self._replayed: list[Measurement] = []
        self._caveats: list[str] = []
        self._results_path = None if parameters.is_unset(results) else Path(str(results))
        self._recording = None if parameters.is_unset(replay) else Recorded(replay, run)
        if recording := self._recording:
            timed = {m.layer for m in recording.measurements if m.chosen and m.operation.startswith(operation)}
            self._replayed = [m for m in recording.measurements if m.layer in timed]
            if not timed:
                raise InputError(f"parameter replay: there are no {operation or 'timed'} layers in {recording}")
            recording.refuse_ignored(self._chosen | ({"results": results} if self._results_path else {}))
            self._caveats.append(f"; {recording}")
        elif not parameters.is_unset(run):
            raise InputError("parameter run picks a run of the file in replay, and there is no replay")
        if hasattr(get_ipython(), "kernel"):
            for name in ("plotly_mimetype", "notebook"):
                pio.renderers[name].config = PLOT_CONFIG | (pio.renderers[name].config or {})
            if not (is_live() or is_in_report()):
                # After bare papermill, the second renderer's plotly.js is what draws nbconvert's own page offline.
                pio.renderers.default = "plotly_mimetype+notebook"

    @property
    def _measured_on(self) -> str:
        if self._replayed:
            machines = {f"{m.machine['name']}, {m.threads} thread(s)" for m in self._replayed}
            return f"replayed from {' and '.join(sorted(machines))}" + "".join(self._caveats)
        return f"measured on {host_target().name}, {self._threads} thread(s)" + "".join(self._caveats)

    @property
    def _provenance(self) -> str:
        return f"Times {self._measured_on}. {self._statistic}"

    @property
    def _used(self) -> dict[str, Any]:
        """The parameters as they took effect."""
        if recording := self._recording:
            settings = {name: value for name, value in recording.settings().items() if name in self._labels}
            return {"replay": str(recording.path), "run": recording.run} | settings
        used = self._labels | ({"threads": self._threads} if "threads" in self._labels else {})
        return {name: value for name, value in used.items() if value is not None}

    def _on_threads(self) -> AbstractContextManager[None]:
        return thread_count(self._threads)

    def _benchmark(self, workload: Workload) -> pd.DataFrame:
        table = as_table(self._replayed)
        if not self._replayed:
            with self._on_threads():
                ensure_calibrated(progress=shows_progress())
                table = benchmark(
                    workload,
                    out=self._results_path,
                    effort=self._effort_name,
                    progress=shows_progress(),
                    labels=self._labels,
                )
        if table.busy.any():
            self._caveats.append("; the host was busy, so its limits read too low")
        return table

    def _record(self, operation: str, table: pd.DataFrame, contender: str, fields: Sequence[str], chosen: str) -> None:
        """Adds an experiment's `rounds` to the results file. The columns named in `fields` tell its cases apart."""
        cases, run, measurements = table.groupby(list(fields)), new_run(), []
        with self._on_threads():
            where = provenance()
        for _, rows in cases:
            case = rows[list(fields)].to_dict("records")[0]
            name = ", ".join(f"{field}={value}" for field, value in case.items())
            measurements += [
                Measurement(
                    run=run,
                    workload=operation,
                    layers=len(cases),
                    layer=name,
                    operation=operation,
                    problem=name,
                    problem_fields=case,
                    contenders=len(rows),
                    contender=each,
                    chosen=each == chosen,
                    rounds=rounds,
                    labels=self._labels,
                    **where,
                )
                for each, rounds in zip(rows[contender], rows.rounds, strict=True)
            ]
        if self._results_path:
            append_measurements(self._results_path, measurements)

    def _finding(self, text: str, *notes: str) -> None:
        """`text` is one or two sentences. The `notes` go under it, with where the times come from."""
        shown = Finding(text, " ".join(filter(None, [*notes, self._provenance])))
        display(shown, metadata=shown.metadata | {USED: self._used})


def _keeping_labels(initialise: Callable[..., None]) -> Callable[..., None]:
    def label(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(label, value))
        if isinstance(value, dict):
            return {key: label(each) for key, each in value.items()}
        is_array = hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple)
        if is_array and math.prod(value.shape) > _MOST_LISTED:
            return f"{value.dtype}{list(value.shape)}"
        return value.name if isinstance(value, Workload) else parameters.literal(value)

    @functools.wraps(initialise)
    def keeping(self: Notebook, *args: Any, **given: Any) -> None:
        signature = inspect.signature(initialise)
        bound = signature.bind(self, *args, **given)
        bound.apply_defaults()
        kept = {name: label(value) for name, value in bound.arguments.items() if name not in ("self", *_PLACES)}
        # A notebook passes on all its parameters, whether or not its user has set them.
        passes_all = given.keys() >= kept.keys()
        self._labels = checked_labels(kept) or {}
        self._chosen = {
            name: value
            for name, value in kept.items()
            if name in given and not parameters.is_unset(value)
            if not (passes_all and value == signature.parameters[name].default)
        }
        initialise(self, *args, **given)

    return keeping


def _with_labels(results: Callable[[Any], pd.DataFrame]) -> Callable[[Any], pd.DataFrame]:
    @functools.wraps(results)
    def labelled(self: Notebook) -> pd.DataFrame:
        table = results(self)
        # Measurements bring their own, which for a replay are those of the recorded run.
        recorded = {name for labels in table.get("labels", ()) for name in labels or ()}
        columns = label_columns({name: value for name, value in self._labels.items() if name not in recorded}, table)
        return table.assign(**{name: [value] * len(table) for name, value in columns.items()})

    return labelled
