"""interpolate, interpolate_argmax, zoom and resample: every kernel against torch or SciPy, and against guard pages."""

import itertools
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import perflab
from perflab import interpolate, interpolate_argmax, resample, zoom
from perflab.core.problem import Spec
from perflab.ops.upsample.edges import EXTENSIONS
from perflab.ops.upsample.interpolate_problem import LINEAR_MODES, NEAREST_MODES, InterpolateProblem
from perflab.ops.upsample.reference import reference
from perflab.ops.upsample.zoom_problem import ORDERS, ResampleProblem, ZoomProblem
from perflab.runtime.planner import plan_for
from tests.helpers import (
    TINY_CACHES,
    assert_close,
    awkward_views,
    channels_last,
    eligible,
    guarded,
    on_every_kernel,
    ones,
    peak_bytes,
    randn,
)

pytestmark = pytest.mark.usefixtures("eager_threads")

MACHINES = st.sampled_from([{}, TINY_CACHES])
LENGTHS = st.one_of(st.integers(1, 4), st.integers(1, 40))


@st.composite
def in_any_order(draw, array):
    order = draw(st.permutations(range(array.ndim)))
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


@st.composite
def resizes(draw, channels=(1, 2, 5, 19)):
    """An input of `interpolate`, and its `size` or its `scale_factor`."""
    lengths = [draw(st.integers(1, 7)), draw(LENGTHS), draw(LENGTHS)][-draw(st.integers(1, 3)) :]
    x = randn(draw(st.integers(1, 2)), draw(st.sampled_from(channels)), *lengths)
    x = draw(st.just(x) | st.just(channels_last(x)) | in_any_order(x))
    scales = [draw(st.sampled_from([1.0, 2.0]) | st.floats(1 / length + 1e-9, 3.3)) for length in lengths]
    size = [int(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    return x, draw(st.sampled_from([{"size": size}, {"scale_factor": scales}]))


@st.composite
def scans(draw):
    """An array of up to five axes, and for each axis whether it is to change."""
    changes = draw(st.permutations([True] * draw(st.integers(1, 3)) + [False] * draw(st.integers(0, 2))))
    longest = 30 if sum(changes) < 3 else 14
    shape = [
        draw(st.integers(1, 3) | st.integers(1, longest) if each else st.sampled_from([1, 13])) for each in changes
    ]
    return draw(in_any_order(randn(*shape))), changes


def answers(function, x, *args, **options):
    """Of each kernel, whose bits must not depend on the threads or on what `out` held."""
    found = on_every_kernel(function, x, *args, **options)
    for kernel, answer in found.items():
        for threads, at_end in ((1, True), (5, False)):
            perflab.set_num_threads(threads)
            out = guarded(np.full_like(answer, 111), at_end)
            function(guarded(x, at_end), *args, **options, kernel=kernel, out=out)
            np.testing.assert_array_equal(out, answer, err_msg=kernel)
    return found.items()


def scipy_zoom(*args, **options):
    with warnings.catch_warnings(action="ignore"):
        return ndimage.zoom(*args, **options)


def scipy_resample(x, shape, step, origin, **options):
    lines = [start + np.arange(length) * each for length, each, start in zip(shape, step, origin, strict=True)]
    return ndimage.map_coordinates(x, np.meshgrid(*lines, indexing="ij"), **options)


def torch_interpolate(x, **options):
    torch = pytest.importorskip("torch")
    return torch.nn.functional.interpolate(torch.from_numpy(x), **options).numpy()


@pytest.mark.slow
@settings(max_examples=20)
@given(case=resizes(), align_corners=st.booleans(), caches=MACHINES)
def test_linear_modes_match_torch(machine, case, align_corners, caches):
    machine(**caches)
    x, options = case
    options = options | {"mode": LINEAR_MODES[x.ndim - 3], "align_corners": align_corners}
    expected = torch_interpolate(x.astype(np.float64), **options)
    for kernel, answer in answers(interpolate, x, **options):
        assert_close(answer, expected, kernel, floor=0.1)


@pytest.mark.slow
@settings(max_examples=40)
@given(case=resizes(), mode=st.sampled_from(NEAREST_MODES), caches=MACHINES)
def test_nearest_modes_equal_torch(machine, case, mode, caches):
    machine(**caches)
    x, options = case
    for kernel, answer in answers(interpolate, x, **options, mode=mode):
        np.testing.assert_array_equal(answer, torch_interpolate(x, **options, mode=mode), err_msg=kernel)


@pytest.mark.slow
@pytest.mark.parametrize("mode", NEAREST_MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nearest_indices_are_rounded_as_in_each_of_torchs_kernels(mode, dtype):
    by_size = [(n, {"size": m}) for n in (14, 26) for m in range(1, 130)]
    by_scale = [(n, {"scale_factor": s}) for n in (3, 9, 50) for s in (0.7, 1.01, 1.1, 1.3, 2.01, 2.1, 3.3)]
    for (length, options), is_last in itertools.product(by_size + by_scale, (False, True)):
        x = np.broadcast_to(np.arange(length, dtype=dtype), (1, 4, 2, length)).copy()
        x = channels_last(x) if is_last else x
        problem = InterpolateProblem.of(Spec.of(x), options.get("size"), options.get("scale_factor"), mode, None)
        expected = torch_interpolate(x, **options, mode=mode)[0, 0, 0]
        assert problem.axes[3].positions().tolist() == expected.tolist(), (length, options, is_last)


@pytest.mark.slow
@settings(max_examples=30)
@given(case=resizes(channels=(1, 2, 7, 30)), align_corners=st.booleans(), caches=MACHINES)
def test_labels_are_those_of_torch_but_for_rounding(machine, case, align_corners, caches):
    machine(**caches)
    x, options = case
    options = options | {"align_corners": align_corners}
    logits = torch_interpolate(x.astype(np.float64), **options, mode=LINEAR_MODES[x.ndim - 3])
    for kernel, labels in answers(interpolate_argmax, x, **options):
        assert labels.dtype == np.uint8
        chosen = np.take_along_axis(logits, labels[:, None].astype(np.int64), 1)[:, 0]
        np.testing.assert_allclose(chosen, logits.max(1), atol=2e-6, rtol=0, err_msg=kernel)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@settings(max_examples=25)
@given(data=st.data(), scan=scans(), mode=st.sampled_from(list(EXTENSIONS)), grid_mode=st.booleans(), caches=MACHINES)
def test_zoom_matches_scipy(machine, order, data, scan, mode, grid_mode, caches):
    machine(**caches)
    x, changes = scan
    factors = [data.draw(st.just(2.0) | st.floats(0.51, 3)) if each else 1 for each in changes]
    if order == 3 and EXTENSIONS[mode] == "reflect":
        # SciPy's prefilter is slightly off on a short axis, and it runs along one that keeps its length too.
        factors = [2.0 if 1 < n < 8 and round(n * f) == n else f for n, f in zip(x.shape, factors, strict=True)]
    options = {"order": order, "mode": mode, "cval": -1.5, "grid_mode": grid_mode}
    options["prefilter"] = x.ndim > 3 or data.draw(st.booleans())
    expected = scipy_zoom(x, factors, np.float64, **options)
    for kernel, answer in answers(zoom, x, factors, **options):
        assert_close(answer, expected, kernel, floor=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@settings(max_examples=20)
@given(data=st.data(), scan=scans(), mode=st.sampled_from(list(EXTENSIONS)), caches=MACHINES)
def test_resample_matches_scipy(machine, order, data, scan, mode, caches):
    machine(**caches)
    x, changes = scan
    steps, origins = (st.integers(-3 * n, 3 * n).map(lambda k: k / 4) | st.floats(0.1, 3 * n) for n in (3, 15))
    grids = [
        (data.draw(st.integers(1, 20)), data.draw(steps), data.draw(origins)) if each else (length, 1, 0)
        for length, each in zip(x.shape, changes, strict=True)
    ]
    grid, options = list(zip(*grids, strict=True)), {"order": order, "mode": mode, "cval": 2.5}
    expected = scipy_resample(x, *grid, output=np.float64, **options)
    for kernel, answer in answers(resample, x, *grid, **options):
        assert_close(answer, expected, kernel, floor=0.1)


@pytest.mark.parametrize("mode", EXTENSIONS)
def test_the_tables_are_scipys_to_float64_precision(mode):
    for length, order in itertools.product((1, 2, 3, 6, 11, 70), ORDERS):
        x = randn(length, dtype=np.float64)
        for factor, prefilter, grid_mode in itertools.product((0.6, 2, 2.9), (False, True), (False, True)):
            problem = ZoomProblem.of(Spec.of(x), factor, None, order, mode, 0.7, prefilter, grid_mode)
            expected = scipy_zoom(x, factor, None, order, mode, 0.7, prefilter, grid_mode=grid_mode)
            np.testing.assert_allclose(reference(problem, x), expected, atol=1e-12, err_msg=str(problem))
        problem = ResampleProblem.of(Spec.of(x), 90, 1.25, -30.5, order, mode, 0.7, None)
        expected = scipy_resample(x, [90], [1.25], [-30.5], order=order, mode=mode, cval=0.7)
        np.testing.assert_allclose(reference(problem, x), expected, atol=1e-12, err_msg=str(problem))


@pytest.mark.slow
def test_eight_lanes(machine):
    machine(vector_bytes=32)
    x = randn(3, 5, 21, 19)
    for order in (0, 3):
        expected = scipy_zoom(x, (1, 1.4, 0.7, 2), np.float64, order, "mirror", grid_mode=True)
        for kernel, answer in answers(zoom, x, (1, 1.4, 0.7, 2), None, order, "mirror", grid_mode=True):
            assert_close(answer, expected, kernel)
    expected = interpolate(x[None], (7, 30, 23), mode="trilinear", kernel="separable").argmax(1)
    for _, labels in answers(interpolate_argmax, x[None], (7, 30, 23)):
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "output"),
    [("int16", None), ("uint8", None), ("int16", "float32"), ("float64", None)],
)
def test_other_types_are_read_in_place_and_rounded_as_by_scipy(machine, dtype, output):
    machine()
    low, high = (0, 256) if dtype == "uint8" else (-32768, 32768) if dtype == "int16" else (-200, 200)
    x = np.random.default_rng(0).integers(low, high, (7, 18, 23)).astype(dtype)
    # A doubled grid makes exact halves, and a cubic overshoots the type's range.
    for order, factors, arrange in ((1, 2, np.asfortranarray), (3, (1.6, 0.8, 1.3), np.ascontiguousarray)):
        options = {"output": output, "order": order, "mode": "nearest", "grid_mode": True}
        expected = scipy_zoom(x, factors, **options)
        for kernel, answer in answers(zoom, arrange(x), factors, **options):
            assert answer.dtype == expected.dtype
            assert answer.flags.f_contiguous == (order == 1)
            if answer.dtype.kind == "f":
                assert_close(answer, expected, kernel)
            else:
                np.testing.assert_array_equal(answer, expected, err_msg=kernel)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "float16", "int32", "uint64"])
def test_nearest_keeps_every_bit(machine, dtype):
    machine()
    bits = np.random.default_rng(0).integers(
        0, 2 if dtype == "bool" else 256, (1, 2, 19, 24 * np.dtype(dtype).itemsize)
    )
    x = bits.astype(np.uint8).view(dtype)
    for kernel, answer in on_every_kernel(interpolate, x, scale_factor=(3, 2), mode="nearest-exact").items():
        assert (answer.dtype, answer.tobytes()) == (x.dtype, x.repeat(3, 2).repeat(2, 3).tobytes()), kernel


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "output"), [("int16", "float32"), ("float64", "int16")])
def test_a_change_of_type_alone_stays_within_both_arrays(machine, dtype, output):
    machine()
    x = np.arange(3 * 5 * 7, dtype=dtype).reshape(3, 5, 7)
    for kernel, answer in answers(zoom, x, 1, output):
        np.testing.assert_array_equal(answer, x, err_msg=kernel)


def test_a_coordinate_just_outside_is_the_constant_as_in_scipy():
    x = ones(4, 29)
    expected = scipy_zoom(x, (1, 26 / 29), order=1, cval=np.nan)
    assert np.isnan(expected[:, -1]).all()
    for kernel, answer in on_every_kernel(zoom, x, (1, 26 / 29), order=1, cval=np.nan).items():
        np.testing.assert_allclose(answer, expected, rtol=1e-6, err_msg=kernel)


def test_the_constant_is_exact_and_takes_the_results_type():
    x = ones(3, 3)
    for order in ORDERS:
        answer = resample(x, (7, 7), 0.7, -1, order=order, mode="constant", cval=-1024.3)
        assert (answer == np.float32(-1024.3)).sum() == 49 - 9
    assert resample(np.ones(2, np.uint8), 4, 1, -1, order=0, mode="constant", cval=300).tolist() == [255, 1, 1, 255]


@pytest.mark.parametrize("mode", EXTENSIONS)
def test_nan_does_not_spread_through_a_weight_of_zero(mode):
    x = ones(5, 5)
    x[2, 2] = np.nan
    for kernel, answer in on_every_kernel(zoom, x, 9 / 5, order=1, mode=mode, cval=np.nan).items():
        assert np.argwhere(np.isnan(answer)).tolist() == [[i, j] for i in (3, 4, 5) for j in (3, 4, 5)], kernel


def test_a_cubic_keeps_a_nan_near_and_out_of_other_channels():
    x = ones(2, 100)
    x[0, 50] = np.nan
    spoilt = np.argwhere(np.isnan(zoom(x, (1, 2), mode="grid-wrap", grid_mode=True)))
    assert (spoilt[:, 0] == 0).all() and spoilt[:, 1].min() > 70 and spoilt[:, 1].max() < 130


def test_lengths_are_rounded_as_by_scipy():
    assert zoom(ones(5, 7, 3), (0.5, 0.5, 1.5), order=0).shape == (2, 4, 4)
    assert zoom(ones(5, 2), (1, 0.1)).shape == (5, 0)
    assert zoom(ones(0, 2), 2).shape == (0, 4)
    assert interpolate(ones(0, 2, 3), 5).shape == (0, 2, 5)
    assert interpolate_argmax(ones(0, 2, 3), 5).shape == (0, 5)


@pytest.mark.parametrize("factor", [0.1, 0.3, 0.7, 1.1])
def test_float32_factors_round_lengths_as_in_scipy(factor):
    """A NIfTI header holds its spacings in float32."""
    single = np.float32(factor)
    for x, zooms in itertools.product(map(ones, (5, 15, 45)), (single, [single], np.array([single]), np.array(single))):
        assert zoom(x, zooms, order=0).shape == scipy_zoom(x, zooms, order=0).shape, (len(x), zooms)


def test_a_factor_of_a_narrow_type_does_not_overflow():
    assert zoom(ones(100), np.uint8(3), order=0).shape == (300,)
    assert zoom(ones(2049), [np.float16(1)], order=0).shape == (2049,)


@pytest.mark.parametrize(("dtype", "cval"), [("int64", 2**63 - 1), ("int64", 2**52 + 1), ("uint64", 2**64 - 1)])
def test_a_constant_label_keeps_every_digit(dtype, cval):
    assert resample(np.ones(1, dtype), 2, 1, order=0, mode="constant", cval=cval).tolist() == [1, cval]


@pytest.mark.slow
def test_tensors_are_taken_as_torch_takes_them():
    torch = pytest.importorskip("torch")
    import perflab.torch

    logits = torch.eye(2)[None].requires_grad_()
    assert interpolate_argmax(logits, 4).tolist() == [[0, 0, 1, 1]]
    for size in torch.tensor(4), [torch.tensor(4)]:
        assert torch.equal(perflab.torch.interpolate(logits, size), torch.nn.functional.interpolate(logits, size))
    factors = np.array([0.7, 1.1], np.float32)
    assert zoom(torch.ones(5, 15, device="meta"), factors).shape == scipy_zoom(ones(5, 15), factors).shape


def test_the_first_class_wins_a_tie_and_the_first_nan_wins_all():
    x = np.repeat(randn(1, 1, 3, 4, 5), 4, axis=1)
    for labels in on_every_kernel(interpolate_argmax, x, (7, 5, 10)).values():
        assert not labels.any()
    nan, inf = np.nan, np.inf
    x = np.array([[[1, nan, 1, -inf, inf], [nan, nan, 2, -inf, nan], [9, 9, inf, -inf, nan]]], np.float32)
    assert interpolate_argmax(x, 5).tolist() == [[1, 0, 2, 0, 1]]


@pytest.mark.slow
def test_labels_take_the_smallest_type_and_half_precision_ties_as_when_stored():
    for classes, dtype in ((256, np.uint8), (257, np.uint16)):
        labels = interpolate_argmax(np.arange(classes, dtype=np.float32).reshape(1, -1, 1), 2)
        assert (labels.dtype, labels.tolist()) == (dtype, [[classes - 1] * 2])
    x = (randn(1, 9, 4, 5, 6) / 100 + 8).astype(np.float16)
    expected = interpolate(x, 13, mode="trilinear", kernel="separable").argmax(1)
    np.testing.assert_array_equal(interpolate_argmax(x, 13), expected)


CALLS = {
    "bilinear": partial(interpolate, size=(9, 20), mode="bilinear"),
    "nearest": partial(interpolate, size=(9, 20)),
    "argmax": partial(interpolate_argmax, size=(9, 20)),
    "zoom": partial(zoom, zoom=(1, 1, 1.5, 0.7)),
    "resample": partial(resample, shape=(2, 5, 4, 9), step=(1, 1, 1.4, -1), origin=(0, 0, 0.2, 9.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_view_gives_the_answer_of_its_copy(tmp_path, call):
    x = randn(2, 5, 6, 10)
    expected = call(x)
    for kind, view in (awkward_views(x, tmp_path) | {"channels-last": channels_last(x)}).items():
        for kernel, answer in on_every_kernel(call.func, view, **call.keywords).items():
            np.testing.assert_allclose(answer, expected, atol=1e-5, err_msg=f"{kernel} on a {kind} view")
    for kind, out in awkward_views(expected, tmp_path).items():
        for kernel in eligible(call.func, channels_last(x), **call.keywords) if out.flags.writeable else ():
            out[...] = 77
            assert call(channels_last(x), out=out, kernel=kernel) is out
            np.testing.assert_allclose(out, expected, atol=1e-5, err_msg=f"{kernel} into a {kind} view")
    assert call(np.asfortranarray(x)).flags.f_contiguous
    assert call is CALLS["argmax"] or np.moveaxis(call(channels_last(x)), 1, -1).flags.c_contiguous


@pytest.mark.parametrize("shape", [(2, 5, 6, 7), (1, 19, 3, 4, 5)])
def test_either_layout_goes_into_a_slice_of_either(machine, shape):
    machine()
    x, mode = randn(*shape), LINEAR_MODES[len(shape) - 3]
    expected = interpolate(x, 9, mode=mode)
    for arrange_source, arrange_result in itertools.product((np.asarray, channels_last), repeat=2):
        source, joined = arrange_source(x), arrange_result(np.zeros((shape[0], 24, *expected.shape[2:]), np.float32))
        part = joined[:, 2 : 2 + shape[1]]
        problem = InterpolateProblem.of(Spec.of(source), 9, None, mode, None)
        problem = replace(problem, result_order=InterpolateProblem.of(Spec.of(part), 9, None, mode, None).source_order)
        for candidate in plan_for(problem).candidates:
            if not candidate.rejected:
                part[...] = np.nan
                candidate.build([Spec.of(source).steps, Spec.of(part).steps]).run(source, part)
                assert_close(part, expected, candidate.name)
                assert np.count_nonzero(joined) == part.size


def test_output_is_a_type_or_an_array():
    x, output = np.arange(4.0), np.zeros(7, np.int16)
    assert zoom(x, 7 / 4, output, order=1) is output
    assert output.tolist() == [0, 1, 1, 2, 2, 3, 3]
    assert zoom(x.tolist(), 7 / 4, "int16", order=1).tolist() == output.tolist()
    assert perflab.explain(zoom, x, 7 / 4, output, order=1).problem.result_dtype == np.int16


@pytest.mark.slow
def test_scratch_grows_with_neither_classes_nor_depth():
    def scratch(function, x, shape, *args):
        out = np.empty(shape, x.dtype if function is zoom else np.uint8)
        return peak_bytes(lambda: function(x, *args, out=out))

    few, many = (scratch(interpolate_argmax, ones(1, n, 40, 32, 32), (1, 80, 64, 64), (80, 64, 64)) for n in (2, 200))
    assert many < 1.1 * few < 2**21
    assert scratch(zoom, ones(4, 4), (8000, 500), (2000, 125), None, 1) < 8000 * 500
    scan = np.ones((2000, 32, 32), np.int16, order="C")
    assert scratch(zoom, scan, (3000, 48, 48), 1.5) < scan.nbytes / 8


X = ones(1, 2, 3, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(interpolate, X, 4, mode="bicubic"), perflab.InputError, "mode='bicubic' is not supported"),
        (partial(interpolate, X, 4, mode="trilinear"), perflab.InputError, "takes 'bilinear'"),
        (partial(interpolate, X, 4, align_corners=False), perflab.InputError, "align_corners"),
        (partial(interpolate, X, (4, 4, 4)), perflab.InputError, "size takes one number"),
        (partial(interpolate, X), perflab.InputError, "exactly one of size and scale_factor"),
        (partial(interpolate, X[0, 0], 4), perflab.InputError, "x must have"),
        (partial(interpolate, X > 0, 4, mode="bilinear"), TypeError, "x has dtype bool"),
        (partial(interpolate, X.astype(complex), 4), TypeError, "x has dtype complex"),
        (partial(interpolate, None, 4), TypeError, "x must be"),
        (partial(interpolate, X, scale_factor=1e6), MemoryError, "the output"),
        (partial(interpolate_argmax, X[:, :0], 4), perflab.InputError, "no classes"),
        (partial(interpolate_argmax, X, 4, out=np.zeros((1, 4, 4), int)), TypeError, "out has dtype"),
        *((partial(zoom, X, 2, order=n), perflab.InputError, f"order={n} is not supported") for n in (2, 4, 5, -1)),
        (partial(zoom, X, 2, order=1.0), TypeError, "order takes an integer"),
        (partial(zoom, X, 2, mode="edge"), perflab.InputError, "mode='edge' is not supported"),
        (partial(zoom, X, 2), perflab.InputError, "at most three axes"),
        (partial(zoom, ones(*[2] * 6), (2, *[1] * 5)), perflab.InputError, "at most five axes"),
        *((partial(zoom, X[0], bad), perflab.InputError, "zoom") for bad in (-1, np.nan, np.inf, (2, 2), "2")),
        (partial(zoom, X[0], 2, "nonsense"), TypeError, "output must be"),
        (partial(zoom, X[0], 2, bool, 0), TypeError, "output can be bool only if the input is"),
        (partial(zoom, X[0], 2, complex), TypeError, "output has dtype"),
        (partial(zoom, X[0], 2, X[0], out=X[0]), perflab.InputError, "only one"),
        (partial(zoom, X[0], 2, X[0].copy()), perflab.InputError, "out has shape"),
        (partial(zoom, X[0], 2, cval="0"), TypeError, "cval"),
        (partial(zoom, X[0], 2, kernel="separable"), perflab.InputError, "a cubic"),
        (partial(zoom, np.ma.masked_array(X[0]), 2), TypeError, "masked"),
        (partial(zoom, np.array(1.0), 2), perflab.InputError, "at least one axis"),
        (partial(resample, X[0], (2, 2), 1), perflab.InputError, "shape must have"),
        (partial(resample, X[0], 2, np.nan), perflab.InputError, "step must be finite"),
        (partial(resample, X[0], 2, 1, (0, 0)), perflab.InputError, "origin takes one number"),
        (partial(resample, ones(0), 2, 1), perflab.InputError, "input is empty"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
