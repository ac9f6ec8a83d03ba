"""A fused function's tensors: their views on the way in and out, and how it runs as written on them."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np

from perflab.core.arguments import items_of
from perflab.core.errors import FusionError
from perflab.ops.fusion import fused_call
from perflab.ops.fusion.fused_call import call_through
from perflab.ops.fusion.tracing.reader import Reader
from perflab.ops.fusion.tracing.trace import Library, Refusal, split
from perflab.runtime.arrays import is_on_gpu, view_of
from perflab.runtime.tensors import cuda_tensor, is_tensor, is_watched

# What viewing the tensors, and making one of the result, add to a fused call.
VIEWING_SECONDS = 30e-6
MAX_KINDS = 256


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
            return library, Refusal("a tensor that torch is watching", excused=True)
    try:
        views = {key: _view(tensor, checked=True) for key, tensor in tensors.items()}
        _view(out if tensors else None)
    except (TypeError, ValueError, BufferError, RuntimeError):
        return library, Refusal("a tensor that needs gradients, or that NumPy cannot view", excused=True)
    arrays = [views.get(id(value), value) for value in values]
    return library, [*map(_gpu_view, arrays)] if on_gpu else arrays


def _gpu_view(value: Any) -> Any:
    """Numbers stay as they are. A host array is refused, as CuPy refuses it, so that no copy goes unseen."""
    return view_of("an argument", value, True) if is_on_gpu(value) or getattr(value, "shape", ()) != () else value


def _contents(value: Any) -> list[Any]:
    return items_of([*value.values()] if isinstance(value, dict) else value)


def _view(value: Any, checked: bool = False) -> Any:
    if type(value) in (tuple, list) and any(map(is_tensor, value)):
        return type(value)(map(_view, value))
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
    """What NumPy made of a tensor would be a constant in the recorded graph."""
    torch: Any = sys.modules["torch"]
    if not (torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)):
        return contextlib.nullcontext()

    class Forbidding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.Tensor.__array__, torch.Tensor.__dlpack__, torch.Tensor.numpy):
                raise FusionError("torch cannot record a function that hands a tensor to NumPy; use torch's functions")
            return function(*args, **(kwargs or {}))

    return Forbidding()


def _kind_of(values: Sequence[Any], keywords: Iterable[str]) -> tuple[object, ...]:
    kind: list[object] = [*keywords]
    tensor = sys.modules["torch"].Tensor
    for value in values:
        kind.append(value if type(value) in (bool, str) else type(value))
        kind += (value.shape, value.dtype, value.is_cpu) if isinstance(value, tensor) and not value.is_nested else ()
    return tuple(kind)


def _takes_the_same_steps(reader: Reader, values: Sequence[Any]) -> bool:
    """If so, and one call has worked on tensors, no other of its kind can reach a step that needs NumPy."""
    are_plain = all(is_tensor(value) or isinstance(value, Number | str | None) for value in values)
    return are_plain and not reader.volatile and "branch" not in reader.words


class AsWritten:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # The flags and modes for which a function with side effects failed on tensors, so that it tries them once.
        self._needs_numpy: set[object] = set()
        # Kinds of call that have run by torch's rules and need no copy to start again from, with whether they write.
        self._safe: dict[object, bool] = {}
        # Those of them that are not worth fusing.
        self._left: dict[object, tuple[Refusal | None]] = {}

    def leave_to_torch(self, values: Sequence[Any], keywords: Iterable[str], refusal: Refusal | None) -> None:
        if (kind := _kind_of(values, keywords)) in self._safe:
            self._left[kind] = (refusal,)

    def left_to_torch(self, values: Sequence[Any], keywords: Iterable[str]) -> tuple[Refusal | None] | None:
        """If so, it holds the reason, or None for a call that is just too small."""
        if not (self._left and (found := self._left.get(_kind_of(values, keywords)))):
            return None
        torch = sys.modules["torch"]._C
        return None if torch._is_tracing() or torch._len_torch_dispatch_stack() else found

    def forget(self) -> None:
        self._safe, self._left = {}, {}

    def may_have_written(self, values: Sequence[Any], keywords: Iterable[str]) -> bool:
        return self._safe.get(_kind_of(values, keywords), True)

    @cached_property
    def _asks_for_arrays(self) -> bool:
        return "numpy" in Reader(self._function).words

    def wrapped(self, result: Any, known: dict[int, Any]) -> Any:
        """Tensors in, tensors out, unless the function calls `.numpy()`."""
        return result if is_tensor(result) or self._asks_for_arrays else as_tensors(result, known)

    def in_compiler(self, values: Sequence[Any], keywords: Sequence[str], out: Any) -> Any:
        """torch.compile reads this code, so it is kept plain."""
        result = call_through(self._function, values, keywords, None)
        return delivered(as_tensors(result, {}) if any(map(is_tensor, values)) else result, out)

    def by_either_rules(
        self, values: Sequence[Any], keywords: Sequence[str], out: Any, on_views: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """By torch's rules if the function works on tensors, and otherwise by NumPy's."""
        modes = tuple(value for value in values if type(value) in (bool, str))
        if modes in self._needs_numpy:
            return on_views([*map(_view, values)])
        reader = Reader(self._function, *split([None if is_tensor(value) else value for value in values], keywords))
        writes = reader.writes or any(word.endswith("_") for word in reader.words)
        kind, is_fixed = _kind_of(values, keywords), _takes_the_same_steps(reader, values)
        is_final = writes and is_fixed and kind in self._safe
        saved = [(value, value.detach().clone()) for value in values if writes and not is_final and is_tensor(value)]
        try:
            result = call_through(self._function, values, keywords, None)
        except Exception as error:
            if is_final or (reader.effect and not isinstance(error, TypeError | AttributeError)):
                raise
            with contextlib.suppress(Exception):
                for tensor, before in saved:
                    _view(tensor)[...] = _view(before)
                result = on_views([*map(_view, values)])
                self._needs_numpy |= {modes} if reader.effect else set()
                return result
            raise
        if len(self._safe) >= MAX_KINDS:
            self.forget()
        if is_fixed or not writes:
            self._safe[kind] = writes
        return result if out is None else delivered(as_tensors(result, {}), out)
