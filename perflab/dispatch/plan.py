"""A plan: every kernel's predicted cost or reason for rejection, and the winner."""

from __future__ import annotations

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from perflab.core.errors import InputError
from perflab.core.kernel import Executable, Kernel, Parameter, Work, plain_name
from perflab.core.layout import Shape
from perflab.core.problem import Problem
from perflab.core.target import Gpu, Target
from perflab.dispatch.rates import Rates, costs


@dataclass(frozen=True)
class Candidate:
    """`seconds` is predicted, and is the sum of `terms`. For a kernel that is rejected or not priced it is infinite.

    The terms are those of a fit. Counts that grow together trade shares in it, so they do not say where the time goes.
    """

    name: str
    summary: str
    seconds: float
    terms: Mapping[str, float]
    rejected: str | None
    device: str = "cpu"
    repeatable: bool = True
    subject: tuple[Kernel, Problem, Target | Gpu] | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def priced(
        kernel: Kernel, problem: Problem, target: Target | Gpu, rates: Rates, further: Work, obstacle: str | None = None
    ) -> Candidate:
        """`further` has the seconds of terms that are not the kernel's own."""
        reason = kernel.rejects(problem, target) or obstacle
        own_rates = rates.get(plain_name(kernel.name), {}) if kernel.rates is None else kernel.rates
        terms = {} if reason else {**costs(kernel.work(problem, target), own_rates), **further}
        seconds, subject = math.inf if reason else sum(terms.values()), (kernel, problem, target)
        return Candidate(
            kernel.name,
            kernel.summary,
            seconds,
            MappingProxyType(terms),
            reason,
            kernel.device,
            kernel.repeatable,
            subject,
        )

    def reason(self) -> str:
        """Why it was rejected or has no price, or else its technique."""
        if self.rejected:
            return self.rejected
        if unknown := [term for term, cost in self.terms.items() if cost == math.inf]:
            return f"not priced: no rate for {', '.join(unknown)}"
        if self.seconds == math.inf:
            return f"not priced: {self.summary}"
        return self.summary if self.repeatable else f"{self.summary}; not repeatable, so it runs only when named"

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Each has its `value`, the `values` worth trying, and its `meaning`."""
        return self.subject[0].parameters(*self.subject[1:]) if self.subject and not self.rejected else {}

    def build(self, strides: Sequence[Shape | None] | None = None) -> Executable:
        """By default, for arrays with no gaps."""
        if self.rejected or not self.subject:
            raise InputError(f"{self.name} has no code for this problem: {self.rejected or self.summary}")
        kernel, problem, target = self.subject
        return kernel.build(problem, target, strides or [spec.steps for spec in (*problem.inputs, *problem.outputs)])

    def source(self) -> str:
        """Of each routine that it runs. This compiles them."""
        return "\n\n".join(routine.source().strip() for routine in self.build().routines)

    def machine_code(self) -> str:
        """Assembly for the CPU. For a GPU it is SASS, or PTX if no disassembler here reads that."""
        return "\n\n".join(routine.machine_code().strip() for routine in self.build().routines)

    def listing(self) -> str:
        """Its parameters, its source and its machine code, as one text."""
        parameters = (f"{name}={p.value}: {p.meaning}; try {list(p.values)}" for name, p in self.parameters.items())
        parts = {"Parameters": "\n".join(parameters), "Source": self.source(), "Machine code": self.machine_code()}
        return "\n\n".join(f"== {title} of {self.name}\n{text or 'none'}" for title, text in parts.items())


@dataclass(frozen=True, repr=False)
class Plan:
    """`candidates` come cheapest first. `rates` says where the cost model was measured, and `notes` what it lacks."""

    problem: Problem | str
    threads: int
    rates: str
    chosen: str
    candidates: tuple[Candidate, ...]
    notes: tuple[str, ...] = field(default=(), kw_only=True)

    def __getitem__(self, name: str) -> Candidate:
        return {candidate.name: candidate for candidate in self.candidates}[name]

    @property
    def device(self) -> str:
        """Where the chosen kernel runs: "cpu" or "cuda"."""
        return self[self.chosen].device

    def to_dict(self, code: bool = False) -> dict[str, Any]:
        """Plain data for JSON, in which an infinite time is None. `code` adds that of the chosen kernel."""
        candidates = [
            {
                "name": c.name,
                "seconds": finite(c.seconds),
                "terms": {term: finite(cost) for term, cost in c.terms.items()},
                "parameters": {name: parameter._asdict() for name, parameter in c.parameters.items()},
                "rejected": c.rejected,
                "device": c.device,
                "repeatable": c.repeatable,
            }
            for c in self.candidates
        ]
        heading = {"problem": str(self.problem), "threads": self.threads, "rates": self.rates}
        if code:
            heading |= {"source": self[self.chosen].source(), "machine_code": self[self.chosen].machine_code()}
        return heading | {"chosen": self.chosen, "candidates": candidates, "notes": list(self.notes)}

    def _caption(self) -> list[str]:
        return [str(self.problem), f"{self.threads} thread(s); times are modelled, from {self.rates}", *self.notes]

    def _rows(self) -> list[tuple[str, str, str, str]]:
        rows = [
            (
                "*" if c.name == self.chosen else "",
                c.name,
                "-" if not math.isfinite(c.seconds) else f"{c.seconds * 1e6:,.1f}",
                c.reason(),
            )
            for c in self.candidates
        ]
        return [("", "kernel", "predicted us", "technique, or why rejected"), *rows]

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


def finite(seconds: float) -> float | None:
    return seconds if math.isfinite(seconds) else None


def make_plan(problem: Problem, candidates: Sequence[Candidate], named: str | None, threads: int, rates: str) -> Plan:
    """The cheapest wins, unless the caller has `named` one. With no prices at all, the first that is listed does."""
    ranked = sorted(candidates, key=lambda candidate: (candidate.seconds, bool(candidate.rejected)))
    eligible = [candidate for candidate in ranked if not candidate.rejected]
    chosen = next((c.name for c in eligible if (c.repeatable if named is None else c.name == named)), None)
    if chosen:
        return Plan(problem, threads, rates, chosen, tuple(ranked))
    if named is None:
        raise InputError(f"no kernel can run {problem}: {'; '.join(f'{c.name}: {c.reason()}' for c in ranked)}")
    reason = next((f"cannot run this problem: {c.rejected}" for c in ranked if c.name == named), "is unknown")
    raise InputError(f"kernel={named!r} {reason}. Eligible kernels: {', '.join(c.name for c in eligible)}")
