"""One typed parser for notebook parameters, which papermill may deliver as text or as values."""

import ast
import contextlib
import math
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from perflab.core.errors import InputError

T = TypeVar("T")


def _refusal(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"parameter {name} must be {wanted}, got {value!r}")


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("", "none", "null"))


def literal(value: Any) -> Any:
    """Text that spells a number, True, False or None becomes that, as it does in bare papermill."""
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(value, str) and isinstance(parsed := ast.literal_eval(value), int | float | None):
            return parsed
    return value


def count(name: str, value: Any, most: int = 1 << 20) -> int:
    match = re.fullmatch(r"([0-9]{1,12})(\.0*)?", str(value).strip())
    if not match or not 1 <= int(match[1]) <= most:
        raise _refusal(name, f"an integer from 1 to {most}", value)
    return int(match[1])


def number(name: str, value: Any, kind: type) -> int | float:
    """A whole number becomes a `kind`, int or float. A fraction is kept, since a default of 2 may mean 2.0."""
    text = str(value)
    with contextlib.suppress(ValueError):
        return kind(text)
    try:
        parsed = float(text)
    except ValueError:
        raise _refusal(name, "a number", value) from None
    return kind(parsed) if parsed.is_integer() else parsed


def positive(name: str, value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise _refusal(name, "a positive number", value)
    return number


def flag(name: str, value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("true", "false", "1", "0", "yes", "no"):
        raise _refusal(name, "true or false", value)
    return text in ("true", "1", "yes")


def choice(name: str, value: Any, options: Collection[T]) -> T:
    for option in options:
        if str(option) == str(value).strip():
            return option
    raise _refusal(name, f"one of {', '.join(map(str, options))}", value)


def shape(name: str, value: Any, lengths: Collection[int] = ()) -> list[int]:
    """As for `several`, or text such as "1x3x224x224", which is how pages print a shape."""
    return several(name, value.replace("x", ",") if isinstance(value, str) else value, count, lengths)


def several(name: str, value: Any, parse: Callable[[str, Any], T], lengths: Collection[int] = ()) -> list[T]:
    """A list, or text such as "1,2,3", "[1, 2, 3]" or "(1, 2, 3)"."""
    if isinstance(value, list | tuple):
        parts = list(value)
    else:
        text = str(value).strip()
        inside = text.strip("[]() ") if text.startswith(("[", "(")) else text
        parts = [part.strip(" '\"") for part in inside.split(",") if part.strip()]
    if not parts or (lengths and len(parts) not in lengths):
        raise _refusal(name, f"a list of {' or '.join(map(str, lengths)) or 'one or more'} values", value)
    return [parse(name, part) for part in parts]
