"""A diagnosis as text for a terminal, as HTML for Jupyter, and as a roofline. The user's source stays text in each."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from perflab.core.errors import InputError
from perflab.diagnosis.causes import Place
from perflab.diagnosis.machine_code import Loop
from perflab.diagnosis.report import Finding, Report
from perflab.figures import tables
from perflab.figures.tables import as_text, paragraphs, printable

if TYPE_CHECKING:
    import plotly.graph_objects as go

TEXT_WIDTH = 110
_CODE = "font:13px/1.5 monospace;white-space:pre-wrap;overflow-wrap:anywhere"
_SLOW, _VECTOR, _SCALAR = "#D55E00", "#009E73", "#888888"


class Diagnosis(Report):
    """The result of `perflab.diagnose`. Printed, or last in a cell, it is a report.

    Attributes:
        seconds: The time of one call.
        share_of_limit: The least time that this machine needs for its work, over `seconds`. None if the work could
            not be counted, or if the call is faster than its count allows.
        limit: What sets that least time: "arithmetic", a cache such as "L2 cache", or "main memory".
        flops: The operations in one call.
        bytes: The bytes that it must move.
        counted: How those two were counted.
        loops: Each loop, with its `line`, `lanes`, `reason` and `assembly`.
        findings: Each `Finding`, with the largest gain first and those that were not measured last.
        speedup: How many times as fast `faster` is.
        changes: How `faster` differs from the function, other than in time.
        notes: What else was tried, and what the reader should know of the figures.
    """

    def roofline(self) -> go.Figure:
        """A plotly figure of the function under this machine's limits, with each remedy as a step towards them."""
        return _roofline(self)

    def __repr__(self) -> str:
        return _in_text(self)

    def _repr_html_(self) -> str:
        return paragraphs([" ".join(self.summary())]) + marked_source(self) + before_and_after(self)


def _in_text(report: Report) -> str:
    def wrapped(text: str, indent: str = "") -> str:
        return textwrap.fill(printable(text), TEXT_WIDTH, initial_indent=indent, subsequent_indent=indent)

    sections, lines = [wrapped(" ".join(report.summary()))], _lines_by_place(report)
    for finding in report.findings:
        place = Place(finding.file, finding.line)
        parts = [wrapped(f"{finding.cause}, {report.where(place)}: {finding.verdict}")]
        parts += [f"    | {printable(lines[place].strip())}"] if place in lines else []
        parts.append(wrapped(f"{finding.why} {finding.remedy}", "    "))
        parts += [f"        {printable(line)}" for line in finding.edit.splitlines()]
        sections.append("\n".join(parts))
    if report.speedup != 1:
        sections.append(tables.in_text(report.steps(), 1, []))
    loops = [f"Loop at {report.where(Place(loop.file, loop.line))}: {_width(loop)}" for loop in report.loops]
    sections += ["\n".join(map(wrapped, part)) for part in (loops, _changes(report), [*report.notes, *report.method()])]
    return "\n\n".join(filter(None, sections))


def before_and_after(report: Report) -> str:
    # On a narrow screen a time stays with its unit.
    rows = [[name, time.replace(" ", "\N{NO-BREAK SPACE}"), *others] for name, time, *others in report.steps()]
    table = f'<div style="overflow-x:auto">{tables.in_html(rows, 1, [])}</div>'
    return table + paragraphs([*_changes(report), *report.notes, *report.method()])


def marked_source(report: Report) -> str:
    """Each function, with its findings and its loops under their lines. Those with no source to show come last."""
    marks: dict[Place, list[str]] = {}
    for loop in report.loops:
        marks.setdefault(Place(loop.file, loop.line), []).append(_loop_mark(loop))
    for finding in report.findings:
        marks.setdefault(Place(finding.file, finding.line), []).append(_finding_mark(finding))
    slow, boxes = {Place(finding.file, finding.line) for finding in report.findings}, []
    for function, lines in report.sources.items():
        rows = []
        for number, line in enumerate(textwrap.dedent("\n".join(lines)).split("\n"), function.start.line):
            place = Place(function.start.file, number)
            rows += [_source_line(str(number), line, place in slow), *marks.pop(place, [])]
        boxes.append("".join(rows))
    boxes += [_source_line("", report.where(place), False) + "".join(own) for place, own in sorted(marks.items())]
    return "".join(f'<div style="border:1px solid #ccc;padding:0.4em 0;margin:0.6em 0">{box}</div>' for box in boxes)


def _source_line(number: str, line: str, is_slow: bool) -> str:
    shade = f";background:{_SLOW}26" if is_slow else ""
    return (
        f'<div style="display:flex;{_CODE}{shade}"><span style="flex:none;width:2.2em;margin-right:0.8em;'
        f'text-align:right;color:{_SCALAR}">{number}</span><span>{as_text(line)}</span></div>'
    )


def _mark(colour: str, content: str) -> str:
    box = f"margin:0.2em 0.5em 0.4em 3em;padding-left:0.6em;border-left:3px solid {colour};overflow-wrap:anywhere"
    return f'<div style="{box};font-size:13px;line-height:1.45">{content}</div>'


def _finding_mark(finding: Finding) -> str:
    heading = f"<strong>{as_text(finding.cause.capitalize())}.</strong> {as_text(finding.verdict)}"
    edit = f'<div style="{_CODE}">{as_text(finding.edit)}</div>' if finding.edit else ""
    return _mark(_SLOW, f"{heading}<br>{as_text(finding.why)} <strong>{as_text(finding.remedy)}</strong>{edit}")


def _loop_mark(loop: Loop) -> str:
    box = "max-height:22em;overflow:auto;white-space:pre;font:12px/1.4 monospace"
    assembly = f'<div style="{box}">{as_text(loop.assembly)}</div>'
    summary = f'<summary style="cursor:pointer;display:list-item">Loop: {as_text(_width(loop))}</summary>'
    return _mark(_VECTOR if loop.lanes > 1 else _SCALAR, f"<details>{summary}{assembly}</details>")


def _width(loop: Loop) -> str:
    if loop.lanes > 1:
        return f"vectorised, {loop.lanes} lanes" + (f", but it {loop.reason}." if loop.reason else ".")
    return f"scalar ({loop.reason})." if loop.reason else "scalar."


def _changes(report: Report) -> list[str]:
    if report.changes:
        return [" ".join(["The answers of faster can differ.", *report.changes])]
    return ["faster changes nothing but the time."] if report.speedup != 1 else []


def _lines_by_place(report: Report) -> dict[Place, str]:
    def numbered() -> Iterator[tuple[Place, str]]:
        for (_, (file, start)), lines in report.sources.items():
            yield from ((Place(file, number), line) for number, line in enumerate(lines, start))

    return dict(numbered())


def _roofline(report: Report) -> go.Figure:
    """Every step is credited with the operations and bytes of the function as written, so the steps go straight up."""
    import plotly.graph_objects as go

    from perflab.figures import result_figures, style

    if not (report.flops and report.bytes):
        missing, argument = ("bytes", "bytes") if report.flops else ("operations", "flops")
        raise InputError(f"a roofline needs {missing}, and none were counted in {report.name}. Pass {argument}=")
    points, intensity = report.points(), report.flops / report.bytes
    figure, speeds = go.Figure(), [report.flops / seconds / 1e9 for _, seconds, _ in points]
    figure.add_scatter(
        x=[intensity] * len(points), y=speeds, mode="lines", line={"color": style.BLACK, "width": 1}, showlegend=False
    )
    colours = style.RED, style.ORANGE, style.SKY, style.BLUE, style.GREEN, style.PINK, style.INDIGO
    symbols = "circle", "square", "diamond", "triangle-up", "pentagon", "star"
    for number, ((name, _, _), speed) in enumerate(zip(points, speeds, strict=True)):
        # The markers are hollow, since a step that gains nothing yet lies on the one before.
        symbol = f"{symbols[number % len(symbols)]}-open"
        marker = {"color": colours[number % len(colours)], "symbol": symbol, "size": 13, "line": {"width": 2}}
        figure.add_scatter(x=[intensity], y=[speed], mode="markers", name=style.text(name), marker=marker)
    roofs = {roof.target.threads: roof for _, _, roof in points}
    for roof, dash in zip(roofs.values(), ("solid", "dash"), strict=False):
        name = f"{roof.level}, {roof.target.threads} thread(s)"
        result_figures.add_limit(figure, name, roof.peak, roof.bandwidth, [intensity], dash)
    first = points[0][2]
    result_figures.name_roofline_axes(figure, first.peak)
    figure.update_layout(legend={"orientation": "h", "y": -0.2, "yanchor": "top"})
    style.finished(figure, "Steps towards the roof", f"measured on {first.target.name}", 480 + 20 * len(points))
    return figure.update_layout(margin={"l": 60, "r": 10})
