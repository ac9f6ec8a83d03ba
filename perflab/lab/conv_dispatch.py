"""The conv_dispatch notebook: which kernel each layer gets, why, and whether that was right."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from perflab.core.errors import InputError
from perflab.core.layout import LAYOUTS, Layout
from perflab.dispatch.plan import Plan
from perflab.figures import result_figures, style
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook
from perflab.measure.regret import geometric_mean, network_seconds, regrets
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.runtime.planner import plan_for
from perflab.workloads.workload import load_workload

# What one might write by hand: the most specialised technique that can run the layer.
FIXED_RULE = "depthwise_generic", "gemm_1x1", "winograd_f4", "gemm_im2col"
MAP_CHANNELS = 4, 8, 16, 32, 64, 128, 256, 512, 1024
MAP_SIZES = 2, 4, 7, 14, 28, 56, 112
MAP_PANELS = {"3x3": (3, False), "1x1": (1, False), "depthwise 3x3": (3, True)}


class ConvDispatch(Notebook):
    def __init__(
        self,
        *,
        workload: Any = "resnet18",
        batch: Any = None,
        threads: Any = None,
        layout: Any = "channels_last",
        effort: Any = "standard",
        results: Any = None,
        replay: Any = None,
        run: Any = None,
    ) -> None:
        super().__init__(threads, effort, results, replay, run, "conv")
        if self._recording:
            recorded = self._recording.settings()
            workload, batch, layout = "resnet18", recorded.get("batch"), recorded["layout"]
        self._batch = None if parameters.is_unset(batch) else parameters.count("batch", batch)
        self._layout: Layout = parameters.choice("layout", layout, LAYOUTS)
        loaded = load_workload(workload, batch=self._batch, layout=self._layout)
        convs = tuple(layer for layer in loaded.layers if layer.problem.operation.startswith("conv"))
        if not convs:
            raise InputError(f"parameter workload must list conv layers, and {loaded.name} lists only resamplings")
        volumes = (f"{layer.name!r}: not a conv" for layer in loaded.layers if layer not in convs)
        self._workload = replace(loaded, layers=convs, skipped=(*loaded.skipped, *volumes))
        if self._replayed:
            self._workload = replace(self._workload, name=self._replayed[0].workload, skipped=())

    @cached_property
    def results(self) -> pd.DataFrame:
        """Every measurement, as `perflab.load_results` gives them."""
        return self._benchmark(self._workload)

    def finding(self) -> None:
        totals, table = network_seconds(self.results), regrets(self.results, FIXED_RULE)
        means = table.groupby("policy").regret.agg(geometric_mean)
        others = [
            f"With {name}, it is {means[policy] - 1:.1%} slower."
            for policy, name in (("fixed rule", "a fixed rule"), ("best single kernel", "the best single kernel"))
            if policy in means
        ]
        self._finding(
            f"For the conv layers of {self._workload.name}, {result_figures.against_peers(totals)}. On average, the "
            f"kernel that the cost model chooses is {means['cost model'] - 1:.1%} slower than the fastest one.",
            *others,
            *(f"Left out {note}." for note in self._workload.skipped),
            "Each call is timed from Python.",
        )

    def kernels(self) -> Any:
        return result_figures.kernels_table(self.results.contender)

    def choices(self) -> Any:
        return result_figures.choices_table(self.results)

    def layer_times(self) -> go.Figure:
        figure = result_figures.per_layer(self.results, self.results.seconds * 1e6, style.log_axis("time (µs)"))
        return style.finished(figure, f"Time per layer of {self._workload.name}", self._measured_on, height=540)

    def winner_map(self) -> go.Figure:
        figure = make_subplots(1, len(MAP_PANELS), shared_yaxes=True, subplot_titles=list(MAP_PANELS))
        listed: set[str] = set()
        for column, (side, depthwise) in enumerate(MAP_PANELS.values(), start=1):
            plans = {
                (c, n): self._plan(c, c, n, side, 1, depthwise, self._layout) for c in MAP_CHANNELS for n in MAP_SIZES
            }
            for name in style.in_legend_order(plan.chosen for plan in plans.values()):
                channels, sizes = zip(
                    *(map(str, cell) for cell, plan in plans.items() if plan.chosen == name), strict=True
                )
                figure.add_scatter(
                    x=sizes,
                    y=channels,
                    name=name,
                    mode="markers",
                    marker=style.marker(name) | {"size": 20},
                    legendgroup=name,
                    showlegend=name not in listed,
                    row=1,
                    col=column,
                )
                listed.add(name)
        figure.update_xaxes(title="image side (pixels)", type="category", categoryarray=list(map(str, MAP_SIZES)))
        figure.update_yaxes(type="category", categoryarray=list(map(str, MAP_CHANNELS)))
        figure.update_layout(yaxis_title="channels, in and out")
        source = f"modelled, from {next(iter(plans.values())).rates}; {self._layout}"
        return style.finished(figure, "The predicted winner, by channels and image size", source)

    def predictions(self) -> go.Figure:
        figure = result_figures.predicted_against_measured(self.results)
        return style.finished(figure, "Predicted against measured time", self._measured_on, height=540)

    def regret(self) -> go.Figure:
        figure = result_figures.regret_per_layer(regrets(self.results, FIXED_RULE))
        return style.finished(figure, "What each way of choosing loses", self._measured_on)

    def roofline(self) -> go.Figure:
        figure = result_figures.roofline(self.results)
        return style.finished(figure, "The chosen kernels against this machine's limits", self._measured_on)

    def explore(self) -> None:
        def draw(**shape: Any) -> list[Any]:
            plan = self._plan(**shape)
            return [result_figures.plan_bars(plan), plan]

        def controls(widgets: Any) -> dict[str, Any]:
            return {
                "channels": widgets.IntSlider(min=1, max=1024),
                "filters": widgets.IntSlider(min=1, max=1024),
                "size": widgets.IntSlider(min=1, max=224),
                "filter_size": widgets.Dropdown(options=[1, 3, 5, 7]),
                "stride": widgets.Dropdown(options=[1, 2]),
                "layout": widgets.Dropdown(options=LAYOUTS),
                "depthwise": widgets.Checkbox(),
            }

        explore(
            draw,
            controls,
            lambda values: ["filters"] * values["depthwise"],
            channels=64,
            filters=64,
            size=56,
            filter_size=3,
            stride=1,
            depthwise=False,
            layout=self._layout,
        )

    def _plan(
        self, channels: int, filters: int, size: int, filter_size: int, stride: int, depthwise: bool, layout: Layout
    ) -> Plan:
        shape, groups = ((channels, 1), channels) if depthwise else ((filters, channels), 1)
        options = ConvOptions.checked((*shape, filter_size, filter_size), stride, filter_size // 2, 1, groups)
        with self._on_threads():
            return plan_for(
                ConvProblem.of(options, (self._batch or 1, channels, size, size), "float32", layout, prepared=True)
            )
