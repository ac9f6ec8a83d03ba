"""Fills new memory with rubbish while an answer is checked.

Otherwise it holds zeros, or the right answer that the last contender freed, and code that never writes it passes.
"""

import contextlib
import ctypes
import platform
from collections.abc import Iterable, Iterator

import numpy as np

from perflab.backends.cpu.memory import output_allocator
from perflab.backends.cuda import device

# A float made of the first byte is huge, and of the second is NaN. An integer may equal one of them, but not both.
FILLS = 0x7F, 0xFF
# The option of glibc's `mallopt` that fills each new block with the complement of a byte.
_M_PERTURB = -6
# NumPy and malloc each keep up to seven freed blocks of a small size.
_SMALL_BYTES, _SMALL_BLOCKS = 1 << 20, 16
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def spoilt_memory(fill: int, sizes: Iterable[int], on_gpu: bool) -> Iterator[None]:
    """Every block from glibc or from CuPy's allocator is filled with the byte `fill`.

    Pools in front of `malloc`, and other C libraries, are reached by freeing filled blocks of the `sizes`, in bytes.
    """
    with contextlib.ExitStack() as cleanup:
        if on_gpu:
            cleanup.enter_context(device.current().filling(fill))
        for size in set(sizes):
            _free_filled_blocks(size, fill)
        if _glibc:
            # The ninth bit keeps the option on when the complement is zero.
            _glibc.mallopt(_M_PERTURB, 0x1FF - fill)
            cleanup.callback(_glibc.mallopt, _M_PERTURB, 0)
        yield


def _free_filled_blocks(size: int, fill: int) -> None:
    allocate = output_allocator((size,), np.dtype(np.uint8), (1,))
    blocks = [allocate() for _ in range(_SMALL_BLOCKS if size < _SMALL_BYTES else 1)]
    if not _glibc:
        blocks.append(np.empty(size, np.uint8))
    for block in blocks:
        block.fill(fill)
