"""What a trace does, in order. Stages pass arrays through numbered slots, the first of which hold the arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.graph import Graph


class View(NamedTuple):
    """What `steps` make of a slot's array, without a copy."""

    slot: int
    steps: tuple[Callable[[Any], Any], ...] = ()

    def then(self, step: Callable[[Any], Any]) -> View:
        return View(self.slot, (*self.steps, step))


# A slot, a view of one, or an array that the trace holds.
Source = int | View | np.ndarray


def fetch(source: Source, slots: Sequence[Any]) -> Any:
    if type(source) is int:
        return slots[source]
    if type(source) is not View:
        return source
    array = slots[source.slot]
    for step in source.steps:
        array = step(array)
    return array


def slot_of(source: Source) -> int | None:
    return source if isinstance(source, int) else source.slot if isinstance(source, View) else None


class Part(NamedTuple):
    """A group: one graph over one shape, with any reductions over `axes`.

    An output is a slot, for a new array, or a view to write to. Those at the places in `kept` have the reduced shape.
    """

    graph: Graph
    operands: tuple[Source, ...]
    shape: Shape
    outputs: tuple[int | View, ...]
    axes: Shape = ()
    kept: frozenset[int] = frozenset()
    operand_shapes: tuple[Shape, ...] = ()

    def arrays(self, slots: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(fetch(source, slots)) for source in self.operands]


class Blank(NamedTuple):
    """A new array whose layout views depend on."""

    slot: int
    spec: Spec


class Break(NamedTuple):
    """A call that is left to its library. `arguments` is `(args, kwargs)`, with a `View` for each traced array.

    `errors` is the state of `np.errstate`, if the function changed it.
    """

    function: Callable[..., Any]
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    results: Mapping[int, Spec]
    reason: str
    line: str
    errors: Any = None

    def called(self, slots: Sequence[Any]) -> Any:
        args, kwargs = mapped(lambda leaf: fetch(leaf, slots) if type(leaf) is View else leaf, self.arguments)
        if self.errors is None:
            return self.function(*args, **kwargs)
        with np.errstate(**self.errors):
            return self.function(*args, **kwargs)


Stage = Part | Blank | Break


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested lists, tuples and dicts, with each other thing in them changed."""
    if type(value) in (list, tuple):
        return type(value)([mapped(change, item) for item in value])
    return {key: mapped(change, item) for key, item in value.items()} if type(value) is dict else change(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from leaves(item)
    else:
        yield value
