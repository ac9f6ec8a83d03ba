"""One run of a function on proxies. Each thing that it asks of them is recorded, read, or left to its library."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from perflab.fusion.errstate import raises_on_errors
from perflab.fusion.part import Part
from perflab.fusion.replay import Source, Tape
from perflab.fusion.tensors import Library
from perflab.fusion.tracing import functions, torch_rules
from perflab.fusion.tracing.arrays import ArrayBoundary
from perflab.fusion.tracing.indexing import BY_MASK, Selection
from perflab.fusion.tracing.memory import Array, Memory
from perflab.fusion.tracing.recorder import Unsupported
from perflab.guards import known
from perflab.guards.bytecode import has_loop
from perflab.guards.proxies.boundary import BoundMethod, is_immutable
from perflab.guards.proxies.follower import Follower
from perflab.guards.proxies.nested import containers, leaves, mapped
from perflab.guards.proxies.proxy import Method, Proxy, held_by
from perflab.guards.proxies.reads import ABSENT, MAX_GUARDED_ITEMS
from perflab.guards.proxies.scope import users_frame

# These tell of an array without its values.
_OF_CLASSES = isinstance, issubclass, callable, type
_OF_TYPES = *_OF_CLASSES, np.result_type, np.isscalar, np.iscomplexobj, np.isrealobj
_OF_SHAPES = len, np.shape, np.ndim, np.size, np.iterable, *map(Method, ("size", "dim", "numel", "is_floating_point"))
_TYPE_ATTRIBUTES = "dtype", "itemsize", "device", "__class__"
_SHAPE_ATTRIBUTES = "shape", "ndim", "size", "nbytes", "strides"
# More items than this are not taken from a lazy array one by one.
_FEW_ITEMS = 64
# A run that does not enter loops follows no more calls after this many operations, which suggest a recursion.
_FEW_OPERATIONS = 1000
_MOST_REHEARSED = 20_000
_USE_OF_VALUES = "a use of the array's values"
_BRANCHES = bool, operator.contains
_NUMBERS = float, int, complex, operator.index, round, math.floor, math.ceil, math.trunc, Method("item")


class Break(NamedTuple):
    """Why some of a call is left to a library. One that is `excused` is no error, even with `strict=True`."""

    reason: str
    excused: bool = False
    line: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.reason}, at {self.line}" if self.line else self.reason


class Stopped(BaseException):
    """Not an Exception, so that the function's own `except Exception` does not swallow it."""


@dataclass
class Outcome:
    """What a run has met. `stop` is what ended it early.

    It `met_other_threads` once it has called a library, whose threads may keep the cores busy for a while.
    """

    # Each distinct group and break, in order.
    events: dict[Any, None] = field(default_factory=dict)
    first_break: Break | None = None
    stop: Break | None = None
    has_ended: bool = False
    uses_shapes: bool = False
    skipped_loops: bool = False
    met_other_threads: bool = False

    def note(self, event: Any) -> None:
        self.events[event] = None

    def note_break(self, event: Break) -> None:
        self.first_break = self.first_break or event
        self.note(event)


class Run(Follower):
    """`values` are the call's arguments, and `compute` runs each group.

    A `strict` run stops at its first break. A `rehearsal` works on copies, and stops before its first effect. Unless
    the run `enters_loops`, a helper that has one runs as written.
    """

    boundary: ArrayBoundary

    def __init__(
        self,
        values: Sequence[Any],
        library: Library,
        on_gpu: bool,
        compute: Callable[[Run, Part, list[Any], list[Source]], None],
        strict: bool = False,
        rehearsal: bool = False,
        enters_loops: bool = True,
    ) -> None:
        self.tape, self.outcome = Tape(len(values)), Outcome()
        self.memory = Memory(values, self.tape, partial(compute, self), on_gpu, has_scalars=library == "numpy")
        self.boundary = ArrayBoundary(self, self.memory, library, rehearsal)
        self._library, self._strict, self.is_rehearsal, self._enters_loops = library, strict, rehearsal, enters_loops
        self._rule_for = torch_rules.rule_for if library == "torch" else functions.rule_for

    def may_follow(self, code: CodeType) -> bool:
        if not self._enters_loops and (has_loop(code) or self.operations > _FEW_OPERATIONS):
            self.outcome.skipped_loops = True
            return False
        return True

    def unfollowed(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_rehearsal and self.operations > _MOST_REHEARSED:
            raise self.stop(Break(f"operation {_MOST_REHEARSED:,}"))
        if function is sum and not (args and _is_long(_held(args[0]))):
            return sum(*args, **kwargs)
        lazy, others = _sorted_out(leaves(args) + leaves(kwargs) if kwargs else leaves(args))
        is_method = type(function) is Method
        only_computes = function.name in known.COMPUTING_METHODS if is_method else known.only_computes(function)
        problem = None
        # Hashing or comparing any other callable might run its code.
        if only_computes or is_method or function is np.errstate or _is_torchs(function):
            if (result := self._answered(function, args, kwargs, lazy, others)) is not ABSENT:
                return result
            try:
                return self._recorded(function, args, kwargs, lazy, others)
            except Exception as error:
                if self.memory.is_computing:
                    raise
                # Its traceback would keep the arguments alive until the collector came by.
                problem, error.__context__ = error.with_traceback(None), None
        return self._leave(function, args, kwargs, lazy, problem, only_computes and not others)

    def attribute(self, proxy: Proxy, name: str) -> Any:
        boundary, holder = self.boundary, _held(proxy)
        if boundary.is_outside:
            return super().attribute(proxy, name)
        if name in ("__array__", "__array_struct__", "__array_interface__"):
            # A scalar's type or method, which takes no proxy, is asking for the memory itself.
            lazy = [holder] if type(holder) in (Array, Selection) else []
            self._leave(getattr, (proxy, name), {}, lazy, Unsupported(_USE_OF_VALUES), True)
            real = boundary.outward(proxy)
            if not isinstance(real, np.generic):
                boundary.leak = "an array that was given to a scalar's type or method"
            return getattr(real, name)
        if type(holder) in (Array, Selection):
            return self._attribute_of_array(proxy, holder, name)
        return super().attribute(proxy, name)

    def stop(self, reason: Break) -> Stopped:
        self.outcome.stop = self.outcome.stop or reason
        return Stopped(reason)

    def _answered(self, function: Any, args: Any, kwargs: Any, lazy: list[Any], others: list[Any]) -> Any:
        """The result of a call that needs no array's values and changes nothing, or `ABSENT`."""
        boundary, first = self.boundary, _held(args[0]) if args else None
        if function is np.errstate:
            return ABSENT if lazy or others else function(*args, **kwargs)
        if function is id and args and type(args[0]) is not Proxy:
            return id(*args, **kwargs)
        # Other code may keep one of the function's own containers, or give it back, so it must be given the twin.
        gives_own = not _is_numpys(function) and bool(containers((*args, *kwargs.values())))
        is_on_first = len(others) == 1 and others[0] is first and not lazy and not gives_own
        if is_on_first and boundary.reads.can_read(function, first):
            result = function(first, *args[1:], **kwargs)
            return map(boundary.inward, result) if function is iter else boundary.inward(result)
        if function is iter and type(first) is Array and first.shape:
            return self._items_of(args[0], first)
        is_query = function in _OF_TYPES or (function in _OF_SHAPES and type(first) is Array)
        if is_query and (not others or function in _OF_CLASSES) and Selection not in map(type, lazy):
            self.outcome.uses_shapes |= function in _OF_SHAPES
            if any(each is first for each in others) and type(args[0]) is Proxy:
                boundary.reads.watch(first, type, type, first, "an object's class")
            return boundary.inward(function(*mapped(self._described, args), **mapped(self._described, kwargs)))
        if lazy or others or gives_own or not known.only_computes(function) or self._constructs(function):
            return ABSENT
        result = function(*args, **kwargs)
        if not all(map(is_immutable, leaves(result))) and type(result) not in (np.finfo, np.iinfo):
            self.tape.spoil("an array that is made by a function that is not fused")
        return boundary.inward(result)

    def _items_of(self, proxy: Any, array: Array) -> Iterator[Any]:
        self.outcome.uses_shapes, is_flat = True, len(array.shape) == 1 and self._library == "numpy"
        if not _is_long(array) or (self._enters_loops and not is_flat):
            return (proxy[place] for place in range(array.shape[0]))
        self._leave(len, (proxy,), {}, [array], Unsupported("a loop over elements or rows"), True)
        if is_flat:
            return self.memory.elements_of(array)
        # No loop of the function's own takes these, so a call such as `list` does, and proxies would only slow it.
        self.boundary.leak = "a loop over rows"
        return iter(self.boundary.outward(proxy))

    def _described(self, value: Any) -> Any:
        held = _held(value)
        if type(held) is BoundMethod:
            return getattr(self._described(held.holder), held.name)
        return self.boundary.public(held) if type(held) is Array else held

    def _constructs(self, function: Any) -> bool:
        return self._library == "numpy" and function in functions.CONSTRUCTORS

    def _recorded(self, function: Any, args: Any, kwargs: Any, lazy: list[Any], others: list[Any]) -> Any:
        """Raises for a call that is not fused."""
        memory, (rule, is_elementwise) = self.memory, self._rule_for(function)
        if self.boundary.leak or raises_on_errors():
            raise Unsupported(self.boundary.leak or "an errstate that raises", excused=not self.boundary.leak)
        selection = next((each for each in lazy if type(each) is Selection), None)
        if rule is None or not (lazy or self._constructs(function)):
            raise Unsupported(BY_MASK if selection else "")
        if others and self._library != "torch":
            # The first argument of anything else is what it reads or changes, as in `kept[0] = x`.
            start = 0 if function in functions.OPERATORS or _is_numpys(function) else 1
            args, kwargs = (*args[:start], *mapped(self._opened, args[start:])), mapped(self._opened, kwargs)
            lazy, others = _sorted_out(leaves((args, kwargs)))
        for other in others:
            # An array that is not lazy is on the host in a call on the GPU, or was made from a list by a scalar's type.
            if type(other) is not np.ndarray or self._library == "torch":
                raise Unsupported(f"an operand of type {type(other).__name__}")
        self.outcome.uses_shapes |= not is_elementwise
        memory.end_long_group()
        given, keywords = [mapped(_held, each) for each in args], mapped(_held, kwargs) if kwargs else kwargs
        if selection is None or (function is operator.setitem and type(given[0]) is Array):
            result = rule(memory, *given, **keywords)
        elif is_elementwise:
            result = selection.applied(memory, rule, given, keywords)
        else:
            raise Unsupported(BY_MASK)
        if any(map(_is_traced, lazy)):
            _mark_traced(leaves(given[0] if result is None else result))
        return None if result is None else mapped(self.boundary.proxy_of, result)

    def _opened(self, value: Any) -> Any:
        """A short list from outside as one of the function's own, under guard."""
        held = _held(value)
        if type(held) is not list or len(held) > MAX_GUARDED_ITEMS:
            return value
        self.boundary.reads.can_read(iter, held)
        return [mapped(self._opened, self.boundary.inward(item)) for item in held]

    def _leave(
        self, function: Any, args: Any, kwargs: Any, lazy: list[Any], problem: Exception | None, only_computes: bool
    ) -> Any:
        """Runs a call as it is written. `problem` is why it was not recorded."""
        if _is_keeping(function, args):
            # `self.m *= 2` stores the array that was already there.
            lazy = [each for each in lazy if type(each) is Selection or each.storage.is_private]
        boundary, outcome, is_traced = self.boundary, self.outcome, any(map(_is_traced, lazy))
        reason = self._break(function, args, problem)
        may_be_an_error = problem is not None and not isinstance(problem, Unsupported)
        # An effect on an array from outside is no error, though that array happens to be an argument.
        is_excused = reason.excused or (boundary.has_other_names and not only_computes)
        is_refused = self._strict and is_traced and not is_excused
        if (is_refused and not may_be_an_error) or (self.is_rehearsal and not only_computes):
            if self.is_rehearsal and is_traced:
                self.memory.flush()
                outcome.note_break(reason)
            raise self.stop(reason)
        self.tape.spoil(reason.reason)
        with boundary.outside(only_computes):
            if is_traced:
                outcome.note_break(reason)
                outcome.met_other_threads |= not _is_among(function, (*_BRANCHES, *_NUMBERS))
            args, kwargs = boundary.outward(args), {name: boundary.outward(each) for name, each in kwargs.items()}
            result = boundary.scope.call_from_users_line(function, args, kwargs)
        if is_refused:
            raise self.stop(reason)
        result = boundary.inward(result)
        if is_traced:
            _mark_traced(_sorted_out(leaves(result))[0])
        return result

    def _break(self, function: Any, args: Any, problem: Exception | None) -> Break:
        name = function.name if type(function) is Method else _name_of(function)
        frame = users_frame()
        line = f"line {frame.f_lineno} of {frame.f_code.co_name}" if frame else ""
        is_lazy = bool(args) and type(_held(args[0])) in (Array, Selection)
        if _is_among(function, _BRANCHES) and is_lazy:
            return Break("a branch on data", False, line, name)
        if _is_among(function, _NUMBERS):
            return Break(_USE_OF_VALUES, False, line, name)
        if _is_keeping(function, args):
            return Break("a change to an object, which keeps what it is given", False, line, name)
        if isinstance(problem, Unsupported) and str(problem):
            return Break(str(problem), problem.excused or self._library == "torch", line, name)
        if self._library == "torch":
            return Break(f"torch's rules for {name}", True, line, name)
        if function is getattr and type(args[1]) is str:
            return Break(f"the unsupported attribute {args[1]}", False, line, name)
        if problem is not None and not isinstance(problem, Unsupported):
            return Break(f"{name} with these arguments", False, line, name)
        kind = "method" if type(function) is Method else "function"
        return Break(f"the unsupported {kind} {name}", False, line, name)

    def _attribute_of_array(self, proxy: Proxy, array: Array | Selection, name: str) -> Any:
        on_tensors = self._library == "torch"
        if isinstance(array, Selection):
            if name == "dtype":
                return array.values.dtype
        elif name in (*_TYPE_ATTRIBUTES, *_SHAPE_ATTRIBUTES) and not (on_tensors and name == "size"):
            self.outcome.uses_shapes |= name in _SHAPE_ATTRIBUTES
            if name in ("shape", "dtype") and not on_tensors:
                return getattr(array, name)
            return self.boundary.inward(getattr(self.boundary.public(array), name))
        elif name in ("T", "mT") and not on_tensors:
            return self.call(np.transpose, (proxy,), {}) if name == "T" else self.call(np.swapaxes, (proxy, -1, -2), {})
        elif self._library == "numpy" and not (hasattr(np.ndarray, name) or array.is_scalar or _is_mapped(array)):
            return getattr(np.empty(0), name)  # which raises NumPy's error, as for `hasattr(x, "toarray")`
        kind = sys.modules["torch"].Tensor if on_tensors else np.ndarray
        if callable(getattr(kind, name, None)) and not name.startswith("_"):
            return self.boundary.proxy_of(BoundMethod(proxy, name))
        return self._leave(getattr, (proxy, name), {}, [array], None, True)


def _held(value: Any) -> Any:
    if type(value) is not Proxy:
        return value
    held = held_by(value)
    return held.result if type(held) is Selection and held.result else held


def _sorted_out(values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The lazy arrays among them, and whatever else is not a constant."""
    lazy, others = [], []
    for value in values:
        if value is not None and type(value) is not int:
            held = _held(value)
            if type(held) is Array or type(held) is Selection:
                lazy.append(held)
            elif not is_immutable(held):
                others.append(held)
    return lazy, others


def _is_among(function: Any, functions: Sequence[Any]) -> bool:
    return function in functions if type(function) is Method else any(function is each for each in functions)


def _is_long(value: Any) -> bool:
    return type(value) is Array and value.shape[:1] > (_FEW_ITEMS,)


def _is_mapped(array: Array) -> bool:
    return type(array.memory) is np.memmap


def _is_keeping(function: Any, args: Sequence[Any]) -> bool:
    if not _is_among(function, (setattr, operator.setitem, Method("append"))):
        return False
    return type(_held(args[0])) not in (Array, Selection, np.ndarray)


def _is_numpys(function: Any) -> bool:
    return type(function) is np.ufunc or str(getattr(function, "__module__", "")).startswith(("numpy", "scipy"))


def _is_torchs(function: Any) -> bool:
    is_function = type(function) in (FunctionType, BuiltinMethodType)
    return is_function and str(function.__module__).partition(".")[0] == "torch"


def _is_traced(array: Array | Selection) -> bool:
    return (array.values if isinstance(array, Selection) else array).storage.is_traced


def _mark_traced(arrays: Sequence[Array | Selection]) -> None:
    for each in arrays:
        (each.values if isinstance(each, Selection) else each).storage.is_traced = True


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    holder = function.__self__ if type(function) is BuiltinMethodType else None
    return f"{holder.__name__}.{name}" if type(holder) is np.ufunc else name
