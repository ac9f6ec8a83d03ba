"""A schedule written out as loops, for people."""

from collections.abc import Iterator, Sequence

from perflab.loops.nest import Nest, at_point
from perflab.loops.order import LoopOrder
from perflab.loops.tree import Guard, Node, Range, Step, grow_tree

_RANGE_WORD = {"serial": "range", "unrolled": "unrolled", "vector": "vector", "parallel": "parallel"}


def outline(order: LoopOrder) -> str:
    return "\n".join(_lines(grow_tree(order), order.nest, ""))


def _lines(nodes: Sequence[Node], nest: Nest, indent: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Step):
            yield indent + _statement(node, nest)
            continue
        if isinstance(node, Range):
            yield f"{indent}for {node.name} in {_RANGE_WORD[node.mark]}({node.extent}):"
        elif isinstance(node, Guard):
            yield f"{indent}if {node.position} < {node.limit}:"
        yield from _lines(node.body, nest, indent + "    ")


def _statement(step: Step, nest: Nest) -> str:
    output = at_point(nest.output, step.point)
    if step.action == "write":
        result = f"{output} = {at_point(nest.result, step.point)}"
        return result if step.register is not None else f"total = {output}; {result}"
    total = output if step.register is None else "total"
    return f"{total} = 0" if step.action == "clear" else f"{total} += {at_point(nest.value, step.point)}"
