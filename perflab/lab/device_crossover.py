"""The device_crossover notebook: from what size a GPU beats the CPU, with the data on either side."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.backends.cuda.specs import published_gpu, published_gpus
from perflab.backends.cuda.work import HOST_TERMS
from perflab.core.errors import InputError
from perflab.core.operation import OPERATIONS
from perflab.core.target import Gpu
from perflab.figures import result_figures, style, tables
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.measure.crossover import TITLES, cases, measure
from perflab.measure.records import Measurement, append_measurements
from perflab.measure.timeit.call import timeit
from perflab.measure.timing import Call, Effort, best
from perflab.runtime.planner import plan_for
from perflab.workloads.workload import Layer

MODELLED_BY_DEFAULT = "H100"
PARTS = {"transfer": style.ORANGE, "launch": style.SKY, "kernel": style.GREEN}
COLUMNS = "operation", "size", "megabytes", "gpu_kernel", "cpu", "transfer", "launch", "kernel"
_TRANSFER_TERMS, _LAUNCH_TERMS = ("copies", "upload bytes", "download bytes"), (*HOST_TERMS, "launches")


class DeviceCrossover(Notebook):
    def __init__(
        self,
        *,
        gpu: Any = None,
        megabytes: Any = 40,
        threads: Any = None,
        effort: Any = "standard",
        results: Any = None,
        replay: Any = None,
        run: Any = None,
    ) -> None:
        super().__init__(threads, effort, results, replay, run)
        self._named = None if parameters.is_unset(gpu) else published_gpu(str(gpu))
        self._cases = cases(1e6 * parameters.positive("megabytes", megabytes))
        if self._replayed and split(self._replayed).empty:
            raise InputError(f"parameter replay: there are no crossover measurements in {self._recording}")

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row for each size, with the seconds on the `cpu`, and the GPU's `transfer`, `launch` and `kernel`."""
        if self._replayed:
            return split(self._replayed)
        with self._on_threads():
            if self._is_modelled:
                return modelled(self._cases, self._modelled_gpu, self._effort)
            measurements = [replace(m, labels=self._labels) for m in measure(self._cases, self._effort)]
        if self._results_path:
            append_measurements(self._results_path, measurements)
        return split(measurements)

    def finding(self) -> None:
        groups = [(TITLES[name], rows) for name, rows in self.results.groupby("operation", sort=False)]
        on_device = {title: first_win(rows, rows.launch + rows.kernel) for title, rows in groups}
        from_host = {title: first_win(rows, rows[list(PARTS)].sum(axis=1)) for title, rows in groups}
        gpu = f"a modelled {self._modelled_gpu.name}" if self._is_modelled else "the GPU"
        self._finding(f"With the data on the GPU, {gpu} {_leads(on_device)}. With host data, it {_leads(from_host)}.")

    def times(self) -> go.Figure:
        cpu, gpu = self._sources
        figure, dash = self._panels(), "dash" if self._is_modelled else "solid"
        for column, (_, rows) in enumerate(self.results.groupby("operation", sort=False), start=1):
            series = (
                (f"CPU, {cpu}", rows.cpu, style.BLUE, "circle", "solid"),
                (f"GPU with data on the host, {gpu}", rows[list(PARTS)].sum(axis=1), style.ORANGE, "square", dash),
                (f"GPU with data on the device, {gpu}", rows.launch + rows.kernel, style.GREEN, "diamond", dash),
            )
            for name, seconds, colour, symbol, line in series:
                figure.add_scatter(
                    x=list(rows.megabytes),
                    y=list(seconds * 1e6),
                    text=list(rows["size"]),
                    name=style.text(name),
                    marker={"color": colour, "symbol": symbol, "size": 8},
                    line_dash=line,
                    legendgroup=name,
                    showlegend=column == 1,
                    row=1,
                    col=column,
                )
        figure.update_xaxes(style.log_axis("arrays (MB)") | {"dtick": 1}).update_yaxes(style.log_axis(""))
        figure.update_layout(yaxis_title="time for a call (µs)", legend={"orientation": "h", "y": -0.2})
        return style.finished(figure, "CPU against GPU", self._provenance, 560)

    def parts(self) -> go.Figure:
        figure = self._panels()
        for column, (_, rows) in enumerate(self.results.groupby("operation", sort=False), start=1):
            total = rows[list(PARTS)].sum(axis=1)
            for part, colour in PARTS.items():
                figure.add_bar(
                    x=[f"{size:.2g}" for size in rows.megabytes],
                    y=list(100 * rows[part] / total),
                    hovertext=[f"{seconds * 1e6:,.1f} µs" for seconds in rows[part]],
                    marker_color=colour,
                    name=style.text(f"{part}, {self._sources[1]}"),
                    legendgroup=part,
                    showlegend=column == 1,
                    row=1,
                    col=column,
                )
        figure.update_xaxes(title="arrays (MB)", type="category")
        figure.update_layout(
            barmode="stack", yaxis_title="share of the call (%)", legend={"orientation": "h", "y": -0.25}
        )
        return style.finished(
            figure,
            "Where a GPU call on host data spends its time",
            f"GPU {self._sources[1]}{''.join(self._caveats)}",
            520,
        )

    def explore(self) -> None:
        def draw(gpu: str, problem: str) -> list[Any]:
            with self._on_threads():
                return [result_figures.plan_bars(plan_for(problems[problem], gpu=published_gpu(gpu)), problem)]

        def controls(widgets: Any) -> dict[str, Any]:
            return {
                "gpu": widgets.Dropdown(options=list(published_gpus())),
                "problem": widgets.Dropdown(options=list(problems)),
            }

        problems: dict[str, Any] = {case.name: case.problem for case in self._cases}
        start = list(problems)[sum(case.problem.operation == "conv2d" for case in self._cases) // 2]
        explore(draw, controls, gpu=self._modelled_gpu.name, problem=start)

    @property
    def _modelled_gpu(self) -> Any:
        return self._named or published_gpu(MODELLED_BY_DEFAULT)

    @property
    def _is_modelled(self) -> bool:
        return not self._replayed and bool(self._named or device.why_unavailable())

    @property
    def _sources(self) -> tuple[str, str]:
        """Of the CPU's times, and of the GPU's."""
        if self._replayed:
            machine = self._replayed[0].machine
            return f"replayed from {machine['cpu']}", f"replayed from {machine['name']}"
        gpu = (
            f"modelled for {self._modelled_gpu.name}"
            if self._is_modelled
            else f"measured on {device.current().gpu.name}"
        )
        return f"measured on {host_target().name}", gpu

    @property
    def _provenance(self) -> str:
        threads = self._replayed[0].threads if self._replayed else self._threads
        sources = f"CPU times {self._sources[0]}, {threads} thread(s). GPU times {self._sources[1]}"
        return f"{sources}{''.join(self._caveats)}. Each measured time is the least of its samples."

    @property
    def _used(self) -> dict[str, Any]:
        return super()._used | ({"gpu": self._modelled_gpu.name} if self._is_modelled else {})

    def _panels(self) -> go.Figure:
        titles = [TITLES[operation] for operation in self.results.operation.unique()]
        return make_subplots(1, len(titles), shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.04)


def modelled(layers: Sequence[Layer], gpu: Gpu, effort: Effort) -> pd.DataFrame:
    """The CPU's times are still measured."""
    rows = []
    for layer, cpu_seconds in zip(layers, _cpu_seconds(layers, effort), strict=True):
        problem, plan = layer.problem, plan_for(layer.problem, device="cuda", gpu=gpu)
        terms = dict(plan[plan.chosen].terms)
        transfer = sum(terms.pop(term, 0) for term in _TRANSFER_TERMS)
        launch = sum(terms.pop(term, 0) for term in _LAUNCH_TERMS)
        heading = problem.operation, layer.name.partition(": ")[2], problem.least_bytes / 1e6, plan.chosen
        rows.append((*heading, cpu_seconds, transfer, launch, sum(terms.values())))
    return _table(rows)


def _cpu_seconds(layers: Sequence[Layer], effort: Effort) -> pd.Series:
    def calls(place: int) -> tuple[Call, Call]:
        problem = layers[place].problem
        operation, inputs = OPERATIONS[problem.operation], problem.random_inputs()
        ours = partial(operation.call(problem, inputs), device="cpu")
        return ours, lambda: np.asarray(operation.reference(problem, *inputs), problem.dtype)

    timing = timeit(
        {"the CPU": lambda ours, reference: ours()},
        inputs=calls,
        sizes={"place": range(len(layers))},
        reference=lambda ours, reference: reference(),
        effort=effort,
    )
    return timing.results.seconds


def split(measurements: Iterable[Measurement]) -> pd.DataFrame:
    """The kernel is timed by events. The launch is what a call adds to it, and the transfer what host arrays add."""
    rows = []
    for m in measurements:
        if m.gpu and "from_host" in m.gpu:
            kernel, (call, from_host, on_cpu) = best(m.rounds), (min(m.gpu[k]) for k in ("call", "from_host", "on_cpu"))
            parts = max(from_host - call, 0.0), max(call - kernel, 0.0), kernel
            rows.append(
                (m.operation, m.layer.partition(": ")[2], (m.least_bytes or 0) / 1e6, m.contender, on_cpu, *parts)
            )
    return _table(rows)


def first_win(rows: pd.DataFrame, gpu_seconds: pd.Series) -> Any:
    """The row of the least size from which the GPU stays ahead, or None."""
    behind = rows.megabytes[gpu_seconds >= rows.cpu]
    return next(rows[rows.megabytes > max(behind, default=0)].itertuples(), None)


def _leads(first_wins: Mapping[str, Any]) -> str:
    """`first_wins` has the `first_win` of each operation, by its title."""
    wins = [f"from {row.megabytes:.2g} MB for the {title}" for title, row in first_wins.items() if row]
    return f"beats the CPU {tables.listed(wins)}" if wins else "does not beat the CPU at the largest sizes tried"


def _table(rows: list[Any]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=COLUMNS)
