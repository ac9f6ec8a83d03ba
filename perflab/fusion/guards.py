"""Finds what a function reads besides its arguments, so that a trace is reused only while that is unchanged.

If all of it is immutable, such as numbers, ufuncs and other such functions, then checking that each name still
means the same object is enough. Anything else, such as `cfg.k` or a global array, may change without a trace:
the function is then traced again on every call, which is always right and costs some microseconds a step.
"""

import builtins
import dis
import math
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from perflab.fusion.tracer import FUNCTIONS

_ABSENT = object()
_IMMUTABLE = bool, int, float, complex, str, type(None), np.number, np.bool_, np.dtype, np.ufunc
_PURE_BUILTINS = (
    "abs all any bool enumerate float int isinstance len list max min pow range reversed round sum tuple zip"
)
_PURE = {
    id(value)
    for value in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(value for name, value in vars(math).items() if not name.startswith("_")),
        *FUNCTIONS,
        *np.sctypeDict.values(),
        np.ndarray, np.dtype, np.finfo, np.iinfo,
    )
}  # fmt: skip
_SIDE_EFFECTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS"}


class Guard(NamedTuple):
    """Holds while `read(key, _ABSENT) is value`."""

    read: Callable[[Any, Any], Any]
    key: str
    value: object
    label: str


class Reads(NamedTuple):
    """`volatile` names something that no guard can watch."""

    guards: tuple[Guard, ...]
    volatile: str | None

    def unchanged(self) -> bool:
        for read, key, value, _ in self.guards:  # noqa: SIM110  (a generator would double the cost)
            if read(key, _ABSENT) is not value:
                return False
        return True


# Never holds. A decorator runs before the names that the function reads need to exist, so the first call looks.
NOT_YET_READ = Reads((Guard(lambda key, default: default, "", None, ""),), None)


class _Volatile(Exception):
    pass


def find_reads(function: object) -> Reads:
    try:
        found = {(guard.label, id(guard.value)): guard for guard in _steady(function, "the function", set())}
    except _Volatile as what:
        return Reads((), str(what))
    return Reads(tuple(found.values()), None)


def is_immutable(value: object) -> bool:
    return (
        isinstance(value, _IMMUTABLE) or id(value) in _PURE or (type(value) is tuple and all(map(is_immutable, value)))
    )


def _attribute(holder: object, name: str, label: str) -> Guard:
    return Guard(partial(getattr, holder), name, getattr(holder, name), label)


def _steady(value: Any, label: str, visited: set[int]) -> Iterator[Guard]:
    if is_immutable(value) or id(value) in visited:
        return
    if hasattr(type(value), "is_fused_function"):
        value = value.__wrapped__
    # A function with attributes of its own can be used as a mutable object.
    if type(value) is not FunctionType or set(vars(value)) - {"__wrapped__"}:
        raise _Volatile(label)
    visited.add(id(value))
    yield _attribute(value, "__code__", f"the code of {value.__name__}")
    if value.__defaults__:
        yield _attribute(value, "__defaults__", f"the defaults of {value.__name__}")
        for default in value.__defaults__:
            yield from _steady(default, f"a default of {value.__name__}", visited)
    keyword_defaults = value.__kwdefaults__ or {}
    for name, default in keyword_defaults.items():
        yield _attribute(value, "__kwdefaults__", f"the keyword defaults of {value.__name__}")
        yield Guard(keyword_defaults.get, name, default, f"the default of {name}")
        yield from _steady(default, name, visited)
    yield from _names_read(value, value.__code__, visited)


def _names_read(function: FunctionType, code: CodeType, visited: set[int]) -> Iterator[Guard]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if operation in _SIDE_EFFECTS or (operation in ("STORE_DEREF", "DELETE_DEREF") and name in cells):
            raise _Volatile(f"a write or import in {function.__name__}")
        if operation == "LOAD_CONST" and isinstance(name, CodeType):
            yield from _names_read(function, name, visited)
        if operation == "LOAD_GLOBAL":
            value = function.__globals__.get(name, _ABSENT)
            yield Guard(function.__globals__.get, name, value, f"{function.__name__}'s global {name}")
            value = getattr(builtins, name, _ABSENT) if value is _ABSENT else value
        elif operation == "LOAD_DEREF" and name in cells:
            try:
                value = cells[name].cell_contents
            except ValueError:
                raise _Volatile(name) from None
            yield _attribute(cells[name], "cell_contents", f"{function.__name__}'s closed-over {name}")
        else:
            continue
        for following in instructions[at + 1 :]:
            if (
                type(value) is not ModuleType
                or following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
                or following.is_jump_target
            ):
                break
            read, name = vars(value).get, f"{name}.{following.argval}"
            value = read(following.argval, _ABSENT)
            yield Guard(read, following.argval, value, name)
        yield from _steady(value, name, visited)
