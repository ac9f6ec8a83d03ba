"""fuse: the decorator, and the path of a call through a fused function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

from numpy import ndarray

from perflab.api import fused_on_gpu, fused_on_tensors
from perflab.api.arrays import is_tensor
from perflab.api.fused_call import FusedCall, call_through, items_of
from perflab.api.gpu_arrays import beside, is_on_gpu
from perflab.api.planner import State
from perflab.backends.cuda.arrays import duplicate, is_device_array
from perflab.core.errors import FusionError
from perflab.fusion.executor import Executor, FusionStats
from perflab.fusion.guards import NOT_YET_READ, Guards, is_immutable, key_of
from perflab.fusion.reader import Reader
from perflab.fusion.recorder import is_plain_array
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.trace import Library, Refusal, Trace, trace
from perflab.fusion.tracer import Tracer

CALLS_KEPT = 256
SWITCHED_OFF = Refusal("fusion is switched off", excused=True)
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


def _takes_out(function: Callable[..., Any]) -> bool:
    """Whether `out=` is the function's own keyword. NumPy's functions mean by it what we do."""
    try:
        inspect.signature(function).bind_partial(out=None)
    except (TypeError, ValueError):
        return False
    return not is_immutable(function)


def _key_of_view(view: Any) -> object:
    return (view.shape, view.dtype) if is_device_array(view) else key_of(view)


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
        self._untraced: dict[object, Refusal | None] = {}
        self._guards, self.takes_out = NOT_YET_READ, _takes_out(function)
        self._on_tensors = fused_on_tensors.AsWritten(function)
        # torch.compile and torch.export want a module's `forward` to be a real function.
        self._method = functools.wraps(function, updated=())(lambda *args, **kwargs: self(*args, **kwargs))
        vars(self._method)["stats"] = self.stats

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if kwargs and not self.takes_out else None
        # torch.compile reads this code, and cannot follow the rest. A NumPy call is spared the question.
        is_numpy = args and (type(args[0]) is ndarray or type(args[-1]) is ndarray)
        if not is_numpy and fused_on_tensors.is_compiling():
            return self._on_tensors.in_compiler((*args, *kwargs.values()), tuple(kwargs), out)
        usual = out is None and not _switched_off.get() and self._guards.unchanged()
        if usual and (shortcut := self._shortcut) and not kwargs:
            if shortcut.run(args, result := shortcut.allocate()):
                self.stats.fused_calls += 1
                return result
            self._shortcut = None

        values = (*args, *kwargs.values()) if kwargs else args
        key: list[object] = [State.epoch, *kwargs]
        for value in values:
            key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (key_of(value),)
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
        if fused_on_tensors.is_compiling():
            return self._on_tensors.in_compiler(values, keywords, out)
        if any(type(value) is Tracer for value in values):
            return call_through(self.__wrapped__, values, keywords, out)  # this joins another function's graph
        first = next(filter(is_on_gpu, values), None)
        with contextlib.nullcontext() if first is None else beside(first):
            library, views = fused_on_tensors.viewed(values, out, first is not None)

            def on_views(views: Sequence[Any]) -> Any:
                if first is None:
                    return call_through(self.__wrapped__, views, keywords, out)
                return fused_on_gpu.as_written(call_through(self.__wrapped__, views, keywords, None), out)

            def original(traced: Trace | None = None) -> Any:
                if library in ("numpy", "cupy") or (traced and traced.needs_numpy):
                    return on_views(views)
                return self._on_tensors.by_either_rules(values, keywords, out, on_views)

            if isinstance(views, Refusal):
                self.fall_back(views)
                with fused_on_tensors.numpy_forbidden_while_recording():
                    result, views = self._on_tensors.by_either_rules(values, keywords, out, on_views), [*values]
            else:
                key = key if library == "numpy" else (State.epoch, library, keywords, *map(_key_of_view, views))
                result = (self._on_cpu if first is None else self._on_gpu)(key, views, keywords, out, library, original)
            for tensor in filter(is_tensor, items_of(out)):
                sys.modules["torch"].autograd.graph.increment_version(tensor)
            if out is not None or library in ("numpy", "cupy"):
                return result
            return self._on_tensors.wrapped(result, dict(zip(map(id, views), values, strict=True)))

    def _on_cpu(
        self, key: object, values: Sequence[Any], keywords: tuple[str, ...], out: Any, library: Library, original: Any
    ) -> Any:
        call = self.switch_refusal() or self._call_for(key, values, keywords, library)
        if isinstance(call, Refusal):
            return self._refused(call, original)
        if call is None:
            self.stats.profiled_calls += 1
            return original()
        if call.direct and out is None:
            self.stats.fused_calls += 1
            return call.direct(tuple(values))

        executor, (loops, run) = self.executor, call.prepared(values, out)
        if not executor.obstacle(loops):
            executor.profile(loops, max(call.saving, 0.0) * call.skipped)
            if (debt := executor.debt(loops)) > 0:
                call.wait(debt)
                self.stats.profiled_calls += 1
                executor.profile(loops, max(call.saving, 0.0))
                return original(call.trace)
            executor.compile(loops)
        if reason := executor.obstacle(loops):
            return self._refused(Refusal(reason), functools.partial(original, call.trace))
        self.stats.fused_calls += 1
        return run()

    def _on_gpu(
        self, key: object, views: Sequence[Any], keywords: tuple[str, ...], out: Any, library: Library, original: Any
    ) -> Any:
        self.current_guards()
        traced = self.switch_refusal() or self._gpu_traces.get(key)
        if traced is None:
            values = fused_on_gpu.stand_ins(views)
            behind = dict(zip(map(id, values), views, strict=True))
            traced = self.traced(values, keywords, library, lambda array: duplicate(behind[id(array)]))
            if isinstance(traced, Trace) and self.is_reusable(values) and not traced.reaches_arrays:
                if len(self._gpu_traces) >= CALLS_KEPT:
                    self._gpu_traces.clear()
                self._gpu_traces[key] = traced
        if isinstance(traced, Refusal):
            return self._refused(traced, original)
        loops, run = fused_on_gpu.prepared(traced, views, out)
        if reason := self.executor.compile_for_gpu(loops):
            return self._refused(Refusal(reason), functools.partial(original, traced))
        self.stats.fused_calls += 1
        return run()

    def _refused(self, refusal: Refusal, original: Callable[[], Any]) -> Any:
        # If the function itself is at fault, its own error is the one to show.
        result = original() if refusal.raised else None
        self.fall_back(refusal)
        return result if refusal.raised else original()

    def _call_for(
        self, key: object, values: Sequence[Any], keywords: tuple[str, ...], library: Library
    ) -> FusedCall | Refusal | None:
        """None when tracing would cost more than fusing saves."""
        self.current_guards()
        if call := self._calls.get(key):
            return call
        kind = library, keywords, *(key_of(value) if is_plain_array(value) else type(value) for value in values)
        if kind in self._untraced:
            return self._untraced[kind]

        for cache in (self._calls, self._untraced):
            if len(cache) >= CALLS_KEPT:
                cache.clear()
        traced, strict = self.traced(values, keywords, library), self.executor.strict
        if isinstance(traced, Refusal):
            if not (strict or traced.raised):
                self._untraced[kind] = traced
            return traced
        call = FusedCall(traced, values, self.is_reusable(values))
        if call.reusable:
            self._calls[key] = call
        if call.saving_after_tracing <= 0 and not (strict or traced.needs_numpy):
            self._untraced[kind] = None
        return call

    def traced(
        self, values: Sequence[Any], keywords: Sequence[str], library: Library, copy: Any = None
    ) -> Trace | Refusal:
        return trace(self.__wrapped__, values, keywords, library, self.executor.strict, copy_behind=copy)

    def current_guards(self) -> Guards:
        """If something that the function reads has changed, every trace is forgotten."""
        if not self._guards.unchanged():
            self._calls, self._gpu_traces, self._shortcut = {}, {}, None
            self._untraced = {kind: None for kind, refusal in self._untraced.items() if refusal is None}
            self._guards = Reader(self.__wrapped__).guards
        return self._guards

    @staticmethod
    def switch_refusal() -> Refusal | None:
        return SWITCHED_OFF if _switched_off.get() else None

    def is_reusable(self, values: Sequence[Any]) -> bool:
        return not self._guards.volatile and all(is_plain_array(value) or is_immutable(value) for value in values)

    def fall_back(self, refusal: Refusal) -> None:
        if self.executor.strict and not refusal.excused:
            raise FusionError(f"cannot fuse {self.name} because of {refusal.reason}")
        self.stats.fallbacks[refusal.reason] = self.stats.fallbacks.get(refusal.reason, 0) + 1

    @property
    def name(self) -> str:
        return getattr(self.__wrapped__, "__qualname__", None) or repr(self.__wrapped__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        bind: Any = (
            functools.partial if fused_on_tensors.is_compiling() else MethodType
        )  # the compiler makes no methods
        return self if instance is None else bind(self._method, instance)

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
