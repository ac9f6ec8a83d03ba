"""What a function holds in place of any object that can change or run code.

A proxy does nothing itself: it turns each thing that Python asks of it into a call, and hands that to its handler.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from perflab.guards.bytecode import is_augmented

ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor", "matmul"
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert index contains getitem setitem delitem"


class Handler(Protocol):
    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def attribute(self, proxy: Proxy, name: str) -> Any: ...


class Method(NamedTuple):
    """Calls the method of that name."""

    name: str

    def __call__(self, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(holder, self.name)(*args, **kwargs)


class BoundMethod(NamedTuple):
    """Of what a proxy holds."""

    holder: Proxy
    name: str


class Proxy:
    """Its slots are read with `held_by` and `_handler_of`, since every attribute belongs to what it stands for."""

    __slots__ = "__weakref__", "handler", "held"

    def __init__(self, held: Any, handler: Handler) -> None:
        object.__setattr__(self, "held", held)
        object.__setattr__(self, "handler", handler)

    def __getattribute__(self, name: str) -> Any:
        # NumPy's scalars then leave `scalar * proxy` to the proxy.
        return 1e6 if name == "__array_priority__" else _handler_of(self).attribute(self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _handler_of(self).call(self, args, kwargs)


held_by: Callable[[Proxy], Any] = vars(Proxy)["held"].__get__
_handler_of: Callable[[Proxy], Handler] = vars(Proxy)["handler"].__get__


def held(value: Any) -> Any:
    return held_by(value) if type(value) is Proxy else value


def _forwarded(function: Any) -> Callable[..., Any]:
    return lambda *args: _handler_of(args[0]).call(function, args, {})


def _reflected(function: Any, in_place: Any) -> Callable[..., Any]:
    def method(self: Proxy, other: Any) -> Any:
        # Python comes here for `a_list += proxy` too, and that must change the list.
        if type(other) in (list, set, dict, np.ndarray):
            frame = sys._getframe(1)
            if is_augmented(frame.f_code, frame.f_lasti):
                return _handler_of(self).call(in_place, (other, self), {})
        return _handler_of(self).call(function, (other, self), {})

    return method


def _define_special_methods() -> None:
    functions: Any = bool, bytes, complex, divmod, float, format, hash, int, iter, len, next, repr, reversed, round, str
    for function in (*functions, setattr, delattr, math.floor, math.ceil, math.trunc):
        setattr(Proxy, f"__{function.__name__}__", _forwarded(function))
    for name in (*ARITHMETIC, *(f"i{name}" for name in ARITHMETIC), *_OTHER_OPERATORS.split()):
        setattr(Proxy, f"__{name}__", _forwarded(getattr(operator, f"__{name}__")))
    for name in ARITHMETIC:
        setattr(Proxy, f"__r{name}__", _reflected(getattr(operator, f"__{name}__"), getattr(operator, f"i{name}")))
    for name in "__enter__", "__exit__":
        setattr(Proxy, name, _forwarded(Method(name)))
    setattr(Proxy, "__rdivmod__", _reflected(divmod, divmod))  # noqa: B010


_define_special_methods()
