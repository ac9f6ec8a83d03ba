"""From a graph to machine code, through the same lowering as the conv tiles."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu import compiler
from perflab.backends.cpu.printer import Signature, definition, print_program
from perflab.core.identity import loaded_digest
from perflab.core.target import Target
from perflab.fusion.graph import Graph
from perflab.fusion.passes import Passes, element_of
from perflab.fusion.steps import nest_of
from perflab.loops.lowering import lower
from perflab.loops.nest import Nest
from perflab.loops.program import Program
from perflab.loops.schedule import MAX_LANES, Schedule, across_lanes
from perflab.loops.walk import Motion


def span_of(target: Target) -> int:
    """Bytes that one step of a loop takes at once. A polynomial is one long chain, and several overlap."""
    return target.vector_bytes * target.registers // 8


class Variant(NamedTuple):
    """All that a loop is specialised on. `motions` say how each operand, then each output, moves along a row.

    Reductions are along each row, unless they go `down` the columns. That then says which arrays move that way.

    The routine takes `rows`, `length` and a table: an address, a row stride and a step for each array, and then an
    address for each buffer of `scratch`.
    """

    graph: Graph
    motions: tuple[Motion, ...]
    span_bytes: int
    down: tuple[bool, ...] = ()

    @property
    def lanes(self) -> int:
        """The widest step fills the span. Totals do not count, and a sum's widened terms may fill two spans."""
        graph, steps = self.graph, self.graph.steps
        varying = graph.varying([number for number, motion in enumerate(self.motions) if motion != "broadcast"])
        widths = [4 if step.dtype == np.float16 else step.dtype.itemsize for step in steps]
        for term in {steps[number].arguments[0] for number in graph.reductions}:
            if steps[term].function == "cast" and widths[term] > widths[steps[term].arguments[0]]:
                widths[term] //= 2
        counted = [widths[number] for number in varying] if graph.reductions and varying else widths
        return min(self.span_bytes // max(counted), MAX_LANES)

    @property
    def buffers(self) -> dict[str, np.dtype]:
        return buffers_of(self.graph)

    @property
    def scratch(self) -> dict[str, np.dtype]:
        return _passes(self).scratch if self.graph.reductions else {}

    @property
    def moves_along_reduction(self) -> tuple[bool, ...]:
        """For each array. With no reduction, it says which move along a row."""
        return self.down or tuple(motion != "broadcast" for motion in self.motions)

    def scratch_bytes(self, rows: int, length: int) -> list[int]:
        """Of each buffer, for a call of this size."""
        saved, kept = (rows * self.lanes, length) if self.down else (length, 1)
        return [dtype.itemsize * (saved if name.startswith("saved") else kept) for name, dtype in self.scratch.items()]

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
    packed = [name + part for name in variant.buffers for part in ("", "_row", "_step")]
    types = variant.buffers | variant.scratch
    # A strip is several vectors wide already, so unrolling the loop down it would only lengthen the compile.
    unroll = 1 if variant.down else None
    return Signature("fused", ["rows", "length"], types, [*packed, *variant.scratch], unroll=unroll)


@lru_cache(256)
def _passes(variant: Variant) -> Passes:
    motions = dict(zip(variant.buffers, variant.motions, strict=True))
    moving = [name for name, moves in zip(motions, variant.moves_along_reduction, strict=True) if moves]
    return Passes(variant.graph, motions, moving, strip=variant.lanes if variant.down else 0)


def _program(variant: Variant) -> Program:
    def in_vectors(nest: Nest) -> Schedule:
        if "x" not in nest.names:
            return Schedule(nest)
        schedule = across_lanes(Schedule(nest).split("x", variant.lanes, "tail"), "x_inner")
        return schedule.reorder("x_outer", "row", "x_inner") if variant.down and "row" in nest.names else schedule

    if variant.graph.reductions:
        return lower(*map(in_vectors, _passes(variant).nests))
    elements = {name: element_of(name, motion) for name, motion in zip(variant.buffers, variant.motions, strict=True)}
    return lower(in_vectors(nest_of(variant.graph, elements)))
