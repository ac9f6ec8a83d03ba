"""The tiles of our own kernels are tuned by the same call, and through the same store, as a user's candidates."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import perflab
from perflab.ops.conv.op import CONV2D
from perflab.runtime import state
from perflab.tuning import shipped, subjects, trials
from perflab.tuning.rig import Rig
from tests.helpers import assert_close, randn
from tests.tuning.helpers import matmul, plain_1x1

pytestmark = pytest.mark.filterwarnings("error::perflab.TuningWarning")

X, W = randn(1, 6, 6, 8).transpose(0, 3, 1, 2), randn(4, 8, 1, 1)
HEADER = "name,in_channels,height,width,out_channels,kernel_h,kernel_w\n"


def as_a_new_process():
    state.State.tunings.clear()
    state.State.warned.clear()
    state.forget_plans()


@pytest.fixture(autouse=True)
def few_settings(cache, monkeypatch):
    monkeypatch.setattr(subjects, "WORTH_TRYING", 1)
    monkeypatch.setattr(trials, "SEARCHED_VALUES", 1)
    as_a_new_process()
    yield
    as_a_new_process()


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Tunes on one layer, with a clock on which setting `parameter` halves the time."""

    def tune(row, parameter="kc", **options):
        def sample(rig, name, seconds):
            return [1e-3 if f"{parameter}=" in name else 2e-3]

        monkeypatch.setattr(Rig, "sample", sample)
        (tmp_path / "layer.csv").write_text(HEADER + row)
        return perflab.conv2d.tune(600, workload=tmp_path / "layer.csv", progress=False, **options)

    return tune


def chosen(*arguments, **options):
    return perflab.explain(perflab.conv2d, *arguments, **options).chosen


def test_calls_run_the_best_tile_on_the_tuned_layers_and_on_no_others(tuned):
    before, expected = chosen(X, W), perflab.conv2d(X, W)
    tuning = tuned("small,8,6,6,4,1,1")
    assert (tuning.speedup, *tuning.speedup_interval) == pytest.approx((2, 2, 2), rel=0.01)
    assert "2.00 times as fast as the untuned choice" in repr(tuning)
    assert len(tuning.effect("kc").data[0].x) == 2
    tuned("other,8,7,6,4,1,1")

    as_a_new_process()
    plan, layer = perflab.explain(perflab.conv2d, X, W), perflab.Conv2d(W, activation=np.abs)
    assert plan.chosen.startswith(f"{before}[kc=") and "[kc=" in perflab.explain(layer, X).chosen
    assert plan[plan.chosen].seconds == pytest.approx(1e-3) and plan.rates.startswith("a tuning on")
    assert_close(perflab.conv2d(X, W), expected)
    assert_close(layer(X), abs(expected))
    assert chosen(X, W, kernel="gemm_im2col[mr=2]") == "gemm_im2col[mr=2]"
    assert "[" not in chosen(X[:, :, 1:], W) + chosen(X.astype("f8"), W.astype("f8"))
    perflab.set_num_threads(1)
    assert "[" not in chosen(X, W)


def test_conv1d_is_tuned_on_the_layers_that_are_one_row_high(tmp_path, monkeypatch):
    monkeypatch.setattr(Rig, "sample", lambda rig, name, seconds: [1e-3])
    monkeypatch.setattr(trials, "SEARCHED_VALUES", 0)
    (tmp_path / "layers.csv").write_text(HEADER + "image,8,6,6,4,1,1\nsignal,8,1,36,4,1,1")
    tuning = perflab.conv1d.tune(600, workload=tmp_path / "layers.csv", progress=False)
    assert set(tuning.results.layer) == {"signal", "signal, weights not kept"}
    assert perflab.explain(perflab.conv1d, randn(1, 36, 8).transpose(0, 2, 1), W[..., 0]).rates.startswith("a tuning")


def test_the_rates_choose_again_when_a_kernel_is_added_or_edited(tuned, monkeypatch):
    monkeypatch.setattr(shipped, "MAX_TIMED", 0)
    tuned("small,8,6,6,4,1,1")
    perflab.conv2d.kernel(matmul, rejects=plain_1x1)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert "[" not in chosen(X, W) + perflab.explain(perflab.Conv2d(W), X).chosen
    finally:
        perflab.conv2d.remove("matmul")
    assert [str(each.message)[-7:] for each in caught] == ["matmul."]
    assert "[kc=" in chosen(X, W)
    first, *others = CONV2D.kernels
    monkeypatch.setattr(CONV2D, "kernels", (replace(first, code=matmul), *others))
    state.forget_plans()
    with pytest.warns(perflab.TuningWarning, match=f"edited or added since conv2d was tuned.*{first.name}"):
        assert "[" not in chosen(X, W)


def test_the_rates_choose_where_the_only_kernel_that_was_timed_is_gone(tuned, monkeypatch):
    monkeypatch.setattr(shipped, "MAX_TIMED", 0)
    monkeypatch.setattr(subjects.Layers, "contenders", lambda self, problem: ["matmul"])
    before = perflab.explain(perflab.conv2d, X, W)
    perflab.conv2d.kernel(matmul, rejects=plain_1x1)
    try:
        tuned("small,8,6,6,4,1,1")
        assert chosen(X, W) == "matmul"
    finally:
        perflab.conv2d.remove("matmul")
    assert perflab.explain(perflab.conv2d, X, W).to_dict() == before.to_dict()


def test_a_tile_that_is_wrong_is_never_stored(tuned, monkeypatch):
    call = CONV2D.call
    monkeypatch.setattr(CONV2D, "call", lambda *given: lambda kernel: call(*given)(kernel=kernel) + ("kc=" in kernel))
    with pytest.raises(perflab.WrongAnswerError, match=r"kc=\d+\] on layer=small is off"):
        tuned("small,8,6,6,4,1,1")
    assert "[" not in chosen(X, W)


@pytest.mark.emulated
@pytest.mark.usefixtures("brief")
def test_a_gpus_tiles_are_tuned_and_host_arrays_still_pay_for_their_copies(emulator, tuned, monkeypatch):
    monkeypatch.setattr(subjects.Layers, "contenders", lambda self, problem: ["cuda_implicit_gemm_64"])
    monkeypatch.setattr(trials, "_nearby", lambda each: each._replace(values=(32,) if each.value == 16 else ()))
    tuned("small,8,6,6,4,1,1", "step", device="cuda")
    plan = perflab.explain(perflab.conv2d, X, W, device="cuda")
    assert plan.chosen == "cuda_implicit_gemm_64[step=32]"
    assert {"as measured", "call", "upload bytes"} <= set(plan[plan.chosen].terms)
    assert "[" not in chosen(X, W, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "tuned on the layers of a workload"),
        ({"workload": "resnet18", "device": "tpu"}, "device must be"),
        ({"workload": "resnet18", "client": object()}, "client is for an operation of yours"),
        ({"workload": "decoder3d"}, "has no layer of conv2d"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(perflab.InputError, match=message):
        perflab.conv2d.tune(progress=False, **options)
