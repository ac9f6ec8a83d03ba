"""From a graph to machine code, through the same lowering as the conv tiles."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from perflab.backends.cpu import compiler
from perflab.backends.cpu.printer import Signature, definition, print_program
from perflab.core.identity import loaded_digest
from perflab.core.target import Target
from perflab.loops.index import Index, size, stride
from perflab.loops.lowering import lower
from perflab.loops.nest import Buffer, Defined, Element, Nest, Operation, Value, axis, elementwise_nest
from perflab.loops.program import Program
from perflab.loops.schedule import MAX_LANES, Schedule
from perflab.ops.fusion.graph import Graph, Step

Motion = Literal["contiguous", "broadcast", "strided"]
_INTEGER_FORMS = "floor_divide", "remainder", "fmod", "power"


def span_of(target: Target) -> int:
    """Bytes that one step of a loop takes at once. A polynomial is one long chain, and several overlap."""
    return target.vector_bytes * target.registers // 8


class Variant(NamedTuple):
    """All that a loop is specialised on. `motions` say how each operand, then each output, moves along a row.

    The routine takes `rows`, `length`, the names in `direct`, and a table of the rest: an address, a row
    stride and a step for each array.
    """

    graph: Graph
    motions: tuple[Motion, ...]
    span_bytes: int
    direct: tuple[str, ...] = ()

    @property
    def lanes(self) -> int:
        widest = max(4 if step.dtype == np.float16 else step.dtype.itemsize for step in self.graph.steps)
        return min(self.span_bytes // widest, MAX_LANES)

    @property
    def buffers(self) -> dict[str, np.dtype]:
        return buffers_of(self.graph)

    def is_compiled(self) -> bool:
        return self.routine().is_compiled()

    def compile(self) -> int:
        return int(self.routine())

    def routine(self) -> compiler.Routine:
        def define() -> compiler.Definition:
            from perflab.backends.cpu.maths.library import FUNCTIONS

            return definition(_program(self), _signature(self), FUNCTIONS)

        return compiler.Routine("fused", lambda: _identity(self), define)

    def source(self) -> str:
        return print_program(_program(self), _signature(self))


def buffers_of(graph: Graph) -> dict[str, np.dtype]:
    groups = ("in", graph.operand_types), ("out", graph.output_types)
    return {f"{stem}{number}": dtype for stem, types in groups for number, dtype in enumerate(types)}


def _identity(variant: Variant) -> str:
    return f"{variant} {loaded_digest(_program)} {loaded_digest(_signature)}"


def _signature(variant: Variant) -> Signature:
    names = [name + part for name in variant.buffers for part in ("", "_row", "_step")]
    packed = ["" if name in variant.direct else name for name in names]
    return Signature("fused", ["rows", "length", *variant.direct], variant.buffers, packed)


def _program(variant: Variant) -> Program:
    row, x = axis("row", size("rows")), axis("x", size("length"))
    elements = {}
    for name, motion in zip(variant.buffers, variant.motions, strict=True):
        step: Index | int = {"contiguous": 1, "broadcast": 1}.get(motion) or stride(f"{name}_step")
        elements[name] = Buffer(name, strides=(stride(f"{name}_row"), step))[row, 0 if motion == "broadcast" else x]
    return lower(Schedule(nest_of(variant.graph, elements)).split("x", variant.lanes, "tail").vectorize("x_inner"))


def nest_of(graph: Graph, elements: Mapping[str, Element]) -> Nest:
    """For either device. `elements` says how each buffer is indexed."""
    names = [Defined(f"v{number}") for number in range(len(graph.steps))]
    values = [
        elements[f"in{step.arguments[0]}"] if step.function == "operand" else _operation(step, names, graph.steps)
        for step in graph.steps
    ]
    outputs = [(elements[f"out{place}"], names[number]) for place, number in enumerate(graph.outputs)]
    return elementwise_nest(list(zip(names, values, strict=True)), outputs)


def _operation(step: Step, names: Sequence[Value], steps: Sequence[Step]) -> Value:
    """Float16 is held as float32 and rounded after each step, as NumPy does."""
    function = step.function
    if function == "cast":
        narrows_twice = (steps[step.arguments[0]].dtype, step.dtype) == (np.float64, np.float16)
        function = "to_odd_float32" if narrows_twice else f"to_{'float32' if step.dtype == np.float16 else step.dtype}"
    elif function in _INTEGER_FORMS and step.dtype.kind != "f":
        function += "_integer"
    value = Operation(function, tuple(names[number] for number in step.arguments))
    return Operation("round_to_half", (value,)) if step.dtype == np.float16 else value
