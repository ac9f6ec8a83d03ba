"""Digests of code, so that machine code, rates and samples are kept under the code that they came from."""

import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Set
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from perflab.core.files import PACKAGE

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_KERNEL_PACKAGES = "perflab.ops.", "perflab.backends.", "perflab.loops."
_PROSE = re.compile(r'^\s*""".*?"""|(?:^|\s)(?:#|//) [^\n]*', re.MULTILINE | re.DOTALL)
_loaded: dict[Any, tuple[str, list[FunctionType], list[Any]]] = {}


def code_digest(*roots: Any) -> str:
    """Of a user's functions as they are loaded, with the helpers and values that they name.

    A library counts by name, and so does perflab.
    """
    return _digest(_described(roots, {}, False))


def loaded_digest(function: Callable[..., Any]) -> str:
    """Like `code_digest`, for our own code. It is worked out again only after some of that is reloaded or replaced."""
    digest, functions, versions = _loaded.get(function, ("", [], None))
    if versions != _versions(functions):
        seen: dict[int, Any] = {}
        digest = _digest(_described(function, seen, True))
        functions = [value for _, value in seen.values() if isinstance(value, FunctionType)]
        _loaded[function] = digest, functions, _versions(functions)
    return digest


def _versions(functions: list[FunctionType]) -> list[Any]:
    """Reloading gives a module a new spec, which is equal to the old one. Holding it keeps its id from reuse."""
    return [(f.__code__, spec := f.__globals__.get("__spec__"), id(spec)) for f in functions]


def source_digest(module: str) -> str:
    """Of a kernel's file, the kernel code that it imports, and their CUDA files. Comments do not count.

    Unlike `code_digest`, it is the same in every version of Python.
    """
    return _digest(_code_in(path, id(sys.modules[name].__spec__)) for path, name in _files_of(module))


@cache
def _files_of(module: str) -> list[tuple[Path, str]]:
    names = [module]
    files: dict[Path, str] = {}
    for name in names:
        path = Path(inspect.getfile(sys.modules[name]))
        files |= dict.fromkeys([path, *path.parent.glob("*.cu*")], name)
        homes = {getattr(inspect.getmodule(value), "__name__", "") for value in vars(sys.modules[name]).values()}
        names += [home for home in homes if home.startswith(_KERNEL_PACKAGES) and home not in names]
    return sorted(files.items())


@cache
def _code_in(path: Path, spec: int) -> str:
    """Reloading gives a module a new `spec`, and its file is then read again."""
    return "".join(_PROSE.sub("", path.read_text("utf-8")).split())


def _digest(parts: Iterator[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:32]


def _described(value: Any, seen: dict[int, Any], into_perflab: bool) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | complex | range | np.generic | np.dtype | None):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, Set):
        yield from sorted(_digest(_described(item, {}, into_perflab)) for item in value)
    elif id(value) in seen:
        yield f"as {seen[id(value)][0]}"
    else:
        # Whether two equal tuples are one object is an accident of how their module was loaded.
        if not isinstance(value, tuple):
            seen[id(value)] = len(seen), value
        yield getattr(value, "__name__", type(value).__name__)
        is_ours = str(getattr(value, "__module__", "")).startswith("perflab.")
        for part in _parts(value) if into_perflab or not is_ours else ():
            yield from _described(part, seen, into_perflab)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [*value, type(value)]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, FunctionType) and not _is_library(value.__code__.co_filename):
        names = list(_names_in(value.__code__))
        read = [value.__globals__[name] for name in names if name in value.__globals__]
        modules = [vars(m) for m in read if isinstance(m, ModuleType) and not _is_library(getattr(m, "__file__", None))]
        read += [module[name] for module in modules for name in names if name in module]
        cells = list(inspect.getclosurevars(value).nonlocals.values()) if value.__closure__ else []
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *read]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, ModuleType):
        return []
    # Numba's dispatchers, and other decorators, keep the function that they wrap.
    if wrapped := getattr(value, "__wrapped__", None):
        return [wrapped]
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ != "__main__" and _is_library(getattr(sys.modules.get(kind.__module__), "__file__", None)):
        return []
    members = {
        name: part for name, part in getattr(value, "__dict__", {}).items() if name[:2] != "__" or callable(part)
    }
    return [members, kind.__bases__ if value is kind else kind]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(file: str | None) -> bool:
    return file is None or (file.startswith((*_LIBRARIES, "<frozen")) and not file.startswith(str(PACKAGE)))
