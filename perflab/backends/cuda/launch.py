"""The one way to start a kernel: arguments are checked against its signature, and the grid against the limits."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from perflab.backends.cuda import device
from perflab.backends.cuda.signature import Parameter, packed, parameters_of
from perflab.backends.cuda.source import Source
from perflab.core.layout import ceil_divide

THREADS = 256
# The same on every architecture since sm_70.
MAX_BLOCKS, MAX_THREADS, MAX_SHARED_BYTES, MAX_ARGUMENT_BYTES = 2**31 - 1, 1024, 48 << 10, 4096


def launch(source: Source, name: str, grid: int, block: int, arguments: Sequence[Any], shared_bytes: int = 0) -> None:
    """On the current device and stream. A pointer takes a CuPy array, or None if its name ends in `_or_null`."""
    if not (0 <= grid <= MAX_BLOCKS and 0 < block <= MAX_THREADS and 0 <= shared_bytes <= MAX_SHARED_BYTES):
        raise ValueError(
            f"{name} cannot run as {grid} blocks of {block} threads with {shared_bytes} shared bytes: "
            f"the limits are {MAX_BLOCKS}, {MAX_THREADS} and {MAX_SHARED_BYTES}"
        )
    parameters, gpu = parameters_of(source.text, name), device.current()
    if len(arguments) != len(parameters):
        raise TypeError(f"{name} takes {', '.join(p.name for p in parameters)}, got {len(arguments)} argument(s)")
    values = [_checked(parameter, value, gpu.number) for parameter, value in zip(parameters, arguments, strict=True)]
    if grid:  # CuPy would run one block
        kernel, blocks, threads = loaded(gpu, source, name), (grid,), (block,)
        gpu.submit(lambda values, on: kernel(blocks, threads, values, shared_mem=shared_bytes, stream=on), values)


@lru_cache(512)
def loaded(gpu: device.Device, source: Source, name: str) -> Any:
    size = sum(8 if p.is_pointer else max(p.dtype.itemsize, 8) for p in parameters_of(source.text, name))
    if size > MAX_ARGUMENT_BYTES:
        raise ValueError(f"{name} has {size} bytes of arguments, and the limit is {MAX_ARGUMENT_BYTES}")
    return gpu.load(source, name)


def _checked(parameter: Parameter, value: Any, device_number: int) -> Any:
    name, dtype, is_pointer = parameter
    if not is_pointer:
        # CuPy takes an array's interface to find its address, and a struct's is slow to make.
        return packed(name, value, dtype).view(f"V{dtype.itemsize}")
    if value is None and name.endswith("_or_null"):
        return 0
    if not isinstance(value, sys.modules["cupy"].ndarray) or value.dtype != dtype:
        kind = f"{type(value).__module__}.{type(value).__name__} {getattr(value, 'dtype', '')}".strip()
        raise TypeError(f"{name} takes a CuPy array of {dtype}, got {kind}")
    if value.data.device_id != device_number:
        raise ValueError(f"{name} is on GPU {value.data.device_id}, and the kernel runs on GPU {device_number}")
    return value


@dataclass(frozen=True, eq=False)
class Launch:
    """A launch whose last arguments are packed once. It is called with the others."""

    source: Source
    name: str
    grid: int
    block: int
    constants: tuple[Any, ...]

    @staticmethod
    def of(source: Source, name: str, items: int, *constants: Any, block: int = THREADS) -> Launch:
        """With a thread for each of `items`."""
        last = parameters_of(source.text, name)[::-1][: len(constants)][::-1]
        values = tuple(packed(p.name, value, p.dtype) for p, value in zip(last, constants, strict=True))
        return Launch(source, name, ceil_divide(items, block), block, values)

    def __call__(self, *arguments: Any) -> None:
        launch(self.source, self.name, self.grid, self.block, (*arguments, *self.constants))
