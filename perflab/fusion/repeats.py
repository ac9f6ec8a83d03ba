"""Recognises a call: as one of a kind, which share their timings, or as a repeat, which can skip its Python."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from perflab.backends.cuda.recording import spoil_recording
from perflab.core.arguments import items_of
from perflab.core.guard import ABSENT
from perflab.fusion.arguments import Arguments, are_watched, arrays_among, is_recording
from perflab.fusion.binding import BoundPart
from perflab.fusion.replay import Replay
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.tracing.boundary import is_immutable
from perflab.fusion.tracing.nested import is_plain_tuple, items_in
from perflab.fusion.tracing.recorder import SCALAR_TYPES, scalar_key
from perflab.fusion.tracing.tape import Tape
from perflab.runtime.arrays import is_on_gpu
from perflab.runtime.replay import recorded, repeated
from perflab.runtime.tensors import is_plain_tensor, mark_written

MAX_REPLAYS = 256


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
            kind.append(kind_of(arrays_among([value]), {}))
        elif own is not float and is_plain_tensor(value) and not is_recording():
            needs_gradients = value.requires_grad and sys.modules["torch"].is_grad_enabled()
            kind += value.dtype, value.numel().bit_length(), value.layout, value.is_cpu, needs_gradients
        else:
            kind.append(own)
    return tuple(kind)


def _key_of_call(values: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Hashable:
    key = [*kwargs, out is None]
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
    if is_plain_tensor(value) and not is_recording():
        is_dense = value.layout is sys.modules["torch"].strided and not value.is_nested
        return (kind, value.shape, value.stride(), value.dtype) if is_dense else kind
    if kind is range:  # Two with the same items are equal.
        return kind, value.start, value.stop, value.step
    if kind is slice or is_plain_tuple(kind):
        return kind, *map(_key_of, items_in(value) or ())
    return (kind, value) if is_immutable(value) else kind


class Repeats:
    """One function's replays. The `shortcut` is for the last call, if that was small.

    On a GPU the launches themselves are replayed, under a key that is dropped when any of the guards fails.
    """

    def __init__(self) -> None:
        self.are_kept = False
        self.shortcut: Shortcut | None = None
        self._replays: dict[Hashable, tuple[Replay, Shortcut | None]] = {}
        self._gpu_key = object()
        self._gpu_guards: dict[Hashable, Callable[[], bool]] = {}

    def repeat(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> Any:
        """The call's result, or `ABSENT` if it has no replay."""
        values = [*args, *kwargs.values()] if kwargs else [*args]
        may_launch = self._gpu_guards and not are_watched(*values, out)
        if may_launch and (result := repeated(self._key_on_gpu(kwargs), values, out)) is not None:
            return result
        if out is not None:
            values += [out] if type(out) is ndarray else items_of(out)
        replay, shortcut = self._replays.get(_key_of_call(values, kwargs, out), (None, None))
        if replay is None or (slots := replay.slots_for(values)) is None:
            return ABSENT
        result, self.shortcut = replay.run(slots), shortcut
        if out is None:
            return result
        if replay.on_tensors:
            mark_written(out)
        return out

    def has(self, arguments: Arguments) -> bool:
        return _key_of_call(arguments.values, arguments.kwargs, arguments.out) in self._replays

    def keep(self, tape: Tape, loops: Collection[BoundPart], arguments: Arguments) -> None:
        """`loops` are the call's groups that ran compiled."""
        if arguments.on_gpu:
            # A replay of launches checks that `out` is apart from the arguments, and nothing else of the kind.
            if tape.tests_identity or not tape.written <= {*range(len(arguments.given), len(arguments.values))}:
                return spoil_recording()
            self._gpu_guards, self.are_kept = self._gpu_guards | {frozenset(tape.watched): tape.guard.compiled()}, True
            return None
        replay, values, shortcut = Replay(tape, arguments), arguments.values, None
        # Arguments that overlapped in this call were read as one another, and the next call's may not.
        if replay.slots_for(values) is None:
            return None
        if len(tape.stages) == len(loops) == 1 and not (replay.on_tensors or arguments.kwargs):
            (bound,) = loops
            shortcut = Shortcut(replay, bound, values) if Shortcut.suits(replay, bound, values) else None
        if len(self._replays) >= MAX_REPLAYS:
            self._replays = {}
        self._replays[_key_of_call(values, arguments.kwargs, arguments.out)], self.are_kept = (replay, shortcut), True
        return None

    def record_on_gpu(self, arguments: Arguments, run: Callable[[], Any]) -> Any:
        if not any(map(is_on_gpu, arguments.given)):
            with arguments.on_their_device():
                return run()
        return recorded(self._key_on_gpu(arguments.kwargs), arguments.given, arguments.out, run)

    def _key_on_gpu(self, kwargs: dict[str, Any]) -> list[Any]:
        for holds in self._gpu_guards.values():
            if not holds():
                self._gpu_key, self._gpu_guards = object(), {}
                break
        return [self._gpu_key, *kwargs]
