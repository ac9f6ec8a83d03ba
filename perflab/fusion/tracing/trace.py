"""One call of a function on lazy arrays, from its arguments to its result."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from perflab.core.errors import FusionError
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.arguments import Arguments, delivered
from perflab.fusion.graph import Graph
from perflab.fusion.refusals import Break, passing_refusal
from perflab.fusion.tracing.boundary import is_immutable
from perflab.fusion.tracing.memory import Array
from perflab.fusion.tracing.nested import containers, leaves, mapped
from perflab.fusion.tracing.proxy import held
from perflab.fusion.tracing.recorder import Unsupported
from perflab.fusion.tracing.run import Run, Stopped
from perflab.fusion.tracing.scope import obstacle_in
from perflab.fusion.tracing.tape import View
from perflab.runtime.arrays import views_of_out
from perflab.runtime.tensors import mark_written


def refusal_of(function: Callable[..., Any], arguments: Arguments) -> Break | None:
    """Why the whole call must run as it is written."""
    reason = obstacle_in(function.__code__) if type(function) is FunctionType else None
    return passing_refusal() or arguments.refusal() or (Break(reason) if reason else None)


def trace(run: Run, arguments: Arguments) -> Any:
    """The call's result. Raises `Stopped` if the run does."""
    with contextlib.closing(run.boundary) as boundary:
        try:
            result, is_delivered = _called(run, arguments)
        except BaseException as error:
            if not run.stop:
                # The caller sees the writes that were made before the error.
                boundary.leave()
                boundary.outward(error)
                raise
        run.has_ended = True
        if run.stop:
            run.memory.drop_writes()
        boundary.leave()
        if run.stop:
            raise Stopped(run.stop)
        _finish_tape(run, result)
        if is_delivered:
            mark_written(arguments.out)
            return arguments.out
        result = boundary.outward(result)
        return result if run.is_rehearsal else delivered(result, arguments.out, arguments.on_gpu)


def _called(run: Run, arguments: Arguments) -> tuple[Any, bool]:
    """The result as the function gives it, and whether it has been written to `out`."""
    inside = [run.boundary.inward(value, slot) for slot, value in enumerate(arguments.values)]
    if not all(_lazy([value]) or all(map(is_immutable, leaves(value))) for value in inside):
        run.tape.spoil("an argument that is neither an array nor a constant")
    items = [*map(run.boundary.inward, arguments.arrays)] if run.tape.obstacle else []
    for array in _lazy(inside + items):
        array.storage.is_traced = True
        with contextlib.suppress(Unsupported):
            run.memory.read(array)  # so that operands are numbered as the arguments are
    count, end = len(arguments.args), len(arguments.given)
    result = run.call(run.function, tuple(inside[:count]), dict(zip(arguments.kwargs, inside[count:end], strict=True)))
    for array in _lazy(leaves(result)):
        if array.mask:
            len(run.boundary.proxy_of(array))  # which takes the selection, as a break
    if arguments.out is not None:
        if _wrote_out(run, result, inside[end:], arguments):
            return None, True
        run.tape.spoil("an out that is not fused")
    return result, False


def _wrote_out(run: Run, result: Any, outs: Sequence[Any], arguments: Arguments) -> bool:
    """Has the loops write to `out` themselves, if both sides are lazy."""
    results = result if issubclass(type(result), tuple | list) else [result]
    sources, targets = _lazy(results), _lazy(outs)
    if len(sources) < len(results) or len(targets) < len(outs):
        return False
    views_of_out(arguments.out, [Spec.dense(each.shape, each.dtype) for each in sources], arguments.on_gpu, casts=True)
    try:
        for target in targets:
            run.memory.check_writable(target)
        # A result may be an argument handed back, and that argument one of the outputs.
        copies = [run.memory.copy(each) for each in sources]
    except Unsupported:
        return False
    for target, copy in zip(targets, copies, strict=True):
        run.memory.assign(target, copy)
    return True


def _finish_tape(run: Run, result: Any) -> None:
    """Gives it the result, unless a replay could not make that."""
    tape, views = run.tape, dict[int, View]()

    def view_of(leaf: Any) -> Any:
        if type(array := held(leaf)) is not Array:
            if not is_immutable(leaf):
                tape.spoil("a result that is neither an array nor a constant")
            return leaf
        if run.memory.library == "torch" and array.storage.slot in tape.inputs:
            tape.spoil("a result that is a tensor from outside, or a view of one")
        scalar = (operator.itemgetter(()),) if array.is_scalar else ()
        return views.setdefault(id(array), View(array.storage.slot, (*array.steps, *scalar)))

    template = mapped(view_of, result)
    if len({*map(id, containers(result))}) < len(containers(result)):
        tape.spoil("a list or a dict that is in the result twice")
    if tape.tests_identity and tape.outside:
        tape.spoil("a test of identity, beside an array that is not an argument")
    if not tape.obstacle:
        tape.result = template


def _lazy(values: Sequence[Any]) -> list[Array]:
    return [each for each in map(held, values) if type(each) is Array]


class SingleLoop(NamedTuple):
    """An operand is the place of an argument, or a constant."""

    graph: Graph
    shape: Shape
    operands: tuple[int | np.ndarray, ...]
    uses_shapes: bool

    def arrays(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [values[each] if isinstance(each, int) else each for each in self.operands]


def rehearse_loop(
    function: Callable[..., Any], values: Sequence[np.ndarray], out: np.ndarray | None = None
) -> tuple[Callable[[], bool], SingleLoop | Break]:
    """For a loop that other code will run: the function's guard, and the loop or the reason that it is not one.

    Nothing is computed, and the function has no effect.
    """
    arguments = Arguments(values, {}, out)
    run = Run(function, arguments, lambda run, part, arrays: part.interpret, strict=True, rehearsal=True)
    try:
        trace(run, arguments)
    except (Stopped, Exception) as error:
        run.stopped(Break(f"{type(error).__name__} while tracing"))
    tape, holds = run.tape, run.tape.guard.compiled()
    if reason := run.stop or (tape.obstacle and Break(tape.obstacle)):
        return holds, reason
    if len(tape.stages) != 1 or any(slot < len(values) for slot in tape.written):
        return holds, Break("a function that is not one loop, or that writes to its argument")
    if (operands := tape.stages[0].whole_operands(len(values))) is None:
        return holds, Break("a function that reads a view, or an array other than its argument")
    return holds, SingleLoop(tape.stages[0].part.graph, tape.stages[0].part.shape, operands, run.uses_shapes)


def single_loop(function: Callable[..., Any], values: Sequence[np.ndarray]) -> SingleLoop:
    loop = rehearse_loop(function, values)[1]
    if isinstance(loop, Break):
        raise FusionError(f"cannot make one loop of {function!r} because of {loop}")
    return loop
