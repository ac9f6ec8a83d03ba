"""torch's other operators as nodes. Each rule takes the site of the call, and then the operator's own arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np

from perflab.core.arguments import per_axis
from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.torch_formulas import parametric_relu
from perflab.network.nodes import Conv, Elementwise, Node, Unary
from perflab.network.values import Term, Value, View
from perflab.ops.conv.problem import ConvOptions
from perflab.ops.conv.transposed import TransposedOptions, TransposedProblem
from perflab.ops.moments.problem import BlockMoments, GroupMoments
from perflab.ops.pool.problem import PoolProblem, Windows
from perflab.ops.upsample.problem import UpsampleProblem


class Unsupported(Exception):
    """Why torch must run an operator."""


@dataclass
class Site:
    """`paddings` has, for each tensor that is another with zeros around it, that other and the zeros' widths."""

    name: str
    operator: str
    output: Value
    paddings: dict[Value, tuple[Value, Sequence[int]]]

    @property
    def heading(self) -> tuple[str, tuple[str, ...], Value]:
        return self.name, (self.operator,), self.output

    def formula(self, term: Term) -> list[Node]:
        return [Elementwise(*self.heading, term)]


def _constant(value: Value, what: str) -> np.ndarray:
    if value.constant is None:
        raise Unsupported(f"its {what} is computed during the pass")
    return value.constant


def _bias(bias: Value | None, filters: int, x: Value) -> np.ndarray:
    array = np.zeros((), x.dtype) if bias is None else _constant(bias, "bias")
    if array.ndim > 1:
        raise Unsupported("its bias has several axes")
    return np.broadcast_to(array, filters).copy()


def _as_image(x: Value, spatial_axes: int) -> View:
    """Adds the batch and the rows, where they are left out."""
    batch = None if len(x.shape) == spatial_axes + 1 else slice(None)
    return itemgetter((batch, slice(None), None) if spatial_axes == 1 else (batch,))


def _each(given: Any, spatial_axes: int, rows: int = 0) -> tuple[Any, ...]:
    """One number stands for every axis. Where there are no rows, `rows` is their setting."""
    each = per_axis("", given, spatial_axes)
    return (rows, *each) if spatial_axes == 1 else each


def conv(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> list[Node]:
    filters, axes = _constant(weight, "weight"), len(weight.shape) - 2
    filters = filters[:, :, None] if axes == 1 else filters
    padding = padding if isinstance(padding, str) else _each(padding, axes)
    options = ConvOptions.checked(filters.shape, _each(stride, axes, 1), padding, _each(dilation, axes, 1), groups)
    name, parts, output = site.heading
    if x in site.paddings and len(site.paddings[x][1]) <= 2 * axes:
        x, widths = site.paddings[x]
        last_axis_first = np.reshape((*widths, *[0] * 6)[: 2 * options.rank], (-1, 2))
        sides = np.add(options.padding, last_axis_first[::-1]).tolist()
        options, parts = replace(options, padding=tuple(map(tuple, sides))), ("pad", *parts)
    return [Conv(name, parts, output, x, filters, _bias(bias, len(filters), x), options, _as_image(x, axes))]


def conv_transpose(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> list[Node]:
    """A conv for each phase, which writes its share of the result."""
    filters, axes = _constant(weight, "weight"), len(weight.shape) - 2
    filters, lift = filters[:, :, None] if axes == 1 else filters, _as_image(x, axes)
    geometry = _each(stride, axes, 1), _each(padding, axes), _each(output_padding, axes)
    options = TransposedOptions.checked(filters.shape, *geometry, groups, _each(dilation, axes, 1))
    x, output = x.viewed(lift), site.output.viewed(lift)
    problem, shift = TransposedProblem.of(options, x.shape, x.dtype, "channels_last"), _bias(bias, output.shape[1], x)
    everywhere = Value.of(np.broadcast_to(_by_channel(output, shift).constant, output.shape))  # type: ignore[arg-type]
    nodes: list[Node] = [Elementwise(*site.heading[:2], output, Term.of(everywhere))] * problem.has_bare_outputs
    for phase in problem.phases:
        source, target = x.viewed(itemgetter(phase.inputs)), output.viewed(itemgetter(phase.outputs))
        own = ConvOptions(phase.problem.weight_shape, *phase.problem.options)
        nodes.append(Conv(*site.heading[:2], target, source, phase.filters(filters), shift, own))
    return nodes


def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
    *cudnn_settings: bool,
) -> list[Node]:
    """Traced and decomposed graphs have this one operator for every conv."""
    site.operator = f"conv{'_transpose' if transposed else ''}{len(weight.shape) - 2}d"
    if transposed:
        return conv_transpose(site, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(site, x, weight, bias, stride, padding, dilation, groups)


def _product(site: Site, x: Value, rows: np.ndarray, bias: Value | None) -> list[Node]:
    """A 1x1 conv whose channels are the last axis."""
    if rows.ndim != 2 or not 1 <= len(x.shape) <= 4:
        raise Unsupported("it is not a product of up to four axes with a matrix")
    filters, missing = rows[:, :, None, None], (None,) * (4 - len(x.shape))
    options, shift = ConvOptions.checked(filters.shape, 1, 0, 1, 1), _bias(bias, len(rows), x)
    return [Conv(*site.heading, x, filters, shift, options, lambda a: a[missing].transpose(0, 3, 1, 2))]


def linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> list[Node]:
    return _product(site, x, _constant(weight, "weight"), bias)


def matmul(site: Site, x: Value, other: Value) -> list[Node]:
    return _product(site, x, _constant(other, "second factor").T, None)


def addmm(site: Site, bias: Value, x: Value, other: Value) -> list[Node]:
    return _product(site, x, _constant(other, "second factor").T, bias)


def _by_channel(x: Value, array: np.ndarray) -> Value:
    shape = (-1, *[1] * (len(x.shape) - 2)) if x.shape else ()
    return Value.of(array.astype(x.dtype).reshape(shape))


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
        scale = 1 / np.sqrt(_constant(variance, "variance").astype(np.float64) + eps)
        scale *= 1 if weight is None else _constant(weight, "weight")
        shift = (0 if bias is None else _constant(bias, "bias")) - _constant(mean, "mean") * scale
    site.operator = "batch_norm"
    return site.formula(Term.of(x) * _by_channel(x, scale) + _by_channel(x, shift))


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
    term = term if weight is None else term * _by_channel(x, _constant(weight, "weight"))
    term = term if bias is None else term + _by_channel(x, _constant(bias, "bias"))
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


def prelu(site: Site, x: Value, weight: Value) -> list[Node]:
    return site.formula(parametric_relu(Term.of(x), _by_channel(x, _constant(weight, "weight"))))


def _pooling(site: Site, x: Value, averages: bool, windows: Sequence[Windows], output: Value) -> list[Node]:
    def pose(x: Spec, output: Spec) -> PoolProblem:
        return PoolProblem(x.shape, averages, tuple(windows), x.dtype, x.layout, output.layout)

    return [Unary(site.name, (site.operator,), output, x, pose, _as_image(x, len(windows)))]


def _windows(site: Site, size: Any, stride: Any, padding: Any, dilation: Any, counts_padding: bool) -> list[Windows]:
    """The output's shape already says whether the last window may hang over the edge."""
    outputs = _pooled_size(site)
    settings = (_each(each, len(outputs)) for each in (size, stride or size, padding, dilation, counts_padding))
    return list(map(Windows, outputs, *settings))


def _pooled_size(site: Site) -> Shape:
    return site.output.shape[-3 if site.operator.endswith("3d") else -2 :]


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


def over_pixels(site: Site, x: Value, dim: Any = None, keepdim: bool = False) -> list[Node]:
    """A mean or a maximum of each channel of an image or a volume."""
    spatial = list(range(2, len(x.shape)))
    if len(spatial) not in (2, 3) or sorted(axis % len(x.shape) for axis in dim or ()) != spatial:
        raise Unsupported("it does not reduce over the pixels of an image")
    output = site.output if keepdim else site.output.viewed(itemgetter((..., *[None] * len(spatial))))
    return _pooling(site, x, site.operator == "mean", [Windows(1)] * len(spatial), output)


def cat(site: Site, tensors: Sequence[Value], dim: int = 0) -> list[Node]:
    """A copy into each slice of the result. Folding then has the layers before write there themselves."""
    before, start, nodes = (slice(None),) * (dim % len(site.output.shape)), 0, list[Node]()
    for tensor in tensors:
        target = site.output.viewed(itemgetter((*before, slice(start, start := start + tensor.shape[dim]))))
        nodes.append(Elementwise(site.name, (site.operator,), target, Term.of(tensor)))
    return nodes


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


LAYERS: dict[str, Callable[..., list[Node]]] = {
    **{f"conv{rank}d": conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": conv_transpose for rank in (1, 2, 3)},
    "convolution": convolution,
    "_convolution": convolution,
    "linear": linear,
    "matmul": matmul,
    "mm": matmul,
    "addmm": addmm,
    "batch_norm": batch_norm,
    "_native_batch_norm_legit_no_training": lambda site, x, weight, bias, mean, variance, momentum, eps: batch_norm(
        site, x, weight, bias, mean, variance, False, momentum, eps
    ),
    "prelu": prelu,
    "instance_norm": instance_norm,
    "group_norm": group_norm,
    **{f"max_pool{rank}d": max_pool for rank in (2, 3)},
    **{f"avg_pool{rank}d": avg_pool for rank in (2, 3)},
    **{f"adaptive_{kind}_pool{rank}d": adaptive_pool for kind in ("avg", "max") for rank in (2, 3)},
    "mean": over_pixels,
    "amax": over_pixels,
    "cat": cat,
    "concat": cat,
    **{f"upsample_nearest{rank}d.vec": upsample_nearest for rank in (2, 3)},
    "upsample_trilinear3d.vec": upsample_trilinear3d,
}
