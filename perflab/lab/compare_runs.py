"""The compare_runs notebook: before and after."""

import html
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML

from perflab.core.errors import InputError
from perflab.figures import style, tables
from perflab.lab.base import parameters
from perflab.lab.base.notebook import Notebook, shows_progress
from perflab.lab.base.replay import Recorded
from perflab.measure.comparison import ALL_LAYERS, Comparison, compare, compare_measurements, no_comparison
from perflab.measure.gate import SUMMARY
from perflab.measure.records import shortfall
from perflab.measure.sweeps import benchmark
from perflab.workloads.workload import load_workload

VERDICTS = {
    "slower": (style.RED, "triangle-up"),
    "faster": (style.BLUE, "triangle-down"),
    "no clear change": (style.GREY, "circle"),
    "too noisy": (style.ORANGE, "x"),
}
# The finding names at most so many of the rows that are slower.
MAX_NAMED = 3


class CompareRuns(Notebook):
    def __init__(
        self,
        *,
        old: Any = None,
        new: Any = None,
        threshold: Any = None,
        workload: Any = "resnet18",
        threads: Any = None,
        effort: Any = "standard",
        old_run: Any = None,
        new_run: Any = None,
    ) -> None:
        super().__init__(threads, effort)
        self._threshold = None if parameters.is_unset(threshold) else parameters.positive("threshold", threshold)
        sides = {"old": (old, old_run), "new": (new, new_run)}
        self._sides = {
            side: Recorded(path, run, f"{side}_run")
            for side, (path, run) in sides.items()
            if not parameters.is_unset(path)
        }
        self._picks_runs = not (parameters.is_unset(old_run) and parameters.is_unset(new_run))
        if len(self._sides) == 1 or (self._picks_runs and not self._sides):
            raise InputError(f"parameters old and new go together, got old={old!r} and new={new!r}")
        for recorded in self._sides.values():
            if recorded.measurements:
                recorded.refuse_ignored(
                    {n: v for n, v in self._chosen.items() if n in ("workload", "threads", "effort")}
                )
        self._replayed = [m for recorded in self._sides.values() for m in recorded.measurements]
        self._workload = None if self._sides else load_workload(workload)

    @cached_property
    def comparison(self) -> Comparison:
        if self._workload is None:
            before, after = self._sides.values()
            if reasons := _reasons_of_empty_gate(before, after):
                return no_comparison(self._threshold, *reasons)
            if not self._picks_runs:
                return compare(before.path, after.path, self._threshold)
            if cut := [side for side, recorded in self._sides.items() if shortfall(recorded.measurements)]:
                return no_comparison(self._threshold, f"The {cut[0]} run is not whole.")
            return compare_measurements(before.measurements, after.measurements, threshold=self._threshold)
        with tempfile.TemporaryDirectory() as folder:
            old, new = Path(folder, "old.jsonl"), Path(folder, "new.jsonl")
            for path in (old, new):
                benchmark(
                    self._workload,
                    out=path,
                    effort=self._effort_name,
                    threads=self._threads,
                    peers=False,
                    progress=shows_progress(),
                )
            return compare(old, new, self._threshold)

    @property
    def results(self) -> pd.DataFrame:
        return self.comparison.table

    def finding(self) -> None:
        notes = list(self.comparison.notes)
        if self.comparison.verdict == "regression":
            text = f"There is a regression: {self._slower_rows()}."
        elif self.comparison.verdict == "no regression":
            faster = ((self.results.verdict == "faster") & (self.results.layer != ALL_LAYERS)).sum()
            text = f"There is no regression: no {self._subject} is clearly slower."
            if faster:
                text += f" The new run is clearly faster on {tables.counted(faster, self._subject)}."
        else:
            # Where anything was timed, the first note says how much, and the doubts follow it.
            reason = notes.pop(0 if self.results.empty else 1)
            text = f"The runs could not be compared: {reason[0].lower()}{reason[1:]}"
        sides = [f"{side.capitalize()}: {recorded}." for side, recorded in self._sides.items()]
        self._finding(text, *notes, *(sides or ["These are two runs of the same code."]))

    def _slower_rows(self) -> str:
        slower = self.results[self.results.verdict == "slower"].sort_values("change", ascending=False)
        layers, total = slower[slower.layer != ALL_LAYERS], slower[slower.layer == ALL_LAYERS]
        parts = [f"{row.layer} is {row.change:.0%} slower" for row in layers.head(MAX_NAMED).itertuples()]
        if len(layers) > MAX_NAMED:
            parts.append(f"the table has {len(layers) - MAX_NAMED} more")
        parts += [f"all layers together are {change:.0%} slower" for change in total.change]
        return tables.listed(parts)

    @property
    def _provenance(self) -> str:
        if self.results.empty:
            return "No times are shown."
        return f"Times {self._measured_on}. Each is the mean of the fastest quarter of its rounds."

    @property
    def _used(self) -> dict[str, Any]:
        files = {side: f"{recorded.path} ({recorded.run})" for side, recorded in self._sides.items()}
        return (files or super()._used) | {"threshold": self.comparison.threshold}

    def table(self) -> Any:
        """Every change, with its interval and its verdict."""
        if self.results.empty:
            return HTML(f"<p>{style.text(' '.join(self.comparison.notes))}</p>")
        rows = [
            {
                self._subject: row.layer,
                "old": tables.duration(row.old_seconds),
                "new": tables.duration(row.new_seconds),
                "change": f"{row.change:+z.0%}",
                "interval": f"{row.low:+z.0%} to {row.high:+z.0%}",
                "verdict": row.verdict,
            }
            for row in self.results.itertuples()
        ]
        return HTML(pd.DataFrame(rows).to_html(index=False, border=0))

    def changes(self) -> go.Figure | None:
        """None if the runs could not be compared."""
        if self.results.empty:
            return None
        figure = go.Figure()
        for verdict, (colour, symbol) in VERDICTS.items():
            rows = self.results[self.results.verdict == verdict]
            interval = {
                "array": list((rows.high - rows.change) * 100),
                "arrayminus": list((rows.change - rows.low) * 100),
            }
            figure.add_scatter(
                x=list(rows.layer.map(style.text)),
                y=list(rows.change * 100),
                error_y=interval,
                name=verdict,
                mode="markers",
                marker={"color": colour, "symbol": symbol, "size": 10},
            )
        figure.add_hline(
            self.comparison.threshold * 100,
            line={"color": style.GREY, "dash": "dot"},
            annotation_text="threshold",
            annotation_position="right",
        )
        # The points set the range. A wide interval runs off the plot, and the table has its ends.
        points = [0, self.comparison.threshold, *self.results.change]
        reach = (self.results.high - self.results.change).median()
        margin = min(max(1.5 * reach, 0.02), 1.0)
        ends = [100 * (min(points) - margin), 100 * (max(points) + margin)]
        figure.update_layout(
            xaxis=self._layer_axis(), yaxis={"title": "change in time (%)", "range": ends}, showlegend=True
        )
        return style.finished(figure, "Change from the old run to the new", self._measured_on)

    def times(self) -> go.Figure | None:
        if self.results.empty:
            return None
        figure, layers = go.Figure(), self.results[self.results.layer != ALL_LAYERS]
        for run, symbol in (("old", "circle-open"), ("new", "circle")):
            for kernel in style.in_legend_order(layers[f"{run}_kernel"]):
                rows = layers[layers[f"{run}_kernel"] == kernel]
                figure.add_scatter(
                    x=list(rows.layer.map(style.text)),
                    y=list(rows[f"{run}_seconds"] * 1e6),
                    mode="markers",
                    name=run if self.comparison.paired else f"{style.text(kernel)}, {run}",
                    marker={"color": style.colour(kernel), "symbol": symbol, "size": 14 if run == "old" else 8},
                )
        figure.update_layout(xaxis=self._layer_axis(), yaxis=style.log_axis("time (µs)"))
        return style.finished(
            figure,
            "Before and after" if self.comparison.paired else "Before and after, by chosen kernel",
            self._measured_on,
        )

    def changed_choices(self) -> Any:
        def shown(table: pd.DataFrame, columns: str) -> str:
            return table[columns.split()].to_html(index=False, border=0, formatters={"change": "{:+z.0%}".format})

        if self.results.empty:
            return None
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

    @property
    def _subject(self) -> str:
        return "benchmark" if self.comparison.paired else "layer"

    def _layer_axis(self) -> dict[str, Any]:
        return style.layer_axis(self.results.layer, self._subject)


def _reasons_of_empty_gate(old: Recorded, new: Recorded) -> list[str]:
    """A gate that could time nothing leaves two empty files, and says why only in the summary beside them."""
    summary = new.path.with_name(SUMMARY)
    if old.measurements or new.measurements or not summary.is_file():
        return []
    heading, *paragraphs = summary.read_text("utf-8", "replace").strip().split("\n\n")
    return list(map(html.unescape, paragraphs)) if heading.endswith("could not compare") else []
