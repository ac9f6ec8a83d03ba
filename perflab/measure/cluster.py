"""Shares timing jobs among a Dask cluster's hosts: one job on a host at a time, whatever its workers."""

import contextlib
import ctypes
import os
import platform
import socket
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from perflab.core.errors import InputError
from perflab.workloads.workload import Layer

MAX_ATTEMPTS = 3
PATIENCE_SECONDS = 60.0
POLL_SECONDS = 0.1
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


class _Running(NamedTuple):
    layer: Layer
    worker: str
    future: Any


def connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: install perflab's extra named cluster") from None
    return Client(address)


def on_cluster(client: Any, layers: Sequence[Layer], job: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """The result of `job(layer, *arguments)` for each layer, as each ends. A dead worker's layer is run again."""
    waiting, attempts = deque(layers), Counter[str]()
    running: dict[str, _Running] = {}
    hosts: dict[str, str] = {}
    last_busy = time.monotonic()
    try:
        while waiting or running:
            alive = set(client.nthreads())
            if strangers := alive - set(hosts):
                answers = client.run(socket.gethostname, workers=list(strangers), on_error="ignore")
                hosts |= {worker: name for worker, name in answers.items() if isinstance(name, str)}
            for host, (layer, worker, future) in list(running.items()):
                if worker not in alive:
                    running.pop(host).future.cancel()
                    if attempts[layer.name] == MAX_ATTEMPTS:
                        raise ChildProcessError(f"{MAX_ATTEMPTS} workers died while timing {layer.name!r}")
                    waiting.appendleft(layer)
                elif future.done():
                    result = _result(future)
                    del running[host]
                    if result is None:
                        waiting.appendleft(layer)
                    else:
                        yield result
            for worker in sorted(alive & set(hosts)):
                if waiting and hosts[worker] not in running:
                    layer = waiting.popleft()
                    attempts[layer.name] += 1
                    future = client.submit(job, layer, *arguments, workers=[worker], pure=False)
                    running[hosts[worker]] = _Running(layer, worker, future)
            if running:
                last_busy = time.monotonic()
            elif waiting and time.monotonic() - last_busy > PATIENCE_SECONDS:
                raise TimeoutError(f"the cluster has had no worker for {PATIENCE_SECONDS:.0f} s")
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
        return future.result(timeout=PATIENCE_SECONDS)
    except TimeoutError:
        future.cancel()
        return None
