"""torch's compilers, exporters and transforms see our calls."""

import copy
import gc
import io

import numpy as np
import pytest

import perflab
from tests.helpers import python, randn

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def tensor(*shape, seed=0):
    return torch.from_numpy(randn(*shape, seed=seed))


W, B = tensor(4, 3, 3, 3), tensor(4)
RELU_LAYER = perflab.Conv2d(W, B, padding=1, activation=lambda y: np.maximum(y, 0))
PLAIN_LAYER = perflab.Conv2d(W, stride=2)
IMAGE, VOLUME = (2, 3, 7, 6), (1, 2, 3, 4, 5)
# Our call, torch's, and the shape that they take.
CASES = {
    "conv2d": (lambda x: perflab.conv2d(x, W, B, padding="same"), lambda x: F.conv2d(x, W, B, padding=1), IMAGE),
    "unbatched": (lambda x: perflab.conv2d(x, W), lambda x: F.conv2d(x, W), IMAGE[1:]),
    "layer": (lambda x: PLAIN_LAYER(x), lambda x: F.conv2d(x, W, stride=2), IMAGE),
    "activation": (lambda x: RELU_LAYER(x), lambda x: F.conv2d(x, W, B, padding=1).relu(), IMAGE),
    "upsample": (
        lambda x: perflab.upsample_trilinear(x, [2 * n for n in x.shape[2:]]),
        lambda x: F.interpolate(x, scale_factor=2, mode="trilinear"),
        VOLUME,
    ),
    "differentiable": (
        lambda x: perflab.torch.upsample_trilinear(x, scale_factor=1.5),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
        VOLUME,
    ),
    "backward": (
        lambda x: perflab.upsample_trilinear_backward(x, (1, 2, 2, 2, 3)),
        lambda x: torch.ops.aten.upsample_trilinear3d_backward(x, x.shape[2:], (1, 2, 2, 2, 3), False),
        VOLUME,
    ),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def reloaded_trace(module, x):
    torch.jit.save(torch.jit.trace(module, x), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


CAPTURES = {
    "trace": reloaded_trace,
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "strict export": lambda module, x: torch.export.export(module, (x,), strict=True).module(),
}


@pytest.mark.slow
@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("case", CASES)
def test_a_captured_graph_follows_its_input(case, capture):
    ours, theirs, shape = CASES[case]
    torch.compiler.reset()
    captured = CAPTURES[capture](Calling(ours), tensor(*shape))
    resizes = capture in ("trace", "compile")
    for x in (tensor(*shape, seed=1), tensor(*shape[:-1], shape[-1] + 3 * resizes, seed=2)):
        torch.testing.assert_close(captured(x), theirs(x), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_vmap_meta_and_the_old_onnx_exporter(case):
    ours, theirs, shape = CASES[case]
    stack = tensor(*shape, 3)
    expected = torch.stack([theirs(x) for x in stack.unbind(-1)])
    torch.testing.assert_close(torch.vmap(ours, in_dims=-1)(stack), expected, atol=1e-4, rtol=1e-4)
    assert ours(torch.empty(shape, device="meta")).shape == expected.shape[1:]
    with pytest.raises(RuntimeError, match="perflab::"):
        torch.onnx.export(Calling(ours), (tensor(*shape),), io.BytesIO(), dynamo=False)


def test_a_graph_outlives_its_layers_and_tells_them_apart():
    x, scales = tensor(*IMAGE), (1, 2)
    compiled = torch.compile(lambda layer, x: layer(x), backend="eager", fullgraph=True)
    traced = [torch.jit.trace(Calling(perflab.Conv2d(scale * W, activation=abs)), x) for scale in scales]
    gc.collect()
    for scale, graph in zip(scales, traced, strict=True):
        torch.testing.assert_close(graph(x), F.conv2d(x, scale * W).abs())
        torch.testing.assert_close(compiled(perflab.Conv2d(scale * W), x), F.conv2d(x, scale * W))


def test_vmap_over_weights():
    x, weights = tensor(*IMAGE), tensor(2, *W.shape)
    expected = torch.stack([F.conv2d(x, weight) for weight in weights])
    torch.testing.assert_close(torch.vmap(lambda weight: perflab.conv2d(x, weight))(weights), expected)


def test_a_trace_never_snapshots_its_input():
    with pytest.raises(ValueError, match="would keep this call's result as a constant"):
        torch.jit.trace(lambda weight: perflab.Conv2d(weight)(tensor(*IMAGE)), W)


def test_a_compiled_function_may_call_us_on_numpy_arrays():
    x, weight = randn(*IMAGE), W.numpy()
    compiled = torch.compile(
        lambda x: perflab.conv2d(x + 1, weight) * RELU_LAYER(x).sum(), backend="eager", fullgraph=True
    )
    for image in (x, 2 * x):
        np.testing.assert_allclose(compiled(image), perflab.conv2d(image + 1, weight) * RELU_LAYER(image).sum(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("last", [False, True])
def test_opcheck(last):
    import perflab.torch  # noqa: F401

    image, volume = (tensor(*shape) for shape in (IMAGE, VOLUME))
    if last:
        image, volume = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in (image, volume))
    operators, volume = torch.ops.perflab, volume.requires_grad_()
    for operator, arguments in (
        (operators.conv2d, (image, W, B, [2, 1], [1, 0, 2, 1], [1, 2], 1, None, None)),
        (operators.conv1d, (image[:, :, 0], W[:, :, 0], B, [2], [1, 0], [1], 1, None, None)),
        (operators.conv3d, (image[:, :, None], W[:, :, None], B, [1, 2, 1], [1] * 6, [1] * 3, 1, None, None)),
        (
            operators.conv_transpose2d,
            (image, W.transpose(0, 1), B, [2, 1], [1, 0, 2, 1], [1, 0], 1, [1, 2], None, None),
        ),
        (operators.conv_layer, (image, RELU_LAYER._name, None, None)),
        (operators.upsample_trilinear, (volume, None, [1.5, 2.0, 0.5], False, False, None, None)),
        (operators.upsample_trilinear_backward, (volume, torch.empty(0, 2, 3, 4), None, True, False, None, None)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_function_transforms():
    ours, theirs, shape = CASES["differentiable"]
    x, tangent = tensor(*shape), tensor(*shape, seed=1)
    for transformed in (
        lambda f: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f: torch.vmap(torch.func.grad(lambda x: f(x).square().sum()))(torch.stack([x, tangent])),
        lambda f: torch.func.jvp(f, (x,), (tangent,))[1],
        lambda f: torch.func.jacrev(f)(x),
    ):
        torch.testing.assert_close(transformed(ours), transformed(theirs), atol=1e-4, rtol=1e-4)


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = (torch.nn.Conv3d(i, o, 3, padding=1) for i, o in ((1, 4), (4, 8), (12, 1)))

    def forward(self, x, resize):
        skip = self.down(x).relu()
        coarse = self.middle(F.max_pool3d(skip, 2)).relu()
        resized = resize(coarse, skip.shape[2:])
        assert resized.dtype == coarse.dtype
        return self.up(torch.cat([resized, skip], 1))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["compile", "autocast"])
def test_a_unet_trains_with_the_losses_of_torch(mode):
    torch.manual_seed(0)
    start, x = UNet(), tensor(2, 1, 6, 7, 8)

    def losses(resize, compiles):
        model = copy.deepcopy(start)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            with torch.autocast("cpu", enabled=mode == "autocast"):
                loss = F.mse_loss((torch.compile(model, fullgraph=True) if compiles else model)(x, resize), x)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    expected = list(losses(lambda x, size: F.interpolate(x, size, mode="trilinear"), False))
    got = list(losses(perflab.torch.upsample_trilinear, mode == "compile"))
    assert got == pytest.approx(expected, rel=1e-5 if mode == "compile" else 2e-3)


@pytest.mark.parametrize(
    "call",
    [lambda out: perflab.conv2d(tensor(1, 3, 4, 4), W, out=out), lambda out: PLAIN_LAYER(tensor(1, 3, 5, 5), out=out)],
)
def test_writing_over_a_saved_tensor_fails_the_backward_pass(call):
    saved = tensor(1, 4, 2, 2)
    loss = (torch.ones(1, requires_grad=True) * saved).sum()
    call(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
def test_torch_is_imported_only_by_its_users_and_operators_are_defined_on_first_use():
    code = """
        import sys, perflab
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(1, 1, 2, 2)
        print(torch.compile(lambda x: perflab.conv2d(x, x), fullgraph=True, backend="eager")(x).item())
    """
    assert python(code) == "4.0"
