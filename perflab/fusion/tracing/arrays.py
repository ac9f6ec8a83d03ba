"""Arrays at the boundary: lazy inside the function, and real, with all their values, for any other code."""

import sys
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from perflab.backends.cuda import arrays
from perflab.fusion.arguments import view_if_plain
from perflab.fusion.tracing.memory import Array, Memory, Storage, overlap


class LazyArrays:
    """The arrays of the call's own library are lazy, and any others are objects like the rest.

    A `rehearsal` works on copies. `leak` says why the function may hold a real object that can reach the memory of lazy
    arrays. The call `has_other_names` once it has reached an argument as a global or an attribute too.
    """

    def __init__(self, memory: Memory, rehearsal: bool) -> None:
        self.memory, self.is_rehearsal = memory, rehearsal
        self.has_other_names, self.leak = False, ""
        self._arrays: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._originals: list[Any] = []
        self._unproxied: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()

    def lazy(self, value: Any, slot: int | None) -> Array | None:
        """None if it is not an array of the call's library. An argument has its `slot`."""
        if (array := self._arrays.get(id(value))) is None:
            return self._adopted(value, slot)
        if slot is None and array.storage.slot < self.memory.tape.arguments:
            self.has_other_names = True
            self.memory.tape.spoil("an argument that is also reached by another name")
        return array

    def real(self, array: Array) -> Any:
        """For an array whose values have been computed. A selection is taken now."""
        if array.mask:
            array.memory, array.mask = array.memory[array.mask.memory], None
        real = self.memory.public(array)
        if array.is_scalar:
            array.scalar = real if array.scalar is None else array.scalar
            return array.scalar
        array.storage.is_private = False
        self._arrays[id(real)] = array
        return real

    def note_unproxied(self, value: Any) -> None:
        """The function hands it on, and has no proxy for it. A scalar's type or method makes such arrays."""
        if type(value) is np.ndarray and not self.memory.on_gpu:
            self._unproxied[id(value)] = value

    def refresh(self) -> None:
        """Other code may have given a tensor new memory or a new shape, or turned gradients on."""
        for array in list(self._arrays.values()) if self.memory.library == "torch" and not self.is_rehearsal else ():
            if (whole := view_if_plain(array.tensor, self.memory.on_gpu)) is None:
                self.leak = "a tensor that torch has begun to watch"
            else:
                array.memory = whole

    def _adopted(self, value: Any, slot: int | None) -> Array | None:
        library, tape = self.memory.library, self.memory.tape
        if library == "torch":
            whole = view_if_plain(value, self.memory.on_gpu)
        elif library == "cupy":
            whole = value if type(value) is sys.modules["cupy"].ndarray else None
        else:
            whole = value if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject else None
        if whole is None:
            return None
        if self._unproxied and any(overlap(whole, each) for each in self._unproxied.values()):
            self.leak = "a view of an array that a scalar's type or method made"
        if slot is None:
            slot = tape.new_slot()
            if library == "torch":
                tape.spoil("a tensor that is not an argument")
            tape.watch_array(slot, whole)
        if not tape.obstacle:
            tape.inputs.add(slot)
        array = self._arrays[id(value)] = Array(Storage(slot, is_private=False), memory=whole)
        if self.is_rehearsal:
            self._originals.append(value)
            array.memory = arrays.duplicate(whole) if self.memory.on_gpu else _copy_with_same_strides(whole)
        elif library == "torch":
            array.tensor = value
        return array


def _copy_with_same_strides(array: np.ndarray) -> np.ndarray:
    reaches = [max(length - 1, 0) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    buffer = np.empty(sum(map(abs, reaches)) + array.itemsize, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, buffer, -sum(reach for reach in reaches if reach < 0), array.strides)
    copy[...] = array
    return copy
