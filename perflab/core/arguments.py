"""Checks for the small arguments that operations share."""

import difflib
import math
from collections.abc import Hashable, Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from perflab.core.errors import ArgumentKindError, InputError
from perflab.core.layout import FLOAT_TYPES
from perflab.core.problem import Spec

# Options, and their spelling.
Frozen = tuple[tuple[Any, ...], str]


def did_you_mean(name: str, options: Iterable[str]) -> str:
    """A sentence to add to an error, or nothing if no option is close."""
    return "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, list(options), 1))


def is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def items_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def integer(name: str, value: Any, least: int, whole: object = None) -> int:
    """`whole` is the argument as the caller gave it, when `value` is only a part of it."""
    shown = value if whole is None else whole
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ArgumentKindError(f"{name} takes integers, got {shown!r}")
    if not least <= int(value) < 1 << 31:
        raise InputError(f"{name} must be at least {least} and below 2**31, got {shown!r}")
    return int(value)


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, got {value!r}")
    return float(value)


def per_axis(name: str, value: Any, axes: int) -> tuple[Any, ...]:
    """One value for all axes, or one for each."""
    values = tuple(value) if is_sequence(value) else (value,)
    if len(values) not in (1, axes):
        raise InputError(f"{name} takes one value or {axes}, got {value!r}")
    return values * (axes // len(values))


def integers(name: str, value: Any, axes: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, part, least, value) for part in per_axis(name, value, axes))


def check_floats(**specs: Spec | None) -> None:
    """Arrays, by name, of one floating-point type."""
    first = None
    for name, spec in specs.items():
        if spec is None:
            raise TypeError(f"{name} must be a NumPy array, a CuPy array or a torch tensor, got None")
        if spec.dtype.name not in (*FLOAT_TYPES, "bfloat16"):
            raise TypeError(f"{name} has dtype {spec.dtype}; it must be one of {', '.join(FLOAT_TYPES)}")
        first = first or (name, spec.dtype)
        if spec.dtype != first[1]:
            raise TypeError(f"{name} has dtype {spec.dtype} but {first[0]} has {first[1]}; convert one of them")


class Settled(tuple[Any, Any]):
    """Frozen options that many calls pass. They equal no others, and so are quick to look up."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def frozen(*options: Any) -> Frozen:
    """Options as a cache key. Their spelling is part of it, or 2.0 and True would pass where 2 and 1 have."""
    for option in options:
        if type(option) is not int:
            break
    else:
        return options, ""
    try:
        hash(options)
    except TypeError:
        options = hashable(options)
    return options, repr(options)


def hashable(option: Any) -> Any:
    if isinstance(option, np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return tuple(map(hashable, option))
    return option if isinstance(option, Hashable) else repr(option)
