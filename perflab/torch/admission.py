"""When a kind of call is worth capturing. A capture costs as much as hundreds of small calls."""

from collections import deque
from collections.abc import Hashable
from itertools import islice

# For each part: how many captures are made as soon as a kind comes again, and within how many calls it must come.
PROMPT_CAPTURES, RECENT = 8, 8
REMEMBERED = 1024
# Further captures may take this share of the time that the model's calls have taken.
SHARE = 1 / 4


class Budget:
    """One model's. The next capture is taken to cost what the last did."""

    def __init__(self) -> None:
        self._saved, self._cost = 0.0, 0.0

    def note_call(self, seconds: float) -> None:
        self._saved += SHARE * seconds

    def note_capture(self, seconds: float) -> None:
        """The call that it is part of will be noted too, and must not count."""
        self._saved, self._cost = max(self._saved - seconds, 0) - SHARE * seconds, seconds

    @property
    def covers_a_capture(self) -> bool:
        return self._saved >= self._cost


class Admission:
    """One part's. If it is `eager`, its very first call is captured."""

    def __init__(self, budget: Budget, eager: bool) -> None:
        self._budget, self._eager, self._prompt = budget, eager, PROMPT_CAPTURES
        self._missed: deque[int] = deque(maxlen=REMEMBERED)

    def admits(self, kind: Hashable, is_lapsed: bool) -> bool:
        """Of a call that has no pass. It `is_lapsed` if it had one, for other weights or under other guards."""
        mark, is_first = hash(kind), self._eager and not self._missed
        is_recent = is_first or is_lapsed or mark in islice(self._missed, RECENT)
        is_known = is_recent or mark in self._missed
        self._missed.appendleft(mark)
        if is_recent and self._prompt:
            self._prompt -= 1
            return True
        return is_known and self._budget.covers_a_capture
