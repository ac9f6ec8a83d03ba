"""A stand-in for torch's CUDA, over the one for CuPy's driver. A CPU tensor is a CUDA tensor if its memory is there.

Only copies and our own kernels are checked against the streams. torch's operators run on the CPU, unseen.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import cupy
import numpy as np
import torch

from tests.emulator import driver
from tests.emulator.driver import DRIVER

_device_on_cpu, _empty_on_cpu, _copy_on_cpu = torch.Tensor.device, torch.empty_strided, torch.Tensor.copy_
_dense_on_cpu, _from_dlpack_on_cpu, _numpy_on_cpu = torch.empty, torch.from_dlpack, torch.Tensor.numpy
# The address of torch's current stream on each GPU, and the memory that graphs keep.
_streams, _held_by_graphs = {}, []


def _queue(number=None):
    with driver.Device(DRIVER.current.device if number is None else number):
        return DRIVER.queue(_streams[DRIVER.current.device])


def get_device(tensor):
    block = DRIVER.memory.block_at(tensor.untyped_storage().data_ptr())
    return block.device if block else -1


def _device(tensor):
    return torch.device("cuda", number) if (number := get_device(tensor)) >= 0 else _device_on_cpu.__get__(tensor)


def _on_bytes(array, dtype, size, stride):
    return torch.empty(0, dtype=dtype).set_(torch.from_numpy(array).untyped_storage(), 0, size, stride)


def _reach(size, stride):
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def empty_strided(size, stride, *, dtype=None, device=None):
    if torch.device(device or "cpu").type != "cuda":
        return _empty_on_cpu(size, stride, dtype=dtype, device=device)
    with driver.Device(device.index):
        array = DRIVER.allocate(_reach(size, stride) * dtype.itemsize, "torch", _streams[device.index])
    if _queue(device.index).graph is not None:
        _held_by_graphs.append(array)
    return _on_bytes(array, dtype, size, stride)


def empty(*size, device=None, **options):
    if device is None or torch.device(device).type != "cuda":
        return _dense_on_cpu(*size, device=device, **options)
    like = _dense_on_cpu(*size, device="meta", **options)
    return empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def from_dlpack(array):
    if not isinstance(array, cupy.ndarray):
        return _from_dlpack_on_cpu(array)
    steps = [stride // array.itemsize for stride in array.strides]
    memory = (ctypes.c_char * (_reach(array.shape, steps) * array.itemsize)).from_address(array.data.ptr)
    memory.owner = array
    return _on_bytes(np.frombuffer(memory, np.uint8), getattr(torch, array.dtype.name), array.shape, steps)


def copy_(target, source):
    """A copy to or from the host waits for the stream."""
    on_gpu = [tensor for tensor in (target, source) if tensor.is_cuda]
    if not on_gpu:
        return _copy_on_cpu(target, source)
    queue, uses = _queue(get_device(on_gpu[0])), [(each.data_ptr(), each is target, 1) for each in on_gpu]
    DRIVER.submit("torch's copy", queue, uses, lambda: _copy_on_cpu(target, source) is None)
    if len(on_gpu) == 1:
        DRIVER.wait(queue, queue.queued, queue.time)
    return target


def cuda(tensor, device=0):
    place = torch.device("cuda", device)
    return empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=place).copy_(tensor)


def cpu(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) if tensor.is_cuda else tensor


def numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    return _numpy_on_cpu(cpu(tensor.detach()) if tensor.is_cuda else tensor, force=force)


class Stream:
    def __init__(self):
        self.cuda_stream = driver.Stream().ptr

    def query(self):
        queue = DRIVER.queue(self.cuda_stream)
        return queue.finished == queue.queued


def ExternalStream(stream_ptr):
    assert stream_ptr, "torch would make a new stream"
    return SimpleNamespace(cuda_stream=stream_ptr)


def default_stream():
    return SimpleNamespace(cuda_stream=0)


def current_stream():
    return SimpleNamespace(cuda_stream=_streams[DRIVER.current.device])


@contextlib.contextmanager
def stream(chosen):
    number = DRIVER.current.device
    before, _streams[number] = _streams[number], chosen.cuda_stream
    try:
        yield
    finally:
        _streams[number] = before


def synchronize():
    DRIVER.synchronize(DRIVER.current.device)


def is_available():
    return True


def _sleep(cycles):
    DRIVER.submit("delay", _queue(), [], lambda: cycles / driver.KILOHERTZ / 1000)


class CUDAGraph:
    def replay(self):
        self.captured.launch(SimpleNamespace(ptr=_streams[DRIVER.current.device]))


@contextlib.contextmanager
def graph(cuda_graph):
    """As in torch, the capture is on a stream of its own."""
    synchronize()
    own = driver.Stream()
    with stream(ExternalStream(own.ptr)):
        own.begin_capture()
        try:
            yield
        finally:
            cuda_graph.captured = own.end_capture()


@contextlib.contextmanager
def installed(monkeypatch):
    """Gives the address of torch's current stream on each GPU."""
    _streams.update({0: 0, 1: 0})
    for method in (get_device, copy_, cuda, cpu, numpy):
        monkeypatch.setattr(torch.Tensor, method.__name__, method)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: get_device(tensor) >= 0))
    monkeypatch.setattr(torch.Tensor, "device", property(_device))
    for function in (empty, empty_strided, from_dlpack):
        monkeypatch.setattr(torch, function.__name__, function)
    streams = Stream, ExternalStream, default_stream, current_stream, stream
    for member in (*streams, synchronize, is_available, _sleep, CUDAGraph, graph):
        monkeypatch.setattr(torch.cuda, member.__name__, member)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", _streams.__getitem__, raising=False)
    try:
        yield _streams
    finally:
        DRIVER.synchronize()
        _held_by_graphs.clear()
