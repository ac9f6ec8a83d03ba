"""A trace follows NumPy's rules. On tensors it stands only where torch's give the same."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from perflab.fusion.torch_formulas import FORMULAS
from perflab.fusion.tracing.memory import Storage, Window
from perflab.fusion.tracing.recorder import BOOL, COMPARISONS, Node
from perflab.fusion.tracing.reductions import REDUCTIONS
from perflab.fusion.tracing.tracer import Tracer, TracingRecorder

_ALIKE_FOR_INTEGERS = COMPARISONS | {
    "add", "subtract", "multiply", "negative", "absolute", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "clip",
}  # fmt: skip
_ALIKE_FOR_FLOATS = _ALIKE_FOR_INTEGERS | {"divide", "floor_divide", "remainder", "power"}
# What a tensor computes by itself. `+x` is x, not a copy. Any other ufunc is NumPy's, on a tensor too.
_OPERATORS = _ALIKE_FOR_FLOATS | {"positive", "left_shift", "right_shift", "dtype"}
# A tensor lacks these, or does not get a tensor back from them. Nor does it get bools from a ufunc.
_NUMPY_ONLY = {"where", "astype", "full_like"}
_ON_TENSORS_TOO = "clip", "round", "around", "shape", "ndim"
_MADE_BY_NUMPY = "where", "select", "nan_to_num", "astype", "copy", "full_like", "zeros_like", "ones_like"
_TORCH_MODULES = "torch", "torch.nn.functional", "torch._C._nn", "torch._C._special"


def _reduced(function: Any, x: Tracer, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    dim, keepdim = options.pop("axis", dim), options.pop("keepdims", keepdim)
    if options or dim in ((), []) or type(dim) is bool or not x.size or not x.ndim:
        raise TypeError
    return REDUCTIONS[function](x.recorder, x, tuple(dim) if type(dim) is list else dim, keepdims=keepdim)


def _spread(
    function: Any, x: Tracer, dim: Any = None, *, unbiased: bool = True, correction: Any = None, **rest: Any
) -> Any:
    """Unlike NumPy's, it is unbiased unless told otherwise."""
    dim, keepdims = rest.pop("axis", dim), rest.pop("keepdim", rest.pop("keepdims", False))
    if rest or dim in ((), []) or type(dim) is bool or not x.size or not x.ndim:
        raise TypeError
    ddof = int(unbiased) if correction is None else correction
    return REDUCTIONS[function](x.recorder, x, tuple(dim) if type(dim) is list else dim, keepdims=keepdims, ddof=ddof)


def _softmax(x: Tracer, dim: int) -> Any:
    powers = FORMULAS["exp"](x - _reduced(np.max, x, dim + 0, True))
    return powers / _reduced(np.sum, powers, dim, True)  # type: ignore[arg-type]


def _where(condition: Tracer, chosen: Any, otherwise: Any) -> Tracer:
    if condition.storage.dtype != BOOL:
        raise TypeError
    return next(x for x in (chosen, otherwise) if type(x) is Tracer).computed("where", condition, chosen, otherwise)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: rule for name, rule in FORMULAS.items() if name not in ("clone", "contiguous", "dropout", "rsub")},
    **{f"special_{name}": FORMULAS[name] for name in ("erf", "erfc", "expm1", "log1p")},
    **{name: partial(_reduced, getattr(np, name)) for name in ("sum", "mean", "amax", "amin")},
    "var": partial(_spread, np.var),
    "std": partial(_spread, np.std),
    "softmax": lambda x, dim, _stacklevel=3, dtype=None: None if dtype else _softmax(x, dim),
    "special_expit": FORMULAS["sigmoid"],
    "special_ndtr": lambda x: x.computed("ndtr", x),
    "pow": lambda x, exponent: x**exponent,
    "where": _where,
}


def spelling_of(function: Any) -> Callable[..., Any] | None:
    is_torchs = getattr(function, "__module__", None) in _TORCH_MODULES
    return _SPELLINGS.get(getattr(function, "__name__", "")) if is_torchs else None


class TorchRecorder(TracingRecorder):
    """`difference` names a step that torch computes in another type, or another way."""

    needs_numpy = calls_numpy = False
    difference: str | None = None

    def note(self, function: str, values: Sequence[Any] = (), dtype: np.dtype | None = None) -> None:
        if function in ("fill", "flatten"):
            self._leave_to_torch(function)
        if function not in _OPERATORS:
            self.calls_numpy = True
            self.needs_numpy |= function in _NUMPY_ONLY or dtype == BOOL
        elif dtype is None or not _alike(function, values, dtype):
            self.difference = self.difference or function

    def note_function(self, name: str, method: str) -> None:
        if method and method not in _ON_TENSORS_TOO:
            self._leave_to_torch(method)
        # NumPy would call the tensor's method of that name, with keywords that it lacks.
        self.needs_numpy |= not method and getattr(np, name, None) in REDUCTIONS
        if not (method or self.needs_numpy or name in (*_ON_TENSORS_TOO, *_MADE_BY_NUMPY)):
            self.stop(f"the unsupported function {name}")

    def note_index(self, items: Sequence[Any]) -> None:
        if any(type(item) not in (int, slice, type(None), type(...)) for item in items):
            self._leave_to_torch("indexing")
        if any(type(item) is slice and item.step is not None and item.step < 0 for item in items):
            self.needs_numpy = True

    def open_for_writing(self, storage: Storage, window: Window) -> None:
        """torch has no rule for operands that overlap the output."""
        if window.steps or storage.node is None:
            self.stop("a write to an argument, or to a tensor with views")
        super().open_for_writing(storage, window)

    def own_method(self, name: str) -> Callable[..., Any] | None:
        is_method = hasattr(sys.modules["torch"].Tensor, name) and name not in ("clip", "where")
        return partial(self._spelled, name) if is_method and name in _SPELLINGS else None

    def torch_function(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not spelling_of(function):
            self._leave_to_torch(function.__name__)
        return self._spelled(function.__name__, *args, **kwargs)

    def unfused(self, reason: str, *_: Any, is_excused: bool = False) -> NoReturn:
        self.is_excused |= is_excused and not self.refusal
        self.stop(reason)

    def _spelled(self, name: str, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        """Only where every tensor has one floating-point type, which is then the result's."""
        given = (*args[name == "where" :], *kwargs.values())
        types = {each.storage.dtype.name for each in given if type(each) is Tracer}
        is_plain = all(type(each) in (Tracer, int, float, bool, str, tuple, list, type(None)) for each in given)
        if inplace or not is_plain or types not in ({"float32"}, {"float64"}):
            self._leave_to_torch(name)
        try:
            result = _SPELLINGS[name](*args, **kwargs)
        except (TypeError, AttributeError, StopIteration):
            result = None
        return self._leave_to_torch(name) if result is None or any(result is each for each in given) else result

    def _leave_to_torch(self, name: str) -> NoReturn:
        self.unfused(f"torch's rules for {name}", is_excused=True)

    def divide_by(self, number: Any, array: Tracer) -> Tracer:
        """torch multiplies by the reciprocal, which rounds twice."""
        return np.divide(1, array) * number


def _alike(function: str, values: Sequence[Any], dtype: np.dtype) -> bool:
    """torch computes in the type of the arrays that have axes, but keeps scalars wider than float16."""
    nodes = [value for value in values if isinstance(value, Node)]
    if function in COMPARISONS:
        dtype = np.result_type(*(value.dtype if isinstance(value, Node) else value for value in values))
    if dtype not in [node.dtype for node in [node for node in nodes if node.shape] or nodes]:
        return False
    if dtype.kind == "f":
        return dtype.itemsize > 2 and function in _ALIKE_FOR_FLOATS
    fits = all(np.iinfo(dtype).min <= value <= np.iinfo(dtype).max for value in values if type(value) is int)
    return fits and function in _ALIKE_FOR_INTEGERS
