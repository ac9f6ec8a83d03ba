"""Other libraries, set up as ours is. Each joins a benchmark only if it is installed."""

import importlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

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
    if on_gpu:
        # cuDNN may try its algorithms, but not TF32, which is not float32.
        cleanup.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(get_num_threads())
    return {"torch": Peer(make_call(torch, *map(torch.from_dlpack, inputs)), "torch")}
