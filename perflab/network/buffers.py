"""Gives each tensor that stays inside a pass a place in one arena. Two may overlap if they are never alive together."""

from collections.abc import Collection, Sequence
from typing import Any

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.core.layout import Shape, round_up
from perflab.core.problem import Spec
from perflab.network.choice import Choice
from perflab.network.nodes import Conv, Node
from perflab.network.values import Value
from perflab.ops.conv.cpu.direct_channels import DirectChannels
from perflab.ops.conv.cpu.gemm_im2col import Im2col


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


def arrange(nodes: Sequence[Node], shared: Collection[Value], choice: Choice) -> tuple[dict[Value, int], int]:
    """Each one's offset, and the arena's size, in bytes. The largest go first, each into the lowest gap that holds it.

    So the pass keeps returning to the same low addresses, which are the likeliest to be in a cache.
    """
    lives = {root: life for root, life in lifetimes(nodes).items() if root not in shared}
    homes = {root: root for root in lives}
    for number, node in enumerate(nodes):
        residual = _overwritable(node, choice) if isinstance(node, Conv) and node.output in lives else None
        if residual in homes and lives[home := homes[residual]][-1] == number:
            homes[node.output], lives[home] = home, range(lives[home].start, lives.pop(node.output).stop)

    sizes = {
        root: round_up(extent(root.shape, choice.spec(root).steps) * root.dtype.itemsize, CACHE_LINE) for root in lives
    }
    offsets: dict[Value, int] = {}
    for root in sorted(lives, key=lambda root: -sizes[root]):
        life, offset = lives[root], 0
        rivals = [other for other in offsets if lives[other].start < life.stop and life.start < lives[other].stop]
        for other in sorted(rivals, key=offsets.__getitem__):
            if offset + sizes[root] <= offsets[other]:
                break
            offset = max(offset, offsets[other] + sizes[other])
        offsets[root] = offset
    size = max((offsets[root] + sizes[root] for root in offsets), default=0)
    return {root: offsets[home] for root, home in homes.items()}, size


def _overwritable(conv: Conv, choice: Choice) -> Value | None:
    """Its residual, if the microkernel reads each element of that just before it writes the output's.

    Writing over it then saves fetching the output's lines, which is a third of such a layer's traffic.
    """
    subject: Any = choice.candidate(conv).subject
    epilogue, (_, *operands, output) = conv.with_epilogue(subject[1], choice.target).epilogue, choice.specs(conv)
    adds_inline = (
        epilogue and epilogue.inline and epilogue.inline.addend and issubclass(subject[0].code, Im2col | DirectChannels)
    )
    is_alike = operands == [output] and output == Spec.dense(output.shape, output.dtype, "channels_last")
    return conv.inputs[1] if adds_inline and is_alike and conv.inputs[1] is not conv.x.root else None
