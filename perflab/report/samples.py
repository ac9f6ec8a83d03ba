"""The samples of one run: what its notebook adds to a results file, and what its own calls measure."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from perflab.measure.records import append_measurements, checked_labels, read_measurements


class Samples:
    """Made before the run, since the `results` file may have earlier runs."""

    def __init__(self, results: Path) -> None:
        self._results = results
        self._earlier_bytes = len(self._content())

    def collected(self, reported: Path, parameters: Mapping[str, Any]) -> bytes:
        """Adds to the results what the kernel `reported` and did not write there. Gives all of the run's lines."""
        written = set(map(run_of_line, self._new_lines().splitlines()))
        labels = checked_labels(parameters) or {}
        measurements = read_measurements(reported) if reported.exists() else []
        if rest := [replace(m, labels={**labels, **(m.labels or {})}) for m in measurements if m.run not in written]:
            append_measurements(self._results, rest)
        return self._new_lines()

    def _new_lines(self) -> bytes:
        return self._content()[self._earlier_bytes :].lstrip()

    def _content(self) -> bytes:
        return self._results.read_bytes() if self._results.is_file() else b""


def run_of_line(line: bytes) -> str | None:
    """The `run` of a line of results. None for any other line, such as one that was cut short."""
    try:
        return str(json.loads(line)["run"])
    except (ValueError, KeyError, TypeError):
        return None
