"""Shared by the generators of calibration problems."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

GPU_BYTES, GPU_FLOPS = 256 << 20, 2e10


def log_uniform(rng: np.random.Generator, least: int, most: int) -> int:
    """Each doubling of the size is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def sized_for(device: str, problems: Iterable[Any], rng: np.random.Generator) -> list[Any]:
    """Problems that suit a CPU would leave a GPU idle, so for one their batches grow."""

    def grown(problem: Any) -> Any:
        most = min(GPU_BYTES // problem.least_bytes, int(GPU_FLOPS // problem.flops), 256)
        batch, *rest = problem.input_shape
        return replace(problem, input_shape=(batch * log_uniform(rng, 1, max(most, 1)), *rest))

    return list(problems if device == "cpu" else map(grown, problems))
