"""The copies of functions that run on proxies, and their globals.

A copy has the function's own code. Each name from outside gives it a proxy, so nothing that it calls or changes goes
unseen. What it assigns to such a name is handed on before any other code runs.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from perflab.core.guard import FUNCTION_PARTS, contents_of
from perflab.fusion.tracing.nested import with_items
from perflab.fusion.tracing.tape import Tape
from perflab.fusion.tracing.twins import Convert, Twins
from perflab.guards.bytecode import lines_of, opcodes_of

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
        self._scope.tape.watch(self.real, name, self.real.get, name, f"{self.real.get('__name__', 'global')}.{name}")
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
    """`inward` and `outward` are the boundary's. A `rehearsal` hands on nothing that is assigned."""

    def __init__(self, tape: Tape, inward: Convert, outward: Convert, rehearsal: bool) -> None:
        self.tape, self.inward, self.outward, self._is_rehearsal = tape, inward, outward, rehearsal
        self.twins = Twins(inward, outward, rehearsal)
        self._globals: dict[int, Globals] = {}
        # Each real function's copy, and the real function for each that a copy has defined.
        self._counterparts: dict[FunctionType, FunctionType] = {}

    def globals_of(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self._globals:
            self._globals[id(real)] = Globals(real, self)
        return self._globals[id(real)]

    def entered(self, real: FunctionType) -> FunctionType:
        """The copy that runs on proxies."""
        if real not in self._counterparts:
            label, cells = f"the definition of {real.__name__}", real.__closure__ or ()
            for read in FUNCTION_PARTS:
                self.tape.watch(real, read, read, real, label)
            if real.__kwdefaults__ is not None:
                self.tape.watch_items(real.__kwdefaults__)
            for cell, name in zip(cells, real.__code__.co_freevars, strict=True):
                self.tape.watch(cell, None, contents_of, cell, f"closed-over {name}")
            closure = tuple(map(self.twins.own, cells))
            self._counterparts[real] = _remade(real, self.globals_of(real.__globals__), closure, self.inward)
        return self._counterparts[real]

    def left(self, own: FunctionType, namespace: Globals) -> FunctionType:
        """A function that a copy defined, as the real one would have."""
        closure = self.outward(own.__closure__)  # which may lead back to this function
        if own not in self._counterparts:
            real = self._counterparts[own] = _remade(own, namespace.real, closure, self.outward)
            real.__qualname__, real.__doc__ = own.__qualname__, own.__doc__
            real.__annotations__ = with_items(self.outward, own.__annotations__)
            vars(real).update(with_items(self.outward, vars(own)))
        return self._counterparts[own]

    def hand_on(self) -> None:
        """Gives other code what the function has assigned, and what it has put in containers that have twins."""
        has_changed = self.twins.hand_on()
        for namespace in self._globals.values():
            for name in [name for name in namespace if name not in _OWN_NAMES]:
                has_changed = True
                if not self._is_rehearsal:
                    namespace.real[name] = self.outward(namespace.pop(name))
        if has_changed:
            self.tape.spoil("an assignment to an outer variable")

    def call_from_users_line(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`eval`, `warnings.warn` and numexpr look at their caller. They find the real function's line and names."""
        call = partial(function, *self.outward(args), **with_items(self.outward, kwargs))
        frame = users_frame()
        if frame is None or type(frame.f_globals) is not Globals:
            return call()
        own = frame.f_code
        code = _CALL.replace(co_filename=own.co_filename, co_name=own.co_name, co_firstlineno=frame.f_lineno)
        names = _Locals(lambda: frame.f_locals, self.outward, call)
        result = eval(code, frame.f_globals.real, names)
        return dict(names) if result is names else result

    def close(self) -> None:
        self._globals, self._counterparts = {}, {}
        self.twins.close()


class _Locals(Mapping[str, Any]):
    """A frame's variables as real objects, converted only if they are asked for."""

    def __init__(self, variables: Callable[[], Mapping[str, Any]], outward: Convert, call: Any) -> None:
        self._variables, self._outward, self._call = variables, outward, call

    def __getitem__(self, name: str) -> Any:
        return self._call if name == _CALL_NAME else self._outward(self._variables()[name])

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._variables()))

    def __len__(self) -> int:
        return len(self._variables())


def _remade(function: FunctionType, namespace: dict[str, Any], closure: Any, convert: Convert) -> FunctionType:
    copy = FunctionType(function.__code__, namespace, function.__name__, convert(function.__defaults__), closure)
    copy.__kwdefaults__ = function.__kwdefaults__ and with_items(convert, function.__kwdefaults__)
    return copy
