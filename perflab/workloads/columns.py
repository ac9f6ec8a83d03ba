"""The columns of a layer table, and the other names that people give them."""

import re
from functools import cache

from perflab.workloads.operations import all_readers

_AXES = "depth", "height", "width"
# Those that all operations share. Each pattern is matched against a heading's letters and digits, in lower case.
_SPELLINGS = {
    "name": "name",
    "batch": "batch(size)?",
    "count": "count|repeat(s|count)?|repetitions|occurrences",
    **{axis: f"(in|input)?({axis}|{axis[0]})" for axis in _AXES},
}
_UNIT = re.compile(r"(\bin )?(?<![a-z])(px|pixels?|voxels?|elements|taps|images)\b|[(\[]h\W*x?\W*w[)\]]")


def saved_columns() -> list[str]:
    """In the order that a saved table has them."""
    own = (column for readers in all_readers() for column in (*readers.table.needs, *readers.table.options))
    return list(dict.fromkeys(("name", "batch", *own, *_AXES, "count")))


def plain(heading: str) -> str:
    return re.sub(r"[\s_-]+", "_", heading.strip().lower())


def column_of(heading: str) -> str | None:
    match = _heading_pattern().fullmatch(re.sub(r"[^\w%]|_", "", _UNIT.sub("", heading.lower())))
    return match and match.lastgroup


@cache
def _heading_pattern() -> re.Pattern[str]:
    spellings = dict(_SPELLINGS)
    for readers in all_readers():
        spellings |= readers.table.spellings
    return re.compile("|".join(f"(?P<{column}>(n|num|numberof)?({words}))" for column, words in spellings.items()))
