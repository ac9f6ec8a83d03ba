"""Chooses every tensor's layout and every node's kernel together.

No node only converts: each kernel reads one layout and writes either, and its price includes that. So a choice of
layouts fixes each node's cheapest kernel, and the search is over the layouts alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

import numpy as np

import perflab.ops.moments.op
import perflab.ops.pool.op  # noqa: F401  (these define operations)
from perflab.backends.cpu.design import Design
from perflab.core.layout import LAYOUTS, Layout, Shape, dense_strides
from perflab.core.problem import Spec
from perflab.core.target import Target
from perflab.dispatch.plan import Candidate
from perflab.fusion.loop import Loop
from perflab.network.nodes import Conv, Elementwise, Foreign, Network, Node, Unary
from perflab.network.values import Value, stand_in
from perflab.ops.conv.cpu.convolution import COLD_CALLS
from perflab.runtime.planner import plan_on

# A fused loop gathers an operand that lies the other way. This is a round figure, as the loop's other costs are.
SECONDS_PER_GATHERED_ELEMENT = 1e-9
# One tensor's layout differs from its neighbours' only for a gain that is beyond the cost model's error.
MIN_GAIN = 0.15


class Choice:
    """`steps` has the strides of the tensors whose layout is ours to choose. The others keep those of the trace."""

    def __init__(self, network: Network, target: Target) -> None:
        self.target, self.steps = target, dict[Value, Shape]()
        self._nodes = [node for node in network.nodes if not isinstance(node, Foreign)]
        self._arrays = {node: node.arrays for node in self._nodes}
        weights = sum(node.weight.nbytes for node in self._nodes if isinstance(node, Conv))
        # The tensors, the scratch and whatever else runs on this processor want the rest of the last cache.
        self.cold = weights > target.l3_bytes / 4
        self._choose_layouts(network.shared())

    def spec(self, value: Value) -> Spec:
        return Spec.of(value.within(self._stand_in(value.root)))

    def offset(self, value: Value) -> int:
        """In bytes, from the start of its root."""
        root = self._stand_in(value.root)
        return value.within(root).ctypes.data - root.ctypes.data

    def specs(self, node: Node) -> list[Spec]:
        return [self.spec(value) for value in self._arrays.get(node) or node.arrays]

    def candidate(self, node: Node, is_piece: bool = False) -> Candidate:
        """The cheapest that can join a chain of jobs, which a kernel that a user has registered cannot.

        A piece of a band runs on one thread.
        """
        plan = plan_on(
            node.problem(self.specs(node), self.cold), replace(self.target, threads=1) if is_piece else self.target
        )
        able = (_in_chain(each) for each in plan.candidates if not each.rejected and _can_join(each))
        return min(able, key=attrgetter("seconds"))

    def seconds(self, node: Node) -> float:
        *inputs, output = self.specs(node)
        operands = inputs if isinstance(node, Elementwise) else inputs[1:]
        crossed = sum(
            spec.shape == output.shape and _fastest(spec) not in (None, _fastest(output)) for spec in operands
        )
        if isinstance(node, Unary):
            # Its problem may have no other layout to price than that of its input.
            crossed = _fastest(node.problem([*inputs, output], self.cold).outputs[0]) != _fastest(output)
        gathering = crossed * math.prod(output.shape) * SECONDS_PER_GATHERED_ELEMENT / self.target.threads
        return self.candidate(node).seconds + gathering

    def _stand_in(self, root: Value) -> np.ndarray:
        return stand_in(root.shape, root.dtype, self.steps.get(root, root.steps))

    def _choose_layouts(self, shared: set[Value]) -> None:
        """From the better of the two uniform choices, single tensors change for as long as that pays."""
        users: dict[Value, list[Node]] = defaultdict(list)
        pinned = set(shared)
        for node, arrays in self._arrays.items():
            for root in dict.fromkeys(value.root for value in arrays):
                users[root].append(node)
            pinned.update(value.root for value in arrays if any(view.pins for view in value.lineage))
        free = [root for root in users if len(root.shape) in (4, 5) and root.constant is None and root not in pinned]

        def seconds_with(roots: Iterable[Value], layout: Layout, nodes: Iterable[Node]) -> float:
            self.steps |= {root: dense_strides(root.shape, layout) for root in roots}
            return sum(map(self.seconds, nodes))

        other, usual = sorted(LAYOUTS, key=lambda layout: -seconds_with(free, layout, self._nodes))
        seconds_with(free, usual, ())
        for root in free:
            staying = seconds_with([root], usual, users[root])
            if not seconds_with([root], other, users[root]) < staying * (1 - MIN_GAIN):
                seconds_with([root], usual, ())


def _in_chain(candidate: Candidate) -> Candidate:
    terms = {term: seconds for term, seconds in candidate.terms.items() if term != COLD_CALLS}
    return replace(candidate, seconds=sum(terms.values()), terms=terms)


def _can_join(candidate: Candidate) -> bool:
    code = candidate.subject and candidate.subject[0].code
    return isinstance(code, type) and issubclass(code, Design | Loop)


def _fastest(spec: Spec) -> int | None:
    """The axis along which neighbours lie next to each other. None if the array is broadcast."""
    moving = [axis for axis, length in enumerate(spec.shape) if length > 1]
    if not moving or any(spec.strides[axis] == 0 for axis in moving):
        return None
    return min(moving, key=lambda axis: abs(spec.strides[axis]))
