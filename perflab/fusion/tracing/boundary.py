"""The line between a running fused function and all other code.

Inside it, every array and every object from outside is a proxy. Outside it, there are only real objects, and all that
was pending has been computed. So other code may read, write, keep or test anything, and needs no analysis.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from perflab.backends.cuda import arrays
from perflab.fusion.replay import is_plain_tuple
from perflab.fusion.tensors import Library, view_if_plain
from perflab.fusion.tracing.indexing import Selection
from perflab.fusion.tracing.memory import Array, Memory, Storage
from perflab.fusion.tracing.proxy import Handler, Proxy, held_by
from perflab.fusion.tracing.reads import ABSENT, Reads
from perflab.fusion.tracing.scope import Globals, Scope, contents_of, put_in
from perflab.fusion.tracing.torch_rules import tensor_of
from perflab.guards.known import PYTHON_AND_NUMPY, takes_proxies

_IMMUTABLE_TYPES = PYTHON_AND_NUMPY.immutable_types


class BoundMethod(NamedTuple):
    """Of a lazy array, or of a container from outside."""

    holder: Any
    name: str


def is_immutable(value: Any) -> bool:
    """Not a subclass of a number or a string, which may have state and methods of its own."""
    kind = type(value)
    if kind in _IMMUTABLE_TYPES or takes_proxies(value):
        return True
    torch = sys.modules.get("torch")
    return torch is not None and kind in (torch.dtype, torch.device, torch.Size)


class Boundary:
    """The arrays of `library` are lazy, and any others are objects like the rest. A `rehearsal` works on copies.

    `leak` says why the function may hold a real object that can reach the memory of lazy arrays. The call
    `has_other_names` once it has reached an argument as a global or an attribute too.
    """

    def __init__(self, handler: Handler, memory: Memory, library: Library, rehearsal: bool) -> None:
        self._handler, self._memory, self._tape = handler, memory, memory.tape
        self._library, self._rehearsal = library, rehearsal
        self.reads = Reads(memory.tape)
        self.scope = Scope(self.reads, self.inward, self.outward)
        self.is_outside, self.has_other_names, self.leak = False, False, ""
        # One object has one proxy, so that `is` keeps its meaning.
        self._proxies: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        self._arrays: WeakValueDictionary[int, Array] = WeakValueDictionary()
        # The function's own containers and cells that other code has been given. Their items change at each crossing.
        self.shared: dict[int, Any] = {}
        self._left: dict[FunctionType, FunctionType] = {}
        self._originals: list[Any] = []
        self._argument_slots = memory.tape.slots

    def proxy_of(self, held: Any) -> Proxy:
        if (proxy := self._proxies.get(id(held))) is None:
            proxy = self._proxies[id(held)] = Proxy(held, self._handler)
        return proxy

    def inward(self, value: Any, slot: int | None = None) -> Any:
        """`slot` is an argument's place."""
        kind = type(value)
        if self.is_outside or kind is Proxy or is_immutable(value) or id(value) in self.shared:
            return value
        if issubclass(kind, tuple) and is_plain_tuple(kind):
            return _with_items(value, [self.inward(item) for item in value])
        if array := self._array_of(value, slot):
            return self.proxy_of(array)
        if issubclass(value if isinstance(value, type) else kind, (BaseException, str)):
            # `except`, `raise` and a string's methods take no proxy.
            self._tape.spoil(f"an object of type {kind.__name__}")
            return value
        return self.proxy_of(value)

    def outward(self, value: Any) -> Any:
        """The real object. A lazy array's values are there only after a flush."""
        kind = type(value)
        if kind in _IMMUTABLE_TYPES:
            return value
        if kind is Proxy:
            return self._real(held_by(value))
        if issubclass(kind, tuple) and is_plain_tuple(kind):
            return _with_items(value, [self.outward(item) for item in value])
        if kind is slice:
            return slice(*map(self.outward, (value.start, value.stop, value.step)))
        if kind in (list, dict, set, CellType):
            if id(value) not in self.shared:
                self.shared[id(value)] = value
                _convert(value, self.outward)
        elif kind is FunctionType and type(value.__globals__) is Globals:
            if value not in self._left:
                self._left[value] = value  # until it is made, since its cells may lead back to it
                real = self._left[value] = self.scope.left(value, self.outward)
                real.__qualname__, real.__doc__ = value.__qualname__, value.__doc__
                vars(real).update(vars(value))
            return self._left[value]
        elif isinstance(value, BaseException):
            value.args = self.outward(value.args)
            _convert(vars(value), self.outward)
        elif isinstance(value, Iterator):
            return (self.outward(item) for item in value)
        return value

    def public(self, array: Array) -> Any:
        """What a lazy array is to other code, whether or not it has its values yet."""
        if self._library == "torch":
            return tensor_of(self._memory, array)
        whole = self._memory.memory_of(array)
        return whole[()] if array.is_scalar else whole

    def leave(self) -> None:
        """Makes all that other code can reach as the function would have left it."""
        self._memory.flush()
        self.is_outside = True
        for container in list(self.shared.values()):
            _convert(container, self.outward)
        if not self._rehearsal:
            self.scope.hand_on()

    @contextlib.contextmanager
    def outside(self, may_keep: bool) -> Iterator[None]:
        """For other code to run in. Unless it `may_keep` the containers that it is given, they are forgotten."""
        known = set(self.shared)
        self.leave()
        try:
            yield
        finally:
            self.is_outside = False
            for container in list(self.shared.values()):
                _convert(container, self.inward)
            if may_keep:
                self.scope.refresh()
                self._view_tensors_again()
            else:
                self.shared = {key: container for key, container in self.shared.items() if key in known}

    def close(self) -> None:
        """A proxy that is still alive, as in a traceback, goes on acting as its real object."""
        self.is_outside = True
        self.scope.close()
        self.shared, self._left, self._originals = {}, {}, []

    def _real(self, held: Any) -> Any:
        kind = type(held)
        if kind is BoundMethod:
            return getattr(self.outward(held.holder), held.name)
        if kind is Selection:
            if held.result is None:
                held.result = self._adopted(self._real(held.values)[self._real(held.mask)], None)
                self._proxies[id(held.result)] = self.proxy_of(held)
            return self._real(held.result)
        if kind is not Array:
            return held
        real = self.public(held)
        if not held.is_scalar:
            held.storage.is_private = False
            self._arrays[id(real)] = held
        return real

    def _array_of(self, value: Any, slot: int | None) -> Array | None:
        if (array := self._arrays.get(id(value))) is None:
            array = self._adopted(value, slot)
        elif slot is None and array.storage.slot < self._argument_slots:
            self.has_other_names = True
            self._tape.spoil("an argument that is also reached by another name")
        return array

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
        if slot is None:
            slot = self._tape.new_slot()
            if self._library == "torch":
                self._tape.spoil("a tensor that is not an argument")
            self.reads.watch_layout(whole)
        if not self._tape.obstacle:
            self._tape.inputs[slot] = whole
        array = self._arrays[id(value)] = Array(Storage(slot, is_private=False), memory=whole)
        if self._rehearsal:
            self._originals.append(value)
            array.memory = arrays.duplicate(whole) if self._memory.on_gpu else _copy_with_same_strides(whole)
        elif self._library == "torch":
            array.tensor = value
        return array

    def _view_tensors_again(self) -> None:
        """Other code may have given a tensor new memory or a new shape, or turned gradients on."""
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


def _with_items(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    is_same = all(item is old for item, old in zip(items, original, strict=True))
    return original if is_same else tuple.__new__(type(original), items)


def _convert(container: Any, convert: Any) -> None:
    """In place."""
    if type(container) is CellType:
        contents = contents_of(container)
        put_in(container, contents if contents is ABSENT else convert(contents))
    elif type(container) is list:
        container[:] = [convert(item) for item in container]
    else:
        items = [convert(item) for item in (container.items() if type(container) is dict else container)]
        container.clear()
        container.update(items)
