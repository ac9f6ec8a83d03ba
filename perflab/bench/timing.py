"""Takes times on a machine whose speed drifts: contenders alternate, in many short rounds."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

Call = Callable[[], Any]
Key = TypeVar("Key", bound=Hashable)


class Effort(NamedTuple):
    """In each round a contender runs for `turn_seconds`, within the limits on calls below.

    The last cache takes several passes to fill with arrays that are nearly its size, which a short turn denies it.
    """

    rounds: int
    turn_seconds: float


EFFORTS = {"quick": Effort(3, 0.0005), "standard": Effort(12, 0.006), "thorough": Effort(24, 0.008)}
# The first call of a turn finds the caches holding the last contender's data, and the workers asleep.
FEWEST_CALLS = 2
MOST_CALLS = 20


def take_turn(call: Call, turn_seconds: float, clock: Callable[[], float] = time.perf_counter) -> list[float]:
    def timed() -> float:
        start = clock()
        call()
        return clock() - start

    return fill_turn(timed, turn_seconds)


def fill_turn(timed: Callable[[], float], turn_seconds: float) -> list[float]:
    samples: list[float] = []
    while len(samples) < FEWEST_CALLS or (sum(samples) < turn_seconds and len(samples) < MOST_CALLS):
        samples.append(timed())
    return samples


def turns(keys: Iterable[Key], rounds: int, pool_of: Callable[[Key], Hashable]) -> Iterator[tuple[int, Key]]:
    """Each round's number, and whose turn it is.

    Contenders are grouped by the thread pool they use, with a wait between groups: a pool's workers keep
    spinning after a call, and would take a core from whatever is timed next.
    """
    pools: dict[Hashable, list[Key]] = {}
    for key in keys:
        pools.setdefault(pool_of(key), []).append(key)
    for number in range(rounds):
        for members in pools.values():
            if len(pools) > 1:
                wait_for_idle()
            # Whoever goes first finds the cores asleep, so that place passes round.
            first = number * len(members) // rounds
            for key in members[first:] + members[:first]:
                yield number, key


def race(
    calls: Mapping[Key, Call],
    effort: Effort,
    pool_of: Callable[[Key], Hashable] = lambda key: "",
    clock: Callable[[], float] = time.perf_counter,
) -> dict[Key, list[list[float]]]:
    """Each contender's samples in seconds, round by round."""
    samples: dict[Key, list[list[float]]] = {key: [] for key in calls}
    for _, key in turns(calls, effort.rounds, pool_of):
        samples[key].append(take_turn(calls[key], effort.turn_seconds, clock))
    return samples


def best(rounds: list[list[float]]) -> float:
    """Noise only ever adds time, so the least sample is the steadiest estimate."""
    return min(map(min, rounds))


def wait_for_idle(patience_seconds: float = 1.0) -> None:
    deadline = time.perf_counter() + patience_seconds
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return
