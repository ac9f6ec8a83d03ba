"""The plain decorator compiles when its calls have cost what compiling will, and keeps the faster way.

The clock here is the test's own: a call takes the time that its function says, and a loop the time that is set.
"""

from types import SimpleNamespace

import numpy as np
import pytest

import perflab
from perflab.fusion import executor, fuse, profile
from perflab.fusion.binding import BoundPart
from perflab.fusion.fuse import FusedFunction
from perflab.fusion.part import Part
from perflab.fusion.shortcut import Shortcut
from perflab.fusion.tracing.memory import Array
from perflab.fusion.variant import Variant
from tests.helpers import randn

X = randn(20_000)
COMPILE_SECONDS = 0.5


@pytest.fixture
def clock(monkeypatch):
    """A call as written takes `written`, and so does NumPy for a group. A compiled loop takes `loop`."""
    state = SimpleNamespace(now=0.0, written=0.01, loop=0.001, lazy_runs=0)
    interpret, trace, note_written = Part.interpret, fuse.trace, FusedFunction._note_written

    def taking(name):
        def run(part, *arrays):
            state.now += getattr(state, name)
            interpret(getattr(part, "part", part), *arrays)

        return run

    def counted_trace(*arguments):
        state.lazy_runs += 1
        state.now += 200e-6
        return trace(*arguments)

    monkeypatch.setattr(fuse, "perf_counter", lambda: state.now)
    monkeypatch.setattr(executor, "perf_counter", lambda: state.now)
    monkeypatch.setattr(FusedFunction, "_note_written", lambda self, kind, _: note_written(self, kind, state.written))
    monkeypatch.setattr(Part, "interpret", taking("written"))
    monkeypatch.setattr(BoundPart, "run", taking("loop"))
    monkeypatch.setattr(fuse, "trace", counted_trace)
    monkeypatch.setattr(Shortcut, "suits", lambda *arguments: False)
    monkeypatch.setattr(Variant, "compile", lambda self: 0)
    monkeypatch.setattr(Variant, "is_compiled", lambda self: False)
    monkeypatch.setattr(executor, "FIRST_COMPILE_SECONDS", 0)
    monkeypatch.setattr(executor, "compile_seconds", lambda graph: COMPILE_SECONDS)
    return state


def polynomial(x, k=2.0):
    return (x + 1) * (x - 1) * (x + k)


def around_a_sort(x):
    return np.sort(polynomial(x))


def in_steps(x):
    for _ in range(3):
        x = polynomial(x) / 9
    return x


@pytest.mark.parametrize("function", [polynomial, around_a_sort, in_steps, lambda x: in_steps(x)])
@pytest.mark.parametrize("seconds", [0.3, 0.01, 0.001])
def test_it_compiles_when_the_calls_have_cost_what_compiling_will(clock, function, seconds):
    clock.written, clock.loop, fused, x = seconds, seconds / 10, perflab.fuse(function), X / 9
    while not fused.stats.compiles:
        np.testing.assert_array_equal(fused(x), function(x))
        assert fused.stats.profiled_calls <= COMPILE_SECONDS / seconds + 3
    assert fused.stats.profiled_calls >= COMPILE_SECONDS / seconds - 1
    for _ in range(10):
        fused(x)
    assert (fused.stats.fused_calls, perflab.explain(fused, x).chosen) == (11, "fused")


def test_explain_says_how_many_calls_remain(clock):
    fused = perflab.fuse(polynomial)
    for _ in range(10):
        fused(X)
    plan = perflab.explain(fused, X)
    assert plan.chosen == "numpy"
    assert int(plan.status.split()[-2]) == pytest.approx(40, abs=1)


def test_a_repeated_call_skips_its_python(clock):
    fused = perflab.fuse(polynomial)
    for _ in range(200):
        fused(X)
    assert (clock.lazy_runs, fused.stats.fused_calls) == (2, 200 - fused.stats.profiled_calls)


@pytest.mark.parametrize("function", [polynomial, around_a_sort])
def test_a_loop_that_is_slower_than_numpy_is_dropped(clock, function):
    clock.loop, fused = 0.02, perflab.fuse(function)
    for _ in range(200):
        fused(X)
    assert 0 < fused.stats.fused_calls <= profile.LAZY_SAMPLES + 3
    assert "Stays in NumPy" in perflab.explain(fused, X).status


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: np.sort(x) + 1])
def test_what_cannot_gain_is_never_compiled(clock, function):
    fused = perflab.fuse(function)
    for _ in range(300):
        fused(X)
    assert fused.stats.compiles == 0
    assert clock.lazy_runs <= 4


def test_small_calls_with_new_numbers_and_shapes_go_straight_to_numpy(clock):
    clock.written, fused = 5e-6, perflab.fuse(polynomial)
    for k in range(500):
        np.testing.assert_array_equal(fused(X[: 520 + k], k / 2), polynomial(X[: 520 + k], k / 2))
    assert (clock.lazy_runs, fused.stats.profiled_calls) == (1, 500)


def test_large_calls_with_new_numbers_are_fused(clock):
    fused = perflab.fuse(polynomial)
    for k in range(70):
        np.testing.assert_array_equal(fused(X, k / 2), polynomial(X, k / 2))
    assert fused.stats.fused_calls >= 18


def test_a_verdict_on_small_arrays_does_not_reach_large_ones(clock):
    clock.written, fused = 5e-6, perflab.fuse(polynomial)
    for _ in range(5):
        fused(X[:4])
    clock.written = 0.3
    for _ in range(5):
        fused(X)
    assert fused.stats.fused_calls


def test_a_loop_over_elements_never_runs_on_lazy_arrays(clock):
    def running_total(x):
        for place in range(1, len(x)):
            x[place] += x[place - 1]

    clock.written, fused = 1e-3, perflab.fuse(running_total)
    for _ in range(30):
        fused(x := np.ones(2000))
    assert (clock.lazy_runs, x[-1]) == (0, 2000)
    assert "too small" in perflab.explain(fused, x[:1100]).status


def test_a_long_array_is_not_taken_apart_into_lazy_ones(monkeypatch):
    made, start = [], Array.__init__
    monkeypatch.setattr(Array, "__init__", lambda *args, **kwargs: made.append(1) or start(*args, **kwargs))

    def function(x):
        rows = list((x * 2).reshape(-1, 10))
        rows[0] += 1
        return max(x + 1), sum(x.reshape(-1, 10)), rows[0] * x[:10]

    for got, expected in zip(perflab.fuse(function)(X), function(X), strict=True):
        np.testing.assert_array_equal(got, expected)
    assert len(made) < 50


def test_tensors_that_need_gradients_run_as_written_and_are_fused_without(clock):
    torch = pytest.importorskip("torch")
    clock.written, fused, v = 0.3, perflab.fuse(polynomial), torch.ones(20_000, requires_grad=True)
    with torch.no_grad():
        assert not any(fused(v).any() for _ in range(6))
    assert (before := fused.stats.fused_calls)
    assert all(fused(v).requires_grad for _ in range(3))
    assert fused.stats.fused_calls == before
