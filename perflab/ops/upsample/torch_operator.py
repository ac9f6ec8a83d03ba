"""Resampling and its transpose as operators that torch can differentiate, compile, export and trace."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perflab.core.arguments import frozen, is_sequence
from perflab.core.errors import InputError
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Spec
from perflab.ops.torch_operators import as_tensor, delivered, empty_result, folded_batch
from perflab.runtime.call import call

FORWARD, BACKWARD = "upsample_trilinear", "upsample_trilinear_backward"
# The shape of `size` is (0, D, H, W). `torch.jit.trace` would keep integers as constants, but it follows a shape.
_SCHEMA = (
    "(Tensor x, Tensor? size, float[]? scales, bool align_corners, bool recompute, str? kernel, str? device) -> Tensor"
)


def _computed(name: str, x: Tensor, size: Tensor | None, *rest: Any) -> Tensor:
    # `Linear` switches forward mode off around this. A graph calls the operator alone, which would drop a tangent.
    if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise InputError(f"forward mode cannot pass through {name} in a compiled, exported or traced graph")
    *options, kernel, device = rest
    lengths = None if size is None else (*x.shape[: 2 * (name == BACKWARD)], *size.shape[1:])
    # The CPU kernels have no bfloat16, which autocast makes.
    widened = x.detach().float() if x.dtype == torch.bfloat16 and (not x.is_cuda or device == "cpu") else x.detach()
    return call(OPERATIONS[name], (widened,), frozen(lengths, *options), None, kernel, device).to(x.dtype)


def _shape_rule(x: Tensor, size: Tensor | None, scales: Any, *_: Any) -> Tensor:
    if size is not None:
        return empty_result(x, (*x.shape[:2], *size.shape[1:]))
    lengths = [torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True)]
    return empty_result(x, (*x.shape[:2], *lengths))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.lengths, ctx.options = (inputs[0].shape[2:], output.shape[2:]), inputs[2:]


def _define(name: str, transpose: str) -> Any:
    """A linear map is its own derivative, and its gradient is its transpose, which is linear too."""

    def mapped(ctx: Any, name: str, x: Tensor, lengths: Any, kernel: str | None) -> Tensor:
        scales, align_corners, recompute, _, device = ctx.options
        size = None if scales and name == FORWARD else lengths
        return _applied(name, x, size, scales, align_corners, recompute, kernel, device)

    def gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return (mapped(ctx, transpose, grad, ctx.lengths[0], None), *[None] * 6)

    class Linear(torch.autograd.Function):
        """`torch.func` and forward mode take only this form, and the compilers only the operator."""

        generate_vmap_rule = True
        forward = staticmethod(lambda *arguments: operator(*arguments))
        setup_context, backward = staticmethod(_save), staticmethod(gradient)
        jvp = staticmethod(lambda ctx, tangent, *_: mapped(ctx, name, tangent, ctx.lengths[1], ctx.options[3]))

    operator = torch.library.custom_op(f"perflab::{name}", partial(_computed, name), mutates_args=(), schema=_SCHEMA)
    operator.register_fake(_shape_rule)
    operator.register_autograd(gradient, setup_context=_save)
    operator.register_vmap(folded_batch(operator))
    return Linear


_FUNCTIONS = {FORWARD: _define(FORWARD, BACKWARD), BACKWARD: _define(BACKWARD, FORWARD)}


def resampled(name: str, x: Any, options: tuple[Any, ...], out: Any, kernel: Any, device: Any) -> Any:
    """Takes the options of the public calls. A compiler's sizes may be symbols, so then the operator checks them."""
    size, scale_factor, align_corners, recompute = options
    if not _is_captured():
        OPERATIONS[name].problem(Spec.dense(tuple(x.shape), np.dtype("float32")), *options)
    scales = None if scale_factor is None else [float(scale) for scale in _three(scale_factor)]
    lengths = size[2:] if name == BACKWARD else None if size is None else _three(size)
    result = _applied(name, as_tensor(x), lengths, scales, bool(align_corners), bool(recompute), kernel, device)
    return delivered(result, x, out)


def _applied(name: str, x: Tensor, lengths: Any, *rest: Any) -> Tensor:
    size = None if lengths is None else torch.empty((0, *lengths), device=x.device)
    return (getattr(torch.ops.perflab, name) if _is_captured() else _FUNCTIONS[name].apply)(x, size, *rest)


def _is_captured() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _three(value: Any) -> Any:
    return value if is_sequence(value) else [value] * 3
