"""What the operations' `torch.library` operators share. Importing this imports torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from perflab.core.errors import InputError
from perflab.core.layout import layout_of


def empty_result(source: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """For a shape rule: results have the type and the memory order of their source."""
    if layout_of(source.shape, source.stride()) == "channels_first":
        return source.new_empty(shape)
    return source.new_empty((shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def folded_batch(operator: Any) -> Callable[..., tuple[torch.Tensor, int]]:
    """A vmap rule: the mapped axis of the first argument joins its batch. Any other is looped over."""

    def rule(info: Any, axes: Sequence[Any], x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, int]:
        if not any(isinstance(axis, int) for axis in axes[1:]):
            x = x.movedim(axes[0], 0)
            return operator(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]), 0
        mapped = list(zip((x, *rest), axes, strict=False))
        each = (
            [a.select(axis, n) if isinstance(axis, int) else a for a, axis in mapped] for n in range(info.batch_size)
        )
        return torch.stack([operator(*arguments) for arguments in each]), 0

    return rule


def as_tensor(array: Any) -> torch.Tensor:
    """torch.compile follows NumPy arrays too."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def delivered(result: torch.Tensor, source: Any, out: Any) -> Any:
    if out is None:
        return result.numpy() if isinstance(source, np.ndarray) else result
    target = as_tensor(out)
    if target.shape != result.shape or target.dtype != result.dtype:
        raise InputError(f"out is {out.dtype} of shape {out.shape}, and the result {result.dtype} of {result.shape}")
    target.copy_(result)
    return out
