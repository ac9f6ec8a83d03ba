"""What a trace may be reused for: arguments with the same keys, while each name still means the same object."""

import builtins
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from perflab.fusion.tracing.functions import FUNCTIONS
from perflab.fusion.tracing.recorder import SCALAR_TYPES, scalar_key

ABSENT = object()
_IMMUTABLE_TYPES = SCALAR_TYPES | {str, bytes, np.ufunc}
_NUMBER_TYPES = SCALAR_TYPES - {bool, np.bool_}
_PURE_BUILTINS = (
    "abs all any bool complex dict divmod enumerate float int isinstance len list map max min pow range reversed "
    "round slice sorted str sum tuple zip"
)
_PURE = {
    id(value)
    for value in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(value for name, value in vars(builtins).items() if name.endswith(("Error", "Exception"))),
        *(value for name, value in vars(math).items() if not name.startswith("_")),
        *FUNCTIONS,
        *np.sctypeDict.values(),
        np.ndarray, np.dtype, np.finfo, np.iinfo, None, Ellipsis,
    )
}  # fmt: skip


class Guard(NamedTuple):
    """Holds while `read(key, ABSENT) is value`."""

    read: Callable[[Any, Any], Any]
    key: str
    value: object
    label: str


class Guards(NamedTuple):
    """`volatile` names something that no guard can watch. The function is then traced again on every call."""

    guards: tuple[Guard, ...]
    volatile: str | None

    def unchanged(self) -> bool:
        for read, key, value, _ in self.guards:  # noqa: SIM110  (a generator would double the cost)
            if read(key, ABSENT) is not value:
                return False
        return True

    def alike(self) -> bool:
        """Unchanged, but for the values of numbers."""
        for read, key, value, _ in self.guards:
            if (now := read(key, ABSENT)) is not value and not (type(now) is type(value) and is_number(value)):
                return False
        return True


# Never holds. A decorator runs before the names that the function reads need to exist, so the first call looks.
NOT_YET_READ = Guards((Guard(lambda key, default: default, "", None, ""),), None)


def is_number(value: Any) -> bool:
    return type(value) in _NUMBER_TYPES


def is_immutable(value: Any) -> bool:
    """Not a subclass of a number or a string, which may have state and methods of its own."""
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in _IMMUTABLE_TYPES or id(value) in _PURE or isinstance(value, np.dtype)


def key_of(value: Any) -> object:
    """Equal for arguments that give the same trace. A mutable one has only its type, and its trace is not kept."""
    if type(value) in SCALAR_TYPES:
        return scalar_key(value)
    if type(value) in (np.ndarray, np.memmap):
        return type(value), value.shape, value.strides, value.dtype
    if not is_immutable(value):
        return type(value)
    return type(value), tuple(map(key_of, value)) if type(value) is tuple else value
