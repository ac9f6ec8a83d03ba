"""A fused function's arguments and its `out=`: whose arrays they are, and NumPy's or CuPy's views of tensors."""

import contextlib
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import why_unavailable
from perflab.core.arguments import items_of
from perflab.core.errors import FusionError
from perflab.core.problem import Spec
from perflab.fusion.refusals import Break
from perflab.runtime.arrays import beside, is_on_gpu, may_overlap, view_of, views_of_out
from perflab.runtime.tensors import check_not_transformed, is_tensor, is_watched, mark_written

WATCHED = Break("a tensor that torch is watching", excused=True)
# Looking through a long list would cost more than some calls do.
_ITEMS_SEEN = 16


class Arguments:
    """`values` are the positional arguments, those passed by keyword, and then the arrays of our own `out=`.

    `arrays` are those among the arguments or their items, and `library` is "numpy", "cupy" or "torch".
    """

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], out: Any = None) -> None:
        self.args, self.kwargs, self.out = args, kwargs, out
        self.given = [*args, *kwargs.values()]
        self.values = self.given if out is None else self.given + items_of(out)
        self.arrays = arrays_among(self.given)
        self.on_gpu = any(map(is_on_gpu, self.arrays))
        self.library = "torch" if any(map(is_tensor, self.arrays)) else "cupy" if self.on_gpu else "numpy"

    def refusal(self) -> Break | None:
        """Why no function is fused on them."""
        if are_watched(*self.arrays, *items_of(self.out)):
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
                if is_tensor(array) and view_if_plain(array, array.is_cuda) is None:
                    return Break("a tensor that needs gradients, or that NumPy cannot view", excused=True)
                # A host array is refused, as CuPy refuses it, so that no copy goes unseen.
                if self.on_gpu and (array.ndim or is_on_gpu(array)):
                    view_of("an argument", array, True)
        return None

    def on_their_device(self) -> contextlib.AbstractContextManager[None]:
        return beside(next(filter(is_on_gpu, self.arrays), None))


def arrays_among(values: Sequence[Any]) -> list[Any]:
    """Of any library, as arguments or as the first items of one."""
    items: list[Any] = []
    for value in values:
        if isinstance(value, tuple | list | dict):
            items += islice(value.values() if isinstance(value, dict) else value, _ITEMS_SEEN)
        else:
            items.append(value)
    return [item for item in items if isinstance(item, np.ndarray) or is_tensor(item) or is_on_gpu(item)]


def is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def is_recording() -> bool:
    """Whether torch, which must have been imported, is tracing or transforming anything on this thread."""
    torch = sys.modules["torch"]
    if torch._C._is_tracing() or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    return torch.autograd.forward_ad._current_level >= 0


def are_watched(*values: Any) -> bool:
    """Within a dual level a tensor may also carry a tangent."""
    return "torch" in sys.modules and (
        is_watched(*values) or sys.modules["torch"].autograd.forward_ad._current_level >= 0
    )


def view_if_plain(value: Any, on_gpu: bool) -> Any:
    """None unless it is a tensor whose memory can be worked on with torch none the worse."""
    if not is_tensor(value) or are_watched(value) or value.is_neg() or value.is_conj():
        return None
    if value.dtype == sys.modules["torch"].bfloat16:
        return None
    try:
        return view_of("an argument", value, on_gpu)
    except (TypeError, ValueError, BufferError, RuntimeError):
        return None


def delivered(result: Any, out: Any, on_gpu: bool = False) -> Any:
    """`out`, with the result copied to it, or the result if there is no `out`."""
    if out is None:
        return result
    results, outs = items_of(result), items_of(out)
    if len(results) == len(outs) and all(map(is_tensor, (*results, *outs))):
        _copy_in_torch(results, outs)
        return out
    results = [view_of("the result", each, on_gpu) if is_tensor(each) else each for each in results]
    results = [each if arrays.is_device_array(each) else np.asanyarray(each) for each in results]
    outs = views_of_out(out, [*map(Spec.of, results)], on_gpu, casts=True)
    # A result may be an argument handed back, and that argument one of the outputs.
    copy = arrays.duplicate if on_gpu else np.copy
    apart = [copy(each) if any(may_overlap(each, target) for target in outs) else each for each in results]
    for each, target in zip(apart, outs, strict=True):
        arrays.transfer(each, target)
    mark_written(out)
    return out


def _copy_in_torch(results: Sequence[Any], outs: Sequence[Any]) -> None:
    """So that torch knows of it, if it is recording."""
    for each, target in zip(results, outs, strict=True):
        if each.shape != target.shape:
            raise ValueError(f"out has shape {tuple(target.shape)}, but the result has shape {tuple(each.shape)}")
        if each.is_floating_point() and not target.is_floating_point():
            raise TypeError(f"out has dtype {target.dtype}, which cannot hold a result of dtype {each.dtype}")
    for each, target in zip([each.clone() for each in results], outs, strict=True):
        target.copy_(each)


def numpy_forbidden_while_recording() -> contextlib.AbstractContextManager[Any]:
    """What NumPy made of a tensor would be a constant, in a recorded graph or to forward mode."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not is_recording():
        return contextlib.nullcontext()
    makes_a_graph = torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    reason = "torch cannot record a function that hands a tensor to NumPy; use torch's functions"

    class Forbidding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.Tensor.__array__, torch.Tensor.__dlpack__, torch.Tensor.numpy):
                if makes_a_graph:
                    raise FusionError(reason)
                check_not_transformed("a tensor that the function hands to NumPy", args[0])
            return function(*args, **(kwargs or {}))

    return Forbidding()
