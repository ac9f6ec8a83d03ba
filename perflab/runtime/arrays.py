"""The one gate for arrays, on the host or on a GPU: their kind on the way in, and `out=` on the way out."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from perflab.backends.cpu.memory import check_fits
from perflab.backends.cuda import arrays, device
from perflab.backends.cuda.arrays import is_device_array
from perflab.core.arguments import items_of
from perflab.core.errors import InputError
from perflab.core.problem import Spec
from perflab.runtime.tensors import as_torch_does, is_tensor, tensor_view


def is_on_gpu(value: Any) -> bool:
    return is_device_array(value) or (is_tensor(value) and value.is_cuda)


def gpu_of(value: Any) -> device.Device:
    return device.numbered(value.get_device() if is_tensor(value) else value.data.device_id)


def beside(value: Any) -> contextlib.AbstractContextManager[None]:
    """Work goes to the GPU that holds `value`, if one does, with the stream and the memory of its library."""
    if not is_on_gpu(value):
        return contextlib.nullcontext()
    return as_torch_does(gpu_of(value)) if is_tensor(value) else gpu_of(value).selected()


def view_of(name: str, value: Any, on_gpu: bool) -> Any:
    """A plain NumPy or CuPy view. Nothing is copied."""
    kind = type(value)
    if kind is np.ndarray and not on_gpu:
        return value
    if is_on_gpu(value) != on_gpu:
        if on_gpu:
            raise TypeError(f"{name} must be on the GPU, as the input is; got {kind.__name__}")
        raise TypeError(f"{name} is a CuPy array or a CUDA tensor, and the input is on the host; put both in one place")
    array = tensor_view(name, value) if is_tensor(value) else value
    if on_gpu:
        if array.data.device_id != device.current().number:
            raise InputError(f"{name} is on GPU {array.data.device_id}, and the input on GPU {device.current().number}")
        if any(step % array.itemsize for step in (array.data.ptr, *array.strides)):
            raise InputError(f"{name} is not aligned to its elements, which a GPU cannot read: strides {array.strides}")
        return array
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(...)")
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, a CuPy array or a torch tensor, got {kind.__name__}")
    return np.asarray(array)


def on_host(name: str, value: Any) -> np.ndarray:
    """A view, or a copy if `value` is on a GPU."""
    with beside(value):
        array = view_of(name, value, is_on_gpu(value))
        return arrays.download(array) if is_device_array(array) else array


def is_addressable(array: Any) -> bool:
    """Only foreign byte order, or strides that fall between elements, keep a kernel from an array."""
    return array.dtype.isnative and not any(step % array.itemsize for step in array.strides)


def readable(array: Any, device: str) -> Any:
    """As a kernel on `device` can take it. GPU kernels fetch host arrays themselves."""
    if is_device_array(array):
        return arrays.download(array) if device == "cpu" else array
    if array is None or is_addressable(array):
        return array
    check_fits("a native copy of an argument", array.shape, array.dtype)
    return array.astype(array.dtype.newbyteorder("="))


def views_of_out(out: Any, results: Sequence[Spec], on_gpu: bool, casts: bool) -> list[Any]:
    """One for each result. If it `casts`, the rules are those of NumPy's ufuncs."""
    outs = items_of(out) if casts else [out]
    if len(outs) != len(results):
        raise InputError(f"out has {len(outs)} array(s), but the function returns {len(results)}")
    views = [view_of("out", each, on_gpu) for each in outs]
    for array, (shape, _, dtype) in zip(views, results, strict=True):
        if array.shape != shape:
            raise InputError(f"out has shape {array.shape}, but the result has shape {shape}")
        if not (on_gpu or array.flags.writeable):
            raise InputError("out is read-only")
        if any(step == 0 and length > 1 for length, step in zip(shape, array.strides, strict=True)) and array.size:
            raise InputError(f"out is a broadcast view, with strides {array.strides}: its elements share memory")
        if not np.can_cast(dtype, array.dtype, "same_kind" if casts else "equiv"):
            raise TypeError(f"out has dtype {array.dtype}, which cannot hold a result of dtype {dtype}")
    return views


def may_overlap(a: Any, b: Any) -> bool:
    if is_device_array(a) and is_device_array(b):
        return arrays.may_overlap(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)


def writes_safely(out: Any, others: Sequence[Any], elementwise: bool) -> bool:
    """An `elementwise` kernel reads each element before it writes it, so it may write exactly over an input."""

    def place(array: Any) -> tuple[object, ...]:
        address = array.data.ptr if is_device_array(array) else array.ctypes.data
        return address, array.shape, array.strides, array.itemsize

    shared = [array for array in others if may_overlap(out, array)]
    return is_addressable(out) and all(elementwise and place(array) == place(out) for array in shared)
