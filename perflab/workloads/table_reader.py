"""Reads a table of whole numbers as people and spreadsheets really save one."""

import codecs
import csv
import difflib
import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from perflab.core.errors import WorkloadError

MOST_BYTES = 16 << 20
_DELIMITERS = ",;\t|"
_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0}


@dataclass(frozen=True)
class Row:
    place: str
    cells: dict[str, str]

    def integer(self, column: str, default: int | None = None, words: bool = False) -> int:
        text = self.cells.get(column, "")
        if not text and default is not None:
            return default
        if words and text.lower() in _WORDS:
            return _WORDS[text.lower()]
        # 64.0 and 64,00 are whole. 1.000 and 1,024 could be either one or a thousand, so they are refused.
        if match := re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,](?:0{1,2}|0{4,}))?", text):
            return int(match[1])
        problem = f"{text!r} is not a plain whole number, such as 1024" if text else "the cell is empty"
        raise WorkloadError(f"{self.place}, column {column}: {problem}")


def read_rows(path: Path, known: Collection[str]) -> tuple[list[str], list[Row]]:
    """The header and the rows below it. The header is the first line that names three `known` columns."""
    text = _decoded(path)
    found = [(line, delimiter) for delimiter in _DELIMITERS for line in _header_line(path, text, delimiter, known)]
    if not found:
        raise WorkloadError(f"{path}: no header line with columns such as {', '.join(list(known)[:5])}")
    header_line, delimiter = min(found)
    records = [(line, cells) for line, cells in _records(path, text, delimiter) if line >= header_line]
    header = [_column_name(cell) for cell in records[0][1]]
    _check_header(f"{path}, line {header_line}", header, known)

    rows = []
    last_named = max(i for i, name in enumerate(header) if name in known)
    for line, cells in records[1:]:
        if not any(cells) or [_column_name(cell) for cell in cells] == header:
            continue
        if len(cells) <= last_named or any(cells[len(header) :]):
            raise WorkloadError(f"{path}, line {line}: {len(cells)} cell(s), but the header has {len(header)}")
        rows.append(Row(f"{path}, line {line}", dict(zip(header, cells, strict=False))))
    return header, rows


def _check_header(place: str, header: list[str], known: Collection[str]) -> None:
    absent = [name for name in known if name not in header]
    for name in header:
        if name in known and header.count(name) > 1:
            raise WorkloadError(f"{place}: column {name} appears twice")
        # Passing over a misspelt column would silently give its default.
        if name not in known and (close := difflib.get_close_matches(name, absent, 1, cutoff=0.8)):
            raise WorkloadError(f"{place}: unknown column {name!r}. Did you mean {close[0]!r}?")


def _decoded(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise WorkloadError(f"cannot read {path}: {error.strerror}") from None
    if len(raw) > MOST_BYTES:
        raise WorkloadError(f"{path} is larger than {MOST_BYTES >> 20} MiB")
    encodings = ["utf-8-sig", "cp1252"]
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in encodings:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.rstrip("\x1a")
    raise WorkloadError(f"{path} is not a text file; save the table as CSV")


def _records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise WorkloadError(f"{path}, line {reader.line_num}: {error}") from None


def _header_line(path: Path, text: str, delimiter: str, known: Collection[str]) -> list[int]:
    for line, cells in _records(path, text, delimiter):
        if sum(_column_name(cell) in known for cell in cells) >= 3:
            return [line]
    return []


def _column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.lower())
