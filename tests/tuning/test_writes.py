"""An operation whose results are arguments: in place, or through `out`."""

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays
from perflab.tuning import search
from tests.helpers import randn
from tests.tuning.helpers import COSTS, checked_here, exported, read_only, tuned_on

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error::perflab.TuningWarning")]


def axpy_inputs(n):
    return 2.0, randn(n), randn(n, seed=1)


def axpy(a, x, y):
    y += a * x


def adds(a, x, y):
    return np.add(y, a * x, out=y)


def backwards(a, x, y):
    for i in reversed(range(len(y))):
        y[i] += a * x[i]


def an_axpy(inputs=axpy_inputs, sizes=(1, 99), writes=("y",)):
    return perflab.operation(axpy, inputs=inputs, sizes={"n": sizes}, writes=writes)


def test_an_in_place_kernel_is_tuned_called_and_exported_and_every_sample_starts_afresh(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MAX_SIZES", 1)

    def finds_it_fresh(a, x, y):
        assert abs(y).max() < 10, "y has grown from call to call"
        return adds(a, x, y)

    def slow(a, x, y):
        for _ in range(200):
            product = a * x
        y += product

    def spoils_x(a, x, y):
        y += np.multiply(x, a, out=x)

    operation = perflab.operation(slow, inputs=axpy_inputs, sizes={"n": [50]}, writes="y")
    for kernel in finds_it_fresh, spoils_x:
        operation.kernel(kernel)
    operation.kernel(lambda a, x, y: y + a * x, name="only_returns")
    failures = operation.tune(600, progress=False).failures
    assert set(failures) == {"spoils_x", "only_returns"}
    assert "changed its input x" in failures["spoils_x"] and "n=50, in y, is off" in failures["only_returns"]

    a, x, y = axpy_inputs(50)
    assert exported(operation, tmp_path)(a, x, y) == perflab.explain(operation, a, x, y).chosen == "finds_it_fresh"
    assert operation(a, x, y) is operation(a, x, y=y) is None
    np.testing.assert_allclose(y, randn(50, seed=1) + 4 * x, atol=1e-5)
    assert set(perflab.benchmark(operation, effort="quick", progress=False).contender) == {
        "reference",
        "finds_it_fresh",
    }


def padded(x, out):
    out[0] = 0
    out[1:] = x * 2
    return out


def skips_the_border(x, out):
    out[1:] = x * 2
    return out


def clears_by_multiplying(x, out):
    out *= 0
    out[1:] += x * 2
    return out


def accumulates(x, out):
    out[1:] += x * 2
    return out


@pytest.mark.parametrize(
    ("reference", "wrong", "dtype", "message"),
    [
        (padded, skips_the_border, "f4", r"fresh values.*in out, is off.*\(0,\): nan"),
        (padded, skips_the_border, "i4", r"fresh values.*in out, is off.*\(0,\): 2147483647"),
        (padded, clears_by_multiplying, "f4", "fresh values.*nan"),
        (padded, accumulates, "f4", "fresh values.*nan"),
        (accumulates, skips_the_border, "f4", "fresh values.*in out, is off in 9 of 10"),
        (accumulates, skips_the_border, "i4", "fresh values.*in out, is off in 9 of 10"),
        (padded, lambda x, out: padded(x, out.copy()), "f4", "in out, is off"),
        (padded, lambda x, out: padded(x, out).resize(11, refcheck=False), "f4", "changed its input out"),
        (padded, lambda x, out: padded(x, out).fill(0), "f4", "in out, is off"),
        (padded, lambda x, out: None if padded(x, out) is out else out, "f4", "gave None"),
    ],
    ids=range(10),
)
def test_zeros_in_out_hide_no_mistake(reference, wrong, dtype, message):
    def inputs(n):
        return (randn(n) * 100).astype(dtype), np.zeros(n + 1, dtype)

    operation = perflab.operation(reference, inputs=inputs, sizes={"n": [9]}, writes=["out"])
    operation.kernel(lambda x, out: reference(x, out), name="right")
    assert checked_here(operation, {"n": 9}) == 0
    operation.kernel(wrong, name="wrong")
    with pytest.raises(perflab.WrongAnswerError, match=f"wrong on n=9.*{message}"):
        checked_here(operation, {"n": 9})


def test_a_product_into_empty_memory_may_round_differently():
    def inputs(n):
        return (randn(n, 300) * 1e4).clip(-3e4, 3e4).astype(np.int16), np.empty((n, 200), np.float32)

    def backwards(a, out):
        out[...] = sum(a[:, [k]] * b[k] for k in reversed(range(len(b))))

    b = randn(300, 200, seed=1)
    product = perflab.operation(lambda a, out: np.copyto(out, a @ b), inputs=inputs, sizes={"n": [100]}, writes=["out"])
    product.kernel(backwards)
    assert checked_here(product, {"n": 100}) > 0


def test_several_results_some_in_a_list_and_a_returned_view():
    def swap(pair, spare=None):
        pair[0][...], pair[1][...] = pair[1].copy(), pair[0].copy()
        return pair[0][1:], pair[1].sum()

    def inputs(n):
        return ([randn(n), randn(n, seed=1)],)

    operation = perflab.operation(swap, inputs=inputs, sizes={"n": [9]}, writes=("pair", "spare"))
    operation.kernel(lambda pair: swap(pair), name="right")
    assert checked_here(operation, {"n": 9}) == 0
    operation.kernel(lambda pair: (pair[1][1:], swap(pair)[1]), name="stale")
    with pytest.raises(perflab.WrongAnswerError, match="stale on n=9, in result 0, is off"):
        checked_here(operation, {"n": 9})


def test_tensors_are_written_and_put_back():
    torch = pytest.importorskip("torch")
    given = 2.0, torch.ones(9), torch.arange(9.0)
    operation = an_axpy(lambda n: given, [9])
    operation.kernel(lambda a, x, y: y.add_(x, alpha=a), name="in_torch")
    assert checked_here(operation, {"n": 9}) == 0
    assert torch.equal(given[2], torch.arange(9.0))


def test_arguments_that_overlap_or_are_read_only_get_the_reference(tmp_path):
    operation = an_axpy()
    operation.kernel(backwards, name="fast")
    tuned_on(operation, COSTS, axpy_inputs, count=40)
    choose, memory = exported(operation, tmp_path), np.ones(20, "f4")
    operation(2.0, memory[:9], memory[10:19])
    assert choose(2.0, memory[:9], memory[10:19]) == "fast"
    for x, y in (memory[1:10], memory[:9]), (memory[:9], memory[:9]):
        expected = y + 2 * x
        with pytest.warns(perflab.TuningWarning, match="so the reference runs: the overlap of y with x"):
            operation(2.0, x, y)
        assert y.tolist() == expected.tolist() and choose(2.0, x, y) == "reference"
    with pytest.warns(perflab.TuningWarning, match="the access to y"), pytest.raises(ValueError, match="read-only"):
        operation(2.0, randn(9), read_only(randn(9)))


def test_what_a_gpu_candidate_writes_comes_back_to_the_host(gpu):
    def there(a, x, y):
        arrays.transfer(arrays.download(y) + a * arrays.download(x), y)
        return y

    operation = an_axpy(sizes=[9])
    operation.kernel(there, device="cuda")
    assert checked_here(operation, {"n": 9}) == 0
    a, x, y = axpy_inputs(9)
    assert operation(a, x, y, kernel="there") is y
    np.testing.assert_array_equal(y, randn(9, seed=1) + a * x)


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: an_axpy(writes=["z"]), "writes must name some of the reference's arguments, a, x, y"),
        (lambda: an_axpy(writes=2), "writes must name"),
        (lambda: an_axpy(writes=["a", "y"]), "a is in writes, so it must be an array, got 2.0"),
        (lambda: an_axpy(lambda n: (2.0, randn(n), np.broadcast_to(0.0, n))), "y is in writes, so it cannot be"),
        (lambda: an_axpy(writes=()), "changed its input y.*writes="),
    ],
    ids=range(5),
)
def test_bad_declarations(define, message):
    with pytest.raises((perflab.InputError, perflab.WrongAnswerError), match=message):
        checked_here(define(), {"n": 9})
