"""One graph on operands of given shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Problem, Spec
from perflab.fusion.costs import Costs, costs_of
from perflab.fusion.graph import Graph
from perflab.fusion.walk import memory_order, spread, strides_in_order, walk_over

# NumPy spends more on starting a shorter row than on its elements.
_SHORT_ROW = 32


@dataclass(frozen=True)
class FusedProblem(Problem):
    """An operand with no axes is a number on the host, unless its place is in `on_gpu`.

    The graph's reductions are over `axes`. The outputs at the places in `kept` have length one along those.
    `results` say how the outputs lie, if that is settled. Otherwise they lie as NumPy's would.
    A problem that was made to be measured has its `formula`.
    """

    graph: Graph
    shape: Shape
    operands: tuple[Spec, ...] = field(repr=False)
    on_gpu: frozenset[int] = field(default=frozenset(), repr=False)
    axes: Shape = field(default=(), repr=False)
    kept: frozenset[int] = field(default=frozenset(), repr=False)
    one_thread: bool = field(default=False, repr=False)
    results: tuple[Spec, ...] = field(default=(), repr=False)
    formula: Any = field(default=None, repr=False, compare=False)

    operation = "fused"

    @staticmethod
    def of_arguments(*arguments: Any) -> FusedProblem:
        *operands, graph, shape, on_gpu, axes, kept, one_thread, results = arguments
        return FusedProblem(graph, shape, tuple(operands), on_gpu, axes, kept, one_thread, results)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """The one that sets the speed of the arithmetic."""
        return np.dtype("float64" if any(step.dtype == np.float64 for step in self.graph.steps) else "float32")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.operands

    @property
    def kept_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.shape))

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        if self.results:
            return self.results
        shapes = [self.kept_shape if place in self.kept else self.shape for place in range(len(self.graph.outputs))]
        return tuple(map(self.laid_like, shapes, self.graph.output_types))

    def laid_like(self, shape: Shape, dtype: np.dtype) -> Spec:
        """Its axes lie in the order of the operands', as those of NumPy's results do."""
        order = memory_order(self.shape, [spread(self.shape, spec.shape, spec.strides) for spec in self.operands])
        return Spec(shape, tuple(step * dtype.itemsize for step in strides_in_order(shape, order)), dtype)

    def laid_out(self, strides: Sequence[Shape]) -> list[Spec]:
        """The operands and the outputs, given their strides in elements."""
        return [
            Spec(spec.shape, tuple(step * spec.dtype.itemsize for step in steps), spec.dtype)
            for spec, steps in zip((*self.operands, *self.outputs), strides, strict=True)
        ]

    @cached_property
    def costs(self) -> Costs:
        walk = walk_over(self.shape, [*self.operands, *self.outputs])
        is_short = walk.lengths[0] < _SHORT_ROW and walk.lengths[1] > 1
        is_awkward = is_short or "strided" in walk.motions([False] * len(walk.steps))
        shapes = tuple(spec.shape for spec in self.operands)
        return costs_of(self.graph, shapes, self.shape, self.axes, self.kept, is_awkward)

    @property
    def flops(self) -> int:
        """None are counted: memory sets the limit."""
        return 0

    def random_inputs(self, seed: int = 0) -> list[np.ndarray]:
        if not self.formula:
            return super().random_inputs(seed)
        return self.formula.part().arrays(self.formula.inputs(*self.shape, seed))

    def __str__(self) -> str:
        operands = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in self.operands if spec.shape)
        return f"{self.formula.name if self.formula else 'a graph'}({operands})"
