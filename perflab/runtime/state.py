"""This process's dispatch state: the thread count, the calibration, the tunings, and the one cache of what follows."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

from perflab.backends.cpu import pool, records
from perflab.backends.cuda import device
from perflab.core.kernel import Kernel
from perflab.core.operation import OPERATIONS, Operation
from perflab.dispatch.rates import Calibration, stored_calibration
from perflab.dispatch.tunings import Tuned, tuning_path

# A kind of call takes about four entries, and a sweep over a few networks' kernels has over a thousand kinds.
MAX_CACHED = 16_384
T = TypeVar("T")


class Cache(dict[Hashable, Any]):
    """Plans, executables and repeated calls. When it is full the older half goes."""

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= MAX_CACHED:
            for old in list(self)[: MAX_CACHED // 2]:
                self.pop(old, None)
        self[key] = value
        return value

    def found(self, key: Hashable, make: Callable[[], T]) -> T:
        return self.get(key) or self.keep(key, make())


class State:
    cache = Cache()
    calibration: Calibration | None = None
    loaded = False
    # Each operation's tuning, after the basis that it was looked up under.
    tunings: ClassVar[WeakKeyDictionary[Operation, tuple[str, Tuned | None]]] = WeakKeyDictionary()
    warned: ClassVar[set[str]] = set()


def forget_plans() -> None:
    """A new cache, not an emptied one: a call in progress on another thread then cannot leave a stale plan in it."""
    State.cache = Cache()


records.ON_NEW_CODE.append(forget_plans)
device.ON_START.append(forget_plans)


def set_num_threads(n: int) -> None:
    """Limit the threads of every later call.

    Args:
        n: The most threads that a call may use, the calling thread among them.

    Example:
        >>> before = perflab.get_num_threads()
        >>> perflab.set_num_threads(1)
        >>> perflab.set_num_threads(before)
    """
    pool.POOL.resize(pool.checked_thread_count(n, "n"))
    forget_plans()


def get_num_threads() -> int:
    """The most threads that a call uses: at first `PERFLAB_NUM_THREADS`, `OMP_NUM_THREADS` or the usable cores.

    Example:
        >>> perflab.get_num_threads() >= 1
        True
    """
    return pool.thread_count()


@contextlib.contextmanager
def thread_count(threads: int | None) -> Iterator[None]:
    """Use so many threads for a while. None leaves the count alone."""
    before = get_num_threads()
    set_num_threads(before if threads is None else threads)
    try:
        yield
    finally:
        set_num_threads(before)


def all_kernels() -> list[Kernel]:
    """Each once, though several operations may share it."""
    return list({(k.name, k.device): k for operation in OPERATIONS.values() for k in operation.kernels}.values())


def own_calibration() -> Calibration | None:
    """Less the rates of kernels that have changed since."""
    if not State.loaded:
        State.loaded = True
        State.calibration = stored_calibration(all_kernels())
    own = State.calibration
    return own and State.cache.found("calibration", lambda: own.without(own.lapsed(all_kernels())))


def stored_tuning(operation: Operation) -> Tuned | None:
    basis, tuned = State.tunings.get(operation, ("", None))
    if basis != operation.basis:
        tuned = Tuned.read(tuning_path(operation))
        State.tunings[operation] = operation.basis, tuned
    return tuned


def use_tuning(operation: Operation, basis: str, tuned: Tuned) -> None:
    State.tunings[operation] = basis, tuned
    forget_plans()


def use_calibration(calibration: Calibration | None) -> None:
    State.calibration, State.loaded = calibration, True
    forget_plans()
