"""The bounds gate's rules: what is worse about a kernel than in the baseline, and what is better."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perflab.cudalab.findings import kind_of
from perflab.cudalab.records import BoundRecord

AS_WRITTEN = "as written"
CANNOT_LAUNCH = "cannot launch"
FIGURES = "registers", "spill_bytes", "stack_bytes", "shared_bytes", "occupancy"

# One kernel's rows on one architecture, by their bounds.
Rows = Mapping[str, BoundRecord]


class Change(NamedTuple):
    """Of one row. Any of its `faults` fails the gate. `old` is None if the baseline has no such row."""

    old: BoundRecord | None
    new: BoundRecord
    faults: tuple[str, ...]
    gains: tuple[str, ...] = ()
    new_findings: tuple[str, ...] = ()

    @property
    def verdict(self) -> str:
        if self.faults or self.gains:
            return ", ".join((*self.faults, *self.gains))
        is_same = all(getattr(self.old, name) == getattr(self.new, name) for name in ("label", *FIGURES))
        return "unchanged" if is_same else "changed"


def changes(old: Rows, new: Rows, has_alternative: bool) -> Iterator[Change]:
    """One for each row that both have, and for any other that is at fault. `old` is empty for a new kernel.

    With `has_alternative`, an autotuner has a configuration that fits, and passes over any that does not.
    """
    for bound, record in new.items():
        if has_alternative and bound in old and not (old[bound].can_launch or record.can_launch):
            yield Change(old[bound], record, ())
            continue
        # Beside the kernel as written, a bound of ours is an experiment that nobody ships.
        is_shipped = bound == AS_WRITTEN or AS_WRITTEN not in new
        faults = [CANNOT_LAUNCH] if is_shipped and not _can_launch(new) else []
        if bound in old:
            yield _from_baseline(old[bound], record, faults)
        elif is_shipped:
            findings: tuple[str, ...] = ()
            if not old:
                findings = record.findings
                faults += _faults_of_new_kernel(record)
            if faults:
                yield Change(None, record, tuple(faults), new_findings=findings)


def findings_compare(old: BoundRecord, new: BoundRecord) -> bool:
    """Format 1 has none, and most need a disassembler."""
    return min(old.format, new.format) > 1 and (old.loop_local_loads is None) == (new.loop_local_loads is None)


def _can_launch(rows: Rows) -> bool:
    if AS_WRITTEN in rows:
        return rows[AS_WRITTEN].can_launch
    return any(row.can_launch and (not row.written or row.written.can_launch(row.block_size)) for row in rows.values())


def _faults_of_new_kernel(record: BoundRecord) -> Iterator[str]:
    if record.spill_bytes:
        yield "new and spills"
    elif record.spill_bytes is None and record.stack_bytes:
        yield "new and uses its stack"
    if record.findings:
        yield "new finding"


def _from_baseline(old: BoundRecord, new: BoundRecord, faults: list[str]) -> Change:
    """Where a binary does not tell its spills, the stack that holds them stands in."""
    if old.error or new.error:
        if old.can_launch and not faults:
            faults.append(CANNOT_LAUNCH)
        return Change(old, new, tuple(faults), ("compiles",) if not new.error else ())
    if old.spill_bytes is None or new.spill_bytes is None:
        memory = new.stack_bytes - old.stack_bytes, "more stack", "less stack"
    else:
        memory = new.spill_bytes - old.spill_bytes, "spills more", "spills less"
    losses = [memory, (old.occupancy - new.occupancy, "loses occupancy", "gains occupancy")]
    if new.language != "cuda":
        # It decides which GPUs can launch the kernel, also where registers hide it from occupancy.
        losses.append((new.all_shared_bytes - old.all_shared_bytes, "more shared memory", "less shared memory"))
    gains = []
    for loss, worse, better in losses:
        if loss > 0:
            faults.append(worse)
        elif loss < 0:
            gains.append(better)
    known = {kind_of(finding) for finding in old.findings}
    findings = tuple(each for each in new.findings if kind_of(each) not in known and findings_compare(old, new))
    if findings:
        faults.append("new finding")
    return Change(old, new, tuple(faults), tuple(gains), findings)
