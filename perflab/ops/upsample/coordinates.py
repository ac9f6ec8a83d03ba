"""Where each output sample lies among the input's, along one axis. Worked out once, in float64."""

from typing import NamedTuple

import numpy as np


class Neighbours(NamedTuple):
    """Output i is `low_weight[i] * x[low[i]] + high_weight[i] * x[high[i]]`.

    An output that falls on a sample takes half of it twice. A weight of zero would turn an infinity into NaN.
    """

    low: np.ndarray
    high: np.ndarray
    low_weight: np.ndarray
    high_weight: np.ndarray


class Contributors(NamedTuple):
    """The transpose: input i reached the outputs `first[i]`, `first[i] + 1`, and so on, with the weights
    `weight[start[i]:start[i + 1]]`."""

    first: np.ndarray
    start: np.ndarray
    weight: np.ndarray


class Axis(NamedTuple):
    """Output i lies at `step * (i + shift) - shift` in the input, but not before its first sample."""

    inputs: int
    outputs: int
    step: float
    shift: float

    @staticmethod
    def of(inputs: int, outputs: int, scale_factor: float | None, align_corners: bool) -> "Axis":
        if inputs == outputs:
            return Axis(inputs, outputs, 1.0, 0.0)
        if align_corners:
            return Axis(inputs, outputs, (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0, 0.0)
        return Axis(inputs, outputs, 1 / scale_factor if scale_factor else inputs / outputs, 0.5)

    @property
    def doubles(self) -> bool:
        """Outputs fall a quarter before and after each input. A doubled length alone does not say so."""
        return self == (self.inputs, 2 * self.inputs, 0.5, 0.5)

    def positions(self) -> np.ndarray:
        positions = np.clip(self.step * (np.arange(self.outputs) + self.shift) - self.shift, 0, self.inputs - 1)
        # The step was rounded. A position that only this keeps from being whole would read a second sample.
        whole = np.rint(positions)
        return np.where(abs(positions - whole) <= 4 * np.spacing(whole + 1), whole, positions)

    def neighbours(self, dtype: np.dtype) -> Neighbours:
        positions = self.positions()
        low, high = np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64)
        share = np.where(low == high, 0.5, positions - low)
        return Neighbours(low, high, (1 - share).astype(dtype), share.astype(dtype))

    def contributors(self, dtype: np.dtype) -> Contributors:
        low, high, low_weight, high_weight = self.neighbours(np.dtype(np.float64))
        between, inputs = low != high, np.arange(self.inputs)
        # Positions never decrease, so an input's outputs are consecutive: those just below it, then the rest.
        order = np.argsort(np.concatenate([high[between], low]), kind="stable")
        weights = np.concatenate([high_weight[between], np.where(between, low_weight, 1.0)])[order]
        first, end = np.searchsorted(high, inputs), np.searchsorted(low, inputs, side="right")
        return Contributors(first, np.concatenate([[0], np.cumsum(end - first)]), weights.astype(dtype))
