"""The loop_schedules notebook: uneven splits, before and after a reorder."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.core.layout import ceil_divide, round_up
from perflab.figures import style, tables
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.loops.order import Uneven
from perflab.loops.schedule import MAX_LANES
from perflab.measure.timeit.call import timeit
from perflab.measure.timing import Effort
from perflab.schedules import Buffer, CompiledSchedule, Nest, Schedule, axis, visits

DRAWN_ROWS, NUMBERS_IN_A_ROW = 4, 8
MAX_WIDTH = 512
FACTORS = 2, 4, 7, 8, 12, 16, 24, 32
LOOKS = {"tail": (style.BLUE, "circle"), "mask": (style.ORANGE, "diamond")}
METHODS: tuple[Uneven, ...] = ("tail", "mask")
# Enough rows that a call's overhead is small beside it, and few enough to stay in the core's cache.
TIMED_ROWS = 1024


class LoopSchedules(Notebook):
    def __init__(self, *, width: Any = 56, factor: Any = 16, effort: Any = "standard", results: Any = None) -> None:
        super().__init__(1, effort, results)
        self.width = parameters.count("width", width, MAX_WIDTH)
        self.factor = parameters.count("factor", factor, MAX_LANES)

    @cached_property
    def results(self) -> pd.DataFrame:
        """Time per row: for widths around `width` at `factor`, and for other factors at `width`."""
        nearby = range(self.width - self.factor, self.width + self.factor + 1, max(self.factor // 4, 1))
        cases = {(width, self.factor) for width in (*nearby, self.width) if width > 0}
        table = time_splits(cases | {(self.width, factor) for factor in FACTORS}, self._effort)
        self._record("uneven_split", table, "uneven", ["width", "factor"], chosen="tail")
        return table

    def finding(self) -> None:
        table = self.results.set_index(["width", "factor", "uneven"]).row_nanoseconds
        whole, remainder = divmod(self.width, self.factor)
        ending = f"{tables.counted(remainder, 'element')} over" if remainder else "nothing over"
        tail, mask = (table[self.width, self.factor, uneven] for uneven in METHODS)
        self._finding(
            f"A row of {self.width} split by {self.factor} makes {tables.counted(whole, 'full vector')}, with "
            f"{ending}. It takes {tail:.1f} ns with a tail, and {mask:.1f} ns with a mask.",
            "Both schedules gave the right answer.",
        )

    def visiting_order(self) -> go.Figure:
        return _visiting_order(self.width, self.factor)

    def time_against_width(self) -> go.Figure:
        figure = _times(self.results[self.results.factor == self.factor], "width", "width (elements)")
        return style.finished(figure, f"Time against width, split by {self.factor}", self._measured_on)

    def time_against_factor(self) -> go.Figure:
        figure = _times(self.results[self.results.width == self.width], "factor", "split factor (lanes)")
        return style.finished(figure, f"Time against split factor, at width {self.width}", self._measured_on)

    def explore(self) -> None:
        def draw(width: int, factor: int, uneven: Any) -> list[Any]:
            table = time_splits([(width, factor)], self._effort)
            bars = go.Bar(
                x=list(table.row_nanoseconds),
                y=list(table.uneven),
                orientation="h",
                texttemplate="%{x:.1f}",
                marker_color=[LOOKS[method][0] for method in table.uneven],
            )
            figure = go.Figure(bars).update_layout(xaxis_title="time per row (ns)")
            times = style.finished(figure, f"Width {width} by {factor}", self._measured_on, height=260)
            return [times, _visiting_order(width, factor), vectorized(filter_nest(width, width), factor, uneven)]

        def controls(widgets: Any) -> dict[str, Any]:
            sliders = {"width": widgets.IntSlider(min=1, max=128), "factor": widgets.IntSlider(min=1, max=32)}
            return sliders | {"uneven": widgets.Dropdown(options=METHODS)}

        def without_effect(values: dict[str, Any]) -> list[str]:
            return [] if values["width"] % values["factor"] else ["uneven"]

        explore(draw, controls, without_effect, width=self.width, factor=self.factor, uneven="tail")


def _times(table: pd.DataFrame, column: str, title: str) -> go.Figure:
    figure = go.Figure()
    for uneven, (colour, symbol) in LOOKS.items():
        rows = table[table.uneven == uneven].sort_values(column)
        marker = {"color": colour, "symbol": symbol, "size": 9}
        figure.add_scatter(
            x=list(rows[column]), y=list(rows.row_nanoseconds), name=uneven, marker=marker, mode="lines+markers"
        )
    # Widths and factors are whole numbers, so a short range must not get ticks between them.
    figure.update_xaxes(title=title, dtick=1 if table[column].max() - table[column].min() < 10 else None)
    return figure.update_layout(yaxis={"title": "time per row (ns)", "rangemode": "tozero"})


def _visiting_order(width: int, factor: int) -> go.Figure:
    cases = list(product(METHODS, (False, True)))
    titles = [f"{uneven}, {'after' if reordered else 'before'} the reorder" for uneven, reordered in cases]
    figure = make_subplots(2, 2, subplot_titles=titles, vertical_spacing=0.22)
    for panel, (uneven, reordered) in enumerate(cases):
        schedule = vectorized(filter_nest(DRAWN_ROWS, width), factor, uneven, reordered)
        figure.add_traces(_order_traces(schedule, width, legend=panel == 3), panel // 2 + 1, panel % 2 + 1)
    figure.update_xaxes(
        title="x (elements)", range=[-0.5, round_up(width, factor) - 0.5], showgrid=False, zeroline=False
    )
    figure.update_yaxes(title="y (rows)", range=[DRAWN_ROWS - 0.5, -0.5], dtick=1, showgrid=False, zeroline=False)
    figure.update_layout(coloraxis={"colorscale": [[0, "#E8F1FA"], [1, style.SKY]], "showscale": False})
    return style.finished(figure, f"Visiting order, width {width} by {factor}", "traced by the interpreter", height=540)


def _order_traces(schedule: Schedule, width: int, legend: bool) -> list[Any]:
    """Each vector as a numbered band, and a cross on each lane that a mask leaves idle."""
    firsts = [visit for visit in visits(schedule) if visit.points[0]["i"] == visit.points[0]["j"] == 0]
    order = np.zeros((DRAWN_ROWS, width))
    centres, idle = [], []
    for number, visit in enumerate(firsts, start=1):
        y, x, active = visit.points[0]["y"], visit.points[0]["x"], len(visit.points)
        order[y, x : x + active] = number
        centres.append((x + (active - 1) / 2, y, number))
        idle += [(lane, y) for lane in range(x + active, x + visit.width)]
    # Where vectors are too narrow for their numbers, only some columns have them.
    columns = sorted({x for x, _, _ in centres})
    step = ceil_divide(len(columns), NUMBERS_IN_A_ROW)
    numbered = columns[step // 2 : len(columns) - step // 2 : step]
    across, down, numbers = zip(*(centre for centre in centres if centre[0] in numbered), strict=True)
    return [
        go.Heatmap(z=order.tolist(), coloraxis="coloraxis", ygap=3, hovertemplate="vector %{z}<extra></extra>"),
        go.Scatter(x=across, y=down, text=numbers, mode="text", cliponaxis=False, showlegend=False, hoverinfo="skip"),
        go.Scatter(
            x=[x for x, _ in idle],
            y=[y for _, y in idle],
            mode="markers",
            name="wasted lane",
            showlegend=legend,
            marker={"symbol": "x", "size": 5, "color": style.RED},
        ),
    ]


def filter_nest(rows: int, width: int) -> Nest:
    y, x, i, j = axis("y", rows), axis("x", width), axis("i", 3), axis("j", 3)
    image, taps, out = (Buffer("image", (rows + 2, width + 2)), Buffer("taps", (3, 3)), Buffer("out", (rows, width)))
    return Nest(out[y, x], image[y + i, x + j] * taps[i, j], sum_over=[i, j])


def vectorized(nest: Nest, factor: int, uneven: Uneven, reordered: bool = False) -> Schedule:
    """Reordering takes `x_outer` outside `y`, so that the image is walked in columns of vectors."""
    schedule = Schedule(nest).split("x", factor, uneven).vectorize("x_inner").reorder("i", "j", "x_inner")
    return schedule.reorder("x_outer", "y") if reordered else schedule


def time_splits(cases: Iterable[tuple[int, int]], effort: Effort) -> pd.DataFrame:
    """Nanoseconds per row for each (width, factor), with a tail and with a mask."""
    wanted, rng = set(cases), np.random.default_rng(0)

    def inputs(width: int, factor: int) -> tuple[Any, ...] | None:
        if (width, factor) not in wanted:
            return None
        nest = filter_nest(TIMED_ROWS, width)
        compiled = {uneven: CompiledSchedule(vectorized(nest, factor, uneven)) for uneven in METHODS}
        image, taps = rng.random((TIMED_ROWS + 2, width + 2), np.float32), rng.random((3, 3), np.float32)
        return compiled, image, taps, np.full((TIMED_ROWS, width), np.nan, np.float32)

    def split_with(uneven: Uneven) -> Callable[..., np.ndarray]:
        return lambda compiled, image, taps, out: compiled[uneven](image=image, taps=taps, out=out)

    def reference(compiled: object, image: np.ndarray, taps: np.ndarray, out: np.ndarray) -> np.ndarray:
        return np.einsum("yxij,ij->yx", np.lib.stride_tricks.sliding_window_view(image, (3, 3)), taps, out=out)

    sizes = {"width": sorted({width for width, _ in wanted}), "factor": sorted({factor for _, factor in wanted})}
    contenders: dict[str, Callable[..., np.ndarray]] = {uneven: split_with(uneven) for uneven in METHODS}
    table = timeit(contenders, inputs=inputs, sizes=sizes, reference=reference, effort=effort).results
    table = table.assign(uneven=table.contender, row_nanoseconds=table.seconds / TIMED_ROWS * 1e9)
    return table[["width", "factor", "uneven", "row_nanoseconds", "rounds"]]
