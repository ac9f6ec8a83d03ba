"""A trace bound to one call's shapes and strides: how it runs, with and without `out=`."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.backends.cuda import arrays
from perflab.core.arguments import items_of
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.ops.fusion.costs import costs_of, trace_seconds
from perflab.ops.fusion.op import FUSED, ON_CPU, ON_GPU, options_of
from perflab.ops.fusion.shortcut import Shortcut
from perflab.ops.fusion.tracing.trace import Part, Trace, split
from perflab.runtime.arrays import may_overlap, views_of_out
from perflab.runtime.call import Call, call

MAX_PATIENCE = 1000


def call_through(
    function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str], out: Any, on_gpu: bool = False
) -> Any:
    """The function as it is written, with its result copied to `out`."""
    args, kwargs = split(values, keywords)
    return delivered(function(*args, **kwargs), out, on_gpu)


def delivered(result: Any, out: Any, on_gpu: bool = False) -> Any:
    if out is None:
        return result
    results = [each if arrays.is_device_array(each) else np.asanyarray(each) for each in items_of(result)]
    outs = views_of_out(out, [*map(Spec.of, results)], on_gpu, casts=True)
    # A result may be an argument handed back, and that argument one of the outputs.
    copy = arrays.duplicate if on_gpu else np.copy
    apart = [copy(each) if any(may_overlap(each, target) for target in outs) else each for each in results]
    for each, target in zip(apart, outs, strict=True):
        arrays.transfer(each, target)
    return out


def stand_ins(values: Sequence[Any]) -> list[Any]:
    """For arrays on a GPU. A trace reads only shapes and types, so these have no memory behind them."""
    made = {id(v): np.broadcast_to(np.zeros((), v.dtype), v.shape) for v in values if arrays.is_device_array(v)}
    return [made.get(id(value), value) for value in values]


def loop_of(bound: Call) -> Any:
    """The `Loop` or `GpuLoop` that it would be built from."""
    kernel, problem, target = cast(Any, bound.plan[bound.plan.chosen].subject)
    return bound.cache.found((kernel.code, problem, bound.strides), lambda: kernel.code(problem, target, bound.strides))


class FusedCall:
    """`direct` is the short path for later calls like this one, set once the loop has run on the CPU.

    It takes an `out` that has `out_strides`. A small call also gets a `shortcut`. `saving` is the seconds that each
    fused call is predicted to save.
    """

    def __init__(self, trace: Trace, values: Sequence[Any], reusable: bool, on_gpu: bool) -> None:
        self.trace, self.reusable, self.on_gpu = trace, reusable and not trace.reaches_arrays, on_gpu
        self.direct: Callable[[Sequence[Any], Any], Any] | None = None
        self.out_strides: Shape | None = None
        self.shortcut: Shortcut | None = None
        self.skipped, self.patience = 0, 0.0
        self.tracing = sum(trace_seconds(part.graph) for part in trace.parts)
        self.costs = [costs_of(p.graph, tuple(a.shape for a in p.arrays(values)), p.shape) for p in trace.parts]
        self.saving = sum(costs.saving for costs in self.costs) - self.tracing * (not self.reusable)

    def wait(self, debt: float) -> None:
        """Let the next calls go straight to NumPy, since deciding again costs more than a small call does."""
        calls_to_repay = debt / self.saving - 1 if self.saving > 0 else MAX_PATIENCE
        self.skipped, self.patience = 0, min(2 * self.patience + 1, calls_to_repay, MAX_PATIENCE)

    def bound(self, values: Sequence[Any], out: Any) -> list[Call]:
        """One call for each part. A lone part writes to `out` itself."""
        parts, kernel, calls = self.trace.parts, ON_GPU if self.on_gpu else ON_CPU, []
        for part in parts:
            operands, own_out = self._operands(part, values), None if parts[1:] else out
            options = options_of(part.graph, part.shape, operands)
            calls.append(Call(FUSED, operands, options, own_out, kernel.name, None, resident=self.on_gpu).bind())
        results = self.trace.in_order([bound.results for bound in calls])
        if out is not None and parts[1:]:
            views_of_out(out, results, self.on_gpu, casts=True)
        for spec in results if out is None and not self.on_gpu else ():
            check_fits("the output", spec.shape, spec.dtype)
        return calls

    def run(self, calls: Sequence[Call], values: Sequence[Any], out: Any) -> Any:
        outputs = self.trace.in_order([bound.run() for bound in calls])
        if self.reusable and calls[0].is_dense and not (self.on_gpu or self.direct or calls[1:] or calls[0].is_empty):
            self._shorten(calls[0], values)
        if out is not None:
            return delivered(outputs, out, self.on_gpu) if calls[1:] else out
        return self.trace.result(outputs, values)

    def _operands(self, part: Part, values: Sequence[Any]) -> list[Any]:
        if not self.on_gpu:
            return part.arrays(values)
        given = (values[source] if isinstance(source, int) else source for source in part.operands)
        return [each if arrays.is_device_array(each) else np.asarray(each, order="C") for each in given]

    def _shorten(self, bound: Call, values: Sequence[Any]) -> None:
        trace, (part,), loop, result = self.trace, self.trace.parts, loop_of(bound), bound.results[0]
        sources = part.operands
        if any(given is not values[at] for given, at in zip(bound.given, sources, strict=True) if isinstance(at, int)):
            return
        options, key = options_of(part.graph, part.shape, bound.given), object()

        def outputs(values: Sequence[Any], out: Any = None) -> Any:
            operands = [values[at] if type(at) is int else at for at in sources]
            return call(FUSED, operands, options, out, ON_CPU.name, None, None, key)

        if trace.container or trace.scalars or trace.picks != (0,):
            self.direct = lambda values, out: trace.result(items_of(outputs(values)), values)
            return
        self.direct, self.out_strides = outputs, result.strides
        if Shortcut.suits(loop.walk, values):
            allocate = output_allocator(result.shape, result.dtype, result.steps)
            self.shortcut = Shortcut(loop.variant.compile(), loop.walk, values, sources, allocate)
