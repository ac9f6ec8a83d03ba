"""The launch_bounds notebook: what a bound does to registers, spills and occupancy."""

import html
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML
from plotly.subplots import make_subplots

from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import ARCHITECTURES
from perflab.backends.cuda.rtc import has_nvrtc
from perflab.core.errors import InputError
from perflab.core.layout import FLOAT_TYPES
from perflab.cudalab.records import BoundRecord, advice, bounds_cells, bounds_rows, bounds_table, read_bound_records
from perflab.cudalab.sweep import supported_architectures
from perflab.cudalab.sweep import sweep as compile_sweep
from perflab.experiments import voxel_bounds
from perflab.experiments.voxel_bounds import BOUNDS, NARROW, ORIGINAL, TUNED, TUNED_BOUND, Subject
from perflab.lab import parameters, style
from perflab.lab.notebook import Notebook, explore

MEASURES = {
    "registers (per thread)": lambda record: record.registers,
    "spill loads and stores (bytes)": lambda record: record.spill_bytes,
    "local loads in the inner loop (count)": lambda record: record.loop_local_loads,
    "occupancy (%)": lambda record: 100 * record.occupancy,
}
_LOOKS = (
    (style.BLUE, "circle"),
    (style.ORANGE, "square"),
    (style.GREEN, "diamond"),
    (style.PINK, "x"),
    (style.GREY, "star"),
)


class LaunchBounds(Notebook):
    def __init__(
        self, *, source: Any = None, kernel: Any = None, architectures: Any = "sm_70,sm_80,sm_90",
        dtype: Any = "float32", before: Any = 1024, after: Any = "512,256", sweep: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(None, "standard")
        self._source = None if parameters.is_unset(source) else Path(str(source))
        self._kernel = None if parameters.is_unset(kernel) else str(kernel)
        self._architectures = parameters.several("architectures", architectures, _architecture)
        self._dtype = parameters.choice("dtype", dtype, FLOAT_TYPES)
        self._before, self._afters = _bound("before", before), parameters.several("after", after, _bound, [1, 2])
        self._bounds = sorted({*BOUNDS, self._before, *self._afters}, reverse=True)
        if self._source and not self._source.is_file():
            raise InputError(f"parameter source: there is no file {self._source}")
        self._recorded: list[BoundRecord] = []
        if not parameters.is_unset(sweep):
            self._recorded = read_bound_records(Path(str(sweep)))
        elif not (self._source or has_nvrtc()):
            self._recorded = read_bound_records(voxel_bounds.shipped_sweep())
        self._is_ours = (
            any(r.source == ORIGINAL.file.name for r in self._recorded) if self._recorded else not self._source
        )

    @property
    def results(self) -> pd.DataFrame:
        """As `perflab.launch_bounds` gives them."""
        return bounds_table(self._records)

    def finding(self) -> None:
        parts = []
        for kernel in self._kernels[:2]:
            old, new = self._pair(kernel, self._records[0].arch)
            parts.append(
                f"at a bound of {new.bound} in place of {old.bound}, {kernel} goes from {old.spill_bytes} to "
                f"{new.spill_bytes} bytes of spills and from {old.occupancy:.0%} to {new.occupancy:.0%} occupancy"
            )
        self._finding(f"On {self._records[0].arch}, {'; '.join(parts)}.")

    def before_and_after(self) -> go.Figure:
        figure, architectures = self._panels(), self._swept_architectures
        for row, kernel in enumerate(self._kernels, start=1):
            pairs = [self._pair(kernel, architecture) for architecture in architectures]
            for column, measure in enumerate(MEASURES.values(), start=1):
                for side, (name, colour) in enumerate((("before", style.ORANGE), ("after", style.BLUE))):
                    values = [measure(pair[side]) for pair in pairs]
                    figure.add_bar(
                        x=architectures, y=[value or 0 for value in values], name=name, marker_color=colour,
                        text=["n/a" if value is None else f"{value:.0f}" for value in values], textposition="outside",
                        cliponaxis=False, legendgroup=name, showlegend=row == column == 1, row=row, col=column,
                    )  # fmt: skip
            figure.update_yaxes(
                title=f"{style.text(kernel)}<br>{pairs[0][0].bound} to {pairs[0][1].bound}", row=row, col=1
            )
        return self._finished(figure, "Before and after", len(self._kernels))

    def against_bound(self) -> go.Figure:
        figure = self._panels()
        for row, kernel in enumerate(self._kernels, start=1):
            for number, architecture in enumerate(self._swept_architectures):
                records = sorted(self._rivals(kernel, architecture), key=lambda record: record.bound)
                colour, symbol = _LOOKS[number % len(_LOOKS)]
                for column, measure in enumerate(MEASURES.values(), start=1):
                    figure.add_scatter(
                        x=[record.bound for record in records], y=[*map(measure, records)], name=architecture,
                        marker={"color": colour, "symbol": symbol, "size": 8}, mode="lines+markers",
                        legendgroup=architecture, showlegend=row == column == 1, row=row, col=column,
                    )  # fmt: skip
            figure.update_yaxes(title=style.text(kernel), row=row, col=1)
        figure.update_xaxes(dtick=256).update_xaxes(title="bound (threads)", row=len(self._kernels))
        return self._finished(figure, "Against the bound", len(self._kernels))

    def recommendations(self) -> Any:
        rows = [
            {
                "kernel": kernel,
                "architecture": architecture,
                "advice": advice(bounds_rows(self._rivals(kernel, architecture))),
            }
            for kernel in self._kernels
            for architecture in self._swept_architectures
        ]
        return _table(rows)

    def cures(self) -> Any:
        if not self._is_ours:
            return HTML("<p>These cures are shown for the trilinear kernels, when no source is given.</p>")
        architectures, rows = self._swept_architectures, []
        cures = {
            "as written": [r for r in self._records if r.bound == self._before],
            "lower bound": [r for r in self._records if r.bound == self._after(r.kernel)],
            "32-bit indices": self._swept(NARROW, architectures, self._dtype, [max(self._bounds)]),
            "tuned": self._swept(TUNED, architectures, self._dtype, [TUNED_BOUND]),
        }
        for architecture in architectures:
            for direction in ("forward", "backward"):
                for cure, records in cures.items():
                    own = [r for r in records if r.arch == architecture and r.kernel.endswith(direction)]
                    rows += [{"architecture": architecture, "kernel": r.kernel, "cure": cure, **_cells(r)} for r in own]
        return _table(rows)

    def times(self) -> Any:
        timed = [record for record in self._records if record.rounds]
        if not timed:
            return HTML(f"<p>{html.escape(self._provenance)} Fewer spills is evidence, not a speed-up.</p>")
        figure = go.Figure()
        for number, kernel in enumerate(self._kernels):
            own, (colour, symbol) = [r for r in timed if r.kernel == kernel], _LOOKS[number % len(_LOOKS)]
            x, y = [record.bound for record in own], [1e6 * (record.seconds or 0) for record in own]
            figure.add_scatter(x=x, y=y, name=style.text(kernel), marker={"color": colour, "symbol": symbol, "size": 9})
        figure.update_layout(
            xaxis_title="bound and block (threads)", yaxis={"title": "time (µs)", "rangemode": "tozero"}
        )
        return style.finished(figure, "Time against the bound", self._provenance)

    def explore(self) -> None:
        def draw(architecture: str, dtype: str, bound: int) -> list[Any]:
            records = self._swept(ORIGINAL, [architecture], dtype, [bound])
            figure = self._panels(rows=1)
            for column, measure in enumerate(MEASURES.values(), start=1):
                x, y = [style.text(record.kernel) for record in records], [*map(measure, records)]
                figure.add_bar(x=x, y=y, text=y, marker_color=style.BLUE, showlegend=False, row=1, col=column)
            return [self._finished(figure, f"A bound of {bound} on {architecture}", 1)]

        def controls(widgets: Any) -> dict[str, Any]:
            recorded = self._recorded
            choices = {
                "architecture": list(dict.fromkeys(r.arch for r in recorded)) or supported_architectures(),
                "dtype": FLOAT_TYPES if self._is_ours else [self._dtype],
                "bound": sorted({r.bound for r in recorded} or {*range(64, MAX_THREADS + 1, 64), *self._bounds}),
            }
            return {name: widgets.Dropdown(options=options) for name, options in choices.items()}

        explore(draw, controls, architecture=self._records[0].arch, dtype=self._dtype, bound=self._before)

    @cached_property
    def _records(self) -> list[BoundRecord]:
        return self._swept(ORIGINAL, self._architectures, self._dtype, self._bounds)

    def _swept(
        self, subject: Subject, architectures: Sequence[str], dtype: str, limits: Sequence[int]
    ) -> list[BoundRecord]:
        if self._source and not self._recorded:
            return compile_sweep(self._source, self._kernel, architectures, limits)
        if self._recorded:
            ours = [r for r in self._recorded if subject.holds(r, dtype)] if self._is_ours else self._recorded
            # A recording from a GPU has that GPU's architecture alone.
            records = [r for r in ours if r.arch in architectures] or ours
            records = [r for r in records if r.bound in limits or len(limits) > 1]
        else:
            records = voxel_bounds.study(subject, architectures, dtype, limits)
        chosen = [r for r in records if self._kernel in (None, r.kernel) or subject != ORIGINAL]
        if not chosen and subject == ORIGINAL:
            names = ", ".join(dict.fromkeys(record.kernel for record in records)) or f"none in {dtype} at {limits}"
            raise InputError(
                f"parameter kernel: the sweep has no {self._kernel or 'such rows'}. Kernels found: {names}"
            )
        return sorted(chosen, key=lambda record: record.kernel.endswith("backward"))

    @property
    def _kernels(self) -> list[str]:
        return list(dict.fromkeys(record.kernel for record in self._records))

    @property
    def _swept_architectures(self) -> list[str]:
        return list(dict.fromkeys(record.arch for record in self._records))

    def _rivals(self, kernel: str, architecture: str) -> list[BoundRecord]:
        """Of a recording that swept defines too, the first setting."""
        records = [r for r in self._records if (r.kernel, r.arch) == (kernel, architecture)]
        return [record for record in records if record.defines == records[0].defines]

    def _after(self, kernel: str) -> int:
        return self._afters[-1 if kernel.endswith("backward") else 0]

    def _pair(self, kernel: str, architecture: str) -> list[BoundRecord]:
        by_bound, wanted = (
            {r.bound: r for r in self._rivals(kernel, architecture)[::-1]},
            (self._before, self._after(kernel)),
        )
        if not set(wanted) <= set(by_bound):
            raise InputError(f"parameters before and after ask for {wanted}, and the sweep has {sorted(by_bound)}")
        return [by_bound[bound] for bound in wanted]

    def _panels(self, rows: int = 0) -> go.Figure:
        figure = make_subplots(
            rows or len(self._kernels), len(MEASURES), shared_yaxes="columns", column_titles=list(MEASURES)
        )
        return figure.update_annotations(font_size=12, yshift=14).update_yaxes(rangemode="tozero")

    def _finished(self, figure: go.Figure, title: str, rows: int) -> go.Figure:
        return style.finished(figure, title, self._compiled_by, 220 + 220 * rows).update_layout(margin_t=150)

    @property
    def _compiled_by(self) -> str:
        how = "replayed from a recorded compile" if self._recorded else "compiled here"
        return f"{how} by {self._records[0].compiler}" + f", in {self._dtype}" * self._is_ours

    @property
    def _provenance(self) -> str:
        gpu = next((record.gpu for record in self._records if record.rounds), None)
        timing = (
            f"Times {'replayed from' if self._recorded else 'measured on'} {gpu}." if gpu else "No times were taken."
        )
        return f"{self._compiled_by[0].upper()}{self._compiled_by[1:]}. {timing}"


def _architecture(name: str, value: Any) -> str:
    return parameters.choice(name, value, ARCHITECTURES)


def _bound(name: str, value: Any) -> int:
    return parameters.count(name, value, MAX_THREADS)


def _cells(record: BoundRecord) -> dict[str, str]:
    cells = bounds_cells(bounds_rows([record])[0])
    return {heading: cell for heading, cell in cells.items() if heading not in ("stack B", "shared B", "limited by")}


def _table(rows: list[dict[str, str]]) -> Any:
    return HTML(pd.DataFrame(rows).to_html(index=False, escape=True, border=0))
