"""The definition of trilinear resampling, in float64: a two-tap blend along each axis in turn."""

import numpy as np

from perflab.ops.upsample.problem import UpsampleProblem


def reference(problem: UpsampleProblem, source: np.ndarray) -> np.ndarray:
    volume = source.astype(np.float64)
    for position, axis in enumerate(problem.axes, start=2):
        low, high, *weights = axis.neighbours(volume.dtype)
        low_weight, high_weight = (weight.reshape(-1, 1, 1, 1, 1) for weight in weights)
        lines = np.moveaxis(volume, position, 0)
        with np.errstate(invalid="ignore"):
            if problem.backward:
                result = np.zeros((axis.inputs, *lines.shape[1:]))
                for i, line in enumerate(lines):
                    result[low[i]] += low_weight[i] * line
                    result[high[i]] += high_weight[i] * line
            else:
                result = low_weight * lines[low] + high_weight * lines[high]
        volume = np.moveaxis(result, 0, position)
    return volume
