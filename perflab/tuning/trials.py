"""Tries the candidates on one size after another.

A user's operation runs in a worker, which is replaced when a candidate ends it. Ours run here, and a failure raises.
"""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from perflab.core.errors import InputError, WrongAnswerError
from perflab.core.example import REFERENCE
from perflab.core.kernel import Parameter
from perflab.core.kernel import spelled as with_parameters
from perflab.measure import sending
from perflab.measure.sending import SET_UP_SECONDS
from perflab.measure.tiles import Setting, best_setting
from perflab.measure.timing import best, in_rounds
from perflab.measure.worker import Worker, WorkerError
from perflab.tuning.findings import CHEAP_SECONDS, FINAL_ROUNDS, Findings, Trial
from perflab.tuning.rig import Rig, WorkerRig
from perflab.tuning.sizes import Point, spelled
from perflab.tuning.subjects import Definition, Layers, Subject

# A candidate stays for each further round only while it is within this factor of the fastest.
STAYS_WITHIN = 3.0, 2.0, 1.5, 1.3, 1.3, 1.15
# A first call may compile by some means that the worker cannot see.
FIRST_CALL_SECONDS = 8.0
# The parameters of so many of the fastest kernels are searched, each over so many values nearest to its own choice.
SEARCHED_KERNELS, SEARCHED_VALUES = 2, 4


class Pace(NamedTuple):
    """`budget` is the whole tuning's seconds, or None to check and not to time. `timeout` is the least for a call."""

    budget: float | None
    timeout: float


def pickled(subject: Definition) -> bytes:
    functions = [subject.inputs, *(part for v in subject.variants for part in (v.function, v.rejects, v.work))]
    return sending.pickled(subject, functions)


class _Failure(Exception):
    """A candidate's name, and what it did."""


class Runner:
    def __init__(self, subject: Subject, pace: Pace) -> None:
        self.subject, self.pace = subject, pace
        self.rig = Rig(subject)
        self.start = time.monotonic()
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

    def _started(self, subject: Definition) -> Worker:
        if not (self.worker and self.worker.is_alive):
            start, self.has_run = time.monotonic(), set()
            # The fit will need SciPy, which takes about as long to import as the worker does to start.
            meanwhile = "scipy.optimize" if self.pace.budget else ""
            self.worker = sending.worker_for(WorkerRig, subject, partial(pickled, subject), meanwhile)
            self.lost += time.monotonic() - start
        return self.worker

    def _trial(self, point: Point, findings: Findings) -> Trial | None:
        start = time.monotonic()
        if not (prepared := self._ask("inputs", point, "prepare", point)):
            return None
        facts, (baseline, *rivals) = prepared.facts, prepared.contenders
        trial = Trial(point, facts.kind, facts.numbers, prepared.problem, socket.gethostname(), self.rig.device.machine)
        trial.details, trial.baseline = facts.details, baseline
        trial.returns_none = self._ask(REFERENCE, point, "expect")
        rivals = findings.likely_order(point, [name for name in rivals if name not in findings.failures])
        parameters = {name: self._enter(name, trial, findings) for name in (baseline, *rivals)}
        if budget := self.pace.budget:
            self._race(list(trial.rounds), trial)
            if isinstance(self.subject, Layers):
                share = (self.start + budget - start) / max(findings.sizes.count - len(findings.trials), 1)
                self._search_parameters(parameters, trial, findings, start + share)
        loaded = self._ask(REFERENCE, point, "libraries")
        if loaded.keys() - findings.loaded.keys():
            findings.add({"loaded": loaded})
        return trial

    def _enter(self, name: str, trial: Trial, findings: Findings) -> Mapping[str, Parameter]:
        """Check a candidate and take its first sample, unless it cannot run or is hopeless. Gives its parameters."""
        rejected, work, parameters = self._ask(name, trial.point, "consider", name)
        if rejected:
            trial.rejected[name] = rejected
            return {}
        trial.work[name] = work
        trial.parameters[name] = {key: each.value for key, each in parameters.items()}
        budget, fastest = self.pace.budget, min(map(best, trial.rounds.values()), default=math.inf)
        if budget and trial.rounds and (estimate := findings.hopeless(name, trial.point, fastest, budget / 100)):
            trial.estimates[name] = estimate
            return {}
        trial.errors[name], first = self._ask(name, trial.point, "check", name, trial=trial)
        trial.first_seconds[name] = first
        # The call that was checked may have compiled, so the first sample is of another.
        is_enough = not budget or (name == REFERENCE and name in self.has_run and first > budget / 20)
        trial.rounds[name] = [[first] if is_enough else self._ask(name, trial.point, "sample", name, None, trial=trial)]
        if name not in self.has_run:
            self.lost += max(first - best(trial.rounds[name]), 0)
            self.has_run.add(name)
        return parameters

    def _race(self, names: Sequence[str], trial: Trial) -> None:
        """Sample them in alternating rounds. Only near ties need many, and long calls get few."""
        for number, name in in_rounds(names, len(STAYS_WITHIN), lambda name: ""):
            times = sorted(best(trial.rounds[each]) for each in names)
            own, is_long = best(trial.rounds[name]), times[0] * number > (self.pace.budget or 0) / 1000
            has_rival = number < 2 or any(other < STAYS_WITHIN[number] * times[0] for other in times[1:2])
            is_close = own < STAYS_WITHIN[number] * times[0] and has_rival
            if (number == 0 and own < CHEAP_SECONDS) or (is_close and not is_long):
                self._round(name, trial)

    def _round(self, name: str, trial: Trial) -> None:
        seconds = min(max((self.pace.budget or 0) / 50_000, 0.0003), 0.003)
        trial.rounds[name].append(self._ask(name, trial.point, "sample", name, seconds, trial=trial))

    def _search_parameters(
        self, parameters: Mapping[str, Mapping[str, Parameter]], trial: Trial, findings: Findings, deadline: float
    ) -> None:
        """Try other tiles for the fastest kernels. A user's candidates have their settings already, in their names."""

        def seconds_of(kernel: str, settings: list[Setting]) -> list[float]:
            names = [with_parameters(kernel, setting) for setting in settings]
            for name in names:
                if name not in trial.rounds and time.monotonic() < deadline:
                    self._enter(name, trial, findings)
            if (entered := [name for name in names if name in trial.rounds])[1:]:
                self._race(entered, trial)
            return [best(trial.rounds[name]) if name in entered else math.inf for name in names]

        def fastest_first() -> list[str]:
            return sorted(trial.rounds, key=lambda name: best(trial.rounds[name]))

        for kernel in fastest_first()[:SEARCHED_KERNELS]:
            best_setting({key: _nearby(each) for key, each in parameters[kernel].items()}, partial(seconds_of, kernel))
        for _, name in in_rounds({trial.baseline, fastest_first()[0]}, FINAL_ROUNDS, lambda name: ""):
            self._round(name, trial)

    def _ask(self, who: str, point: Point, method: str, *arguments: Any, trial: Trial | None = None) -> Any:
        """`who` is to blame if it fails. Without `inputs` and the reference, nothing can go on."""
        if isinstance(self.subject, Layers):
            return getattr(self.rig, method)(*arguments)
        is_essential = who == REFERENCE or method == "prepare"
        timeout = self.pace.timeout
        if is_essential or who not in self.has_run:
            timeout = max(timeout, SET_UP_SECONDS if is_essential else FIRST_CALL_SECONDS)
        if trial and REFERENCE in trial.rounds:
            # Checking runs the reference again, and a round is several calls.
            timeout += 20 * max(best(trial.rounds[name]) for name in (REFERENCE, who) if name in trial.rounds)
        try:
            return self._started(self.subject).ask(method, *arguments, timeout=timeout)
        except WorkerError as error:
            is_wrong = error.kind == WrongAnswerError.__name__
            message = error.detail if is_wrong else f"{who} on {spelled(point)} {error}"
            if not is_essential:
                raise _Failure(who, message) from None
            failure = (WrongAnswerError if is_wrong else InputError)(f"{self.subject.name}: {message}")
            failure.add_note(error.stack)
            raise failure from None


def _nearby(parameter: Parameter) -> Parameter:
    """With only the other values that are nearest to the kernel's own choice, since each may have to be compiled."""
    others = [value for value in parameter.values if value != parameter.value]
    others.sort(key=lambda value: abs(math.log((value + 1) / (parameter.value + 1))))
    return parameter._replace(values=tuple(others[:SEARCHED_VALUES]))
