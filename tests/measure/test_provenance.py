"""A time belongs to the code and the conditions that made it."""

import json
import os
import platform
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.core.errors import WrongAnswerError
from perflab.core.files import locked
from perflab.core.target import fingerprint
from perflab.dispatch.rates import Calibration, calibration_path, code_key, shipped_calibration
from perflab.measure import calibration, layers, limits, records
from perflab.measure.checking import check_answer
from perflab.ops.conv.op import CONV2D
from perflab.runtime import state
from tests.helpers import awkward_problems, python, randn

X, W = randn(1, 19, 11, 13), randn(19, 19, 3, 3)


@pytest.fixture
def workload(tmp_path):
    rows = "".join(f"19,11,13,19,3,1,{batch}\n" for batch in (1, 2))
    (tmp_path / "layers.csv").write_text("in_channels,height,width,out_channels,kernel,padding,batch\n" + rows)
    return tmp_path / "layers.csv"


def bench(workload, out=None):
    return perflab.benchmark(workload, out=out, effort="quick", peers=False, progress=False)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_cluster_worker_does_not_fault_in_every_output():
    code = """
        import resource, numpy as np
        from perflab.measure.cluster import usual_malloc

        def faults():
            np.ones(1 << 20, np.uint8)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(20):
                np.ones(1 << 20, np.uint8)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        as_dask_leaves_it = faults()
        with usual_malloc():
            print(as_dask_leaves_it, faults())
    """
    before, within = map(int, python(code, env=os.environ | {"MALLOC_TRIM_THRESHOLD_": "65536"}).split())
    assert before > 10 * (within + 1)


@pytest.mark.slow
def test_a_sweep_does_not_resume_with_another_function_under_the_same_name(workload, tmp_path, monkeypatch):
    def first(x, weight, bias, *options):
        return perflab.conv2d(x, weight, bias, *options, kernel="direct_pixels")

    def second(x, weight, bias, *options):
        time.sleep(0.005)
        return first(x, weight, bias, *options)

    rounds, take_samples, out = count(), layers.take_samples, tmp_path / "results.jsonl"

    def stopping(call, seconds, timer):
        if seconds and next(rounds) == 25:
            raise KeyboardInterrupt
        return take_samples(call, seconds, timer)

    monkeypatch.setattr(layers, "take_samples", stopping)
    monkeypatch.setattr(CONV2D, "kernels", CONV2D.kernels)
    for name in ("awkward", "samples"):
        monkeypatch.setattr(CONV2D, name, lambda *_: [next(awkward_problems())])
    perflab.register(first, name="mine")
    with pytest.raises(KeyboardInterrupt):
        bench(workload, out)
    perflab.register(second, name="mine")
    table = bench(workload, out)
    assert list(table[table.contender == "mine"].seconds >= 0.005) == [True, True]


def test_results_are_added_only_while_their_file_is_locked(tmp_path, monkeypatch):
    def as_a_rival(path, lines):
        with locked(path, "in use"):
            pass

    monkeypatch.setattr(records, "append_lines", as_a_rival)
    with pytest.raises(perflab.InputError, match="in use"):
        records.append_measurements(tmp_path / "new" / "results.jsonl", [])


@pytest.mark.slow
def test_a_file_cut_anywhere_could_not_be_compared(workload, tmp_path):
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    assert bench(workload, whole).finished.all()
    content = whole.read_bytes()
    line_ends = [at + 1 for at, byte in enumerate(content[:-1]) if byte == ord("\n")]
    for length in {*line_ends, *range(0, len(content) - 1, len(content) // 40)}:
        cut.write_bytes(content[:length])
        assert perflab.compare(whole, cut).verdict == perflab.compare(cut, whole).verdict == "could not compare"
    cut.write_bytes(content[: line_ends[-1]])
    assert "1 of 2 layers" in perflab.compare(whole, cut).notes[0]
    assert not perflab.load_results(cut).finished.any()


def test_a_kernel_with_no_rate_for_some_of_its_work_never_wins(monkeypatch):
    chosen = perflab.explain(perflab.conv2d, X, W).chosen
    (model,) = (kernel for kernel in CONV2D.kernels if kernel.name == chosen)
    rivals = replace(model, name="unknown"), replace(model, name="half_known", rates={"calls": 0.0})
    monkeypatch.setattr(CONV2D, "kernels", (*rivals, *CONV2D.kernels))
    state.forget_plans()
    plan = perflab.explain(perflab.conv2d, X, W)
    assert plan.chosen == chosen
    assert [(plan[k.name].seconds, plan[k.name].reason()[:10]) for k in rivals] == [(np.inf, "not priced")] * 2


def test_only_the_rates_of_a_changed_kernel_lapse_and_one_warning_says_so(cache):
    shipped, code = shipped_calibration(), {code_key(kernel): kernel.digest for kernel in CONV2D.kernels}
    ours = {name: dict.fromkeys(shipped.rates[2][name], 1e-3) for name in ("direct_pixels", "gemm_im2col")}
    Calibration(fingerprint(host_target()), {2: ours}, code=code | {"cpu/gemm_im2col": "older"}).write(
        calibration_path()
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plans = [perflab.explain(perflab.conv2d, X, W, padding=padding) for padding in (0, 1)]
    assert [("gemm_im2col" in str(w.message), "direct_pixels" in str(w.message)) for w in caught] == [(True, False)]
    assert all(plan["direct_pixels"].seconds > 1 > plan["gemm_im2col"].seconds for plan in plans)


@pytest.mark.shipped_rates
def test_the_shipped_rates_are_those_of_this_code():
    shipped = shipped_calibration()
    measured = {code_key(k): k.digest for k in state.all_kernels() if k.device == "cpu" and k.rates is None}
    assert {key: shipped.code.get(key) for key in measured} == measured, "run `make default-rates`"


def test_a_kernel_has_one_digest_in_every_process():
    code = "import perflab; print([k.digest for k in perflab.runtime.state.all_kernels()])"
    assert python(code) == str([kernel.digest for kernel in state.all_kernels()])


@pytest.mark.slow
def test_a_busy_host_is_noticed_and_said(cache, monkeypatch):
    problems = [replace(next(awkward_problems()), input_shape=(n, 19, 11, 13)) for n in range(1, 31)]
    monkeypatch.setattr(limits, "_measured", {})
    monkeypatch.setattr(calibration, "calibration_problems", lambda device: problems)
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    rivals = [subprocess.Popen(spin) for _ in range(2 * os.cpu_count())]
    try:
        with pytest.warns(perflab.BusyHostWarning, match="the calibration"):
            perflab.calibrate(device="cpu", progress=False)
        monkeypatch.setattr(limits, "_limits", lambda target: limits.Limits(1e11, {1: 1e10}))
        with pytest.warns(perflab.BusyHostWarning, match="its peak"):
            assert limits.measure_limits(host_target(2)).busy
    finally:
        for rival in rivals:
            rival.kill(), rival.wait()
    assert json.loads(calibration_path().read_text())["busy"] == [2]
    assert "while the host was busy" in perflab.explain(perflab.conv2d, X, W).rates


def test_a_peak_taken_in_a_slow_spell_is_taken_again(monkeypatch, tmp_path):
    spells = iter([limits.Limits(1e3, {1: 1e3}), limits.Limits(1e15, {1: 1e15})])
    monkeypatch.setattr(limits, "_measured", {})
    monkeypatch.setattr(limits, "_limits", lambda target: next(spells))
    monkeypatch.setattr(limits, "share_of_cores", lambda target, seconds: 1.0)
    (tmp_path / "one.csv").write_text("in_channels,height,width,out_channels,kernel_h,kernel_w\n8,8,8,8,1,1")
    for _ in range(2):
        table = perflab.benchmark(tmp_path / "one.csv", effort="quick", peers=False, progress=False)
        assert {each["flops"] for each in table.limits} == {1e15}


@pytest.mark.parametrize("wrong", [0.01, np.nan, np.inf])
def test_one_wrong_element_among_a_million_is_caught(wrong):
    expected = randn(1000, 1000, dtype=np.float64)
    answer = expected.astype(np.float32)
    assert check_answer("it", answer, expected, 2e-5) < 1e-7
    answer[123, 456] += wrong
    with pytest.raises(WrongAnswerError, match=r"\(123, 456\)"):
        check_answer("it", answer, expected, 2e-5)
