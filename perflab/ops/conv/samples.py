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
from perflab.ops.conv.transposed import TransposedOptions, TransposedProblem

# By rank. All ranks run the same kernels, and share their rates.
SAMPLES = {"cpu": {1: 10, 2: 700, 3: 70}, "cuda": {1: 5, 2: 300, 3: 20}}
TRANSPOSED_SAMPLES = 8
# Larger problems teach the model nothing new, and would make calibration slow.
MAX_FLOPS = 4e8
MAX_BYTES = 12 << 20
# Except for a few, which price traffic beyond the last cache.
LARGE_SHARE, LARGE_BYTES = 0.04, range(12 << 20, 48 << 20)
# And a few first layers on volumes, which price it for the kernels that take no 1x1 or depthwise layer.
SCAN_SAMPLES = 10
# Layers as they run inside a large model, with weights enough for their coming from memory to show.
COLD_SAMPLES, COLD_WEIGHTS = 80, range(1 << 16, 3 << 20)
KINDS = {"pointwise": 0.28, "3x3": 0.22, "depthwise": 0.27, "other": 0.08, "stem": 0.04, "grouped": 0.11}


def samples(rank: int, rng: np.random.Generator, device: str) -> list[ConvProblem]:
    problems = sized_for(device, [_sample(rank, rng) for _ in range(SAMPLES[device][rank])], rng)
    if device == "cpu" and rank == 2:
        problems += [_cold_sample(rng) for _ in range(COLD_SAMPLES)]
    if device == "cpu" and rank == 3:
        problems += [_first_layer_of_a_scan(rng) for _ in range(SCAN_SAMPLES)]
    return problems


def transposed_samples(rank: int, rng: np.random.Generator, device: str) -> list[TransposedProblem]:
    """Doublings, by each of the three usual filters."""
    problems = []
    for side in rng.integers(2, 5, TRANSPOSED_SAMPLES).tolist():
        channels, pixels = 16 * log_uniform(rng, 1, 4), log_uniform(rng, *((32, 96) if rank == 2 else (10, 16)))
        shape = channels, channels // 2, *[side] * rank
        options = TransposedOptions.checked(shape, 2, (side - 1) // 2, side % 2, 1, 1)
        problems.append(TransposedProblem.of(options, (1, channels, *[pixels] * rank), "f4", LAYOUTS[rng.integers(2)]))
    return sized_for(device, problems, rng)


def awkward(rank: int) -> Iterator[ConvProblem]:
    """Axes that all differ, sizes that divide by nothing, and every option. Other ranks have every seventh."""
    channels = (5, 7, 1), (16, 16, 1), (6, 9, 3), (5, 5, 5), (38, 38, 19)
    sides = (3, 3, 3), (1, 1, 1), (2, 5, 5), (1, 7, 7), (3, 2, 3)
    geometries = (
        ((1, 1, 1), "same", (1, 1, 1)),
        ((1, 1, 1), "valid", (1, 1, 1)),
        ((2, 2, 2), (1, 1, 1), (1, 1, 1)),
        ((3, 2, 1), ((2, 1), (0, 2), (1, 0)), (1, 1, 1)),
        ((1, 1, 1), "same", (2, 1, 2)),
    )
    cases = list(product(sides, channels, geometries, LAYOUTS[::-1]))
    for side, (inputs, filters, groups), geometry, layout in cases[:: 1 if rank == 2 else 7]:
        stride, padding, dilation = (each if isinstance(each, str) else each[-rank:] for each in geometry)
        options = ConvOptions.checked((filters, inputs // groups, *side[-rank:]), stride, padding, dilation, groups)
        yield ConvProblem.of(options, (2, inputs, *(5, 8, 9)[-rank:]), "float32", layout, prepared=False)


def awkward_transposed(rank: int) -> Iterator[TransposedProblem]:
    """Size, stride, padding, output padding and dilation. The last leaves outputs that no input reaches."""
    geometries = (2, 2, 0, 0, 1), (3, 2, 1, 1, 1), (3, 1, 1, 0, 1), (2, 4, 1, 3, 2)
    for (side, stride, padding, extra, dilation), groups, layout in product(geometries, (1, 6), LAYOUTS[::-1]):
        shape = 6, 1 if groups > 1 else 7, *[side] * rank
        options = TransposedOptions.checked(shape, stride, padding, extra, groups, dilation)
        yield TransposedProblem.of(options, (2, 6, *(3, 4, 5)[-rank:]), "float32", layout)


def _sample(rank: int, rng: np.random.Generator) -> ConvProblem:
    kind = _kind(KINDS, rng)
    large = kind in ("pointwise", "depthwise") and rng.random() < LARGE_SHARE
    while True:
        problem = _of_rank(rank, _draw(kind, rng), rng)
        if problem.flops <= MAX_FLOPS and problem.least_bytes in (LARGE_BYTES if large else range(MAX_BYTES)):
            return problem


def _of_rank(rank: int, image: ConvProblem, rng: np.random.Generator) -> ConvProblem:
    """A signal as long as the image has pixels, or a volume with some planes like it."""
    if rank == 2:
        return image
    fields = {name: getattr(image, name) for name in ("stride", "padding", "dilation")}
    (batch, channels, height, width), (*filters, rows, columns) = image.input_shape, image.weight_shape
    if rank == 1:
        fields = {name: each[1:] for name, each in fields.items()}
        return replace(image, input_shape=(batch, channels, height * width), weight_shape=(*filters, columns), **fields)
    shape = batch, channels, log_uniform(rng, 4, 32), height, width
    fields = {name: (each[0], *each) for name, each in fields.items()}
    return replace(image, input_shape=shape, weight_shape=(*filters, rows, rows, columns), **fields)


def _first_layer_of_a_scan(rng: np.random.Generator) -> ConvProblem:
    channels, filters, side = log_uniform(rng, 1, 3), 8 * log_uniform(rng, 2, 6), log_uniform(rng, 40, 120)
    planes = int(rng.integers(LARGE_BYTES.stop // 2, LARGE_BYTES.stop)) // (4 * filters * side**2)
    options = ConvOptions.checked((filters, channels, 3, 3, 3), 1, 1, 1, 1)
    return ConvProblem.of(options, (1, channels, planes, side, side), np.float32, LAYOUTS[rng.integers(2)], True)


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
