"""An operation: all that the call path, the planner, the checker and the benchmarks need to know of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any, ClassVar, NamedTuple

import numpy as np

from perflab.core.example import Example
from perflab.core.kernel import Kernel, plain_name
from perflab.core.problem import Problem

# A fingerprint for each, under a name such as "package scipy" or "file /home/me/fast.so".
Libraries = dict[str, str]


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
    - `settled(*arguments)` gives all of the call's arguments in their usual form, if it takes them in others too.

    A tuning prices the kernels on the problems that it covers. For any other problem a calibration's rates do, if the
    operation `has_rates`. A user's has none, since nothing but its tuning vouches for its kernels.
    """

    function: Callable[..., Any]
    arrays: tuple[str, ...]
    problem: Callable[..., Problem]
    kernels: tuple[Kernel, ...]
    reference: Callable[..., np.ndarray]
    call: Callable[[Any, Sequence[Any]], Callable[..., Any]]
    samples: Callable[[np.random.Generator, str], Iterable[Problem]] = lambda rng, device: ()
    awkward: Callable[[], Iterable[Problem]] = lambda: ()
    peers: Callable[[Any, Sequence[Any], ExitStack], Mapping[str, Peer]] = lambda problem, inputs, cleanup: {}
    elementwise: bool = False
    settled: Callable[..., tuple[Any, ...]] = lambda *arguments: arguments
    has_rates: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.name = getattr(self.function, "__name__", "operation")
        if self.has_rates:
            OPERATIONS[self.name] = self

    def kernels_on(self, device: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.device == device]

    def replace_kernels(self, name: str, kernels: Iterable[Kernel]) -> None:
        """Put these in place of the kernel of that name, with all its settings."""
        self.kernels = (*(kernel for kernel in self.kernels if plain_name(kernel.name) != name), *kernels)

    def example(self, problem: Problem, place: Callable[[np.ndarray], Any]) -> Example:
        """With random values, which `place` brings to the device."""
        inputs = [place(array) for array in problem.random_inputs()]
        names = chain(self.arrays, (f"number {number}" for number in count(len(self.arrays))))
        arrays = dict(zip(names, inputs, strict=False))
        call = self.call(problem, inputs)
        return Example(
            problem,
            arrays,
            call=lambda kernel: partial(call, kernel=kernel),
            call_afresh=lambda kernel: partial(self.call(problem, inputs), kernel=kernel),
            redrawn=dict(zip(arrays, problem.random_inputs(seed=1), strict=True)),
            exact=partial(self.reference, problem),
        )

    def problems_at(self, sizes: Mapping[str, Any] | None) -> dict[str, Problem]:
        """The problems of a benchmark, by name, for an operation that is defined over sizes."""
        raise NotImplementedError

    @property
    def basis(self) -> str:
        """A digest of what its kernels are checked against. A tuning belongs to one basis."""
        return self.name

    def libraries(self) -> dict[str, Libraries]:
        """What each kernel depends on beside its own code. A tuning lapses with another build of any."""
        return {}


# The operations that have rates, under the name that their problems give.
OPERATIONS: dict[str, Operation] = {}
