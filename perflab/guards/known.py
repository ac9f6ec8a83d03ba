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

# These learn of an argument only through its special methods, so a proxy may stand in for it.
_BY_PROTOCOL = """abs all any bool complex dict divmod enumerate filter float format int iter len list map max min next
    object pow range repr reversed round set slice sorted str tuple zip"""
_TAKING_PROXIES = {
    id(each): each
    for each in (
        *named(builtins, _BY_PROTOCOL),
        *(each for each in _public(builtins) if isinstance(each, type) and issubclass(each, BaseException)),
        *(each for module in (math, itertools) for each in _public(module)),
        *_IMMUTABLE_TYPES,
        functools.reduce,
    )
}
# The functions of these modules compute from their arguments, and write to nothing else.
_NUMPY_LIBRARY = """arraypad arraysetops function_base histograms index_tricks nanfunctions polynomial shape_base
    stride_tricks twodim_base type_check ufunclike"""
_COMPUTING_MODULES = (
    *(f"numpy._core.{name}" for name in ("einsumfunc", "fromnumeric", "function_base", "numeric", "shape_base")),
    *(f"numpy.lib._{name}_impl" for name in _NUMPY_LIBRARY.split()),
    *(f"scipy.{name}." for name in ("fft", "linalg", "ndimage", "signal", "special")),
    "numpy.fft.",
    "numpy.linalg.",
    "scipy.spatial.distance",
)
_NUMPY_COMPILED = """bincount copyto finfo iinfo inner lexsort may_share_memory packbits putmask ravel_multi_index
    shares_memory unpackbits unravel_index vdot"""
_COMPUTING = {id(each): each for each in named(np, _NUMPY_COMPILED)}
_ARRAY_METHODS = """all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy cumprod
    cumsum diagonal dot fill flatten item max mean min nonzero partition prod put ravel repeat reshape round
    searchsorted sort squeeze std sum swapaxes take tobytes tolist trace transpose var view"""
COMPUTING_METHODS = frozenset(_ARRAY_METHODS.split())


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


PYTHON_AND_NUMPY = Known()


def takes_proxies(function: Any) -> bool:
    return id(function) in _TAKING_PROXIES


def only_computes(function: Any) -> bool:
    """Whether, given arrays and numbers, it reads and writes nothing but those."""
    if type(function) is types.BuiltinMethodType and type(function.__self__) is np.ufunc:
        function = function.__self__
    if id(function) in _COMPUTING or PYTHON_AND_NUMPY.has(function):
        return not isinstance(function, DESCRIPTOR_TYPES) and function is not warnings.warn
    if type(function) is np.ufunc:
        return getattr(sys.modules.get("scipy.special"), function.__name__, None) is function
    if type(function) is type(np.sum):
        function = vars(function)["__wrapped__"]
    while type(function) is types.FunctionType:
        if not hasattr(function, "__wrapped__"):
            return str(function.__globals__.get("__name__")).startswith(_COMPUTING_MODULES)
        # The library's own decorators are part of the function, and anyone else's may do anything.
        if not str(function.__globals__.get("__name__")).startswith(("numpy.", "scipy.")):
            break
        function = function.__wrapped__
    return False
