"""A plan: every kernel's predicted cost or reason for rejection, and the winner."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from perflab.core.errors import InputError
from perflab.core.kernel import Kernel, Problem
from perflab.core.target import Gpu, Target
from perflab.dispatch.rates import CostModel


@dataclass(frozen=True)
class Candidate:
    """`seconds` is predicted, and is the sum of `terms`. For a rejected kernel it is infinite."""

    name: str
    summary: str
    seconds: float
    terms: Mapping[str, float]
    rejected: str | None
    device: str = "cpu"
    repeatable: bool = True

    def reason(self) -> str:
        """Why it was rejected, or where most of its time goes."""
        if self.rejected:
            return self.rejected
        largest = sorted(self.terms.items(), key=lambda term: -term[1])[:3]
        shares = ", ".join(f"{name} {cost / self.seconds:.0%}" for name, cost in largest if cost > self.seconds / 50)
        return shares if self.repeatable else f"{shares}; not repeatable, so it runs only when named"


@dataclass(frozen=True, repr=False)
class Plan:
    """`candidates` come cheapest first. `rates` says where the cost model was measured."""

    problem: Problem | str
    threads: int
    rates: str
    chosen: str
    candidates: tuple[Candidate, ...]

    @property
    def device(self) -> str:
        """Where the chosen kernel runs: "cpu" or "cuda"."""
        return next(candidate.device for candidate in self.candidates if candidate.name == self.chosen)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, in which a rejected kernel's `seconds` is None."""
        candidates = [
            {
                "name": c.name,
                "seconds": c.seconds if math.isfinite(c.seconds) else None,
                "terms": dict(c.terms),
                "rejected": c.rejected,
                "device": c.device,
                "repeatable": c.repeatable,
            }
            for c in self.candidates
        ]
        heading = {"problem": str(self.problem), "threads": self.threads, "rates": self.rates}
        return heading | {"chosen": self.chosen, "candidates": candidates}

    def _caption(self) -> list[str]:
        return [str(self.problem), f"{self.threads} thread(s); times are modelled, from {self.rates}"]

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = [
            (
                "*" * (c.name == self.chosen),
                c.name,
                "-" if not math.isfinite(c.seconds) else f"{c.seconds * 1e6:,.1f}",
                c.reason(),
            )
            for c in self.candidates
        ]
        return [("", "kernel", "predicted us", "largest costs, or why rejected"), *rows]

    def __repr__(self) -> str:
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [f"{mark:1} {name:{width}}  {time:>12}  {why}" for mark, name, time, why in self._rows()]
        return "\n".join([*self._caption(), *lines])

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = "left", "left", "right", "left"
            return "".join(
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for cell, side in zip(cells, sides, strict=True)
            )

        rows = (f"<tr>{row(cells, 'th' if i == 0 or cells[0] else 'td')}</tr>" for i, cells in enumerate(self._rows()))
        return f"<p>{'<br>'.join(map(html.escape, self._caption()))}</p><table>{''.join(rows)}</table>"


def priced(
    problem: Problem, kernel: Kernel[Any], target: Target | Gpu, model: CostModel,
    further_terms: Mapping[str, float] | None = None, obstacle: str | None = None,
) -> Candidate:  # fmt: skip
    reason = kernel.rejects(problem, target) or obstacle
    terms = {} if reason else {**model.costs(kernel.name, kernel.work(problem, target)), **(further_terms or {})}
    seconds = float("inf") if reason else sum(terms.values())
    return Candidate(
        kernel.name, kernel.summary, seconds, MappingProxyType(terms), reason, kernel.device, kernel.repeatable
    )


def make_plan(problem: Problem, candidates: Sequence[Candidate], threads: int, rates: str) -> Plan:
    ranked = sorted(candidates, key=lambda candidate: candidate.seconds)
    chosen = next(candidate for candidate in ranked if candidate.repeatable)
    if chosen.rejected:
        raise InputError(f"no kernel can run {problem} on device={chosen.device!r}: {chosen.rejected}")
    return Plan(problem, threads, rates, chosen.name, tuple(ranked))


def forced(plan: Plan, name: object) -> Plan:
    """The plan with the caller's choice of kernel, if they made one."""
    if name is None:
        return plan
    eligible = [candidate.name for candidate in plan.candidates if not candidate.rejected]
    if isinstance(name, str) and name in eligible:
        return replace(plan, chosen=name)
    reason = next((f"cannot run this problem: {c.rejected}" for c in plan.candidates if c.name == name), "is unknown")
    raise InputError(f"kernel={name!r} {reason}. Eligible kernels: {', '.join(eligible)}")
