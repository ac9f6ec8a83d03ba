"""The plan of a whole pass, as `explain` shows it."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass, field

from perflab.core.layout import ceil_divide
from perflab.dispatch.plan import Candidate
from perflab.network.bands import Banded
from perflab.network.choice import Choice
from perflab.network.nodes import Foreign, Node


@dataclass(frozen=True)
class Step:
    """`kernel` is None where torch runs it, and `reason` then says why. `fused` lists what it does, in order.

    `seconds` is predicted. For torch's steps, which are not priced, it is infinite.
    """

    name: str
    kernel: str | None
    reason: str
    seconds: float = math.inf
    fused: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    layout: str = ""
    bands: int = 1
    candidate: Candidate | None = field(default=None, repr=False, compare=False)


def steps_of_node(node: Node, choice: Choice) -> list[Step]:
    """Taking a view is no step. Layers that run in bands are one each."""

    def ours(node: Node, candidate: Candidate, seconds: float, bands: int) -> Step:
        described = node.parts, node.output.shape, choice.specs(node)[-1].layout, bands, candidate
        return Step(node.name, candidate.name, candidate.reason(), seconds, *described)

    if isinstance(node, Foreign):
        return [] if node.is_view else [Step(node.name, None, node.reason, math.inf, node.parts, node.output.shape)]
    if not isinstance(node, Banded):
        return [ours(node, choice.candidate(node), choice.seconds(node), 1)]
    steps, bands = [], len(node.bands)
    for member, pieces in zip(node.members, zip(*node.bands, strict=True), strict=True):
        candidates = [choice.candidate(piece, is_piece=True) for piece in pieces]
        seconds = sum(each.seconds for each in candidates) * ceil_divide(bands, choice.target.threads) / bands
        steps.append(ours(member, candidates[0], seconds, bands))
    return steps


@dataclass(frozen=True, repr=False)
class ModelPlan:
    """`arena_bytes` is the memory that the steps share for their tensors."""

    model: str
    threads: int
    rates: str
    steps: tuple[Step, ...]
    arena_bytes: int = 0

    @property
    def seconds(self) -> float:
        """Predicted, for the steps that perflab runs."""
        return sum(step.seconds for step in self.steps if step.kernel)

    def _caption(self) -> list[str]:
        ours = sum(step.kernel is not None for step in self.steps)
        memory = f"{self.arena_bytes / 2**20:.1f} MiB of buffers"
        return [
            f"{self.model}: {ours} step(s) in perflab, {len(self.steps) - ours} in torch, {memory}",
            f"{self.threads} thread(s); perflab's are modelled at {self.seconds * 1e3:,.2f} ms, from {self.rates}",
        ]

    def _rows(self) -> list[tuple[str, ...]]:
        rows = [
            (
                step.name,
                (step.kernel or "torch") + f" in {step.bands} bands" * (step.bands > 1),
                f"{step.seconds * 1e6:,.1f}" if math.isfinite(step.seconds) else "-",
                " + ".join(step.fused) if step.kernel else step.reason,
            )
            for step in self.steps
        ]
        return [("step", "kernel", "predicted us", "what it does, or why torch runs it"), *rows]

    def __repr__(self) -> str:
        rows = self._rows()
        names, kernels = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{name:{names}}  {kernel:{kernels}}  {time:>12}  {what}" for name, kernel, time, what in rows]
        return "\n".join([*self._caption(), *lines])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            sides = zip(cells, ("left", "left", "right", "left"), strict=True)
            return "".join(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>' for cell, side in sides)

        rows = (f"<tr>{row(cells, 'td' if number else 'th')}</tr>" for number, cells in enumerate(self._rows()))
        return f"<p>{'<br>'.join(map(html.escape, self._caption()))}</p><table>{''.join(rows)}</table>"
