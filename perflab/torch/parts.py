"""What stands in for one module's `forward`: a pass for each kind of call, or else the module's own code.

Its own code calls its children, which have parts too. So a module that cannot be captured whole still has its
children run by perflab.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from perflab.backends.cpu.chain import Team
from perflab.backends.cpu.compiler import CompileLog
from perflab.measure.progress import progress_bar
from perflab.network.folding import folded
from perflab.network.nodes import Network
from perflab.network.runner import Library, Pass
from perflab.runtime.call import Constants
from perflab.runtime.state import State
from perflab.runtime.tensors import is_watched
from perflab.torch.capture import EXPORTING, Form, Refused, capture
from perflab.torch.snapshots import state_of

# Each holds its buffers. The one that was planned first goes first.
MAX_PASSES = 32


class Captured(NamedTuple):
    """`planned` holds for as long as `cache`, which the thread count and the calibration replace."""

    network: Network
    results: Form
    planned: Pass
    cache: object


class Part:
    """A part that is `nested` runs among the code of its parents, which may change its module between calls."""

    def __init__(
        self, module: Any, path: str, nested: bool, store: MutableMapping[bytes, Constants], progress: bool
    ) -> None:
        self.module, self.path, self.forward = module, path, module.forward
        self._store, self._progress = store, progress
        self.title = f"{path} ({type(module).__name__})" if path else type(module).__name__
        self._state = state_of(module) if nested else None
        self._passes: dict[Hashable, Captured | str] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found, tensors = self.find(args, kwargs)
        return self.forward(*args, **kwargs) if isinstance(found, str) else self.run(found, tensors)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module runs its own code."""
        return copy.deepcopy(self.forward, memo)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Captured | str, Sequence[Any]]:
        """The pass for this call, or the reason that there is none; and the call's tensors."""
        form, tensors = None, args
        if kwargs or not all(type(value) is torch.Tensor for value in args):
            form, tensors = Form.split((args, kwargs))  # type: ignore[assignment]
            if stranger := form.stranger():
                return f"an argument is a {stranger}", tensors
        if reason := _obstacle(tensors):
            return reason, tensors
        if self._state is not None and self._state != state_of(self.module):
            return "its attributes have changed since it was optimized", tensors
        key = (form and (repr(form.leaves), tuple(form.places), str(form.structure))), *map(_kind_of, tensors)
        found = self._passes.get(key)
        if found is None or (isinstance(found, Captured) and found.cache is not State.cache):
            with EXPORTING:
                found = self._plan(key, form or Form.split((args, kwargs))[0], tensors)
        return found, tensors

    def run(self, found: Captured, tensors: Sequence[Any]) -> Any:
        if not found.planned.is_built:
            self.build(found.planned)
        return found.results.filled(found.planned.run(tensors))

    def build(self, planned: Pass) -> None:
        """Progress shows only once something has had to be compiled."""
        compiled, done, bars = CompileLog.routines, [0], list[Callable[[], None]]()

        def advance() -> None:
            if not bars and CompileLog.routines > compiled:
                left = len(planned.nodes) - done[0]
                bars.append(stack.enter_context(progress_bar(f"Compiling {self.title}", left, self._progress)))
            done[0] += 1
            for bar in bars:
                bar()

        with contextlib.ExitStack() as stack:
            planned.build(advance)

    def _plan(self, key: Hashable, form: Form, tensors: Sequence[Any]) -> Captured | str:
        found, cache = self._passes.get(key), State.cache
        if isinstance(found, str) or (found and found.cache is cache):
            return found
        try:
            network, results = found[:2] if found else capture(self.module, self.path, form, tensors)
            network = network if found else folded(network)
            library = Library(_to_array, torch.from_numpy, _team(), surrounded=self._state is not None)
            found = Captured(network, results, Pass(network, library, self._store), cache)
        except Refused as reason:
            found = str(reason)
        if len(self._passes) >= MAX_PASSES:
            del self._passes[next(iter(self._passes))]
        self._passes[key] = found
        return found


def _kind_of(tensor: Any) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype


def _obstacle(tensors: Sequence[Any]) -> str | None:
    """What keeps this call in torch, whatever the module."""
    if torch.compiler.is_dynamo_compiling():
        return "torch is compiling this call"
    if any(map(is_watched, tensors)):
        # Another thread's export looks the same, until it is over.
        with EXPORTING:
            if any(map(is_watched, tensors)):
                return "torch is tracing or transforming this call"
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return "an argument is not a dense tensor on the CPU"
        if tensor.is_neg() or tensor.is_conj():
            return "an argument is a negated or conjugated view"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "an argument requires gradients"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    hooks = torch.nn.modules.module
    return "a hook is set on all modules" if hooks._global_forward_hooks or hooks._global_forward_pre_hooks else None


def _to_array(tensor: Any) -> Any:
    return tensor.numpy(force=True)


@cache
def _team() -> Team | None:
    """torch's OpenMP threads, if it was built with any."""
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    thread_number = ctypes.cast(library.omp_get_thread_num, ctypes.c_void_p).value or 0
    return Team(library.GOMP_parallel, thread_number, torch.get_num_threads)
