"""Resizing of signals, images and volumes."""

from collections.abc import Sequence
from functools import partial

from perflab.core.problem import Spec
from perflab.network.nodes import Node
from perflab.network.resizing import Resize
from perflab.network.values import Value
from perflab.ops.upsample.interpolate_problem import LINEAR_MODES, InterpolateProblem, wide_pixels
from perflab.torch.rules.site import Rule, Site

Scales = Sequence[float] | None


def _resize(site: Site, x: Value, mode: str, align_corners: bool | None, scales: Scales) -> list[Node]:
    if site.output.shape == x.shape and not scales:
        return site.copy(x)
    size = None if scales else site.output.shape[2:]
    options = mode, align_corners, False, wide_pixels(x.shape, x.steps)
    return [Resize(*site.heading, x, InterpolateProblem.of(Spec.dense(x.shape, x.dtype), size, scales, *options))]


def nearest(mode: str, site: Site, x: Value, size: Sequence[int] | None, scales: Scales) -> list[Node]:
    return _resize(site, x, mode, None, scales)


def linear(
    mode: str, site: Site, x: Value, size: Sequence[int] | None, align_corners: bool, scales: Scales
) -> list[Node]:
    return _resize(site, x, mode, align_corners, scales)


RULES: dict[str, Rule] = {
    **{f"upsample_nearest{rank}d.vec": partial(nearest, "nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d.vec": partial(nearest, "nearest-exact") for rank in (1, 2, 3)},
    **{f"upsample_{mode}{rank}d.vec": partial(linear, mode) for rank, mode in enumerate(LINEAR_MODES, 1)},
}
