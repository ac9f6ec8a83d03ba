"""What every notebook shares: threads and effort, where results go, and how things are shown."""

import html
from collections.abc import Callable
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
from perflab.measure.records import Measurement, as_table, latest_run, read_measurements, shortfall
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
                table = benchmark(workload, out=self._results_path, effort=self._effort_name, progress=is_live())
        self._caveats += ["; the host was busy, so its limits read too low"] * bool(table.busy.any())
        return table

    def _finding(self, text: str) -> None:
        """The report's index finds this by its metadata."""
        text = f"{text} {self._provenance}"
        display(HTML(f"<p><strong>Finding.</strong> {html.escape(text)}</p>"), metadata={"perflab_finding": text})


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
