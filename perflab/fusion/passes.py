"""A graph with reductions as nests: its passes over one row or one strip of columns, which stays in cache."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from perflab.fusion.graph import TRANSCENDENTAL, Graph, Step
from perflab.fusion.steps import definitions_of
from perflab.loops.index import Index, size, stride
from perflab.loops.nest import Buffer, Defined, Element, Nest, Value, axis, elementwise_nest, prefetching, reducing

ROW, X = axis("row", size("rows")), axis("x", size("length"))
# The very next strip would be too near: unless the array is aligned, it shares a cache line with this one.
STRIPS_AHEAD = 3


def element_of(name: str, motion: str) -> Element:
    """An array's element at (row, x)."""
    return Buffer(name, strides=(stride(f"{name}_row"), _step_of(name, motion)))[ROW, 0 if motion == "broadcast" else X]


class Passes:
    """`nests` run in turn on each row, or on each `strip` of so many columns if the reductions go down them.

    `scratch` has the type of each buffer through which they hand values on. `moving` names the arrays that change along
    the reduced axis. A value that does not is worked out once. A transcendental that two passes need is saved by the
    first; anything cheaper is computed again.
    """

    def __init__(self, graph: Graph, motions: Mapping[str, str], moving: Collection[str], strip: int = 0) -> None:
        self.nests: list[Nest] = []
        self.scratch: dict[str, np.dtype] = {}
        self._graph, self._motions, self._moving, self._strip = graph, motions, moving, strip
        names = {n: f"in{step.arguments[0]}" for n, step in enumerate(graph.steps) if step.function == "operand"}
        self._known = {number: self._element(name) for number, name in names.items()}
        self._varying = graph.varying([place for place, name in enumerate(motions) if name in moving])

        terms = [graph.steps[number].arguments[0] for number in graph.reductions]
        outputs = {f"out{place}": number for place, number in enumerate(graph.outputs)}
        along = {name: number for name, number in outputs.items() if name in moving}
        for at, number in enumerate(graph.reductions):
            self._reduce(number, later=[*terms[at + 1 :], *along.values()])
        if along:
            self._hoist(along.values())
            self._write({self._element(name): number for name, number in along.items()})
        # These come last, since one may overwrite an operand that the passes need.
        if once := {self._element(name): number for name, number in outputs.items() if name not in along}:
            self._write(once)

        passes = [nest for nest in self.nests if len(nest.axes) == 2]
        streams = [name for name in moving if motions[name] == "contiguous"]
        # The later passes read nothing from memory, so they ask for what comes next meanwhile. A lone pass over a strip
        # must ask too, since the hardware's prefetchers do not follow it.
        if strip:
            prefetching(passes[:2][-1], *_ahead(streams, ROW, X + STRIPS_AHEAD * strip))
        elif passes[1:]:
            prefetching(passes[1], *_ahead(streams, ROW + 1, X))

    def _element(self, name: str) -> Element:
        motion = self._motions[name]
        if name in self._moving:
            return element_of(name, motion)
        if not self._strip:
            return Buffer(name, strides=(stride(f"{name}_row"),))[ROW]
        return Buffer(name, strides=(_step_of(name, motion),))[0 if motion == "broadcast" else X]

    def _reduce(self, number: int, later: Collection[int]) -> None:
        step = self._graph.steps[number]
        self._hoist(step.arguments)
        stem, needed = f"pass{len(self.nests)}_v", self._graph.needed(step.arguments, self._known)
        definitions = definitions_of(self._graph, needed, self._known, stem)
        costly = [n for n in needed if n not in self._known and self._graph.steps[n].function in TRANSCENDENTAL]
        again = self._graph.needed(later, {*self._known, *self._graph.reductions, *costly})
        saved = [(self._keep(n, varies=True), Defined(f"{stem}{n}")) for n in costly if n in again]
        nest = Nest(self._keep(number), Defined(f"{stem}{step.arguments[0]}"), [ROW if self._strip else X])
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

    def _keep(self, number: int, varies: bool = False) -> Element:
        """A value that `varies` along the reduced axis is saved for one row, or for one strip."""
        name, strip = f"{'saved' if varies else 'kept'}{number}", self._strip
        if strip and varies:
            element = Buffer(name, strides=(strip, 1))[ROW, X - strip * X.floor_divide(strip)]
        elif strip:
            element = Buffer(name, strides=(1,))[X]
        else:
            element = Buffer(name, strides=(0, 1))[ROW, X] if varies else Buffer(name, strides=(0,))[ROW]
        self.scratch[name], self._known[number] = self._graph.steps[number].dtype, element
        return element


def _step_of(name: str, motion: str) -> Index | int:
    return stride(f"{name}_step") if motion == "strided" else 1


def _ahead(names: Collection[str], row: Index, x: Index) -> list[Element]:
    return [Buffer(name, strides=(stride(f"{name}_row"), 1))[row, x] for name in names]


def _neutral(step: Step) -> float:
    if step.function not in ("max", "min"):
        return 0
    ends = (-math.inf, math.inf) if step.dtype.kind == "f" else (np.iinfo(step.dtype).min, np.iinfo(step.dtype).max)
    return ends[step.function == "min"]
