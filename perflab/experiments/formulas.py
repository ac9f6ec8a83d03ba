"""Elementwise formulas, timed in NumPy, fused, and in the installed peers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from perflab.backends.cpu.compiler import CompileLog
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call, Effort, best, time_calls
from perflab.ops.fusion.fuse import fuse
from perflab.ops.fusion.samples import Formula

if TYPE_CHECKING:
    import pandas as pd

MAX_PROFILED_CALLS = 2000
CALLS_PER_PHASE = 20


def sizes_up_to(elements: int) -> list[int]:
    return [*(4**power for power in range(2, 15) if 4**power < elements), elements]


def time_formula(formula: Formula, sizes: Sequence[int], effort: Effort, peers: bool = True) -> pd.DataFrame:
    """Each answer is first checked against NumPy's."""
    import pandas as pd

    calls: dict[tuple[str, int], Call] = {}
    with contextlib.ExitStack() as cleanup:
        function = fuse(formula.function, strict=True)
        for elements in reversed(sizes):
            inputs = formula.inputs(elements)
            expected, rivals = np.asarray(formula.function(*inputs), np.float64), formula.peers(inputs, cleanup)
            calls |= {(name, elements): peer.call for name, peer in rivals.items() if peers or name == "numpy"}
            calls["perflab", elements] = partial(function, *inputs)
            for name in (name for name, size in calls if size == elements):
                check_answer(name, calls[name, elements](), expected, TOLERANCES["float32"])
        samples = time_calls(calls, effort, pool_of=lambda key: key[0])
    rows = [(*key, best(rounds), rounds) for key, rounds in samples.items()]
    return pd.DataFrame(rows, columns=["contender", "elements", "seconds", "rounds"]).sort_values("elements")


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

    while not stats.compiles and len(rows) < MAX_PROFILED_CALLS:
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
