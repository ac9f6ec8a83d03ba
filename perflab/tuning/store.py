"""A finished tuning, and the files that a tuning writes."""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from perflab.backends.cpu.host import host_target
from perflab.core.errors import TuningWarning
from perflab.core.files import cache_folder, locked, write_atomically
from perflab.core.target import fingerprint
from perflab.dispatch.choice import Model
from perflab.measure.journal import Journal
from perflab.measure.records import Measurement, append_measurements
from perflab.tuning.coverage import Region
from perflab.tuning.libraries import Libraries

FORMAT = 2


@dataclass(frozen=True)
class Tuned:
    """`code` has the digest of each candidate when it was measured, and `libraries` what each then depended on.

    `loaded` has the other compiled libraries that were in use. `models` and `checked` are by the kind of the arguments.
    """

    measured_on: str
    code: Mapping[str, str]
    failures: Mapping[str, str]
    models: Mapping[str, Model]
    checked: Mapping[str, list[Region]] = field(default_factory=dict)
    libraries: Mapping[str, Libraries] = field(default_factory=dict)
    loaded: Libraries = field(default_factory=dict)

    def write(self, path: Path) -> None:
        content = asdict(self)
        try:
            write_atomically(path, json.dumps({"format": FORMAT, "checksum": _checksum(content), **content}).encode())
        except OSError as error:
            message = f"The tuning holds only for this process, because it could not be stored: {error}"
            warnings.warn(message, TuningWarning, stacklevel=3)

    @staticmethod
    def read(path: Path) -> Tuned | None:
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or content.pop("format", None) not in (1, FORMAT):
                raise ValueError(f"it is not a tuning of format 1 or {FORMAT}")
            if content.pop("checksum", None) != _checksum(content):
                raise ValueError("it has been changed since it was written")
            tuned = Tuned(**content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"The reference will run, as {path} cannot be used: {error}", TuningWarning, stacklevel=2)
            return None
        if not tuned.checked:
            reason = "is from an earlier perflab, which did not record what each candidate was checked on"
            warnings.warn(f"The reference will run until tune() is called, as {path} {reason}", TuningWarning, 2)
        return tuned


def tuning_path(name: str, digest: str) -> Path:
    """`digest` is of what every candidate was checked against. Machines that share a home keep their own files."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", name)[:60]
    return cache_folder() / "operations" / f"{stem}-{_checksum([digest, fingerprint(host_target())])}.json"


@contextlib.contextmanager
def sole_journal(path: Path, settings: str) -> Iterator[Journal]:
    """Of the one run that may be making the tuning at `path`. It is deleted if the run finishes."""
    with contextlib.ExitStack() as cleanup:
        try:
            cleanup.enter_context(locked(path, f"another tune() of this operation is running, and will write {path}"))
            journal = Journal(path, settings)
        except OSError:
            # The cache is read-only or full. Storing the tuning will say so.
            journal = Journal()
        yield journal
        journal.close()


def add_results(path: Path, measurements: Sequence[Measurement]) -> None:
    try:
        with locked(path):
            append_measurements(path, measurements)
    except OSError as error:
        message = f"The samples are only in the tuning's `results`, because {path} could not take them: {error}"
        warnings.warn(message, TuningWarning, stacklevel=3)


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]
