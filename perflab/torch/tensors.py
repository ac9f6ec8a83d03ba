"""Copies of a tensor, and ways to tell that one has been written to."""

from collections.abc import Iterable
from typing import Any

import torch

from perflab.network.buffers import extent


def is_dense(tensor: Any) -> bool:
    """Whether its values are simply what lies in the CPU's memory at its strides."""
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return not (tensor.is_neg() or tensor.is_conj())


def holds_its_values(tensor: Any) -> bool:
    """Whether it is dense, and of no subclass that answers for the operators itself."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and is_dense(tensor)


def span_of(tensor: Any) -> Any:
    """The memory from its first element to its last, along one axis."""
    return tensor.as_strided((extent(tensor.shape, tensor.stride()) if tensor.numel() else 0,), (1,))


def copied(tensor: Any) -> Any:
    """With the same strides, which `clone` does not keep where there are gaps or repeats."""
    return span_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


def dressed(tensor: Any, kind: type, attributes: dict[str, Any]) -> Any:
    """A tensor of this class on the same memory, whose attributes are this very dictionary."""
    result = torch.Tensor._make_subclass(kind, tensor)
    result.__dict__ = attributes
    return result


def have_same_bits(a: Any, b: Any) -> bool:
    return bool(torch.equal(span_of(a.detach()).view(torch.uint8), span_of(b.detach()).view(torch.uint8)))


def memory_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


class Witness:
    """Tells whether some weights have been written to, in a time that does not grow with their size.

    A tensor's version misses a write through `.data`. So each weight shares its memory, copy on write, with a twin
    that is never written. Any write then moves the weight to another address.
    """

    def __init__(self, weights: Iterable[Any]) -> None:
        self._weights = list(weights)
        self._twins = list(map(_twin_of, self._weights))
        self._addresses = list(map(torch._C._data_address, self._twins))

    def saw_a_write(self) -> bool:
        addresses = list(map(torch._C._data_address, self._weights))
        if addresses == self._addresses:
            return False
        # Some operators ask for the right to write and then only read.
        for place, weight in enumerate(self._weights):
            if addresses[place] != self._addresses[place]:
                if not have_same_bits(weight, self._twins[place]):
                    return True
                if _can_share(weight):
                    self._twins[place] = _twin_of(weight)
                    self._addresses[place] = torch._C._data_address(self._twins[place])
        return False


def _can_share(weight: Any) -> bool:
    """NumPy or another process can write behind torch's back. Such a weight is compared with a copy each time."""
    return bool(weight.untyped_storage().resizable() and not weight.is_shared())


def _twin_of(weight: Any) -> Any:
    return weight.detach()._lazy_clone() if _can_share(weight) else copied(weight.detach())
