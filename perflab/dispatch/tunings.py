"""A finished tuning, of any operation, and the file that stores it."""

from __future__ import annotations

import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from perflab.backends.cpu.host import host_target
from perflab.core.errors import TuningWarning
from perflab.core.example import REFERENCE
from perflab.core.files import cache_folder, write_atomically
from perflab.core.kernel import Kernel
from perflab.core.operation import Libraries, Operation
from perflab.core.problem import Facts
from perflab.core.target import fingerprint
from perflab.dispatch.choice import Model, outside
from perflab.dispatch.coverage import Region, checked_on, unchecked
from perflab.dispatch.fingerprints import changed, differences

FORMAT = 2


@dataclass(frozen=True)
class Tuned:
    """docs/file-formats.md describes each field."""

    measured_on: str
    code: Mapping[str, str]
    failures: Mapping[str, str]
    models: Mapping[str, Model]
    # Format 1 has none of these.
    checked: Mapping[str, list[Region]] = field(default_factory=dict)
    libraries: Mapping[str, Libraries] = field(default_factory=dict)
    loaded: Libraries = field(default_factory=dict)
    returns_none: Sequence[str] = ()

    def beyond(self, facts: Facts) -> str:
        """What a problem has that no trial had. The first region is of the candidates that ran in every trial."""
        if facts.kind not in self.checked:
            return f"it has {facts.kind}, and the tuning had {'; or '.join(self.models)}"
        reasons = outside(self.models[facts.kind], facts.numbers)
        reasons = reasons or list(unchecked(self.checked[facts.kind][0], facts.numbers | facts.details))
        return "; ".join(dict.fromkeys(reasons))

    def checked_on(self, facts: Facts) -> list[str]:
        """The candidates that passed on problems like this one."""
        return checked_on(self.checked[facts.kind], facts.numbers | facts.details)

    def lapsed(self, kernels: Iterable[Kernel], libraries: Mapping[str, Libraries]) -> dict[str, str]:
        """Why the tuning no longer holds for each of some kernels. They were all checked against the reference."""
        rebuilt = {name: differences(before, libraries.get(name, before)) for name, before in self.libraries.items()}
        shared, lapsed = rebuilt.get(REFERENCE) or changed(self.loaded), {}
        for kernel in kernels:
            if self.code.get(kernel.name) != kernel.digest:
                lapsed[kernel.name] = "Edited or added"
            elif kernel.name != REFERENCE and (others := shared or rebuilt.get(kernel.name)):
                lapsed[kernel.name] = f"Using another build of {min(others, key=len).partition(' ')[2]}"
        return lapsed

    def added_to(self, earlier: Tuned | None) -> Tuned:
        """With the kinds of problem that only the `earlier` tuning has, unless a kernel has changed since."""
        if not earlier or any(self.code.get(name, digest) != digest for name, digest in earlier.code.items()):
            return self
        return replace(
            self,
            code={**earlier.code, **self.code},
            models={**earlier.models, **self.models},
            checked={**earlier.checked, **self.checked},
        )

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
            warnings.warn(f"Calls run untuned, as {path} cannot be used: {error}", TuningWarning, stacklevel=2)
            return None
        if not tuned.checked:
            reason = "is from an earlier perflab, which did not record what each candidate was checked on"
            warnings.warn(f"The reference will run until tune() is called, as {path} {reason}", TuningWarning, 2)
        return tuned


def tuning_path(operation: Operation) -> Path:
    """Machines that share a home keep their own files."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", operation.name)[:60]
    return cache_folder() / "operations" / f"{stem}-{_checksum([operation.basis, fingerprint(host_target())])}.json"


def lapse_notes(operation: str, lapsed: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(lapsed.values()):
        names = ", ".join(name for name in lapsed if lapsed[name] == reason)
        yield f"{reason} since {operation} was tuned, and not chosen until it is again: {names}."


def _checksum(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]
