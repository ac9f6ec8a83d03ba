"""One generated scan on its way to labels: slices to look at, and what the steps around the network cost."""

import os
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots
from scipy import ndimage

from perflab.core.errors import WrongAnswerError
from perflab.core.layout import Shape
from perflab.figures import style
from perflab.measure.timeit.call import timeit
from perflab.ops.upsample.interpolate_op import interpolate_argmax
from perflab.ops.upsample.zoom_op import zoom
from perflab.runtime.peers import in_torch, installed

# In millimetres: thick slices of fine pixels, as a CT has.
SPACING = 0.8, 0.8, 2.5
# Each tissue's brightness in Hounsfield units, and its colour among the labels.
TISSUES = {
    "air": (-1000, "#F4F4F4"),
    "lung": (-750, "#88CCEE"),
    "fat": (-100, "#DDCC77"),
    "muscle": (50, "#CC6677"),
    "vessel": (300, "#882255"),
    "bone": (800, "#332288"),
}
# Ellipsoids, each drawn over those before it: a tissue, a centre and radii. The scan spans -1 to 1.
_ANATOMY = (
    ("fat", (0, 0, 0), (0.92, 0.7, 3)),
    ("muscle", (0, 0, 0), (0.8, 0.6, 3)),
    ("lung", (-0.42, 0, 0.2), (0.28, 0.42, 0.65)),
    ("lung", (0.42, 0, 0.25), (0.28, 0.42, 0.6)),
    ("vessel", (0.25, 0, -0.35), (0.2, 0.2, 0.25)),
    *(("bone", (0, 0, height), (0.09, 0.12, 0.14)) for height in (-0.8, -0.4, 0, 0.4, 0.8)),
)
# Libraries round differently, which can tip a near tie between two classes, or move a voxel by a fraction of a unit.
LEAST_AGREEMENT, ALLOWED_DIFFERENCE = 0.999, 0.5

Contenders = dict[str, Callable[[], np.ndarray]]


class Scan(NamedTuple):
    """`voxels` are int16 in Fortran order, as nibabel reads them. `tissues` has the brightness of each class."""

    voxels: np.ndarray
    spacing: np.ndarray
    tissues: np.ndarray


def generated_scan(shape: Shape) -> Scan:
    """A chest, roughly, with noise."""
    grid = np.meshgrid(*(np.linspace(-1, 1, length) for length in shape), indexing="ij", sparse=True)
    values = np.full(shape, float(TISSUES["air"][0]))
    for tissue, centre, radii in _ANATOMY:
        distance = sum(((axis - at) / radius) ** 2 for axis, at, radius in zip(grid, centre, radii, strict=True))
        values[distance < 1] = TISSUES[tissue][0]
    values += np.random.default_rng(0).normal(0, 12, shape)
    brightness = np.array([value for value, _ in TISSUES.values()], np.float32)
    return Scan(values.astype(np.int16, order="F"), np.array(SPACING), brightness)


def slices_figure(scan: Scan, image: np.ndarray, labels: np.ndarray) -> go.Figure:
    """A cut across the thick slices, drawn to scale."""
    panels = {"scan": scan.voxels, "resampled": image, "labels": labels}
    figure = make_subplots(1, 3, subplot_titles=list(panels), horizontal_spacing=0.02)
    width, _, height = scan.spacing * scan.voxels.shape
    colours = [colour for _, colour in TISSUES.values()]
    for column, (name, volume) in enumerate(panels.items(), start=1):
        dx, dy = width / volume.shape[0], height / volume.shape[2]
        grid = {"x0": dx / 2, "dx": dx, "y0": dy / 2, "dy": dy}
        scale, (least, most) = (colours, (0, len(colours) - 1)) if name == "labels" else ("gray", (-1000, 600))
        cut = volume[:, volume.shape[1] // 2].T
        figure.add_heatmap(z=cut, **grid, colorscale=scale, zmin=least, zmax=most, showscale=False, row=1, col=column)
        figure.update_yaxes(scaleanchor=f"x{column if column > 1 else ''}", row=1, col=column)
    for name, (_, colour) in TISSUES.items():
        marker = {"color": colour, "symbol": "square", "size": 12, "line": {"width": 1, "color": style.GREY}}
        figure.add_scatter(x=[None], y=[None], mode="markers", name=name, marker=marker)
    # With no axes and no margins, the three panels can still be read on a phone.
    figure.update_xaxes(range=[0, width], constrain="domain", visible=False)
    figure.update_yaxes(range=[0, height], constrain="domain", constraintoward="top", visible=False)
    figure.update_layout(legend={"orientation": "h", "y": 0, "itemclick": False}, margin={"l": 5, "r": 5, "b": 20})
    shapes = " to ".join("x".join(map(str, volume.shape)) for volume in panels.values())
    return style.finished(figure, f"A cut of {width:.0f} by {height:.0f} mm through the scan", shapes, 420)


def costs(scan: Scan, image: np.ndarray, logits: np.ndarray, effort: str) -> pd.DataFrame:
    """The `seconds` and `peak_bytes` of each `step` in each `library`. Torch has no cubic for volumes."""
    rows = []
    with ExitStack() as cleanup:
        for step, contenders in _steps(scan.voxels, image.shape, logits, cleanup).items():
            _check(step, contenders)
            times = timeit(contenders, check=False, effort=effort).results
            rows += [
                (step, row.contender, row.seconds, _peak_bytes(contenders[row.contender], row.contender == "torch"))
                for row in times.itertuples()
            ]
    return pd.DataFrame(rows, columns=["step", "library", "seconds", "peak_bytes"])


def costs_figure(table: pd.DataFrame, source: str) -> go.Figure:
    panels = {"time (ms)": table.seconds * 1e3, "peak memory (MiB)": table.peak_bytes / 2**20}
    figure = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.08)
    for row, (title, values) in enumerate(panels.items(), start=1):
        for library, rows in table.groupby("library", sort=False):
            shown = values[rows.index]
            marks = {"marker_color": style.colour(library), "texttemplate": "%{y:,.3~r}", "textposition": "outside"}
            legend = {"name": library, "legendgroup": library, "offsetgroup": library, "showlegend": row == 1}
            figure.add_bar(x=list(rows.step), y=list(shown), **marks, **legend, row=row, col=1)
        figure.update_yaxes(title=title, range=[0, 1.2 * values.max()], row=row, col=1)
    figure.update_layout(legend={"orientation": "h", "y": -0.08}, margin={"l": 55, "r": 5})
    return style.finished(figure, "The steps around the network", source, 600)


def _steps(voxels: np.ndarray, shape: Shape, logits: np.ndarray, cleanup: ExitStack) -> dict[str, Contenders]:
    """Each step as a user of each library would write it."""
    inward, back = np.divide(shape, voxels.shape), np.divide(voxels.shape, shape)
    as_cells: dict[str, Any] = {"mode": "nearest", "grid_mode": True}

    def labels_in_scipy() -> np.ndarray:
        return np.stack([ndimage.zoom(each, back, order=1, **as_cells) for each in logits[0]]).argmax(0)

    steps: dict[str, Contenders] = {
        step: {
            name: partial(function, voxels, inward, np.float32, order, **as_cells)
            for name, function in (("perflab", zoom), ("scipy", ndimage.zoom))
        }
        for step, order in (("cubic in", 3), ("linear in", 1))
    }
    steps["labels out"] = {"perflab": lambda: interpolate_argmax(logits, voxels.shape)[0], "scipy": labels_in_scipy}

    def trilinear(torch: Any, volumes: Any, size: Shape) -> Any:
        return torch.nn.functional.interpolate(volumes, size, mode="trilinear")[0]

    in_tensors = {
        "linear in": (voxels, lambda torch, x: lambda: trilinear(torch, x[None, None].float(), shape)[0].numpy()),
        "labels out": (logits, lambda torch, x: lambda: trilinear(torch, x, voxels.shape).argmax(0).numpy()),
    }
    for step, (array, make_call) in in_tensors.items():
        steps[step] |= {name: peer.call for name, peer in in_torch([array], cleanup, make_call).items()}
    return steps


def _check(step: str, contenders: Contenders) -> None:
    expected = contenders["scipy"]()
    for name, call in contenders.items():
        agreement = np.mean(abs(call() - expected) <= ALLOWED_DIFFERENCE)
        if not agreement >= (LEAST_AGREEMENT if expected.dtype.kind == "i" else 1):
            raise WrongAnswerError(
                f"in the step {step!r}, {name} and SciPy agree on only {agreement:.2%} of the voxels"
            )


def _peak_bytes(call: Callable[[], np.ndarray], is_torchs: bool) -> int:
    """The most that the call has allocated at once, its result included."""
    if is_torchs:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        with installed("torch").profiler.profile(profile_memory=True, acc_events=True) as profile:
            call()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        return int(np.cumsum([event.self_cpu_memory_usage for event in events]).max())
    tracemalloc.start()
    try:
        # A new thread has no scratch yet, so that is counted too.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(call).result()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
