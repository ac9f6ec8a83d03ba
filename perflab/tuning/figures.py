"""Figures of a tuning. The settings of one function share its colour, in shades, and each has a marker of its own."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.core.errors import InputError
from perflab.core.kernel import plain_name
from perflab.figures import result_figures, style
from perflab.measure.regret import geometric_mean
from perflab.measure.timing import best
from perflab.tuning.scores import Scores

COLOURS = style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY, style.RED, style.INDIGO, style.OLIVE, style.WINE
SYMBOLS = "square", "diamond", "triangle-up", "cross", "triangle-down", "star", "pentagon", "hourglass"
PANELS = 3


def times(tuning: Scores, size: str | None) -> go.Figure:
    size, table = _one_of("size", size, _sizes(tuning)), tuning.results
    others = {name: value for name, value in tuning.sizes.middle.items() if name != size}
    on_ladder = [all(m.problem_fields[name] == value for name, value in others.items()) for m in tuning.measurements]  # type: ignore[index]
    ladder, is_numeric = table[on_ladder], tuning.sizes.axes[size].is_numeric
    ladder, figure = ladder.sort_values(size) if is_numeric else ladder, go.Figure()
    for name, marker in _markers(table).items():
        rows = ladder[ladder.contender == name]
        shared = {"x": _values(rows[size]), "name": style.text(name), "legendgroup": name}
        figure.add_scatter(y=list(rows.seconds * 1e6), mode="markers", marker=marker, **shared)
        line = {"color": marker["color"], "width": 1.5}
        figure.add_scatter(y=list(rows.predicted_seconds * 1e6), mode="lines", line=line, showlegend=False, **shared)
    axis = _axis(tuning, size)
    for number, (at, winner) in enumerate(crossovers(ladder, size) if axis["type"] == "log" else ()):
        figure.add_vline(at, line={"color": style.GREY, "dash": "dot", "width": 1})
        side = "right" if at**2 > ladder[size].min() * ladder[size].max() else "left"
        figure.add_annotation(
            x=np.log10(at),
            y=1 - 0.06 * (number % 4),
            yref="paper",
            xanchor=side,
            showarrow=False,
            text=f"{style.text(winner)} from {float(f'{at:.2g}'):,g}",
            bgcolor="rgba(255,255,255,0.8)",
        )
    figure.update_layout(xaxis=axis, yaxis=_time_axis("time (µs)", ladder.seconds))
    title = f"{tuning.name} against {size}" + "".join(f", {name} = {value}" for name, value in others.items())
    return style.finished(figure, title, f"points {tuning.measured_on}; lines and crossovers modelled")


def crossovers(ladder: pd.DataFrame, size: str) -> list[tuple[float, str]]:
    """Where the choice changes, and to what. Between two measured sizes the lines are straight, on logarithmic axes."""
    predicted = np.log(ladder.pivot(index=size, columns="contender", values="predicted_seconds").dropna(how="all"))
    result = []
    for (low, before), (high, after) in pairwise(predicted.iterrows()):
        if (old := before.idxmin()) != (new := after.idxmin()):
            behind, ahead = before[new] - before[old], after[old] - after[new]
            result.append((low * (high / low) ** np.nan_to_num(behind / (behind + ahead), nan=0.5), new))
    return result


def winners(tuning: Scores, x: str | None, y: str | None) -> go.Figure:
    sizes = _sizes(tuning)
    if len(sizes) < 2 and y is None:
        return times(tuning, x)
    x = _one_of("x", x, [size for size in sizes if size != y])
    y = _one_of("y", y, [size for size in sizes if size != x])
    table = tuning.results
    fastest = table.loc[table.groupby([table[size].astype(str) for size in sizes]).seconds.idxmin()]
    panels = _panels(tuning, fastest, next((size for size in sizes if size not in (x, y)), None))
    figure = make_subplots(1, len(panels), shared_yaxes=True, subplot_titles=list(panels), horizontal_spacing=0.03)
    listed = set()
    for column, panel in enumerate(panels.values(), 1):
        for name, marker in _markers(table).items():
            if len(rows := panel[panel.contender == name]):
                notes = [
                    f"{style.text(m)}: {seconds * 1e6:,.1f} µs"
                    for m, seconds in zip(rows.layer, rows.seconds, strict=True)
                ]
                figure.add_scatter(
                    x=_values(rows[x]),
                    y=_values(rows[y]),
                    mode="markers",
                    marker=marker,
                    hovertext=notes,
                    name=style.text(name),
                    legendgroup=name,
                    showlegend=name not in listed,
                    row=1,
                    col=column,
                )
                listed.add(name)
    across = _axis(tuning, x)
    figure.update_xaxes(across | ({"dtick": 1} if len(panels) > 1 and across["type"] == "log" else {}))
    figure.update_yaxes(_axis(tuning, y) | {"title": None}).update_layout(yaxis_title=style.text(y), showlegend=True)
    return style.finished(figure, f"The fastest candidate of {tuning.name}", tuning.measured_on, height=540)


def effect(tuning: Scores, parameter: str | None) -> go.Figure:
    """Each value's time over that of the best value, with the same size and the same other parameters."""
    known = list(dict.fromkeys(name for m in tuning.measurements for name in m.parameters or ()))
    if not known and parameter is None:
        return _blank(f"No candidate of {tuning.name} has a parameter")
    parameter = _one_of("parameter", parameter, known)
    rows = []
    for m in tuning.measurements:
        if parameter in (settings := dict(m.parameters or {})):
            value, volume = str(settings.pop(parameter)), tuning.sizes.volume(dict(m.problem_fields or {}))
            rows.append((plain_name(m.contender), value, m.layer + str(settings), volume, best(m.rounds)))
    table = pd.DataFrame(rows, columns=["function", "value", "case", "volume", "seconds"])
    # A time says something of the parameter only beside another value's.
    has_rival = table.groupby(["function", "case"]).seconds.transform("size") > 1
    table = table[has_rival].copy() if has_rival.any() else table
    table["ratio"] = table.seconds / table.groupby(["function", "case"]).seconds.transform("min")
    table["third"] = (table.volume.rank(method="dense", pct=True) * PANELS - 1e-9).astype(int)
    figure, functions = go.Figure(), list(table.function.unique())
    for (function, third), group in table.groupby(["function", "third"]):
        means = group.groupby("value", sort=False).ratio.agg(geometric_mean).reindex(_in_order(group.value))
        colour = _shaded(COLOURS[functions.index(function) % len(COLOURS)], 0.3 * (PANELS - 1 - third))
        figure.add_scatter(
            x=_values(means.index),
            y=list(means),
            mode="lines+markers",
            marker={"symbol": SYMBOLS[third], "size": 9},
            name=f"{style.text(function)}, {('small', 'middling', 'large')[third]} sizes",
            line={"color": colour},
        )
    axis = {"title": style.text(parameter), "type": "category", "categoryarray": _values(_in_order(table.value))}
    figure.update_layout(xaxis=axis, yaxis_title="time ÷ the best value's time (geometric mean)", showlegend=True)
    return style.finished(figure, f"The effect of {parameter}", tuning.measured_on)


def predictions(tuning: Scores) -> go.Figure:
    table = tuning.results
    if not table.held_out.any():
        return _blank(f"No size of {tuning.name} was held out, so nothing was predicted")
    held_out = table[table.held_out]
    figure, markers = result_figures.predicted_against_measured(held_out), _markers(table)
    figure.data = [trace for trace in figure.data if trace.name != "chosen"]
    for trace in figure.data[:-1]:
        trace.update(marker=markers[trace.name] | {"size": 7}, name=style.text(trace.name))
    figure.update_layout(
        xaxis=_time_axis("measured time (µs)", held_out.seconds),
        yaxis=_time_axis("predicted time (µs)", held_out.seconds),
    )
    single = f"{tuning.single_regret:.3f} for {tuning.best_single} alone"
    title = f"{tuning.name} on held-out sizes: regret {tuning.regret:.3f}, against {single}"
    return style.finished(figure, title, f"{tuning.measured_on}; predictions modelled")


def _blank(title: str) -> go.Figure:
    return style.finished(go.Figure().update_xaxes(visible=False).update_yaxes(visible=False), title, "", height=150)


def _sizes(tuning: Scores) -> list[str]:
    """Those with the most values first."""
    return sorted(tuning.sizes.axes, key=lambda name: -min(tuning.sizes.axes[name].count, 20))


def _one_of(what: str, name: str | None, known: list[str]) -> str:
    if not known or name not in (None, *known):
        raise InputError(f"{what} must be one of this tuning's, which are {', '.join(known) or 'none'}; got {name!r}")
    return name or known[0]


def _panels(tuning: Scores, table: pd.DataFrame, size: str | None) -> dict[str, pd.DataFrame]:
    """A third size splits the figure."""
    if size is None:
        return {"": table}
    if table[size].nunique() <= PANELS or not tuning.sizes.axes[size].is_numeric:
        return {style.text(f"{size} = {value}"): rows for value, rows in table.groupby(size, dropna=False)}
    groups = table.groupby(pd.qcut(table[size], PANELS, duplicates="drop"), observed=True)
    return {style.text(f"{size} from {rows[size].min():g} to {rows[size].max():g}"): rows for _, rows in groups}


def _markers(table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    markers = {"reference": {"color": style.GREY, "symbol": "circle", "size": 8}}
    names = [name for name in table.contender.unique() if name not in markers]
    functions = list(dict.fromkeys(plain_name(name) for name in names))
    for number, name in enumerate(names):
        function = plain_name(name)
        siblings = [other for other in names if plain_name(other) == function]
        colour = _shaded(COLOURS[functions.index(function) % len(COLOURS)], 0.8 * siblings.index(name) / len(siblings))
        markers[name] = {"color": colour, "symbol": SYMBOLS[number % len(SYMBOLS)], "size": 8}
    return markers


def _shaded(colour: str, whiteness: float) -> str:
    return "#" + "".join(f"{round(part + (255 - part) * whiteness):02x}" for part in bytes.fromhex(colour[1:]))


def _axis(tuning: Scores, size: str) -> dict[str, Any]:
    axis, title = tuning.sizes.axes[size], style.text(size)
    if not axis.is_numeric:
        return {"title": title, "type": "category"}
    return _log_axis(title, axis.ends) if axis.ends[0] > 0 else {"title": title, "type": "linear"}


def _time_axis(title: str, seconds: pd.Series) -> dict[str, Any]:
    return _log_axis(title, [seconds.min(), seconds.max()])


def _log_axis(title: str, ends: list[float]) -> dict[str, Any]:
    """Over many decades, only the powers of ten are labelled."""
    return style.log_axis(title) | ({"dtick": 1} if ends[1] > 5000 * ends[0] else {})


def _values(values: Collection[Any]) -> list[Any]:
    return [value if type(value) in (int, float) else style.text(value) for value in values]


def _in_order(values: pd.Series) -> list[str]:
    """Numbers by size, and anything else as it came."""
    numbers = pd.to_numeric(distinct := values.drop_duplicates(), errors="coerce")
    return list(distinct if numbers.isna().any() else distinct[numbers.sort_values().index])
