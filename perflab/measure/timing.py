"""The one timing loop. The machine's speed drifts, so contenders alternate, in many short rounds."""

import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

Call = Callable[[], Any]
# Makes a call once, and gives its seconds.
Timer = Callable[[Call], float]
Key = TypeVar("Key", bound=Hashable)
# Windows adds to a process's CPU time only this often.
PROCESS_TICK_SECONDS = 1 / 64 if sys.platform == "win32" else 0.0


class Effort(NamedTuple):
    """In each round a contender is sampled for `seconds`, within the limits below.

    The last cache takes several passes to fill with arrays that are nearly its size, which a short round denies it.
    """

    rounds: int
    seconds: float


EFFORTS = {"quick": Effort(3, 0.0005), "standard": Effort(12, 0.006), "thorough": Effort(24, 0.008)}
# The first sample of a round finds the caches holding the last contender's data, and the workers asleep.
MIN_SAMPLES, MAX_SAMPLES = 2, 20
MAX_BATCH_BYTES = 128 << 20


def wall_seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_samples(call: Call, seconds: float, timer: Timer = wall_seconds) -> list[float]:
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or (sum(samples) < seconds and len(samples) < MAX_SAMPLES):
        samples.append(timer(call))
    return samples


def in_rounds(keys: Iterable[Key], rounds: int, pool_of: Callable[[Key], Hashable]) -> Iterator[tuple[int, Key]]:
    """Each round's number, and who is to be sampled.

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


def time_calls(
    calls: Mapping[Key, Call],
    effort: Effort,
    timer: Timer = wall_seconds,
    pool_of: Callable[[Key], Hashable] = lambda key: "",
) -> dict[Key, list[list[float]]]:
    """Each contender's samples in seconds, round by round."""
    samples: dict[Key, list[list[float]]] = {key: [] for key in calls}
    for _, key in in_rounds(calls, effort.rounds, pool_of):
        samples[key].append(take_samples(calls[key], effort.seconds, timer))
    return samples


def in_batches(items: Iterable[Key], most: int, size_bytes: Callable[[Key], int]) -> Iterator[list[Key]]:
    """Problems are timed together, so that each one's rounds spread over more time than a slow spell lasts."""
    batch: list[Key] = []
    for item in items:
        if batch and (len(batch) == most or sum(map(size_bytes, (*batch, item))) > MAX_BATCH_BYTES):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def best(rounds: list[list[float]]) -> float:
    """Noise only ever adds time, so the least sample is the steadiest estimate."""
    return min(map(min, rounds))


def wait_for_idle(timeout: float = 1.0) -> None:
    deadline = time.perf_counter() + timeout
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(max(0.005, 2 * PROCESS_TICK_SECONDS))
        if time.process_time() - used < 0.001:
            return
