"""A copy of a module, for perflab's own use."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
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
    held, hooks = _held_by(module)
    bindings = _Bindings(held, hooks)
    memo = dict(bindings.memo)
    for tensor in filter(torch.is_tensor, held.values()):
        if share_tensors or not tensor.is_leaf:
            memo[id(tensor)] = tensor if share_tensors else tensor.detach().clone()
    with torch.inference_mode(False), torch.no_grad():
        result, memo = _copied_where_possible(module, memo)
        bindings.bind(held | memo)
    for each in result.modules():
        # What stood in for the class's own `forward` has been copied as that method.
        if isinstance(forward := vars(each).get("forward"), MethodType) and forward.__func__ is type(each).forward:
            del vars(each)["forward"]
    return result


def unshared(snapshot: Any, original: Any) -> list[Any]:
    """The objects that only the snapshot holds."""
    of_original, _ = _held_by(original)
    return [value for key, value in _held_by(snapshot)[0].items() if key not in of_original]


def _held_by(module: Any) -> tuple[dict[int, Any], list[Any]]:
    """What it holds in its attributes, by id, and its hooks."""
    tables = {id(table): table for each in module.modules() for table in (getattr(each, name) for name in HOOKS)}
    held = _reachable([module], lambda value: [] if id(value) in tables else _attributes_of(value))
    return held, [hook for table in tables.values() for hook in table.values()]


def tensors_of(module: Any) -> Iterator[Any]:
    """Its weights: the parameters, the buffers, and the attributes that are tensors."""
    yield from module.parameters()
    yield from module.buffers()
    yield from (value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value))


class _Bindings:
    """What a deep copy is to put for the hooks and the functions that a module holds, and for all that they hold.

    Those that lead back to the module are made anew, and left empty until the copy exists. The rest are shared.
    """

    def __init__(self, held: dict[int, Any], hooks: list[Any]) -> None:
        self._owned = {key for key, value in held.items() if not isinstance(value, FunctionType | tuple)}
        self._layers = {key for key, value in held.items() if isinstance(value, torch.nn.Module | torch.Tensor)}
        self.memo: dict[int, Any] = {}
        # Each is an object that is still empty, an attribute of it, and the original's value.
        self._gaps: list[tuple[Any, str, Any]] = []
        functions = [value for value in held.values() if isinstance(value, FunctionType)]
        found = _reachable([*hooks, *functions], _bound_in)
        # A function is made from its cells.
        for value in sorted(found.values(), key=lambda value: isinstance(value, FunctionType)):
            if not self._leads_to_module(value):
                self.memo[id(value)] = value
            elif layers := self._layers_in(value):
                self.memo[id(value)] = self._stand_in(value, layers)
            elif isinstance(value, CellType):
                self._make_anew(value, CellType(), ["cell_contents"])
            elif isinstance(value, FunctionType):
                cells = tuple(self.memo[id(cell)] for cell in value.__closure__ or ())
                empty = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
                self._make_anew(value, empty, _FUNCTION_STATE)

    def bind(self, memo: dict[int, Any]) -> None:
        for holder, name, original in self._gaps:
            setattr(holder, name, copy.deepcopy(original, memo))

    def _leads_to_module(self, value: Any) -> bool:
        return any(key in self._owned or self._layers_in(each) for key, each in _reachable([value], _bound_in).items())

    def _layers_in(self, value: Any) -> dict[str, Any]:
        """The layers and weights of the module that an object of the user's has as attributes."""
        is_plain = type(value).__new__ is object.__new__ and id(value) not in self._owned
        attributes = getattr(value, "__dict__", {}) if is_plain else {}
        return {name: each for name, each in attributes.items() if id(each) in self._layers}

    def _make_anew(self, original: Any, empty: Any, names: Iterable[str]) -> None:
        self.memo[id(original)] = empty
        self._gaps += [(empty, name, getattr(original, name)) for name in names]

    def _stand_in(self, value: Any, layers: dict[str, Any]) -> Any:
        """It shares all the object's attributes but its `layers`, so what a hook sets there reaches its owner."""
        kind, attributes = type(value), vars(value)
        copies = SimpleNamespace()
        members: dict[str, Any] = {name: property(partial(_attribute, copies, name)) for name in layers}
        members["__reduce_ex__"] = lambda _, protocol: (object.__new__, (kind,), attributes | vars(copies))
        stand_in: Any = object.__new__(type(kind.__name__, (kind,), members))
        stand_in.__dict__ = attributes
        self._gaps += [(copies, name, layer) for name, layer in layers.items()]
        return stand_in


def _attribute(holder: Any, name: str, asker: Any) -> Any:
    return getattr(holder, name)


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
