"""What the tests of perflab.torch.optimize share. Importing it needs torch."""

import copy

import pytest
import torch

import perflab
from perflab.network import choice
from perflab.torch import capture, passes
from perflab.torch.calls import Call

nn, F = torch.nn, torch.nn.functional
pytree = torch.utils._pytree


@pytest.fixture(autouse=True)
def few_kernels(monkeypatch):
    """These tests are of the graph. One kernel for every conv keeps them from compiling all the others."""
    can_join = choice._can_join

    def only_one(candidate):
        is_conv = candidate.subject[1].operation.startswith("conv")
        return can_join(candidate) and (not is_conv or candidate.name.startswith("gemm_im2col"))

    monkeypatch.setattr(choice, "_can_join", only_one)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Model(nn.Module):
    """`forward(self, ...)` with the given attributes, and two convs."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.a, self.b, self.code = conv(), conv(), forward
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args, **kwargs):
        return self.code(self, *args, **kwargs)


def conv(inputs=16, filters=16, size=3, **options):
    return nn.Conv2d(inputs, filters, size, **{"padding": size // 2} | options)


def norm(channels=16):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        tensor.uniform_(0.5, 1.5)
    return layer


def image(batch=1, channels=16, side=6):
    return torch.randn(batch, channels, side, side)


def optimize(module):
    return perflab.torch.optimize(module.eval(), progress=False)


def assert_same(got, expected):
    (got, structure), (expected, expected_structure) = pytree.tree_flatten(got), pytree.tree_flatten(expected)
    assert structure == expected_structure
    for ours, theirs in zip(got, expected, strict=True):
        if torch.is_tensor(theirs):
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, equal_nan=True, check_stride=True)
        else:
            assert ours == theirs


def steps_after_checking(module, *args, **kwargs):
    """Several times, on copies of the arguments, which must end as torch leaves them."""
    fast = optimize(module)
    for _ in range(4):
        ours, theirs = (copy.deepcopy((args, kwargs)) for _ in range(2))
        assert_same((fast(*ours[0], **ours[1]), ours), (module(*theirs[0], **theirs[1]), theirs))
    return perflab.explain(fast, *args, **kwargs).steps


def in_torch(steps):
    return [step.reason for step in steps if step.kernel is None]


def unchecked_pass(module, x):
    """The pass, whether or not it would agree with torch."""
    call = Call((x,), {})
    reach = capture.observe(module, module.forward, call, frozenset()).reach
    return passes.Ready(capture.capture(module, module.forward, call, reach, False), "", type(module), {}, False), call
