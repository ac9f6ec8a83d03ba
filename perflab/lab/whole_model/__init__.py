"""The whole_model notebook: where a forward pass spends its time, and how it stands beside the peers."""

import runpy
import sys
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from perflab.core.arguments import did_you_mean
from perflab.core.errors import InputError, as_input_error
from perflab.core.files import where_sought
from perflab.figures import result_figures, style, tables
from perflab.lab.base import parameters
from perflab.lab.base.notebook import Notebook, shows_progress
from perflab.measure.calibration import ensure_calibrated
from perflab.runtime.explain import explain

IMAGE = 1, 3, 224, 224
MODELS: dict[str, tuple[int, ...]] = {"unet3d": (1, 1, 64, 64, 64)}
MODELS |= dict.fromkeys(("resnet18", "resnet50", "mobilenet_v2", "efficientnet_b0"), IMAGE)
MODELS |= dict.fromkeys(("densenet121", "hybrid", "pyramid"), IMAGE)
NEEDS_TORCH = "Whole models need PyTorch: `pip install torch`. For its peers, add `onnx onnxruntime openvino`."


class WholeModel(Notebook):
    """Without torch, the finding says what to install and the other methods give None."""

    def __init__(
        self,
        *,
        model: Any = "unet3d",
        input_shape: Any = None,
        threads: Any = None,
        effort: Any = "standard",
    ) -> None:
        """`model` is a bundled name, a module, or "FILE.py:NAME" for a module or a function that makes one."""
        super().__init__(threads, effort)
        self._model, self._name = model, model if isinstance(model, str) else type(model).__name__
        shape = MODELS.get(self._name, IMAGE) if parameters.is_unset(input_shape) else input_shape
        self._shape = parameters.shape("input_shape", shape)
        file, _, name = self._name.rpartition(":")
        if not hasattr(model, "named_modules") and self._name not in MODELS and not (name and Path(file).is_file()):
            raise InputError(
                f"parameter model must be one of {', '.join(MODELS)}, or FILE.py:NAME for a file that exists"
                f"{where_sought(file)}, got {model!r}.{did_you_mean(self._name, MODELS)}"
            )
        self.has_torch = find_spec("torch") is not None

    @cached_property
    def module(self) -> Any:
        import torch

        from perflab.torch.architectures import bundled_model

        if not isinstance(self._model, str):
            return self._model
        if self._model in MODELS:
            return bundled_model(self._model)
        file, _, name = self._model.rpartition(":")
        # As when Python runs the file, it can import the modules beside it.
        if (folder := str(Path(file).resolve().parent)) not in sys.path:
            sys.path.insert(0, folder)
        with as_input_error(f"parameter model: {file} does not load"):
            found = runpy.run_path(file).get(name)
        if callable(found) and not isinstance(found, torch.nn.Module):
            with as_input_error(f"parameter model: {name} must make the module with no arguments, and {name}() fails"):
                found = found()
        if not isinstance(found, torch.nn.Module):
            raise InputError(f"parameter model: {file} has no torch module {name!r}, nor a function that makes one")
        return found.eval()

    @cached_property
    def example(self) -> Any:
        """A random input, on which the model is known to run."""
        import torch

        module, x = self.module, torch.randn(self._shape, generator=torch.Generator().manual_seed(0))
        failure = f"This page calls a model with one float32 tensor, and {self._name} fails on input_shape {self._size}"
        with as_input_error(failure), torch.no_grad():
            module(x.clone())
        return x

    @property
    def _size(self) -> str:
        return "x".join(map(str, self._shape))

    @cached_property
    def _measured(self) -> tuple[Any, pd.DataFrame, pd.DataFrame]:
        from perflab.lab.whole_model.experiment import time_engines, time_steps
        from perflab.torch import optimize

        # A mistake in the model is found before a calibration has taken minutes.
        x = self.example
        with self._on_threads():
            ensure_calibrated(progress=shows_progress())
            optimized = optimize(self.module, progress=shows_progress())
            engines = time_engines(self.module, optimized, x, self._effort)
            return explain(optimized, x), engines, time_steps(optimized, x, self._effort)

    @property
    def results(self) -> pd.DataFrame:
        """Each step's kernel, what it fused, and its `predicted` and measured `seconds`."""
        return self._measured[2]

    @property
    def engines(self) -> pd.DataFrame:
        """The whole pass in each engine."""
        return self._measured[1]

    def finding(self) -> None:
        if not self.has_torch:
            return self._finding(NEEDS_TORCH)
        seconds, steps = self.engines.set_index("engine").seconds.dropna(), self._measured[0].steps
        ours, rival = seconds["perflab"], seconds.drop("perflab").idxmin()
        self._finding(
            f"On an input of {self._size}, {self._name} takes {tables.duration(ours)} in perflab. That is "
            f"{seconds[rival] / ours:.2f} times as fast as the best peer, {rival}, which takes "
            f"{tables.duration(seconds[rival])}.",
            f"perflab runs {sum(bool(step.kernel) for step in steps)} of its {tables.counted(len(steps), 'step')}.",
            *(f"No time for {row.engine}: {row.note}." for row in self.engines.itertuples() if row.note),
        )

    @property
    def _provenance(self) -> str:
        return super()._provenance if self.has_torch else "No times were taken."

    @property
    def _used(self) -> dict[str, Any]:
        return super()._used | {"model": self._name, "input_shape": ",".join(map(str, self._shape))}

    def totals(self) -> go.Figure | None:
        if not self.has_torch:
            return None
        table = self.engines.dropna().sort_values("seconds", ascending=False)
        colours = [style.colour("perflab") if name == "perflab" else style.GREY for name in table.engine]
        bars = go.Bar(
            x=table.seconds * 1e3, y=table.engine, orientation="h", marker_color=colours, texttemplate="%{x:.3~r}"
        )
        figure = go.Figure(bars).update_xaxes(title="time of one pass (ms)")
        return style.finished(figure, "The whole pass", self._measured_on, height=360)

    def step_times(self) -> go.Figure | None:
        if not self.has_torch:
            return None
        table, figure = self.results, go.Figure()
        for kernel in style.in_legend_order(table.kernel):
            own = table[table.kernel == kernel]
            labels = [f"{style.text(row.step)}<br>{style.text(row.fused)}" for row in own.itertuples()]
            colour = style.colour(next((part for part in kernel.split(" + ") if "depthwise" in part), kernel))
            # With no width, a kernel's bars are as wide as the gap between its steps.
            bars = {"name": kernel, "width": 0.8, "marker_color": colour, "hovertext": labels}
            figure.add_bar(x=own.index + 1, y=own.seconds * 1e6, **bars)
        dash = {"symbol": "line-ew", "size": 10, "line": {"width": 2, "color": style.BLACK}}
        figure.add_scatter(x=table.index + 1, y=table.predicted * 1e6, mode="markers", marker=dash, name="modelled")
        figure.update_xaxes(title="step", dtick=1 if len(table) < 10 else None)
        figure.update_layout(barmode="overlay", yaxis_title="time inside the pass (µs)")
        return style.finished(figure, "Step by step", self._measured_on)

    def kernels(self) -> Any:
        if not self.has_torch:
            return None
        return result_figures.kernels_table(name for step in self.results.kernel for name in step.split(" + "))

    def steps(self) -> Any:
        if not self.has_torch:
            return None
        table = self._measured[2]  # `results` would add a column for each parameter
        table = table.assign(predicted=table.predicted * 1e6, seconds=table.seconds * 1e6)
        table = table.rename(columns={"predicted": "modelled µs", "seconds": "measured µs"}).drop(columns="reason")
        return table.set_axis(table.index + 1).style.format(precision=0, na_rep="-", thousands=",", escape="html")

    def left_to_torch(self) -> Any:
        if not self.has_torch:
            return None
        rows = [(step.reason, step.name) for step in self._measured[0].steps if step.kernel is None]
        table = pd.DataFrame(rows or [("nothing: perflab runs every step", None)], columns=["reason", "step"])
        summary = table.groupby("reason", sort=False).step.agg(steps="count", first="first").reset_index()
        return summary.style.format(na_rep="-", escape="html").hide()
