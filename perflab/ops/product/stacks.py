"""Where the matrices of a stack lie."""

from collections.abc import Sequence

import numpy as np

from perflab.core.layout import Shape


def starts_of_matrices(batch: Shape, strides: Sequence[Shape]) -> np.ndarray:
    """A row for each item of the batch, with the offset of its matrix in each array."""
    positions = np.indices((1, *batch)).reshape(len(batch) + 1, -1)[1:].T
    steps = np.array([each[:-2] for each in strides], np.int64).reshape(len(strides), len(batch))
    return np.ascontiguousarray(positions @ steps.T, np.int64)
