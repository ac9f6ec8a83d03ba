"""A report's folder. Every run is kept in `runs/`, and the latest of each name is also at the top."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat

from perflab.core.errors import InputError
from perflab.core.files import write_atomically
from perflab.measure.loading import RUNS_FOLDER
from perflab.report import pages
from perflab.report.pages import INDEX, Run

FORMAT = 1
_RECORD = ".run.json"


class Report:
    """`order` has the notebooks that the index lists first."""

    def __init__(self, folder: Path, order: Sequence[str]) -> None:
        self._folder, self._archive, self._order = folder, folder / RUNS_FOLDER, list(order)
        self._runs = [run for path in sorted(self._archive.glob(f"*{_RECORD}")) if (run := _read_record(path))]
        index = folder / INDEX
        self._old_index = index.read_text("utf-8", "replace") if index.is_file() else ""

    def check_room_for(self, names: Iterable[str]) -> None:
        """Refuses to write over a file that no report wrote."""
        is_ours = pages.INDEX_TITLE in self._old_index
        taken, known = [] if is_ours else [INDEX], {run.name for run in self._runs}
        for name in names:
            if not (name in known or (is_ours and self._is_listed(name))):
                taken += [f"{name}.ipynb", f"{name}.html"]
            data = self._folder / f"{name}.jsonl"
            with contextlib.suppress(FileNotFoundError), data.open("rb") as file:
                if not b'{"format": '.startswith(file.read(11)):
                    taken.append(data.name)
        for path in (self._folder / name for name in taken):
            if path.exists():
                raise InputError(f"--out {self._folder} would overwrite {path}, which is not part of a report")

    def take_in_old_pages(self) -> None:
        """Version 0.1 kept only the latest run of each name, at the top."""
        known = {run.name for run in self._runs}
        for path in sorted(self._folder.glob("*.ipynb")):
            if path.stem not in known and self._is_listed(path.stem):
                with contextlib.suppress(ValueError, KeyError, AttributeError):
                    notebook = nbformat.read(path, 4)
                    started, data = notebook.metadata.papermill["start_time"], path.with_suffix(".jsonl")
                    run = pages.run_of(notebook, path.stem, started, notebook.metadata.get("perflab_point", ""))
                    self._store(run, notebook, data.read_bytes() if data.exists() else b"")

    def add(
        self, name: str, notebook: Any, started: datetime, point: Mapping[str, Any], failure: str, data: bytes
    ) -> None:
        """`point` has the parameters that come from a grid, and `data` the results that this run wrote."""
        spelled = ", ".join(f"{key} = {value}" for key, value in point.items())
        run = pages.run_of(notebook, name, started.astimezone(UTC).isoformat(), spelled)
        page = self._store(replace(run, failure=failure), notebook, data)
        write_atomically(self._folder / f"{name}.ipynb", nbformat.writes(notebook).encode())
        write_atomically(self._folder / f"{name}.html", pages.linked(page, self._runs[-1], self._sorted(), "").encode())
        write_atomically(self._folder / INDEX, pages.index(self._sorted(), self._folder).encode())

    def link_pages(self) -> None:
        """A page was written before those that ran after it."""
        runs = self._sorted()
        for name, run in {run.name: run for run in runs}.items():
            with contextlib.suppress(FileNotFoundError):
                page = (path := self._folder / f"{name}.html").read_text("utf-8", "surrogateescape")
                if (newer := pages.linked(page, run, runs, "")) != page:
                    write_atomically(path, newer.encode("utf-8", "surrogateescape"))

    def _is_listed(self, name: str) -> bool:
        return f'<h2><a href="{quote(name)}.html">' in self._old_index

    def _sorted(self) -> list[Run]:
        places = {name: place for place, name in enumerate(self._order)}
        return sorted(self._runs, key=lambda run: (places.get(run.notebook, len(places)), run.name, run.started))

    def _store(self, run: Run, notebook: Any, data: bytes) -> str:
        """Gives the page. The record goes last, so that the index never links to what is not there."""
        first = f"{run.started[:19].replace(':', '-')}-{run.name}"
        stems = (f"{first}-{number}" if number > 1 else first for number in count(1))
        stem = next(stem for stem in stems if not (self._archive / f"{stem}.ipynb").exists())
        self._runs.append(run := replace(run, stem=stem, has_data=bool(data)))
        page = pages.page(notebook, run)
        contents = {
            ".ipynb": nbformat.writes(notebook).encode(),
            ".html": pages.linked(page, run, self._sorted(), "../").encode(),
            ".jsonl": data,
            _RECORD: json.dumps({"format": FORMAT, **asdict(run)}, default=str).encode(),
        }
        for suffix, content in contents.items():
            if content:
                write_atomically(self._archive / f"{stem}{suffix}", content)
        return page


def _read_record(path: Path) -> Run | None:
    try:
        content = json.loads(path.read_bytes())
        return Run(**{name: value for name, value in content.items() if name != "format"})
    except (ValueError, TypeError, AttributeError):
        return None
