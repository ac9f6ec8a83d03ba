"""The line between a function that runs on proxies and all other code.

Inside it, every object from outside is a proxy. Outside it, there are only real objects, as the function would have
left them. So other code may read, write, keep or test anything, and needs no analysis.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from perflab.guards.known import PYTHON_AND_NUMPY, takes_proxies
from perflab.guards.proxies.nested import is_plain_tuple
from perflab.guards.proxies.proxy import Handler, Proxy, held_by
from perflab.guards.proxies.reads import ABSENT, Reads
from perflab.guards.proxies.scope import Globals, Scope, contents_of, put_in

_IMMUTABLE_TYPES = PYTHON_AND_NUMPY.immutable_types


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
        self._handler, self.reads, self.is_rehearsal, self.is_outside = handler, reads, rehearsal, False
        self.scope = Scope(reads, self.inward, self.outward)
        # One object has one proxy, so that `is` keeps its meaning.
        self._proxies: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        # The function's own containers and cells that other code has been given. Their items change at each crossing.
        self.shared: dict[int, Any] = {}
        self._left: dict[FunctionType, FunctionType] = {}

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
        if self.is_outside or kind is Proxy or is_immutable(value) or id(value) in self.shared:
            return value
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
        if kind in (list, dict, set, CellType):
            if id(value) not in self.shared:
                self.shared[id(value)] = value
                _convert(value, self.outward)
        elif kind is FunctionType and type(value.__globals__) is Globals:
            if value not in self._left:
                self._left[value] = value  # until it is made, since its cells may lead back to it
                real = self._left[value] = self.scope.left(value, self.outward)
                real.__qualname__, real.__doc__ = value.__qualname__, value.__doc__
                vars(real).update(vars(value))
            return self._left[value]
        elif isinstance(value, BaseException):
            value.args = self.outward(value.args)
            _convert(vars(value), self.outward)
        elif isinstance(value, Iterator):
            return (self.outward(item) for item in value)
        return value

    def leave(self) -> None:
        """Makes all that other code can reach as the function would have left it."""
        self.is_outside = True
        for container in list(self.shared.values()):
            _convert(container, self.outward)
        if not self.is_rehearsal:
            self.scope.hand_on()

    @contextlib.contextmanager
    def outside(self, may_keep: bool) -> Iterator[None]:
        """For other code to run in. Unless it `may_keep` the containers that it is given, they are forgotten."""
        known = set(self.shared)
        self.leave()
        try:
            yield
        finally:
            self.is_outside = False
            for container in list(self.shared.values()):
                _convert(container, self.inward)
            if may_keep:
                self.refresh()
            else:
                self.shared = {key: container for key, container in self.shared.items() if key in known}

    def close(self) -> None:
        """A proxy that is still alive, as in a traceback, goes on acting as its real object."""
        self.is_outside = True
        self.scope.close()
        self.shared, self._left = {}, {}

    def refresh(self) -> None:
        """After code that may have changed anything."""
        self.scope.refresh()


def _with_items(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    is_same = all(item is old for item, old in zip(items, original, strict=True))
    return original if is_same else tuple.__new__(type(original), items)


def _convert(container: Any, convert: Any) -> None:
    """In place."""
    if type(container) is CellType:
        contents = contents_of(container)
        put_in(container, contents if contents is ABSENT else convert(contents))
    elif type(container) is list:
        container[:] = [convert(item) for item in container]
    else:
        items = [convert(item) for item in (container.items() if type(container) is dict else container)]
        container.clear()
        container.update(items)
