"""Checks for the small arguments that operations share."""

import difflib
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from perflab.core.errors import ArgumentKindError, InputError


def did_you_mean(name: str, options: Iterable[str]) -> str:
    """A sentence to add to an error, or nothing if no option is close."""
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, list(options), 1))


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integer(name: str, value: Any, least: int, whole: object = None) -> int:
    """`whole` is the argument as the caller gave it, when `value` is only a part of it."""
    shown = value if whole is None else whole
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentKindError(f"{name} takes integers, got {shown!r}")
    if not least <= int(value) < 1 << 31:
        raise InputError(f"{name} must be at least {least} and below 2**31, got {shown!r}")
    return int(value)


def per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    """One value for all axes, or one for each."""
    values = tuple(value) if is_sequence(value) else (value,)
    if len(values) not in (1, axes):
        raise InputError(f"{name} takes one value or {axes}, got {value!r}")
    return values * (axes // len(values))


def integers(name: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, part, least, value) for part in per_axis(name, value, axes))
