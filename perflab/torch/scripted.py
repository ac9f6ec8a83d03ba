"""What a TorchScript method reads from its module. It has no lines of Python to observe, but it has a graph."""

from collections.abc import Iterator
from typing import Any

from perflab.torch.known import gives_tensors

# The nodes that only steer, or work on numbers, lists and a tensor's shape.
_PRIM = """Constant If Loop ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex NumToTensor RaiseException
    Uninitialized unchecked_cast GetAttr SetAttr dtype device min max"""
_ATEN = """size dim numel len list append format warn Int Float Bool ScalarImplicit item floordiv __getitem__
    __contains__ __is__ __isnot__ __not__ __range_length __derive_index"""
_PLAIN_NODES = {f"prim::{name}" for name in _PRIM.split()} | {f"aten::{name}" for name in _ATEN.split()}


def unknown_node(graph: Any) -> str | None:
    """The first that may have an effect or a hidden input, even in a branch that is not taken."""
    others = (node.kind() for node in _nodes_in(graph) if node.kind() not in _PLAIN_NODES)
    return next((kind for kind in others if not gives_tensors(kind.removeprefix("aten::"))), None)


def attribute_paths(graph: Any) -> set[tuple[str, ...]]:
    """Those that it may read or set, from its module down. Children are among them."""
    paths: dict[int, tuple[str, ...]] = {}
    found = set()
    for node in _nodes_in(graph):
        if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
            path = (*paths.get(node.inputsAt(0).unique(), ()), node.s("name"))
            paths |= {value.unique(): path for value in node.outputs()}
            found.add(path)
    return found


def constant_tensors(graph: Any) -> list[Any]:
    """Freezing turns the weights into these."""
    constants = (node.output() for node in _nodes_in(graph) if node.kind() == "prim::Constant")
    return [value.toIValue() for value in constants if value.type().kind() == "TensorType"]


def attribute_at(module: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        module = module.getattr(name)
    return module


def _nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)
