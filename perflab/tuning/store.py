"""A finished tuning, and the file in which another process finds it."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from perflab.backends.cpu.host import host_target
from perflab.core.errors import TuningWarning
from perflab.core.files import cache_folder, write_atomically
from perflab.core.target import fingerprint
from perflab.dispatch.choice import Model

FORMAT = 1


@dataclass(frozen=True)
class Tuned:
    """`code` has the digest of each candidate when it was measured. `models` are by the kind of the arguments."""

    measured_on: str
    code: Mapping[str, str]
    failures: Mapping[str, str]
    models: Mapping[str, Model]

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
            if not isinstance(content, dict) or content.pop("format", None) != FORMAT:
                raise ValueError(f"it is not a tuning of format {FORMAT}")
            if content.pop("checksum", None) != _checksum(content):
                raise ValueError("it has been changed since it was written")
            return Tuned(**content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, RecursionError) as error:
            warnings.warn(f"The reference will run, as {path} cannot be used: {error}", TuningWarning, stacklevel=2)
            return None


def tuning_path(name: str, digest: str) -> Path:
    """`digest` is of what every candidate was checked against. Machines that share a home keep their own files."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", name)[:60]
    return cache_folder() / "operations" / f"{stem}-{_checksum([digest, fingerprint(host_target())])}.json"


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]
