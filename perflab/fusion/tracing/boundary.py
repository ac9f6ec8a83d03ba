"""The line between a function that runs on proxies and all other code.

Inside it, every object from outside is a proxy. Outside it, there are only real objects, as the function would have
left them. So other code may read, write, keep or test anything, and needs no analysis.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from threading import get_ident
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType
from typing import Any
from weakref import WeakValueDictionary

from perflab.core.guard import ABSENT
from perflab.fusion.tracing.arrays import LazyArrays
from perflab.fusion.tracing.memory import Array
from perflab.fusion.tracing.nested import is_plain_tuple, leaves, with_items
from perflab.fusion.tracing.proxy import BoundMethod, Handler, Proxy, held_by
from perflab.fusion.tracing.scope import Globals, Scope
from perflab.fusion.tracing.twins import TWINNED_TYPES
from perflab.guards.known import PYTHON_AND_NUMPY, takes_proxies

_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}


def is_immutable(value: Any) -> bool:
    """Not a subclass of a number or a string, which may have state and methods of its own."""
    kind = type(value)
    if kind in PYTHON_AND_NUMPY.immutable_types or takes_proxies(value):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.dtype, torch.device, torch.Size)


class Boundary:
    def __init__(self, handler: Handler, arrays: LazyArrays) -> None:
        self._handler, self._arrays, self._has_left = handler, arrays, False
        self.scope = Scope(arrays.memory.tape, self.inward, self.outward, arrays.is_rehearsal)
        # One object has one proxy, so that `is` keeps its meaning.
        self._proxies: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        # The threads on which other code is taking an item from one of the function's own iterators.
        self._resumed: set[int] = set()
        self._has_given_iterator = False

    @property
    def is_outside(self) -> bool:
        """Whether other code is running. What is asked of a proxy then goes to `pass_on`."""
        return self._has_left or get_ident() in self._resumed

    def proxy_of(self, held: Any) -> Proxy:
        if (proxy := self._proxies.get(id(held))) is None:
            proxy = self._proxies[id(held)] = Proxy(held, self._handler)
        return proxy

    def inward(self, value: Any, slot: int | None = None) -> Any:
        """An argument has its `slot`."""
        kind = type(value)
        if kind is Proxy or is_immutable(value):
            return value
        if self.scope.twins.is_real(value):
            return self.scope.twins.own(value)
        if kind is slice or is_plain_tuple(kind):
            return with_items(self.inward, value)
        if issubclass(value if isinstance(value, type) else kind, (BaseException, str)):
            # `except`, `raise` and a string's methods take no proxy.
            self.scope.tape.spoil(f"an object of type {kind.__name__}")
            return value
        return self.proxy_of(self._arrays.lazy(value, slot) or value)

    def outward(self, value: Any) -> Any:
        kind = type(value)
        if kind in PYTHON_AND_NUMPY.immutable_types:
            return value
        if kind is Proxy:
            if type(held := held_by(value)) is BoundMethod:
                return getattr(self.outward(held.holder), held.name)
            return self._arrays.real(held) if type(held) is Array else held
        if kind is slice or is_plain_tuple(kind):
            return with_items(self.outward, value)
        if kind in TWINNED_TYPES:
            return self.scope.twins.real(value)
        if kind in _DICT_VIEWS:
            return getattr(self.outward(gc.get_referents(value)[0]), _DICT_VIEWS[kind])()
        if kind in (BuiltinMethodType, MethodWrapperType, MethodType):
            holder = self.outward(value.__self__)
            return value if holder is value.__self__ else getattr(holder, value.__name__)
        if kind is FunctionType and type(value.__globals__) is Globals:
            return self.scope.left(value, value.__globals__)
        if isinstance(value, Iterator):
            self._has_given_iterator = True
            return self._real_items(value)
        if isinstance(value, BaseException):
            self._free_error(value, set())
        self._arrays.note_unproxied(value)
        return value

    def pass_on(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call with a proxy in it while other code is running. Only the function's own code gets one back."""
        if get_ident() not in self._resumed:
            return self._freed(function)(*map(self._freed, args), **with_items(self._freed, kwargs))
        self._pause()
        try:
            result = self.outward(function)(*self.outward(args), **with_items(self.outward, kwargs))
        finally:
            self._resume()
        return self.inward(result)

    def leave(self) -> None:
        """Makes all that other code can reach as the function would have left it."""
        self._arrays.memory.flush()
        self._has_left = True
        self.scope.hand_on()

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """For other code to run in."""
        self.leave()
        try:
            yield
        finally:
            self._refresh()
            self._has_left = False

    def close(self) -> None:
        """A proxy that is still alive, as in a traceback, goes on acting as its real object."""
        self._has_left = True
        if not self._has_given_iterator:
            self.scope.close()

    def _refresh(self) -> None:
        self.scope.twins.refresh()
        self._arrays.refresh()

    def _real_items(self, own: Iterator[Any]) -> Iterator[Any]:
        """The code of a generator expression cannot be swapped, so it still runs on proxies, but nothing is lazy."""
        while True:
            self.scope.hand_on()
            self._resume()
            try:
                item = next(own, ABSENT)
            finally:
                self._pause()
            if item is ABSENT:
                return
            yield self.outward(item)

    def _resume(self) -> None:
        self._refresh()
        self._resumed.add(get_ident())

    def _pause(self) -> None:
        self._resumed.discard(get_ident())
        self.scope.hand_on()

    def _freed(self, value: Any) -> Any:
        """For what may be other code's own, which must not be swapped for a twin."""
        is_own = self.scope.twins.is_own(value) or any(type(leaf) is Proxy for leaf in leaves(value))
        return self.outward(value) if is_own else value

    def _free_error(self, error: BaseException, seen: set[int]) -> None:
        """In place, since `raise` and `except` take no proxy."""
        seen.add(id(error))
        object.__setattr__(error, "args", tuple(map(self._freed, error.args)))  # Its class may be a frozen one.
        vars(error).update(with_items(self._freed, vars(error)))
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members, *leaves((error.args, vars(error)))):
            if isinstance(other, BaseException) and id(other) not in seen:
                self._free_error(other, seen)
