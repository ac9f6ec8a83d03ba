"""Digests of code, so that machine code, rates and samples are kept under the code that they came from."""

import builtins
import dis
import hashlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Set
from functools import cache, cached_property, partial
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from perflab.core.files import PACKAGE
from perflab.core.guard import ABSENT, Guard, contents_of

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_KERNEL_PACKAGES = "perflab.ops.", "perflab.fusion.", "perflab.backends.", "perflab.loops."
# The formatter's layout makes these exact enough. Parsing would add a tenth of a second to every import.
_DOCSTRING = re.compile(r'(?:\A|(?<=:\n)) *""".*?"""', re.DOTALL)
_COMMENTS = {".py": re.compile(r"(?:^ *|  )#.*", re.MULTILINE), ".cu": re.compile(r"(?:^| )// .*", re.MULTILINE)}
_loaded: dict[Any, tuple[str, list[FunctionType], list[Any]]] = {}


def code_digest(*roots: Any) -> str:
    """Of a user's functions as they are loaded, with the helpers and values that they name.

    A library counts by name, and so does perflab.
    """
    return _digest(_described(roots, {}, False))


class Reached(NamedTuple):
    """The functions, modules and other objects that some functions name, and the modules that they import."""

    values: list[Any]
    imports: list[str]


class Snapshot:
    """`code_digest` of some functions as it is now, kept until a name that they read is bound to something else.

    So what they write into a list or a workspace as they run is no edit, and running a helper's cell again is one.
    `holds()` says whether the digest that was last asked for still does.
    """

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._take()

    @property
    def digest(self) -> str:
        if not self.holds():
            self._take()
        return self._digest

    @property
    def reached(self) -> Reached:
        """The same object for as long as the snapshot holds."""
        if not self.holds():
            self._take()
        return self._reached

    def _take(self) -> None:
        seen: dict[int, Any] = {}
        self._digest = _digest(_described(self._roots, seen, False))
        functions = [f for _, f in seen.values() if isinstance(f, FunctionType) and _is_users(f)]
        imports = [name for f in functions for name in _operands(f.__code__, "IMPORT_NAME") if name]
        self._reached = Reached([value for _, value in seen.values()], imports)
        self.holds = _guard_on(functions, self._reached.values).compiled()


def _guard_on(functions: list[FunctionType], reached: list[Any]) -> Guard:
    """It watches what names are bound to, and nothing inside those objects."""
    guard = Guard()
    places = {(id(space), name): (space, name) for function in functions for space, name in _places_read(function)}
    for space, name in places.values():
        if (name in space or not hasattr(builtins, name)) and not isinstance(space.get(name), ModuleType):
            guard.watch_object(space.get, name, name)
    for function in functions:
        guard.watch_object(attrgetter("__code__"), function, function.__name__)
        for cell in function.__closure__ or ():
            # One that has nothing yet may be for a helper that is still to be defined.
            if callable(contents := contents_of(cell)) or contents is None or contents is ABSENT:
                guard.watch_object(contents_of, cell, function.__name__)
    for module in reached:
        # Reloading gives a module a new spec.
        if type(module) is ModuleType and is_installed(module):
            guard.watch_object(attrgetter("__spec__"), module, module.__name__)
    return guard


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
    return without_prose(path)


def without_prose(path: Path) -> str:
    """The lines of one of our Python or CUDA files, less comments, docstrings and blank lines."""
    comment = _COMMENTS[".py" if path.suffix == ".py" else ".cu"]
    lines = _DOCSTRING.sub("", comment.sub("", path.read_text("utf-8"))).splitlines()
    return "\n".join(line.rstrip() for line in lines if line.strip())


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
    if isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
        read = [space[name] for space, name in _places_read(value) if name in space]
        cells = _closed_over(value)
        imported = _imported_inside(value.__code__) if _is_users(value) else []
        return [_undocumented(value), value.__defaults__, value.__kwdefaults__, *cells, *read, *imported]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, ModuleType):
        return []
    # Numba's dispatchers, and other decorators, keep the function that they wrap.
    if wrapped := getattr(value, "__wrapped__", None):
        return [wrapped, getattr(value, "targetoptions", None)]
    kind = value if isinstance(value, type) else type(value)
    if kind.__module__ != "__main__" and is_library(getattr(sys.modules.get(kind.__module__), "__file__", None)):
        return []
    members = {
        name: part for name, part in getattr(value, "__dict__", {}).items() if name[:2] != "__" or callable(part)
    }
    return [members, kind.__bases__ if value is kind else kind]


def _undocumented(function: FunctionType) -> CodeType:
    """Its code, whose first constant is otherwise its docstring."""
    code = function.__code__
    is_documented = function.__doc__ is not None and code.co_consts[:1] == (function.__doc__,)
    return code.replace(co_consts=(None, *code.co_consts[1:])) if is_documented else code


def globals_read(function: FunctionType) -> list[str]:
    """A notebook's `shape` is not the one in `x.shape`, and a count that the function keeps is no setting."""
    written = _operands(function.__code__, "STORE_GLOBAL")
    return [name for name in _operands(function.__code__, "LOAD_GLOBAL") if name not in written]


def _places_read(function: FunctionType) -> list[tuple[dict[str, Any], str]]:
    """The globals that it names, and what it may take from those that are modules, each with its namespace."""
    space, names = function.__globals__, [name for code in _codes_in(function.__code__) for name in code.co_names]
    own = globals_read(function) if _is_users(function) else names
    places = [(space, name) for name in own]
    holders = [*(space.get(name) for name in own), *_closed_over(function)]
    for module in holders:
        if isinstance(module, ModuleType) and not is_library(getattr(module, "__file__", None)):
            found = [name for name in names if name in vars(module)]
            places += [(vars(module), name) for name in found]
            inner = [vars(module)[name] for name in found if isinstance(vars(module)[name], ModuleType)]
            holders += [each for each in inner if not any(each is known for known in holders)]
    return places


def _imported_inside(code: CodeType) -> list[bytes]:
    """The text of the user's modules that it imports as it runs, which may not be loaded yet."""
    paths = [name.replace(".", "/") for name in _operands(code, "IMPORT_NAME") if name]
    files = [Path(folder, path + end) for folder in sys.path for path in paths for end in (".py", "/__init__.py")]
    return [f.read_bytes() for f in files if f.is_file() and not (is_library(str(f)) or f.is_relative_to(PACKAGE))]


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _operands(code: CodeType, instruction: str) -> list[str]:
    return [
        each.argval for part in _codes_in(code) for each in dis.get_instructions(part) if each.opname == instruction
    ]


def _closed_over(function: FunctionType) -> list[Any]:
    """None stands for an empty cell."""
    return [None if each is ABSENT else each for each in map(contents_of, function.__closure__ or ())]


def is_installed(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and is_library(file)


def _is_users(function: FunctionType) -> bool:
    return not (is_library(function.__code__.co_filename) or str(function.__module__).startswith("perflab."))


def is_library(file: str | None) -> bool:
    return file is None or (file.startswith((*_LIBRARIES, "<frozen")) and not file.startswith(str(PACKAGE)))
