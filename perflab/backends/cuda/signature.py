"""Reads a kernel's parameters from its own text, and packs values to match. CuPy checks none of this.

It knows the plain C that our kernels use: pointers, numbers, and structs of numbers, arrays and structs.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda.source import C_TYPES

_NUMPY_TYPES = {spelling: name for name, spelling in C_TYPES.items()}
_DECLARATOR = re.compile(r"(.*?)(\w+)(?:\[(\w+)\])?", re.DOTALL)
_DIVISOR_FIELDS = "value", "multiplier", "shift"


class Parameter(NamedTuple):
    """For a pointer, `dtype` is what it points to."""

    name: str
    dtype: np.dtype
    is_pointer: bool


@lru_cache(512)
def parameters_of(text: str, kernel: str) -> tuple[Parameter, ...]:
    text = re.sub(r"//.*", "", text)
    found = re.search(rf"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s*)?{kernel}\(([^)]*)\)", text)
    if not found:
        raise ValueError(f"the source has no kernel named {kernel}")
    parameters = []
    for declaration in found[1].split(","):
        kind, name, _ = _split(declaration)
        spelling = " ".join(re.sub(r"\bconst\b|__restrict__|\*", " ", kind).split())
        parameters.append(Parameter(name, _dtype(spelling, text), "*" in kind))
    return tuple(parameters)


def packed(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    """As an array of one element, which CuPy passes by value. A struct is a mapping, and a Divisor an int."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype != dtype or value.size != 1:
            raise TypeError(f"{name} takes one {dtype}, got {value.dtype} of shape {value.shape}")
        return np.asarray(value)
    return np.array(_fields(name, value, dtype), dtype)


def _fields(name: str, value: Any, dtype: np.dtype) -> Any:
    if dtype.subdtype:
        if len(value) != dtype.shape[0]:
            raise TypeError(f"{name} takes {dtype.shape[0]} values, got {value!r}")
        return [_fields(name, each, dtype.base) for each in value]
    if dtype.names == _DIVISOR_FIELDS and isinstance(value, int):
        value = dict(zip(_DIVISOR_FIELDS, _divisor(value), strict=True))
    if dtype.names:
        if not isinstance(value, Mapping) or set(value) != set(dtype.names):
            raise TypeError(f"{name} takes the fields {', '.join(dtype.names)}, got {value!r}")
        return tuple(_fields(f"{name}.{field}", value[field], dtype[field]) for field in dtype.names)
    if not isinstance(value, Integral | float) or (dtype.kind != "f" and isinstance(value, float)):
        raise TypeError(f"{name} takes {dtype}, got {value!r}")
    if dtype.kind in "iu" and not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
        raise ValueError(f"{name} takes {dtype}, which cannot hold {value}")
    return value


def _divisor(value: int) -> tuple[int, int, int]:
    """2**shift / value, rounded up in 32 fractional bits. Its whole part, 1, is left out."""
    shift = (value - 1).bit_length()
    return value, ((((1 << shift) - value) << 32) // value + 1) % 2**32, shift


def _split(declaration: str) -> tuple[str, str, str | None]:
    parts = _DECLARATOR.fullmatch(declaration.strip())
    assert parts, declaration
    return parts[1].strip(), parts[2], parts[3]


def _resolved(name: str, text: str) -> str:
    """The first definition wins: the host's come before the header's defaults."""
    found = re.search(rf"^(?:#define {name} (.+)|using {name} = ([^;]+);)", text, re.MULTILINE)
    return _resolved((found[1] or found[2]).strip(), text) if found else name


def _dtype(spelling: str, text: str) -> np.dtype:
    spelling = _resolved(spelling, text)
    if spelling in _NUMPY_TYPES:
        return np.dtype(_NUMPY_TYPES[spelling])
    struct = re.search(rf"struct {spelling} {{([^{{}}]*)}};", text)
    if not struct:
        raise TypeError(f"a kernel cannot be passed a {spelling}")
    fields = []
    for line in filter(str.strip, struct[1].split(";")):
        members = [_split(member) for member in line.split(",")]
        dtype = _dtype(members[0][0], text)
        fields += [(name, dtype, (int(_resolved(count, text)),) if count else ()) for _, name, count in members]
    return np.dtype(fields, align=True)
