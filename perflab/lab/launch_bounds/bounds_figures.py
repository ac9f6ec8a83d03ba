"""The figures of the launch_bounds notebook: a row of panels for each kernel, and a column for each measure."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.backends.cuda.symbols import bare
from perflab.cudalab.records import BoundRecord, spelled_bound
from perflab.figures import style

# A kernel's rows, before and after, on one architecture.
Pair = tuple[BoundRecord, BoundRecord]

MAX_LABEL = 60
MEASURES: dict[str, Callable[[BoundRecord], float | None]] = {
    "registers": lambda record: record.registers,
    "spills (bytes)": lambda record: record.spill_bytes,
    "inner loop: local loads": lambda record: record.loop_local_loads,
    "occupancy (%)": lambda record: round(100 * record.occupancy),
}
_LOOKS = (
    (style.BLUE, "circle"),
    (style.ORANGE, "square"),
    (style.GREEN, "diamond"),
    (style.PINK, "x"),
    (style.GREY, "star"),
)
_ROW_PIXELS, _GAP_PIXELS = 150, 120


def short_names(kernels: Sequence[str]) -> dict[str, str]:
    """Labels that fit and differ. A long name loses its namespaces, then the arguments that its siblings share."""
    labels = {}
    for kernel in kernels:
        label = kernel if len(kernel) <= MAX_LABEL else re.sub(r"\b\w+::", "", kernel)
        if len(label) > MAX_LABEL:
            siblings = [re.sub(r"\b\w+::", "", other) for other in kernels if bare(other) == bare(kernel)]
            label = _without_shared_arguments(label, siblings) if len(siblings) > 1 else label
        labels[kernel] = label if len(label) <= MAX_LABEL else f"{label[: MAX_LABEL - 16]}…{label[-15:]}"
    taken = list(labels.values())
    return {k: f"{text} #{n}" if taken.count(text) > 1 else text for n, (k, text) in enumerate(labels.items(), start=1)}


def before_and_after(pairs: Mapping[str, Sequence[Pair]], source: str) -> go.Figure:
    """By each kernel's label, a pair for each architecture."""
    figure = _panels([f"{label}: {_bounds_changed(own)}" for label, own in pairs.items()])
    for row, own in enumerate(pairs.values(), start=1):
        for column, measure in enumerate(MEASURES.values(), start=1):
            for side, (name, colour) in enumerate((("before", style.ORANGE), ("after", style.BLUE))):
                values = [measure(pair[side]) for pair in own]
                figure.add_bar(
                    x=[old.arch for old, _ in own],
                    y=values,
                    name=name,
                    marker_color=colour,
                    text=values,
                    textposition="outside",
                    cliponaxis=False,
                    constraintext="none",
                    textfont_size=11,
                    legendgroup=name,
                    showlegend=row == column == 1,
                    row=row,
                    col=column,
                )
            for place, pair in enumerate(own):
                if None in map(measure, pair):
                    _mark_missing(figure, row, column, x=place, y=0, yanchor="bottom")
        figure.update_xaxes(type="category", range=[-0.5, len(own) - 0.5], row=row)
    _scale(figure, [record for own in pairs.values() for pair in own for record in pair], figure.update_yaxes)
    return _finished(figure, "Before and after", source, len(pairs))


def against_bound(sweeps: Mapping[str, Sequence[Sequence[BoundRecord]]], source: str) -> go.Figure:
    """By each kernel's label, its rows on each architecture. As written is a ring, at the block that it is taken at."""
    figure = _panels(list(sweeps))
    architectures = list(dict.fromkeys(rivals[0].arch for own in sweeps.values() for rivals in own))
    for row, own in enumerate(sweeps.values(), start=1):
        for column, measure in enumerate(MEASURES.values(), start=1):
            for rivals in own:
                number = architectures.index(rivals[0].arch)
                # Architectures often agree, so each is drawn smaller than the one beneath it.
                (colour, symbol), size = _LOOKS[number % len(_LOOKS)], max(4, 11 - 3 * number)
                known = [record for record in rivals if measure(record) is not None]
                imposed = sorted((r for r in known if not r.as_written), key=lambda record: record.bound or 0)
                common = {"legendgroup": rivals[0].arch, "row": row, "col": column}
                figure.add_scatter(
                    x=[record.bound for record in imposed],
                    y=[*map(measure, imposed)],
                    name=rivals[0].arch,
                    marker={"color": colour, "symbol": symbol, "size": size},
                    mode="lines+markers",
                    cliponaxis=False,
                    showlegend=row == column == 1,
                    **common,
                )
                for record in (record for record in known if record.as_written):
                    figure.add_scatter(
                        x=[record.bound or record.threads],
                        y=[measure(record)],
                        name=f"{record.arch} as written",
                        marker=style.RING | {"color": colour, "size": size + 8},
                        mode="markers",
                        cliponaxis=False,
                        showlegend=row == column == 1,
                        **common,
                    )
            if missing := [rivals[0].arch for rivals in own if None in map(measure, rivals)]:
                _mark_missing(figure, row, column, f"{', '.join(missing)}: n/a", x=512, y=0, yshift=_ROW_PIXELS - 10)
    _scale(figure, [record for own in sweeps.values() for rivals in own for record in rivals], figure.update_yaxes)
    figure.update_xaxes(dtick=256, range=[0, 1100], tickangle=0, ticklabelstandoff=8)
    figure.update_xaxes(title="bound (threads)", row=len(sweeps))
    return _finished(figure, "Against the bound", source, len(sweeps))


def at_one_bound(records: Mapping[str, BoundRecord], title: str, source: str) -> go.Figure:
    """By each kernel's label."""
    figure = make_subplots(1, len(MEASURES), shared_yaxes=True, column_titles=list(MEASURES))
    figure.update_annotations(font_size=12)
    labels = [style.text(label) for label in records]
    for column, measure in enumerate(MEASURES.values(), start=1):
        values = [*map(measure, records.values())]
        figure.add_bar(
            x=values,
            y=labels,
            text=values,
            orientation="h",
            textposition="outside",
            cliponaxis=False,
            marker_color=style.BLUE,
            showlegend=False,
            row=1,
            col=column,
        )
        for place in (place for place, value in enumerate(values) if value is None):
            _mark_missing(figure, 1, column, x=0, y=place, xanchor="left")
    _scale(figure, list(records.values()), figure.update_xaxes)
    figure.update_yaxes(type="category", range=[len(labels) - 0.5, -0.5]).update_xaxes(showticklabels=False)
    return style.finished(figure, title, source, 190 + 36 * len(labels))


def times(sweeps: Mapping[str, Sequence[BoundRecord]], source: str) -> go.Figure:
    figure = go.Figure()
    for number, (label, records) in enumerate(sweeps.items()):
        own, (colour, symbol) = sorted(records, key=lambda r: r.bound or r.threads), _LOOKS[number % len(_LOOKS)]
        x, y = [record.bound or record.threads for record in own], [1e6 * (record.seconds or 0) for record in own]
        figure.add_scatter(x=x, y=y, name=style.text(label), marker={"color": colour, "symbol": symbol, "size": 9})
    figure.update_layout(xaxis_title="bound (threads)", yaxis={"title": "time (µs)", "rangemode": "tozero"})
    return style.finished(figure, "Time against the bound", source)


def _without_shared_arguments(name: str, siblings: Sequence[str]) -> str:
    parts = [re.split(r"(?<=[<,]) ?|(?=>$)", each) for each in (name, *siblings)]
    own = parts[0]
    is_shared = [0 < at < len(own) - 1 and all(p[at : at + 1] == [part] for p in parts) for at, part in enumerate(own)]
    text = "".join("…," if shared else part for part, shared in zip(own, is_shared, strict=True))
    return re.sub(r"(…,)+", "…,", text).replace(",>", ">").replace(",", ", ")


def _bounds_changed(pairs: Sequence[Pair]) -> str:
    changes: dict[str, list[str]] = {}
    for old, new in pairs:
        text = f"{old.label}, kept" if old is new else f"{old.label} → {spelled_bound(new.bound, new.min_blocks)}"
        changes.setdefault(text, []).append(old.arch)
    return "; ".join(f"{text} on {', '.join(own)}" if len(changes) > 1 else text for text, own in changes.items())


def _panels(headings: Sequence[str]) -> go.Figure:
    rows = len(headings)
    spacing = _GAP_PIXELS / (rows * _ROW_PIXELS + (rows - 1) * _GAP_PIXELS) if rows > 1 else 0
    titles = [*MEASURES] * rows
    figure = make_subplots(
        rows, len(MEASURES), subplot_titles=titles, vertical_spacing=spacing, horizontal_spacing=0.06
    )
    figure.update_annotations(font_size=12, yshift=4)
    for row, heading in enumerate(headings, start=1):
        name, _, rest = style.text(heading).rpartition(": ") if ": " in heading else (style.text(heading), "", "")
        figure.add_annotation(
            text=f"<b>{name}</b><br>{rest}" if rest else f"<b>{name}</b>",
            x=0,
            xref="paper",
            xanchor="left",
            y=figure.get_subplot(row, 1).yaxis.domain[1],
            yref="paper",
            yanchor="bottom",
            yshift=28,
            showarrow=False,
            align="left",
            font_size=13,
        )
    return figure


def _scale(figure: go.Figure, records: Sequence[BoundRecord], update_axes: Any) -> None:
    """One range for each measure, from zero, with room for the labels and no fractions of a count."""
    for column, measure in enumerate(MEASURES.values(), start=1):
        most = max(4, *(measure(record) or 0 for record in records))
        update_axes(range=[0, 1.25 * most], tickformat=",d", dtick=1 if most < 6 else None, col=column)


def _mark_missing(figure: go.Figure, row: int, column: int, text: str = "n/a", **place: Any) -> None:
    font = {"color": style.GREY, "size": 11}
    figure.add_annotation(
        text=f"<i>{text}</i>", showarrow=False, font=font, bgcolor="#EEEEEE", row=row, col=column, **place
    )


def _finished(figure: go.Figure, title: str, source: str, rows: int) -> go.Figure:
    top, bottom = 170, 60
    height = top + bottom + rows * _ROW_PIXELS + (rows - 1) * _GAP_PIXELS
    style.finished(figure, title, source, height)
    return figure.update_layout(margin={"t": top, "b": bottom}, title={"y": 1 - 30 / height, "yanchor": "top"})
