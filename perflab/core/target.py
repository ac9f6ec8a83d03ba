"""A machine as data, so that kernels can be planned and tested for one that is not this one."""

from dataclasses import dataclass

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
