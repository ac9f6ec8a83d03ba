"""The inside_a_kernel notebook: from a plain loop to the shipped kernel, a step at a time."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from IPython.display import HTML

from perflab.backends.cpu.host import host_target
from perflab.core.errors import InputError
from perflab.core.kernel import spelled
from perflab.dispatch.plan import Candidate
from perflab.figures import style, tables
from perflab.lab.base import parameters
from perflab.lab.base.controls import explore
from perflab.lab.base.notebook import Notebook, shows_progress
from perflab.measure.limits import FLOAT32, measure_limits
from perflab.measure.progress import progress_bar
from perflab.measure.timeit.call import check_function, timeit
from perflab.measure.timing import Call, Effort, best
from perflab.ops.conv.op import Conv2d
from perflab.runtime.explain import explain

KERNEL = "gemm_1x1"
SHIPPED = f"shipped ({KERNEL})"
MAP_ROWS = 1, 2, 4, 6, 8
# A step that takes longer is not timed again beside the others. Drift cannot hide a gap that large.
SLOW_SECONDS = 0.1
# One round gives a step its first figure.
STEP_EFFORT = Effort(1, 0.05)
_MULTIPLY = re.compile(r"\b(vfmadd\w+|v?mulps|fmla)\b")
_VECTOR_ON_STACK = re.compile(r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\bq\d+, \[sp")
_LABEL = re.compile(r"^(\.?LBB\w+):.*$", re.MULTILINE)


class InsideAKernel(Notebook):
    """The steps are in the notebook's cells, and multiply `a` by `b`. A vector has `lanes` of their elements."""

    def __init__(
        self, *, pixels: Any = 196, channels: Any = 1024, effort: Any = "standard", results: Any = None
    ) -> None:
        super().__init__(1, effort, results)
        self._shape = parameters.count("pixels", pixels, 4096), parameters.count("channels", channels, 2048)
        if self._shape[1] % 64:
            raise InputError(f"parameter channels must be a multiple of 64, for whole vectors; got {channels!r}")
        self.lanes, self.registers = host_target().lanes(FLOAT32), host_target().registers
        self._steps: dict[str, tuple[Call, list[list[float]]]] = {}
        # Why each step that once passed its check is now left out.
        self._dropped: dict[str, str] = {}
        self._table: pd.DataFrame | None = None

    @property
    def a(self) -> np.ndarray:
        return self._product.a

    @property
    def b(self) -> np.ndarray:
        return self._product.b

    def step(self, name: str, call: Callable[[], Any]) -> Any:
        """Checks what `call` returns, and times it. It replaces any step of the same name, even if it fails."""
        self._table = None
        self._dropped.pop(name, None)
        try:
            rounds = self._timed({name: self._product.as_matrix(call)}, STEP_EFFORT)[name]
        except BaseException:
            self._steps.pop(name, None)
            raise
        self._steps[name] = call, rounds
        return HTML(f"<p><strong>{escape(name)}</strong> gives the right answer in {self._speed(best(rounds))}.</p>")

    @property
    def results(self) -> pd.DataFrame:
        """Each `step` so far and then the shipped kernel, with its `seconds` and its `share_of_peak`."""
        if self._table is None:
            samples = self._timed(self._rechecked_steps() | {SHIPPED: self._product.shipped()}, self._effort)
            samples = {name: rounds for name, (_, rounds) in self._steps.items()} | samples
            rows = [(name, best(rounds), self._share(best(rounds)), rounds) for name, rounds in samples.items()]
            self._table = pd.DataFrame(rows, columns=["step", "seconds", "share_of_peak", "rounds"])
            shaped = self._table.assign(rows=self._shape[0], columns=self._shape[1])
            self._record("matrix_product", shaped, "step", ["rows", "columns"], chosen=SHIPPED)
        return self._table

    def finding(self) -> None:
        *own, shipped = self.results.itertuples()
        pixels, channels = self._shape
        text = f"The shipped kernel reaches {shipped.share_of_peak:.0%} of one core's peak."
        if own:
            first, fastest = own[0], min(own, key=lambda row: row.seconds)
            text += f' The step "{first.step}" reaches {first.share_of_peak:.1%}'
            if fastest is not first:
                text += f', and the fastest step, "{fastest.step}", reaches {fastest.share_of_peak:.0%}'
            text += "."
        self._finding(
            text,
            f"The conv is 1x1, with {channels} channels in and out, on {pixels} pixels.",
            f"The shipped kernel takes {tables.duration(shipped.seconds)}.",
            *(f"The step {name} is left out, as it now fails: {why}" for name, why in self._dropped.items()),
        )

    def steps(self) -> go.Figure:
        table = self.results
        bars = go.Bar(
            x=list(table.share_of_peak * 100),
            y=list(table.step.map(style.text)),
            orientation="h",
            text=[f"{row.share_of_peak:.1%}, {tables.duration(row.seconds)}" for row in table.itertuples()],
            marker_color=[style.colour(KERNEL) if name == SHIPPED else style.BLUE for name in table.step],
        )
        figure = go.Figure(bars).add_vline(100, line={"color": style.GREY, "dash": "dash"})
        figure.update_layout(xaxis_title=f"share of one core's peak, {self._peak / 1e9:.0f} GFLOP/s (%)")
        figure.update_yaxes(autorange="reversed")
        return style.finished(
            figure, "From a plain loop to the shipped kernel", self._measured_on, 200 + 40 * len(table)
        )

    def source(self) -> Any:
        return style.listing(self._candidate().source())

    def inner_loop(self, **chosen: int) -> Any:
        """With the shipped parameters, but for those that are `chosen`."""
        loop = InnerLoop.of(self._candidate(**chosen).machine_code())
        counts = (
            f"{len(loop.lines)} instructions, of which {loop.multiply_adds} are multiply-adds "
            f"and {len(loop.spills)} move a vector to or from the stack."
        )
        return HTML(f"<p>{counts}</p>" + style.listing("\n".join(loop.lines), loop.spills).data)

    def tile_map(self) -> go.Figure:
        widths = self._candidate().parameters["nr"].values
        shares = self._tile_shares([(mr, nr) for mr in MAP_ROWS for nr in widths])
        needs = {(mr, nr): registers_needed(mr, nr // self.lanes) for mr, nr in shares}
        figure = go.Figure().add_heatmap(
            x=list(map(str, widths)),
            y=list(map(str, MAP_ROWS)),
            zmin=0,
            zmax=100,
            xgap=3,
            ygap=3,
            z=[[100 * shares[mr, nr] for nr in widths] for mr in MAP_ROWS],
            text=[[f"{shares[mr, nr]:.0%}<br>{needs[mr, nr]} registers" for nr in widths] for mr in MAP_ROWS],
            texttemplate="%{text}",
            colorscale="Blues",
            colorbar_title="share of<br>peak (%)",
            hoverinfo="skip",
        )
        for mr, nr in (tile for tile, need in needs.items() if need > self.registers):
            x, y = widths.index(nr), MAP_ROWS.index(mr)
            figure.add_shape(x0=x - 0.47, x1=x + 0.47, y0=y - 0.44, y1=y + 0.44, line={"color": style.RED, "width": 3})
        figure.update_xaxes(title=f"nr, the tile's columns (elements; a vector has {self.lanes})", type="category")
        figure.update_yaxes(title="mr, the tile's rows", type="category")
        title = f"Speed by tile. Those framed in red need more than this core's {self.registers} registers"
        return style.finished(figure, title, self._measured_on)

    def explore(self) -> None:
        known = self._candidate().parameters

        def draw(**chosen: int) -> list[Any]:
            calls = {"yours": self._product.shipped(**chosen), "shipped": self._product.shipped()}
            yours, shipped = map(best, self._timed(calls, self._effort).values())
            need = registers_needed(chosen["mr"], chosen["nr"] // self.lanes)
            text = (
                f"{self._candidate(**chosen).name} takes {self._speed(yours)}, and the shipped setting "
                f"{tables.duration(shipped)}. Its tile needs {need} of {self.registers} registers."
            )
            return [HTML(f"<p>{escape(text)}</p>"), self.inner_loop(**chosen)]

        def controls(widgets: Any) -> dict[str, Any]:
            return {
                name: widgets.Dropdown(options=self._distinct(name, known), tooltip=each.meaning)
                for name, each in known.items()
            }

        explore(draw, controls, **{name: each.value for name, each in known.items()})

    def _timed(self, calls: Mapping[str, Call], effort: Effort) -> dict[str, list[list[float]]]:
        """The rounds of each call, by its name."""
        with self._on_threads():
            results = timeit(calls, reference=self._product.expected, effort=effort).results
        return dict(zip(calls, results.rounds, strict=True))

    def _rechecked_steps(self) -> dict[str, Call]:
        """Those to time again. A step runs whatever its names now mean, and a cell may have changed them since."""
        calls = {}
        for name, (call, rounds) in list(self._steps.items()):
            if best(rounds) < SLOW_SECONDS:
                try:
                    with self._on_threads():
                        check_function(name, self._product.as_matrix(call), reference=self._product.expected)
                    calls[name] = self._product.as_matrix(call)
                except Exception as error:
                    del self._steps[name]
                    self._dropped[name] = f"{str(error).rstrip('.')}."
        return calls

    def _distinct(self, name: str, known: Mapping[str, Any]) -> list[int]:
        """Every block that is at least as large as the problem is the same block."""
        whole = {"mc": self._shape[0], "nc": self._shape[1], "kc": self._shape[1]}.get(name, np.inf)
        values = sorted(known[name].values)
        return sorted({known[name].value, *values[: 1 + sum(value < whole for value in values)]})

    def _tile_shares(self, tiles: list[tuple[int, int]]) -> dict[tuple[int, int], float]:
        calls = {}
        with self._on_threads(), progress_bar("Compiling tiles", len(tiles), shows_progress()) as advance:
            for mr, nr in tiles:
                calls[f"the tile of {mr} by {nr}"] = call = self._product.shipped(mr=mr, nr=nr)
                call()
                advance()
        samples = self._timed(calls, self._effort).values()
        return {tile: self._share(best(rounds)) for tile, rounds in zip(tiles, samples, strict=True)}

    def _candidate(self, **chosen: int) -> Any:
        with self._on_threads():
            return self._product.candidate(**chosen)

    @cached_property
    def _product(self) -> "Product":
        return Product(*self._shape)

    @cached_property
    def _peak(self) -> float:
        return measure_limits(host_target()).flops

    def _share(self, seconds: float) -> float:
        return self._product.flops / seconds / self._peak

    def _speed(self, seconds: float) -> str:
        speed = self._product.flops / seconds / 1e9
        return f"{tables.duration(seconds)}: {speed:.3g} GFLOP/s, or {self._share(seconds):.1%} of one core's peak"


class Product:
    """`a` has a row for each pixel, and `b` a column for each filter."""

    def __init__(self, pixels: int, channels: int) -> None:
        rng = np.random.default_rng(0)
        self.a = rng.standard_normal((pixels, channels), np.float32)
        self.b = rng.standard_normal((channels, channels), np.float32)
        self.flops = 2 * pixels * channels**2
        # Not BLAS, whose threads would still be spinning when the timing starts.
        exact = np.einsum("ik,kj->ij", self.a.astype(np.float64), self.b.astype(np.float64))
        self._expected = exact.astype(np.float32)
        self._layer, self._image = Conv2d(self.b.T[:, :, None, None]), self.a.T[None, :, None]

    def expected(self) -> np.ndarray:
        return self._expected

    def as_matrix(self, step: Call) -> Call:
        """A step may give the product in any shape, as one that works by panels does."""

        def reshaped() -> np.ndarray:
            answer = np.asarray(step())
            return answer.reshape(self.a.shape) if answer.size == self.a.size else answer

        return reshaped

    def shipped(self, **parameters: int) -> Call:
        kernel = _name(parameters)
        return lambda: self._layer(self._image, kernel=kernel)[0, :, 0].T

    def candidate(self, **parameters: int) -> Candidate:
        plan = explain(self._layer, self._image, kernel=_name(parameters))
        return plan[plan.chosen]


def _name(parameters: dict[str, int]) -> str:
    return spelled(KERNEL, parameters) if parameters else KERNEL


def registers_needed(mr: int, vectors: int) -> int:
    """The accumulators, a register for each vector of B, and one for the element of A."""
    return mr * vectors + vectors + 1


class InnerLoop(NamedTuple):
    lines: list[str]

    @staticmethod
    def of(machine_code: str) -> "InnerLoop":
        """Of the runs of instructions that jump back to their own label, the one with the most multiplies."""
        _, *parts = _LABEL.split(machine_code)
        loops = [InnerLoop([])]
        for label, text in zip(parts[::2], parts[1::2], strict=True):
            lines = [" ".join(line.split()) for line in text.splitlines() if re.match(r"\s+[a-z]", line)]
            loops += [InnerLoop(lines[: at + 1]) for at, line in enumerate(lines) if line.endswith(f" {label}")]
        return max(loops, key=lambda loop: loop.multiply_adds)

    @property
    def multiply_adds(self) -> int:
        return sum(bool(_MULTIPLY.search(line)) for line in self.lines)

    @property
    def spills(self) -> list[str]:
        """The instructions that move a vector to or from the stack."""
        return [line for line in self.lines if _VECTOR_ON_STACK.search(line)]
