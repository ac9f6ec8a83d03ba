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
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from perflab.guards.known import PYTHON_AND_NUMPY, takes_proxies
from perflab.guards.proxies.nested import is_plain_tuple, leaves
from perflab.guards.proxies.proxy import Handler, Proxy, held_by
from perflab.guards.proxies.reads import ABSENT, Reads
from perflab.guards.proxies.scope import Globals, Scope
from perflab.guards.proxies.twins import Twins

_IMMUTABLE_TYPES = PYTHON_AND_NUMPY.immutable_types
_CONTAINERS = list, dict, set
_DICT_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}


class BoundMethod(NamedTuple):
    """Of what a proxy holds."""

    holder: Any
    name: str


def is_immutable(value: Any) -> bool:
    """Not a subclass of a number or a string, which may have state and methods of its own."""
    kind = type(value)
    if kind in _IMMUTABLE_TYPES or takes_proxies(value):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.dtype, torch.device, torch.Size)


class Boundary:
    """In a `rehearsal`, what the function assigns to outer variables is not handed on.

    A subclass may hold something else in an object's place, through `held_for` and `real`.
    """

    def __init__(self, handler: Handler, reads: Reads, rehearsal: bool) -> None:
        self._handler, self.reads, self.is_rehearsal, self._has_left = handler, reads, rehearsal, False
        self.scope = Scope(reads, self.inward, self.outward)
        # One object has one proxy, so that `is` keeps its meaning.
        self._proxies: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        self._twins = Twins()
        self._left: dict[FunctionType, FunctionType] = {}
        # The threads on which other code is taking an item from one of the function's own iterators.
        self._resumed: set[int] = set()
        self._has_given_iterator = False

    @property
    def is_outside(self) -> bool:
        """Whether other code is running. What is asked of a proxy then goes to `pass_on`."""
        return self._has_left or get_ident() in self._resumed

    def held_for(self, value: Any) -> Any:
        return value

    def real(self, held: Any) -> Any:
        return getattr(self.outward(held.holder), held.name) if type(held) is BoundMethod else held

    def proxy_of(self, held: Any) -> Proxy:
        if (proxy := self._proxies.get(id(held))) is None:
            proxy = self._proxies[id(held)] = Proxy(held, self._handler)
        return proxy

    def inward(self, value: Any) -> Any:
        kind = type(value)
        if kind is Proxy or is_immutable(value):
            return value
        if kind in _CONTAINERS and (own := self._twins.own(value)) is not None:
            return own
        if issubclass(kind, tuple) and is_plain_tuple(kind):
            return _with_items(value, [self.inward(item) for item in value])
        if kind is slice:
            return slice(*map(self.inward, (value.start, value.stop, value.step)))
        if issubclass(value if isinstance(value, type) else kind, (BaseException, str)):
            # `except`, `raise` and a string's methods take no proxy.
            self.reads.spoil(f"an object of type {kind.__name__}")
            return value
        return self.proxy_of(self.held_for(value))

    def outward(self, value: Any) -> Any:
        kind = type(value)
        if kind in _IMMUTABLE_TYPES:
            return value
        if kind is Proxy:
            return self.real(held_by(value))
        if issubclass(kind, tuple) and is_plain_tuple(kind):
            return _with_items(value, [self.outward(item) for item in value])
        if kind is slice:
            return slice(*map(self.outward, (value.start, value.stop, value.step)))
        if kind in _CONTAINERS:
            return self._twins.real(value, self.outward)
        if kind in _DICT_VIEWS:
            return getattr(self.outward(gc.get_referents(value)[0]), _DICT_VIEWS[kind])()
        if kind in (BuiltinMethodType, MethodWrapperType, MethodType):
            holder = self.outward(value.__self__)
            return value if holder is value.__self__ else getattr(holder, value.__name__)
        if kind is FunctionType and type(value.__globals__) is Globals:
            return self._real_function(value)
        if isinstance(value, BaseException):
            self._free_error(value, set())
        elif isinstance(value, Iterator):
            self._has_given_iterator = True
            return self._real_items(value)
        return value

    def pass_on(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes a call with a proxy in it while other code is running. Only the function's own code gets one back."""
        if get_ident() not in self._resumed:
            return self._freed(function)(*map(self._freed, args), **{k: self._freed(v) for k, v in kwargs.items()})
        self._pause()
        try:
            result = self.outward(function)(*self.outward(args), **{k: self.outward(v) for k, v in kwargs.items()})
        finally:
            self._resume()
        return self.inward(result)

    def leave(self) -> None:
        """Makes all that other code can reach as the function would have left it."""
        self._has_left = True
        self._hand_on()

    @contextlib.contextmanager
    def outside(self, only_computes: bool) -> Iterator[None]:
        """For other code to run in. If it `only_computes`, it changes nothing but what it is given."""
        self.leave()
        try:
            yield
        finally:
            self._twins.refresh(self.inward)
            self._has_left = False
            if not only_computes:
                self.refresh()

    def close(self) -> None:
        """A proxy that is still alive, as in a traceback, goes on acting as its real object."""
        self._has_left = True
        if not self._has_given_iterator:
            self.scope.close()
            self._twins, self._left = Twins(), {}

    def refresh(self) -> None:
        """After code that may have changed anything."""
        self.scope.refresh()

    def _hand_on(self) -> None:
        self._twins.hand_on(self.outward)
        if not self.is_rehearsal:
            self.scope.hand_on()

    def _real_function(self, own: FunctionType) -> FunctionType:
        if own not in self._left:
            real = self._left[own] = self.scope.left(own)
            real.__qualname__, real.__doc__ = own.__qualname__, own.__doc__
            real.__annotations__ = self.outward(dict(own.__annotations__))
            vars(real).update(self.outward(dict(vars(own))))
            if not self.is_rehearsal:
                self.scope.hand_on()  # which fills its cells, now that they can lead back to it
        return self._left[own]

    def _real_items(self, own: Iterator[Any]) -> Iterator[Any]:
        """The code of a generator expression cannot be swapped, so it still runs on proxies, but nothing is lazy."""
        while True:
            self._hand_on()
            self._resume()
            try:
                item = next(own, ABSENT)
            finally:
                self._pause()
            if item is ABSENT:
                return
            yield self.outward(item)

    def _resume(self) -> None:
        self._twins.refresh(self.inward)
        self.refresh()
        self._resumed.add(get_ident())

    def _pause(self) -> None:
        self._resumed.discard(get_ident())
        self._hand_on()

    def _freed(self, value: Any) -> Any:
        """For what may be other code's own, which must not be swapped for a twin."""
        is_own = self._twins.has(value) or any(type(leaf) is Proxy for leaf in leaves(value))
        return self.outward(value) if is_own else value

    def _free_error(self, error: BaseException, seen: set[int]) -> None:
        """In place, since `raise` and `except` take no proxy."""
        seen.add(id(error))
        object.__setattr__(error, "args", tuple(map(self._freed, error.args)))  # Its class may be a frozen one.
        vars(error).update({name: self._freed(value) for name, value in vars(error).items()})
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for other in (error.__cause__, error.__context__, *members, *leaves((error.args, vars(error)))):
            if isinstance(other, BaseException) and id(other) not in seen:
                self._free_error(other, seen)


def _with_items(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    is_same = all(item is old for item, old in zip(items, original, strict=True))
    return original if is_same else tuple.__new__(type(original), items)
