"""`array[mask]`, whose length depends on the data. It is followed as far as an assignment through the same mask."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from perflab.core.layout import Shape
from perflab.fusion.tracing.recorder import SCALAR_TYPES
from perflab.fusion.tracing.tracer import Tracer

_REASON = "a selection by a mask, whose shape depends on the data"
_ELEMENTWISE = np.where, np.clip, np.nan_to_num, np.round, np.zeros_like, np.ones_like, np.full_like


class Selection(NDArrayOperatorsMixin):
    """`values` are computed for every element, selected or not."""

    __slots__ = "mask", "values"

    def __init__(self, values: Tracer, mask: Tracer) -> None:
        self.values, self.mask = values, mask

    @staticmethod
    def of(array: Tracer, mask: Any) -> Selection:
        recorder = array.recorder
        return Selection(array.copied(), recorder.tracer(recorder.unwrap(mask)))

    @property
    def mask_shape(self) -> Shape:
        return self.mask.lengths

    # So that `isinstance` takes the same branch as it does outside a trace.
    __class__ = property(lambda self: np.ndarray)
    dtype = property(lambda self: self.values.dtype)

    def assign(self, array: Tracer, value: Any) -> None:
        further = len(array.lengths) - len(self.mask_shape)
        mask = self.mask[(..., *[None] * further)] if further else self.mask
        value = self._whole(array.as_element(value))
        array.assign(np.where(mask, value.astype(array.dtype), array))

    def astype(self, dtype: Any) -> Selection:
        return Selection(self.values.astype(dtype), self.mask)

    def __pow__(self, exponent: Any) -> Selection:
        return self._elementwise(lambda base, power: base**power, (self, exponent), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = (), **keywords: Any) -> Any:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1 or any(type(o) is not Selection for o in out):
            self._refuse()
        result = self._elementwise(ufunc, inputs, keywords | ({"out": out[0]} if out else {}))
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._elementwise(function, args, kwargs) if function in _ELEMENTWISE else self._refuse()

    def _elementwise(self, function: Any, args: Any, kwargs: Any) -> Selection:
        recorder = self.values.recorder
        # A library would be given the elements that the mask leaves out, and might raise or warn.
        unfused, recorder.unfused = recorder.unfused, lambda reason, *_: recorder.stop(reason)
        try:
            result = function(*map(self._whole, args), **{name: self._whole(each) for name, each in kwargs.items()})
        finally:
            recorder.unfused = unfused
        return Selection(result, self.mask) if getattr(result, "lengths", 0) == self.values.lengths else self._refuse()

    def _whole(self, value: Any) -> Any:
        """Another operand must have the same mask, or be the same for all that it selects."""
        if type(value) is Selection:
            mine, theirs = self.values.recorder.unwrap_all([self.mask, value.mask])
            return value.values if mine == theirs and value.values.lengths == self.values.lengths else self._refuse()
        is_number = type(value) in SCALAR_TYPES or value is None
        return (
            value if is_number or np.ndim(value) <= len(self.values.lengths) - len(self.mask_shape) else self._refuse()
        )

    def _refuse(self, *_: Any, **__: Any) -> Any:
        self.values.recorder.stop(_REASON)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()

    __array__ = __bool__ = __contains__ = __float__ = __format__ = __getitem__ = __index__ = __int__ = _refuse
    __iter__ = __len__ = __repr__ = __setitem__ = _refuse
