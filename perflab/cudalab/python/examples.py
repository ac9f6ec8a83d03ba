"""The example arguments of a launch. They give types, shapes and alignment, and no element is ever read."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perflab.core.arguments import integer
from perflab.core.errors import ArgumentKindError, InputError

ITEM_SIZES = {
    "bool": 1,
    **{f"{kind}{8 * size}": size for kind in ("int", "uint") for size in (1, 2, 4, 8)},
    **{f"float{8 * size}": size for size in (2, 4, 8)},
    **{f"complex{8 * size}": size for size in (8, 16)},
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}


class Arguments(NamedTuple):
    positional: tuple[object, ...] = ()
    keywords: Mapping[str, object] = {}


@dataclass(frozen=True)
class ExampleArray:
    """An array with no memory. It has the methods of a tensor, since a kernel's heuristics are written for tensors."""

    dtype_name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    address: int = 0

    @classmethod
    def of(cls, array: Any) -> ExampleArray:
        """Like an array of NumPy or CuPy, or a tensor."""
        if hasattr(array, "data_ptr"):
            itemsize, address = array.element_size(), array.data_ptr()
            strides = tuple(itemsize * stride for stride in array.stride())
        else:
            interface = array.__array_interface__ if isinstance(array, np.ndarray) else array.__cuda_array_interface__
            itemsize, address, strides = array.dtype.itemsize, interface["data"][0], tuple(array.strides)
        return cls(str(array.dtype).removeprefix("torch."), tuple(array.shape), strides, itemsize, address)

    @property
    def dtype(self) -> object:
        """It is torch's wherever a heuristic could compare it with torch's."""
        library = sys.modules.get("torch")
        if library and hasattr(library, self.dtype_name):
            return getattr(library, self.dtype_name)
        return np.dtype(self.dtype_name) if self.dtype_name in np.sctypeDict else self.dtype_name

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def size(self, axis: int | None = None) -> int | tuple[int, ...]:
        return self.shape if axis is None else self.shape[axis]

    def stride(self, axis: int | None = None) -> int | tuple[int, ...]:
        steps = tuple(stride // self.itemsize for stride in self.strides)
        return steps if axis is None else steps[axis]

    def element_size(self) -> int:
        return self.itemsize

    def data_ptr(self) -> int:
        return self.address

    def is_contiguous(self) -> bool:
        packed = _packed_strides(self.shape, self.itemsize)
        return all(side == 1 or a == b for side, a, b in zip(self.shape, self.strides, packed, strict=True))

    @property
    def T(self) -> ExampleArray:
        return ExampleArray(self.dtype_name, self.shape[::-1], self.strides[::-1], self.itemsize, self.address)

    def __len__(self) -> int:
        return self.shape[0]


class _ElementType(NamedTuple):
    """In text, `float16[64, 32]` is an array and `float32(2)` is a scalar."""

    name: str

    def __getitem__(self, sides: Any) -> Any:
        given = sides if isinstance(sides, tuple) else (sides,)
        shape = tuple(integer(f"a side of {self.name}[...]", side, 0) for side in given)
        itemsize = ITEM_SIZES[self.name]
        return ExampleArray(self.name, shape, _packed_strides(shape, itemsize), itemsize)

    def __call__(self, value: float) -> np.generic:
        return np.dtype(self.name).type(value)


def _packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_array(value: object) -> bool:
    """Of NumPy, or of a library for the GPU other than torch."""
    is_tensor = hasattr(value, "data_ptr")
    return isinstance(value, np.ndarray) or (not is_tensor and hasattr(value, "__cuda_array_interface__"))


def arguments_of(given: object, names: Mapping[str, object]) -> Arguments:
    """From a tuple, which may end with a mapping of keywords; a mapping; or text, which may use `names`."""
    if isinstance(given, str):
        return _evaluated(given, names)
    if isinstance(given, Mapping):
        return Arguments((), dict(given))
    if not isinstance(given, tuple | list):
        raise ArgumentKindError(f"arguments takes a tuple, a mapping by name or text, got a {type(given).__name__}")
    if given and isinstance(given[-1], Mapping):
        return Arguments(tuple(given[:-1]), dict(given[-1]))
    return Arguments(tuple(given))


def _evaluated(text: str, names: Mapping[str, object]) -> Arguments:
    def launch(*positional: object, **keywords: object) -> Arguments:
        return Arguments(positional, keywords)

    element_types = {name: _ElementType(name) for name in ITEM_SIZES}
    try:
        found = eval(f"_launch({text}\n)", {"np": np, **names, **element_types, "_launch": launch})
    except Exception as error:
        raise InputError(f"arguments {text!r} cannot be evaluated: {type(error).__name__}: {error}") from None
    if not isinstance(found, Arguments) or any(isinstance(each, _ElementType) for each in found.positional):
        raise InputError(f"arguments {text!r} should read like this: float16[64, 32], 512, BLOCK=64")
    return found
