"""A workload as a table: a row for each layer."""

import csv
import difflib
import io
import re
from collections.abc import Container, Iterable
from pathlib import Path

from perflab.core.errors import WorkloadError
from perflab.core.files import write_atomically
from perflab.core.table_row import Row
from perflab.ops.reading import TableReader
from perflab.workloads.columns import column_of, plain, saved_columns
from perflab.workloads.entries import Entry
from perflab.workloads.operations import all_readers
from perflab.workloads.table_reader import NUMBERS, read_table

# Unless an apostrophe comes first, a spreadsheet runs a cell that starts with one of these, or it is a comment.
_ACTIVE = "=", "+", "-", "@", "'", "\t", "\r", "#"


def read_layers(path: Path) -> tuple[list[Entry], list[str]]:
    """The layers, and a note on whatever else in the file looks like data."""
    delimiter, (header_line, headings), records = read_table(path)
    place = f"{path}, line {header_line}"
    columns = _columns(place, headings)
    readers = _able_readers(path, columns)

    entries: list[Entry] = []
    notes: list[str] = []
    read: set[str] = set()
    numeric: set[int] = set()
    for line, cells in records:
        numbers = {i for i, cell in enumerate(cells) if NUMBERS.fullmatch(cell)}
        if cells[0].startswith("#"):
            if len(numbers) >= 4:
                notes.append(f"line {line}: it starts with #")
            continue
        if len(cells) <= max(columns.values()) or any(cells[len(headings) :]):
            raise WorkloadError(f"{path}, line {line}: {len(cells)} cell(s), but the header has {len(headings)}")
        numeric |= numbers
        row = Row(f"{path}, line {line}", {name: cells[i] for name, i in columns.items()}, delimiter, read)
        name = row.text("name") or f"layer{len(entries) + 1}"
        if name.lower().rstrip(":") in ("total", "totals", "grand total", "subtotal"):
            raise WorkloadError(f"{row.place}: this looks like a row of totals; remove it, or rename the layer")
        reader = next((each for each in readers if row.cells.get(each.marker)), readers[0])
        name = name[1:] if name.startswith("'") and name[1:].startswith(_ACTIVE) else name
        entries.append(Entry(row.place, name, row.integer("count", 1), reader.layer_of(row)))
    if not entries:
        raise WorkloadError(f"{path} has a header but no layers")

    shorthands = (name for each in all_readers() for name in each.table.shorthands)
    absent = [name for name in (*saved_columns(), *shorthands) if name not in columns]
    for i in sorted(numeric - {columns.get(name) for name in read}):
        # Passing over a misspelt column would give its default.
        if not column_of(headings[i]) and (close := difflib.get_close_matches(plain(headings[i]), absent, 1, 0.8)):
            raise WorkloadError(f"{place}: unknown column {headings[i]!r}. Did you mean {close[0]!r}?")
        notes.append(f"column {i + 1}, {headings[i]!r}: its numbers are not read")
    return entries, notes


def write_layers(path: Path, entries: Iterable[Entry]) -> None:
    rows = []
    for entry in entries:
        name = f"'{entry.name}" if entry.name.startswith(_ACTIVE) else entry.name
        batch = entry.shapes.input_shape[0]
        rows.append({"name": name, "batch": batch, **entry.shapes.cells(), "count": entry.repeats})
    text = io.StringIO()
    writer = csv.DictWriter(text, [column for column in saved_columns() if any(column in row for row in rows)])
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


def _able_readers(path: Path, columns: Container[str]) -> list[TableReader]:
    """Those that have the columns that they need. A column with no axis, such as kernel, stands for both."""
    readers = [each.table for each in all_readers()]
    lacks = [
        [name for name in reader.needs if name not in columns and re.sub("_[hw]$", "", name) not in columns]
        for reader in readers
    ]
    if all(lacks):
        fewest = min(lacks, key=len)
        raise WorkloadError(f"{path}: missing column(s) {', '.join(fewest)}")
    return [reader for reader, missing in zip(readers, lacks, strict=True) if not missing]
