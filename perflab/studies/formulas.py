"""Elementwise formulas, timed in NumPy, fused, and in the installed peers."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perflab.api.fuse import fuse
from perflab.api.planner import get_num_threads
from perflab.backends.cpu.compiler import CompileLog
from perflab.backends.cpu.memory import check_fits
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.timing import Call, Effort, best, race
from perflab.fusion.gpu_loop import GpuLoop
from perflab.fusion.trace import Trace, trace
from perflab.studies.peers import installed

if TYPE_CHECKING:
    import pandas as pd

MOST_PROFILED_CALLS = 2000
CALLS_PER_PHASE = 20


class Formula(NamedTuple):
    """`text` is for numexpr, and `on_tensors` for torch."""

    name: str
    function: Callable[..., Any]
    text: str | None = None
    on_tensors: Callable[..., Any] | None = None

    @staticmethod
    def of(function: Callable[..., Any]) -> Formula:
        return Formula(getattr(function, "__name__", "your function"), inspect.unwrap(function))

    def inputs(self, elements: int) -> list[np.ndarray]:
        """One array for each parameter that has no default."""
        count = sum(p.default is p.empty for p in inspect.signature(self.function).parameters.values())
        check_fits("checking the formula: a workspace", (4 * count + 8, elements), np.dtype(np.float32))
        return list(np.random.default_rng(0).standard_normal((count, elements), np.float32))

    def gpu_loop(self, elements: int) -> GpuLoop:
        """As it would run on a GPU, which need not be there."""
        traced = trace(self.function, [np.broadcast_to(array, elements) for array in self.inputs(1)], ())
        assert isinstance(traced, Trace)
        (part,) = traced.parts
        geometries = tuple(((elements,), (4,)) if isinstance(source, int) else None for source in part.operands)
        return GpuLoop(part.graph, part.shape, geometries, ())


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
        ),
        Formula(
            "swiglu",
            lambda a, b: a / (1 + np.exp(-a)) * b,
            "a / (1 + exp(-a)) * b",
            lambda a, b: a / (1 + (-a).exp()) * b,
        ),
    )
}


def sizes_up_to(elements: int) -> list[int]:
    return [*(4**power for power in range(2, 15) if 4**power < elements), elements]


def time_formula(formula: Formula, sizes: Sequence[int], effort: Effort, peers: bool = True) -> pd.DataFrame:
    """Each answer is first checked against NumPy's."""
    import pandas as pd

    calls: dict[tuple[str, int], Call] = {}
    with contextlib.ExitStack() as cleanup:
        contenders = {"numpy": formula.function, "perflab": fuse(formula.function, strict=True)}
        makers = {name: partial(partial, function) for name, function in contenders.items()}
        makers |= dict(_peers(formula, cleanup) if peers else ())
        for elements in reversed(sizes):
            inputs = formula.inputs(elements)
            expected = np.asarray(formula.function(*inputs), np.float64)
            finite = np.isfinite(expected)
            for name, make in makers.items():
                calls[name, elements] = make(*inputs)
                answer = np.asarray(calls[name, elements](), np.float64)
                agreed = ~finite & ((answer == expected) | (np.isnan(answer) & np.isnan(expected)))
                check_answer(name, np.where(agreed, 0, answer), np.where(finite, expected, 0), TOLERANCES["float32"])
        samples = race(calls, effort, pool_of=lambda key: key[0])
    rows = [(*key, best(rounds)) for key, rounds in samples.items()]
    return pd.DataFrame(rows, columns=["contender", "elements", "seconds"]).sort_values("elements")


def _peers(formula: Formula, cleanup: contextlib.ExitStack) -> Iterator[tuple[str, Any]]:
    """Each peer's way from arrays to a call."""
    threads = get_num_threads()
    if formula.text and (numexpr := installed("numexpr")):
        cleanup.callback(numexpr.set_num_threads, numexpr.set_num_threads(threads))
        yield "numexpr", lambda *arrays: partial(numexpr.evaluate, formula.text, dict(zip("abc", arrays, strict=False)))
    if formula.on_tensors and (torch := installed("torch")):
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        yield "torch", lambda *arrays: partial(formula.on_tensors, *map(torch.from_numpy, arrays))


def break_even(table: pd.DataFrame) -> int | None:
    """The least size timed from which perflab stays ahead of NumPy."""
    seconds = table.pivot(index="elements", columns="contender", values="seconds")
    behind = seconds.index[seconds.perflab >= seconds.numpy]
    ahead = seconds.index[seconds.index > max(behind, default=0)]
    return int(ahead[0]) if len(ahead) else None


def call_timeline(formula: Formula, elements: int) -> pd.DataFrame:
    """A new fused function, called until it compiles, then on another type, then on a masked array."""
    import pandas as pd

    inputs, function, rows = formula.inputs(elements), fuse(formula.function), []
    stats, function.executor.trusts_cache = function.stats, False

    def call(arrays: Sequence[np.ndarray], unfused: str, note: str) -> None:
        before, compiling = (stats.compiles, stats.fused_calls, sum(stats.fallbacks.values())), CompileLog.seconds
        start = time.perf_counter()
        function(*arrays)
        seconds = time.perf_counter() - start
        after = stats.compiles, stats.fused_calls, sum(stats.fallbacks.values())
        changed = (
            event for event, old, new in zip(("compile", "fast", "fallback"), before, after, strict=True) if new > old
        )
        event = next(changed, unfused)
        loaded = event == "compile" and CompileLog.seconds == compiling
        rows.append((event, seconds, f"{note}, loaded from the cache" if loaded else note))

    while not stats.compiles and len(rows) < MOST_PROFILED_CALLS:
        call(inputs, "profile", "float32")
    phases = (
        (inputs, "profile", "float32"),
        ([array.astype(np.float64) for array in inputs], "guard miss", "float64"),
        ([np.ma.array(array) for array in inputs], "profile", "a masked array"),
    )
    for phase in phases:
        for _ in range(CALLS_PER_PHASE):
            call(*phase)
    return pd.DataFrame(rows, columns=["event", "seconds", "note"])
