"""Runs a depthwise layer band by band with its neighbours, so that the wide tensors between them stay in cache.

A depthwise layer does too little arithmetic to hide its traffic, and networks put it where they are widest. Between
dense layers the arithmetic does hide it, and bands gain nothing.

A band is some rows of one image. The layer before then computes again the few rows that neighbouring bands share. If
the layer after does not join, a band is also a run of channels, which repeats nothing. So that layer joins only where
the traffic that it saves is worth the rows repeated. Where a gate's mean follows, each band sums its own part of it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from operator import itemgetter

import numpy as np

from perflab.core.layout import ceil_divide, dense_strides, round_up
from perflab.core.target import Target
from perflab.network.choice import Choice
from perflab.network.gates import Region, mean_of, squeezed
from perflab.network.nodes import Conv, Network, Node, Unary
from perflab.network.pooling import is_unlifted
from perflab.network.values import Term, Value

# Of a core's second cache: what a band's tensors may fill, and the depthwise output that the layer after must join.
BAND_SHARE, JOIN_SHARE = 1 / 2, 1 / 2
# Vector multiply-adds that cost as much as sending one element to the last cache and fetching it back.
ROUND_TRIP = 1
# Smaller tensors are in that cache anyway.
MIN_SHARE = 1 / 8
# As wide as the widest microkernel. With a vector fewer, each channel takes about so many times as long.
CHANNEL_VECTORS, NARROW_COST = 4, 1.1
# A first layer, which widens an image's few channels, is as short of arithmetic as a 1x1.
MAX_STEM_CHANNELS = 4


@dataclass(eq=False)
class Banded(Node):
    """Each of the `bands` has a piece of each of the `members`. They are convs, and the last may be a mean."""

    members: Sequence[Node]
    bands: Sequence[Sequence[Node]]

    @property
    def inputs(self) -> list[Value]:
        """A mean's result is among them, because it too must have its place from this step on."""
        values = [self.members[0].inputs[0], *(value for member in self.members for value in member.inputs[1:])]
        means = [member.output for member in self.members if not isinstance(member, Conv)]
        return list(dict.fromkeys(value.root for value in (*values, *means)))

    @property
    def arrays(self) -> list[Value]:
        return [*self.inputs, self.output.root]


def banded(network: Network, choice: Choice) -> list[Node]:
    nodes, shared = list(network.nodes), network.shared()
    readers = Counter(value.root for node in nodes for value in node.inputs)

    def is_by_pixel(value: Value) -> bool:
        return choice.spec(value).layout == "channels_last"

    def is_ours_by_pixel(value: Value) -> bool:
        return value.root not in shared and is_by_pixel(value)

    def feeds(before: Node, after: Node) -> bool:
        if not (isinstance(before, Conv) and isinstance(after, Conv) and after.x is before.output):
            return False
        is_private = readers[after.x] == 1 and is_ours_by_pixel(after.x)
        return is_private and _takes_images(before) and _takes_images(after)

    place = 0
    while place < len(nodes):
        middle, first, end = nodes[place], place, place + 1
        mean = None
        if isinstance(middle, Conv) and middle.options.groups == len(middle.weight) > 1 == middle.weight.shape[1]:
            first -= place > 0 and feeds(nodes[place - 1], middle) and _is_light(nodes[place - 1])
            if end < len(nodes) and feeds(middle, nodes[end]) and _is_light(nodes[end]):
                end += _pays_to_join(_convs(nodes[first : end + 1]), choice.target)
            elif _takes_images(middle) and is_ours_by_pixel(middle.output) and is_by_pixel(middle.x):
                mean = mean_of(middle.output, nodes[end:])
        if (end - first > 1 or mean) and _bytes(middle.inputs[0]) > MIN_SHARE * choice.target.l2_bytes:
            if mean:
                nodes.remove(mean)
            nodes[first:end], place = _in_bands(_convs(nodes[first:end]), place - first, mean, choice.target), first
        place += 1
    return nodes


def _in_bands(members: list[Conv], depthwise: int, mean: Unary | None, target: Target) -> list[Node]:
    regions = _regions(members, depthwise, target, holds_output=mean is not None)
    heading, bands = (members[depthwise].name, (), members[-1].output), [_band(members, each) for each in regions]
    if not mean:
        return [Banded(*heading, members, bands)]
    whole, pieces, rest = squeezed(mean, regions)
    return [
        Banded(*heading, [*members, whole], [[*band, piece] for band, piece in zip(bands, pieces, strict=True)]),
        *rest,
    ]


def _convs(nodes: list[Node]) -> list[Conv]:
    return [node for node in nodes if isinstance(node, Conv)]


def _pays_to_join(members: list[Conv], target: Target) -> bool:
    """For the last of them, which follows the depthwise layer."""
    first, passed = members[0], members[-2].output
    if _bytes(passed) <= JOIN_SHARE * target.l2_bytes * target.threads:
        return False
    computed = sum(_bytes(_band(members, each)[0].output) for each in _regions(members, len(members) - 2, target))
    multiply_adds = (computed - _bytes(first.output)) / _bytes(passed) * first.weight[0].size
    return multiply_adds <= ROUND_TRIP * target.lanes(passed.dtype)


def _takes_images(conv: Conv) -> bool:
    """And has no row of output that sees only padding, which would make a band with no input."""
    span = (conv.weight.shape[2] - 1) * conv.options.dilation[0] + 1
    return is_unlifted(conv) and conv.options.rank == 2 and max(conv.options.padding[0]) < span


def _is_light(node: Node) -> bool:
    if not isinstance(node, Conv) or node.options.groups > 1:
        return False
    return node.weight.shape[2:] == (1, 1) or node.weight.shape[1] <= MAX_STEM_CHANNELS


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _regions(members: list[Conv], depthwise: int, target: Target, holds_output: bool = False) -> list[Region]:
    """Of the last member's output, one for each band. A band `holds_output` in cache too, if a mean is to read it."""
    batch, channels, height, _ = members[-1].output.shape
    runs = [slice(None)]
    if depthwise == len(members) - 1:
        run = _channel_run(batch, channels, target.lanes(members[0].weight.dtype), target)
        runs = [slice(start, min(start + run, channels)) for start in range(0, channels, run)]

    def held_bytes(parts: int) -> int:
        length = ceil_divide(height, parts)
        pieces = _band(members, Region(slice(0, 1), runs[0], slice((height - length) // 2, (height + length) // 2)))
        return sum(_bytes(piece.output) for piece in (pieces if holds_output else pieces[:-1]))

    parts = next((n for n in range(1, height) if held_bytes(n) <= BAND_SHARE * target.l2_bytes), height)
    if batch * len(runs) < target.threads or (parts > 1 and batch * len(runs) % target.threads):
        parts = min(round_up(parts, target.threads), height)
    cuts = [slice(height * part // parts, height * (part + 1) // parts) for part in range(parts)]
    return [Region(slice(image, image + 1), run, rows) for image, rows, run in product(range(batch), cuts, runs)]


def _channel_run(batch: int, channels: int, lanes: int, target: Target) -> int:
    """A narrower one may share more evenly among the threads. It needs the registers for a microkernel that wide."""

    def busiest(run: int) -> int:
        lengths = [min(run, channels - start) for start in range(0, channels, run)] * batch
        ends = [len(lengths) * thread // target.threads for thread in range(target.threads + 1)]
        return max(sum(lengths[start:end]) for start, end in pairwise(ends))

    wide, narrow = CHANNEL_VECTORS * lanes, (CHANNEL_VECTORS - 1) * lanes
    return narrow if target.registers >= 32 and busiest(narrow) * NARROW_COST < busiest(wide) else wide


def _band(members: list[Conv], region: Region) -> list[Conv]:
    """The pieces that make this region of the last member's output."""
    pieces: list[Conv] = []
    images, filters, rows = region.images, region.channels, range(region.rows.start, region.rows.stop)
    for conv in reversed(members):
        options, (_, _, height, width) = conv.options, conv.x.shape
        top = rows.start * options.stride[0] - options.padding[0][0]
        bottom = top + (len(rows) - 1) * options.stride[0] + (conv.weight.shape[2] - 1) * options.dilation[0] + 1
        seen, part = (
            range(max(top, 0), min(bottom, height)),
            itemgetter((images, filters, slice(rows.start, rows.stop))),
        )
        weight, padding = conv.weight[filters], ((seen.start - top, bottom - seen.stop), options.padding[1])
        groups = len(weight) if options.groups > 1 else 1
        if conv is members[0]:
            channels = filters if options.groups > 1 else slice(None)
            x = conv.x.viewed(itemgetter((images, channels, slice(seen.start, seen.stop))))
        else:
            shape = 1, groups * weight.shape[1], len(seen), width
            x = Value(shape, weight.dtype, dense_strides(shape, "channels_last"))
        operands = {value: Term.of(conv.beside_output(value).viewed(part)) for value in conv.inputs[1:]}
        piece = replace(
            conv,
            x=x,
            output=pieces[0].x if pieces else conv.output.viewed(part),
            lift=np.asarray,
            weight=weight,
            bias=conv.bias[filters],
            epilogue=conv.epilogue and conv.epilogue.replaced(operands),
            options=replace(options, weight_shape=weight.shape, padding=padding, groups=groups),
        )
        pieces, rows = [piece, *pieces], seen
    return pieces
