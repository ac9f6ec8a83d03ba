"""fuse: the decorator, and the path of a call through a fused function."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter
from types import MethodType
from typing import Any

import numpy as np
from numpy import ndarray

from perflab.backends.cuda.recording import spoil_recording
from perflab.core.errors import FusionError
from perflab.fusion import tensors
from perflab.fusion.errstate import Latest, error_state
from perflab.fusion.executor import Executor, FusionStats, Groups
from perflab.fusion.plan import FusionPlan, plan_fused
from perflab.fusion.profile import Profile
from perflab.fusion.repeats import VIEWING_SECONDS, Repeats, kind_of
from perflab.fusion.tracing.run import Break, Run, Stopped
from perflab.fusion.tracing.trace import SWITCHED_OFF, WATCHED, Arguments, passing_refusal, trace
from perflab.guards import known
from perflab.guards.bytecode import has_loop
from perflab.guards.proxies.follower import Wrapper
from perflab.runtime.tensors import DYNAMO

MAX_PROFILES = 256
_is_off = SWITCHED_OFF.get


@contextlib.contextmanager
def fusion_disabled() -> Iterator[None]:
    """Within this block, on this thread, fused functions run as they are written.

    Example:
        with perflab.fusion_disabled():
            expected = softmax(x)
    """
    token = SWITCHED_OFF.set(True)
    try:
        yield
    finally:
        SWITCHED_OFF.reset(token)


def fuse(fn: Callable[..., Any] | None = None, *, strict: bool = False) -> Any:
    """Make a NumPy function run in as few passes over memory as it can, once compiling it pays.

    The function's Python runs at most once for each call. What cannot be fused runs as written, between the compiled
    loops, with the reason in `.stats.fallbacks`. `perflab.explain(f, *args)` shows the loops.

    Args:
        fn: A function of NumPy arrays, CuPy arrays or tensors, and of anything else.
        strict: Compile on the first call, and raise `FusionError` if any work on the arrays would be left to NumPy.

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
        self._repeats = Repeats(self.stats)
        self._profiles: dict[Hashable, Profile] = {}
        # torch.compile and torch.export want a module's `forward` to be a real function.
        self._method = functools.wraps(function, updated=())(lambda *args, **kwargs: self(*args, **kwargs))
        vars(self._method)["stats"] = self.stats

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None) if kwargs and not self.takes_out else None
        # torch.compile reads this code, and cannot follow the rest. A NumPy call is spared the question.
        is_numpy = args and (type(args[0]) is ndarray or type(args[-1]) is ndarray)
        if not is_numpy and DYNAMO in sys.modules and tensors.is_compiling():
            return tensors.delivered(self.__wrapped__(*args, **kwargs), out)
        repeats = self._repeats
        if (shortcut := repeats.shortcut) and out is None and not kwargs:
            may_run = shortcut.holds() and error_state() is Latest.harmless and not _is_off()
            if may_run and shortcut.run(args, result := shortcut.allocate()):
                self.stats.fused_calls += 1
                return result
            repeats.shortcut = None

        if (_is_off() or error_state() is not Latest.harmless) and (refusal := passing_refusal()):
            return self._refused(refusal, Arguments(args, kwargs, out))
        if repeats.are_kept and (result := repeats.repeat(args, kwargs, out)) is not NotImplemented:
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
        if tensors.is_compiling():
            return arguments.as_written(self.__wrapped__)
        if len(self._profiles) >= MAX_PROFILES:
            self._profiles = {}
        profile = self._profiles.get(kind) or self._profiles.setdefault(kind, self._new_profile())
        if refusal := arguments.refusal(self.__wrapped__):
            if not self.executor.strict and refusal is not WATCHED:
                profile.refuse(refusal.reason)
            return self._refused(refusal, arguments)
        if arguments.on_gpu:
            return self._repeats.record_on_gpu(arguments, functools.partial(self._lazily, arguments, None))
        if self.executor.is_eager(on_gpu=False):
            return self._lazily(arguments, None)

        way = "as written" if profile.spent < profile.due else profile.next_way(self.executor)
        if way == "lazily":
            return self._lazily(arguments, profile)
        call = functools.partial(self.__wrapped__, *arguments.args, **arguments.kwargs)
        started = perf_counter()
        result = profile.count_lines(call) if way == "counting lines" else call()
        self._note_written(profile, perf_counter() - started)
        return tensors.delivered(result, arguments.out)

    def _lazily(self, arguments: Arguments, profile: Profile | None) -> Any:
        """Runs the function's Python on lazy arrays. With no `profile`, that is not weighed against NumPy."""
        started, executor, stats = perf_counter(), self.executor, self.stats
        groups, enters_loops = Groups(executor, arguments.on_gpu), profile is None or profile.lines is not None
        run = Run(arguments.values, arguments.library, arguments.on_gpu, groups, executor.strict, False, enters_loops)
        try:
            result, replay = trace(run, self.__wrapped__, arguments)
        except Stopped:
            raise FusionError(f"cannot fuse {self.name} because of {run.outcome.stop}") from None
        outcome = run.outcome
        if profile:
            profile.note_lazy(perf_counter() - started, run, groups, can_replay=replay is not None)
            overhead = VIEWING_SECONDS if arguments.library == "torch" else 0.0
            if replay and not profile.replay_pays(groups, len(replay.stages), overhead):
                replay = None
        if replay and not groups.obstacle:
            self._repeats.keep(replay, run, groups, arguments)
        else:
            spoil_recording()

        reason = groups.obstacle or (outcome.first_break and not outcome.skipped_loops and outcome.first_break.reason)
        if reason:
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
        with tensors.numpy_forbidden_while_recording():
            return arguments.as_written(self.__wrapped__)

    def fall_back(self, refusal: Break) -> None:
        if self.executor.strict and not refusal.excused:
            raise FusionError(f"cannot fuse {self.name} because of {refusal}")
        self.stats.fallbacks[refusal.reason] += 1

    def only_passes_on(self, kwargs: dict[str, Any]) -> bool:
        """Called from another fused function, it then joins that one's groups."""
        return self.takes_out or "out" not in kwargs

    def _new_profile(self) -> Profile:
        code = getattr(self.__wrapped__, "__code__", None)
        return Profile(has_loops=code is not None and has_loop(code))

    def __perflab_plan__(self, /, *args: Any, **kwargs: Any) -> FusionPlan:
        out = None if self.takes_out else kwargs.pop("out", None)
        arguments, profile = Arguments(args, kwargs, out), self._profiles.get(kind_of(args, kwargs))
        is_repeated = self._repeats.has(arguments)
        return plan_fused(
            self.__wrapped__, self.name, arguments, self.executor, profile or self._new_profile(), is_repeated
        )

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
