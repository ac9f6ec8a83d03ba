"""Gates, formulas before convs and averages after them are folded into their neighbours, and keep torch's answer."""

import math
from dataclasses import replace

import pytest

import perflab
from perflab.backends.cpu.host import host_target
from perflab.network import choice, gates, runner

torch = pytest.importorskip("torch")
from tests.torch.modules import (  # noqa: E402
    F,
    Model,
    conv,
    few_kernels,  # noqa: F401
    image,
    nn,
    norm,
    optimize,
    steps_after_checking,
)

WIDE = 72
SQUEEZES = {
    "mean": lambda self, x: self.convs(x.mean((2, 3), keepdim=True)).sigmoid(),
    "pool": lambda self, x: F.hardsigmoid(self.convs(F.adaptive_avg_pool2d(x, 1))),
    "window": lambda self, x: self.convs(F.avg_pool2d(x, x.shape[2:])).sigmoid().expand_as(x),
    "linear": lambda self, x: self.linears(x.mean((-2, -1))).sigmoid()[:, :, None, None],
    "flattened": lambda self, x: self.linears(F.adaptive_avg_pool2d(x, 1).flatten(1)).sigmoid().view(-1, WIDE, 1, 1),
    "tokens": lambda self, x: self.linears(x.flatten(2).transpose(1, 2).mean(1)).sigmoid()[:, :, None, None],
    "viewed": lambda self, x: self.linears(x.view(len(x), WIDE, -1).mean(-1)).sigmoid()[:, :, None, None],
    "in turn": lambda self, x: self.convs(x.mean(3, keepdim=True).mean(2, keepdim=True)).sigmoid(),
    "dropped in turn": lambda self, x: self.linears(x.mean(2).mean(2)).sigmoid()[:, :, None, None],
}


@pytest.fixture
def always_folds(monkeypatch):
    """Whatever the prices say of such small layers."""
    monkeypatch.setattr(gates, "_pays", lambda *arguments: True)


@pytest.fixture
def l2_bytes(machine, monkeypatch):
    def describe(size):
        machine()
        # A band's width in channels follows the vectors, so those are the same on any processor.
        described = {"l2_bytes": size, "vector_bytes": 64, "registers": 32}
        monkeypatch.setattr(
            runner, "current_target", lambda: replace(host_target(perflab.get_num_threads()), **described)
        )
        monkeypatch.setattr(choice, "_can_join", lambda each: each.name in able)

    able = "gemm_im2col", "depthwise_3x3", "pool_channels", "fused"
    return describe


def block(squeeze, expands=True):
    def forward(self, x):
        wide = F.silu(self.depthwise(self.expand(x)))
        return self.project(SQUEEZES[squeeze](self, wide) * wide) + x

    return Model(
        forward,
        expand=conv(16, WIDE, 1 if expands else 3),
        depthwise=conv(WIDE, WIDE, groups=WIDE),
        convs=nn.Sequential(conv(WIDE, 16, 1), nn.ReLU(), conv(16, WIDE, 1)),
        linears=nn.Sequential(nn.Linear(WIDE, 16), nn.ReLU(), nn.Linear(16, WIDE)),
        project=conv(WIDE, 16, 1),
    )


def by_pixel(batch):
    return torch.randn(batch, 16, 13, 8).to(memory_format=torch.channels_last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("squeeze", "batch", "cache", "expands"),
    [
        ("mean", 1, 32, True),
        ("pool", 3, 128, True),
        ("window", 2, 32, False),
        ("linear", 3, 32, True),
        ("flattened", 2, 128, False),
        ("tokens", 2, 128, True),
        ("viewed", 1, 32, True),
        ("in turn", 2, 32, True),
        ("dropped in turn", 1, 32, True),
    ],
)
def test_no_step_of_its_own_reads_a_gates_wide_tensor(always_folds, l2_bytes, squeeze, batch, cache, expands):
    """In the smaller cache a band has only some of the rows."""
    l2_bytes(cache << 10)
    steps = steps_after_checking(block(squeeze, expands), by_pixel(batch))
    means = [step for step in steps if step.kernel == "pool_channels"]
    assert [step.bands > 1 for step in means] == ([True, False] if cache == 32 else [True])
    assert "mul" in steps[-1].fused
    assert [step.kernel for step in steps if step.shape == (batch, WIDE, 13, 8)] == ["gemm_im2col", "depthwise_3x3"]


@pytest.mark.slow
def test_a_gate_has_the_same_bits_however_it_is_cut(always_folds, l2_bytes):
    module, x, answers, cuts = block("mean"), by_pixel(1), [], set()
    for threads, cache in (1, 1024), (1, 128), (2, 32), (5, 64):
        perflab.set_num_threads(threads)
        l2_bytes(cache << 10)
        fast = optimize(module)
        answers += [fast(x), fast(x)][1:]
        cuts.add(perflab.explain(fast, x).steps[1].bands)
    assert len(cuts) >= 3
    assert all(torch.equal(answers[0], each) for each in answers)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "loops"),
    [
        (lambda self, x: self.b(self.norm(x).relu()) + x, 0),
        (lambda self, x: self.b(y := self.norm(x).relu()) + self.narrow(y), 0),
        (lambda self, x: self.narrow(x * (y := self.a(x))).relu() + y, 0),
        (lambda self, x: self.b(self.narrow(F.silu(x) * (y := self.a(x))).relu()) - self.a(y), 0),
        (lambda self, x: self.b(y := self.norm(x).relu()) + y, 1),
        (lambda self, x: (self.b(y := self.norm(x).relu()), y), 1),
        (lambda self, x: self.depthwise(self.norm(x).relu()), 1),
    ],
)
def test_a_formula_that_only_convs_read_is_their_prologue(always_folds, forward, loops):
    module, x = Model(forward, norm=norm(), narrow=conv(size=1), depthwise=conv(groups=16)), by_pixel(2)
    x[0, 0, 0, 0] = math.nan
    assert [step.kernel for step in steps_after_checking(module, x)].count("fused") == loops


def test_a_prologue_is_chosen_by_price_and_an_epilogue_is_in_the_price():
    def plan(*layers):
        x = torch.randn(1, 96, 56, 56).to(memory_format=torch.channels_last)
        return perflab.explain(optimize(nn.Sequential(*layers)), x).steps

    assert len(plan(norm(96), nn.ReLU(), conv(96, 32, 1))) == 1
    (free,), (smooth,) = (plan(conv(96, 32, 1), activation) for activation in (nn.ReLU(), nn.GELU()))
    assert smooth.seconds == pytest.approx(free.seconds + smooth.candidate.terms["epilogue"])
    assert "epilogue" not in free.candidate.terms


@pytest.mark.parametrize(
    ("pool", "moves"),
    [
        (nn.AvgPool2d(2, ceil_mode=True), True),
        (nn.AdaptiveAvgPool2d(1), True),
        (nn.AvgPool2d(3, 2, 1), False),
        (nn.MaxPool2d(2), False),
        (nn.Sequential(nn.ReLU(), nn.AvgPool2d(2)), False),
    ],
)
def test_an_average_goes_ahead_of_a_1x1_conv(pool, moves):
    steps = steps_after_checking(nn.Sequential(conv(16, 32, 1), norm(32), pool, nn.ReLU()).eval(), image(2, side=7))
    assert (steps[0].kernel == "pool_channels") == moves


@pytest.mark.slow
def test_other_means_are_not_taken_for_those_over_pixels():
    """All the axes have one length, so that shapes alone cannot tell them apart."""

    def forward(self, x):
        y = self.a(x)
        across = y.transpose(1, 2).flatten(2).mean(2), y.transpose(0, 1).flatten(2).mean(2), y.mean(3).mean(1)
        return *across, y.mean(1).mean(2), y[:, :, 1:].flatten(2).mean(2), y.mean(3).transpose(1, 2).mean(2)

    assert "pool_channels" not in [step.kernel for step in steps_after_checking(Model(forward), image(16, side=16))]
