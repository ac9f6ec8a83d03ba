"""Products of matrices."""

import numpy as np

from perflab.network.nodes import Conv, Node
from perflab.network.values import Value
from perflab.ops.conv.problem import ConvOptions
from perflab.torch.rules.site import Rule, Site, Unsupported, bias_of, constant_of


def _product(site: Site, x: Value, rows: np.ndarray, bias: Value | None) -> list[Node]:
    """A 1x1 conv whose channels are the last axis."""
    if rows.ndim != 2 or not 1 <= len(x.shape) <= 4:
        raise Unsupported("it is not a product of up to four axes with a matrix")
    filters, missing = rows[:, :, None, None], (None,) * (4 - len(x.shape))
    options, shift = ConvOptions.checked(filters.shape, 1, 0, 1, 1), bias_of(bias, len(rows), x)
    return [Conv(*site.heading, x, filters, shift, options, lambda a: a[missing].transpose(0, 3, 1, 2))]


def linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> list[Node]:
    return _product(site, x, constant_of(weight, "weight"), bias)


def matmul(site: Site, x: Value, other: Value) -> list[Node]:
    return _product(site, x, constant_of(other, "second factor").T, None)


def addmm(site: Site, bias: Value, x: Value, other: Value) -> list[Node]:
    return _product(site, x, constant_of(other, "second factor").T, bias)


RULES: dict[str, Rule] = {
    "linear": linear,
    "matmul": matmul,
    "mm": matmul,
    "addmm": addmm,
}
