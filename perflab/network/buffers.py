"""Gives each tensor that stays inside a pass a place in one arena. Two may overlap if they are never alive together."""

from collections.abc import Collection, Sequence

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.core.layout import Shape, round_up
from perflab.network.nodes import Node
from perflab.network.values import Value


def lifetimes(nodes: Sequence[Node]) -> dict[Value, range]:
    """For each root that is not a constant, the numbers of the nodes from its first use to its last."""
    lives: dict[Value, range] = {}
    for number, node in enumerate(nodes):
        for root in (value.root for value in (*node.inputs, node.output) if value.root.constant is None):
            lives[root] = range(lives[root].start if root in lives else number, number + 1)
    return lives


def extent(shape: Shape, steps: Shape) -> int:
    """The elements from an array's first to its last."""
    return 1 + sum((length - 1) * step for length, step in zip(shape, steps, strict=True))


def arrange(
    nodes: Sequence[Node], shared: Collection[Value], steps: dict[Value, Shape]
) -> tuple[dict[Value, int], int]:
    """Each one's offset, and the arena's size, in bytes. The largest go first, each into the lowest gap that holds it.

    So the pass keeps returning to the same low addresses, which are the likeliest to be in a cache.
    """
    lives = {root: life for root, life in lifetimes(nodes).items() if root not in shared}
    sizes = {r: round_up(extent(r.shape, steps.get(r, r.steps)) * r.dtype.itemsize, CACHE_LINE) for r in lives}
    offsets: dict[Value, int] = {}
    for root in sorted(lives, key=lambda root: -sizes[root]):
        life, offset = lives[root], 0
        rivals = [other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[root] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[root] = offset
    return offsets, max((offsets[root] + sizes[root] for root in offsets), default=0)
