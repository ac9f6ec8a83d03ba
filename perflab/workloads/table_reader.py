"""Finds a table's header and rows in a file as people and spreadsheets really save one."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from perflab.core.errors import WorkloadError
from perflab.workloads.columns import column_of, plain
from perflab.workloads.entries import MAX_LAYERS
from perflab.workloads.operations import all_readers

MAX_BYTES, MAX_TITLE_CHARACTERS = 16 << 20, 64 << 10
# No layer is described in fewer cells.
_MIN_CELLS = 5
NUMBERS = re.compile(r"""[\s"'(\[.+-]*\d[\d\s"'.,;eEx\xd7%()\[\]+-]*""")
# The line on which it starts, and its cells.
Record = tuple[int, list[str]]


def read_table(path: Path) -> tuple[str, Record, list[Record]]:
    """The delimiter, the header and the rows below it. The header is the first line that splits into our columns."""
    text = _text(path)
    starts = [(mark, record) for mark in ",;\t|" for record in _records(path, text[:MAX_TITLE_CHARACTERS], mark)]

    def known(cells: list[str]) -> int:
        return sum(column_of(cell) is not None for cell in cells)

    delimiter, (header_line, header) = max(
        starts, key=lambda start: (min(known(start[1][1]), _MIN_CELLS), -start[1][0]), default=("", (0, []))
    )
    if (width := known(header)) < 3:
        needs = " ".join(f"{each.table.plural} need {', '.join(each.table.needs)}." for each in all_readers())
        raise WorkloadError(
            f"{path}: no header line, with commas, semicolons, tabs or bars between its columns. {needs}"
        )
    names = list(map(plain, header))
    rows: list[Record] = []
    for line, cells in _records(path, text, delimiter):
        # A stray quote runs on to the next one, or to the end, and makes one cell of the rows between.
        quoted = [part for cell in cells if "\n" in cell for part in cell.split(delimiter)]
        if len(quoted) >= width and sum(bool(NUMBERS.fullmatch(part)) for part in quoted) >= _MIN_CELLS - 1:
            raise WorkloadError(f"{path}, line {line}: a quotation mark is not closed, and takes in the next row")
        if line > header_line and list(map(plain, cells)) != names:
            rows.append((line, [cell.strip() for cell in cells]))
        if len(rows) > MAX_LAYERS:
            raise WorkloadError(f"{path} has more than {MAX_LAYERS:,} rows")
    return delimiter, (header_line, [cell.strip() for cell in header]), rows


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise WorkloadError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    # Plain ASCII, which the bundled tables are, reads the same in all the usual encodings.
    if raw.isascii() and 0 not in raw:
        return raw.decode().rstrip("\x1a")
    from bs4 import UnicodeDammit

    # A table has too few words to guess from, so the usual encodings come first. None of them writes a zero byte.
    text = UnicodeDammit(raw, user_encodings=[] if 0 in raw else ["utf-8", "cp1252", "cp932"]).unicode_markup or ""
    if "\0" in text:
        raise WorkloadError(f"{path} is not a text file; save the table as CSV")
    return text.rstrip("\x1a")


def _records(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    """Without those that are empty, or only one of Markdown's rules or fences."""
    reader, line = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if "".join(cells).strip("-:=` \t\xa0"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise WorkloadError(f"{path}, line {line}: {error}. Is a quotation mark not closed?") from None
