"""Arrays that start on a cache line, large results in memory that is already mapped, and a quick refusal of those
that cannot fit."""

import ctypes
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cpu.host import available_memory
from perflab.core.layout import Shape, ceil_divide

CACHE_LINE = 64
# Below this, aligning costs more than the split stores it saves.
_WORTH_ALIGNING = 8 << 10
# Below this, asking how much memory is free would cost a large share of filling the array.
_WORTH_ASKING = 16 << 20
# The C library hands a block of about this size back to the system, and faulting it in again costs more than most
# kernels do. So the memory of a dropped result is kept for the next of its size, up to a total.
_WORTH_KEEPING, _MAX_KEPT = 16 << 20, 256 << 20
_spare: dict[int, np.ndarray] = {}


def check_fits(what: str, shape: Shape, dtype: np.dtype) -> None:
    """The system grants more memory than it has, and kills the process that then touches it."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _WORTH_ASKING or size <= available_memory():
        return
    _spare.clear()
    if size > (free := available_memory()):
        raise MemoryError(f"{what} of shape {shape} needs {size >> 20:,} MiB, and {free >> 20:,} MiB are free")


def aligned_empty(shape: Shape, dtype: np.dtype, strides: Shape | None = None, what: str = "an array") -> np.ndarray:
    """NumPy aligns to 16 bytes, which would split every 64-byte store across two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size > _WORTH_ASKING:
        check_fits(what, shape, dtype)
    raw: Any = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % CACHE_LINE, strides)


def output_allocator(shape: Shape, dtype: np.dtype, steps: Shape) -> Callable[[], np.ndarray]:
    """`steps` are strides in elements, with no gaps."""
    strides = tuple(step * dtype.itemsize for step in steps)
    size, byte = math.prod(shape) * dtype.itemsize, np.dtype(np.uint8)
    array, address_of, first_byte = np.ndarray, ctypes.addressof, ctypes.c_char.from_buffer
    empty: Any = (
        np.empty if size < _WORTH_KEEPING else partial(_recycled, partial(check_fits, "the output", shape, dtype))
    )

    def aligned() -> np.ndarray:
        """`aligned_empty` with everything looked up once, which saves a microsecond."""
        raw: Any = empty(size + CACHE_LINE, byte)
        return array(shape, dtype, raw, -address_of(first_byte(raw)) % CACHE_LINE, strides)

    if 0 < size < _WORTH_ALIGNING:
        is_plain = empty(shape, dtype).strides == strides
        return partial(empty, shape, dtype) if is_plain else lambda: array(shape, dtype, None, 0, strides)
    return aligned if size <= _MAX_KEPT else partial(aligned_empty, shape, dtype, strides, "the output")


def _recycled(check: Callable[[], None], size: int, byte: np.dtype) -> np.ndarray:
    """Every view of the result keeps the lease alive. NumPy would skip it, but for the memoryview in between."""
    if (memory := _spare.pop(size, None)) is None:
        check()
        memory = np.empty(size, byte)
    lease = np.frombuffer(memory.data, byte)
    weakref.finalize(lease, _keep, memory)
    return lease


def _keep(memory: np.ndarray) -> None:
    _spare[len(memory)] = memory
    sizes = list(_spare)
    while sum(sizes) > _MAX_KEPT:
        _spare.pop(sizes.pop(0), None)


def odd_lines(elements: int, lanes: int) -> int:
    """A stride of an odd number of vectors. Planes a power of two apart would fight over one cache set."""
    return (ceil_divide(elements, lanes) | 1) * lanes
