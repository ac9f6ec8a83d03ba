"""Trilinear resampling: every kernel against the reference, and that against SciPy and PyTorch."""

import itertools
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

import perflab
from perflab import upsample_trilinear as forward
from perflab import upsample_trilinear_backward as backward
from perflab.core.layout import arranged
from perflab.ops.upsample.coordinates import Axis
from perflab.ops.upsample.op import UPSAMPLE, UPSAMPLE_BACKWARD
from perflab.ops.upsample.reference import reference
from tests.helpers import (
    TINY_CACHES,
    VECTOR_UNITS,
    assert_close,
    awkward_views,
    channels_last,
    eligible,
    guarded,
    on_every_kernel,
    ones,
    peak_bytes,
    public_call,
    randn,
)
from tests.ops.helpers import offered, upsample_problems

pytestmark = pytest.mark.usefixtures("eager_threads")

KERNELS = [kernel.name for kernel in UPSAMPLE.kernels_on("cpu") + UPSAMPLE_BACKWARD.kernels_on("cpu")]


def check(kernel, problem, at_end=True):
    source = guarded(*problem.random_inputs(), at_end)
    expected, answers = reference(problem, source), []
    for threads in (1, 2, 5):
        perflab.set_num_threads(threads)
        out = guarded(arranged(np.full(expected.shape, np.nan, problem.dtype), problem.layout), at_end)
        answers.append(public_call(problem, [source])(kernel=kernel, out=out))
    assert_close(answers[0], expected, f"{kernel} on {problem}", floor=0.1)
    for answer in answers[1:]:
        np.testing.assert_array_equal(answer, answers[0])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=80)
@given(data=st.data(), small_caches=st.booleans(), at_end=st.booleans())
def test_kernel_matches_reference_at_every_thread_count(machine, kernel, data, small_caches, at_end):
    machine(**TINY_CACHES if small_caches else {})
    check(kernel, data.draw(upsample_problems(kernel)), at_end)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("variant", ["float16", "float64", *VECTOR_UNITS])
@settings(max_examples=6)
@given(data=st.data())
def test_other_types_and_vector_widths(machine, variant, kernel, data):
    machine(**{"vector_bytes": VECTOR_UNITS[variant][0]} if variant in VECTOR_UNITS else {})
    check(kernel, data.draw(upsample_problems(kernel, "float32" if variant in VECTOR_UNITS else variant)))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@settings(max_examples=5)
@given(data=st.data())
def test_every_offered_value_of_every_parameter(machine, kernel, data):
    machine()
    problem = data.draw(upsample_problems(kernel))
    for spelled in offered(kernel, problem):
        check(spelled, problem)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [kernel.name for kernel in UPSAMPLE_BACKWARD.kernels_on("cpu")])
@settings(max_examples=25)
@given(data=st.data())
def test_backward_is_the_adjoint_of_forward(kernel, data):
    transposed = data.draw(upsample_problems(kernel, "float64"))
    problem = replace(transposed, backward=False)
    (x,), (grad,) = problem.random_inputs(seed=1), transposed.random_inputs(seed=2)
    pulled_back = np.vdot(x, public_call(transposed, [grad])(kernel=kernel))
    call = public_call(problem, [x])
    for answer in on_every_kernel(call.func, *call.args, **call.keywords).values():
        assert np.vdot(answer, grad) == pytest.approx(pulled_back, abs=1e-10)


@given(problem=upsample_problems(dtype="float64"))
def test_reference_matches_scipy(problem):
    (x,) = problem.random_inputs()
    lines = []
    for inputs, outputs, scale in zip(x.shape[2:], problem.size, problem.scale_factor or [0] * 3, strict=True):
        if problem.align_corners or inputs == outputs:
            lines.append(np.linspace(0, inputs - 1, outputs))
        else:
            lines.append((np.arange(outputs) + 0.5) / (scale or outputs / inputs) - 0.5)
    expected = map_coordinates(x[0, 0], np.meshgrid(*lines, indexing="ij"), order=1, mode="nearest")
    np.testing.assert_allclose(reference(problem, x)[0, 0], expected, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"size": (7, 3, 11)}, {"scale_factor": (1.7, 0.6, 2.3)}, {"scale_factor": 2}])
@pytest.mark.parametrize("align_corners", [False, True])
def test_tensors_match_pytorch(options, align_corners):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(randn(2, 3, 4, 5, 6, dtype=np.float64)).requires_grad_()
    expected = torch.nn.functional.interpolate(x, **options, mode="trilinear", align_corners=align_corners)
    grad = torch.from_numpy(randn(*expected.shape, dtype=np.float64))
    expected.backward(grad)
    torch.testing.assert_close(forward(x.detach(), **options, align_corners=align_corners), expected.detach())
    torch.testing.assert_close(backward(grad, x.shape, options.get("scale_factor"), align_corners), x.grad)


def line(*values):
    return np.array(values, np.float32).reshape(1, 1, 1, 1, -1)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (line(1, 2, 3, 4), {"scale_factor": (1, 1, 1.3)}, [1, 1.6538, 2.4231, 3.1923, 3.9615]),
        (line(1, 2, 3, 4), {"size": (1, 1, 5)}, [1, 1.7, 2.5, 3.3, 4]),
        (line(1, 2, 3, 4), {"scale_factor": [1, 1, 1.3], "recompute_scale_factor": True}, [1, 1.7, 2.5, 3.3, 4]),
        (line(1, 2, 3, 4), {"scale_factor": (1, 1, 1.2)}, [1, 2, 3, 4]),
        (line(0, 4), {"scale_factor": (1, 1, 2.4)}, [0, 0.5, 2.1667, 3.8333]),  # twice as long, yet not doubled
        (line(*range(10)), {"size": 1, "align_corners": True}, [0]),
        (line(*range(10)), {"size": 1}, [4.5]),
        (line(7), {"size": 2}, [7] * 8),
        (line(1, np.inf, np.nan), {"size": (1, 1, 3)}, [1, np.inf, np.nan]),
        (line(1, np.inf, 1, 1), {"size": (1, 1, 8)}, [1, np.inf, np.inf, np.inf, np.inf, 1, 1, 1]),
    ],
)
def test_known_answers(x, options, expected):
    for kernel, answer in on_every_kernel(forward, x, **options).items():
        np.testing.assert_allclose(answer.ravel(), expected, atol=1e-4, err_msg=kernel)


def test_backward_of_a_shrink_leaves_zeros():
    for answer in on_every_kernel(backward, ones(1, 1, 1, 1, 2), (1, 1, 1, 1, 8)).values():
        assert answer.ravel().tolist() == [0, 0.5, 0.5, 0, 0, 0.5, 0.5, 0]


def test_backward_sums_stay_accurate():
    for answer in on_every_kernel(backward, ones(1, 1, 16, 16, 16, dtype=np.float16), (1, 1, 1, 1, 1)).values():
        assert answer.item() == 4096
    for answer in on_every_kernel(backward, np.full((1, 1, 1, 1, 100_000), 0.1, np.float32), (1,) * 5).values():
        assert answer.item() == pytest.approx(10_000, rel=2e-5)


def test_nan_in_the_gradient_reaches_only_its_inputs():
    grad = ones(1, 1, 8, 8, 8)
    grad[0, 0, 3, 0, 4] = np.nan
    for kernel, answer in on_every_kernel(backward, grad, (1, 1, 4, 4, 4)).items():
        assert np.argwhere(np.isnan(answer[0, 0])).tolist() == [[1, 0, 1], [1, 0, 2], [2, 0, 1], [2, 0, 2]], kernel


def test_many_planes():
    for answer in on_every_kernel(forward, ones(70_000, 1, 1, 2, 2), scale_factor=2).values():
        assert answer.shape == (70_000, 1, 2, 4, 4)
        assert (answer == 1).all()


@pytest.mark.skipif(not os.environ.get("PERFLAB_TEST_LARGE"), reason="needs 10 GB; set PERFLAB_TEST_LARGE=1")
def test_output_beyond_two_billion_elements():
    x, out = ones(1, 1, 646, 646, 646), np.empty((1, 1, 1292, 1292, 1292), np.float32)
    for kernel in eligible(forward, x, scale_factor=2):
        out[...] = 0
        forward(x, scale_factor=2, out=out, kernel=kernel)
        assert out.min() == out.max() == 1
    for kernel in eligible(backward, out, x.shape):
        x[...] = 0
        backward(out, x.shape, out=x, kernel=kernel)
        assert x.min() == x.max() == 8


def test_offsets_beyond_32_bits(tmp_path):
    """A sparse file puts two small planes more than 2**32 elements apart."""
    far = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(1, 1, 2, 2**30 + 8, 4))[:, :, :, :4]
    small = randn(1, 1, 1, 2, 2)
    for kernel, expected in on_every_kernel(forward, small, scale_factor=2).items():
        np.testing.assert_array_equal(forward(small, scale_factor=2, out=far, kernel=kernel), expected)
    for operation, size in ((forward, (4, 8, 8)), (backward, small.shape)):
        for kernel, expected in on_every_kernel(operation, np.array(far), size).items():
            np.testing.assert_array_equal(operation(far, size, kernel=kernel), expected)


@pytest.mark.parametrize(("operation", "size"), [(forward, (7, 5, 20)), (backward, (2, 3, 3, 4, 5))])
def test_any_view_gives_the_answer_of_its_copy(tmp_path, operation, size):
    source = randn(2, 3, 4, 6, 10)
    expected = operation(source, size)
    for kind, view in awkward_views(source, tmp_path).items():
        for kernel, answer in on_every_kernel(operation, view, size).items():
            assert_close(answer, expected, f"{kernel} on a {kind} view")
    for kind, out in awkward_views(expected, tmp_path).items():
        for kernel in eligible(operation, channels_last(source), size) if out.flags.writeable else ():
            out[...] = np.nan
            assert_close(operation(channels_last(source), size, out=out, kernel=kernel), expected, f"{kernel} {kind}")
    assert np.moveaxis(operation(channels_last(source), size), 1, -1).flags.c_contiguous


def test_out_may_overlap_the_input():
    out = randn(1, 1, 8, 8, 8)
    x = out[:, :, :4, :4, :4]
    expected = forward(x.copy(), 8)
    np.testing.assert_array_equal(forward(x, 8, out=out), expected)


def test_empty_batch_or_channels():
    for shape in ((0, 2, 3, 3, 3), (2, 0, 3, 3, 3)):
        assert forward(ones(*shape), 4).shape == (*shape[:2], 4, 4, 4)
        assert backward(ones(*shape[:2], 4, 4, 4), shape).shape == shape


def test_memory_mapped_volumes_are_not_copied(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1, 1, 600, 32, 32))
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (1, 1, 1200, 64, 64))
    x[...] = 3
    for kernel in eligible(forward, x, scale_factor=2):
        assert peak_bytes(lambda: forward(x, scale_factor=2, out=out, kernel=kernel)) < x.nbytes / 8  # noqa: B023
    assert (out == 3).all()
    for kernel in eligible(backward, out, x.shape):
        assert peak_bytes(lambda: backward(out, x.shape, out=x, kernel=kernel)) < x.nbytes / 8  # noqa: B023
    assert (x == 24).all()


X = ones(1, 2, 3, 3, 3)


@pytest.mark.parametrize(
    ("operation", "arguments", "message"),
    [
        *((forward, {"scale_factor": bad}, "scale_factor") for bad in (np.nan, np.inf, 0, -1, 0.1, "2", (2, 2), 1e300)),
        *((forward, {"size": bad}, "size") for bad in (0, -3, 2.5, (4, 4), (4, 0, 4), "4", 2**40)),
        (forward, {}, "exactly one of size and scale_factor"),
        (forward, {"size": 4, "scale_factor": 2}, "exactly one of size and scale_factor"),
        (forward, {"size": 4, "recompute_scale_factor": True}, "recompute_scale_factor"),
        (forward, {"size": 4, "align_corners": "false"}, "align_corners"),
        (forward, {"x": ones(1, 2, 0, 3, 3), "size": 4}, "x has an empty spatial axis"),
        (forward, {"x": ones(2, 3, 3, 3), "size": 4}, "x must have shape"),
        (forward, {"size": 4, "kernel": "separable_2x"}, "exactly doubled.*Eligible"),
        (backward, {"input_shape": (3, 3, 3)}, "input_shape"),
        (backward, {"input_shape": (1, 3, 2, 2, 2)}, "input_shape.*batch or channels"),
        (backward, {"input_shape": (1, 2, 2, 0, 2)}, "input_shape has an empty"),
        (backward, {"input_shape": (1, 2, 2, 2, 2), "scale_factor": 2}, "scale_factor=2 takes"),
    ],
)
def test_bad_input_is_named(operation, arguments, message):
    with pytest.raises(ValueError, match=message):
        operation(**{"x" if operation is forward else "grad": X, **arguments})


def test_output_too_large_for_memory():
    with pytest.raises(MemoryError, match="the output of shape"):
        forward(X, scale_factor=1e5)
    with pytest.raises(MemoryError, match="the output of shape"):
        backward(X, (1, 2, 10**5, 10**5, 10**5))


def test_a_whole_coordinate_reads_one_sample():
    line = np.arange(21, dtype=np.float32).reshape(1, 1, 1, 1, 21)
    line[..., [9, 11]] = np.nan
    for kernel, answer in on_every_kernel(perflab.upsample_trilinear, line, (1, 1, 19)).items():
        assert answer[0, 0, 0, 0, 9] == 10, kernel


@pytest.mark.parametrize("align_corners", [False, True])
def test_coordinates_are_whole_just_where_the_exact_ones_are(align_corners):
    for inputs, outputs in itertools.product(range(2, 70), repeat=2):
        i = np.arange(outputs)
        above, below = (
            (i * (inputs - 1), outputs - 1) if align_corners else ((2 * i + 1) * inputs - outputs, 2 * outputs)
        )
        exact = np.clip(above, 0, (inputs - 1) * below)
        for scale in (None, outputs / inputs):
            positions = Axis.of(inputs, outputs, scale, align_corners).positions()
            assert ((positions % 1 == 0) == (exact % below == 0)).all(), (inputs, outputs, scale)
