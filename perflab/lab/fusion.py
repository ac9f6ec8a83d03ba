"""The fusion notebook: the life of a fused function, and where fusing starts to pay."""

import contextlib
import textwrap
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from perflab.backends.cpu.compiler import CompileLog
from perflab.core.arguments import items_of
from perflab.core.errors import FusionError, InputError, WrongAnswerError
from perflab.figures import style
from perflab.fusion.fuse import fuse
from perflab.fusion.plan import FusionPlan
from perflab.fusion.samples import FORMULAS, Formula
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call, Effort, best, time_calls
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
# Our functions may be off by 4 ulp where NumPy's are off by a half.
NOISE_ELEMENTS, NOISE_SLACK, WORST_SHARE = 4096, 16, 0.01


class Fusion(Notebook):
    def __init__(
        self, *, formula: Any = "triplet_margin", elements: Any = 4194304, threads: Any = None,
        effort: Any = "standard", results: Any = None,
    ) -> None:  # fmt: skip
        super().__init__(threads, effort, results)
        self._formula = FORMULAS[parameters.choice("formula", formula, FORMULAS)]
        self._elements = parameters.count("elements", elements, 1 << 28)

    @cached_property
    def results(self) -> pd.DataFrame:
        """`seconds` by `contender` and `elements`."""
        table = self._timed(self._formula)
        self._record(self._formula.name, table, "contender", ["elements"], chosen="perflab")
        return table

    def finding(self) -> None:
        largest = self.results[self.results.elements == self._elements].set_index("contender").seconds
        others = ", ".join(f"{name} {seconds * 1e3:.3g} ms" for name, seconds in largest.drop("perflab").items())
        even = break_even(self.results)
        pays = f"It beats NumPy from {even:,} elements up." if even else "It does not beat NumPy at that size."
        self._finding(
            f"On {self._elements:,} float32 elements, {self._formula.name} fused takes "
            f"{largest['perflab'] * 1e3:.3g} ms; {others}. {pays}"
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
                x=[1], y=[place + 1], orientation="h", name=name, legendgroup=name,
                showlegend=name not in [trace.name for trace in figure.data],
                text=style.text(f"{group.line}: {group.reason}" if group.reason else fused), insidetextanchor="start",
                marker_color=style.colour("numpy" if group.reason else "fused"), hoverinfo="text",
            )  # fmt: skip
        if not plan.groups:
            figure.add_annotation(text=style.text(plan.status), showarrow=False)
        steps = {"title": "step (number)", "autorange": "reversed", "dtick": 1}
        figure.update_layout(barmode="overlay", xaxis_visible=False, yaxis=steps, showlegend=True)
        title, height = f"Groups: {Formula.of(function).name}", 200 + 45 * max(len(plan.groups), 1)
        return style.finished(figure, title, "traced, with nothing timed", height)

    def timeline(self) -> go.Figure:
        with self._on_threads():
            calls = call_timeline(self._formula, self._elements)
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
        refusal = _refusal(formula)
        return self._against_size(formula, self._timed(formula, fuses=not refusal), refusal)

    def explore(self) -> None:
        def draw(formula: str) -> list[Any]:
            return [self._against_size(FORMULAS[formula], self._timed(FORMULAS[formula], peers=False))]

        start = next(name for name in ("gelu", "swiglu") if name != self._formula.name)
        explore(draw, lambda widgets: {"formula": widgets.Dropdown(options=list(FORMULAS))}, formula=start)

    def _timed(self, formula: Formula, peers: bool = True, fuses: bool = True) -> pd.DataFrame:
        fused = fuse(formula.function, strict=True) if fuses else None
        with self._on_threads():
            return time_formula(formula, fused, sizes_up_to(self._elements), self._effort, peers)

    def _against_size(self, formula: Formula, table: pd.DataFrame, refusal: str = "") -> go.Figure:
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
        if refusal:
            return style.finished(figure, f"{formula.name} did not fuse", f"{refusal}. Times {self._measured_on}")
        largest = table[table.elements == self._elements].set_index("contender").seconds
        gain = f"{largest['numpy'] / largest['perflab']:.1f} times as fast as NumPy on {self._elements:,} elements"
        return style.finished(figure, f"{formula.name} fused, and runs {gain}", self._measured_on)


def _refusal(formula: Formula) -> str:
    """Why it does not fuse, if it does not."""
    with np.errstate(all="ignore"):
        try:
            formula.function(*formula.inputs(16))
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
            raise InputError(f"{formula.name} fails in plain NumPy, on rows of float32. {failure}") from error
        try:
            fuse(formula.function, strict=True)(*formula.inputs(16))
        except FusionError as error:
            return str(error)
    return ""


def sizes_up_to(elements: int) -> list[int]:
    return [*(4**power for power in range(2, 15) if 4**power < elements), elements]


def time_formula(
    formula: Formula, fused: Callable[..., Any] | None, sizes: Sequence[int], effort: Effort, peers: bool = True
) -> pd.DataFrame:
    """Each answer is first checked against NumPy's. `fused` is None for a formula that does not fuse."""
    calls: dict[tuple[str, int], Call] = {}
    with contextlib.ExitStack() as cleanup, np.errstate(all="ignore"):
        for elements in reversed(sizes):
            expected = _outcome(inputs := formula.inputs(elements), partial(formula.function, *inputs))
            # Each has arrays of its own, since the function may write to them.
            for name in [*(formula.peers(inputs, cleanup) if peers else ["numpy"]), *["perflab"] * bool(fused)]:
                own = formula.inputs(elements) if _writes_arguments(formula) else inputs
                call = partial(fused, *own) if fused and name == "perflab" else formula.peers(own, cleanup)[name].call
                for got, wanted in zip(_outcome(own, call), expected, strict=True):
                    _check(name, got, wanted, formula)
                calls[name, elements] = call
        samples = time_calls(calls, effort, pool_of=lambda key: key[0])
    rows = [(*key, best(rounds), rounds) for key, rounds in samples.items()]
    return pd.DataFrame(rows, columns=["contender", "elements", "seconds", "rounds"]).sort_values("elements")


def _writes_arguments(formula: Formula) -> bool:
    formula.function(*(inputs := formula.inputs(NOISE_ELEMENTS)))
    return not np.array_equal(inputs, formula.inputs(NOISE_ELEMENTS))


def _outcome(inputs: Sequence[np.ndarray], call: Call) -> list[np.ndarray]:
    """The results, and the arguments as the call left them."""
    return [np.array(np.asarray(each), np.float64) for each in (*items_of(call()), *inputs) if each is not None]


def _check(name: str, got: np.ndarray, expected: np.ndarray, formula: Formula) -> None:
    """Where a formula cancels, as exp(y) - 1 does near 0, two right float32 answers can differ in every digit.

    So an answer that fails is held to NumPy's own rounding error on that formula, in all but its worst elements.
    """
    try:
        check_answer(name, got, expected, TOLERANCES["float32"])
    except WrongAnswerError:
        narrow = formula.inputs(NOISE_ELEMENTS)
        wide = [array.astype(np.float64) for array in narrow]
        pairs = zip(*(_outcome(each, partial(formula.function, *each)) for each in (narrow, wide)), strict=True)
        noise = max(np.quantile(_relative_errors(*pair), 1 - WORST_SHARE) for pair in pairs)
        allowed = TOLERANCES["float32"] + NOISE_SLACK * noise
        if got.shape != expected.shape or (_relative_errors(got, expected) > allowed).sum() > round(
            1 + WORST_SHARE * got.size
        ) * (got.size > 1):
            raise


def _relative_errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(is_same, 0.0, np.nan_to_num(np.abs(got / expected - 1), nan=1.0, posinf=1.0))


def break_even(table: pd.DataFrame) -> int | None:
    """The least size timed from which perflab stays ahead of NumPy."""
    seconds = table.pivot(index="elements", columns="contender", values="seconds")
    if "perflab" not in seconds:
        return None
    behind = seconds.index[seconds.perflab >= seconds.numpy]
    ahead = seconds.index[seconds.index > max(behind, default=0)]
    return int(ahead[0]) if len(ahead) else None


def call_timeline(formula: Formula, elements: int) -> pd.DataFrame:
    """A new fused function, called until it compiles, then on another type, then on a masked array."""
    inputs, function, rows = formula.inputs(elements), fuse(formula.function), []
    stats, function.executor.trusts_cache = function.stats, False

    def call(arrays: Sequence[np.ndarray], unfused: str, note: str) -> None:
        before, compiling = (stats.compiles, stats.fused_calls, sum(stats.fallbacks.values())), CompileLog.seconds
        start = time.perf_counter()
        function(*arrays)
        seconds = time.perf_counter() - start
        after = stats.compiles, stats.fused_calls, sum(stats.fallbacks.values())
        changed = (
            event for event, old, new in zip(("compile", "fast", "fallback"), before, after, strict=True) if new > old
        )
        event = next(changed, unfused)
        loaded = event == "compile" and CompileLog.seconds == compiling
        rows.append((event, seconds, f"{note}, loaded from the cache" if loaded else note))

    while not stats.compiles and len(rows) < MAX_PROFILED_CALLS:
        call(inputs, "profile", "float32")
    phases = (
        (inputs, "profile", "float32"),
        ([array.astype(np.float64) for array in inputs], "guard miss", "float64"),
        ([np.ma.array(array) for array in inputs], "profile", "a masked array"),
    )
    for phase in phases:
        for _ in range(CALLS_PER_PHASE):
            call(*phase)
    return pd.DataFrame(rows, columns=["event", "seconds", "note"])
