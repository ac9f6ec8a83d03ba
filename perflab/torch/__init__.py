"""For PyTorch: whole models for inference, and a trilinear upsample whose backward pass is repeatable.

Importing this defines perflab's operators, which a saved graph needs before it is loaded.
"""

from typing import Any

import torch

import perflab.ops.conv.torch_operator  # noqa: F401
from perflab.ops.upsample.torch_operator import FORWARD, resampled
from perflab.torch.optimized import optimize

__all__ = ["optimize", "upsample_trilinear"]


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
    return resampled(FORWARD, x, (size, scale_factor, align_corners, recompute_scale_factor), None, None, None)
