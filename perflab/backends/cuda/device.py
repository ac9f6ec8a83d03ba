"""All that needs a driver. It is kept small because only a real GPU can test it: the emulator stands in for it."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from perflab.backends.cuda.source import HEADERS, Source, for_rocm
from perflab.backends.cuda.specs import gpu_from_properties
from perflab.core.errors import GpuUnavailableError

# A cupy.ndarray. CuPy is optional, so its name cannot appear in annotations.
DeviceArray = Any
# Takes the grid, the block, the packed arguments and the bytes of dynamic shared memory.
Function = Callable[[int, int, Sequence[Any], int], None]
OPTIONS = ("--std=c++17",)
_DELAY = HEADERS / "delay.cu"


class Device:
    """One GPU. Work goes to CuPy's current stream."""

    def __init__(self, number: int) -> None:
        import cupy

        self.cupy, self.number = cupy, number
        with self.selected():
            properties = cupy.cuda.runtime.getDeviceProperties(number)
            self.gpu = gpu_from_properties(properties, cupy.cuda.Device(number).attributes, _has_cublas())
            # A broken installation may get as far as its first allocation, or its first compile.
            self.allocate(1)
            self._delay = self.load(Source.read(_DELAY), "delay")

    @contextlib.contextmanager
    def selected(self, stream: int | None = None) -> Iterator[None]:
        """`stream` is the address of another library's stream."""
        with self.cupy.cuda.Device(self.number), contextlib.ExitStack() as stack:
            if stream is not None:
                foreign = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
                stack.enter_context(self.cupy.cuda.Stream.from_external(foreign))
            yield

    def allocate(self, size: int, kept: bool = False) -> Any:
        """The pool hands freed memory to the next call on its stream, so what other streams may read avoids it."""
        return self.cupy.cuda.MemoryPointer(self.cupy.cuda.Memory(size), 0) if kept else self.cupy.cuda.alloc(size)

    def write(self, target: DeviceArray, address: int) -> None:
        """From pageable memory, which the driver has finished reading when this returns."""
        target.data.copy_from_host_async(address, target.nbytes, self.cupy.cuda.get_current_stream())

    def read(self, source: DeviceArray, address: int) -> None:
        source.data.copy_to_host_async(address, source.nbytes, self.cupy.cuda.get_current_stream())
        self.synchronize()

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        target.data.copy_from_device_async(source.data, source.nbytes, self.cupy.cuda.get_current_stream())

    def synchronize(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def load(self, source: Source, name: str) -> Function:
        options = for_rocm(source.options) if self.cupy.cuda.runtime.is_hip else source.options
        kernel = self.cupy.RawModule(code=source.text, options=OPTIONS + options).get_function(name)
        return lambda grid, block, arguments, shared: kernel((grid,), (block,), tuple(arguments), shared_mem=shared)

    def load_binary(self, binary: bytes, symbol: str) -> Any:
        """A cupy.RawKernel."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.cubin"
            path.write_bytes(binary)
            kernel = self.cupy.RawModule(path=str(path)).get_function(symbol)
            kernel.compile()
        return kernel

    def fused_by_cupy(self, function: Callable[..., Any]) -> Callable[..., Any] | None:
        return self.cupy.fuse(function)

    def gemm(self, *arguments: int) -> None:
        """cublasGemmStridedBatchedEx, less its handle."""
        from cupy_backends.cuda.libs import cublas

        cublas.gemmStridedBatchedEx(self.cupy.cuda.device.get_cublas_handle(), *arguments)

    def seconds(self, call: Callable[[], Any], head_start: float) -> float:
        """The GPU's time for `call`, between two events. The host gets `head_start` seconds to queue it."""
        start, end = self.cupy.cuda.Event(), self.cupy.cuda.Event()
        self._delay(1, 1, [np.int64(head_start * self.gpu.hertz)], 0)
        start.record()
        call()
        end.record()
        end.synchronize()
        return self.cupy.cuda.get_elapsed_time(start, end) / 1000


def current() -> Device:
    """CuPy's current device. Raises GpuUnavailableError with the reason if there is none that works."""
    return numbered(None)


def numbered(number: int | None) -> Device:
    found = _open(number)
    if isinstance(found, str):
        raise GpuUnavailableError(f"device='cuda' is not available: {found}")
    return found


def why_unavailable() -> str | None:
    found = _open(None)
    return found if isinstance(found, str) else None


def _open(number: int | None) -> Device | str:
    cupy = _cupy()
    return cupy if isinstance(cupy, str) else _device(cupy.cuda.runtime.getDevice() if number is None else number)


@cache
def _cupy() -> Any:
    try:
        import cupy

        cupy.cuda.runtime.getDevice()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed; install perflab[cuda12] or perflab[cuda13]"
        return f"CuPy cannot reach a GPU ({_brief(error)})"
    return cupy


@cache
def _device(number: int) -> Device | str:
    try:
        return Device(number)
    except Exception as error:
        return f"CuPy cannot allocate or compile on GPU {number} ({_brief(error)})"


def _has_cublas() -> bool:
    try:
        from cupy_backends.cuda.libs import cublas  # noqa: F401
    except Exception:
        return False
    return True


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
