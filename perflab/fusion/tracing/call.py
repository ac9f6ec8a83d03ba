"""A call that cannot be seen into: what it is given, and what to tell the user if it is left to its library."""

import math
import operator
from types import BuiltinMethodType
from typing import Any

import numpy as np

from perflab.fusion.refusals import Break
from perflab.fusion.tracing.boundary import is_immutable
from perflab.fusion.tracing.memory import Array
from perflab.fusion.tracing.nested import leaves
from perflab.fusion.tracing.proxy import Method, held
from perflab.fusion.tracing.recorder import Unsupported
from perflab.fusion.tracing.scope import users_frame

USE_OF_VALUES = "a use of the array's values"
BRANCHES = bool, operator.contains
NUMBERS = float, int, complex, operator.index, round, math.floor, math.ceil, math.trunc, Method("item")


class Call:
    """`lazy` are the arrays among its arguments, at any depth, and `others` whatever else is not a constant.

    They and the `first` argument are taken out of their proxies.
    """

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.first = held(args[0]) if args else None
        self.lazy, self.others = list[Array](), list[Any]()
        for value in map(held, leaves((*args, *kwargs.values()))):
            if type(value) is Array:
                self.lazy.append(value)
            elif not is_immutable(value):
                self.others.append(value)

    def is_to(self, *functions: Any) -> bool:
        """Comparing any callable but a `Method` might run its code."""
        if type(self.function) is Method:
            return self.function in functions
        return any(self.function is each for each in functions)

    @property
    def is_keeping(self) -> bool:
        """Whether it stores what it is given in an object."""
        return self.is_to(setattr, operator.setitem, Method("append")) and type(self.first) not in (Array, np.ndarray)

    def as_break(self, problem: Exception | None, on_tensors: bool) -> Break:
        """`problem` is why it was not recorded. What torch has its own rules for is excused."""
        name, excused = _name_of(self.function), False
        if self.is_to(*BRANCHES) and type(self.first) is Array:
            reason = "a branch on data"
        elif self.is_to(*NUMBERS):
            reason = USE_OF_VALUES
        elif self.is_keeping:
            reason = "a change to an object, which keeps what it is given"
        elif isinstance(problem, Unsupported) and str(problem):
            reason, excused = str(problem), problem.excused or on_tensors
        elif on_tensors:
            reason, excused = f"torch's rules for {name}", True
        elif self.function is getattr and type(self.args[1]) is str:
            reason = f"the unsupported attribute {self.args[1]}"
        elif problem is not None and not isinstance(problem, Unsupported):
            reason = f"{name} with these arguments"
        else:
            reason = f"the unsupported {'method' if type(self.function) is Method else 'function'} {name}"
        frame = users_frame()
        return Break(reason, excused, f"line {frame.f_lineno} of {frame.f_code.co_name}" if frame else "", name)


def _name_of(function: Any) -> str:
    name = function.name if type(function) is Method else getattr(function, "__name__", type(function).__name__)
    holder = function.__self__ if type(function) is BuiltinMethodType else None
    return f"{holder.__name__}.{name}" if type(holder) is np.ufunc else name
