"""A user's kernel as a candidate."""

import numba
import numpy as np
import pytest

import perflab
from perflab.core.kernel import plain_name
from perflab.lab import result_figures
from perflab.measure import registration
from perflab.runtime import state
from perflab.runtime.foreign import REGISTERED
from tests.helpers import assert_close, eligible, randn

X, W = randn(1, 8, 6, 6), randn(4, 8, 1, 1)


def registered():
    return [kernel.name for kernel in state.all_kernels() if kernel.summary == REGISTERED]


@pytest.fixture(autouse=True)
def forget_kernels(monkeypatch):
    monkeypatch.setattr(registration, "MAX_TIMED", 3)
    yield
    for name in set(map(plain_name, registered())):
        perflab.unregister(name)


def plain_1x1(problem):
    plain = problem.weight_shape[2:] == problem.stride == (1, 1) and not problem.is_padded and problem.groups == 1
    return None if plain else "needs a plain 1x1 filter"


def matmul(x, weight, bias, *options):
    return np.einsum("nchw,oc->nohw", x, weight[:, :, 0, 0]) + bias[:, None, None]


@numba.njit
def looped(x, weight, bias, stride, padding, dilation, groups):
    out = np.zeros((x.shape[0], weight.shape[0], x.shape[2], x.shape[3]), x.dtype)
    for n, o, h, w in np.ndindex(out.shape):
        out[n, o, h, w] = bias[o]
        for c in range(x.shape[1]):
            out[n, o, h, w] += x[n, c, h, w] * weight[o, c, 0, 0]
    return out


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
