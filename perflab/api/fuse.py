"""fuse: the decorator, and the path of a call through a fused function."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

import numpy as np

import perflab.ops.fusion.op  # noqa: F401
from perflab.api import fused_on_gpu
from perflab.api.arrays import is_tensor, tensor_view
from perflab.api.fused_call import FusedCall, call_through
from perflab.api.gpu_arrays import beside, is_on_gpu
from perflab.core.errors import FusionError
from perflab.fusion.executor import Executor, FusionStats
from perflab.fusion.guards import NOT_YET_READ, Reads, find_reads, is_immutable
from perflab.fusion.recorder import is_plain_array
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.trace import Refusal, Trace, trace
from perflab.fusion.tracer import Tracer
from perflab.runtime.state import State

CALLS_KEPT = 256
SWITCHED_OFF = "fusion is switched off"
_switched_off = ContextVar("fusion is off", default=os.environ.get("PERFLAB_FUSION", "").strip() == "0")


@contextlib.contextmanager
def fusion_disabled() -> Iterator[None]:
    """Within this block, on this thread, fused functions run as they are written."""
    token = _switched_off.set(True)
    try:
        yield
    finally:
        _switched_off.reset(token)


def fuse(fn: Callable[..., Any] | None = None, *, strict: bool = False) -> Any:
    """Make an elementwise NumPy function run in one pass over memory, once compiling it pays.

    The result takes the same arguments, and `out=`. What cannot be fused runs as written, with the reason in
    `.stats.fallbacks`. With `strict=True` it compiles on the first call, and raises `FusionError` instead.
    """
    if fn is None:
        return functools.partial(fuse, strict=strict)
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r}")
    return FusedFunction(fn.__wrapped__ if isinstance(fn, FusedFunction) else fn, strict)


def _key_of(value: Any) -> object:
    """By `repr`, which tells 0.0 from -0.0 and finds NaN equal to itself."""
    if type(value) is np.memmap:
        return value.shape, value.strides, value.dtype
    return type(value), repr(value) if is_immutable(value) else None


class FusedFunction:
    """What `fuse` returns. Calling it and `stats` are public; the rest serves `explain` and `Conv2d`."""

    is_fused_function = True
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.executor = Executor(strict)
        self.stats: FusionStats = self.executor.stats
        self._calls: dict[object, FusedCall] = {}
        self._shortcut: Shortcut | None = None
        self._gpu_traces: dict[object, Trace] = {}
        # Kinds of call not worth another trace: the reason they fall back, or None if they are just too small.
        self._untraced: dict[object, str | None] = {}
        self._reads = NOT_YET_READ

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        usual = out is None and not _switched_off.get() and self._reads.unchanged()
        if usual and (shortcut := self._shortcut) and not kwargs:
            if shortcut.run(args, result := shortcut.allocate()):
                self.stats.fused_calls += 1
                return result
            self._shortcut = None

        values = (*args, *kwargs.values()) if kwargs else args
        key: list[object] = [id(State.cache), *kwargs]
        for value in values:
            key += (value.shape, value.strides, value.dtype) if type(value) is np.ndarray else (_key_of(value),)
        if usual and (call := self._calls.get(tuple(key))):
            if call.direct:
                self.stats.fused_calls += 1
                self._shortcut = None if kwargs else call.shortcut
                return call.direct(values)
            if call.skipped < call.patience:
                call.skipped += 1
                self.stats.profiled_calls += 1
                return self.__wrapped__(*args, **kwargs)
        return self._decide(tuple(key), values, tuple(kwargs), out)

    def _decide(self, key: object, values: Sequence[Any], keywords: tuple[str, ...], out: Any) -> Any:
        def original() -> Any:
            return call_through(self.__wrapped__, values, keywords, out)

        if any(type(value) is Tracer for value in values):
            return original()  # inside another fused function, whose graph this joins
        if any(map(is_on_gpu, values)):
            return self._on_gpu(values, keywords, out)
        if any(map(is_tensor, values)):
            return self._on_tensors(values, keywords, out)
        call = self._traced(key, values, keywords)
        if isinstance(call, Refusal):
            # If the function itself is at fault, its own error is the one to show.
            result = original() if call.raised else None
            self.fall_back(call.reason)
            return result if call.raised else original()
        if call is None:
            self.stats.profiled_calls += 1
            return original()

        executor, (loops, run) = self.executor, call.prepared(values, out)
        if not executor.obstacle(loops):
            executor.profile(loops, max(call.saving, 0.0) * call.skipped)
            if (debt := executor.debt(loops)) > 0:
                call.wait(debt)
                self.stats.profiled_calls += 1
                executor.profile(loops, max(call.saving, 0.0))
                return original() if call.reusable else call.in_numpy(values, out)
            executor.compile(loops)
        if reason := executor.obstacle(loops):
            self.fall_back(reason)
            return original() if call.reusable else call.in_numpy(values, out)
        self.stats.fused_calls += 1
        return run()

    def _traced(self, key: object, values: Sequence[Any], keywords: tuple[str, ...]) -> FusedCall | Refusal | None:
        """None when tracing would cost more than fusing saves."""
        if refusal := self.switch_refusal():
            return refusal
        self.current_reads()
        if call := self._calls.get(key):
            return call
        kind = keywords, *((v.shape, v.strides, v.dtype) if is_plain_array(v) else type(v) for v in values)
        if kind in self._untraced:
            reason = self._untraced[kind]
            return Refusal(reason) if reason else None

        for cache in (self._calls, self._untraced):
            if len(cache) >= CALLS_KEPT:
                cache.clear()
        traced, strict = trace(self.__wrapped__, values, keywords), self.executor.strict
        if isinstance(traced, Refusal):
            if not (strict or traced.raised):
                self._untraced[kind] = traced.reason
            return traced
        call = FusedCall(traced, values, self.is_reusable(values))
        if call.reusable:
            self._calls[key] = call
        if call.saving_after_tracing <= 0 and not strict:
            self._untraced[kind] = None
        return call

    def current_reads(self) -> Reads:
        """If something that the function reads has changed, every trace is forgotten."""
        if not self._reads.unchanged():
            self._calls, self._gpu_traces, self._shortcut = {}, {}, None
            self._untraced = {kind: None for kind, reason in self._untraced.items() if reason is None}
            self._reads = find_reads(self.__wrapped__)
        return self._reads

    @staticmethod
    def switch_refusal() -> Refusal | None:
        return Refusal(SWITCHED_OFF) if _switched_off.get() else None

    def is_reusable(self, values: Sequence[Any]) -> bool:
        return not self._reads.volatile and all(is_plain_array(value) or is_immutable(value) for value in values)

    def fall_back(self, reason: str) -> None:
        if self.executor.strict and reason != SWITCHED_OFF:
            raise FusionError(f"cannot fuse {self.name} because of {reason}")
        self.stats.fallbacks[reason] = self.stats.fallbacks.get(reason, 0) + 1

    def _on_tensors(self, values: Sequence[Any], keywords: tuple[str, ...], out: Any) -> Any:
        def viewed(value: Any) -> Any:
            if type(value) in (tuple, list) and any(map(is_tensor, value)):
                return type(value)(map(viewed, value))
            return tensor_view("an argument", value) if is_tensor(value) else value

        def wrapped(value: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(wrapped, value))
            return sys.modules["torch"].as_tensor(value) if isinstance(value, np.ndarray | np.generic) else value

        result = call_through(functools.partial(self, out=viewed(out)), [*map(viewed, values)], keywords, None)
        return wrapped(result) if out is None else out

    def _on_gpu(self, values: Sequence[Any], keywords: tuple[str, ...], out: Any) -> Any:
        first = next(filter(is_on_gpu, values))
        with beside(first):
            views = fused_on_gpu.gpu_views(values)

            def original() -> Any:
                return fused_on_gpu.as_written(call_through(self.__wrapped__, views, keywords, None), out)

            traced = self.switch_refusal() or self._traced_for_gpu(views, keywords)
            if not isinstance(traced, Refusal):
                loops, run = fused_on_gpu.prepared(traced, views, out)
                traced = Refusal(reason) if (reason := self.executor.compile_for_gpu(loops)) else traced
            if isinstance(traced, Refusal):
                result = original() if traced.raised else None
                self.fall_back(traced.reason)
                result = result if traced.raised else original()
            else:
                self.stats.fused_calls += 1
                result = run()
            return fused_on_gpu.results_like(first, result) if out is None else out

    def _traced_for_gpu(self, views: Sequence[Any], keywords: tuple[str, ...]) -> Trace | Refusal:
        self.current_reads()
        key = (
            keywords,
            *((v.shape, v.dtype) if hasattr(v, "strides") and not np.isscalar(v) else _key_of(v) for v in views),
        )
        if known := self._gpu_traces.get(key):
            return known
        values = fused_on_gpu.stand_ins(views)
        traced = trace(self.__wrapped__, values, keywords)
        if isinstance(traced, Trace) and self.is_reusable(values) and not traced.reaches_arrays:
            if len(self._gpu_traces) >= CALLS_KEPT:
                self._gpu_traces.clear()
            self._gpu_traces[key] = traced
        return traced

    def __perflab_plan__(self, /, *args: Any, **kwargs: Any) -> Any:
        from perflab.api.fusion_plan import plan_fused

        return plan_fused(self, *args, **kwargs)

    @property
    def name(self) -> str:
        return getattr(self.__wrapped__, "__qualname__", None) or repr(self.__wrapped__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if its module has it, as for a plain function. One from a notebook cell or a lambda goes by value."""
        holder: Any = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for part in self.name.split("."):
            holder = getattr(holder, part, None)
        if holder is self:
            return self.name
        import cloudpickle

        return _unpickled, (cloudpickle.dumps(self.__wrapped__), self.executor.strict)

    def __repr__(self) -> str:
        return f"<fused function {self.name}>"


def _unpickled(function: bytes, strict: bool) -> FusedFunction:
    return FusedFunction(pickle.loads(function), strict)
