"""Figures of a table of measurements, whatever the operation."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML

from perflab.core.operation import OPERATIONS
from perflab.dispatch.plan import Plan, finite
from perflab.figures import style, tables
from perflab.figures.shapes import in_words


def by_contender(results: pd.DataFrame, x: Any, y: Any, mode: str = "markers", legend: bool = True) -> list[go.Scatter]:
    """A series for each contender, and a ring on each choice. `x` and `y` are aligned with `results`."""
    notes = [f"{style.text(row.layer)}<br>{style.text(in_words(row))}" for row in results.itertuples()]
    table = results.assign(x=x, y=y, note=notes)
    groups = [
        (name, table[table.contender == name], style.marker(name)) for name in style.in_legend_order(table.contender)
    ]
    return [
        go.Scatter(
            x=list(rows.x),
            y=list(rows.y),
            name=name,
            mode="markers" if name == "chosen" else mode,
            marker=marker,
            line={"color": marker["color"], "width": 1.5},
            hovertext=list(rows.note),
            legendgroup=name,
            showlegend=legend,
            legendrank=1 if name == "chosen" else None,
        )
        for name, rows, marker in [*groups, ("chosen", table[table.chosen], style.RING)]
    ]


def per_layer(results: pd.DataFrame, values: Any, axis: dict[str, Any]) -> go.Figure:
    figure = go.Figure(by_contender(results, results.layer.map(style.text), values))
    return figure.update_layout(xaxis=style.layer_axis(results.layer), yaxis=axis)


def predicted_against_measured(results: pd.DataFrame) -> go.Figure:
    ours = results[~results.peer]
    figure = go.Figure(by_contender(ours, ours.seconds * 1e6, ours.predicted_seconds * 1e6))
    ends = [ours.seconds.min() * 1e6, ours.seconds.max() * 1e6]
    figure.add_scatter(
        x=ends, y=ends, mode="lines", name="perfect prediction", line={"color": style.GREY, "dash": "dot"}
    )
    return figure.update_layout(xaxis=style.log_axis("measured time (µs)"), yaxis=style.log_axis("predicted time (µs)"))


def regret_per_layer(regrets: pd.DataFrame) -> go.Figure:
    figure = go.Figure()
    looks = zip((style.BLACK, style.GREY, "#CCCCCC"), ("", "/", ""), strict=True)
    for (policy, rows), (colour, pattern) in zip(regrets.groupby("policy", sort=False), looks, strict=False):
        label = f"{policy} ({rows.kernel.iloc[0]})" if policy == "best single kernel" else policy
        figure.add_bar(
            x=list(rows.layer.map(style.text)),
            y=list(rows.regret),
            hovertext=list(rows.kernel),
            name=f"{label}: mean {geometric_mean(rows.regret):.2f}",
            marker={"color": colour, "pattern_shape": pattern},
        )
    figure.add_hline(1, line={"color": style.GREY, "dash": "dot"})
    return figure.update_layout(
        xaxis=style.layer_axis(regrets.layer), yaxis_title="regret (time ÷ fastest kernel's time)"
    )


def roofline(results: pd.DataFrame) -> go.Figure:
    chosen, limits = results[results.chosen], max(results.limits, key=lambda each: each["flops"])
    intensity = chosen.flops / chosen.least_bytes
    figure = go.Figure(by_contender(chosen, intensity, chosen.flops / chosen.seconds / 1e9)[:-1])
    levels = {"the core's own cache": limits["cache_bandwidth"], "main memory": limits["memory_bandwidth"]}
    for (level, bandwidth), dash in zip(levels.items(), ("solid", "dash"), strict=True):
        add_limit(figure, f"limit from {level}", limits["flops"], bandwidth, list(intensity), dash)
    return name_roofline_axes(figure, limits["flops"])


def name_roofline_axes(figure: go.Figure, flops: float) -> go.Figure:
    return figure.update_layout(
        xaxis=style.log_axis("arithmetic intensity (FLOP per byte)"),
        yaxis=style.log_axis(f"speed (GFLOP/s; peak {flops / 1e9:.0f})"),
    )


def add_limit(
    figure: go.Figure, name: str, flops: float, bandwidth: float, intensities: Sequence[float], dash: str
) -> None:
    """One roof of a roofline, wide enough for points at these `intensities`."""
    ridge = flops / bandwidth
    x = np.array([min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2])
    figure.add_scatter(
        x=list(x),
        y=list(np.minimum(x * bandwidth, flops) / 1e9),
        mode="lines",
        name=f"{name} ({bandwidth / 1e9:.0f} GB/s)",
        line={"color": style.GREY, "dash": dash},
    )


def plan_bars(plan: Plan, problem: str = "") -> go.Figure:
    eligible = [candidate for candidate in reversed(plan.candidates) if finite(candidate.seconds)]
    bars = go.Bar(
        x=[candidate.seconds * 1e6 for candidate in eligible],
        y=[candidate.name for candidate in eligible],
        text=[f"{c.seconds * 1e6:,.1f}" + (" (chosen)" if c.name == plan.chosen else "") for c in eligible],
        hovertext=[candidate.reason() for candidate in eligible],
        marker_color=[style.colour(candidate.name) for candidate in eligible],
        orientation="h",
    )
    figure = go.Figure(bars).update_layout(xaxis_title="predicted time (µs)")
    return style.finished(
        figure,
        f"For {problem}, the plan chooses {plan.chosen}" if problem else f"The plan chooses {plan.chosen}",
        f"modelled, from {plan.rates}",
        height=max(340, 190 + 24 * len(eligible)),
    )


def against_peers(seconds: Mapping[str, float]) -> str:
    """Such as "perflab takes 2.00 ms and torch takes 3.00 ms"."""
    return tables.listed([f"{name} takes {tables.duration(each)}" for name, each in seconds.items()])


def kernels_table(names: Iterable[str]) -> Any:
    """What each name in the legends stands for."""
    summaries = {kernel.name: kernel.summary for operation in OPERATIONS.values() for kernel in operation.kernels}
    rows = (
        f'<tr><td style="text-align:left"><span style="color:{style.colour(name)}">■</span> {style.text(name)}</td>'
        f'<td style="text-align:left">{style.text(summaries[name])}</td></tr>'
        for name in style.in_legend_order(names)
        if name in summaries
    )
    return HTML(f'<table style="margin-left:0">{"".join(rows)}</table>')


def choices_table(results: pd.DataFrame) -> Any:
    """For each layer: the choice, its runner-up, and how it turned out."""
    rows = []
    for layer, group in results.groupby("layer", sort=False):
        chosen = group[group.chosen].iloc[0]
        rivals = group[~group.chosen & ~group.peer].nsmallest(1, "predicted_seconds").itertuples()
        runner_up = "".join(f"{r.contender} +{r.predicted_seconds / chosen.predicted_seconds - 1:.0%}" for r in rivals)
        rows.append(
            {
                "layer": layer,
                "problem": in_words(chosen),
                "count": chosen["count"],
                "chosen": chosen.contender,
                "runner-up, predicted": runner_up,
                "predicted µs": f"{chosen.predicted_seconds * 1e6:,.1f}",
                "measured µs": f"{chosen.seconds * 1e6:,.1f}",
                "share of limit": f"{chosen.share_of_limit:.0%}",
            }
        )
    return HTML(pd.DataFrame(rows).to_html(index=False, escape=True, border=0))
