"""`perflab.timeit` checks before it times, and times only the calls. Where a time matters, the clock is the test's."""

import copy
import functools
import math
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import perflab
from perflab.backends.cuda import arrays
from perflab.measure import timing
from perflab.measure.paired import CONFIDENCE, paired_speedup
from perflab.measure.timeit.arguments import Arguments
from perflab.measure.timeit.sampling import Sampler
from tests.helpers import randn

timeit = functools.partial(perflab.timeit, effort="quick")


@pytest.fixture(autouse=True)
def never_waits(monkeypatch):
    monkeypatch.setattr(timing, "wait_for_idle", lambda: None)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only when a test says so. `clock.taking(seconds)` is a function that takes that long."""

    def advance(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=0.0, advance=advance, taking=lambda seconds: lambda *_: advance(seconds))
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


@pytest.mark.parametrize("seconds", [2e-7, 1e-3, 30])
def test_short_and_long_calls_get_their_own_times_and_speedup(clock, seconds):
    results = timeit({"slow": clock.taking(4 * seconds), "fast": clock.taking(seconds)}).results
    assert list(results.contender) == ["slow", "fast"] and list(results.chosen) == [False, True]
    assert list(results.seconds) == pytest.approx([4 * seconds, seconds])
    assert list(results.speedup) == pytest.approx([1, 4])
    assert 3.9 < results.speedup_low[1] < 4 < results.speedup_high[1] < 4.1


def test_reading_the_clock_is_shared_among_many_short_calls(clock, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: clock.advance(1e-7) or clock.now)
    assert timeit(clock.taking(1e-7)).results.seconds[0] == pytest.approx(1e-7, rel=0.01)


def test_a_long_call_is_made_few_times_and_takes_no_rounds_from_the_others(clock):
    results = perflab.timeit([clock.taking(0.001), clock.taking(10)]).results
    assert list(map(len, results.rounds)) == [12, 4]
    assert clock.now < 75


@pytest.mark.parametrize("compiling_call", [0, 1])
def test_compiling_is_left_out(clock, compiling_call):
    calls = iter(range(10**6))
    results = timeit([clock.taking(1e-3), lambda: clock.advance(5 if next(calls) == compiling_call else 1e-3)]).results
    assert np.concatenate(results.rounds[1]) == pytest.approx(1e-3)


def test_contenders_alternate_so_that_drift_is_no_speedup(clock):
    def slowing():
        clock.advance(1e-3 * (1 + 10 * clock.now))

    results = perflab.timeit([slowing, slowing]).results
    assert results.rounds[0][-1][-1] > 2 * results.rounds[0][0][0]
    assert results.speedup[1] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("rounds", [3, 12])
def test_the_interval_holds_the_truth_at_its_stated_rate(rounds):
    rng = np.random.default_rng(0)
    speedups = [paired_speedup(*(rng.lognormal(0, 0.2, (2, rounds, 2)) * [[[3]], [[1]]])) for _ in range(1000)]
    assert np.mean([each.low < 3 < each.high for each in speedups]) == pytest.approx(CONFIDENCE, abs=0.025)


def test_restoring_is_outside_the_timed_span(clock, monkeypatch):
    def doubles(x):
        x *= 2
        clock.advance(1e-6)

    restore = Arguments.restore
    monkeypatch.setattr(Arguments, "restore", lambda self: clock.advance(1e-3) or restore(self))
    assert timeit(doubles, np.ones(3)).results.seconds[0] == pytest.approx(1e-6)


@dataclass
class Particles:
    places: np.ndarray
    steps: int = 0


def step(particles):
    particles.places += 1
    particles.steps += 1


class PickledAsACopy(Particles):
    def __getstate__(self):
        return {"places": self.places.copy()}


def reshape(x):
    x.resize((3, 2))


WRITES = {
    "array": (lambda: np.arange(6.0), lambda x: x.__iadd__(1)),
    "shape": (lambda: np.arange(6.0), reshape),
    "dates": (lambda: np.array(["2020", "2010"], "M8[Y]"), np.ndarray.sort),
    "objects": (lambda: np.array(["b", "a"], object), np.ndarray.sort),
    "records": (lambda: np.array([(2, 1.0), (1, 2.0)], "i4,f8"), np.ndarray.sort),
    "masked": (lambda: np.ma.array([1.0, 2.0], mask=[0, 1]), lambda x: x.__setitem__(0, np.ma.masked)),
    "list": (lambda: [3, 1, 2], list.sort),
    "set": (lambda: {1, 2}, set.pop),
    "bytearray": (lambda: bytearray(b"ab"), bytearray.reverse),
    "nested": (lambda: {"w": [np.ones(2)]}, lambda state: state["w"][0].fill(3)),
    "dataclass": (lambda: Particles(np.zeros(2)), step),
    "own pickling": (lambda: PickledAsACopy(np.zeros(2)), lambda particles: particles.places.fill(1)),
    "frame": (lambda: pd.DataFrame({"a": [2, 1], "b": ["x", "y"]}), lambda f: f.loc.__setitem__((0, "a"), 5)),
    "sparse": (lambda: scipy.sparse.csr_array(np.eye(2)), lambda m: m.data.fill(2)),
}


@pytest.mark.parametrize("kind", WRITES)
def test_each_call_gets_the_arguments_as_given_and_the_callers_are_not_changed(kind):
    make, write = WRITES[kind]
    argument, seen = make(), set()

    def writes(value):
        seen.add(f"{value!r}{value}")
        write(value)

    timeit([writes, writes], argument)
    assert seen == {f"{argument!r}{argument}"} == {f"{make()!r}{make()}"}
    with pytest.raises(perflab.WrongAnswerError, match="leaves argument 1 as it was"):
        timeit([writes, lambda value: None], argument)


def test_a_random_generator_and_numbas_containers_are_put_back_too():
    rng, drawn = np.random.default_rng(0), set()
    timeit([lambda rng: drawn.add(rng.random())] * 2, rng)
    assert drawn == {rng.random()}

    items, lengths = numba.typed.List([1, 2]), set()
    timeit([lambda items: lengths.add((type(items), len(items))) or items.append(3)] * 2, items)
    assert lengths == {(type(items), 2)} and len(items) == 2


def test_a_function_that_begins_to_write_later_is_timed_again(clock):
    calls = iter(range(10**6))

    def quick_once_sorted(x):
        clock.advance(1e-3 if x[0] > x[1] else 1e-4)
        if next(calls) > 3:
            x.sort()

    assert timeit(quick_once_sorted, np.array([2, 1])).results.seconds[0] == pytest.approx(1e-3)


def test_the_copies_keep_strides_alignment_flags_and_overlaps(tmp_path):
    base = randn(40, 60)
    mapped = np.memmap(tmp_path / "mapped", np.float32, "w+", shape=4)
    given = base, base, base[1:, ::-3].T, np.broadcast_to(base[0], (5, 60)), randn(2000)[1:], np.array(1.0), mapped

    def layout(*views):
        overlaps = [np.shares_memory(views[0], view) for view in views]
        return (
            views[0] is views[1],
            overlaps,
            [(v.shape, v.strides, v.flags.writeable, v.ctypes.data % 64) for v in views],
        )

    copies = Arguments(given).values
    assert layout(*copies) == layout(*given)
    for ours, theirs in zip(copies, given, strict=True):
        assert np.array_equal(ours, theirs) and not np.shares_memory(ours, theirs)


def sorts_in_place(x):
    x.sort()
    return x


def test_one_may_work_in_place_where_another_copies():
    x = randn(50)
    assert timeit([np.sort, sorts_in_place], x).notes == [
        "sorts_in_place writes to argument 1, and the reference does not."
    ]
    assert len(timeit([sorts_in_place, np.sort, np.ndarray.sort], x).results) == 3
    assert len(timeit([np.ndarray.sort, sorts_in_place], x).results) == 2
    assert "no answer to check" in repr(timeit([lambda: None, lambda: None]))


class Box:
    def __init__(self, value):
        self.value = value


X = randn(40, dtype=np.float64)
WRONG = {
    "values": (np.sin, np.cos, "is off"),
    "one element": (lambda x: x, lambda x: np.append(x[:-1], 0), r"worst element is \(39,\)"),
    "shape": (lambda x: x, lambda x: x[None], "shape"),
    "fewer digits": (lambda x: x, lambda x: x.astype(np.float32), "is off"),
    "nan": (np.sum, lambda x: math.nan, "is off"),
    "imaginary part": (lambda x: x * 1j, lambda x: x * 2j, "is off"),
    "large integers": (lambda x: 2**60, lambda x: 2**60 + 1, "is off"),
    "huge integers": (lambda x: [2**70], lambda x: [2**70 + 1], "gave"),
    "no result": (np.sin, lambda x: None, "gave None"),
    "a result": (lambda x: None, np.sin, "the reference None"),
    "in place": (lambda x: x.sort(), lambda x: x.fill(0), "in argument 1"),
    "only it writes": (lambda x: None, lambda x: x.fill(0), "writes to argument 1"),
    "beside a status": (lambda x: x.sort() or 0, lambda x: x.fill(0) or 0, "in argument 1"),
    "tuple": (lambda x: (x, 1), lambda x: (x, 2), r"at \[1\]"),
    "length": (lambda x: (x, x), lambda x: (x,), "1 items"),
    "dict": (lambda x: {"a": [x]}, lambda x: {"a": [-x]}, r"at \['a'\]\[0\]"),
    "keys": (lambda x: {"a": 1}, lambda x: {"b": 1}, "the key 'b'"),
    "text": (lambda x: "a", lambda x: "b", "gave 'b'"),
    "object": (Box, lambda x: Box(-x), "is off"),
    "mask": (lambda x: np.ma.array(x * 0), lambda x: np.ma.array(x * 0, mask=True), "mask"),
    "index": (lambda x: pd.Series(x), lambda x: pd.Series(x, range(1, 41)), "index"),
    "unwritten": (np.zeros_like, lambda x: np.empty_like(x), "is off"),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_wrong_answer_is_refused_before_anything_is_timed(kind):
    right, wrong, message = WRONG[kind]
    calls = []
    with pytest.raises(perflab.WrongAnswerError, match=f"(?s)^mine.*{message}"):
        timeit({"theirs": lambda x: calls.append(1) or right(x), "mine": wrong}, X)
    assert len(calls) < 20
    assert len(timeit([right, lambda x: right(x)], X).results) == 2


def test_an_answer_that_changes_later_or_shares_a_buffer_is_refused():
    total, buffer = np.zeros(40), np.zeros(40)
    with pytest.raises(perflab.WrongAnswerError, match="from call to call"):
        timeit([np.copy, lambda x: np.add(total, x, out=total)], X)
    with pytest.raises(perflab.WrongAnswerError):
        timeit([lambda x: np.sin(x, out=buffer), lambda x: np.cos(x, out=buffer)], X)


def test_rounding_and_the_container_may_differ():
    x = randn(5000)
    x -= x.mean()
    timeit([np.sum, lambda x: float(np.cumsum(x)[-1])], x)
    timeit([np.square, lambda x: x.astype(float) ** 2, lambda x: [v * v for v in x.tolist()]], x[:50])
    timeit([lambda x: x / 3, lambda x: [v * (1 / 3) for v in x], lambda x: [0, *(x[1:] / 3)]], np.arange(50.0))
    timeit([lambda: np.eye(2), lambda: [[1, 0], [0, 1]], lambda: np.eye(2, dtype=bool)])
    timeit([lambda: np.arange(3), lambda: np.arange(3, dtype=np.int32), lambda: np.arange(3.0)])
    timeit([lambda: np.array([math.nan, math.inf])] * 2)


def test_a_formula_that_cancels_may_round_otherwise_but_not_be_wrong():
    def cancels(y, exp=np.exp):
        return 1 / (exp(y) - 1)

    y = np.geomspace(1e-5, 1, 200, dtype=np.float32)
    timeit([cancels, functools.partial(cancels, exp=lambda y: np.nextafter(np.exp(y), 9))], y)
    for wrong in ([cancels, lambda y: cancels(y) * 1.001], [lambda y: np.random.random(y.shape)] * 2):
        with pytest.raises(perflab.WrongAnswerError):
            timeit(wrong, y)


def test_a_fused_function_is_timed_once_it_has_compiled_and_settled(tmp_path, monkeypatch):
    def formula(x):
        return np.sqrt(x * x + 1) * x - x * 0.25 * (x + 2) * (x - 3)

    def take_round(sampler, original=Sampler.take_round):
        plan = perflab.explain(fused, *sampler.case.arguments.values)
        assert fused.stats.compiles and plan.is_settled
        original(sampler)

    monkeypatch.setenv("PERFLAB_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Sampler, "take_round", take_round)
    fused, x = perflab.fuse(formula), randn(1 << 20)
    assert not perflab.explain(fused, x).is_settled
    assert timeit([formula, fused], x).notes == []


@pytest.mark.parametrize("dtype", [float, int])
def test_an_out_that_holds_the_answer_does_not_hide_a_missing_write(dtype):
    def fills(x, out):
        out[:] = x * x

    def stops_short(x, out):
        out[:-1] = x[:-1] ** 2
        return out

    x = np.arange(9, dtype=dtype)
    for right in (fills, np.square):
        with pytest.raises(perflab.WrongAnswerError, match="already held the answer"):
            timeit([right, stops_short], x, out := x * x)
        assert timeit([right, lambda x, out: np.multiply(x, x, out)], x, out).notes == []
        assert np.array_equal(out, x * x)


def test_the_check_can_be_loosened_replaced_or_left_out():
    near = [np.sin, lambda x: np.sin(x) * 1.001]
    with pytest.raises(perflab.WrongAnswerError):
        timeit(near, X)
    for options in ({"rtol": 0.01}, {"atol": 0.01}, {"check": False}):
        assert len(timeit(near, X, **options).results) == 2
    with pytest.raises(perflab.WrongAnswerError):
        timeit(np.sin, X, reference=np.cos)
    assert list(timeit(np.random.random).results.contender) == ["random"]


@pytest.mark.parametrize("lazy", [lambda: (n for n in range(3)), lambda: {"a": map(str, "b")}, Future])
def test_a_lazy_result_is_refused(lazy):
    with pytest.raises(perflab.InputError, match="returns a lazy"):
        timeit(lazy, check=False)


@pytest.mark.slow
def test_tensors():
    torch = pytest.importorskip("torch")
    x, seen = torch.arange(12.0).reshape(3, 4).T[1:], set()

    def doubles(x):
        seen.add((x.stride(), x.sum().item()))
        x.mul_(2)

    timeit([doubles, lambda x: x.add_(x)], x)
    assert seen == {((1, 4), 54)} and x.sum() == 54
    timeit([torch.sin, lambda x: np.sin(x.numpy())], x)
    timeit([lambda x: x / 3, lambda x: x * 0.334], x.bfloat16())
    timeit([lambda x, out: torch.neg(x, out=out)] * 2, x, torch.empty(0))
    with pytest.raises(perflab.WrongAnswerError):
        timeit([doubles, lambda x: x.add_(1)], x)

    weight = torch.nn.Parameter(torch.ones(3))
    timeit([lambda w: (w * w).sum().backward(), lambda w: w.square().sum().backward()], weight)
    assert weight.grad is None
    with pytest.raises(perflab.WrongAnswerError, match="grad"):
        timeit([lambda w: (w * w).sum().backward(), lambda w: w.sum().backward()], weight)


def test_gpu_arrays_are_restored_checked_and_waited_for(gpu, clock, monkeypatch):
    host, queued, seen = randn(4, 6), [], set()
    x = arrays.upload(host)

    def synchronize():
        wait()
        clock.advance(sum(queued))
        queued.clear()

    def clears(x):
        seen.add(arrays.download(x).tobytes())
        arrays.copy(None, x)
        queued.append(1e-3)

    wait = gpu.synchronize_all
    monkeypatch.setattr(gpu, "synchronize_all", synchronize)
    assert list(timeit([clears, clears], x[1:, ::2]).results.seconds) == pytest.approx([1e-3, 1e-3])
    assert seen == {host[1:, ::2].tobytes()} and np.array_equal(arrays.download(x), host)
    outcome = timeit(lambda: queued.append(2e-3) or x)
    assert outcome.results.seconds[0] == pytest.approx(2e-3) and "on a GPU" in repr(outcome)
    with pytest.raises(perflab.WrongAnswerError):
        timeit([arrays.duplicate, lambda x: arrays.duplicate(x[::-1])], x)


def test_sizes_get_a_column_each_and_a_plot(clock):
    def inputs(rows, count, dtype):
        return None if (rows, count) == (10, 2) else np.ones((rows, count), dtype)

    sizes = {"rows": [1000, 10, 100], "count": [1, 2], "dtype": [np.float32]}
    contenders = [lambda x: clock.advance(x.size * 1e-4), functools.partial(clock.taking(1e-3))]
    outcome = timeit(contenders, inputs=inputs, sizes=sizes)
    table = outcome.results
    assert list(table.contender[:2]) == ["<lambda> #1", "<lambda> #2"] and set(table.dtype) == {"float32"}
    second = table[1::2]
    assert len(second) == 5 and list(second.speedup) == pytest.approx(list(second.rows * second["count"] / 10))
    times, _, _, speedups = outcome.plot().data[:4]
    assert times.x == (10, 100, 1000) and speedups.y == pytest.approx((1, 10, 100))
    assert outcome.plot("dtype").data[0].x == ("float32",)
    with pytest.raises(perflab.InputError, match="size must be one of"):
        outcome.plot("columns")
    assert repr(outcome).splitlines()[2].split()[:8] == ["1000", "1", "float32", "<lambda>", "#2", "1.00", "ms", "100"]


def test_a_users_text_stays_text():
    name = "<img src=x>$a$\x1b[2J"
    outcome = timeit({name: len, "b": len}, inputs=lambda **sizes: "a", sizes={name: [name], f"{name}2": [name]})
    assert "\x1b" not in repr(outcome) and "<img src=x>" in repr(outcome)
    for shown in (outcome._repr_html_(), outcome.plot().to_json(), timeit({name: len}, "").plot().to_json()):
        assert "img src=x" in shown and not any(markup in shown for markup in ("<img", "\\u003cimg", "$a$"))
    assert repr(copy.deepcopy(outcome)) == repr(outcome)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([X], {}, r"not timeit\(f\(x\)\)"),
        ([[]], {}, "at least one function"),
        ([{"a": len, "b": 3}], {}, "contender 2 must be a function"),
        ([len, X], {"inputs": tuple}, "not both"),
        ([len], {"sizes": {"n": [1]}}, "sizes needs inputs"),
        ([len], {"inputs": X}, "inputs must be a function"),
        ([len], {"inputs": lambda n: X, "sizes": {"m": [1]}}, "must take the names in sizes"),
        ([len], {"inputs": lambda n: X, "sizes": [1]}, "sizes must map"),
        ([len], {"inputs": lambda n: X, "sizes": {"n": 1}}, "must be a list"),
        ([len], {"inputs": lambda n: None, "sizes": {"n": [1]}}, "nothing to time"),
        ([len], {"inputs": lambda seconds: X, "sizes": {"seconds": [1]}}, "cannot be named"),
        ([len], {"inputs": dict, "sizes": dict.fromkeys("ab", range(200))}, "40,000 combinations"),
        ([len, X], {"effort": "high"}, "effort must be one of"),
        ([len, X], {"rtol": -1}, "rtol must be"),
        ([len, X], {"reference": len, "check": False}, "would be ignored"),
        ([len, (n for n in "a")], {}, "argument 1, of type generator, cannot be copied"),
        ([[threading.Lock] * 2], {}, "cannot be compared"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(perflab.InputError, match=message):
        timeit(*arguments, **options)


def test_a_contenders_own_error_says_where_it_happened():
    with pytest.raises(IndexError, match="ran third on n=2"):
        timeit({"third": lambda x: x[2]}, inputs=lambda n: np.ones(n), sizes={"n": [3, 2]})
