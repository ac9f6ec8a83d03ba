"""What `timeit` gives: a table of times and speed-ups, for a program, a terminal and Jupyter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from perflab.core.errors import InputError
from perflab.figures import tables
from perflab.measure.paired import CONFIDENCE, paired_speedup
from perflab.measure.records import TIMEIT, Measurement, as_table, provenance
from perflab.measure.timing import best

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

OWN_COLUMNS = "contender", "seconds", "speedup", "speedup_low", "speedup_high"


class Timed(NamedTuple):
    """The samples of one contender at one combination of sizes."""

    contender: str
    sizes: Mapping[str, Any]
    rounds: list[list[float]]


class Timing:
    """The result of `perflab.timeit`. Printed, or last in a cell, it is a table.

    Attributes:
        results: A DataFrame with a row for each contender at each combination of sizes.
        notes: What the reader of the table should know, such as that only one contender writes to an argument.
    """

    def __init__(self, run: str, timed: Sequence[Timed], notes: Sequence[str]) -> None:
        self.notes = list(notes)
        self._run, self._provenance = run, provenance()
        self._cases = [list(rows) for _, rows in groupby(timed, lambda row: row.sizes)]
        self._size_names = list(timed[0].sizes)

    @cached_property
    def results(self) -> pd.DataFrame:
        """As from `load_results`, with `speedup` over the first contender, `speedup_low` and `speedup_high`."""
        table = as_table(list(self.measurements()))
        table[["speedup", "speedup_low", "speedup_high"]] = [
            (1.0, 1.0, 1.0) if row is case[0] else paired_speedup(case[0].rounds, row.rounds)
            for case in self._cases
            for row in case
        ]
        leading = [*self._size_names, *OWN_COLUMNS]
        return table[leading + [column for column in table if column not in leading]]

    def measurements(self) -> Iterator[Measurement]:
        """The samples as a results file keeps them."""
        for case in self._cases:
            fastest = min(case, key=lambda row: best(row.rounds))
            name = ", ".join(f"{size}={value}" for size, value in fastest.sizes.items())
            for row in case:
                yield Measurement(
                    run=self._run,
                    workload=TIMEIT,
                    operation=TIMEIT,
                    layers=len(self._cases),
                    layer=name,
                    problem=name,
                    problem_fields=row.sizes,
                    contenders=len(case),
                    contender=row.contender,
                    chosen=row is fastest,
                    rounds=row.rounds,
                    **self._provenance,
                )

    def summary(self) -> list[str]:
        """Sentences for `perflab.finding`, about the last combination of sizes."""
        case = self._cases[-1]
        rows = self.results[list(OWN_COLUMNS)].tail(len(case))
        first, fastest = rows.iloc[0], rows.loc[rows.speedup.idxmax()]
        sizes = ", ".join(f"{size} = {value}" for size, value in case[0].sizes.items())
        opening = f"At {sizes}, " if sizes else ""
        time = f"{opening}{first.contender} takes {tables.duration(first.seconds)}."
        if not self._has_rivals:
            median = f"In its median round it takes {tables.duration(self.results.median_seconds.iloc[-1])}."
            return [time, median, self._caption, *self.notes]
        gain = "No other function is clearly faster."
        if fastest.speedup_low > 1:
            gain = (
                f"The fastest is {fastest.contender}, which is {tables.ratio(fastest.speedup)} times as fast "
                f"and takes {tables.duration(fastest.seconds)}."
            )
        return [time, gain, self._caption, *self.notes]

    def plot(self, size: str | None = None) -> go.Figure:
        """A plotly figure of the times, and of the speed-ups with their intervals.

        Args:
            size: The name of the size to put along the x axis. By default it is the one with the most values.
        """
        from perflab.figures import timing_figures

        if size is not None and size not in self._size_names:
            raise InputError(f"size must be one of the timing's sizes, {self._size_names}, got {size!r}")
        if not self._size_names:
            return timing_figures.bars(self.results, self._caption)
        size = size or max(self._size_names, key=lambda name: self.results[name].nunique())
        others = [name for name in self._size_names if name != size]
        return timing_figures.against_size(self.results, size, others, self._caption)

    def __repr__(self) -> str:
        return tables.in_text(self._cells(), len(self._size_names) + 1, [self._caption, *self.notes])

    def _repr_html_(self) -> str:
        return tables.in_html(self._cells(), len(self._size_names) + 1, [self._caption, *self.notes])

    @property
    def _has_rivals(self) -> bool:
        return len(self._cases[0]) > 1

    @property
    def _caption(self) -> str:
        return f"Measured on {self._provenance['machine']['name']}. Each time is the least of its samples."

    def _cells(self) -> list[list[str]]:
        """The headings come first."""
        cells = [[*self._size_names, "contender", "time"]]
        if self._has_rivals:
            cells[0] += ["speed-up", f"{CONFIDENCE:.0%} interval"]
        figures = self.results[list(OWN_COLUMNS)].itertuples()
        for case in self._cases:
            for row, own in zip(case, figures, strict=False):
                cells.append([*map(str, row.sizes.values()), row.contender, tables.duration(own.seconds)])
                if self._has_rivals:
                    interval = f"{tables.ratio(own.speedup_low)} to {tables.ratio(own.speedup_high)}"
                    cells[-1] += [tables.ratio(own.speedup), "" if row is case[0] else interval]
        return cells
