"""Indexing: by slices, which gives a view, and by a mask, which is followed as far as an assignment through it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.tracing.memory import Array, Memory, overlap
from perflab.fusion.tracing.nested import items_in, leaves
from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Unsupported

BY_MASK = "a selection by a mask, whose shape depends on the data"


def on_selection(rule: Callable[..., Any], selection: Array, memory: Memory, /, *args: Any, **kwargs: Any) -> Array:
    """An elementwise rule, on arguments among which the selection is."""
    for each in (*args, *kwargs.values()):
        _check_beside(memory, selection.shape, selection.mask, each)
    result = rule(memory, *args, **kwargs)
    if type(result) is not Array or result.shape != selection.shape:
        raise Unsupported(BY_MASK)
    result.mask = selection.mask
    return result


def _check_beside(memory: Memory, shape: Shape, mask: Any, value: Any) -> None:
    """What meets a selection from an array of that shape must have its mask, or be the same for all that it selects."""
    if _is_selection(value):
        mine, theirs = memory.read_all([mask, value.mask])
        is_alike = (mine.step, mine.shape, shape) == (theirs.step, theirs.shape, value.shape)
    elif type(value) in (Array, np.ndarray):
        is_alike = len(value.shape) <= len(shape) - len(mask.shape)
    else:
        is_alike = items_in(value) is None
    if not is_alike:
        raise Unsupported(BY_MASK)


def get_item(memory: Memory, array: Array, index: Any) -> Array:
    if _is_mask(index, array):
        selection = memory.copy(array)
        selection.mask = memory.copy(index)
        return selection
    view = _viewed(memory, array, index, "indexing by an array")
    memory.prepare(view)
    is_element = memory.has_scalars and not view.shape and not any(item is ... for item in leaves(index))
    return memory.copy(view, scalar=True) if is_element else view


def set_item(memory: Memory, array: Array, index: Any, value: Any) -> None:
    if array.is_scalar:
        raise TypeError("a NumPy scalar does not support item assignment")
    if array.mask or _is_selection(index) or (_is_selection(value) and not _is_mask(index, array)):
        raise Unsupported(BY_MASK)
    value = _as_element(value, array.dtype)
    if _is_mask(index, array):
        _check_beside(memory, array.shape, index, value)
        further = len(array.shape) - len(index.shape)
        mask = memory.view(index, operator.itemgetter((..., *[None] * further))) if further else index
        return assign_where(memory, array, value, mask)
    target = _viewed(memory, array, index, "a write through an array of indices")
    if not target.shape and type(value) in (Array, np.ndarray) and value.shape:
        raise Unsupported("a write of an array to one element")
    if type(value) is Array and _reads_its_own_writes(target, value):
        raise Unsupported("an assignment between overlapping 1-D views of different strides")
    return memory.assign(target, value)


def assign_where(memory: Memory, target: Array, value: Any, mask: Array) -> None:
    types = [BOOL, target.dtype, target.dtype]
    chosen = memory.apply("where", memory.read_all([mask, value, target]), types, target.dtype)
    memory.assign(target, memory.new(memory.broadcast(chosen, target.shape)))


def _viewed(memory: Memory, array: Array, index: Any, otherwise: str) -> Array:
    items = index if type(index) is tuple else (index,)
    if not all(map(_is_basic, items)):
        raise Unsupported(otherwise)
    # With an ellipsis, even a single element is a view.
    return memory.view(array, operator.itemgetter(items if any(item is ... for item in items) else (*items, ...)))


def _as_element(value: Any, dtype: np.dtype) -> Any:
    """Numbers and lists as assignment converts them, which raises for those that do not fit."""
    if type(value) in (Array, np.ndarray):
        return value
    if not all(type(leaf) in SCALAR_TYPES for leaf in leaves(value)):
        raise Unsupported(f"a write of a {type(value).__name__}")
    converted = np.empty(np.shape(value), dtype)
    converted[...] = value
    return converted[()]


def _is_basic(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return item is ... or all(part is None or type(part) is int or isinstance(part, np.integer) for part in parts)


def _is_selection(value: Any) -> bool:
    return type(value) is Array and value.mask is not None


def _is_mask(index: Any, array: Array) -> bool:
    return type(index) is Array and index.dtype == BOOL and () != index.shape == array.shape[: len(index.shape)]


def _reads_its_own_writes(target: Array, value: Array) -> bool:
    """NumPy copies an overlapping source first, except along one axis in one direction."""
    if len(target.shape) != 1 or not value.shape or value.node:
        return False
    written, read = target.memory.strides[0], value.memory.strides[-1]
    return written != read and written * read >= 0 and overlap(target.memory, value.memory)
