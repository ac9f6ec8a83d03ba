"""Finds the means over an image's pixels, however they are spelt, and moves averages ahead of 1x1 convs."""

import math
from dataclasses import replace

from perflab.core.layout import Shape, dense_strides
from perflab.core.problem import Spec
from perflab.network.nodes import Conv, Elementwise, Network, Node, Unary
from perflab.network.values import Value, stand_in
from perflab.ops.pool.problem import PoolProblem, Windows

# Averaging a channel of the input costs about as much as applying so many filters to it.
MIN_FILTERS = 16
# A pool's vectors run along the channels, so it needs enough of them, and a layout that is ours to choose.
MIN_CHANNELS = 16


def average_of(node: Node) -> PoolProblem | None:
    """The node's problem, if it is an average pool of a batch of images or volumes."""
    if not isinstance(node, Unary) or node.arrays[0].shape != node.x.shape:
        return None
    problem = node.problem([Spec.of(stand_in(value.shape, value.dtype, value.steps)) for value in node.arrays], False)
    return problem if isinstance(problem, PoolProblem) and problem.averages else None


def averaging(mean: Node, x: Value, output: Value, last: Windows) -> Unary:
    """A pool in the `mean`'s name. It has the `last` windows along the columns, and adaptive ones on other axes."""

    def pose(x: Spec, output: Spec) -> PoolProblem:
        return PoolProblem(x.shape, True, (*map(Windows, output.shape[2:-1]), last), x.dtype, x.layout, output.layout)

    return Unary(mean.name, mean.parts, output, x, pose)


def with_pools(network: Network) -> Network:
    """A mean over flattened or permuted pixels becomes a pool, and so does one that takes their axes in turn.

    The first of those turns may be left with no reader.
    """
    # For each mean along some axes of an image's pixels, that image.
    images: dict[Value, Value] = {}
    nodes, shared = list(network.nodes), network.shared()
    for place, node in enumerate(nodes):
        if not (isinstance(node, Elementwise) and node.rows and (x := _averaged_by(node))):
            continue
        image = images.get(x.root, x.root)
        suits_a_pool = len(image.shape) in (4, 5) and image.shape[1] >= MIN_CHANNELS and image not in shared
        if not suits_a_pool or image.dtype != node.output.dtype or x.root in network.written:
            continue
        if _keeps_only_channels(x, node.rows.axes):
            output = node.output.reshaped((*image.shape[:2], *[1] * (len(image.shape) - 2)))
            nodes[place] = averaging(node, image, output, Windows(1))
        elif x is x.root and min(node.rows.axes) >= 2 and node.output.root.shape[:2] == x.shape[:2]:
            images[node.output.root] = image
    return replace(network, nodes=nodes)


def _averaged_by(formula: Elementwise) -> Value | None:
    """The tensor of which it is just the mean."""
    if not formula.rows or formula.term.function != "divide":
        return None
    total, count = formula.term.arguments
    if total.function not in ("sum", "wide_sum") or not isinstance(x := total.arguments[0].operand, Value):
        return None
    is_mean = x.shape == formula.rows.shape and count.operand == math.prod(x.shape[axis] for axis in formula.rows.axes)
    return x if is_mean and formula.output.shape == formula.rows.kept_shape else None


def _keeps_only_channels(x: Value, reduced: Shape) -> bool:
    """Whether this view of a whole tensor has, beside the `reduced` axes, that tensor's first two in their order."""
    root, lying = x.root, x.placement()
    kept = [axis for number, axis in enumerate(zip(lying.shape, lying.steps, strict=True)) if number not in reduced]
    leading = zip(root.shape[:2], root.steps, strict=False)
    return x.is_whole and [axis for axis in kept if axis[0] > 1] == [axis for axis in leading if axis[0] > 1]


def averaged_first(network: Network) -> Network:
    """As in DenseNet's transitions. Both are linear, and the bias passes through any average that has no padding."""
    nodes, shared, readers = list(network.nodes), network.shared(), network.reads()
    for place in range(len(nodes) - 1):
        conv, pool = nodes[place : place + 2]
        if not (isinstance(conv, Conv) and isinstance(pool, Unary) and pool.x is conv.output and _is_pointwise(conv)):
            continue
        problem = average_of(pool)
        if not problem or any(each.padding for each in problem.windows) or readers[pool.x] != 1 or pool.x in shared:
            continue
        shape = (*conv.x.shape[:2], *problem.output_shape[2:])
        if 2 * math.prod(shape) <= math.prod(conv.x.shape) and pool.output.shape == problem.output_shape:
            pooled = Value(shape, conv.x.dtype, dense_strides(shape, "channels_last"))
            nodes[place] = replace(pool, x=conv.x, output=pooled)
            nodes[place + 1] = replace(conv, x=pooled, output=pool.output)
    return replace(network, nodes=nodes)


def is_unlifted(conv: Conv) -> bool:
    """Whether its x is a batch of images or volumes as it stands, which a linear layer's is not."""
    lifted = conv.x.viewed(conv.lift)
    return (lifted.shape, lifted.steps) == (conv.x.shape, conv.x.steps)


def _is_pointwise(conv: Conv) -> bool:
    return conv.is_pointwise and is_unlifted(conv) and len(conv.weight) >= MIN_FILTERS * conv.options.groups
