"""What a running `forward` can get at: besides Python's objects, tensors and TorchScript's graphs."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Set
from functools import partial
from itertools import takewhile
from operator import attrgetter
from types import CodeType, FrameType, MethodDescriptorType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from perflab.core.files import PACKAGE
from perflab.guards.bytecode import Line
from perflab.guards.reach import OWN, Reach
from perflab.torch import scripted
from perflab.torch.known import known_in_torch
from perflab.torch.recomputed import ModuleGuard
from perflab.torch.tensors import copied, is_dense

# These only pass a name on, which is followed without them.
_FORWARDING = torch.nn.Module.__getattr__, torch.nn.Module.__setattr__, type(torch._VF).__getattr__
_OVERRIDING = "__torch_function__", "handle_torch_function"
_TENSOR_FLAGS = attrgetter("dtype", "requires_grad")


class Transparent:
    """Counts as the function in its `__wrapped__`."""

    __wrapped__: Callable[..., Any]


class ModuleReach(Reach):
    """`tensors` has each tensor with its label and a copy, by id. Those that are `frozen` are part of a graph.

    `place` starts a sentence with the line at which something unknown came within reach.
    """

    tables = "_parameters", "_buffers", "_modules"

    def __init__(self, private: Set[int], has_subclasses: bool) -> None:
        super().__init__(known_in_torch(), private)
        self.inside: ModuleGuard = ModuleGuard(self.known.immutable_types)
        self._has_subclasses = has_subclasses
        self.tensors: dict[int, tuple[Any, str, Any]] = {}
        self.frozen: set[int] = set()
        self.place = ""
        stand_ins = [kind.__call__ for kind in Transparent.__subclasses__()]
        self._overlooked = {id(each.__code__) for each in (*_FORWARDING, *stand_ins)}
        # Which object a name is used on is not known, so any name may be a tensor's or an array's.
        for name, member in vars(torch._C.TensorBase).items():
            self._when(name, partial(self._queue.append, (member, f"Tensor.{name}")))
        for name, member in vars(np.ndarray).items():
            if isinstance(member, MethodDescriptorType) and not name.startswith("__"):
                self._when(name, partial(self._queue.append, (member, f"ndarray.{name}")))

    def run(self, line: Line, namespace: dict[str, Any], builtins: dict[str, Any]) -> None:
        """An identity would tell one argument from another of its kind. Python and torch take one only for a table."""
        package = str(namespace.get("__name__")).partition(".")[0]
        if package != "torch" and package not in sys.stdlib_module_names:
            for name in ("id", "hash"):
                if (name,) in line.paths and name not in namespace:
                    self.unknown = name
        super().run(line, namespace, builtins)

    def overlooks(self, code: CodeType) -> bool:
        """A subclass's own code runs on every call, so it needs no guard."""
        if self._has_subclasses and any(frame.f_code.co_name in _OVERRIDING for frame, _ in _observed_frames()):
            return True
        return id(code) in self._overlooked

    def _open(self, value: Any, label: str) -> bool:
        if self._open_by_kind(value, label):
            return True
        lines = ((frame.f_code.co_filename, number) for frame, number in _observed_frames())
        ours = str(PACKAGE), os.path.dirname(torch.__file__)
        if line := next((each for each in lines if not each[0].startswith(ours)), None):
            self.place = f"at {os.path.basename(line[0])}:{line[1]} "
        return False

    def _open_by_kind(self, value: Any, label: str) -> bool:
        kind = type(value)
        if issubclass(kind, type) and self.known.has(value):
            return True
        if issubclass(kind, Transparent):
            self._queue.append((value.__wrapped__, label))
            return True
        if kind in (torch.ScriptMethod, torch.jit.ScriptFunction):
            return self._open_script(value, label)
        if issubclass(kind, torch.Tensor) and not self._open_tensor(value, label):
            return False
        return super()._open(value, label)

    def _open_tensor(self, tensor: Any, label: str) -> bool:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_dense(tensor):
            return False
        guard, alias = self._guard_of(tensor), tensor.detach()
        guard.watch_object(alias.is_set_to, tensor, label)
        guard.watch_value(_TENSOR_FLAGS, tensor, label)
        self.tensors[id(tensor)] = tensor, label, copied(alias)
        return True

    def _open_script(self, script: Any, label: str) -> bool:
        graph = script.inlined_graph
        if node := scripted.unknown_node(graph):
            self.unknown = f"{node} in TorchScript"
            return True
        for path in scripted.attribute_paths(graph):
            read, inner = partial(scripted.attribute_at, script.owner), OWN + ".".join(path)
            guard, value = self._guard_of(read(path)), read(path)
            if isinstance(value, torch.Tensor):
                self._queue.append((guard.watch_object(read, path, inner), inner))
            elif all(type(each) in self.known.immutable_types for each in pytree.tree_leaves(value)):
                guard.watch_value(read, path, inner)
            elif not isinstance(value, torch._C.ScriptModule):
                return False
        for tensor in scripted.constant_tensors(graph):
            self.frozen.add(id(tensor))
            self._queue.append((tensor, "a constant of its graph"))
        return True


def _observed_frames() -> Iterator[tuple[FrameType, int]]:
    """With their lines, from the innermost."""
    return takewhile(lambda each: each[0].f_code.co_name != "observe", traceback.walk_stack(sys._getframe()))
