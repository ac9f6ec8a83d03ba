"""Finds a kernel's causes in this process, with nothing timed."""

import copy

from perflab.diagnosis.causes import Function
from perflab.diagnosis.counts import Call, remedies_for
from perflab.diagnosis.numba_ir.builds import Build, compiled_for
from perflab.diagnosis.numba_ir.counting import count


def suggested(kernel, *arguments, seconds=2e-3, threads=False):
    """As if the call took `seconds`, and allocated all that the counted one did."""
    counts = count(kernel, arguments)
    allocations = sum(each.runs for each in counts.candidates if each.cause == "allocation")
    return remedies_for(counts, Call(Function.of(kernel), arguments, set(), seconds, allocations, threads))


def with_remedies(kernel, causes, *arguments):
    """The kernel with its proven remedies for these causes, each of which must be found and must compile."""
    found = suggested(kernel, *copy.deepcopy(arguments), threads="one thread" in causes)
    remedies = frozenset(each for each in found if each.cause in causes and each.is_proven)
    assert {each.cause for each in remedies} == set(causes)
    build = Build()
    compiled_for(faster := build.of(kernel, remedies), arguments)
    assert build.failures == []
    return faster
