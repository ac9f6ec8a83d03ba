"""The record of one run of a notebook, from which the index is made."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from perflab.figures.findings import FINDING, NOTES, USED

FORMAT = 2
INDEX = "index.html"
# A cell with this tag has the figure for the index. Otherwise it is the first.
KEY_FIGURE = "key-figure"
PLOT = "application/vnd.plotly.v1+json"
_PICTURES = "image/svg+xml", "image/png", "image/jpeg"


@dataclass(frozen=True)
class Run:
    """`name` is that of its files at the top, and `stem` of those that are kept. Its key figure is plotly's `figure`,
    or else a `picture`, as a MIME type and its content."""

    name: str
    title: str
    started: str
    parameters: dict[str, Any]
    findings: list[str]
    failure: str
    figure: dict[str, Any] | None
    stem: str = ""
    has_data: bool = False
    # Format 1 has none of these.
    notes: list[str] = field(default_factory=list)
    picture: list[str] | None = None
    measured: str = ""

    @property
    def notebook(self) -> str:
        """Its name, less a grid's point."""
        return re.split(r"-(?=\w+=)", self.name)[0]

    @property
    def time(self) -> str:
        """The time that its samples carry, if it has any, so that a replay finds them by it."""
        return (self.measured or self.started)[:19].replace("T", " ")

    def as_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, default=str).encode()


def read_record(path: Path) -> Run | None:
    """None for a file that is damaged, or that a later version wrote."""
    try:
        content = json.loads(path.read_bytes())
        return Run(**{name: value for name, value in content.items() if name != "format"})
    except (ValueError, TypeError, AttributeError):
        return None


def run_of(notebook: NotebookNode, name: str, started: str, point: str, parameters: Mapping[str, Any]) -> Run:
    """A bundled notebook says which parameters it really used, and those stand in place of `parameters`."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    findings = [output.metadata for output in outputs if FINDING in output.get("metadata", {})]
    errors = (f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error")
    heading = heading_cell(notebook)
    title = heading.source.partition("\n")[0][2:] if heading else name
    key = _key_figure(notebook)
    return Run(
        name=name,
        title=f"{title} ({point})" if heading and point else title,
        started=started,
        parameters=dict(next((each[USED] for each in findings if USED in each), parameters)),
        findings=[each[FINDING] for each in findings],
        notes=list(dict.fromkeys(each[NOTES] for each in findings if each.get(NOTES))),
        failure=next(errors, ""),
        figure=key.get(PLOT),
        picture=next(([kind, key[kind]] for kind in _PICTURES if kind in key and PLOT not in key), None),
    )


def heading_cell(notebook: NotebookNode) -> NotebookNode | None:
    return next((c for c in notebook.cells if c.cell_type == "markdown" and c.source.startswith("# ")), None)


def _key_figure(notebook: NotebookNode) -> Mapping[str, Any]:
    """Its content by MIME type, which is empty if the notebook drew nothing."""
    tagged_first = sorted(notebook.cells, key=lambda cell: KEY_FIGURE not in cell.metadata.get("tags", ()))
    shown = (output.get("data", {}) for cell in tagged_first for output in cell.get("outputs", []))
    return next((data for data in shown if data.keys() & {PLOT, *_PICTURES}), {})
