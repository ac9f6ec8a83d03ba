"""A grid of notebook parameters: every combination of some lists of values."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from typing import Any

from perflab.core.errors import InputError

Grid = Mapping[str, Sequence[Any]]

MAX_POINTS = 1000
MAX_NAME_LENGTH = 100


def split_grid(parameters: Mapping[str, Any], grid: Grid, declared: Collection[str]) -> tuple[dict[str, Any], Grid]:
    """A file may have a grid under the key `grid`, unless a notebook has a parameter of that name.

    A value that is set on its own replaces the file's list, and the command line's `grid` replaces the file's value.
    """
    fixed = dict(parameters)
    filed = {} if "grid" in declared else fixed.pop("grid", {})
    if not (isinstance(filed, dict) and all(isinstance(values, list) for values in filed.values())):
        raise InputError(f"grid must map each parameter's name to a list of values, got {filed!r}")
    whole = {str(name): values for name, values in filed.items() if name not in fixed} | dict(grid)
    for name, values in whole.items():
        if not values or len(set(map(str, values))) < len(values):
            raise InputError(f"the grid must give {name} one or more values, each once, got {list(values)!r}")
    if (count := math.prod(map(len, whole.values()))) > MAX_POINTS:
        raise InputError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return fixed, whole


def named_points(stem: str, grid: Grid) -> dict[str, dict[str, Any]]:
    """Each with a name for its files, such as "fusion-threads=2". An empty grid has one point, named `stem`."""
    points = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    endings = ["".join(f"-{name}={value}" for name, value in point.items()) for point in points]
    endings = [re.sub(r"[^\w.,=+-]", "_", ending, flags=re.ASCII)[:MAX_NAME_LENGTH] for ending in endings]
    # Values can differ only in what a file's name leaves out, or in their case.
    if len(set(map(str.lower, endings))) < len(endings):
        endings = [f"{ending}-{number}" for number, ending in enumerate(endings, 1)]
    return {stem + ending: point for ending, point in zip(endings, points, strict=True)}
