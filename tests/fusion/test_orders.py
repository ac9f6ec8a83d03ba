"""Fused loops on arrays in any order, on short axes, and `argmax`. Every array ends at a guard page."""

import numpy as np
import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.core.problem import Spec
from perflab.fusion.graph import Graph, Step
from perflab.fusion.loop import Loop
from perflab.fusion.problem import FusedProblem
from perflab.runtime.planner import plan_on
from tests.fusion.helpers import strictly
from tests.helpers import TINY_CACHES, VECTOR_UNITS, guarded, scattered

SHORT = [2, 3, 3, 4, 5, 10, 17, 20]
MACHINES = {
    "this": {},
    "AVX2 with tiny caches": {"vector_bytes": VECTOR_UNITS["8 lanes"][0], "registers": 16, **TINY_CACHES},
}


@pytest.fixture(params=MACHINES.values(), ids=MACHINES)
def each_machine(request, machine):
    machine(**request.param)


@pytest.fixture
def tilings_used(monkeypatch):
    """What the loops that were planned chose, so that a property test can show what it reached."""
    used, add = set(), Loop._add

    def noting(self, stage, places, partial_bytes=0):
        tiling = stage.tiling
        used.update(copy.function.__name__ for copy in tiling.copies.values())
        features = {
            "flat": tiling.is_flat,
            "planes": tiling.block[2] > 1 and not tiling.is_flat,
            "down": stage.variant.down,
            "along": tiling.reduced == 0,
            "partials": partial_bytes,
            "tiled output": any(array >= tiling.inputs for array in tiling.tiled),
        }
        used.update(name for name, is_used in features.items() if is_used)
        add(self, stage, places, partial_bytes)

    monkeypatch.setattr(Loop, "_add", noting)
    return used


def random_shape(rng):
    """Of some thousands of elements, which is enough for tiles, and often with a short axis."""
    lengths = [
        int(rng.choice(SHORT) if rng.random() < 0.6 else rng.integers(21, 90)) for _ in range(rng.integers(1, 3))
    ]
    lengths.append(int(rng.integers(5_000, 40_000) // np.prod(lengths)) + 2)
    return tuple(int(length) for length in rng.permutation(lengths))


def layout(array):
    return [step for step, length in zip(array.strides, array.shape, strict=True) if length > 1]


@pytest.mark.slow
def test_elementwise_formulas_in_any_orders(each_machine, tilings_used):
    def formula(a, b, c):
        return a * b - c

    def assigned(a, b, c, out):
        out[...] = a * b - c

    rng = np.random.default_rng(0)
    for case in range(70):
        shape = random_shape(rng)
        shapes = shape, shape, [length if rng.random() < 0.5 else 1 for length in shape]
        a, b, c, out = (scattered(rng, each, np.float32) for each in (*shapes, shape))
        if case % 2:
            b = scattered(rng, shape, np.float32, like=a)
        expected, got = formula(a, b, c), strictly(formula)(a, b, c)
        np.testing.assert_array_equal(got, expected, f"case {case}", strict=True)
        assert layout(got) == layout(expected)
        strictly(assigned)(a, b, c, out)
        np.testing.assert_array_equal(out, expected, f"case {case}")
        strictly(assigned)(a, b, c, a)
        np.testing.assert_array_equal(a, expected, f"case {case}, in place")
    copies = {f"copy_{name}" for name in ("squares", "zipping", "unzipping", "repeating", "reversing", "strided")}
    assert tilings_used >= {"flat", "planes", "tiled output", *copies}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_images_to_and_from_planes(machine, dtype):
    def to_planes(image, mean):
        return np.ascontiguousarray(image.transpose(2, 0, 1)) - mean[:, None, None]

    def to_pixels(planes):
        return np.ascontiguousarray(planes.transpose(1, 2, 0))

    rng = np.random.default_rng(0)
    for channels in 3, 12, 24:
        image = guarded(rng.integers(0, 255, (37, 61, channels)).astype(dtype))
        mean, planes = guarded(np.arange(channels, dtype=np.float32)), guarded(image.transpose(2, 0, 1).copy())
        for function, arguments in (to_planes, (image, mean)), (to_pixels, (planes,)):
            got = strictly(function)(*arguments)
            np.testing.assert_array_equal(got, function(*arguments), strict=True)
            assert got.flags.c_contiguous


@pytest.mark.slow
def test_reductions_over_any_axis_in_any_orders(each_machine, tilings_used):
    def formula(a, b, axis):
        centred = a * b - (a * b).max(axis, keepdims=True)
        return centred * centred.sum(axis, keepdims=True), centred.min(axis)

    rng = np.random.default_rng(1)
    for case in range(24):
        shape = random_shape(rng)
        a = scattered(rng, shape, np.float32)
        b = scattered(rng, shape, np.float32, like=a if case % 3 else None)
        axis = int(rng.integers(len(shape))) if case % 6 else (0, len(shape) - 1)
        for got, expected in zip(strictly(formula)(a, b, axis), formula(a, b, axis), strict=True):
            np.testing.assert_array_equal(got, expected, f"case {case}", strict=True)
    assert tilings_used >= {"along", "down", "partials", "tiled output", "copy_squares"}


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "axis"), [((9001, 10), 1), ((2, 14, 3001), 1), ((30_001, 3), 0)])
def test_softmax_has_the_same_bits_on_any_threads(machine, shape, axis):
    def softmax(x):
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    x, results = guarded(np.random.default_rng(0).standard_normal(shape, np.float32)), []
    for threads in 1, 2, 3:
        perflab.set_num_threads(threads)
        results.append(strictly(softmax)(x))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], softmax(x.astype(np.float64)), rtol=1e-6)


@pytest.mark.slow
def test_argmax_takes_the_first_of_a_tie_and_the_first_nan(each_machine, tilings_used):
    def formula(x, axis, keepdims):
        return np.argmax(x, axis, keepdims=keepdims), x.argmin(axis=axis, keepdims=keepdims)

    rng = np.random.default_rng(2)
    for case in range(30):
        x = scattered(rng, random_shape(rng), np.float32)
        x[rng.random(x.shape) < rng.choice([0, 1e-4, 0.1])] = rng.choice([np.nan, np.nan, np.inf, -np.inf, -0.0])
        options = None if case % 5 == 0 else int(rng.integers(-x.ndim, x.ndim)), bool(case % 2)
        for got, expected in zip(strictly(formula)(x, *options), formula(x, *options), strict=True):
            np.testing.assert_array_equal(got, expected, f"case {case}", strict=True)
            assert (type(got), layout(got)) == (type(expected), layout(expected))
    assert tilings_used >= {"along", "down", "partials", "copy_counting"}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f8"])
def test_argmax_of_each_type(dtype):
    x = np.random.default_rng(0).integers(-3, 9, (5, 77)).astype(dtype)
    np.testing.assert_array_equal(strictly(lambda x: x.argmax(1))(x), x.argmax(1), strict=True)


@pytest.mark.parametrize(
    ("shape", "axis"), [((), None), ((), 0), ((1, 4), 0), ((0, 4), 1), ((3, 1, 4), None), ((3, 5, 4), 1)]
)
def test_argmax_of_odd_shapes_while_numpy_runs_the_group(interpreted, shape, axis):
    x = np.asarray(np.random.default_rng(0).random(shape))
    np.testing.assert_array_equal(strictly(lambda x: np.argmax(x * 2, axis))(x), np.argmax(x, axis), strict=True)


@pytest.mark.parametrize(("axis", "error"), [(0, ValueError), (None, ValueError), (2, IndexError), ((0, 1), TypeError)])
def test_argmax_refuses_what_numpy_does(axis, error):
    with pytest.raises(error):
        strictly(lambda x: x.argmax(axis))(np.ones((0, 4)))


@pytest.mark.slow
def test_argmax_of_tensors():
    torch = pytest.importorskip("torch")

    def formula(x):
        return x.argmax(1), torch.argmin(x, dim=-1, keepdim=True), x.argmax(), torch.argmax(x, keepdim=True)

    x = torch.randint(-3, 3, (5, 77), generator=torch.Generator().manual_seed(0)).float()
    x[1, 40:42] = torch.nan
    fused = strictly(formula)
    for got, expected in zip(fused(x), formula(x), strict=True):
        torch.testing.assert_close(got, expected)
    assert not fused.stats.fallbacks


def test_one_step_is_worth_compiling_only_where_numpy_walks_badly():
    dtype = np.dtype(np.float32)
    graph = Graph((Step("operand", (0,), dtype), Step("operand", (1,), dtype), Step("add", (0, 1), dtype)), (2,))

    def saving(a, b):
        return FusedProblem(graph, a.shape, (Spec.of(a), Spec.of(b))).costs.saving

    square, pixels = np.empty((300, 300), dtype), np.empty((30_000, 3), dtype)
    assert saving(square, square) < 0 < min(saving(square, square.T), saving(pixels, pixels[0]))


def test_the_price_counts_a_change_of_layout_and_a_transcendental():
    dtype, shape = np.dtype(np.float32), (1, 24, 40, 40)
    first, last = Spec.dense(shape, dtype), Spec.dense(shape, dtype, "channels_last")

    def seconds(function, result):
        graph = Graph((Step("operand", (0,), dtype), Step(function, (0,), dtype)), (1,))
        return plan_on(FusedProblem(graph, shape, (first,), results=(result,)), host_target(1))["fused"].seconds

    assert seconds("negative", first) < min(seconds("negative", last), seconds("tanh", first))
