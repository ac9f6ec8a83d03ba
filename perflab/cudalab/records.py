"""The rows of a launch-bounds sweep, and the file that keeps them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import ARCHITECTURES, plain_architecture
from perflab.backends.cuda.sass import MachineCode
from perflab.core.errors import InputError
from perflab.core.files import read_named, write_atomically

FORMAT, KIND = 4, "launch bounds"
# The first format whose figures count the functions that a kernel calls.
COUNTS_CALLEES = 3
_TEXT = "source kernel arch defines limited_by compiler options language configuration signature error"
_COUNTS = "threads registers stack_bytes shared_bytes dynamic_shared_bytes blocks"
_OPTIONAL_COUNTS = "bound min_blocks block_size spill_store_bytes spill_load_bytes loop_local_loads loop_local_stores"

# A compile that failed has none of these. They are null wherever they are shown or stored.
_OF_THE_CODE = "registers", "stack_bytes", "shared_bytes", "threads"

Language = Literal["cuda", "triton", "numba-cuda"]


class Written(NamedTuple):
    """The kernel as it is written. Every row has it, so that advice can keep it though it has no row itself."""

    bound: int | None
    min_blocks: int | None
    registers: int
    spill_bytes: int | None
    occupancy: float

    def can_launch(self, block_size: int | None) -> bool:
        return bool(self.occupancy) and (block_size or 0) <= (self.bound or MAX_THREADS)


@dataclass(frozen=True)
class BoundRecord:
    """One compile of one kernel. docs/file-formats.md describes each field."""

    source: str
    kernel: str
    arch: str
    defines: str
    bound: int | None
    min_blocks: int | None
    registers: int
    stack_bytes: int
    spill_store_bytes: int | None
    spill_load_bytes: int | None
    shared_bytes: int
    dynamic_shared_bytes: int
    blocks: int
    occupancy: float
    limited_by: str
    loop_local_loads: int | None
    loop_local_stores: int | None
    compiler: str
    threads: int
    gpu: str | None = None
    rounds: tuple[tuple[float, ...], ...] = ()
    as_written: bool = False
    block_size: int | None = None
    options: str = ""
    findings: tuple[str, ...] = ()
    written: Written | None = None
    missing_functions: tuple[str, ...] = ()
    language: Language = "cuda"
    configuration: str = ""
    signature: str = ""
    error: str = ""
    # Of the file that it was read from.
    format: int = field(default=FORMAT, compare=False)
    # For the notebook. It is not recorded.
    code: MachineCode | None = field(default=None, compare=False, repr=False)

    @property
    def seconds(self) -> float | None:
        return min(map(min, self.rounds), default=None)

    @property
    def spill_bytes(self) -> int | None:
        if self.spill_store_bytes is None or self.spill_load_bytes is None:
            return None
        return self.spill_store_bytes + self.spill_load_bytes

    @property
    def can_launch(self) -> bool:
        """In the block that was stated, if one was."""
        return bool(self.blocks) and self.threads >= (self.block_size or 0)

    @property
    def all_shared_bytes(self) -> int:
        return self.shared_bytes + self.dynamic_shared_bytes

    @property
    def group(self) -> tuple[str, ...]:
        """Rows that share it differ only in their bounds."""
        return self.source, self.kernel, self.arch, self.defines, self.configuration

    @property
    def setting(self) -> str:
        """What tells it from the kernel's other rows on its architecture, apart from its bound."""
        return f"{self.defines} {self.configuration}".strip()

    @property
    def label(self) -> str:
        bound = spelled_bound(self.bound, self.min_blocks)
        return f"as written ({bound})" if self.as_written else bound

    def figure(self, name: str) -> Any:
        """A field or a property, or None if it is one that a failed compile lacks."""
        return None if self.error and name in _OF_THE_CODE else getattr(self, name)

    def to_dict(self) -> dict[str, Any]:
        plain = {each.name: self.figure(each.name) for each in fields(self) if each.name not in ("format", "code")}
        return plain | {"written": self.written and self.written._asdict()}


def spelled_bound(bound: int | None, min_blocks: int | None) -> str:
    return "no bound" if bound is None else f"{bound}, {min_blocks}" if min_blocks else str(bound)


def grouped(records: Sequence[BoundRecord]) -> list[list[BoundRecord]]:
    groups: dict[tuple[str, ...], list[BoundRecord]] = {}
    for record in records:
        groups.setdefault(record.group, []).append(record)
    return list(groups.values())


def is_sweep(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.search(rf'"kind":\s*"{KIND}"'.encode(), file.readline(1 << 16).replace(b"\0", b"")))


def check_replaceable(path: Path) -> None:
    """A sweep replaces an earlier sweep, and nothing else."""
    if path.exists() and path.stat().st_size:
        try:
            read_bound_records(path)
        except ValueError as error:
            raise InputError(f"out would overwrite a file that is not a sweep: {error}") from None


def write_bound_records(path: Path, records: Sequence[BoundRecord]) -> None:
    check_replaceable(path)
    head = {"format": FORMAT, "kind": KIND}
    write_atomically(path, "".join(json.dumps(head | record.to_dict()) + "\n" for record in records).encode())


def read_bound_records(path: Path) -> list[BoundRecord]:
    records, content = [], read_named(path)
    for number, line in enumerate(content.decode(json.detect_encoding(content), "replace").split("\n"), start=1):
        try:
            records += [_record(json.loads(line))] if line.strip() else []
        except (TypeError, ValueError, KeyError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not a row of a launch-bounds sweep ({error})") from None
    if not records:
        raise InputError(f"{path} is empty")
    return records


def _record(stored: Any) -> BoundRecord:
    if not isinstance(stored, dict) or stored.pop("kind", None) != KIND:
        raise InputError(f'it has no "kind": "{KIND}"')
    if (version := stored.get("format")) not in range(1, FORMAT + 1):
        raise InputError(f"format {version!r}, and this version of perflab reads 1 to {FORMAT}")
    written = stored.get("written") and Written(**stored["written"])
    rounds, findings = tuple(map(tuple, stored["rounds"])), tuple(map(str, stored.get("findings", ())))
    nested: dict[str, Any] = {"rounds": rounds, "findings": findings, "written": written, "code": None}
    nested["missing_functions"] = tuple(map(str, stored.get("missing_functions", ())))
    if stored.get("error"):
        nested |= dict.fromkeys(_OF_THE_CODE, 0) | {"threads": MAX_THREADS}
    record = BoundRecord(**{"threads": stored["bound"]} | stored | nested)
    if not all(isinstance(getattr(record, name), str) for name in _TEXT.split()):
        raise InputError("it has a name that is not text")
    if plain_architecture(record.arch) not in ARCHITECTURES:
        raise InputError(f"its architecture, {record.arch!r}, is unknown")
    optional = [*(getattr(record, name) for name in _OPTIONAL_COUNTS.split()), *(written or ())]
    counts = [record.occupancy, *(getattr(record, name) for name in _COUNTS.split()), *(n or 0 for n in optional)]
    if not (record.threads and all(n >= 0 for n in counts) and all(t and 0 < min(t) < math.inf for t in rounds)):
        raise InputError("it has a negative count, or a time that is not positive")
    return record
