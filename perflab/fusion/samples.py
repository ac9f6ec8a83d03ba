"""Formulas to measure, as NumPy and each peer spell them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.memory import check_fits
from perflab.backends.cuda import device
from perflab.core.operation import Peer
from perflab.core.problem import Spec
from perflab.core.sampling import GPU_BYTES
from perflab.fusion.graph import Graph, Step
from perflab.fusion.problem import FusedProblem
from perflab.fusion.tracing.trace import SingleLoop, single_loop
from perflab.runtime.peers import in_torch, installed
from perflab.runtime.state import get_num_threads


class Formula(NamedTuple):
    """`text` is for numexpr, `on_tensors` for torch, and `in_cupy(cupy)` for `cupy.fuse`."""

    name: str
    function: Callable[..., Any]
    text: str | None = None
    on_tensors: Callable[..., Any] | None = None
    in_cupy: Callable[..., Any] | None = None

    @staticmethod
    def of(function: Callable[..., Any]) -> Formula:
        return Formula(getattr(function, "__name__", "your function"), inspect.unwrap(function))

    def inputs(self, elements: int, seed: int = 0) -> list[np.ndarray]:
        """One array for each parameter that has no default."""
        count = sum(p.default is p.empty for p in inspect.signature(self.function).parameters.values())
        check_fits("checking the formula: a workspace", (4 * count + 8, elements), np.dtype(np.float32))
        return list(np.random.default_rng(seed).standard_normal((count, elements), np.float32))

    def part(self) -> SingleLoop:
        return single_loop(self.function, self.inputs(2))

    def problem(self, elements: int) -> FusedProblem:
        part = self.part()
        operands = tuple(Spec.dense((elements,) * array.ndim, array.dtype) for array in part.arrays(self.inputs(2)))
        return FusedProblem(part.graph, (elements,), operands, formula=self)

    def peers(self, arrays: Sequence[Any], cleanup: ExitStack) -> dict[str, Peer]:
        on_tensors = self.on_tensors
        found = in_torch(arrays, cleanup, lambda torch, *tensors: partial(on_tensors, *tensors)) if on_tensors else {}
        if not isinstance(arrays[0], np.ndarray):
            fused = self.in_cupy and (cupy := device.current().cupy).fuse(self.in_cupy(cupy))
            return found | ({"cupy.fuse": Peer(partial(fused, *arrays), "cupy")} if fused else {})
        if self.text and (numexpr := installed("numexpr")):
            cleanup.callback(numexpr.set_num_threads, numexpr.set_num_threads(get_num_threads()))
            named = dict(zip("abc", arrays, strict=False))
            found["numexpr"] = Peer(partial(numexpr.evaluate, self.text, named), "numexpr")
        return found | {"numpy": Peer(partial(self.function, *arrays), "numpy")}


FORMULAS = {
    formula.name: formula
    for formula in (
        Formula(
            "triplet_margin",
            lambda a, b, c: np.clip(a - np.minimum(b, c) + 1, 0, None),
            "where(a - where(b < c, b, c) + 1 > 0, a - where(b < c, b, c) + 1, 0)",
            lambda a, b, c: (a - b.minimum(c) + 1).clamp(min=0),
        ),
        Formula(
            "gelu",
            lambda a: 0.5 * a * (1 + np.tanh(0.7978846 * (a + 0.044715 * a * a * a))),
            "0.5 * a * (1 + tanh(0.7978846 * (a + 0.044715 * a * a * a)))",
            lambda a: 0.5 * a * (1 + (0.7978846 * (a + 0.044715 * a * a * a)).tanh()),
            lambda cupy: lambda a: 0.5 * a * (1 + cupy.tanh(0.7978846 * (a + 0.044715 * a * a * a))),
        ),
        Formula(
            "swiglu",
            lambda a, b: a / (1 + np.exp(-a)) * b,
            "a / (1 + exp(-a)) * b",
            lambda a, b: a / (1 + (-a).exp()) * b,
        ),
    )
}


def _graph(dtype: np.dtype, *steps: tuple[Any, ...]) -> Graph:
    """Each step is a function's name and its arguments. The last is the output."""
    return Graph(tuple(Step(function, tuple(arguments), dtype) for function, *arguments in steps), (len(steps) - 1,))


def _cpu_samples(rng: np.random.Generator) -> Iterator[FusedProblem]:
    """A few graphs, which are all that must be compiled, in every order and from the first cache out to memory."""
    dtype, a, b = np.dtype(np.float32), ("operand", 0), ("operand", 1)
    add = _graph(dtype, a, b, ("add", 0, 1))
    gated = _graph(dtype, a, b, ("tanh", 0), ("multiply", 1, 2))
    softmax = _graph(dtype, a, ("max", 0), ("subtract", 0, 1), ("exp", 2), ("sum", 3), ("divide", 3, 4))
    dot = _graph(dtype, a, b, ("multiply", 0, 1), ("sum", 2))

    def array(rows: int, length: int, row_step: int, step: int = 1) -> Spec:
        return Spec((rows, length), (row_step * dtype.itemsize, step * dtype.itemsize), dtype)

    for power in range(10, 24):
        lengths = rng.integers([3, 9, 200], [5, 60, 1000])
        for length in map(int, rng.permutation(lengths)[:2]):
            rows = max(int(2**power * rng.uniform(0.7, 1.4)) // length, 2)
            shape, plain, turned = (rows, length), array(rows, length, length), array(rows, length, 1, rows)
            # Beyond the caches a lone pass hides its arithmetic, which would then look cheap for every loop.
            yield FusedProblem(gated if power < 18 else add, shape, (plain, plain))
            yield FusedProblem(add, shape, (plain, turned if rng.random() < 0.7 else array(1, length, length)))
            axes = (int(rng.random() < 0.7),)
            if rng.random() < 0.7:
                yield FusedProblem(softmax, shape, (plain,), axes=axes)
            else:
                yield FusedProblem(dot, shape, (plain, plain), axes=axes, kept=frozenset({0}))


def samples(rng: np.random.Generator, device: str) -> list[FusedProblem]:
    if device == "cpu":
        return list(_cpu_samples(rng))
    sizes = [GPU_BYTES >> shift for shift in range(4, 18, 2)]
    return [formula.problem(max(elements, 4)) for formula in FORMULAS.values() for elements in sizes]


def awkward() -> list[FusedProblem]:
    return [formula.problem(1003) for formula in FORMULAS.values()]
