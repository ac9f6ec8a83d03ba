"""Which bound to use. A bound is also a limit on the launch, so it changes only for a gain, and says its price."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perflab.backends.cuda.launch import MAX_THREADS
from perflab.backends.cuda.occupancy import most_shared_bytes, occupancy
from perflab.cudalab.records import BoundRecord, Written, spelled_bound

# A smaller gain in a measured time is a tie.
LEAST_SPEED_UP = 1.03


class Advice(NamedTuple):
    """`best` is the row to take, if one can be. Where `keeps`, it gains nothing on the kernel as written."""

    best: BoundRecord | None
    keeps: bool
    reason: str

    def __str__(self) -> str:
        if self.keeps or not self.best:
            return self.reason
        if self.best.language == "cuda":
            return f"Use __launch_bounds__({self.best.label}). {self.reason}"
        bound = f"({self.best.label})" if self.best.min_blocks else self.best.label
        return f"Use cuda.jit(launch_bounds={bound}). {self.reason}"


def advise(rivals: Sequence[BoundRecord]) -> Advice:
    """Among compiles that differ only in their bounds."""
    first, stated = rivals[0], rivals[0].block_size
    if first.language == "triton" or all(record.error for record in rivals):
        # Triton sets the bound itself, and only a time can choose among its configurations.
        return Advice(None, True, " ".join(("It fits." if first.can_launch else why_no_launch(first), *first.findings)))
    valid = [record for record in rivals if record.can_launch]
    if not valid:
        block = f"a block of {stated} threads" if stated else "a block"
        return Advice(None, True, f"At none of these bounds can {block} be launched.")
    if timed := [record for record in valid if record.rounds]:
        return _by_time(timed)
    written = rivals[0].written
    own = next((record for record in valid if record.as_written), None)
    gaining = [record for record in valid if not record.as_written and _gains(record, written)]
    if gaining:
        best = min(gaining, key=_rank)
        gain = "Higher occupancy" if _is_like_written(best) else "Fewer spills"
        caution = f"{gain} is evidence, not a speed-up: no times were taken."
        reason = _merit(best, written), _price(best), *best.findings, caution
        return Advice(best, False, " ".join(filter(None, reason)))
    best = own or min(valid, key=lambda record: (not _is_declared(record), *_rank_at_widest(record, valid)))
    reason = (
        _kept(best, valid, not all(record.as_written for record in rivals)),
        *(best.findings if own or _is_like_written(best) else ()),
    )
    return Advice(best, True, " ".join(reason))


def why_no_launch(record: BoundRecord) -> str:
    if record.error:
        return f"It does not compile: {record.error}"
    if not record.blocks and "shared memory" in record.limited_by:
        needed, most = record.all_shared_bytes, most_shared_bytes(record.arch)
        return f"It does not fit, for want of shared memory: a block needs {needed:,} bytes, and may have {most:,}."
    if not record.blocks:
        return f"A block of {record.threads} threads does not fit, for want of {record.limited_by}."
    if not record.can_launch:
        return f"Its bound does not allow a block of {record.block_size} threads."
    return f"As written, it cannot launch a block of {record.block_size or record.threads} threads."


def _rank(record: BoundRecord) -> tuple[float, ...]:
    """In a tie the larger bound wins, since it allows every launch that the smaller one does."""
    return record.spill_bytes or 0, -record.occupancy, -(record.bound or MAX_THREADS), record.min_blocks or 0


def _rank_at_widest(record: BoundRecord, rivals: Sequence[BoundRecord]) -> tuple[float, ...]:
    """Of rows whose code is alike, the one with the largest bound, whatever a smaller block does for occupancy."""
    alike = [r for r in rivals if (r.registers, r.spill_bytes) == (record.registers, record.spill_bytes)]
    return record.spill_bytes or 0, -max(r.occupancy for r in alike), *_rank(record)[2:]


def _gains(record: BoundRecord, written: Written | None) -> bool:
    """On the kernel as written, launched with the same block. What a smaller block alone gives needs no bound."""
    if written is None or not written.can_launch(record.block_size):
        return True
    if record.spill_bytes != written.spill_bytes:
        return (record.spill_bytes or 0) < (written.spill_bytes or 0)
    if record.threads > (written.bound or MAX_THREADS):
        return record.occupancy > written.occupancy
    same_block = occupancy(record.arch, record.threads, written.registers, record.all_shared_bytes).share
    return record.occupancy > max(written.occupancy, same_block)


def _is_declared(record: BoundRecord) -> bool:
    return record.written is not None and (record.bound, record.min_blocks) == record.written[:2]


def _is_like_written(record: BoundRecord) -> bool:
    return record.written is not None and record.spill_bytes == record.written.spill_bytes


def _by_time(timed: Sequence[BoundRecord]) -> Advice:
    fastest = min(timed, key=lambda record: record.seconds or 0)
    own = next((record for record in timed if record.as_written or _is_declared(record)), None)
    if own and (own.seconds or 0) <= LEAST_SPEED_UP * (fastest.seconds or 0):
        reason = f"Keep it as written: no bound is over {LEAST_SPEED_UP - 1:.0%} faster, measured on {own.gpu}."
        return Advice(own, True, " ".join((reason, *own.findings)))
    reasons = f"It is the fastest, measured on {fastest.gpu}.", _price(fastest), *fastest.findings
    return Advice(fastest, False, " ".join(filter(None, reasons)))


def _merit(best: BoundRecord, written: Written | None) -> str:
    if written and (best.block_size or 0) > (written.bound or MAX_THREADS):
        return f"The bound that it declares, {written.bound}, does not allow a block of {best.block_size} threads."
    if written and not written.occupancy:
        return "As written, a block does not fit on a multiprocessor."
    if written:
        spills = (
            f"spills go from {written.spill_bytes} to {best.spill_bytes} bytes, and " if written.spill_bytes else ""
        )
        share = f"occupancy goes from {written.occupancy:.0%} to {best.occupancy:.0%}"
        return f"Against the kernel as written, {spills}{share}."
    if best.spill_bytes:
        return "Every bound spills, and it spills least."
    return f"It spills no registers, and no other such bound passes its occupancy of {best.occupancy:.0%}."


def _price(best: BoundRecord) -> str:
    if best.bound in (None, MAX_THREADS):
        return ""
    if best.block_size:
        return f"It allows your blocks of {best.block_size} threads, and none over {best.bound}."
    return f"It requires blocks of at most {best.bound} threads: a launch with more will fail."


def _kept(best: BoundRecord, valid: Sequence[BoundRecord], others_tried: bool) -> str:
    written = best.written or Written(best.bound, best.min_blocks, best.registers, best.spill_bytes, best.occupancy)
    declared = "no bound" if written.bound is None else f"a bound of {spelled_bound(*written[:2])}"
    spills = f" It spills {written.spill_bytes} bytes." if written.spill_bytes else ""
    if not others_tried:
        return f"As written, it has {declared}. No other was tried.{spills}"
    allowing = f" that allow {best.block_size} threads" if best.block_size else ""
    fuller = [record for record in valid if record.occupancy > written.occupancy]
    lacking = "spills less" if fuller else "spills less or raises occupancy"
    text = f"Keep it as written, with {declared}. None of those tried{allowing} {lacking}.{spills}"
    return " ".join([text, *_why_not_fuller(fuller, written)])


def _why_not_fuller(fuller: Sequence[BoundRecord], written: Written) -> Iterator[str]:
    """A row with more occupancy is passed over because it spills more, or owes that to the size of its block."""
    spilling = [record for record in fuller if (record.spill_bytes or 0) > (written.spill_bytes or 0)]
    if alike := [record for record in fuller if record not in spilling]:
        fullest = max(alike, key=lambda record: (record.occupancy, record.threads))
        yield f"If it can run in blocks of {fullest.threads} threads, those alone give {fullest.occupancy:.0%}."
    if spilling:
        fullest = max(spilling, key=lambda record: (record.occupancy, -(record.spill_bytes or 0)))
        yield (
            f"A bound of {fullest.label} raises occupancy to {fullest.occupancy:.0%}, "
            f"but spills {fullest.spill_bytes} bytes."
        )
