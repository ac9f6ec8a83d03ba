"""The two stages of a norm's statistics, without their arrays.

Threads share the blocks of pixels, and each block gives every channel's count, mean and sum of squared deviations.
These are then pooled for each group of channels. No sum of squares is ever taken about zero, so a large mean costs no
accuracy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perflab.core.arguments import check_floats
from perflab.core.layout import Layout, Shape, ceil_divide
from perflab.core.problem import Problem, Spec

# A block is read twice, and so must stay in a core's cache. Its size must not depend on the machine or the threads,
# since it orders the additions.
BLOCK_ELEMENTS, MIN_PIXELS, MAX_PIXELS = 16384, 64, 1024


@dataclass(frozen=True)
class BlockMoments(Problem):
    """From (N, C, D, H, W) to (N, 3 * blocks, C)."""

    input_shape: Shape
    dtype: np.dtype
    layout: Layout

    operation = "block_moments"

    @staticmethod
    def of_arguments(x: Spec) -> BlockMoments:
        check_floats(x=x)
        return BlockMoments(x.shape, x.dtype, x.layout)

    @property
    def block(self) -> Shape:
        """Rows and columns, within one plane."""
        _, channels, _, height, width = self.input_shape
        pixels = min(max(BLOCK_ELEMENTS // channels, MIN_PIXELS), MAX_PIXELS)
        return min(max(pixels // width, 1), height), min(width, pixels)

    @property
    def counts(self) -> Shape:
        """Of blocks, along each axis."""
        return tuple(map(ceil_divide, self.input_shape[2:], (1, *self.block)))

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.input_shape, self.dtype, self.layout),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense((self.input_shape[0], 3 * math.prod(self.counts), self.input_shape[1]), self.dtype),)

    @property
    def flops(self) -> int:
        return 4 * math.prod(self.input_shape)


@dataclass(frozen=True)
class GroupMoments(Problem):
    """From those to (N, 2, C): for each channel, its group's mean and 1 / sqrt(variance + eps)."""

    input_shape: Shape
    groups: int
    eps: float
    dtype: np.dtype

    operation = "group_moments"

    @staticmethod
    def of_arguments(blocks: Spec, groups: int, eps: float) -> GroupMoments:
        check_floats(blocks=blocks)
        return GroupMoments(blocks.shape, groups, eps, blocks.dtype)

    @cached_property
    def inputs(self) -> tuple[Spec, ...]:
        return (Spec.dense(self.input_shape, self.dtype),)

    @cached_property
    def outputs(self) -> tuple[Spec, ...]:
        return (Spec.dense((self.input_shape[0], 2, self.input_shape[2]), self.dtype),)

    @property
    def options(self) -> tuple[object, ...]:
        return self.groups, self.eps

    def random_inputs(self, seed: int = 0) -> list[np.ndarray]:
        """Counts and squares are positive."""
        return [array + 1 for array in super().random_inputs(seed)]

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.input_shape)
