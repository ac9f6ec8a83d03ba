"""Resampling on tensors: the drop-in's derivatives, and every call under torch's compiler and transforms."""

from functools import partial

import numpy as np
import pytest

import perflab

torch = pytest.importorskip("torch")
F = torch.nn.functional


def randn(*shape, **options):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2, 3, 4), {"size": (5, 2), "mode": "bilinear"}),
        ((1, 2, 3, 4), {"scale_factor": 1.7, "mode": "bilinear", "align_corners": True}),
        ((1, 2, 3, 4), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
        ((2, 1, 5), {"scale_factor": 2, "mode": "linear"}),
        ((1, 1, 2, 3, 2), {"size": 3, "mode": "trilinear"}),
        ((1, 2, 3, 4), {"scale_factor": (2.1, 0.6)}),
        ((1, 1, 2, 3, 2), {"scale_factor": 2, "mode": "nearest-exact"}),
    ],
)
def test_values_and_derivatives(shape, options):
    x, resized = randn(*shape, dtype=torch.float64, requires_grad=True), partial(perflab.torch.interpolate, **options)
    torch.testing.assert_close(resized(x), F.interpolate(x, **options))
    assert torch.autograd.gradcheck(resized, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(resized, x)


def test_a_gradient_follows_the_indices_of_its_value_in_any_layout():
    x = randn(1, 4, 2, 3, 3).to(memory_format=torch.channels_last_3d).requires_grad_()
    resized = perflab.torch.interpolate(x, scale_factor=(1, 1, 2.3))
    torch.testing.assert_close(resized, F.interpolate(x, scale_factor=(1, 1, 2.3)), check_stride=True)
    weights = randn(*resized.shape)
    (gradient,) = torch.autograd.grad(resized, x, weights)
    torch.testing.assert_close((gradient * x).sum(), (resized * weights).sum())


def test_what_torch_has_and_we_lack_is_refused_by_name():
    for options in ({"mode": "area"}, {"mode": "bilinear", "antialias": True}):
        with pytest.raises(perflab.InputError, match=r"(area'|antialias=True) is not supported"):
            perflab.torch.interpolate(randn(1, 1, 4, 4), 2, **options)


def test_bfloat16_comes_back_as_it_went():
    x = randn(1, 2, 3, 4).bfloat16()
    expected = F.interpolate(x.float(), 7, mode="bilinear").bfloat16()
    torch.testing.assert_close(perflab.torch.interpolate(x, 7, mode="bilinear"), expected)


CALLS = {
    "bilinear": lambda x: perflab.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "nearest": lambda x: perflab.interpolate(x, (7, 3)),
    "argmax": lambda x: perflab.interpolate_argmax(x, (7, 9)),
    "zoom": lambda x: perflab.zoom(x, (1, 1, 2, 0.7), order=1),
    "resample": lambda x: perflab.resample(x, (2, 5, 3, 4), (1, 1, 1.2, 0.5), dtype=np.float64),
}


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_call_is_an_operator_whose_shape_rule_is_true(call):
    x = randn(2, 5, 4, 6)
    for arranged in (
        x,
        x.to(memory_format=torch.channels_last),
        x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    ):
        expected = torch.from_numpy(call(arranged.numpy()))
        torch.testing.assert_close(call(arranged), expected, check_stride=True)
        shaped = call(arranged.to("meta"))
        assert (shaped.shape, shaped.stride(), shaped.dtype) == (expected.shape, expected.stride(), expected.dtype)
    torch.testing.assert_close(torch.compile(call, backend="aot_eager", fullgraph=True)(x), call(x))
    torch.testing.assert_close(torch.vmap(call)(torch.stack([x, -x])), torch.stack([call(x), call(-x)]))
    torch.testing.assert_close(torch.jit.trace(call, x, check_trace=False)(-x), call(-x))


@pytest.mark.slow
def test_the_drop_in_trains_when_compiled_for_any_size():
    def loss(resize, x):
        return (resize(x, scale_factor=2.0, mode="bilinear") * resize(x, [2 * n for n in x.shape[2:]])).sum()

    compiled = torch.compile(
        partial(loss, perflab.torch.interpolate), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for x in (randn(2, 3, 4, 5, requires_grad=True), randn(2, 3, 7, 6, requires_grad=True)):
        torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (compiled(x), loss(F.interpolate, x))))


def test_no_derivative_is_lost_silently():
    x = randn(3, 4)
    with pytest.raises(perflab.InputError, match="zoom has no derivative"):
        torch.func.jvp(lambda x: perflab.zoom(x, 2), (x,), (x,))
    with pytest.raises(perflab.InputError, match="requires gradients"):
        perflab.resample(x.requires_grad_(), 2, 1)
