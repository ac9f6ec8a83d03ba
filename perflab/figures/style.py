"""One look for all figures. A kernel has one colour and one marker wherever it appears."""

import html
import textwrap
from collections.abc import Container, Iterable
from typing import Any

import plotly.graph_objects as go

from perflab.core.kernel import plain_name

# From the palettes of Okabe and Ito and of Paul Tol, which hold up under colour blindness.
BLUE, SKY, GREEN, ORANGE, PINK, RED = "#0072B2", "#56B4E9", "#009E73", "#E69F00", "#CC79A7", "#D55E00"
INDIGO, SAND, OLIVE, WINE, GREY, BLACK = "#332288", "#DDCC77", "#999933", "#882255", "#888888", "#000000"

# Kernels that never compete for one problem may share a colour.
_LOOKS = {
    "direct_channels": (BLUE, "circle"),
    "direct_pixels": (SKY, "diamond"),
    "gemm_im2col": (GREEN, "square"),
    "gemm_taps": (OLIVE, "star-triangle-up"),
    "pool_channels": (SAND, "star-square"),
    "block_moments": (WINE, "star"),
    "group_moments": (GREY, "star"),
    "gemm_stacked": (GREEN, "star"),
    "gemm_attention": (BLUE, "star"),
    "gemm_1x1": (ORANGE, "triangle-up"),
    "gemm_1x1_pixels": (SAND, "triangle-down"),
    "winograd_f2": (PINK, "pentagon"),
    "winograd_f4": (RED, "hexagon"),
    "winograd_stride_2": (INDIGO, "octagon"),
    "depthwise_generic": (OLIVE, "bowtie"),
    "depthwise_3x3": (INDIGO, "triangle-left"),
    "depthwise_5x5": (INDIGO, "triangle-right"),
    "depthwise_7x7": (INDIGO, "hourglass"),
    "depthwise_3x3_pixels": (WINE, "triangle-left"),
    "depthwise_5x5_pixels": (WINE, "triangle-right"),
    "depthwise_7x7_pixels": (WINE, "hourglass"),
    "grouped_3x3": (WINE, "bowtie"),
    **dict.fromkeys(("eight_tap", "one_tap"), (ORANGE, "square")),
    **dict.fromkeys(("separable", "argmax_separable"), (BLUE, "circle")),
    **dict.fromkeys(("separable_2x", "argmax_separable_2x"), (RED, "diamond")),
    "separable_channels": (GREEN, "triangle-up"),
    "gather_taps": (ORANGE, "square"),
    "gather_separable": (BLUE, "circle"),
    "gather_separable_2x": (RED, "diamond"),
    "gather_separable_channels": (GREEN, "triangle-up"),
    **dict.fromkeys(("cuda_direct", "cuda_voxel", "cuda_scatter"), (SAND, "star-square")),
    **dict.fromkeys(("cuda_implicit_gemm_64", "cuda_sweep", "cuda_gather"), (INDIGO, "star-diamond")),
    **dict.fromkeys(("cuda_blend", "cuda_argmax"), (OLIVE, "hexagram")),
    "cuda_implicit_gemm_128": (WINE, "hexagram"),
    **dict.fromkeys(("cublas_1x1", "cublas_im2col"), (OLIVE, "octagon")),
    "cuda_depthwise_generic": (SAND, "bowtie"),
    **dict.fromkeys(("cuda_depthwise_3x3", "cuda_depthwise_5x5"), (RED, "star-diamond")),
    **dict.fromkeys(("perflab", "fused", "cuda_fused"), (BLUE, "circle")),
    "numpy": (ORANGE, "square"),
    "numexpr": (GREY, "triangle-up"),
    "torch": (BLACK, "x"),
    "scipy": (ORANGE, "square"),
    "onnxruntime": (GREY, "cross"),
}
_REGISTERED = "#44AA99", "star"
RING = {"symbol": "circle-open", "size": 17, "color": BLACK, "line": {"width": 1.5}}
LONGEST_LABEL, LONGEST_SUBTITLE = 22, 110
PLOT_CONFIG = {"displaylogo": False, "showSendToCloud": False, "responsive": True}


def colour(name: str) -> str:
    return marker(name)["color"]


def marker(name: str) -> dict[str, Any]:
    colour, symbol = _LOOKS.get(plain_name(name), _REGISTERED)
    return {"color": colour, "symbol": symbol, "size": 9}


def in_legend_order(names: Any) -> list[str]:
    order = list(_LOOKS)
    return sorted(set(names), key=lambda name: (order.index(name) if name in order else len(order), name))


def text(value: object) -> str:
    """Plotly reads tags and TeX in labels, and the names of layers and contenders come from users."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def layer_axis(names: Iterable[str], title: str = "layer") -> dict[str, Any]:
    """A long name loses its middle, or it would take the plot's room. Hovering shows it whole."""
    whole = list(dict.fromkeys(names))
    half = LONGEST_LABEL // 2
    short = [name if len(name) <= LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}" for name in whole]
    places = list(map(text, whole))
    ticks = {"tickvals": places, "ticktext": list(map(text, short))} if short != whole else {}
    return {"title": title, "type": "category", "categoryarray": places, **ticks}


def listing(code: str, marked: Container[str] = ()) -> Any:
    """In a box that scrolls, with the `marked` lines in red."""
    from IPython.display import HTML

    lines = (f'<b style="color:{RED}">{text(line)}</b>' if line in marked else text(line) for line in code.splitlines())
    box = (
        "max-height:26em;overflow:auto;margin:0;padding:0.5em;border:1px solid #ccc;white-space:pre;font:13px monospace"
    )
    return HTML(f'<pre style="{box}">' + "\n".join(lines) + "</pre>")


def finished(figure: go.Figure, title: str, source: str, height: int = 480) -> go.Figure:
    """`source` says whether the figure's numbers were measured or modelled."""
    lines = textwrap.wrap(source, LONGEST_SUBTITLE, break_on_hyphens=False)
    heading, extra = {"text": text(title), "subtitle": {"text": "<br>".join(map(text, lines))}}, 32 * len(lines[1:])
    # The legend lists each series, and must not scroll.
    is_beside = figure.layout.legend.orientation != "h"
    entries = sum(trace.showlegend is not False for trace in figure.data) if is_beside else 0
    height = max(height, min(190 + 21 * entries, 900)) + extra
    figure.update_layout(legend_tracegroupgap=0)
    return figure.update_layout(template="plotly_white", title=heading, height=height, margin={"t": 110 + extra})


def log_axis(title: str) -> dict[str, Any]:
    return {"title": title, "type": "log", "dtick": "D2", "minorloglabels": "complete", "tickformat": ",~r"}
