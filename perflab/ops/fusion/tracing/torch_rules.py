"""A trace follows NumPy's rules. On tensors it stands only where torch's give the same."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from perflab.ops.fusion.tracing.recorder import BOOL, COMPARISONS, Node
from perflab.ops.fusion.tracing.tracer import Tracer, TracingRecorder

_ALIKE_FOR_INTEGERS = COMPARISONS | {
    "add", "subtract", "multiply", "negative", "absolute", "bitwise_and", "bitwise_or", "bitwise_xor", "invert", "clip",
}  # fmt: skip
_ALIKE_FOR_FLOATS = _ALIKE_FOR_INTEGERS | {"divide", "floor_divide", "remainder", "power"}
# What a tensor computes by itself. `+x` is x, not a copy. Any other ufunc is NumPy's, on a tensor too.
_OPERATORS = _ALIKE_FOR_FLOATS | {"positive", "left_shift", "right_shift", "dtype"}
# A tensor lacks these, or does not get a tensor back from them. Nor does it get bools from a ufunc.
_NUMPY_ONLY = {"where", "astype", "full_like"}


class TorchRecorder(TracingRecorder):
    """`difference` names a step that torch computes in another type, or another way."""

    needs_numpy = calls_numpy = False
    difference: str | None = None

    def note(self, function: str, values: Sequence[Any] = (), dtype: np.dtype | None = None) -> None:
        if function not in _OPERATORS:
            self.calls_numpy = True
            self.needs_numpy |= function in _NUMPY_ONLY or dtype == BOOL
        elif dtype is None or not _alike(function, values, dtype):
            self.difference = self.difference or function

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
