"""fuse: the decorator, and the path of a call through a fused function."""

from __future__ import annotations

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Hashable
from time import perf_counter
from types import MethodType
from typing import Any

import numpy as np
from numpy import ndarray

from perflab.backends.cuda.recording import spoil_recording
from perflab.core.errors import FusionError
from perflab.core.guard import ABSENT
from perflab.fusion.arguments import WATCHED, Arguments, delivered, is_compiling, numpy_forbidden_while_recording
from perflab.fusion.executor import Executor, FusionStats, Groups
from perflab.fusion.plan import FusionPlan, plan_fused
from perflab.fusion.profile import Profile
from perflab.fusion.refusals import Break, passing_refusal
from perflab.fusion.repeats import Repeats, kind_of
from perflab.fusion.tracing.follower import Wrapper
from perflab.fusion.tracing.run import Run, Stopped
from perflab.fusion.tracing.trace import refusal_of, trace
from perflab.guards import known
from perflab.runtime.tensors import DYNAMO

MAX_PROFILES = 256


def fuse(fn: Callable[..., Any] | None = None, *, strict: bool = False) -> Any:
    """Make a NumPy function run in as few passes over memory as it can, once compiling it pays.

    The function's Python runs at most once for each call. What cannot be fused runs as written, between the compiled
    loops, with the reason in `.stats.fallbacks`. `perflab.explain(f, *args)` shows the loops.

    Args:
        fn: A function of NumPy arrays, CuPy arrays or tensors, and of anything else.
        strict: Compile on the first call, and raise `FusionError` if any work on the arrays would be left to NumPy.
            Where an argument is mutable, such as `self`, a call that may have a side effect is allowed.

    Returns:
        A function that takes the same arguments, and `out=`.

    Example:
        @perflab.fuse
        def softmax(x):
            e = np.exp(x - x.max(axis=-1, keepdims=True))
            return e / e.sum(axis=-1, keepdims=True)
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
    return not (isinstance(function, np.ufunc) or known.only_computes(function))


class FusedFunction(Wrapper):
    """What `fuse` returns. Calling it and `stats` are public; the rest serves `explain` and `Conv2d`."""

    def __init__(self, function: Callable[..., Any], strict: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self.executor, self.takes_out = Executor(strict), _takes_out(function)
        self.stats: FusionStats = self.executor.stats
        self._repeats = Repeats()
        self._profiles: dict[Hashable, Profile] = {}
        # torch.compile and torch.export want a module's `forward` to be a real function.
        self._method = functools.wraps(function, updated=())(lambda *args, **kwargs: self(*args, **kwargs))
        vars(self._method)["stats"] = self.stats

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if kwargs and not self.takes_out else None
        # torch.compile reads this code, and cannot follow the rest. A NumPy call is spared the question.
        is_numpy = args and (type(args[0]) is ndarray or type(args[-1]) is ndarray)
        if not is_numpy and DYNAMO in sys.modules and is_compiling():
            return delivered(self.__wrapped__(*args, **kwargs), out)
        if refusal := passing_refusal():
            return self._refused(refusal, Arguments(args, kwargs, out))
        repeats = self._repeats
        if (shortcut := repeats.shortcut) and out is None and not kwargs:
            if shortcut.holds() and shortcut.run(args, result := shortcut.allocate()):
                self.stats.fused_calls += 1
                return result
            repeats.shortcut = None
        if repeats.are_kept and (result := repeats.repeat(args, kwargs, out)) is not ABSENT:
            self.stats.fused_calls += 1
            return result
        kind = kind_of(args, kwargs)
        profile = self._profiles.get(kind)
        if profile is None or profile.spent >= profile.due or out is not None:
            return self._decide(kind, Arguments(args, kwargs, out))
        started = perf_counter()
        result = self.__wrapped__(*args, **kwargs)
        self._note_written(profile, perf_counter() - started)
        return result

    def _decide(self, kind: Hashable, arguments: Arguments) -> Any:
        call = functools.partial(self.__wrapped__, *arguments.args, **arguments.kwargs)
        if is_compiling():
            return delivered(call(), arguments.out, arguments.on_gpu)
        if len(self._profiles) >= MAX_PROFILES:
            self._profiles = {}
        profile = self._profiles.get(kind) or self._profiles.setdefault(kind, Profile(self.__wrapped__))
        if refusal := refusal_of(self.__wrapped__, arguments):
            if not self.executor.strict and refusal is not WATCHED:
                profile.refuse(refusal.reason)
            return self._refused(refusal, arguments)
        if arguments.on_gpu:
            return self._repeats.record_on_gpu(arguments, functools.partial(self._lazily, arguments, None))
        if self.executor.is_eager(on_gpu=False):
            return self._lazily(arguments, None)

        way = "as written" if profile.spent < profile.due else profile.next_way(self.executor)
        if way not in ("as written", "counting lines"):
            return self._lazily(arguments, profile)
        started = perf_counter()
        result = profile.count_lines(call) if way == "counting lines" else call()
        self._note_written(profile, perf_counter() - started)
        return delivered(result, arguments.out)

    def _lazily(self, arguments: Arguments, profile: Profile | None) -> Any:
        """Runs the function's Python on lazy arrays. With no `profile`, that is not weighed against NumPy."""
        started, groups, stats = perf_counter(), Groups(self.executor), self.stats
        enters_loops = profile is None or profile.lines is not None
        run = Run(self.__wrapped__, arguments, groups, self.executor.strict, enters_loops=enters_loops)
        try:
            result = trace(run, arguments)
        except Stopped:
            raise FusionError(f"cannot fuse {self.name} because of {run.stop}") from None
        if profile:
            profile.note_lazy(perf_counter() - started, run, groups)
        if run.tape.obstacle or groups.obstacle:
            spoil_recording()
        elif profile is None or profile.replay_pays(run, groups):
            self._repeats.keep(run.tape, groups.fused, arguments)

        if reason := groups.reason(run):
            stats.fallbacks[reason] += 1
        if groups.fused or not (profile or reason):
            stats.fused_calls += 1
        elif not groups.obstacle:
            stats.profiled_calls += 1
        return result

    def _note_written(self, profile: Profile, seconds: float) -> None:
        profile.note_written(seconds)
        if profile.reason:
            self.stats.fallbacks[profile.reason] += 1
        if not profile.is_refused:
            self.stats.profiled_calls += 1

    def _refused(self, refusal: Break, arguments: Arguments) -> Any:
        self.fall_back(refusal)
        with numpy_forbidden_while_recording():
            return delivered(self.__wrapped__(*arguments.args, **arguments.kwargs), arguments.out, arguments.on_gpu)

    def fall_back(self, refusal: Break) -> None:
        if self.executor.strict and not refusal.excused:
            raise FusionError(f"cannot fuse {self.name} because of {refusal}")
        self.stats.fallbacks[refusal.reason] += 1

    def __perflab_plan__(self, /, *args: Any, **kwargs: Any) -> FusionPlan:
        out = None if self.takes_out else kwargs.pop("out", None)
        arguments = Arguments(args, kwargs, out)
        profile = self._profiles.get(kind_of(args, kwargs)) or Profile(self.__wrapped__)
        return plan_fused(self.__wrapped__, self.name, arguments, self.executor, profile, self._repeats.has(arguments))

    @property
    def name(self) -> str:
        return getattr(self.__wrapped__, "__qualname__", None) or repr(self.__wrapped__)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # torch's compiler makes no methods.
        bind: Any = functools.partial if is_compiling() else MethodType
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
