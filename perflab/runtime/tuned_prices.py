"""What an operation's tuning says of one problem: which kernels were checked on its like, and what they take."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

from perflab.backends.cuda.work import HOST_TERMS
from perflab.core.errors import TuningWarning
from perflab.core.kernel import plain_name
from perflab.core.operation import Operation
from perflab.core.problem import Problem
from perflab.core.target import Gpu, Target
from perflab.dispatch.choice import prices
from perflab.dispatch.plan import Candidate
from perflab.dispatch.tunings import Tuned, lapse_notes
from perflab.runtime.state import State, stored_tuning


class TunedPrices:
    """`tuned` is the tuning that decides this problem, if one does, and `notes` say what it lacks."""

    def __init__(
        self, operation: Operation, listed: Sequence[Candidate], problem: Problem, target: Target | Gpu
    ) -> None:
        self._operation = operation
        self._checked: list[str] = []
        self._lapsed: dict[str, str] = {}
        self.notes: list[str] = []
        self.tuned: Tuned | None = None
        if not (tuned := stored_tuning(operation)):
            return
        self._facts = problem.facts(target)
        beyond = tuned.beyond(self._facts)
        checked = [] if beyond else tuned.checked_on(self._facts)
        # The rates serve if nothing that was timed can run, as when it was registered in another process.
        eligible = {candidate.name for candidate in listed if not candidate.rejected}
        if operation.has_rates and eligible.isdisjoint(checked):
            return
        kernels = [candidate.subject[0] for candidate in listed if candidate.subject]
        self._lapsed = tuned.lapsed(kernels, operation.libraries())
        if operation.has_rates and self._lapsed:
            # The kernel that changed may have been the fastest, so the others' times are no basis for a choice.
            self._set_aside()
            return
        self.tuned = tuned
        self._checked = [name for name in checked if name not in self._lapsed]
        # A tuning that records no checks gave its one warning when it was read.
        if tuned.checked:
            outside = f"This call of {operation.name} is outside what was checked, so the reference runs: {beyond}."
            self.notes = [*([outside] if beyond else []), *lapse_notes(operation.name, self._lapsed)]

    def best_settings(self) -> list[str]:
        """The fastest setting of each kernel's parameters, under a name such as "direct[mr=4]"."""
        priced = self._prices({name: {} for name in self._checked})
        seconds = {name: sum(terms.values()) for name, terms in priced.items()}
        slowest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
        return list({plain_name(name): name for name in slowest_first}.values())

    def applied(self, candidates: Sequence[Candidate], named: str | None) -> list[Candidate]:
        """Only a candidate that was checked on such a problem has a price."""
        failures = self.tuned.failures if self.tuned else {}
        refusals, work = {}, {}
        for candidate in candidates:
            name = candidate.name
            if name in failures and name not in self._lapsed:
                refusals[name] = f"failed in tuning: {failures[name]}"
            elif candidate.subject and not candidate.rejected and name in (named, *self._checked):
                # Others are not asked: their `rejects` has not been tried on such arguments, and they will not run.
                kernel, problem, target = candidate.subject
                if reason := kernel.rejects(problem, target):
                    refusals[name] = reason
                elif name in self._checked:
                    work[name] = {} if self._operation.has_rates else kernel.work(problem, target)
        priced = self._prices(work)
        return [self._repriced(each, priced.get(each.name), refusals.get(each.name)) for each in candidates]

    def _prices(self, work: Mapping[str, Mapping[str, float]]) -> dict[str, dict[str, float]]:
        return prices(self.tuned.models[self._facts.kind], self._facts.numbers, work) if self.tuned and work else {}

    def _repriced(self, candidate: Candidate, terms: Mapping[str, float] | None, refusal: str | None) -> Candidate:
        if not terms:
            is_tuned = self.tuned and candidate.name not in self._lapsed
            why = "not checked on such a call" if is_tuned else "not tuned as it now stands"
            return replace(candidate, summary=why, seconds=math.inf, terms={}, rejected=refusal or candidate.rejected)
        if self._operation.has_rates:
            terms = {"as measured": sum(terms.values()), **_host_terms(candidate)}
        return replace(candidate, seconds=sum(terms.values()), terms=terms)

    def _set_aside(self) -> None:
        note = (
            f"These kernels were edited or added since {self._operation.name} was tuned, so the rates choose until it "
            f"is tuned again: {', '.join(self._lapsed)}."
        )
        self.notes.append(note)
        if note not in State.warned:
            State.warned.add(note)
            warnings.warn(note, TuningWarning, stacklevel=2)


def _host_terms(candidate: Candidate) -> dict[str, float]:
    """A GPU's clock does not see the host's call or its copies, so the rates still price those."""
    if candidate.device != "cuda" or not candidate.subject:
        return {}
    kernel, problem, gpu = candidate.subject
    on_gpu = kernel.work(problem, gpu).keys() - HOST_TERMS
    return {term: cost for term, cost in candidate.terms.items() if term not in on_gpu}
