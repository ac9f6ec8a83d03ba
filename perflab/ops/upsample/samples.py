"""Resampling problems to check on, and to calibrate on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from perflab.core.layout import LAYOUTS
from perflab.core.sampling import log_uniform, sized_for
from perflab.ops.upsample.problem import UpsampleProblem

SAMPLES = {"cpu": 120, "cuda": 50}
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
        yield UpsampleProblem(backward, (2, 3, 3, 5, 19), size, None, align_corners, np.dtype("float32"), layout)


def _sample(rng: np.random.Generator, backward: bool) -> UpsampleProblem:
    allowed = LARGE_ELEMENTS if rng.random() < LARGE_SHARE else range(MAX_ELEMENTS)
    while True:
        shape = 1, log_uniform(rng, 1, 96), *(log_uniform(rng, 2, most) for most in (40, 80, 120))
        doubled = rng.random() < 0.45
        scales = [2.0] * 3 if doubled else 2 ** (rng.uniform(-2, 2) + rng.uniform(-0.4, 0.4, 3))
        size = tuple(max(int(length * scale), 1) for length, scale in zip(shape[2:], scales, strict=True))
        if math.prod(shape) + shape[1] * math.prod(size) in allowed:
            align_corners = not doubled and rng.random() < 0.3
            return UpsampleProblem(
                backward, shape, size, None, align_corners, np.dtype("float32"), LAYOUTS[rng.integers(2)]
            )
