"""An operation as the planner, the calibration and the benchmarks see it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from perflab.core.kernel import Kernel


@dataclass(frozen=True)
class Operation:
    """`reference(problem, *inputs)` is the float64 answer. `sample(rng)` draws a problem to calibrate on."""

    name: str
    kernels: tuple[Kernel[Any], ...]
    gpu_kernels: tuple[Kernel[Any], ...]
    input_shapes: Callable[[Any], tuple[tuple[int, ...], ...]]
    reference: Callable[..., np.ndarray]
    sample: Callable[[np.random.Generator], Any]
    calibration_samples: int

    @property
    def all_kernels(self) -> tuple[Kernel[Any], ...]:
        return self.kernels + self.gpu_kernels

    def kernel(self, name: str) -> Kernel[Any]:
        return next(kernel for kernel in self.all_kernels if kernel.name == name)
