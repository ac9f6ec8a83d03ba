"""Runs a function on tracers, and hands back its graphs or the reason that there are none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import Graph
from perflab.fusion.recorder import Node, Untraceable, is_plain_array
from perflab.fusion.tracer import Tracer, TracingRecorder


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
    """`container` makes the result from the outputs, or is None for a single one."""

    parts: tuple[Part, ...]
    container: Callable[[Sequence[Any]], Any] | None
    reaches_arrays: bool

    def in_order(self, by_part: Sequence[Sequence[Any]]) -> list[Any]:
        """From an item for each output of each part, to their order in the result."""
        placed = {
            place: item
            for part, items in zip(self.parts, by_part, strict=True)
            for place, item in zip(part.places, items, strict=True)
        }
        return [placed[place] for place in range(len(placed))]

    def described(self) -> list[tuple[Shape, np.dtype]]:
        """Each output's shape and type."""
        return self.in_order([[(part.shape, dtype) for dtype in part.graph.output_types] for part in self.parts])

    def result(self, outputs: Sequence[Any]) -> Any:
        return self.container(outputs) if self.container else outputs[0]


class Refusal(NamedTuple):
    """`raised` says that the function raised an error, which may be its own fault and not the tracer's."""

    reason: str
    raised: bool = False


def trace(
    function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str], shapeless: bool = False
) -> Trace | Refusal:
    """The last of `values` are passed by `keywords`. Only arrays are traced: other arguments keep their values."""
    for value in values:
        if isinstance(value, np.ndarray) and not is_plain_array(value):
            return Refusal(f"an argument of the array subclass {type(value).__name__}")
    if not any(map(is_plain_array, values)):
        return Refusal("no array among the arguments")
    # A new object for each float, so that the recorder can tell it from an equal literal.
    given = [value * 1.0 if type(value) is float else value for value in values]
    recorder = TracingRecorder([value for value in given if np.isscalar(value)])
    recorder.shapeless = shapeless
    try:
        nodes, container = _run(function, given, keywords, recorder)
    except Untraceable as refusal:
        return Refusal(recorder.refusal or str(refusal))
    except Exception as error:
        return Refusal(recorder.refusal or f"{type(error).__name__} while tracing", raised=True)
    if recorder.refusal or recorder.live_tracers:
        return Refusal(recorder.refusal or "an array that the function keeps after it returns")

    parts = []
    for shape in dict.fromkeys(node.shape for node in nodes):
        places = tuple(place for place, node in enumerate(nodes) if node.shape == shape)
        graph, kept = Graph.reaching(recorder.steps, [nodes[place].step for place in places])
        parts.append(Part(graph, tuple(recorder.operands[number] for number in kept), shape, places))
    return Trace(tuple(parts), container, recorder.reaches_arrays)


def _run(
    function: Callable[..., Any], values: list[Any], keywords: Sequence[str], recorder: TracingRecorder
) -> tuple[list[Node], Any]:
    """No tracer outlives this call, unless the function stored one."""
    arguments = [
        Tracer(recorder, recorder.operand(place, value.shape, value.dtype), borrowed=True)
        if is_plain_array(value)
        else value
        for place, value in enumerate(values)
    ]
    split = len(arguments) - len(keywords)
    result = function(*arguments[:split], **dict(zip(keywords, arguments[split:], strict=True)))
    container: Any = None
    if type(result) in (tuple, list):
        container = type(result)
    elif isinstance(result, tuple) and hasattr(result, "_make"):
        container = result._make
    outputs = list(result) if container else [result]
    if not outputs or any(type(output) is not Tracer for output in outputs):
        raise recorder.refuse("a result that is not computed from the array arguments")
    return [recorder.unwrap(output) for output in outputs], container
