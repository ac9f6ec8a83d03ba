"""The offline report: a page for each executed notebook, and an index that leads with their findings."""

import html
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbconvert import HTMLExporter

from perflab.core.files import write_atomically

# Plotly asks for this with every figure, and has no setting to stop it.
_MATHJAX = re.compile(r'<script src="https://[^"]*mathjax[^"]*"[^>]*></script>')
_INDEX = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>perflab report</title>
<style>
  body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 48rem; margin: 3rem auto; padding: 0 1rem; color: #222 }}
  section {{ border-top: 1px solid #ddd }}
  a {{ color: #0072b2 }}
  small {{ color: #555 }}
</style>
<h1>perflab report</h1>
{sections}
</html>
"""


def write_page(executed: Path, point: Mapping[str, Any]) -> None:
    """With no script from the network: plotly.js is inside the first figure. A grid's `point` joins the title."""
    exporter = HTMLExporter(
        exclude_input_prompt=True, exclude_output_prompt=True, mathjax_url="", require_js_url="", mermaid_js_url=""
    )
    notebook = nbformat.read(executed, 4)
    if point:
        notebook.metadata["perflab_point"] = ", ".join(f"{name} = {value}" for name, value in point.items())
        write_atomically(executed, nbformat.writes(notebook).encode())
    page, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": _title(notebook, executed.stem)}})
    write_atomically(executed.with_suffix(".html"), _MATHJAX.sub("", page).encode())


def write_index(folder: Path, order: Sequence[str]) -> None:
    """Lists every page in the folder, those of earlier runs too."""
    executed = [path for path in folder.glob("*.ipynb") if path.with_suffix(".html").exists()]
    places = {name: place for place, name in enumerate(order)}
    executed.sort(key=lambda path: (places.get(path.stem.partition("-")[0], len(order)), path.stem))
    write_atomically(folder / "index.html", _INDEX.format(sections="\n".join(map(_section, executed))).encode())


def _section(executed: Path) -> str:
    notebook = nbformat.read(executed, 4)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = [f"Failed: {output.ename}: {output.evalue}" for output in outputs if output.output_type == "error"]
    texts = texts or [text for output in outputs if (text := output.get("metadata", {}).get("perflab_finding"))]
    files = [path for path in (executed, executed.with_suffix(".jsonl")) if path.exists()]
    links = " · ".join(f'<a href="{quote(path.name)}">{html.escape(path.name)}</a>' for path in files)
    started = str(notebook.metadata.get("papermill", {}).get("start_time") or "")[:16].replace("T", " ")
    return (
        f'<section><h2><a href="{quote(executed.stem)}.html">{html.escape(_title(notebook, executed.stem))}</a></h2>'
        + "".join(f"<p>{html.escape(text)}</p>" for text in texts)
        + f"<p><small>{html.escape(started)} UTC · {links}</small></p></section>"
    )


def _title(notebook: nbformat.NotebookNode, default: str) -> str:
    lines = (cell.source.partition("\n")[0] for cell in notebook.cells if cell.cell_type == "markdown")
    title, point = (
        next((line[2:] for line in lines if line.startswith("# ")), ""),
        notebook.metadata.get("perflab_point"),
    )
    return f"{title} ({point})" if title and point else title or default
