"""One call of a module: its tensors, its kind, and what would keep it in torch whatever the module."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.utils import _pytree as pytree

from perflab.runtime.tensors import is_watched
from perflab.torch.tensors import holds_its_values, is_dense

PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size


class Refused(Exception):
    """Why a call cannot be a pass."""


class Form(NamedTuple):
    """Nested containers with the tensors taken out. `places` are where those go among the `leaves`."""

    leaves: list[Any]
    places: list[int]
    structure: Any

    @staticmethod
    def split(nested: Any) -> tuple["Form", list[Any]]:
        leaves, structure = pytree.tree_flatten(nested)
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        rest = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return Form(rest, places, structure), [leaves[place] for place in places]

    @property
    def key(self) -> Hashable:
        """By text, since 1, 1.0 and True are equal."""
        return repr(self.leaves), tuple(self.places), str(self.structure)

    def filled(self, tensors: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        return pytree.tree_unflatten(leaves, self.structure)

    def stranger(self) -> str | None:
        """The type of a leaf that may hold or do anything."""
        return next((type(leaf).__name__ for leaf in self.leaves if type(leaf) not in PLAIN), None)


class Call:
    """Making one raises `Refused` if torch must run it. Calls of one `kind` differ only in their tensors' values.

    If any of the tensors that it is `given` has a class or attributes of its own, the call `is_dressed`. Its `tensors`
    are then plain ones on the same memory.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.given: Sequence[Any] = args
        key = None
        if kwargs or not all(type(value) is torch.Tensor for value in args):
            form, self.given = Form.split((args, kwargs))
            if stranger := form.stranger():
                raise Refused(f"an argument is a {stranger}")
            key = form.key
        self.tensors, self.is_dressed = self.given, any(map(_is_dressed, self.given))
        if self.is_dressed:
            with torch._C.DisableTorchFunctionSubclass():
                self.tensors = mapped(_undressed, list(self.given))
            key = key, *map(type, self.given)
        if reason := _obstacle(self.tensors):
            raise Refused(reason)
        self.kind = key, first_places(self.tensors), *map(kind_of, self.tensors)

    def with_given(self, make: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return cast(tuple[Any, Any], mapped(make, (self.args, self.kwargs)))

    def undressed(self) -> "Call":
        return Call(*Form.split((self.args, self.kwargs))[0].filled(self.tensors))

    def with_tensors(self, make: Callable[[Any], Any]) -> "Call":
        return Call(*self.with_given(make))


def mapped(make: Callable[[Any], Any], nested: Any) -> Any:
    """With `make(tensor)` for each tensor. One that comes twice is made once."""
    form, tensors = Form.split(nested)
    made = {key: make(tensor) for key, tensor in {id(tensor): tensor for tensor in tensors}.items()}
    return form.filled([made[id(tensor)] for tensor in tensors])


def kind_of(tensor: Any) -> tuple[Any, ...]:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def first_places(things: Sequence[Any]) -> tuple[int, ...]:
    """For each, where that very object first comes. Code can tell, with `a is b`."""
    identities = list(map(id, things))
    return tuple(map(identities.index, identities))


def _is_dressed(tensor: Any) -> bool:
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter) or bool(vars(tensor))


def _undressed(tensor: Any) -> Any:
    """A shadow must be able to take all else that makes it what it is: see subclasses.py."""
    kind = type(tensor)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_slots or not holds_its_values(tensor):
        raise Refused(f"an argument is a {kind.__name__} that is more than a dense tensor with attributes")
    return torch.Tensor.as_subclass(tensor, torch.Tensor)


def _obstacle(tensors: Sequence[Any]) -> str | None:
    if any(map(is_watched, tensors)):
        return "torch is tracing or transforming this call"
    for tensor in tensors:
        if not is_dense(tensor):
            return "an argument is not a dense tensor on the CPU"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "an argument requires gradients"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation is on"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._len_torch_function_stack():
        return "a default device, or another of torch's function modes, is set"
    hooks = torch.nn.modules.module
    return "a hook is set on all modules" if hooks._global_forward_hooks or hooks._global_forward_pre_hooks else None
