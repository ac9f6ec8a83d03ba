"""The public call, through its worker."""

import ctypes
import pickle

import numba
import numpy as np
import pytest

import perflab
from perflab.diagnosis import search
from perflab.diagnosis.subject import Subject
from perflab.measure.limits import Limits

QUICK = {"effort": "quick", "progress": False, "timeout": 100}
SOURCE = """import numba

@numba.njit
def inverse(value):
    return 1 / value

@numba.njit(parallel=True)
def kernel(a, out, times=2):
    for i in numba.prange(len(out)):
        out[i] += out[i]
    for i in range(len(a)):
        j = 0
        while j < a.shape[1]:
            out[i] *= inverse(a[i, j]) * times
            j += 1
"""


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Any remedy that changes the code counts as a gain, and the limits are made up."""
    monkeypatch.setattr(search._Times, "gains", lambda self, before, after: before < after and after in self.sampled)
    monkeypatch.setattr("perflab.diagnosis.examination.measure_limits", lambda target: Limits(1e12, {1: 1e12}))


@pytest.mark.slow
def test_a_kernel_with_no_source(capsys):
    exec(SOURCE, scope := {})
    a, out = np.full((50, 50), 2.0), np.ones(50)
    report = perflab.diagnose(scope["kernel"], a, out, **QUICK | {"progress": True})
    assert (out == 1).all() and not scope["kernel"].signatures
    assert "Diagnosing kernel: 6 of 6" in capsys.readouterr().err
    assert ("division check", 5, "inverse") in {(each.cause, each.line, each.function) for each in report.findings}
    assert [(loop.line, loop.lanes > 1) for loop in report.loops] == [(9, True), (11, False), (13, False)]
    assert all(loop.assembly for loop in report.loops) and report.loops[-1].reason
    assert (report.flops, report.bytes) == (50 + 3 * 2500, a.nbytes + out.nbytes)
    assert 0 < report.share_of_limit <= 1 and "instrumented" in repr(report)
    assert len(report.roofline().data) >= 4

    a[0, 0] = 0
    report.faster(a, out)
    assert out[0] == np.inf and (out[1:] == 2).all()
    assert any("division by zero" in change for change in report.changes)


@pytest.mark.slow
def test_a_numpy_function():
    def formula(x, y):
        return (x * 2 + y) * x

    x = np.linspace(0, 1, 100_000)
    report = perflab.diagnose(formula, x, x + 1, bytes=1000, **QUICK)
    (finding,) = report.findings
    assert (finding.cause, finding.line) == ("temporaries", formula.__code__.co_firstlineno + 1)
    assert "3 passes" in finding.why and "2 temporary" in finding.why
    assert (report.flops, report.bytes) == (300_000, 1000) and "You gave the bytes" in report.counted
    np.testing.assert_allclose(report.faster(x, x), formula(x, x))


@numba.njit
def spins(x):
    while x[0] > 0:
        x[0] += 1e-300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [
        (numba.njit(lambda x: x.absent), 100, "(?s)does not compile.*Unknown attribute 'absent'"),
        (lambda x: ctypes.string_at(0), 100, "crashed its process"),
        (lambda x: (value for value in x), 100, "^<lambda> returns a lazy"),
        (spins, 1, "spins timed out.*longer timeout"),
    ],
)
def test_a_failure_is_a_message(function, timeout, message):
    with pytest.raises(perflab.InputError, match=message):
        perflab.diagnose(function, np.ones(3), **QUICK | {"timeout": timeout})


def test_arguments_reach_the_worker_as_they_lie():
    a = np.arange(600.0).reshape(20, 30)
    fixed, listed = a[::-2, 1::3], numba.typed.List([1, 2])
    fixed.flags.writeable = False
    whole, (part,), numbers = pickle.loads(Subject("len", len, (a.T, (fixed,), listed), "quick", 1).pickled()).arguments
    assert (whole.strides, part.strides, list(numbers)) == (a.T.strides, fixed.strides, [1, 2])
    assert whole.ctypes.data % 4096 == a.ctypes.data % 4096 and not part.flags.writeable
    assert np.shares_memory(whole, part) and np.array_equal(part, fixed)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (np.ones(2), {}, "takes a function"),
        (len, {"flops": -1}, "flops must be"),
        (len, {"bytes": "many"}, "bytes must be"),
        (len, {"effort": "hard"}, "effort must be"),
        (len, {"timeout": 0}, "timeout must be"),
    ],
)
def test_bad_arguments(function, options, message):
    with pytest.raises(perflab.InputError, match=message):
        perflab.diagnose(function, [], **options)
