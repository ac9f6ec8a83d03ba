"""A resize as a node, and as one node with the argmax that follows it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from perflab.core.problem import Spec
from perflab.network.nodes import Elementwise, Network, Node
from perflab.network.values import Value
from perflab.ops.upsample.interpolate_problem import LINEAR_MODES, ArgmaxProblem, InterpolateProblem


@dataclass(eq=False)
class Resize(Node):
    """It reads any layout and writes any. Its coordinates stay those of the problem as it was `traced`."""

    x: Value
    traced: InterpolateProblem

    @property
    def inputs(self) -> list[Value]:
        return [self.x]

    def problem(self, specs: Sequence[Spec], cold: bool) -> InterpolateProblem:
        return self.traced.between(*specs)


def with_labels(network: Network) -> Network:
    """A linear resize that only an argmax over its channels reads is never stored."""
    reads = network.reads()
    resizes = {
        node.output: node
        for node in network.nodes
        if isinstance(node, Resize) and node.traced.mode in LINEAR_MODES and reads[node.output] == 1
    }
    replacements: dict[Node, list[Node]] = {}
    for node in network.nodes:
        if not (isinstance(node, Elementwise) and node.term.function == "argmax" and node.rows):
            continue
        if node.rows.axes == (1,) and (resize := resizes.get(node.term.arguments[0].operand)):
            labels = node.output.viewed(itemgetter((slice(None), 0)))
            problem = ArgmaxProblem.after(resize.traced, labels.dtype)
            replacements[resize] = [Resize(resize.name, resize.parts + node.parts, labels, resize.x, problem)]
            replacements[node] = []
    return replace(network, nodes=[each for node in network.nodes for each in replacements.get(node, [node])])
