"""Follows calls into Python functions, and reads what can be read without running anyone's code, under guard."""

import operator
import types
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from perflab.core.guard import ABSENT
from perflab.core.identity import is_library
from perflab.fusion.tracing.boundary import Boundary
from perflab.fusion.tracing.nested import is_plain_tuple, with_items
from perflab.fusion.tracing.proxy import BoundMethod, Method, Proxy, held_by
from perflab.fusion.tracing.scope import obstacle_in
from perflab.guards.bytecode import has_loop, opcodes_of

# Each call that is followed takes several frames, which would bring Python's limit on recursion nearer.
_MAX_DEPTH = 20
# A run that does not enter loops follows no more calls after this many operations, which suggest a recursion.
_FEW_OPERATIONS = 1000
_CONTAINERS: tuple[type, ...] = list, dict, type({}.keys()), type({}.values()), type({}.items())
_CONTAINER_READS = len, bool, iter, operator.getitem, *map(Method, ("get", "keys", "values", "items"))
_USUAL_LOOKUPS = [vars(kind).get("__getattribute__") for kind in (object, type, types.SimpleNamespace, list, dict)]
# Getting one of these from a class runs no code of that class's.
_PLAIN_MEMBERS = (
    FunctionType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    staticmethod,
    classmethod,
    type(vars(namedtuple("Pair", "first second"))["first"]),
)


class Wrapper:
    """Counts as the function in its `__wrapped__`, but for an `out=` that the function does not take."""

    __wrapped__: Callable[..., Any]
    takes_out: bool


class Follower:
    """Arguments and results are as the running function holds them. What cannot be seen into gives `ABSENT`.

    The package of the fused `function` is followed even if it is an installed one. Unless the follower `enters_loops`,
    a helper that has one is not, and it has then `skipped_loops`. `operations` counts the calls that it is asked for.
    """

    def __init__(self, boundary: Boundary, function: Any, enters_loops: bool) -> None:
        self._boundary, self._tape, self.enters_loops = boundary, boundary.scope.tape, enters_loops
        self._package = None if package_of(function) in ("numpy", "scipy", "torch") else package_of(function)
        self.operations, self._depth, self.skipped_loops = 0, 0, False

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operations += 1
        kind, inward = type(function), self._boundary.inward
        if kind is BuiltinMethodType:
            is_lookup = (function is getattr or function is hasattr) and len(args) > 1 and type(args[0]) is Proxy
            return function(*args) if is_lookup or function is abs or function is pow else ABSENT
        if kind is np.ufunc or kind is Method:
            return ABSENT
        if kind is FunctionType:
            return self._enter(function, args, kwargs) if self._may_enter(function) else ABSENT
        if kind is MethodType and self._may_enter(function.__func__):
            return self._enter(function.__func__, (inward(function.__self__), *args), kwargs)
        if kind is partial:
            self._tape.watch_items(function.keywords)
            keywords = with_items(inward, function.keywords) | kwargs
            return inward(function.func)(*inward(function.args), *args, **keywords)
        if issubclass(kind, Wrapper):
            only_passes_on = function.takes_out or "out" not in kwargs
            return inward(function.__wrapped__)(*args, **kwargs) if only_passes_on else ABSENT
        if kind is type and is_plain_tuple(function):
            return function(*args, **kwargs)
        if type(_member_of(kind, "__call__")) is FunctionType:
            return self.call(MethodType(self._member(function, "__call__"), function), args, kwargs)
        return ABSENT

    def attribute(self, proxy: Proxy, name: str) -> Any:
        boundary, holder = self._boundary, held_by(proxy)
        kind = type(holder)
        if kind is ModuleType and name in vars(holder):
            return boundary.scope.globals_of(vars(holder))[name]
        if kind in (list, dict) and callable(getattr(holder, name, None)) and not name.startswith("_"):
            return boundary.proxy_of(BoundMethod(proxy, name))
        if kind is BoundMethod or not (kind is np.ufunc or _member_of(kind, "__getattribute__") in _USUAL_LOOKUPS):
            return ABSENT
        if (value := self._plain_attribute(holder, name)) is not ABSENT:
            return boundary.inward(value)
        member, lookup = self._member(holder, name), self._member(holder, "__getattr__")
        if type(member) is property and self._may_enter(member.fget):
            return self._enter(member.fget, (proxy,), {})
        if member is ABSENT and type(lookup) is FunctionType and not obstacle_in(lookup.__code__):
            return self._enter(lookup, (proxy, name), {})
        return ABSENT

    def _member(self, holder: Any, name: str) -> Any:
        """What the holder's class has under that name, which may be a property."""
        self._tape.watch(holder, (type, name), lambda each: _member_of(type(each), name), holder, f"attribute {name}")
        return _member_of(type(holder), name)

    def _plain_attribute(self, holder: Any, name: str) -> Any:
        """`ABSENT` if it has none, or if only its own code can tell."""
        member = _member_of(type(holder), name)
        if isinstance(holder, type) and member is ABSENT:
            member = _member_of(holder, name)
        if hasattr(type(member), "__get__") and type(member) not in _PLAIN_MEMBERS and name != "__dict__":
            return ABSENT
        if type(member) is not types.MethodDescriptorType:
            self._tape.watch(holder, name, partial(_unbound, holder), name, f"attribute {name}")
        return _attribute(holder, name)

    def _may_enter(self, function: Any) -> bool:
        if type(function) is not FunctionType or obstacle_in(code := function.__code__) or self._depth >= _MAX_DEPTH:
            return False
        # Our own calls gain nothing, but for the one that makes a fused function a method.
        is_ours = function.__globals__.get("__name__", "").startswith("perflab.") and not hasattr(function, "stats")
        if (is_library(code.co_filename) or is_ours) and package_of(function) != self._package:
            return False
        if not self.enters_loops and (has_loop(code) or self.operations > _FEW_OPERATIONS):
            self.skipped_loops = True
            return False
        return True

    def _enter(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tape.tests_identity |= "IS_OP" in opcodes_of(function.__code__)
        self._depth += 1
        try:
            return self._boundary.scope.entered(function)(*args, **kwargs)
        finally:
            self._depth -= 1


def package_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def only_reads(function: Any, holder: Any) -> bool:
    """Whether it only reads a built-in container. Looking for an item of a list would compare the items."""
    if type(holder) is dict and function is operator.contains:
        return True
    return type(holder) in _CONTAINERS and function in _CONTAINER_READS


def _member_of(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def _attribute(holder: Any, name: str) -> Any:
    """Without its `__getattr__`."""
    try:
        return _member_of(type(holder), "__getattribute__")(holder, name)
    except AttributeError:
        return ABSENT


def _unbound(holder: Any, name: str) -> Any:
    """Its own method is a new object each time that it is read."""
    value = _attribute(holder, name)
    is_own = type(value) is MethodType and (value.__self__ is holder or value.__self__ is type(holder))
    return value.__func__ if is_own else value
