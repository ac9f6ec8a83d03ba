"""Walks the containers that hold a call's arguments or its results."""

from collections.abc import Callable, Collection
from functools import partial
from operator import is_
from typing import Any


def is_plain_tuple(kind: type) -> bool:
    """Whether it is `tuple`, or a named tuple with no behaviour of its own."""
    if kind.__bases__ != (tuple,) or "_make" not in vars(kind):
        return kind is tuple
    own = {name for name, member in vars(kind).items() if hasattr(member, "__get__")}
    return own <= {*vars(kind)["_fields"], "_make", "_replace", "_asdict", "__new__", "__repr__", "__getnewargs__"}


def items_in(value: Any) -> Collection[Any] | None:
    """None unless it is a list, a dict, a slice or a plain tuple."""
    kind = type(value)
    if kind is slice:
        return value.start, value.stop, value.step
    if kind is dict:
        return value.values()
    return value if kind is tuple or kind is list or (issubclass(kind, tuple) and is_plain_tuple(kind)) else None


def with_items(change: Callable[[Any], Any], container: Any) -> Any:
    """One like it, with each item changed. A tuple in which nothing changes stays the same object."""
    kind, items = type(container), [*map(change, items_in(container) or ())]
    if kind is dict:
        return dict(zip(container, items, strict=True))
    if kind is slice:
        return slice(*items)
    if kind is list:
        return items
    return container if all(map(is_, items, container)) else tuple.__new__(kind, items)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """With each of its leaves changed."""
    return change(value) if items_in(value) is None else with_items(partial(mapped, change), value)


def leaves(value: Any) -> list[Any]:
    items = items_in(value)
    return [value] if items is None else [leaf for item in items for leaf in leaves(item)]


def containers(value: Any) -> list[Any]:
    """The lists and dicts in it, each as often as it is met."""
    inner = [each for item in items_in(value) or () for each in containers(item)]
    return [value, *inner] if type(value) in (list, dict) else inner
