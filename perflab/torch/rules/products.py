"""Products of matrices. One with a weight is a 1x1 conv, whose weights are packed once and which has an epilogue."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from perflab.network.nodes import Conv, Node, Product
from perflab.network.values import Term, Value
from perflab.ops.conv.problem import ConvOptions
from perflab.torch.rules.site import Rule, Site, Unsupported, bias_of


def _as_conv(site: Site, x: Value, rows: np.ndarray, bias: Value | None) -> list[Node]:
    """Its channels are the last axis. An image has three others, so any more are merged."""
    if len(x.shape) > 4:
        leading = math.prod(x.shape[:-3]), *x.shape[-3:-1]
        result = site.made((*leading, len(rows)), _as_conv, site.reshaped(x, (*leading, x.shape[-1])), rows, bias)
        return site.copy(result.reshaped(site.output.shape))
    filters, missing = rows[:, :, None, None], (None,) * (4 - len(x.shape))
    options, shift = ConvOptions.checked(filters.shape, 1, 0, 1, 1), bias_of(bias, len(rows), x)
    return [Conv(*site.heading, x, filters, shift, options, lambda a: a[missing].transpose(0, 3, 1, 2))]


def matmul(site: Site, x: Value, other: Value) -> list[Node]:
    if other.constant is not None and len(other.shape) == 2:
        return _as_conv(site, x, other.constant.T, None)
    # A vector is a matrix of one row on the left, and of one column on the right.
    output = site.output
    if len(other.shape) == 1:
        other, output = (each.viewed(itemgetter((..., None))) for each in (other, output))
    if len(x.shape) == 1:
        x, output = (each.viewed(itemgetter((..., None, slice(None)))) for each in (x, output))
    left, right = (each.broadcast_to((*output.shape[:-2], *each.shape[-2:])) for each in (x, other))
    return [Product(*site.heading[:2], output, left, right)]


def linear(site: Site, x: Value, weight: Value, bias: Value | None = None) -> list[Node]:
    return addmm(site, bias, x, weight.permuted(*reversed(range(len(weight.shape)))))


def addmm(site: Site, bias: Value | None, x: Value, other: Value, beta: float = 1, alpha: float = 1) -> list[Node]:
    if alpha == 0:
        raise Unsupported("it ignores its product")
    # With no `beta`, torch does not read the bias, which may hold anything.
    bias = bias if beta else None
    if bias is None and alpha == 1:
        return matmul(site, x, other)
    is_weight = other.constant is not None and len(other.shape) == 2
    if is_weight and bias and bias.constant is not None and len(bias.shape) <= 1 and alpha == beta == 1:
        return _as_conv(site, x, np.asarray(other.constant).T, bias)
    term = Term.of(site.made(site.output.shape, matmul, x, other))
    term = term if alpha == 1 else term * alpha
    return site.formula(term if bias is None else term + (bias if beta == 1 else Term.of(bias) * beta))


def einsum(site: Site, equation: str, tensors: Sequence[Value], path: Any = None) -> list[Node]:
    """Of two tensors. Each axis of the result that only one has is a row, a column, or else one of the batch."""
    if len(tensors) != 2:
        raise Unsupported("it does not have two operands")
    left, right, result = _labels(equation, tensors)
    first, second = (dict(zip(labels, x.shape, strict=True)) for labels, x in zip((left, right), tensors, strict=True))
    summed = [label for label in dict.fromkeys(left + right) if label not in result]
    if len(first) < len(left) or len(second) < len(right) or any(first.get(n) != second.get(n) for n in summed):
        raise Unsupported("it takes a diagonal, or sums along an axis of one operand")
    lengths = dict(zip(result, site.output.shape, strict=True))
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]
    batch = [label for label in result if label in left and label in right]

    def as_matrices(x: Value, labels: list[str], down: list[str], across: list[str]) -> Value:
        x = x.permuted(*map(labels.index, (*batch, *down, *across)))
        sizes = x.shape[len(batch) :]
        return site.reshaped(x, (*x.shape[: len(batch)], math.prod(sizes[: len(down)]), math.prod(sizes[len(down) :])))

    a, b = as_matrices(tensors[0], left, rows, summed), as_matrices(tensors[1], right, summed, columns)
    product = site.made((*(lengths[label] for label in batch), a.shape[-2], b.shape[-1]), matmul, a, b)
    order = [*batch, *rows, *columns]
    return site.copy(product.reshaped(tuple(lengths[label] for label in order)).permuted(*map(order.index, result)))


def _labels(equation: str, tensors: Sequence[Value]) -> list[list[str]]:
    """Of the axes of each operand and of the result. Those that "..." stands for are numbered from the last."""
    operands, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        result = "." + "".join(
            sorted(letter for letter in operands if letter.isalpha() and operands.count(letter) == 1)
        )
    texts = operands.split(",")
    hidden = [len(x.shape) - len(text.replace(".", "")) for text, x in zip(texts, tensors, strict=True)]
    return [
        [each for letter in text for each in (map(str, range(-count, 0)) if letter == "." else [letter])]
        for text, count in zip((*texts, result), (*hidden, max(hidden)), strict=True)
    ]


RULES: dict[str, Rule] = {
    "linear": linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), matmul),
    **dict.fromkeys(("addmm", "baddbmm"), addmm),
    "einsum": einsum,
}
