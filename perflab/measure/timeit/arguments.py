"""A copy of a call's arguments, which functions may write to, and which can be put back as it was given.

Pickle does the walking, so an argument may be any object that pickles. The arrays in it are kept out of the pickle,
and `Inputs` puts their memory back in place. So every contender works at the same addresses, and none has better luck.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import numba.typed
import numpy as np

from perflab.core.errors import InputError
from perflab.measure.inputs import Inputs, host_array
from perflab.measure.timeit.memory import Array, blocks_under, is_plain_array
from perflab.runtime.tensors import is_tensor

# A long list holds millions of these, so they are passed over quickly.
_SCALAR_TYPES = frozenset({int, float, bool, str, bytes, type(None)})


class Arguments:
    """`values` is the copy. `written` has the places of the arguments that some call has been seen to change."""

    def __init__(self, given: Sequence[object]) -> None:
        self._originals: dict[int, Any] = {}
        self._pickled, arrays_in = self._take_apart(given)
        self._blocks = blocks_under(filter(is_plain_array, self._originals.values()))
        names = {block: f"block {number}" for number, block in enumerate(dict.fromkeys(self._blocks.values()))}
        self._blocks_of = [{names[self._blocks[id(array)]] for array in found} for found in arrays_in]
        # The caller's memory is never written, so it serves as the record of what ours held.
        ours = {name: block.copy for block, name in names.items()}
        self._memory = Inputs(ours, copies={name: block.original for block, name in names.items()})
        self._memory.restore(ours)
        self.nbytes = sum(each.nbytes for each in ours.values())
        self.written: set[int] = set()
        self._rebuild()
        self._as_given = [_state(value) for value in self.values]

    @property
    def arrays(self) -> list[Array]:
        """All that are in `values`, at any depth."""
        return list(self._views.values())

    def note_writes(self) -> set[int]:
        """The places of the arguments that now differ from those given. They are added to `written`."""
        changed = {place for place, value in enumerate(self.values) if _state(value) != self._as_given[place]}
        self.written |= changed
        return changed

    def restore(self) -> None:
        """Only what is `written` is copied again, since copying the rest would push it out of the caches."""
        if self.written:
            self._memory.restore({name for place in self.written for name in self._blocks_of[place]})
            self._rebuild()

    def _take_apart(self, given: Sequence[object]) -> tuple[bytes, list[list[Array]]]:
        """The pickles of the arguments, one after another, and the arrays that were kept out of each."""
        arrays_in: list[list[Array]] = []

        def keep(value: object) -> int:
            if is_plain_array(value):
                arrays_in[-1].append(value)
            self._originals[id(value)] = value
            return id(value)

        # One pickler takes them all, so that what two arguments share is shared in the copy.
        file = io.BytesIO()
        pickler = _Pickler(file, keep)
        for number, argument in enumerate(given, start=1):
            arrays_in.append([])
            try:
                pickler.dump(argument)
            except Exception as error:
                raise InputError(
                    f"argument {number}, of type {type(argument).__name__}, cannot be copied for each call: {error}. "
                    "If no contender changes it, bind it with functools.partial"
                ) from error
        return file.getvalue(), arrays_in

    def _rebuild(self) -> None:
        """The objects are new, so a shape that was changed or a list that was sorted is undone too."""
        self._views = {key: block.view_like(self._originals[key]) for key, block in self._blocks.items()}
        unpickler = _Unpickler(self._pickled, self._originals | self._views)
        self.values: tuple[Any, ...] = tuple(unpickler.load() for _ in self._blocks_of)


def _is_shared(value: object) -> bool:
    """Whether the contenders get the caller's own object. Code, types and sentinels are known by their identity."""
    return callable(value) or isinstance(value, ModuleType | np.dtype) or type(value) is object


def _state(value: object) -> bytes:
    """Bytes that change when `value` does."""
    file = io.BytesIO()
    try:
        _Pickler(file, lambda part: _array_state(part) if is_plain_array(part) else id(part)).dump(value)
    except Exception:
        # It pickled when it was given, so it has changed.
        return b""
    return file.getvalue()


def _array_state(array: Array) -> Hashable:
    values = host_array(array)
    state = values.shape, values.strides, values.dtype.str, zlib.crc32(values.ravel("K").view(np.uint8).data)
    if is_tensor(array) and array.is_leaf and array.grad is not None:
        return state, _state(array.grad)
    return state


class _Pickler(pickle.Pickler):
    """Writes what `stand_in` gives in place of each array and each shared object."""

    def __init__(self, file: io.BytesIO, stand_in: Callable[[Any], Hashable]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._stand_in = stand_in

    def persistent_id(self, value: object) -> Hashable:
        if type(value) not in _SCALAR_TYPES and (is_plain_array(value) or _is_shared(value)):
            return self._stand_in(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        return reduced_container(value)


def reduced_container(value: Any) -> Any:
    """Numba's typed containers do not pickle themselves."""
    if isinstance(value, numba.typed.List):
        return _typed_list, (numba.typeof(value), list(value))
    if isinstance(value, numba.typed.Dict):
        return _typed_dict, (numba.typeof(value), list(value.items()))
    return NotImplemented


def _typed_list(kind: numba.types.ListType, items: list[object]) -> numba.typed.List:
    made = numba.typed.List.empty_list(kind.item_type)
    for item in items:
        made.append(item)
    return made


def _typed_dict(kind: numba.types.DictType, items: list[tuple[object, object]]) -> numba.typed.Dict:
    made = numba.typed.Dict.empty(kind.key_type, kind.value_type)
    made.update(items)
    return made


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, objects: dict[int, Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._objects = objects

    def persistent_load(self, key: int) -> Any:
        return self._objects[key]
