"""Has `torch.export` record one call, and refuses a recording that would leave out part of what it does."""

import contextlib
import io
import logging
import os
import pickle
import random
import threading
import warnings
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from perflab.network.nodes import Network
from perflab.torch.aliasing import memory_of, writes_are_private
from perflab.torch.snapshots import HOOKS, snapshot, state_of
from perflab.torch.translation import translate

PLAIN = bool, int, float, str, type(None), torch.dtype, torch.device
# Export sets flags and patches classes for the whole process.
EXPORTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=EXPORTING.acquire, after_in_parent=EXPORTING.release, after_in_child=EXPORTING.release)


class Refused(Exception):
    """Why a call cannot be captured."""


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

    def filled(self, tensors: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        return pytree.tree_unflatten(leaves, self.structure)

    def stranger(self) -> str | None:
        """The type of a leaf that may hold or do anything."""
        return next((type(leaf).__name__ for leaf in self.leaves if type(leaf) not in PLAIN), None)


class _Flat(torch.nn.Module):
    """Takes and gives tensors alone. What else the call did goes into `seen`, which export does not roll back."""

    def __init__(self, module: Any, arguments: Form, seen: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.arguments, self.note = module, arguments, seen.update

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        args, kwargs = given = self.arguments.filled(tensors)
        before = self.surroundings(given)
        form, results = Form.split(self.module.forward(*args, **kwargs))
        after = self.surroundings(given)
        self.note(form=form, changed=[name for name in before | after if before.get(name) != after.get(name)])
        return tuple(results)

    def surroundings(self, given: Any) -> dict[str, Any]:
        leaves, structure = pytree.tree_flatten(given)
        generators = random.getstate(), pickle.dumps(np.random.get_state())
        own = {f"the attribute {name}": marks for name, marks in state_of(self.module).items()}
        return own | {"an argument": (list(map(id, leaves)), structure), "the state of a random generator": generators}


def capture(module: Any, path: str, arguments: Form, tensors: Sequence[Any]) -> tuple[Network, Form]:
    """The network, and the form of its results. `path` is the module's name within the model."""
    for name, each in module.named_modules():
        if name and any(getattr(each, hooks) for hooks in HOOKS):
            raise Refused(f"{name} has a hook")
    seen: dict[str, Any] = {}
    # A tensor that is passed twice must not be traced as one.
    examples = tuple(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype) for tensor in tensors)
    with EXPORTING, torch.no_grad():
        try:
            with _quietly():
                flat = _Flat(snapshot(module, share_tensors=True), arguments, seen)
                program = torch.export.export(flat, examples, strict=False)
                if not seen["changed"] and not writes_are_private(program.graph):
                    program = program.run_decompositions({})
        except Exception as error:
            raise Refused(_summary(error)) from None
        _check(program, seen)
        return translate(program.graph, _constants(program), path, type(module)), seen["form"]


def _check(program: Any, seen: dict[str, Any]) -> None:
    if seen["changed"]:
        raise Refused(f"it changes {seen['changed'][0]}")
    if stranger := seen["form"].stranger():
        raise Refused(f"it returns a {stranger}")
    for spec in program.graph_signature.output_specs:
        if spec.kind.name != "USER_OUTPUT":
            raise Refused(f"it has an effect besides its result ({spec.kind.name.lower().replace('_', ' ')})")
    *_, last = program.graph.nodes
    inputs = program.graph_signature.user_inputs
    state = [node for node in program.graph.find_nodes(op="placeholder") if node.name not in inputs]
    if set().union(*map(memory_of, state)) & set().union(*map(memory_of, last.args[0])):
        raise Refused("it returns one of its own weights or buffers")


def _constants(program: Any) -> dict[Any, Any]:
    stored = program.state_dict | program.constants
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    constants = {node: stored[spec.target] for node, spec in specs if spec.kind.name != "USER_INPUT"}
    subgraphs = {
        node: attrgetter(node.target)(program.graph_module) for node in program.graph.find_nodes(op="get_attr")
    }
    return {node: value.detach() if torch.is_tensor(value) else value for node, value in constants.items()} | subgraphs


def _summary(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "what it does depends on the values in a tensor"
    return f"torch.export failed on it with {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints the graph so far and logs advice. Here the plan gives the reason."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
