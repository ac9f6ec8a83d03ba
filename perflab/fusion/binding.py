"""A group of steps as a compiled loop, for arrays of given shapes and strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from perflab.core.problem import Spec
from perflab.fusion.op import FUSED, ON_CPU, ON_GPU, options_of
from perflab.fusion.part import Part
from perflab.runtime.arrays import is_addressable, readable
from perflab.runtime.call import Call
from perflab.runtime.state import State


class BoundPart:
    """A part, for arrays with these shapes and strides. Making one compiles nothing, and keeps no array."""

    def __init__(self, part: Part, arrays: Sequence[Any], on_gpu: bool, one_thread: bool) -> None:
        self.part, self.on_gpu = part, on_gpu
        self._count = len(part.graph.operand_types)
        operands = arrays[: self._count]
        results = () if on_gpu else tuple(map(self._spec_of, arrays[self._count :]))
        self._options = options_of(part.graph, part.shape, operands, part.axes, part.kept, one_thread, results)
        self._takes_copies = not all(map(is_addressable, operands))
        if on_gpu:
            call = self._on_gpu(*arrays)
            self.strides = call.strides
        else:
            call = Call(FUSED, operands, self._options, None, ON_CPU.name, None).bind()
            self.strides = (*call.strides[: self._count], *(spec.steps for spec in results))
        self.plan, self.candidate = call.plan, call.plan[call.plan.chosen]
        kernel, problem, target = cast(Any, self.candidate.subject)
        self.costs, self.loop = problem.costs, kernel.code(problem, target, self.strides)
        self.variants = tuple(self.loop.variants)

    @staticmethod
    def of(part: Part, arrays: Sequence[Any], on_gpu: bool, one_thread: bool) -> BoundPart:
        layouts = [(type(array) is np.ndarray, array.shape, array.strides, array.dtype) for array in arrays]
        key = part, on_gpu, one_thread, *layouts
        return State.cache.found(key, partial(BoundPart, part, arrays, on_gpu, one_thread))

    @cached_property
    def run(self) -> Callable[..., Any]:
        """Takes the operands and then the outputs. An output may be an operand, but must not overlap one otherwise."""
        if self.on_gpu:
            return lambda *arrays: self._on_gpu(*arrays).run()
        run = self.candidate.build(self.strides).run
        if self._takes_copies:
            return lambda *arrays: run(*[readable(array, "cpu") for array in arrays])
        return run

    @property
    def is_one_plain_loop(self) -> bool:
        return not (self.on_gpu or self._takes_copies) and self.loop.is_one_call

    def _spec_of(self, output: np.ndarray) -> Spec:
        lacking = len(self.part.shape) - output.ndim
        return Spec((1,) * lacking + output.shape, (0,) * lacking + output.strides, output.dtype)

    def _on_gpu(self, *arrays: Any) -> Call:
        rank = len(self.part.shape)
        outputs = [each[(None,) * (rank - each.ndim)] if each.ndim < rank else each for each in arrays[self._count :]]
        return Call(FUSED, arrays[: self._count], self._options, outputs, ON_GPU.name, None, resident=True).bind()
