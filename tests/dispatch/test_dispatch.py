"""Plans, and the fit."""

import time
from dataclasses import replace

import numpy as np
import pytest

import perflab
from perflab.backends.cpu.compiler import CompileLog
from perflab.backends.cpu.host import host_target
from perflab.core.operation import OPERATIONS
from perflab.core.target import fingerprint
from perflab.dispatch.fit import Sample, fit_kernels, fit_rates
from perflab.dispatch.rates import Calibration, shipped_calibration
from perflab.measure import calibration
from perflab.runtime import state
from perflab.workloads.workload import bundled_workloads, load_workload
from tests.helpers import awkward_problems, randn

X, W = randn(1, 16, 20, 20), randn(16, 16, 3, 3)


def test_a_plan_ranks_candidates_and_gives_reasons():
    plan = perflab.explain(perflab.conv2d, X, W, padding=1)
    eligible = [c for c in plan.candidates if c.rejected is None]
    assert plan.chosen == min(eligible, key=lambda c: c.seconds).name
    assert all(c.seconds == pytest.approx(sum(c.terms.values())) and c.seconds > 0 for c in eligible)
    assert {c.name: c.rejected for c in plan.candidates}["gemm_1x1"] == "needs a 1x1 filter"
    for text in (str(plan), plan._repr_html_()):
        assert "modelled" in text
        assert all(c.name in text for c in plan.candidates)
    assert perflab.explain(perflab.conv2d, X, W, kernel="gemm_im2col").chosen == "gemm_im2col"
    with pytest.raises(TypeError, match="operation must be"):
        perflab.explain(np.convolve, X, W)


def test_explain_compiles_nothing(monkeypatch):
    monkeypatch.setattr("perflab.backends.cpu.job.Job.__init__", None)
    before = CompileLog.routines
    perflab.explain(perflab.Conv2d(randn(23, 11, 2, 5)), randn(1, 11, 31, 17))
    perflab.explain(perflab.upsample_trilinear, randn(1, 1, 3, 3, 3), scale_factor=1e4)
    assert CompileLog.routines == before


@pytest.mark.parametrize("favourite", ["direct_pixels", "winograd_f2", "winograd_f4"])
def test_the_call_runs_the_plan_and_the_plan_follows_the_rates(favourite):
    others = {name: perflab.conv2d(X, W, kernel=name) for name in ("direct_pixels", "winograd_f2", "winograd_f4")}
    rates = {
        kernel.name: {"calls": float(kernel.name != favourite)} for kernel in OPERATIONS["conv2d"].kernels_on("cpu")
    }
    state.use_calibration(Calibration(fingerprint(host_target()), {2: rates}))
    assert perflab.explain(perflab.conv2d, X, W).chosen == favourite
    answer = perflab.conv2d(X, W)
    assert [name for name, other in others.items() if (other == answer).all()] == [favourite]


@pytest.mark.slow
def test_many_shapes_take_no_times_and_bounded_memory(monkeypatch):
    def calls():
        for n in range(100):
            perflab.conv2d(randn(1, 1, 1 + n % 40, 1 + n // 40), randn(1, 1, 1, 1))

    monkeypatch.setattr(state, "MAX_CACHED", 64)
    calls()  # compiling does read a clock, to report its own time
    state.use_calibration(None)
    with monkeypatch.context() as patch:
        for clock in ("perf_counter", "perf_counter_ns", "monotonic", "process_time"):
            patch.setattr(time, clock, None)
        calls()
    assert 32 <= len(state.State.cache) <= 64


def test_the_fit_recovers_rates_despite_outliers():
    rng, truth = np.random.default_rng(0), {"calls": 2e-6, "sums": 1e-10, "free": 0.0}
    samples = []
    for n in range(200):
        work = {"calls": 1, "sums": 10 ** rng.uniform(2, 7), "free": rng.uniform(0, 1e3)}
        seconds = sum(truth[term] * count for term, count in work.items()) * (3 if n % 25 == 0 else 1)
        samples.append(Sample(work, seconds, seconds))
    rates = fit_rates(samples)
    assert rates["calls"] == pytest.approx(2e-6, rel=0.02)
    assert rates["sums"] == pytest.approx(1e-10, rel=0.02)
    assert 0 <= rates["free"] < 1e-10


def test_a_term_that_no_sample_exercised_is_not_free():
    samples = {
        name: [Sample({"calls": 1, "bytes": n * used}, 1 + 2 * n * used, 1) for n in range(9)]
        for name, used in (("large", 1), ("small", 0))
    }
    assert fit_kernels(samples)["small"] == pytest.approx({"calls": 1, "bytes": 2})


@pytest.mark.shipped_rates
def test_shipped_rates_cover_every_kernel_and_term():
    problems = [layer.problem for name in bundled_workloads() for layer in load_workload(name).layers]
    for threads, rates in shipped_calibration().rates.items():
        target = replace(host_target(threads), **shipped_calibration().machine)
        for problem in [*problems, *awkward_problems()]:
            for kernel in OPERATIONS[problem.operation].kernels_on("cpu"):
                if not kernel.rejects(problem, target):
                    terms = {term for term, count in kernel.work(problem, target).items() if count}
                    assert terms - set(rates[kernel.name]) == set(), kernel.name


def test_calibration_never_sees_the_bundled_networks():
    def shapes(problems):
        return {
            (p.input_shape, p.output_shape, getattr(p, "weight_shape", None))
            for p in problems
            if hasattr(p, "output_shape")
        }

    bundled = shapes(layer.problem for name in bundled_workloads() for layer in load_workload(name).layers)
    assert not shapes(calibration.calibration_problems("cpu")) & bundled
