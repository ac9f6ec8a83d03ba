"""Walks the containers that hold a call's arguments or its results."""

from collections.abc import Callable
from typing import Any


def is_plain_tuple(kind: type) -> bool:
    """Whether it is `tuple`, or a named tuple with no behaviour of its own."""
    if kind.__bases__ != (tuple,) or "_make" not in vars(kind):
        return kind is tuple
    own = {name for name, member in vars(kind).items() if hasattr(member, "__get__")}
    return own <= {*vars(kind)["_fields"], "_make", "_replace", "_asdict", "__new__", "__repr__", "__getnewargs__"}


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested lists, tuples, dicts and slices, with each other thing in them changed."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(change, item) for item in value])
    if kind is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    if issubclass(kind, tuple) and is_plain_tuple(kind):
        return value._make([mapped(change, item) for item in value])
    return change(value)


def containers(value: Any) -> list[Any]:
    """The lists, dicts and sets in it, each as often as it is met."""
    kind = type(value)
    if kind not in (list, dict, set) and not (issubclass(kind, tuple) and is_plain_tuple(kind)):
        return []
    found = [value] if kind in (list, dict, set) else []
    for item in value.values() if kind is dict else value:
        found += containers(item)
    return found


def leaves(value: Any) -> list[Any]:
    """The things that `mapped` would change."""
    kind = type(value)
    if kind is slice:
        return [value.start, value.stop, value.step]
    if not (kind is tuple or kind is list or kind is dict or (issubclass(kind, tuple) and is_plain_tuple(kind))):
        return [value]
    found = []
    for item in value.values() if kind is dict else value:
        found += leaves(item)
    return found
