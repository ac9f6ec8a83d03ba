"""Norms, and other formulas with a weight for each channel."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from perflab.fusion.torch_formulas import parametric_relu
from perflab.network.nodes import Node, Unary
from perflab.network.values import Term, Value
from perflab.ops.moments.problem import BlockMoments, GroupMoments
from perflab.torch.rules.reductions import Along
from perflab.torch.rules.site import Rule, Site, Unsupported, by_channel, constant_of


def batch_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> list[Node]:
    if training or mean is None or variance is None:
        raise Unsupported("it takes its statistics from the batch")
    with np.errstate(all="ignore"):
        scale = 1 / np.sqrt(constant_of(variance, "variance").astype(np.float64) + eps)
        scale *= 1 if weight is None else constant_of(weight, "weight")
        shift = (0 if bias is None else constant_of(bias, "bias")) - constant_of(mean, "mean") * scale
    site.operator = "batch_norm"
    return site.formula(Term.of(x) * by_channel(x, scale) + by_channel(x, shift))


def group_norm(
    site: Site,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> list[Node]:
    """Two steps take the statistics. What is left is a formula, which the activation after it joins."""
    if not 3 <= len(x.shape) <= 5:
        raise Unsupported("it does not have one to three spatial axes")
    (batch, channels, *size), heading = x.shape, site.heading[:2]
    volume = x.viewed(itemgetter((slice(None), slice(None), *[None] * (3 - len(size)))))
    (of_blocks,) = BlockMoments(volume.shape, x.dtype, "channels_first").outputs
    blocks = Value(of_blocks.shape, x.dtype, of_blocks.steps)
    moments = Value((batch, 2, channels), x.dtype, (2 * channels, channels, 1))
    mean, factor = (moments.viewed(itemgetter((slice(None), row, ..., *[None] * len(size)))) for row in (0, 1))
    term = (Term.of(x) - mean) * factor
    term = term if weight is None else term * by_channel(x, constant_of(weight, "weight"))
    term = term if bias is None else term + by_channel(x, constant_of(bias, "bias"))
    return [
        Unary(*heading, blocks, volume, lambda x, _: BlockMoments.of_arguments(x)),
        Unary(*heading, moments, blocks, lambda blocks, _: GroupMoments.of_arguments(blocks, groups, eps)),
        *site.formula(term),
    ]


def instance_norm(
    site: Site,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    from_input: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = False,
) -> list[Node]:
    if not from_input:
        return batch_norm(site, x, weight, bias, mean, variance, False, momentum, eps)
    if mean or variance:
        raise Unsupported("it updates running statistics")
    return group_norm(site, x, x.shape[1], weight, bias, eps)


def layer_norm(
    site: Site,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = False,
) -> list[Node]:
    site.operator = "layer_norm"
    along = Along(x, range(-len(shape), 0))
    deviation = Term.of(x) - along.mean(Term.of(x))
    term = _normalised(deviation, along, eps, weight)
    return along.nodes(site, term if bias is None else term + bias)


def rms_norm(
    site: Site, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> list[Node]:
    along = Along(x, range(-len(shape), 0))
    return along.nodes(
        site, _normalised(Term.of(x), along, float(np.finfo(x.dtype).eps) if eps is None else eps, weight)
    )


def _normalised(term: Term, along: Along, eps: float, weight: Value | None) -> Term:
    term = term * Term("reciprocal", Term("sqrt", along.mean(Term("square", term)) + eps))
    return term if weight is None else term * weight


def prelu(site: Site, x: Value, weight: Value) -> list[Node]:
    return site.formula(parametric_relu(Term.of(x), by_channel(x, constant_of(weight, "weight"))))


RULES: dict[str, Rule] = {
    "batch_norm": batch_norm,
    "_native_batch_norm_legit_no_training": lambda site, x, weight, bias, mean, variance, momentum, eps: batch_norm(
        site, x, weight, bias, mean, variance, False, momentum, eps
    ),
    "layer_norm": layer_norm,
    "native_layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "prelu": prelu,
    "instance_norm": instance_norm,
    "group_norm": group_norm,
}
