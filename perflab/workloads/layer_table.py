"""A workload as a table: a row for each conv or resize."""

import csv
import difflib
import io
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from perflab.core.errors import InputError, WorkloadError
from perflab.core.files import write_atomically
from perflab.ops.conv.transposed import TransposedOptions
from perflab.workloads.columns import CONV_NEEDS, RESIZE_NEEDS, SAVED, SIDES, column_of, plain
from perflab.workloads.row import Row
from perflab.workloads.shapes import Conv, Entry, Resize, found_conv
from perflab.workloads.table_reader import NUMBERS, read_table

# Unless an apostrophe comes first, a spreadsheet runs a cell that starts with one of these, or it is a comment.
_ACTIVE = "=", "+", "-", "@", "'", "\t", "\r", "#"
_LENGTHS = {"d": "depth", "h": "height", "w": "width"}


def read_layers(path: Path) -> tuple[list[Entry], list[str]]:
    """The layers, and a note on whatever else in the file looks like data."""
    delimiter, (header_line, headings), records = read_table(path)
    place, entries, notes, read = f"{path}, line {header_line}", list[Entry](), [], set[str]()
    columns = _columns(place, headings)
    conv_lacks, resize_lacks = (
        [name for name in needs if name not in columns and re.sub("_[hw]$", "", name) not in columns]
        for needs in (CONV_NEEDS, RESIZE_NEEDS)
    )
    if conv_lacks and resize_lacks:
        missing = min(conv_lacks, resize_lacks, key=len)
        raise WorkloadError(f"{path}: missing column(s) {', '.join(missing)}")

    numeric = set()
    for line, cells in records:
        numbers = {i for i, cell in enumerate(cells) if NUMBERS.fullmatch(cell)}
        if cells[0].startswith("#"):
            notes += [f"line {line}: it starts with #"] * (len(numbers) >= 4)
            continue
        if len(cells) <= max(columns.values()) or any(cells[len(headings) :]):
            raise WorkloadError(f"{path}, line {line}: {len(cells)} cell(s), but the header has {len(headings)}")
        numeric |= numbers
        row = Row(f"{path}, line {line}", {name: cells[i] for name, i in columns.items()}, delimiter, read)
        name = row.text("name") or f"layer{len(entries) + 1}"
        if name.lower().rstrip(":") in ("total", "totals", "grand total", "subtotal"):
            raise WorkloadError(f"{row.place}: this looks like a row of totals; remove it, or rename the layer")
        is_resize = conv_lacks or (not resize_lacks and row.cells["out_depth"])
        name = name[1:] if name.startswith("'") and name[1:].startswith(_ACTIVE) else name
        entries.append(Entry(row.place, name, row.integer("count", 1), (_resize if is_resize else _conv)(row)))
    if not entries:
        raise WorkloadError(f"{path} has a header but no layers")

    absent = [name for name in (*SAVED, "stride", "padding", "dilation") if name not in columns]
    for i in sorted(numeric - {columns.get(name) for name in read}):
        # Passing over a misspelt column would give its default.
        if not column_of(headings[i]) and (close := difflib.get_close_matches(plain(headings[i]), absent, 1, 0.8)):
            raise WorkloadError(f"{place}: unknown column {headings[i]!r}. Did you mean {close[0]!r}?")
        notes.append(f"column {i + 1}, {headings[i]!r}: its numbers are not read")
    return entries, notes


def write_layers(path: Path, entries: Iterable[Entry]) -> None:
    rows = []
    for _, name, count, layer, _ in entries:
        batch, *shape = layer.input_shape
        if isinstance(layer, Resize):
            cells = dict(
                zip((*RESIZE_NEEDS, "align_corners"), (*shape, *layer.size, int(layer.align_corners)), strict=True)
            )
        else:
            cells = _conv_cells(layer)
        rows.append({"name": "'" * name.startswith(_ACTIVE) + name, "batch": batch, **cells, "count": count})
    text = io.StringIO()
    writer = csv.DictWriter(text, [column for column in SAVED if any(column in row for row in rows)])
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode())


def _columns(place: str, headings: list[str]) -> dict[str, int]:
    """The position of each known column. Our own spelling goes before any other."""
    columns: dict[str, int] = {}
    for i, heading in enumerate(headings):
        if (name := column_of(heading)) and (name not in columns or plain(heading) == name):
            if name in columns and plain(headings[columns[name]]) == name:
                raise WorkloadError(f"{place}: column {name} appears twice")
            columns[name] = i
    return columns


def _conv_cells(layer: Conv) -> dict[str, int]:
    (_, channels, *size), options = layer
    axes, filters, cells = "dhw"[-options.rank :], options.weight_shape[0], {}
    by_axis = {"kernel": options.weight_shape[2:], "stride": options.stride, "dilation": options.dilation}
    if isinstance(options, TransposedOptions):
        filters, cells["transposed"] = options.weight_shape[1] * options.groups, 1
        by_axis["output_pad"] = options.output_padding
    for place, axis in enumerate(axes):
        cells[f"pad_{axis}"], cells[f"pad_{SIDES[axis][1]}"] = options.padding[place]
        cells |= {_LENGTHS[axis]: size[place], **{f"{stem}_{axis}": each[place] for stem, each in by_axis.items()}}
    return cells | {"in_channels": channels, "out_channels": filters, "groups": options.groups}


def _conv(row: Row) -> Conv:
    axes = "dhw" if row.is_volume else "hw"
    row = replace(row, axes=len(axes))

    def each(stem: str, whole: str, default: int | None, least: int = 1) -> list[int]:
        return [row.first_given([f"{stem}_{axis}", whole], i, default, least) for i, axis in enumerate(axes)]

    def pad(i: int, axis: str, end: int) -> int:
        columns = [f"pad_{SIDES[axis][end]}", f"pad_{axis}", "padding", "pads"]
        return row.first_given(columns, i + end * len(axes), 0, least=0)

    channels, *size, filters = map(row.integer, ("in_channels", *map(_LENGTHS.__getitem__, axes), "out_channels"))
    groups, transposed = row.integer("groups", 1), row.flag("transposed")
    for column, count in (("in_channels", channels), ("out_channels", filters)):
        if count % groups:
            raise row.fault("groups", f"{groups} does not divide {column}={count}")
    first, second = (channels, filters) if transposed else (filters, channels)
    weight_shape = first, second // groups, *each("kernel", "kernel", None)
    stride, dilation = each("stride", "stride", 1), each("dilation", "dilation", 1)
    pads = [(pad(i, axis, 0), pad(i, axis, 1)) for i, axis in enumerate(axes)]
    extra = each("output_pad", "output_padding", 0, least=0) if transposed else None
    try:
        conv: Any = found_conv(
            (row.integer("batch", 1), channels, *size), weight_shape, stride, pads, dilation, groups, extra
        )
    except InputError as error:
        raise WorkloadError(f"{row.place}: {error}") from None
    return conv


def _resize(row: Row) -> Resize:
    numbers = tuple(map(row.integer, RESIZE_NEEDS))
    return Resize((row.integer("batch", 1), *numbers[:4]), numbers[4:], row.flag("align_corners"))
