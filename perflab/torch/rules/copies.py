"""Operators that only move elements."""

from collections.abc import Sequence
from operator import itemgetter

from perflab.network.nodes import Elementwise, Node
from perflab.network.values import Term, Value
from perflab.torch.rules.site import Rule, Site


def cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> list[Node]:
    """A copy into each slice of the result. Folding then has the layers before write there themselves."""
    before, start, nodes = (slice(None),) * (dim % len(site.output.shape)), 0, list[Node]()
    for tensor in tensors:
        target = site.output.viewed(itemgetter((*before, slice(start, start := start + tensor.shape[dim]))))
        nodes.append(Elementwise(site.name, (site.operator,), target, Term.of(tensor)))
    return nodes


RULES: dict[str, Rule] = {
    "cat": cat,
    "concat": cat,
}
