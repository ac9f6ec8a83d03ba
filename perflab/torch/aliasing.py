"""Which nodes of an exported graph share memory, and which write to it."""

from typing import Any

import torch
from torch import fx


def tensors_in(node: Any) -> list[Any]:
    """The stand-ins that the trace had for its results."""
    result = node.meta.get("val") if isinstance(node, fx.Node) else None
    return [each for each in (result if isinstance(result, tuple | list) else [result]) if torch.is_tensor(each)]


def memory_of(node: Any) -> set[int]:
    return {each.untyped_storage()._cdata for each in tensors_in(node) if each.layout == torch.strided}


def written_by(node: fx.Node) -> list[Any]:
    """The arguments that it changes in place."""
    formals = getattr(getattr(node.target, "_schema", None), "arguments", ())
    given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | dict(node.kwargs)
    return [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]


def writes_are_private(graph: fx.Graph) -> bool:
    """Whether each in-place operator could as well return a new tensor, because nothing sees the old one again.

    That is so of `ReLU(inplace=True)` and `out += identity` as models use them.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    sharers: dict[int, list[fx.Node]] = {}
    for node in graph.nodes:
        # A subgraph may write to anything, and so may a norm that updates its statistics without saying so.
        if node.op == "get_attr" or _updates_statistics(node):
            return False
        if written := written_by(node):
            if written != [*node.args[:1]] or not memory_of(node) or memory_of(node) != memory_of(written[0]):
                return False
            for earlier in sharers[min(memory_of(node))]:
                if earlier.op == "placeholder" or any(places[user] > places[node] for user in earlier.users):
                    return False
        for memory in memory_of(node):
            sharers.setdefault(memory, []).append(node)
    return True


def _updates_statistics(node: fx.Node) -> bool:
    norms = torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default
    return node.target in norms and node.args[3] is not None and bool(node.args[5])
