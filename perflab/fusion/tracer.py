"""Stands in for an array while a function is traced. What it cannot record ends the trace, with the reason."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from perflab.fusion.recorder import BOOL, Node, Recorder


class Tracer(NDArrayOperatorsMixin):
    """`borrowed` marks the caller's own array, which must not be written. A `shapeless` one hides its shape."""

    __slots__ = "__weakref__", "borrowed", "node", "recorder"

    def __init__(self, recorder: TracingRecorder, node: Node, borrowed: bool = False) -> None:
        self.recorder, self.node, self.borrowed = recorder, node, borrowed
        recorder.live_tracers += 1

    def __del__(self) -> None:
        self.recorder.live_tracers -= 1

    # So that `isinstance(x, np.ndarray)` takes the same branch as it does outside a trace.
    __class__ = property(lambda self: np.ndarray)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.recorder.shapeless:
            raise self.recorder.refuse("a use of the array's shape")
        return self.node.shape

    dtype = property(lambda self: self.node.dtype)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: int(np.prod(self.shape)))

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def astype(self, dtype: Any, *others: Any, copy: bool = True, **keywords: Any) -> Tracer:
        if others or keywords:
            raise self.recorder.refuse("astype with options other than copy")
        return self if not copy and dtype == self.dtype else self._new(self.recorder.cast(self.node, np.dtype(dtype)))

    def copy(self) -> Tracer:
        return self._new(self.node)

    def clip(self, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tracer:
        bounds = min if a_min is None else a_min, max if a_max is None else a_max
        return _clip(self.recorder, self, *bounds)

    def round(self, decimals: int = 0) -> Any:
        if decimals != 0:
            raise self.recorder.refuse("rounding to decimals other than 0")
        return self.copy() if self.dtype.kind in "iu" else np.rint(self)

    def __pow__(self, exponent: Any) -> Tracer:
        if type(exponent) is not int:
            return np.power(self, exponent)
        # The operator has short cuts that the ufunc lacks, and one changes the type of a boolean's square.
        return self._new(self.recorder.power(self.node, exponent, dtype=(np.ones(1, self.dtype) ** exponent).dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **keywords: Any) -> Any:
        recorder = self.recorder
        if method != "__call__":
            raise recorder.refuse(f"the unsupported function {ufunc.__name__}.{method}")
        if keywords:
            raise recorder.refuse(f"{ufunc.__name__} with the keyword {next(iter(keywords))}")
        if ufunc is np.divmod and not out:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        node = recorder.ufunc(ufunc, [recorder.unwrap(value) for value in inputs])
        if not out:
            return self._new(node)
        (target,) = out
        if type(target) is not Tracer or target.borrowed:
            raise recorder.refuse("a write to an array that the function did not make")
        shape = target.node.shape
        if np.broadcast_shapes(node.shape, shape) != shape or not np.can_cast(node.dtype, target.dtype, "same_kind"):
            raise ValueError(f"{ufunc.__name__} cannot write to its output")
        target.node = recorder.cast(node, target.dtype)._replace(shape=shape)
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise self.recorder.refuse(f"the unsupported function {function.__name__}")
        return FUNCTIONS[function](self.recorder, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise self.recorder.refuse(f"the unsupported attribute {name}")

    def _new(self, node: Node) -> Tracer:
        return Tracer(self.recorder, node)


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def method(self: Tracer, *_: Any, **__: Any) -> NoReturn:
        raise self.recorder.refuse(reason)

    return method


for _reason, _methods in {
    "a branch on data": ["__bool__"],
    "indexing": ["__getitem__", "__setitem__", "__iter__"],
    "a use of the array's values": ["__array__", "__float__", "__int__", "__index__", "__repr__", "__format__"],
}.items():
    for _method in _methods:
        setattr(Tracer, _method, _refusing(_reason))


class TracingRecorder(Recorder):
    live_tracers = 0
    shapeless = False

    def unwrap(self, value: Any) -> Any:
        if type(value) is not Tracer:
            return self.plain(value)
        if value.recorder is not self:
            raise self.refuse("an array kept from another call")
        return value.node


def _sample(value: Any) -> Any:
    """Something of the same type for NumPy to try a function on."""
    return np.ones(1, value.dtype) if isinstance(value, Node) else value


def _where(recorder: TracingRecorder, *arguments: Any) -> Tracer:
    if len(arguments) != 3:
        raise recorder.refuse("where with one argument")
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
    for function, bound in (("maximum", low), ("minimum", high)):
        if type(bound) is int and dtype.kind in "iu":
            bound = bound if np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max else None
        if bound is not None:
            x = recorder.apply(function, [x, bound], [dtype] * 2, dtype)
    return Tracer(recorder, recorder.cast(x, dtype))


def _full_like(recorder: TracingRecorder, a: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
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
    np.copy: lambda recorder, a: a.copy(),
    np.shape: lambda recorder, a: a.shape,
    np.ndim: lambda recorder, a: a.ndim,
}
