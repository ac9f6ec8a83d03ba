"""Keeps an unfinished sweep's progress beside its results file, round by round, so that it can resume."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perflab.measure.records import append_lines, as_lines, journal_path, new_run

# One contender's times in one round, by kind.
Round = dict[str, list[float]]


class Journal:
    """It resumes only a sweep with the same `settings`. With no results file it keeps nothing.

    It would take a running sweep for a stopped one, so its user holds a lock for as long as it is open.
    """

    def __init__(self, results: Path | None = None, settings: str = "") -> None:
        self._path = results and journal_path(results)
        self.rounds: dict[tuple[str, str], list[Round]] = defaultdict(list)
        self.notes: list[Mapping[str, Any]] = []
        heading, *entries = self._read() or [{}]
        self.resumed = heading.get("settings") == settings
        if not self.resumed:
            heading, entries = {"settings": settings, "run": new_run()}, []
            self.close()
            self._write(heading)
        self.run: str = heading["run"]
        for entry in entries:
            if "round" in entry:
                self.rounds[entry["layer"], entry["contender"]].append(entry["round"])
            else:
                self.notes.append(entry)

    def add(self, layer: str, contender: str, times: Round) -> None:
        self.rounds[layer, contender].append(times)
        self._write({"layer": layer, "contender": contender, "round": times})

    def note(self, entry: Mapping[str, Any]) -> None:
        """Anything else that should not have to be found out twice."""
        self.notes.append(entry)
        self._write(entry)

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def _write(self, entry: Mapping[str, Any]) -> None:
        if self._path:
            append_lines(self._path, as_lines([entry]))

    def _read(self) -> list[dict[str, Any]]:
        entries = []
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, dict)]
