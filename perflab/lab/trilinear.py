"""The trilinear notebook: a scan on its way to labels, and how near resampling comes to the speed of memory."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.core.layout import LAYOUTS, Layout, Shape, round_up
from perflab.core.problem import Spec
from perflab.figures import result_figures, style, tables
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.lab.scan import Scan, costs, costs_figure, generated_scan, slices_figure
from perflab.measure.limits import FLOAT32
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.op import upsample_trilinear
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.ops.upsample.volumes import FLOPS_PER_ELEMENT
from perflab.runtime.planner import plan_for
from perflab.workloads.workload import Layer, Workload

DIRECTIONS = {"forward": "upsample_trilinear", "backward": "upsample_trilinear_backward"}
# Shares of each side. Each step is about three times the volume of the last.
LADDER = 0.25, 0.35, 0.5, 0.7, 1.0
# A smaller change in a slice is float32's rounding.
ROUNDING = 1e-6
# Along a shorter side, plotly would put ticks between the voxels.
FEW_VOXELS = 7
MAX_ASPECT = 3


class Trilinear(Notebook):
    def __init__(
        self,
        *,
        shape: Any = "8,48,48,48",
        scale: Any = 2,
        align_corners: Any = False,
        threads: Any = None,
        layout: Any = "channels_first",
        effort: Any = "standard",
        results: Any = None,
        replay: Any = None,
        run: Any = None,
    ) -> None:
        super().__init__(threads, effort, results, replay, run, "upsample")
        self._shape = tuple(parameters.shape("shape", shape, [4]))
        scales = parameters.several("scale", scale, parameters.positive, [1, 3])
        self._scale = tuple(scales * (3 // len(scales)))
        self._align_corners = parameters.flag("align_corners", align_corners)
        self._layout: Layout = parameters.choice("layout", layout, LAYOUTS)
        self._problem(self._shape, self._scale, self._align_corners)
        self._workload = size_ladder(self._shape, self._scale, self._align_corners, self._layout)

    @cached_property
    def results(self) -> pd.DataFrame:
        """Every measurement, with the resized volume's `megabytes`, and the forward limit again as `fill_seconds`."""
        table = self._benchmark(self._workload)
        itemsizes = table.problem.str.extract(r"float(\d+)")[0].astype(int) / 8
        forward = table[table.operation == DIRECTIONS["forward"]].groupby("flops").limit_seconds.first()
        return table.assign(
            megabytes=table.flops // FLOPS_PER_ELEMENT * itemsizes / 1e6, fill_seconds=table.flops.map(forward)
        ).sort_values("megabytes")

    def finding(self) -> None:
        largest = self.results[self.results.megabytes == self.results.megabytes.max()]
        parts, notes = [], []
        for direction, operation in DIRECTIONS.items():
            rows = largest[largest.operation == operation]
            chosen, peers = rows[rows.chosen].iloc[0], rows[rows.peer].set_index("contender").seconds
            parts.append(f"takes {tables.duration(chosen.seconds)}, at {chosen.share_of_limit:.0%} of the limit")
            notes.append(f"The {direction} kernel is {chosen.contender}.")
            if len(peers):
                notes.append(f"For that pass, {result_figures.against_peers(peers.to_dict())}.")
        forward, backward = parts
        text = f"Resizing to a volume of {chosen.megabytes:.3g} MB {forward}. The backward pass {backward}."
        self._finding(text, *notes)

    def scan(self) -> Scan:
        """It has a slice for each plane of `shape`, and four times its pixels along each side, within limits."""
        depth, height, width = (min(max(length, 8), 64) for length in self._shape[1:])
        return generated_scan((4 * width, 4 * height, depth))

    def scan_slices(self, scan: Scan, image: np.ndarray, labels: np.ndarray) -> go.Figure:
        return slices_figure(scan, image, labels)

    def scan_costs(self, scan: Scan, image: np.ndarray, logits: np.ndarray) -> go.Figure | None:
        """None in a replay."""
        if self._replayed:
            return None
        with self._on_threads():
            return costs_figure(costs(scan, image, logits, self._effort_name), self._measured_on)

    def slices(self) -> go.Figure:
        return _slices(self._shape[1:], self._scale, self._align_corners)

    def corners(self) -> go.Figure:
        """A short ramp resized both ways: the value of an output is the place that it sampled."""
        inputs, scale = 5, self._scale[2]
        outputs = max(math.floor(inputs * scale), 1)
        figure = go.Figure()
        for align, colour, symbol in ((False, style.BLUE, "circle"), (True, style.ORANGE, "diamond")):
            positions = Axis.of(inputs, outputs, scale, align).positions()
            marker = {"color": colour, "symbol": symbol, "size": 10}
            figure.add_scatter(y=list(positions), name=f"align_corners={align}", marker=marker, mode="lines+markers")
        figure.update_layout(
            xaxis={"title": "output sample (index)", "dtick": max(outputs // 10, 1)},
            yaxis={"title": "place in the input (samples)", "dtick": 1},
        )
        return style.finished(
            figure, f"Where {outputs} outputs fall among {inputs} inputs", "from the coordinate tables", 400
        )

    def times(self) -> go.Figure:
        table = self.results
        figure = self._side_by_side(table.seconds * 1e3, table.limit_seconds * 1e3, "time (ms)")
        return style.finished(figure, "Time against size", self._measured_on, height=540)

    def bandwidth(self) -> go.Figure:
        table = self.results
        figure = self._side_by_side(
            table.megabytes / table.seconds / 1e3,
            table.megabytes / table.limit_seconds / 1e3,
            "resized volume per second (GB/s)",
        )
        return style.finished(figure, "Speed against size", self._measured_on, height=540)

    def kernels(self) -> Any:
        return result_figures.kernels_table(self.results.contender)

    def choices(self) -> Any:
        return result_figures.choices_table(self.results)

    def in_a_unet(self) -> go.Figure | None:
        """None without torch, and in a replay."""
        if self._replayed or not find_spec("torch"):
            return None
        from perflab.lab.whole_model.experiment import time_by_operator
        from perflab.torch.architectures import bundled_model

        side = min(max(round_up(min(self._shape[1:]), 8), 16), 64)
        with self._on_threads():
            table = time_by_operator(bundled_model("unet3d"), (1, 1, side, side, side), self._effort)
        figure = go.Figure()
        for engine, seconds in table.items():
            marks = {"marker_color": style.colour(engine), "texttemplate": "%{y:.1f}"}
            figure.add_bar(x=table.index, y=seconds * 1e3, name=engine, **marks)
        figure.update_layout(yaxis_title="time in one pass (ms)")
        return style.finished(figure, f"A 3D U-Net on a patch of {side} voxels a side", self._measured_on)

    def explore(self) -> None:
        def draw(channels: int, depth: int, height: int, width: int, scale: float, align_corners: bool) -> list[Any]:
            problem = self._problem((channels, depth, height, width), (scale,) * 3, align_corners)
            with self._on_threads():
                plan = plan_for(problem)
            return [result_figures.plan_bars(plan), _slices((depth, height, width), (scale,) * 3, align_corners)]

        def controls(widgets: Any) -> dict[str, Any]:
            sliders = {name: widgets.IntSlider(min=1, max=96) for name in sides}
            return sliders | {
                "scale": widgets.FloatSlider(min=0.25, max=4, step=0.25),
                "align_corners": widgets.Checkbox(),
            }

        def without_effect(values: dict[str, Any]) -> list[str]:
            return ["align_corners"] if values["scale"] == 1 else []

        sides = dict(zip(("channels", "depth", "height", "width"), self._shape, strict=True))
        explore(draw, controls, without_effect, **sides, scale=self._scale[2], align_corners=self._align_corners)

    def _problem(self, shape: tuple[int, ...], scale: tuple[float, ...], align_corners: bool) -> UpsampleProblem:
        return UpsampleProblem.forward_of(
            Spec.dense((1, *shape), np.dtype("float32"), self._layout), None, scale, align_corners, False
        )

    def _side_by_side(self, values: pd.Series, limit: pd.Series, title: str) -> go.Figure:
        figure = make_subplots(1, 2, shared_yaxes=True, subplot_titles=list(DIRECTIONS))
        listed: set[str] = set()
        for column, operation in enumerate(DIRECTIONS.values(), start=1):
            rows = self.results[self.results.operation == operation]
            line = go.Scatter(
                x=list(rows[rows.chosen].megabytes),
                y=list(limit[rows[rows.chosen].index]),
                name="the limit",
                mode="lines",
                line={"color": style.GREY, "dash": "dash"},
                legendgroup="the limit",
            )
            for trace in (*result_figures.by_contender(rows, rows.megabytes, values, "lines+markers"), line):
                figure.add_trace(trace.update(showlegend=trace.name not in listed), 1, column)
                listed.add(trace.name)
        figure.update_xaxes(style.log_axis("resized volume (MB)")).update_yaxes(style.log_axis(""))
        return figure.update_layout(yaxis_title=title)


def _slices(size: tuple[int, ...], scale: tuple[float, ...], align_corners: bool) -> go.Figure:
    before = phantom(size)
    after, other = (
        upsample_trilinear(before, scale_factor=scale, align_corners=align)
        for align in (align_corners, not align_corners)
    )
    change = np.abs(other - after)
    largest_change = float(change[0, 0, change.shape[2] // 2].max())
    is_changed = largest_change > ROUNDING
    panels = {
        "input": before,
        f"output, align_corners={align_corners}": after,
        "change if that is switched" if is_changed else "no change if that is switched": change,
    }
    figure = make_subplots(1, 3, subplot_titles=list(panels))
    for column, volume in enumerate(panels.values(), start=1):
        # The change is small beside the values, and on their scale would be one dark field.
        scale_name = "coloraxis2" if column == 3 else "coloraxis"
        figure.add_heatmap(z=volume[0, 0, volume.shape[2] // 2], coloraxis=scale_name, row=1, col=column)
        height, width = volume.shape[3:]
        figure.update_xaxes(dtick=1 if width < FEW_VOXELS else None, row=1, col=column)
        figure.update_yaxes(dtick=1 if height < FEW_VOXELS else None, row=1, col=column)
        # Square voxels would make a thin slice a line, with no room for its ticks.
        if max(height, width) <= MAX_ASPECT * min(height, width):
            figure.update_yaxes(scaleanchor=f"x{column if column > 1 else ''}", row=1, col=column)
    figure.update_yaxes(autorange="reversed", constrain="domain")
    # Plotly would put a field of zeros in the middle of its scale.
    change_scale = {"colorscale": ["white", style.RED], "cmin": 0, "cmax": largest_change if is_changed else 1}
    figure.update_xaxes(title="width (voxels)", constrain="domain")
    figure.update_layout(
        yaxis_title="height (voxels)",
        coloraxis={"colorscale": "Cividis", "colorbar": {"title": "value", "thickness": 14}},
        coloraxis2=change_scale | {"colorbar": {"title": "change", "thickness": 14, "x": 1.11}},
    )
    return style.finished(figure, "The middle slice of a generated volume", f"{size} resized to {after.shape[2:]}", 440)


def phantom(size: Shape) -> np.ndarray:
    """A ball inside a shell, on a slope: edges show the smoothing, and the slope shows a shift."""
    z, y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in size), indexing="ij", sparse=True)
    radius = np.sqrt(z**2 + y**2 + x**2)
    ball = np.sqrt(z**2 + (y + 0.2) ** 2 + (x - 0.2) ** 2) < 0.3
    return (0.6 * (abs(radius - 0.8) < 0.13) + 0.8 * ball + 0.1 * (x + 1)).astype(np.float32)[None, None]


def size_ladder(shape: Shape, scale: Sequence[float], align_corners: bool, layout: Layout) -> Workload:
    """Forward and backward, on volumes of (C, D, H, W) `shape` and smaller."""
    layers = {}
    for share in LADDER:
        sides = [
            max(round(length * share), math.ceil(1 / factor), 1)
            for length, factor in zip(shape[1:], scale, strict=True)
        ]
        forward = UpsampleProblem.forward_of(
            Spec.dense((1, shape[0], *sides), FLOAT32, layout), None, tuple(scale), align_corners, False
        )
        for direction, problem in (("forward", forward), ("backward", replace(forward, backward=True))):
            name = f"{'x'.join(map(str, sides))} {direction}"
            layers[name] = Layer(name, 1, problem)
    return Workload("volumes", tuple(layers.values()))
