"""Tensors that need gradients: differentiable through perflab.torch, and refused elsewhere."""

import pytest

import perflab

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    "options", [{"size": (3, 5, 2)}, {"scale_factor": 1.7, "align_corners": True}, {"scale_factor": 2}]
)
def test_gradcheck(options):
    x = torch.randn(1, 2, 2, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def resized(x):
        return perflab.torch.upsample_trilinear(x, **options)

    torch.testing.assert_close(resized(x), torch.nn.functional.interpolate(x, mode="trilinear", **options))
    assert torch.autograd.gradcheck(resized, x)
    assert torch.autograd.gradgradcheck(resized, x)


def test_a_result_can_be_changed_in_place_and_summed():
    x = torch.ones(1, 1, 2, 2, 2, requires_grad=True)
    perflab.torch.upsample_trilinear(x, scale_factor=2).relu_().sum().backward()
    assert (x.grad == 8).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: perflab.upsample_trilinear(x[None], 2),
        lambda x: perflab.conv2d(x.detach(), x),
        lambda x: perflab.Conv2d(x)(x.detach()),
    ],
)
def test_no_graph_is_cut_silently(call):
    x = torch.ones(1, 1, 2, 2, requires_grad=True)
    with pytest.raises(ValueError, match=r"requires gradients.*detach"):
        call(x)
    with torch.no_grad():
        assert not call(x).requires_grad
