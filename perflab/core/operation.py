"""An operation: all that the call path, the calibration and the benchmarks need to know of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from perflab.core.kernel import Kernel
from perflab.core.problem import Problem


class Peer(NamedTuple):
    """Another library's call. Those with equal `pool` share their threads."""

    call: Callable[[], Any]
    pool: Hashable


@dataclass(eq=False)
class Operation:
    """
    - `function` is the public call. It takes the `arrays`, then the options, then `out`, `kernel` and `device`.
    - `problem(*specs, *options)` validates a call.
    - `reference(problem, *inputs)` is the answer in float64.
    - `samples(rng, device)` are problems to calibrate on, and `awkward()` small ones that catch mistakes.
    - `call(problem, inputs)` is what a user would write, still open to `kernel=`.
    - `peers(problem, inputs, cleanup)` are other libraries' calls, on the device that holds `inputs`.
    - An `elementwise` operation follows NumPy's ufuncs: `out=` may be an input itself, or have another type.
    """

    function: Callable[..., Any]
    arrays: tuple[str, ...]
    problem: Callable[..., Problem]
    kernels: tuple[Kernel, ...]
    reference: Callable[..., np.ndarray]
    samples: Callable[[np.random.Generator, str], Iterable[Problem]]
    awkward: Callable[[], Iterable[Problem]]
    call: Callable[[Any, Sequence[Any]], Callable[..., Any]]
    peers: Callable[[Any, Sequence[Any], ExitStack], Mapping[str, Peer]] = lambda problem, inputs, cleanup: {}
    elementwise: bool = False

    def __post_init__(self) -> None:
        self.name = self.function.__name__
        OPERATIONS[self.name] = self

    def kernels_on(self, device: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.device == device]


# Every operation that has been defined, under the name that its problems give.
OPERATIONS: dict[str, Operation] = {}
