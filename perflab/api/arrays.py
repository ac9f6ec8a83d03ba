"""The one gate for arrays: kind, type, byte order and strides on the way in, and `out=` on the way out."""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from perflab.backends.cpu.memory import check_fits
from perflab.backends.cuda.arrays import is_device_array
from perflab.core.errors import InputError
from perflab.core.layout import FLOAT_TYPES, Shape

# Shape, strides in bytes, and type: all that a bound call depends on.
Spec = tuple[Shape, Shape, np.dtype]
Frozen = tuple[tuple[Any, ...], str]
_NATIVE_FLOATS = frozenset(map(np.dtype, FLOAT_TYPES))
# Not np.sctypeDict, to which other libraries add bfloat16.
_NUMPY_TYPES = frozenset(np.dtype(code).name for code in np.typecodes["All"])


def tensor_view(name: str, tensor: Any) -> np.ndarray:
    if tensor.device.type != "cpu":
        raise InputError(f"{name} is on device {tensor.device}, and this call needs it on the CPU")
    check_tensor(name, tensor)
    return np.from_dlpack(tensor.detach().resolve_neg())


def check_tensor(name: str, tensor: Any) -> None:
    if str(tensor.dtype).removeprefix("torch.") not in _NUMPY_TYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy lacks")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InputError(
            f"{name} requires gradients, which this call would cut. Pass it with .detach(), call under "
            "torch.no_grad(), or use perflab.torch.upsample_trilinear, which is differentiable"
        )


def kind_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")


def _any_view(name: str, value: Any) -> np.ndarray:
    if is_tensor(value):
        return tensor_view(name, value)
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(...)")
    if is_device_array(value):
        raise TypeError(f"{name} is a CuPy array, and the input is on the host; put both in one place")
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, a CuPy array or a torch tensor, got {kind_of(value)}")
    return np.asarray(value)


def view_of(name: str, value: Any) -> np.ndarray:
    """A plain NumPy view of a float array or CPU tensor. Nothing is copied."""
    array = _any_view(name, value)
    check_float(name, array)
    return array


def check_float(name: str, array: Any) -> None:
    if array.dtype.name not in FLOAT_TYPES:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be one of {', '.join(FLOAT_TYPES)}")


def readable(name: str, value: Any) -> np.ndarray:
    """A float array that kernels can read."""
    if type(value) is np.ndarray and value.dtype in _NATIVE_FLOATS and value.flags.aligned:
        return value
    return native(name, view_of(name, value))


def native(name: str, array: np.ndarray) -> np.ndarray:
    """Only foreign byte order, or strides that fall between elements, force a copy."""
    if _addressable(array):
        return array
    check_fits(f"a native copy of {name}", array.shape, array.dtype)
    return array.astype(array.dtype.newbyteorder("="))


def _addressable(array: np.ndarray) -> bool:
    return array.dtype.isnative and not any(step % array.itemsize for step in array.strides)


def strides_of(array: np.ndarray | None) -> Shape | None:
    return None if array is None else array.strides


def element_strides(strides: Shape, dtype: np.dtype) -> Shape:
    return tuple(step // dtype.itemsize for step in strides)


def check_same_type(name: str, dtype: np.dtype, other_name: str, other: np.dtype) -> None:
    if dtype.name != other.name:
        raise TypeError(f"{name} has dtype {dtype} but {other_name} has {other}; convert one of them")


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_watched(value: Any) -> bool:
    """Whether torch is compiling, tracing or transforming this tensor, and would not see work done on its memory."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(value) not in (torch.Tensor, torch.nn.Parameter)
        or value.is_meta
        or torch._C._functorch.is_functorch_wrapped_tensor(value)
        or torch._C._len_torch_dispatch_stack() > 0
    )


def like(value: Any, result: np.ndarray) -> Any:
    """`result` as the kind of array that `value` is."""
    return result if isinstance(value, np.ndarray) else sys.modules["torch"].from_numpy(result)


def checked_out(out: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    array = view_of_out(out, shape)
    check_same_type("out", array.dtype, "the result", dtype)
    return array


def view_of_out(out: Any, shape: Shape) -> np.ndarray:
    array = _any_view("out", out)
    if not array.flags.writeable and array.shape == shape:
        raise InputError("out is read-only")
    check_out_shape(array, shape)
    return array


def check_out_shape(array: Any, shape: Shape) -> None:
    if array.shape != shape:
        raise InputError(f"out has shape {array.shape}, but the result has shape {shape}")
    if any(step == 0 and length > 1 for length, step in zip(shape, array.strides, strict=True)) and array.size:
        raise InputError(f"out is a broadcast view, with strides {array.strides}: its elements share memory")


def writes_safely(out: np.ndarray, inputs: Sequence[np.ndarray], elementwise: bool = False) -> bool:
    """An `elementwise` kernel reads each element before it writes it, so it may write exactly over an input."""

    def place(array: np.ndarray) -> tuple[object, ...]:
        return array.ctypes.data, array.shape, array.strides, array.itemsize

    shared = [array for array in inputs if np.may_share_memory(out, array)]
    return _addressable(out) and all(elementwise and place(array) == place(out) for array in shared)


def fill(out: np.ndarray, inputs: tuple[np.ndarray, ...], compute: Callable[[np.ndarray | None], np.ndarray]) -> None:
    """Have `compute` write straight into `out` where that is safe, and into a new array where it is not."""
    if writes_safely(out, inputs):
        compute(out)
    else:
        out[...] = compute(None)


def frozen(*options: Any) -> Frozen:
    """Options as a cache key. Their spelling is part of it, or 2.0 and True would pass where 2 and 1 have."""
    for option in options:
        if type(option) is not int:
            break
    else:
        return options, ""
    try:
        hash(options)
    except TypeError:
        options = _hashable(options)
    return options, repr(options)


def _hashable(option: Any) -> Any:
    if isinstance(option, np.ndarray):
        option = option.tolist()
    if isinstance(option, list | tuple):
        return tuple(map(_hashable, option))
    return option if isinstance(option, Hashable) else repr(option)
