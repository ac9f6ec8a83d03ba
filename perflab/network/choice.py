"""Chooses every tensor's layout and every node's kernel together.

No node only converts: each kernel reads one layout and writes either, and its price includes that. So a choice of
layouts fixes each node's cheapest kernel, and the search is over the layouts alone.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any

import perflab.ops.moments.op
import perflab.ops.pool.op
import perflab.ops.product.op  # noqa: F401  (these define operations)
from perflab.backends.cpu.design import Design
from perflab.core.layout import LAYOUTS, Layout, Shape
from perflab.core.problem import Spec
from perflab.core.target import Target
from perflab.dispatch.plan import Candidate
from perflab.fusion.graph import Graph, Step
from perflab.fusion.loop import Loop
from perflab.fusion.problem import FusedProblem
from perflab.network.layouts import one_for_each_inner_axis, steps_for_images
from perflab.network.nodes import Attention, Conv, Elementwise, Foreign, Network, Node, Product, Unary
from perflab.network.placement import Placement
from perflab.network.pricing import formula_seconds
from perflab.network.values import Value
from perflab.ops.conv.cpu.convolution import COLD_CALLS
from perflab.runtime.planner import plan_on

# One tensor's layout differs from its neighbours' only for a gain that is beyond the cost model's error.
MIN_GAIN = 0.15


class Choice:
    """`steps` has the strides of the tensors whose layout is ours to choose. The others keep those of the trace."""

    def __init__(self, network: Network, target: Target) -> None:
        self.target, self.steps = target, dict[Value, Shape]()
        self._nodes = [node for node in network.nodes if not isinstance(node, Foreign)]
        self._arrays = {node: node.arrays for node in self._nodes}
        self._placements: dict[tuple[Value, Shape | None], Placement] = {}
        self._temporaries: dict[Node, list[Value]] = {}
        weights = sum(node.weight.nbytes for node in self._nodes if isinstance(node, Conv))
        # Even from the last cache, which all else on this processor shares, weights arrive too late unless prefetched.
        self.cold = weights > target.l2_bytes
        self._choose_layouts(network.fixed())

    def spec(self, value: Value) -> Spec:
        shape, steps, _ = self._placement(value)
        return Spec(shape, tuple(step * value.dtype.itemsize for step in steps), value.dtype)

    def offset(self, value: Value) -> int:
        """In bytes, from the start of its root."""
        return self._placement(value).shift * value.dtype.itemsize

    def specs(self, node: Node) -> list[Spec]:
        return [self.spec(value) for value in self._arrays.get(node) or node.arrays]

    def candidate(self, node: Node, is_piece: bool = False) -> Candidate:
        """The cheapest that can join a chain of jobs, which a kernel that a user has registered cannot.

        A piece of a band runs on one thread.
        """
        target = replace(self.target, threads=1) if is_piece else self.target
        problem = node.problem(self.specs(node), self.cold)
        plan, formulas = plan_on(problem, target), formula_seconds(node, problem, target)
        able = (_in_chain(each, formulas) for each in plan.candidates if not each.rejected and _can_join(each))
        return min(able, key=attrgetter("seconds"))

    def seconds(self, node: Node) -> float:
        """A kernel's own price assumes that some of its arrays lie like its output. One that does not costs a copy."""
        *inputs, output = self.specs(node)
        assumed = inputs[1:] if isinstance(node, Conv) else []
        if isinstance(node, Unary):
            assumed = [node.problem([*inputs, output], self.cold).outputs[0]]
        crossed = [
            spec for spec in assumed if spec.shape == output.shape and _fastest(spec) not in (None, _fastest(output))
        ]
        return self.candidate(node).seconds + sum(self._copy_seconds(spec, output) for spec in crossed)

    def _copy_seconds(self, source: Spec, target: Spec) -> float:
        graph = Graph((Step("operand", (0,), source.dtype),), (0,))
        results = (Spec(target.shape, tuple(step * source.dtype.itemsize for step in target.steps), source.dtype),)
        plan = plan_on(FusedProblem(graph, source.shape, (source,), results=results), self.target)
        return plan[plan.chosen].seconds

    def loop(self, node: Elementwise) -> Loop:
        specs = self.specs(node)
        problem: Any = node.problem(specs, self.cold)
        return Loop(problem, self.target, [spec.steps for spec in specs])

    def temporaries(self, node: Node) -> list[Value]:
        """The partial results that the jobs of one loop hand each other."""
        if node not in self._temporaries:
            wanted = self.loop(node).temporaries if isinstance(node, Elementwise) and node.rows else []
            self._temporaries[node] = [Value.dense((elements,), dtype) for elements, dtype in wanted]
        return self._temporaries[node]

    def _placement(self, value: Value) -> Placement:
        key = value, self.steps.get(value.root)
        if key not in self._placements:
            self._placements[key] = value.placement(key[1])
        return self._placements[key]

    def _choose_layouts(self, fixed: set[Value]) -> None:
        """From the better of the two uniform choices, single tensors change for as long as that pays.

        A tensor that no kernel takes as an image has no part in a uniform choice, and lies as suits its loops.
        """
        users: dict[Value, list[Node]] = defaultdict(list)
        uses: dict[Value, list[Value]] = defaultdict(list)
        images: dict[Value, list[Value]] = defaultdict(list)
        for node, arrays in self._arrays.items():
            for value in (each for each in arrays if each.root.constant is None and each.root not in fixed):
                if node not in users[value.root]:
                    users[value.root].append(node)
                uses[value.root].append(value)
                if not isinstance(node, Elementwise | Product | Attention):
                    images[value.root].append(value)

        def seconds_with(steps: Mapping[Value, Shape], nodes: Iterable[Node]) -> float:
            self.steps |= steps
            return sum(map(self.seconds, nodes))

        def uniform(layout: Layout) -> dict[Value, Shape]:
            self.steps = {root: steps_for_images(root, uses[root], images[root], layout) for root in images}
            for root in (root for root in users if root not in images):
                options = one_for_each_inner_axis(root, uses[root], layout)
                self.steps[root] = min(options, key=lambda steps: seconds_with({root: steps}, users[root]))
            return dict(self.steps)

        other, usual = sorted(map(uniform, LAYOUTS), key=lambda steps: -seconds_with(steps, self._nodes))
        self.steps = dict(usual)
        for root in (root for root in users if other[root] != usual[root]):
            staying = seconds_with({}, users[root])
            if not seconds_with({root: other[root]}, users[root]) < staying * (1 - MIN_GAIN):
                self.steps[root] = usual[root]


def _in_chain(candidate: Candidate, formulas: dict[str, float]) -> Candidate:
    terms = {term: seconds for term, seconds in candidate.terms.items() if term != COLD_CALLS} | formulas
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
