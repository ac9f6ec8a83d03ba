"""Keeps an unfinished sweep's progress beside its results file, turn by turn, so that it can resume."""

import contextlib
import json
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perflab.bench.records import append_lines

# The samples of one turn, and the control's time beside them.
Turn = tuple[list[float], float]


class Journal:
    """It resumes only a sweep with the same `settings`. With no results file it keeps nothing."""

    def __init__(self, results: Path | None, settings: str) -> None:
        self._path = results and results.with_name(f"{results.name}.unfinished")
        self.turns: dict[tuple[str, str], list[Turn]] = defaultdict(list)
        self.finished: set[str] = set()
        heading, *entries = self._read() or [{}]
        self.resumed = heading.get("settings") == settings
        if not self.resumed:
            heading, entries = {"settings": settings, "run": datetime.now(UTC).isoformat(timespec="milliseconds")}, []
            self.close()
            self._write(heading)
        self.run: str = heading["run"]
        for entry in entries:
            self.finished.update(entry.get("finished", ()))
            if "turn" in entry:
                self.turns[entry["layer"], entry["contender"]].append(entry["turn"])

    def add_turn(self, layer: str, contender: str, turn: Turn) -> None:
        self.turns[layer, contender].append(turn)
        self._write({"layer": layer, "contender": contender, "turn": turn})

    def finish(self, layers: set[str]) -> None:
        self._write({"finished": sorted(layers)})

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
