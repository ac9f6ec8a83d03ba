"""The figures of `perflab.timeit`: times on the left, and speed-ups with their intervals on the right."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.figures import style, tables

_COLOURS = style.GREY, style.BLUE, style.ORANGE, style.GREEN, style.PINK, style.SKY, style.RED, style.INDIGO
_SYMBOLS = "circle", "square", "diamond", "triangle-up", "x", "star", "hexagon"
_BAR_PIXELS, _PANEL_PIXELS, _GAP_PIXELS = 40, 260, 100
_NO_CHANGE = {"color": style.GREY, "dash": "dot", "width": 1}


def bars(results: pd.DataFrame, caption: str) -> go.Figure:
    """For a timing with no sizes."""
    names, colours = list(results.contender.map(style.text)), [each["color"] for each in _markers(results).values()]
    has_rivals = len(results) > 1
    figure = make_subplots(1, 2 if has_rivals else 1, shared_yaxes=True)
    look = {"y": names, "orientation": "h", "marker_color": colours, "showlegend": False}
    figure.add_bar(x=list(results.seconds), text=list(results.seconds.map(tables.duration)), **look, row=1, col=1)
    figure.update_xaxes(title="time for a call (s)", exponentformat="SI", ticksuffix="s", row=1, col=1)
    if has_rivals:
        gains = {"text": list(results.speedup.map(tables.ratio)), "insidetextanchor": "start"}
        figure.add_bar(x=list(results.speedup), error_x=_intervals(results), **gains, **look, row=1, col=2)
        figure.add_vline(1, line=_NO_CHANGE, row=1, col=2)
        figure.update_xaxes(title="speed-up (times as fast)", row=1, col=2)
    figure.update_yaxes(style.layer_axis(results.contender, ""), autorange="reversed")
    return style.finished(figure, _title(results), caption, 220 + _BAR_PIXELS * len(results))


def against_size(results: pd.DataFrame, size: str, others: Sequence[str], caption: str) -> go.Figure:
    """A line for each contender, and a row of panels for each combination of the `others`."""
    markers = _markers(results)
    has_rivals = len(markers) > 1
    titles = [", ".join(f"{name}={row[name]}" for name in others) for row in results.to_dict("records")]
    panels = dict(list(results.groupby(pd.Series(titles, results.index), sort=False)))
    height = len(panels) * (_PANEL_PIXELS + _GAP_PIXELS)
    figure = make_subplots(
        len(panels),
        2 if has_rivals else 1,
        row_titles=[style.text(title) for title in panels] if others else None,
        vertical_spacing=_GAP_PIXELS / height,
        horizontal_spacing=0.12,
    )
    is_numeric = results[size].dtype.kind in "iuf"
    for row, panel in enumerate(panels.values(), start=1):
        for name, marker in markers.items():
            own = panel[panel.contender == name]
            if is_numeric:
                own = own.sort_values(size)
            x = list(own[size] if is_numeric else own[size].map(style.text))
            label = style.text(name)
            look = {"x": x, "name": label, "legendgroup": label, "marker": marker, "mode": "lines+markers"}
            figure.add_scatter(y=list(own.seconds), showlegend=row == 1, **look, row=row, col=1)
            if has_rivals:
                figure.add_scatter(
                    y=list(own.speedup), error_y=_intervals(own), showlegend=False, **look, row=row, col=2
                )
    figure.update_xaxes(_size_axis(results[size], is_numeric), title=style.text(size))
    figure.update_yaxes(_log_axis("time for a call (s)", results.seconds), tickformat="~s", ticksuffix="s", col=1)
    if has_rivals:
        figure.update_yaxes(_log_axis("speed-up (times as fast)", results.speedup), col=2)
    return style.finished(figure, _title(results), caption, 110 + height)


def _title(results: pd.DataFrame) -> str:
    first = results.contender.iloc[0]
    return f"Time, and speed-up over {first}" if results.contender.nunique() > 1 else f"Time of {first}"


def _markers(results: pd.DataFrame) -> dict[str, dict[str, Any]]:
    looks = zip(results.contender.unique(), cycle(_COLOURS), cycle(_SYMBOLS))
    return {name: {"color": colour, "symbol": symbol, "size": 8} for name, colour, symbol in looks}


def _intervals(rows: pd.DataFrame) -> dict[str, Any]:
    above, below = rows.speedup_high - rows.speedup, rows.speedup - rows.speedup_low
    return {"array": list(above), "arrayminus": list(below), "thickness": 1.5}


def _size_axis(values: pd.Series, is_numeric: bool) -> dict[str, Any]:
    if not is_numeric:
        return {"type": "category"}
    if values.min() <= 0 or values.max() < 10 * values.min():
        return {"type": "linear"}
    return _log_axis("", values)


def _log_axis(title: str, values: pd.Series) -> dict[str, Any]:
    """The ticks are closer where the values span less."""
    span = values.max() / values.min()
    if span < 5:
        return {"title": title, "type": "linear", "rangemode": "tozero"}
    return style.log_axis(title) | {"dtick": "D2" if span < 100 else 1}
