"""Pooling."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from perflab.core.arguments import per_axis
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.network.nodes import Node, Unary
from perflab.network.values import Value
from perflab.ops.pool.problem import PoolProblem, Windows
from perflab.torch.rules.site import Rule, Site, Unsupported, as_image


def _pooling(site: Site, x: Value, averages: bool, windows: Sequence[Windows], output: Value) -> list[Node]:
    """A signal is an image of one row."""
    along_each = (Windows(1), *windows) if len(windows) == 1 else tuple(windows)

    def pose(x: Spec, output: Spec) -> PoolProblem:
        return PoolProblem(x.shape, averages, along_each, x.dtype, x.layout, output.layout)

    return [Unary(site.name, (site.operator,), output, x, pose, as_image(x, len(windows)))]


def _windows(site: Site, size: Any, stride: Any, padding: Any, dilation: Any, counts_padding: bool) -> list[Windows]:
    """The output's shape already says whether the last window may hang over the edge."""
    outputs = _pooled_size(site)
    settings = (per_axis("", each, len(outputs)) for each in (size, stride or size, padding, dilation, counts_padding))
    return list(map(Windows, outputs, *settings))


def _pooled_size(site: Site) -> Shape:
    """The operator's name ends in its number of spatial axes, and a "d"."""
    return site.output.shape[-int(site.operator[-2]) :]


def max_pool(
    site: Site, x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Node]:
    return _pooling(site, x, False, _windows(site, size, stride, padding, dilation, False), site.output)


def avg_pool(
    site: Site,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> list[Node]:
    if divisor_override:
        raise Unsupported("it has a divisor of its own")
    return _pooling(site, x, True, _windows(site, size, stride, padding, 1, count_include_pad), site.output)


def adaptive_pool(site: Site, x: Value, size: Any) -> list[Node]:
    return _pooling(site, x, "avg" in site.operator, list(map(Windows, _pooled_size(site))), site.output)


def over_pixels(site: Site, x: Value, averages: bool, keepdim: bool) -> list[Node]:
    """A mean or a maximum of each channel of an image or a volume."""
    axes = len(x.shape) - 2
    output = site.output if keepdim else site.output.viewed(itemgetter((..., *[None] * axes)))
    return _pooling(site, x, averages, [Windows(1)] * axes, output)


RULES: dict[str, Rule] = {
    **{f"max_pool{rank}d": max_pool for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": avg_pool for rank in (1, 2, 3)},
    **{f"adaptive_{kind}_pool{rank}d": adaptive_pool for kind in ("avg", "max") for rank in (1, 2, 3)},
}
