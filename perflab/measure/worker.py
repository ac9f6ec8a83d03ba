"""Runs a user's code in a process of its own, so that a crash or a hang there costs one measurement."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from perflab.measure.serving import serve

# After a call, a library's idle threads would spin for up to 0.2 s, on cores that the next contender needs.
BRIEF_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "20", "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


class WorkerError(Exception):
    """The message says what the code did, as in "raised KeyError: 'a'". `kind` is the name of what it raised."""

    def __init__(self, message: str, kind: str = "", detail: str = "", stack: str = "") -> None:
        super().__init__(message)
        self.kind, self.detail, self.stack = kind, detail, stack


class Worker:
    def __init__(self, process: psutil.Process, requests: IO[bytes], replies: Any) -> None:
        self.process, self._requests, self._replies = process, requests, replies

    @staticmethod
    def started(arguments: Sequence[str], settings: Mapping[str, str], folder: Path | None = None) -> Worker:
        """A new Python. In a process group of its own, it does not get the terminal's interrupt."""
        # Dask sets this for its workers, after which glibc maps every output afresh, page by page.
        environment = {name: value for name, value in os.environ.items() if name != "MALLOC_TRIM_THRESHOLD_"}
        process = psutil.Popen(
            [sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env={**BRIEF_SPINNING, **environment, **settings},
            process_group=0 if os.name == "posix" else None,
        )
        return Worker(process, process.stdin, process.stdout)

    @staticmethod
    def forked(served: object) -> Worker:
        """For what cannot be pickled, such as a ctypes function. CUDA and OpenMP may not survive a fork."""
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        if not (pid := os.fork()):
            try:
                os.setpgid(0, 0)
                os.close(requests)
                os.close(replies)
                serve(served, their_requests, their_replies)
            finally:
                os._exit(0)
        os.close(their_requests)
        os.close(their_replies)
        return Worker(psutil.Process(pid), open(requests, "wb"), open(replies, "rb"))

    @property
    def is_alive(self) -> bool:
        return not self._replies.closed

    def ask(self, method: str, *arguments: Any, timeout: float) -> Any:
        """What the served object's method returns. After `timeout` seconds the process ends."""
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(pickle.dumps((method, arguments, timeout)))
            self._requests.flush()
        if self._replies.peek(1)[:1] != pickle.PROTO:
            raise self._cause_of_death(timeout)
        result, raised = pickle.load(self._replies)
        if raised:
            raise WorkerError(f"raised {raised[0]}: {raised[1]}".removesuffix(": "), *raised)
        return result

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self.process.children(recursive=True), self.process):
                process.kill()
        self.process.wait()
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def _cause_of_death(self, timeout: float) -> WorkerError:
        stack = self._replies.read().decode(errors="replace")
        status = int(self.process.wait() or 0)
        self.close()
        places = re.findall(r'File "(.*)", line (\d+) in (.*)', stack.rpartition("(most recent call first)")[2])
        where = "".join(f", in {name} at line {line} of {Path(file).name}" for file, line, name in places[:1])
        if stack.startswith("Timeout"):
            return WorkerError(f"timed out: it hung or took over {timeout:.3g} s{where}", "hang", stack=stack)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return WorkerError(f"crashed its process ({cause}){where}", "crash", stack=stack)
