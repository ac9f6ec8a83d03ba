"""Runs a function on tracers, and hands back its graphs or the reason that there are none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.ops.fusion.graph import Graph
from perflab.ops.fusion.tracing.reader import Reader
from perflab.ops.fusion.tracing.recorder import SCALAR_TYPES, Node, Untraceable, is_plain_array
from perflab.ops.fusion.tracing.torch_rules import TorchRecorder
from perflab.ops.fusion.tracing.tracer import Tracer, TracingRecorder

# Whose arrays the function was given. The trace sees NumPy's in their place.
Library = Literal["numpy", "cupy", "torch", "torch.cuda"]
ON_GPU = "cupy", "torch.cuda"


class Part(NamedTuple):
    """The outputs that share one shape, and so one loop. `places` are their positions in the result.

    An operand is an argument's position, or else an array.
    """

    graph: Graph
    operands: tuple[int | np.ndarray, ...]
    shape: Shape
    places: tuple[int, ...]

    def arrays(self, values: Sequence[Any]) -> list[np.ndarray]:
        return [np.asarray(values[source]) if isinstance(source, int) else source for source in self.operands]


class Trace(NamedTuple):
    """`container` makes the result from the outputs, or is None for a single one.

    `picks` finds each item of the result in `(*outputs, *arguments)`, since it may be an argument or an earlier
    item. `scalars` are the outputs that are NumPy scalars. `needs_numpy` says that tensors alone would not do.
    """

    parts: tuple[Part, ...]
    container: Callable[[Sequence[Any]], Any] | None
    picks: tuple[int, ...]
    scalars: frozenset[int]
    reaches_arrays: bool
    needs_numpy: bool = False

    def in_order(self, by_part: Sequence[Sequence[Any]]) -> list[Any]:
        """From an item for each output of each part, to their order in the result."""
        placed = {
            place: item
            for part, items in zip(self.parts, by_part, strict=True)
            for place, item in zip(part.places, items, strict=True)
        }
        return [placed[place] for place in range(len(placed))]

    def result(self, outputs: Sequence[Any], values: Sequence[Any]) -> Any:
        objects = [*outputs, *values]
        for place in self.scalars:
            objects[place] = objects[place][()]
        items = [objects[pick] for pick in self.picks]
        return self.container(items) if self.container else items[0]


class Refusal(NamedTuple):
    """`raised` says that the function raised an error, which may be its own fault and not the tracer's.

    One that is `excused` is no error, even with `strict=True`.
    """

    reason: str
    raised: bool = False
    excused: bool = False


def split(values: Sequence[Any], keywords: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The last of `values` are passed by `keywords`."""
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def trace(
    function: Callable[..., Any],
    values: Sequence[Any],
    keywords: Sequence[str],
    library: Library = "numpy",
    strict: bool = False,
    shapeless: bool = False,
    copy_behind: Callable[[np.ndarray], Any] | None = None,
) -> Trace | Refusal:
    """Only arrays are traced: other arguments keep their values.

    A function with side effects is traced only if `strict`, where a refusal does not lead to a second run. It
    may write to its arguments by another name, so they are copied: on a GPU, from `copy_behind` their stand-ins.
    """
    for value in values:
        if isinstance(value, np.ndarray) and not is_plain_array(value):
            return Refusal(f"an argument of the array subclass {type(value).__name__}")
    if not any(map(is_plain_array, values)):
        return Refusal("no array among the arguments")
    reader, foreign = Reader(function, *split(values, keywords)), library != "numpy"
    on_tensors = library.startswith("torch")
    if reason := reader.obstacle or (reader.effect if on_tensors or not strict else None):
        return Refusal(reason, excused=foreign)
    if foreign and "isinstance" in reader.words:
        return Refusal("a use of isinstance", excused=True)

    tests_identity = "is" in reader.words
    # A new object for each float, so that the recorder can tell it from an equal literal.
    given = [value * 1.0 if type(value) is float and not tests_identity else value for value in values]
    scalars, writes = [v for v in given if type(v) in SCALAR_TYPES], reader.writes or bool(reader.effect)
    recorder = (TorchRecorder if on_tensors else TracingRecorder)(scalars, writes)
    recorder.shapeless, recorder.is_numpy = shapeless, not foreign
    if reader.effect and copy_behind:
        recorder.read_argument = lambda array: recorder.operand(copy_behind(array), array.shape, array.dtype)
    elif reader.effect and not shapeless:
        recorder.read_argument = recorder.plain
    try:
        nodes, *form = _run(function, given, keywords, recorder, tests_identity)
    except Untraceable as refusal:
        return Refusal(recorder.refusal or str(refusal))
    except Exception as error:
        return Refusal(recorder.refusal or f"{type(error).__name__} while tracing", raised=True)
    if recorder.refusal or recorder.live_tracers:
        return Refusal(recorder.refusal or "an array that the function keeps after it returns")
    if isinstance(recorder, TorchRecorder):
        on_gpu = library == "torch.cuda"
        if recorder.needs_numpy or (on_gpu and recorder.calls_numpy):
            traced = trace(function, values, keywords, "cupy" if on_gpu else "numpy")
            return traced._replace(needs_numpy=True) if isinstance(traced, Trace) else traced
        if recorder.difference:
            return Refusal(f"torch's rules for {recorder.difference}", excused=True)

    parts = []
    for shape in dict.fromkeys(node.shape for node in nodes):
        places = tuple(place for place, node in enumerate(nodes) if node.shape == shape)
        graph, kept = Graph.reaching(recorder.steps, [nodes[place].step for place in places])
        parts.append(Part(graph, tuple(recorder.operands[number] for number in kept), shape, places))
    container, picks, scalar_outputs = form
    return Trace(tuple(parts), container, picks, scalar_outputs, recorder.reaches_arrays)


def _run(
    function: Callable[..., Any], values: list[Any], keywords: Sequence[str], recorder: TracingRecorder, shares: bool
) -> tuple[list[Node], Any, Any, Any]:
    """No tracer outlives this call, unless the function stored one.

    Unless it `shares`, an array that is passed twice gets two tracers, so that the trace serves two arrays too.
    """
    arguments: list[Any] = []
    for place, value in enumerate(values):
        if shares and (first := [*map(id, values)].index(id(value))) < place:
            value = arguments[first]
        elif is_plain_array(value):
            value = Tracer(recorder, recorder.operand(place, value.shape, value.dtype), source=value)
        arguments.append(value)
    args, kwargs = split(arguments, keywords)
    result = function(*args, **kwargs)
    container: Any = None
    if type(result) in (tuple, list):
        container = type(result)
    elif isinstance(result, tuple) and hasattr(result, "_make"):
        container = result._make
    outputs = list(result) if container else [result]
    if not outputs or any(type(output) is not Tracer for output in outputs):
        raise recorder.refuse("a result that is not computed from the array arguments")
    places = {id(output): place for place, output in enumerate((*outputs, *arguments))}
    scalars = frozenset(place for place, output in enumerate(outputs) if output.is_scalar)
    return [*map(recorder.unwrap, outputs)], container, tuple(places[id(output)] for output in outputs), scalars
