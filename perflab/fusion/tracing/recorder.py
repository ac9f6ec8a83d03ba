"""Records steps while a function is traced. NumPy is asked for every type, and every operand is cast to it."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import TRANSCENDENTAL, Step
from perflab.fusion.tracing.stages import Source

BOOL = np.dtype(bool)
# Compiling takes about 10 ms a step, and more for the longest graphs.
MAX_STEPS = 1000
SCALAR_TYPES = frozenset({bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdgFDG")})

COMPARISONS = frozenset(["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"])
_ROUNDING = frozenset(["floor", "ceil", "trunc", "rint"])
_CLASSIFYING = frozenset(["isnan", "isinf", "isfinite"])
_EXACT = frozenset({
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "negative", "absolute", "sign",
    "sqrt", "square", "reciprocal", "maximum", "minimum", "fmax", "fmin", "copysign", "signbit", "heaviside",
    "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift",
})  # fmt: skip
_SUPPORTED = TRANSCENDENTAL | COMPARISONS | _ROUNDING | _CLASSIFYING | _EXACT | {"positive"}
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


class Untraceable(BaseException):
    """Not an Exception, so that the traced function's own `except Exception` does not swallow it."""


class Unsupported(BaseException):
    """An operation that is not fused. The trace goes on if it can be left to its library."""


class Domain(NamedTuple):
    """What the reductions of one group share: a shape with no leading ones, and axes counted from its end."""

    shape: Shape
    axes: Shape

    def holds(self, shape: Shape) -> bool:
        kept = tuple(1 if axis in self.axes else self.shape[axis] for axis in range(-len(self.shape), 0))
        return trimmed(shape) in (self.shape, trimmed(kept))


class Node(NamedTuple):
    """A step and the shape that it has in this call. It has a `domain` if a reduction leads to it."""

    step: int
    shape: tuple[int, ...]
    dtype: np.dtype
    domain: Domain | None = None


def trimmed(shape: Shape) -> Shape:
    return shape[next((axis for axis, length in enumerate(shape) if length != 1), len(shape)) :]


def users_line() -> str:
    """Where the innermost code that is not a library's has got to."""
    frame: Any = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(
        ("perflab.ops.", "perflab.fusion.", "numpy.", "scipy.", "torch.")
    ):
        if frame.f_code.co_name == "_attempt":
            return ""
        frame = frame.f_back
    return f"line {frame.f_lineno} of {frame.f_code.co_name}" if frame else ""


def is_plain_array(value: object) -> bool:
    return type(value) is np.ndarray or type(value) is np.memmap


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


class Recorder:
    """An operand is in a slot, or is an array: a constant, or a copy of one that the function reached.

    `layouts` has each operand's shape and strides. It `has_other_orders` once the axes of one do not lie as in C.
    """

    def __init__(self, arguments: Sequence[object]) -> None:
        self.copied_bytes = 0
        self._copies: dict[Hashable, tuple[np.ndarray, Node]] = {}
        self.steps: list[Step] = []
        self.operands: list[Source] = []
        self.layouts: list[tuple[Shape, Shape]] = []
        self.reaches_arrays = self.has_other_orders = self.is_excused = False
        self.refusal: str | None = None
        self.line = ""
        self._seen: dict[Hashable, int] = {}
        self._scalar_arguments = {id(value) for value in arguments if type(value) in SCALAR_TYPES}

    def refuse(self, reason: str) -> Untraceable:
        if not self.refusal:
            self.refusal, self.line = reason, users_line()
        return Untraceable(reason)

    def is_given(self, number: object) -> bool:
        return id(number) in self._scalar_arguments

    def operand(self, source: Source, shape: Shape, dtype: np.dtype, strides: Shape = ()) -> Node:
        step = Step("operand", (len(self.operands),), self._checked(dtype))
        self.operands.append(source)
        self.layouts.append((shape, strides))
        self.notice_order(shape, strides)
        return self._append(step, shape)

    def notice_order(self, shape: Shape, strides: Shape) -> None:
        if strides[1:]:
            moves = [abs(stride) for stride, length in zip(strides, shape, strict=True) if stride and length > 1]
            self.has_other_orders |= moves != sorted(moves, reverse=True)

    def stored(self, node: Node) -> Node:
        """The same value, read from memory that an earlier group fills."""
        raise NotImplementedError

    def broadcast(self, node: Node, shape: Shape) -> Node:
        if _broadcast([node.shape, shape]) != shape:
            raise ValueError(f"a value of shape {node.shape} does not broadcast to {shape}")
        return (node if not node.domain or node.domain.holds(shape) else self.stored(node))._replace(shape=shape)

    def reduce(self, function: str, node: Node, axes: Shape) -> Node:
        """The reduced axes stay, with length one."""
        shape = tuple(1 if axis in axes else length for axis, length in enumerate(node.shape))
        if 0 in node.shape:
            return self.cast(0, node.dtype)._replace(shape=shape)
        if shape == node.shape:
            return node
        domain = Domain(trimmed(node.shape), tuple(sorted(a - len(shape) for a in axes if node.shape[a] > 1)))
        key = function, domain, (node := node if node.domain in (None, domain) else self.stored(node)).step
        if key not in self._seen:
            self._seen[key] = self._append(Step(function, (node.step,), node.dtype), shape).step
        return Node(self._seen[key], shape, node.dtype, domain)

    def plain(self, value: Any) -> Any:
        """A node, or a scalar as it is."""
        if type(value) is Node or type(value) in SCALAR_TYPES:
            return value
        if type(value) in (list, tuple):
            value = np.asarray(value)
        if not is_plain_array(value):
            raise self.refuse(f"an operand of type {type(value).__name__}")
        key, bits = (id(value), value.dtype), f"u{self._checked(value.dtype).itemsize}"
        if key not in self._copies or not np.array_equal(self._copies[key][0].view(bits), value.view(bits)):
            copy = self.snapshot(value)
            self._copies[key] = copy, self.operand(copy, copy.shape, copy.dtype, copy.strides)
        return self._copies[key][1]

    def snapshot(self, array: np.ndarray) -> np.ndarray:
        """An array that is not traced, as it stands now. The function may write to it before the loops run."""
        self.reaches_arrays = True
        self.copied_bytes += array.nbytes
        return np.array(array)

    def cast(self, value: Any, dtype: np.dtype) -> Node:
        dtype = self._checked(dtype)
        if not isinstance(value, Node):
            with np.errstate(all="ignore"):
                constant = np.asarray(value, dtype) if type(value) is int else np.asarray(value).astype(dtype)
            return self.operand(constant, (), dtype)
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
            self._seen[key] = self._append(Step(function, arguments, self._checked(dtype)), shape).step
        return Node(self._seen[key], shape, dtype, domain)

    def ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Node:
        values, name = [self.plain(value) for value in inputs], _ALIASES.get(ufunc.__name__, ufunc.__name__)
        library = sys.modules.get("scipy.special") if name in _IN_SCIPY else np
        known = name in _SUPPORTED or name in _LOGICAL or name in _PER_UNIT
        if not known or getattr(library, ufunc.__name__, None) is not ufunc:
            raise Unsupported(f"the unsupported function {ufunc.__name__}")
        if name in _LOGICAL:
            return self.apply(_LOGICAL[name], [_truth(value) for value in values], [BOOL] * len(values), BOOL)
        if name in COMPARISONS and (special := self._integer_comparison(ufunc, values)):
            return special
        *types, dtype = map(self._checked, _loop_types(ufunc, tuple(map(_kind, values))))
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
                return self.cast(always, BOOL)._replace(shape=other.shape)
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

    def _append(self, step: Step, shape: tuple[int, ...]) -> Node:
        if len(self.steps) >= MAX_STEPS:
            raise self.refuse(f"more than {MAX_STEPS} steps")
        self.steps.append(step)
        return Node(len(self.steps) - 1, shape, step.dtype)

    def _checked(self, dtype: np.dtype) -> np.dtype:
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise Unsupported(f"the unsupported dtype {dtype}")
        return dtype if dtype.isnative else dtype.newbyteorder("=")


def _truth(value: Any) -> Any:
    return value if isinstance(value, Node) else bool(value)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
