"""Moves an average ahead of the 1x1 conv before it, as in DenseNet's transitions. The conv then has fewer pixels."""

import math
from collections import Counter
from dataclasses import replace

from perflab.core.layout import dense_strides
from perflab.core.problem import Spec
from perflab.network.nodes import Conv, Network, Node, Unary
from perflab.network.values import Value, stand_in
from perflab.ops.pool.problem import PoolProblem

# Averaging a channel of the input costs about as much as applying so many filters to it.
MIN_FILTERS = 16


def average_of(node: Node) -> PoolProblem | None:
    """The node's problem, if it is an average pool of a batch of images or volumes."""
    if not isinstance(node, Unary) or node.arrays[0].shape != node.x.shape:
        return None
    problem = node.problem([Spec.of(stand_in(value.shape, value.dtype, value.steps)) for value in node.arrays], False)
    return problem if isinstance(problem, PoolProblem) and problem.averages else None


def averaged_first(network: Network) -> Network:
    """Both are linear, and the bias passes through any average that counts no padding."""
    nodes, shared = list(network.nodes), network.shared()
    readers = Counter(value.root for node in nodes for value in node.inputs)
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
