"""The your_operation notebook: the reader's own functions, checked, tuned and exported."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from perflab.backends.cpu.host import host_target
from perflab.core.errors import InputError
from perflab.core.operation import Operation
from perflab.figures.findings import Finding
from perflab.lab.base import parameters
from perflab.lab.base.notebook import Notebook, shows_progress


class YourOperation(Notebook):
    """The operation and its tuning are in the notebook's cells. An export goes in `folder`, beside the results."""

    def __init__(self, *, seconds: Any = 30, results: Any = None) -> None:
        super().__init__(None, "standard", results)
        self._seconds = parameters.positive("seconds", seconds)
        self._tuning: Any = None
        self.folder = self._results_path.parent if self._results_path else Path()

    @property
    def options(self) -> dict[str, Any]:
        """For `tune`."""
        return {
            "seconds": self._seconds,
            "out": self._results_path,
            "labels": self._labels,
            "progress": shows_progress(),
        }

    @property
    def results(self) -> pd.DataFrame:
        """Those of the tuning that `finding` was given."""
        if self._tuning is None:
            raise InputError("there are no results until finding(tuning) has been called")
        return self._tuning.results

    def finding(self, tuning: Any) -> None:
        self._tuning = tuning
        summary = Finding.of(tuning.summary())
        self._finding(summary.text, summary.notes)

    def export_path(self, operation: Operation) -> Path:
        """A file in `folder` whose name Python can import, whatever the operation is called."""
        name = re.sub(r"\W+", "_", operation.name, flags=re.ASCII)
        return self.folder / f"choose_{name}.py"

    @property
    def _measured_on(self) -> str:
        """A candidate uses as many threads as its own library does."""
        return f"measured on {host_target().name}"
