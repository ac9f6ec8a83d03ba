"""What dispatch knows of a problem and of the kernels that compete for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from perflab.core.layout import Layout

Work = Mapping[str, float]


class Problem(Protocol):
    """Validated shapes, type, layout and options, with no arrays. Hashable, and the key of a plan."""

    def __hash__(self) -> int: ...
    @property
    def operation(self) -> str: ...
    @property
    def dtype(self) -> np.dtype: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def output_shape(self) -> tuple[int, ...]: ...
    @property
    def flops(self) -> int: ...
    @property
    def least_bytes(self) -> int: ...


P = TypeVar("P")


@dataclass(frozen=True)
class Kernel(Generic[P]):
    """One technique for one operation.

    `rejects` gives the reason it cannot run a problem, or None. `work` counts what its busiest thread
    does, by named term. `build` compiles it for a problem and the strides of that problem's arrays. Each is
    given a `Target`, or a `Gpu` if `device` is "cuda". A kernel that is not `repeatable` runs only when named.
    """

    name: str
    summary: str
    rejects: Callable[[P, Any], str | None]
    work: Callable[[P, Any], Work]
    build: Callable[[P, Any, Any], Any]
    device: str = "cpu"
    repeatable: bool = True
