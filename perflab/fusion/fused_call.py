"""A trace bound to one call's shapes and strides: how it runs, with and without `out=`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from perflab.backends.cpu.memory import check_fits, output_allocator
from perflab.backends.cuda import arrays
from perflab.core.arguments import items_of
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.costs import STAGE_SECONDS, copy_seconds, costs_of, trace_seconds
from perflab.fusion.op import FUSED, ON_CPU, ON_GPU, options_of
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.tracing.breaks import container_of
from perflab.fusion.tracing.memory import are_entangled
from perflab.fusion.tracing.stages import Blank, Break, Part, View, fetch
from perflab.fusion.tracing.trace import Refusal, Trace, split
from perflab.runtime.arrays import may_overlap, views_of_out
from perflab.runtime.call import Call, call
from perflab.runtime.state import State

MAX_PATIENCE = 1000


class Diverged(Exception):
    """A call between groups did not do as it was traced to. No argument has been changed yet."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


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


def loop_of(bound: Call) -> Any:
    """The `Loop` or `GpuLoop` that it would be built from."""
    kernel, problem, target = cast(Any, bound.plan[bound.plan.chosen].subject)
    return bound.cache.found((kernel.code, problem, bound.strides), lambda: kernel.code(problem, target, bound.strides))


class Binding(NamedTuple):
    """A call for each part, and the arrays in the slots, which nothing has yet filled."""

    calls: list[Call]
    slots: list[Any]


class FusedCall:
    """`direct` is the short path for later calls like this one, set once the loops have run on the CPU.

    It takes an `out` that has `out_strides`. A small call also gets a `shortcut`. `saving` is the seconds that each
    fused call is predicted to save. `first_break` is why any of it is left to NumPy.
    """

    def __init__(self, trace: Trace, reusable: bool, on_gpu: bool) -> None:
        self.trace, self.reusable, self.on_gpu = trace, reusable and not trace.is_particular, on_gpu
        self.direct: Callable[[Sequence[Any], Any], Any] | None = None
        self.out_strides: Shape | None = None
        self.shortcut: Shortcut | None = None
        self.skipped, self.patience = 0, 0.0
        self.kind: tuple[object, ...] = ()
        parts, stages = trace.parts, trace.stages
        self.first_break = next((Refusal(each.reason, line=each.line) for each in trace.breaks), None)
        self.tracing = sum(trace_seconds(part.graph) for part in parts) + copy_seconds(trace.copied_bytes)
        self.costs = [costs_of(part.graph, part.operand_shapes, part.shape, part.axes, part.kept) for part in parts]
        self.staging = STAGE_SECONDS * max(len(stages) - 1, 0)
        self.saving = sum(costs.saving for costs in self.costs) - self.staging - self.tracing * (not self.reusable)
        self.pays = self.saving > self.tracing * self.reusable
        self.is_unconditional = not (trace.written or self.first_break)
        # One loop makes all the results, so it can write them to `out` itself.
        self._is_one_loop = len(stages) == 1 and bool(parts) and [*parts[0].outputs] == [*trace.items]
        self._keys, self._unfilled = [object() for _ in stages], [None] * trace.slots

    def suits(self, values: Sequence[Any]) -> bool:
        """Beyond its key: what it writes must be writable, and apart from the other arguments."""
        written = self.trace.written
        return all(values[place].flags.writeable for place in written) and not are_entangled(values, written)

    def wait(self, debt: float) -> None:
        """Let the next calls go straight to NumPy, since deciding again costs more than a small call does."""
        calls_to_repay = debt / self.saving - 1 if self.saving > 0 else MAX_PATIENCE
        self.skipped, self.patience = 0, min(2 * self.patience + 1, calls_to_repay, MAX_PATIENCE)

    def bound(self, values: Sequence[Any], out: Any) -> Binding:
        """Runs nothing, so what is wrong with `out` is found before any argument changes."""
        slots, calls = [*values, *self._unfilled], []
        if self._is_one_loop:
            calls = [self._bind(self.trace.parts[0], slots, out)]
            for spec in calls[0].results if out is None and not self.on_gpu else ():
                check_fits("the output", spec.shape, spec.dtype)
            return Binding(calls, slots)
        for stage in self.trace.stages:
            if isinstance(stage, Part):
                calls.append(
                    self._bind(stage, slots, self._outputs(stage, slots, self._bind(stage, slots).allocators()))
                )
            else:
                for slot, spec in [stage] if isinstance(stage, Blank) else stage.results.items():
                    slots[slot] = self._allocator(spec)()
        if out is not None:
            results = [
                each if hasattr(each, "dtype") else np.asarray(each) for each in items_of(self.trace.result(slots))
            ]
            views_of_out(out, [*map(Spec.of, results)], self.on_gpu, casts=True)
        return Binding(calls, slots)

    def run(self, binding: Binding, values: Sequence[Any], out: Any) -> Any:
        (calls, slots), may_shorten = binding, self.reusable and not (self.on_gpu or self.direct)
        if not self._is_one_loop:
            self.direct = self._in_stages if may_shorten else self.direct
            # A break brings arrays of its own, and a copy of an argument may be out of date by its turn.
            if self.first_break or not all(bound.runs_as_given for bound in calls):
                return delivered(self._in_stages(values, None), out, self.on_gpu)
            for bound in calls:
                bound.run()
            return delivered(self.trace.result(slots), out)
        outputs = calls[0].run()
        if may_shorten and calls[0].is_dense and calls[0].runs_as_given:
            self._shorten(calls[0], values)
        if out is not None:
            return out
        return self.trace.container(outputs) if self.trace.container else outputs[0]

    def _in_stages(self, values: Sequence[Any], out: None) -> Any:
        slots, cache = [*values, *self._unfilled], State.cache
        for stage, key in zip(self.trace.stages, self._keys, strict=True):
            if isinstance(stage, Break):
                self._leave_to_library(stage, slots)
            elif isinstance(stage, Blank):
                slots[stage.slot] = (cache.get(key) or cache.keep(key, self._allocator(stage.spec)))()
            elif ready := cache.get(key):
                ready[0].run(*[fetch(each, slots) for each in stage.operands], *self._outputs(stage, slots, ready[1]))
            else:
                allocators = self._bind(stage, slots).allocators()
                (bound := self._bind(stage, slots, self._outputs(stage, slots, allocators))).run()
                if self.reusable and bound.runs_as_given:
                    cache.keep(key, (bound.executable(), allocators))
        return self.trace.result(slots)

    def _leave_to_library(self, stage: Break, slots: list[Any]) -> None:
        try:
            result = stage.called(slots)
        except Exception:
            raise Diverged(Refusal(stage.reason, provisional=True, line=stage.line)) from None
        items = result if container_of(result) else [result]
        found = [(item.shape, item.dtype, self.on_gpu or item.strides) for item in items if hasattr(item, "strides")]
        if found != [(spec.shape, spec.dtype, self.on_gpu or spec.strides) for spec in stage.results.values()]:
            raise Diverged(Refusal(f"{stage.reason}, whose result's shape depends on the data", line=stage.line))
        for slot, item in zip(stage.results, items, strict=True):
            slots[slot] = item if self.on_gpu else np.asarray(item)

    def _allocator(self, spec: Spec) -> Callable[[], Any]:
        if self.on_gpu:
            return lambda: arrays.empty(spec.shape, spec.dtype, spec.steps)
        return output_allocator(spec.shape, spec.dtype, spec.steps)

    @staticmethod
    def _outputs(part: Part, slots: list[Any], allocators: Sequence[Callable[[], Any]]) -> list[Any]:
        for output, allocate in zip(part.outputs, allocators, strict=True):
            if type(output) is int:
                slots[output] = allocate()
        return [fetch(output, slots) for output in part.outputs]

    def _bind(self, part: Part, slots: Sequence[Any], out: Any = None) -> Call:
        if self.on_gpu:
            given = (fetch(source, slots) for source in part.operands)
            operands = [each if arrays.is_device_array(each) else np.asarray(each, order="C") for each in given]
        else:
            operands = part.arrays(slots)
        # BLAS's threads spin for a while after each call, and ours would wait for their cores.
        options = options_of(part.graph, part.shape, operands, part.axes, part.kept, one_thread=bool(self.first_break))
        kernel = ON_GPU if self.on_gpu else ON_CPU
        return Call(FUSED, operands, options, out, kernel.name, None, resident=self.on_gpu).bind()

    def _shorten(self, bound: Call, values: Sequence[Any]) -> None:
        container, (part,), loop, result = self.trace.container, self.trace.parts, loop_of(bound), bound.results[0]
        sources, key = part.operands, self._keys[0]
        if any(type(value) is np.memmap for value in values):
            return
        options = options_of(part.graph, part.shape, bound.given, part.axes, part.kept)

        def outputs(values: Sequence[Any], out: Any = None) -> Any:
            operands = [values[at] if type(at) is int else fetch(at, values) for at in sources]
            return call(FUSED, operands, options, out, ON_CPU.name, None, None, key)

        if container:
            self.direct = lambda values, out: container(items_of(outputs(values)))
            return
        self.direct, self.out_strides = outputs, result.strides
        if Shortcut.suits(loop.walk) and not part.axes and not any(type(source) is View for source in sources):
            allocate = output_allocator(result.shape, result.dtype, result.steps)
            self.shortcut = Shortcut(loop.variants[0].compile(), loop.walk, values, cast(Any, sources), allocate)
