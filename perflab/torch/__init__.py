"""For PyTorch: whole models for inference, and resampling whose backward pass is repeatable.

Importing this defines perflab's operators, which a saved graph needs before it is loaded.
"""

from typing import Any

import torch

import perflab.ops.conv.torch_operator  # noqa: F401
from perflab.core.errors import InputError
from perflab.ops.upsample.torch_operator import INTERPOLATE, TRILINEAR, through_operator
from perflab.torch.optimized import optimize

__all__ = ["interpolate", "optimize", "upsample_trilinear"]


def upsample_trilinear(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    align_corners: bool = False,
    *,
    recompute_scale_factor: bool = False,
) -> Any:
    """A differentiable `torch.nn.functional.interpolate(x, ..., mode="trilinear")` for CPU and CUDA tensors.

    Args:
        x: (N, C, D, H, W).
        size: The result's depth, height and width, or one number for all three.
        scale_factor: In place of `size`, what to multiply the lengths by.
        align_corners: Whether the first and last outputs fall on the first and last inputs.
        recompute_scale_factor: Whether coordinates come from the ratio of the lengths, and not from `scale_factor`.

    Example:
        features = perflab.torch.upsample_trilinear(features, scale_factor=2)
    """
    return _through(TRILINEAR, x, size, scale_factor, align_corners, recompute_scale_factor)


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """A differentiable `torch.nn.functional.interpolate` for CPU and CUDA tensors, in its nearest and linear modes.

    Args:
        input: (N, C, L), (N, C, H, W) or (N, C, D, H, W).
        size: The result's lengths after N and C: one number, or one for each axis.
        scale_factor: In place of `size`, what to multiply the lengths by.
        mode: "nearest", "nearest-exact", "linear", "bilinear" or "trilinear".
        align_corners: In the linear modes, whether the first and last outputs fall on the first and last inputs.
        recompute_scale_factor: Whether coordinates come from the ratio of the lengths, and not from `scale_factor`.
        antialias: It must be False.

    Example:
        features = perflab.torch.interpolate(features, scale_factor=2, mode="bilinear")
    """
    if antialias:
        raise InputError("antialias=True is not supported")
    return _through(INTERPOLATE, input, size, scale_factor, mode, align_corners, recompute_scale_factor)


def _through(name: str, x: Any, *options: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch tensor, got {type(x).__name__}")
    return through_operator(name, x, options, None, None, None)
