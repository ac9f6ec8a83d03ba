"""A group of steps over one shape, and how NumPy runs it while it has no compiled loop."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import REDUCTIONS, Graph, Step


class Part(NamedTuple):
    """One graph over one shape, with any reductions over `axes`.

    The outputs at the places in `kept` have the reduced shape. An array may lack leading axes of length one.
    """

    graph: Graph
    shape: Shape
    axes: Shape = ()
    kept: frozenset[int] = frozenset()

    def interpret(self, *arrays: Any) -> None:
        """Fills the outputs, which follow the operands, as the compiled loop would."""
        graph, values = self.graph, dict[int, Any]()
        last_use = {each: number for number, step in enumerate(graph.steps) for each in _steps_read(step)}
        with np.errstate(all="ignore"):
            for number, step in enumerate(graph.steps):
                if step.function == "operand":
                    # An operand that is also a result may be overwritten by another result.
                    is_exposed = number in graph.outputs and len(graph.outputs) > 1
                    values[number] = arrays[step.arguments[0]].astype(step.dtype, copy=is_exposed)
                    continue
                values[number] = self._computed(step.function, [values[each] for each in step.arguments], step.dtype)
                for each in {*step.arguments} - {*graph.outputs}:
                    if last_use[each] == number:
                        del values[each]
            for output, number in zip(arrays[len(graph.operand_types) :], graph.outputs, strict=True):
                output[...] = values[number]

    def _computed(self, function: str, given: list[Any], dtype: np.dtype) -> Any:
        if function == "cast":
            return given[0].astype(dtype)
        if function in REDUCTIONS:
            reduce = getattr(np.broadcast_to(given[0], self.shape), function.removeprefix("compensated_"))
            return reduce(self.axes, keepdims=True).astype(dtype, copy=False)
        name = function.removesuffix("_by_scalar")
        return (getattr(np, name, None) or getattr(sys.modules["scipy.special"], name))(*given)


def _steps_read(step: Step) -> tuple[int, ...]:
    return () if step.function == "operand" else step.arguments
