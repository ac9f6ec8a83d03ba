"""NumPy's operators, functions and methods, as steps and views.

A rule takes the memory and the call's own arguments. If it raises, the call is left to NumPy, which then gives the
answer or its own error. So a rule changes no array until its last line.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from perflab.fusion.tracing.indexing import assign_where, get_item, set_item
from perflab.fusion.tracing.memory import Array, Memory
from perflab.fusion.tracing.nested import leaves
from perflab.fusion.tracing.proxy import Method
from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Node, Unsupported
from perflab.fusion.tracing.reductions import REDUCTIONS

Rule = Callable[..., Any]
_UFUNC_OF = """add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power
    lshift:left_shift rshift:right_shift and:bitwise_and or:bitwise_or xor:bitwise_xor lt:less le:less_equal gt:greater
    ge:greater_equal eq:equal ne:not_equal neg:negative pos:positive abs:absolute invert:invert"""
_NAMES = dict(pair.split(":") for pair in _UFUNC_OF.split())
OPERATORS = {getattr(operator, f"__{name}__"): getattr(np, ufunc) for name, ufunc in _NAMES.items()}
IN_PLACE = {
    getattr(operator, f"i{name}"): getattr(operator, f"__{name}__") for name in _NAMES if hasattr(operator, f"i{name}")
}
_REDUCED_BY: dict[np.ufunc, Any] = {
    np.add: np.sum,
    np.maximum: np.max,
    np.minimum: np.min,
    np.logical_or: np.any,
    np.logical_and: np.all,
}


def _array(value: Any) -> Array:
    if type(value) is not Array:
        raise TypeError
    return value


def _sample(value: Any) -> Any:
    """Something of the same type for NumPy to try a function on."""
    return np.ones(1, value.dtype) if isinstance(value, Node) else value


def _operands(memory: Memory, values: Any) -> list[Any]:
    if any(value is None for value in values):
        raise Unsupported("an operand that is None")
    return memory.read_all(values)


def apply_ufunc(ufunc: np.ufunc, memory: Memory, *inputs: Any, out: Any = None, where: Any = True) -> Any:
    if ufunc is np.divmod and out is None and where is True:
        return apply_ufunc(np.floor_divide, memory, *inputs), apply_ufunc(np.remainder, memory, *inputs)
    if len(inputs) == ufunc.nin + 1 and out is None:
        inputs, out = inputs[:-1], inputs[-1]
    if len(inputs) != ufunc.nin or (out is None and where is not True):
        raise TypeError
    result = memory.new(memory.ufunc(ufunc, _operands(memory, inputs)), scalar=True)
    return result if out is None else write_result(memory, result, out, where)


def write_result(memory: Memory, result: Array, out: Any, where: Any = True) -> Array:
    """As a ufunc writes to `out`."""
    target = _array(out[0] if type(out) is tuple and len(out) == 1 else out)
    fits = result.shape == target.shape or np.broadcast_shapes(result.shape, target.shape) == target.shape
    if target.is_scalar or not fits or not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise ValueError("the result does not fit its output")
    if where is True:
        memory.assign(target, result)
    elif _array(where).dtype == BOOL:
        assign_where(memory, target, result, where)
    else:
        raise TypeError
    return target


def operate(function: Any, memory: Memory, *inputs: Any) -> Array:
    base, exponent = inputs[0], inputs[-1]
    # Beside a scalar, a list is repeated or refused, and is not an array.
    if any(type(each) in (list, tuple) for each in inputs) and not any(getattr(x, "shape", ()) for x in inputs):
        raise TypeError
    if function is not operator.pow or type(exponent) is not int or base.is_scalar:
        return apply_ufunc(OPERATORS[function], memory, *inputs)
    # The operator has short cuts that the ufunc lacks, and one changes the type of a boolean's square.
    node, dtype = memory.read(base), (np.ones(1, base.dtype) ** exponent).dtype
    if exponent == 2 and dtype.kind == "f" and not memory.is_given(exponent):
        return memory.new(memory.apply("square", [node], [dtype], dtype), scalar=True)
    return memory.new(memory.power(node, exponent, dtype=dtype), scalar=True)


def _operate_in_place(function: Any, memory: Memory, target: Array, other: Any) -> Array:
    result = operate(function, memory, _array(target), other)
    return result if target.is_scalar else write_result(memory, result, target)


def _where(memory: Memory, condition: Any, chosen: Any, otherwise: Any, /) -> Array:
    condition, *choices = _operands(memory, (condition, chosen, otherwise))
    dtype = np.where(True, *map(_sample, choices)).dtype
    # `where` wraps an integer that does not fit, where a ufunc would raise.
    choices = [
        np.where(True, c, np.ones((), dtype))[()] if type(c) is int and dtype.kind in "iu" else c for c in choices
    ]
    return memory.new(memory.apply("where", [condition, *choices], [BOOL, dtype, dtype], dtype))


def _select(memory: Memory, condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    *values, result = _operands(memory, [*condlist, *choicelist, default])
    samples, count = [*map(_sample, values)], len(condlist)
    dtype = np.select(samples[:count], samples[count:], _sample(result)).dtype

    def wrapped(value: Any) -> Any:
        return value if isinstance(value, Node) else np.asarray(value).astype(dtype)[()]

    for condition, choice in zip(values[:count][::-1], values[count:][::-1], strict=True):
        result = memory.apply("where", [condition, wrapped(choice), wrapped(result)], [BOOL, dtype, dtype], dtype)
    return memory.new(result.shaped(result.shape))


def _nan_to_num(memory: Memory, x: Array, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    if any(type(each) not in (*SCALAR_TYPES, type(None)) for each in (nan, posinf, neginf)):
        raise TypeError
    result = node = memory.read(_array(x))
    if (dtype := node.dtype).kind == "f":
        samples = np.nan_to_num(np.array([math.nan, math.inf, -math.inf], dtype), True, nan, posinf, neginf)
        tests = [memory.apply("equal", [node, end], [dtype] * 2, BOOL) for end in (math.inf, -math.inf)]
        for test, number in zip([memory.apply("isnan", [node], [dtype], BOOL), *tests], samples, strict=True):
            result = memory.apply("where", [test, number, result], [BOOL, dtype, dtype], dtype)
    return memory.new(result.shaped(node.shape, node.strides), scalar=True)


def _clip(memory: Memory, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Array:
    if bounds.keys() - {"min", "max"}:
        raise TypeError
    x, low, high = memory.read_all((a, bounds.get("min", a_min), bounds.get("max", a_max)))
    dtype = np.clip(*map(_sample, (x, low, high))).dtype
    for function, bound in (("maximum", low), ("minimum", high)):
        if type(bound) is int and dtype.kind in "iu":
            bound = bound if np.iinfo(dtype).min <= bound <= np.iinfo(dtype).max else None
        if bound is not None:
            x = memory.apply(function, [x, bound], [dtype] * 2, dtype)
    result = memory.new(memory.cast(x, dtype), scalar=True)
    return result if out is None else write_result(memory, result, out)


def _round(memory: Memory, a: Array, decimals: int = 0) -> Array:
    if decimals != 0:
        raise Unsupported("rounding to decimals other than 0")
    if _array(a).dtype.kind not in "iu":
        return apply_ufunc(np.rint, memory, a)
    # Before NumPy 2.4, integers round to the very same array.
    sample = np.ones(1, a.dtype)
    return a if a.shape and sample.round() is sample else memory.copy(a, scalar=True)


def _astype(memory: Memory, a: Array, dtype: Any, *, copy: bool = True) -> Array:
    if not np.dtype(dtype).isnative:
        raise Unsupported("a cast to another byte order")
    if not copy and _array(a).dtype == dtype:
        return a
    node = memory.read(_array(a))
    return memory.new(memory.cast(node, np.dtype(dtype)).shaped(node.shape, node.strides), a.is_scalar)


def _copy(memory: Memory, a: Array, in_c_order: bool = False) -> Array:
    if not _array(a).dtype.isnative:
        raise Unsupported("a copy in another byte order")
    return memory.copy(a, in_c_order and a.is_scalar, in_c_order)


def _full_like(memory: Memory, a: Array, fill_value: Any, dtype: Any = None) -> Array:
    strides = _array(a).node.strides if a.node else a.memory.strides
    filler = _filler(memory, fill_value, a.dtype if dtype is None else np.dtype(dtype))
    return memory.new(memory.broadcast(filler, a.shape).shaped(a.shape, strides))


def _full(memory: Memory, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    if dtype is None:
        dtype = fill_value.dtype if type(fill_value) is Array else np.asarray(fill_value).dtype
    return memory.new(memory.broadcast(_filler(memory, fill_value, np.dtype(dtype)), np.broadcast_shapes(shape)))


def _filler(memory: Memory, value: Any, dtype: np.dtype) -> Node:
    if not dtype.isnative:
        raise Unsupported("an array in another byte order")
    return memory.cast(memory.read(value if type(value) is Array else np.full((), value, dtype)[()]), dtype)


def _unfilled(memory: Memory, array: Array) -> Array:
    memory.memory_of(array, is_filled=False)
    return array


def _asarray(memory: Memory, a: Any, dtype: Any = None) -> Array:
    if type(_array(a).memory) is np.memmap:
        a = memory.view(a, np.asarray)
    return _astype(memory, memory.copy(a) if a.is_scalar else a, a.dtype if dtype is None else dtype, copy=False)


def _ascontiguousarray(memory: Memory, a: Any, dtype: Any = None) -> Array:
    a = _asarray(memory, a, dtype)
    a = a if a.shape else memory.view(a, operator.itemgetter(None))
    return a if memory.memory_of(a).flags.c_contiguous else _copy(memory, a, in_c_order=True)


def _step(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Any], Any]:
    if "order" in kwargs or any(type(leaf) not in (*SCALAR_TYPES, type(None)) for leaf in leaves((args, kwargs))):
        raise TypeError
    return lambda array: function(array, *args, **kwargs)


def _view(function: Callable[..., Any], memory: Memory, a: Array, /, *args: Any, **kwargs: Any) -> Any:
    if not _array(a).shape and function is not np.broadcast_to and function is not np.expand_dims:
        raise Unsupported(f"{function.__name__} of a single number")
    step = _step(function, args, kwargs)
    viewed = step(memory.memory_of(a))
    if isinstance(viewed, list):
        return [memory.view(a, partial(_piece, step, place)) for place in range(len(viewed))]
    return a if viewed is a.memory else memory.view(a, step)


def _piece(split: Callable[[Any], Any], place: int, array: Any) -> Any:
    return split(array)[place]


def _reshape(memory: Memory, a: Array, shape: Any) -> Array:
    if _array(a).is_scalar:
        raise Unsupported("a reshape of a single number")
    step, whole = _step(np.reshape, [shape], {}), memory.memory_of(a)
    if whole.flags.c_contiguous:
        return memory.view(a, step)
    if memory.on_gpu:
        raise Unsupported("a reshape that may copy, on the GPU", excused=True)
    # Setting a view's shape fails where a reshape would copy.
    try:
        whole.view().shape = shape
    except AttributeError:
        a = _copy(memory, a, in_c_order=True)
    return memory.view(a, step)


def _outer(memory: Memory, a: Array, b: Array) -> Array:
    column, row = _reshape(memory, a, (-1, 1)), _reshape(memory, b, (1, -1))
    return apply_ufunc(np.multiply, memory, column, row)


def _ufunc_outer(ufunc: np.ufunc, memory: Memory, a: Array, b: Array) -> Array:
    if not (_array(a).shape and _array(b).shape):
        raise TypeError
    return apply_ufunc(ufunc, memory, memory.view(a, operator.itemgetter((..., *[None] * len(b.shape)))), b)


def _reduce(ufunc: np.ufunc, memory: Memory, array: Array, axis: Any = 0, **options: Any) -> Array:
    return REDUCTIONS[_REDUCED_BY[ufunc]](memory, array, axis, **options)


def _fill(memory: Memory, a: Array, value: Any) -> None:
    if type(value) not in SCALAR_TYPES and _array(value).shape:
        raise TypeError
    set_item(memory, a, ..., value)


def _one_or_all(numbers: tuple[Any, ...]) -> Any:
    """Some methods take a tuple, or its items."""
    return numbers[0] if len(numbers) == 1 else numbers


# What these give for an element depends on that element alone.
_ELEMENTWISE: dict[Any, Rule] = {
    **{function: partial(operate, function) for function in OPERATORS},
    **{in_place: partial(_operate_in_place, function) for in_place, function in IN_PLACE.items()},
    divmod: partial(apply_ufunc, np.divmod),
    np.where: _where,
    np.select: _select,
    np.nan_to_num: _nan_to_num,
    np.full_like: _full_like,
    np.zeros_like: lambda memory, a, dtype=None: _full_like(memory, a, 0, dtype),
    np.ones_like: lambda memory, a, dtype=None: _full_like(memory, a, 1, dtype),
    np.copy: lambda memory, a: _copy(memory, a),
    np.array: lambda memory, a, dtype=None: _copy(memory, _asarray(memory, a, dtype)),
    np.asarray: _asarray,
    Method("copy"): lambda memory, a: _copy(memory, a, in_c_order=True),
    **dict.fromkeys((np.clip, Method("clip")), _clip),
    **dict.fromkeys((np.round, np.around, Method("round")), _round),
    **dict.fromkeys((np.astype, Method("astype")), _astype),
}
CONSTRUCTORS: dict[Any, Rule] = {
    np.full: _full,
    np.zeros: lambda memory, shape, dtype=None: _full(memory, shape, 0, np.dtype(dtype)),
    np.ones: lambda memory, shape, dtype=None: _full(memory, shape, 1, np.dtype(dtype)),
    np.empty: lambda memory, shape, dtype=None: _unfilled(memory, _full(memory, shape, 0, np.dtype(dtype))),
}
_VIEWS: list[Any] = [
    *(np.transpose, np.swapaxes, np.moveaxis, np.expand_dims, np.squeeze, np.flip, np.fliplr, np.flipud),
    *(np.broadcast_to, np.split, np.array_split, np.hsplit, np.vsplit, np.lib.stride_tricks.sliding_window_view),
]
_OTHERS: dict[Any, Rule] = {
    **REDUCTIONS,
    **CONSTRUCTORS,
    **{function: partial(_view, function) for function in _VIEWS},
    **{ufunc.reduce: partial(_reduce, ufunc) for ufunc in _REDUCED_BY},
    **{ufunc.outer: partial(_ufunc_outer, ufunc) for ufunc in (np.subtract, np.multiply, *_REDUCED_BY)},
    operator.getitem: get_item,
    operator.setitem: set_item,
    np.empty_like: lambda memory, a, dtype=None: _unfilled(memory, _full_like(memory, a, 0, dtype)),
    np.ascontiguousarray: _ascontiguousarray,
    np.outer: _outer,
    np.reshape: _reshape,
    np.ravel: lambda memory, a: _reshape(memory, _ascontiguousarray(memory, a), -1),
    Method("reshape"): lambda memory, a, first, *rest: _reshape(memory, a, _one_or_all((first, *rest))),
    Method("transpose"): lambda memory, a, *axes: _view(np.transpose, memory, a, _one_or_all(axes) if axes else None),
    Method("flatten"): lambda memory, a: _reshape(memory, _copy(memory, a, in_c_order=True), -1),
    Method("fill"): _fill,
}
for _name in (
    "sum",
    "mean",
    "max",
    "min",
    "var",
    "std",
    "any",
    "all",
    "argmax",
    "argmin",
    "squeeze",
    "swapaxes",
    "ravel",
):
    _OTHERS[Method(_name)] = _OTHERS[getattr(np, _name)]


def rule_for(function: Any) -> tuple[Rule | None, bool]:
    """The rule for a hashable function, and whether it is elementwise."""
    if type(function) is np.ufunc:
        return partial(apply_ufunc, function), function.signature is None
    return (_ELEMENTWISE[function], True) if function in _ELEMENTWISE else (_OTHERS.get(function), False)
