"""Trilinear upsample for training in PyTorch, with a backward pass that gives the same bits on every run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from perflab.ops.upsample import op as upsample

__all__ = ["upsample_trilinear"]


class _Linear(torch.autograd.Function):
    """A linear map's gradient is its transpose, which is linear too, so this can be differentiated again."""

    @staticmethod
    def forward(context: Any, x: Any, apply: Callable[..., Any], transpose: Callable[..., Any]) -> Any:
        context.maps = transpose, apply
        return apply(x)

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, None, None]:
        return _Linear.apply(grad, *context.maps), None, None


def upsample_trilinear(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
) -> Any:
    """A differentiable `torch.nn.functional.interpolate(x, ..., mode="trilinear")` for CPU and CUDA tensors."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch tensor, got {type(x).__name__}")
    options = {
        "scale_factor": scale_factor,
        "align_corners": align_corners,
        "recompute_scale_factor": recompute_scale_factor,
    }
    forward = partial(upsample.upsample_trilinear, size=size, **options)
    return _Linear.apply(
        x, forward, partial(upsample.upsample_trilinear_backward, input_shape=tuple(x.shape), **options)
    )
