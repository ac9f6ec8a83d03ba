"""The definition of conv2d, in float64."""

import numpy as np

from perflab.ops.conv.problem import ConvProblem


def reference(problem: ConvProblem, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    batch, _, height, width = problem.output_shape
    (stride_y, stride_x), (dilation_y, dilation_x) = problem.stride, problem.dilation
    grouped = (batch, problem.groups, problem.channels, height * width)
    padded = np.pad(x.astype(np.float64), ((0, 0), (0, 0), *problem.padding))
    filters = weight.astype(np.float64).reshape(problem.groups, problem.filters, *weight.shape[1:])
    total = np.zeros((batch, problem.groups, problem.filters, height * width))
    with np.errstate(invalid="ignore", over="ignore"):
        for i, j in np.ndindex(*problem.filter_size):
            seen = padded[:, :, i * dilation_y :: stride_y, j * dilation_x :: stride_x][:, :, :height, :width]
            total += np.ascontiguousarray(filters[..., i, j]) @ seen.reshape(grouped)
    return total.reshape(problem.output_shape) + (0.0 if bias is None else bias[:, None, None])
