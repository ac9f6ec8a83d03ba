"""Arrays at the boundary: lazy inside the function, and real, with all their values, for any other code."""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from perflab.backends.cuda import arrays
from perflab.fusion.tensors import Library, view_if_plain
from perflab.fusion.tracing.indexing import Selection
from perflab.fusion.tracing.memory import Array, Memory, Storage, overlap
from perflab.fusion.tracing.torch_rules import tensor_of
from perflab.guards.proxies.boundary import Boundary
from perflab.guards.proxies.proxy import Handler


class ArrayBoundary(Boundary):
    """The arrays of `library` are lazy, and any others are objects like the rest. A `rehearsal` works on copies.

    `leak` says why the function may hold a real object that can reach the memory of lazy arrays. The call
    `has_other_names` once it has reached an argument as a global or an attribute too.
    """

    def __init__(self, handler: Handler, memory: Memory, library: Library, rehearsal: bool) -> None:
        super().__init__(handler, memory.tape, rehearsal)
        self._memory, self._tape, self._library = memory, memory.tape, library
        self.has_other_names, self.leak = False, ""
        self._arrays: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._originals: list[Any] = []
        # Real arrays that the function has handed out. A scalar's type or method makes them, and gives no proxy.
        self._unproxied: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()

    def argument(self, value: Any, slot: int) -> Any:
        array = self._arrays.get(id(value)) or self._adopted(value, slot)
        return self.proxy_of(array) if array else self.inward(value)

    def held_for(self, value: Any) -> Any:
        if (array := self._arrays.get(id(value))) is None:
            return self._adopted(value, None) or value
        if array.storage.slot < self._tape.arguments:
            self.has_other_names = True
            self._tape.spoil("an argument that is also reached by another name")
        return array

    def outward(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            self._unproxied[id(value)] = value
        return super().outward(value)

    def real(self, held: Any) -> Any:
        if type(held) is Selection:
            if held.result is None:
                held.result = self._adopted(self.real(held.values)[self.real(held.mask)], None)
                self._proxies[id(held.result)] = self.proxy_of(held)
            held = held.result
        if type(held) is not Array:
            return super().real(held)
        real = self.public(held)
        if held.is_scalar:
            held.scalar = real if held.scalar is None else held.scalar
            return held.scalar
        held.storage.is_private = False
        self._arrays[id(real)] = held
        return real

    def public(self, array: Array) -> Any:
        """What a lazy array is to other code, whether or not it has its values yet."""
        if self._library == "torch":
            return tensor_of(self._memory, array)
        whole = self._memory.memory_of(array)
        return whole[()] if array.is_scalar else whole

    def leave(self) -> None:
        self._memory.flush()
        super().leave()

    def _adopted(self, value: Any, slot: int | None) -> Any:
        """None if it is not an array of this call's library."""
        if self._library == "torch":
            whole = view_if_plain(value, self._memory.on_gpu)
        elif self._library == "cupy":
            whole = value if type(value) is sys.modules["cupy"].ndarray else None
        else:
            whole = value if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject else None
        if whole is None:
            return None
        if self._unproxied and not self._memory.on_gpu and any(overlap(whole, a) for a in self._unproxied.values()):
            self.leak = "a view of an array that a scalar's type or method made"
        if slot is None:
            slot = self._tape.new_slot()
            if self._library == "torch":
                self._tape.spoil("a tensor that is not an argument")
            self.reads.watch_layout(whole)
        if not self._tape.obstacle:
            self._tape.inputs[slot] = whole
        array = self._arrays[id(value)] = Array(Storage(slot, is_private=False), memory=whole)
        if self.is_rehearsal:
            self._originals.append(value)
            array.memory = arrays.duplicate(whole) if self._memory.on_gpu else _copy_with_same_strides(whole)
        elif self._library == "torch":
            array.tensor = value
        return array

    def refresh(self) -> None:
        """Other code may have given a tensor new memory or a new shape, or turned gradients on."""
        super().refresh()
        for array in list(self._arrays.values()) if self._library == "torch" else ():
            if (whole := view_if_plain(array.tensor, self._memory.on_gpu)) is None:
                self.leak = "a tensor that torch has begun to watch"
            else:
                array.memory = whole


def _copy_with_same_strides(array: np.ndarray) -> np.ndarray:
    reaches = [max(length - 1, 0) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    buffer = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -sum(reach for reach in reaches if reach < 0), array.strides)
    copy[...] = array
    return copy
