"""All that calls CuPy's driver. The tests run it over a strict stand-in, with the emulator behind that."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from perflab.backends.cuda.recording import RECORDING, Command
from perflab.backends.cuda.source import HEADERS, Source, for_rocm
from perflab.backends.cuda.specs import gpu_from_properties
from perflab.core.errors import GpuUnavailableError, InputError
from perflab.core.target import Gpu

# A cupy.ndarray. CuPy is optional, so its name cannot appear in annotations.
DeviceArray = Any
OPTIONS = ("--std=c++17",)
# Called when `is_started` may have a new answer.
ON_START: list[Callable[[], None]] = []
_DELAY = HEADERS / "delay.cu"
# The byte that new memory is filled with, while an answer is being checked.
_FILL: ContextVar[int | None] = ContextVar("fill", default=None)


class Device:
    """One GPU. Work goes to CuPy's current stream, and memory comes from its current allocator.

    `captured` holds memory that CUDA graphs use. Nothing tells us when a graph has gone, so only the user can free it.
    """

    def __init__(self, number: int) -> None:
        import cupy

        self.cupy, self.runtime, self.number = cupy, cupy.cuda.runtime, number
        self.captured: dict[int, Any] = {}
        self._foreign_streams: dict[int, Any] = {}
        self._cupy_device = cupy.cuda.Device(number)
        with self.selected():
            properties = self.runtime.getDeviceProperties(number)
            self.gpu = gpu_from_properties(properties, self._cupy_device.attributes, _has_cublas())
            # A broken installation may get as far as its first allocation, or its first compile.
            self.allocate(1)
            self._delay = self.load(Source.read(_DELAY), "delay")

    @contextlib.contextmanager
    def selected(self, stream: int | None = None, allocator: Callable[[int], Any] | None = None) -> Iterator[None]:
        """Another library gives the address of its stream, and its allocator."""
        with self.cupy.cuda.Device(self.number), contextlib.ExitStack() as stack:
            if stream is not None:
                stack.enter_context(self._on_stream(self.stream_at(stream)))
            if allocator:
                stack.enter_context(self.cupy.cuda.using_allocator(self._filled(allocator)))
            yield

    def stream(self) -> Any:
        return self.cupy.cuda.get_current_stream(self.number)

    def stream_at(self, address: int) -> Any:
        if address not in self._foreign_streams:
            foreign = SimpleNamespace(__cuda_stream__=lambda: (0, address))
            self._foreign_streams[address] = self.cupy.cuda.Stream.from_external(foreign)
        return self._foreign_streams[address]

    def is_capturing(self, stream: Any = None) -> bool:
        """The default stream cannot be captured, and asking it fails while another is."""
        address = (stream or self.stream()).ptr
        return bool(address and self.runtime.streamIsCapturing(address))

    def usable_gpu(self) -> Gpu:
        """CuPy refuses to call cuBLAS while a graph is being captured."""
        return replace(self.gpu, has_cublas=False) if self.is_capturing() else self.gpu

    def allocate(self, size: int, kept: bool = False) -> Any:
        """A pool hands freed memory to the next call on its stream, so what other streams may read avoids it."""
        if kept:
            self._refuse_capture()
            return self.cupy.cuda.MemoryPointer(self.cupy.cuda.Memory(size), 0)
        memory = self.cupy.cuda.alloc(size)
        if recording := RECORDING.get():
            recording.allocations.append((memory, size))
        return memory

    @contextlib.contextmanager
    def filling(self, byte: int) -> Iterator[None]:
        """Each block that this thread gets through CuPy, from its own pool or another library's, is first filled."""
        token = _FILL.set(byte)
        try:
            with self.cupy.cuda.using_allocator(self._filled(self.cupy.cuda.get_allocator())):
                yield
        finally:
            _FILL.reset(token)

    def write(self, target: DeviceArray, address: int, kept: bool = False) -> None:
        """It waits for the stream, because the GPU reads pinned memory only when the copy's turn comes."""
        self._transfer(target.data.ptr, address, target.nbytes, self.runtime.memcpyHostToDevice, is_constant=kept)
        self.synchronize()

    def read(self, source: DeviceArray, address: int) -> None:
        self._transfer(address, source.data.ptr, source.nbytes, self.runtime.memcpyDeviceToHost)
        self.synchronize()

    def copy(self, source: DeviceArray, target: DeviceArray) -> None:
        kind = self.runtime.memcpyDeviceToDevice
        self.submit(lambda values, on: self.runtime.memcpyAsync(*values, kind, on.ptr), [target, source, source.nbytes])

    def synchronize(self) -> None:
        self.runtime.streamSynchronize(self.stream().ptr)

    def synchronize_all(self) -> None:
        """Waits for every stream on this GPU, another library's too."""
        self._cupy_device.synchronize()

    def submit(self, command: Command, arguments: Sequence[Any]) -> None:
        """The command gets each array's address in its place."""
        if recording := RECORDING.get():
            recording.commands.append((command, arguments))
        command([each.data.ptr if isinstance(each, self.cupy.ndarray) else each for each in arguments], self.stream())

    def load(self, source: Source, name: str) -> Any:
        """A cupy.RawKernel."""
        options = for_rocm(source.options) if self.runtime.is_hip else source.options
        return self.cupy.RawModule(code=source.text, options=OPTIONS + options).get_function(name)

    def load_binary(self, binary: bytes, symbol: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.cubin"
            path.write_bytes(binary)
            return self.cupy.RawModule(path=str(path)).get_function(symbol)

    def gemm(self, *arguments: Any) -> None:
        """cublasGemmStridedBatchedEx, less its handle."""
        from cupy_backends.cuda.libs import cublas

        def multiply(values: Sequence[int], stream: Any) -> None:
            with contextlib.nullcontext() if stream is self.stream() else self._on_stream(stream):
                cublas.gemmStridedBatchedEx(self.cupy.cuda.device.get_cublas_handle(), *values)

        if recording := RECORDING.get():
            recording.uses_cublas = True
        self.submit(multiply, arguments)

    def seconds(self, call: Callable[[], Any], head_start: float) -> tuple[float, bool]:
        """The GPU's time for `call`, between two events, and whether `head_start` was enough for the host to queue it.

        If not, the GPU waited for the host, and the time includes that.
        """
        runtime, stream = self.runtime, self.stream().ptr
        start, end = runtime.eventCreate(), runtime.eventCreate()
        try:
            self._delay((1,), (1,), (np.int64(head_start * self.gpu.hertz),))
            runtime.eventRecord(start, stream)
            call()
            runtime.eventRecord(end, stream)
            was_ahead = runtime.eventQuery(start) != 0
            runtime.eventSynchronize(end)
            return runtime.eventElapsedTime(start, end) / 1000, was_ahead
        finally:
            runtime.eventDestroy(start)
            runtime.eventDestroy(end)

    @contextlib.contextmanager
    def _on_stream(self, stream: Any) -> Iterator[None]:
        """At the end of a `with`, CuPy goes back to the last stream that was entered, and forgets one set by `use`.

        So `use` alone would not do either: a `with` in a user's kernel would end on another stream than this one.
        """
        before = self.stream()
        try:
            with stream:
                yield
        finally:
            before.use()

    def _filled(self, allocator: Callable[[int], Any]) -> Callable[[int], Any]:
        if (byte := _FILL.get()) is None:
            return allocator

        def allocate(size: int) -> Any:
            memory = allocator(size)
            if size:
                self.runtime.memsetAsync(memory.ptr, byte, size, self.cupy.cuda.get_current_stream().ptr)
            return memory

        return allocate

    def _transfer(self, target: int, source: int, size: int, kind: int, is_constant: bool = False) -> None:
        self._refuse_capture()
        if (recording := RECORDING.get()) and not is_constant:
            recording.is_whole = False
        self.runtime.memcpyAsync(target, source, size, kind, self.stream().ptr)

    def _refuse_capture(self) -> None:
        if self.is_capturing():
            raise InputError(
                "this call copies between the host and the GPU, which a CUDA graph cannot capture. "
                "Keep its arrays on the GPU, and make the same call once before capturing"
            )


class Process:
    """CUDA's state in this process. A child that is forked after CUDA has started can never use it."""

    devices: dict[int, Device] = {}  # noqa: RUF012
    is_late_fork = False


def is_started() -> bool:
    """Whether we or torch have started CUDA here, so that using it takes nothing from a later fork."""
    torch = sys.modules.get("torch")
    return not Process.is_late_fork and bool(Process.devices or (torch and torch.cuda.is_initialized()))


def current() -> Device:
    """CuPy's current device. Raises GpuUnavailableError with the reason if there is none that works."""
    return numbered(None)


def numbered(number: int | None) -> Device:
    found = _open(number)
    if isinstance(found, str):
        raise GpuUnavailableError(f"device='cuda' is not available: {found}")
    return found


def release_graph_memory() -> None:
    """Free the weights, tables and scratch that perflab keeps for CUDA graphs. It takes no arguments.

    No graph that captured one of perflab's calls before this may be launched after it. It waits for the GPUs first.

    Example:
        >>> perflab.release_graph_memory()
    """
    for gpu in Process.devices.values():
        if gpu.captured and not Process.is_late_fork:
            gpu.synchronize_all()
            gpu.captured.clear()


def why_unavailable(number: int | None = None) -> str | None:
    """Asking starts CUDA."""
    found = _open(number)
    return found if isinstance(found, str) else None


def _open(number: int | None) -> Device | str:
    """A failure is not remembered: the memory or the device may be free at the next call."""
    if Process.is_late_fork:
        return "this process was forked after CUDA had started; start it by 'spawn'"
    try:
        import cupy

        number = cupy.cuda.runtime.getDevice() if number is None else number
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return "CuPy is not installed; install perflab[cuda12] or perflab[cuda13]"
        return f"CuPy cannot reach a GPU ({brief(error)})"
    if number not in Process.devices:
        try:
            Process.devices[number] = Device(number)
        except Exception as error:
            return f"CuPy cannot allocate or compile on GPU {number} ({brief(error)})"
        _announce()
    return Process.devices[number]


def _announce() -> None:
    for listener in ON_START:
        listener()


def _after_fork() -> None:
    if Process.devices:
        Process.is_late_fork = True
        _announce()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _has_cublas() -> bool:
    try:
        from cupy_backends.cuda.libs import cublas  # noqa: F401
    except Exception:
        return False
    return True


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
