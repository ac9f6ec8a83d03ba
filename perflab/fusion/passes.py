"""A graph with reductions as nests: its passes over one row, which the first of them brings into cache."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from perflab.fusion.graph import TRANSCENDENTAL, Graph, Step
from perflab.fusion.steps import definitions_of
from perflab.loops.index import Index, size, stride
from perflab.loops.nest import Buffer, Defined, Element, Nest, Value, axis, elementwise_nest, prefetching, reducing

ROW, X = axis("row", size("rows")), axis("x", size("length"))
# Two cache lines of float32, which is two strips with AVX2. Not tuned for the wider strips of AVX-512.
COLUMNS_AHEAD = 32


def element_of(name: str, motion: str, is_scalar: bool = False) -> Element:
    """An array's element at (row, x). A scalar one has no x at all."""
    row = stride(f"{name}_row")
    if is_scalar:
        return Buffer(name, strides=(row,))[ROW]
    step: Index | int = stride(f"{name}_step") if motion == "strided" else 1
    return Buffer(name, strides=(row, step))[ROW, 0 if motion == "broadcast" else X]


def down_columns(graph: Graph, motions: Mapping[str, str]) -> Nest:
    """For a graph whose one output is its one reduction, taken over the rows."""
    last, known = graph.steps[graph.outputs[0]], _operands(graph, motions)
    out = Buffer("out0", strides=(stride("out0_step") if motions["out0"] == "strided" else 1,))[X]
    definitions = definitions_of(graph, graph.needed(last.arguments), known, "v")
    nest = reducing(Nest(out, Defined(f"v{last.arguments[0]}"), [ROW]), last.function, _neutral(last), definitions)
    # The loop takes one strip of columns at a time, and the hardware's prefetchers do not follow that.
    operands = {name: motion for name, motion in motions.items() if name != "out0"}
    return prefetching(nest, *_ahead(operands, ROW, X + COLUMNS_AHEAD))


class RowPasses:
    """`nests` run in turn on each row. `scratch` has the type of each buffer through which they hand values on.

    A value that is the same along the row is worked out once, in one lane. A transcendental that two passes need is
    saved by the first; anything cheaper is computed again.
    """

    def __init__(self, graph: Graph, motions: Mapping[str, str]) -> None:
        self.nests: list[Nest] = []
        self.scratch: dict[str, np.dtype] = {}
        self._graph, self._known = graph, _operands(graph, motions)
        self._varying = graph.varying([n for n, motion in enumerate(motions.values()) if motion != "broadcast"])

        terms = [graph.steps[number].arguments[0] for number in graph.reductions]
        outputs = {f"out{place}": number for place, number in enumerate(graph.outputs)}
        along = {name: number for name, number in outputs.items() if motions[name] != "broadcast"}
        for at, number in enumerate(graph.reductions):
            self._reduce(number, later=[*terms[at + 1 :], *along.values()])
        if along:
            self._hoist(along.values())
            self._write({element_of(name, motions[name]): number for name, number in along.items()})
        # These come last, since one may overwrite an operand that the row needs.
        if once := {element_of(name, "", True): number for name, number in outputs.items() if name not in along}:
            self._write(once)
        # The later passes read nothing from memory, so they ask for the next row meanwhile.
        if later := [nest for nest in self.nests if "x" in nest.names][1:]:
            prefetching(later[0], *_ahead(motions, ROW + 1, X))

    def _reduce(self, number: int, later: Collection[int]) -> None:
        step = self._graph.steps[number]
        self._hoist(step.arguments)
        stem, needed = f"pass{len(self.nests)}_v", self._graph.needed(step.arguments, self._known)
        definitions = definitions_of(self._graph, needed, self._known, stem)
        costly = [n for n in needed if n not in self._known and self._graph.steps[n].function in TRANSCENDENTAL]
        again = self._graph.needed(later, {*self._known, *self._graph.reductions, *costly})
        saved = [(self._keep(n, along_row=True), Defined(f"{stem}{n}")) for n in costly if n in again]
        nest = Nest(self._keep(number), Defined(f"{stem}{step.arguments[0]}"), [X])
        self.nests.append(reducing(nest, step.function, _neutral(step), definitions, saved))

    def _hoist(self, wanted: Collection[int]) -> None:
        needed = [n for n in self._graph.needed(wanted, self._known) if n not in self._known]
        used = {*wanted, *(n for user in needed if user in self._varying for n in self._graph.steps[user].arguments)}
        if constant := [n for n in needed if n in used and n not in self._varying]:
            known = dict(self._known)
            self._write({self._keep(number): number for number in constant}, known)

    def _write(self, values: Mapping[Element, int], known: Mapping[int, Element] | None = None) -> None:
        stem, known = f"pass{len(self.nests)}_v", self._known if known is None else known
        definitions = definitions_of(self._graph, self._graph.needed(values.values(), known), known, stem)
        outputs: list[tuple[Element, Value]] = [(element, Defined(f"{stem}{n}")) for element, n in values.items()]
        self.nests.append(elementwise_nest(definitions, outputs))

    def _keep(self, number: int, along_row: bool = False) -> Element:
        name = f"{'saved' if along_row else 'kept'}{number}"
        self.scratch[name] = self._graph.steps[number].dtype
        self._known[number] = Buffer(name, strides=(0, 1))[ROW, X] if along_row else Buffer(name, strides=(0,))[ROW]
        return self._known[number]


def _operands(graph: Graph, motions: Mapping[str, str]) -> dict[int, Element]:
    names = {number: f"in{s.arguments[0]}" for number, s in enumerate(graph.steps) if s.function == "operand"}
    return {number: element_of(name, motions[name]) for number, name in names.items()}


def _ahead(motions: Mapping[str, str], row: Index, x: Index) -> list[Element]:
    moving = (name for name, motion in motions.items() if motion == "contiguous")
    return [Buffer(name, strides=(stride(f"{name}_row"), 1))[row, x] for name in moving]


def _neutral(step: Step) -> float:
    if step.function not in ("max", "min"):
        return 0
    ends = (-math.inf, math.inf) if step.dtype.kind == "f" else (np.iinfo(step.dtype).min, np.iinfo(step.dtype).max)
    return ends[step.function == "min"]
