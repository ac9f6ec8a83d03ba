"""Gives each tensor that stays inside a pass a place in one arena. Two may overlap if they are never alive together."""

from collections.abc import Collection, Sequence
from typing import Any

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.core.layout import Shape, round_up
from perflab.core.problem import Spec
from perflab.network.choice import Choice
from perflab.network.nodes import Conv, Elementwise, Node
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
    lives |= {each: range(at, at + 1) for at, node in enumerate(nodes) for each in choice.temporaries(node)}
    homes = {root: root for root in lives}
    for number, node in enumerate(nodes):
        for spent in _overwritable(node, choice) if node.output in lives else ():
            if spent in homes and lives[home := homes[spent]][-1] == number:
                homes[node.output], lives[home] = home, range(lives[home].start, lives.pop(node.output).stop)
                break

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


def _overwritable(node: Node, choice: Choice) -> list[Value]:
    """The inputs of which each element is read just before the output's is written, and never again.

    Writing over one saves fetching the output's lines, which is a third of such a step's traffic.
    """
    roots, output = [value.root for value in node.inputs], choice.spec(node.output)
    alike = [value for value in node.inputs if roots.count(value) == 1 and choice.spec(value) == output]
    if isinstance(node, Elementwise):
        return alike
    return alike[-1:] if isinstance(node, Conv) and node.inputs[-1] in alike and _adds_inline(node, choice) else []


def _adds_inline(conv: Conv, choice: Choice) -> bool:
    """Whether the microkernel itself adds its one residual."""
    subject: Any = choice.candidate(conv).subject
    epilogue, (_, *operands, output) = conv.with_epilogue(subject[1], choice.target).epilogue, choice.specs(conv)
    is_able = issubclass(subject[0].code, Im2col | DirectChannels)
    adds = is_able and epilogue and epilogue.inline and epilogue.inline.addend
    return bool(adds) and operands[-1] == output == Spec.dense(output.shape, output.dtype, "channels_last")
