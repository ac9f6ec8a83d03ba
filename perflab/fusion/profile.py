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
from perflab.fusion.executor import Executor, Groups, Variants
from perflab.fusion.tracing.run import Run

# What Python takes for each operation on a lazy array, for a line of them, and for each loop of a replay.
OPERATION_SECONDS, LINE_SECONDS, STAGE_SECONDS = 30e-6, 100e-6, 3e-6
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

Way = Literal["as written", "counting lines", "lazily"]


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

    def __init__(self, has_loops: bool = False) -> None:
        self.spent = self.due = 0.0
        self.written = self.lazy = self._least_try = math.inf
        self.written_calls, self.reason, self.is_refused = 0, "", False
        self.lines: int | None = None
        self._needs_count, self._tries = has_loops, 0
        self._unfused: dict[BoundPart, float] = {}
        self._overhead, self._has_fused = 0.0, False

    @property
    def _gains(self) -> bool:
        return self.lazy * LEAST_GAIN < self.written

    def refuse(self, reason: str) -> None:
        self.reason, self.is_refused, self.due = reason, True, math.inf

    def note_written(self, seconds: float) -> None:
        self.spent += seconds
        self.written_calls += 1
        if seconds < self.written:
            self.written = seconds

    def next_way(self, executor: Executor) -> Way:
        """Compiles, if that is due."""
        if (wait := self._wait(executor)) > 0:
            self.due = self.spent + wait
            return "as written"
        self.due = 0.0
        if self._needs_count:
            return "counting lines"
        if (wanted := self._wanted()) and self.spent >= executor.compile_seconds(wanted):
            executor.compile(wanted)
            self.spent, self._unfused, self._tries = 0.0, {}, LAZY_SAMPLES if self._has_fused else 1
        elif not (self._tries or self._gains or self._least_try == math.inf):
            self.spent = 0.0
        return "lazily"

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

    def note_lazy(self, seconds: float, run: Run, groups: Groups, can_replay: bool) -> None:
        outcome = run.outcome
        if outcome.skipped_loops:
            self._needs_count = True
            return
        self.spent += groups.seconds
        self._least_try = min(self._least_try, seconds)
        self._unfused = groups.unfused if not groups.obstacle else {}
        self._overhead = 0.0 if can_replay else run.operations * OPERATION_SECONDS
        self._tries = max(self._tries - 1, 0)
        self.reason = groups.obstacle or (outcome.first_break.reason if outcome.first_break else "")
        if groups.fused:
            self.lazy = min(self.lazy, seconds)
            if not self._has_fused:
                self._has_fused, self._tries = True, LAZY_SAMPLES
        if self._overhead > self.written:
            self._tries = 0

    def replay_pays(self, groups: Groups, stages: int, overhead: float) -> bool:
        """Whether to keep a run's replay. `overhead` is what else a replayed call takes."""
        if not groups.fused or self.written_calls < WRITTEN_SAMPLES or self._wanted():
            return False
        return groups.seconds + stages * STAGE_SECONDS + overhead < self.written + _TIMING_SECONDS

    def forecast(self, executor: Executor, parts: Sequence[BoundPart]) -> Forecast:
        variants = [variant for part in parts for variant in part.variants]
        missing = executor.missing(variants)
        if self._needs_count:
            if self.lines is not None:
                return Forecast(False, f"Stays in NumPy: {self.reason}.")
            return Forecast(
                False,
                "Profiling: the first calls are timed, to see whether its loop has large enough steps.",
                is_settled=False,
            )
        if self._least_try == math.inf:
            wanted = [variant for part in parts if part.costs.saving > 0 for variant in part.variants]
            if not executor.compile_seconds(variants):
                return Forecast(
                    True, "Loads its loops from disk on the next call." if missing else "Compiled.", is_settled=False
                )
        else:
            wanted = list(self._wanted())
        if (seconds := executor.compile_seconds(wanted) - self.spent) > 0:
            calls = f", about {math.ceil(seconds / self.written):,} more" if self.written_calls else ""
            return Forecast(
                False,
                f"Profiling: it compiles when its calls have taken another {seconds:.2g} s{calls}.",
                is_settled=False,
            )
        if executor.missing(wanted):
            return Forecast(True, "Compiles on the next call.", is_settled=False)
        if not self._has_fused:
            return Forecast(False, "Stays in NumPy: fusing would gain too little.")
        if self._gains or self._tries:
            return Forecast(True, "Compiled.", is_settled=not self._tries)
        return Forecast(False, f"Stays in NumPy, which took {self.written:.2g} s against {self.lazy:.2g} s fused.")

    def _wait(self, executor: Executor) -> float:
        """The seconds that calls must yet take as written, before anything else is tried."""
        if self._needs_count:
            if self.lines is None:
                return FEW_LINES * LINE_SECONDS - self.spent
            return RETRY_RATIO * self.written - self.spent
        if self._least_try == math.inf:
            # A first run that may be slower than the call is paid for beforehand.
            seconds = (self.lines or 0) * LINE_SECONDS
            return 0.0 if seconds <= self.written else 4 * seconds - self.spent
        if self.written_calls < WRITTEN_SAMPLES:
            return _ONE_CALL
        if self._gains:
            return 0.0
        if wanted := self._wanted():
            return executor.compile_seconds(wanted) - self.spent
        return 0.0 if self._tries else RETRY_RATIO * self._least_try - self.spent

    def _wanted(self) -> Variants:
        """Those of the groups that ran in NumPy, and that may gain more than running on lazy arrays costs."""
        least = LEAST_SHARE * self.written if self.written_calls else 0.0
        parts = [part for part, seconds in self._unfused.items() if seconds >= least and part.costs.saving > 0]
        if sum(self._unfused[part] for part in parts) < self._overhead:
            return []
        return [variant for part in parts for variant in part.variants]
