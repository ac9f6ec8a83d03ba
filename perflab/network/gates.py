"""Folds the two passes of a squeeze-excite gate over its wide tensor into the convs on either side.

The mean is summed by the bands of the depthwise layer before it, each while its rows are in cache. The product with the
gate becomes the prologue of the conv after it, which applies it while packing its input. Any other formula that only
convs read can go the same way, such as the norm and ReLU of a pre-activation block.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from perflab.core.layout import dense_strides
from perflab.core.problem import Spec
from perflab.fusion.variant import span_of
from perflab.network.choice import Choice
from perflab.network.nodes import Conv, Elementwise, Foreign, Node, Unary
from perflab.network.pooling import average_of, averaging
from perflab.network.values import Value
from perflab.ops.conv.activation import epilogue_of
from perflab.ops.conv.cpu.convolution import FIRST_OPERAND
from perflab.ops.conv.cpu.epilogue import SUMS, Epilogue
from perflab.ops.conv.problem import ConvProblem
from perflab.ops.pool.problem import Windows


class Region(NamedTuple):
    """Of a batch of images. It has whole rows."""

    images: slice
    channels: slice
    rows: slice


class Squeeze(NamedTuple):
    """A mean over the pixels, as a step with a piece for each band, and the `rest` that then finishes it."""

    whole: Unary
    pieces: list[Unary]
    rest: list[Node]


def mean_of(image: Value, nodes: Sequence[Node]) -> Unary | None:
    """The node that averages each channel of the `image` over all its pixels."""
    for node in nodes:
        problem = isinstance(node, Unary) and node.x is image and average_of(node)
        if problem and all(map(_is_whole_axis, problem.windows, image.shape[2:])):
            return node if isinstance(node, Unary) else None
    return None


def _is_whole_axis(windows: Windows, length: int) -> bool:
    return windows.table(length).tolist() == [[0, length, length]]


def squeezed(mean: Unary, regions: Sequence[Region]) -> Squeeze:
    """A band with only some of the rows leaves the total of each, and a further step adds those up.

    A pool sums row by row in any case, so the bits are the same however the bands are cut.
    """
    batch, channels, height, width = mean.x.shape
    output = mean.arrays[-1]
    if all(len(range(height)[region.rows]) == height for region in regions):
        parts = [(mean.x.viewed(itemgetter(each)), output.viewed(itemgetter(each[:2]))) for each in regions]
        return Squeeze(mean, [averaging(mean, x, target, Windows(1)) for x, target in parts], [])

    shape = batch, channels, height, 1
    totals = Value(shape, mean.x.dtype, dense_strides(shape, "channels_last"))
    parts = [(mean.x.viewed(itemgetter(each)), totals.viewed(itemgetter(each))) for each in regions]
    whole, *pieces = (averaging(mean, x, target, Windows(1, divisor=1)) for x, target in [(mean.x, totals), *parts])
    return Squeeze(whole, pieces, [averaging(mean, totals, output, Windows(1, divisor=width))])


@dataclass(eq=False)
class Prefaced(Conv):
    """A conv of what its `prologue` makes of `x` and of the operands `beside_x`."""

    prologue: Epilogue | None = None
    beside_x: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return [self.x, *self.beside_x, *super().inputs[1:]]

    @property
    def arrays(self) -> list[Value]:
        before = [value.broadcast_to(self.x.shape).viewed(self.lift) for value in (self.x, *self.beside_x)]
        return [*before, *map(self.beside_output, self.inputs[len(before) :]), self.output.viewed(self.lift)]

    def problem(self, specs: Sequence[Spec], cold: bool) -> ConvProblem:
        return replace(super().problem(specs, cold), prologue=self.prologue)


def with_prologues(nodes: Sequence[Node], shared: set[Value], choice: Choice) -> list[Node]:
    """A formula goes into the convs that read it, if nothing else does and that is predicted to be faster."""
    kept, readers = dict(enumerate(nodes)), defaultdict[Value, list[int]](list)
    for place, node in kept.items():
        # A node that writes part of a tensor needs the rest of it to be there, as a reader does.
        for value in (*node.inputs, node.output) if node.output.base else node.inputs:
            readers[value.root].append(place)

    for place, formula in enumerate(nodes):
        if not isinstance(formula, Elementwise) or formula.output.base or formula.output in shared:
            continue
        places = readers[formula.output]
        # The other library may write to an operand before the last conv has read it.
        is_exposed = any(isinstance(node, Foreign) and node.effects for node in nodes[place : max(places, default=0)])
        convs = [conv for reader in places if (conv := _prefaced(kept[reader], formula, choice))]
        if is_exposed or not convs or len(convs) < len(places) or len(set(places)) < len(places):
            continue
        if _pays(convs, [kept[each] for each in (place, *places)], choice):
            del kept[place]
            kept.update(zip(places, convs, strict=True))
    return list(kept.values())


def _pays(merged: Sequence[Node], apart: Sequence[Node], choice: Choice) -> bool:
    return sum(map(choice.seconds, merged)) < sum(map(choice.seconds, apart))


def _prefaced(conv: Node, formula: Elementwise, choice: Choice) -> Prefaced | None:
    """None unless the conv reads the formula's result as its x, and every operand has its channels side by side."""
    result = formula.output
    if type(conv) is not Conv or conv.x is not result or conv.options.groups > 1 == conv.weight.shape[1]:
        return None
    # The windows of a volume overlap so much that repeating the formula costs more than its own pass.
    if conv.options.rank == 3 and conv.weight.shape[2] > 1:
        return None
    x = next((value for value in formula.inputs if value.shape == result.shape and value.root.constant is None), None)
    if x is None or formula.rows or any(value.dtype != result.dtype for value in formula.inputs):
        return None
    graph, operands = formula.term.graph(result.dtype)
    beside_x = [value for value in formula.inputs if value is not x]
    places = {x: SUMS} | {value: place for place, value in enumerate(beside_x, FIRST_OPERAND)}
    sources = tuple(places[v] if v in places else np.asarray(v.constant).tobytes() for v in operands)
    prologue = epilogue_of(graph, sources, span_of(choice.target))
    prefaced = Prefaced(**{each.name: getattr(conv, each.name) for each in fields(conv)})
    prefaced = replace(prefaced, parts=formula.parts + conv.parts, x=x, prologue=prologue, beside_x=beside_x)
    first, *others = choice.specs(prefaced)[: 1 + len(beside_x)]
    is_contiguous = first.steps[1] == 1 < first.shape[1] and all(spec.steps[1] in (0, 1) for spec in others)
    return prefaced if is_contiguous and math.prod(first.shape[2:]) > 1 else None
