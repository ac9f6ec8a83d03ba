"""Does less arithmetic around 1x1 convs, which mix the channels of each pixel alike.

A resize mixes the pixels of each channel alike, so the two can change places. Decoders enlarge their levels, join them
and mix the channels. Mixing each level first takes a quarter of the work or less.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from perflab.network.nodes import Conv, Elementwise, Network, Node
from perflab.network.placement import Inexpressible
from perflab.network.pooling import is_unlifted
from perflab.network.resizing import Resize
from perflab.network.values import Term, Value

# About so many multiply-adds take as long as writing one element beyond the core's caches and reading it back.
MULTIPLY_ADDS_PER_ELEMENT = 48


class _Share(NamedTuple):
    """The `source` is these `channels` of a conv's input."""

    source: Value
    channels: slice


def ahead_of_resizes(network: Network) -> Network:
    """What was resized and joined is left with no reader."""
    reads, writers = network.reads(), defaultdict[Value, list[Node]](list)
    for node in network.nodes:
        writers[node.output.root].append(node)

    def resize_to_pass(conv: Conv, source: Value) -> Resize | None:
        resize = writers[source][0] if len(writers[source]) == reads[source] == 1 else None
        return resize if isinstance(resize, Resize) and _pays(conv, resize) else None

    def rewritten(node: Node) -> list[Node]:
        if not (isinstance(node, Conv) and _mixes_channels(node) and is_unlifted(node) and reads[node.x] == 1):
            return [node]
        shares = _shares(node.x, writers[node.x])
        resizes = [resize_to_pass(node, share.source) for share in shares]
        # One conv can take the sum as its epilogue. A second at full size would add a tensor.
        return _split(node, shares, resizes) if any(resizes) and resizes.count(None) <= 1 else [node]

    return replace(network, nodes=[each for node in network.nodes for each in rewritten(node)])


def _mixes_channels(conv: Conv) -> bool:
    return conv.is_pointwise and conv.options.groups == 1


def _shares(x: Value, writers: list[Node]) -> list[_Share]:
    """The tensors that were joined along the channels to make `x`, or else `x` itself."""
    shares, whole = [], x.placement()
    for writer in writers:
        part = writer.output.placement()
        is_slice = part.steps == whole.steps and part.shape[:1] + part.shape[2:] == x.shape[:1] + x.shape[2:]
        if not (isinstance(writer, Elementwise) and writer.copied and is_slice):
            return [_Share(x, slice(None))]
        first = part.shift // whole.steps[1] if part.shift else 0
        shares.append(_Share(writer.copied, slice(first, first + part.shape[1])))
    return shares


def _pays(conv: Conv, resize: Resize) -> bool:
    """The resize then has the conv's filters for channels, and its result may take a pass of its own to finish."""
    channels, filters = resize.x.shape[1], len(conv.weight)
    saved = channels * filters * (1 - math.prod(resize.x.shape) / math.prod(resize.output.shape))
    return saved > MULTIPLY_ADDS_PER_ELEMENT * max(1.5 * filters - channels, 0)


def _split(conv: Conv, shares: list[_Share], resizes: list[Resize | None]) -> list[Node]:
    """The share that stays at full size goes last, with the bias. A resize leaves a bias as it is."""
    nodes, terms = list[Node](), list[Term]()
    for share, resize in sorted(zip(shares, resizes, strict=True), key=lambda pair: pair[1] is None):
        x, weight = resize.x if resize else share.source, conv.weight[:, share.channels]
        mixed = Value.dense((x.shape[0], len(weight), *x.shape[2:]), x.dtype)
        bias = conv.bias if len(terms) == len(shares) - 1 else np.zeros_like(conv.bias)
        options = replace(conv.options, weight_shape=weight.shape)
        nodes.append(Conv(conv.name, conv.parts, mixed, x, weight, bias, options))
        if resize:
            traced = replace(resize.traced, input_shape=mixed.shape)
            nodes.append(replace(resize, x=mixed, traced=traced, output=Value.dense(conv.output.shape, x.dtype)))
        terms.append(Term.of(nodes[-1].output))
    return [*nodes, Elementwise(conv.name, ("add",), conv.output, reduce(Term.__add__, reversed(terms)))]


def composed(network: Network) -> Network:
    """Two 1x1 convs with nothing between them are one, where that has fewer weights. The first may be on tokens."""
    reads, nodes, makers = network.reads(), dict(enumerate(network.nodes)), dict[Value, int]()
    for place, node in enumerate(network.nodes):
        if not (isinstance(node, Conv) and _mixes_channels(node)):
            continue
        before = makers.get(node.x.root) if reads[node.x.root] == 1 else None
        if before is not None and isinstance(first := nodes[before], Conv) and (both := _composition(first, node)):
            nodes[place] = both
            del nodes[before]
        makers[node.output] = place
    return replace(network, nodes=list(nodes.values()))


def _composition(first: Conv, second: Conv) -> Conv | None:
    (middle, channels), filters = first.weight.shape[:2], len(second.weight)
    if not is_unlifted(second) or second.x.shape[1] != middle or filters * channels >= middle * (channels + filters):
        return None
    pixels = second.x.shape[0], *second.x.shape[2:]

    def like_second(image: Value) -> Value:
        by_pixel = image.permuted(0, *range(2, len(image.shape)), 1)
        return by_pixel.reshaped((*pixels, image.shape[1])).permuted(0, len(pixels), *range(1, len(pixels)))

    try:
        if not (second.x.is_whole and like_second(first.arrays[-1]).placement().is_same_as(second.x.placement())):
            return None
        x = like_second(first.arrays[0])
    except Inexpressible:
        return None
    inner, outer = (conv.weight.reshape(len(conv.weight), -1).astype(np.float64) for conv in (first, second))
    with np.errstate(all="ignore"):
        weight, bias = (each.astype(x.dtype) for each in (outer @ inner, outer @ first.bias + second.bias))
    if not all(map(_is_ordinary, (inner, outer, weight, bias))):
        return None
    weight = weight.reshape(filters, channels, *second.weight.shape[2:])
    options = replace(second.options, weight_shape=weight.shape)
    return Conv(second.name, first.parts + second.parts, second.output, x, weight, bias, options)


def _is_ordinary(weights: np.ndarray) -> bool:
    """Far enough from float32's limits that neither order of the products overflows or vanishes by them."""
    largest = np.abs(weights).max()
    return bool(largest == 0 or 1e-9 < largest < 1e9)
