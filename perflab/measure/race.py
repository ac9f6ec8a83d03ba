"""Whether a pass is any quicker than the module that it was captured from."""

from collections.abc import Callable
from typing import Any, NamedTuple

from perflab.measure.timing import take_samples, wait_for_idle
from perflab.runtime.state import get_num_threads

ROUNDS, ROUND_SECONDS = 4, 0.002
# torch's threads spin for some milliseconds after a call. A process that is still busy after this has other work.
SETTLING_SECONDS = 0.05
# The module must win by more than noise, and by more than it costs to find that a call is the module's to run.
MARGIN, MARGIN_SECONDS = 0.03, 50e-6


class Times(NamedTuple):
    """The least seconds that a call has taken each way."""

    in_pass: float
    in_module: float

    def module_wins(self, module_threads: int) -> bool:
        # Whoever gave perflab fewer threads than torch wants the cores spared, so torch's time counts for its cores.
        on_our_cores = self.in_module * max(module_threads / get_num_threads(), 1)
        return self.in_pass > on_our_cores * (1 + MARGIN) + MARGIN_SECONDS

    def __str__(self) -> str:
        return f"it was faster than perflab's pass: {self.in_module * 1e3:.3g} ms against {self.in_pass * 1e3:.3g} ms"


def raced(run_pass: Callable[[], Any], run_module: Callable[[], Any], first: Times, module_threads: int) -> Times:
    """A pass that was far ahead on the `first` calls needs no more of them."""
    times = first
    is_far_ahead = 2 * first.in_pass < first.in_module
    for number in range(0 if is_far_ahead else ROUNDS):
        times = Times(min(times.in_pass, _least_seconds(run_pass)), min(times.in_module, _least_seconds(run_module)))
        if number > 0 and not times.module_wins(module_threads):
            break
    return times


def _least_seconds(call: Callable[[], Any]) -> float:
    wait_for_idle(SETTLING_SECONDS)
    return min(take_samples(call, ROUND_SECONDS))
