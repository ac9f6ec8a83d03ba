"""Stands in for an array while a function is traced. What it cannot record ends the trace, with the reason."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from perflab.ops.fusion.tracing.recorder import BOOL, Node, Recorder


class Tracer(NDArrayOperatorsMixin):
    """`source` is the caller's own array, which must not be written.

    `is_scalar` marks a NumPy scalar, which is what a ufunc makes of 0-d arrays, and which `+=` does not change.
    """

    __slots__ = "__weakref__", "is_scalar", "node", "recorder", "source"

    def __init__(self, recorder: TracingRecorder, node: Node, is_scalar: bool = False, source: Any = None) -> None:
        self.recorder, self.node, self.source = recorder, node, source
        self.is_scalar = is_scalar and not node.shape and recorder.is_numpy
        recorder.live_tracers += 1

    def __del__(self) -> None:
        self.recorder.live_tracers -= 1

    def _type(self) -> type:
        return self.node.dtype.type if self.is_scalar else np.ndarray if self.source is None else type(self.source)

    # So that `isinstance` takes the same branch as it does outside a trace.
    __class__ = property(_type)

    @property
    def dtype(self) -> np.dtype:
        self.recorder.note("dtype")
        return self.node.dtype if self.source is None else self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        if self.recorder.shapeless:
            raise self.recorder.refuse("a use of the array's shape")
        return self.node.shape

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: int(np.prod(self.shape)))

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def astype(self, dtype: Any, *others: Any, copy: bool = True, **keywords: Any) -> Tracer:
        if others or keywords or not np.dtype(dtype).isnative:
            raise self.recorder.refuse("astype with a byte order, or options other than copy")
        self.recorder.note("astype")
        if not copy and dtype == self.dtype:
            return self
        return Tracer(self.recorder, self.recorder.cast(self.recorder.unwrap(self), np.dtype(dtype)), self.is_scalar)

    def copy(self, *others: Any, **keywords: Any) -> Tracer:
        return self.astype(self.dtype, *others, **keywords)

    def clip(self, *bounds: Any, **keywords: Any) -> Tracer:
        return self.__array_function__(np.clip, (), (self, *bounds), keywords)

    def round(self, decimals: int = 0, out: Any = None) -> Any:
        if decimals != 0 or out is not None:
            raise self.recorder.refuse("rounding to decimals other than 0, or with out")
        if self.node.dtype.kind not in "iu":
            return np.rint(self)
        # Before NumPy 2.4, integers round to the very same array.
        sample = np.ones(1, self.node.dtype)
        self.recorder.note("positive")
        return self if sample.round() is sample else self._new(self.recorder.unwrap(self))

    def __pow__(self, exponent: Any) -> Tracer:
        if type(exponent) is not int or self.is_scalar:
            return np.power(self, exponent)
        # The operator has short cuts that the ufunc lacks, and one changes the type of a boolean's square.
        base, dtype = self.recorder.unwrap(self), (np.ones(1, self.node.dtype) ** exponent).dtype
        self.recorder.note("power", [base, exponent], dtype)
        return self._new(self.recorder.power(base, exponent, dtype=dtype))

    def __rtruediv__(self, other: Any) -> Tracer:
        return self.recorder.divide_by(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **keywords: Any) -> Any:
        recorder = self.recorder
        if method != "__call__":
            raise recorder.refuse(f"the unsupported function {ufunc.__name__}.{method}")
        if keywords:
            raise recorder.refuse(f"{ufunc.__name__} with the keyword {next(iter(keywords))}")
        if ufunc is np.divmod and not out:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        values = [recorder.unwrap(value) for value in inputs]
        node = recorder.ufunc(ufunc, values)
        recorder.note(ufunc.__name__, values, node.dtype)
        if not out:
            return self._new(node)
        (target,) = out
        if type(target) is not Tracer or target.source is not None or target.is_scalar:
            raise recorder.refuse("a write to an array that the function did not make")
        _, shape, dtype = target.node
        if np.broadcast_shapes(node.shape, shape) != shape or not np.can_cast(node.dtype, dtype, "same_kind"):
            raise ValueError(f"{ufunc.__name__} cannot write to its output")
        target.node = recorder.cast(node, dtype)._replace(shape=shape)
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise self.recorder.refuse(f"the unsupported function {function.__name__}")
        try:
            return FUNCTIONS[function](self.recorder, *args, **kwargs)
        except TypeError:  # which the function itself might catch
            raise self.recorder.refuse(f"{function.__name__} with these arguments") from None

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or (self.recorder.is_numpy and not hasattr(np.ndarray, name)):
            raise AttributeError(name)
        raise self.recorder.refuse(f"the unsupported attribute {name}")

    def _new(self, node: Node) -> Tracer:
        return Tracer(self.recorder, node, is_scalar=True)


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def method(self: Tracer, *_: Any, **__: Any) -> NoReturn:
        raise self.recorder.refuse(reason)

    return method


for _reason, _methods in {
    "a branch on data": ["__bool__"],
    "indexing": ["__getitem__", "__setitem__", "__iter__"],
    "a use of the array's values": [
        "__array__", "__float__", "__int__", "__index__", "__round__", "__hash__", "__repr__", "__format__",
    ],
}.items():  # fmt: skip
    for _method in _methods:
        setattr(Tracer, _method, _refusing(_reason))


def _in_place(method: Callable[[Tracer, Any], Tracer]) -> Callable[[Tracer, Any], Tracer]:
    return lambda self, other: NotImplemented if self.is_scalar else method(self, other)


for _method in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Tracer, f"__i{_method}__", _in_place(getattr(Tracer, f"__i{_method}__")))


class TracingRecorder(Recorder):
    """A `shapeless` one hides shapes. `read_argument`, if set, records an argument as it stands at each use."""

    live_tracers = 0
    shapeless = False
    read_argument: Callable[[np.ndarray], Node] | None = None
    is_numpy = True

    def note(self, function: str, values: Sequence[Any] = (), dtype: np.dtype | None = None) -> None:
        """Told of each thing that the function asks of an array, for a library with other rules to check."""

    def divide_by(self, number: Any, array: Tracer) -> Tracer:
        return np.divide(number, array)

    def unwrap(self, value: Any) -> Any:
        if type(value) is not Tracer:
            return self.plain(value)
        if value.recorder is not self:
            raise self.refuse("an array kept from another call")
        return self.read_argument(value.source) if self.read_argument and value.source is not None else value.node


def _sample(value: Any) -> Any:
    """Something of the same type for NumPy to try a function on."""
    return np.ones(1, value.dtype) if isinstance(value, Node) else value


def _where(recorder: TracingRecorder, *arguments: Any) -> Tracer:
    if len(arguments) != 3:
        raise recorder.refuse("where with one argument")
    recorder.note("where")
    condition, *choices = map(recorder.unwrap, arguments)
    dtype = np.where(True, *map(_sample, choices)).dtype
    # `where` wraps an integer that does not fit, where a ufunc would raise.
    choices = [
        np.where(True, c, np.ones((), dtype))[()] if type(c) is int and dtype.kind in "iu" else c for c in choices
    ]
    return Tracer(recorder, recorder.apply("where", [condition, *choices], [BOOL, dtype, dtype], dtype))


def _clip(recorder: TracingRecorder, a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Tracer:
    if set(bounds) - {"min", "max"}:
        raise recorder.refuse("clip with keywords other than its bounds")
    x, low, high = (
        v if v is None else recorder.unwrap(v) for v in (a, bounds.get("min", a_min), bounds.get("max", a_max))
    )
    dtype = np.clip(*map(_sample, (x, low, high))).dtype
    recorder.note("clip", [value for value in (x, low, high) if value is not None], dtype)
    for function, bound in (("maximum", low), ("minimum", high)):
        if type(bound) is int and dtype.kind in "iu":
            bound = bound if np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max else None
        if bound is not None:
            x = recorder.apply(function, [x, bound], [dtype] * 2, dtype)
    return Tracer(recorder, recorder.cast(x, dtype), is_scalar=True)


def _full_like(recorder: TracingRecorder, a: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
    recorder.note("full_like")
    filler = recorder.cast(recorder.unwrap(fill_value), np.dtype(a.dtype if dtype is None else dtype))
    if np.broadcast_shapes(filler.shape, a.node.shape) != a.node.shape:
        raise ValueError("the fill value does not broadcast to the array's shape")
    return Tracer(recorder, filler._replace(shape=a.node.shape))


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    np.full_like: _full_like,
    np.zeros_like: lambda recorder, a, dtype=None: _full_like(recorder, a, 0, dtype),
    np.ones_like: lambda recorder, a, dtype=None: _full_like(recorder, a, 1, dtype),
    np.round: lambda recorder, a, decimals=0: a.round(decimals),
    np.around: lambda recorder, a, decimals=0: a.round(decimals),
    np.astype: lambda recorder, x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda recorder, a: Tracer(recorder, a.copy().node),
    np.shape: lambda recorder, a: a.shape,
    np.ndim: lambda recorder, a: a.ndim,
}
