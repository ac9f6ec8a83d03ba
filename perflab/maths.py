"""Vector maths for your own `numba.njit` loop, in which `math.exp` and its kind take one number at a time.

Each function is within 4 ulp for every float32 and float64, whether or not the loop is vectorised or has `fastmath`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from perflab.backends.cpu.vector_calls import vector_call

__all__ = [
    "arctan",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sin",
    "sinh",
    "tan",
    "tanh",
]

_DOCSTRING = """`{name}` for a loop that Numba compiles, where it runs on a whole vector at once.

Args:
    x: A real number, or an array of them. A float32 gives a float32, and any other type a float64.

Example:
    >>> import numba
    >>> @numba.njit
    ... def apply(x, out):
    ...     for i in range(len(x)):
    ...         out[i] = perflab.maths.{name}(x[i])
    >>> apply(np.ones(100), np.empty(100))
"""


def _define(name: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        import scipy.special

        values = np.asarray(x)
        wide = values.astype(np.float32 if values.dtype == np.float32 else np.float64, casting="same_kind")
        return getattr(scipy.special if name == "erf" else np, name)(wide)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOCSTRING.format(name=name)
    call = vector_call(name)

    @overload(function, strict=False)
    def compiled(x: types.Type) -> Any:
        element = x.dtype if isinstance(x, types.Array) else x
        if not isinstance(element, types.Float | types.Integer | types.Boolean):
            return None
        result = np.float32 if element == types.float32 else np.float64

        def of_number(x: Any) -> Any:
            return call(result(x))

        def of_array(x: Any) -> Any:
            values, out = x.ravel(), np.empty(x.size, result)
            for i in range(out.size):
                out[i] = call(result(values[i]))
            return out.reshape(x.shape)

        return of_array if isinstance(x, types.Array) else of_number

    return function


exp, expm1, log, log1p, log2, log10 = map(_define, ("exp", "expm1", "log", "log1p", "log2", "log10"))
sin, cos, tan, arctan = map(_define, ("sin", "cos", "tan", "arctan"))
sinh, cosh, tanh, erf = map(_define, ("sinh", "cosh", "tanh", "erf"))
