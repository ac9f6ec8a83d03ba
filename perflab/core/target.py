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


def fingerprint(target: Target) -> dict[str, Any]:
    """What tells one kind of machine from another. The thread count does not."""
    return {name: value for name, value in asdict(target).items() if name != "threads"}
