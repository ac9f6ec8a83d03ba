"""Convs and transposed convs."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from perflab.network.nodes import Conv, Elementwise, Node
from perflab.network.values import Term, Value
from perflab.ops.conv.problem import ConvOptions
from perflab.ops.conv.transposed import TransposedOptions, TransposedProblem
from perflab.torch.rules.site import Rule, Site, as_image, bias_of, by_channel, constant_of, each_axis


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
    filters, axes = constant_of(weight, "weight"), len(weight.shape) - 2
    filters = filters[:, :, None] if axes == 1 else filters
    padding = padding if isinstance(padding, str) else each_axis(padding, axes)
    stride, dilation = each_axis(stride, axes, 1), each_axis(dilation, axes, 1)
    options = ConvOptions.checked(filters.shape, stride, padding, dilation, groups)
    name, parts, output = site.heading
    if x in site.paddings and len(site.paddings[x][1]) <= 2 * axes:
        x, widths = site.paddings[x]
        last_axis_first = np.reshape((*widths, *[0] * 6)[: 2 * options.rank], (-1, 2))
        sides = np.add(options.padding, last_axis_first[::-1]).tolist()
        options, parts = replace(options, padding=tuple(map(tuple, sides))), ("pad", *parts)
    return [Conv(name, parts, output, x, filters, bias_of(bias, len(filters), x), options, as_image(x, axes))]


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
    filters, axes = constant_of(weight, "weight"), len(weight.shape) - 2
    filters, lift = filters[:, :, None] if axes == 1 else filters, as_image(x, axes)
    geometry = each_axis(stride, axes, 1), each_axis(padding, axes), each_axis(output_padding, axes)
    options = TransposedOptions.checked(filters.shape, *geometry, groups, each_axis(dilation, axes, 1))
    x, output = x.viewed(lift), site.output.viewed(lift)
    problem, shift = TransposedProblem.of(options, x.shape, x.dtype, "channels_last"), bias_of(bias, output.shape[1], x)
    nodes: list[Node] = []
    if problem.has_bare_outputs:
        everywhere = np.broadcast_to(constant_of(by_channel(output, shift), "bias"), output.shape)
        nodes.append(Elementwise(*site.heading[:2], output, Term.of(Value.of(everywhere))))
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


RULES: dict[str, Rule] = {
    **{f"conv{rank}d": conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": conv_transpose for rank in (1, 2, 3)},
    "convolution": convolution,
    "_convolution": convolution,
}
