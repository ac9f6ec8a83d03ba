"""A trace bound to arrays on a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from perflab.api.fused_call import checked_outs, items_of
from perflab.api.gpu_arrays import any_gpu_view, gpu_view_of_out, is_on_gpu
from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.fusion.gpu_loop import GpuLoop, gpu_loop_for
from perflab.fusion.trace import Trace


def gpu_view(value: Any) -> Any:
    """Numbers stay as they are. A host array is refused, as CuPy refuses it, so that no copy goes unseen."""
    return any_gpu_view("an argument", value) if is_on_gpu(value) or getattr(value, "shape", ()) != () else value


def stand_ins(values: Sequence[Any]) -> list[Any]:
    """A trace reads only shapes and types, so these have no memory behind them."""
    made = {id(v): np.broadcast_to(np.zeros((), v.dtype), v.shape) for v in values if arrays.is_device_array(v)}
    return [made.get(id(value), value) for value in values]


def prepared(trace: Trace, values: Sequence[Any], out: Any) -> tuple[list[GpuLoop], Callable[[], Any]]:
    """The loops that this call needs, and a function that runs them."""
    parts = trace.parts
    outs = [] if out is None else checked_outs(out, trace.described(), gpu_view_of_out)
    operands = [[values[source] if isinstance(source, int) else source for source in part.operands] for part in parts]
    in_place = len(parts) == 1 and all(
        array.dtype == dtype and _writes_safely(array, [*operands[0], *outs[:place]])
        for place, (array, dtype) in enumerate(zip(outs, parts[0].graph.output_types, strict=False))
    )
    given = outs if in_place else []
    operands = [[_native(operand) for operand in each] for each in operands]
    loops = [gpu_loop_for(part.graph, part.shape, each, given) for part, each in zip(parts, operands, strict=True)]

    def run() -> Any:
        by_part = [loop.run([*map(_passed, each)], given) for loop, each in zip(loops, operands, strict=True)]
        if out is None:
            return trace.result(trace.in_order(by_part), values)
        if not given:
            copy_out(trace.in_order(by_part), outs)
        return out

    return loops, run


def as_written(result: Any, out: Any) -> Any:
    """What the function itself returned, copied to `out`."""
    if out is None:
        return result
    results = [each if arrays.is_device_array(each) else arrays.upload(np.asarray(each)) for each in items_of(result)]
    copy_out(results, checked_outs(out, [(each.shape, each.dtype) for each in results], gpu_view_of_out))
    return out


def copy_out(results: Sequence[DeviceArray], outs: Sequence[DeviceArray]) -> None:
    # A result may be an argument handed back, and that argument one of the outputs.
    apart = [arrays.duplicate(r) if any(arrays.may_overlap(r, out) for out in outs) else r for r in results]
    for result, out in zip(apart, outs, strict=True):
        arrays.copy(result, out)


def _native(operand: Any) -> Any:
    if arrays.is_device_array(operand):
        return operand
    return operand.astype(operand.dtype.newbyteorder("="), order="C")


def _passed(operand: Any) -> Any:
    """A host array that the function reached by itself may have changed, so it is copied for each call."""
    return arrays.upload(operand) if isinstance(operand, np.ndarray) and operand.ndim else operand


def _writes_safely(out: DeviceArray, inputs: Sequence[Any]) -> bool:
    """A thread reads its elements before it writes them, so it may write exactly over an input."""

    def place(array: DeviceArray) -> tuple[object, ...]:
        return array.data.ptr, array.shape, array.strides, array.itemsize

    return all(place(a) == place(out) for a in inputs if arrays.is_device_array(a) and arrays.may_overlap(out, a))
