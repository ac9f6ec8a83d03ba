"""conv1d, conv3d and the transposed convs: every kernel against the references, and those against PyTorch."""

import pickle
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perflab
from perflab.backends.cpu.host import host_target
from perflab.core.layout import LAYOUTS, arranged
from perflab.core.operation import OPERATIONS
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from tests.helpers import (
    TINY_CACHES,
    assert_close,
    awkward_views,
    channels_last,
    on_every_kernel,
    ones,
    peak_bytes,
    public_call,
    randn,
)
from tests.ops.helpers import CONV_KERNELS, OTHER_CONVS, awkward_conv, check_conv, other_conv_problems

pytestmark = pytest.mark.usefixtures("eager_threads")


@st.composite
def volumes(draw, kernel):
    """The kernel's own image, which is compiled for other tests too, under any filter along the depth."""
    taps, stride, dilation, *padding = (draw(st.integers(*ends)) for ends in ((1, 3), (1, 3), (1, 2), (0, 3), (0, 3)))
    if kernel.startswith(("gemm_1x1", "gemm_taps", "grouped")):
        taps, padding = 1, (0, 0)
    image, planes = awkward_conv(kernel), max(dilation * (taps - 1) + 1 - sum(padding), 1) + draw(st.integers(0, 11))
    options = ConvOptions.checked(
        (*image.weight_shape[:2], taps, *image.filter_size),
        (stride, *image.stride),
        (padding, *image.padding),
        (dilation, *image.dilation),
        image.groups,
    )
    shape = *image.input_shape[:2], planes, *image.input_shape[2:]
    return ConvProblem.of(options, shape, "float32", draw(st.sampled_from(LAYOUTS)), draw(st.booleans()))


def runnable(problem):
    kernels = OPERATIONS[problem.operation].kernels_on("cpu")
    return [kernel.name for kernel in kernels if not kernel.rejects(problem, host_target())]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", CONV_KERNELS)
@settings(max_examples=12)
@given(data=st.data(), small_caches=st.booleans(), at_end=st.booleans(), weight_layout=st.sampled_from(LAYOUTS))
def test_kernel_matches_reference_on_volumes(machine, kernel, data, small_caches, at_end, weight_layout):
    machine(**TINY_CACHES if small_caches else {})
    check_conv(kernel, data.draw(volumes(kernel)), at_end, weight_layout)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CONVS)
@settings(max_examples=20)
@given(data=st.data(), at_end=st.booleans(), weight_layout=st.sampled_from(LAYOUTS))
def test_kernels_match_reference_on_any_geometry(machine, name, data, at_end, weight_layout):
    machine()
    for kernel in runnable(problem := data.draw(other_conv_problems(name))):
        check_conv(kernel, problem, at_end, weight_layout)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CONVS)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_types(name, dtype):
    for problem in list(OPERATIONS[name].awkward())[:2]:
        check_conv("gemm_im2col", replace(problem, dtype=np.dtype(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_CONVS)
def test_torchs_own_samples(name, monkeypatch):
    torch = pytest.importorskip("torch")
    # Importing torch's samples wraps these for good, and later tests would meet the wrappers.
    for kind in (torch.ScriptMethod, torch.jit.ScriptFunction):
        monkeypatch.setattr(kind, "__call__", kind.__call__)
    database = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db
    (info,) = (each for each in database if each.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", torch.float32))
    assert len(samples) > 8
    for sample in samples:
        arguments = sample.input, *sample.args
        exact = info.op(*(each if each is None else each.double() for each in arguments), **sample.kwargs)
        assert_close(getattr(perflab, name)(*arguments, **sample.kwargs).numpy(), exact.numpy(), sample.summary())


@pytest.mark.parametrize("name", OTHER_CONVS)
def test_peers_agree_with_the_reference(name):
    pytest.importorskip("torch")
    for problem in list(OPERATIONS[name].awkward())[::3]:
        inputs = problem.random_inputs()
        with ExitStack() as cleanup:
            for peer, found in OPERATIONS[name].peers(problem, inputs, cleanup).items():
                assert_close(
                    np.asarray(found.call()), OPERATIONS[name].reference(problem, *inputs), f"{peer}: {problem}"
                )


@pytest.mark.slow
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv3d", {"padding": 1}),
        ("conv3d", {"padding": 1, "stride": 2}),
        ("conv3d", {"dilation": (2, 1, 1), "stride": (2, 1, 1), "groups": 2}),
        ("conv_transpose3d", {"stride": 2, "padding": 1}),
        ("conv_transpose3d", {}),
    ],
)
def test_a_value_stays_in_its_windows(name, options, poison):
    function, x, weight = getattr(perflab, name), randn(1, 2, 9, 8, 8), ones(2, 2 // options.get("groups", 1), 3, 3, 3)
    clean, spot = function(x, weight, **options), np.zeros_like(x)
    x[0, 0, 4, 4, 3], spot[0, 0, 4, 4, 3] = poison, 1
    reached = function(spot, weight, kernel="gemm_im2col", **options) > 0
    assert 0 < reached.mean() < 0.2
    for kernel, answer in on_every_kernel(function, x, weight, **options).items():
        np.testing.assert_allclose(answer, np.where(reached, poison, clean), 1e-4, 1e-4, err_msg=kernel)


@pytest.mark.parametrize("name", OTHER_CONVS)
def test_any_view_no_batch_no_bias_and_out(name, tmp_path):
    problem = list(OPERATIONS[name].awkward())[-1]
    x, weight, bias = problem.random_inputs()
    function, expected = getattr(perflab, name), OPERATIONS[name].reference(problem, x, weight, bias)
    views = (awkward_views(array, tmp_path) for array in (x, weight, bias))
    for arrays in zip(*(each.values() for each in views), strict=True):
        assert_close(function(*arrays, *problem.options, kernel="gemm_im2col"), expected)
    unbiased = OPERATIONS[name].reference(problem, x, weight, None)
    out = np.flip(np.empty_like(unbiased[1], np.float32))
    assert function(x[1], weight, None, *problem.options, out=out, kernel="gemm_im2col") is out
    assert_close(out, unbiased[1])
    assert function(x[:0], weight, bias, *problem.options).shape == (0, *expected.shape[1:])
    result = function(channels_last(x), weight, bias, *problem.options, kernel="gemm_im2col")
    assert result.strides == arranged(result, "channels_last").strides


@pytest.mark.parametrize(("layer", "function", "rank"), [("Conv1d", "conv1d", 1), ("Conv3d", "conv3d", 3)])
def test_a_layer_keeps_its_weights_and_its_activation(layer, function, rank):
    x, weight = randn(2, 5, *(4, 6, 9)[-rank:]), randn(7, 5, *[3] * rank)
    conv = pickle.loads(pickle.dumps(getattr(perflab, layer)(weight, padding="same", activation=np.tanh)))
    expected = np.tanh(getattr(perflab, function)(x, weight, padding=1))
    for kernel, answer in on_every_kernel(conv, x).items():
        np.testing.assert_allclose(answer, expected, atol=1e-4, err_msg=kernel)
    assert repr(conv).startswith(f"{layer}(weight_shape=(7, 5, 3")


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["winograd_f4", "direct_channels", "gemm_im2col", "direct_pixels", "depthwise_3x3"])
def test_scratch_does_not_grow_with_the_volume(kernel):
    image = awkward_conv(kernel)
    options = ConvOptions.checked((*image.weight_shape[:2], 3, 3, 3), 1, 1, 1, image.groups)
    for size in ((2000, 8, 8), (4, 200, 200), (4, 4, 10_000)):
        problem = ConvProblem.of(options, (1, 19, *size), "float32", "channels_last", False)
        call, out = public_call(problem, problem.random_inputs()), np.empty(problem.output_shape, np.float32)
        assert peak_bytes(lambda: call(kernel=kernel, out=out)) < 6 << 20  # noqa: B023


@pytest.mark.parametrize(
    ("name", "x", "weight", "options", "message"),
    [
        ("conv3d", (1, 2, 4, 4, 4), (2, 2, 3, 3), {}, r"five non-empty axes \(O, I, D, H, W\)"),
        ("conv3d", (2, 4, 4), (2, 2, 3, 3, 3), {}, r"\(N, C, D, H, W\) or \(C, D, H, W\)"),
        ("conv3d", (1, 2, 4, 4, 4), (2, 2, 3, 3, 3), {"stride": (1, 2)}, "stride takes one value or 3"),
        ("conv3d", (1, 2, 2, 4, 4), (2, 2, 3, 3, 3), {}, "spans"),
        ("conv1d", (1, 2, 4), (2, 2, 3, 3), {}, "three non-empty axes"),
        ("conv2d", (1, 2, 4, 4, 4), (2, 2, 3, 3, 3), {}, "four non-empty axes"),
        ("conv_transpose2d", (1, 3, 4, 4), (2, 3, 3, 3), {}, "x has 3 channels, but weight .* takes 2"),
        ("conv_transpose2d", (1, 2, 4, 4), (2, 3, 3, 3), {"output_padding": 1}, "output_padding=1 must be less"),
        ("conv_transpose2d", (1, 2, 4, 4), (2, 3, 3, 3), {"padding": 3}, "leaves nothing"),
        ("conv_transpose2d", (1, 2, 4, 4), (2, 3, 3, 3), {"padding": "same"}, "padding takes integers"),
        ("conv_transpose2d", (1, 3, 4, 4), (3, 3, 3, 3), {"groups": 2}, "does not divide the 3 input channels"),
        ("conv_transpose3d", (1, 2, 4, 4, 4), (2, 3, 1, 1, 1), {"bias": ones(2)}, r"needs \(3,\)"),
    ],
)
def test_bad_arguments(name, x, weight, options, message):
    with pytest.raises(perflab.InputError, match=message):
        getattr(perflab, name)(ones(*x), ones(*weight), **options)


def test_a_huge_stride_is_refused_quickly():
    with pytest.raises(MemoryError):
        perflab.conv_transpose2d(ones(1, 1, 4, 4), ones(1, 1, 2, 2), stride=1 << 24)
