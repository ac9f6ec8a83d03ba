"""The nodes of a pass. None changes its inputs, so a node may run at any time after those that feed it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from perflab.core.layout import Shape, settled_layout
from perflab.core.problem import Problem, Spec
from perflab.core.target import Target
from perflab.fusion.graph import Graph
from perflab.fusion.problem import FusedProblem
from perflab.fusion.variant import span_of
from perflab.network.values import Term, Value, View
from perflab.ops.conv.activation import epilogue_of
from perflab.ops.conv.cpu.epilogue import SUMS
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.product.problem import AttentionOptions, AttentionProblem, ProductProblem


@dataclass(eq=False)
class Node:
    """`parts` name the operations that it stands for, in order."""

    name: str
    parts: tuple[str, ...]
    output: Value

    @property
    def inputs(self) -> list[Value]:
        raise NotImplementedError

    @property
    def arrays(self) -> list[Value]:
        """What its job is given, less any weights: the inputs, and then the output."""
        return [*self.inputs, self.output]

    def problem(self, specs: Sequence[Spec], cold: bool) -> Problem:
        """For `arrays` that lie so."""
        raise NotImplementedError


@dataclass(eq=False)
class Foreign(Node):
    """Another library runs it, as `function(*objects)`. One with `effects` runs even if nothing reads its result."""

    reads: list[Value]
    function: Callable[..., Any]
    reason: str
    effects: bool = False
    is_view: bool = False

    @property
    def inputs(self) -> list[Value]:
        return self.reads


class Rows(NamedTuple):
    """A formula's reductions are over these `axes` of this `shape`."""

    shape: Shape
    axes: Shape

    @property
    def kept_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else length for axis, length in enumerate(self.shape))


@dataclass(eq=False)
class Elementwise(Node):
    """A fused loop. If its term has reductions it has `rows`, and the output has their shape or their kept shape."""

    term: Term
    rows: Rows | None = None

    @property
    def inputs(self) -> list[Value]:
        return self.term.values

    @property
    def copied(self) -> Value | None:
        """The tensor that it only copies."""
        source = self.term.operand
        return source if isinstance(source, Value) and source.shape == self.output.shape else None

    @cached_property
    def _graph(self) -> tuple[Graph, list[Value]]:
        """A mask and an argmax have other types than the arithmetic."""
        dtype = next(value.dtype for value in (self.output, *self.inputs) if value.dtype.kind == "f")
        return self.term.graph(dtype)

    @property
    def arrays(self) -> list[Value]:
        return [*self._graph[1], self.output]

    def problem(self, specs: Sequence[Spec], cold: bool) -> Problem:
        shape, axes = self.rows or (self.output.shape, ())
        kept = frozenset([] if shape == self.output.shape else [0])
        return FusedProblem(self._graph[0], shape, tuple(specs[:-1]), axes=axes, kept=kept, results=(specs[-1],))


class Softmax(Elementwise):
    """The formula of a softmax of its one input, which folding looks for between two products."""


@dataclass(eq=False)
class Product(Node):
    """Of two stacks of matrices, which have the output's leading axes."""

    left: Value
    right: Value

    @property
    def inputs(self) -> list[Value]:
        return [self.left, self.right]

    def problem(self, specs: Sequence[Spec], cold: bool) -> Problem:
        return ProductProblem.of_arguments(*specs[:-1])


@dataclass(eq=False)
class Attention(Node):
    """All its arrays have the output's leading axes. The `mask` is added to the scores, and has their shape."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    options: AttentionOptions

    @property
    def inputs(self) -> list[Value]:
        return [self.query, self.key, self.value, *([self.mask] if self.mask else [])]

    def problem(self, specs: Sequence[Spec], cold: bool) -> Problem:
        return AttentionProblem.of_arguments(*specs[:-1], self.options)


@dataclass(eq=False)
class Unary(Node):
    """Any operation on one array. `pose(x, output)` gives its problem. `lift` gives both the axes that it expects."""

    x: Value
    pose: Callable[[Spec, Spec], Problem]
    lift: View = np.asarray

    @property
    def inputs(self) -> list[Value]:
        return [self.x]

    @property
    def arrays(self) -> list[Value]:
        return [self.x.viewed(self.lift), self.output.viewed(self.lift)]

    def problem(self, specs: Sequence[Spec], cold: bool) -> Problem:
        return self.pose(*specs)


@dataclass(eq=False)
class Conv(Node):
    """`lift` views an array like `x` or the output as images or volumes, which makes a linear layer a 1x1 conv.

    The `epilogue` is a term over `sums`, and gives the output.
    """

    x: Value
    weight: np.ndarray
    bias: np.ndarray
    options: ConvOptions
    lift: View = np.asarray
    epilogue: Term | None = None
    sums: Value = field(default_factory=Value)

    @property
    def inputs(self) -> list[Value]:
        return [self.x, *(value for value in (self.epilogue.values if self.epilogue else ()) if value is not self.sums)]

    @property
    def arrays(self) -> list[Value]:
        return [self.x.viewed(self.lift), *map(self.beside_output, self.inputs[1:]), self.output.viewed(self.lift)]

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel is an affine function of the input pixel in its place."""
        stays = max(self.options.stride) == 1 and not any(map(any, self.options.padding))
        return stays and math.prod(self.weight.shape[2:]) == 1 and not self.epilogue

    def beside_output(self, operand: Value) -> Value:
        shape, lift = self.output.shape, self.lift
        return operand.viewed(lift if operand.shape == shape else lambda array: lift(np.broadcast_to(array, shape)))

    def problem(self, specs: Sequence[Spec], cold: bool) -> ConvProblem:
        x, output = specs[0], specs[-1]
        problem = ConvProblem.of(self.options, x.shape, x.dtype, x.layout, prepared=True)
        changes_layout = settled_layout(output.shape, problem.layout) != output.layout
        return replace(problem, changes_layout=changes_layout, cold=cold)

    def with_epilogue(self, problem: ConvProblem, target: Target) -> ConvProblem:
        if not self.epilogue:
            return problem
        graph, operands = self.epilogue.graph(self.output.dtype)
        # The job's arrays are x, the weight, the bias, and then the other inputs.
        places = {self.sums: SUMS} | {value: place for place, value in enumerate(self.inputs[1:], 3)}
        sources = tuple(places[v] if v in places else np.asarray(v.constant).tobytes() for v in operands)
        return replace(problem, epilogue=epilogue_of(graph, sources, span_of(target)))


@dataclass
class Network:
    """The nodes come in an order in which they can run. The other library writes in place to the `written` tensors."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    written: frozenset[Value] = frozenset()

    def reads(self) -> Counter[Value]:
        """How often each root is read, by a node or by the caller."""
        return Counter(value.root for value in (*self.outputs, *(each for node in self.nodes for each in node.inputs)))

    def shared(self) -> set[Value]:
        """The tensors that the caller or the other library sees. Each is an object of its own, as it was traced."""
        foreign = (value for node in self.nodes if isinstance(node, Foreign) for value in node.arrays)
        return {*self.inputs, *self.outputs, *foreign}

    def fixed(self) -> set[Value]:
        """The tensors that must keep their steps: the shared ones, and the tables that kernels hand one another."""
        others = (node for node in self.nodes if not isinstance(node, Foreign | Elementwise | Product | Attention))
        return self.shared() | {
            value.root for node in others for value in node.arrays if len(value.shape) not in (4, 5)
        }
