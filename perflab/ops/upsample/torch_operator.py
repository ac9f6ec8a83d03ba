"""Resampling as operators that torch can compile, export and trace. The linear maps have their derivatives too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from perflab.core.arguments import frozen, is_sequence
from perflab.core.errors import InputError
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Spec
from perflab.ops.torch_operators import as_tensor, delivered, empty_result, folded_batch, is_differentiated, one_by_one
from perflab.ops.upsample.interpolate_problem import NEAREST_MODES, wide_pixels
from perflab.ops.upsample.volumes import memory_order
from perflab.ops.upsample.zoom_problem import dtype_of, zoomed_length
from perflab.runtime.call import call

TRILINEAR, INTERPOLATE, ARGMAX = "upsample_trilinear", "interpolate", "interpolate_argmax"
# The shape of `size` is (0, D, H, W). `torch.jit.trace` would keep integers as constants, but it follows a shape.
_SIZED = "(Tensor x, Tensor? size, float[]? scales, {}, str? kernel, str? device) -> Tensor"
_CORNERS = "bool align_corners, bool recompute"
_MODE = "str mode, bool? align_corners, bool recompute, bool has_wide_pixels"
_SPLINE = "(Tensor x, {}, str? kernel, str? device) -> Tensor"
_ZOOM = "float[] zoom, ScalarType output, int order, str mode, float cval, bool prefilter, bool grid_mode"
_RESAMPLE = "SymInt[] shape, float[] step, float[] origin, int order, str mode, float cval, ScalarType dtype"


def _is_backward(name: str) -> bool:
    return name.endswith("_backward")


def _called(name: str, x: Tensor, options: tuple[Any, ...], kernel: str | None, device: str | None) -> Tensor:
    # The CPU kernels have no bfloat16, which autocast makes.
    widened = x.detach().float() if x.dtype == torch.bfloat16 and (not x.is_cuda or device == "cpu") else x.detach()
    return call(OPERATIONS[name], (widened,), frozen(*options), None, kernel, device)


def _resized(name: str, x: Tensor, size: Tensor | None, *rest: Any) -> Tensor:
    # `Linear` switches forward mode off around this. A graph calls the operator alone, which would drop a tangent.
    if name != ARGMAX and torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise InputError(f"forward mode cannot pass through {name} in a compiled, exported or traced graph")
    *options, kernel, device = rest
    outer = x.shape[:2] if _is_backward(name) else ()
    result = _called(name, x, (None if size is None else (*outer, *size.shape[1:]), *options), kernel, device)
    return result if name == ARGMAX else result.to(x.dtype)


def _resized_shape(x: Tensor, size: Tensor | None, scales: Any) -> tuple[int, ...]:
    if size is not None:
        return *x.shape[:2], *size.shape[1:]
    return *x.shape[:2], *(torch.sym_int(length * scale) for length, scale in zip(x.shape[2:], scales, strict=True))


def _empty_in_order(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For a shape rule: its axes lie in memory as those of `x` do."""
    order = memory_order(Spec(tuple(x.shape), x.stride(), np.dtype(np.uint8)))
    return x.new_empty([shape[axis] for axis in order], dtype=dtype).movedim(tuple(range(x.ndim)), order)


def _trilinear_rule(x: Tensor, size: Tensor | None, scales: Any, *_: Any) -> Tensor:
    return empty_result(x, _resized_shape(x, size, scales))


def _interpolate_rule(x: Tensor, size: Tensor | None, scales: Any, *_: Any) -> Tensor:
    return _empty_in_order(x, _resized_shape(x, size, scales), x.dtype)


def _argmax_rule(x: Tensor, size: Tensor | None, scales: Any, *_: Any) -> Tensor:
    batch, classes, *lengths = _resized_shape(x, size, scales)
    dtype = torch.uint8 if classes <= 2**8 else torch.uint16 if classes <= 2**16 else torch.uint32
    return _empty_in_order(x, (batch, 1, *lengths), dtype).squeeze(1)


def _zoom_rule(x: Tensor, zoom: list[float], dtype: torch.dtype, *_: Any) -> Tensor:
    return _empty_in_order(x, tuple(round(n * factor) for n, factor in zip(x.shape, zoom, strict=True)), dtype)


def _resample_rule(x: Tensor, shape: list[int], *rest: Any) -> Tensor:
    return _empty_in_order(x, tuple(shape), rest[-3])


def _define(name: str, schema: str, run: Callable[..., Tensor], shape_rule: Callable[..., Tensor], vmap: Any) -> Any:
    operator = torch.library.custom_op(f"perflab::{name}", partial(run, name), mutates_args=(), schema=schema)
    operator.register_fake(shape_rule)
    operator.register_vmap(vmap(operator))
    return operator


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.lengths, ctx.options = (inputs[0].shape[2:], output.shape[2:]), inputs[2:]


def _define_linear(name: str, transpose: str, options: str, shape_rule: Callable[..., Tensor]) -> Any:
    """A linear map is its own derivative, and its gradient is its transpose, which is linear too."""

    def mapped(ctx: Any, name: str, x: Tensor, lengths: Any, kernel: str | None) -> Tensor:
        scales, *others, _, device = ctx.options
        size = None if scales and not _is_backward(name) else lengths
        return _applied(name, x, size, scales, *others, kernel, device)

    def gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return mapped(ctx, transpose, grad, ctx.lengths[0], None), None, *[None] * len(ctx.options)

    class Linear(torch.autograd.Function):
        """`torch.func` and forward mode take only this form, and the compilers only the operator."""

        generate_vmap_rule = True
        forward = staticmethod(lambda *arguments: operator(*arguments))
        setup_context, backward = staticmethod(_save), staticmethod(gradient)
        jvp = staticmethod(lambda ctx, tangent, *_: mapped(ctx, name, tangent, ctx.lengths[1], ctx.options[-2]))

    operator = _define(name, _SIZED.format(options), _resized, shape_rule, folded_batch)
    operator.register_autograd(gradient, setup_context=_save)
    return Linear


def _splined(name: str, x: Tensor, *rest: Any) -> Tensor:
    return _called(name, x, rest[:-2], *rest[-2:])


_FUNCTIONS = {
    name: _define_linear(name, transpose, options, shape_rule)
    for forward, options, shape_rule in (
        (TRILINEAR, _CORNERS, _trilinear_rule),
        (INTERPOLATE, _MODE, _interpolate_rule),
    )
    for name, transpose in ((forward, f"{forward}_backward"), (f"{forward}_backward", forward))
}
_define(ARGMAX, _SIZED.format(_CORNERS), _resized, _argmax_rule, folded_batch)
_define("zoom", _SPLINE.format(_ZOOM), _splined, _zoom_rule, one_by_one)
_define("resample", _SPLINE.format(_RESAMPLE), _splined, _resample_rule, one_by_one)


def through_operator(name: str, source: Any, options: tuple[Any, ...], out: Any, kernel: Any, device: Any) -> Any:
    """Takes the options of the public call. A compiler's sizes may be symbols, so then the operator checks them."""
    x = as_tensor(source)
    if not _is_captured():
        options = _as_numbers(options[0]), *options[1:]
        dtype = dtype_of(torch.float32 if x.dtype == torch.bfloat16 else x.dtype)
        OPERATIONS[name].problem(Spec.dense(tuple(x.shape), dtype), *options)
    if name in ("zoom", "resample"):
        if is_differentiated(x):
            raise InputError(f"{name} has no derivative, and its input needs one; perflab.torch.interpolate has")
        arguments = _zoom_arguments(x, *options) if name == "zoom" else _resample_arguments(x, *options)
        return delivered(getattr(torch.ops.perflab, name)(x, *arguments, kernel, device), source, out)

    (size, scale_factor, *mode, align_corners, recompute), rank = options, x.ndim - 2
    scales = None if scale_factor is None else _floats(scale_factor, rank)
    lengths = size[2:] if _is_backward(name) else None if size is None else _each(size, rank)
    if mode:
        aligns = None if align_corners is None else bool(align_corners)
        has_wide_pixels = mode[0] in NEAREST_MODES and wide_pixels(tuple(x.shape), x.stride())
        settings = [mode[0], aligns, bool(recompute), has_wide_pixels]
    else:
        settings = [bool(align_corners), bool(recompute)]
    result = _applied(name, x.detach() if name == ARGMAX else x, lengths, scales, *settings, kernel, device)
    return delivered(result, source, out)


def _zoom_arguments(
    x: Tensor, zoom: Any, output: Any, order: int, mode: str, cval: float, prefilter: bool, grid_mode: bool
) -> tuple[Any, ...]:
    # The operator takes float64 factors, and a float32 may round a length the other way.
    factors = [
        zoomed_length(length, factor) / length if isinstance(factor, np.float32) and length else float(factor)
        for length, factor in zip(x.shape, _each(zoom, x.ndim), strict=True)
    ]
    return factors, _result_type(x, output), order, mode, float(cval), bool(prefilter), bool(grid_mode)


def _resample_arguments(
    x: Tensor, shape: Any, step: Any, origin: Any, order: int, mode: str, cval: float, dtype: Any
) -> tuple[Any, ...]:
    grid = _each(shape, x.ndim), _floats(step, x.ndim), _floats(origin, x.ndim)
    return *grid, order, mode, float(cval), _result_type(x, dtype)


def _result_type(x: Tensor, given: Any) -> torch.dtype:
    if given is None or isinstance(given, torch.dtype):
        return given or x.dtype
    return getattr(torch, np.dtype(given).name)


def _applied(name: str, x: Tensor, lengths: Any, *rest: Any) -> Tensor:
    size = None if lengths is None else torch.empty((0, *lengths), device=x.device)
    is_bare = _is_captured() or name not in _FUNCTIONS
    return (getattr(torch.ops.perflab, name) if is_bare else _FUNCTIONS[name].apply)(x, size, *rest)


def _is_captured() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _as_numbers(size: Any) -> Any:
    """Torch takes a length that was worked out as a tensor."""
    if isinstance(size, list | tuple):
        return tuple(map(_as_numbers, size))
    return size.tolist() if isinstance(size, Tensor) else size


def _each(value: Any, axes: int) -> list[Any]:
    return list(value) if is_sequence(value) else [value] * axes


def _floats(value: Any, axes: int) -> list[float]:
    return [float(number) for number in _each(value, axes)]
