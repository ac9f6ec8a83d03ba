"""Stands in for an array while a function is traced. What it cannot record ends a group, or else the trace."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from perflab.core.layout import Shape
from perflab.fusion.tracing.memory import MemoryRecorder, Storage, Window, overlap
from perflab.fusion.tracing.recorder import BOOL, SCALAR_TYPES, Node, Unsupported, trimmed

WHOLE = Window()
# NumPy's functions, and what records each. The modules that define those fill it in.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_AS_FUNCTIONS = frozenset({
    "sum", "mean", "max", "min", "var", "std", "any", "all", "clip", "round", "squeeze", "swapaxes", "ravel",
})  # fmt: skip
_LEFT_TO_NUMPY = frozenset({
    "argmax", "argmin", "argpartition", "argsort", "choose", "cumprod", "cumsum", "dot", "prod", "repeat",
    "searchsorted", "take", "trace",
})  # fmt: skip
_REDUCED_BY = {np.add: np.sum, np.maximum: np.max, np.minimum: np.min, np.logical_or: np.any, np.logical_and: np.all}


class Method(NamedTuple):
    name: str

    def __call__(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.name)(*args, **kwargs)


class Tracer(NDArrayOperatorsMixin):
    """`is_scalar` marks a NumPy scalar, which is what a ufunc makes of 0-d arrays, and which `+=` does not change."""

    __slots__ = "__weakref__", "is_scalar", "recorder", "storage", "window"

    def __init__(
        self, recorder: TracingRecorder, storage: Storage, window: Window = WHOLE, scalar: bool = False
    ) -> None:
        self.recorder, self.storage, self.window = recorder, storage, window
        self.is_scalar = scalar and not self.lengths and recorder.is_numpy
        recorder.live_tracers += 1

    def __del__(self) -> None:
        self.recorder.live_tracers -= 1

    def _type(self) -> type:
        if self.is_scalar:
            return self.storage.dtype.type
        return type(self.shadow) if self.recorder.is_argument(self.storage) else np.ndarray

    # So that `isinstance` takes the same branch as it does outside a trace.
    __class__ = property(_type)

    @property
    def lengths(self) -> Shape:
        return self.window.shadow.shape if self.window.steps else self.storage.shape

    @property
    def shadow(self) -> np.ndarray:
        return self.recorder.shadow_of(self.storage, self.window)

    @property
    def dtype(self) -> np.dtype:
        self.recorder.note("dtype")
        return self.storage.dtype

    @property
    def shape(self) -> Shape:
        self.recorder.need_shapes("a use of the array's shape")
        return self.lengths

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def viewed(self, step: Callable[[Any], Any], shadow: Any = None) -> Tracer:
        """`step` gives a view of any array, and `shadow` is that of this one's if it is known."""
        self.recorder.need_shapes("a view")
        if self.is_scalar:
            return self.copied(scalar=False).viewed(step)
        shadow = step(self.shadow) if shadow is None else shadow
        return Tracer(self.recorder, self.storage, Window((*self.window.steps, step), shadow))

    def copied(self, scalar: bool = False, in_c_order: bool = False) -> Tracer:
        copy = self.recorder.tracer(self.recorder.unwrap(self), scalar)
        copy.storage.in_c_order = in_c_order
        return copy

    def astype(self, dtype: Any, *others: Any, copy: bool = True, **keywords: Any) -> Any:
        def record() -> Tracer:
            if others or keywords or not np.dtype(dtype).isnative:
                raise self.recorder.refuse("astype with a byte order, or options other than copy")
            self.recorder.note("astype")
            if not copy and dtype == self.dtype:
                return self
            return self.recorder.tracer(self.recorder.cast(self.recorder.unwrap(self), np.dtype(dtype)), self.is_scalar)

        return self.recorder.attempt(record, Method("astype"), (self, dtype), {})

    def copy(self, *others: Any, **keywords: Any) -> Tracer:
        copy = self.astype(self.dtype, *others, **keywords)
        copy.storage.in_c_order = True
        return copy

    def fill(self, value: Any) -> None:
        self.recorder.note("fill")
        self[...] = (
            value if type(value) in SCALAR_TYPES or not np.ndim(value) else self.recorder.stop("fill by an array")
        )

    def reshape(self, *shape: Any, **keywords: Any) -> Any:
        return self.recorder.function(np.reshape, (self, shape[0] if len(shape) == 1 else shape), keywords, "reshape")

    def transpose(self, *axes: Any) -> Any:
        return self.recorder.function(
            np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {}, "transpose"
        )

    def flatten(self) -> Any:
        self.recorder.note("flatten")
        return self.copied(in_c_order=True).reshape(-1)

    T = property(lambda self: self.recorder.function(np.transpose, (self,), {}, "T"))
    mT = property(lambda self: self.recorder.function(np.swapaxes, (self, -1, -2), {}, "T"))

    def __getitem__(self, index: Any) -> Any:
        recorder, items = self.recorder, index if type(index) is tuple else (index,)
        recorder.need_shapes("indexing")
        recorder.note_index(items)
        if _is_mask(index, self):
            return recorder.selection(self, index)
        if not all(map(_is_basic, items)):
            return recorder.unfused("indexing by an array", operator.getitem, (self, index), {})
        view = self.viewed(operator.itemgetter(_as_view(items)))
        is_element = recorder.is_numpy and not view.lengths and not any(item is ... for item in items)
        return view.copied(scalar=True) if is_element else view

    def __setitem__(self, index: Any, value: Any) -> None:
        recorder, items = self.recorder, index if type(index) is tuple else (index,)
        recorder.need_shapes("a write to an array")
        recorder.note_index(items)
        if self.is_scalar:
            raise TypeError("a NumPy scalar does not support item assignment")
        if _is_mask(index, self):
            recorder.selection(self, index).assign(self, value)
        elif all(map(_is_basic, items)):
            target = self.viewed(operator.itemgetter(_as_view(items)))
            if _reads_its_own_writes(target, value):
                recorder.stop("an assignment between overlapping 1-D views of different strides")
            target.assign(value)
        else:
            recorder.stop("a write through an array of indices")

    def assign(self, value: Any) -> None:
        """As `self[...] = value` does."""
        recorder = self.recorder
        recorder.open_for_writing(self.storage, self.window)
        try:
            value = recorder.unwrap(self.as_element(value))
            if isinstance(value, Node) and len(value.shape) > len(self.lengths):
                value = value._replace(shape=trimmed(value.shape))
            recorder.write(self.storage, self.window, value)
        except Unsupported as reason:
            recorder.stop(str(reason))

    def as_element(self, value: Any) -> Any:
        """Numbers and lists as assignment converts them, which raises for those that do not fit."""
        if type(value) not in (*SCALAR_TYPES, list, tuple):
            return value
        converted = np.empty(np.shape(value), self.storage.dtype)
        converted[...] = value
        return converted[()]

    def __iter__(self) -> Any:
        return (self[place] for place in range(len(self)))

    def __pow__(self, exponent: Any) -> Any:
        if type(exponent) is not int or self.is_scalar:
            return np.power(self, exponent)

        def record() -> Tracer:
            # The operator has short cuts that the ufunc lacks, and one changes the type of a boolean's square.
            base, dtype = self.recorder.unwrap(self), (np.ones(1, self.storage.dtype) ** exponent).dtype
            self.recorder.note("power", [base, exponent], dtype)
            if exponent == 2 and dtype.kind == "f" and not self.recorder.is_given(exponent):
                return self.recorder.tracer(self.recorder.apply("square", [base], [dtype], dtype), scalar=True)
            return self.recorder.tracer(self.recorder.power(base, exponent, dtype=dtype), scalar=True)

        return self.recorder.attempt(record, operator.pow, (self, exponent), {})

    def __rtruediv__(self, other: Any) -> Tracer:
        return self.recorder.divide_by(other, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        recorder = self.recorder
        if any(hasattr(type(value), "mask_shape") for value in inputs):
            return NotImplemented
        if method == "reduce" and ufunc in _REDUCED_BY and len(inputs) == 1:
            return recorder.function(_REDUCED_BY[ufunc], inputs, {"axis": 0, **keywords})
        if method != "__call__":
            name = f"{ufunc.__name__}.{method}"
            return recorder.unfused(f"the unsupported function {name}", getattr(ufunc, method), inputs, keywords)
        if ufunc is np.divmod and not keywords:
            return np.floor_divide(*inputs), np.remainder(*inputs)
        out = keywords.pop("out", ())
        where = keywords.pop("where", True) if out else True
        if out:
            if len(out) > 1 or type(out[0]) is not Tracer or out[0].is_scalar:
                recorder.stop("a write to an array that is neither an argument nor computed from one")
            recorder.open_for_writing(out[0].storage, out[0].window)

        def record() -> Tracer:
            if keywords:
                raise Unsupported(f"{ufunc.__name__} with the keyword {next(iter(keywords))}")
            values = recorder.unwrap_all(inputs)
            node = recorder.ufunc(ufunc, values)
            recorder.note(ufunc.__name__, values, node.dtype)
            return recorder.tracer(node, scalar=True)

        result = recorder.attempt(record, ufunc, inputs, keywords)
        if not out:
            return result
        (target,) = out
        fits = np.broadcast_shapes(result.lengths, target.lengths) == target.lengths
        if not fits or not np.can_cast(result.storage.dtype, target.storage.dtype, "same_kind") or keywords:
            raise ValueError(f"{ufunc.__name__} cannot write to its output")
        target.assign(result if where is True else np.where(_booleans(where), result.astype(target.dtype), target))
        return target

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(hasattr(kind, "mask_shape") for kind in types):
            return NotImplemented
        return self.recorder.function(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = next((each for each in (*args, *(kwargs or {}).values()) if type(each) is Tracer), None)
        return tracer.recorder.torch_function(function, *args, **kwargs or {}) if tracer is not None else NotImplemented

    def computed(self, function: str, *arguments: Any) -> Tracer:
        """A step in this array's type, under NumPy's name for it."""
        values, dtype = self.recorder.unwrap_all(arguments), self.storage.dtype
        types = [BOOL if function == "where" else dtype, *[dtype] * (len(values) - 1)]
        return self.recorder.tracer(
            self.recorder.apply(function, values, types, BOOL if function == "greater" else dtype)
        )

    def __getattr__(self, name: str) -> Any:
        recorder = self.recorder
        if name.startswith("_") or (recorder.is_numpy and not hasattr(np.ndarray, name)):
            raise AttributeError(name)
        if method := recorder.own_method(name):
            return partial(method, self)
        if name in _AS_FUNCTIONS:
            return lambda *args, **kwargs: recorder.function(getattr(np, name), (self, *args), kwargs, name)
        if name in _LEFT_TO_NUMPY:
            return lambda *args, **kwargs: recorder.unfused(
                f"the unsupported method {name}", Method(name), (self, *args), kwargs
            )
        raise recorder.refuse(f"the unsupported attribute {name}")


def _is_basic(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return item is ... or all(part is None or type(part) is int or issubclass(type(part), np.integer) for part in parts)


def _as_view(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """With an ellipsis, even a single element is a view."""
    return items if any(item is ... for item in items) else (*items, ...)


def _reads_its_own_writes(target: Tracer, value: Any) -> bool:
    """NumPy copies an overlapping source first, except along one axis in one direction."""
    if len(target.lengths) != 1 or type(value) is not Tracer or not value.lengths or value.storage.shadow is None:
        return False
    written, read = target.shadow.strides[0], value.shadow.strides[-1]
    return written != read and written * read >= 0 and overlap(target.shadow, value.shadow)


def _is_mask(index: Any, array: Tracer) -> bool:
    is_boolean = type(index) in (Tracer, np.ndarray) and index.dtype == BOOL and index.ndim > 0
    return is_boolean and index.shape == array.lengths[: index.ndim]


def _booleans(mask: Any) -> Any:
    if getattr(mask, "dtype", type(mask)) != BOOL:
        raise TypeError("where must be boolean")
    return mask


def _refusing(reason: str) -> Callable[..., NoReturn]:
    return lambda self, *_, **__: self.recorder.stop(reason)


USE_OF_VALUES = "a use of the array's values"
for _method in "__array__", "__float__", "__int__", "__index__", "__round__", "__hash__", "__repr__", "__format__":
    setattr(Tracer, _method, _refusing(USE_OF_VALUES))
for _method in "__bool__", "__contains__":
    setattr(Tracer, _method, _refusing("a branch on data"))


def _in_place(method: Callable[[Tracer, Any], Tracer]) -> Callable[[Tracer, Any], Tracer]:
    return lambda self, other: NotImplemented if self.is_scalar else method(self, other)


for _method in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Tracer, f"__i{_method}__", _in_place(getattr(Tracer, f"__i{_method}__")))


class TracingRecorder(MemoryRecorder):
    """A `shapeless` one takes only what is the same for each element. The last methods are for other libraries' rules.

    `unfused(reason, function, args, kwargs)` leaves a call to its library, and `selection(array, mask)` is
    `array[mask]`. The trace supplies both.
    """

    live_tracers = 0
    shapeless = False
    is_numpy = True
    unfused: Callable[..., Any]
    selection: Callable[[Tracer, Any], Any]

    def stop(self, reason: str) -> NoReturn:
        raise self.refuse(reason)

    def need_shapes(self, reason: str) -> None:
        if self.shapeless:
            self.stop(reason)

    def tracer(self, node: Node, scalar: bool = False) -> Tracer:
        return Tracer(self, self.made(node), WHOLE, scalar)

    def unwrap(self, value: Any) -> Any:
        if type(value) is not Tracer:
            return self.plain(value)
        if value.recorder is not self:
            self.stop("an array kept from another call")
        return self.read(value.storage, value.window)

    def unwrap_all(self, values: Sequence[Any]) -> list[Any]:
        """Reading one may make pending writes, and what was read before those is then out of date."""
        while True:
            commits, nodes = self.commits, [None if value is None else self.unwrap(value) for value in values]
            if commits == self.commits:
                return nodes

    def attempt(self, record: Callable[[], Any], function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            return record()
        except Unsupported as error:
            reason = str(error)
        return self.unfused(reason, function, args, kwargs)

    def function(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], method: str = "") -> Any:
        """A call of NumPy's, which was written as a `method` if that is given."""

        def record() -> Any:
            if function not in FUNCTIONS:
                raise Unsupported(f"the unsupported function {function.__name__}")
            try:
                return FUNCTIONS[function](self, *args, **kwargs)
            except TypeError:  # which the function itself might catch
                raise Unsupported(f"{function.__name__} with these arguments") from None

        self.note_function(function.__name__, method)
        return self.attempt(record, function, args, kwargs)

    def note(self, function: str, values: Sequence[Any] = (), dtype: np.dtype | None = None) -> None:
        """Told of each thing that the function asks of an array."""

    def note_function(self, name: str, method: str) -> None:
        pass

    def note_index(self, items: Sequence[Any]) -> None:
        pass

    def own_method(self, name: str) -> Callable[..., Any] | None:
        return None

    def torch_function(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.stop(f"torch's {function.__name__}, beside what only NumPy has")

    def divide_by(self, number: Any, array: Tracer) -> Any:
        return np.divide(number, array)
