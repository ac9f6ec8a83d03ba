"""Takes the samples of each contender on each case, in alternating rounds."""

import math
import time
from collections.abc import Mapping, Sequence
from itertools import repeat
from typing import cast

from perflab.fusion.fuse import FusedFunction
from perflab.fusion.plan import FusionPlan
from perflab.measure.timeit.case import Case, Function
from perflab.measure.timing import MAX_SAMPLES, Effort, in_rounds, take_samples, wall_seconds
from perflab.runtime.explain import explain

# A shorter call is repeated within each sample, so that reading the clock does not count.
MIN_SAMPLE_SECONDS = 50e-6
# A longer call warms the caches for itself, so one sample in a round is enough.
LONG_CALL_SECONDS = 0.1
# A contender sits out the later rounds once it has had so many, and has used this long for each round of the effort.
MIN_ROUNDS, ROUND_ALLOWANCE_SECONDS = 4, 0.2
# A fused function is called for at most this long before it is timed, and asked this often whether it has compiled.
FUSION_SECONDS, FUSION_STEP_SECONDS = 10.0, 0.05


class Sampler:
    """One contender on one case. `rounds` has the seconds for a call, in each sample of each round."""

    def __init__(self, name: str, function: Function, case: Case, effort: Effort) -> None:
        self.name, self.case = name, case
        self.rounds: list[list[float]] = []
        self._function, self._effort = function, effort
        self._sample_seconds = max(effort.seconds / MAX_SAMPLES, MIN_SAMPLE_SECONDS)
        self._repeats, self._is_long, self._spent_seconds = 1, False, 0.0

    def warm_up(self) -> None:
        """Finds how many calls make a sample. A function that compiles on its second call does so here."""
        with self.case.naming(self.name):
            self._let_fusion_compile()
            while (seconds := wall_seconds(self._sample)) < self._sample_seconds:
                self._repeats *= 2
        self._is_long = seconds > LONG_CALL_SECONDS

    def take_round(self) -> None:
        allowance = self._effort.rounds * ROUND_ALLOWANCE_SECONDS
        if len(self.rounds) >= MIN_ROUNDS and self._spent_seconds > allowance:
            return
        samples: list[float] = []

        def sample() -> None:
            samples.append(self._sample())

        # These times include the restoring of arguments, which `samples` leave out.
        with self.case.naming(self.name):
            spent = [wall_seconds(sample)] if self._is_long else take_samples(sample, self._effort.seconds)
        self.rounds.append(samples)
        self._spent_seconds += sum(spent)
        self._is_long = min(spent) > LONG_CALL_SECONDS
        # A stall may have ended the warm-up too soon.
        self._repeats *= math.ceil(self._sample_seconds / min(spent))

    def _let_fusion_compile(self) -> None:
        """A fused function runs as written until its calls have cost what compiling will, so it is called till then."""
        if not isinstance(self._function, FusedFunction):
            return
        deadline = time.monotonic() + FUSION_SECONDS
        while not self._is_settled():
            if time.monotonic() > deadline:
                self.case.notes.append(f"{self.name} was timed before it compiled. Fuse it with strict=True.")
                return
            next_look = time.monotonic() + FUSION_STEP_SECONDS
            while time.monotonic() < next_look:
                self._sample()

    def _is_settled(self) -> bool:
        self.case.arguments.restore()
        plan = cast(FusionPlan, explain(self._function, *self.case.arguments.values))
        return plan.is_settled

    def _sample(self) -> float:
        """If any contender writes to an argument, all are timed call by call, so that all bear the same costs."""
        if not self.case.arguments.written:
            return self._time_calls(self._repeats) / self._repeats
        seconds = 0.0
        for _ in range(self._repeats):
            self.case.arguments.restore()
            seconds += self._time_calls(1)
        return seconds / self._repeats

    def _time_calls(self, count: int) -> float:
        function, values, uses_gpu = self._function, self.case.arguments.values, self.case.uses_gpu
        calls, clock = repeat(None, count), time.perf_counter
        self.case.wait_for_gpu()
        start = clock()
        for _ in calls:
            function(*values)
        if uses_gpu:
            self.case.wait_for_gpu()
        return clock() - start


def sample_in_turns(contenders: Mapping[str, Function], cases: Sequence[Case], effort: Effort) -> list[Sampler]:
    """A sampler for each case and contender, with its rounds taken."""
    while True:
        written = [set(case.arguments.written) for case in cases]
        samplers = [Sampler(name, function, case, effort) for case in cases for name, function in contenders.items()]
        for sampler in samplers:
            sampler.warm_up()
        # Any contender may have a pool of threads, which must be idle before the next one's turn.
        for _, sampler in in_rounds(samplers, effort.rounds, pool_of=lambda sampler: sampler.name):
            sampler.take_round()
        # If a function began to write only after its first call, these samples had the wrong arguments.
        for case in cases:
            case.arguments.note_writes()
        if written == [case.arguments.written for case in cases]:
            return samplers
