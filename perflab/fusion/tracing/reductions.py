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
from perflab.fusion.tracing.memory import Array, Memory
from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Node, Recorder, Unsupported

HALF, SINGLE, DOUBLE, BYTE = map(np.dtype, ("float16", "float32", "float64", "uint8"))


def _total(recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype) -> Node:
    """Of terms in `dtype`. A floating-point total is left in float64."""
    function = "max" if dtype == BOOL else "compensated_sum" if dtype == DOUBLE else "sum"
    wide = BYTE if dtype == BOOL else DOUBLE if dtype.kind == "f" else dtype
    return recorder.reduce(function, recorder.cast(recorder.cast(node, dtype), wide), axes)


def _share(recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype, fewer: float = 0) -> Node:
    if dtype.kind != "f":
        raise TypeError
    count = max(math.prod(node.shape[axis] for axis in axes) - fewer, 0)
    return recorder.apply("divide", [_total(recorder, node, axes, dtype), float(count)], [DOUBLE] * 2, DOUBLE)


def _variance(recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype, ddof: float = 0) -> Node:
    mean = recorder.cast(_share(recorder, node, axes, dtype), dtype)
    working = np.result_type(node.dtype, dtype)
    deviation = recorder.apply("subtract", [node, mean], [working] * 2, working)
    return _share(recorder, recorder.apply("square", [deviation], [working], working), axes, dtype, ddof)


def _deviation(recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype, ddof: float = 0) -> Node:
    return recorder.apply("sqrt", [recorder.cast(_variance(recorder, node, axes, dtype, ddof), dtype)], [dtype], dtype)


def _comparable(recorder: Recorder, node: Node) -> Node:
    """In a type that a loop can take the extremes of, with the same order."""
    return recorder.cast(node, {BOOL: BYTE, HALF: SINGLE}.get(node.dtype, node.dtype))


def _extreme(function: str, recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype) -> Node:
    if dtype != BOOL or 0 not in node.shape:
        return recorder.reduce(function, _comparable(recorder, recorder.cast(node, dtype)), axes)
    return recorder.cast(function == "min", BOOL).shaped(recorder.reduce("sum", node, axes).shape)


def _position(function: str, recorder: Recorder, node: Node, axes: Shape, dtype: np.dtype) -> Node:
    """NumPy lays this result out in C's order, whatever that of the array."""
    if all(node.shape[axis] == 1 for axis in axes):
        return recorder.cast(0, dtype).shaped(node.shape)
    found = recorder.reduce(function, _comparable(recorder, node), axes, dtype)
    return found.shaped(found.shape)


def reduced(function: Any, memory: Memory, node: Node, axis: Any, **options: Any) -> tuple[Node, Shape]:
    """As NumPy's `function` with `keepdims`, and the axes that it reduces."""
    if options.keys() - {"dtype", "ddof"} or type(options.get("ddof", 0)) not in SCALAR_TYPES:
        raise TypeError
    if memory.on_gpu:
        raise Unsupported("a reduction on the GPU", excused=True)
    # NumPy checks the options on a sample, which is empty where the array is if that is an error.
    is_extreme = function in (np.max, np.min, np.amax, np.amin, np.argmax, np.argmin)
    sample = np.ones([min(length, 1) if is_extreme else 1 for length in node.shape], node.dtype)
    dtype = function(sample, axis, **{name: value for name, value in options.items() if name == "dtype"}).dtype
    rank = len(node.shape)
    axes = tuple(range(rank)) if axis is None or not rank else normalize_axis_tuple(axis, rank)
    fewer = [options["ddof"]] if "ddof" in options else []
    return memory.cast(_RECORDERS[function](memory, node, axes, dtype, *fewer), dtype), axes


def _reduction(
    function: Any, memory: Memory, a: Array, axis: Any = None, *, keepdims: bool = False, **options: Any
) -> Array:
    if type(a) is not Array or type(keepdims) not in (bool, int):
        raise TypeError
    node, axes = reduced(function, memory, memory.read(a), axis, **options)
    if keepdims:
        return memory.new(node, scalar=True)
    if sorted(axes) == [*range(len(axes))]:
        return memory.new(node.shaped(node.shape[len(axes) :], node.strides[len(axes) :]), scalar=True)
    return memory.view(memory.new(node), methodcaller("squeeze", axes))


_RECORDERS: dict[Any, Callable[..., Node]] = {
    np.sum: _total,
    np.mean: _share,
    np.var: _variance,
    np.std: _deviation,
    **dict.fromkeys((np.max, np.amax, np.any), partial(_extreme, "max")),
    **dict.fromkeys((np.min, np.amin, np.all), partial(_extreme, "min")),
    np.argmax: partial(_position, "argmax"),
    np.argmin: partial(_position, "argmin"),
}
REDUCTIONS = {function: partial(_reduction, function) for function in _RECORDERS}
