"""A check passes only what it has shown: each element by itself, on repeated calls, fresh values and spoilt memory."""

import numba
import numpy as np
import pytest
import scipy.signal
import scipy.special

import perflab
from perflab.backends.cuda import arrays, device
from perflab.cudalab.timing import timed
from perflab.measure.checking import check_answer
from perflab.ops.conv.op import CONV2D
from perflab.ops.conv.samples import awkward
from perflab.workloads.workload import Layer, Workload
from tests.helpers import ar, randn
from tests.tuning.helpers import checked_here, doubling, judged, read_only, vector, with_element

pytestmark = pytest.mark.usefixtures("cache")

SCORES = with_element(randn(2000), 7, 0.14)
PLACES = np.arange(2000)
WITH_LARGE_ONES = {
    "one fill": lambda x: np.where(PLACES == 0, np.float32(-1e9), x),
    "half filled": lambda x: np.where(PLACES % 2, x, np.float32(-1e9)),
    "all but one filled": lambda x: np.where(PLACES == 7, x, np.float32(-1e4)),
    "the least float": lambda x: np.where(PLACES < 9, x, np.finfo(x.dtype).min),
    "mostly large values": lambda x: np.where(PLACES < 9, x, x * np.float32(1e9)),
    "zeros beside fills": lambda x: np.where(PLACES < 9, 0, -1e9).astype(x.dtype),
}


@pytest.mark.parametrize("error", [1000, 0.001])
@pytest.mark.parametrize("case", WITH_LARGE_ONES)
def test_large_elements_do_not_hide_an_error_in_a_small_one(case, error):
    right = WITH_LARGE_ONES[case](SCORES)
    with pytest.raises(perflab.WrongAnswerError, match=r"in 1 of 2,000 elements.*\(7,\)"):
        judged(with_element(right, 7, right[7] + error), WITH_LARGE_ONES[case], SCORES.copy())


@pytest.mark.parametrize("case", [case for case in WITH_LARGE_ONES if case != "mostly large values"])
def test_nor_does_a_fill_in_a_benchmarks_check(case):
    right = WITH_LARGE_ONES[case](SCORES)
    with pytest.raises(perflab.WrongAnswerError, match=r"\(7,\)"):
        check_answer("it", with_element(right, 7, right[7] + 0.01), right.astype(np.float64), 2e-5)


def test_a_mask_of_floats_is_not_rounded_into_its_fill():
    def masked(x, mask):
        return np.where(mask == 1, x, np.float32(-1e9))

    mask = (PLACES % 2).astype(np.float32)
    with pytest.raises(perflab.WrongAnswerError, match=r"\(7,\)"):
        judged(with_element(masked(SCORES, mask), 7, 1000), masked, SCORES.copy(), mask)


def test_a_tie_is_not_rounded_to_the_other_side():
    halves = np.arange(20, dtype=np.float32) / 2
    with pytest.raises(perflab.WrongAnswerError):
        judged(np.floor(halves + 0.5), np.round, halves)


def timed_against(reference, candidate, values, **options):
    op = perflab.operation(reference, inputs=lambda n: values.copy(), sizes={"n": [1]}, **options)
    op.kernel(candidate, name="mine")
    return perflab.benchmark(op, effort="quick", progress=False)


@pytest.mark.parametrize("writes", [(), ("y",)])
def test_a_reference_that_cancels_allows_for_its_own_rounding_and_no_more(writes):
    def cancels(y):
        return np.subtract(np.exp(y), 1, out=y if writes else None)

    def exact(y, factor=1):
        return np.multiply(np.expm1(y), factor, out=y if writes else None)

    y = randn(500) / 1000
    assert len(timed_against(cancels, exact, y, writes=writes)) == 2
    with pytest.raises(perflab.WrongAnswerError):
        timed_against(cancels, lambda y: exact(y, 1.01), y, writes=writes)


def test_a_reference_that_misreads_a_wider_type_allows_for_nothing():
    def reads_memory(x):
        return np.frombuffer(x.tobytes(), np.float32, len(x))

    with pytest.raises(perflab.WrongAnswerError):
        perflab.timeit([reads_memory, lambda x: x * 1.01], np.linspace(0.1, 0.9, 50, dtype=np.float32), effort="quick")


def test_a_benchmark_names_the_candidate_that_raised():
    with pytest.raises(AttributeError, match="while perflab checked mine on 'n=1'"):
        timed_against(lambda x: x, lambda x: x.missing, SCORES)


def backwards(a, b):
    return sum(a[:, [k]] * b[k] for k in reversed(range(len(b))))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.float32(0.7978845) * (x + np.float32(0.044715) * x**3)))


def gelu_by_sigmoid(x):
    return x * scipy.special.expit(np.float32(1.595769) * (x + np.float32(0.044715) * x**3))


A, B = randn(100, 300) * 1e4, randn(300, 200, seed=1)
HONEST = {
    "a product": (np.matmul, backwards, A, B),
    "a product of whole numbers": (lambda a: a @ B, lambda a: backwards(a, B), A.round()),
    "a product of integers": (lambda a: a @ B, lambda a: backwards(a, B), A.clip(-3e4, 3e4).astype(np.int16)),
    "a clipped product": (lambda a, b: (a @ b).clip(0), lambda a, b: backwards(a, b).clip(0), A, B),
    "rows that sum to zero": (lambda a: a.sum(1), lambda a: a.cumsum(1)[:, -1], A - A.mean(1, keepdims=True)),
    "a filter by FFT": (np.convolve, scipy.signal.fftconvolve, randn(20_000), randn(2000, seed=1)),
    "a tail that cancels": (gelu, gelu_by_sigmoid, 3 * randn(100_000)),
}


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_candidate_may_round_differently(case):
    reference, candidate, *arguments = HONEST[case]
    assert judged(candidate(*arguments), reference, *(each.copy() for each in arguments)) > 0


def failures_of(operation):
    with pytest.raises(perflab.WrongAnswerError) as raised:
        operation.check()
    return {line.split()[1]: line for line in str(raised.value).splitlines()}


@pytest.mark.slow
def test_a_candidate_that_is_right_only_once_fails():
    scale = perflab.operation(np.multiply, inputs=lambda n: (randn(n), np.ones(n, "f4")), sizes={"n": [5, 3000]})
    workspaces, answers, weights, outputs = {}, {}, {}, {}

    @scale.kernel
    def accumulates(x, weight):
        total = workspaces.setdefault(len(x), np.zeros_like(x))
        total += x * weight
        return total.copy()

    @scale.kernel
    @numba.njit
    def adds_into_empty_memory(x, weight):
        workspace = np.empty(40_000_000, np.uint8)
        return x * weight + np.float32(workspace[-9])

    scale.kernel(lambda x, weight: answers.setdefault((id(x), len(x)), x * weight).copy(), name="remembers")
    scale.kernel(lambda x, weight: x * weights.setdefault(len(x), weight.copy()), name="packs_once")
    scale.kernel(lambda x, weight: x.copy(), name="ignores_weight")
    scale.kernel(lambda x, weight: np.multiply(x, weight, outputs.setdefault(len(x), x.copy())), name="one_output")
    scale.kernel(lambda x, weight: weight * x, name="honest")
    reasons = {
        "accumulates": "called again",
        "adds_into_empty_memory": "on n=5 is off",
        "remembers": "fresh values",
        "packs_once": "fresh values",
        "ignores_weight": "fresh values",
        "one_output": "overwrote its first result",
    }
    failures = failures_of(scale)
    assert set(failures) == set(reasons)
    assert [name for name, reason in reasons.items() if reason not in failures[name]] == []


@pytest.mark.parametrize(
    "inputs",
    [
        lambda n: (np.arange(n),),
        lambda n: (randn(n) > 0,),
        lambda n: (read_only(randn(n)),),
        lambda n: (np.random.rand(n),),
    ],
    ids=["integers", "booleans", "read-only", "unseeded"],
)
def test_fresh_values_are_found_for_any_array(inputs):
    total, answers = perflab.operation(lambda x: x.cumsum(), inputs=inputs, sizes={"n": [50]}), {}
    total.kernel(lambda x: answers.setdefault(len(x), x.cumsum()), name="remembers")
    with pytest.raises(perflab.WrongAnswerError, match="fresh values"):
        checked_here(total, {"n": 50})


def test_a_candidate_may_rely_on_what_inputs_always_gives_and_may_return_a_view():
    def inputs(n):
        return np.sort(randn(n)), scipy.special.softmax(randn(n)), np.tril(randn(n, n)), np.arange(n) % 3

    def reference(ordered, shares, lower, labels):
        return ordered.max(), shares / shares.sum(), lower.sum(1), np.bincount(labels), lower.T.copy()

    def relying(ordered, shares, lower, labels):
        return ordered[-1], shares, np.tril(lower).sum(1), np.bincount(labels[::-1]), lower.T

    operation = perflab.operation(reference, inputs=inputs, sizes={"n": (1, 99)})
    operation.kernel(relying)
    assert all(checked_here(operation, {"n": n}) < 1e-6 for n in range(1, 20))


def test_a_file_that_inputs_maps_is_never_given_other_values(tmp_path):
    np.save(tmp_path / "data.npy", randn(20))
    mapped, seen = np.load(tmp_path / "data.npy", mmap_mode="r+"), set()
    double = perflab.operation(lambda x: x * 2, inputs=lambda n: (mapped[:n],), sizes={"n": [20]})
    double.kernel(lambda x: seen.add(x.tobytes()) or x + x, name="adds")
    checked_here(double, {"n": 20})
    assert seen == {randn(20).tobytes()}


def test_a_search_may_rely_on_its_table_being_in_order():
    def inputs(n, queries):
        totals = np.cumsum(abs(randn(n)))
        return totals / totals[-1], np.random.default_rng(n).random(queries, np.float32)

    search = perflab.operation(
        lambda table, x: table.searchsorted(x), inputs=inputs, sizes=dict.fromkeys(("n", "queries"), (1, 99))
    )
    search.kernel(lambda table, x: (table[:, None] < x).sum(0), name="counts")
    sizes = 1, 2, 3, 8, 9, 40
    assert not any(checked_here(search, {"n": n, "queries": m}) for n in sizes for m in sizes)


@pytest.fixture
def pool(emulator):
    cupy = device.current().cupy
    arrays.upload(ar(9))
    assert arrays.download(cupy.empty(9, "f4")).tolist() == ar(9).tolist()
    return cupy


@pytest.mark.emulated
def test_a_gpu_candidate_cannot_pass_on_what_the_pool_still_holds(pool):
    def right(x):
        return arrays.upload(arrays.download(x) * 2)

    def unwritten(x):
        right(x)
        return pool.empty(x.shape, x.dtype)

    for inputs in (vector, lambda n: (arrays.upload(randn(n)),)):
        double = perflab.operation(right, inputs=inputs, sizes={"n": [9]}) if inputs is not vector else doubling([9])
        double.kernel(right, device="cuda")
        assert checked_here(double, {"n": 9}) == 0
        double.kernel(unwritten, device="cuda")
        with pytest.raises(perflab.WrongAnswerError, match="unwritten on n=9 is off in 9 of 9"):
            checked_here(double, {"n": 9})


def benchmarked(monkeypatch, spoil, **options):
    """With every kernel's call replaced by what `spoil` makes of it."""
    call = CONV2D.call
    monkeypatch.setattr(CONV2D, "call", lambda *given: lambda kernel: spoil(lambda: call(*given)(kernel=kernel)))
    perflab.benchmark(Workload("w", (Layer("first", 1, next(awkward(2))),)), effort="quick", peers=False, **options)


def test_a_benchmark_checks_on_fresh_values(monkeypatch):
    answers = {}
    with pytest.raises(perflab.WrongAnswerError, match="on 'first', with fresh values"):
        benchmarked(monkeypatch, lambda call: answers.setdefault("first", call()))


@pytest.mark.emulated
@pytest.mark.usefixtures("brief")
def test_a_benchmark_on_the_gpu_cannot_pass_on_what_the_pool_still_holds(pool, monkeypatch):
    def unwritten(call):
        right = call()
        shape, strides, size = right.shape, right.strides, right.nbytes
        del right
        return pool.ndarray(shape, "f4", pool.cuda.alloc(size), strides)

    with pytest.raises(perflab.WrongAnswerError, match=r"on 'first' is off.*e\+38"):
        benchmarked(monkeypatch, unwritten, device="cuda")


class Variant:
    """What the check reads of a variant's record."""

    kernel, as_written, group = "scale", False, ()

    def __init__(self, bound):
        self.bound = bound


@pytest.mark.emulated
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_variant_of_a_bound_cannot_pass_on_the_last_ones_output(pool, is_shared):
    shared = arrays.upload(ar(8) * 0)

    def writing(count):
        def run():
            out = shared if is_shared else pool.empty(8, "f4")
            arrays.transfer(ar(count), out[:count])
            return out

        return run

    with pytest.raises(perflab.WrongAnswerError, match="scale at a bound of 256"):
        timed({Variant(512): writing(8), Variant(256): writing(6)})
    assert np.isfinite(arrays.download(shared)).all()


def test_a_masked_result_is_held_to_its_mask():
    x = randn(50)
    judged(np.ma.masked_less(x, 0), lambda x: np.ma.masked_less(x, 0), x)
    for wrong in (x.copy(), np.ma.masked_greater(x, 0)):
        with pytest.raises(perflab.WrongAnswerError, match="masks other elements"):
            judged(wrong, lambda x: np.ma.masked_less(x, 0), x)


def test_a_candidate_may_not_change_a_list_that_it_is_given():
    def sorts(x, limits):
        limits.sort()
        return x * limits[0]

    scaled = perflab.operation(lambda x, limits: x * min(limits), inputs=lambda n: (randn(n), [3, 2]), sizes={"n": [4]})
    scaled.kernel(sorts)
    scaled.kernel(lambda x, limits: x * limits[1], name="next")
    with pytest.raises(perflab.WrongAnswerError, match=r"sorts.* changed a list among its inputs") as caught:
        scaled.check()
    assert "next" not in str(caught.value)
