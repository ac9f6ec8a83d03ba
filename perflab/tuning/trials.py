"""Tries the candidates on one size after another, in a worker that is replaced when one of them ends it."""

from __future__ import annotations

import contextlib
import importlib
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

import cloudpickle

from perflab.backends.cpu.host import host_target
from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.files import PACKAGE
from perflab.core.identity import is_library
from perflab.measure.records import describe_machine
from perflab.measure.timing import best, in_rounds
from perflab.measure.worker import Worker, WorkerError
from perflab.runtime.state import get_num_threads
from perflab.tuning.findings import CHEAP_SECONDS, Findings, Trial
from perflab.tuning.problem import REFERENCE
from perflab.tuning.rig import Rig, Subject
from perflab.tuning.sizes import Point, spelled

# A candidate stays for each further round only while it is within this factor of the fastest.
STAYS_WITHIN = 3.0, 2.0, 1.5, 1.3, 1.3, 1.15
# What starting the worker, making arguments or the reference may take.
SET_UP_SECONDS = 120.0
# A first call may compile by some means that the worker cannot see.
FIRST_CALL_SECONDS = 8.0


class Pace(NamedTuple):
    """`budget` is the whole tuning's seconds, or None to check and not to time. `timeout` is the least for a call."""

    budget: float | None
    timeout: float


def pickled(subject: Subject) -> bytes:
    """The user's functions travel as they are loaded: their files may have changed, or may tune when imported."""
    functions = [subject.inputs, *(part for v in subject.variants for part in (v.function, v.rejects, v.work))]
    homes = {sys.modules.get(getattr(function, "__module__", None) or "") for function in functions}
    by_value = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as cleanup:
        for home in filter(None, homes):
            is_users = not is_library(getattr(home, "__file__", None)) and home.__name__.partition(".")[0] != "perflab"
            if is_users and home.__name__ not in by_value:
                cloudpickle.register_pickle_by_value(home)
                cleanup.callback(cloudpickle.unregister_pickle_by_value, home)
        return cloudpickle.dumps(subject)


def _environment() -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "PERFLAB_NUM_THREADS": str(get_num_threads())}


class _Failure(Exception):
    """A candidate's name, and what it did."""


class Runner:
    def __init__(self, subject: Subject, pace: Pace) -> None:
        self.subject, self.pace = subject, pace
        self.worker: Worker | None = None
        self.has_run: set[str] = set()
        # Seconds that went on starting, compiling and hanging.
        self.lost = 0.0

    def close(self) -> None:
        if self.worker and self.worker.is_alive:
            self.worker.close()

    def run(self, point: Point, findings: Findings) -> None:
        """Adds a trial to the findings, after any failures. A failure may have spoilt the rest, so they start again."""
        while True:
            start, lost = time.monotonic(), self.lost
            try:
                trial = self._trial(point, findings)
            except _Failure as failure:
                findings.add({"failures": dict([failure.args])})
                self.lost = lost + time.monotonic() - start
                continue
            if trial:
                trial.seconds = time.monotonic() - start - (self.lost - lost)
            findings.add({"trial": asdict(trial)} if trial else {"absent": [spelled(point)]})
            return

    def _started(self) -> Worker:
        if not (self.worker and self.worker.is_alive):
            start, self.has_run = time.monotonic(), set()
            try:
                content = pickled(self.subject)
                self.worker = Worker.started(["-c", f"from {Rig.__module__} import main; main()"], _environment())
                if self.pace.budget:
                    # The fit will need it, and it takes about as long to import as the worker does to start.
                    importlib.import_module("scipy.optimize")
                torch_threads = sys.modules["torch"].get_num_threads() if "torch" in sys.modules else None
                self.worker.ask("load", sys.path, content, torch_threads, patience=SET_UP_SECONDS)
            except Exception as error:
                self.close()
                if not hasattr(os, "fork"):
                    raise InputError(f"{self.subject.name} cannot be sent to a worker process: {error}") from error
                self.worker = Worker.forked(Rig(self.subject))
                self.worker.ask("load", sys.path, None, None, patience=SET_UP_SECONDS)
            self.lost += time.monotonic() - start
        return self.worker

    def _trial(self, point: Point, findings: Findings) -> Trial | None:
        if not (described := self._ask("inputs", point, "prepare", point)):
            return None
        kind, numbers, details, problem = described
        machine = describe_machine(host_target())
        trial = Trial(point, kind, numbers, problem, socket.gethostname(), machine, details=details)
        rivals = [variant.name for variant in self.subject.variants[1:] if variant.name not in findings.failures]
        fastest, budget = float("inf"), self.pace.budget
        for name in (REFERENCE, *findings.likely_order(point, rivals)):
            rejected, work = self._ask(name, point, "consider", name)
            if rejected:
                trial.rejected[name] = rejected
                continue
            trial.work[name] = work
            if budget and name != REFERENCE and (estimate := findings.hopeless(name, point, fastest, budget / 100)):
                trial.estimates[name] = estimate
                continue
            self._first_calls(name, trial)
            fastest = min(fastest, best(trial.rounds[name]))
        for name in self._contenders(trial) if budget else ():
            seconds = min(max((budget or 0) / 50_000, 0.0003), 0.003)
            trial.rounds[name].append(self._ask(name, point, "sample", name, seconds, trial=trial))
        loaded = self._ask(REFERENCE, point, "libraries")
        if loaded.keys() - findings.loaded.keys():
            findings.add({"loaded": loaded})
        return trial

    def _first_calls(self, name: str, trial: Trial) -> None:
        """The call that is checked may compile, so the first sample is of a second one."""
        first, trial.errors[name] = self._ask(name, trial.point, "check", name, trial=trial)
        trial.first_seconds[name] = first
        budget = self.pace.budget
        is_enough = not budget or (name == REFERENCE and name in self.has_run and first > budget / 20)
        trial.rounds[name] = [[first] if is_enough else self._ask(name, trial.point, "sample", name, None, trial=trial)]
        self.lost += max(first - best(trial.rounds[name]), 0) * (name not in self.has_run)
        self.has_run.add(name)

    def _contenders(self, trial: Trial) -> Iterator[str]:
        """In the order of their rounds. Only near ties need many, and long calls get few."""
        for number, name in in_rounds(trial.rounds, len(STAYS_WITHIN), lambda name: ""):
            times = sorted(map(best, trial.rounds.values()))
            own, is_long = best(trial.rounds[name]), times[0] * number > (self.pace.budget or 0) / 1000
            has_rival = number < 2 or any(other < STAYS_WITHIN[number] * times[0] for other in times[1:2])
            is_close = own < STAYS_WITHIN[number] * times[0] and has_rival
            if (number == 0 and own < CHEAP_SECONDS) or (is_close and not is_long):
                yield name

    def _ask(self, who: str, point: Point, method: str, *arguments: Any, trial: Trial | None = None) -> Any:
        """`who` is to blame if it fails. Without `inputs` and the reference, nothing can go on."""
        is_essential = who == REFERENCE or method == "prepare"
        patience = max(self.pace.timeout, FIRST_CALL_SECONDS * (who not in self.has_run), SET_UP_SECONDS * is_essential)
        if trial and REFERENCE in trial.rounds:
            # Checking runs the reference again, and a round is several calls.
            patience += 20 * max(best(trial.rounds[name]) for name in (REFERENCE, who) if name in trial.rounds)
        try:
            return self._started().ask(method, *arguments, patience=patience)
        except WorkerError as error:
            is_wrong = error.kind == WrongAnswerError.__name__
            message = error.detail if is_wrong else f"{who} on {spelled(point)} {error}"
            if not is_essential:
                raise _Failure(who, message) from None
            failure = (WrongAnswerError if is_wrong else InputError)(f"{self.subject.name}: {message}")
            failure.add_note(error.stack)
            raise failure from None
