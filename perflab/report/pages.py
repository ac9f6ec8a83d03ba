"""The report's HTML: a page for each executed notebook, and an index. Neither needs a network."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from nbconvert import HTMLExporter
from plotly.offline import get_plotlyjs

from perflab.lab.base.notebook import FINDING, PLOT_CONFIG, USED
from perflab.measure.loading import RUNS_FOLDER

INDEX, INDEX_TITLE = "index.html", "<title>perflab report</title>"
# A cell with this tag has the figure for the index. Otherwise it is the first.
KEY_FIGURE = "key-figure"
_KINDS = {"html": "page", "ipynb": "notebook", "jsonl": "data"}
_PLOT = "application/vnd.plotly.v1+json"
# Plotly asks for this with every figure, and has no setting to stop it.
_MATHJAX = re.compile(r'<script src="https://[^"]*mathjax[^"]*"[^>]*></script>')
_NAVIGATION = re.compile(r'<nav class="perflab">.*?</nav>')
_STYLE = """<style>
  .perflab { font: 15px/1.5 system-ui, sans-serif; color: #222; overflow-wrap: anywhere }
  .perflab a { color: #0072b2 }
  .perflab small { color: #555 }
  .perflab .failed { color: #a33; white-space: pre-wrap }
  header.perflab { margin: 0 0 1rem; padding: 0 0.6rem 0.5rem; border-bottom: 1px solid #ddd }
  nav.perflab { margin: 0 0.6rem }
  body.perflab { max-width: 64rem; margin: 3rem auto; padding: 0 1rem }
  .perflab section { border-top: 1px solid #ddd }
</style>"""
_DRAW = """<script>
(async () => {
  for (const holder of document.querySelectorAll("script[type='application/json']")) {
    const figure = JSON.parse(holder.textContent);
    await Plotly.newPlot(holder.previousElementSibling, figure.data, figure.layout, %s);
  }
})();
</script>"""


@dataclass(frozen=True)
class Run:
    """What the index says of one run. `name` is that of its files at the top, and `stem` of those that are kept."""

    name: str
    title: str
    started: str
    parameters: dict[str, Any]
    findings: list[str]
    failure: str
    figure: dict[str, Any] | None
    stem: str = ""
    has_data: bool = False

    @property
    def notebook(self) -> str:
        """Its name, less a grid's point."""
        return re.split(r"-(?=\w+=)", self.name)[0]


def run_of(notebook: Any, name: str, started: str, point: str) -> Run:
    """A bundled notebook says which parameters it really used. Of another, papermill's are all that is known."""
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    notes = [output.metadata for output in outputs if FINDING in output.get("metadata", {})]
    given = notebook.metadata.get("papermill", {}).get("parameters", {})
    by_rank = sorted(notebook.cells, key=lambda cell: KEY_FIGURE not in cell.metadata.get("tags", ()))
    figures = (o.data[_PLOT] for cell in by_rank for o in cell.get("outputs", []) if _PLOT in o.get("data", {}))
    errors = (f"{output.ename}: {output.evalue}" for output in outputs if output.output_type == "error")
    title = heading.source.partition("\n")[0][2:] if (heading := _heading_cell(notebook)) else name
    return Run(
        name,
        f"{title} ({point})" if heading and point else title,
        started,
        dict(notes[0].get(USED, given) if notes else given),
        [note[FINDING] for note in notes],
        next(errors, ""),
        next(figures, None),
    )


def page(notebook: Any, run: Run) -> str:
    """It opens with the finding, which then leaves its cell. plotly.js is inside the first figure."""
    notebook = deepcopy(notebook)
    if heading := _heading_cell(notebook):
        heading.source = heading.source.partition("\n")[2]
    for cell in notebook.cells:
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if FINDING not in output.get("metadata", {})]
    header = f'<header class="perflab"><h1>{escape(run.title)}</h1>{_summary(run)}<p>{_settings(run)}</p></header>'
    exporter = HTMLExporter(
        exclude_input_prompt=True, exclude_output_prompt=True, mathjax_url="", require_js_url="", mermaid_js_url=""
    )
    text = _MATHJAX.sub("", exporter.from_notebook_node(notebook, {"metadata": {"name": run.title}})[0])
    return text.replace("<main>", f'{_STYLE}<nav class="perflab"></nav><main>{header}', 1)


def linked(text: str, run: Run, runs: Sequence[Run], to_top: str) -> str:
    """A page, with links to the index, to its data, and to the latest page of each notebook."""
    latest = {each.notebook: each for each in runs}
    links = [_link(f"{to_top}{INDEX}", "index")]
    links += [_link(f"{to_top}{each.name}.html", name) for name, each in latest.items()]
    links += [_link(f"{to_top}{RUNS_FOLDER}/{run.stem}.jsonl", "this run's data")] * run.has_data
    return _NAVIGATION.sub(lambda _: f'<nav class="perflab">{" · ".join(links)}</nav>', text, count=1)


def index(runs: Sequence[Run], folder: Path) -> str:
    """`runs` are in order, with those of one name together and the latest of them last."""
    groups = [[*same] for _, same in groupby(runs, lambda run: run.name)]
    has_figures = any(same[-1].figure for same in groups)
    scripts = f"<script>{get_plotlyjs()}</script>{_DRAW % json.dumps(PLOT_CONFIG)}" if has_figures else ""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">\n{INDEX_TITLE}\n{_STYLE}\n'
        '<body class="perflab">\n<h1>perflab report</h1>\n'
        + "\n".join(_section(same, folder) for same in groups)
        + f"\n{scripts}\n</html>\n"
    )


def _section(runs: Sequence[Run], folder: Path) -> str:
    *earlier, latest = runs
    parts = [f"<h2>{_link(f'{latest.name}.html', latest.title)}</h2>", _summary(latest)]
    parts.append(f"<p>{_settings(latest)}<br>{_files(latest, folder)}</p>")
    if latest.figure:
        # Within a script, only "<" can end the text early.
        figure = json.dumps(latest.figure).replace("<", "\\u003c")
        parts.append(f'<div></div><script type="application/json">{figure}</script>')
    if earlier:
        items = (f"<li>{_settings(run)}<br>{_files(run, folder)}{_summary(run)}</li>" for run in reversed(earlier))
        parts.append(f"<h3>Earlier runs</h3><ul>{''.join(items)}</ul>")
    return f"<section>{''.join(parts)}</section>"


def _summary(run: Run) -> str:
    failure = f'<p class="failed">Failed: {escape(run.failure)}</p>' if run.failure else ""
    return failure + "".join(f"<p><strong>Finding.</strong> {escape(text)}</p>" for text in run.findings)


def _settings(run: Run) -> str:
    values = ", ".join(f"{name} = {value}" for name, value in run.parameters.items()) or "its own defaults"
    return f"<small>{escape(run.started[:19].replace('T', ' '))} UTC, with {escape(values)}</small>"


def _files(run: Run, folder: Path) -> str:
    paths = {f"{RUNS_FOLDER}/{run.stem}.{suffix}": text for suffix, text in _KINDS.items()}
    return f"<small>{' · '.join(_link(path, text) for path, text in paths.items() if (folder / path).exists())}</small>"


def _link(path: str, text: str) -> str:
    return f'<a href="{quote(path)}">{escape(text)}</a>'


def _heading_cell(notebook: Any) -> Any:
    return next((c for c in notebook.cells if c.cell_type == "markdown" and c.source.startswith("# ")), None)
