"""Pooling as an operation: its reference, and the problems that it is checked and calibrated on."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from perflab.core.arguments import frozen
from perflab.core.layout import LAYOUTS
from perflab.core.operation import Operation
from perflab.core.sampling import log_uniform
from perflab.ops.pool.cpu import KERNEL
from perflab.ops.pool.problem import PoolProblem, Windows
from perflab.runtime.call import call

SAMPLES = 40
FLOAT32 = np.dtype(np.float32)


def pool(
    x: Any,
    averages: bool,
    windows: tuple[Windows, ...],
    *,
    out: Any = None,
    kernel: str | None = None,
    device: str | None = None,
) -> Any:
    return call(POOL, (x,), frozen(averages, windows), out, kernel, device)


def reference(problem: PoolProblem, x: np.ndarray) -> np.ndarray:
    result = x.astype(np.float64)
    for axis, (windows, table) in enumerate(zip(problem.windows, problem.tables, strict=True), 2):
        lines = []
        for first, taps, divisor in table:
            seen = result.take(first + windows.dilation * np.arange(taps), axis)
            lines.append(seen.sum(axis) / divisor if problem.averages else seen.max(axis, initial=-np.inf))
        result = np.stack(lines, axis)
    return result


def samples(rng: np.random.Generator, device: str) -> Iterator[PoolProblem]:
    for _ in range(SAMPLES if device == "cpu" else 0):
        pixels, size, layout = log_uniform(rng, 6, 130), int(rng.choice([0, 2, 3])), LAYOUTS[rng.integers(2)]
        channels = log_uniform(rng, 8, min(2048, (2 << 20) // pixels**2))
        windows = Windows((pixels - size) // 2 + 1, size, 2) if size else Windows(1)
        averages = not size or rng.random() < 0.3
        yield PoolProblem((1, channels, pixels, pixels), averages, (windows, windows), FLOAT32, layout, layout)


def awkward() -> Iterator[PoolProblem]:
    windows = Windows(2, 2, 2, 0, 2), Windows(5, 3, 2, 1, 1, True), Windows(4)
    for averages, layout, rank in product((False, True), LAYOUTS, (2, 3)):
        yield PoolProblem((2, 83, *(5, 8, 9)[-rank:]), averages, windows[-rank:], FLOAT32, layout, layout)


POOL = Operation(
    function=pool,
    arrays=("x",),
    problem=PoolProblem.of_arguments,
    kernels=(KERNEL,),
    reference=reference,
    samples=samples,
    awkward=awkward,
    call=lambda problem, inputs: partial(pool, *inputs, *problem.options),
)
