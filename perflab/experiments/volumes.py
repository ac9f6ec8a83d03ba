"""Volumes to look at, and a ladder of sizes to time."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from perflab.core.layout import Layout, Shape
from perflab.core.problem import Spec
from perflab.measure.limits import FLOAT32
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.workloads.workload import Layer, Workload

# Shares of each side. Each step is about three times the volume of the last.
LADDER = 0.25, 0.35, 0.5, 0.7, 1.0


def phantom(size: Shape) -> np.ndarray:
    """A ball inside a shell, on a slope: edges show the smoothing, and the slope shows a shift."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in size), indexing="ij", sparse=True)
    radius = np.sqrt(z**2 + y**2 + x**2)
    ball = np.sqrt(z**2 + (y + 0.2) ** 2 + (x - 0.2) ** 2) < 0.3
    return (0.6 * (abs(radius - 0.8) < 0.13) + 0.8 * ball + 0.1 * (x + 1)).astype(np.float32)[None, None]


def size_ladder(shape: Shape, scale: Sequence[float], align_corners: bool, layout: Layout) -> Workload:
    """Forward and backward, on volumes of (C, D, H, W) `shape` and smaller."""
    layers = {}
    for share in LADDER:
        sides = [
            max(round(length * share), math.ceil(1 / factor), 1)
            for length, factor in zip(shape[1:], scale, strict=True)
        ]
        forward = UpsampleProblem.forward_of(
            Spec.dense((1, shape[0], *sides), FLOAT32, layout), None, tuple(scale), align_corners, False
        )
        for direction, problem in (("forward", forward), ("backward", replace(forward, backward=True))):
            name = f"{'x'.join(map(str, sides))} {direction}"
            layers[name] = Layer(name, 1, problem)
    return Workload("volumes", tuple(layers.values()))
