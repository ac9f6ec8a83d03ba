"""The least time that this machine needs for a call's work."""

from typing import NamedTuple

import numpy as np

from perflab.core.target import Target
from perflab.diagnosis.causes import Work
from perflab.measure.limits import Limits, level_of

# A limit is itself measured, and a function that reaches it may pass it by this much.
NOISE = 1.1


class Roof(NamedTuple):
    work: Work
    dtype: np.dtype
    target: Target
    limits: Limits

    @property
    def peak(self) -> float:
        return self.limits.peak(self.dtype)

    @property
    def bandwidth(self) -> float:
        return self.limits.bandwidth_at(self.work.bytes)

    @property
    def level(self) -> str:
        return level_of(self.work.bytes, self.target)

    @property
    def limit(self) -> str:
        return "arithmetic" if self.work.operations / self.peak > self.work.bytes / self.bandwidth else self.level

    def is_beaten_by(self, seconds: float) -> bool:
        return self._least_seconds > NOISE * seconds

    def share(self, seconds: float) -> float | None:
        """None if nothing was counted, or if the time is less than the count allows."""
        if not self._least_seconds or self.is_beaten_by(seconds):
            return None
        return min(self._least_seconds / seconds, 1.0)

    @property
    def _least_seconds(self) -> float:
        return self.limits.seconds(self.work.operations, self.work.bytes, self.dtype)
