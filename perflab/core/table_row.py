"""The whole numbers in one row of a layer table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from perflab.core.errors import WorkloadError

# 64.0, 64,00 and 6.4E+01 are whole. 1.000 and 1,024 could be either one or a thousand, so they are not.
_WHOLE = re.compile(r"[+-]?\d{1,18}([.,](0{1,2}|0{4,})|([.,]\d{1,18})?[eE][+-]?[0-9]{1,2})?")
_BETWEEN = re.compile(r"\s*[,;xX\xd7\s]\s*")


@dataclass(frozen=True)
class Row:
    """`read` gathers the columns that were asked for, so that the others can be reported.

    A cell holds one number, unless its column may have so many `per_axis`, for each of the layer's `axes`.
    """

    place: str
    cells: dict[str, str]
    delimiter: str
    read: set[str]
    axes: int = 2
    per_axis: Mapping[str, int] = field(default_factory=dict)

    def fault(self, column: str, problem: str) -> WorkloadError:
        return WorkloadError(f"{self.place}, column {column}: {problem}")

    def text(self, column: str) -> str:
        self.read.add(column)
        return self.cells.get(column, "")

    def flag(self, column: str) -> bool:
        if (word := self.text(column).lower()) in ("true", "yes", "false", "no"):
            return word in ("true", "yes")
        if (number := self.integer(column, 0, least=0)) > 1:
            raise self.fault(column, f"must be 0 or 1, got {number}")
        return bool(number)

    def integer(self, column: str, default: int | None = None, least: int = 1) -> int:
        return self.first_given([column], 0, default, least)

    def first_given(self, columns: list[str], axis: int, default: int | None, least: int = 1) -> int:
        """The number for an axis or side, from the first of `columns` that is filled in."""
        column = next(filter(self.text, columns), None)
        if column is None:
            if default is None:
                column = next(filter(self.cells.__contains__, columns), None)
                raise self.fault(column or columns[0], "the cell is empty" if column else "this row needs the column")
            return default
        # A no-break space can only group thousands.
        text = re.sub(r"[\xa0\u202f](?=\d{3})", "", self.cells[column])
        size = self.per_axis.get(column, 0) * self.axes or 1
        # Only a padding of 3,0 can be a pair as well as a decimal. A height of 56,0 shows that it is a decimal.
        is_padding = size > 1 and least == 0 and self.axes == 2
        pair = is_padding and re.fullmatch("[1-9][0-9]*,0", text) and "," not in self.cells["height"]
        if pair and self.delimiter == ";":
            raise self.fault(column, f"{text!r} could be one number or two; write {text[:-2]} or ({text})")
        parts = [text]
        if size > 1 and (pair or not _WHOLE.fullmatch(text)) and not re.fullmatch("[0-9]+,[0-9]{3}", text):
            parts = parts_of(text)
        value = whole_number(parts[axis % len(parts)])
        if value is None or len(parts) not in (1, min(self.axes, size), size):
            also = f", or up to {size} of them" if size > 1 else ""
            raise self.fault(column, f"{text!r} is not a plain whole number, such as 1024{also}")
        if not least <= value < 1 << 31:
            raise self.fault(column, f"must be at least {least} and below 2**31, got {value}")
        return value


def parts_of(text: str) -> list[str]:
    return _BETWEEN.split(text.strip("()[], "))


def whole_number(text: str) -> int | None:
    if not _WHOLE.fullmatch(text):
        return None
    value = Decimal(text.replace(",", "."))
    _, digits, exponent = value.as_tuple()
    # A spreadsheet rounds 1024 to 1.02E+03.
    rounded = len(digits) > 2 and int(exponent) > 0
    return None if rounded or value != int(value) else int(value)
