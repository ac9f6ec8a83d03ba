"""Finds work that a call has handed back undone. The gate's workers load this, so it imports no perflab."""

import dataclasses
import io
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Iterable, Iterator, Sized
from functools import cache
from types import SimpleNamespace

# Handles on work that goes on elsewhere share no base class. Each has a method to ask after it, and one to wait.
_HANDLE_METHODS = ("done", "result"), ("ready", "wait"), ("is_alive", "join"), ("poll", "wait")
# A result may hold millions of these, so they are passed over quickly.
_PLAIN_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


def deferred_part(result: object) -> type | None:
    """The type of something lazy in `result`, which may be `result` itself or lie in its containers."""
    waiting, seen = [result], set()
    while waiting:
        value = waiting.pop()
        kind: type = type(value)
        if _is_lazy(kind) or _has_task_graph(value):
            return kind
        if id(value) not in seen and (members := _members(value)):
            seen.add(id(value))
            waiting += (member for member in members if type(member) not in _PLAIN_TYPES)
    return None


@cache
def _is_lazy(kind: type) -> bool:
    if issubclass(kind, io.BytesIO | io.StringIO):
        return False
    if issubclass(kind, Iterator | AsyncIterable | Awaitable):
        return True
    # What cannot say how many items it has may not have made them yet.
    if issubclass(kind, Iterable) and not issubclass(kind, Sized):
        return True
    return any(all(callable(getattr(kind, name, None)) for name in methods) for methods in _HANDLE_METHODS)


def _has_task_graph(value: object) -> bool:
    """Dask's protocol. An xarray array follows it too, and has no graph once it is computed."""
    graph_of = getattr(type(value), "__dask_graph__", None)
    return graph_of is not None and graph_of(value) is not None


def _members(value: object) -> list[object]:
    if isinstance(value, tuple | list | set | frozenset | deque):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, SimpleNamespace):
        return list(vars(value).values())
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []
