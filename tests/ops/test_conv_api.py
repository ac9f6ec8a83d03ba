"""conv2d and Conv2d as a user meets them: layouts, geometry, `out=` and errors."""

import pickle

import numpy as np
import pytest

import perflab
from perflab import Conv2d, conv2d
from perflab.backends.cpu import memory
from tests.helpers import ar, assert_close, awkward_views, channels_last, eligible, on_every_kernel, ones, randn


def row(*values):
    return np.array(values, np.float32).reshape(1, 1, 1, -1)


@pytest.mark.parametrize(
    ("x", "weight", "options", "expected"),
    [
        (ones(1, 1, 2, 2), ar(1, 1, 4, 4)[:, :, ::2, ::2], {}, [20]),
        (ar(1, 1, 3, 3), channels_last(ar(2, 1, 2, 2)), {}, [19, 25, 37, 43, 51, 73, 117, 139]),
        (row(1, 2, 3, 4), row(1, 10), {"padding": "same"}, [21, 32, 43, 4]),
        (row(1, 2, 3, 4), row(1, 10), {"padding": "valid"}, [21, 32, 43]),
        (row(1, 2, 3, 4), row(1, 10), {"padding": [[0, 0], [1, 0]]}, [10, 21, 32, 43]),
        (row(1, 10).reshape(1, 2, 1, 1), row(1, 2, 3, 4).reshape(4, 1, 1, 1), {"groups": 2}, [1, 2, 30, 40]),
    ],
)
def test_known_answers(x, weight, options, expected):
    for kernel, answer in on_every_kernel(conv2d, x, weight, **options).items():
        assert answer.ravel().tolist() == expected, kernel


def test_same_padding_with_dilation():
    answers = on_every_kernel(conv2d, ones(1, 1, 6, 7), ones(1, 1, 3, 5), padding="same", dilation=(2, 3))
    for answer in answers.values():
        assert_close(answer[0, 0, 0], [6, 4, 4, 6, 4, 4, 6])


@pytest.mark.parametrize(("side", "groups"), [(3, 1), (1, 1), (3, 3)])
def test_empty_batch(side, groups):
    for answer in on_every_kernel(conv2d, ones(0, 3, 5, 5), ones(3, 3 // groups, side, side), groups=groups).values():
        assert answer.shape == (0, 3, 6 - side, 6 - side)


def test_unbatched_input():
    x, weight = randn(3, 6, 7), randn(4, 3, 3, 3)
    np.testing.assert_array_equal(conv2d(x, weight), conv2d(x[None], weight)[0])
    out = np.empty((4, 4, 5), np.float32)
    assert_close(Conv2d(weight)(x, out=out), conv2d(x, weight))


@pytest.mark.parametrize("channels", [1, 5])
def test_output_keeps_the_memory_order(channels):
    x, weight = randn(2, 6, 7, channels).transpose(0, 3, 1, 2), randn(4, channels, 3, 3)
    assert conv2d(x, weight).transpose(0, 2, 3, 1).flags.c_contiguous
    assert conv2d(x.copy(), weight).flags.c_contiguous


@pytest.mark.parametrize(("side", "groups"), [(3, 1), (1, 1), (3, 6)])
def test_any_view_gives_the_answer_of_its_copy(tmp_path, side, groups):
    arrays = {"x": randn(2, 6, 9, 14), "weight": randn(6, 6 // groups, side, side), "bias": randn(6)}
    options = {"padding": side // 2, "groups": groups}
    expected = conv2d(**arrays, **options)
    for name, array in arrays.items():
        for kind, view in awkward_views(array, tmp_path).items():
            for kernel, answer in on_every_kernel(conv2d, **{**arrays, name: view}, **options).items():
                assert type(answer) is np.ndarray
                assert_close(answer, expected, f"{kernel} with a {kind} {name}")
            given = {**arrays, name: view}
            assert_close(Conv2d(given["weight"], given["bias"], **options)(given["x"]), expected, kind)
    for kind, out in awkward_views(expected, tmp_path).items():
        for kernel in eligible(conv2d, **arrays, **options) if out.flags.writeable else ():
            out[...] = np.nan
            assert conv2d(**arrays, **options, out=out, kernel=kernel) is out
            assert_close(out, expected, f"{kernel} into a {kind} out")


@pytest.mark.parametrize("shape", [(1, 6, 9, 14), (2, 1, 9, 14), (2, 6, 1, 14), (2, 6, 9, 1), (1, 1, 1, 1)])
@pytest.mark.parametrize(("side", "groups"), [(3, 1), (1, 1), (3, 6)])
def test_broadcast_input(shape, side, groups):
    x, weight = np.broadcast_to(randn(*shape), (2, 6, 9, 14)), randn(6, 6 // groups, side, side)
    for kernel, answer in on_every_kernel(conv2d, x, weight, groups=groups).items():
        assert_close(answer, conv2d(x.copy(), weight, groups=groups), kernel)


def test_out_may_be_the_input():
    x, weight = randn(1, 32, 40, 40), randn(32, 32, 3, 3)
    expected = conv2d(x, weight, padding=1)
    for call in (lambda a: conv2d(a, weight, padding=1, out=a), lambda a: Conv2d(weight, padding=1)(a, out=a)):
        assert_close(call(x.copy()), expected)


def test_results_do_not_share_memory():
    conv, x = Conv2d(randn(8, 8, 3, 3)), randn(1, 8, 30, 30)
    assert not np.shares_memory(conv(x), conv(x))


def test_conv2d_sees_a_changed_weight_and_a_layer_does_not():
    x, weight, bias = randn(1, 8, 9, 9), randn(8, 8, 3, 3), randn(8)
    layer, before = Conv2d(weight, bias), on_every_kernel(conv2d, x, weight, bias)
    weight *= 2
    bias *= 2
    for kernel, answer in before.items():
        np.testing.assert_array_equal(conv2d(x, weight, bias, kernel=kernel), 2 * answer)
        np.testing.assert_array_equal(layer(x, kernel=kernel), answer)


def test_a_layer_can_be_pickled():
    layer, x = Conv2d(randn(4, 2, 3, 3), randn(4), 2, ((1, 0), (0, 2)), groups=2), randn(1, 4, 9, 9)
    expected = layer(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), expected)


X, W = ones(1, 4, 5, 5), ones(6, 4, 3, 3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"padding": "same", "stride": 2}, ValueError, "padding='same' needs stride 1, got stride=2"),
        ({"padding": "full"}, ValueError, "padding.*'full'"),
        ({"padding": -1}, ValueError, "padding.*-1"),
        ({"padding": (1, 2, 3)}, ValueError, r"padding.*\(1, 2, 3\)"),
        ({"groups": 0}, ValueError, "groups.*0"),
        ({"groups": 4}, ValueError, "groups=4 does not divide"),
        ({"groups": 2}, ValueError, "x has 4 channels.*groups=2"),
        ({"stride": 0}, ValueError, "stride.*0"),
        ({"stride": 1.5}, TypeError, "stride.*1.5"),
        ({"stride": (1.0, 1)}, TypeError, r"stride.*\(1.0, 1\)"),
        ({"stride": True}, TypeError, "stride.*True"),
        ({"stride": {1: 2}}, TypeError, "stride"),
        ({"stride": 2**70}, ValueError, "stride"),
        ({"dilation": 0}, ValueError, "dilation.*0"),
        ({"dilation": 3}, ValueError, r"weight.*dilation=\(3, 3\) spans \(7, 7\)"),
        ({"weight": ones(6, 4, 6, 3)}, ValueError, "weight.*more than x"),
        ({"weight": ones(4, 3, 3)}, ValueError, "weight must have four"),
        ({"weight": W.astype(np.float64)}, TypeError, "x has dtype float32 but weight has float64"),
        ({"bias": ones(5)}, ValueError, r"bias has shape \(5,\)"),
        ({"bias": np.ones(6)}, TypeError, "bias has dtype float64"),
        ({"x": ones(5, 5)}, ValueError, "x must have shape"),
        ({"x": ones(1, 4, 0, 5), "padding": 2}, ValueError, "x has an empty spatial axis"),
        ({"x": X.astype(np.int32)}, TypeError, "x has dtype int32"),
        ({"x": X.astype(np.complex64)}, TypeError, "x has dtype complex64"),
        ({"x": X.tolist()}, TypeError, "x must be a NumPy array.*list"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"out": ones(1, 6, 3, 4)}, ValueError, r"out has shape \(1, 6, 3, 4\)"),
        ({"out": np.ones((1, 6, 3, 3))}, TypeError, "out has dtype float64"),
        ({"out": np.broadcast_to(np.float32(0), (1, 6, 3, 3))}, ValueError, "out is read-only"),
        ({"kernel": "fastest"}, ValueError, "kernel='fastest' is unknown.*direct_channels"),
        ({"kernel": "gemm_1x1"}, ValueError, "needs a 1x1 filter.*Eligible.*winograd_f4"),
        ({"kernel": ["gemm_1x1"]}, ValueError, "kernel"),
        ({"device": "tpu"}, ValueError, "device.*'tpu'"),
        ({"device": "cuda"}, ValueError, "device='cuda' is not available"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    conv2d(X, W), conv2d(X, W, stride=(1, 1))  # a cached good call must not let a bad one through
    arguments = {"x": X, "weight": W, **changes}
    with pytest.raises(error, match=message):
        conv2d(**arguments)
    with pytest.raises(error, match=message):
        perflab.explain(conv2d, **arguments)


def test_output_too_large_for_memory():
    with pytest.raises(MemoryError, match="the output of shape"):
        conv2d(X, W, padding=10**6)


@pytest.mark.slow
def test_torch_in_torch_out():
    torch = pytest.importorskip("torch")
    module = torch.nn.Conv2d(6, 4, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2).requires_grad_(
        False
    )
    x = torch.from_numpy(randn(2, 6, 9, 8)).to(memory_format=torch.channels_last)
    options = module.weight, module.bias, module.stride, module.padding, module.dilation, module.groups
    expected = module(x)
    answer, out = conv2d(x, *options), torch.empty(expected.shape)
    assert answer.is_contiguous(memory_format=torch.channels_last)
    assert Conv2d(*options)(x, out=out) is out
    torch.testing.assert_close(answer, expected)
    torch.testing.assert_close(out, expected)
    with pytest.raises(TypeError, match=r"x has dtype torch\.bfloat16"):
        conv2d(x.bfloat16(), *options)


def test_out_is_checked_on_a_repeated_call_too():
    x, weight = randn(1, 3, 6, 6), randn(3, 3, 3, 3)
    expected, out = perflab.conv2d(x, weight, padding=1), np.empty_like(x)
    for _ in range(2):
        assert perflab.conv2d(x, weight, padding=1, out=out) is out
        np.testing.assert_array_equal(out, expected)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        perflab.conv2d(x, weight, padding=1, out=out)
    np.testing.assert_array_equal(perflab.conv2d(x, weight, padding=1, out=x), expected)


def test_a_large_result_takes_the_memory_of_a_dropped_one_and_never_of_a_living_one():
    x, weight = ones(1, 1, 1024, 1024), ones(4, 1, 1, 1)
    first = perflab.conv2d(x, weight)
    address, view = first.ctypes.data, first[0, 1:, ::2].T[3]
    del first
    second = perflab.conv2d(2 * x, weight)
    assert (view == 1).all() and not np.shares_memory(view, second)
    del view
    assert perflab.conv2d(x, weight).ctypes.data == address
    assert (second == 2).all()


def test_the_memory_that_is_kept_is_bounded():
    for extra in range(20):
        memory.output_allocator((extra + (8 << 20),), np.dtype("f4"), (1,))()
    assert 128 << 20 < sum(each.nbytes for each in memory._spare.values()) <= 256 << 20
