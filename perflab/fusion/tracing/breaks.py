"""Calls that are left to their library, between groups.

A trace needs the shapes of their results, and only running them tells. So what is recorded so far is run in NumPy,
on the real arguments, which it never changes. The shapes are remembered, and every later run checks them.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from perflab.core.problem import Spec
from perflab.fusion.graph import REDUCTIONS
from perflab.fusion.tracing.guards import is_immutable, key_of
from perflab.fusion.tracing.memory import Draft, Storage
from perflab.fusion.tracing.recorder import is_plain_array, users_line
from perflab.fusion.tracing.stages import Blank, Break, Part, Stage, View, fetch, mapped
from perflab.fusion.tracing.tracer import Tracer, TracingRecorder

MAX_REMEMBERED = 4096
# For each kind of call: the container of its results, and each one's spec and whether it is a scalar. It is None for
# a call that was seen once, since finding out costs as much as the call does.
_results: dict[Hashable, tuple[Any, list[tuple[Spec, bool]]] | None] = {}


class Breaks:
    """`leave` is the recorder's `unfused`. `on_host` gives the real arguments as NumPy's arrays.

    If it `waits`, a call that is seen for the first time ends the trace, and sets `may_succeed_later`.
    """

    def __init__(self, recorder: TracingRecorder, strict: bool, waits: bool, on_host: Callable[[], list[Any]]) -> None:
        self._recorder, self._strict, self._waits, self._on_host = recorder, strict, waits, on_host
        self._slots: list[Any] = []
        self._stages_run, self._errors = 0, np.geterr()
        self.may_succeed_later = False

    def leave(
        self, reason: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_excused: bool = False
    ) -> Any:
        recorder = self._recorder
        may_write = any(name.startswith(("out", "overwrite")) or name == "copy" for name in kwargs)
        if (self._strict and not is_excused) or may_write or recorder.shapeless or recorder.read_argument:
            recorder.stop(reason)
        described: list[Hashable] = [function, *kwargs]

        def source(leaf: Any) -> Any:
            if type(leaf) is Tracer and leaf.recorder is recorder:
                view = recorder.source_of(leaf.storage, leaf.window)
                described.append((Spec.of(leaf.shadow), leaf.is_scalar))
                return view.then(_as_scalar) if leaf.is_scalar else view
            parts = (leaf.start, leaf.stop, leaf.step) if type(leaf) is slice else leaf
            if not (is_plain_array(leaf) or is_immutable(parts)):
                recorder.stop(reason)
            described.append(float if type(leaf) is float else key_of(parts))
            return recorder.snapshot(leaf) if is_plain_array(leaf) else leaf

        arguments = mapped(source, (tuple(args), dict(kwargs)))
        if recorder.has_changed_arguments:
            recorder.stop(f"{reason}, after a write to an argument")
        errors = None if np.geterr() == self._errors else np.geterr()
        stage = Break(function, arguments, {}, reason, users_line(), errors)
        key = (*described, repr(mapped(lambda leaf: 0, arguments)))
        container, results = _results.get(key) or self._found(key, stage)

        specs, tracers = {recorder.new_slot(): spec for spec, _ in results}, []
        recorder.add_stage(stage._replace(results=specs))
        for slot, (spec, is_scalar) in zip(specs, results, strict=True):
            shadow = np.ndarray(spec.shape, spec.dtype, strides=None if recorder.on_gpu else spec.strides)
            tracers.append(Tracer(recorder, Storage(spec.shape, spec.dtype, None, slot, shadow), scalar=is_scalar))
        return container(tracers) if container else tracers[0]

    def _found(self, key: Hashable, stage: Break) -> tuple[Any, list[tuple[Spec, bool]]]:
        if len(_results) >= MAX_REMEMBERED:
            _results.clear()
        if self._waits and key not in _results:
            _results[key], self.may_succeed_later = None, True
            self._recorder.stop(stage.reason)
        self._waits = False
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                self._catch_up()
                result = _on_read_only(stage, self._slots)
        except Exception:
            # The function might catch it, and the trace would then hold for these values alone.
            self._recorder.stop(stage.reason)
        container = container_of(result)
        items = result if container else [result]
        if not all(isinstance(item, np.generic) or _is_new(item) for item in items):
            self._recorder.stop(stage.reason)
        _results[key] = found = container, [(Spec.of(item), isinstance(item, np.generic)) for item in items]
        return found

    def _catch_up(self) -> None:
        recorder, slots = self._recorder, self._slots
        slots += [] if slots else self._on_host()
        slots += [None] * (recorder.slots - len(slots))
        for stage in recorder.stages[self._stages_run :]:
            run_in_numpy(recorder.part_of(stage.entries) if isinstance(stage, Draft) else stage, slots)
            self._stages_run += 1


def container_of(result: Any) -> Callable[[Sequence[Any]], Any] | None:
    if type(result) in (tuple, list):
        return type(result)
    return result._make if isinstance(result, tuple) and hasattr(result, "_make") else None


def _as_scalar(array: Any) -> Any:
    return array[()]


def _on_read_only(stage: Break, slots: Sequence[Any]) -> Any:
    """So a function that writes to its argument raises, and one that gives a view of it is found out."""

    def read_only(leaf: Any) -> Any:
        if isinstance(leaf := fetch(leaf, slots) if type(leaf) is View else leaf, np.ndarray):
            (leaf := leaf.view()).flags.writeable = False
        return leaf

    args, kwargs = mapped(read_only, stage.arguments)
    if getattr(stage.function, "__name__", "") == "at":  # which pays no heed to the flag
        raise ValueError
    return stage.function(*args, **kwargs)


def _is_new(array: Any) -> bool:
    """And without gaps, so that it can have a shadow."""
    if type(array) is not np.ndarray or array.dtype.kind not in "biufc" or not array.dtype.isnative:
        return False
    return array.flags.writeable and array.transpose(np.argsort(array.strides)).flags.f_contiguous


def run_in_numpy(stage: Stage, slots: list[Any]) -> None:
    if isinstance(stage, Part):
        _interpret(stage, slots)
    elif isinstance(stage, Blank):
        slots[stage.slot] = np.ndarray(stage.spec.shape, stage.spec.dtype, strides=stage.spec.strides)
    else:
        result = stage.called(slots)
        for slot, item in zip(stage.results, result if container_of(result) else [result], strict=True):
            slots[slot] = np.asarray(item)


def _interpret(part: Part, slots: list[Any]) -> None:
    operands, values = part.arrays(slots), list[Any]()
    for function, arguments, dtype in part.graph.steps:
        given = [operands[arguments[0]]] if function == "operand" else [values[number] for number in arguments]
        if function in REDUCTIONS:
            terms = np.broadcast_to(given[0], part.shape)
            given = [getattr(terms, function.removeprefix("compensated_"))(part.axes, keepdims=True)]
        elif function not in ("operand", "cast"):
            name = function.removesuffix("_by_scalar")
            given = [(getattr(np, name, None) or getattr(sys.modules["scipy.special"], name))(*given)]
        values.append(np.asarray(given[0]).astype(dtype, copy=function == "operand"))
    for place, (output, number) in enumerate(zip(part.outputs, part.graph.outputs, strict=True)):
        shape = [1 if place in part.kept and axis in part.axes else n for axis, n in enumerate(part.shape)]
        if isinstance(output, int):
            slots[output] = np.empty(shape, values[number].dtype)
        fetch(output, slots)[...] = values[number]
