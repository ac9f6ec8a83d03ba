"""One call of a function on lazy arrays, from its arguments to its result and its replay."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cuda.device import why_unavailable
from perflab.core.arguments import items_of
from perflab.core.errors import FusionError
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion import tensors
from perflab.fusion.errstate import raises_on_errors
from perflab.fusion.graph import Graph
from perflab.fusion.part import Part
from perflab.fusion.replay import Replay, Source, View
from perflab.fusion.tracing.indexing import Selection
from perflab.fusion.tracing.memory import Array
from perflab.fusion.tracing.recorder import Unsupported
from perflab.fusion.tracing.run import Break, Run, Stopped
from perflab.guards.proxies.boundary import is_immutable
from perflab.guards.proxies.nested import containers, leaves, mapped
from perflab.guards.proxies.proxy import Proxy, held_by
from perflab.guards.proxies.scope import obstacle_in
from perflab.runtime.arrays import beside, is_on_gpu, view_of, views_of_out
from perflab.runtime.tensors import is_tensor, mark_written

SWITCHED_OFF = ContextVar("fusion is off", default=os.environ.get("PERFLAB_FUSION", "").strip() == "0")
_OFF = Break("fusion is switched off", excused=True)
_RAISING = Break("an errstate that raises", excused=True)
WATCHED = Break("a tensor that torch is watching", excused=True)


def passing_refusal() -> Break | None:
    """Why nothing is fused on this thread just now."""
    return _OFF if SWITCHED_OFF.get() else _RAISING if raises_on_errors() else None


class Arguments:
    """`values` are the positional arguments, those passed by keyword, and then the arrays of our own `out=`.

    `arrays` are those among the arguments or their items.
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any = None) -> None:
        self.args, self.kwargs, self.out = args, kwargs, out
        self.values = [*args, *kwargs.values()]
        self.arrays = tensors.arrays_among(self.values)
        self.library = tensors.library_of(self.arrays)
        self.on_gpu = any(map(is_on_gpu, self.arrays))
        if out is not None:
            self.values += items_of(out)

    def refusal(self, function: Any) -> Break | None:
        """Why the whole call must run as it is written."""
        if refusal := passing_refusal():
            return refusal
        if tensors.are_watched(*self.arrays, *items_of(self.out)):
            return WATCHED
        if not self.arrays:
            return Break("no array among the arguments")
        for array in self.arrays:
            if isinstance(array, np.ndarray) and type(array) not in (np.ndarray, np.memmap):
                return Break(f"an argument of the array subclass {type(array).__name__}")
            if is_tensor(array) and array.is_cuda and (reason := why_unavailable(array.get_device())):
                return Break(reason)
        with self.on_their_device():
            for array in self.arrays:
                if is_tensor(array) and tensors.view_if_plain(array, array.is_cuda) is None:
                    return Break("a tensor that needs gradients, or that NumPy cannot view", excused=True)
                # A host array is refused, as CuPy refuses it, so that no copy goes unseen.
                if self.on_gpu and (array.ndim or is_on_gpu(array)):
                    view_of("an argument", array, True)
        reason = obstacle_in(function.__code__) if type(function) is FunctionType else None
        return Break(reason) if reason else None

    def on_their_device(self) -> AbstractContextManager[None]:
        return beside(next(filter(is_on_gpu, self.arrays), None))

    def as_written(self, function: Callable[..., Any]) -> Any:
        return tensors.delivered(function(*self.args, **self.kwargs), self.out, self.on_gpu)


def trace(run: Run, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Replay | None]:
    """The call's result, and its replay if it can be repeated without its Python. Raises `Stopped` if the run does."""
    boundary, tape = run.boundary, run.tape
    try:
        try:
            result, is_delivered = _called(run, function, arguments)
        except BaseException as error:
            if not run.outcome.stop:
                # The caller sees the writes that were made before the error.
                boundary.leave()
                boundary.outward(error)
                raise
        run.outcome.has_ended = True
        if run.outcome.stop:
            run.memory.drop_writes()
        elif boundary.scope.has_assignments():
            tape.spoil("an assignment to an outer variable")
        run.memory.flush()
        if run.outcome.stop:
            boundary.leave()
            raise Stopped(run.outcome.stop)
        replay = _replay_of(run, result, arguments, is_delivered)
        boundary.leave()
        result = boundary.outward(result)
        if is_delivered:
            mark_written(arguments.out)
            return arguments.out, replay
        return (result if run.is_rehearsal else tensors.delivered(result, arguments.out, arguments.on_gpu)), replay
    finally:
        boundary.close()
        tape.inputs = {}


def _called(run: Run, function: Callable[..., Any], arguments: Arguments) -> tuple[Any, bool]:
    """The result as the function gives it, and whether it has been written to `out`."""
    inside = [run.boundary.argument(value, slot) for slot, value in enumerate(arguments.values)]
    for value in inside:
        if _lazy(value) is None and not all(map(is_immutable, leaves(value))):
            run.tape.spoil("an argument that is neither an array nor a constant")
    given = inside + ([run.boundary.inward(each) for each in arguments.arrays] if run.tape.obstacle else [])
    for array in filter(None, map(_lazy, given)):
        array.storage.is_traced = True
        if array.dtype.kind in "biuf" and array.dtype.itemsize <= 8:
            run.memory.read(array)  # so that operands are numbered as the arguments are
    count, end = len(arguments.args), len(arguments.args) + len(arguments.kwargs)
    result = run.start(function, tuple(inside[:count]), dict(zip(arguments.kwargs, inside[count:end], strict=True)))
    for leaf in leaves(result):
        if type(leaf) is Proxy and type(held_by(leaf)) is Selection:
            len(leaf)  # which takes the selection, as a break
    if arguments.out is None or not _wrote_out(run, result, inside[end:], arguments):
        return result, False
    return None, True


def _wrote_out(run: Run, result: Any, outs: Sequence[Any], arguments: Arguments) -> bool:
    """Has the loops write to `out` themselves, if both sides are lazy."""
    results = [_lazy(each) for each in (result if issubclass(type(result), tuple | list) else [result])]
    sources, targets = list(filter(None, results)), list(filter(None, map(_lazy, outs)))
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


def _replay_of(run: Run, result: Any, arguments: Arguments, is_delivered: bool) -> Replay | None:
    tape, sources = run.tape, dict[int, View]()

    def source_of(leaf: Any) -> Any:
        if (array := _lazy(leaf)) is None:
            if not is_immutable(leaf):
                tape.spoil("a result that is neither an array nor a constant")
            return leaf
        if arguments.library == "torch" and array.storage.slot in tape.inputs:
            tape.spoil("a result that is a tensor from outside, or a view of one")
        scalar = (operator.itemgetter(()),) if array.is_scalar else ()
        return sources.setdefault(id(array), View(array.storage.slot, (*array.steps, *scalar)))

    template = mapped(source_of, result)
    if len({*map(id, containers(result))}) < len(containers(result)):
        tape.spoil("a list or a dict that is in the result twice")
    if arguments.out is not None and not is_delivered:
        tape.spoil("an out that is not fused")
    if tape.tests_identity and max(tape.inputs, default=0) >= len(arguments.values):
        tape.spoil("a test of identity, beside an array that is not an argument")
    return None if tape.obstacle else Replay(tape, arguments.values, template)


def _lazy(value: Any) -> Array | None:
    return held_by(value) if type(value) is Proxy and type(held_by(value)) is Array else None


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
    arguments, loops = Arguments(values, {}, out), list[tuple[Part, list[Source]]]()
    run = Run(arguments.values, "numpy", False, lambda _, part, __, sources: loops.append((part, sources)), True, True)
    try:
        trace(run, function, arguments)
    except Stopped:
        pass
    except Exception as error:
        run.stop(Break(f"{type(error).__name__} while tracing"))
    holds = run.tape.guard.compiled()
    if reason := run.outcome.stop or (run.tape.obstacle and Break(run.tape.obstacle)):
        return holds, reason
    if len(loops) != 1 or any(slot < len(values) for slot in run.tape.written):
        return holds, Break("a function that is not one loop, or that writes to its argument")
    ((part, sources),) = loops
    operands = sources[: len(part.graph.operand_types)]
    if any(isinstance(each, View) and (each.steps or each.slot >= len(values)) for each in operands):
        return holds, Break("a function that reads a view, or an array other than its argument")
    places = tuple(each.slot if isinstance(each, View) else each for each in operands)
    return holds, SingleLoop(part.graph, part.shape, places, run.outcome.uses_shapes)


def single_loop(function: Callable[..., Any], values: Sequence[np.ndarray]) -> SingleLoop:
    loop = rehearse_loop(function, values)[1]
    if isinstance(loop, Break):
        raise FusionError(f"cannot make one loop of {function!r} because of {loop}")
    return loop
