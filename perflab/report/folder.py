"""A report's folder. The records in `runs/` say what it has, and the files at the top are made to agree with them."""

import contextlib
import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbformat import NotebookNode

from perflab.core.errors import InputError
from perflab.core.files import locked, write_atomically
from perflab.measure.loading import COPIED_RUNS, RECORD, RUNS_FOLDER, copied_runs, deleted_runs
from perflab.report import pages
from perflab.report.record import INDEX, Run, read_record, run_of
from perflab.report.samples import run_of_line

# In a notebook's metadata, the digest of its cells as they were run.
_AS_RUN = "perflab_cells"


class Report:
    """`order` has the notebooks that the index lists first."""

    def __init__(self, folder: Path, order: Sequence[str]) -> None:
        self._folder, self._archive, self._order = folder, folder / RUNS_FOLDER, list(order)
        records = {path: read_record(path) for path in sorted(self._archive.glob(f"*{RECORD}"))}
        self._runs = [run for run in records.values() if run]
        self._unreadable = [path for path, run in records.items() if not run]
        index = folder / INDEX
        self._old_index = index.read_text("utf-8", "replace") if index.is_file() else ""

    def check_room_for(self, names: Iterable[str]) -> None:
        """Refuses to write over a file that no report wrote, or a notebook that was edited since."""
        is_ours = pages.INDEX_TITLE in self._old_index
        taken, known = [] if is_ours else [INDEX], {run.name for run in self._runs}
        for name in names:
            if not (name in known or (is_ours and self._is_listed(name))):
                taken += [f"{name}.ipynb", f"{name}.html"]
            elif _is_edited(top := self._folder / f"{name}.ipynb"):
                raise InputError(f"--out {self._folder} would overwrite your edits to {top}. Move or delete that file")
            data = self._folder / f"{name}.jsonl"
            with contextlib.suppress(FileNotFoundError), data.open("rb") as file:
                if not b'{"format": '.startswith(file.read(11)):
                    taken.append(data.name)
        for path in (self._folder / name for name in taken):
            if path.exists():
                raise InputError(f"--out {self._folder} would overwrite {path}, which is not part of a report")

    def bring_up_to_date(self) -> None:
        """Takes in what an earlier version wrote, and drops from the top what belongs to a run that was deleted."""
        for path in self._unreadable:
            warnings.warn(f"The index leaves out {path}, which is damaged or from a later version.", stacklevel=2)
        # A report may have been copied without its folder of runs, and then the files at the top are all that is left.
        if is_bare := not self._archive.exists():
            (self._folder / COPIED_RUNS).unlink(missing_ok=True)
        if is_bare or f'href="{RUNS_FOLDER}/' not in self._old_index:
            self._take_in_pages_without_records()
        self._runs = [run if run.measured else self._with_time_of_samples(run) for run in self._runs]
        self._drop_deleted_samples()
        latest = {run.name: run for run in self._sorted()}
        for page in self._folder.glob("*.html"):
            if self._is_listed(page.stem):
                self._show_at_top(page.stem, latest.get(page.stem))

    def add(self, run: Run, notebook: NotebookNode, data: bytes) -> Path:
        """`data` has the results that this run wrote. Gives the path of its page."""
        notebook.metadata[_AS_RUN] = _digest(notebook.cells)
        self._write_top(self._store(run, notebook, data), notebook)
        self._write_lists()
        return self._folder / f"{run.name}.html"

    def _take_in_pages_without_records(self) -> None:
        """Version 0.1 kept only the latest run of each name, at the top."""
        known = {run.name for run in self._runs}
        for path in sorted(self._folder.glob("*.ipynb")):
            if path.stem not in known and self._is_listed(path.stem):
                try:
                    notebook = nbformat.read(path, 4)
                    ran, point = notebook.metadata.papermill, notebook.metadata.get("perflab_point", "")
                    run = run_of(notebook, path.stem, ran["start_time"], point, ran.get("parameters", {}))
                except (ValueError, KeyError, AttributeError):
                    continue
                data = path.with_suffix(".jsonl")
                self._store(run, notebook, data.read_bytes() if data.exists() else b"")

    def _drop_deleted_samples(self) -> None:
        """Rows that no run of this report wrote stay where they are."""
        for name, deleted in deleted_runs(self._folder).items():
            path = self._folder / name
            if not path.exists():
                continue
            with locked(path):
                kept = [line for line in path.read_bytes().splitlines(True) if run_of_line(line) not in deleted]
                if kept:
                    write_atomically(path, b"".join(kept))
                else:
                    path.unlink()

    def _show_at_top(self, name: str, latest: Run | None) -> None:
        """The notebook at the top is a copy of one that a run keeps. If that run is gone, `latest` takes its place."""
        top = self._folder / f"{name}.ipynb"
        unread = (_start_of(path.with_name(f"{path.name.removesuffix(RECORD)}.ipynb")) for path in self._unreadable)
        if not (start := _start_of(top)) or start in unread or _is_edited(top):
            return
        if not latest:
            top.unlink()
            top.with_suffix(".html").unlink()
        elif _start_of(kept := self._archive / f"{latest.stem}.ipynb") not in (start, None):
            self._write_top(latest, nbformat.read(kept, 4))

    def _write_top(self, run: Run, notebook: NotebookNode) -> None:
        write_atomically(self._folder / f"{run.name}.ipynb", nbformat.writes(notebook).encode())
        write_atomically(self._folder / f"{run.name}.html", pages.page(notebook, run, "").encode())

    def _write_lists(self) -> None:
        """The index, the pages' links to one another, and which samples at the top belong to which run."""
        runs = self._sorted()
        listed = copied_runs(self._folder)
        copied = {stem: entry for stem, entry in listed.items() if (self._archive / f"{stem}{RECORD}").exists()}
        for run in runs:
            if run.has_data and run.stem not in copied:
                copied[run.stem] = {"file": f"{run.name}.jsonl", "runs": self._times_of_samples(run)}
        write_atomically(self._folder / COPIED_RUNS, json.dumps(copied).encode())
        write_atomically(self._folder / pages.NAVIGATION, pages.navigation(runs).encode())
        write_atomically(self._folder / INDEX, pages.index(runs, self._folder).encode())

    def _times_of_samples(self, run: Run) -> list[str]:
        path = self._archive / f"{run.stem}.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        return list(dict.fromkeys(filter(None, map(run_of_line, lines))))

    def _with_time_of_samples(self, run: Run) -> Run:
        return replace(run, measured=next(iter(self._times_of_samples(run)), ""))

    def _is_listed(self, name: str) -> bool:
        return f'<h2><a href="{quote(name)}.html">' in self._old_index

    def _sorted(self) -> list[Run]:
        places = {name: place for place, name in enumerate(self._order)}
        return sorted(self._runs, key=lambda run: (places.get(run.notebook, len(places)), run.name, run.started))

    def _store(self, run: Run, notebook: NotebookNode, data: bytes) -> Run:
        """The record goes last, so that the index never links to what is not there."""
        first = f"{run.started[:19].replace(':', '-')}-{run.name}"
        stems = (f"{first}-{number}" if number > 1 else first for number in count(1))
        stem = next(stem for stem in stems if not (self._archive / f"{stem}.ipynb").exists())
        write_atomically(self._archive / f"{stem}.ipynb", nbformat.writes(notebook).encode())
        if data:
            write_atomically(self._archive / f"{stem}.jsonl", data)
        run = self._with_time_of_samples(replace(run, stem=stem, has_data=bool(data)))
        write_atomically(self._archive / f"{stem}.html", pages.page(notebook, run, "../").encode())
        write_atomically(self._archive / f"{stem}{RECORD}", run.as_json())
        self._runs.append(run)
        return run


def _digest(cells: Iterable[Mapping[str, Any]]) -> str:
    """A file has each source as a list of lines, and a notebook in memory has it whole."""
    return hashlib.sha256(json.dumps(["".join(cell["source"]) for cell in cells]).encode()).hexdigest()


def _is_edited(notebook: Path) -> bool:
    """Earlier versions kept no digest, so of their notebooks it is only asked whether papermill ran them."""
    try:
        content = json.loads(notebook.read_bytes())
        if digest := content["metadata"].get(_AS_RUN):
            return digest != _digest(content["cells"])
        return "papermill" not in content["metadata"]
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError, AttributeError):
        return True


def _start_of(notebook: Path) -> str | None:
    """When papermill began to run it, which tells one run from another."""
    try:
        return json.loads(notebook.read_bytes())["metadata"]["papermill"]["start_time"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
