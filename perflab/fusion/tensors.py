"""A fused function's tensors: their views on the way in and out."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from perflab.core.arguments import items_of
from perflab.core.errors import FusionError
from perflab.fusion import fused_call
from perflab.fusion.fused_call import FusedCall
from perflab.fusion.tracing.trace import Library, Refusal
from perflab.runtime.arrays import is_on_gpu, view_of
from perflab.runtime.tensors import check_not_transformed, cuda_tensor, is_plain_tensor, is_tensor, is_watched

# What viewing the tensors, and making one of the result, add to a fused call.
VIEWING_SECONDS = 30e-6
WATCHED = Refusal("a tensor that torch is watching", excused=True)
UNVIEWABLE = Refusal("a tensor that needs gradients, or that NumPy cannot view", excused=True)


def is_compiling() -> bool:
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()


def are_watched(*values: Any) -> bool:
    """Within a dual level a tensor may also carry a tangent."""
    return "torch" in sys.modules and (
        is_watched(*values) or sys.modules["torch"].autograd.forward_ad._current_level >= 0
    )


def viewed(values: Sequence[Any], out: Any, on_gpu: bool) -> tuple[Library, list[Any] | Refusal]:
    """Whose arrays these are, and NumPy's or CuPy's views of them. A tensor that is passed twice has one view."""
    tensors = {id(value): value for value in values if is_tensor(value)}
    library: Library = ("torch.cuda" if on_gpu else "torch") if tensors else "cupy" if on_gpu else "numpy"
    for tensor in filter(is_tensor, (item for value in (*values, out) for item in _contents(value))):
        if are_watched(tensor):
            return library, WATCHED
    try:
        views = {key: view(tensor, checked=True) for key, tensor in tensors.items()}
        view(out if tensors else None)
    except (TypeError, ValueError, BufferError, RuntimeError):
        return library, UNVIEWABLE
    arrays = [views.get(id(value), value) for value in values]
    return library, [*map(_gpu_view, arrays)] if on_gpu else arrays


def are_the_cause(values: Sequence[Any], refusal: Refusal) -> bool:
    """Whether these tensors were not viewed because of what they are, and not of what torch is doing."""
    return refusal is UNVIEWABLE or not all(map(is_plain_tensor, filter(is_tensor, values)))


def are_too_small(call: FusedCall, library: Library) -> bool:
    return library == "torch" and call.saving <= VIEWING_SECONDS and not call.trace.needs_numpy


def _gpu_view(value: Any) -> Any:
    """Numbers stay as they are. A host array is refused, as CuPy refuses it, so that no copy goes unseen."""
    return view_of("an argument", value, True) if is_on_gpu(value) or getattr(value, "shape", ()) != () else value


def _contents(value: Any) -> list[Any]:
    return items_of([*value.values()] if isinstance(value, dict) else value)


def view(value: Any, checked: bool = False) -> Any:
    if type(value) in (tuple, list) and any(map(is_tensor, value)):
        return type(value)(map(view, value))
    if not is_tensor(value):
        return value
    if value.dtype == sys.modules["torch"].bfloat16:
        raise TypeError("NumPy has no rules for bfloat16")
    if not checked and is_watched(value):
        value.detach().cpu().numpy()  # raises unless it has values of its own, which DLPack does not check
    return view_of("an argument", value, is_on_gpu(value))


def as_tensors(result: Any, known: dict[int, Any]) -> Any:
    """`known` has, by its id, each array that already stands for something."""
    if isinstance(result, tuple | list):
        items = [as_tensors(item, known) for item in result]
        is_same = all(item is old for item, old in zip(items, result, strict=True))
        return result if is_same else getattr(result, "_make", type(result))(items)
    if is_tensor(result) or not (isinstance(result, np.ndarray | np.generic) or is_on_gpu(result)):
        return result
    torch = sys.modules["torch"]
    if is_compiling():
        return torch.as_tensor(result)
    return known.setdefault(id(result), cuda_tensor(result) if is_on_gpu(result) else torch.as_tensor(result))


def delivered(result: Any, out: Any) -> Any:
    """Copied by torch, which then knows of it."""
    results, outs = items_of(result), items_of(out)
    if len(results) != len(outs) or not all(is_tensor(each) for each in (*results, *outs)):
        return fused_call.delivered(result, out)
    for each, target in zip(results, outs, strict=True):
        if each.shape != target.shape:
            raise ValueError(f"out has shape {tuple(target.shape)}, but the result has shape {tuple(each.shape)}")
        if each.is_floating_point() and not target.is_floating_point():
            raise TypeError(f"out has dtype {target.dtype}, which cannot hold a result of dtype {each.dtype}")
    # A result may be an argument handed back, or a view of one, and that argument one of the outputs.
    for each, target in zip([each.clone() for each in results], outs, strict=True):
        target.copy_(each)
    return out


def numpy_forbidden_while_recording() -> contextlib.AbstractContextManager[Any]:
    """What NumPy made of a tensor would be a constant, in a recorded graph or to forward mode."""
    torch: Any = sys.modules["torch"]
    is_recording = torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if not (
        is_recording or torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    ):
        return contextlib.nullcontext()

    class Forbidding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.Tensor.__array__, torch.Tensor.__dlpack__, torch.Tensor.numpy):
                if is_recording:
                    raise FusionError(
                        "torch cannot record a function that hands a tensor to NumPy; use torch's functions"
                    )
                check_not_transformed("a tensor that the function hands to NumPy", args[0])
            return function(*args, **(kwargs or {}))

    return Forbidding()
