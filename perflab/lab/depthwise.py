"""The depthwise notebook: what fixing the filter size at compile time gains."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from perflab.core.errors import InputError
from perflab.core.layout import LAYOUTS
from perflab.figures import result_figures, style, tables
from perflab.lab.base import parameters
from perflab.lab.base.notebook import Notebook
from perflab.loops.schedule import Schedule
from perflab.measure.regret import geometric_mean, network_seconds
from perflab.ops.conv.cpu.depthwise_tiles import DepthwiseTile, depthwise_schedule
from perflab.ops.conv.problem import ConvProblem
from perflab.workloads.workload import Workload, load_workload

GENERIC = "depthwise_generic"


class Depthwise(Notebook):
    def __init__(
        self,
        *,
        networks: Any = "mobilenet_v2,efficientnet_b0",
        batch: Any = None,
        threads: Any = None,
        layout: Any = "channels_last",
        effort: Any = "standard",
        results: Any = None,
        replay: Any = None,
        run: Any = None,
    ) -> None:
        super().__init__(threads, effort, results, replay, run, "conv2d")
        images = None if parameters.is_unset(batch) else parameters.count("batch", batch)
        order = parameters.choice("layout", layout, LAYOUTS)
        sources = [networks] if isinstance(networks, Workload) else networks
        workloads = parameters.several(
            "networks", sources, lambda _, name: load_workload(name, batch=images, layout=order)
        )
        layers = {
            (name := f"{workload.name} {layer.name}"): replace(layer, name=name)
            for workload in workloads
            for layer in workload.layers
            if isinstance(layer.problem, ConvProblem) and layer.problem.is_depthwise
        }
        if not layers:
            raise InputError(f"parameter networks must name a workload with depthwise layers, got {networks!r}")
        self._workload = Workload("depthwise layers", tuple(layers.values()))

    @cached_property
    def results(self) -> pd.DataFrame:
        """Measurements of the depthwise kernels and the peers, with `speed_up` over the generic kernel."""
        table = self._benchmark(self._workload)
        generic = table[table.contender == GENERIC].set_index("layer").seconds
        if generic.empty:
            raise InputError("parameter replay: that run has no depthwise layers")
        table = table[table.layer.isin(generic.index)].copy()
        table["speed_up"] = table.layer.map(generic) / table.seconds
        return table[table.peer | table.chosen | table.contender.str.startswith("depthwise")]

    def finding(self) -> None:
        chosen, totals = self.results[self.results.chosen], network_seconds(self.results)
        self._finding(
            f"On {tables.counted(len(chosen), 'depthwise layer')}, the chosen kernels run "
            f"{geometric_mean(chosen.speed_up):.2f} times as fast as the generic one, and reach "
            f"{geometric_mean(chosen.share_of_limit):.0%} of the machine's limit. "
            f"In all, {result_figures.against_peers(totals)}.",
            "Each call is timed from Python.",
        )

    def kernels(self) -> Any:
        return result_figures.kernels_table(self.results.contender)

    def schedule(self, filter_size: int | None = None) -> Schedule:
        """The loops of the shipped tile at 16 lanes: generic, or for a fixed filter size at stride 1."""
        return depthwise_schedule(DepthwiseTile("channels", (filter_size, 1) if filter_size else None, 1, 8, False, 16))

    def speed_up(self) -> go.Figure:
        axis = {"title": "speed-up over depthwise_generic (times)", "rangemode": "tozero"}
        figure = result_figures.per_layer(self.results, self.results.speed_up, axis)
        return style.finished(figure, "Specialised against generic", self._measured_on, height=580)

    def share_of_limit(self) -> go.Figure:
        axis = {"title": "share of the limit (%)", "rangemode": "tozero"}
        figure = result_figures.per_layer(self.results, self.results.share_of_limit * 100, axis)
        return style.finished(figure, "How much is left to gain", self._measured_on, height=580)
