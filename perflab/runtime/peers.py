"""Other libraries, set up as ours is. Each joins a benchmark only if it is installed."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from perflab.backends.cuda import device
from perflab.backends.cuda.arrays import is_device_array
from perflab.core.operation import Peer
from perflab.runtime.state import get_num_threads


@cache
def installed(name: str) -> Any:
    try:
        return find_spec(name) and importlib.import_module(name)
    except Exception as error:
        warnings.warn(f"{name} is installed but does not import, so it is left out: {error}", stacklevel=2)
        return None


def in_torch(inputs: Sequence[Any], cleanup: ExitStack, make_call: Callable[..., Any]) -> dict[str, Peer]:
    """`make_call(torch, *tensors)` on the same memory. Not float16 on a CPU, where torch emulates it or lacks it."""
    torch, on_gpu = installed("torch"), is_device_array(inputs[0])
    if not torch or (not torch.cuda.is_available() if on_gpu else inputs[0].dtype == np.float16):
        return {}
    _in_full_precision(torch.backends, cleanup)
    if on_gpu:
        # cuDNN may try its algorithms. The events that time a call are on CuPy's stream, so torch must work there.
        _set(torch.backends.cudnn, "enabled", True, cleanup)
        _set(torch.backends.cudnn, "benchmark", True, cleanup)
        address = device.current().stream().ptr
        stream = torch.cuda.ExternalStream(address) if address else torch.cuda.default_stream()
        cleanup.enter_context(torch.cuda.stream(stream))
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(get_num_threads())
    return {"torch": Peer(make_call(torch, *map(torch.from_dlpack, inputs)), "torch")}


def _in_full_precision(backends: Any, cleanup: ExitStack) -> None:
    """torch may have been told to round float32 to TF32 or bfloat16. From 2.9 its older switch raises after that."""
    if not hasattr(backends, "fp32_precision"):
        _set(backends.cudnn, "allow_tf32", False, cleanup)
        _set(backends.cuda.matmul, "allow_tf32", False, cleanup)
        return
    for operator in (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv):
        cleanup.callback(_restore_precision, operator, operator.fp32_precision)
        operator.fp32_precision = "ieee"


def _restore_precision(operator: Any, precision: str) -> None:
    """One that followed a wider setting must go on following it."""
    operator.fp32_precision = "none"
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


def _set(holder: Any, name: str, value: bool, cleanup: ExitStack) -> None:
    cleanup.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)
