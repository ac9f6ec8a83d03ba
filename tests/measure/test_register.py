"""A user's kernel as a candidate."""

import collections
import time
from dataclasses import replace

import numba
import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays
from perflab.core.kernel import plain_name
from perflab.figures import result_figures
from perflab.measure import registered as checked_builds
from perflab.ops.conv.op import CONV2D
from perflab.runtime import state
from perflab.runtime.foreign import REGISTERED
from perflab.tuning import shipped
from tests.helpers import assert_close, eligible, randn
from tests.tuning.helpers import matmul, plain_1x1

X, W = randn(1, 8, 6, 6), randn(4, 8, 1, 1)


def registered():
    return [kernel.name for kernel in state.all_kernels() if kernel.summary == REGISTERED]


@pytest.fixture(autouse=True)
def forget_kernels(monkeypatch):
    monkeypatch.setattr(shipped, "MAX_TIMED", 3)
    yield
    for name in set(map(plain_name, registered())):
        perflab.unregister(name)


@numba.njit
def looped(x, weight, bias, stride, padding, dilation, groups):
    out = np.zeros((x.shape[0], weight.shape[0], x.shape[2], x.shape[3]), x.dtype)
    for n, o, h, w in np.ndindex(out.shape):
        out[n, o, h, w] = bias[o]
        for c in range(x.shape[1]):
            out[n, o, h, w] += x[n, c, h, w] * weight[o, c, 0, 0]
    return out


@pytest.mark.slow
@pytest.mark.parametrize("function", [matmul, looped])
def test_it_joins_plans_calls_benchmarks_and_figures(tmp_path, function):
    assert perflab.register(rejects=plain_1x1, name="mine")(function) is function
    assert 0 < {c.name: c.seconds for c in perflab.explain(perflab.conv2d, X, W).candidates}["mine"] < 1
    assert "mine" not in eligible(perflab.conv2d, X, W, stride=2)
    assert "mine" not in eligible(perflab.conv2d, X.astype("f8"), W.astype("f8"))
    assert_close(perflab.Conv2d(W, activation=np.abs)(X[0], kernel="mine"), np.abs(perflab.conv2d(X, W)[0]))

    (tmp_path / "a.csv").write_text("in_channels,height,width,out_channels,kernel_h,kernel_w\n8,6,6,4,1,1")
    results = perflab.benchmark(tmp_path / "a.csv", effort="quick", peers=False)
    assert "mine" in [trace.name for trace in result_figures.predicted_against_measured(results).data]
    perflab.unregister("mine")
    assert "mine" not in eligible(perflab.conv2d, X, W)


def test_a_wrong_kernel_is_placed_and_the_last_good_one_stays():
    def off_by_one(*arguments):
        result = matmul(*arguments)
        result[-1, 2, 3, 4] += 1
        return result

    perflab.register(matmul, rejects=plain_1x1)
    with pytest.raises(perflab.WrongAnswerError, match=r"matmul on conv2d of 2x5x8x9.*is off by.*\(1, 2, 3, 4\)"):
        perflab.register(off_by_one, name="matmul", rejects=plain_1x1)
    with pytest.raises(perflab.WrongAnswerError, match=r"matmul on conv2d of 2x5x8x9 by 7x5x3x3"):
        perflab.register(matmul)
    assert_close(perflab.conv2d(X, W, kernel="matmul"), perflab.conv2d(X, W))


def test_parameters_make_a_candidate_of_each_setting():
    def scaled(x, weight, bias, *options, by):
        return matmul(x * by, weight / by, bias)

    perflab.register(scaled, rejects=plain_1x1, params={"by": [2, 4]}, work=lambda problem, by: problem.flops * by)
    assert {"scaled[by=2]", "scaled[by=4]"} <= set(eligible(perflab.conv2d, X, W))
    assert_close(perflab.conv2d(X, W, kernel="scaled[by=4]"), perflab.conv2d(X, W))
    perflab.unregister("scaled")
    assert not registered()


def test_an_upsample_kernel():
    def borrowed(grad, input_shape, scale_factor, align_corners):
        return perflab.upsample_trilinear_backward(grad, input_shape, scale_factor, align_corners, kernel="gather_taps")

    perflab.register(borrowed, operation=perflab.upsample_trilinear_backward)
    answer = perflab.upsample_trilinear_backward(np.ones((1, 1, 2, 2, 2), "f4"), (1,) * 5, kernel="borrowed")
    assert answer.item() == 8


def keeping_a_workspace():
    totals = {}

    def accumulates(x, weight, bias, *options):
        totals[x.shape] = totals.get(x.shape, 0) + matmul(x, weight, bias)
        return totals[x.shape]

    return accumulates


def keeping_its_weights():
    packed = {}
    return lambda x, weight, bias, *options: matmul(x, packed.setdefault(weight.shape, weight.copy()), bias)


def adding_into_empty_memory():
    def adds(x, weight, bias, *options):
        out = np.empty((len(x), len(weight), *x.shape[2:]), x.dtype)
        out += matmul(x, weight, bias)
        return out

    return adds


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (keeping_a_workspace, "called again"),
        (keeping_its_weights, "fresh values"),
        (adding_into_empty_memory, r"e\+38"),
    ],
)
def test_a_kernel_that_is_right_only_once_is_refused(make, message):
    with pytest.raises(perflab.WrongAnswerError, match=message):
        perflab.register(make(), name="mine", rejects=plain_1x1)


def as_the_cheapest(function):
    perflab.register(function, name="mine", rejects=plain_1x1)
    *others, mine = CONV2D.kernels
    CONV2D.kernels = *others, replace(mine, rates=dict.fromkeys(mine.rates, 0.0))
    state.forget_plans()


def wraps_at_77_rows(x, weight, bias, *options):
    return matmul(x, weight, bias) % 0.5 if x.shape[2] == 77 else matmul(x, weight, bias)


def ignores_negative_strides(x, weight, bias, *options):
    return matmul(x[..., ::-1] if x.strides[-1] < 0 else x, weight, bias)


@pytest.mark.parametrize(
    ("function", "x"), [(wraps_at_77_rows, randn(1, 8, 77, 3)), (ignores_negative_strides, X[..., ::-1])]
)
def test_a_kernel_is_checked_before_its_first_call_on_another_problem(function, x):
    as_the_cheapest(function)
    assert perflab.explain(perflab.conv2d, x, W).chosen == "mine"
    with pytest.warns(perflab.TuningWarning, match="runs instead, because mine on conv2d.*is off"):
        assert_close(perflab.conv2d(x, W), matmul(x, W, np.zeros(4)))
    assert "failed its check" in perflab.explain(perflab.conv2d, x, W)["mine"].rejected
    assert perflab.explain(perflab.conv2d, X[:, :, :5], W).chosen == "mine"


def test_a_named_or_benchmarked_kernel_that_fails_on_another_problem_raises(tmp_path):
    perflab.register(lambda *given: time.sleep(0.002) or wraps_at_77_rows(*given), name="mine", rejects=plain_1x1)
    with pytest.raises(perflab.WrongAnswerError, match="mine on conv2d of 1x8x77x3"):
        perflab.conv2d(randn(1, 8, 77, 3), W, kernel="mine")
    (tmp_path / "a.csv").write_text("in_channels,height,width,out_channels,kernel_h,kernel_w\n8,77,3,4,1,1")
    with pytest.raises(perflab.WrongAnswerError, match="mine on conv2d of 1x8x77x3"):
        perflab.benchmark(tmp_path / "a.csv", effort="quick", peers=False)


def test_a_kernel_is_checked_again_when_what_it_calls_is_replaced():
    scope = {"helper": matmul}
    exec("def mine(*arguments): return helper(*arguments)", scope)
    as_the_cheapest(scope["mine"])
    expected = perflab.conv2d(X, W)
    scope["helper"] = lambda *arguments: 2 * matmul(*arguments)
    with pytest.warns(perflab.TuningWarning, match="runs instead"):
        assert_close(perflab.conv2d(X, W), expected)


def test_checks_are_paid_once_for_a_problem_and_only_for_so_many_problems(monkeypatch):
    monkeypatch.setattr(checked_builds, "MAX_CHECKS_IN_CALLS", 2)
    rows = []
    as_the_cheapest(lambda x, *rest: rows.append(x.shape[2]) or matmul(x, *rest))
    rows.clear()
    for height in (3, 3, 4, 5, 3):
        perflab.conv2d(randn(1, 8, height, 6), W)
    assert collections.Counter(rows) == {3: 3 + 3, 4: 3 + 1}
    assert_close(perflab.conv2d(X, W, kernel="mine"), matmul(X, W, np.zeros(4)))


@pytest.mark.emulated
def test_a_gpu_kernel_cannot_pass_on_what_the_pool_still_holds(emulator):
    def unwritten(x, weight, bias, *options):
        right = perflab.conv2d(x, weight, bias, *options, kernel="cuda_direct")
        shape, dtype, steps = right.shape, right.dtype, tuple(step // 4 for step in right.strides)
        del right
        return arrays.empty(shape, dtype, steps)

    with pytest.raises(perflab.WrongAnswerError, match=r"unwritten on conv2d.*e\+38"):
        perflab.register(unwritten, device="cuda", rejects=lambda p: (p.taps > 1 or p.flops > 1e5) and "too large")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "winograd_f4"}, "name="),
        ({"dtypes": ["int8"]}, "dtypes"),
        ({"rejects": lambda p: "no"}, "rejects every"),
    ],
)
def test_bad_registrations(options, message):
    with pytest.raises(ValueError, match=message):
        perflab.register(matmul, **options)
    assert not registered()
