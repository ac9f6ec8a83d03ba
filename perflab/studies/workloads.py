"""A workload: named problems, each with how often a network has it."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perflab.core.errors import WorkloadError
from perflab.core.files import bundled
from perflab.core.kernel import Problem
from perflab.core.layout import Layout
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.studies.tables import Row, read_rows

_CONV_NEEDS = "in_channels", "height", "width", "out_channels", "kernel_h", "kernel_w"
_UPSAMPLE_NEEDS = "channels", "depth", "height", "width", "out_depth", "out_height", "out_width"
# A column such as `stride` sets both axes.
_PER_AXIS = {"stride": "stride", "pad": "padding", "dilation": "dilation"}
_CONV_OPTIONS = "groups", *_PER_AXIS.values(), *(f"{stem}_{axis}" for stem in _PER_AXIS for axis in "hw")
_COLUMNS = tuple(
    dict.fromkeys(("name", "batch", *_CONV_NEEDS, *_CONV_OPTIONS, *_UPSAMPLE_NEEDS, "align_corners", "count"))
)


@dataclass(frozen=True)
class Layer:
    name: str
    count: int
    problem: Problem


@dataclass(frozen=True)
class Workload:
    name: str
    layers: tuple[Layer, ...]


def bundled_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted((bundled("data") / "workloads").glob("*.csv"))}


def load_workload(
    source: str, batch: int | None = None, layout: Layout = "channels_last", dtype: str = "float32"
) -> Workload:
    """From a bundled name or a file. `batch` replaces the file's."""
    names = bundled_workloads()
    path = names.get(source, Path(source).expanduser())
    if not path.exists():
        hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(source, names, 1))
        raise WorkloadError(f"workload {source!r} is neither a file nor one of {', '.join(names)}.{hint}")
    header, rows = read_rows(path, _COLUMNS)
    volumes = "depth" in header or "out_depth" in header
    if missing := [name for name in (_UPSAMPLE_NEEDS if volumes else _CONV_NEEDS) if name not in header]:
        raise WorkloadError(f"{path}: missing column(s) {', '.join(missing)}")
    if not rows:
        raise WorkloadError(f"{path} has a header but no layers")

    layers: dict[str, Layer] = {}
    for number, row in enumerate(rows, start=1):
        if row.cells.get("name", "").lower().rstrip(":") in ("total", "totals", "grand total", "subtotal"):
            raise WorkloadError(f"{row.place}: this looks like a row of totals; remove it, or rename the layer")
        images = _at_least(1, row, "batch", 1) if batch is None else batch
        count = _at_least(1, row, "count", 1)
        try:
            problems = dict((_upsamples if volumes else _conv)(row, images, layout, np.dtype(dtype)))
        except WorkloadError:
            raise
        except ValueError as error:
            raise WorkloadError(f"{row.place}: {error}") from None
        for suffix, problem in problems.items():
            name = (row.cells.get("name") or f"layer{number}") + suffix
            while name in layers:
                name += f" (row {number})"
            layers[name] = Layer(name, count, problem)
    return Workload(path.stem, tuple(layers.values()))


def _at_least(least: int, row: Row, column: str, default: int | None = None) -> int:
    value = row.integer(column, default)
    if not least <= value < 1 << 31:
        raise WorkloadError(f"{row.place}, column {column}: must be at least {least} and below 2**31, got {value}")
    return value


def _conv(row: Row, batch: int, layout: Layout, dtype: np.dtype) -> Iterator[tuple[str, Problem]]:
    def pair(stem: str, least: int) -> list[int]:
        both = _at_least(least, row, _PER_AXIS[stem], least)
        return [_at_least(least, row, f"{stem}_{axis}", both) for axis in "hw"]

    channels, height, width, filters, *filter_size = (_at_least(1, row, column) for column in _CONV_NEEDS)
    groups = _at_least(1, row, "groups", 1)
    if channels % groups:
        raise WorkloadError(f"{row.place}, column groups: {groups} does not divide in_channels={channels}")
    weight_shape = filters, channels // groups, *filter_size
    options = ConvOptions.checked(weight_shape, pair("stride", 1), pair("pad", 0), pair("dilation", 1), groups)
    yield "", ConvProblem.of(options, (batch, channels, height, width), dtype, layout, prepared=True)


def _upsamples(row: Row, batch: int, layout: Layout, dtype: np.dtype) -> Iterator[tuple[str, Problem]]:
    numbers = tuple(_at_least(1, row, column) for column in _UPSAMPLE_NEEDS)
    align_corners = row.integer("align_corners", 0, words=True)
    if align_corners not in (0, 1):
        raise WorkloadError(f"{row.place}, column align_corners: must be 0 or 1, got {align_corners}")
    for suffix, backward in ((" forward", False), (" backward", True)):
        yield (
            suffix,
            UpsampleProblem(backward, (batch, *numbers[:4]), numbers[4:], None, bool(align_corners), dtype, layout),
        )
