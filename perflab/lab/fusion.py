"""The fusion notebook: the life of a fused function, and where fusing starts to pay."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perflab.core.errors import FusionError, as_input_error
from perflab.figures import result_figures, style, tables
from perflab.fusion.fuse import fuse
from perflab.fusion.plan import FusionPlan
from perflab.fusion.samples import FORMULAS, Formula
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.measure.timeit.call import timeit
from perflab.measure.timeit.outcome import OWN_COLUMNS
from perflab.measure.timing import Effort, wall_seconds
from perflab.runtime.explain import explain

EVENTS = {
    "profile": style.GREY,
    "compile": style.RED,
    "fast": style.BLUE,
    "guard miss": style.ORANGE,
    "fallback": style.PINK,
}
SYMBOLS = dict(zip(EVENTS, ("circle", "star", "diamond", "square", "x"), strict=True))
MAX_PROFILED_CALLS = 2000
CALLS_PER_PHASE = 20


class _Coverage(NamedTuple):
    """Whether any of a function becomes a loop, and a sentence on what is `left` to NumPy, if anything is."""

    has_loop: bool
    left: str = ""

    @staticmethod
    def of(formula: Formula) -> "_Coverage":
        with np.errstate(all="ignore"):
            with as_input_error(f"{formula.name} fails in plain NumPy, on rows of float32"):
                formula.function(*formula.inputs(16))
            try:
                fuse(formula.function, strict=True)(*formula.inputs(16))
            except FusionError as error:
                groups = cast(FusionPlan, explain(fuse(formula.function), *formula.inputs(16))).groups
                breaks = "; ".join(f"{group.reason}, at {group.line}" for group in groups if group.reason)
                has_loop = bool(breaks) and not all(group.reason for group in groups)
                return _Coverage(has_loop, f"Left to NumPy: {breaks}." if has_loop else f"{str(error).rstrip('.')}.")
        return _WHOLE


_WHOLE = _Coverage(has_loop=True)


class Fusion(Notebook):
    def __init__(
        self,
        *,
        formula: Any = "triplet_margin",
        elements: Any = 4194304,
        threads: Any = None,
        effort: Any = "standard",
        results: Any = None,
    ) -> None:
        super().__init__(threads, effort, results)
        self._formula = FORMULAS[parameters.choice("formula", formula, FORMULAS)]
        self._elements = parameters.count("elements", elements, 1 << 28)

    @cached_property
    def results(self) -> pd.DataFrame:
        """`seconds`, and `speedup` over NumPy with its interval, by `contender` and `elements`."""
        table = self._timed(self._formula)
        self._record(self._formula.name, table, "contender", ["elements"], chosen="perflab")
        return table

    def finding(self) -> None:
        largest = self._largest(self.results)
        ours, even = largest.loc["perflab"], break_even(self.results)
        pays = f"Fusing pays from {even:,} elements up." if even else "Fusing does not pay at that size."
        self._finding(
            f"On {self._elements:,} float32 elements, the fused {self._formula.name} runs "
            f"{tables.ratio(ours.speedup)} times as fast as NumPy. {pays}",
            f"The interval of that gain is {tables.ratio(ours.speedup_low)} to {tables.ratio(ours.speedup_high)}.",
            f"At that size, {result_figures.against_peers(largest.seconds.to_dict())}.",
        )

    def plan(self, function: Callable[..., Any] | None = None) -> Any:
        formula = Formula.of(function) if function else self._formula
        return explain(fuse(formula.function), *formula.inputs(self._elements))

    def groups(self, function: Callable[..., Any], *arguments: Any) -> go.Figure:
        """What is fused and what is left to NumPy, in the order that it runs."""
        plan, figure = cast(FusionPlan, explain(fuse(function), *arguments)), go.Figure()
        for place, group in enumerate(plan.groups):
            shape = " x ".join(map(str, group.shape)) or "one number"
            fused = f"{textwrap.shorten(', '.join(group.operations), 80)}, over {shape}"
            name = "left to NumPy" if group.reason else "one fused group"
            figure.add_bar(
                x=[1],
                y=[place + 1],
                orientation="h",
                name=name,
                legendgroup=name,
                showlegend=name not in [trace.name for trace in figure.data],
                text=style.text(f"{group.line}: {group.reason}" if group.reason else fused),
                insidetextanchor="start",
                marker_color=style.colour("numpy" if group.reason else "fused"),
                hoverinfo="text",
            )
        if not plan.groups:
            figure.add_annotation(text=style.text(plan.status), showarrow=False)
        steps = {"title": "step (number)", "autorange": "reversed", "dtick": 1}
        figure.update_layout(barmode="overlay", xaxis_visible=False, yaxis=steps, showlegend=True)
        title, height = f"Groups: {Formula.of(function).name}", 200 + 45 * max(len(plan.groups), 1)
        return style.finished(figure, title, "traced, with nothing timed", height)

    def timeline(self) -> go.Figure:
        calls = call_timeline(self._formula.name, self._elements, self._threads)
        figure = go.Figure()
        for event, colour in EVENTS.items():
            rows = calls[calls.event == event]
            marker = {"color": colour, "symbol": SYMBOLS[event], "size": 13 if event == "compile" else 7}
            figure.add_scatter(
                x=list(rows.index + 1),
                y=list(rows.seconds * 1e3),
                name=event,
                mode="markers",
                marker=marker,
                hovertext=list(rows.note),
            )
        figure.update_layout(xaxis_title="call (number)", yaxis=style.log_axis("time (ms)"), showlegend=True)
        return style.finished(figure, f"Call by call: {self._formula.name}", self._measured_on)

    def times(self, function: Callable[..., Any] | None = None) -> go.Figure:
        """For the notebook's formula, or for a function of float32 arrays. The title says whether it fused."""
        if not function:
            return self._against_size(self._formula, self.results)
        formula = Formula.of(function)
        coverage = _Coverage.of(formula)
        return self._against_size(formula, self._timed(formula, coverage=coverage), coverage)

    def explore(self) -> None:
        def draw(formula: str) -> list[Any]:
            return [self._against_size(FORMULAS[formula], self._timed(FORMULAS[formula], peers=False))]

        start = next(name for name in ("gelu", "swiglu") if name != self._formula.name)
        explore(draw, lambda widgets: {"formula": widgets.Dropdown(options=list(FORMULAS))}, formula=start)

    def _largest(self, table: pd.DataFrame) -> pd.DataFrame:
        return table[table.elements == self._elements].set_index("contender")

    def _timed(self, formula: Formula, peers: bool = True, coverage: _Coverage = _WHOLE) -> pd.DataFrame:
        fused = fuse(formula.function, strict=not coverage.left) if coverage.has_loop else None
        with self._on_threads():
            return time_formula(formula, fused, sizes_up_to(self._elements), self._effort, peers)

    def _against_size(self, formula: Formula, table: pd.DataFrame, coverage: _Coverage = _WHOLE) -> go.Figure:
        figure = go.Figure()
        for name in style.in_legend_order(table.contender):
            rows = table[table.contender == name]
            figure.add_scatter(
                x=list(rows.elements),
                y=list(rows.seconds * 1e6),
                name=name,
                mode="lines+markers",
                marker=style.marker(name),
            )
        if even := break_even(table):
            ends = [table.seconds.min() * 1e6, table.seconds.max() * 1e6]
            line = {"color": style.GREY, "dash": "dot"}
            figure.add_scatter(x=[even, even], y=ends, name="break-even with NumPy", mode="lines", line=line)
        figure.update_layout(
            xaxis={"title": "size (elements)", "type": "log", "dtick": 1}, yaxis=style.log_axis("time (µs)")
        )
        figure.update_layout(showlegend=True)
        source = f"{coverage.left} Times {self._measured_on}" if coverage.left else self._measured_on
        if not coverage.has_loop:
            return style.finished(figure, f"{formula.name} did not fuse", source)
        gain = f"{self._largest(table).speedup['perflab']:.1f} times as fast as NumPy on {self._elements:,} elements"
        extent = "partly fused" if coverage.left else "fused"
        return style.finished(figure, f"{formula.name} {extent}, and runs {gain}", source)


def sizes_up_to(elements: int) -> list[int]:
    return [*(4**power for power in range(2, 15) if 4**power < elements), elements]


def time_formula(
    formula: Formula, fused: Callable[..., Any] | None, sizes: Sequence[int], effort: Effort, peers: bool = True
) -> pd.DataFrame:
    """NumPy gives the right answer. `fused` is None for a formula that does not fuse."""
    results = []
    for elements in sizes:
        inputs, contenders = formula.inputs(elements), {"numpy": formula.function}
        with contextlib.ExitStack() as cleanup, np.errstate(all="ignore"):
            if peers:
                for name, peer in formula.peers(inputs, cleanup).items():
                    # A peer has its own view of the inputs, so that making one is not part of its time.
                    contenders.setdefault(name, lambda *_, call=peer.call: call())
            if fused:
                contenders["perflab"] = fused
            results.append(timeit(contenders, *inputs, effort=effort).results.assign(elements=elements))
    return pd.concat(results, ignore_index=True)[["elements", *OWN_COLUMNS, "rounds"]]


def break_even(table: pd.DataFrame) -> int | None:
    """The least size timed from which perflab stays ahead of NumPy."""
    seconds = table.pivot(index="elements", columns="contender", values="seconds")
    if "perflab" not in seconds:
        return None
    behind = seconds.index[seconds.perflab >= seconds.numpy]
    ahead = seconds.index[seconds.index > max(behind, default=0)]
    return int(ahead[0]) if len(ahead) else None


def call_timeline(formula: str, elements: int, threads: int) -> pd.DataFrame:
    """The calls are made in a new process with an empty cache, since a loop that is on disk is used at once."""
    script = f"from perflab.lab.fusion import print_calls; print_calls({formula!r}, {elements})"
    with tempfile.TemporaryDirectory() as cache:
        settings = {"PERFLAB_CACHE_DIR": cache, "PERFLAB_NUM_THREADS": str(threads)}
        printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    return pd.DataFrame(json.loads(printed), columns=["event", "seconds", "note"])


def print_calls(formula: str, elements: int) -> None:
    """Calls a new fused function until it compiles, then on another type, then on a masked array."""
    inputs, function, rows = FORMULAS[formula].inputs(elements), fuse(FORMULAS[formula].function), []

    def counts() -> dict[str, int]:
        stats = function.stats
        return {"compile": stats.compiles, "fast": stats.fused_calls, "fallback": sum(stats.fallbacks.values())}

    def call(arrays: Sequence[np.ndarray], unfused_event: str, note: str) -> None:
        before = counts()
        seconds = wall_seconds(partial(function, *arrays))
        event = next((event for event, count in counts().items() if count > before[event]), unfused_event)
        rows.append((event, seconds, note))

    while not function.stats.compiles and len(rows) < MAX_PROFILED_CALLS:
        call(inputs, "profile", "float32")
    phases = (
        (inputs, "profile", "float32"),
        ([array.astype(np.float64) for array in inputs], "guard miss", "float64"),
        ([np.ma.array(array) for array in inputs], "profile", "a masked array"),
    )
    for phase in phases:
        for _ in range(CALLS_PER_PHASE):
            call(*phase)
    print(json.dumps(rows))
