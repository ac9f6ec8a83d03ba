"""The types that a kernel stores and computes in."""

import numpy as np

from perflab.backends.cpu.types import PointerType
from perflab.core.layout import compute_type
from perflab.core.problem import Problem
from perflab.core.target import Target


class Precision:
    """For a class that has a `problem` and a `target`."""

    problem: Problem
    target: Target

    @property
    def dtype(self) -> np.dtype:
        """Of the arithmetic, the scratch, and any tables or packed weights."""
        return compute_type(self.problem.dtype)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def stored(self) -> PointerType:
        return PointerType(self.problem.dtype, self.lanes)

    @property
    def computed(self) -> PointerType:
        return PointerType(self.dtype, self.lanes)
