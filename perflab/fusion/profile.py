"""What the calls of one kind have cost, as written and on lazy arrays, and so how to run the next.

Loops are compiled once the calls have taken as long as compiling will. That never costs more than twice what knowing
the future would. Then the two ways are compared by their least times, and the faster is kept.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Literal, NamedTuple

from perflab.core.identity import is_library
from perflab.fusion.binding import BoundPart
from perflab.fusion.executor import Executor, Groups, Variants, variants_of
from perflab.fusion.tracing.run import Run
from perflab.guards.bytecode import has_loop

# What Python takes for each operation on a lazy array, for a line of them, and for each loop of a replay.
OPERATION_SECONDS, LINE_SECONDS, STAGE_SECONDS = 30e-6, 100e-6, 3e-6
# What viewing the tensors, and making one of the result, add to a replay.
VIEWING_SECONDS = 30e-6
# Lines that take less than this as written work on too few elements for any loop to gain.
LEAST_LINE_SECONDS = 3e-6
# So many lines are quick enough on lazy arrays to try without weighing it.
FEW_LINES = 100
# A group that takes less of a call than this is not worth compiling.
LEAST_SHARE = 0.02
# Calls that are timed before two ways are compared. The first of each is cold.
WRITTEN_SAMPLES, LAZY_SAMPLES = 2, 3
# A smaller gain may be noise.
LEAST_GAIN = 1.1
# What did not pay is tried again once the calls have taken this many times what the try does.
RETRY_RATIO = 100
# A replay adds less to a call than timing it does, which is about this much.
_TIMING_SECONDS = 10e-6
_ONE_CALL = 1e-12

Way = Literal["as written", "counting lines", "compiling", "lazily", "lazily again"]


class Forecast(NamedTuple):
    """Whether the next call would run compiled loops, and why. Until it `is_settled`, calls compile or try a way."""

    is_fused: bool
    status: str
    is_settled: bool = True


class Profile:
    """Calls run as written until the seconds that they have `spent` reach `due`. Then `next_way` is asked again.

    `written` and `lazy` are the least times of each way. `reason` is why any of such a call is left to a library, and
    it `is_refused` if all of it is. A function with loops needs its `lines` counted before it runs on lazy arrays.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        code = getattr(function, "__code__", None)
        self.spent = self.due = 0.0
        self.written = self.lazy = self._least_try = math.inf
        self.written_calls, self.reason, self.is_refused = 0, "", False
        self.lines: int | None = None
        self._needs_count, self._tries = code is not None and has_loop(code), 0
        self._unfused: dict[BoundPart, float] = {}
        self._overhead = 0.0

    @property
    def _has_run_lazily(self) -> bool:
        return self._least_try < math.inf

    @property
    def _has_fused(self) -> bool:
        return self.lazy < math.inf

    def refuse(self, reason: str) -> None:
        self.reason, self.is_refused, self.due = reason, True, math.inf

    def note_written(self, seconds: float) -> None:
        self.spent += seconds
        self.written_calls += 1
        if seconds < self.written:
            self.written = seconds

    def next_way(self, executor: Executor) -> Way:
        """Compiles, if that is due."""
        way, self.due = self._upcoming(executor)
        if self._has_run_lazily and self.written_calls < WRITTEN_SAMPLES:
            self.due = self.spent + _ONE_CALL
        if self.spent < self.due:
            return "as written"
        self.due = 0.0
        if way == "compiling":
            executor.compile(self._wanted())
            self._unfused, self._tries = {}, LAZY_SAMPLES if self._has_fused else 1
        if way in ("compiling", "lazily again"):
            self.spent = 0.0
        return way

    def count_lines(self, call: Callable[[], Any]) -> Any:
        """The result of the call, as written."""
        limit, lines, own_file = FEW_LINES + self.written / LEAST_LINE_SECONDS, 0, ""

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal lines, own_file
            file = frame.f_code.co_filename
            own_file = own_file or file
            if event == "call" and is_library(file) and os.path.dirname(file) != os.path.dirname(own_file):
                return None
            lines += 1
            if lines > limit:
                sys.settrace(None)
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            return call()
        finally:
            sys.settrace(previous)
            self.lines, self._needs_count = lines, lines > limit
            if self._needs_count:
                self.reason, self.spent = "a loop whose steps are too small to gain", 0.0

    def note_lazy(self, seconds: float, run: Run, groups: Groups) -> None:
        if run.follower.skipped_loops:
            self._needs_count = True
            return
        self.spent += groups.seconds
        self._least_try = min(self._least_try, seconds)
        self._unfused = groups.unfused if not groups.obstacle else {}
        self._overhead = run.follower.operations * OPERATION_SECONDS if run.tape.obstacle else 0.0
        self._tries = max(self._tries - 1, 0)
        self.reason = groups.reason(run)
        if groups.fused:
            if not self._has_fused:
                self._tries = LAZY_SAMPLES
            self.lazy = min(self.lazy, seconds)
        if self._overhead > self.written:
            self._tries = 0

    def replay_pays(self, run: Run, groups: Groups) -> bool:
        if not groups.fused or self.written_calls < WRITTEN_SAMPLES or self._wanted():
            return False
        overhead = len(run.tape.stages) * STAGE_SECONDS + (VIEWING_SECONDS if run.memory.library == "torch" else 0.0)
        return groups.seconds + overhead < self.written + _TIMING_SECONDS

    def forecast(self, executor: Executor, parts: Sequence[BoundPart]) -> Forecast:
        """`parts` are the groups that a rehearsal has found."""
        way, due = self._upcoming(executor)
        if way == "counting lines" and self.lines is not None:
            return Forecast(False, f"Stays in NumPy: {self.reason}.")
        if way == "counting lines":
            status = "Profiling: the first calls are timed, to see whether its loop has large enough steps."
            return Forecast(False, status, is_settled=False)
        if not self._has_run_lazily:
            if not executor.compile_seconds(variants := variants_of(parts)):
                status = "Loads its loops from disk on the next call." if executor.missing(variants) else "Compiled."
                return Forecast(True, status, is_settled=False)
            wanted = executor.missing(variants_of(part for part in parts if part.costs.saving > 0))
            way, due = "compiling" if wanted else "lazily again", executor.compile_seconds(wanted)
        if way == "compiling" and (seconds := due - self.spent) > 0:
            calls = f", about {math.ceil(seconds / self.written):,} more" if self.written_calls else ""
            status = f"Profiling: it compiles when its calls have taken another {seconds:.2g} s{calls}."
            return Forecast(False, status, is_settled=False)
        if way == "compiling":
            return Forecast(True, "Compiles on the next call.", is_settled=False)
        if way == "lazily":
            return Forecast(True, "Compiled.", is_settled=not (self._tries or self._wanted()))
        if not self._has_fused:
            return Forecast(False, "Stays in NumPy: fusing would gain too little.")
        return Forecast(False, f"Stays in NumPy, which took {self.written:.2g} s against {self.lazy:.2g} s fused.")

    def _upcoming(self, executor: Executor) -> tuple[Way, float]:
        """What is tried next, and the seconds that calls must have spent before it is."""
        if self._needs_count:
            return "counting lines", FEW_LINES * LINE_SECONDS if self.lines is None else RETRY_RATIO * self.written
        if not self._has_run_lazily:
            # A first run that may be slower than the call is paid for beforehand.
            seconds = (self.lines or 0) * LINE_SECONDS
            return "lazily", 0.0 if seconds <= self.written else 4 * seconds
        gains = self.lazy * LEAST_GAIN < self.written
        if wanted := self._wanted():
            seconds = executor.compile_seconds(wanted)
            if self.spent >= seconds or not gains:
                return "compiling", seconds
        return ("lazily", 0.0) if gains or self._tries else ("lazily again", RETRY_RATIO * self._least_try)

    def _wanted(self) -> Variants:
        """Those of the groups that ran in NumPy, and that may gain more than running on lazy arrays costs."""
        least = LEAST_SHARE * self.written if self.written_calls else 0.0
        parts = [part for part, seconds in self._unfused.items() if seconds >= least and part.costs.saving > 0]
        if sum(self._unfused[part] for part in parts) < self._overhead:
            return []
        return variants_of(parts)
