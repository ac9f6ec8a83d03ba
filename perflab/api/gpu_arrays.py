"""The gate for arrays on a GPU. CUDA tensors are seen as CuPy arrays, with no copy."""

import contextlib
import sys
from typing import Any

from perflab.api.arrays import check_float, check_out_shape, check_tensor, is_tensor, kind_of
from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.device import DeviceArray
from perflab.core.errors import InputError
from perflab.core.layout import Shape


def is_on_gpu(value: Any) -> bool:
    return arrays.is_device_array(value) or (is_tensor(value) and value.device.type == "cuda")


def beside(value: Any) -> contextlib.AbstractContextManager[None]:
    """Work goes to the GPU that holds `value`, on the current stream of the library that it comes from."""
    if not is_tensor(value):
        return device.numbered(value.data.device_id).selected()
    return device.numbered(value.device.index).selected(
        sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
    )


def any_gpu_view(name: str, value: Any) -> DeviceArray:
    if not is_on_gpu(value):
        raise TypeError(f"{name} must be on the GPU, as the input is; got {kind_of(value)}")
    if is_tensor(value):
        check_tensor(name, value)
        value = sys.modules["cupy"].from_dlpack(value.detach().resolve_neg())
    if value.data.device_id != device.current().number:
        raise InputError(f"{name} is on GPU {value.data.device_id}, and the input on GPU {device.current().number}")
    if any(step % value.itemsize for step in (value.data.ptr, *value.strides)):
        raise InputError(f"{name} is not aligned to its elements, which a GPU cannot read: strides {value.strides}")
    return value


def gpu_view(name: str, value: Any) -> DeviceArray:
    array = any_gpu_view(name, value)
    check_float(name, array)
    return array


def on_host(name: str, value: Any) -> Any:
    """A copy if `value` is on a GPU, and otherwise `value` itself."""
    if not is_on_gpu(value):
        return value
    with beside(value):
        return arrays.download(any_gpu_view(name, value))


def like(value: Any, result: DeviceArray) -> Any:
    return sys.modules["torch"].from_dlpack(result) if is_tensor(value) else result


def gpu_view_of_out(out: Any, shape: Shape) -> DeviceArray:
    array = any_gpu_view("out", out)
    check_out_shape(array, shape)
    return array
