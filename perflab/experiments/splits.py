"""The uneven-split experiment: a 3x3 filter over rows whose width the vector does not divide."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pandas as pd

from perflab.loops.order import Uneven
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.timing import Call, Effort, best, time_calls
from perflab.schedules import Buffer, CompiledSchedule, Nest, Schedule, axis

METHODS: tuple[Uneven, ...] = ("tail", "mask")
# Enough rows that a call's overhead is small beside it, and few enough to stay in the core's cache.
TIMED_ROWS = 1024


def filter_nest(rows: int, width: int) -> Nest:
    y, x, i, j = axis("y", rows), axis("x", width), axis("i", 3), axis("j", 3)
    image, taps, out = (Buffer("image", (rows + 2, width + 2)), Buffer("taps", (3, 3)), Buffer("out", (rows, width)))
    return Nest(out[y, x], image[y + i, x + j] * taps[i, j], sum_over=[i, j])


def vectorized(nest: Nest, factor: int, uneven: Uneven, reordered: bool = False) -> Schedule:
    """Reordering takes `x_outer` outside `y`, so that the image is walked in columns of vectors."""
    schedule = Schedule(nest).split("x", factor, uneven).vectorize("x_inner").reorder("i", "j", "x_inner")
    return schedule.reorder("x_outer", "y") if reordered else schedule


def time_splits(cases: Iterable[tuple[int, int]], effort: Effort) -> pd.DataFrame:
    """Nanoseconds per row for each (width, factor), with a tail and with a mask. Answers are checked first."""
    rng = np.random.default_rng(0)
    calls: dict[tuple[int, int, Uneven], Call] = {}
    for width, factor in cases:
        image, taps = rng.random((TIMED_ROWS + 2, width + 2), np.float32), rng.random((3, 3), np.float32)
        windows = np.lib.stride_tricks.sliding_window_view(image.astype(np.float64), (3, 3))
        expected, out = np.einsum("yxij,ij->yx", windows, taps), np.empty((TIMED_ROWS, width), np.float32)
        for uneven in METHODS:
            compiled = CompiledSchedule(vectorized(filter_nest(TIMED_ROWS, width), factor, uneven))
            call = calls[width, factor, uneven] = partial(compiled, image=image, taps=taps, out=out)
            out[...] = np.nan
            check_answer(f"the {uneven} split of {width} by {factor}", call(), expected, TOLERANCES["float32"])
    rows = [(*case, best(rounds) / TIMED_ROWS * 1e9, rounds) for case, rounds in time_calls(calls, effort).items()]
    return pd.DataFrame(rows, columns=["width", "factor", "uneven", "row_nanoseconds", "rounds"])
