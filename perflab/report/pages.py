"""The report's HTML, from the templates beside this file: a page for each run, and an index. None needs a network."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from nbconvert import HTMLExporter
from nbformat import NotebookNode
from nbformat.v4 import new_output
from plotly.offline import get_plotlyjs
from traitlets.config import Config

from perflab.core import errors
from perflab.figures.findings import FINDING
from perflab.figures.style import PLOT_CONFIG
from perflab.measure.loading import RUNS_FOLDER
from perflab.report.markdown import data_url, markdown_html, title_html
from perflab.report.record import INDEX, PLOT, Run, heading_cell

INDEX_TITLE = "<title>perflab report</title>"
# Every page takes its links to the others from this script, so a new run changes no earlier page.
NAVIGATION = f"{RUNS_FOLDER}/navigation.js"
_TEMPLATES = Path(__file__).with_name("templates")
_KINDS = {"html": "page", "ipynb": "notebook", "jsonl": "data"}
# Of the forms that an output has, the page shows the first of these. A widget would be blank there.
_FORMS = (
    *(PLOT, "application/javascript", "text/html", "text/markdown", "image/svg+xml"),
    *("text/latex", "image/png", "image/jpeg", "text/plain"),
)
# papermill adds cells that point to an error, which the page's heading already gives.
_POINTER_TAG = "papermill-error-cell-tag"
_OWN_WARNINGS = [name for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, Warning)]
# As Python prints one: its place, its kind, its message, and then its line of source.
_OWN_WARNING = re.compile(rf"^.+:\d+: (?:{'|'.join(_OWN_WARNINGS)}): (.+)\n(?:  \S.*\n)?", re.MULTILINE)


def page(notebook: NotebookNode, run: Run, to_top: str) -> str:
    """It opens with the title and the finding, which then leave their cells. `to_top` leads to the report's folder."""
    notebook = deepcopy(notebook)
    notebook.metadata.pop("widgets", None)
    if heading := heading_cell(notebook):
        heading.source = heading.source.partition("\n")[2]
    notebook.cells = [cell for cell in notebook.cells if _POINTER_TAG not in cell.metadata.get("tags", ())]
    has_plots = False
    for cell in notebook.cells:
        if "outputs" in cell:
            shown = (output for output in cell.outputs if FINDING not in output.get("metadata", {}))
            cell.outputs = [part for output in shown for part in _with_calm_warnings(output)]
            has_plots |= any(PLOT in output.get("data", {}) for output in cell.outputs)
    folder = Path(notebook.metadata.get("papermill", {}).get("input_path") or "").parent

    @jinja2.pass_context
    def markdown(context: Mapping[str, Any], source: str) -> str:
        return markdown_html(source, folder, context.get("cell", {}).get("attachments", {}))

    exporter = HTMLExporter(
        Config({"NbConvertBase": {"display_data_priority": list(_FORMS)}}),
        template_name="perflab",
        extra_template_basedirs=[str(_TEMPLATES)],
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        filters={"markdown2html": markdown, "title_html": title_html},
    )
    # It would warn of each figure of matplotlib's that has no alternative text.
    exporter.log.setLevel("ERROR")
    resources = {
        "metadata": {"name": run.title},
        "run": run,
        "index_url": to_top + INDEX,
        "data_url": quote(f"{to_top}{RUNS_FOLDER}/{run.stem}.jsonl"),
        "navigation_url": to_top + NAVIGATION,
        "plot_type": PLOT,
        "plotting": _plotting() if has_plots else None,
    }
    return exporter.from_notebook_node(notebook, resources)[0]


def index(runs: Sequence[Run], folder: Path) -> str:
    """`runs` are in order, with those of one name together and the latest of them last."""

    def files(run: Run) -> dict[str, str]:
        paths = {text: f"{RUNS_FOLDER}/{run.stem}.{suffix}" for suffix, text in _KINDS.items()}
        return {text: path for text, path in paths.items() if (folder / path).exists()}

    groups = [[*same][::-1] for _, same in groupby(runs, lambda run: run.name)]
    plotting = _plotting() if any(latest.figure for latest, *_ in groups) else None
    return _rendered("runs.html.j2", groups=groups, files=files, picture_url=_picture_url, plotting=plotting)


def navigation(runs: Sequence[Run]) -> str:
    """The script that links each page to the latest page of every notebook."""
    latest = {run.notebook: quote(f"{run.name}.html") for run in runs}
    return _rendered("navigation.js.j2", pages=list(latest.items()))


def _with_calm_warnings(output: NotebookNode) -> Iterator[NotebookNode]:
    """A warning of perflab's is about the measurement, so a reader needs neither its source nor a red box."""
    if output.get("name") != "stderr":
        yield output
        return
    for place, text in enumerate(_OWN_WARNING.split(output.text)):
        if place % 2:
            yield new_output("display_data", {"text/html": f"<p><small>Note. {escape(text)}</small></p>"})
        elif text:
            yield new_output("stream", name="stderr", text=text)


def _rendered(template: str, **values: Any) -> str:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES / "perflab"), autoescape=True)
    environment.filters["title_html"] = title_html
    return environment.get_template(template).render(values)


def _plotting() -> dict[str, str]:
    return {"library": get_plotlyjs(), "config": json.dumps(PLOT_CONFIG)}


def _picture_url(kind: str, content: str) -> str:
    """A notebook keeps SVG as text, and other pictures in base 64."""
    return data_url(kind, content.encode()) if kind == "image/svg+xml" else f"data:{kind};base64,{content}"
