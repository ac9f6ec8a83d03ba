"""Where each output sample lies among the input's, along one axis. Worked out once, in float64."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perflab.backends.cpu.memory import check_fits
from perflab.ops.upsample.edges import EXTENSIONS, folded, moved_inside
from perflab.ops.upsample.splines import Taps, spline_taps

# Numbers for each tap that are alive at once while a table is made.
_TEMPORARIES = 8


class Neighbours(NamedTuple):
    """Output i is `low_weight[i] * x[low[i]] + high_weight[i] * x[high[i]]`.

    An output that falls on a sample takes half of it twice. A weight of zero would turn an infinity into NaN.
    """

    low: np.ndarray
    high: np.ndarray
    low_weight: np.ndarray
    high_weight: np.ndarray


@dataclass(frozen=True)
class Axis:
    """Output i lies at `step * (i + shift) + origin` in the input, and is a spline of this `order` there.

    `mode` is SciPy's name for what lies beyond the ends. `radius` is that of a cubic's prefilter, if it has one.
    """

    inputs: int
    outputs: int
    step: float = 1.0
    shift: float = 0.0
    origin: float = 0.0
    order: int = 1
    mode: str = "nearest"
    radius: int = 0

    @staticmethod
    def of(inputs: int, outputs: int, scale_factor: float | None, align_corners: bool) -> Axis:
        """With the coordinates of torch's linear modes."""
        if inputs == outputs:
            return Axis(inputs, outputs)
        if align_corners:
            return Axis(inputs, outputs, (inputs - 1) / (outputs - 1) if outputs > 1 else 0.0)
        return Axis(inputs, outputs, 1 / scale_factor if scale_factor else inputs / outputs, 0.5, -0.5)

    @property
    def is_kept(self) -> bool:
        """Whether each output is the input in its place. Without its prefilter, a cubic blurs even then."""
        blurs = self.order == 3 and not self.radius and (self.inputs > 1 or self.mode == "grid-constant")
        starts_alike = self.step * self.shift + self.origin == 0
        return self.inputs == self.outputs and starts_alike and (self.step == 1 or self.outputs == 1) and not blurs

    @cached_property
    def doubles(self) -> bool:
        """Outputs fall a quarter before and after each input, or repeat it. A doubled length alone does not say so."""
        if self.outputs != 2 * self.inputs or self.step != 0.5 or not self.has_neighbours:
            return False
        outputs = np.arange(self.outputs)
        doubled = np.clip(outputs / 2 - 0.25, 0, self.inputs - 1) if self.order else outputs // 2
        return np.array_equal(self.positions(), doubled)

    @property
    def most_taps(self) -> int:
        return self.order + 1 + 2 * self.radius

    @cached_property
    def has_neighbours(self) -> bool:
        """Whether each output lies between two adjacent inputs, and needs no others."""
        if self.order == 1 and self.mode in ("grid-constant", "grid-wrap"):
            coordinates = _snapped(self.coordinates())
            return bool(coordinates.min() >= 0 and coordinates.max() <= self.inputs - 1)
        return self.order < 2

    def coordinates(self) -> np.ndarray:
        """They may lie beyond the ends."""
        check_fits("the coordinate workspace", (_TEMPORARIES, self.most_taps, self.outputs), np.dtype(np.float64))
        return self.step * (np.arange(self.outputs) + self.shift) + self.origin

    def positions(self) -> np.ndarray:
        """The coordinates within the input, for an axis that `has_neighbours`. They are whole for order 0."""
        moved = moved_inside(self.coordinates(), self.inputs, self.mode)
        return folded(_snapped(moved) if self.order else np.floor(moved + 0.5), self.inputs, EXTENSIONS[self.mode])

    def inside(self) -> range:
        """The outputs that are sampled. The others are the constant.

        As in SciPy, "constant" allows nothing for rounding: a coordinate one bit beyond the end is outside.
        """
        if self.mode == "constant":
            coordinates = self.coordinates()
            sampled = np.flatnonzero((coordinates >= 0) & (coordinates <= self.inputs - 1))
        elif self.mode == "grid-constant" and self.order == 0:
            nearest = np.floor(self.coordinates() + 0.5)
            sampled = np.flatnonzero((nearest >= 0) & (nearest < self.inputs))
        elif self.mode == "grid-constant":
            sampled = np.flatnonzero(np.diff(self.taps.start))
        else:
            return range(self.outputs)
        return range(int(sampled[0]), int(sampled[-1]) + 1) if len(sampled) else range(0)

    def neighbours(self, dtype: np.dtype) -> Neighbours:
        positions = self.positions()
        low, high = np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64)
        share = np.where(low == high, 0.5, positions - low)
        return Neighbours(low, high, (1 - share).astype(dtype), share.astype(dtype))

    @cached_property
    def taps(self) -> Taps:
        """The inputs of each output, however many they are."""
        if self.order == 0:
            return spline_taps(self.positions(), self.inputs, 1, "nearest", 0)
        positions = _snapped(moved_inside(self.coordinates(), self.inputs, self.mode))
        return spline_taps(positions, self.inputs, self.order, self.mode, self.radius)

    @cached_property
    def contributors(self) -> Taps:
        """The transpose of `neighbours`: the outputs that each input reached."""
        check_fits("the coordinate workspace", (_TEMPORARIES, self.inputs), np.dtype(np.float64))
        low, high, low_weight, high_weight = self.neighbours(np.dtype(np.float64))
        between, inputs = low != high, np.arange(self.inputs)
        # Positions never decrease, so an input's outputs are consecutive: those just below it, then the rest.
        order = np.argsort(np.concatenate([high[between], low]), kind="stable")
        weights = np.concatenate([high_weight[between], np.where(between, low_weight, 1.0)])[order]
        first, end = np.searchsorted(high, inputs), np.searchsorted(low, inputs, side="right")
        return Taps(first, np.concatenate([[0], np.cumsum(end - first)]), weights, np.zeros(self.inputs))


class Floored(Axis):
    """The coordinates of torch's nearest modes. They are rounded to float32 before they are rounded down."""

    def coordinates(self) -> np.ndarray:
        return np.floor(super().coordinates().astype(np.float32)).astype(np.float64)


def _snapped(positions: np.ndarray) -> np.ndarray:
    """The step was rounded. A position that only this keeps from being whole would read a second sample."""
    whole = np.rint(positions)
    return np.where(abs(positions - whole) <= 4 * np.spacing(abs(whole) + 1), whole, positions)
