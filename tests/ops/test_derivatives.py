"""No derivative of a perflab call is silently zero: each is torch's, or a clear error."""

from functools import partial

import numpy as np
import pytest

import perflab
from tests.helpers import randn

torch = pytest.importorskip("torch")
import perflab.torch  # noqa: E402

F, func, forward_ad = torch.nn.functional, torch.func, torch.autograd.forward_ad
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")


def tensor(*shape, seed=0):
    return torch.from_numpy(randn(*shape, dtype=np.float64, seed=seed))


X, WEIGHT, BIAS, VOLUME = tensor(1, 2, 3, 4), tensor(2, 2, 2, 2), tensor(2), tensor(1, 2, 2, 2, 3)
CUBE, KERNEL = tensor(2, 2, 2, 2, 2), {"kernel": "gemm_im2col"}
interpolate = partial(F.interpolate, size=(3, 3, 4), mode="trilinear")
upsample = partial(perflab.upsample_trilinear, size=(3, 3, 4))


def formula(x, y):
    return x * y * x + y


# Ours, torch's, and the arguments.
CALLS = {
    "conv1d": (partial(perflab.conv1d, **KERNEL), F.conv1d, (X[:, :, 0], WEIGHT[..., 0], BIAS)),
    "conv2d": (
        partial(perflab.conv2d, stride=(1, 2), padding=((1, 0), (0, 2)), **KERNEL),
        lambda x, *others: F.conv2d(F.pad(x, (0, 2, 1, 0)), *others, stride=(1, 2)),
        (X, WEIGHT, BIAS),
    ),
    "conv3d": (partial(perflab.conv3d, **KERNEL), F.conv3d, (VOLUME, CUBE)),
    "conv_transpose2d": (
        partial(perflab.conv_transpose2d, stride=2, padding=((1, 0), (0, 0)), output_padding=1, **KERNEL),
        lambda *arrays: F.conv_transpose2d(*arrays, stride=2, output_padding=1)[..., 1:, :],
        (X, WEIGHT, BIAS),
    ),
    "conv_transpose3d": (partial(perflab.conv_transpose3d, **KERNEL), F.conv_transpose3d, (VOLUME, CUBE)),
    "Conv2d": (partial(perflab.Conv2d(WEIGHT, BIAS), **KERNEL), lambda x: F.conv2d(x, WEIGHT, BIAS), (X[0],)),
    "upsample_trilinear": (upsample, interpolate, (VOLUME,)),
    "torch.upsample_trilinear": (partial(perflab.torch.upsample_trilinear, size=(3, 3, 4)), interpolate, (VOLUME,)),
    "upsample_trilinear_backward": (
        partial(perflab.upsample_trilinear_backward, input_shape=VOLUME.shape),
        lambda grad: torch.ops.aten.upsample_trilinear3d_backward(grad, (3, 3, 4), VOLUME.shape, False),
        (tensor(1, 2, 3, 3, 4),),
    ),
    "fuse": (perflab.fuse(formula), formula, (X, tensor(4))),
}


def dual_tensors(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))))


def along(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def loss(f):
    return lambda x: f(x.sin()).pow(3).sum()


DERIVATIVES = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "dual tensors": dual_tensors,
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jvp of vmap": lambda f, x: along(func.vmap(f))(torch.stack([x, x + 1])),
    "grad": lambda f, x: func.grad(loss(f))(x),
    "grad of vmap": lambda f, x: func.grad(loss(func.vmap(f)))(torch.stack([x, x + 1])),
    "jvp of jvp": lambda f, x: along(along(loss(f)))(x),
    "grad of jvp": lambda f, x: func.grad(along(loss(f)))(x),
    "hessian": lambda f, x: func.hessian(loss(f))(x),
    "of an outer level alone": lambda f, x: along(lambda x: along(lambda y: f(x) * y)(x.new_ones(())))(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", CALLS)
def test_each_derivative_is_torchs(name, derivative):
    *functions, arguments = CALLS[name]
    for place, argument in enumerate(arguments):

        def of_one(x, function, place=place):
            return function(*arguments[:place], x, *arguments[place + 1 :])

        torch.testing.assert_close(*(DERIVATIVES[derivative](partial(of_one, function=f), argument) for f in functions))


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_derivatives_in_the_input_and_the_weight_at_once(derivative):
    functions = [lambda x, conv=conv: conv(x, x.exp()) for conv in (partial(perflab.conv2d, **KERNEL), F.conv2d)]
    torch.testing.assert_close(*(DERIVATIVES[derivative](f, WEIGHT) for f in functions))


def test_the_value_under_a_derivative_is_the_kernels_own():
    conv = partial(perflab.conv2d, weight=WEIGHT, **KERNEL)
    x = X.clone()
    x[0, 0, 0, 0] = np.inf
    assert torch.equal(dual_tensors(conv, x)[0], conv(x))


@pytest.mark.parametrize("name", ["conv2d", "Conv2d", "upsample_trilinear", "fuse"])
def test_a_tensor_for_out_takes_the_tangent_or_refuses(name):
    ours, theirs, (x, *others) = CALLS[name]
    out = theirs(x, *others)
    through_out = dual_tensors(lambda x: ours(x, *others, out=torch.zeros_like(out)), x)
    torch.testing.assert_close(through_out, dual_tensors(lambda x: theirs(x, *others), x))
    with pytest.raises(perflab.InputError, match="derivative"):
        dual_tensors(lambda x: ours(x, *others, out=out.numpy()), x)


def test_out_does_not_keep_a_stale_tangent():
    with pytest.raises(perflab.InputError, match=r"out .*derivative"):
        dual_tensors(lambda out: perflab.conv2d(X, WEIGHT, out=out), F.conv2d(X, WEIGHT))


@pytest.mark.parametrize("derivative", ["jvp", "dual tensors", "jacfwd", "grad"])
@pytest.mark.parametrize(
    "call",
    [
        lambda weight: perflab.Conv2d(weight)(X),
        lambda weight: perflab.conv2d(randn(1, 2, 3, 4, dtype=np.float64), weight),
        perflab.Conv2d(WEIGHT, activation=np.tanh),
        perflab.fuse(lambda x: np.tanh(x) * x),
        perflab.fuse(lambda x: np.where(x > 0, x, 0)),
    ],
)
def test_a_derivative_that_would_be_cut_is_refused(call, derivative):
    with pytest.raises((ValueError, RuntimeError), match=r"derivative|grad"):
        DERIVATIVES[derivative](call, WEIGHT)


@pytest.mark.filterwarnings("ignore:__array_wrap__:DeprecationWarning")
def test_a_fused_function_that_is_too_small_to_gain_still_refuses():
    fused = perflab.fuse(lambda x: np.tanh(x) * x)
    for _ in range(20):
        fused(X)
    with pytest.raises(perflab.InputError, match="derivative"):
        dual_tensors(fused, X)


@pytest.mark.parametrize("derivative", ["jvp", "dual tensors"])
def test_forward_mode_through_a_recorded_graph(derivative):
    make_fx, take = torch.fx.experimental.proxy_tensor.make_fx, DERIVATIVES[derivative]
    conv = make_fx(lambda x: perflab.conv2d(x, WEIGHT, **KERNEL))(X)
    torch.testing.assert_close(take(conv, X), take(partial(F.conv2d, weight=WEIGHT), X))
    with pytest.raises(perflab.InputError, match="forward mode"):
        take(make_fx(lambda x: upsample(x))(VOLUME), VOLUME)
