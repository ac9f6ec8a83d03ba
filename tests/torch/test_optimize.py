"""perflab.torch.optimize gives what the module gives, and its plan says who ran what."""

import gc
import math
import pickle
import random
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

import perflab
from perflab.backends.cpu.host import host_target
from perflab.fusion.torch_formulas import ACTIVATIONS
from perflab.network import bands, choice, runner

torch = pytest.importorskip("torch")
from tests.torch.modules import (  # noqa: E402
    F,
    Model,
    assert_same,
    conv,
    few_kernels,  # noqa: F401
    image,
    in_torch,
    nn,
    norm,
    optimize,
    steps_after_checking,
    unchecked_pass,
)


def test_a_residual_network_is_all_ours_and_fused():
    def forward(self, x):
        y = self.norms[0](self.a(F.pad(x, (0, 1, 1, 0))[:, :, 1:, :-1])).relu_()
        y = self.norms[1](self.b(y))
        y += self.norms[2](self.shortcut(F.pad(x, (1, 1, 1, 1))))
        return self.head(F.adaptive_avg_pool2d(F.max_pool2d(F.relu6(y), 3, 2, 1), 1).flatten(1))

    module = Model(
        forward, norms=nn.ModuleList(norm() for _ in range(3)), shortcut=conv(padding=0), head=nn.Linear(16, 16)
    )
    steps = steps_after_checking(module, image())
    assert [(step.name, " ".join(step.fused)) for step in steps] == [
        *[("pad", "pad")] * 3,
        ("a", "conv2d batch_norm relu"),
        ("b", "conv2d batch_norm"),
        ("shortcut", "pad conv2d batch_norm add relu6"),
        ("max_pool2d", "max_pool2d"),
        ("adaptive_avg_pool2d", "adaptive_avg_pool2d"),
        ("head", "linear"),
    ]
    assert in_torch(steps) == []
    assert all(0 < step.seconds < math.inf for step in steps if step.kernel)


def writes_through_a_view(self, x):
    y = self.a(x)
    kept = self.b(y)
    y[:, :4].mul_(2)
    return y, kept


def reads_before_a_write(self, x):
    y = self.a(x)
    later, view = self.b(y), y.flatten(1)
    y.add_(1)
    return later + y, view


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda self, x: self.a(self.a(x).relu()), id="shared weights"),
        pytest.param(lambda self, x: (y := self.a(x)) * y.sigmoid() + self.b(y), id="a value used twice"),
        pytest.param(lambda self, x: {"y": (y := self.a(x)), "z": [y.relu(), None, 3], "x": x}, id="structure"),
        pytest.param(lambda self, x: self.a(torch.cat([self.b(x)[:, 3:11], x[:, :8]], 1)), id="slices and cat"),
        pytest.param(lambda self, x: (y := self.a(x)) * y.mean((2, 3), True).sigmoid(), id="squeeze and excite"),
        pytest.param(lambda self, x: F.conv2d(x, self.a.weight * 2 - self.b.weight, padding="same"), id="constants"),
        pytest.param(lambda self, x: 1 - F.interpolate(self.a(x), scale_factor=2.0), id="nearest"),
        pytest.param(lambda self, x: F.linear(self.a(x).permute(0, 2, 3, 1), self.b.weight[..., 0, 0]), id="linear"),
        pytest.param(lambda self, x: F.conv1d(x[0, :, 0], self.a.weight[:, :, 0], padding=1), id="unbatched conv1d"),
    ],
)
def test_graphs_that_are_all_ours(forward):
    assert in_torch(steps_after_checking(Model(forward), image())) == []


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.b(self.a(x).cumsum(1)).softmax(1), "no kernel for cumsum"),
        (lambda self, x: self.b(y) if (y := self.a(x)).sum() > 0 else -self.b(y), "depends on the values"),
        (lambda self, x: self.b(self.a(x.relu_())), "it changes an argument"),
        (lambda self, x: (self.b(self.a(x)), self.a.bias), "returns one of its own weights"),
        (lambda self, x: self.b(self.a(x)) * (random.random() >= 0), "it may use random.random"),
        (lambda self, x: F.conv2d(self.b(self.a(x)), x[:, :, :3, :3]), "weight is computed during the pass"),
        (lambda self, x: (y := self.b(self.a(x)))[y > 0].sum(), "set the shape of its index"),
        (writes_through_a_view, "written in place"),
        (reads_before_a_write, ""),
    ],
)
def test_what_stays_in_torch_has_its_reason_and_the_convs_are_still_ours(forward, reason):
    steps = steps_after_checking(Model(forward), image())
    assert reason in " ".join(in_torch(steps))
    assert {"a", "b"} <= {step.name for step in steps if step.kernel}


def test_every_formula_is_torchs():
    unary = [
        F.relu,
        F.relu6,
        F.hardtanh,
        F.hardsigmoid,
        F.hardswish,
        F.leaky_relu,
        F.silu,
        F.mish,
        F.gelu,
        F.elu,
        F.softplus,
        torch.sigmoid,
        torch.rsqrt,
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x.clamp(-1, 2) ** 3,
        lambda x: torch.sub(x, x * x, alpha=3) / 7,
        lambda x: F.prelu(x, torch.tensor([0.3])),
    ]
    x = torch.cat([torch.linspace(-30, 30, 61), torch.tensor([math.nan, 1e-20])])[None]
    module = Model(lambda self, x: [function(x * 1) for function in unary])
    network = unchecked_pass(module, x)[0].planned
    assert len(network.nodes) == len(unary)
    for node, expected in zip(network.nodes, module(x), strict=True):
        assert_same(evaluated(node.term, x), expected)


def evaluated(term, x):
    """By NumPy, whose functions the fuser is held to elsewhere."""
    if (operand := term.operand) is not None:
        constant = getattr(operand, "constant", operand)
        return x if constant is None else torch.tensor(constant, dtype=x.dtype)
    function = (
        ACTIVATIONS.get(term.function) or getattr(np, term.function, None) or getattr(scipy.special, term.function)
    )
    with np.errstate(all="ignore"):
        return torch.as_tensor(function(*(evaluated(each, x).numpy() for each in term.arguments)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_is_torchs(layout):
    def forward(self, x):
        return [
            F.max_pool2d(x, (3, 2), 2, (1, 0), (1, 2), ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            F.adaptive_avg_pool2d(x, (3, 13)),
            F.adaptive_max_pool2d(x[0], 4),
            x.mean((-1, -2)),
            F.max_pool1d(x[0], 3, 2, 1),
            F.avg_pool1d(x[0, 0], 2),
            F.adaptive_avg_pool1d(x.flatten(2), 1),
        ]

    x = torch.randn(2, 19, 8, 9).to(memory_format=layout)
    x[0, 3, 2, 2], x[1, 4, 5, 5] = math.nan, -math.inf
    assert in_torch(steps_after_checking(Model(forward), x)) == []


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d])
def test_volumes_are_torchs(layout):
    def forward(self, x):
        return [
            F.max_pool3d(x, (2, 3, 2), 2, (1, 1, 0), (2, 1, 1), ceil_mode=True),
            F.avg_pool3d(x, 3, 2, 1),
            F.adaptive_avg_pool3d(x[0], (2, 3, 13)),
            x.amax((2, 3, 4)),
            1 - F.interpolate(x, scale_factor=(1.0, 2.0, 4.0)),
            self.norm(self.conv(F.pad(x, (1, 0, 0, 2, 1, 1)))).relu(),
            self.up(x).relu(),
            self.sparse(x[0, :, 0]),
            self.along_one_axis(x[:, :, 0, 0]),
        ]

    layers = {
        "conv": nn.Conv3d(35, 16, (1, 3, 2), (2, 1, 1)),
        "norm": nn.InstanceNorm3d(16, affine=True, track_running_stats=True),
        "up": nn.ConvTranspose3d(35, 5, 3, 2, 1, (1, 0, 1), groups=5),
        "sparse": nn.ConvTranspose2d(35, 16, 2, 3, output_padding=2),
        "along_one_axis": nn.ConvTranspose1d(35, 16, 4, 2, 1),
    }
    x = torch.randn(2, 35, 5, 8, 9).to(memory_format=layout)
    x[0, 3, 2, 2, 2] = math.nan
    assert [s.name for s in steps_after_checking(Model(forward, **layers), x) if not s.kernel] == []


@pytest.mark.parametrize("shape", [(2, 18, 3, 41, 27), (1, 18, 2, 1100), (3, 18, 7)])
@pytest.mark.parametrize("order", ["channels first", "channels last", "spaced"])
def test_norms_keep_their_accuracy_far_from_zero(shape, order):
    def forward(self, x):
        return F.leaky_relu(self.grouped(x)), F.instance_norm(x, eps=0.1), F.group_norm(x, 1)

    module, x = Model(forward, grouped=nn.GroupNorm(3, 18)), torch.randn(shape) + 1000
    nn.init.normal_(module.grouped.weight), nn.init.normal_(module.grouped.bias)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if order == "channels last" else x
    x = x.repeat_interleave(2, -1)[..., ::2] if order == "spaced" else x
    # In float32 torch itself is far off here.
    ready, call = unchecked_pass(module, x)
    ready.build("", progress=False)
    for got, expected in zip(ready.run(call), module.double()(x.double()), strict=True):
        torch.testing.assert_close(got.double(), expected, rtol=0, atol=1e-3)
    assert in_torch(steps := ready.planned.steps) == []
    assert steps[2].fused == ("group_norm", "leaky_relu")


def test_a_unet_is_all_ours_and_its_cats_copy_nothing():
    from perflab.torch.architectures import UNet

    module, x = UNet(1, (16, 16, 16)), torch.randn(1, 1, 16, 12, 20)
    steps = steps_after_checking(module, x)
    assert in_torch(steps) == []
    assert not [step for step in steps if "cat" in step.fused]


def test_cats_of_cats_and_of_values_that_others_read():
    def forward(self, x):
        y = self.a(x)
        pair = torch.cat([y, z := self.b(y)], 1)
        return torch.cat([pair, self.a(pair[:, 8:24]), z, y + z], 1), torch.cat([y, y], 3)

    module, x = Model(forward), image(2)
    assert in_torch(steps_after_checking(module, x)) == []
    fast = optimize(module)
    for threads in (2, 1):
        perflab.set_num_threads(threads)
        assert_same(fast(x), module(x))


def test_keywords_new_shapes_and_views():
    module = Model(lambda self, x, *, gain=1, mask=None: self.a(x) * gain if mask is None else self.a(x) + mask)
    fast, x = optimize(module), image(2)
    for args, kwargs in [
        ((x,), {}),
        ((), {"x": x, "gain": 2}),
        ((x,), {"gain": 3}),
        ((x,), {"mask": x}),
        ((x,), {"mask": image(2)}),
        ((image(1, side=12)[:, :, ::2, 1::2],), {}),
        ((x[:1].expand(2, -1, -1, -1),), {}),
        ((x[:0],), {}),
    ]:
        assert_same(fast(*args, **kwargs), module(*args, **kwargs))
    assert fast(x).is_contiguous()
    with pytest.raises(RuntimeError, match="to have 16 channels"):
        fast(image(channels=3))


def test_calls_that_torch_must_see_go_to_torch():
    module, x = Model(lambda self, x: self.a(x)), image()
    fast = optimize(module)
    with torch.enable_grad():
        assert not fast(x).requires_grad
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(each(x).sum(), x) for each in (fast, module)))
        assert "requires gradients" in perflab.explain(fast, x).steps[0].reason
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    assert_same(torch.vmap(fast)(x[None]), module(x)[None])
    with torch.inference_mode():
        assert_same(fast(x.clone()), module(x))
    assert "float32" in steps_after_checking(module.bfloat16(), x.detach().bfloat16())[0].reason


def test_hooks_run_on_every_call():
    module, seen = Model(lambda self, x: self.b(self.a(x))), []
    module.a.register_forward_hook(lambda _, inputs, y: seen.append(y.sum().item()) or y * 2)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    steps = steps_after_checking(module, image())
    assert seen[:4] == pytest.approx(seen[:1] * 4, abs=1e-3)
    assert [(step.name, step.kernel is None) for step in steps] == [("Model", True), ("a", False), ("b", False)]


def counts_in_python(self, x):
    self.calls += 1
    return self.a(x) * self.calls


def counts_in_a_buffer(self, x):
    return self.a(x) * self.count.add_(1)


def changes_its_child(self, x):
    self.a.weight.mul_(2)
    return self.a(x)


@pytest.mark.parametrize("forward", [counts_in_python, counts_in_a_buffer, changes_its_child])
def test_a_module_with_state_keeps_it(forward):
    module, x = Model(forward, calls=0, lock=threading.Lock()), image()
    module.register_buffer("count", torch.zeros(1))
    fast = optimize(module)
    for _ in range(3):
        assert "it changes the attribute" in perflab.explain(fast, x).steps[0].reason
        assert_same(fast(x), module(x))


def test_weights_are_a_snapshot_and_results_are_the_callers():
    module, x = nn.Sequential(conv(), nn.ReLU(), conv()), image()
    fast, expected = optimize(module), module(x)
    module[0].weight.zero_()
    first, other = fast(x), image()
    fast(other).zero_()
    assert_same([first, pickle.loads(pickle.dumps(fast))(x)], [expected] * 2)
    assert "forward" not in vars(module[0]) and module[0].weight.requires_grad
    alive = weakref.ref(other)
    del other
    gc.collect()
    assert alive() is None


def test_a_repeated_pass_allocates_only_its_result():
    fast, x = optimize(nn.Sequential(conv(), nn.ReLU(), conv(), conv(), nn.AdaptiveAvgPool2d(1))), image(side=48)
    fast(x)
    tracemalloc.start()
    fast(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert perflab.explain(fast, x).arena_bytes == 2 * x.nbytes


def test_a_sum_takes_the_place_of_a_residual_that_nothing_else_reads(monkeypatch):
    monkeypatch.setattr(choice, "LAYOUTS", ["channels_last"] * 2)

    def forward(self, x):
        first = self.a(x)
        second = (self.b(self.a(first)) + first).relu()
        return self.a(self.b(self.a(second)) + second)

    module, x = Model(forward), image(side=48).to(memory_format=torch.channels_last)
    fast = optimize(module)
    assert_same(fast(x), module(x))
    assert perflab.explain(fast, x).arena_bytes == 2 * x.nbytes


@pytest.mark.parametrize("middle", [nn.GroupNorm(4, 16), nn.Softmax(1), nn.Softshrink()])
def test_several_threads_and_thread_counts(middle):
    module = nn.Sequential(conv(), middle, conv())
    fast, inputs = optimize(module), [image(1 + n % 2, side=48) for n in range(24)]
    expected = list(map(module, inputs))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, inputs)), expected)
    perflab.set_num_threads(1)
    assert_same(fast(inputs[0]), expected[0])
    assert perflab.explain(fast, inputs[0]).threads == 1


def test_a_nan_under_winograd_reaches_only_its_window(monkeypatch):
    monkeypatch.setattr(choice, "_can_join", lambda candidate: candidate.name == "winograd_f2")
    x = image()
    x[0, 0, 0, 0] = math.nan
    steps = steps_after_checking(Model(lambda self, x: self.b((self.a(x) + x).relu())), x)
    assert [step.kernel for step in steps] == ["winograd_f2"] * 2


def test_a_mask_under_winograd_is_counted_exactly(monkeypatch):
    monkeypatch.setattr(choice, "_can_join", lambda candidate: candidate.name == "winograd_f4")
    counter, x = nn.Conv2d(19, 19, 3, padding=1, bias=False), (torch.rand(1, 19, 17, 18) < 0.01).float()
    counter.weight.fill_(1)
    assert [step.kernel for step in steps_after_checking(counter, x)] == ["winograd_f4"]
    fast = optimize(counter)
    for _ in range(5):
        assert torch.equal(fast(x), counter(x))


@pytest.mark.slow
@pytest.mark.parametrize(("stride", "projects"), [(1, True), (2, True), (2, False)])
def test_bands_give_the_whole_layers_answer(machine, monkeypatch, stride, projects):
    machine()
    monkeypatch.setattr(runner, "current_target", lambda: replace(host_target(2), l2_bytes=32 << 10))
    monkeypatch.setattr(choice, "_can_join", lambda each: each.name in ("gemm_im2col", "depthwise_3x3"))
    monkeypatch.setattr(bands, "ROUND_TRIP", math.inf)

    def forward(self, x):
        y = self.depthwise(self.expand(x).relu()).relu()
        return self.project(y) + x[:, :, ::stride, ::stride] if projects else y

    layers = {
        "expand": conv(16, 80, 1),
        "depthwise": conv(80, 80, groups=80, stride=stride),
        "project": conv(80, 16, 1),
    }
    steps = steps_after_checking(
        Model(forward, **layers), torch.randn(2, 16, 23, 12).to(memory_format=torch.channels_last)
    )
    assert len(steps) == 2 + projects
    assert all(step.bands > 4 for step in steps)


@pytest.mark.parametrize(("channels", "joins"), [(4, True), (96, False)])
def test_the_layer_after_joins_the_bands_only_if_the_repeated_rows_are_cheap(monkeypatch, channels, joins):
    monkeypatch.setattr(runner, "current_target", lambda: replace(host_target(1), l2_bytes=512 << 10))
    module = nn.Sequential(conv(channels, 576, 1), conv(576, 576, groups=576), conv(576, 96, 1)).eval()
    x = torch.randn(1, channels, 14, 14).to(memory_format=torch.channels_last)
    steps = perflab.explain(perflab.torch.optimize(module), x).steps
    assert [step.bands > 1 for step in steps] == [True, True, joins]


def test_the_plan_prints_and_names_stay_text():
    module = nn.Sequential()
    module.add_module("<b>", conv())
    plan = perflab.explain(optimize(module), image())
    assert "1 step(s) in perflab, 0 in torch" in repr(plan)
    assert "&lt;b&gt;" in plan._repr_html_()


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"module\.0 is in training mode"):
        perflab.torch.optimize(nn.Sequential(conv()).eval().insert(0, nn.Dropout()))
    with pytest.raises(TypeError, match="got function"):
        perflab.torch.optimize(lambda x: x)
    with pytest.raises(ValueError, match="for inference"):
        optimize(conv()).train()
