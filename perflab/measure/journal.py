"""Keeps an unfinished sweep's progress beside its results file, round by round, so that it can resume."""

import contextlib
import json
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perflab.measure.records import append_lines, journal_path

# One contender's times in one round, by kind.
Round = dict[str, list[float]]


class Journal:
    """It resumes only a sweep with the same `settings`. With no results file it keeps nothing."""

    def __init__(self, results: Path | None = None, settings: str = "") -> None:
        self._path = results and journal_path(results)
        self.rounds: dict[tuple[str, str], list[Round]] = defaultdict(list)
        heading, *entries = self._read() or [{}]
        self.resumed = heading.get("settings") == settings
        if not self.resumed:
            heading, entries = {"settings": settings, "run": datetime.now(UTC).isoformat(timespec="milliseconds")}, []
            self.close()
            self._write(heading)
        self.run: str = heading["run"]
        for entry in entries:
            self.rounds[entry["layer"], entry["contender"]].append(entry["round"])

    def add(self, layer: str, contender: str, times: Round) -> None:
        self.rounds[layer, contender].append(times)
        self._write({"layer": layer, "contender": contender, "round": times})

    def close(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)

    def _write(self, entry: dict[str, Any]) -> None:
        if self._path:
            append_lines(self._path, [entry])

    def _read(self) -> list[dict[str, Any]]:
        entries = []
        for line in self._path.read_bytes().splitlines() if self._path and self._path.exists() else ():
            with contextlib.suppress(ValueError):
                entries.append(json.loads(line))
        return [entry for entry in entries if isinstance(entry, dict)]
