"""On tensors a fused function gives torch's answer, and torch sees what it does."""

import io
import sys

import numpy as np
import pytest

import perflab
from tests.fusion.helpers import strictly

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")

V = torch.tensor([[1.0, 2.0], [3.0, 6.0]])
NOISE = torch.randn(200, generator=torch.Generator().manual_seed(0))
INTEGERS = torch.tensor([-7, 0, 2, 100])


def assert_same(got, expected):
    assert type(got) is type(expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda v: v.var(0, False), V),
        (lambda v: v.max(), V),
        (lambda v: v.softmax(0, torch.float64), V),
        (lambda v: F.elu(y := v - 2, 1.0, True) + y, V),
        (lambda v: v.transpose(0, 1), V),
        (lambda v: v.repeat(2, 1), V),
        (lambda v: torch.tanh(v), INTEGERS),
        (lambda v: v.sum(), INTEGERS.int()),
        (lambda v: v[0], V),
        (lambda v: F.relu(v - 2, inplace=True), V),
        (torch.lgamma, V),
        (lambda v: v * v.size(0), V),
        (lambda v: v * 2 if v.dtype == torch.float32 else v, V),
        (lambda v: v if v.dtype == np.float32 else v * 2, V),
        (lambda v: v if isinstance(v, np.ndarray) else v * 2, V),
        (lambda v: v * np.sqrt(2), V),
        (lambda v: v * 0.5, INTEGERS),
        (lambda v: v / 3, INTEGERS),
        (lambda v: (v // -3, v % -3), INTEGERS),
        (lambda v: v.clip(0.5), INTEGERS),
        (lambda v: np.abs(v) * 0.5, INTEGERS),
        (lambda v: v < 300, INTEGERS.to(torch.int8)),
        (lambda v: (v > 0) * 0.1, V),
        (lambda v: v**2, V > 2),
        (lambda v: v * 0.1, NOISE.half()),
        (lambda v: v * 0.1, NOISE.bfloat16()),
        (lambda v: v * 2, V.to_sparse()),
    ],
)
def test_torchs_answer(interpreted, function, x):
    fused = perflab.fuse(function)
    for _ in range(3):
        assert_same(fused(x), function(x))
    assert all(reason in str(perflab.explain(fused, x)) for reason in fused.stats.fallbacks)
    with perflab.fusion_disabled():
        assert_same(fused(x), function(x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torchs_spellings_are_fused(dtype):
    def elementwise(v):
        smooth = torch.tanh(v), F.gelu(v), F.gelu(v, approximate="tanh"), F.silu(v), v.sigmoid(), v.abs().pow(1.5)
        return *smooth, torch.clamp(v, -1, 1), v.clamp(min=0), torch.where(v > 0, v, 0.0), F.leaky_relu(v, 0.2)

    def in_rows(v):
        centred = v[:, 1:] - v[:, 1:].mean(-1, keepdim=True)
        return F.softmax(centred, dim=-1) * torch.rsqrt(centred.var(dim=-1, keepdim=True)), torch.sum(centred**2, 1)

    for function in elementwise, in_rows, torch.tanh:
        fused, x = strictly(function), NOISE.view(10, 20).to(dtype)
        torch.testing.assert_close(fused(x), function(x))
        assert (fused.stats.fused_calls, fused.stats.fallbacks) == (1, {})


def test_promotion_is_torchs_even_when_strict():
    fused = strictly(lambda a, b: a * b)
    for other in (torch.tensor(0.1, dtype=torch.float64), np.float64(0.1), torch.arange(200), NOISE, 0.1):
        fused(NOISE.numpy(), np.asarray(other))  # which must not serve the tensors
        assert_same(fused(NOISE, other), NOISE * other)


def test_float_arithmetic_is_fused(fuse):
    def function(a, b):
        return (a * b + 0.1) / 3 - 3 / abs(a) * (b > 0.1) + np.maximum(a, 0).clip(max=1), a

    fused = fuse(function)
    for _ in range(3):
        result, argument = fused(NOISE, NOISE.flip(0))
        assert_same(result, function(NOISE, NOISE.flip(0))[0])
        assert argument is NOISE
    assert fused.stats.fused_calls == 3


@pytest.mark.parametrize("function", [lambda v: np.where(v > 0, v * 0.5, 0), lambda v: ~np.isnan(v), np.asarray])
def test_numpys_functions_do_as_they_would_undecorated(fuse, function):
    fused = fuse(function)
    for _ in range(3):
        assert_same(fused(INTEGERS), function(INTEGERS))


@pytest.mark.parametrize("step", ["v.astype(np.float64)", "v[::-1]", "np.var(v, axis=1, keepdims=True)", "1 - (v > 0)"])
def test_a_function_that_fails_on_tensors_has_its_effects_once(fuse, step):
    scope, v = {"np": np, "calls": []}, V.clone()
    exec(f"def function(v):\n    calls.append(1)\n    v += 1\n    return {step}", scope)
    with pytest.raises(Exception) as undecorated:
        scope["function"](v)
    with pytest.raises(undecorated.type):
        fuse(scope["function"])(v)
    assert_same(v, V + 2)
    assert scope["calls"] == [1, 1]


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    assert type(perflab.fuse(lambda v: v * 2)(V.as_subclass(Tagged))) is Tagged


def reshapes_in_place(v):
    y = v * 2
    y.unsqueeze_(0)
    return y + 1


def swaps_its_data(v):
    y, before = v * 2, v + 1
    y.data = before * 3
    return y - before


def writes_through_a_view(v):
    y = v * 2
    row, before = y[0], y + 1
    row.mul_(10)
    y[1] = 7
    return y + before


def turns_gradients_on(v):
    y = (v * 2).requires_grad_()
    (y * y).sum().backward()
    return y.grad + v


@pytest.mark.parametrize("function", [reshapes_in_place, swaps_its_data, writes_through_a_view, turns_gradients_on])
def test_groups_lie_around_what_torch_does(interpreted, function):
    fused = perflab.fuse(function)
    for _ in range(3):
        assert_same(fused(V), function(V))
    assert fused.stats.fused_calls == 3


def test_a_modules_parameters_are_fused_unless_they_need_gradients(interpreted):
    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(V.clone())

        @perflab.fuse
        def forward(self, x):
            return x * self.weight + 1

    module = Scale()
    with torch.no_grad():
        assert_same(module(V), V * V + 1)
    assert not module.forward.stats.fallbacks
    module(V).sum().backward()
    assert_same(module.weight.grad, V)


def test_a_repeated_write_to_a_tensor_is_made_once_with_no_copy(monkeypatch):
    @perflab.fuse
    def step(v, by):
        v += 1
        v += (1, None)[by]

    v = torch.zeros(4)
    step(v, 0)
    monkeypatch.setattr(torch.Tensor, "clone", lambda _: pytest.fail("copied"))
    step(v, 0)
    with pytest.raises(TypeError):
        step(v, 1)
    assert v.tolist() == [5] * 4


def test_gradients_flow(fuse):
    x, fused = V.clone().requires_grad_(), fuse(lambda v: v * v)
    fused(x).sum().backward()
    assert_same(x.grad, 2 * V)
    assert_same(torch.func.jvp(fused, (V,), (V,))[1], 2 * V * V)
    with torch.autograd.forward_ad.dual_level():
        dual = fused(torch.autograd.forward_ad.make_dual(V, V))
        assert_same(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * V * V)


@pytest.mark.parametrize("x", [V, V.numpy()], ids=["tensor", "array"])
@pytest.mark.parametrize("function", [lambda v: v * v, lambda v: v.T], ids=["fused", "as written"])
def test_out_moves_the_version(function, x):
    weight, saved = V.clone().requires_grad_(), V.clone()
    loss = (weight * saved).sum()
    fused = perflab.fuse(function, strict="T" not in function.__code__.co_names)
    assert fused(x, out=saved) is saved
    assert_same(saved, function(V).contiguous())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x) + 1


def by_onnx(module):
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(module, (V,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return lambda x: torch.from_numpy(runtime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0])


def by_make_fx(module):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(module)(V)


RECORDERS = {
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="eager"),
    "strict export": lambda module: torch.export.export(module, (V,), strict=True).module(),
    "export": lambda module: torch.export.export(module, (V,), strict=False).module(),
    "vmap": torch.vmap,
    "jit": lambda module: torch.jit.trace(module, V),
    "onnx": by_onnx,
    "make_fx": by_make_fx,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDERS)
def test_torch_sees_the_function_as_written(name):
    fused = strictly(lambda v, h=2: v * v * h)
    for x in (V, V.numpy()) * 3:
        fused(x)
    module = Calls(lambda v: fused(v) + fused(v, h=3, out=None if name == "onnx" else torch.empty_like(v)))
    assert_same(RECORDERS[name](module)(V + 1), (V + 1) ** 2 * 5 + 1)

    class Squares(torch.nn.Module):
        @perflab.fuse
        def forward(self, x):
            return x * x

    assert_same(RECORDERS[name](Squares())(V + 1), (V + 1) ** 2)


@pytest.mark.slow
def test_a_fused_function_compiles_by_itself_and_takes_meta_tensors():
    fused = strictly(lambda v: v * v)
    assert_same(torch.compile(fused, fullgraph=True, backend="eager")(V), V * V)
    assert fused(V.to("meta")).is_meta


@pytest.mark.parametrize("name", ["jit", "onnx", "make_fx"])
def test_numpys_result_never_becomes_a_constant(name):
    direct, nested = perflab.fuse(lambda v: np.where(v > 2, v, 0)), perflab.fuse(lambda vs: np.exp(vs[0]))
    for function in (direct, lambda v: nested([v])):
        with pytest.raises(perflab.FusionError, match="hands a tensor to NumPy"):
            RECORDERS[name](Calls(function))


@pytest.mark.usefixtures("interpreted")
def test_an_activation_runs_before_scipy_has_been_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "scipy.special", raising=False)
    torch.testing.assert_close(perflab.fuse(lambda v: F.gelu(v * 2))(V), F.gelu(V * 2))
