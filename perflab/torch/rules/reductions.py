"""Reductions along any axes, and softmax. Each is a fused loop over rows."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from perflab.network.nodes import Elementwise, Node, Rows, Softmax
from perflab.network.values import Term, Value
from perflab.torch.rules.pools import over_pixels
from perflab.torch.rules.site import Rule, Site, Unsupported

# A longer sum is kept in float64. A shorter one rounds no more than torch's does.
MAX_NARROW_SUM = 2048
GIVE_POSITIONS = "argmax", "argmin"


class Along:
    """Reductions of terms that have the shape of `x`, along `dims`. With none it is along all, as in torch."""

    def __init__(self, x: Value, dims: int | Iterable[int] | None) -> None:
        if not x.shape:
            raise Unsupported("its tensor has no axes")
        given = [] if dims is None else [dims] if isinstance(dims, int) else list(dims)
        self.axes = sorted(dim % len(x.shape) for dim in given or range(len(x.shape)))
        self.rows = Rows(x.shape, tuple(axis for axis in self.axes if x.shape[axis] > 1))
        self.count = math.prod(x.shape[axis] for axis in self.axes)

    def reduced(self, function: str, term: Term) -> Term:
        return Term(function, term) if self.rows.axes else term

    def sum(self, term: Term) -> Term:
        return self.reduced("sum" if self.count <= MAX_NARROW_SUM else "wide_sum", term)

    def mean(self, term: Term) -> Term:
        return self.sum(term) / self.count

    def nodes(self, site: Site, term: Term, kind: type[Elementwise] = Elementwise) -> list[Node]:
        """The output gets back any axes that it has dropped."""
        output = site.output
        if len(output.shape) < len(self.rows.shape):
            output = output.viewed(partial(np.expand_dims, axis=self.axes))
        if not self.rows.axes:
            return [Elementwise(*site.heading[:2], output, term)]
        return [kind(*site.heading[:2], output, term, self.rows)]


def _is_over_pixels(along: Along) -> bool:
    rank = len(along.rows.shape)
    return rank in (4, 5) and along.axes == list(range(2, rank))


def total(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> list[Node]:
    along = Along(x, dim)
    return along.nodes(site, along.sum(Term.of(x)))


def mean(site: Site, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> list[Node]:
    if _is_over_pixels(along := Along(x, dim)):
        return over_pixels(site, x, True, keepdim)
    return along.nodes(site, along.mean(Term.of(x)))


def extreme(function: str, site: Site, x: Value, dim: Any = None, keepdim: bool = False) -> list[Node]:
    if _is_over_pixels(along := Along(x, dim)) and function == "max":
        return over_pixels(site, x, False, keepdim)
    return along.nodes(site, along.reduced(function, Term.of(x)))


def position(site: Site, x: Value, dim: int | None = None, keepdim: bool = False) -> list[Node]:
    along = Along(x, dim)
    if len(along.rows.axes) != 1:
        raise Unsupported("it does not search along exactly one axis")
    return along.nodes(site, Term(site.operator, x))


def spread(
    site: Site, x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> list[Node]:
    """A variance or a standard deviation. In one of torch's overloads `unbiased` comes in the place of `dim`."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    along = Along(x, dim)
    if (degrees := along.count - (int(unbiased) if correction is None else correction)) <= 0:
        raise Unsupported("it has no degrees of freedom")
    variance = along.sum(Term("square", Term.of(x) - along.mean(Term.of(x)))) / degrees
    return along.nodes(site, Term("sqrt", variance) if site.operator == "std" else variance)


def norm(site: Site, x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> list[Node]:
    along = Along(x, dim)
    if order not in (1, 2, None):
        raise Unsupported("its order is neither 1 nor 2")
    if order == 1 or along.count == 1:
        return along.nodes(site, along.sum(Term("absolute", x)))
    return along.nodes(site, Term("sqrt", along.sum(Term("square", x))))


def softmax(site: Site, x: Value, dim: int, dtype: Any = None) -> list[Node]:
    site.operator, along = "softmax", Along(x, dim)
    powers = Term("exp", Term.of(x) - along.reduced("max", Term.of(x)))
    return along.nodes(site, powers * Term("reciprocal", along.sum(powers)), Softmax)


def log_softmax(site: Site, x: Value, dim: int, dtype: Any = None) -> list[Node]:
    site.operator, along = "log_softmax", Along(x, dim)
    shifted = Term.of(x) - along.reduced("max", Term.of(x))
    return along.nodes(site, shifted - Term("log", along.sum(Term("exp", shifted))))


# A `dtype` changes nothing here, since the output is known to have the type of the input.
RULES: dict[str, Rule] = {
    "sum": total,
    "mean": mean,
    **{name: partial(extreme, "max") for name in ("amax", "max.dim", "max.default")},
    **{name: partial(extreme, "min") for name in ("amin", "min.dim", "min.default")},
    **dict.fromkeys(GIVE_POSITIONS, position),
    **dict.fromkeys(("var", "std"), spread),
    **dict.fromkeys(("norm", "linalg_vector_norm"), norm),
    **dict.fromkeys(("softmax", "_softmax"), softmax),
    **dict.fromkeys(("log_softmax", "_log_softmax"), log_softmax),
}
