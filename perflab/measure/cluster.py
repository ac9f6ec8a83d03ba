"""Shares timing jobs among a Dask cluster's hosts: one job on a host at a time, whatever its workers."""

import contextlib
import ctypes
import os
import platform
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from perflab.core.errors import InputError

MAX_ATTEMPTS = 3
TIMEOUT_SECONDS = 60.0
POLL_SECONDS = 0.1
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class _Running(NamedTuple):
    part: Any
    worker: str
    future: Any


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: install perflab's extra named cluster") from None
    return Client(address)


def on_cluster(client: Any, parts: Iterable[Any], job: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """The result of `job(part, *arguments)` for each part, such as a layer, as each ends. Each part has a `name`.

    The next part is drawn only when a host is free for it. A dead worker's part is run again.
    """
    fresh, waiting, attempts, has_more = iter(parts), deque[Any](), Counter[str](), True
    running: dict[str, _Running] = {}
    hosts: dict[str, str] = {}
    last_busy = time.monotonic()
    try:
        while has_more or waiting or running:
            alive = set(client.nthreads())
            if strangers := alive - set(hosts):
                answers = client.run(socket.gethostname, workers=list(strangers), on_error="ignore")
                hosts |= {worker: name for worker, name in answers.items() if isinstance(name, str)}
            for host, (part, worker, future) in list(running.items()):
                if worker not in alive:
                    running.pop(host).future.cancel()
                    if attempts[part.name] == MAX_ATTEMPTS:
                        raise ChildProcessError(f"{MAX_ATTEMPTS} workers died while timing {part.name!r}")
                    waiting.appendleft(part)
                elif future.done():
                    result = _result(future)
                    del running[host]
                    if result is None:
                        waiting.appendleft(part)
                    else:
                        del attempts[part.name]
                        yield result
            for worker in sorted(alive & set(hosts)):
                if has_more and not waiting and hosts[worker] not in running:
                    waiting.extend(islice(fresh, 1))
                    has_more = bool(waiting)
                if waiting and hosts[worker] not in running:
                    part = waiting.popleft()
                    attempts[part.name] += 1
                    future = client.submit(partial(job, part, *arguments), workers=[worker], pure=False)
                    running[hosts[worker]] = _Running(part, worker, future)
            if running:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > TIMEOUT_SECONDS:
                raise TimeoutError(f"the cluster has had no worker for {TIMEOUT_SECONDS:.0f} s")
            time.sleep(POLL_SECONDS)
    finally:
        for each in running.values():
            each.future.cancel()


@contextlib.contextmanager
def usual_malloc() -> Iterator[None]:
    """Dask sets MALLOC_TRIM_THRESHOLD_ for its workers, after which glibc maps every output afresh, page by page.

    For a while, this sets the thresholds at which glibc would have arrived by itself.
    """
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not (trim.isdecimal() and platform.libc_ver()[0] == "glibc"):
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 32 << 20), mallopt(M_TRIM_THRESHOLD, 64 << 20)
    try:
        yield
    finally:
        mallopt(M_MMAP_THRESHOLD, 128 << 10), mallopt(M_TRIM_THRESHOLD, int(trim))


def _result(future: Any) -> Any:
    """None if the worker died between finishing and handing the result over."""
    try:
        return future.result(timeout=TIMEOUT_SECONDS)
    except TimeoutError:
        future.cancel()
        return None
