"""One graph on operands of given shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Problem, Spec
from perflab.ops.fusion.costs import Costs, costs_of
from perflab.ops.fusion.graph import Graph
from perflab.ops.fusion.walk import Walk, memory_order, spread, strides_in_order


@dataclass(frozen=True)
class FusedProblem(Problem):
    """An operand with no axes is a number on the host, unless its place is in `on_gpu`.

    A problem that was made to be measured has its `formula`.
    """

    graph: Graph
    shape: Shape
    operands: tuple[Spec, ...] = field(repr=False)
    on_gpu: frozenset[int] = field(default=frozenset(), repr=False)
    formula: Any = field(default=None, repr=False, compare=False)

    operation = "fused"

    @staticmethod
    def of_arguments(*arguments: Any) -> FusedProblem:
        *operands, graph, shape, on_gpu = arguments
        return FusedProblem(graph, shape, tuple(operands), on_gpu)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        """The one that sets the speed of the arithmetic."""
        return np.dtype("float64" if any(step.dtype == np.float64 for step in self.graph.steps) else "float32")

    @property
    def inputs(self) -> tuple[Spec, ...]:
        return self.operands

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        """Their axes lie in the order of the operands', as NumPy's do."""
        order = memory_order(self.shape, [spread(self.shape, spec.shape, spec.strides) for spec in self.operands])
        steps = strides_in_order(self.shape, order)
        return tuple(Spec(self.shape, tuple(step * t.itemsize for step in steps), t) for t in self.graph.output_types)

    def walk(self, strides: Sequence[Shape]) -> Walk:
        """Through the operands and the outputs, given their strides in elements."""
        specs = (*self.operands, *self.outputs)
        sizes = [spec.dtype.itemsize for spec in specs]
        in_bytes = [
            spread(self.shape, spec.shape, tuple(step * size for step in steps))
            for spec, steps, size in zip(specs, strides, sizes, strict=True)
        ]
        return Walk.over(tuple(n or 1 for n in self.shape), memory_order(self.shape, in_bytes), in_bytes, sizes)

    @cached_property
    def costs(self) -> Costs:
        return costs_of(self.graph, tuple(spec.shape for spec in self.operands), self.shape)

    @property
    def flops(self) -> int:
        """None are counted: memory sets the limit."""
        return 0

    def random_inputs(self, seed: int = 0) -> list[np.ndarray]:
        return self.formula.part().arrays(self.formula.inputs(*self.shape, seed))

    def __str__(self) -> str:
        operands = ", ".join(f"{spec.dtype}{list(spec.shape)}" for spec in self.operands if spec.shape)
        return f"{self.formula.name if self.formula else 'a graph'}({operands})"
