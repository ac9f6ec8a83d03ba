"""Recognises a call: as one of a kind, which share their timings, or as a repeat, which can skip its Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from perflab.backends.cuda.recording import spoil_recording
from perflab.core.arguments import items_of
from perflab.fusion import tensors
from perflab.fusion.executor import FusionStats, Groups
from perflab.fusion.replay import Replay
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.tracing.recorder import SCALAR_TYPES, scalar_key
from perflab.fusion.tracing.run import Run
from perflab.fusion.tracing.trace import Arguments
from perflab.guards.proxies.boundary import is_immutable
from perflab.guards.proxies.nested import is_plain_tuple, leaves, mapped
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.replay import recorded, repeated
from perflab.runtime.tensors import is_plain_tensor, is_tensor, mark_written

MAX_REPLAYS = 256
# What viewing the tensors, and making one of the result, add to a replay.
VIEWING_SECONDS = 30e-6


def kind_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """The same for calls that differ in their floats, or in sizes and integers by less than a factor of two."""
    kind: list[object] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        own = type(value)
        if own is ndarray:
            kind += value.dtype, value.size.bit_length()
        elif own is bool or own is str:
            kind.append(value)
        elif own is int:
            kind.append(-1 - value.bit_length())
        elif own is list or own is tuple or own is dict:
            kind.append(kind_of(tensors.arrays_among([value]), {}))
        elif own is not float and is_plain_tensor(value) and not tensors.is_recording():
            needs_gradients = value.requires_grad and sys.modules["torch"].is_grad_enabled()
            kind += value.dtype, value.numel().bit_length(), value.layout, value.is_cpu, needs_gradients
        else:
            kind.append(own)
    return tuple(kind)


def _key_of_call(values: Sequence[Any], keywords: Sequence[Any]) -> Hashable:
    key = [*keywords]
    for value in values:
        key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (_key_of(value),)
    return tuple(key)


def _key_of(value: Any) -> object:
    """Equal for arguments that give the same replay. One that can change has only its type, and gives no replay."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return scalar_key(value)
    if kind is np.memmap:
        return kind, value.shape, value.strides, value.dtype
    if is_plain_tensor(value) and not tensors.is_recording():
        is_dense = value.layout is sys.modules["torch"].strided and not value.is_nested
        return (kind, value.shape, value.stride(), value.dtype) if is_dense else kind
    if kind is range:  # Two with the same items are equal.
        return kind, value.start, value.stop, value.step
    if kind is slice:
        return kind, *map(_key_of, leaves(value))
    if isinstance(value, tuple) and is_plain_tuple(kind):
        return kind, *map(_key_of, value)
    return (kind, value) if is_immutable(value) else kind


class Repeats:
    """One function's replays. The `shortcut` is for the last call, if that was small.

    On a GPU the launches themselves are replayed, under a key that is dropped when any of the guards fails.
    """

    def __init__(self, stats: FusionStats) -> None:
        self._stats, self.are_kept = stats, False
        self.shortcut: Shortcut | None = None
        self._replays: dict[Hashable, tuple[Replay, Shortcut | None, bool]] = {}
        self._gpu_key = object()
        self._gpu_guards: dict[Hashable, Callable[[], bool]] = {}

    def repeat(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        """The call's result, or `NotImplemented` if it has no replay."""
        values = [*args, *kwargs.values()] if kwargs else [*args]
        may_launch = self._gpu_guards and not tensors.are_watched(*values, out)
        if may_launch and (result := repeated(self._key_on_gpu(kwargs), values, out)) is not None:
            self._stats.fused_calls += 1
            return result
        if out is not None:
            values += [out] if type(out) is ndarray else items_of(out)
        found = self._replays.get(_key_of_call(values, [*kwargs, out is None]))
        if found is None:
            return NotImplemented
        replay, shortcut, on_tensors = found
        if on_tensors:
            values = _views_of(values)
        if not values or not replay.suits(values):
            return NotImplemented
        result = replay.run(values)
        self._stats.fused_calls += 1
        self.shortcut = shortcut
        if out is not None:
            if on_tensors:
                mark_written(out)
            return out
        return _as_tensors(result) if on_tensors else result

    def has(self, arguments: Arguments) -> bool:
        return self._key(arguments) in self._replays

    def keep(self, replay: Replay, run: Run, groups: Groups, arguments: Arguments) -> None:
        if arguments.on_gpu:
            # A replay of launches checks that `out` is apart from the arguments, and nothing else of the kind.
            count = len(arguments.args) + len(arguments.kwargs)
            writes_only_out = all(count <= slot < len(arguments.values) for slot in run.tape.written)
            if run.tape.tests_identity or not writes_only_out:
                return spoil_recording()
            self._gpu_guards = self._gpu_guards | {frozenset(run.tape.watched): replay.holds}
            self.are_kept = True
            return None
        on_tensors, values, shortcut = arguments.library == "torch", arguments.values, None
        # Arguments that overlapped in this call were read as one another, and the next call's may not.
        if not replay.suits(_views_of(values) if on_tensors else values):
            return None
        if len(replay.stages) == len(groups.fused) == 1 and not (on_tensors or arguments.kwargs):
            (bound,) = groups.fused
            shortcut = Shortcut(replay, bound, values) if Shortcut.suits(replay, bound, values) else None
        if len(self._replays) >= MAX_REPLAYS:
            self._replays = {}
        self._replays[self._key(arguments)], self.are_kept = (replay, shortcut, on_tensors), True
        return None

    def record_on_gpu(self, arguments: Arguments, run: Callable[[], Any]) -> Any:
        values = [*arguments.args, *arguments.kwargs.values()]
        if not any(map(is_on_gpu, values)):
            with arguments.on_their_device():
                return run()
        return recorded(self._key_on_gpu(arguments.kwargs), values, arguments.out, run)

    def _key_on_gpu(self, kwargs: dict[str, Any]) -> list[Any]:
        for holds in self._gpu_guards.values():
            if not holds():
                self._gpu_key, self._gpu_guards = object(), {}
                break
        return [self._gpu_key, *kwargs]

    @staticmethod
    def _key(arguments: Arguments) -> Hashable:
        return _key_of_call(arguments.values, [*arguments.kwargs, arguments.out is None])


def _views_of(values: Sequence[Any]) -> list[Any]:
    """Empty if a tensor cannot be viewed now. One that is passed twice has one view."""
    views = {id(value): tensors.view_if_plain(value, False) for value in values if is_tensor(value)}
    return [] if any(view is None for view in views.values()) else [views.get(id(value), value) for value in values]


def _as_tensors(result: Any) -> Any:
    made: dict[int, Any] = {}
    from_numpy = sys.modules["torch"].from_numpy
    return mapped(lambda leaf: made.setdefault(id(leaf), from_numpy(leaf)) if type(leaf) is ndarray else leaf, result)
