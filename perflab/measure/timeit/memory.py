"""Copies of the memory under arrays. A copy keeps its array's strides, its alignment and what it overlaps."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from perflab.backends.cuda import arrays, device
from perflab.runtime.tensors import is_plain_tensor

# A NumPy array, a CuPy array or a torch tensor.
Array = Any

PAGE_BYTES, CACHE_LINE_BYTES = 4096, 64
BYTE = np.dtype(np.uint8)


class Block(Protocol):
    """A copy of one stretch of the caller's memory."""

    nbytes: int

    def view_like(self, array: Array) -> Array:
        """A new array that lies in the copy as `array` lies in the original."""

    def restore(self) -> None:
        """Copies the original over whatever has been written."""


def is_plain_array(value: object) -> bool:
    """Whether it has elements, and its type, its strides and its memory are all that there is to it."""
    array: Array = value
    if type(value) in (np.ndarray, np.memmap):
        return array.size > 0 and not array.dtype.hasobject
    if is_plain_tensor(value):
        is_strided = array.layout == sys.modules["torch"].strided
        is_encoded = array.is_nested or array.is_quantized or array.is_conj() or array.is_neg()
        return is_strided and not is_encoded and array.numel() > 0
    return arrays.is_device_array(value) and array.size > 0


def copy_memory(originals: Iterable[Array]) -> dict[int, Block]:
    """The block of each array, by the array's `id`. Arrays that overlap share one."""
    on_host, on_gpu, by_storage = [], [], {}
    blocks: dict[int, Block] = {}
    for array in originals:
        if isinstance(array, np.ndarray):
            on_host.append((range(*byte_bounds(array)), array))
        elif arrays.is_device_array(array):
            on_gpu.append((arrays.span(array), array))
        else:
            storage = array.device, array.untyped_storage().data_ptr()
            if storage not in by_storage:
                by_storage[storage] = _TensorBlock(array)
            blocks[id(array)] = by_storage[storage]
    for span, members in _overlapping(on_host):
        blocks |= dict.fromkeys(map(id, members), _HostBlock(span))
    for span, members in _overlapping(on_gpu):
        blocks |= dict.fromkeys(map(id, members), _CupyBlock(span, members[0]))
    return blocks


def _overlapping(spans: list[tuple[range, Array]]) -> Iterator[tuple[range, list[Array]]]:
    """Each group of arrays that overlap, with the addresses that it covers."""
    covered, members = range(0), list[Array]()
    for span, array in sorted(spans, key=lambda pair: pair[0].start):
        if members and span.start >= covered.stop:
            yield covered, members
            members = []
        covered = range(covered.start, max(covered.stop, span.stop)) if members else span
        members.append(array)
    if members:
        yield covered, members


class _HostBlock:
    def __init__(self, span: range) -> None:
        self.nbytes, self._start = len(span), span.start
        self._original = np.asarray((ctypes.c_ubyte * self.nbytes).from_address(span.start))
        # An array's place within a page decides which cache sets it uses, and so can decide its speed.
        alignment = PAGE_BYTES if self.nbytes >= PAGE_BYTES else CACHE_LINE_BYTES
        room = np.empty(self.nbytes + alignment, BYTE)
        self._copy = room[(span.start - room.ctypes.data) % alignment :][: self.nbytes]
        self.restore()

    def view_like(self, array: np.ndarray) -> np.ndarray:
        view = np.ndarray(array.shape, array.dtype, self._copy, array.ctypes.data - self._start, array.strides)
        view.flags.writeable = array.flags.writeable
        return view

    def restore(self) -> None:
        self._copy[...] = self._original


class _CupyBlock:
    def __init__(self, span: range, member: Array) -> None:
        self._gpu = device.numbered(member.data.device_id)
        # An allocation starts on a cache line, so a copy from the line's start keeps the alignment.
        self._start = max(span.start - span.start % CACHE_LINE_BYTES, member.data.mem.ptr)
        self.nbytes = span.stop - self._start
        self._original = self._gpu.cupy.ndarray((self.nbytes,), BYTE, member.data + (self._start - member.data.ptr))
        with self._gpu.selected():
            self._copy = arrays.empty((self.nbytes,), BYTE)
        self.restore()

    def view_like(self, array: Array) -> Array:
        memory = self._copy.data + (array.data.ptr - self._start)
        return self._gpu.cupy.ndarray(array.shape, array.dtype, memory, array.strides)

    def restore(self) -> None:
        with self._gpu.selected():
            self._gpu.copy(self._original, self._copy)


class _TensorBlock:
    def __init__(self, tensor: Array) -> None:
        self._original = tensor.untyped_storage()
        self._copy = self._original.clone()
        self.nbytes = self._original.nbytes()

    def view_like(self, tensor: Array) -> Array:
        view = tensor.new_empty(0).set_(self._copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, sys.modules["torch"].nn.Parameter):
            view = type(tensor)(view, requires_grad=False)
        view.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf and tensor.grad is not None:
            view.grad = tensor.grad.clone()
        return view

    def restore(self) -> None:
        # A call with `out=` may have made the storage longer.
        self._copy[: self.nbytes].copy_(self._original)
