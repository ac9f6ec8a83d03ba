"""A graph's steps as the values of a nest, for either device."""

from collections.abc import Iterable, Mapping

import numpy as np

from perflab.fusion.graph import Graph
from perflab.loops.nest import Defined, Element, Nest, Operation, Value, elementwise_nest

_INTEGER_FORMS = "floor_divide", "remainder", "fmod", "power"


def nest_of(graph: Graph, elements: Mapping[str, Element]) -> Nest:
    """For a graph with no reduction. `elements` says how each buffer is indexed."""
    known = {n: elements[f"in{step.arguments[0]}"] for n, step in enumerate(graph.steps) if step.function == "operand"}
    outputs = [(elements[f"out{place}"], Defined(f"v{number}")) for place, number in enumerate(graph.outputs)]
    return elementwise_nest(definitions_of(graph, range(len(graph.steps)), known, "v"), outputs)


def definitions_of(
    graph: Graph, numbers: Iterable[int], known: Mapping[int, Value], stem: str
) -> list[tuple[Defined, Value]]:
    """A step is read if it is `known`, and otherwise computed."""
    return [(Defined(f"{stem}{n}"), known[n] if n in known else _operation(graph, n, stem)) for n in numbers]


def _operation(graph: Graph, number: int, stem: str) -> Value:
    """Float16 is held as float32 and rounded after each step, as NumPy does."""
    function, arguments, dtype = graph.steps[number]
    if function == "cast":
        narrows_twice = (graph.steps[arguments[0]].dtype, dtype) == (np.float64, np.float16)
        function = "to_odd_float32" if narrows_twice else f"to_{'float32' if dtype == np.float16 else dtype}"
    elif function in _INTEGER_FORMS and dtype.kind != "f":
        function += "_integer"
    value = Operation(function, tuple(Defined(f"{stem}{argument}") for argument in arguments))
    return Operation("round_to_half", (value,)) if dtype == np.float16 else value
