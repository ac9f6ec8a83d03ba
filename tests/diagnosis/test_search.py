"""Which gains are claimed, on made-up times."""

import numpy as np
import pytest

from perflab.backends.cpu.host import host_target
from perflab.diagnosis.causes import Advice, Cause, Function, Place, Remedy, Site, Work
from perflab.diagnosis.displays import Diagnosis
from perflab.diagnosis.roof import Roof
from perflab.diagnosis.search import Sampled, search
from perflab.measure.limits import Limits

FUNCTION = Function("f<b>", Place("<none>", 1))
A, B, C, THREADS = (
    Remedy(cause, FUNCTION, (Site(Place("<none>", line), Advice("Why <b>.", "How.")),))
    for line, cause in enumerate((Cause.REDUCTION, Cause.DIVISION, Cause.FLOAT64, Cause.ONE_THREAD), 2)
)


class Bench:
    def __init__(self, seconds, noise=0.01, wrong=(), digest=hash):
        self.seconds, self.noise, self.wrong, self.digest = seconds, noise, wrong, digest
        self.rng = np.random.default_rng(0)

    def fault(self, remedies):
        return "its answer differs" if remedies & set(self.wrong) else ""

    def sample(self, builds):
        def rounds(build):
            return [[self.seconds(build) * np.exp(self.rng.normal(0, self.noise))] for _ in range(12)]

        return {build: Sampled(rounds(build), self.digest(build)) for build in builds if not self.fault(build)}


def gains(outcome):
    return {remedy: pytest.approx(gain.speedup.estimate, rel=0.05) for remedy, gain in outcome.gains.items()}


def kept(outcome):
    return {step.remedy for step in outcome.steps}


def test_two_remedies_that_gain_only_together_are_both_found():
    outcome = search([A, B, C], Bench(lambda build: 0.1 if {A, B} <= build else 1.5 if B in build else 1))
    assert gains(outcome) == {A: 10, B: 10} and kept(outcome) == {A, B}
    assert outcome.gains[A].needs == {B}


def test_a_remedy_that_harms_the_others_is_a_finding_and_is_not_applied():
    times = {frozenset(): 1, frozenset({A}): 0.1, frozenset({B}): 0.5, frozenset({A, B}): 0.4}
    outcome = search([A, B], Bench(times.get))
    assert gains(outcome) == {A: 10, B: 2} and kept(outcome) == {A}


def test_a_harmful_remedy_does_not_hide_a_pair_that_gains():
    outcome = search([A, B, C], Bench(lambda build: 2 if C in build else 0.2 if {A, B} <= build else 1))
    assert kept(outcome) == {A, B}


def test_threads_take_no_credit_from_another_remedy():
    outcome = search([B, THREADS], Bench(lambda build: (0.25 if build else 1) / (2 if THREADS in build else 1)))
    assert gains(outcome) == {B: 4, THREADS: 2}
    assert [step.remedy for step in outcome.steps] == [B, THREADS]


@pytest.mark.parametrize(
    "bench",
    [
        Bench(lambda build: 0.9 if build else 1),
        Bench(lambda build: 0.8 if build else 1, noise=0.5),
        Bench(lambda build: 0.5 if build else 1, digest=lambda build: 0),
        Bench(lambda build: 0.5 if build else 1, wrong=[A, B]),
    ],
    ids=["small", "noisy", "the same instructions", "wrong"],
)
def test_no_gain_is_claimed(bench):
    outcome = search([A, B], bench)
    assert not outcome.gains and not outcome.steps


def test_a_gain_that_does_not_show_again_is_dropped():
    times = iter([0.5] * 12)
    assert not search([A], Bench(lambda build: next(times, 1) if build else 1)).gains


def test_an_edit_is_measured_and_is_not_applied():
    edit = A._replace(is_proven=False)
    outcome = search([edit], Bench(lambda build: 0.5 if build else 1))
    assert gains(outcome) == {edit: 2} and not outcome.steps


def test_a_remedy_that_gains_only_after_an_edit_is_found_and_is_not_applied():
    edit = C._replace(is_proven=False)
    outcome = search([A, B, edit], Bench(lambda build: 0.2 if {A, edit} <= build else 1))
    assert gains(outcome) == {A: 5, edit: 5} and not outcome.steps


def report_of(operations, seconds=lambda build: 0.25 if A in build else 1):
    outcome = search([A, B], Bench(seconds))
    roof = Roof(Work(operations, 8, "Counted."), np.dtype(np.float32), host_target(), Limits(1e9, {1: 1e9}))
    return Diagnosis([FUNCTION], [A, B], outcome, [], [roof, roof], [], lambda: None)


def test_a_share_above_the_limit_is_not_shown():
    report = report_of(5 * 10**8)
    assert (report.share_of_limit, report.limit) == (pytest.approx(0.5, rel=0.1), "arithmetic")
    assert report.steps()[-1][-1] == "" and "has no share" in report.summary()[1]
    assert report_of(10**10).share_of_limit is None


def test_the_users_text_stays_text():
    report = report_of(1000)
    assert [finding.line for finding in report.findings] == [2]
    assert "f&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert "no clear gain: division check (line 3)" in repr(report)


def test_the_user_is_not_asked_for_a_remedy_that_another_outdoes():
    times = {frozenset(): 1, frozenset({A}): 0.1, frozenset({B}): 0.5, frozenset({A, B}): 0.4}
    report = report_of(1000, times.get)
    assert [(finding.is_in_faster, finding.is_outdone) for finding in report.findings] == [(True, False), (False, True)]
    assert "yours" not in repr(report)
