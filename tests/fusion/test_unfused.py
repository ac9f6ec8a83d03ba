"""A call that cannot gain is decided once, and the verdict does not reach calls that can."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import perflab
from perflab.fusion import fused_call
from perflab.fusion.executor import Executor
from perflab.fusion.fuse import FusedFunction
from perflab.fusion.variant import Variant
from tests.helpers import assert_close, randn

SETTINGS, SCALE = SimpleNamespace(k=2), 1.0


@pytest.fixture
def decisions(monkeypatch):
    """One entry for each call that took the whole path."""
    made, decide = [], FusedFunction._decide
    monkeypatch.setattr(FusedFunction, "_decide", lambda *arguments: made.append(1) or decide(*arguments))
    monkeypatch.setattr(Variant, "is_compiled", lambda self: False)
    return made


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("function", [lambda x, k: x * k, lambda x, k: x if x[0] > k else -x, lambda x, k: x * SCALE])
def test_new_numbers_and_smaller_arrays_are_not_decided_again(function, decisions, monkeypatch):
    fused = perflab.fuse(function)
    for k in range(2, 40):
        monkeypatch.setitem(globals(), "SCALE", k / 2)
        x = randn(50 - k)
        np.testing.assert_array_equal(fused(x, k), function(x, k))
    assert len(decisions) <= 3
    assert fused.stats.profiled_calls + sum(fused.stats.fallbacks.values()) == 38


@pytest.mark.parametrize("function", [lambda x: np.sort(x) * 2, lambda x: (x + 1) * (x - 1) * (x + 2)])
def test_shapes_that_never_repeat_are_traced_ever_more_rarely(function, decisions):
    fused = perflab.fuse(function)
    for x in map(randn, range(1500, 1000, -1)):
        np.testing.assert_array_equal(fused(x), function(x))
    assert len(decisions) < 30


def test_a_verdict_lapses(decisions):
    fused, x = perflab.fuse(lambda x: x + 1), randn(4)
    for _ in range(fused_call.MAX_PATIENCE + 2):
        fused(x)
    assert len(decisions) == 2


def polynomial(x, by_sign=False):
    return x if by_sign and x[0] > 0 else (x + 1) * (x - 1) * (x + 2)


@pytest.mark.parametrize(
    ("first", "flag"),
    [(randn(4), False), (randn(100_000).astype(np.complex64), False), (randn(100_000), True)],
    ids=["size", "dtype", "flag"],
)
def test_a_call_that_differs_is_fused(first, flag, decisions, monkeypatch):
    fused, x = perflab.fuse(polynomial), randn(100_000)
    for _ in range(3):
        fused(first, flag)
    monkeypatch.setattr(Executor, "debt", lambda self, variants: 0.0)
    assert_close(fused(x, False), polynomial(x))
    assert fused.stats.fused_calls == 1


def test_the_switch_is_decided_once_each_way(decisions, monkeypatch):
    monkeypatch.setattr(Executor, "debt", lambda self, variants: 0.0)
    fused, x = perflab.fuse(polynomial), randn(100_000)
    with perflab.fusion_disabled():
        for _ in range(3):
            fused(x)
    fused(x)
    assert (len(decisions), fused.stats.fused_calls, fused.stats.fallbacks) == (2, 1, {"fusion is switched off": 3})


def normalise(v):
    if v.max() > 1:
        v.div_(v.max())


def decay(v):
    for _ in range(SETTINGS.k):
        v.view(-1).mul_(0.5)


def root_step(v):
    v -= SETTINGS.root(v) / SETTINGS.k


@pytest.mark.parametrize("function", [normalise, decay, root_step])
def test_a_writer_that_is_written_for_torch_is_not_copied_again(function, torch, decisions, monkeypatch):
    monkeypatch.setattr(SETTINGS, "root", torch.sqrt, raising=False)
    fused, v, expected = perflab.fuse(function), torch.full((4,), 64.0), torch.full((4,), 64.0)
    for _ in range(3):
        fused(v)
        function(expected)
        monkeypatch.setattr(torch.Tensor, "clone", lambda _: pytest.fail("copied"))
    assert (v.tolist(), len(decisions)) == (expected.tolist(), 1)


@pytest.mark.parametrize("step", ["v[::-1] * 1", "v.size * v", "np.sum(v) * v", "v - v.max(0)", "1 - (v > 0)"])
def test_any_other_writer_can_still_start_again(step, torch, decisions):
    scope = {"np": np}
    exec(f"def function(v):\n    v += 1\n    return {step} if v[0] > 2 else v * 1", scope)
    fused, v, array = perflab.fuse(scope["function"]), torch.zeros(4), np.zeros(4, np.float32)
    for _ in range(3):
        assert fused(v).tolist() == scope["function"](array).tolist()
    assert (v.tolist(), len(decisions)) == ([3] * 4, 1)


def test_another_type_may_lead_a_writer_to_numpy(torch):
    @perflab.fuse
    def step(v, mask):
        v += 1
        return v * (1 - mask)

    v = torch.zeros(4)
    results = [step(v, torch.zeros(1, dtype=dtype))[0] for dtype in (torch.float32, torch.float32, torch.bool)]
    assert results == [1, 2, 3]


def test_tensors_that_need_gradients_are_decided_once_and_fused_without(torch, decisions, monkeypatch):
    monkeypatch.setattr(Executor, "debt", lambda self, variants: 0.0)
    fused, v, weight = perflab.fuse(lambda v, w: (v + w) * (v - w)), torch.ones(1_000_000), torch.ones(1)
    weight.requires_grad_()
    assert all(fused(v, weight).requires_grad for _ in range(3))
    assert len(decisions) == 1
    with torch.no_grad():
        fused(v, weight)
    assert fused.stats.fused_calls == 1


def test_small_tensors_stay_in_torch_though_the_loop_is_ready(torch, monkeypatch):
    monkeypatch.setattr(Executor, "debt", lambda self, variants: 0.0)
    fused = perflab.fuse(polynomial)
    for length, _ in itertools.product((4, 1_000_000, 4), range(2)):
        assert perflab.explain(fused, torch.ones(length)).chosen == ("numpy" if length == 4 else "fused")
        assert not fused(torch.ones(length)).any()
    assert (fused.stats.fused_calls, fused.stats.profiled_calls) == (2, 4)


def test_large_tensors_wait_for_the_compiler_with_few_decisions(torch, decisions):
    fused, v = perflab.fuse(lambda v: (v + 3) * (v - 3)), torch.ones(500_000)
    calls = perflab.explain(fused, v).status.split()[-3]
    while not fused.stats.compiles:
        assert fused(v)[0] == -8
    assert fused.stats.profiled_calls == pytest.approx(int(calls.replace(",", "")), abs=3)
    assert len(decisions) < 20
