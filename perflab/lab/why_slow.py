"""The why_slow notebook: the reader's own kernel, diagnosed."""

from typing import Any

import plotly.graph_objects as go
from IPython.display import HTML

from perflab.backends.cpu.host import host_target
from perflab.diagnosis import displays
from perflab.diagnosis.displays import Diagnosis
from perflab.figures.findings import Finding
from perflab.figures.tables import paragraphs
from perflab.lab.base import parameters
from perflab.lab.base.notebook import Notebook, shows_progress


class WhySlow(Notebook):
    """The kernel and its diagnosis are in the notebook's cells."""

    def __init__(self, *, elements: Any = 100_000, effort: Any = "standard") -> None:
        super().__init__(None, effort)
        self.elements = parameters.count("elements", elements, 1 << 27)

    @property
    def options(self) -> dict[str, Any]:
        """For `diagnose`."""
        return {"effort": self._effort_name, "progress": shows_progress()}

    def finding(self, report: Diagnosis) -> None:
        summary = Finding.of(report.summary())
        self._finding(summary.text, summary.notes)

    def source(self, report: Diagnosis) -> HTML:
        return HTML(displays.marked_source(report))

    def roofline(self, report: Diagnosis) -> go.Figure | HTML:
        if report.flops and report.bytes:
            return report.roofline()
        return HTML(paragraphs(["No arithmetic on arrays was counted. For a roofline, give diagnose flops and bytes."]))

    def before_and_after(self, report: Diagnosis) -> HTML:
        return HTML(displays.before_and_after(report))

    @property
    def _measured_on(self) -> str:
        """A kernel uses as many threads as Numba gives it."""
        return f"measured on {host_target().name}"
