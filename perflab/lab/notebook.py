"""What every notebook shares: threads and effort, where results go, and how things are shown."""

import functools
import html
import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.io as pio
from IPython import get_ipython
from IPython.display import HTML, display

from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.pool import MAX_THREADS
from perflab.core.errors import InputError
from perflab.lab import parameters
from perflab.measure.calibration import ensure_calibrated
from perflab.measure.records import (
    Measurement,
    append_measurements,
    as_table,
    checked_labels,
    label_columns,
    latest_run,
    new_run,
    provenance,
    read_measurements,
    shortfall,
)
from perflab.measure.sweeps import benchmark
from perflab.measure.timing import EFFORTS
from perflab.runtime.state import get_num_threads, thread_count
from perflab.workloads.workload import Workload


def is_live() -> bool:
    """JupyterLab offers its kernel a keyboard, and papermill and nbconvert do not."""
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


class Notebook:
    """Making one only checks its parameters. The first figure that needs times takes them."""

    _labels: dict[str, Any]

    def __init_subclass__(cls) -> None:
        """Each notebook keeps its parameters as labels, and its `results` get a column for each."""
        cls.__init__ = _keeping_labels(cls.__init__)  # type: ignore[method-assign]
        if results := vars(cls).get("results"):
            labelled = type(results)(_with_labels(getattr(results, "func", None) or results.fget))
            labelled.__set_name__(cls, "results")
            cls.results = labelled  # type: ignore[attr-defined]

    def __init__(self, threads: Any, effort: Any, results: Any = None, replay: Any = None, operation: str = "") -> None:
        """Of a `replay` file, the last run's measurements whose operation starts with `operation` are used."""
        unset = parameters.is_unset(threads)
        self._threads = get_num_threads() if unset else parameters.count("threads", threads, MAX_THREADS)
        self._effort_name = parameters.choice("effort", effort, EFFORTS)
        self._effort = EFFORTS[self._effort_name]
        self._replayed: list[Measurement] = []
        self._caveats: list[str] = []
        if not parameters.is_unset(replay):
            last = latest_run(read_measurements(Path(str(replay))))
            self._caveats += [f"; the run did not finish, and has {part}" for part in [shortfall(last)] if part]
            timed = {m.layer for m in last if m.chosen and m.operation.startswith(operation)}
            self._replayed = [m for m in last if m.layer in timed]
            if not timed:
                raise InputError(f"parameter replay: the last run in {replay} has no {operation} measurements")
        self._results_path = None if parameters.is_unset(results) else Path(str(results))
        if get_ipython():
            # The second renderer embeds plotly.js once, which is what draws the exported page offline.
            pio.renderers.default = "plotly_mimetype" if is_live() else "plotly_mimetype+notebook"
            for name in ("plotly_mimetype", "notebook"):
                pio.renderers[name].config = {"displaylogo": False, "showSendToCloud": False}

    @property
    def _measured_on(self) -> str:
        if self._replayed:
            machines = {f"{m.machine['name']}, {m.threads} thread(s)" for m in self._replayed}
            return f"replayed from {' and '.join(sorted(machines))}" + "".join(self._caveats)
        return f"measured on {host_target().name}, {self._threads} thread(s)" + "".join(self._caveats)

    @property
    def _provenance(self) -> str:
        return f"Times {self._measured_on}."

    def _on_threads(self) -> AbstractContextManager[None]:
        return thread_count(self._threads)

    def _benchmark(self, workload: Workload) -> pd.DataFrame:
        table = as_table(self._replayed)
        if not self._replayed:
            with self._on_threads():
                ensure_calibrated(progress=is_live())
                table = benchmark(
                    workload, out=self._results_path, effort=self._effort_name, progress=is_live(), labels=self._labels
                )
        self._caveats += ["; the host was busy, so its limits read too low"] * bool(table.busy.any())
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
                    run=run, workload=operation, layers=len(cases), layer=name, operation=operation, problem=name,
                    problem_fields=case, contenders=len(rows), contender=each, chosen=each == chosen, rounds=rounds,
                    labels=self._labels, **where,
                )
                for each, rounds in zip(rows[contender], rows.rounds, strict=True)
            ]  # fmt: skip
        if self._results_path:
            append_measurements(self._results_path, measurements)

    def _finding(self, text: str) -> None:
        """The report's index finds this by its metadata."""
        text = f"{text} {self._provenance}"
        display(HTML(f"<p><strong>Finding.</strong> {html.escape(text)}</p>"), metadata={"perflab_finding": text})


def _keeping_labels(initialise: Callable[..., None]) -> Callable[..., None]:
    def label(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(label, value))
        return value.name if isinstance(value, Workload) else parameters.literal(value)

    @functools.wraps(initialise)
    def keeping(self: Notebook, *args: Any, **given: Any) -> None:
        initialise(self, *args, **given)
        bound = inspect.signature(initialise).bind(self, *args, **given)
        bound.apply_defaults()
        # `results` and `replay` say where the samples are, and not what was measured.
        kept = {name: value for name, value in bound.arguments.items() if name not in ("self", "results", "replay")}
        self._labels = checked_labels({name: label(value) for name, value in kept.items()}) or {}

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


def explore(draw: Callable[..., list[Any]], controls: Callable[[Any], dict[str, Any]], **start: Any) -> None:
    """Show `draw(**start)`. In live JupyterLab, the widgets that `controls(ipywidgets)` makes redraw it.

    A batch run makes no widgets: they export blank, and an error inside one would not fail the run.
    """
    if not is_live():
        display(*draw(**start))
        return
    import ipywidgets

    widgets, output = controls(ipywidgets), ipywidgets.Output()

    def redraw(_: object = None) -> None:
        with output:
            output.clear_output(wait=True)
            try:
                display(*draw(**{name: widget.value for name, widget in widgets.items()}))
            except (InputError, MemoryError) as error:
                print(error)

    for name, widget in widgets.items():
        if hasattr(widget, "max"):
            widget.max, widget.min = max(widget.max, start[name]), min(widget.min, start[name])
            widget.continuous_update = False
        widget.value, widget.description = start[name], name.replace("_", " ")
        widget.style.description_width = "7em"
        widget.observe(redraw, "value")
    display(ipywidgets.Box(list(widgets.values()), layout={"flex_flow": "row wrap"}), output)
    redraw()
