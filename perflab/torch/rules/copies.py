"""Operators that only move elements. Each is some copies between views, of which folding removes what it can."""

from collections.abc import Sequence
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np

from perflab.network.nodes import Node
from perflab.network.values import Value
from perflab.torch.rules.site import Rule, Site, Unsupported


def _part(x: Value, axis: int, part: slice) -> Value:
    return x.viewed(itemgetter((*[slice(None)] * axis, part)))


def cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> list[Node]:
    axis, start, nodes = dim % len(site.output.shape), 0, list[Node]()
    for tensor in _rejoined(tensors, axis):
        end = start + tensor.shape[axis]
        nodes += site.copy(tensor, _part(site.output, axis, slice(start, end)))
        start = end
    return nodes


def _rejoined(tensors: Sequence[Value], axis: int) -> list[Value]:
    """Neighbouring slices of one tensor, as `chunk` gives them, are one slice again."""
    joined = [tensors[0]]
    for tensor in tensors[1:]:
        last, own = joined[-1].placement(), tensor.placement()
        following = last._replace(shape=own.shape, shift=last.shift + last.shape[axis] * last.steps[axis])
        if tensor.root is joined[-1].root and own == following:
            shape = *own.shape[:axis], last.shape[axis] + own.shape[axis], *own.shape[axis + 1 :]
            joined[-1] = tensor.at(last._replace(shape=shape))
        else:
            joined.append(tensor)
    return joined


def stack(site: Site, tensors: Sequence[Value], dim: int = 0) -> list[Node]:
    before = [slice(None)] * (dim % len(site.output.shape))
    return cat(site, [tensor.viewed(itemgetter((*before, None))) for tensor in tensors], dim)


def reshape(site: Site, x: Value, *arguments: Any) -> list[Node]:
    """Where torch has to copy. One that is a view never comes here."""
    return site.copy(site.reshaped(x, site.output.shape))


def pixel_shuffle(site: Site, x: Value, factor: int) -> list[Node]:
    *_, channels, height, width = x.shape
    blocks = site.reshaped(x, (_images(x), channels // factor**2, factor, factor, height, width))
    return reshape(site, blocks.permuted(0, 1, 4, 2, 5, 3))


def pixel_unshuffle(site: Site, x: Value, factor: int) -> list[Node]:
    *_, channels, height, width = x.shape
    blocks = site.reshaped(x, (_images(x), channels, height // factor, factor, width // factor, factor))
    return reshape(site, blocks.permuted(0, 1, 3, 5, 2, 4))


def _images(x: Value) -> int:
    return int(np.prod(x.shape[:-3]))


def channel_shuffle(site: Site, x: Value, groups: int) -> list[Node]:
    batch, channels, *size = x.shape
    grouped = x.reshaped((batch, groups, channels // groups, *size))
    return reshape(site, grouped.permuted(0, 2, 1, *range(3, len(grouped.shape))))


def flip(site: Site, x: Value, dims: Sequence[int]) -> list[Node]:
    return site.copy(x.viewed(lambda array: np.flip(array, tuple(dims))) if x.shape else x)


def repeat(site: Site, x: Value, repeats: Sequence[int]) -> list[Node]:
    lengths = (1,) * (len(repeats) - len(x.shape)) + x.shape
    single = x.reshaped(tuple(each for length in lengths for each in (1, length)))
    return reshape(
        site, single.broadcast_to(tuple(each for pair in zip(repeats, lengths, strict=True) for each in pair))
    )


def roll(site: Site, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> list[Node]:
    if not dims:
        raise Unsupported("it rolls the flattened tensor")
    moves = []
    for axis, length in enumerate(x.shape):
        shift = sum(each for each, dim in zip(shifts, dims, strict=True) if dim % len(x.shape) == axis) % length
        wrapped = [(slice(length - shift, None), slice(shift))] if shift else []
        moves.append([(slice(length - shift), slice(shift, None)), *wrapped])
    nodes = []
    for pairs in product(*moves):
        source, target = zip(*pairs, strict=True)
        nodes += site.copy(x.viewed(itemgetter(source)), site.output.viewed(itemgetter(target)))
    return nodes


def pad(site: Site, x: Value, widths: Sequence[int], mode: str = "constant", value: float | None = None) -> list[Node]:
    """The middle is a copy, which folding removes. The margins are then filled in axis by axis, from what is there."""
    sides = {len(x.shape) - 1 - n: (widths[2 * n], widths[2 * n + 1]) for n in range(len(widths) // 2)}
    if min(widths, default=0) < 0:
        raise Unsupported("it crops")
    middle = [slice(None)] * len(x.shape)
    for axis, (before, _) in sides.items():
        middle[axis] = slice(before, before + x.shape[axis])
    nodes = site.copy(x, site.output.viewed(itemgetter((..., *middle))))
    for axis, (before, after) in sides.items():
        middle[axis] = slice(None)
        padded, length = site.output.viewed(itemgetter(tuple(middle))), x.shape[axis]
        inner = _part(padded, axis, slice(before, before + length))
        sources = {
            "reflect": (slice(before, 0, -1), slice(-2, -2 - after, -1)),
            "replicate": (slice(1), slice(-1, None)),
            "circular": (slice(length - before, None), slice(after)),
        }
        for side, margin in enumerate((slice(before), slice(before + length, None))):
            if (before, after)[side]:
                is_filled = mode == "constant"
                source = (
                    Value.of(np.array(value or 0, x.dtype)) if is_filled else _part(inner, axis, sources[mode][side])
                )
                nodes += site.copy(source, _part(padded, axis, margin))
    return nodes


RULES: dict[str, Rule] = {
    **dict.fromkeys(("cat", "concat", "concatenate"), cat),
    "stack": stack,
    **dict.fromkeys(("reshape", "reshape_as", "flatten", "ravel"), reshape),
    "pixel_shuffle": pixel_shuffle,
    "pixel_unshuffle": pixel_unshuffle,
    "channel_shuffle": channel_shuffle,
    "flip": flip,
    "repeat": repeat,
    "roll": roll,
    "pad": pad,
    "constant_pad_nd": lambda site, x, widths, value=0: pad(site, x, widths, "constant", value),
    **{f"reflection_pad{n}d": lambda site, x, widths: pad(site, x, widths, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": lambda site, x, widths: pad(site, x, widths, "replicate") for n in (1, 2, 3)},
}
