"""The compiled code that is known to have no effect and no hidden input. Nothing can see inside compiled code, so a
function that names any other runs as it is written. A gap in these lists costs speed, and never the answer."""

import abc
import builtins
import collections
import functools
import itertools
import math
import operator
import re
import sys
import types
import typing
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


def named(namespace: Any, names: str) -> list[Any]:
    return [getattr(namespace, name) for name in names.split() if hasattr(namespace, name)]


def _public(namespace: Any) -> list[Any]:
    return [value for name, value in vars(namespace).items() if not name.startswith("_")]


_NUMPY_NUMBERS = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
_IMMUTABLE_TYPES = (
    {bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, types.NotImplementedType}
    | {types.CodeType, types.UnionType, types.GenericAlias, re.Pattern}
    | _NUMPY_NUMBERS
    | {type(np.dtype(kind)) for kind in _NUMPY_NUMBERS}
)
# Their instances only hold other objects, for good.
WRAPPER_TYPES = (
    tuple,
    frozenset,
    slice,
    property,
    staticmethod,
    classmethod,
    types.MethodType,
    types.MappingProxyType,
    functools.partial,
    operator.itemgetter,
    type(functools.cache(len)),
)
CONTAINER_TYPES = collections.OrderedDict, dict, list, set, collections.deque
_RECORD_TYPES = object, types.SimpleNamespace, types.ModuleType, collections.defaultdict
DESCRIPTOR_TYPES = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)
# Each reaches attributes by a name that is worked out as the code runs.
REFLECTIVE = [*named(builtins, "getattr hasattr setattr delattr vars dir"), operator.attrgetter, operator.methodcaller]

_BUILTINS = """abs all any bin callable chr divmod enumerate filter format hash hex id isinstance issubclass iter len
    map max min next ord pow repr reversed round sorted sum super type zip"""
_NUMPY = """arange array asanyarray asarray ascontiguousarray can_cast concatenate dot dtype empty empty_like flatiter
    generic inexact integer floating complexfloating ndarray number promote_types result_type where zeros"""
_CODE = [
    *named(builtins, _BUILTINS),
    *(each for each in _public(builtins) if isinstance(each, type) and issubclass(each, BaseException)),
    *(each for module in (math, operator, itertools) for each in _public(module)),
    *named(types, "FunctionType BuiltinFunctionType CellType GeneratorType"),
    *named(abc, "_abc_instancecheck _abc_subclasscheck"),
    *named(typing, "Generic TypeVar"),
    functools.reduce,
    weakref.ref,
    # Python shows a warning once, so the first call is the only one that would.
    warnings.warn,
    *named(np, _NUMPY),
    *(each for each in _public(np) if isinstance(each, np.ufunc)),
]
# Python's own helpers in classes and caches, whose types have no public name.
_INERT_TYPE_NAMES = "_abc_data", "_lru_list_elem", "_tuplegetter", "TypeVar"


class Known:
    """Python's and NumPy's, and those given.

    Instances of `immutable_types` never change, and hold nothing that can. Those of `record_types` have no state but
    their attributes. Each of the `settings` gives some state of its library, and so can be asked again.
    """

    def __init__(
        self,
        code: Iterable[Any] = (),
        immutable_types: Iterable[type] = (),
        record_types: Iterable[type] = (),
        settings: Iterable[Callable[[], Any]] = (),
    ) -> None:
        self.immutable_types = frozenset({*_IMMUTABLE_TYPES, *immutable_types})
        self.state_types = self.immutable_types | {*WRAPPER_TYPES, *CONTAINER_TYPES, *_RECORD_TYPES, *record_types}
        self.settings = [sys.getrecursionlimit, *settings]
        # By identity, since some have no hash.
        self._code = {id(each): each for each in (*self.state_types, *_CODE, *code)}

    def has(self, value: Any) -> bool:
        """Whether this compiled function, method or class may be left uncalled, if what it is given is unchanged."""
        if isinstance(value, DESCRIPTOR_TYPES):
            return id(value.__objclass__) in self._code or not is_compiled(value.__objclass__)
        return id(value) in self._code or type(value).__name__ in _INERT_TYPE_NAMES


def is_compiled(kind: type) -> bool:
    """Whether the class has methods of its own that are not written in Python."""
    methods = (each for each in vars(kind).values() if isinstance(each, DESCRIPTOR_TYPES[:3]))
    is_heap_type = kind.__flags__ & 1 << 9
    return not is_heap_type or any(each.__objclass__ is kind for each in methods)
