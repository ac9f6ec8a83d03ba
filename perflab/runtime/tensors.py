"""What the call path must know of torch, which it never imports itself."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cuda import arrays, device
from perflab.core.arguments import items_of
from perflab.core.errors import InputError

# Not np.sctypeDict, to which other libraries add bfloat16.
_NUMPY_TYPES = frozenset(np.dtype(code).name for code in np.typecodes["All"])
# Until this module is loaded nothing watches a NumPy array, so a quick call need ask no further.
DYNAMO = "torch._dynamo"


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_plain_tensor(value: Any) -> bool:
    """Not of a subclass that may have rules of its own."""
    return is_tensor(value) and type(value) in (sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter)


def has_tangent(tensor: Any) -> bool:
    """Whether forward mode is taking a derivative with respect to it."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_watched(*values: Any) -> bool:
    """Whether torch is compiling, tracing or transforming an array here, and would not see work done on its memory."""
    torch, has_tensor = sys.modules.get("torch"), False
    if torch is None:
        return False
    for value in values:
        if isinstance(value, torch.Tensor):
            if not has_tensor and (
                torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() > 0
            ):
                return True
            has_tensor, is_plain = True, type(value) is torch.Tensor or type(value) is torch.nn.Parameter
            if not is_plain or value.is_meta or torch._C._functorch.is_functorch_wrapped_tensor(value):
                return True
            if has_tangent(value):
                return True
    return not has_tensor and DYNAMO in sys.modules and torch.compiler.is_dynamo_compiling()


def check_not_transformed(name: str, tensor: Any) -> None:
    if sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor) or has_tangent(tensor):
        raise InputError(f"{name} is under torch.func or forward mode, and NumPy would cut its derivative or its batch")


def tensor_view(name: str, tensor: Any) -> Any:
    """A NumPy or CuPy array on the same memory."""
    if sys.modules["torch"].jit.is_tracing():
        raise InputError(f"{name} is being traced by torch, which would keep this call's result as a constant")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is on device {tensor.device}, and perflab runs on the CPU and on CUDA")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in _NUMPY_TYPES and not (dtype == "bfloat16" and tensor.is_cuda):
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy lacks")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InputError(
            f"{name} requires gradients, which this call would cut. Pass it with .detach(), call under "
            "torch.no_grad(), or use perflab.torch.interpolate, which is differentiable"
        )
    check_not_transformed(name, tensor)
    tensor = tensor.detach().resolve_neg().resolve_conj()
    if not tensor.is_cuda:
        return np.from_dlpack(tensor)
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  (it gives NumPy the name)
    strides = tuple(step * tensor.element_size() for step in tensor.stride())
    return sys.modules["cupy"].ndarray(tuple(tensor.shape), dtype, _pointer_into(tensor), strides)


def like(value: Any, result: Any) -> Any:
    """`result` as a tensor, if `value` is one."""
    if not is_tensor(value):
        return result
    return sys.modules["torch"].from_numpy(result) if isinstance(result, np.ndarray) else cuda_tensor(result)


def cuda_tensor(array: Any) -> Any:
    """A CuPy array as a tensor in torch's own memory, since `record_stream` and graphs look after no other."""
    if not is_tensor(getattr(array.data.mem, "_owner", None)) or min(array.strides, default=0) < 0:
        array = _copied_for_torch(array)
    torch, owner = sys.modules["torch"], array.data.mem._owner
    storage, steps = owner.untyped_storage(), [stride // array.itemsize for stride in array.strides]
    offset = (array.data.ptr - storage.data_ptr()) // array.itemsize if array.size else 0
    return owner.new_empty(0, dtype=getattr(torch, array.dtype.name)).set_(storage, offset, array.shape, steps)


def _copied_for_torch(array: Any) -> Any:
    """The array is ready on CuPy's current stream. If that is not torch's, the host waits before and after the copy."""
    gpu = device.numbered(array.data.device_id)
    with gpu.selected():
        if is_apart := gpu.stream().ptr != stream_of_torch(gpu)().ptr:
            gpu.synchronize()
    with as_torch_does(gpu):
        copy = arrays.duplicate(array)
        if is_apart:
            gpu.synchronize()
    return copy


def as_torch_does(gpu: device.Device) -> AbstractContextManager[None]:
    """CuPy's work goes to this GPU, on torch's current stream and in torch's memory."""
    place = sys.modules["torch"].device("cuda", gpu.number)
    return gpu.selected(stream_of_torch(gpu)().ptr, partial(_memory_of_torch, place))


def torch_allocator(place: Any, shape: Sequence[int], steps: Sequence[int], dtype: Any) -> Callable[[], Any]:
    return partial(sys.modules["torch"].empty_strided, tuple(shape), steps, dtype=dtype, device=place)


def _memory_of_torch(place: Any, size: int) -> Any:
    """An allocator for CuPy."""
    return _pointer_into(torch_allocator(place, (size,), (1,), sys.modules["torch"].uint8)())


def stream_of_torch(gpu: device.Device) -> Callable[[], Any]:
    """Gives torch's current stream as CuPy's. This is the call that torch's own compiled kernels make."""
    address_on, number = sys.modules["torch"]._C._cuda_getCurrentRawStream, gpu.number
    return lambda: gpu.stream_at(address_on(number))


def _pointer_into(tensor: Any) -> Any:
    cuda, storage = sys.modules["cupy"].cuda, tensor.untyped_storage()
    memory = cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, tensor.get_device())
    return cuda.MemoryPointer(memory, tensor.storage_offset() * tensor.element_size() if tensor.numel() else 0)


def mark_written(out: Any) -> None:
    """Autograd must learn that a tensor which it may have saved has changed."""
    for tensor in filter(is_tensor, items_of(out)):
        sys.modules["torch"].autograd.graph.increment_version(tensor)
