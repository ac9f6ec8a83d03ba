"""A workload as a table: a row for each conv or resize."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from perflab.core.errors import WorkloadError
from perflab.core.files import write_atomically
from perflab.ops.conv.problem import ConvOptions
from perflab.workloads.shapes import Conv, Resize
from perflab.workloads.table_reader import Row, read_rows

_CONV_NEEDS = "in_channels", "height", "width", "out_channels", "kernel_h", "kernel_w"
_RESIZE_NEEDS = "channels", "depth", "height", "width", "out_depth", "out_height", "out_width"
# A column such as `stride` sets both axes.
_PER_AXIS = {"stride": "stride", "pad": "padding", "dilation": "dilation"}
_CONV_OPTIONS = *(f"{stem}_{axis}" for stem in _PER_AXIS for axis in "hw"), "pad_bottom", "pad_right", "groups"
_COLUMNS = tuple(
    dict.fromkeys(
        ("name", "batch", *_CONV_NEEDS, *_CONV_OPTIONS, *_PER_AXIS.values(), *_RESIZE_NEEDS, "align_corners", "count")
    )
)
# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_ACTIVE = "=", "+", "-", "@", "'", "\t", "\r"


def read_layers(path: Path) -> Iterator[tuple[str, str, int, Conv | Resize]]:
    """Each row's place in the file, name, count and shapes."""
    header, rows = read_rows(path, _COLUMNS)
    has_volumes, has_convs = (
        "depth" in header or "out_depth" in header,
        "kernel_h" in header or "out_channels" in header,
    )
    needed = (*_RESIZE_NEEDS * has_volumes, *_CONV_NEEDS * (has_convs or not has_volumes))
    if missing := [name for name in dict.fromkeys(needed) if name not in header]:
        raise WorkloadError(f"{path}: missing column(s) {', '.join(missing)}")
    if not rows:
        raise WorkloadError(f"{path} has a header but no layers")
    for number, row in enumerate(rows, start=1):
        name = row.cells.get("name") or f"layer{number}"
        if name.lower().rstrip(":") in ("total", "totals", "grand total", "subtotal"):
            raise WorkloadError(f"{row.place}: this looks like a row of totals; remove it, or rename the layer")
        is_volume = has_volumes and (not has_convs or bool(row.cells["out_depth"]))
        name = name[1:] if name.startswith("'") and name[1:].startswith(_ACTIVE) else name
        yield row.place, name, _at_least(1, row, "count", 1), (_resize if is_volume else _conv)(row)


def write_layers(path: Path, layers: Iterable[tuple[str, int, Conv | Resize]]) -> None:
    rows = []
    for name, count, layer in layers:
        batch, *shape = layer.input_shape
        if isinstance(layer, Resize):
            cells = dict(
                zip((*_RESIZE_NEEDS, "align_corners"), (*shape, *layer.size, int(layer.align_corners)), strict=True)
            )
        else:
            o, ((top, bottom), (left, right)) = layer.options, layer.options.padding
            values = (
                *shape,
                o.weight_shape[0],
                *o.weight_shape[2:],
                *o.stride,
                top,
                left,
                *o.dilation,
                bottom,
                right,
                o.groups,
            )
            cells = dict(zip((*_CONV_NEEDS, *_CONV_OPTIONS), values, strict=True))
        rows.append({"name": "'" * name.startswith(_ACTIVE) + name, "batch": batch, **cells, "count": count})
    text = io.StringIO()
    writer = csv.DictWriter(text, [column for column in _COLUMNS if any(column in row for row in rows)])
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode())


def _at_least(least: int, row: Row, column: str, default: int | None = None) -> int:
    value = row.integer(column, default)
    if not least <= value < 1 << 31:
        raise WorkloadError(f"{row.place}, column {column}: must be at least {least} and below 2**31, got {value}")
    return value


def _conv(row: Row) -> Conv:
    def pair(stem: str, least: int) -> list[int]:
        both = _at_least(least, row, _PER_AXIS[stem], least)
        return [_at_least(least, row, f"{stem}_{axis}", both) for axis in "hw"]

    channels, height, width, filters, *filter_size = (_at_least(1, row, column) for column in _CONV_NEEDS)
    groups = _at_least(1, row, "groups", 1)
    for column, count in (("in_channels", channels), ("out_channels", filters)):
        if count % groups:
            raise WorkloadError(f"{row.place}, column groups: {groups} does not divide {column}={count}")
    sides = zip(pair("pad", 0), ("pad_bottom", "pad_right"), strict=True)
    pads = [(before, _at_least(0, row, after, before)) for before, after in sides]
    weight_shape = filters, channels // groups, *filter_size
    options = ConvOptions.checked(weight_shape, pair("stride", 1), pads, pair("dilation", 1), groups)
    return Conv((_at_least(1, row, "batch", 1), channels, height, width), options)


def _resize(row: Row) -> Resize:
    numbers = tuple(_at_least(1, row, column) for column in _RESIZE_NEEDS)
    align_corners = row.integer("align_corners", 0, words=True)
    if align_corners not in (0, 1):
        raise WorkloadError(f"{row.place}, column align_corners: must be 0 or 1, got {align_corners}")
    return Resize((_at_least(1, row, "batch", 1), *numbers[:4]), numbers[4:], bool(align_corners))
