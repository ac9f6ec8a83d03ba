"""The stages of a diagnosis, in order."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from perflab.backends.cpu.host import host_target, usable_cores
from perflab.diagnosis import plain
from perflab.diagnosis.causes import Cause, Function, Remedies, Work
from perflab.diagnosis.displays import Diagnosis
from perflab.diagnosis.numba_ir.builds import remedied
from perflab.diagnosis.numba_ir.listing import thread_setting
from perflab.diagnosis.rig import Survey
from perflab.diagnosis.roof import Roof
from perflab.diagnosis.search import AS_WRITTEN, search
from perflab.diagnosis.session import Session
from perflab.diagnosis.subject import Subject
from perflab.measure.limits import measure_limits
from perflab.measure.progress import progress_bar
from perflab.measure.timing import best
from perflab.measure.worker import WorkerError
from perflab.runtime.state import get_num_threads

STAGES = 6


def examine(
    function: Callable[..., Any],
    arguments: Sequence[object],
    flops: float | None,
    size_bytes: float | None,
    effort: str,
    timeout: float,
    progress: bool,
) -> Diagnosis:
    named = Function.of(function)
    subject = Subject(named.name, function, arguments, effort, min(thread_setting(), usable_cores()))
    with progress_bar(f"Diagnosing {named.name}", STAGES, progress) as advance:
        with contextlib.closing(Session(subject, timeout)) as session:
            seconds = best(session.sample([AS_WRITTEN])[AS_WRITTEN].rounds)
            advance()
            survey = _or_note(session, "survey", seconds)
            if isinstance(survey, str):
                survey = Survey(Work(0, 0, ""), [], [f"Its work could not be counted, nor its causes found: {survey}"])
            advance()
            for remedy in survey.remedies:
                if remedy.can_be_measured:
                    session.fault(frozenset({remedy}))
            advance()
            outcome = search(survey.remedies, session)
            advance()
            listed = _or_note(session, "loops")
            if isinstance(listed, str):
                survey.notes.append(f"Its loops could not be listed: {listed}")
                listed = [], []
            advance()

        work = _with_own_counts(survey.work, flops, size_bytes)
        threads = {Cause.ONE_THREAD: subject.threads, Cause.TEMPORARIES: get_num_threads()}
        counts = [work.threads]
        for step in outcome.steps:
            counts.append(threads.get(step.remedy.cause, counts[-1]))
        targets = {count: host_target(count) for count in counts}
        roofs = {count: Roof(work, _dtype(arguments), each, measure_limits(each)) for count, each in targets.items()}
        advance()

    loops, functions = listed
    faster = partial(_faster, function, frozenset(step.remedy for step in outcome.steps))
    outcome = outcome._replace(seconds=outcome.seconds or seconds)
    return Diagnosis(
        [named, *functions], survey.remedies, outcome, loops, [roofs[count] for count in counts], survey.notes, faster
    )


def _or_note(session: Session, method: str, *arguments: object) -> Any:
    """The rest of a diagnosis stands without the part that failed."""
    try:
        return session.ask(method, *arguments)
    except WorkerError as error:
        return f"perflab's own build of it {error}".partition("\n")[0]


def _with_own_counts(work: Work, flops: float | None, size_bytes: float | None) -> Work:
    if flops is not None and size_bytes is not None:
        return Work(round(flops), round(size_bytes), "You gave the operations and the bytes.", work.threads)
    if flops is not None:
        return work._replace(operations=round(flops), method=f"You gave the operations. Otherwise: {work.method}")
    if size_bytes is not None:
        return work._replace(bytes=round(size_bytes), method=f"You gave the bytes. Otherwise: {work.method}")
    return work


def _dtype(arguments: Sequence[object]) -> np.dtype:
    """The type whose peak is the limit: that of the data, whatever the function makes of it.

    Beside floats, integers are taken for indices or masks.
    """
    values = [value for each in arguments for value in (each if isinstance(each, tuple) else [each])]
    arrays = [value for value in values if isinstance(value, np.ndarray)]
    floats = [array for array in arrays if array.dtype.kind in "fc"]
    sizes = [array.real.itemsize for array in floats or arrays]
    return np.dtype(np.float32 if min(sizes, default=8) < 8 else np.float64)


def _faster(function: Callable[..., Any], remedies: Remedies) -> Callable[..., Any]:
    if not remedies:
        return function
    compiler = plain.COMPILERS.get(next(iter(remedies)).cause)
    return compiler(function) if compiler else remedied(function, remedies)
