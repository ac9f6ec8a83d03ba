"""The definitions of conv and of its transpose, in float64."""

import math

import numpy as np

from perflab.ops.conv.problem import ConvProblem
from perflab.ops.conv.transposed import TransposedProblem


def reference(problem: ConvProblem, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """Each output gathers from its window."""
    batch, _, *size = problem.output_shape
    grouped = (batch, problem.groups, problem.channels, math.prod(size))
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), *problem.padding))
    filters = weight.astype(np.float64).reshape(problem.groups, problem.filters, *weight.shape[1:])
    total = np.zeros((batch, problem.groups, problem.filters, math.prod(size)))
    with np.errstate(invalid="ignore", over="ignore"):
        for tap in np.ndindex(*problem.filter_size):
            seen = padded[_under(tap, problem, size)]
            total += np.ascontiguousarray(filters[..., *tap]) @ seen.reshape(grouped)
    return _with_bias(total.reshape(problem.output_shape), bias)


def transposed_reference(
    problem: TransposedProblem, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
) -> np.ndarray:
    """Each input scatters over its window, and the padding is then cut off."""
    (batch, channels, *size), groups = problem.input_shape, problem.groups
    grouped = x.astype(np.float64).reshape(batch, groups, channels // groups, math.prod(size))
    filters = weight.astype(np.float64).reshape(groups, channels // groups, *weight.shape[1:]).swapaxes(1, 2)
    total = np.pad(np.zeros(problem.output_shape), ((0, 0), (0, 0), *problem.padding))
    with np.errstate(invalid="ignore", over="ignore"):
        for tap in np.ndindex(*weight.shape[2:]):
            products = np.ascontiguousarray(filters[..., *tap]) @ grouped
            total[_under(tap, problem, size)] += products.reshape(*total.shape[:2], *size)
    kept = (slice(before, before + n) for (before, _), n in zip(problem.padding, problem.output_shape[2:], strict=True))
    return _with_bias(total[:, :, *kept], bias)


def _under(tap: tuple[int, ...], problem: ConvProblem | TransposedProblem, size: list[int]) -> tuple[slice, ...]:
    """Where one tap falls, as the window takes `size` places."""
    axes = zip(tap, problem.dilation, problem.stride, size, strict=True)
    return slice(None), slice(None), *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, d, s, n in axes)


def _with_bias(total: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    return total if bias is None else total + bias.reshape(-1, *[1] * (total.ndim - 2))
