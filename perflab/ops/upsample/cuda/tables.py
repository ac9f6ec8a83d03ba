"""The coordinates of the three axes, joined into tables on the GPU."""

import numpy as np

from perflab.backends.cuda import arrays
from perflab.backends.cuda.device import DeviceArray
from perflab.ops.upsample.volumes import Volumes


def neighbour_tables(volumes: Volumes, index_type: np.dtype) -> list[DeviceArray]:
    """Each output's two inputs, and their two weights."""
    axes = [axis.neighbours(volumes.arithmetic) for axis in volumes.axes]
    neighbours = np.concatenate([np.stack([axis.low, axis.high], 1) for axis in axes]).astype(index_type)
    weights = np.concatenate([np.stack([axis.low_weight, axis.high_weight], 1) for axis in axes])
    return [arrays.upload(neighbours, kept=True), arrays.upload(weights, kept=True)]


def contributor_tables(volumes: Volumes, index_type: np.dtype) -> list[DeviceArray]:
    """Each input's first output and where its weights start and end; then the weights."""
    reach, shares = [], np.empty(0, volumes.arithmetic)
    for first, start, weight, _ in (axis.contributors for axis in volumes.axes):
        reach.append(np.stack([first, start[:-1] + len(shares), start[1:] + len(shares)], 1))
        shares = np.concatenate([shares, weight], dtype=shares.dtype)
    return [arrays.upload(np.concatenate(reach).astype(index_type), kept=True), arrays.upload(shares, kept=True)]


def blend_tables(volumes: Volumes, index_type: np.dtype) -> list[DeviceArray]:
    """As `neighbour_tables`, for any edge: the two inputs need not be adjacent, and a bias follows their weights."""
    neighbours, weights = [], []
    for axis in volumes.axes:
        first, start, weight, _ = taps = axis.taps
        counts, padded = np.diff(start), np.append(weight, 0)
        # A single tap is taken twice, at half its weight. An output with none is the constant, and reads no table.
        shares = np.where(counts == 1, 0.5, 1)
        neighbours.append(np.stack([first, (first + counts - 1) % axis.inputs], 1))
        weights.append(
            np.stack([shares * padded[start[:-1]], shares * padded[start[1:] - 1], taps.bias(volumes.cval)], 1)
        )
    tables = np.concatenate(neighbours, dtype=index_type), np.concatenate(weights, dtype=volumes.arithmetic)
    return [arrays.upload(table, kept=True) for table in tables]
