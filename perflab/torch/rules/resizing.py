"""Resizing of images and volumes."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from perflab.core.layout import Shape
from perflab.network.nodes import Elementwise, Node, Unary
from perflab.network.values import Term, Value
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.torch.rules.site import Rule, Site, Unsupported


def upsample_nearest(site: Site, x: Value, size: Any, scales: Sequence[float] | None) -> list[Node]:
    """By a power of two it is a broadcast copy. By other factors, torch's rounding decides which pixel is nearest."""
    axes = list(zip(x.shape[2:], site.output.shape[2:], strict=True))
    if not all(factor >= 1 and math.log2(factor).is_integer() for factor in scales or (b / a for a, b in axes)):
        raise Unsupported("its factor is not a power of two")
    split: Shape = *x.shape[:2], *(length for a, b in axes for length in (a, b // a))
    repeated = x.viewed(itemgetter((slice(None), slice(None), *[slice(None), None] * len(axes))))
    target = site.output.viewed(lambda array: array.reshape(split))
    return [Elementwise(site.name, (site.operator,), target, Term.of(repeated))]


def upsample_trilinear3d(site: Site, x: Value, size: Any, align_corners: bool, scales: Any) -> list[Node]:
    return [Unary(*site.heading, x, lambda x, _: UpsampleProblem.forward_of(x, size, scales, align_corners, False))]


RULES: dict[str, Rule] = {
    **{f"upsample_nearest{rank}d.vec": upsample_nearest for rank in (2, 3)},
    "upsample_trilinear3d.vec": upsample_trilinear3d,
}
