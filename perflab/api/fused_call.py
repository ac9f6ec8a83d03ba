"""A trace bound to one call's shapes and strides: how it runs, with and without `out=`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perflab.api.arrays import native, view_of_out, writes_safely
from perflab.backends.cpu.memory import check_fits
from perflab.backends.cpu.pool import current_target
from perflab.fusion.costs import trace_seconds
from perflab.fusion.loop import Loop, loop_for
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.trace import Trace, split

MOST_PATIENCE = 1000


def call_through(function: Callable[..., Any], values: Sequence[Any], keywords: Sequence[str], out: Any) -> Any:
    """The function as it is written, with its result copied to `out`."""
    args, kwargs = split(values, keywords)
    return delivered(function(*args, **kwargs), out)


def items_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def delivered(result: Any, out: Any) -> Any:
    if out is None:
        return result
    results = [np.asanyarray(each) for each in items_of(result)]
    _copy_out(results, checked_outs(out, [(each.shape, each.dtype) for each in results]))
    return out


def checked_outs(
    out: Any, results: Sequence[tuple[tuple[int, ...], np.dtype]], view: Callable[..., Any] = view_of_out
) -> list[Any]:
    outs = items_of(out)
    if len(outs) != len(results):
        raise ValueError(f"out has {len(outs)} array(s), but the function returns {len(results)}")
    arrays = [view(each, shape) for each, (shape, _) in zip(outs, results, strict=True)]
    for array, (_, dtype) in zip(arrays, results, strict=True):
        if not np.can_cast(dtype, array.dtype, "same_kind"):
            raise TypeError(f"out has dtype {array.dtype}, which cannot hold a result of dtype {dtype}")
    return arrays


def _copy_out(results: Sequence[np.ndarray], outs: Sequence[np.ndarray]) -> None:
    # A result may be an argument handed back, and that argument one of the outputs.
    apart = [r.copy() if len(outs) > 1 and any(np.may_share_memory(r, o) for o in outs) else r for r in results]
    for result, out in zip(apart, outs, strict=True):
        out[...] = result


class FusedCall:
    """`direct` is the short path for later calls like this one, set once the loop has run. A small call
    also gets a `shortcut`."""

    def __init__(self, trace: Trace, values: Sequence[Any], reusable: bool) -> None:
        self.trace, self.reusable = trace, reusable and not trace.reaches_arrays
        self.direct: Callable[[tuple[Any, ...]], Any] | None = None
        self.shortcut: Shortcut | None = None
        self.skipped, self.patience = 0, 0.0
        self.loops = [loop_for(p.graph, p.shape, p.arrays(values), (), current_target()) for p in trace.parts]
        saving = sum(loop.costs.saving for loop in self.loops)
        self.saving_after_tracing = saving - sum(trace_seconds(part.graph) for part in trace.parts)
        self.saving = saving if self.reusable else self.saving_after_tracing

    def wait(self, debt: float) -> None:
        """Let the next calls go straight to NumPy, since deciding again costs more than a small call does."""
        calls_to_repay = debt / self.saving - 1 if self.saving > 0 else MOST_PATIENCE
        self.skipped, self.patience = 0, min(2 * self.patience + 1, calls_to_repay, MOST_PATIENCE)

    def prepared(self, values: Sequence[Any], out: Any) -> tuple[list[Loop], Callable[[], Any]]:
        """The loops that this call needs, and a function that runs them."""
        parts, outs = self.trace.parts, self._outs(out)
        operands = [[native("an argument", array) for array in part.arrays(values)] for part in parts]
        in_place = len(parts) == 1 and all(
            array.dtype == dtype and writes_safely(array, [*operands[0], *outs[:place]], elementwise=True)
            for place, (array, dtype) in enumerate(zip(outs, parts[0].graph.output_types, strict=False))
        )
        given = outs if in_place else []
        loops = [
            loop_for(p.graph, p.shape, arrays, given, current_target())
            for p, arrays in zip(parts, operands, strict=True)
        ]

        def run() -> Any:
            results = [loop.run(arrays, given) for loop, arrays in zip(loops, operands, strict=True)]
            if out is None and loops == self.loops and self.reusable and not self.direct:
                self.direct = self._short_path(values)
            if given:
                return out
            outputs = self.trace.in_order(results)
            return self.trace.result(outputs, values) if out is None else delivered(outputs, out)

        return loops, run

    def _outs(self, out: Any) -> list[np.ndarray]:
        described = self.trace.described()
        if out is None:
            for shape, dtype in described:
                check_fits("the output", shape, dtype)
        return [] if out is None else checked_outs(out, described)

    def _short_path(self, values: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any] | None:
        (part, *others), loop = self.trace.parts, self.loops[0]
        if others or loop.is_empty or not part.shape or any(native("", a) is not a for a in part.arrays(values)):
            return None
        constants = tuple(source for source in part.operands if not isinstance(source, int))
        spare = iter(range(len(values), len(values) + len(constants) + len(part.places)))
        places = [source if isinstance(source, int) else next(spare) for source in part.operands]
        run, allocators = loop.job((*places, *spare)).run, loop.allocators
        allocate, is_single = allocators[0], not self.trace.container and self.trace.picks == (0,)
        if is_single and Shortcut.suits(loop.walk, values):
            self.shortcut = Shortcut(loop.variant.compile(), loop.walk, values, part.operands, allocate)

        def one_output(values: tuple[Any, ...]) -> np.ndarray:
            result = allocate()
            run(*values, *constants, result)
            return result

        def several_outputs(values: tuple[Any, ...]) -> Any:
            results = [allocate() for allocate in allocators]
            run(*values, *constants, *results)
            return self.trace.result(results, values)

        return one_output if is_single else several_outputs
