"""One run of a function on proxies. Each call that it makes is followed, answered, recorded, or left to its library."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinMethodType, FunctionType
from typing import Any

import numpy as np

from perflab.core.guard import ABSENT
from perflab.fusion.arguments import Arguments
from perflab.fusion.part import Part
from perflab.fusion.refusals import Break, errstate_refusal
from perflab.fusion.tracing import functions, torch_rules
from perflab.fusion.tracing.arrays import LazyArrays
from perflab.fusion.tracing.boundary import Boundary, is_immutable
from perflab.fusion.tracing.call import BRANCHES, NUMBERS, USE_OF_VALUES, Call
from perflab.fusion.tracing.follower import Follower, only_reads, package_of
from perflab.fusion.tracing.indexing import BY_MASK, on_selection
from perflab.fusion.tracing.memory import Array, Memory
from perflab.fusion.tracing.nested import containers, leaves, mapped
from perflab.fusion.tracing.proxy import BoundMethod, Method, Proxy, held
from perflab.fusion.tracing.recorder import Unsupported
from perflab.fusion.tracing.tape import MAX_GUARDED_ITEMS
from perflab.guards import known

# These tell of an array without its values.
_OF_CLASSES = isinstance, issubclass, callable, type
_OF_TYPES = *_OF_CLASSES, np.result_type, np.isscalar, np.iscomplexobj, np.isrealobj
_OF_SHAPES = len, np.shape, np.ndim, np.size, np.iterable, *map(Method, ("size", "dim", "numel", "is_floating_point"))
_TYPE_ATTRIBUTES = "dtype", "itemsize", "device", "__class__"
_SHAPE_ATTRIBUTES = "shape", "ndim", "size", "nbytes", "strides"
# More items than this are not taken from a lazy array one by one.
_FEW_ITEMS = 64
_MOST_REHEARSED = 20_000


class Stopped(BaseException):
    """Not an Exception, so that the function's own `except Exception` does not swallow it."""


class Run:
    """The handler of the proxies. `compute` runs each group, and gives a function that would again.

    A `strict` run stops at its first break. A `rehearsal` works on copies, and stops before its first effect. `stop` is
    what ended it early. It `met_other_threads` once it has called a library, whose threads may keep the cores busy.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        compute: Callable[[Run, Part, list[Any]], Callable[..., Any]],
        strict: bool = False,
        rehearsal: bool = False,
        enters_loops: bool = True,
    ) -> None:
        self.function, self._strict, self.is_rehearsal = function, strict, rehearsal
        self.memory = Memory(arguments, partial(compute, self))
        self.tape, self._library = self.memory.tape, arguments.library
        self._arrays = LazyArrays(self.memory, rehearsal)
        self.boundary = Boundary(self, self._arrays)
        self.follower = Follower(self.boundary, function, enters_loops)
        # Each distinct break in order, among which a rehearsal's `compute` may put the groups.
        self.events: dict[Any, None] = {}
        self.stop: Break | None = None
        self.has_ended = self.uses_shapes = self.met_other_threads = False

    @property
    def first_break(self) -> Break | None:
        return next((event for event in self.events if isinstance(event, Break)), None)

    def stopped(self, reason: Break) -> Stopped:
        self.stop = self.stop or reason
        return Stopped(reason)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.boundary.is_outside:
            return self.boundary.pass_on(function, args, kwargs)
        if type(function := held(function)) is BoundMethod:
            function, args = Method(function.name), (function.holder, *args)
        result = self.follower.call(function, args, kwargs)
        return self._unfollowed(Call(function, args, kwargs)) if result is ABSENT else result

    def attribute(self, proxy: Proxy, name: str) -> Any:
        if self.boundary.is_outside:
            return self.boundary.pass_on(getattr, (proxy, name), {})
        if name in ("__array__", "__array_struct__", "__array_interface__"):
            # A scalar's type or method, which takes no proxy, is asking for the memory itself.
            self._leave(Call(getattr, (proxy, name), {}), Unsupported(USE_OF_VALUES), only_computes=True)
            if not isinstance(real := self.boundary.outward(proxy), np.generic):
                self._arrays.leak = "an array that was given to a scalar's type or method"
            return getattr(real, name)
        is_array = type(held(proxy)) is Array
        value = self._attribute_of_array(proxy, name) if is_array else self.follower.attribute(proxy, name)
        return self._leave(Call(getattr, (proxy, name), {}), None, is_array) if value is ABSENT else value

    def _unfollowed(self, call: Call) -> Any:
        function, problem = call.function, None
        if self.is_rehearsal and self.follower.operations > _MOST_REHEARSED:
            raise self.stopped(Break(f"operation {_MOST_REHEARSED:,}"))
        if function is sum and not _is_long(call.first):
            return sum(*call.args, **call.kwargs)
        if function is np.errstate and not (call.lazy or call.others):
            return function(*call.args, **call.kwargs)
        is_method = type(function) is Method
        only_computes = function.name in known.COMPUTING_METHODS if is_method else known.only_computes(function)
        is_torchs = type(function) in (FunctionType, BuiltinMethodType) and package_of(function) == "torch"
        # Hashing or comparing any other callable might run its code.
        if only_computes or is_method or is_torchs:
            if (result := self._answered(call)) is not ABSENT:
                return result
            try:
                return self._recorded(call)
            except Exception as error:
                if self.memory.is_computing:
                    raise
                # Its traceback would keep the arguments alive until the collector came by.
                problem, error.__context__ = error.with_traceback(None), None
        return self._leave(call, problem, only_computes and not call.others)

    def _answered(self, call: Call) -> Any:
        """The result of a call that needs no array's values and changes nothing, or `ABSENT`."""
        function, args, kwargs, first = call.function, call.args, call.kwargs, call.first
        inward, is_from_outside = self.boundary.inward, bool(args) and type(args[0]) is Proxy
        if function is id and not is_from_outside:
            return id(*args, **kwargs)
        if function is iter and type(first) is Array and first.shape and not first.mask:
            return self._items_of(args[0], first)
        is_query = function in _OF_TYPES or (function in _OF_SHAPES and type(first) is Array)
        if is_query and (not call.others or function in _OF_CLASSES) and not any(each.mask for each in call.lazy):
            self.uses_shapes |= function in _OF_SHAPES
            if is_from_outside and type(first) is not Array:
                self.tape.watch(first, type, type, first, "an object's class")
            return inward(function(*mapped(self._described, args), **mapped(self._described, kwargs)))
        # Other code may keep one of the function's own containers, or give it back, so it must be given the twin.
        if call.lazy or (not _is_numpys(function) and containers((*args, *kwargs.values()))):
            return ABSENT
        if len(call.others) == 1 and call.others[0] is first and only_reads(function, first):
            self.tape.watch_items(first)
            result = function(first, *args[1:], **kwargs)
            return map(inward, result) if function is iter else inward(result)
        if call.others or not known.only_computes(function) or self._constructs(function):
            return ABSENT
        result = function(*args, **kwargs)
        if not all(map(is_immutable, leaves(result))) and type(result) not in (np.finfo, np.iinfo):
            self.tape.spoil("an array that is made by a function that is not fused")
        return inward(result)

    def _items_of(self, proxy: Any, array: Array) -> Iterator[Any]:
        self.uses_shapes, is_flat = True, len(array.shape) == 1 and self._library == "numpy"
        if not _is_long(array) or (self.follower.enters_loops and not is_flat):
            return (proxy[place] for place in range(array.shape[0]))
        self._leave(Call(len, (proxy,), {}), Unsupported("a loop over elements or rows"), only_computes=True)
        if is_flat:
            return self.memory.elements_of(array)
        # No loop of the function's own takes these, so a call such as `list` does, and proxies would only slow it.
        self._arrays.leak = "a loop over rows"
        return iter(self.boundary.outward(proxy))

    def _described(self, value: Any) -> Any:
        if type(value := held(value)) is BoundMethod:
            return getattr(self._described(value.holder), value.name)
        return self.memory.public(value) if type(value) is Array else value

    def _constructs(self, function: Any) -> bool:
        return self._library == "numpy" and function in functions.CONSTRUCTORS

    def _recorded(self, call: Call) -> Any:
        """Raises for a call that is not fused."""
        function, memory, on_tensors = call.function, self.memory, self._library == "torch"
        rule, is_elementwise = (torch_rules if on_tensors else functions).rule_for(function)
        if self._arrays.leak:
            raise Unsupported(self._arrays.leak)
        if refusal := errstate_refusal():
            raise Unsupported(refusal.reason, refusal.excused)
        selection = next((each for each in call.lazy if each.mask), None)
        if selection and not is_elementwise and function is not operator.setitem:
            raise Unsupported(BY_MASK)
        if rule is None or not (call.lazy or self._constructs(function)):
            raise Unsupported("")
        if call.others and not on_tensors:
            # The first argument of anything else is what it reads or changes, as in `kept[0] = x`.
            start = 0 if function in functions.OPERATORS or _is_numpys(function) else 1
            args, kwargs = mapped(self._opened, (call.args[start:], call.kwargs))
            call = Call(function, (*call.args[:start], *args), kwargs)
        for other in call.others:
            # An array that is not lazy is on the host in a call on the GPU, or was made from a list by a scalar's type.
            if type(other) is not np.ndarray or on_tensors:
                raise Unsupported(f"an operand of type {type(other).__name__}")
        self.uses_shapes |= not is_elementwise
        memory.end_long_group()
        if selection and is_elementwise:
            rule = partial(on_selection, rule, selection)
        keywords = mapped(held, call.kwargs) if call.kwargs else {}
        result = rule(memory, *[mapped(held, each) for each in call.args], **keywords)
        if _is_traced(call.lazy):
            _mark_traced(call.first if result is None else result)
        return None if result is None else mapped(self.boundary.proxy_of, result)

    def _opened(self, value: Any) -> Any:
        """A short list from outside as one of the function's own, under guard."""
        if type(items := held(value)) is not list or len(items) > MAX_GUARDED_ITEMS:
            return value
        self.tape.watch_items(items)
        return [mapped(self._opened, self.boundary.inward(item)) for item in items]

    def _leave(self, call: Call, problem: Exception | None, only_computes: bool) -> Any:
        """Runs a call as it is written. `problem` is why it was not recorded."""
        boundary, reason = self.boundary, call.as_break(problem, self._library == "torch")
        # `self.m *= 2` stores the array that was already there.
        is_traced = _is_traced([each for each in call.lazy if each.storage.is_private or not call.is_keeping])
        may_be_an_error = problem is not None and not isinstance(problem, Unsupported)
        # An effect on an array from outside is no error, though that array happens to be an argument.
        is_excused = reason.excused or (self._arrays.has_other_names and not only_computes)
        is_refused = self._strict and is_traced and not is_excused
        if (is_refused and not may_be_an_error) or (self.is_rehearsal and not only_computes):
            if self.is_rehearsal and is_traced:
                self.memory.flush()
                self.events[reason] = None
            raise self.stopped(reason)
        self.tape.spoil(reason.reason)
        with boundary.outside():
            if is_traced:
                self.events[reason] = None
                self.met_other_threads |= not call.is_to(*BRANCHES, *NUMBERS)
            result = boundary.scope.call_from_users_line(call.function, call.args, call.kwargs)
        if is_refused:
            raise self.stopped(reason)
        result = boundary.inward(result)
        if is_traced:
            _mark_traced(result)
        return result

    def _attribute_of_array(self, proxy: Proxy, name: str) -> Any:
        array, on_tensors = held(proxy), self._library == "torch"
        if not on_tensors and (name == "dtype" or (name == "shape" and not array.mask)):
            self.uses_shapes |= name == "shape"
            return getattr(array, name)
        kind = sys.modules["torch"].Tensor if on_tensors else np.ndarray
        if callable(getattr(kind, name, None)) and not name.startswith("_"):
            return self.boundary.proxy_of(BoundMethod(proxy, name))
        if array.mask:
            return ABSENT
        if name in _TYPE_ATTRIBUTES or name in _SHAPE_ATTRIBUTES:
            self.uses_shapes |= name in _SHAPE_ATTRIBUTES
            return self.boundary.inward(getattr(self.memory.public(array), name))
        if name in ("T", "mT") and not on_tensors:
            return self.call(np.transpose, (proxy,), {}) if name == "T" else self.call(np.swapaxes, (proxy, -1, -2), {})
        if self._library == "numpy" and not (hasattr(kind, name) or array.is_scalar or type(array.memory) is np.memmap):
            return getattr(np.empty(0), name)  # which raises NumPy's error, as for `hasattr(x, "toarray")`
        return ABSENT


def _is_long(value: Any) -> bool:
    return type(value) is Array and not value.mask and value.shape[:1] > (_FEW_ITEMS,)


def _is_numpys(function: Any) -> bool:
    return type(function) is np.ufunc or package_of(function) in ("numpy", "scipy")


def _is_traced(arrays: list[Array]) -> bool:
    return any(array.storage.is_traced for array in arrays)


def _mark_traced(result: Any) -> None:
    for each in map(held, leaves(result)):
        if type(each) is Array:
            each.storage.is_traced = True
