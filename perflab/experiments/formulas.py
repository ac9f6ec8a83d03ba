"""Elementwise formulas, timed in NumPy, fused, and in the installed peers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from perflab.backends.cpu.compiler import CompileLog
from perflab.core.arguments import items_of
from perflab.core.errors import WrongAnswerError
from perflab.fusion.fuse import fuse
from perflab.fusion.samples import Formula
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call, Effort, best, time_calls

if TYPE_CHECKING:
    import pandas as pd

MAX_PROFILED_CALLS = 2000
CALLS_PER_PHASE = 20
# Our functions may be off by 4 ulp where NumPy's are off by a half.
NOISE_ELEMENTS, NOISE_SLACK, WORST_SHARE = 4096, 16, 0.01


def sizes_up_to(elements: int) -> list[int]:
    return [*(4**power for power in range(2, 15) if 4**power < elements), elements]


def time_formula(
    formula: Formula, fused: Callable[..., Any] | None, sizes: Sequence[int], effort: Effort, peers: bool = True
) -> pd.DataFrame:
    """Each answer is first checked against NumPy's. `fused` is None for a formula that does not fuse."""
    import pandas as pd

    calls: dict[tuple[str, int], Call] = {}
    with contextlib.ExitStack() as cleanup, np.errstate(all="ignore"):
        for elements in reversed(sizes):
            expected = _outcome(inputs := formula.inputs(elements), partial(formula.function, *inputs))
            # Each has arrays of its own, since the function may write to them.
            for name in [*(formula.peers(inputs, cleanup) if peers else ["numpy"]), *["perflab"] * bool(fused)]:
                own = formula.inputs(elements) if _writes_arguments(formula) else inputs
                call = partial(fused, *own) if fused and name == "perflab" else formula.peers(own, cleanup)[name].call
                for got, wanted in zip(_outcome(own, call), expected, strict=True):
                    _check(name, got, wanted, formula)
                calls[name, elements] = call
        samples = time_calls(calls, effort, pool_of=lambda key: key[0])
    rows = [(*key, best(rounds), rounds) for key, rounds in samples.items()]
    return pd.DataFrame(rows, columns=["contender", "elements", "seconds", "rounds"]).sort_values("elements")


def _writes_arguments(formula: Formula) -> bool:
    formula.function(*(inputs := formula.inputs(NOISE_ELEMENTS)))
    return not np.array_equal(inputs, formula.inputs(NOISE_ELEMENTS))


def _outcome(inputs: Sequence[np.ndarray], call: Call) -> list[np.ndarray]:
    """The results, and the arguments as the call left them."""
    return [np.array(np.asarray(each), np.float64) for each in (*items_of(call()), *inputs) if each is not None]


def _check(name: str, got: np.ndarray, expected: np.ndarray, formula: Formula) -> None:
    """Where a formula cancels, as exp(y) - 1 does near 0, two right float32 answers can differ in every digit.

    So an answer that fails is held to NumPy's own rounding error on that formula, in all but its worst elements.
    """
    try:
        check_answer(name, got, expected, TOLERANCES["float32"])
    except WrongAnswerError:
        narrow = formula.inputs(NOISE_ELEMENTS)
        wide = [array.astype(np.float64) for array in narrow]
        pairs = zip(*(_outcome(each, partial(formula.function, *each)) for each in (narrow, wide)), strict=True)
        noise = max(np.quantile(_relative_errors(*pair), 1 - WORST_SHARE) for pair in pairs)
        allowed = TOLERANCES["float32"] + NOISE_SLACK * noise
        if got.shape != expected.shape or (_relative_errors(got, expected) > allowed).sum() > round(
            1 + WORST_SHARE * got.size
        ) * (got.size > 1):
            raise


def _relative_errors(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(is_same, 0.0, np.nan_to_num(np.abs(got / expected - 1), nan=1.0, posinf=1.0))


def break_even(table: pd.DataFrame) -> int | None:
    """The least size timed from which perflab stays ahead of NumPy."""
    seconds = table.pivot(index="elements", columns="contender", values="seconds")
    if "perflab" not in seconds:
        return None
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
