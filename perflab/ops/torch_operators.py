"""What the operations' `torch.library` operators share. Importing this imports torch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from perflab.core.errors import InputError
from perflab.core.layout import layout_of
from perflab.runtime.tensors import has_tangent

_LIBRARY = torch.library.Library("perflab", "FRAGMENT")


def define(
    name: str,
    schema: str,
    run: Callable[..., torch.Tensor],
    shape_rule: Callable[..., torch.Tensor],
    in_torch: Callable[..., torch.Tensor],
) -> None:
    """An operator whose value comes from `run`, and whose derivatives are those of `in_torch`, its formula.

    So they are torch's own, in either mode and to any order. The formula runs only while one is being taken.
    """
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.perflab, name).default

    def with_derivatives(*arguments: Any) -> torch.Tensor:
        if not any(map(is_differentiated, arguments)):
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)
        value = operator(*(each.detach() if isinstance(each, torch.Tensor) else each for each in arguments))
        formula = in_torch(*arguments)
        # The difference is zero, unless it is that of two infinities.
        return value + (formula - formula.detach()).where(formula.isfinite(), 0)

    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, with_derivatives, "Autograd")
    torch.library.register_fake(operator, shape_rule, lib=_LIBRARY)
    torch.library.register_vmap(operator, folded_batch(operator), lib=_LIBRARY)


def is_differentiated(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and ((value.requires_grad and torch.is_grad_enabled()) or has_tangent(value))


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
        return one_by_one(operator)(info, axes, x, *rest)

    return rule


def one_by_one(operator: Any) -> Callable[..., tuple[torch.Tensor, int]]:
    """A vmap rule that loops over the mapped axes."""

    def rule(info: Any, axes: Sequence[Any], *given: Any) -> tuple[torch.Tensor, int]:
        mapped = list(zip(given, axes, strict=False))
        each = (
            [a.select(axis, n) if isinstance(axis, int) else a for a, axis in mapped] for n in range(info.batch_size)
        )
        return torch.stack([operator(*arguments) for arguments in each]), 0

    return rule


def as_tensor(array: Any) -> torch.Tensor:
    """torch.compile follows NumPy arrays too."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def delivered(result: torch.Tensor, source: Any, out: Any) -> Any:
    if isinstance(source if out is None else out, np.ndarray) and is_differentiated(result):
        raise InputError("the result has a derivative, which a NumPy array cannot hold: pass tensors for x and out")
    if out is None:
        return result.numpy() if isinstance(source, np.ndarray) else result
    target = as_tensor(out)
    if target.shape != result.shape or target.dtype != result.dtype:
        raise InputError(f"out is {out.dtype} of shape {out.shape}, and the result {result.dtype} of {result.shape}")
    target.copy_(result)
    return out
