"""Copies of a module, and a way to tell whether running one has changed it."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

HOOKS = "_forward_pre_hooks", "_forward_hooks"


def snapshot(module: Any, share_tensors: bool = False) -> Any:
    """A deep copy, except that hooks still report to their owners. What cannot be copied, as a lock, is shared."""
    memo: dict[int, Any] = {}
    modules = {id(each): each for each in module.modules()}
    for each in modules.values():
        for hook in (hook for name in HOOKS for hook in getattr(each, name).values()):
            if id(getattr(hook, "__self__", None)) not in modules:
                memo[id(hook)] = hook
        for tensor in filter(
            torch.is_tensor, [*vars(each).values(), *each._parameters.values(), *each._buffers.values()]
        ):
            if share_tensors or not tensor.is_leaf:
                memo[id(tensor)] = tensor if share_tensors else tensor.detach().clone()
    try:
        return copy.deepcopy(module, dict(memo))
    except TypeError:
        for value in (value for each in modules.values() for name, value in vars(each).items() if name != "_modules"):
            try:
                copy.deepcopy(value, memo | modules)
            except TypeError:
                memo[id(value)] = value
        return copy.deepcopy(module, memo)


def state_of(module: Any) -> dict[str, Any]:
    """By name, something for each attribute that changes when it is set, or is written to in place."""
    return {
        f"{path}.{name}".lstrip("."): tuple(_marks(value, 3))
        for path, each in module.named_modules()
        for name, value in (vars(each) | each._parameters | each._buffers | each._modules).items()
        if name not in _BOOKKEEPING
    }


def _marks(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, int | float | str | None):
        yield repr(value)
        return
    yield id(value)
    if torch.is_tensor(value):
        yield 0 if value.is_inference() else value._version
    elif isinstance(value, np.ndarray):
        yield hash(value.tobytes())
    elif depth and not callable(value):
        items = value if isinstance(value, list | tuple | set | dict) else getattr(value, "__dict__", ())
        for item in items.values() if isinstance(items, dict) else items:
            yield from _marks(item, depth - 1)


_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training"} | {"forward"}
