"""A strict stand-in for the calls of CuPy's that reach the driver. It has two GPUs.

Commands run at once, but each is checked as if it had only been queued. `Runtime`, `cublas` and the classes here
have the names and the parameters of CuPy's own.
"""

import contextlib
import ctypes
import os
import threading
import time
from functools import cache
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import cupy
import numpy as np
from cupy_backends.cuda import libs

from perflab.backends.cuda.rtc import RuntimeCompiler
from tests.emulator import kernels
from tests.emulator.memory import Memory as Blocks
from tests.emulator.memory import Misuse, Queue

PROPERTIES = {
    "name": b"emulator",
    "major": 8,
    "minor": 6,
    "multiProcessorCount": 4,
    "totalGlobalMem": 16 << 30,
    "memoryBusWidth": 256,
    "l2CacheSize": 1 << 16,
}
KILOHERTZ, NOT_READY = 1_500_000, 600
_numbers = count(16)


class Current(threading.local):
    def __init__(self):
        # For each device: the current stream, and those that `with` has entered.
        self.device, self.streams, self.entered = 0, {}, {}


class Driver:
    """`backwards` runs the last block and the last thread first. `failure` is raised by every call while it is set.

    `log` names each launch and each copy. The clock leaves out the emulator's own time.
    """

    def __init__(self):
        self.memory, self.current, self.queues, self.events = Blocks(), Current(), {}, {}
        self.backwards, self.failure, self.started_in, self.log, self.lag = False, None, None, [], 0.0
        # The addresses of pinned host memory, and the text that each cubin was compiled from.
        self.pinned, self.texts = [], {}

    def enter(self):
        if self.failure:
            raise self.failure
        if self.started_in not in (None, os.getpid()):
            raise RuntimeError("cudaErrorInitializationError: initialization error")
        self.started_in = os.getpid()

    def now(self):
        return time.perf_counter() - self.lag

    def queue(self, address=None):
        """Each device has a default stream, at address 0."""
        self.enter()
        address = get_current_stream().ptr if address is None else address
        queue = self.queues.setdefault(address or (0, self.current.device), Queue(self.current.device))
        if queue.device != self.current.device:
            raise Misuse(f"a stream of GPU {queue.device} is used on GPU {self.current.device}")
        return queue

    def submit(self, name, queue, uses, work):
        """`uses` are (address, whether it is written, bytes)."""
        if queue.graph is not None:
            return queue.graph.append((name, uses, work))
        for address, writes, size in uses:
            self.memory.use(address, queue, writes, size)
        self.log.append(name)
        queued_at, start = self.now(), time.perf_counter()
        seconds = work() or time.perf_counter() - start
        self.lag += time.perf_counter() - start
        queue.queued, queue.time = queue.queued + 1, max(queue.time, queued_at) + seconds

    def wait(self, queue, position, until):
        self.refuse_capture("waiting")
        queue.finished, self.lag = max(queue.finished, position), self.lag - max(until - self.now(), 0)
        while queue.uploads and queue.uploads[0][0] <= position:
            _, address, meant = queue.uploads.pop(0)
            if ctypes.string_at(address, len(meant)) != meant:
                raise Misuse("pinned memory was changed before the GPU had read it")

    def synchronize(self, device=None):
        for queue in list(self.queues.values()):
            if device in (None, queue.device):
                self.wait(queue, queue.queued, queue.time)

    def refuse_capture(self, what):
        if any(queue.graph is not None for queue in self.queues.values()):
            raise Misuse(f"{what} is not permitted while a stream is being captured")

    def allocate(self, size, pool, stream=None):
        if size > self.memory.free_bytes:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        return self.memory.allocate(size, self.current.device, pool, self.queue(stream))


DRIVER = Driver()


class Runtime:
    def getDevice():
        DRIVER.enter()
        return DRIVER.current.device

    def getDeviceProperties(device):
        DRIVER.enter()
        return PROPERTIES | {"multiProcessorCount": 4 + device}

    def memcpyAsync(dst, src, size, kind, stream):
        names = {1: "upload", 2: "download", 3: "copy"}
        uses = [(dst, True, size)] * (kind != 2) + [(src, False, size)] * (kind != 1)
        if kind != 3:
            DRIVER.refuse_capture("a copy with pageable memory")
        DRIVER.submit(names[kind], DRIVER.queue(stream), uses, lambda: ctypes.memmove(dst, src, size) and None)
        if kind == 1 and any(src in span for span in DRIVER.pinned):
            queue = DRIVER.queue(stream)
            queue.uploads.append((queue.queued, src, ctypes.string_at(src, size)))

    def memsetAsync(ptr, value, size, stream):
        DRIVER.submit(
            "fill", DRIVER.queue(stream), [(ptr, True, size)], lambda: ctypes.memset(ptr, value, size) and None
        )

    def streamSynchronize(stream):
        DRIVER.wait(queue := DRIVER.queue(stream), queue.queued, queue.time)

    def streamIsCapturing(stream):
        return DRIVER.queue(stream).graph is not None

    def eventCreate():
        DRIVER.events[event := next(_numbers)] = None
        return event

    def eventDestroy(event):
        del DRIVER.events[event]

    def eventRecord(event, stream):
        queue = DRIVER.queue(stream)
        DRIVER.events[event] = queue, queue.queued, max(queue.time, DRIVER.now())

    def eventQuery(event):
        return 0 if DRIVER.events[event][2] <= DRIVER.now() else NOT_READY

    def eventSynchronize(event):
        DRIVER.wait(*DRIVER.events[event])

    def eventElapsedTime(start, end):
        queue, position, until = DRIVER.events[end]
        if queue.finished < position:
            raise Misuse("an event is read before it is done")
        return 1000 * (until - DRIVER.events[start][2])


class Device:
    def __init__(self, device=None):
        DRIVER.enter()
        self.id, self.attributes = device, {"ClockRate": KILOHERTZ, "MemoryClockRate": 5_000_000}

    def __enter__(self):
        self._before, DRIVER.current.device = DRIVER.current.device, self.id

    def __exit__(self, *_):
        DRIVER.current.device = self._before

    def synchronize(self):
        DRIVER.synchronize(self.id)


class Stream:
    """No stream waits for the default one, as if all were non-blocking."""

    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_numbers)
        if not null:
            DRIVER.queue(self.ptr)

    @classmethod
    def from_external(cls, obj):
        stream = cls(null=True)
        version, stream.ptr = obj.__cuda_stream__()
        assert version == 0
        return stream

    def use(self):
        DRIVER.current.streams[DRIVER.current.device] = self
        return self

    def __enter__(self):
        DRIVER.current.entered.setdefault(DRIVER.current.device, []).append(self)
        return self.use()

    def __exit__(self, *_):
        """As in CuPy, the last stream that was entered becomes current, and one that was set by `use` is forgotten."""
        entered = DRIVER.current.entered[DRIVER.current.device]
        assert entered.pop() is self
        (entered[-1] if entered else Stream(null=True)).use()

    def synchronize(self):
        Runtime.streamSynchronize(self.ptr)

    def begin_capture(self, mode=None):
        assert self.ptr, "the default stream cannot be captured"
        DRIVER.queue(self.ptr).graph = []

    def end_capture(self):
        queue = DRIVER.queue(self.ptr)
        graph, queue.graph = Graph(queue.graph), None
        return graph


class Graph:
    def __init__(self, commands):
        self._commands = commands

    def launch(self, stream=None):
        for name, uses, work in self._commands:
            DRIVER.submit(name, DRIVER.queue(stream and stream.ptr), uses, work)


def get_current_stream(device_id=-1):
    return DRIVER.current.streams.get(DRIVER.current.device if device_id < 0 else device_id) or Stream(null=True)


class Allocation(cupy.cuda.BaseMemory):
    """Like CuPy's own, it has no `_owner`, and its address is null if it has no bytes."""

    def __init__(self, size, pool):
        self._bytes = DRIVER.allocate(size, pool)
        self.ptr, self.size, self.device_id = self._bytes.ctypes.data if size else 0, size, DRIVER.current.device


def Memory(size):
    DRIVER.refuse_capture("cudaMalloc")
    return Allocation(size, None)


def pooled(size):
    return cupy.cuda.MemoryPointer(Allocation(size, "cupy"), 0)


def alloc_pinned_memory(size):
    memory = np.zeros(size, np.uint8)
    DRIVER.pinned.append(range(memory.ctypes.data, memory.ctypes.data + size))
    return memory


class RawModule:
    """A cubin cannot run here, so the text that it was compiled from runs in its place."""

    def __init__(self, *, code=None, path=None, options=()):
        assert {type(code), type(path)} == {str, type(None)} and type(options) is tuple
        self._code, self._path = code, path

    def get_function(self, name):
        DRIVER.enter()
        DRIVER.refuse_capture("loading a module")
        if self._code:
            return RawKernel(self._code, name)
        binary = Path(self._path).read_bytes()
        assert f".text.{name}\0".encode() in binary, "CUDA_ERROR_NOT_FOUND"
        return RawKernel(DRIVER.texts[binary], name)


class RawKernel:
    def __init__(self, code, name):
        self._name, self._kernel = name, name != "delay" and _kernel(code, name)

    def __call__(self, grid, block, args, **kwargs):
        assert type(grid) is type(block) is tuple and set(kwargs) <= {"shared_mem", "stream"}
        queue, values = DRIVER.queue(kwargs["stream"].ptr if kwargs.get("stream") else None), [*map(_passed, args)]
        if not self._kernel:
            return DRIVER.submit("delay", queue, [], lambda: values[0].item() / KILOHERTZ / 1000)
        sizes, kinds = zip(*self._kernel.parameters, strict=True)
        assert sizes == tuple(value.nbytes for value in values), f"{self._name} was passed arguments of other sizes"
        pointers = [(value.item(), kind) for value, kind in zip(values, kinds, strict=True) if kind != "value"]
        uses = [(address, kind == "writes", 1) for address, kind in pointers if address]
        DRIVER.submit(self._name, queue, uses, lambda: self._kernel.run(*grid, *block, values, DRIVER.backwards))


_kernel = cache(kernels.Kernel)


def _passed(argument):
    """As CuPy converts it, and as the driver copies it."""
    if isinstance(argument, cupy.ndarray | None):
        return np.array(0 if argument is None else argument.data.ptr)
    assert isinstance(argument, int | np.generic) or (type(argument) is np.ndarray and argument.size == 1)
    return np.array(argument)


def get_cublas_handle():
    return ~DRIVER.current.device


def gemmStridedBatchedEx(
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    Atype,
    lda,
    strideA,
    B,
    Btype,
    ldb,
    strideB,
    beta,
    C,
    Ctype,
    ldc,
    strideC,
    batchCount,
    computeType,
    algo,
):
    assert handle == get_cublas_handle()
    if DRIVER.queue().graph is not None:
        raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
    a = kernels.matrices(A, Atype, lda, strideA, batchCount, m, k, transa)
    b = kernels.matrices(B, Btype, ldb, strideB, batchCount, k, n, transb)
    c = kernels.matrices(C, Ctype, ldc, strideC, batchCount, m, n)
    alpha, beta = (kernels.number_at(address, computeType) for address in (alpha, beta))
    uses = [(A, False, 1), (B, False, 1), (C, True, 1)]
    DRIVER.submit("cublas", DRIVER.queue(), uses, lambda: kernels.multiply(alpha, a, b, beta, c))


cublas = SimpleNamespace(gemmStridedBatchedEx=gemmStridedBatchedEx)


def replacements():
    """(holder, name, stand-in) for all that is replaced, but for `cublas`."""
    yield from ((cupy.cuda.runtime, name, value) for name, value in vars(Runtime).items() if name[0] != "_")
    for each in (Device, Stream, Memory, get_current_stream, alloc_pinned_memory):
        yield cupy.cuda, each.__name__, each
    yield cupy, "RawModule", RawModule
    yield cupy, "RawKernel", RawKernel
    yield cupy.cuda.device, "get_cublas_handle", get_cublas_handle


def _noting_text(compiler, text, *arguments, compile_text=RuntimeCompiler.compile, **keywords):
    compiled = compile_text(compiler, text, *arguments, **keywords)
    # What comes before the user's own text imposes a launch bound, which g++ does not know.
    DRIVER.texts[compiled.binary] = text.rpartition("#line 1\n")[2]
    return compiled


@contextlib.contextmanager
def installed(monkeypatch):
    monkeypatch.setattr(RuntimeCompiler, "compile", _noting_text)
    for replacement in replacements():
        monkeypatch.setattr(*replacement)
    # Even to look up CuPy's own module would load NVIDIA's library, which need not be installed.
    monkeypatch.setitem(vars(libs), "cublas", cublas)
    # CuPy's own kernels cannot run here, so it is no peer.
    monkeypatch.setattr(cupy, "fuse", lambda function: None)
    vars(DRIVER).update(backwards=False, failure=None, log=[], pinned=[], texts={}, current=Current())
    vars(DRIVER.memory).update(misuses=[], freed={}, reuses=True, free_bytes=1 << 32, at_end=True)
    before = cupy.cuda.get_allocator()
    cupy.cuda.set_allocator(pooled)
    try:
        yield DRIVER
    finally:
        cupy.cuda.set_allocator(before)
        DRIVER.synchronize()
    assert DRIVER.memory.misuses == []
