"""What makes a fused function compile or trace again, and how it falls back."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import perflab
from perflab.fusion import executor
from perflab.fusion.tracing.trace import single_loop
from perflab.fusion.variant import Variant
from tests.helpers import assert_close, channels_last, eligible, python, randn

K = 2
CONFIG = SimpleNamespace(k=2)
TABLE = np.array([2], np.float32)
X = np.array([1, -2], np.float32)
MASKED = np.ma.array(X, mask=[0, 1])


def times_k(x):
    return x * K


@perflab.fuse
def at_module_level(x):
    return x + 1


def test_nothing_that_the_function_reads_goes_stale(monkeypatch):
    k, factors = 2, {"k": 2}
    functions = [
        times_k,
        lambda x: times_k(x),
        perflab.fuse(lambda x: fused_helper(x)),
        lambda x: x * k,
        lambda x: x * CONFIG.k,
        lambda x: x * factors["k"],
        lambda x: x * TABLE,
        lambda x: x * np.perflab_test_factor,
        lambda x: x + x if K == 2 else x + x + x,
    ]
    fused_helper = perflab.fuse(times_k)
    monkeypatch.setattr(np, "perflab_test_factor", 2, raising=False)
    fused = [perflab.fuse(function, strict=True) for function in functions]
    for k in (2, 2, 2, 3, 3, 3, 2):
        monkeypatch.setitem(globals(), "K", k)
        CONFIG.k = factors["k"] = TABLE[0] = np.perflab_test_factor = k
        assert [function(X).tolist() for function in fused] == [[k, -2 * k]] * len(fused)
    assert [function.stats.compiles for function in fused] == [1] * 8 + [2]


def test_a_name_defined_after_the_function_is_still_guarded():
    fused = perflab.fuse(lambda x: x * later, strict=True)
    later = 2
    assert "unchanged: closed-over later" in perflab.explain(fused, X).guards
    assert fused(X).tolist() == [2, -4]


def test_mutable_arguments_and_signed_zeros():
    fused, settings = perflab.fuse(lambda x, s: x * s.k, strict=True), SimpleNamespace(k=2)
    for settings.k in (2, 3):
        assert fused(X, settings)[0] == settings.k
    fused = perflab.fuse(lambda x, h: x / h, strict=True)
    assert [fused(X, zero)[0] for zero in (0.0, 0.0, -0.0)] == [np.inf, np.inf, -np.inf]


def test_scalars_and_lengths_never_recompile():
    fused = perflab.fuse(lambda x, *, h: x * h + x * 2.0 + x / len(x), strict=True)
    for n in range(1000):
        x, h = randn(1 + n % 100), n / 4
        np.testing.assert_array_equal(fused(x, h=h), x * h + x * 2.0 + x / len(x))
    assert (fused.stats.compiles, fused.stats.fused_calls) == (1, 1000)


def test_common_subexpressions_are_computed_once():
    def function(a, b):
        np.sin(a)
        return np.exp(2 * a + b) / (1 + np.exp(2 * a + b))

    plan = perflab.explain(perflab.fuse(function), randn(1000), randn(1000))
    assert (plan.graph.count("exp("), plan.graph.count("multiply("), plan.graph.count("sin(")) == (1, 1, 0)
    assert plan.fused_bytes == 3 * 4000 + 2 * 4
    assert plan.unfused_bytes == 12 * 4000 + 2 * 4
    assert all(part in str(plan) for part in ("def fused(", "in0: float32, contiguous", "numpy.exp", "Bytes moved"))


@pytest.mark.slow
def test_a_loop_on_disk_is_used_at_once():
    perflab.fuse(lambda x: x * 3 - 1, strict=True)(randn(100))
    code = "import numpy, perflab; f = perflab.fuse(lambda y: y * 5 - 2); f(numpy.ones(9999, 'f4')); print(f.stats)"
    assert "compiles=1, fused_calls=1, profiled_calls=0" in python(code)


@pytest.mark.parametrize("strict", [False, True])
def test_side_effects_happen_once_a_call(strict):
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    fused = perflab.fuse(lambda x: (np.abs(x) * rng.random() - 7, x), strict=strict)
    for x in (X, X, randn(300_000), randn(300_000)):
        first, second = fused(x)
        np.testing.assert_array_equal(first, np.abs(x) * twin.random() - 7)
        np.testing.assert_array_equal(second, x)


def add_at_indices(x):
    x[[0]] = 1
    return x


def forgiving(x):
    try:
        return np.sort(x)
    except BaseException:
        return x


def keeping(x):
    CONFIG.kept = x * 2
    return CONFIG.kept + 1


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x if x > 0 else -x, X[1:], "a branch on data"),
        (lambda x: x - x.prod(), X, "unsupported method prod"),
        (lambda x: x - x.real, X, "unsupported attribute real"),
        (lambda x: np.cumsum(x), X, "unsupported function cumsum"),
        (lambda x: np.add.accumulate(x) * x, X, "add.accumulate"),
        (lambda x: x[[1, 0]] + 1, X, "indexing"),
        (lambda x: x[x > 0] + 1, X, "depends on the data"),
        (lambda x: x + float(x[0]), X, "values"),
        (lambda x: x * 1j, X, "complex"),
        (lambda x: x * 2, np.ma.array(X, mask=[0, 1]), "subclass MaskedArray"),
        (lambda x: x * MASKED, X, "MaskedArray"),
        (lambda x: x * 2, 3.0, "no array"),
        (add_at_indices, X, "a write"),
        (forgiving, X, "unsupported function sort"),
        (keeping, X, "keeps"),
    ],
)
def test_fallbacks_give_the_original_answer_and_a_reason(function, x, reason):
    fused, expected = perflab.fuse(function), function(x)
    for _ in range(2):
        answer = fused(x)
        assert repr(answer) == repr(expected)
    ((recorded, count),) = fused.stats.fallbacks.items()
    assert (reason in recorded, count) == (True, 2)
    assert reason in str(perflab.explain(fused, x))
    with pytest.raises(perflab.FusionError, match=reason):
        perflab.fuse(function, strict=True)(x)


def test_a_compiler_failure_falls_back(monkeypatch):
    monkeypatch.setattr(Variant, "is_compiled", lambda self: True)
    monkeypatch.setattr(Variant, "compile", lambda self: 1 / 0)
    fused = perflab.fuse(lambda x: x + 5)
    assert fused(X).tolist() == [6, 3]
    assert "compiler failure (ZeroDivisionError" in next(iter(fused.stats.fallbacks))


def test_variants_are_capped(monkeypatch):
    monkeypatch.setattr(executor, "MAX_VARIANTS", 2)
    monkeypatch.setattr(Variant, "is_compiled", lambda self: True)
    fused = perflab.fuse(lambda x: x + 1)
    assert [fused(X.astype(dtype)).tolist() for dtype in ("f4", "f8", "i4")] == [[2, -1]] * 3
    assert (fused.stats.compiles, fused.stats.fallbacks) == (2, {"more than 2 variants": 1})


def test_switching_off():
    fused = perflab.fuse(lambda x: x + 1, strict=True)
    fused(X), fused(X)
    with perflab.fusion_disabled():
        assert fused(X).tolist() == [2, -1]
    fused(X)
    assert (fused.stats.fused_calls, fused.stats.fallbacks) == (3, {"fusion is switched off": 1})
    code = "import numpy, perflab; f = perflab.fuse(abs, strict=True); f(numpy.ones(3)); print(f.stats.compiles)"
    assert python(code, env={**os.environ, "PERFLAB_FUSION": "0"}) == "0"


def test_a_formula_for_other_code_is_traced_while_fusion_is_off():
    with perflab.fusion_disabled():
        assert single_loop(lambda x: x + x, [X]).graph.steps[-1].function == "add"


def test_pickling(tmp_path):
    assert pickle.loads(pickle.dumps(at_module_level)) is at_module_level
    scope = {"__name__": "__main__", "np": np, "perflab": perflab}  # as in a notebook cell, with no source file
    exec("@perflab.fuse(strict=True)\ndef cell(x):\n    return np.abs(x) + 1", scope)
    (tmp_path / "cell").write_bytes(pickle.dumps(scope["cell"]))
    code = "import numpy, pickle; f = pickle.load(open('cell', 'rb')); print(f(-numpy.ones(1, 'f4')), f.stats.compiles)"
    assert python(code, cwd=tmp_path) == "[2.] 1"


def test_a_function_that_the_release_pickled_by_value_opens():
    code = "import numpy, pickle; f = pickle.load(open('fused_0.1.0.pickle', 'rb')); print(f(-numpy.ones(1)))"
    assert python(code, cwd=Path(__file__).parents[1] / "samples") == "[1.]"


def test_methods_and_tensors():
    class Scaler:
        k = 2

        @perflab.fuse(strict=True)
        def apply(self, x):
            return x * self.k

    assert Scaler().apply(X).tolist() == [2, -4]
    torch = pytest.importorskip("torch")
    torch.testing.assert_close(Scaler().apply(torch.from_numpy(X)), torch.tensor([2.0, -4.0]))


@pytest.mark.slow
@pytest.mark.parametrize(("side", "groups", "filters"), [(3, 1, 19), (1, 1, 19), (3, 19, 19), (3, 19, 38), (3, 1, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_activation_runs_inside_every_conv_kernel(side, groups, filters, dtype):
    def leaky(y):
        return np.where(y > 0, y, slope * y) + 1

    weight, bias = randn(filters, 19 // groups, side, side, dtype=dtype), randn(filters, dtype=dtype)
    layer = perflab.Conv2d(weight, bias, padding=side // 2, groups=groups, activation=leaky)
    for slope, arrange in ((0.125, np.asarray), (0.5, channels_last)):  # noqa: B007
        x = arrange(randn(2, 19, 13, 14, dtype=dtype))
        expected = leaky(perflab.conv2d(*(a.astype(np.float32) for a in (x, weight, bias)), 1, side // 2, 1, groups))
        for kernel in eligible(layer, x):
            assert_close(layer(x, kernel=kernel), expected, kernel)
            spaced = np.zeros((*expected.shape, 2), dtype)
            assert_close(layer(x, kernel=kernel, out=spaced[..., 0]), expected, kernel)
            assert not spaced[..., 1].any()
    assert not layer.activation.stats.fallbacks
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)


def test_activation_is_applied_once_when_winograd_reruns():
    x = np.ones((1, 2, 8, 8), np.float32)
    x[0, 0, 0, 0] = np.inf
    answer = perflab.Conv2d(np.ones((1, 2, 3, 3), np.float32), activation=lambda y: np.minimum(y, 99) + 1)(
        x, kernel="winograd_f4"
    )
    assert answer.ravel().tolist() == [100] + [19] * 35


@pytest.mark.parametrize("function", [lambda y: y - y.mean(), lambda y: y * randn(4, 1, 1), lambda y: y / y.shape[1]])
def test_an_activation_that_cannot_be_fused_takes_its_own_pass(function):
    x, weight = randn(1, 3, 6, 6), randn(4, 3, 3, 3)
    layer = perflab.Conv2d(weight, activation=function)
    assert_close(layer(x), function(perflab.conv2d(x, weight)))
    assert sum(layer.activation.stats.fallbacks.values()) == 1
