"""The compare_runs notebook: before and after."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML

from perflab.core.errors import InputError
from perflab.lab import parameters, style
from perflab.lab.notebook import Notebook
from perflab.measure.comparison import ALL_LAYERS, Comparison, compare
from perflab.measure.records import latest_run, read_measurements
from perflab.measure.sweeps import benchmark
from perflab.workloads.workload import load_workload

VERDICTS = {
    "slower": (style.RED, "triangle-up"),
    "faster": (style.BLUE, "triangle-down"),
    "no clear change": (style.GREY, "circle"),
    "too noisy": (style.ORANGE, "x"),
}


class CompareRuns(Notebook):
    def __init__(
        self, *, old: Any = None, new: Any = None, threshold: Any = 0.1, workload: Any = "resnet18",
        threads: Any = None, effort: Any = "standard",
    ) -> None:  # fmt: skip
        super().__init__(threads, effort)
        self._threshold = parameters.positive("threshold", threshold)
        self._files = [Path(str(path)) for path in (old, new) if not parameters.is_unset(path)]
        if len(self._files) == 1:
            raise InputError(f"parameters old and new go together, got old={old!r} and new={new!r}")
        self._replayed = [m for path in self._files for m in latest_run(read_measurements(path))]
        self._workload = None if self._files else load_workload(workload)

    @cached_property
    def comparison(self) -> Comparison:
        if self._workload is None:
            return compare(self._files[0], self._files[1], self._threshold)
        with tempfile.TemporaryDirectory() as folder:
            old, new = Path(folder, "old.jsonl"), Path(folder, "new.jsonl")
            for path in (old, new):
                benchmark(
                    self._workload,
                    out=path,
                    effort=self._effort_name,
                    threads=self._threads,
                    peers=False,
                    progress=False,
                )
            return compare(old, new, self._threshold)

    @property
    def results(self) -> pd.DataFrame:
        return self.comparison.table

    def finding(self) -> None:
        layers = self.results[self.results.layer != ALL_LAYERS]
        runs = " against ".join(path.name for path in reversed(self._files)) or "Two runs of the same code"
        slower, faster = ((layers.verdict == verdict).sum() for verdict in ("slower", "faster"))
        counts = f"{slower} slower, {faster} faster"
        counts += "." if self.comparison.paired else f", {len(self._changed())} with another kernel."
        self._finding(
            " ".join([f"{runs}: {self.comparison.verdict}.", *self.comparison.notes, *[counts] * bool(len(layers))])
        )

    def changes(self) -> go.Figure:
        figure = go.Figure()
        for verdict, (colour, symbol) in VERDICTS.items():
            rows = self.results[self.results.verdict == verdict]
            interval = {
                "array": list((rows.high - rows.change) * 100),
                "arrayminus": list((rows.change - rows.low) * 100),
            }
            figure.add_scatter(
                x=list(rows.layer.map(style.text)), y=list(rows.change * 100), error_y=interval, name=verdict,
                mode="markers", marker={"color": colour, "symbol": symbol, "size": 10},
            )  # fmt: skip
        figure.add_hline(
            self._threshold * 100,
            line={"color": style.GREY, "dash": "dot"},
            annotation_text="threshold",
            annotation_position="right",
        )
        figure.update_layout(xaxis=self._layer_axis(), yaxis_title="change in time (%)", showlegend=True)
        return style.finished(figure, "Change from the old run to the new", self._measured_on)

    def times(self) -> go.Figure:
        figure, layers = go.Figure(), self.results[self.results.layer != ALL_LAYERS]
        for run, symbol in (("old", "circle-open"), ("new", "circle")):
            for kernel in style.in_legend_order(layers[f"{run}_kernel"]):
                rows = layers[layers[f"{run}_kernel"] == kernel]
                figure.add_scatter(
                    x=list(rows.layer.map(style.text)), y=list(rows[f"{run}_seconds"] * 1e6), mode="markers",
                    name=run if self.comparison.paired else f"{style.text(kernel)}, {run}",
                    marker={"color": style.colour(kernel), "symbol": symbol, "size": 14 if run == "old" else 8},
                )  # fmt: skip
        figure.update_layout(xaxis=self._layer_axis(), yaxis=style.log_axis("time (µs)"))
        return style.finished(
            figure, "Before and after" + ", by chosen kernel" * (not self.comparison.paired), self._measured_on
        )

    def changed_choices(self) -> Any:
        def shown(table: pd.DataFrame, columns: str) -> str:
            return table[columns.split()].to_html(index=False, border=0, formatters={"change": "{:+.0%}".format})

        if self.comparison.paired:
            return HTML("<p>A gate times whole calls, and does not see which kernel they chose.</p>")
        changed, unchosen = self._changed(), self.comparison.unchosen.rename(columns={"new_kernel": "kernel"})
        text = "<p>No layer changed kernel.</p>"
        if len(changed):
            text = shown(changed, "layer old_kernel new_kernel change verdict")
        if len(unchosen):
            text += f"<p>Slower, but not chosen:</p>{shown(unchosen, 'layer kernel change')}"
        return HTML(text)

    def _changed(self) -> pd.DataFrame:
        return self.results[self.results.old_kernel != self.results.new_kernel]

    def _layer_axis(self) -> dict[str, Any]:
        title = "benchmark" if self.comparison.paired else "layer"
        return {"title": title, "type": "category", "categoryarray": list(self.results.layer.map(style.text))}
