"""Records what a function asks of its arrays as steps. NumPy is asked for every type, and operands are cast to it."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import TRANSCENDENTAL, Step
from perflab.fusion.walk import memory_order, spread, strides_in_order

BOOL = np.dtype(bool)
SCALAR_TYPES = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdgFDG")})

COMPARISONS = frozenset(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"])
_ROUNDING = frozenset(["floor", "ceil", "trunc", "rint"])
_CLASSIFYING = frozenset(["isnan", "isinf", "isfinite"])
_ARITHMETIC = {"add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "sqrt", "square"}
_OF_SIGNS = {"positive", "negative", "absolute", "sign", "copysign", "signbit", "heaviside"}
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift"}
_EXACT = _ARITHMETIC | _OF_SIGNS | _BITWISE | {"reciprocal", "maximum", "minimum", "fmax", "fmin"}
_SUPPORTED = TRANSCENDENTAL | COMPARISONS | _ROUNDING | _CLASSIFYING | _EXACT
_IN_SCIPY = "erf", "erfc", "ndtr", "expit"
_ALIASES = {"fabs": "absolute", "float_power": "power", "conjugate": "positive"}
_LOGICAL = {
    "logical_and": "bitwise_and",
    "logical_or": "bitwise_or",
    "logical_xor": "bitwise_xor",
    "logical_not": "invert",
}
_ON_BOOLEANS = {"add": "bitwise_or", "multiply": "bitwise_and"}
_PER_UNIT = {"deg2rad": math.pi / 180, "radians": math.pi / 180, "rad2deg": 180 / math.pi, "degrees": 180 / math.pi}


class Unsupported(Exception):
    """An operation that is left to its library. One that is `excused` is no error, even with `strict=True`."""

    def __init__(self, reason: str, excused: bool = False) -> None:
        super().__init__(reason)
        self.excused = excused


class Domain(NamedTuple):
    """What the reductions of one group share: a shape with no leading ones, and axes counted from its end."""

    shape: Shape
    axes: Shape

    def holds(self, shape: Shape) -> bool:
        kept = tuple(1 if axis in self.axes else self.shape[axis] for axis in range(-len(self.shape), 0))
        return trimmed(shape) in (self.shape, trimmed(kept))


class Node(NamedTuple):
    """A step and the shape that it has in this call. It has a `domain` if a reduction leads to it.

    `strides` show the order of its axes in memory, and are empty for C's order. Whether a reshape copies turns on that.
    """

    step: int
    shape: Shape
    dtype: np.dtype
    domain: Domain | None = None
    strides: Shape = ()

    def shaped(self, shape: Shape, strides: Shape = ()) -> Node:
        """The same elements, broadcast or with other axes of length one."""
        if strides:
            moves = [abs(stride) for stride, length in zip(strides, shape, strict=True) if length > 1]
            if all(moves) and moves == sorted(moves, reverse=True):
                strides = ()
        return Node(self.step, shape, self.dtype, self.domain, strides)

    @property
    def dense_strides(self) -> Shape:
        """In elements, for a new array like it."""
        order = list(range(len(self.shape)))
        if self.strides:
            order.sort(key=lambda axis: -abs(self.strides[axis]))
        return strides_in_order(self.shape, order)


def trimmed(shape: Shape) -> Shape:
    return shape[next((axis for axis, length in enumerate(shape) if length != 1), len(shape)) :]


def scalar_key(value: Any) -> object:
    """Tells 0.0 from -0.0 and 1 from 1.0, and finds NaN equal to itself."""
    kind = type(value)
    return kind, value if kind is int else repr(value) if kind in (float, bool, complex) else value.tobytes()


@lru_cache(4096)
def _loop_types(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[np.dtype, ...]:
    return ufunc.resolve_dtypes((*kinds, None))


def _kind(value: Any) -> Any:
    """Python's ints and floats have no type of their own: they take that of the array they meet."""
    if type(value) in (int, float, complex):
        return type(value)
    return value.dtype if isinstance(value, Node) else np.asarray(value).dtype


class Recorder(ABC):
    """`arguments` are those of the call."""

    def __init__(self, arguments: Sequence[object]) -> None:
        self.steps: list[Step] = []
        self._seen: dict[Hashable, int] = {}
        self._scalar_arguments = {id(value) for value in arguments if type(value) in SCALAR_TYPES}

    @abstractmethod
    def constant(self, array: np.ndarray) -> Node:
        """An operand that nothing else refers to."""

    @abstractmethod
    def stored(self, node: Node) -> Node:
        """The same value, computed now and read from memory."""

    def is_given(self, number: object) -> bool:
        return id(number) in self._scalar_arguments

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if _broadcast([node.shape, shape]) != shape:
            raise ValueError(f"a value of shape {node.shape} does not broadcast to {shape}")
        return (node if not node.domain or node.domain.holds(shape) else self.stored(node)).shaped(shape)

    def reduce(self, function: str, node: Node, axes: Shape, dtype: np.dtype | None = None) -> Node:
        """The reduced axes stay, with length one. The result has the terms' type, unless it is given a `dtype`."""
        dtype = dtype or node.dtype
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(node.shape))
        if 0 in node.shape:
            return self.cast(0, dtype).shaped(shape)
        if shape == node.shape:
            return node
        domain = Domain(trimmed(node.shape), tuple(sorted(a - len(shape) for a in axes if node.shape[a] > 1)))
        terms = node if node.domain in (None, domain) else self.stored(node)
        key = function, domain, terms.step
        if key not in self._seen:
            self._seen[key] = self._append(Step(function, (terms.step,), dtype))
        return Node(self._seen[key], shape, dtype, domain).shaped(shape, node.strides)

    def cast(self, value: Any, dtype: np.dtype) -> Node:
        dtype = checked(dtype)
        if not isinstance(value, Node):
            with np.errstate(all="ignore"):
                constant = np.asarray(value, dtype) if type(value) is int else np.asarray(value).astype(dtype)
            return self.constant(constant)
        return value if value.dtype == dtype else self.apply("cast", [value], [value.dtype], dtype)

    def apply(self, function: str, values: Sequence[Any], types: Sequence[np.dtype], dtype: np.dtype) -> Node:
        """One step, unless the same one is already there."""
        nodes, domain = [value for value in values if isinstance(value, Node)], None
        shape = _broadcast([node.shape for node in nodes])
        if reduced := [node for node in nodes if node.domain]:
            # The group goes on in the domain of its largest value. Those of other domains are finished first.
            fitting = [node for node in reduced if node.domain and node.domain.holds(shape)]
            domain = max(fitting, key=lambda node: math.prod(node.shape)).domain if fitting else None
            values = [self.stored(v) if isinstance(v, Node) and v.domain not in (None, domain) else v for v in values]
        key = function, dtype, *types, *map(self._identity, values)
        if key not in self._seen:
            arguments = tuple(self.cast(value, kind).step for value, kind in zip(values, types, strict=True))
            self._seen[key] = self._append(Step(function, arguments, checked(dtype)))
        return Node(self._seen[key], shape, dtype, domain, _strides_of_result(shape, nodes))

    def ufunc(self, ufunc: np.ufunc, values: list[Any]) -> Node:
        name = _ALIASES.get(ufunc.__name__, ufunc.__name__)
        library = sys.modules.get("scipy.special") if name in _IN_SCIPY else np
        known = name in _SUPPORTED or name in _LOGICAL or name in _PER_UNIT
        if not known or getattr(library, ufunc.__name__, None) is not ufunc:
            raise Unsupported(f"the unsupported function {ufunc.__name__}")
        if name in _LOGICAL:
            return self.apply(_LOGICAL[name], [_truth(value) for value in values], [BOOL] * len(values), BOOL)
        if name in COMPARISONS and (special := self._integer_comparison(ufunc, values)):
            return special
        *types, dtype = map(checked, _loop_types(ufunc, tuple(map(_kind, values))))
        if name in _PER_UNIT:
            return self.apply("multiply", [*values, _PER_UNIT[name]], [dtype] * 2, dtype)
        if name == "power":
            return self.power(*values, dtype=dtype)
        if types[0].kind != "f":
            if name == "reciprocal":
                raise Unsupported("the reciprocal of integers")
            name = "positive" if name in _ROUNDING else _ON_BOOLEANS.get(name, name) if types[0] == BOOL else name
            types = [np.dtype(np.float32)] if name in _CLASSIFYING else types
        return self.cast(values[0], dtype) if name == "positive" else self.apply(name, values, types, dtype)

    def power(self, base: Any, exponent: Any, *, dtype: np.dtype) -> Node:
        if dtype.kind != "f" and (exponent.dtype.kind == "i" if isinstance(exponent, Node) else exponent < 0):
            raise Unsupported("an integer power whose exponent may be negative")
        by_scalar = dtype.kind == "f" and not isinstance(exponent, Node)
        return self.apply("power_by_scalar" if by_scalar else "power", [base, exponent], [dtype] * 2, dtype)

    def _integer_comparison(self, ufunc: np.ufunc, values: list[Any]) -> Node | None:
        """NumPy compares integers exactly, even where no one type holds both sides."""
        kinds = [_kind(value) for value in values]
        for side, (value, other) in enumerate((values, values[::-1])):
            if not (isinstance(other_type := kinds[1 - side], np.dtype) and other_type.kind in "iu"):
                continue
            if type(value) is int:
                if np.iinfo(other_type).min <= value <= np.iinfo(other_type).max:
                    return self.apply(ufunc.__name__, values, [other_type] * 2, BOOL)
                always = ufunc(*(v if v is value else np.zeros((), other_type) for v in values))
                return self.cast(always, BOOL).shaped(other.shape, other.strides)
            if other_type == np.uint64 and isinstance(kinds[side], np.dtype) and kinds[side].kind == "i":
                unsigned = self.apply(ufunc.__name__, values, [other_type] * 2, BOOL)
                negative = self.apply("less", [value, 0], [kinds[side]] * 2, BOOL)
                return self.apply("where", [negative, ufunc(side, 1 - side), unsigned], [BOOL] * 3, BOOL)
        return None

    def _identity(self, value: Any) -> object:
        """A scalar argument equals only itself, so that a chance value never changes the graph."""
        if isinstance(value, Node):
            return value.step
        if id(value) in self._scalar_arguments:
            return object() if isinstance(value, int) else ("argument", id(value))
        return scalar_key(value)

    def _append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1


def checked(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise Unsupported(f"the unsupported dtype {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _strides_of_result(shape: Shape, nodes: Sequence[Node]) -> Shape:
    """As NumPy lays out the result of a ufunc."""
    if not any(node.strides for node in nodes):
        return ()
    votes = [spread(shape, node.shape, node.strides or node.dense_strides) for node in nodes]
    return strides_in_order(shape, memory_order(shape, votes))


def _truth(value: Any) -> Any:
    return value if isinstance(value, Node) else bool(value)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
