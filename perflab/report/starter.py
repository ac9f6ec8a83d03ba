"""The notebook that `perflab new` writes."""

from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from perflab.core.errors import InputError
from perflab.core.files import bundled
from perflab.report.record import INDEX, KEY_FIGURE

_INTRODUCTION = """\
Which way of computing $\\sum_i x_i^2$ is the fastest? Replace `inputs` and the functions with your own."""
_PARAMETERS = """\
sizes = [1_000, 10_000, 100_000, 1_000_000]  # perflab run sets these, as in -p sizes 128,1024
effort = "standard"  # quick, standard or thorough"""
_FUNCTIONS = """\
import numpy as np

import perflab


def inputs(n):
    return (np.random.default_rng(0).random(n),)


def square_then_sum(x):
    return (x**2).sum()


def einsum(x):
    return np.einsum("i,i", x, x)


def dot(x):
    return x @ x"""
_METHOD = """\
## The times
Each function must give the answer of the first, and its speed-up is over the first. The report's index shows the \
finding, and the figure of the cell that is tagged `key-figure`."""
_TIMING = """\
timing = perflab.timeit([square_then_sum, einsum, dot], inputs=inputs, sizes={"n": sizes}, effort=effort)
perflab.finding(timing)"""


def write_starter(name: str) -> Path:
    """Gives the new file's path, which is `name` with `.ipynb` at its end."""
    path = Path(f"{name.removesuffix('.ipynb')}.ipynb")
    if path.name.startswith("."):
        raise InputError(f"NAME must end in the name of a file, such as my_kernel, got {name!r}")
    if f"{path.stem.lower()}.html" == INDEX:
        raise InputError(f"a notebook named {path.stem} would have the page of the report's index; choose another name")
    if (bundled("notebooks") / path.name).exists():
        raise InputError(f"`perflab run {path.stem}` runs a bundled notebook of that name; choose another name")
    cells = [
        new_markdown_cell(f"# {path.stem}\n{_INTRODUCTION}"),
        new_code_cell(_PARAMETERS, metadata={"tags": ["parameters"]}),
        new_code_cell(_FUNCTIONS),
        new_markdown_cell(_METHOD),
        new_code_cell(_TIMING),
        new_code_cell("timing.plot()", metadata={"tags": [KEY_FIGURE]}),
        new_code_cell("timing"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = new_notebook(cells=cells, metadata={"kernelspec": kernel, "language_info": {"name": "python"}})
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            nbformat.write(notebook, file)
    except FileExistsError:
        raise InputError(f"{path} is already there, and was left as it is; choose another name") from None
    return path
