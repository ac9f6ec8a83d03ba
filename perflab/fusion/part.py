"""A group of steps over one shape, and how NumPy runs it while it has no compiled loop."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape
from perflab.fusion.graph import POSITION_REDUCTIONS, REDUCTIONS, Graph, Step
from perflab.fusion.torch_formulas import ACTIVATIONS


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
        graph, values, outputs = self.graph, dict[int, Any](), arrays[len(self.graph.operand_types) :]
        last_use = {each: number for number, step in enumerate(graph.steps) for each in _steps_read(step)}
        with np.errstate(all="ignore"):
            for number, step in enumerate(graph.steps):
                if step.function == "operand":
                    # An operand that is also a result may be overwritten by another result.
                    is_exposed = number in graph.outputs and len(outputs) > 1
                    values[number] = arrays[step.arguments[0]].astype(step.dtype, copy=is_exposed)
                    continue
                function, given = self._function_of(step), [values[each] for each in step.arguments]
                if graph.outputs == (number,) and isinstance(function, np.ufunc) and outputs[0].ndim == len(self.shape):
                    function(*given, out=outputs[0])
                    return
                values[number] = function(*given)
                for each in {*step.arguments} - {*graph.outputs}:
                    if last_use[each] == number:
                        del values[each]
            for output, number in zip(outputs, graph.outputs, strict=True):
                output[...] = values[number]

    def _function_of(self, step: Step) -> Callable[..., Any]:
        name = step.function.removeprefix("compensated_").removesuffix("_by_scalar")

        def reduce(terms: Any) -> Any:
            return getattr(np.broadcast_to(terms, self.shape), name)(self.axes, keepdims=True).astype(step.dtype)

        def locate(terms: Any) -> Any:
            last = np.moveaxis(np.broadcast_to(terms, self.shape), self.axes, range(-len(self.axes), 0))
            return np.expand_dims(getattr(last.reshape(*last.shape[: -len(self.axes)], -1), name)(-1), self.axes)

        if name == "cast":
            return methodcaller("astype", step.dtype)
        if name in REDUCTIONS:
            return locate if name in POSITION_REDUCTIONS else reduce
        return ACTIVATIONS.get(name) or getattr(np, name, None) or getattr(import_module("scipy.special"), name)


def _steps_read(step: Step) -> tuple[int, ...]:
    return () if step.function == "operand" else step.arguments
