"""The plan for a call of a user's operation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from perflab.backends.cpu.pool import current_target
from perflab.core.kernel import Kernel
from perflab.dispatch.choice import describe, outside, prices
from perflab.dispatch.plan import Candidate, Plan, make_plan
from perflab.runtime.planner import check_device
from perflab.tuning.coverage import checked_on, details, unchecked
from perflab.tuning.problem import REFERENCE, UserProblem
from perflab.tuning.store import Tuned


def plan_of(
    problem: UserProblem,
    kernels: Sequence[Kernel],
    tuned: Tuned | None,
    lapsed: Mapping[str, str],
    named: str | None,
    device: str | None,
) -> Plan:
    """`lapsed` says why the tuning no longer holds for some kernels.

    Only one that was checked on such a call is priced. With no prices the reference, which is first, is chosen.
    """
    check_device(device)
    kind, numbers = describe(problem.arguments)
    facts, target = numbers | details(problem.arguments), current_target()
    beyond = tuned and tuned.checked and _beyond(tuned, kind, numbers, facts)
    checked = checked_on(tuned.checked[kind], facts) if tuned and tuned.checked and not beyond else []
    refusals, work = {}, {}
    for kernel in kernels:
        is_trusted = kernel.name in checked and kernel.name not in lapsed
        if tuned and kernel.name in tuned.failures and kernel.name not in lapsed:
            refusals[kernel.name] = f"failed in tuning: {tuned.failures[kernel.name]}"
        elif device not in (None, kernel.device):
            refusals[kernel.name] = f"it does not run on device {device!r}"
        elif named == kernel.name or is_trusted:
            # Others are not asked: their `rejects` has not been tried on such arguments, and they will not run.
            if reason := kernel.rejects(problem, target):
                refusals[kernel.name] = reason
            elif is_trusted:
                work[kernel.name] = kernel.work(problem, target)
    priced = prices(tuned.models[kind], numbers, work) if tuned and work else {}

    notes = []
    if beyond:
        notes.append(f"This call of {problem.name} is outside what was checked, so the reference runs: {beyond}.")
    if tuned and tuned.checked:
        notes += lapse_notes(problem.name, lapsed)
    if named is None and not priced and REFERENCE in refusals:
        del refusals[REFERENCE]
        notes.append(f"No candidate of {problem.name} was checked on such a call on {device!r}, so the reference runs.")

    def candidate(kernel: Kernel) -> Candidate:
        subject, refusal = (kernel, problem, target), refusals.get(kernel.name)
        if terms := priced.get(kernel.name):
            return Candidate(
                kernel.name, kernel.summary, sum(terms.values()), terms, None, kernel.device, True, subject
            )
        why = "not checked on such a call" if tuned and kernel.name not in lapsed else "not tuned as it now stands"
        return Candidate(kernel.name, why, math.inf, {}, refusal, kernel.device, True, subject)

    rates = f"a tuning on {tuned.measured_on}" if tuned else "nothing: it has not been tuned as it now stands"
    plan = make_plan(problem, list(map(candidate, kernels)), named, target.threads, rates)
    return replace(plan, notes=tuple(notes))


def lapse_notes(operation: str, lapsed: Mapping[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(lapsed.values()):
        names = ", ".join(name for name in lapsed if lapsed[name] == reason)
        yield f"{reason} since {operation} was tuned, and not chosen until it is again: {names}."


def _beyond(tuned: Tuned, kind: str, numbers: Mapping[str, float], facts: Mapping[str, Any]) -> str:
    """What the call has that no trial had. The reference ran in every trial, and its region is the first."""
    if kind not in tuned.models:
        return f"it has {kind}, and the tuning had {'; or '.join(tuned.models)}"
    return "; ".join(dict.fromkeys(outside(tuned.models[kind], numbers) or unchecked(tuned.checked[kind][0], facts)))
