"""Kernels' names: as the compiler mangles them, and as a user writes them."""

import ctypes
import ctypes.util
import re
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError

MAX_LISTED = 40
# What nvcc adds to keep a file's own names apart. It holds a hash of the file's path.
_FILE_PREFIX = re.compile(r"^__nv_static_\d+_.*?_(?=_Z)")
_FILE_NAMESPACE = re.compile(r"\(anonymous namespace\)::|_INTERNAL_\w+::")


class KernelNotFoundError(InputError):
    """The input has no such kernel, or none at all."""


@cache
def _demangler() -> Any:
    try:
        demangle = ctypes.CDLL(ctypes.util.find_library("stdc++") or "libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return None
    demangle.restype = ctypes.c_char_p
    return demangle


@lru_cache(4096)
def declaration(symbol: str) -> tuple[str, str]:
    """The name, and the parameters in their brackets. Where there is no C++ library to ask, it is left mangled."""
    mangled, demangle = _FILE_PREFIX.sub("", symbol), _demangler()
    spelled = demangle(mangled.encode(), None, None, None) if demangle and mangled.startswith("_Z") else None
    if not spelled:
        return symbol, ""
    text, depth = _FILE_NAMESPACE.sub("", spelled.decode().removeprefix("void ")), 0
    for at, character in enumerate(text):
        depth += (character == "<") - (character == ">")
        if character == "(" and not depth:
            return text[:at], text[at:]
    return text, ""


def demangled(symbol: str) -> str:
    return declaration(symbol)[0]


def matches(wanted: str | None, symbol: str) -> bool:
    """Namespaces may be left out, and so may a template's arguments. None matches every kernel."""
    if wanted in (None, symbol):
        return True
    name = demangled(symbol)
    forms = "".join(name.split()), name.partition("<")[0]
    return any(f"::{form}".endswith("::" + "".join(str(wanted).split())) for form in forms)


def bare(name: str) -> str:
    """Without namespaces and template arguments."""
    return name.partition("<")[0].rpartition("::")[2].strip()


def not_found(kernel: str | None, path: Path, names: Sequence[str]) -> InputError:
    listed = ", ".join(names[:MAX_LISTED]) + f" and {len(names) - MAX_LISTED} more" * (len(names) > MAX_LISTED)
    wanted = f"kernel={kernel!r} is not in" if kernel else "name a kernel to compile in"
    return KernelNotFoundError(f"{wanted} {path}.{did_you_mean(kernel or '', names)} Kernels found: {listed or 'none'}")
