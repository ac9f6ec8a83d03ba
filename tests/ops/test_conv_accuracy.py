"""An output's error follows its own window, whatever lies beside it."""

import numpy as np
import pytest

import perflab
from benchmarks.conv_contrast import case, exact_and_sizes, share_of_bound
from perflab.ops.conv.cpu.winograd_transforms import F2, F4, Strided
from tests.helpers import TINY_CACHES, channels_last, on_every_kernel, ones, randn

# A kernel, the filter's size, and the options.
FORMS = [
    ("winograd_f2", (3, 3), {}),
    ("winograd_f4", (3, 3), {}),
    ("winograd_f4", (7, 2), {"dilation": 2}),
    ("winograd_f4", (5,), {}),
    ("winograd_f4", (3, 3, 3), {"stride": (2, 1, 1)}),
    ("winograd_stride_2", (3, 3), {"stride": 2}),
]
IMAGES = {1: (70,), 2: (17, 18), 3: (5, 9, 10)}
on_every_form = pytest.mark.parametrize(("kernel", "size", "options"), FORMS)


def conv(x, *arguments, **options):
    return getattr(perflab, f"conv{x.ndim - 2}d")(x, *arguments, **options)


def exact(x, weight, bias=None, **options):
    return exact_and_sizes(x, weight, np.zeros(len(weight), x.dtype) if bias is None else bias, **options)[0]


def mask(*shape, share):
    return (np.random.default_rng(0).random(shape) < share).astype(np.float32)


@pytest.mark.parametrize("kernel", [None, "winograd_f4"])
def test_a_dilation_and_an_erosion_of_a_mask_are_exact(kernel):
    sparse, box = mask(1, 32, 96, 96, share=0.01), ones(32, 32, 3, 3)
    np.testing.assert_array_equal(conv(sparse, box, padding=1, kernel=kernel), exact(sparse, box, padding=1))
    solid, cube = mask(1, 32, 8, 24, 24, share=0.9995), ones(32, 32, 3, 3, 3)
    counts = conv(solid, cube, padding=1, kernel=kernel)
    np.testing.assert_array_equal(counts, exact(solid, cube, padding=1))
    assert (counts == 27 * 32).any()


@pytest.mark.parametrize("kernel", [None, "winograd_f4"])
def test_water_in_a_scan_and_spots_on_a_dark_field(kernel):
    rng, shape, (rows, columns) = np.random.default_rng(0), (1, 32, 48, 48), np.indices((48, 48)) - 24
    scan = np.where(rows**2 + columns**2 < 18**2, rng.standard_normal(shape), -3024)
    spots = np.where(rng.random(shape[2:]) < 0.01, 65535, rng.integers(0, 31, shape))
    for x in scan, spots:
        arrays = x.astype(np.float32), randn(32, 32, 3, 3), np.zeros(32, np.float32)
        result = conv(*arrays, padding=1, kernel=kernel)
        assert share_of_bound(result, *exact_and_sizes(*arrays, padding=1)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "size", "options", "dtype"), [*[(*form, "float32") for form in FORMS], (*FORMS[1], "float64")]
)
def test_each_error_is_within_the_bound_at_every_thread_count(machine, eager_threads, kernel, size, options, dtype):
    machine(**TINY_CACHES)
    for seed in range(80):
        x, weight, bias = case(seed, (2, 38, *IMAGES[len(size)]), (38, 19, *size), dtype)
        weight, results = channels_last(weight) if seed % 2 else weight, []
        for threads in (1, 3):
            perflab.set_num_threads(threads)
            results.append(conv(x, weight, bias, padding=2, groups=2, kernel=kernel, **options))
        np.testing.assert_array_equal(*results)
        assert share_of_bound(results[0], *exact_and_sizes(x, weight, bias, padding=2, groups=2, **options)) <= 1, seed


@pytest.mark.slow
def test_the_bound_holds_for_sums_of_several_chunks_and_panels():
    for seed in range(60):
        x, weight, bias = case(seed, (1, 130, 12, 12), (70, 130, 3, 3))
        result = perflab.Conv2d(weight, bias, padding=1)(channels_last(x), kernel="winograd_f4")
        assert share_of_bound(result, *exact_and_sizes(x, weight, bias, padding=1)) <= 1, seed


def test_the_bound_holds_in_a_transposed_conv():
    for seed in range(20):
        x, weight, bias = case(seed, (1, 19, 17, 18), (19, 19, 3, 3))
        result = perflab.conv_transpose2d(x, np.flip(weight, (2, 3)).swapaxes(0, 1), bias, kernel="winograd_f4")
        assert share_of_bound(result, *exact_and_sizes(x, weight, bias, padding=2)) <= 1, seed


@pytest.mark.parametrize(("groups", "taps"), [(1, 30_000), (2, 60_000)])
def test_the_bound_holds_for_a_very_long_filter(groups, taps):
    x, weight = ones(1, 2, taps + 20), np.full((2, 2 // groups, taps), 0.1, np.float32)
    for kernel, result in on_every_kernel(perflab.conv1d, x, weight, groups=groups).items():
        np.testing.assert_allclose(result, 6000, rtol=1e-4, err_msg=kernel)


@on_every_form
def test_a_window_of_zeros_gives_exactly_the_bias(kernel, size, options):
    shape = 2, 19, *IMAGES[len(size)]
    x, weight, bias = randn(*shape) * mask(*shape[2:], share=0.05), randn(19, 19, *size), randn(19) * 100
    is_empty = exact(abs(x), abs(weight), padding=2, **options) == 0
    result = conv(x, weight, bias, padding=2, kernel=kernel, **options)
    assert 0 < is_empty.mean() < 1
    assert (result == bias.reshape(-1, *[1] * len(size)))[is_empty].all()


@on_every_form
@pytest.mark.parametrize("largest", [1, 30, 4000])
def test_whole_numbers_are_exact_beside_fractions(kernel, size, options, largest):
    rng, shape = np.random.default_rng(largest), (2, 19, *IMAGES[len(size)])
    x, weight = rng.integers(0, largest + 1, shape).astype(np.float32), np.rint(3 * randn(19, 19, *size))
    x[:, 7] += mask(*shape[2:], share=0.03) / 4
    weight[::3] /= 7
    is_whole = exact(x % 1, ones(*weight.shape), padding=2, **options) == 0
    is_whole[:, ::3] = False
    result = conv(x, weight, padding=2, kernel=kernel, **options)
    expected, sizes = exact_and_sizes(x, weight, np.zeros(19, np.float32), padding=2, **options)
    assert is_whole.any()
    np.testing.assert_array_equal(result[is_whole], expected[is_whole])
    assert share_of_bound(result, expected, sizes) <= 1


def test_float16_masks_and_activations_see_exact_sums():
    x, weight = mask(1, 19, 17, 18, share=0.01).astype(np.float16), ones(19, 19, 3, 3, dtype=np.float16)
    layer = perflab.Conv2d(weight, padding=1, activation=np.sign)
    np.testing.assert_array_equal(layer(x, kernel="winograd_f4"), np.sign(exact(x, weight, padding=1)))


@on_every_form
@pytest.mark.parametrize("intruder", [1e9, np.nan, np.inf])
def test_only_the_squares_that_hold_an_intruder_are_redone(kernel, size, options, intruder):
    """The direct sum rounds in its own way, so equal bits show that Winograd's value was kept."""
    x, weight = randn(2, 19, *IMAGES[len(size)]), randn(19, 19, *size)
    clean = conv(x, weight, padding=2, kernel=kernel, **options)
    x[0, 3, ..., 0] = intruder
    result, reach = conv(x, weight, padding=2, kernel=kernel, **options), 8
    np.testing.assert_array_equal(result[1], clean[1])
    np.testing.assert_array_equal(result[..., reach:], clean[..., reach:])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, exact(x, weight, padding=2, **options), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_spoils_only_its_filter(poison):
    x, weight = np.maximum(randn(1, 19, 17, 18), 0), randn(19, 19, 3, 3)
    x[..., 9:], weight[2, 5, 1, 0] = 0, poison
    results = [conv(x, weight, kernel=kernel) for kernel in ("winograd_f4", "direct_channels")]
    np.testing.assert_allclose(*results, atol=1e-3)


@on_every_form
def test_ordinary_input_is_not_redone(kernel, size, options):
    x, weight = randn(2, 19, *IMAGES[len(size)]), randn(19, 19, *size)
    scales = np.float32(10) ** np.arange(-9, 10, dtype=np.float32).reshape(-1, *[1] * len(size))
    for image, filters in (x, weight), (np.maximum(x, 0), weight), (x + 1000, weight), (x * scales, weight / scales):
        result = conv(image, filters, padding=1, kernel=kernel, **options)
        # This is too large for the bounds, so it is all redone. A power of two changes no rounding.
        redone = conv(image * 2.0**70, filters, padding=1, kernel=kernel, **options) / 2.0**70
        is_same = (result == redone).all(1)
        assert is_same.mean() < 0.01
        np.testing.assert_allclose(result, redone, atol=1e-4 * abs(redone).max())


@pytest.mark.parametrize("form", [F2, F4, Strided])
def test_the_matrices_are_those_of_a_convolution(form):
    """Some transform of the inputs makes them give each output its three taps."""
    products = np.einsum("op,pt->otp", form.output_matrix, form.weight_matrix).reshape(-1, form.points)
    places = np.add.outer(np.arange(form.side) * form.stride, np.arange(3)).ravel()
    wanted = np.eye(form.points)[places]
    np.testing.assert_allclose(products @ np.linalg.lstsq(products, wanted, rcond=None)[0], wanted, atol=1e-12)
