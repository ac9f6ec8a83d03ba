"""A machine as data, so that kernels can be planned and tested for one that is not this one."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    threads: int

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


@dataclass(frozen=True)
class Gpu:
    """Lanes are multiply-adds per multiprocessor per cycle. Bandwidths are bytes per second, the link's one way."""

    name: str
    architecture: str
    multiprocessors: int
    hertz: float
    float32_lanes: int
    float64_lanes: int
    memory_bytes: int
    memory_bandwidth: float
    l2_bytes: int
    link_bandwidth: float
    has_cublas: bool = True


def fingerprint(target: Target) -> dict[str, Any]:
    """What tells one kind of machine from another. The thread count does not."""
    return {name: value for name, value in asdict(target).items() if name != "threads"}
