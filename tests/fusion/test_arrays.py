"""Functions as people write them: views, writes, reductions, and groups around what is not fused."""

import math

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
from scipy.special import ndtr

import perflab
from perflab.fusion import loop
from perflab.fusion.executor import Executor
from tests.fusion.helpers import assert_same, check, strictly
from tests.helpers import VECTOR_UNITS, guarded, randn


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def softmax_in_place(x):
    x -= np.max(x, 1)[:, None]
    np.exp(x, out=x)
    x /= x.sum(1)[:, np.newaxis]


def layer_norm(x, gain, shift, eps=1e-5):
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + eps) * gain + shift, mean[:, 0]


def rms_norm(x, gain):
    return x * gain / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def group_norm(x):
    groups = x.reshape(len(x), 2, -1)
    return ((groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)).reshape(x.shape)


def adam(p, g, m, v, t=3, rate=1e-3):
    m *= 0.9
    m += 0.1 * g
    v[...] = 0.999 * v + 0.001 * g * g
    p -= rate * (m / (1 - 0.9**t)) / (np.sqrt(abs(v) / (1 - 0.999**t)) + 1e-8)
    return t + 1


def black_scholes(spot, strike, years, rate=0.02, volatility=0.3):
    spot, strike, years = abs(np.asarray(spot)) + 1, abs(strike) + 1, abs(years) + 1
    d = (np.log(spot / strike) + (rate + volatility**2 / 2) * years) / (volatility * np.sqrt(years))
    return spot * ndtr(d) - strike * np.exp(-rate * years) * ndtr(d - volatility * np.sqrt(years))


def grey(image):
    return 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]


def stencil(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def piecewise(x):
    y, low = np.zeros(x.shape, x.dtype), x < 0
    y[low] = np.expm1(x[low])
    y[~low] = x[~low] ** 2
    y[x > 1] += 1
    return y


def gated(x):
    value, gate = np.split(x, 2, axis=-1)
    return np.select([gate > 1, gate < -1], [value, 0], value * np.nan_to_num(np.sqrt(gate), nan=0.5))


ROWS, LINE = (7, 70), (70,)
NORMS = {layer_norm: [ROWS, LINE, LINE], rms_norm: [ROWS, LINE], group_norm: [(3, 4, 35)]}
OF_ROWS = {function: [ROWS] for function in (softmax, softmax_in_place, stencil, piecewise, gated)}
ORDINARY = NORMS | OF_ROWS | {adam: [ROWS] * 4, black_scholes: [LINE] * 3, grey: [(7, 70, 3)]}


@pytest.fixture
def eager(monkeypatch):
    """Whatever can be fused is, as soon as it can be."""
    monkeypatch.setattr(Executor, "waits", False)
    return perflab.fuse


def assert_near(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for one, other in zip(got, expected, strict=True):
            assert_near(one, other)
    elif expected is not None:
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-6, strict=True)


def compare(function, fused, make, agree=assert_near):
    """The results, and the arguments afterwards. Later calls take shorter paths."""
    for _ in range(3):
        ours, theirs = make(), make()
        with np.errstate(all="ignore"):
            agree([fused(*ours), *ours], [function(*theirs), *theirs])


def arrays(*shapes):
    return lambda: [guarded(np.random.default_rng(n).standard_normal(s, np.float32)) for n, s in enumerate(shapes)]


@pytest.mark.slow
@pytest.mark.parametrize("function", ORDINARY, ids=lambda function: function.__name__)
def test_ordinary_functions_are_one_loop(function):
    make, fused = arrays(*ORDINARY[function]), strictly(function)
    compare(function, fused, make)
    assert len(perflab.explain(fused, *make()).groups) == fused.stats.compiles == 1


def test_softmax_reads_and_writes_once_and_takes_each_exponential_once():
    plan = perflab.explain(strictly(softmax), x := randn(*ROWS))
    assert plan.fused_bytes == 2 * x.nbytes
    assert plan.source.count("_exp(") == 2  # in whole vectors, and in the tail


@pytest.mark.parametrize(("dtype", "lanes"), [(np.float32, 16), (np.float64, 8)])
def test_a_float64_total_does_not_narrow_the_steps_along_its_row(machine, dtype, lanes):
    machine(vector_bytes=32, registers=16)
    assert f"(length // {lanes})" in perflab.explain(strictly(softmax), randn(*ROWS).astype(dtype)).source


@pytest.mark.slow
@pytest.mark.parametrize("axis", [None, 0, 2, (0, 2), (1, 2), (-4, 1, 3), ()])
def test_reductions_over_any_axes_in_any_order(axis):
    x = np.random.default_rng(0).integers(-9, 9, (3, 70, 5, 67)).astype(np.float32)
    for view in x, x.transpose(3, 0, 2, 1), x[:, ::-1, :1]:
        check(lambda x: (x.sum(axis), x - np.max(x, axis=axis, keepdims=True)), view)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8"])
def test_reductions_have_numpys_types(dtype):
    def function(x):
        return x.sum(-1), x.min(-1), np.amax(x, -1), x.any(-1), np.all(x, -1), x.sum(-1, dtype="i2")

    x = np.random.default_rng(0).integers(-3, 9, (5, 77)).astype(dtype)
    x[0], x[1] = 0, 1
    check(function, x)
    spread = lambda x: (x.mean(-1), x.var(-1, ddof=1), np.std(x, -1))  # noqa: E731
    for got, expected in zip(strictly(spread)(x), spread(x), strict=True):
        np.testing.assert_allclose(got, expected, rtol=4 * np.finfo(expected.dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_and_infinity_stay_in_their_rows(dtype):
    x = np.ones((6, 77), dtype)
    x[0, 76], x[1, 0], x[2, 40], x[3, :2], x[4] = np.nan, np.nan, np.inf, (np.inf, -np.inf), -np.inf
    check(lambda x: (x.sum(1), x.max(1), x.min(1)), x)
    check(lambda x: (x.sum(0), x.max(0)), x.T.copy())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_axes():
    x = np.ones((3, 0), np.float32)
    check(lambda x: (x.sum(1), x.mean(1), x.var(1), x.any(1), x.all(1), x.sum(0), x.max(0), x.sum()), x)
    with pytest.raises(ValueError, match="zero-size"):
        strictly(lambda x: x.max(1))(x)
    with pytest.raises(np.exceptions.AxisError):
        strictly(lambda x: x.sum(2))(x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "axis"), [((700_001,), 0), ((9, 70_001), 1), ((70_001, 9), 0)])
def test_sums_are_rounded_well_and_the_same_on_any_threads(dtype, shape, axis):
    x, fused, sums = (np.random.default_rng(0).random(shape) + 0.1).astype(dtype), strictly(lambda x: x.sum(axis)), []
    for threads in 1, 2, 3:
        perflab.set_num_threads(threads)
        sums.append(fused(x).tobytes())
    exact = np.apply_along_axis(math.fsum, axis, x).astype(dtype)
    assert len(set(sums)) == 1
    np.testing.assert_array_equal(fused(x), exact)


@pytest.mark.slow
@pytest.mark.parametrize("unit", VECTOR_UNITS.values(), ids=VECTOR_UNITS)
def test_rows_on_every_vector_unit_and_in_pieces(machine, monkeypatch, unit):
    machine(vector_bytes=unit[0], registers=unit[1])
    monkeypatch.setattr(loop, "ENOUGH_ROWS", 3)
    for shape in (3, 20_001), (2, 20_001), (5, 3):
        compare(softmax, strictly(softmax), arrays(shape))


def test_views():
    def function(x):
        first, second, *_ = x
        t = x * 2
        flat = x.T.reshape(-1) + np.flip(t, 0).ravel()
        return first * second[None, ::-1], t[1:] - t[:-1], flat, x[1, 2] * 2, np.moveaxis(t, 0, 1), x[0]

    check(function, x := randn(4, 6))
    results = strictly(function)(x)
    assert [np.shares_memory(each, x) for each in results] == [False] * 5 + [True]


def shifted(x):
    x[1:] += x[:-1]
    x[:] = x[::-1]


def relaxed(u):
    before = u * 2
    for _ in range(2):
        u[1:-1] = u[:-2] + u[2:]
        u[0] = u[1]
    return before


def swapped(u):
    kept = u[0].copy()
    u[0] = u[1]
    u[1] = kept
    u[2:, 0] = u[0, :3]


def through_views(x):
    y = x + 1
    top = y[:2]
    top *= 2
    y.T[0] = -1
    y[y[:, 1] > 0] = 7
    np.add(y, 1, out=y, where=x > 0)
    return y, top


@pytest.mark.parametrize("function", [shifted, relaxed, swapped, through_views])
def test_writes_have_numpys_meaning(function):
    compare(function, strictly(function), arrays((5, 70)), assert_same)


def casts_a_selection(x):
    low = x < 0
    x[low] = x[low].astype(np.float64) * 2 + np.ones_like(x[low], dtype=np.int8)


@pytest.mark.usefixtures("interpreted")
def test_a_selection_is_cast_without_a_break():
    compare(casts_a_selection, strictly(casts_a_selection), arrays((5, 70)), assert_same)


def test_arguments_that_share_memory_or_are_read_only():
    def function(a, b):
        early, total = b * 2, b.sum()
        a += b
        return early + b, total

    fused = strictly(function)
    for first, second in (0, 5), (0, 5), (0, 0), (1, 0), (0, 5):

        def make(first=first, second=second):
            whole = np.arange(10, dtype=np.float32)
            return whole[first : first + 5], whole[second : second + 5]

        compare(function, fused, make, assert_same)
    a, b = make()
    a.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fused(a, b)
    assert a.tolist() == [0, 1, 2, 3, 4]


def test_a_write_that_numpy_refuses_is_refused():
    def narrowed(x, value):
        x[0] = value

    def halved(x):
        x /= 2

    with pytest.raises(OverflowError):
        strictly(narrowed)(np.ones(3, np.uint8), 300)
    with pytest.raises(TypeError):
        strictly(halved)(np.ones(3, np.int32))


def layers(x, w):
    hidden = np.maximum(x * 2 - 1, 0) @ w
    smooth = scipy.ndimage.uniform_filter(np.sort(hidden + 1), 3)
    return softmax(smooth + hidden)


def test_groups_are_fused_around_what_is_not(eager):
    make, fused = arrays((7, 70), (70, 9)), eager(layers)
    plan = perflab.explain(fused, *make())
    first = layers.__code__.co_firstlineno
    operations, lines = [group.operations[0] for group in plan.groups], [group.line for group in plan.groups]
    one, two = f"line {first + 1} of layers", f"line {first + 2} of layers"
    assert operations == ["multiply", "matmul", "add", "sort", "uniform_filter", "add"]
    assert lines == ["", one, "", two, two, ""]
    assert f"break  the unsupported function sort, at line {first + 2} of layers" in str(plan)
    compare(layers, fused, make, lambda got, expected: np.testing.assert_allclose(got[0], expected[0], 1e-3, 1e-6))
    assert (fused.stats.fused_calls, fused.stats.fallbacks) == (3, {"the unsupported function matmul": 3})
    with pytest.raises(perflab.FusionError, match=f"matmul, at line {first + 1} of layers"):
        strictly(layers)(*make())


def test_a_call_between_groups_may_change_its_shape_or_raise(eager):
    def distinct(x, total):
        total += 1
        return np.unique(x * 2) + 1

    def solved(a):
        try:
            return np.linalg.inv(a * 2) + 1
        except np.linalg.LinAlgError:
            return a - 1

    fused, total = eager(distinct), np.zeros(3, np.float32)
    for values in *[[1, 2, 2]] * 3, [1, 2, 3], [1, 1, 1]:
        assert_same(fused(x := np.array(values, np.float32), total), np.unique(x * 2) + 1)
    assert (total[0], fused.stats.fused_calls) == (5, 5)
    fused = eager(solved)
    for a in *[np.eye(2)] * 3, np.zeros((2, 2)), np.eye(2):
        assert_same(fused(a), solved(a))
    assert fused.stats.fused_calls == 5


def sorts_in_place(x):
    y = x * 2
    y.sort()
    return y + 1


def copies_into(x):
    np.copyto(x, x * 2)
    return x + 1


def adds_at(x):
    np.add.at(x, [0, 0], 1)
    return x + 1


def writes_a_diagonal(x):
    y = x * 2
    np.einsum("ii->i", y)[...] = 0
    return y


@pytest.mark.parametrize("function", [sorts_in_place, copies_into, adds_at, writes_a_diagonal])
def test_a_call_that_writes_or_views_lies_between_groups(eager, function):
    compare(function, fused := eager(function), arrays((3, 3)), assert_same)
    assert fused.stats.fused_calls == 3


def spreads_itself(x):
    x[::2] = x[:6]
    return x + 1


def writes_a_copy_of_a_transposed_blank(x):
    blank = np.zeros_like(x.reshape(3, 4).T)
    blank.ravel()[3] = 5
    return blank + 1


@pytest.mark.parametrize("function", [spreads_itself, writes_a_copy_of_a_transposed_blank])
def test_what_numpy_does_by_layout_is_kept(eager, function):
    compare(function, eager(function), arrays((12,)), assert_same)


def jacobi(steps, a, b):
    for _ in range(steps):
        b[1:-1] = a[:-2] * 0.5 + a[2:]
        a[1:-1] = b[:-2] * 0.5 + b[2:]
        a[...] = np.minimum(a, 9)


def iterated(steps, a, b):
    for step in range(steps):
        a = np.minimum(a * 0.5 + step, b)
    return a


def row_by_row(steps, a, b):
    rows = np.empty((steps, len(a)), a.dtype)
    for step in range(steps):
        rows[step] = a * step + b
    return rows


def until_settled(steps, a, b):
    while steps and (a < 1e30).all():
        a, steps = a + b, steps - 1
    return a


@pytest.mark.slow
@pytest.mark.parametrize("function", [jacobi, iterated, row_by_row, until_settled])
def test_a_loop_of_time_steps_reuses_its_groups(eager, function):
    fused = eager(function)
    compare(function, fused, lambda: [400, *arrays((70,), (70,))()], assert_same)
    assert fused.stats.fused_calls == 3
    assert fused.stats.compiles <= 4
    assert set(fused.stats.fallbacks) <= {"a branch on data"}
