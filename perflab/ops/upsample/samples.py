"""Resampling problems to check on, and to calibrate on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from perflab.core.layout import LAYOUTS
from perflab.core.problem import Spec
from perflab.core.sampling import log_uniform, sized_for
from perflab.ops.upsample.interpolate_problem import LINEAR_MODES, ArgmaxProblem, InterpolateProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.zoom_problem import ResampleProblem, ZoomProblem

SAMPLES = {"cpu": 120, "cuda": 50}
# For each of the other spellings, whose kernels are mostly the same.
FEWER_SAMPLES = {"cpu": 48, "cuda": 12}
FLOAT32 = np.dtype(np.float32)
# The plain kernels take nanoseconds for each element, and are timed on these too.
MAX_ELEMENTS = 1_500_000
# A few problems are larger, to price traffic beyond the last cache.
LARGE_SHARE, LARGE_ELEMENTS = 0.08, range(4_000_000, 12_000_000)


def samples(backward: bool, rng: np.random.Generator, device: str) -> list[UpsampleProblem]:
    return sized_for(device, [_sample(rng, backward) for _ in range(SAMPLES[device])], rng)


def awkward(backward: bool) -> Iterator[UpsampleProblem]:
    """Axes that all differ, and that grow, shrink, double and stay."""
    sizes = (7, 5, 38), (6, 10, 38), (7, 3, 11), (3, 5, 19), (1, 1, 1)
    for size, align_corners, layout in product(sizes, (False, True), LAYOUTS[::-1]):
        yield UpsampleProblem(backward, (2, 3, 3, 5, 19), size, None, align_corners, FLOAT32, layout)


def _sample(rng: np.random.Generator, backward: bool) -> UpsampleProblem:
    allowed = LARGE_ELEMENTS if rng.random() < LARGE_SHARE else range(MAX_ELEMENTS)
    while True:
        shape = 1, log_uniform(rng, 1, 96), *(log_uniform(rng, 2, most) for most in (40, 80, 120))
        doubled = rng.random() < 0.45
        scales = [2.0] * 3 if doubled else 2 ** (rng.uniform(-2, 2) + rng.uniform(-0.4, 0.4, 3))
        size = tuple(max(int(length * scale), 1) for length, scale in zip(shape[2:], scales, strict=True))
        if math.prod(shape) + shape[1] * math.prod(size) in allowed:
            align_corners = not doubled and rng.random() < 0.3
            return UpsampleProblem(backward, shape, size, None, align_corners, FLOAT32, LAYOUTS[rng.integers(2)])


def interpolate_samples(rng: np.random.Generator, device: str) -> list[InterpolateProblem]:
    """Mostly images, since the trilinear samples are all volumes."""
    problems = []
    for _ in range(2 * FEWER_SAMPLES[device]):
        x, size = _images_or_volumes(rng, most_channels=256)
        mode = "nearest" if rng.random() < 0.4 else LINEAR_MODES[len(size) - 1]
        problems.append(InterpolateProblem.of(x, size, None, mode, None))
    return sized_for(device, problems, rng)


def argmax_samples(rng: np.random.Generator, device: str) -> list[ArgmaxProblem]:
    drawn = (_images_or_volumes(rng, most_channels=40) for _ in range(3 * FEWER_SAMPLES[device] // 2))
    return sized_for(device, [ArgmaxProblem.of_logits(x, size, None, False) for x, size in drawn], rng)


def zoom_samples(rng: np.random.Generator, device: str) -> list[ZoomProblem]:
    """Cubic splines, which only the CPU has. The other orders are as in `interpolate`."""
    problems: list[ZoomProblem] = []
    while len(problems) < (FEWER_SAMPLES[device] // 2 if device == "cpu" else 0):
        x, size = _images_or_volumes(rng, most_channels=8)
        if math.prod(x.shape) + x.shape[1] * math.prod(size) < MAX_ELEMENTS // 3:
            factors = 1, 1, *np.divide(size, x.shape[2:])
            problems.append(ZoomProblem.of(x, factors, None, 3, "nearest", 0.0, True, True))
    return problems


def awkward_interpolations(backward: bool = False) -> Iterator[InterpolateProblem]:
    for trilinear, rank in product(awkward(False), (3, 2, 1)):
        x = Spec.dense((*trilinear.input_shape[:2], *trilinear.input_shape[-rank:]), FLOAT32, trilinear.layout)
        mode = "nearest-exact" if trilinear.align_corners else LINEAR_MODES[rank - 1]
        yield replace(InterpolateProblem.of(x, trilinear.size[-rank:], None, mode, None), backward=backward)


def awkward_argmaxes() -> Iterator[ArgmaxProblem]:
    for trilinear in awkward(False):
        yield ArgmaxProblem.of_logits(trilinear.inputs[0], trilinear.size, None, trilinear.align_corners)


def awkward_zooms() -> Iterator[ZoomProblem]:
    edges = ("constant", False), ("nearest", True), ("grid-wrap", True)
    for order, (mode, grid_mode), layout in product((1, 3, 0), edges, LAYOUTS[::-1]):
        x = Spec.dense((2, 3, 3, 5, 19), FLOAT32, layout)
        yield ZoomProblem.of(x, (1, 1, 2.3, 0.6, 2), None, order, mode, 0.25, True, grid_mode)


def awkward_resamplings() -> Iterator[ResampleProblem]:
    """Grids that run backwards and beyond the ends."""
    for order, mode in product((1, 3, 0), ("nearest", "constant", "mirror")):
        x = Spec.dense((3, 5, 19), FLOAT32)
        yield ResampleProblem.of(x, (7, 4, 31), (0.4, -1.3, 0.7), (-0.3, 4.1, -1.6), order, mode, 0.25, None)


def _images_or_volumes(rng: np.random.Generator, most_channels: int) -> tuple[Spec, tuple[int, ...]]:
    """An input, and the size to take it to."""
    allowed = LARGE_ELEMENTS if rng.random() < LARGE_SHARE else range(MAX_ELEMENTS)
    limits = (200, 260) if rng.random() < 0.7 else (40, 80, 120)
    while True:
        shape = 1, log_uniform(rng, 2, most_channels), *(log_uniform(rng, 4, most) for most in limits)
        scale = 2.0 if rng.random() < 0.4 else 2 ** rng.uniform(-1.5, 3)
        size = tuple(int(length * scale) for length in shape[2:])
        if math.prod(shape) + shape[1] * math.prod(size) in allowed:
            return Spec.dense(shape, FLOAT32, LAYOUTS[rng.integers(2)]), size
