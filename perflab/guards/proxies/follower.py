"""Follows a function's calls and attributes as far as they can be seen into. The rest goes to a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from perflab.core.identity import is_library
from perflab.guards.bytecode import opcodes_of
from perflab.guards.proxies.boundary import Boundary, BoundMethod
from perflab.guards.proxies.nested import is_plain_tuple
from perflab.guards.proxies.proxy import Method, Proxy, held_by
from perflab.guards.proxies.reads import ABSENT, has_usual_lookup, member_of
from perflab.guards.proxies.scope import obstacle_in

# Each call that is followed takes several frames, which would bring Python's limit on recursion nearer.
_MAX_DEPTH = 20


class Wrapper(ABC):
    """Counts as the function in its `__wrapped__`, in a call that it only passes on."""

    __wrapped__: Callable[..., Any]

    @abstractmethod
    def only_passes_on(self, kwargs: dict[str, Any]) -> bool: ...


class Follower(ABC):
    """The handler of a boundary's proxies. Arguments and results are as the running function holds them.

    `operations` counts the calls that it has been asked for.
    """

    boundary: Boundary
    operations = _depth = 0
    _package: str | None = None

    @abstractmethod
    def unfollowed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call that cannot be seen into."""

    @abstractmethod
    def may_follow(self, code: CodeType) -> bool:
        """Whether it is worth following a function that can be."""

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the function. Its own package is followed even if it is an installed one."""
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        if self._package in ("numpy", "scipy", "torch"):
            self._package = None
        return self.call(function, args, kwargs)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        boundary = self.boundary
        if boundary.is_outside:
            return boundary.pass_on(function, args, kwargs)
        self.operations += 1
        if type(function) is Proxy:
            function = held_by(function)
        if type(function) is BoundMethod:
            function, args = Method(function.name), (function.holder, *args)
        result = self._followed(function, args, kwargs)
        return self.unfollowed(function, args, kwargs) if result is ABSENT else result

    def attribute(self, proxy: Proxy, name: str) -> Any:
        boundary, holder = self.boundary, held_by(proxy)
        if boundary.is_outside:
            return boundary.pass_on(getattr, (proxy, name), {})
        if type(holder) is ModuleType and name in vars(holder):
            return boundary.scope.globals_of(vars(holder))[name]
        if type(holder) in (list, dict) and callable(getattr(holder, name, None)) and not name.startswith("_"):
            return boundary.proxy_of(BoundMethod(proxy, name))
        if has_usual_lookup(holder) and type(holder) is not BoundMethod:
            if (value := boundary.reads.attribute(holder, name)) is not ABSENT:
                return boundary.inward(value)
            member = boundary.reads.member(holder, name)
            if type(member) is property and type(member.fget) is FunctionType and self._may_enter(member.fget):
                return self._enter(member.fget, (proxy,), {})
            lookup = boundary.reads.member(holder, "__getattr__")
            if member is ABSENT and type(lookup) is FunctionType and not obstacle_in(lookup.__code__):
                return self._enter(lookup, (proxy, name), {})
        return self.unfollowed(getattr, (proxy, name), {})

    def _followed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a call that can be followed into, or `ABSENT`."""
        kind, inward = type(function), self.boundary.inward
        if kind is BuiltinMethodType:
            is_lookup = (function is getattr or function is hasattr) and len(args) > 1 and type(args[0]) is Proxy
            return function(*args) if is_lookup or function is abs or function is pow else ABSENT
        if kind is np.ufunc or kind is Method:
            return ABSENT
        if kind is FunctionType:
            return self._enter(function, args, kwargs) if self._may_enter(function) else ABSENT
        if kind is MethodType and type(function.__func__) is FunctionType and self._may_enter(function.__func__):
            return self._enter(function.__func__, (inward(function.__self__), *args), kwargs)
        if kind is partial:
            self.boundary.reads.can_read(len, function.keywords)
            keywords = {name: inward(value) for name, value in function.keywords.items()}
            return self.call(function.func, (*inward(function.args), *args), keywords | kwargs)
        if issubclass(kind, Wrapper):
            return self.call(function.__wrapped__, args, kwargs) if function.only_passes_on(kwargs) else ABSENT
        if kind is type and is_plain_tuple(function):
            return function(*args, **kwargs)
        if type(member_of(kind, "__call__")) is FunctionType:
            return self._followed(MethodType(self.boundary.reads.member(function, "__call__"), function), args, kwargs)
        return ABSENT

    def _may_enter(self, function: FunctionType) -> bool:
        code = function.__code__
        is_own = str(function.__module__).partition(".")[0] == self._package
        # Our own calls gain nothing, but for the one that makes a fused function a method.
        is_ours = function.__globals__.get("__name__", "").startswith("perflab.") and not hasattr(function, "stats")
        if ((is_library(code.co_filename) or is_ours) and not is_own) or obstacle_in(code):
            return False
        return self._depth < _MAX_DEPTH and self.may_follow(code)

    def _enter(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.boundary.reads.tests_identity |= "IS_OP" in opcodes_of(function.__code__)
        self._depth += 1
        try:
            return self.boundary.scope.entered(function)(*args, **kwargs)
        finally:
            self._depth -= 1
