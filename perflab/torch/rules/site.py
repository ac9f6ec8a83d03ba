"""What every rule is given, and the helpers that rules share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np

from perflab.core.arguments import per_axis
from perflab.core.layout import Shape
from perflab.network.nodes import Elementwise, Node
from perflab.network.placement import Inexpressible
from perflab.network.values import Term, Value, View


class Unsupported(Exception):
    """Why torch must run an operator."""


@dataclass
class Site:
    """`paddings` has, for each tensor that is another with zeros around it, that other and the zeros' widths.

    `earlier` has the nodes that run before those that the rule gives. A rule may copy freely, since folding removes
    each copy that a view can stand in for.
    """

    name: str
    operator: str
    output: Value
    paddings: dict[Value, tuple[Value, Sequence[int]]]
    earlier: list[Node] = field(default_factory=list)

    @property
    def heading(self) -> tuple[str, tuple[str, ...], Value]:
        return self.name, (self.operator,), self.output

    def formula(self, term: Term) -> list[Node]:
        return [Elementwise(*self.heading, term)]

    def copy(self, source: Value, target: Value | None = None) -> list[Node]:
        """By default, into the whole output."""
        return [Elementwise(self.name, (self.operator,), target or self.output, Term.of(source))]

    def made(self, shape: Shape, rule: Rule, *arguments: Any) -> Value:
        """The result of another rule, as a step on the way."""
        inner = replace(self, output=Value.dense(shape, self.output.dtype))
        nodes = rule(inner, *arguments)
        self.earlier += nodes
        return inner.output

    def reshaped(self, x: Value, shape: Shape) -> Value:
        try:
            return x.reshaped(shape)
        except Inexpressible:
            return self.made(x.shape, Site.copy, x).reshaped(shape)


def constant_of(value: Value, what: str) -> np.ndarray:
    if value.constant is None:
        raise Unsupported(f"its {what} is computed during the pass")
    return value.constant


def bias_of(bias: Value | None, filters: int, x: Value) -> np.ndarray:
    array = np.zeros((), x.dtype) if bias is None else constant_of(bias, "bias")
    if array.ndim > 1:
        raise Unsupported("its bias has several axes")
    return np.broadcast_to(array, filters).copy()


def as_image(x: Value, spatial_axes: int) -> View:
    """Adds the batch and the rows, where they are left out."""
    batch = None if len(x.shape) == spatial_axes + 1 else slice(None)
    return itemgetter((batch, slice(None), None) if spatial_axes == 1 else (batch,))


def each_axis(given: Any, spatial_axes: int, rows: int = 0) -> tuple[Any, ...]:
    """One number stands for every axis. Where there are no rows, `rows` is their setting."""
    each = per_axis("", given, spatial_axes)
    return (rows, *each) if spatial_axes == 1 else each


def by_channel(x: Value, array: np.ndarray) -> Value:
    shape = (-1, *[1] * (len(x.shape) - 2)) if x.shape else ()
    return Value.of(array.astype(x.dtype).reshape(shape))


Rule = Callable[..., list[Node]]
