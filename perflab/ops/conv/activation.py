"""A traced function as the last step of a conv kernel."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from perflab.backends.cpu.compiler import Routine
from perflab.backends.cpu.pool import current_target
from perflab.core.layout import ceil_divide
from perflab.fusion.arguments import delivered
from perflab.fusion.fuse import FusedFunction, fuse
from perflab.fusion.graph import Graph, Step
from perflab.fusion.refusals import Break, passing_refusal
from perflab.fusion.tracing.trace import rehearse_loop
from perflab.fusion.variant import Motion, Variant, span_of
from perflab.ops.conv.cpu.epilogue import CONSTANT, SUMS, Epilogue, Inline
from perflab.ops.conv.cuda.finish import finish_in_place
from perflab.runtime.arrays import beside, is_on_gpu, on_host, view_of

# What a step of a loop costs beside its lanes, as a share of the widest step.
STEP_OVERHEAD = 0.1


class Activation:
    def __init__(self, function: Callable[..., Any], dtype: np.dtype) -> None:
        """`dtype` is that of the sums, which the function sees before they are rounded to float16."""
        if not callable(function):
            raise TypeError(f"activation must be a function, got {function!r}")
        self.function: FusedFunction = function if isinstance(function, FusedFunction) else fuse(function)
        self._sample = np.zeros((1, 1, 1, 1), dtype)
        # What the last trace found, and the test that it still holds.
        self._known: tuple[Callable[[], bool], Epilogue | Break] | None = None

    def epilogue(self) -> Epilogue | None:
        """None if the function must take a pass of its own, the reason being in its `stats`."""
        found: Epilogue | Break | None = passing_refusal()
        if not found:
            if not (self._known and self._known[0]()):
                self._known = self._traced()
            found = self._known[1]
        if isinstance(found, Break):
            self.function.fall_back(found)
            return None
        self.function.stats.fused_calls += 1
        return found

    def apply(self, result: Any) -> None:
        """In a pass of its own."""
        if not is_on_gpu(result):
            # The function may keep its argument, and must not see it overwritten.
            array = on_host("the result", result)
            array[...] = self.function.__wrapped__(array.copy("K"))
            return
        with beside(result):
            array = view_of("the result", result, True)
            if self.function.takes_out:
                delivered(self.function(array), result, on_gpu=True)
            else:
                self.function(array, out=array)

    def _traced(self) -> tuple[Callable[[], bool], Epilogue | Break]:
        holds, loop = rehearse_loop(self.function.__wrapped__, [self._sample], np.empty_like(self._sample))
        if isinstance(loop, Break):
            return holds, loop
        if loop.uses_shapes:
            return holds, Break("an activation that is not elementwise, or reads the shape")
        constants = tuple(None if isinstance(each, int) else each.tobytes() for each in loop.operands)
        if None not in constants or any(np.ndim(each) for each in loop.operands):
            return holds, Break("an activation that reads an array other than its argument")
        try:
            return holds, _compiled(loop.graph, constants, span_of(current_target()))
        except Exception as error:
            return holds, Break(f"a compiler failure ({type(error).__name__})")


@lru_cache(256)
def _compiled(graph: Graph, constants: tuple[bytes | None, ...], span_bytes: int) -> Epilogue:
    """`constants` has each operand's bytes, and None for the argument."""
    epilogue = epilogue_of(graph, tuple(SUMS if constant is None else constant for constant in constants), span_bytes)
    # Compiles the loop here, where a failure can still fall back.
    epilogue.applied_to(np.zeros(0), graph.output_types[0])
    return epilogue


@lru_cache(256)
def epilogue_of(graph: Graph, operands: tuple[int | bytes, ...], span_bytes: int) -> Epilogue:
    """An operand is `SUMS`, the position of an array among the job's, or the bytes of a constant."""
    words = ((operand if isinstance(operand, bytes) else b"").ljust(8, b"\0") for operand in operands)
    places = tuple(CONSTANT if isinstance(operand, bytes) else operand for operand in (*operands, SUMS))
    itemsizes = tuple(dtype.itemsize for dtype in (*graph.operand_types, *graph.output_types))
    constants = np.frombuffer(b"".join(words), np.int64)
    return Epilogue(
        partial(_loop, graph, span_bytes),
        places,
        itemsizes,
        constants,
        _inline(graph, operands),
        graph,
        finish_in_place,
    )


def _loop(graph: Graph, span_bytes: int, motions: tuple[Motion, ...], length: int | None) -> Routine:
    """Short rows would leave most of a wide step empty, so those of a known `length` get the span that suits them."""
    widest = Variant(graph, motions, span_bytes)
    if length is None:
        return widest.routine()

    def cost(variant: Variant) -> float:
        return ceil_divide(length, variant.lanes) * (variant.lanes + STEP_OVERHEAD * widest.lanes)

    spans = [span for span in (span_bytes // 2, span_bytes // 4) if span >= current_target().vector_bytes]
    return min([widest, *(widest._replace(span_bytes=span) for span in spans)], key=cost).routine()


def _inline(graph: Graph, operands: tuple[int | bytes, ...]) -> Inline | None:
    """If the graph is `minimum(maximum(sums + array, low), high)`, or some of that."""
    step, bounds = graph.steps[graph.outputs[0]], [-np.inf, np.inf]
    if any(each.dtype != step.dtype for each in graph.steps):
        return None

    def source(step: Step) -> int | bytes | None:
        return operands[step.arguments[0]] if step.function == "operand" else None

    for function, side in ("minimum", 1), ("maximum", 0):
        if step.function == function:
            inner, bound = sorted((graph.steps[n] for n in step.arguments), key=lambda s: isinstance(source(s), bytes))
            if not isinstance(constant := source(bound), bytes):
                return None
            step, bounds[side] = inner, float(np.frombuffer(constant, step.dtype)[0])
    sources = [source(graph.steps[n]) for n in step.arguments] if step.function == "add" else [source(step)]
    addends = [each for each in sources if each != SUMS and isinstance(each, int)]
    if sources.count(SUMS) != 1 or len(addends) != len(sources) - 1 or np.isnan(bounds).any():
        return None
    return Inline(sum(addends), (bounds[0], bounds[1]))
