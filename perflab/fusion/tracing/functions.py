"""NumPy's functions that are not ufuncs, as steps and views. One that is given what it cannot take raises TypeError."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Node, Unsupported
from perflab.fusion.tracing.reductions import REDUCTIONS
from perflab.fusion.tracing.stages import leaves, mapped
from perflab.fusion.tracing.tracer import FUNCTIONS, Tracer, TracingRecorder


def _traced(array: Any) -> Tracer:
    if type(array) is not Tracer:
        raise TypeError
    return array


def _sample(value: Any) -> Any:
    """Something of the same type for NumPy to try a function on."""
    return np.ones(1, value.dtype) if isinstance(value, Node) else value


def _where(recorder: TracingRecorder, *arguments: Any) -> Tracer:
    if len(arguments) != 3 or any(each is None for each in arguments):
        recorder.stop("where with one argument")
    recorder.note("where")
    condition, *choices = recorder.unwrap_all(arguments)
    dtype = np.where(True, *map(_sample, choices)).dtype
    # `where` wraps an integer that does not fit, where a ufunc would raise.
    choices = [
        np.where(True, c, np.ones((), dtype))[()] if type(c) is int and dtype.kind in "iu" else c for c in choices
    ]
    return recorder.tracer(recorder.apply("where", [condition, *choices], [BOOL, dtype, dtype], dtype))


def _select(recorder: TracingRecorder, condlist: Any, choicelist: Any, default: Any = 0) -> Tracer:
    recorder.note("where")
    conditions, choices = [*condlist], [*choicelist]
    *values, result = recorder.unwrap_all([*conditions, *choices, default])
    samples, count = [*map(_sample, values)], len(conditions)
    dtype = np.select(samples[:count], samples[count:], _sample(result)).dtype

    def wrapped(value: Any) -> Any:
        return value if isinstance(value, Node) else np.asarray(value).astype(dtype)[()]

    for condition, choice in zip(values[:count][::-1], values[count:][::-1], strict=True):
        result = recorder.apply("where", [condition, wrapped(choice), wrapped(result)], [BOOL, dtype, dtype], dtype)
    return recorder.tracer(result)


def _nan_to_num(
    recorder: TracingRecorder, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Tracer:
    if any(type(each) not in (*SCALAR_TYPES, type(None)) for each in (nan, posinf, neginf)):
        raise TypeError
    recorder.note("where")
    if copy is not True:
        recorder.stop("nan_to_num in place")
    result = node = recorder.unwrap(_traced(x))
    if (dtype := node.dtype).kind == "f":
        samples = np.nan_to_num(np.array([math.nan, math.inf, -math.inf], dtype), True, nan, posinf, neginf)
        tests = [recorder.apply("equal", [node, end], [dtype] * 2, BOOL) for end in (math.inf, -math.inf)]
        for test, number in zip([recorder.apply("isnan", [node], [dtype], BOOL), *tests], samples, strict=True):
            result = recorder.apply("where", [test, number, result], [BOOL, dtype, dtype], dtype)
    return recorder.tracer(result, scalar=True)


def _clip(recorder: TracingRecorder, a: Any, a_min: Any = None, a_max: Any = None, **bounds: Any) -> Any:
    out = bounds.pop("out", None)
    if set(bounds) - {"min", "max"}:
        raise Unsupported("clip with keywords other than its bounds")
    x, low, high = recorder.unwrap_all((a, bounds.get("min", a_min), bounds.get("max", a_max)))
    dtype = np.clip(*map(_sample, (x, low, high))).dtype
    recorder.note("clip", [value for value in (x, low, high) if value is not None], dtype)
    for function, bound in (("maximum", low), ("minimum", high)):
        if type(bound) is int and dtype.kind in "iu":
            bound = bound if np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max else None
        if bound is not None:
            x = recorder.apply(function, [x, bound], [dtype] * 2, dtype)
    result = recorder.tracer(recorder.cast(x, dtype), scalar=True)
    return result if out is None else np.positive(result, out=out)


def _round(recorder: TracingRecorder, a: Tracer, decimals: int = 0) -> Any:
    if decimals != 0:
        raise Unsupported("rounding to decimals other than 0")
    if _traced(a).storage.dtype.kind not in "iu":
        return np.rint(a)
    # Before NumPy 2.4, integers round to the very same array.
    sample = np.ones(1, a.storage.dtype)
    recorder.note("positive")
    return a if a.ndim and sample.round() is sample else a.copied(scalar=True)


def _full_like(recorder: TracingRecorder, a: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
    recorder.note("full_like")
    filler = recorder.cast(recorder.unwrap(fill_value), np.dtype(_traced(a).dtype if dtype is None else dtype))
    made = recorder.tracer(recorder.broadcast(filler, a.lengths))
    if a.storage.shadow is not None:
        recorder.notice_order(a.lengths, a.shadow.strides)
    if recorder.has_other_orders and not recorder.shapeless:
        made.storage.shadow = np.empty_like(np.asarray(a.shadow), filler.dtype)
    return made


def _filled_like(number: int, recorder: TracingRecorder, a: Tracer, dtype: Any = None) -> Tracer:
    return _full_like(recorder, a, number, dtype)


def _asarray(recorder: TracingRecorder, a: Any, dtype: Any = None) -> Tracer:
    if _traced(a).__class__ is np.memmap:
        return _asarray(recorder, a.viewed(np.asarray), dtype)
    return (a.copied() if a.is_scalar else a).astype(a.dtype if dtype is None else dtype, copy=False)


def _ascontiguousarray(recorder: TracingRecorder, a: Any, dtype: Any = None) -> Tracer:
    a = _asarray(recorder, a, dtype)
    a = a if a.lengths else a[None]
    _doubt_layout(a)
    return a if a.shadow.flags.c_contiguous else a.copied(in_c_order=True)


def _doubt_layout(array: Tracer) -> None:
    """Whether NumPy would copy depends on a layout, which for an array made from mixed ones may not be ours."""
    recorder = array.recorder
    if recorder.on_gpu or (recorder.has_other_orders and not recorder.is_argument(array.storage)):
        recorder.against_writes = "a write after a reshape that may have copied"


def _step(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Any], Any]:
    if "order" in kwargs or any(type(leaf) not in (*SCALAR_TYPES, type(None)) for leaf in leaves((args, kwargs))):
        raise TypeError
    args, kwargs = mapped(lambda leaf: leaf, (args, kwargs))
    return lambda array: function(array, *args, **kwargs)


def _view(function: Callable[..., Any], recorder: TracingRecorder, a: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _traced(a).lengths and function is not np.broadcast_to and function is not np.expand_dims:
        recorder.stop(f"{function.__name__} of a single number")
    step = _step(function, args, kwargs)
    shadow = step(a.shadow)
    if isinstance(shadow, list):
        return [a.viewed(partial(_piece, step, place), piece) for place, piece in enumerate(shadow)]
    return a if shadow is a.shadow else a.viewed(step, shadow)


def _piece(split: Callable[[Any], Any], place: int, array: Any) -> Any:
    return split(array)[place]


def _reshaped(function: Callable[..., Any], recorder: TracingRecorder, a: Any, /, *args: Any, **kwargs: Any) -> Tracer:
    if "copy" in kwargs or _traced(a).is_scalar:
        recorder.stop(f"{function.__name__} of a single number, or with copy")
    step = _step(function, args, kwargs)
    _doubt_layout(a)
    shadow = step(a.shadow)
    is_view = np.may_share_memory(shadow, a.shadow) or not shadow.size
    return a.viewed(step, shadow) if is_view else a.copied(in_c_order=True).viewed(step)


def made_by(function: Callable[..., Any], recorder: TracingRecorder, shape: Any, *args: Any, **kwargs: Any) -> Any:
    """For `np.zeros` and its like, which are given no tracer to ask."""
    if any(type(leaf) is Tracer for leaf in leaves((shape, args, kwargs))) or kwargs.keys() - {"dtype", "fill_value"}:
        recorder.stop(f"{function.__name__} with these arguments")
    number = (np.zeros if function is np.empty else function)((), *args, **kwargs)
    made = recorder.tracer(recorder.broadcast(recorder.cast(number[()], number.dtype), np.broadcast_shapes(shape)))
    made.storage.in_c_order = True
    return made


CONSTRUCTORS = np.zeros, np.ones, np.empty, np.full
_VIEWS = (
    np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze, np.flip, np.fliplr, np.flipud, np.broadcast_to,
    np.split, np.array_split, np.hsplit, np.vsplit, np.lib.stride_tricks.sliding_window_view,
)  # fmt: skip
FUNCTIONS |= REDUCTIONS | {function: partial(_view, function) for function in _VIEWS}
FUNCTIONS |= {
    np.where: _where,
    np.select: _select,
    np.nan_to_num: _nan_to_num,
    np.clip: _clip,
    np.full_like: _full_like,
    np.zeros_like: partial(_filled_like, 0),
    np.empty_like: partial(_filled_like, 0),
    np.ones_like: partial(_filled_like, 1),
    np.round: _round,
    np.around: _round,
    np.astype: lambda recorder, x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda recorder, a: recorder.tracer(a.astype(a.dtype).storage.node),
    np.array: lambda recorder, a, dtype=None: _asarray(recorder, a, dtype).copied(),
    np.asarray: _asarray,
    np.ascontiguousarray: _ascontiguousarray,
    np.reshape: partial(_reshaped, np.reshape),
    np.ravel: partial(_reshaped, np.ravel),
    np.shape: lambda recorder, a: a.shape,
    np.ndim: lambda recorder, a: a.ndim,
    np.size: lambda recorder, a: a.size,
}
