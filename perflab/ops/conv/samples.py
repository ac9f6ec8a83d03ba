"""Conv problems to check on, and to calibrate on: the kinds of layer that networks have, at shapes none fixes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from perflab.core.layout import LAYOUTS
from perflab.core.sampling import log_uniform, sized_for
from perflab.ops.conv.problem import ConvOptions, ConvProblem

SAMPLES = {"cpu": 700, "cuda": 300}
# Larger problems teach the model nothing new, and would make calibration slow.
MAX_FLOPS = 4e8
MAX_BYTES = 12 << 20
# Except for a few, which price traffic beyond the last cache.
LARGE_SHARE, LARGE_BYTES = 0.04, range(12 << 20, 48 << 20)
# Layers as they run inside a large model, with weights enough for their coming from memory to show.
COLD_SAMPLES, COLD_WEIGHTS = 80, range(1 << 16, 3 << 20)
KINDS = {"pointwise": 0.28, "3x3": 0.22, "depthwise": 0.27, "other": 0.08, "stem": 0.04, "grouped": 0.11}


def samples(rng: np.random.Generator, device: str) -> list[ConvProblem]:
    problems = sized_for(device, [_sample(rng) for _ in range(SAMPLES[device])], rng)
    return problems + [_cold_sample(rng) for _ in range(COLD_SAMPLES if device == "cpu" else 0)]


def awkward() -> Iterator[ConvProblem]:
    """Axes that all differ, sizes that divide by nothing, and every option."""
    channels = (5, 7, 1), (16, 16, 1), (6, 9, 3), (5, 5, 5), (38, 38, 19)
    geometries = (1, "same", 1), (1, 0, 1), (2, 1, 1), ((2, 1), ((0, 2), (1, 0)), 1), (1, "same", (1, 2))
    for side, (inputs, filters, groups), geometry, layout in product(
        ((3, 3), (1, 1), (5, 5), (7, 7), (2, 3)), channels, geometries, LAYOUTS[::-1]
    ):
        options = ConvOptions.checked((filters, inputs // groups, *side), *geometry, groups)
        yield ConvProblem.of(options, (2, inputs, 8, 9), "float32", layout, prepared=False)


def _sample(rng: np.random.Generator) -> ConvProblem:
    kind = _kind(KINDS, rng)
    large = kind in ("pointwise", "depthwise") and rng.random() < LARGE_SHARE
    while True:
        problem = _draw(kind, rng)
        if problem.flops <= MAX_FLOPS and problem.least_bytes in (LARGE_BYTES if large else range(MAX_BYTES)):
            return problem


def _cold_sample(rng: np.random.Generator) -> ConvProblem:
    kind = _kind({"pointwise": 0.35, "3x3": 0.65}, rng)
    while True:
        problem = _draw(kind, rng)
        if problem.flops <= MAX_FLOPS and math.prod(problem.weight_shape) in COLD_WEIGHTS:
            return replace(problem, layout="channels_last", prepared=True, cold=True)


def _kind(chances: dict[str, float], rng: np.random.Generator) -> str:
    """By its number, since NumPy drops a Ctrl-C that lands while it makes a string."""
    return list(chances)[rng.choice(len(chances), p=list(chances.values()))]


def _draw(kind: str, rng: np.random.Generator) -> ConvProblem:
    between = partial(log_uniform, rng)

    def channels(most: int) -> int:
        count, multiple = between(6, most), int(rng.choice([1, 8, 16, 32], p=[0.1, 0.3, 0.3, 0.3]))
        return -(-count // multiple) * multiple if count > 8 else count

    def sometimes(chance: float) -> bool:
        return rng.random() < chance

    pixels, stride, dilation, groups = between(5, 130), 2 if sometimes(0.25) else 1, 1, 1
    if kind == "pointwise":
        shape = channels(1600), channels(1600), 1, 1
        pixels = 1 if sometimes(0.12) else pixels
    elif kind == "3x3":
        inputs = channels(640)
        shape = inputs if sometimes(0.5) else channels(640), inputs, 3, 3
        stride = 2 if sometimes(0.4) else 1
        dilation = between(2, 24) if stride == 1 and sometimes(0.25) else 1
    elif kind == "depthwise":
        groups, side = channels(1400), int(rng.choice([3, 5, 7], p=[0.42, 0.36, 0.22]))
        shape, dilation = (groups * (2 if sometimes(0.04) else 1), 1, side, side), 2 if sometimes(0.08) else 1
    elif kind == "stem":
        side = int(rng.choice([3, 5, 7]))
        shape, pixels, stride = ((channels(96), between(1, 4), side, side), between(32, 260), 1 + sometimes(0.7))
    elif kind == "grouped":
        groups, width = between(2, 64), 2 ** between(1, 4) if sometimes(0.6) else 2 * between(1, 24)
        shape = groups * width, width, 3, 3
    else:
        shape, dilation = (channels(300), channels(300), between(1, 7), between(1, 7)), between(1, 3)
    padding = [dilation * (side // 2) for side in shape[2:]]
    width = pixels if sometimes(0.8) else between(5, 130)
    input_shape = between(2, 8) if sometimes(0.15) else 1, shape[1] * groups, pixels, width
    options = ConvOptions.checked(shape, stride, padding, dilation, groups)
    return ConvProblem.of(options, input_shape, np.float32, LAYOUTS[rng.integers(2)], prepared=sometimes(0.75))
