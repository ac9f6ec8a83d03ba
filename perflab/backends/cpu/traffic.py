"""Work terms that every CPU kernel has: the call, the threads, and bytes from beyond each cache."""

from collections import Counter

from perflab.core.kernel import Work
from perflab.core.target import Target

# Handing over a job costs about a microsecond, so a thread should get a few microseconds of it.
_VECTOR_OPERATIONS_PER_THREAD = 16_000
_BYTES_PER_OPERATION = 8


def threads_for(vector_operations: float, size_bytes: int, target: Target) -> int:
    operations = vector_operations + size_bytes / _BYTES_PER_OPERATION
    return max(min(target.threads, int(operations / _VECTOR_OPERATIONS_PER_THREAD)), 1)


def traffic(size_bytes: float, threads: int, target: Target) -> dict[str, float]:
    """For a call that is repeated on the same arrays, as a benchmark does."""
    own = size_bytes / threads
    return {
        "calls": 1,
        "hand-offs": float(threads > 1),
        "bytes beyond L1": own * missed_share(own, target.l1_bytes),
        "bytes beyond L2": own * missed_share(own, target.l2_bytes),
        "bytes beyond L3": own * missed_share(size_bytes, target.l3_bytes),
    }


def missed_share(size_bytes: float, cache_bytes: int) -> float:
    """The share that misses: none at half the cache's size, and all at one and a half times it."""
    return min(max(size_bytes / cache_bytes - 0.5, 0.0), 1.0)


def summed(*parts: Work) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total)
