"""The globals and closures of the functions that run on proxies.

What runs is a copy of the function, with its own code. Each name from outside gives that copy a proxy, so nothing that
it calls or changes goes unseen. What it assigns to such a name is handed on before any other code runs.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from perflab.core.guard import ABSENT, FUNCTION_PARTS, contents_of
from perflab.guards.bytecode import lines_of, opcodes_of
from perflab.guards.proxies.reads import Reads

# These reach past a proxy, to an object's real class or to the real namespace.
_DIRECT_STATEMENTS = {
    "IMPORT_NAME": "an import",
    "LOAD_BUILD_CLASS": "a class statement",
    "DELETE_GLOBAL": "del of a global",
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "a match statement"),
}
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_OWN_NAMES = "__builtins__", "__name__"
_CALL_NAME = "__the_call__"
_CALL = compile(f"{_CALL_NAME}()", "", "eval")


@lru_cache(1024)
def obstacle_in(code: CodeType) -> str | None:
    """Why this code cannot run on proxies."""
    if code.co_flags & _SUSPENDS and code.co_name != "<genexpr>":
        return "a generator or a coroutine"
    for constant in code.co_consts:
        if type(constant) is bytes:  # whose methods ask for a buffer, which a proxy cannot give
            return "a bytes literal"
        if type(constant) is CodeType and (reason := obstacle_in(constant)):
            return reason
    if "__class__" in code.co_freevars:
        return "a use of super"
    # An array's `resize` counts the references to it, and a proxy adds one.
    if any("resize" in line.attributes for line in lines_of(code).values()):
        return "a use of resize"
    return next((reason for name, reason in _DIRECT_STATEMENTS.items() if name in opcodes_of(code)), None)


class Globals(dict[str, Any]):
    """It holds only what has been assigned and not yet handed on. Every other name is looked up in `real`."""

    def __init__(self, real: dict[str, Any], scope: Scope) -> None:
        super().__init__({name: real[name] for name in _OWN_NAMES if name in real})
        self.real, self._scope = real, scope

    def __missing__(self, name: str) -> Any:
        self._scope.reads.watch(self.real, name, self.real.get, name, f"{self.real.get('__name__', 'global')}.{name}")
        if name in self.real:
            return self._scope.inward(self.real[name])
        builtins = self.real.get("__builtins__", __builtins__)
        return self._scope.inward((vars(builtins) if isinstance(builtins, ModuleType) else builtins)[name])


def users_frame() -> FrameType | None:
    """That of the innermost function that runs on proxies."""
    frame: FrameType | None = sys._getframe(1)
    while frame and type(frame.f_globals) is not Globals:
        frame = frame.f_back
    return frame


class Scope:
    """`inward` and `outward` are the boundary's."""

    def __init__(self, reads: Reads, inward: Callable[[Any], Any], outward: Callable[[Any], Any]) -> None:
        self.reads, self.inward, self._outward = reads, inward, outward
        self._globals: dict[int, Globals] = {}
        self._entered: dict[FunctionType, FunctionType] = {}
        # By the real cell's id: that cell, its copy, and what the copy was last given.
        self._cells: dict[int, tuple[CellType, CellType, Any]] = {}

    def globals_of(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self._globals:
            self._globals[id(real)] = Globals(real, self)
        return self._globals[id(real)]

    def entered(self, function: FunctionType) -> FunctionType:
        """The copy that runs on proxies."""
        if function not in self._entered:
            code, label = function.__code__, f"the definition of {function.__name__}"
            for place, read in enumerate(FUNCTION_PARTS):
                self.reads.watch(function, place, read, function, label)
            self.reads.can_read(len, function.__kwdefaults__)
            cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
            closure = tuple(self._copy_of(cell, name) for cell, name in cells)
            self._entered[function] = _remade(function, self.globals_of(function.__globals__), closure, self.inward)
        return self._entered[function]

    def left(self, function: FunctionType) -> FunctionType:
        """A function that a copy defined, as the real one would have. Its new cells are empty until `hand_on`."""
        real_cells = {id(copy): real for real, copy, _ in self._cells.values()}
        for cell in function.__closure__ or ():
            if id(cell) not in real_cells:
                real = real_cells[id(cell)] = CellType()
                self._cells[id(real)] = real, cell, ABSENT
        closure = tuple(real_cells[id(cell)] for cell in function.__closure__ or ())
        return _remade(function, function.__globals__.real, closure, self._outward)  # type: ignore[attr-defined]

    def has_assignments(self) -> bool:
        if any(name not in _OWN_NAMES for namespace in self._globals.values() for name in namespace):
            return True
        return any(contents_of(copy) is not given for _, copy, given in self._cells.values())

    def hand_on(self) -> None:
        for namespace in self._globals.values():
            for name in [name for name in namespace if name not in _OWN_NAMES]:
                if name in namespace:  # A function among them hands on the rest.
                    namespace.real[name] = self._outward(namespace.pop(name))
        for real, copy, given in list(self._cells.values()):
            if (contents := contents_of(copy)) is not given:
                self._cells[id(real)] = real, copy, contents
                put_in(real, self._outward(contents))

    def refresh(self) -> None:
        """After other code has run."""
        for real, copy, _ in list(self._cells.values()):
            self._fill(real, copy)

    def call_from_users_line(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`eval`, `warnings.warn` and numexpr look at their caller. They find the real function's line and names."""
        frame = users_frame()
        if frame is None or type(frame.f_globals) is not Globals:
            return function(*args, **kwargs)
        own = frame.f_code
        code = _CALL.replace(co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=frame.f_lineno)
        names = _Locals(lambda: frame.f_locals, self._outward, partial(function, *args, **kwargs))
        result = eval(code, frame.f_globals.real, names)
        return dict(names) if result is names else result

    def close(self) -> None:
        self._globals, self._entered, self._cells = {}, {}, {}

    def _copy_of(self, real: CellType, name: str) -> CellType:
        if id(real) not in self._cells:
            self.reads.watch(real, name, contents_of, real, f"closed-over {name}")
            self._fill(real, CellType())
        return self._cells[id(real)][1]

    def _fill(self, real: CellType, copy: CellType) -> None:
        contents = contents_of(real)
        put_in(copy, contents if contents is ABSENT else self.inward(contents))
        self._cells[id(real)] = real, copy, contents_of(copy)


class _Locals(Mapping[str, Any]):
    """A frame's variables as real objects, converted only if they are asked for."""

    def __init__(self, variables: Callable[[], Mapping[str, Any]], outward: Callable[[Any], Any], call: Any) -> None:
        self._variables, self._outward, self._call = variables, outward, call

    def __getitem__(self, name: str) -> Any:
        return self._call if name == _CALL_NAME else self._outward(self._variables()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._variables()))

    def __len__(self) -> int:
        return len(self._variables())


def put_in(cell: CellType, contents: Any) -> None:
    if contents is not ABSENT:
        cell.cell_contents = contents
    elif contents_of(cell) is not ABSENT:
        del cell.cell_contents


def _remade(function: FunctionType, namespace: dict[str, Any], closure: Any, convert: Callable[[Any], Any]) -> Any:
    copy = FunctionType(function.__code__, namespace, function.__name__, convert(function.__defaults__), closure)
    if function.__kwdefaults__:
        copy.__kwdefaults__ = {name: convert(value) for name, value in function.__kwdefaults__.items()}
    return copy
