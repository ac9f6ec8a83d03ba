"""CUDA text, ready for any compiler: headers inlined, and constants defined at the top."""

from __future__ import annotations

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from perflab.core.layout import compute_type

HEADERS = Path(__file__).parent
C_TYPES = {
    "bool": "bool",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}
# The last block's spare threads, and a tile's spare rows, count past the end.
_MAX_NARROW = 2**31 - 2**16
_INCLUDE = re.compile(r'^#include "(\w+\.cuh)"$', re.MULTILINE)


class Source(NamedTuple):
    name: str
    text: str
    options: tuple[str, ...] = ()

    @staticmethod
    @lru_cache(512)
    def read(path: Path, **constants: object) -> Source:
        return Source.of(path.name, _inlined(path.read_text(), path.parent), **constants)

    @staticmethod
    def of(name: str, text: str, options: tuple[str, ...] = (), /, **constants: object) -> Source:
        """The constant `threads` becomes the macro PERFLAB_THREADS. Short names would break the compiler's headers."""
        defines = [f"#define PERFLAB_{key.upper()} {_spelled(value)}\n" for key, value in constants.items()]
        return Source(name, "".join(defines) + _inlined(text, HEADERS), options)


def offset_type(largest: int) -> str:
    return "int" if largest < _MAX_NARROW else "long long"


def held_type(dtype: np.dtype) -> str:
    """The C type that holds a value of `dtype` in a register."""
    return C_TYPES[(compute_type(dtype) if "float" in dtype.name else dtype).name]


def type_constants(dtype: np.dtype, largest_offset: int) -> dict[str, str]:
    """What perflab.cuh asks for."""
    return {
        "real": C_TYPES[dtype.name],
        "sum": held_type(dtype),
        "offset": offset_type(largest_offset),
    }


def for_rocm(options: tuple[str, ...]) -> tuple[str, ...]:
    return tuple("-ffp-contract=off" if option == "--fmad=false" else option for option in options)


def _spelled(value: object) -> object:
    return int(value) if isinstance(value, bool) else value


def _inlined(text: str, folder: Path) -> str:
    """CuPy's disk cache does not notice a changed header, but it does a changed text."""

    def header(match: re.Match[str]) -> str:
        path = folder / match[1] if (folder / match[1]).exists() else HEADERS / match[1]
        return _inlined(path.read_text(), path.parent)

    return _INCLUDE.sub(header, text)
