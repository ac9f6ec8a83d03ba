"""A copy of a module, for perflab's own use."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from perflab.torch.reach import Transparent

HOOKS = "_forward_pre_hooks", "_forward_hooks"
_CONTAINERS = list, tuple, set, dict
_FUNCTION_STATE = "__defaults__", "__kwdefaults__", "__dict__"


def snapshot(module: Any, share_tensors: bool = False) -> Any:
    """A deep copy. What cannot be copied, as a lock, is shared.

    Hooks and closures go on reporting to their owners, but whatever they hold of the module becomes the copy's. So
    `self.skip = lambda x: self.project(x)` uses the copy's weights.
    """
    tables = {id(table): table for each in module.modules() for table in (getattr(each, name) for name in HOOKS)}
    hooks = [hook for table in tables.values() for hook in table.values()]
    held = _reachable([module], lambda value: [] if id(value) in tables else _attributes_of(value))
    owned = {key for key, value in held.items() if not isinstance(value, FunctionType | tuple)}
    functions = [value for value in held.values() if isinstance(value, FunctionType)]
    memo: dict[int, Any] = {}
    closures: list[CellType | FunctionType] = []
    for key, value in _reachable([*hooks, *functions], _bound_in).items():
        if owned.isdisjoint(_reachable([value], _bound_in)):
            memo[key] = value
        elif isinstance(value, CellType):
            memo[key] = CellType()
            closures.append(value)
        elif isinstance(value, FunctionType):
            closures.append(value)
    for function in (each for each in closures if isinstance(each, FunctionType)):
        cells = tuple(memo[id(cell)] for cell in function.__closure__ or ())
        memo[id(function)] = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    for tensor in filter(torch.is_tensor, held.values()):
        if share_tensors or not tensor.is_leaf:
            memo[id(tensor)] = tensor if share_tensors else tensor.detach().clone()

    with torch.inference_mode(False), torch.no_grad():
        result, memo = _copied_where_possible(module, memo)
        memo = held | memo
        for original in closures:
            for name in ("cell_contents",) if isinstance(original, CellType) else _FUNCTION_STATE:
                setattr(memo[id(original)], name, copy.deepcopy(getattr(original, name), memo))
    for each in result.modules():
        # What stood in for the class's own `forward` has been copied as that method.
        if isinstance(forward := vars(each).get("forward"), MethodType) and forward.__func__ is type(each).forward:
            del vars(each)["forward"]
    return result


def tensors_of(module: Any) -> Iterator[Any]:
    """Its weights: the parameters, the buffers, and the attributes that are tensors."""
    yield from module.parameters()
    yield from module.buffers()
    yield from (value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value))


def _copied_where_possible(module: Any, memo: dict[int, Any]) -> tuple[Any, dict[int, Any]]:
    """The copy, and the memo that made it."""
    try:
        return copy.deepcopy(module, attempt := dict(memo)), attempt
    except TypeError:
        modules = {id(each): each for each in module.modules()}
        for value in (value for each in modules.values() for name, value in vars(each).items() if name != "_modules"):
            try:
                copy.deepcopy(value, memo | modules)
            except TypeError:
                memo[id(value)] = value
        return copy.deepcopy(module, memo), memo


def _reachable(roots: Iterable[Any], parts_of: Callable[[Any], Iterable[Any]]) -> dict[int, Any]:
    """By id. Numbers, text, classes and Python's modules belong to nobody."""
    found, queue = dict[int, Any](), list(roots)
    while queue:
        value = queue.pop()
        if id(value) not in found and not isinstance(value, int | float | str | type | ModuleType | None):
            found[id(value)] = value
            queue += parts_of(value)
    return found


def _attributes_of(value: Any) -> list[Any]:
    """What a deep copy goes on to, which is never the inside of a function."""
    if isinstance(value, Transparent):
        return [value.__wrapped__]
    if isinstance(value, FunctionType):
        return []
    return [*_bound_in(value), *getattr(value, "__dict__", {}).values()]


def _bound_in(value: Any) -> list[Any]:
    """What a function or a container holds. Any other object is somebody's own, and is not looked into."""
    if isinstance(value, FunctionType):
        return [*(value.__closure__ or ()), *(getattr(value, name) for name in _FUNCTION_STATE)]
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, _CONTAINERS):
        return list(dict.values(value) if isinstance(value, dict) else value)
    return []
