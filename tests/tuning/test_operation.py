"""A user's own operation: its checks, its tuning and what is stored and exported."""

import ctypes
import json
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import perflab
from perflab.measure.journal import Journal
from perflab.tuning import search, trials
from perflab.tuning.findings import Findings, Trial
from perflab.tuning.sizes import Sizes
from tests.helpers import python, randn
from tests.tuning.helpers import doubling, judged, tuned_on, vector, with_element

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error::perflab.TuningWarning")]


@pytest.fixture(autouse=True)
def few_sizes(monkeypatch):
    """A tuning ends when it runs out of sizes, so no test depends on the clock."""
    monkeypatch.setattr(search, "MAX_SIZES", 24)


X, BIG = randn(300, 500), np.arange(5) + 2**60


@pytest.mark.parametrize(
    ("answer", "reference", "message"),
    [
        (with_element(X, (299, 7), X[299, 7] + 0.01), np.copy, r"1 of 150,000 elements.*\(299, 7\).*error is 0.01"),
        (with_element(X, (3, 4), np.nan), np.copy, r"\(3, 4\): nan"),
        (with_element(X, (3, 4), np.inf), np.copy, r"\(3, 4\): inf"),
        (X, lambda x: with_element(x, (0, 1), np.nan), r"\(0, 1\).*reference has nan"),
        (X.astype(np.float64), np.copy, "gave float64, and the reference float32"),
        (X.T, np.copy, r"shape \(500, 300\)"),
        (None, np.copy, "no array and no number"),
        (X, lambda x: (x, x), "reference a tuple of 2"),
        ((X, X.sum() + 1), lambda x: (x, x.sum()), "in result 1, is off in its value"),
        (with_element(BIG, 2, BIG[2] + 1), lambda x: BIG, r"worst element is \(2,\)"),
        (X > 0.001, lambda x: x > 0, "elements"),
    ],
    ids=range(11),
)
def test_a_wrong_answer_is_placed(answer, reference, message):
    with pytest.raises(perflab.WrongAnswerError, match=message):
        judged(answer, reference, X.copy())


def test_tolerances_follow_the_type_and_can_be_set():
    assert judged(X * np.float32(1 + 1e-5), np.copy, X.copy()) == pytest.approx(1e-5, rel=0.1)
    assert judged(X * np.float32(1.01), np.copy, X.copy(), rtol=0.02) > 0
    assert judged(X + np.float32(0.5), np.copy, X.copy(), atol=0.6) > 0
    for x, tolerance in ((X.astype(np.float64), {}), (X.copy(), {"rtol": 1e-7})):
        with pytest.raises(perflab.WrongAnswerError):
            judged(x * x.dtype.type(1 + 1e-5), np.copy, x, **tolerance)


def test_a_sum_that_cancels_may_be_taken_in_another_order():
    x = np.concatenate([X[0], -X[0]])
    assert x.cumsum()[-1] != x.sum()
    assert judged(x.cumsum()[-1], np.sum, x) > 0


def test_the_checked_sizes_have_every_corner_and_primes():
    points = Sizes({"m": (1, 4096), "n": (8, 1024), "mode": ["a", "b"]}).awkward()
    assert all({"m": m, "n": n, "mode": mode} in points for m in (1, 4096) for n in (8, 1024) for mode in "ab")
    assert any(point["m"] > 512 and point["m"] % 2 and point["n"] % 2 for point in points)


@pytest.mark.slow
def test_each_way_to_fail_is_named_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(trials, "FIRST_CALL_SECONDS", 0)
    double = doubling()

    @double.kernel(params={"block": [1, 16]})
    def whole_blocks(x, block):
        out, end = np.empty_like(x), len(x) // block * block
        out[:end] = x[:end] * 2
        return out

    double.kernel(lambda x: x * 2 + (len(x) == 300), name="last_size")
    double.kernel(lambda x: np.multiply(x, 2, out=x), name="in_place")
    double.kernel(lambda x: {}["key"], name="raises")
    double.kernel(lambda x: ctypes.string_at(0), name="segfaults")
    double.kernel(lambda x: time.sleep(600), name="hangs")
    double.kernel(lambda x: print("noise") or x + x, name="adds")
    tuning = double.tune(600, timeout=2, progress=False)
    reasons = {
        "whole_blocks[block=16]": "on n=1 is off",
        "last_size": "on n=300 is off in 300 of 300",
        "in_place": "changed its input x",
        "raises": "raised KeyError: 'key'",
        "segfaults": "crashed its process (Segmentation fault)",
        "hangs": "timed out",
    }
    assert set(tuning.failures) == set(reasons)
    assert [name for name, reason in reasons.items() if reason not in tuning.failures[name]] == []
    assert "of test_operation.py" in tuning.failures["hangs"]
    assert set(tuning.results.contender) == {"reference", "whole_blocks[block=1]", "adds"}
    assert set(tuning.results.block.dropna()) == {1} and {1, 300} <= set(tuning.results.n)
    assert {c.name for c in perflab.explain(double, randn(9)).candidates if c.rejected} == set(reasons)
    with pytest.raises(perflab.InputError, match="failed in tuning"):
        double(randn(9), kernel="last_size")


def test_check_with_scalars_tuples_and_a_function_that_cannot_be_pickled():
    def inputs(n, dtype):
        return np.arange(n, dtype=dtype), 3

    @perflab.operation(inputs=inputs, sizes={"n": [1, 7], "dtype": [np.int32, np.int64]})
    def divide(x, by, offset=0):
        return x // by + offset, int((x % by).sum())

    absolute = ctypes.CDLL(None).abs
    divide.kernel(lambda a, b: (a // absolute(-b), int(sum(a % b))), name="in_c")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        divide.check()
        divide.kernel(lambda x, by: (x // by, len(x) - 1 + (x.dtype == np.int64)), name="guess")
        with pytest.raises(perflab.WrongAnswerError, match="guess on n=1, dtype=int64, in result 1, is off"):
            divide.check()
    assert divide(np.arange(5), by=3, kernel="in_c")[1] == 4
    with pytest.raises(perflab.InputError, match="does not take these arguments"):
        divide(np.arange(5), 3, 1, kernel="in_c")


def matrices(m, n, k):
    return np.empty((m, k)), np.empty((k, n))


COSTS = {
    "reference": lambda m, n, k: 1e-6 + 1e-9 * m * n * k,
    "packed[tile=4]": lambda m, n, k: 2e-5 + 2e-9 * k * (m + n) + 2e-10 * m * n * k,
    # It falls out of a cache, which no product of the sizes can show.
    "packed[tile=8]": lambda m, n, k: 4e-5 + 1e-10 * m * n * k * (5 if n * k > 20_000 else 1),
}


@pytest.fixture(scope="module")
def product():
    operation = perflab.operation(lambda a, b: a @ b, inputs=matrices, sizes=dict.fromkeys("mnk", (1, 512)), name="<b>")
    operation.kernel(lambda a, b, tile: a @ b, name="packed", params={"tile": [4, 8]})
    return operation, tuned_on(operation, COSTS, matrices)


def test_the_model_chooses_well_on_new_sizes_and_says_so(product):
    (operation, tuning), rng, ratios = product, np.random.default_rng(5), []
    for size in np.exp(rng.uniform(0, np.log(512), (100, 3))).round().astype(int).tolist():
        times = {name: cost(*size) for name, cost in COSTS.items()}
        ratios.append(times[perflab.explain(operation, *matrices(*size)).chosen] / min(times.values()))
    assert np.exp(np.log(ratios).mean()) < 1.03
    table = tuning.results[tuning.results.held_out]
    regret = table[table.chosen].set_index("layer").seconds / table.groupby("layer").seconds.min()
    assert tuning.regret == pytest.approx(np.exp(np.log(regret).mean()))
    assert 1 <= tuning.regret < 1.05 < 1.2 < tuning.single_regret


def test_the_summary_says_how_many_times_faster_with_an_interval_and_names_no_fitted_term(product):
    double = doubling((1, 1000))
    double.kernel(lambda x: x + x, name="fast")
    tuning = tuned_on(double, {"reference": lambda n: 3e-8 * n, "fast": lambda n: 1e-8 * n}, count=120)
    low, high = tuning.speedup_interval
    assert 2.9 < low < 3 < high < 3.1 and low < tuning.speedup < high
    assert f"{tuning.speedup:.2f} times as fast as the reference (95% interval: {low:.2f} to {high:.2f})" in repr(
        tuning
    )
    once = tuned_on(doubling([5]), {"reference": lambda n: 1e-6}, count=1)
    assert "1.00 times as fast as the reference (too few samples for an interval)" in repr(once)
    for plan in (
        perflab.explain(product[0], *matrices(9, 9, 9)),
        perflab.explain(perflab.conv2d, *[randn(1, 1, 3, 3)] * 2),
    ):
        assert [c.reason() for c in plan.candidates if c.terms] == [c.summary for c in plan.candidates if c.terms] != []


def test_the_figures(product):
    tuning = product[1]
    (crossover,) = tuning.times("m").layout.annotations[:1]
    assert crossover.text.startswith("packed[tile=") and 30 < 10**crossover.x < 90  # The costs cross at m = 56.
    assert {trace.name for trace in tuning.winners("n", "k").data} == set(COSTS)
    assert [list(trace.x) for trace in tuning.effect("tile").data] == [["4", "8"]] * 3
    assert sum(len(trace.x) for trace in tuning.predictions().data[:-1]) == tuning.results.held_out.sum()
    assert "<b>" not in tuning.times().layout.title.text + tuning._repr_html_()
    with pytest.raises(perflab.InputError, match="m, n, k"):
        tuning.times("rows")


def test_a_call_follows_the_plan_and_says_when_it_is_outside_the_range():
    double, ran = doubling((10, 1000)), []
    double.kernel(lambda x: ran.append(len(x)) or x + x, name="large", work=lambda x: x.size)
    double(randn(900))
    assert ran == []
    tuning = tuned_on(double, {"reference": lambda n: 1e-8 * n, "large": lambda n: 1e-6 + 1e-10 * n})
    assert tuning.winners().layout.annotations[0].text.startswith("large from") and not tuning.effect().data
    for n in (20, 900, 20, 900):
        assert (double(randn(n)) == randn(n) * 2).all()
    with pytest.warns(perflab.TuningWarning, match="n is above 10 to 1000"):
        double(randn(5000))
    for other in (randn(900, dtype=np.float64), randn(1800)[::2], randn(30, 30), np.ma.array(randn(900))):
        with pytest.warns(perflab.TuningWarning, match="so the reference runs"):
            double(other)
    assert ran == [900, 900]


def test_a_tuning_on_squares_and_one_flag_value_does_not_cover_others():
    def square(n):
        return np.ones((n, n)), 1

    total = perflab.operation(lambda x, axis: x.sum(axis), inputs=square, sizes={"n": (1, 50)})
    tuned_on(total, {"reference": lambda n: 1e-6}, square, count=20)
    assert perflab.explain(total, *square(9)).notes == ()
    (note,) = perflab.explain(total, np.ones((9, 8)), 0).notes
    assert "x.shape[1] is not equal to x.shape[0]; axis is below 1 to 1" in note


def test_a_candidate_lapses_when_what_it_calls_is_replaced():
    scope = {}
    exec("def helper(x): return x + x\ndef fast(x): return helper(x)", scope)
    double = doubling()
    double.kernel(scope["fast"])
    tuned_on(double, {"reference": lambda n: 2e-6, "fast": lambda n: 1e-6}, count=40)
    assert double(np.ones(9, "f4"))[0] == 2 and perflab.explain(double, randn(9)).chosen == "fast"
    exec("def helper(x): return x + 5", scope)
    with pytest.warns(perflab.TuningWarning, match="Edited or added since.*fast"):
        assert double(np.ones(9, "f4"))[0] == 2


BLOCK = 4


def test_the_export_chooses_as_the_operation_does_without_perflab(tmp_path):
    double, sizes = doubling((1, 1000)), [1, 7, 8, 64, 333, 400, 999, 1000]
    with pytest.raises(perflab.InputError, match="tune"):
        double.export(tmp_path / "chooser.py")
    double.kernel(lambda x: x + x, name="plain")
    double.kernel(
        lambda x, unroll: x + x,
        name="fours",
        params={"unroll": [2]},
        rejects=lambda x, unroll: len(x) % (BLOCK * unroll) > 0,
    )
    tuned_on(double, {"reference": lambda n: 1e-8 * n, "plain": lambda n: 1e-6, "fours[unroll=2]": lambda n: 5e-7})
    double.export(tmp_path / "chooser.py")
    printed = python(
        f"""
        import json, sys, numpy as np
        sys.modules["perflab"] = None
        from chooser import choose
        print(json.dumps([choose(np.ones(n, "f4")) for n in {sizes}] + [choose(np.ones(1000, "i4"))]))
        """,
        cwd=tmp_path,
    )
    chosen = [perflab.explain(double, randn(n)).chosen for n in sizes]
    assert json.loads(printed) == [*chosen, "reference"] and len(set(chosen)) == 3


SCRIPT = """
import os, time, numpy as np, perflab

@perflab.operation(inputs=lambda n: (np.ones(n),), sizes={"n": list(range(1, 13))})
def double(x):
    time.sleep(0.002)
    return x * 2

@double.kernel
def quick(x):
    if len(x) == 9 and not os.path.exists("stopped"):
        os.mkdir("stopped")
        time.sleep(600)
    return x + x
"""
TUNE = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
perflab.tuning.search.MAX_SIZES = 12
print(len(double.tune(600, timeout=600, out="results.jsonl").results))
"""


@pytest.mark.slow
def test_a_tuning_resumes_after_ctrl_c_is_found_again_and_lapses(tmp_path, cache):
    def run():
        command = [sys.executable, "-c", SCRIPT + TUNE]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    first = run()
    while not (tmp_path / "stopped").exists() and first.poll() is None:
        time.sleep(0.05)
    first.send_signal(signal.SIGINT)
    # The worker has this pipe too, so it must have ended.
    assert "KeyboardInterrupt" in first.communicate(timeout=60)[1]
    printed, progress = run().communicate()
    assert "with 8 sizes done" in progress and printed == "24\n"
    assert sorted(set(perflab.load_results(tmp_path / "results.jsonl").n)) == list(range(1, 13))

    def chosen_by(script):
        scope = {"__name__": "__main__"}
        exec(script, scope)
        return perflab.explain(scope["double"], np.ones(5)).chosen

    assert chosen_by("# A comment is no edit.\n" + SCRIPT) == "quick"
    assert chosen_by(SCRIPT.replace("x + x", "2 * x")) == chosen_by(SCRIPT.replace("x * 2", "2 * x")) == "reference"
    (stored,) = (cache / "operations").glob("*.json")
    stored.write_bytes(stored.read_bytes()[:-9])
    with pytest.warns(perflab.TuningWarning, match="cannot be used"):
        assert chosen_by(SCRIPT) == "reference"


def test_a_candidate_that_is_far_behind_is_not_run_on_larger_sizes():
    findings = Findings(Sizes({"n": (1, 10_000)}), Journal())
    for n in (10, 100):
        rounds = {"reference": [[1e-8 * n**2]], "cubic": [[1e-7 * n**3]], "starts_a_pool": [[0.01]]}
        findings.trials.append(Trial({"n": n}, "", {}, "", "", {}, rounds=rounds))
    assert findings.hopeless("cubic", {"n": 10_000}, fastest=1.0, affordable=1.0) > 100
    assert findings.hopeless("starts_a_pool", {"n": 200}, fastest=4e-4, affordable=1.0) == 0.01
    assert findings.hopeless("starts_a_pool", {"n": 10_000}, fastest=1.0, affordable=1.0) is None


def test_the_search_keeps_to_its_budget_and_still_reaches_the_ends(monkeypatch):
    clock, findings = [0.0], Findings(Sizes({"n": (1, 100_000)}), Journal())
    monkeypatch.setattr(search, "MAX_SIZES", 700)
    monkeypatch.setattr(search.time, "monotonic", lambda: clock[0])
    for point in search.Search(findings, 10).points():
        call = 4e-6 * point["n"]
        findings.trials.append(Trial(point, "", {}, "", "", {}, 0.02 + 7 * call, rounds={"reference": [[call]]}))
        clock[0] += findings.trials[-1].seconds
    sizes = [trial.point["n"] for trial in findings.trials]
    assert 9 < clock[0] < 10 + search.GRACE_SECONDS and max(sizes) == 100_000 and len(sizes) > 60


def test_a_candidate_gets_the_references_defaults():
    scale = perflab.operation(lambda x, by=2: x * by, inputs=vector, sizes={"n": [1]})
    scale.kernel(lambda x, by: x * by, name="none")
    scale.kernel(lambda x, by=5: x * by, name="other")
    scale.kernel(lambda a, b: a * b, name="renamed")
    assert [scale(3, kernel="none"), scale(3, kernel="other"), scale(3, by=4, kernel="renamed")] == [6, 6, 12]


def test_a_torch_candidate_gives_the_callers_kind_of_array():
    torch = pytest.importorskip("torch")
    double = doubling()
    perflab.register(lambda x: torch.as_tensor(x) * 2, operation=double, name="in_torch")
    double.kernel(lambda x: np.asarray(x) * 2, name="in_numpy")
    assert type(double(randn(3), kernel="in_torch")) is np.ndarray
    assert torch.equal(double(torch.ones(3), kernel="in_numpy"), torch.full((3,), 2.0))


def test_a_cupy_candidate_gets_arrays_on_the_device(gpu):
    double, seen = doubling(), []
    double.kernel(lambda x: seen.append(type(x).__module__) or x, name="there", device="cuda")
    np.testing.assert_array_equal(double(randn(5), kernel="there"), randn(5))
    assert seen[0].startswith("cupy")
    with pytest.warns(perflab.TuningWarning, match="checked on such a call on 'cuda', so the reference runs"):
        np.testing.assert_array_equal(double(randn(5), device="cuda"), randn(5) * 2)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: doubling((5, 1)), r"sizes\['n'\] must be a pair"),
        (lambda: doubling((1, 2, 3)), r"sizes\['n'\] must be a pair"),
        (lambda: doubling([]), "1 to 100,000 values"),
        (lambda: perflab.operation(abs, inputs=vector, sizes={"m": (1, 2)}), "inputs must take the sizes m"),
        (lambda: perflab.operation(abs, inputs=vector, sizes={"n": (1, 2)}, rtol=-1), "rtol"),
        (lambda: doubling().kernel(lambda x: x), "A lambda needs"),
        (lambda: doubling().kernel(vector, name="reference"), "taken by the reference"),
        (lambda: doubling().kernel(vector, params={"block": [1]}), "params do not fit"),
        (lambda: doubling().kernel(judged, params={"a": range(99), "b": range(99)}), "limit is 256"),
        (lambda: doubling().kernel(abs, work=lambda n: n), "n is a size"),
        (lambda: doubling().tune(0), "seconds"),
        (lambda: doubling()(randn(3), kernel="fast"), "Eligible kernels: reference"),
        (lambda: perflab.operation(abs, inputs=lambda n: 1 / 0, sizes={"n": [1]}).check(), "inputs on n=1 raised Zero"),
    ],
    ids=range(13),
)
def test_bad_definitions(define, message):
    with pytest.raises(perflab.InputError, match=message):
        define()
