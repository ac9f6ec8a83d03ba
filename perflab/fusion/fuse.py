"""fuse: the decorator, and the path of a call through a fused function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import MethodType
from typing import Any

from numpy import ndarray

from perflab.backends.cuda.arrays import is_device_array
from perflab.backends.cuda.device import why_unavailable
from perflab.backends.cuda.recording import spoil_recording
from perflab.core.errors import FusionError
from perflab.fusion import tensors
from perflab.fusion.as_written import AsWritten
from perflab.fusion.executor import Executor, FusionStats
from perflab.fusion.fused_call import MAX_PATIENCE, Diverged, FusedCall, call_through, loop_of
from perflab.fusion.plan import FusionPlan, plan_fused
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.tracing.guards import NOT_YET_READ, Guards, is_immutable, key_of
from perflab.fusion.tracing.reader import Reader
from perflab.fusion.tracing.recorder import is_plain_array
from perflab.fusion.tracing.trace import ON_GPU, Library, Refusal, Trace, trace
from perflab.fusion.tracing.tracer import Tracer
from perflab.fusion.unfused import Kind, Verdict, covering, kind_of
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.replay import recorded, repeated
from perflab.runtime.tensors import DYNAMO, is_tensor, mark_written

MAX_CALLS, MAX_VERDICTS = 256, 8
# After so many traces in a row that did not pay, shapes are taken to be new on every call, and traces get rarer.
FRUITLESS_TRACES = 16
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
    """Make a NumPy function run in as few passes over memory as it can, once compiling it pays.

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


def _key_of_call(values: Sequence[Any], keywords: Iterable[str]) -> tuple[object, ...]:
    key: list[object] = [*keywords]
    for value in values:
        key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (key_of(value),)
    return tuple(key)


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
        # What the current traces' replays on a GPU are kept under.
        self._replay_key: object = None
        # Kinds of call not worth another trace: the reason they fall back, or None if they are just too small.
        self._untraced: dict[Kind, Refusal | None] = {}
        self._verdicts: tuple[Verdict, ...] = ()
        self._fruitless_traces = 0
        self._guards, self.takes_out = NOT_YET_READ, _takes_out(function)
        self._on_tensors = AsWritten(function)
        # torch.compile and torch.export want a module's `forward` to be a real function.
        self._method = functools.wraps(function, updated=())(lambda *args, **kwargs: self(*args, **kwargs))
        vars(self._method)["stats"] = self.stats

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if kwargs and not self.takes_out else None
        # torch.compile reads this code, and cannot follow the rest. A NumPy call is spared the question.
        is_numpy = args and (type(args[0]) is ndarray or type(args[-1]) is ndarray)
        if not is_numpy and DYNAMO in sys.modules and tensors.is_compiling():
            return self._on_tensors.in_compiler((*args, *kwargs.values()), tuple(kwargs), out)
        values = (*args, *kwargs.values()) if kwargs else args
        is_off = _switched_off.get()
        if (self._calls or self._replay_key) and not is_off and self._guards.unchanged():
            if (shortcut := self._shortcut) and out is None and not kwargs:
                if shortcut.run(args, result := shortcut.allocate()):
                    self.stats.fused_calls += 1
                    return result
                self._shortcut = None
            may_repeat = self._replay_key and not is_numpy and not tensors.are_watched(*values, out)
            if may_repeat and (result := repeated([self._replay_key, *kwargs], values, out)) is not None:
                self.stats.fused_calls += 1
                return result
            if call := self._calls.get(_key_of_call(values, kwargs)):
                fits = out is None or (type(out) is ndarray and out.strides == call.out_strides)
                if call.direct and fits and call.is_unconditional:
                    self.stats.fused_calls += 1
                    self._shortcut = None if kwargs else call.shortcut
                    return call.direct(values, out)
                if call.direct and out is None and call.suits(values):
                    as_written = functools.partial(self.__wrapped__, *args, **kwargs)
                    return self._fused(call, functools.partial(call.direct, values, None), as_written)
                if out is None and self._skips(call):
                    return self.__wrapped__(*args, **kwargs)
                return self._decide(values, tuple(kwargs), out)

        if out is None:
            for verdict in self._verdicts:
                if verdict.covers(values, kwargs, is_off) and verdict.calls > 0:
                    verdict.calls -= 1
                    try:
                        result = verdict.function(*args, **kwargs)
                    except Exception as error:
                        if verdict.conduct and verdict.conduct.may_start_again(error):
                            break
                        raise
                    if verdict.refusal:
                        self.stats.fallbacks[verdict.refusal.reason] += 1
                    else:
                        self.stats.profiled_calls += 1
                    is_final = not verdict.conduct or type(result) in verdict.conduct.final_types
                    return result if is_final else self._on_tensors.wrapped(result, {})
        return self._decide(values, tuple(kwargs), out)

    def _decide(self, values: Sequence[Any], keywords: tuple[str, ...], out: Any) -> Any:
        if tensors.is_compiling():
            return self._on_tensors.in_compiler(values, keywords, out)
        if any(type(value) is Tracer for value in values):
            return call_through(self.__wrapped__, values, keywords, out)  # this joins another function's graph
        self.current_guards()
        if (first := next(filter(is_on_gpu, values), None)) is None:
            return self._on_arrays(values, keywords, out, False)
        if is_tensor(first) and (reason := why_unavailable(first.get_device())):
            self.fall_back(Refusal(reason))
            return self._on_tensors.in_compiler(values, keywords, out)
        self._replay_key = self._replay_key or object()
        run = functools.partial(self._on_arrays, values, keywords, out, True)
        return recorded([self._replay_key, *keywords], values, out, run)

    def _on_arrays(self, values: Sequence[Any], keywords: tuple[str, ...], out: Any, on_gpu: bool) -> Any:
        (library, views), kind = tensors.viewed(values, out, on_gpu), kind_of(values, keywords)

        def on_views(views: Sequence[Any]) -> Any:
            return call_through(self.__wrapped__, views, keywords, out, on_gpu)

        def original(traced: Trace | None = None) -> Any:
            spoil_recording()
            if library in ("numpy", "cupy") or (traced and traced.needs_numpy):
                return on_views(views)
            return self._on_tensors.by_either_rules(values, keywords, out, on_views)

        if isinstance(views, Refusal):
            self.fall_back(views)
            spoil_recording()
            with tensors.numpy_forbidden_while_recording():
                result = self._on_tensors.by_either_rules(values, keywords, out, on_views)
            if out is None and tensors.are_the_cause(values, views):
                self._pass_verdict(views, values, keywords, MAX_PATIENCE)
            views = [*values]
        else:
            key = (
                _key_of_call(views, keywords) if library == "numpy" else (library, keywords, *map(_key_of_view, views))
            )
            call = self.switch_refusal() or self._call_for(key, kind, views, keywords, library)
            if isinstance(call, FusedCall) and (call.first_break or not call.reusable):
                spoil_recording()
            result = self._run(call, views, out, original)
            if library not in ON_GPU:
                if isinstance(call, Refusal) and call.raised and not self.executor.strict:
                    self._untraced[kind] = Refusal(call.reason)  # as written, it did not raise
                self._pass_verdict(call, values, keywords, self._calls_to_pass_over(call, key, kind, library))
        mark_written(out)
        if out is not None or library in ("numpy", "cupy"):
            return result
        return self._on_tensors.wrapped(result, dict(zip(map(id, views), values, strict=True)))

    def _calls_to_pass_over(self, call: FusedCall | Refusal | None, key: object, kind: Kind, library: Library) -> int:
        """Now that this call has run, how many like it may go straight to the function."""
        if call is SWITCHED_OFF or (kind in self._untraced and not isinstance(call, FusedCall)):
            return MAX_PATIENCE
        if isinstance(call, FusedCall) and call.skipped < call.patience and not call.trace.needs_numpy:
            if call.saving <= 0:
                self._calls.pop(key, None)
                return MAX_PATIENCE
            if call.reusable and library == "torch":
                call.skipped = math.ceil(call.patience)
                return call.skipped
        return min(2 ** max(self._fruitless_traces - FRUITLESS_TRACES, 0) - 1, MAX_PATIENCE)

    def _pass_verdict(self, call: object, values: Sequence[Any], keywords: Sequence[str], calls: int) -> None:
        run = self._on_tensors.repeated(values, keywords) if any(map(is_tensor, values)) else (self.__wrapped__, None)
        if calls and run:
            refusal, writes = call if isinstance(call, Refusal) else None, bool(run[1] and run[1].writes)
            covers = covering(values, keywords, _switched_off.get(), self._guards, bool(refusal), writes)
            verdict = Verdict(covers, calls, refusal, *run)
            self._verdicts = verdict, *[each for each in self._verdicts if each.calls > 0][: MAX_VERDICTS - 1]

    def _run(self, call: FusedCall | Refusal | None, values: Sequence[Any], out: Any, original: Any) -> Any:
        if isinstance(call, Refusal):
            return self._refused(call, original)
        if call is None:
            self.stats.profiled_calls += 1
            return original()
        as_written = functools.partial(original, call.trace)
        if call.direct and out is None:
            return self._fused(call, functools.partial(call.direct, values, None), as_written)
        if out is None and self._skips(call):
            return as_written()

        executor, binding = self.executor, call.bound(values, out)
        variants = [variant for bound in binding.calls if not bound.is_empty for variant in loop_of(bound).variants]
        if executor.missing(variants) and not executor.obstacle(variants):
            saving = max(call.saving, 0.0)
            executor.profile(variants, saving * call.skipped)
            if (debt := executor.debt(variants)) > 0:
                call.wait(debt)
                self._count_unfused(call)
                executor.profile(variants, saving)
                return as_written()
            executor.compile(variants)
        if reason := executor.obstacle(variants):
            return self._refused(Refusal(reason), as_written)
        return self._fused(call, lambda: call.run(binding, values, out), as_written)

    def _fused(self, call: FusedCall, run: Callable[[], Any], as_written: Callable[[], Any]) -> Any:
        try:
            result = run()
        except Diverged as error:
            refusal = error.refusal
        else:
            self.stats.fused_calls += 1
            if call.first_break:
                self.stats.fallbacks[call.first_break.reason] += 1
            return result
        if not refusal.provisional:
            self._calls, self._untraced[call.kind] = {}, refusal
        self.stats.fallbacks[refusal.reason] += 1
        return as_written()

    def _skips(self, call: FusedCall) -> bool:
        if is_waiting := call.skipped < call.patience:
            call.skipped += 1
            self._count_unfused(call)
        return is_waiting

    def _count_unfused(self, call: FusedCall) -> None:
        self.stats.profiled_calls += 1
        if call.first_break:
            self.stats.fallbacks[call.first_break.reason] += 1

    def _refused(self, refusal: Refusal, original: Callable[[], Any]) -> Any:
        # If the function itself is at fault, its own error is the one to show.
        result = original() if refusal.raised else None
        self.fall_back(refusal)
        return result if refusal.raised else original()

    def _call_for(
        self, key: object, kind: Kind, views: Sequence[Any], keywords: tuple[str, ...], library: Library
    ) -> FusedCall | Refusal | None:
        """None when tracing would cost more than fusing saves."""
        if (known := self._calls.get(key)) and known.suits(views):
            return known
        if kind in self._untraced:
            return self._untraced[kind]

        for cache in (self._calls, self._untraced):
            if len(cache) >= MAX_CALLS:
                cache.clear()
        call, is_optional = self.traced(views, keywords, library), not (self.executor.strict or library in ON_GPU)
        is_fruitful = not is_optional or (isinstance(call, FusedCall) and (call.pays or call.trace.needs_numpy))
        self._fruitless_traces = 0 if is_fruitful else self._fruitless_traces + 1
        if is_optional and isinstance(call, FusedCall) and call.first_break and not call.pays:
            call = call.first_break
        if isinstance(call, Refusal):
            if is_optional and not (call.provisional or call.raised):
                self._untraced[kind] = call
            return call
        if is_optional and tensors.are_too_small(call, library):
            self._untraced[kind] = None
            return None
        call.kind = kind
        if call.reusable:
            self._calls[key] = call
        if is_optional and not call.pays and not call.trace.needs_numpy:
            self._untraced[kind] = None
        return call

    def traced(
        self, views: Sequence[Any], keywords: Sequence[str], library: Library, waits: bool = True
    ) -> FusedCall | Refusal:
        traced = trace(self.__wrapped__, views, keywords, library, self.executor.strict, waits=waits)
        if isinstance(traced, Refusal):
            return traced
        is_fixed = all(is_plain_array(each) or is_device_array(each) or is_immutable(each) for each in views)
        return FusedCall(traced, is_fixed and not self._guards.volatile, library in ON_GPU)

    def current_guards(self) -> Guards:
        """If something that the function reads has changed, every trace is forgotten."""
        if not self._guards.unchanged():
            self._calls, self._shortcut, self._replay_key = {}, None, None
            if not self._guards.alike():
                self._on_tensors.forget()
                self._untraced = {kind: None for kind, refusal in self._untraced.items() if refusal is None}
                self._verdicts = ()
            self._guards = Reader(self.__wrapped__).guards
        return self._guards

    @staticmethod
    def switch_refusal() -> Refusal | None:
        return SWITCHED_OFF if _switched_off.get() else None

    def fall_back(self, refusal: Refusal) -> None:
        if self.executor.strict and not refusal.excused:
            raise FusionError(f"cannot fuse {self.name} because of {refusal}")
        self.stats.fallbacks[refusal.reason] += 1

    def __perflab_plan__(self, /, *args: Any, **kwargs: Any) -> FusionPlan:
        return plan_fused(self, *args, **kwargs)

    @property
    def name(self) -> str:
        return getattr(self.__wrapped__, "__qualname__", None) or repr(self.__wrapped__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # torch's compiler makes no methods.
        bind: Any = functools.partial if tensors.is_compiling() else MethodType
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
