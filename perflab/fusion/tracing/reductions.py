"""NumPy's reductions as steps. Sums of float32 are kept in float64, and those of float64 are compensated."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from perflab.core.layout import Shape
from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Node
from perflab.fusion.tracing.tracer import Tracer, TracingRecorder

DOUBLE, BYTE = np.dtype(np.float64), np.dtype(np.uint8)


def _total(recorder: TracingRecorder, node: Node, axes: Shape, dtype: np.dtype) -> Node:
    """Of terms in `dtype`. A floating-point total is left in float64."""
    function = "max" if dtype == BOOL else "compensated_sum" if dtype == DOUBLE else "sum"
    wide = BYTE if dtype == BOOL else DOUBLE if dtype.kind == "f" else dtype
    return recorder.reduce(function, recorder.cast(recorder.cast(node, dtype), wide), axes)


def _share(recorder: TracingRecorder, node: Node, axes: Shape, dtype: np.dtype, fewer: float = 0) -> Node:
    if dtype.kind != "f":
        raise TypeError
    count = max(math.prod(node.shape[axis] for axis in axes) - fewer, 0)
    return recorder.apply("divide", [_total(recorder, node, axes, dtype), float(count)], [DOUBLE] * 2, DOUBLE)


def _variance(recorder: TracingRecorder, node: Node, axes: Shape, dtype: np.dtype, ddof: float = 0) -> Node:
    mean = recorder.cast(_share(recorder, node, axes, dtype), dtype)
    working = np.result_type(node.dtype, dtype)
    deviation = recorder.apply("subtract", [node, mean], [working] * 2, working)
    return _share(recorder, recorder.apply("square", [deviation], [working], working), axes, dtype, ddof)


def _deviation(recorder: TracingRecorder, node: Node, axes: Shape, dtype: np.dtype, ddof: float = 0) -> Node:
    return recorder.apply("sqrt", [recorder.cast(_variance(recorder, node, axes, dtype, ddof), dtype)], [dtype], dtype)


def _extreme(function: str, recorder: TracingRecorder, node: Node, axes: Shape, dtype: np.dtype) -> Node:
    if dtype != BOOL or 0 not in node.shape:
        held = BYTE if dtype == BOOL else np.dtype(np.float32) if dtype == np.float16 else dtype
        return recorder.reduce(function, recorder.cast(recorder.cast(node, dtype), held), axes)
    return recorder.cast(function == "min", BOOL)._replace(shape=recorder.reduce("sum", node, axes).shape)


def _reduction(
    function: Callable[..., Any], record: Callable[..., Node], recorder: TracingRecorder, a: Any, axis: Any = None,
    *, keepdims: bool = False, **options: Any,
) -> Any:  # fmt: skip
    if type(a) is not Tracer or options.keys() - {"dtype", "ddof"} or type(options.get("ddof", 0)) not in SCALAR_TYPES:
        raise TypeError
    recorder.need_shapes(f"the reduction {function.__name__}")
    # NumPy checks the options on a sample, which is empty where the array is if that is an error.
    is_extreme = function in (np.max, np.min, np.amax, np.amin)
    sample = np.ones([min(length, 1) if is_extreme else 1 for length in a.lengths], a.storage.dtype)
    dtype = function(sample, axis, **{name: value for name, value in options.items() if name == "dtype"}).dtype
    if recorder.on_gpu:
        keywords = {"keepdims": keepdims, **options}
        return recorder.unfused("a reduction, which is CuPy's", function, (a, axis), keywords, is_excused=True)

    rank = len(a.lengths)
    axes = tuple(range(rank)) if axis is None or not rank else normalize_axis_tuple(axis, rank)
    fewer = [options["ddof"]] if "ddof" in options else []
    node = recorder.cast(record(recorder, recorder.unwrap(a), axes, dtype, *fewer), dtype)
    if keepdims or sorted(axes) == [*range(len(axes))]:
        return recorder.tracer(node._replace(shape=node.shape[0 if keepdims else len(axes) :]), scalar=True)
    return recorder.tracer(node).viewed(methodcaller("squeeze", axes))


_RECORDERS: dict[Any, Callable[..., Node]] = {
    np.sum: _total,
    np.mean: _share,
    np.var: _variance,
    np.std: _deviation,
    **dict.fromkeys((np.max, np.amax, np.any), partial(_extreme, "max")),
    **dict.fromkeys((np.min, np.amin, np.all), partial(_extreme, "min")),
}
REDUCTIONS = {function: partial(_reduction, function, record) for function, record in _RECORDERS.items()}
