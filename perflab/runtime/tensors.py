"""What the call path must know of torch, which it never imports itself."""

import sys
from typing import Any

import numpy as np

from perflab.core.arguments import items_of
from perflab.core.errors import InputError

# Not np.sctypeDict, to which other libraries add bfloat16.
_NUMPY_TYPES = frozenset(np.dtype(code).name for code in np.typecodes["All"])
# Until this module is loaded nothing watches a NumPy array, so a quick call need ask no further.
DYNAMO = "torch._dynamo"


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_watched(value: Any) -> bool:
    """Whether torch is compiling, tracing or transforming this array, and would not see work done on its memory."""
    if not is_tensor(value):
        return DYNAMO in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
    torch = sys.modules["torch"]
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(value) not in (torch.Tensor, torch.nn.Parameter)
        or value.is_meta
        or torch._C._functorch.is_functorch_wrapped_tensor(value)
        or torch._C._len_torch_dispatch_stack() > 0
    )


def tensor_view(name: str, tensor: Any) -> Any:
    """A NumPy or CuPy array on the same memory."""
    if sys.modules["torch"].jit.is_tracing():
        raise InputError(f"{name} is being traced by torch, which would keep this call's result as a constant")
    if tensor.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is on device {tensor.device}, and perflab runs on the CPU and on CUDA")
    if str(tensor.dtype).removeprefix("torch.") not in _NUMPY_TYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, which NumPy lacks")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise InputError(
            f"{name} requires gradients, which this call would cut. Pass it with .detach(), call under "
            "torch.no_grad(), or use perflab.torch.upsample_trilinear, which is differentiable"
        )
    return (sys.modules["cupy"] if tensor.is_cuda else np).from_dlpack(tensor.detach().resolve_neg())


def like(value: Any, result: Any) -> Any:
    """`result` as a tensor, if `value` is one."""
    if not is_tensor(value):
        return result
    torch = sys.modules["torch"]
    return torch.from_numpy(result) if isinstance(result, np.ndarray) else torch.from_dlpack(result)


def mark_written(out: Any) -> None:
    """Autograd must learn that a tensor which it may have saved has changed."""
    for tensor in filter(is_tensor, items_of(out)):
        sys.modules["torch"].autograd.graph.increment_version(tensor)
