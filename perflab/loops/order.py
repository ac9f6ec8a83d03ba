"""The flat data of a schedule: splits, one loop order, and a mark per loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from perflab.loops.nest import Nest

Mark = Literal["serial", "unrolled", "vector", "parallel"]
Uneven = Literal["tail", "mask"]


@dataclass(frozen=True)
class Split:
    """`parent = outer * factor + inner`."""

    parent: str
    outer: str
    inner: str
    factor: int
    uneven: Uneven


@dataclass(frozen=True)
class Loop:
    name: str
    summed: bool
    mark: Mark = "serial"


@dataclass(frozen=True)
class LoopOrder:
    nest: Nest
    loops: tuple[Loop, ...]
    splits: tuple[Split, ...] = ()

    def ancestry(self, name: str) -> list[Split]:
        """The splits that made a loop, the earliest first."""
        for split in self.splits:
            if name in (split.outer, split.inner):
                return [*self.ancestry(split.parent), split]
        return []
