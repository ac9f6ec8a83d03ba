"""Each transcendental within 4 ulp: swept over float32's range, and sampled over float64's."""

import math
import os

import numpy as np
import pytest
import scipy.special

import perflab
from perflab.fusion.graph import Graph, Step
from perflab.fusion.op import fused as run_graph
from perflab.fusion.torch_formulas import ACTIVATIONS
from tests.fusion.helpers import BINARY_MATHS, UNARY_MATHS, ufunc

# Every 1021st bit pattern reaches each binade 8,000 times. PERFLAB_TEST_SWEEP_STEP=1 tries every float32.
STEP = int(os.environ.get("PERFLAB_TEST_SWEEP_STEP", 1021))


def special_values(dtype):
    info = np.finfo(dtype)
    edges = [0, 0.5, 1, 2, 3, 40, np.pi / 2, np.pi, np.log(info.max), np.log(info.max) + 0.69, info.max, info.tiny]
    edges = np.array([*edges, info.smallest_subnormal, np.inf, np.nan], dtype)
    with np.errstate(over="ignore"):
        near = np.concatenate([edges, np.nextafter(edges, dtype(0)), np.nextafter(edges, dtype(np.inf))])
    return np.concatenate([near, -near])


def samples(dtype, seed=0, count=100_000):
    rng = np.random.default_rng(seed)
    anywhere = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    scaled = rng.standard_normal(count) * 10 ** rng.uniform(-3, 3, count)
    quarter_turns = np.round(10 ** rng.uniform(0, 12, count // 10)) * (np.pi / 2)
    parts = rng.uniform(-2, 2, count), scaled, np.round(scaled), 1 + scaled * 1e-6, quarter_turns
    return rng.permutation(np.concatenate([anywhere, *(part.astype(dtype) for part in parts)]))


def worst_ulps(name, fused, *arguments):
    """Against the next wider type. SciPy's functions have none beyond float64, and expit is defined by its formula."""
    dtype = arguments[0].dtype
    wide = np.float64 if dtype == np.float32 or name == "erf" else np.longdouble
    got = fused(*arguments)
    with np.errstate(all="ignore"):
        exact = ufunc(name)(*(array.astype(wide) for array in arguments))
        if name == "expit":
            exact[np.isinf(np.exp(-arguments[0]))] = 0
        rounded = exact.astype(dtype)
        plain = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~plain], rounded[~plain])
        np.testing.assert_array_equal(np.signbit(got[plain]), np.signbit(rounded[plain]))
        spacing = np.spacing(np.minimum(np.abs(rounded[plain]), np.finfo(dtype).max * dtype.type(0.75)))
        return float(np.max(np.abs(got[plain] - exact[plain]) / spacing, initial=0))


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY_MATHS)
def test_float32_sweep(name):
    fused, chunk = perflab.fuse(ufunc(name), strict=True), STEP << 22
    worst = worst_ulps(name, fused, np.concatenate([special_values(np.float32), samples(np.float32)]))
    for start in range(0, 1 << 32, chunk):
        patterns = np.arange(start, min(start + chunk, 1 << 32), STEP).astype(np.uint32)
        worst = max(worst, worst_ulps(name, fused, patterns.view(np.float32)))
    print(f"{name} float32: {worst:.2f} ulp")
    assert worst <= 4


@pytest.mark.slow
@pytest.mark.parametrize("name", UNARY_MATHS)
def test_float64_samples(name):
    x = np.concatenate([special_values(np.float64), samples(np.float64)])
    worst = worst_ulps(name, perflab.fuse(ufunc(name), strict=True), x)
    print(f"{name} float64: {worst:.2f} ulp")
    assert worst <= 4


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BINARY_MATHS)
def test_two_arguments(name, dtype):
    grid = np.meshgrid(special_values(dtype), special_values(dtype))
    pair = [np.concatenate([edges.ravel(), samples(dtype, seed)]) for seed, edges in enumerate(grid)]
    with np.errstate(invalid="ignore"):
        pair = [array * dtype(1) for array in pair]  # quiets signalling NaNs, on which C libraries differ
    worst = worst_ulps(name, perflab.fuse(ufunc(name), strict=True), *pair)
    print(f"{name} {dtype.__name__}: {worst:.2f} ulp")
    assert worst <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_tails_of_erfc_and_ndtr_keep_their_digits(dtype):
    """Against the C library's erfc, since SciPy's loses hundreds of ulp. A first-order term mends x / sqrt(2)."""
    x = np.concatenate([np.random.default_rng(0).uniform(-39, 28, 20_000), np.linspace(-3, 3, 20_001)]).astype(dtype)
    erfc, scaled = np.vectorize(math.erfc), -x.astype(np.longdouble) / np.sqrt(np.longdouble(2))
    near = scaled.astype(float)
    ndtr = erfc(near) / 2 - (scaled - near) * np.exp(-scaled * scaled) / math.sqrt(math.pi)
    for function, exact in (scipy.special.erfc, erfc(x.astype(float))), (scipy.special.ndtr, ndtr):
        fused = perflab.fuse(function, strict=True)
        assert np.max(np.abs(fused(x) - exact) / np.spacing(exact.astype(dtype))) <= 7
        ends = np.array([0, np.inf, -np.inf, np.nan, 1e30, -1e30], dtype)
        np.testing.assert_allclose(fused(ends), function(ends), rtol=np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_within_3_ulp_of_its_argument(name, dtype):
    """Against its formula in float64, whose own rounding is then allowed too."""
    x = np.concatenate([special_values(dtype), samples(dtype), np.linspace(-100, 100, 200_001, dtype=dtype)])
    if dtype == np.float32:
        x = np.concatenate([x, np.arange(0, 1 << 32, max(STEP, 64) * 7).astype(np.uint32).view(dtype)])
    graph = Graph((Step("operand", (0,), np.dtype(dtype)), Step(name, (0,), np.dtype(dtype))), (1,))
    got = run_graph(graph, x.shape, x)
    with np.errstate(all="ignore"):
        exact, rounded = ACTIVATIONS[name](x.astype(np.float64)), ACTIVATIONS[name](x)
        plain = np.isfinite(rounded)
        ulps = np.abs(got - exact)[plain] / np.spacing(np.minimum(np.abs(x[plain]), np.finfo(dtype).max / 2))
    np.testing.assert_array_equal(got[~plain], rounded[~plain])
    print(f"{name} {dtype.__name__}: {ulps.max():.2f} ulp")
    assert ulps.max() <= (3 if dtype == np.float32 else 5)
    # A large argument must not leave a small share of itself.
    assert not got[(x < -800) & plain].any()


def test_the_activations_agree_on_a_gpu(gpu):
    x = np.concatenate([np.linspace(-120, 120, 961), [np.inf, -np.inf, np.nan]]).astype(np.float32)
    for name, formula in ACTIVATIONS.items():
        graph = Graph((Step("operand", (0,), x.dtype), Step(name, (0,), x.dtype)), (1,))
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(run_graph(graph, x.shape, x, device="cuda"), formula(x), rtol=1e-6, atol=1e-6)


def test_logaddexp():
    """Near a result of zero its terms cancel, in NumPy as here, so float64 is held to the size of the terms."""
    fused = perflab.fuse(np.logaddexp, strict=True)
    x, y = (np.concatenate([special_values(np.float32), samples(np.float32, seed)]) for seed in (0, 1))
    assert worst_ulps("logaddexp", fused, x, y) <= 4
    x, y = samples(np.float64, 0), samples(np.float64, 1)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fused(x, y), np.logaddexp(x, y), rtol=1e-15, atol=5e-16)


def test_scalar_exponents_share_one_loop():
    x, fused = (
        np.concatenate([special_values(np.float32), samples(np.float32, count=999)]),
        perflab.fuse(pow, strict=True),
    )
    for exponent in (2, 3, -1, 0.5, 0, 1, 4, -2.5):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(fused(x, exponent), x**exponent, rtol=4e-7, atol=1e-44)
    np.testing.assert_array_equal(fused(x[np.abs(x) < 1e9], 2), np.square(x[np.abs(x) < 1e9]))
    assert fused.stats.compiles == 1
