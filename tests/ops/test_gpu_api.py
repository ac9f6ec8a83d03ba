"""The public calls on GPU arrays, and host arrays sent to a GPU."""

import numpy as np
import pytest

import perflab
from perflab.backends.cuda import arrays
from perflab.backends.cuda.arrays import download, upload
from perflab.core.layout import layout_of
from perflab.core.operation import OPERATIONS
from tests.gpu_cases import EXPECTED, VOLUME, B, W, X
from tests.helpers import assert_close, channels_last, ones, randn


def views(array):
    """The same values on the GPU, stored in ways that a kernel might not expect."""
    spaced = upload(np.zeros([2 * length for length in array.shape], array.dtype))[(slice(None, None, 2),) * array.ndim]
    arrays.copy(upload(array), spaced)
    return {
        "spaced": spaced,
        "reversed": upload(np.flip(array).copy())[(slice(None, None, -1),) * array.ndim],
        "fortran": upload(np.asfortranarray(array)),
        "off alignment": upload(np.append(array.flat[0], array))[1:].reshape(array.shape),
    }


def test_arrays_stay_on_the_gpu_and_keep_their_order(transfers):
    for x in (X, channels_last(X)):
        resident = [upload(array) for array in (x, W, B)]
        assert transfers
        transfers.clear()
        result = perflab.conv2d(*resident, padding=1)
        assert transfers == []
        assert layout_of(result.shape, result.strides) == layout_of(x.shape, x.strides)
        assert_close(download(result), EXPECTED)


def test_views_in_and_out(gpu):
    for kind, x in views(X).items():
        out = views(np.zeros(EXPECTED.shape, "f4"))[kind]
        assert perflab.conv2d(x, views(W)[kind], views(B)[kind], padding=1, out=out) is out
        assert_close(download(out), EXPECTED, kind)
        resized = perflab.upsample_trilinear(views(VOLUME)[kind], 7)
        assert_close(download(resized), perflab.upsample_trilinear(VOLUME, 7), kind)


def test_out_may_overlap_the_input(gpu):
    x, weight = upload(X), randn(6, 6, 3, 3)
    perflab.conv2d(x, upload(weight), padding=1, out=x)
    assert_close(download(x), perflab.conv2d(X, weight, padding=1))


def test_unbatched_and_empty(gpu):
    assert_close(download(perflab.conv2d(upload(X[0]), upload(W), upload(B), padding=1)), EXPECTED[0])
    assert_close(perflab.conv2d(X[0], W, B, padding=1, device="cuda"), EXPECTED[0])
    assert perflab.conv2d(upload(X[:0]), upload(W)).shape == (0, 4, 7, 5)
    assert perflab.conv2d(X[:0], W, device="cuda").shape == (0, 4, 7, 5)
    assert perflab.upsample_trilinear(upload(VOLUME[:0]), 3).shape == (0, 3, 3, 3, 3)


@pytest.mark.slow
def test_a_layer_copies_its_weights_and_uploads_them_once(transfers):
    weight = upload(W)
    layer, x = perflab.Conv2d(weight, upload(B), padding=1, activation=lambda y: np.maximum(y, 0)), upload(X)
    arrays.copy(None, weight)
    layer(x)
    assert transfers
    transfers.clear()
    result = layer(x)
    assert transfers == []
    for answer in (download(result), layer(X), layer(X, device="cuda"), download(layer(x, device="cpu"))):
        assert_close(answer, np.maximum(EXPECTED, 0))


def test_device_and_kernel_send_arrays_across(gpu):
    assert_close(perflab.conv2d(X[..., ::-1].copy()[..., ::-1], W, B, padding=1, kernel="cuda_direct"), EXPECTED)
    assert_close(download(perflab.conv2d(*map(upload, (X, W, B)), padding=1, kernel="direct_pixels")), EXPECTED)
    expected, out = perflab.upsample_trilinear_backward(VOLUME, (2, 3, 2, 3, 4)), np.empty((2, 3, 2, 3, 8), "f4")
    assert_close(
        perflab.upsample_trilinear_backward(VOLUME, expected.shape, device="cuda", out=out[..., ::2]), expected
    )
    assert_close(download(perflab.upsample_trilinear_backward(upload(VOLUME), expected.shape, device="cpu")), expected)


def test_the_atomic_kernel_runs_only_when_named(gpu):
    plan = perflab.explain(perflab.upsample_trilinear_backward, upload(ones(1, 1, 16, 16, 16)), (1, 1, 1, 1, 1))
    assert [(c.name, c.repeatable) for c in plan.candidates] == [("cuda_scatter", False), ("cuda_gather", True)]
    assert plan.chosen == "cuda_gather"
    assert "not repeatable" in str(plan)


def test_bad_input_is_named(gpu):
    x, weight = upload(X), upload(W)
    for error, message, call in (
        (TypeError, "weight must be on the GPU", lambda: perflab.conv2d(x, W)),
        (TypeError, "weight is a CuPy array", lambda: perflab.conv2d(X, weight)),
        (TypeError, "out must be on the GPU", lambda: perflab.conv2d(x, weight, out=np.empty((2, 4, 7, 5), "f4"))),
        (TypeError, "x has dtype int32", lambda: perflab.conv2d(upload(X.astype("i4")), weight)),
        (ValueError, "out has shape", lambda: perflab.conv2d(x, weight, out=x)),
        (ValueError, "Eligible kernels: .*cuda_direct", lambda: perflab.conv2d(x, weight, kernel="cublas_1x1")),
        (ValueError, "kernel='cuda_direct'", lambda: perflab.conv2d(X, W, kernel="cuda_direct", device="cpu")),
        (MemoryError, "the GPU has", lambda: perflab.upsample_trilinear(upload(VOLUME), 20_000)),
    ):
        with pytest.raises(error, match=message):
            call()


def test_a_registered_cupy_kernel_gets_device_arrays(gpu):
    @perflab.register(device="cuda", rejects=lambda p: (p.taps > 1 or p.flops > 1e5) and "too large")
    def mine(x, weight, bias, *options):
        assert all(map(arrays.is_device_array, (x, weight, bias)))
        return perflab.conv2d(x, weight, bias, *options, kernel="cuda_direct")

    try:
        x, weight = upload(X), upload(W[..., :1, :1])
        assert "mine" in [c.name for c in perflab.explain(perflab.conv2d, x, weight).candidates]
        assert_close(download(perflab.conv2d(x, weight, kernel="mine")), perflab.conv2d(X, W[..., :1, :1]))
    finally:
        perflab.unregister("mine")
    assert "mine" not in [kernel.name for kernel in OPERATIONS["conv2d"].kernels]
