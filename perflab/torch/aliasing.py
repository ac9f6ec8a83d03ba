"""Which nodes of a recorded graph share memory, and which write to it."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from perflab.core.layout import Shape


class Traced(NamedTuple):
    """A tensor without its values. Those with the same `memory` are views of one another."""

    memory: int
    offset: int
    shape: Shape
    steps: Shape
    dtype: Any
    is_dense: bool
    fills_memory: bool


def tensors_in(node: Any) -> list[Traced]:
    result = node.meta.get("val") if isinstance(node, fx.Node) else None
    return [each for each in (result if isinstance(result, list) else [result]) if each is not None]


def memory_of(nodes: Any) -> set[int]:
    """Of one node, or of any nest of them."""
    leaves = [nodes] if isinstance(nodes, fx.Node) else pytree.tree_leaves(nodes)
    return {each.memory for node in leaves for each in tensors_in(node)}


def arguments_by_name(target: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    formals = target._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}
    return defaults | dict(zip((formal.name for formal in formals), args, strict=False)) | dict(kwargs)


def written_by(node: fx.Node) -> list[Any]:
    """The arguments that it changes in place."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    given = arguments_by_name(node.target, node.args, node.kwargs)
    names = [each.name for each in node.target._schema.arguments if each.alias_info and each.alias_info.is_write]
    # A norm updates its statistics without saying so.
    if given.get("training") or given.get("use_input_stats"):
        names += ["running_mean", "running_var"]
    return [given[name] for name in names if given.get(name) is not None]


def written_memory(graph: fx.Graph) -> set[int]:
    """The memory that really must be written in place, because the write is seen through another view.

    Any other in-place operator could as well return a new tensor. That is so of `ReLU(inplace=True)` and
    `out += identity` as models use them.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_read: dict[int, int] = {}
    found: set[int] = set()
    for node, place in places.items():
        if written := written_by(node):
            first = tensors_in(node.args[0]) if written == [*node.args[:1]] else []
            is_whole = len(first) == 1 and first[0].fills_memory and first == tensors_in(node)
            if not is_whole or last_read[first[0].memory] > place:
                found |= memory_of([written, node])
        for memory in memory_of(node):
            last_read[memory] = max([last_read.get(memory, place), *(places[user] for user in node.users)])
    return found


def varying_memory(graph: fx.Graph, constants: Collection[fx.Node], written: set[int]) -> set[int]:
    """The part of the `written` memory that each pass must write anew.

    The rest is filled in from the `constants` alone before anything else reads it, as a mask of windows is.
    """
    last_write = {memory: place for place, node in enumerate(graph.nodes) for memory in memory_of(written_by(node))}
    returned, found = memory_of(graph.output_node().args), set[int]()
    while True:
        varying, known = set[fx.Node](), len(found)
        for place, node in enumerate(graph.nodes):
            is_input = node.op == "placeholder" and node not in constants
            if is_input or memory_of(node) & (found | returned) or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
                unfinished = {
                    memory for memory in memory_of(node.all_input_nodes) if last_write.get(memory, -1) >= place
                }
                found |= written & (memory_of(node) | unfinished)
        if len(found) == known:
            return found
