"""The plan for a call of a user's operation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from perflab.backends.cpu.pool import current_target
from perflab.core.kernel import Kernel
from perflab.dispatch.choice import describe, outside, prices
from perflab.dispatch.plan import Candidate, Plan, make_plan
from perflab.runtime.planner import check_device
from perflab.tuning.problem import UserProblem
from perflab.tuning.store import Tuned


def plan_of(
    problem: UserProblem, kernels: Sequence[Kernel], code: Mapping[str, str], tuned: Tuned | None,
    named: str | None, device: str | None,
) -> Plan:  # fmt: skip
    """`code` has each kernel's digest as it is now. With no prices the reference, which is first, is chosen."""
    check_device(device)
    kind, numbers = describe(problem.arguments)
    target, model = current_target(), tuned and tuned.models.get(kind)
    current = [name for name in code if tuned and tuned.code.get(name) == code[name]]
    refusals, work = {}, {}
    for kernel in kernels:
        if tuned and kernel.name in current and kernel.name in tuned.failures:
            refusals[kernel.name] = f"failed in tuning: {tuned.failures[kernel.name]}"
        elif device not in (None, kernel.device):
            refusals[kernel.name] = f"it does not run on device {device!r}"
        elif named == kernel.name or (model and kernel.name in current):
            # Others are not asked: their `rejects` has not been tried on such arguments, and they will not run.
            if reason := kernel.rejects(problem, target):
                refusals[kernel.name] = reason
            elif model and kernel.name in current:
                work[kernel.name] = kernel.work(problem, target)
    priced = prices(model, numbers, work) if model else {}

    def candidate(kernel: Kernel) -> Candidate:
        subject, refusal = (kernel, problem, target), refusals.get(kernel.name)
        if terms := priced.get(kernel.name):
            return Candidate(
                kernel.name, kernel.summary, sum(terms.values()), terms, None, kernel.device, True, subject
            )
        why = "not tuned on such arguments" if kernel.name in current else "not tuned as it now stands"
        return Candidate(kernel.name, why, math.inf, {}, refusal, kernel.device, True, subject)

    rates = f"a tuning on {tuned.measured_on}" if tuned else "nothing: it has not been tuned as it now stands"
    plan = make_plan(problem, list(map(candidate, kernels)), named, target.threads, rates)
    lapsed = [name for name in code if name not in current]
    return replace(plan, notes=tuple(_notes(problem, tuned, lapsed))) if tuned else plan


def _notes(problem: UserProblem, tuned: Tuned, lapsed: Sequence[str]) -> Iterator[str]:
    kind, numbers = describe(problem.arguments)
    heading = f"This call of {problem.name} is outside its tuned range"
    if kind not in tuned.models:
        yield f"{heading}, so the reference runs: it has {kind}, and the tuning had {'; or '.join(tuned.models)}."
    elif beyond := outside(tuned.models[kind], numbers):
        yield f"{heading}: {'; '.join(dict.fromkeys(beyond))}."
    if lapsed:
        yield f"Edited or added since {problem.name} was tuned, and not chosen until it is again: {', '.join(lapsed)}."
