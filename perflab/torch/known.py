"""The compiled parts of torch that a `forward` may use and still become a pass."""

import dataclasses
import sys
from functools import cache
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch
import torch.fx._pytree

from perflab.guards.known import COMPUTING_METHODS, DESCRIPTOR_TYPES, Known, named

# A call that torch traces, transforms or autocasts is never a pass, so a pass meets only one answer from the queries.
_TORCH = """as_tensor asarray from_numpy tensor numel is_complex is_floating_point is_nonzero equal allclose
    result_type promote_types can_cast autocast_increment_nesting autocast_decrement_nesting clear_autocast_cache
    get_autocast_dtype is_autocast_enabled set_autocast_cache_enabled set_autocast_dtype set_autocast_enabled
    BoolTensor ByteTensor DoubleTensor FloatTensor IntTensor LongTensor _VF _nested_tensor_from_mask_left_aligned"""
_TORCH_INTERNALS = """_has_torch_function _has_torch_function_unary _has_torch_function_variadic _get_tracing_state
    _is_tracing _len_torch_dispatch_stack _get_dispatch_stack_at _set_grad_enabled _is_autocast_available
    _get_privateuse1_backend_name _log_api_usage_once _infer_size _TensorMeta _InferenceMode
    _is_torch_function_mode_enabled _VariableFunctions _set_mkldnn_enabled _FunctionBase _FunctionMeta
    _are_functorch_transforms_active
    _disabled_torch_function_impl _disabled_torch_dispatch_impl"""
# What a tensor tells Python with no operator, which is all part of a call's kind; and other spellings of operators.
_TENSOR_MEMBERS = """shape size stride dim ndim ndimension numel nelement element_size itemsize nbytes dtype device
    layout requires_grad name names has_names get_device is_contiguous is_complex is_floating_point is_signed is_conj
    is_cpu is_cuda is_meta is_mps is_xla is_xpu is_mkldnn is_nested is_quantized is_sparse
    item is_nonzero equal allclose data T H bfloat16 bool byte char cpu double float half int long short type new
    cuda xpu _python_dispatch is_leaf _backward_hooks new_tensor _make_subclass"""
_IMMUTABLE_TYPES = "Size dtype device layout memory_format finfo iinfo"
_SETTINGS = "get_default_dtype is_grad_enabled is_inference_mode_enabled is_autocast_cache_enabled get_num_threads"
_INTERNAL_SETTINGS = "_get_deterministic_algorithms _get_mkldnn_enabled _get_default_device"


class KnownInTorch(Known):
    def has(self, value: Any) -> bool:
        # Models return data classes, whose fields are fixed once the class is made.
        if type(value) is dataclasses.Field:
            return True
        if isinstance(value, torch._ops.OpOverloadPacket):
            return value._qualified_op_name.startswith("aten::")
        if isinstance(value, torch._ops.OpOverload):
            return value.namespace == "aten"
        if isinstance(value, DESCRIPTOR_TYPES) and value.__objclass__ is torch._C.TensorBase:
            name = value.__name__
            return name in _TENSOR_MEMBERS.split() or name.startswith("__") or gives_tensors(name)
        if isinstance(value, MethodDescriptorType) and value.__objclass__ is np.ndarray:
            return value.__name__ in COMPUTING_METHODS or hasattr(torch.Tensor, value.__name__)
        return super().has(value)


@cache
def known_in_torch() -> KnownInTorch:
    namespaces = named(torch._C, "_VariableFunctions _nn _fft _linalg _special _sparse")
    operators = [getattr(each, name) for each in namespaces for name in dir(each) if gives_tensors(name)]
    # Types are only ever added to these.
    registries = [
        torch.utils._pytree.SUPPORTED_NODES,
        torch.fx._pytree.SUPPORTED_NODES,
        torch.fx._pytree.SUPPORTED_NODES_EXACT_MATCH,
    ]
    # The norms read one of cuDNN's flags, which brings the others within reach.
    flags = [flag for flag in vars(type(torch.backends.cudnn)).values() if isinstance(flag, torch.backends.ContextProp)]
    others = [torch._C._nn._parse_to, torch._C._functorch.unwrap_if_dead, *(flag.setter for flag in flags)]
    # `np.linspace` makes one.
    others += named(sys.modules["numpy._core._multiarray_umath"], "_array_converter")
    return KnownInTorch(
        code=[
            *operators,
            *named(torch, _TORCH),
            *named(torch._C, _TORCH_INTERNALS),
            *others,
            *registries,
        ],
        immutable_types=[*named(torch, _IMMUTABLE_TYPES), torch._C._TorchDispatchModeKey],
        record_types=[torch._C.TensorBase],
        settings=[*named(torch, _SETTINGS), *named(torch._C, _INTERNAL_SETTINGS), *(flag.getter for flag in flags)],
    )


def gives_tensors(name: str) -> bool:
    """Whether it is one of torch's operators that compute tensors. The recorder sees each call of one."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name in _dispatched() else ()
    return any("Tensor" in str(each.type) for schema in schemas for each in schema.returns)


@cache
def _dispatched() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name != "aten::from_file")
