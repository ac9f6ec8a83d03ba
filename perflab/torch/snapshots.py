"""A copy of a module, for perflab's own use."""

import copy
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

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
    for tensor in tensors_of(module):
        if share_tensors or not tensor.is_leaf:
            memo[id(tensor)] = tensor if share_tensors else tensor.detach().clone()
    with torch.inference_mode(False), torch.no_grad():
        try:
            result = copy.deepcopy(module, copies := dict(memo))
        except TypeError:
            values = (value for each in modules.values() for name, value in vars(each).items() if name != "_modules")
            for value in values:
                try:
                    copy.deepcopy(value, memo | modules)
                except TypeError:
                    memo[id(value)] = value
            result = copy.deepcopy(module, copies := memo)
    for each in result.modules():
        for name, value in list(vars(each).items()):
            if type(value) is FunctionType and value.__closure__:
                vars(each)[name] = _closed_over_copies(value, copies)
        # What stood in for the class's own `forward` has been copied as that method.
        if isinstance(forward := vars(each).get("forward"), MethodType) and forward.__func__ is type(each).forward:
            del vars(each)["forward"]
    return result


def tensors_of(module: Any) -> Iterator[Any]:
    """Its weights: the parameters, the buffers, and the attributes that are tensors."""
    yield from module.parameters()
    yield from module.buffers()
    yield from (value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value))


def _closed_over_copies(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    """`self.skip = lambda x: self.project(x)` would otherwise go on using the original's weights."""

    def cell_for(cell: CellType) -> CellType:
        try:
            content = cell.cell_contents
        except ValueError:
            return cell
        is_copied = isinstance(content, torch.nn.Module | torch.Tensor) and id(content) in copies
        return CellType(copies[id(content)]) if is_copied else cell

    cells = tuple(map(cell_for, function.__closure__ or ()))
    if all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    result = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result
