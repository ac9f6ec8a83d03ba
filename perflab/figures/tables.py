"""Tables for a terminal and for Jupyter. The names in them come from users, and stay text in both."""

import html
from collections.abc import Iterable, Sequence

_UNITS = {"s": 1.0, "ms": 1e-3, "µs": 1e-6, "ns": 1e-9}


def printable(text: str) -> str:
    """The text, with no characters that a terminal would act on."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def as_text(text: str) -> str:
    """The text as HTML. Jupyter would set what lies between dollar signs as mathematics, unless a tag parts them."""
    return html.escape(text).replace("$", "<span>$</span>")


def paragraphs(sentences: Sequence[str]) -> str:
    return "".join(f"<p>{as_text(sentence)}</p>" for sentence in sentences)


def counted(number: int, noun: str) -> str:
    """Such as "1 lane" or "8 lanes"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(words: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def ratio(value: float) -> str:
    """To three significant figures, with no exponent."""
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:#.3g}" if value >= 1e-3 else f"{value:.6f}"


def duration(seconds: float) -> str:
    # What rounds up to a whole unit is given in that unit.
    unit = next((unit for unit, length in _UNITS.items() if seconds >= 0.9995 * length), "ns")
    return f"{ratio(seconds / _UNITS[unit])} {unit}"


def in_text(cells: Sequence[Sequence[str]], label_columns: int, notes: Sequence[str]) -> str:
    """The first row has the headings. The first `label_columns` are set to the left, and the figures to the right."""
    rows = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [
            cell.ljust(widths[place]) if place < label_columns else cell.rjust(widths[place])
            for place, cell in enumerate(row)
        ]
        lines.append("  ".join(padded).rstrip())
    return "\n".join([*lines, *map(printable, notes)])


def in_html(cells: Sequence[Sequence[str]], label_columns: int, notes: Sequence[str]) -> str:
    """The same table as `in_text` gives."""

    def line(tag: str, row: Sequence[str]) -> str:
        parts = []
        for place, cell in enumerate(row):
            side = "left" if place < label_columns else "right"
            parts.append(f'<{tag} style="text-align: {side}">{as_text(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    headings, *rows = cells
    body = "".join(line("td", row) for row in rows)
    table = f'<table style="margin-left: 0"><thead>{line("th", headings)}</thead><tbody>{body}</tbody></table>'
    return table + paragraphs(notes)
