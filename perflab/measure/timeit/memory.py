"""Room for a copy of the memory under arrays, which keeps their strides, their alignment and what they overlap."""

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
    """One stretch of the caller's memory and its copy, as arrays of bytes. The copy is not yet filled."""

    original: Array
    copy: Array

    def view_like(self, array: Array) -> Array:
        """A new array that lies in the copy as `array` lies in the original."""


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


def blocks_under(originals: Iterable[Array]) -> dict[int, Block]:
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
        self._start, size = span.start, len(span)
        self.original = np.asarray((ctypes.c_ubyte * size).from_address(span.start))
        # An array's place within a page decides which cache sets it uses, and so can decide its speed.
        alignment = PAGE_BYTES if size >= PAGE_BYTES else CACHE_LINE_BYTES
        room = np.empty(size + alignment, BYTE)
        self.copy = room[(span.start - room.ctypes.data) % alignment :][:size]

    def view_like(self, array: np.ndarray) -> np.ndarray:
        view = np.ndarray(array.shape, array.dtype, self.copy, array.ctypes.data - self._start, array.strides)
        view.flags.writeable = array.flags.writeable
        return view


class _CupyBlock:
    def __init__(self, span: range, member: Array) -> None:
        self._gpu = device.numbered(member.data.device_id)
        # An allocation starts on a cache line, so a copy from the line's start keeps the alignment.
        self._start = max(span.start - span.start % CACHE_LINE_BYTES, member.data.mem.ptr)
        shape = (span.stop - self._start,)
        self.original = self._gpu.cupy.ndarray(shape, BYTE, member.data + (self._start - member.data.ptr))
        with self._gpu.selected():
            self.copy = arrays.empty(shape, BYTE)

    def view_like(self, array: Array) -> Array:
        memory = self.copy.data + (array.data.ptr - self._start)
        return self._gpu.cupy.ndarray(array.shape, array.dtype, memory, array.strides)


class _TensorBlock:
    def __init__(self, tensor: Array) -> None:
        self.original = tensor.new_empty(0, dtype=sys.modules["torch"].uint8).set_(tensor.untyped_storage())
        self.copy = self.original.new_empty(self.original.shape)

    def view_like(self, tensor: Array) -> Array:
        storage = self.copy.untyped_storage()
        view = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if isinstance(tensor, sys.modules["torch"].nn.Parameter):
            view = type(tensor)(view, requires_grad=False)
        view.requires_grad_(tensor.requires_grad)
        if tensor.is_leaf and tensor.grad is not None:
            view.grad = tensor.grad.clone()
        return view
