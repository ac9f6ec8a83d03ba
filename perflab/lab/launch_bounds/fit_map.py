"""The map of the launch_bounds notebook: which configuration, or which bound, fits on which architecture."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

import plotly.graph_objects as go

from perflab.backends.cuda.occupancy import capability
from perflab.cudalab.advice import why_no_launch
from perflab.cudalab.records import BoundRecord
from perflab.figures import style

# Light enough for black text. A cell also says its state in words.
_COLOURS = {"fits": "#BFE0F5", "fits, and spills": "#FBE3A6", "does not fit": "#F0A57E", "does not compile": "#DDDDDD"}
_LABEL_COLUMNS, _HOVER_COLUMNS = 22, 50
# Four architectures fit on a phone. More scroll, and keep their width.
_LINE_PIXELS, _LETTER_PIXELS, _COLUMN_PIXELS, _LEAST_WIDTH = 14, 7, 54, 320


def state(record: BoundRecord) -> str:
    if record.error:
        return "does not compile"
    if not record.can_launch:
        return "does not fit"
    return "fits, and spills" if record.spill_bytes else "fits"


def summary(records: Sequence[BoundRecord]) -> list[str]:
    """Of Triton kernels, in sentences. The first says most."""
    sentences = []
    for kernel in dict.fromkeys(record.kernel for record in records):
        own = [record for record in records if record.kernel == kernel]
        total = len({record.setting for record in own})
        counts = [
            f"{architecture} can launch {sum(record.can_launch for record in own if record.arch == architecture)}"
            for architecture in _architectures(own)
        ]
        sentences.append(f"{kernel} has {total} configuration{'s' if total > 1 else ''}: {', '.join(counts)}.")
    if misfit := next((record for record in records if not record.can_launch), None):
        reason = why_no_launch(misfit).rstrip(".")
        sentences.append(f"{misfit.setting or misfit.kernel}, on {misfit.arch}: {reason[0].lower()}{reason[1:]}.")
    return sentences


def configuration_labels(records: Sequence[BoundRecord]) -> list[str]:
    """For each record of a Triton kernel, without the words that all have."""
    names = [[record.kernel, *record.setting.split()] for record in records]
    shared = set(names[0]).intersection(*names)
    return [" ".join([word for word in name if word not in shared] or name) for name in names]


def without_shared_defines(records: Sequence[BoundRecord]) -> list[BoundRecord]:
    """For labels, since a define that every row has tells none from another."""
    defines = [record.defines.split() for record in records]
    shared = set(defines[0]).intersection(*defines)
    return [
        replace(record, defines=" ".join(word for word in words if word not in shared))
        for record, words in zip(records, defines, strict=True)
    ]


def figure(records: Sequence[BoundRecord], labels: Sequence[str], source: str) -> go.Figure:
    """Records with the same label make a row."""
    rows, columns = list(dict.fromkeys(labels)), _architectures(records)
    cells = {(label, record.arch): record for label, record in zip(labels, records, strict=True)}
    grid = [[cells.get((row, column)) for column in columns] for row in rows]
    states, count = list(_COLOURS), len(_COLOURS)
    steps = [((at + end) / count, colour) for at, colour in enumerate(_COLOURS.values()) for end in (0, 1)]
    drawn = go.Figure()
    drawn.add_heatmap(
        x=columns,
        z=[[record and states.index(state(record)) for record in row] for row in grid],
        zmin=-0.5,
        zmax=count - 0.5,
        colorscale=steps,
        showscale=False,
        xgap=3,
        ygap=3,
        text=[["<br>".join(_lines(record)) if record else "" for record in row] for row in grid],
        texttemplate="%{text}",
        textfont={"size": 11, "color": style.BLACK},
        hovertext=[[_details(record) if record else "" for record in row] for row in grid],
        hovertemplate="%{hovertext}<extra></extra>",
        hoverongaps=False,
    )
    wrapped = [textwrap.wrap(row, _LABEL_COLUMNS, break_long_words=False, break_on_hyphens=False) for row in rows]
    row_pixels = _LINE_PIXELS * (max(4, *map(len, wrapped)) + 1)
    drawn.update_xaxes(side="top", type="category", showgrid=False, fixedrange=True)
    drawn.update_yaxes(
        tickvals=list(range(len(rows))),
        ticktext=["<br>".join(map(style.text, lines)) for lines in wrapped],
        tickfont_size=11,
        range=[len(rows) - 0.5, -0.5],
        showgrid=False,
        zeroline=False,
        ticklabelstandoff=4,
        fixedrange=True,
    )
    label_pixels = _LETTER_PIXELS * max(len(line) for lines in wrapped for line in lines)
    drawn.update_layout(width=max(_LEAST_WIDTH, 20 + label_pixels + _COLUMN_PIXELS * len(columns)))
    top, bottom = 120, 20
    height = top + bottom + row_pixels * len(rows)
    style.finished(drawn, "What fits where", source, height)
    return drawn.update_layout(margin={"t": top, "b": bottom, "r": 10}, title={"y": 1 - 30 / height, "yanchor": "top"})


def _architectures(records: Sequence[BoundRecord]) -> list[str]:
    return sorted({record.arch for record in records}, key=lambda name: (capability(name), name))


def _lines(record: BoundRecord) -> list[str]:
    """Each is short enough for a phone."""
    if record.error:
        return ["<b>compile</b>", "<b>error</b>"]
    shared = record.all_shared_bytes
    uses = [f"{record.registers} reg", f"{shared} B" if shared < 1024 else f"{shared / 1024:.3g} KiB"]
    if not record.can_launch:
        return ["<b>too big</b>", *uses]
    return [f"<b>{record.occupancy:.0%}</b>", *uses, *(["<b>spills</b>"] if record.spill_bytes else [])]


def _details(record: BoundRecord) -> str:
    verdict = f"Occupancy is limited by {record.limited_by}." if record.can_launch else why_no_launch(record)
    spills = [f"It spills {record.spill_bytes} bytes."] if record.spill_bytes else []
    lines = [
        line
        for text in (record.setting, verdict, *spills, *record.findings)
        for line in textwrap.wrap(text, _HOVER_COLUMNS)
    ]
    return "<br>".join(map(style.text, lines))
