"""The compiled code that is known to have no effect and no hidden input. Nothing can see inside compiled code, so a
`forward` that names any other runs as it is written. A gap in these lists costs speed, and never the answer."""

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
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.fx._pytree


def _named(namespace: Any, names: str) -> list[Any]:
    return [getattr(namespace, name) for name in names.split() if hasattr(namespace, name)]


def _public(namespace: Any) -> list[Any]:
    return [value for name, value in vars(namespace).items() if not name.startswith("_")]


NUMPY_NUMBERS = {kind for kind in np.sctypeDict.values() if issubclass(kind, np.number | np.bool_)}
# Their instances never change, and hold nothing that can.
IMMUTABLE_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType, types.NotImplementedType}
    | {types.CodeType, types.UnionType, types.GenericAlias, re.Pattern}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
    | NUMPY_NUMBERS
    | {type(np.dtype(kind)) for kind in NUMPY_NUMBERS}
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
# Their instances have no state but their attributes.
RECORD_TYPES = object, types.SimpleNamespace, types.ModuleType, collections.defaultdict, torch._C.TensorBase

# Each gives one of torch's settings, and so can be asked again.
SETTINGS = [
    *_named(torch, "get_default_dtype is_grad_enabled is_inference_mode_enabled is_autocast_cache_enabled"),
    *_named(torch, "get_num_threads"),
    sys.getrecursionlimit,
    *_named(torch._C, "_get_deterministic_algorithms _get_mkldnn_enabled _get_cudnn_enabled _get_default_device"),
]
# Each reaches attributes by a name that is worked out as the code runs.
REFLECTIVE = [*_named(builtins, "getattr hasattr setattr delattr vars dir"), operator.attrgetter, operator.methodcaller]

_BUILTINS = """abs all any bin callable chr divmod enumerate filter format hash hex id isinstance issubclass iter len
    map max min next ord pow repr reversed round sorted sum super type zip"""
_NUMPY = """arange array asanyarray asarray ascontiguousarray can_cast concatenate dot dtype empty empty_like flatiter
    generic inexact integer floating complexfloating ndarray number promote_types result_type where zeros"""
# A call that torch traces, transforms or autocasts is never a pass, so a pass meets only one answer from the queries.
_TORCH = """as_tensor asarray from_numpy tensor numel is_complex is_floating_point is_nonzero equal allclose
    result_type promote_types can_cast autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache
    get_autocast_dtype is_autocast_enabled set_autocast_cache_enabled set_autocast_dtype set_autocast_enabled
    BoolTensor ByteTensor DoubleTensor FloatTensor IntTensor LongTensor _VF _nested_tensor_from_mask_left_aligned"""
_TORCH_INTERNALS = """_has_torch_function _has_torch_function_unary _has_torch_function_variadic _get_tracing_state
    _is_tracing _len_torch_dispatch_stack _get_dispatch_stack_at _set_grad_enabled _is_autocast_available
    _get_privateuse1_backend_name _log_api_usage_once _infer_size _TensorMeta _InferenceMode
    _is_torch_function_mode_enabled _VariableFunctions _set_cudnn_enabled _set_mkldnn_enabled
    _disabled_torch_function_impl _disabled_torch_dispatch_impl"""
# What a tensor tells Python with no operator, which is all part of a call's kind; and other spellings of operators.
_TENSOR_MEMBERS = """shape size stride dim ndim ndimension numel nelement element_size itemsize nbytes dtype device
    layout requires_grad name names has_names get_device is_contiguous is_complex is_floating_point is_signed is_conj
    is_cpu is_cuda is_meta is_mps is_xla is_xpu is_mkldnn is_nested is_quantized is_sparse
    item is_nonzero equal allclose data T H bfloat16 bool byte char cpu double float half int long short type new
    cuda is_leaf _backward_hooks new_tensor _make_subclass __class__ __getitem__ __setitem__ __len__ __new__"""


@cache
def _known() -> dict[int, Any]:
    """By identity, since some have no hash."""
    operators = [
        getattr(namespace, name)
        for namespace in (torch._C._VariableFunctions, torch._C._nn, torch._C._fft, torch._C._linalg, torch._C._special)
        for name in dir(namespace)
        if gives_tensors(name)
    ]
    everything = [
        *IMMUTABLE_TYPES,
        *WRAPPER_TYPES,
        *CONTAINER_TYPES,
        *RECORD_TYPES,
        *_named(builtins, _BUILTINS),
        *(each for each in _public(builtins) if isinstance(each, type) and issubclass(each, BaseException)),
        *(each for module in (math, operator, itertools) for each in _public(module)),
        *_named(types, "FunctionType BuiltinFunctionType CellType GeneratorType"),
        *_named(abc, "_abc_instancecheck _abc_subclasscheck"),
        *_named(typing, "Generic TypeVar"),
        functools.reduce,
        weakref.ref,
        # Python shows a warning once, so the first call is the only one that would.
        warnings.warn,
        *_named(np, _NUMPY),
        *(each for each in _public(np) if isinstance(each, np.ufunc)),
        *operators,
        *_named(torch, _TORCH),
        *_named(torch._C, _TORCH_INTERNALS),
        torch._C._nn._parse_to,
        # Types are only ever added to these.
        torch.utils._pytree.SUPPORTED_NODES,
        torch.fx._pytree.SUPPORTED_NODES,
        torch.fx._pytree.SUPPORTED_NODES_EXACT_MATCH,
    ]
    return {id(each): each for each in everything}


def is_known(value: Any) -> bool:
    """Whether this compiled function, method or class may be left uncalled, when all that it is given is unchanged."""
    if id(value) in _known() or type(value).__name__ in ("_abc_data", "_lru_list_elem", "_tuplegetter", "TypeVar"):
        return True
    if isinstance(value, torch._ops.OpOverloadPacket):
        return value._qualified_op_name.startswith("aten::")
    if isinstance(value, torch._ops.OpOverload):
        return value.namespace == "aten"
    if not isinstance(value, DESCRIPTOR_TYPES):
        return False
    if value.__objclass__ is torch._C.TensorBase:
        name = value.__name__
        return name in _TENSOR_MEMBERS.split() or name.startswith("__") or gives_tensors(name)
    return id(value.__objclass__) in _known() or not is_compiled(value.__objclass__)


DESCRIPTOR_TYPES = (
    types.MethodDescriptorType,
    types.ClassMethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
)


def is_compiled(kind: type) -> bool:
    """Whether the class has methods of its own that are not written in Python."""
    methods = (each for each in vars(kind).values() if isinstance(each, DESCRIPTOR_TYPES[:3]))
    is_heap_type = kind.__flags__ & 1 << 9
    return not is_heap_type or any(each.__objclass__ is kind for each in methods)


def gives_tensors(name: str) -> bool:
    """Whether it is one of torch's operators that compute tensors. The recorder sees each call of one."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name in _dispatched() else ()
    return any("Tensor" in str(each.type) for schema in schemas for each in schema.returns)


@cache
def _dispatched() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name != "aten::from_file")
