"""Sends a user's functions to a worker, as they are loaded here, and takes them in there."""

import contextlib
import importlib
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import cloudpickle
from numba.core import event

from perflab.core.errors import InputError
from perflab.core.files import PACKAGE
from perflab.core.identity import is_library
from perflab.measure.serving import Watchdog
from perflab.measure.worker import Worker
from perflab.runtime.state import get_num_threads

# What starting the worker, making arguments or a reference may take.
SET_UP_SECONDS = 120.0
COMPILE_SECONDS = 600.0


class Pickler(cloudpickle.Pickler):
    """Keeps the name of each function's file, which messages give and which cloudpickle leaves out."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def pickled(subject: object, functions: Iterable[object], pickler: type[Pickler] = Pickler) -> bytes:
    """The `functions` travel whole: their files may have changed, or may start a worker when imported."""
    homes = {sys.modules.get(getattr(function, "__module__", None) or "") for function in functions}
    by_value, file = cloudpickle.list_registry_pickle_by_value(), io.BytesIO()
    with contextlib.ExitStack() as cleanup:
        for home in filter(None, homes):
            is_users = not is_library(getattr(home, "__file__", None)) and home.__name__.partition(".")[0] != "perflab"
            if is_users and home.__name__ not in by_value:
                cloudpickle.register_pickle_by_value(home)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, home)
        pickler(file).dump(subject)
    return file.getvalue()


class Receiver:
    """The object that a worker serves. A forked one has inherited its subject, and any other is sent it."""

    def __init__(self, inherited: Any = None) -> None:
        self._inherited = inherited

    def load(self, path: list[str], content: bytes | None, torch_threads: int | None) -> None:
        listener: Any = _NoHang()
        event.register("numba:compile", listener)
        sys.meta_path.insert(0, listener)
        sys.path[:] = path
        importlib.invalidate_caches()
        self.take(self._inherited or pickle.loads(content or b""))
        if torch_threads and "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(torch_threads)

    def take(self, subject: Any) -> None:
        raise NotImplementedError


def worker_for(receiver: type[Receiver], subject: Any, content: Callable[[], bytes], meanwhile: str = "") -> Worker:
    """A worker that has taken the `subject`, whose pickle is the `content`. `meanwhile` names a module to import."""
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "PERFLAB_NUM_THREADS": str(get_num_threads())}
    torch_threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
    try:
        sent = content()
        worker = Worker.started(["-c", f"from {receiver.__module__} import main; main()"], settings)
        with _closed_on_error(worker):
            if meanwhile:
                importlib.import_module(meanwhile)
            worker.ask("load", sys.path, sent, torch_threads, timeout=SET_UP_SECONDS)
    except Exception as error:
        if not hasattr(os, "fork"):
            raise InputError(f"{subject.name} cannot be sent to a worker process: {error}") from error
        worker = Worker.forked(receiver(subject))
        with _closed_on_error(worker):
            worker.ask("load", sys.path, None, None, timeout=SET_UP_SECONDS)
    return worker


@contextlib.contextmanager
def _closed_on_error(worker: Worker) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if worker.is_alive:
            worker.close()
        raise


class _NoHang(event.Listener):
    """Neither a compile by Numba nor a long import is a hang."""

    depth = 0

    def on_start(self, _: object) -> None:
        self.depth += 1
        Watchdog.restart(COMPILE_SECONDS)

    def on_end(self, _: object) -> None:
        self.depth -= 1
        self.find_spec()

    def find_spec(self, *_: object) -> None:
        if not self.depth:
            Watchdog.restart()
