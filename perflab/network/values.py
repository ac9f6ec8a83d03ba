"""The tensors of a pass, and elementwise formulas over them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from perflab.core.layout import Shape
from perflab.fusion.graph import Graph, Step
from perflab.fusion.tracing.recorder import BOOL, COMPARISONS
from perflab.network.placement import Placement, moved

View = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class Value:
    """A tensor, with the strides in elements that it was traced with. With no `dtype`, it is an object that no kernel
    of ours can read.

    It may be a `constant`, or a `view` of its `base`. A view holds for the `steps` of its root. For others it gives the
    same elements, or raises `Inexpressible`.
    """

    shape: Shape = ()
    dtype: Any = None
    steps: Shape = ()
    constant: np.ndarray | None = None
    base: Value | None = None
    view: View = np.asarray

    @staticmethod
    def of(constant: np.ndarray) -> Value:
        return Value(constant.shape, constant.dtype, steps_of(constant), constant)

    @staticmethod
    def dense(shape: Shape, dtype: np.dtype) -> Value:
        return Value(shape, dtype, Placement.dense(shape).steps)

    @property
    def root(self) -> Value:
        """The one that owns the memory."""
        return self.base.root if self.base else self

    def placement(self, root_steps: Shape | None = None) -> Placement:
        """In its root, which has its own steps unless others are given."""
        root = self.root
        whole = stand_in(root.shape, root.dtype, root.steps if root_steps is None else root_steps)
        seen = self.within(whole)
        return Placement(seen.shape, steps_of(seen), (seen.ctypes.data - whole.ctypes.data) // seen.itemsize)

    @property
    def is_whole(self) -> bool:
        """Whether it has each element of its root once, as a permutation or a reshape does."""
        root = self.root
        return (
            math.prod(self.shape) == math.prod(root.shape) and self.placement().is_dense and root.placement().is_dense
        )

    def viewed(self, view: View) -> Value:
        """For a `view` that never copies, whatever the strides."""
        seen = view(stand_in(self.shape, self.dtype, self.steps))
        return Value(seen.shape, self.dtype, steps_of(seen), None, self, view)

    def at(self, placement: Placement) -> Value:
        """The elements of its root that lie there."""
        root = self.root
        traced = Placement(root.shape, root.steps)
        if placement.is_same_as(traced):
            return root
        if root.constant is not None:
            return Value.of(placement.of(root.constant))
        return Value(placement.shape, self.dtype, placement.steps, None, root, partial(_placed, placement, traced))

    def broadcast_to(self, shape: Shape) -> Value:
        return self if shape == self.shape else self.viewed(partial(np.broadcast_to, shape=shape))

    def unspread(self) -> Value:
        """With length one along the axes that it is broadcast along."""
        shape, steps, shift = self.placement()
        lengths = tuple(length if step else 1 for length, step in zip(shape, steps, strict=True))
        return self if lengths == shape else self.at(Placement(lengths, steps, shift))

    def permuted(self, *axes: int) -> Value:
        return self.at(self.viewed(methodcaller("transpose", axes)).placement())

    def transposed(self) -> Value:
        """With its last two axes swapped."""
        return self.viewed(methodcaller("swapaxes", -1, -2))

    def reshaped(self, shape: Shape) -> Value:
        """Raises `Inexpressible` where that takes a copy."""
        return self.at(moved(Placement.dense(shape), Placement.dense(self.shape), self.placement()))

    def like_root_of(self, whole: Value) -> Value:
        """Undoes on this tensor the view that gives `whole`, which has its shape. It may raise `Inexpressible`."""
        return self.at(moved(whole.root.placement(), whole.placement(), self.placement()))

    def within(self, root: np.ndarray) -> np.ndarray:
        """This tensor, given its root's array."""
        return self.view(self.base.within(root)) if self.base else root


def _placed(placement: Placement, traced: Placement, array: np.ndarray) -> np.ndarray:
    return moved(placement, traced, Placement(array.shape, steps_of(array))).of(array)


def stand_in(shape: Shape, dtype: np.dtype, steps: Shape) -> np.ndarray:
    """An array with no memory behind it, for working out the strides of views. It must never be read."""
    return as_strided(np.zeros(1, dtype), shape, [step * dtype.itemsize for step in steps])


def steps_of(array: np.ndarray) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


class Term:
    """An elementwise function under NumPy's name for it. An argument is a term, a value or a number.

    "operand" is its one argument, unchanged. A reduction is over the axes that its node names, and "wide_sum" is a sum
    that is kept in float64.
    """

    def __init__(self, function: str, *arguments: Any) -> None:
        self.function = function
        is_leaf = function == "operand"
        self.arguments: tuple[Any, ...] = arguments if is_leaf else tuple(map(Term.of, arguments))

    @staticmethod
    def of(argument: Any) -> Term:
        return argument if isinstance(argument, Term) else Term("operand", argument)

    @staticmethod
    def computed(function: str, *arguments: Any) -> Term:
        return Term(function, *arguments)

    @property
    def operand(self) -> Any:
        """None unless this is a leaf."""
        return self.arguments[0] if self.function == "operand" else None

    def parts(self, seen: set[Term] | None = None) -> Iterator[Term]:
        """Each once, after its arguments."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            for argument in self.arguments if self.operand is None else ():
                yield from argument.parts(seen)
            yield self

    @property
    def values(self) -> list[Value]:
        return list(dict.fromkeys(part.operand for part in self.parts() if isinstance(part.operand, Value)))

    def replaced(self, changes: Mapping[Any, Term]) -> Term:
        """`changes` are keyed by term or by value."""
        new: dict[Term, Term] = {}
        for part in self.parts():
            if part in changes:
                new[part] = changes[part]
            elif part.operand is None:
                new[part] = Term(part.function, *(new[argument] for argument in part.arguments))
            else:
                new[part] = changes.get(part.operand, part)
        return new[self]

    def graph(self, dtype: np.dtype) -> tuple[Graph, list[Value]]:
        """As the fuser takes it, with its operands. Numbers become constants with no axes."""
        steps: list[Step] = []
        operands: list[Value] = []
        numbers: dict[Any, int] = {}
        for part in self.parts():
            operand = part.operand
            if isinstance(operand, Value) and operand in numbers:
                numbers[part] = numbers[operand]
                continue
            if operand is None:
                steps += _steps_for(part.function, [numbers[each] for each in part.arguments], dtype, len(steps))
            else:
                with np.errstate(over="ignore"):
                    operands.append(operand if isinstance(operand, Value) else Value.of(np.array(operand, dtype)))
                steps.append(Step("operand", (len(operands) - 1,), operands[-1].dtype))
            numbers[part] = numbers[operand] = len(steps) - 1
        return Graph(tuple(steps), (numbers[self],)), operands

    def __add__(self, other: Any) -> Term:
        return Term("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return Term("subtract", self, other)

    def __mul__(self, other: Any) -> Term:
        return Term("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        return Term("divide", self, other)


def _steps_for(function: str, arguments: list[int], dtype: np.dtype, first: int) -> list[Step]:
    """They will be numbered from `first`."""
    if function == "wide_sum":
        wide = np.dtype(np.float64)
        return [Step("cast", tuple(arguments), wide), Step("sum", (first,), wide), Step("cast", (first + 1,), dtype)]
    if function in ("argmax", "argmin"):
        return [Step(function, tuple(arguments), np.dtype(np.int64))]
    return [Step(function, tuple(arguments), BOOL if function in COMPARISONS else dtype)]
