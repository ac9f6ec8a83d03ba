"""The tensors of a pass, and elementwise formulas over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from perflab.core.layout import Shape
from perflab.fusion.graph import Graph, Step
from perflab.fusion.tracing.recorder import BOOL, COMPARISONS

View = Callable[[np.ndarray], np.ndarray]


@dataclass(eq=False)
class Value:
    """A tensor, with the strides in elements that it was traced with. With no `dtype`, it is an object that no kernel
    of ours can read.

    It may be a `constant`, or a `view` of its `base`. A view that `pins` holds only for the traced strides of the base.
    """

    shape: Shape = ()
    dtype: Any = None
    steps: Shape = ()
    constant: np.ndarray | None = None
    base: Value | None = None
    view: View = np.asarray
    pins: bool = False

    @staticmethod
    def of(constant: np.ndarray) -> Value:
        return Value(constant.shape, constant.dtype, steps_of(constant), constant)

    @property
    def lineage(self) -> list[Value]:
        return [self, *(self.base.lineage if self.base else ())]

    @property
    def root(self) -> Value:
        """The one that owns the memory."""
        return self.lineage[-1]

    def viewed(self, view: View, pins: bool = False) -> Value:
        seen = view(stand_in(self.shape, self.dtype, self.steps))
        return Value(seen.shape, self.dtype, steps_of(seen), None, self, view, pins)

    def within(self, root: np.ndarray) -> np.ndarray:
        """This tensor, given its root's array."""
        return self.view(self.base.within(root)) if self.base else root


def stand_in(shape: Shape, dtype: np.dtype, steps: Shape) -> np.ndarray:
    """An array with no memory behind it, for working out the strides of views. It must never be read."""
    return as_strided(np.zeros(1, dtype), shape, [step * dtype.itemsize for step in steps])


def steps_of(array: np.ndarray) -> Shape:
    return tuple(stride // array.itemsize for stride in array.strides)


class Term:
    """An elementwise function under NumPy's name for it. An argument is a term, a value or a number.

    "operand" is its one argument, unchanged.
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
            numbers[part] = numbers[operand] = len(steps)
            if operand is None:
                arguments = tuple(numbers[argument] for argument in part.arguments)
                steps.append(Step(part.function, arguments, BOOL if part.function in COMPARISONS else dtype))
                continue
            steps.append(Step("operand", (len(operands),), dtype))
            with np.errstate(over="ignore"):
                operands.append(operand if isinstance(operand, Value) else Value.of(np.array(operand, dtype)))
        return Graph(tuple(steps), (numbers[self],)), operands

    def __add__(self, other: Any) -> Term:
        return Term("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return Term("subtract", self, other)

    def __mul__(self, other: Any) -> Term:
        return Term("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        return Term("divide", self, other)
