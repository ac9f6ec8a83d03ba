"""Runs a function on tracers, and hands back its stages or the reason that there are none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from perflab.backends.cuda import arrays
from perflab.fusion.tracing.breaks import Breaks, container_of
from perflab.fusion.tracing.guards import is_immutable
from perflab.fusion.tracing.masks import Selection
from perflab.fusion.tracing.memory import Storage
from perflab.fusion.tracing.reader import Reader
from perflab.fusion.tracing.rebinding import rebound
from perflab.fusion.tracing.recorder import Unsupported, Untraceable, is_plain_array
from perflab.fusion.tracing.stages import Break, Part, Stage, View, fetch
from perflab.fusion.tracing.torch_rules import TorchRecorder
from perflab.fusion.tracing.tracer import USE_OF_VALUES, WHOLE, Tracer, TracingRecorder

# Whose arrays the function was given. The trace sees NumPy's in their place.
Library = Literal["numpy", "cupy", "torch", "torch.cuda"]
ON_GPU = "cupy", "torch.cuda"
_FOREIGN_WRITE = "a write to an array that is neither"


class Constant(NamedTuple):
    value: Any


class Trace(NamedTuple):
    """`container` makes the result from `items`, or is None for a single one.

    `picks` has, for each item, the first that is the same object. The trace `is_particular` if it holds for this call
    alone. `written` are the arguments that it changes. `needs_numpy` says that tensors alone would not do.
    `copied_bytes` is the size of its copies of arrays that are not traced.
    """

    stages: Sequence[Stage]
    slots: int
    container: Callable[[Sequence[Any]], Any] | None
    items: Sequence[int | View | Constant]
    picks: Sequence[int]
    written: Sequence[int]
    is_particular: bool
    copied_bytes: int
    needs_numpy: bool = False

    @property
    def parts(self) -> list[Part]:
        return [stage for stage in self.stages if isinstance(stage, Part)]

    @property
    def breaks(self) -> list[Break]:
        return [stage for stage in self.stages if isinstance(stage, Break)]

    def result(self, slots: Sequence[Any]) -> Any:
        items = [item.value if isinstance(item, Constant) else fetch(item, slots) for item in self.items]
        return self.container([items[pick] for pick in self.picks]) if self.container else items[0]


class Refusal(NamedTuple):
    """`raised` says that the function raised an error, which may be its own fault and not the tracer's.

    One that is `excused` is no error, even with `strict=True`. One that is `provisional` may not be met again.
    """

    reason: str
    raised: bool = False
    excused: bool = False
    provisional: bool = False
    line: str = ""

    def __str__(self) -> str:
        return f"{self.reason}, at {self.line}" if self.line else self.reason


def split(values: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The last of `values` are passed by `keywords`."""
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def stand_ins(values: Sequence[Any]) -> list[Any]:
    """For arrays on a GPU. A trace reads only shapes and types, so these have no memory behind them."""
    made = {id(v): np.broadcast_to(np.zeros((), v.dtype), v.shape) for v in values if arrays.is_device_array(v)}
    return [made.get(id(value), value) for value in values]


class _Call(NamedTuple):
    values: Sequence[Any]
    keywords: Sequence[str]
    library: Library
    strict: bool
    shapeless: bool
    waits: bool
    reader: Reader


def trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    keywords: Sequence[str],
    library: Library = "numpy",
    strict: bool = False,
    shapeless: bool = False,
    waits: bool = False,
) -> Trace | Refusal:
    """Only arrays are traced: other arguments keep their values. For `waits`, see `Breaks`.

    A function with side effects is traced only if `strict`, where a refusal does not lead to a second run. It
    may write to its arguments by another name, so they are copied.
    """
    seen = stand_ins(values) if library in ON_GPU else values
    for value in seen:
        if isinstance(value, np.ndarray) and not is_plain_array(value):
            return Refusal(f"an argument of the array subclass {type(value).__name__}")
    if not any(map(is_plain_array, seen)):
        return Refusal("no array among the arguments")
    reader, foreign = Reader(function, *split(seen, keywords)), library != "numpy"
    if reason := reader.obstacle or (reader.effect if library.startswith("torch") or not strict else None):
        return Refusal(reason, excused=foreign)
    if foreign and "isinstance" in reader.words:
        return Refusal("a use of isinstance", excused=True)

    call = _Call(values, keywords, library, strict, shapeless, waits, reader)
    traced = _attempt(function, call)
    lost_sight = isinstance(traced, Refusal) and traced.reason.startswith((USE_OF_VALUES, _FOREIGN_WRITE))
    return _attempt(function, call, rebinds=True) if lost_sight and not (foreign or reader.effect) else traced


def _attempt(
    function: Callable[..., Any], call: _Call, rebinds: bool = False, on_views: bool = False
) -> Trace | Refusal:
    """`on_views` traces tensors by NumPy's rules."""
    reader, on_gpu, on_tensors = call.reader, call.library in ON_GPU, call.library.startswith("torch")
    seen, tests_identity = stand_ins(call.values) if on_gpu else call.values, "is" in reader.words
    # A new object for each float, so that the recorder can tell it from an equal literal.
    given = [value * 1.0 if type(value) is float and not tests_identity else value for value in seen]
    kind = TorchRecorder if on_tensors and not on_views else TracingRecorder
    recorder = kind(given, reader.writes or bool(reader.effect))
    recorder.shapeless, recorder.on_gpu = call.shapeless, on_gpu
    recorder.is_numpy = not on_gpu and kind is TracingRecorder
    if call.library != "numpy" or call.shapeless or reader.effect:
        recorder.against_argument_writes = "a write to an argument" + f", beside {reader.effect}" * bool(reader.effect)
    if reader.effect and on_gpu:
        behind, recorder.shapeless = dict(zip(map(id, seen), call.values, strict=True)), False

        def duplicated(array: np.ndarray) -> Any:
            if id(array) not in behind:
                recorder.stop(f"a view, beside {reader.effect}")
            return recorder.operand(arrays.duplicate(behind[id(array)]), array.shape, array.dtype)

        recorder.read_argument = duplicated
    elif reader.effect and not call.shapeless:
        recorder.read_argument = recorder.plain

    def on_host() -> list[Any]:
        return [arrays.download(value) if arrays.is_device_array(value) else value for value in call.values]

    breaks = Breaks(recorder, call.strict, call.waits and not call.strict, on_host)
    recorder.selection = Selection.of
    if kind is TracingRecorder:
        recorder.unfused = breaks.leave
    try:
        traced = _run(rebound(function, recorder) if rebinds else function, call.keywords, recorder, tests_identity)
    except (Untraceable, Unsupported) as refusal:
        reason, excused = recorder.refusal or str(refusal), recorder.is_excused
        return Refusal(reason, excused=excused, provisional=breaks.may_succeed_later, line=recorder.line)
    except Exception as error:
        return Refusal(recorder.refusal or f"{type(error).__name__} while tracing", raised=True)
    finally:
        # They refer back to it, and would keep the arguments until the collector came by.
        vars(recorder).pop("unfused", None)
        recorder.read_argument = None
    if recorder.refusal or recorder.live_tracers:
        reason = recorder.refusal or "an array that the function keeps after it returns"
        return Refusal(reason, provisional=breaks.may_succeed_later, line=recorder.line)
    if isinstance(recorder, TorchRecorder):
        if recorder.needs_numpy or (on_gpu and recorder.calls_numpy):
            again = _attempt(function, call, on_views=True)
            return again._replace(needs_numpy=True) if isinstance(again, Trace) else again
        if recorder.difference:
            return Refusal(f"torch's rules for {recorder.difference}", excused=True)
    if on_tensors and any(isinstance(item, View) and item.slot < len(given) for item in traced.items):
        return Refusal("a view of a tensor among the results", excused=True)
    return traced


def _run(function: Callable[..., Any], keywords: Sequence[str], recorder: TracingRecorder, shares: bool) -> Trace:
    """No tracer outlives this call, unless the function stored one.

    Unless it `shares`, an array that is passed twice gets two tracers, so that the trace serves two arrays too.
    """
    arguments, values = list[Any](), recorder.arguments
    for place, value in enumerate(values):
        if shares and (first := [*map(id, values)].index(id(value))) < place:
            value = arguments[first]
        elif is_plain_array(value):
            value = Tracer(recorder, Storage(value.shape, value.dtype, None, place, None if recorder.on_gpu else value))
            if value.storage.dtype.kind in "biuf" and value.storage.dtype.itemsize <= 8 and not recorder.read_argument:
                recorder.read(value.storage, WHOLE)  # so that operands are numbered as the arguments are
        arguments.append(value)
    args, kwargs = split(arguments, keywords)
    result = function(*args, **kwargs)
    container = container_of(result)
    outputs = list(result) if container else [result]
    tracers = [output for output in outputs if type(output) is Tracer]
    for output in outputs:
        if type(output) is Selection:
            len(output)
    if not (tracers or recorder.written) or not all(type(o) is Tracer or is_immutable(o) for o in outputs):
        raise recorder.refuse("a result that is not computed from the array arguments")
    if any(tracer.recorder is not recorder for tracer in tracers):
        raise recorder.refuse("an array kept from another call")
    stages = recorder.finish([tracer.storage for tracer in tracers])
    picks = [[*map(id, outputs)].index(id(output)) for output in outputs]
    items = [_source(output) if type(output) is Tracer else Constant(output) for output in outputs]
    is_particular = recorder.reaches_arrays or recorder.entangled
    written = sorted(recorder.written)
    return Trace(stages, recorder.slots, container, items, picks, written, is_particular, recorder.copied_bytes)


def _source(tracer: Tracer) -> int | View:
    steps: tuple[Any, ...] = (*tracer.window.steps, *[itemgetter(())] * tracer.is_scalar)
    return View(tracer.storage.slot, steps) if steps else tracer.storage.slot
