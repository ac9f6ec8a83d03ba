"""A fused function's tensors: their views on the way in and out, and how it runs as written on them."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from perflab.core.arguments import items_of
from perflab.core.errors import FusionError
from perflab.ops.fusion import fused_call
from perflab.ops.fusion.fused_call import FusedCall, call_through
from perflab.ops.fusion.tracing.reader import Reader
from perflab.ops.fusion.tracing.trace import Library, Refusal, split
from perflab.ops.fusion.unfused import Kind, kind_of
from perflab.runtime.arrays import is_on_gpu, view_of
from perflab.runtime.tensors import cuda_tensor, is_plain_tensor, is_tensor, is_watched

# What viewing the tensors, and making one of the result, add to a fused call.
VIEWING_SECONDS = 30e-6
MAX_KINDS = 256
WATCHED = Refusal("a tensor that torch is watching", excused=True)
UNVIEWABLE = Refusal("a tensor that needs gradients, or that NumPy cannot view", excused=True)
# What may fail on a tensor and work on an array: most attributes, a ufunc's output, and a slice's negative step.
_ALIKE_IN_TORCH = "T all any clip dtype item max mean min ndim reshape shape sum"
_NUMPY_WORDS = {*dir(np.ndarray), "at", "out", "step"} - {*_ALIKE_IN_TORCH.split()}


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
        views = {key: _view(tensor, checked=True) for key, tensor in tensors.items()}
        _view(out if tensors else None)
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


def _may_come_to_need_numpy(reader: Reader, values: Sequence[Any]) -> bool:
    """Whether, though one call has worked on tensors, another of its kind may reach a step that only NumPy can take."""
    are_plain = all(is_tensor(value) or isinstance(value, Number | str | None) for value in values)
    if are_plain and not reader.volatile and "branch" not in reader.words:
        return False
    in_place = (word for word in reader.words if word.endswith("_") and not word.startswith("_"))
    if "torch" in reader.libraries or any(hasattr(sys.modules["torch"].Tensor, word) for word in in_place):
        return False
    return bool(reader.libraries & {"numpy", "scipy"} or reader.words & _NUMPY_WORDS)


@cache
def _final_types() -> frozenset[type]:
    """Of results that need no wrapping."""
    return frozenset({sys.modules["torch"].Tensor, type(None), bool, int, float})


class _Conduct(NamedTuple):
    """Of a function on one kind of call. It `copies` its tensors first if it may have to start again after a write."""

    writes: bool
    has_effects: bool
    copies: bool
    final_types: frozenset[type]

    def may_start_again(self, error: Exception) -> bool:
        is_intact = self.copies or not self.writes
        return is_intact and (not self.has_effects or isinstance(error, TypeError | AttributeError))


class AsWritten:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # The flags and modes for which a function with side effects failed on tensors, so that it tries them once.
        self._needs_numpy: set[object] = set()
        # Kinds of call that have run by torch's rules.
        self._worked: dict[Kind, _Conduct] = {}

    def forget(self) -> None:
        self._worked = {}

    def conduct_without_copies(self, values: Sequence[Any], keywords: Iterable[str]) -> _Conduct | None:
        conduct = self._worked.get(kind_of(values, keywords)) if self._worked else None
        return None if conduct is None or conduct.copies else conduct

    @cached_property
    def _asks_for_arrays(self) -> bool:
        return "numpy" in Reader(self._function).words

    def wrapped(self, result: Any, known: dict[int, Any]) -> Any:
        """Tensors in, tensors out, unless the function calls `.numpy()`."""
        if type(result) is tuple and _final_types().issuperset(map(type, result)):
            return result
        return result if self._asks_for_arrays else as_tensors(result, known)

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
        if (kind := kind_of(values, keywords)) in self._worked:
            conduct = later = self._worked[kind]
        else:
            reader = Reader(self._function, *split([None if is_tensor(value) else value for value in values], keywords))
            writes = reader.writes or any(word.endswith("_") for word in reader.words)
            conduct = _Conduct(writes, bool(reader.effect), copies=writes, final_types=_final_types())
            later = conduct._replace(copies=writes and _may_come_to_need_numpy(reader, values))
        saved = [(value, value.detach().clone()) for value in values if conduct.copies and is_tensor(value)]
        try:
            result = call_through(self._function, values, keywords, None)
        except Exception as error:
            if not conduct.may_start_again(error):
                raise
            with contextlib.suppress(Exception):
                for tensor, before in saved:
                    _view(tensor)[...] = _view(before)
                result = on_views([*map(_view, values)])
                self._needs_numpy |= {modes} if conduct.has_effects else set()
                return result
            raise
        if len(self._worked) >= MAX_KINDS:
            self.forget()
        self._worked[kind] = later
        return result if out is None else delivered(as_tensors(result, {}), out)
