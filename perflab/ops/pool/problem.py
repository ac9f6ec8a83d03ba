"""One 2D or 3D pooling, without its arrays. Plain, adaptive and global pooling differ only in their windows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from perflab.core.arguments import check_floats
from perflab.core.layout import Layout, Shape, ceil_divide
from perflab.core.problem import Problem, Spec


class Windows(NamedTuple):
    """Along one axis. With no `size` the windows are adaptive: they share the input among the `outputs`.

    Such windows may have a `divisor` in place of their lengths, when they are one part of a longer average.
    """

    outputs: int
    size: int = 0
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    counts_padding: bool = False
    divisor: int = 0

    def table(self, inputs: int) -> np.ndarray:
        """For each output: its first input, its number of inputs, and this axis's factor of an average's divisor."""
        at = np.arange(self.outputs, dtype=np.int64)
        if not self.size:
            first = at * inputs // self.outputs
            taps = -(-(at + 1) * inputs // self.outputs) - first
            return np.stack([first, taps, np.full_like(taps, self.divisor) if self.divisor else taps], axis=1)
        start = at * self.stride - self.padding
        skipped = np.maximum(-(start // self.dilation), 0)
        taps = np.minimum(-((start - inputs) // self.dilation), self.size) - skipped
        divisor = np.minimum(inputs + self.padding - start, self.size) if self.counts_padding else taps
        return np.stack([start + skipped * self.dilation, taps, divisor], axis=1)

    def widest(self, inputs: int) -> int:
        return min(self.size, inputs) or ceil_divide(inputs, self.outputs)


@dataclass(frozen=True)
class PoolProblem(Problem):
    input_shape: Shape
    averages: bool
    windows: tuple[Windows, ...]
    dtype: np.dtype
    layout: Layout
    output_layout: Layout

    operation = "pool"

    @staticmethod
    def of_arguments(x: Spec, averages: bool, windows: tuple[Windows, ...]) -> PoolProblem:
        check_floats(x=x)
        return PoolProblem(x.shape, averages, tuple(Windows(*each) for each in windows), x.dtype, x.layout, x.layout)

    @property
    def output_shape(self) -> Shape:
        return (*self.input_shape[:2], *(each.outputs for each in self.windows))

    @property
    def tables(self) -> list[np.ndarray]:
        return [each.table(length) for each, length in zip(self.windows, self.input_shape[2:], strict=True)]

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.input_shape, self.dtype, self.layout),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.output_shape, self.dtype, self.output_layout),)

    @property
    def options(self) -> tuple[object, ...]:
        return self.averages, self.windows

    @property
    def flops(self) -> int:
        return math.prod((*self.output_shape, *map(Windows.widest, self.windows, self.input_shape[2:])))

    def __str__(self) -> str:
        source, result = ("x".join(map(str, shape)) for shape in (self.input_shape, self.output_shape[2:]))
        return f"{'average' if self.averages else 'max'} pool of {source} to {result}, {self.dtype}, {self.layout}"
