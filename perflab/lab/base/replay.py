"""One recorded run of a results file, drawn in place of measuring."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perflab.core.errors import InputError
from perflab.core.layout import LAYOUTS
from perflab.lab.base import parameters
from perflab.measure.loading import read_results
from perflab.measure.records import shortfall
from perflab.measure.timing import EFFORTS


class Recorded:
    """`run` counts from 1, or back from -1, or is the start of the run's time. None is the last."""

    def __init__(self, path: Any, run: Any, parameter: str = "run") -> None:
        self.path = Path(str(path))
        everything = read_results(self.path)
        self._runs = list(dict.fromkeys(m.run for m in everything))
        self.run = self._picked(parameter, run) if everything or not parameters.is_unset(run) else ""
        self.measurements = [m for m in everything if m.run == self.run]

    def _picked(self, parameter: str, run: Any) -> str:
        text = "-1" if parameters.is_unset(run) else str(run).removesuffix("UTC").strip().replace(" ", "T")
        numbered = {str(n): name for place, name in enumerate(self._runs) for n in (place + 1, place - len(self._runs))}
        is_number = re.fullmatch(r"-?\d+", text)
        found = (
            [numbered[text]] if text in numbered else [r for r in self._runs if r.startswith(text) and not is_number]
        )
        if len(found) != 1:
            listed = "".join(f"\n  {number}: {name}" for number, name in list(enumerate(self._runs, 1))[-20:])
            raise InputError(
                f"parameter {parameter} must name one run of {self.path} by its number or its time, got {run!r}. "
                f"The file has {len(self._runs)}{':' if listed else ''}{listed}"
            )
        return found[0]

    def __str__(self) -> str:
        if not self.measurements:
            return f"{self.path}, which is empty"
        place, when = f"run {self._runs.index(self.run) + 1} of {len(self._runs)}", self.run[:16].replace("T", " ")
        part = shortfall(self.measurements)
        cut = f"; the run did not finish, and has {part}" if part else ""
        return f"{self.path}, {place}, measured {when} UTC{cut}"

    def settings(self) -> dict[str, Any]:
        """The notebook's parameters as the run had them, as far as the file tells."""
        run = self.measurements
        seen: dict[str, set[Any]] = {
            "workload": {m.workload for m in run},
            "threads": {m.threads for m in run},
            "effort": {name for m in run for name, effort in EFFORTS.items() if effort.rounds == len(m.rounds)},
            # A problem of one channel or one pixel is called channels-first in either layout.
            "layout": {max(layout for m in run for layout in LAYOUTS if layout in m.problem or layout == LAYOUTS[0])},
            "batch": {int(match[1]) for m in run if (match := re.search(r" of (\d+)x", m.problem))},
        }
        labels = {name: value for name, value in (run[0].labels or {}).items() if value is not None}
        return labels | {name: values.pop() for name, values in seen.items() if len(values) == 1}

    def refuse_ignored(self, chosen: Mapping[str, Any]) -> None:
        """A value that the run itself had is not ignored."""
        settings = self.settings()
        for name, value in chosen.items():
            spellings = {str(value), Path(str(value)).stem} if name == "workload" else {str(value)}
            if name not in settings or str(settings[name]) not in spellings:
                had = f", which had {name}={settings[name]}" if name in settings else ""
                raise InputError(
                    f"parameter {name}={value} would be ignored: replay draws a run of {self.path}{had}. "
                    "Leave out one of the two"
                )
