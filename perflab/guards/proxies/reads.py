"""The attributes and items that can be read without running anyone's code. Each is put under guard as it is read."""

from __future__ import annotations

import operator
import types
from collections import namedtuple
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from perflab.core.guard import ABSENT, Guard
from perflab.guards.known import PYTHON_AND_NUMPY
from perflab.guards.proxies.proxy import Method

# A longer container would take too long to check on each call.
MAX_GUARDED_ITEMS = 256
_CONTAINERS: tuple[type, ...] = list, dict, type({}.keys()), type({}.values()), type({}.items())
_CONTAINER_READS = (
    len,
    bool,
    iter,
    operator.getitem,
    operator.contains,
    *map(Method, ("get", "keys", "values", "items")),
)
_USUAL_LOOKUPS = [vars(kind).get("__getattribute__") for kind in (object, type, types.SimpleNamespace, list, dict)]
# Getting one of these from a class runs no code of that class's.
_PLAIN_MEMBERS = (
    types.FunctionType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    staticmethod,
    classmethod,
    type(vars(namedtuple("Pair", "first second"))["first"]),
)


class Reads:
    """`obstacle` is the first reason why the guard does not show that the function can be left uncalled."""

    def __init__(self) -> None:
        self.guard = Guard(PYTHON_AND_NUMPY.immutable_types)
        self.watched: set[tuple[int, Hashable]] = set()
        self.obstacle: str | None = None
        self.tests_identity = False

    def spoil(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def watch(self, holder: Any, name: Hashable, read: Callable[[Any], Any], key: Any, label: str) -> None:
        if self._is_new(holder, name):
            self.guard.watch_object(read, key, label)

    def watch_layout(self, array: Any) -> None:
        if self._is_new(array, None):
            self.guard.watch_value(operator.attrgetter("shape", "strides", "dtype"), array, "an array's layout")

    def member(self, holder: Any, name: str) -> Any:
        """What the holder's class has under that name, which may be a property."""
        self.watch(holder, f"class's {name}", partial(_member_of_class, holder), name, f"attribute {name}")
        return member_of(type(holder), name)

    def attribute(self, holder: Any, name: str) -> Any:
        """`ABSENT` if it has none, or if only its own code can tell."""
        member = member_of(type(holder), name)
        if isinstance(holder, type) and member is ABSENT:
            member = member_of(holder, name)
        if hasattr(type(member), "__get__") and type(member) not in _PLAIN_MEMBERS and name != "__dict__":
            return ABSENT
        if type(member) is not types.MethodDescriptorType:
            self.watch(holder, name, partial(_unbound, holder), name, f"attribute {name}")
        return _attribute(holder, name)

    def can_read(self, function: Any, holder: Any) -> bool:
        """Whether this call only reads a built-in container, which is then guarded."""
        if type(holder) not in _CONTAINERS or function not in _CONTAINER_READS:
            return False
        if function is operator.contains and type(holder) is not dict:  # which would compare the items
            return False
        if len(holder) > MAX_GUARDED_ITEMS:
            self.spoil(f"a container of more than {MAX_GUARDED_ITEMS} items")
        if self._is_new(holder, None):
            label = f"the items of a {type(holder).__name__}"
            self.guard.watch_items(holder, label)
            if type(holder) is dict:
                self.guard.watch_items(holder.values(), label)
        return True

    def _is_new(self, holder: Any, name: Hashable) -> bool:
        if self.obstacle or (id(holder), name) in self.watched:
            return False
        self.watched.add((id(holder), name))
        return True


def has_usual_lookup(holder: Any) -> bool:
    return type(holder) is np.ufunc or member_of(type(holder), "__getattribute__") in _USUAL_LOOKUPS


def member_of(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def _member_of_class(holder: Any, name: str) -> Any:
    return member_of(type(holder), name)


def _attribute(holder: Any, name: str) -> Any:
    """Without its `__getattr__`."""
    try:
        return member_of(type(holder), "__getattribute__")(holder, name)
    except AttributeError:
        return ABSENT


def _unbound(holder: Any, name: str) -> Any:
    """Its own method is a new object each time that it is read."""
    value = _attribute(holder, name)
    is_own = type(value) is types.MethodType and (value.__self__ is holder or value.__self__ is type(holder))
    return value.__func__ if is_own else value
