"""Whatever Python a `forward` has in it, an optimized module does what the module does, on every call."""

import collections
import functools
import itertools
import math
import os
import random
import textwrap
import time
import types

import numpy as np
import pytest

import perflab

torch = pytest.importorskip("torch")
from perflab.torch import agreement, translation  # noqa: E402
from tests.torch.modules import (  # noqa: E402, F401
    F,
    Model,
    assert_same,
    conv,
    few_kernels,
    image,
    in_torch,
    nn,
    optimize,
    steps_after_checking,
)

CALLS = 8


def written(body, setup=""):
    """A module whose `forward(self, x)` has this body, and the globals of its own that `setup` makes."""
    libraries = collections, functools, itertools, math, os, random, time, types, torch
    namespace = {each.__name__: each for each in libraries} | {"np": np, "nn": nn, "F": F, "conv": conv}
    torch.manual_seed(0)
    exec(f"def forward(self, x):\n{textwrap.indent(body, '    ')}", namespace)
    after = nn.Sequential(nn.Dropout(), nn.ReLU(inplace=True))
    namespace["module"] = type("Net", (Model,), {})(namespace["forward"], after=after)
    exec(setup, namespace)
    return namespace["module"].eval(), namespace


def history(body, setup, change, optimized):
    """The results and the arguments of several calls. `change` is made before the fifth."""
    module, namespace = written(body, setup)
    function, inputs, events = optimize(module) if optimized else module, torch.Generator().manual_seed(1), []
    random.seed(0), np.random.seed(0), torch.manual_seed(1)
    namespace["module"] = function
    for number in range(CALLS):
        if number == 4:
            exec(change, namespace)
        x = torch.randn(1, 16, 6, 6, generator=inputs) * (0.1 if number < 3 else 1)
        result = function(x)
        events.append((torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, result), x.clone()))
        # The results are the caller's to write to.
        torch.utils._pytree.tree_map_only(torch.Tensor, lambda each: each.add_(1), result)
    return [events, torch.rand(1), random.random(), namespace.get("log")], function


def steps_after_comparing(body, setup="", change=""):
    (got, fast), (expected, _) = (history(body, setup, change, optimized) for optimized in (True, False))
    assert_same(got, expected)
    return perflab.explain(fast, image()).steps


def is_whole(steps):
    return all(step.fused != ("forward",) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "y = self.a(x)\nreturn self.after(y) + y",
        "y = self.a(x)\nreturn F.dropout(y, training=False).relu_() + y",
        "y = self.a(x)\nreturn y.float().contiguous().to('cpu').flatten(3).mul_(2) + y",
        "y = self.a(x)\ny.data = y.clamp(-0.1, 0.1)\nreturn self.b(y), y",
        "y = self.a(x)\ny.data.mul_(2)\nreturn self.b(y)",
        "y = self.a(x)\ny.unfold(3, 1, 3).mul_(10)\nreturn y",
        "y = self.a(x)\ny.as_strided((2, 2), (7, 2), 5).zero_()\nreturn self.b(y)",
        "y = self.a(x)\nz = self.b(y)\ny.diagonal(0, 2, 3).fill_(3)\nreturn z.relu() + self.b(y)",
        "y = self.a(x)\nz = torch.cat([y, x], 1)\nz[:, 3:5] = 7\nreturn z, self.b(y)",
        "y = self.a(x)\nz = F.pad(y, (1, 1, 1, 1))\ny[:, 0] = 0\nz[..., 0] = 1\nreturn self.b(z), y",
        "y = self.a(x)\nz = y[0]\nz.unsqueeze_(0).transpose_(2, 3)\nreturn self.b(z), y",
        "y = torch.zeros(1, 16, 6, 6)\ntorch.add(self.a(x), x, out=y)\ny[0, 0] += 1\nreturn self.b(y)",
        "y = self.a(x)\ny[:, ::2].relu_()\nreturn y",
        "return self.a(x), torch.zeros(3).type_as(x), torch.tensor([1.0, 2.0]), self.a.bias * 2",
        "y = self.a(x)\nreturn y, y, y[0], x, y.permute(0, 2, 3, 1).contiguous(), y.mT * 2",
        "return torch.add(self.a(x), 3, alpha=2), torch.sub(self.b(x), 3, alpha=2)",
        "return self.a(F.pad(x[:, :, :0], (0, 0, 1, 1)))",
        "return self.a(x) * (2 if type(x) is torch.Tensor else 3)",
        "return self.a(x) * (2 if torch.compiler.is_compiling() or torch.jit.is_tracing() else 3)",
        "return self.a(x) / np.sqrt(np.prod(x.shape[2:])) * math.exp(1)",
        "with torch.no_grad(), torch.autocast('cpu', enabled=False):\n    return self.a(x)",
        "return self.a(x.to(next(self.parameters()).device)) * self.a.bias.max().item()",
        "return F.dropout(self.a(x), 0.0)",
        "with torch.inference_mode():\n    y = self.a(x)\nreturn y.clone()",
        "top = x.max() + 3\nreturn self.a(x)[:, [2, 1, 0]] * top",
        "return self.a(x).narrow(3, (x.max() > 1) * 2, 3) * 2 + self.b(x)[..., :3]",
        "return (self.a(x).sigmoid() * 255).round() // 300",
        "self.size = x.shape[2:]\nreturn self.a(x)",
        "for name in 'ab':\n    x = getattr(self, name)(x)\nreturn x",
    ],
)
def test_what_has_no_effect_is_one_pass(body):
    steps = steps_after_comparing(body)
    assert is_whole(steps) and any(step.kernel for step in steps), in_torch(steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("expression", "setup", "change"),
    [
        ("GAIN", "GAIN = 2", "GAIN = 3"),
        ("1 / torch.tensor(GAIN)", "GAIN = 0.0", "GAIN = -0.0"),
        ("GAINS['a'][1]", "GAINS = {'a': [1, 2]}", "GAINS['a'][1] = 3"),
        ("len(SEEN)", "SEEN = {1}", "SEEN.add(2)"),
        ("TABLE.get('k', 1)", "TABLE = {'j': 2}", "TABLE['k'] = TABLE.pop('j')"),
        ("float(ARRAY[0])", "ARRAY = np.ones(2)", "ARRAY[0] = 3"),
        ("torch.from_numpy(ARRAY)", "ARRAY = np.ones(6, 'f')", "ARRAY[0] = 3"),
        ("TENSOR", "TENSOR = torch.ones(6)", "TENSOR.data[0] = 3"),
        ("TENSOR", "TENSOR = torch.ones(6)", "TENSOR.data = torch.arange(6.0)[:, None]"),
        ("settings.gain", "settings = types.SimpleNamespace(gain=2)", "settings.gain = 3"),
        ("getattr(settings, 'gain', 2)", "settings = types.SimpleNamespace()", "settings.gain = 3"),
        ("getattr(settings, f'gain{x.ndim}')", "settings = types.SimpleNamespace(gain4=2)", "settings.gain4 = 3"),
        ("vars(settings)['gain']", "settings = types.SimpleNamespace(gain=2)", "settings.gain = 3"),
        ("config.gain", "config = types.ModuleType('config')\nconfig.gain = 2", "config.gain = 3"),
        ("getattr(config, 'gain', 2)", "config = types.ModuleType('config')", "config.gain = 3"),
        ("self.gain", "Net = type(module)\nNet.gain = 2", "Net.gain = 3"),
        ("self.gain", "type(module).gain = 2", "module.gain = 3"),
        ("self.gain", "type(module).gain = property(lambda self: GAIN)\nGAIN = 2", "GAIN = 3"),
        ("helper()", "helper = lambda: 2", "helper = lambda: 3"),
        ("helper()", "helper = lambda gain=2: gain", "helper.__defaults__ = (3,)"),
        ("helper.gain", "helper = lambda: 0\nhelper.gain = 2", "helper.gain = 3"),
        ("helper()", "helper = (lambda gain: lambda: gain)(2)", "helper.__closure__[0].cell_contents = 3"),
        ("helper()", "box = [2]\nhelper = functools.partial(sum, box)", "box.append(1)"),
        ("helper()", "box = [2]\nhelper = box.__len__", "box.append(1)"),
        ("helper()", "GAIN = 2\nhelper = functools.lru_cache(lambda: GAIN)", "GAIN = 3\nhelper.cache_clear()"),
        ("holder[0]", "class H:\n def __getitem__(self, i): return 2\nholder = H()", "H.__getitem__ = lambda *_: 3"),
        ("holder.gain", "class H: __slots__ = ('gain',)\nholder = H()\nholder.gain = 2", "holder.gain = 3"),
        ("abs(-2)", "", "abs = lambda value: 3"),
        ("gain.get()", "import contextvars\ngain = contextvars.ContextVar('gain', default=2)", "gain.set(3)"),
        ("self.b(x)", "", "module.b.padding_mode = 'reflect'"),
        ("self.b(x)", "", "module.b = conv().eval()"),
        ("self.b(x)", "", "module.b.weight.data.mul_(2)"),
        ("self.b(x)", "", "module.state_dict()['b.bias'].data.fill_(2)"),
        ("self.b(x)", "", "module.state_dict()['b.weight'].numpy()[0] = 2"),
        ("self.b(x)", "", "module.b.register_forward_hook(lambda _, inputs, y: -y)"),
        ("self.b.bias[0].item()", "", "module.state_dict()['b.bias'].fill_(2)"),
        ("torch.tensor([self.b.bias.sum()])", "", "module.state_dict()['b.bias'].fill_(2)"),
    ],
)
def test_a_change_in_what_it_reads_is_seen(expression, setup, change):
    body = f"return self.a(x) * ({expression})"
    assert is_whole(steps_after_comparing(body, setup, change))
    with pytest.raises(AssertionError):
        assert_same(history(body, setup, change, False)[0], history(body, setup, "", False)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "setup", "reason"),
    [
        ("self.a.weight.data = self.a.weight * 0.5", "", "changes the attribute a.weight"),
        ("self.a.weight.data.mul_(0.5)", "", "changes the attribute a.weight"),
        ("self.n += 1\nif self.n == 7:\n    self.a.weight.data.zero_()", "module.n = 0", "changes the attribute n"),
        ("self.n += 1\nif self.n == 7:\n    self.a.dilation = (0 + 1,) * 2", "module.n = 0", "changes the attribute n"),
        ("y = x - self.last\nself.last.data = x.clone()\nx = y", "module.last = torch.zeros(1)", "attribute last"),
        ("self.last, x = x, x - self.last", "module.last = 0", "changes the attribute last"),
        ("self.q.append(x)\nx = sum(self.q) / len(self.q)", "module.q = collections.deque(maxlen=2)", "attribute q"),
        ("type(self).n += 1\nx = x * (self.n > 5)", "type(module).n = 0", "changes Net.n"),
        ("h.n += 1\nx = x * (h.n > 5)", "class H: __slots__ = ('n',)\nh = H()\nh.n = 0", "changes h.n"),
        ("global n\nn += 1\nx = x * (n > 5)", "n = 0", "changes n"),
        ("self.n[0] += 1\nx = x * int(self.n[0])", "module.n = np.zeros(1)", "changes the attribute n"),
        ("self.n.data += 1\nx = x * (self.n > 5)", "module.n = torch.zeros(1)", "changes the attribute n"),
        ("log.append(x.shape)", "log = []", "changes log"),
        ("x = x * next(self.count)", "module.count = itertools.count()", "may use the attribute count"),
        ("x = x * self.rng.random()", "module.rng = np.random.default_rng(0)", "may use the attribute rng"),
        ("x = x * getattr(self, 'r' + str(0)).random()", "module.r0 = random.Random(0)", "may use the attribute r0"),
        ("x = x * (np.random.rand() < 2)", "", "may use np.random.rand"),
        ("import random as r\nx = x * (r.random() < 2)", "", "may use random.random"),
        ("x = x * getattr(random, 'ran' + str('dom'))()", "", "may use random."),
        ("x = x * (time.time() > 0)", "", "may use time.time"),
        ("x = x + torch.randn_like(x)", "", "draws random numbers"),
        ("x = F.dropout(x)", "", "draws random numbers"),
        ("torch.manual_seed(5)\nx = x + torch.randn(6)", "", "may use"),
        ("x = x + torch.randn(6, generator=torch.Generator().manual_seed(5))", "", "may use torch.Generator"),
        ("try:\n    if x.max() > 1:\n        x = x / 255\nexcept Exception:\n    pass", "", "depends on the values"),
        ("try:\n    x = x * int(x.max() > 1)\nexcept:\n    log.append(1)", "log = []", "depends on the values"),
        ("x = x * torch.tensor([x.max() > 1])", "", "depends on the values"),
        ("x = x * len((x > 1).nonzero())", "", "depends on the values"),
        ("x = x * (x.max() > 1).tolist()", "", "may use Tensor.tolist"),
        ("x = x * float(x.numpy().max() > 1)", "", "may use Tensor.numpy"),
        ("x = x * float(np.asarray(x).max() > 1)", "", "may use Tensor.numpy"),
        ("try:\n    x = x + x[0, 0, 0][(x.max() > 1) * 9]\nexcept IndexError:\n    pass", "", ""),
        ("if len((x > 0.45).nonzero()):\n    log.append(1)", "log = []", ""),
        ("np.ones(1).tofile(os.devnull)", "", "may use ndarray.tofile"),
        ("x = x * (id(x) > 0)", "", "may use id"),
        ("x = x * float(TABLE[0])", "TABLE = np.ones(10**7)", "so much data"),
        ("x.data = x * 2", "", "changes an argument"),
        ("x[0, 0].clamp_(max=1)", "", "an argument"),
        ("x = self.norm.train()(x)", "module.norm = nn.BatchNorm2d(16)", "changes the attribute norm"),
    ],
)
def test_what_cannot_be_reproduced_runs_as_written_with_its_reason(statement, setup, reason):
    steps = steps_after_comparing(f"{statement}\nreturn self.b(self.a(x))", setup)
    assert steps[0].fused == ("forward",) and reason in steps[0].reason
    assert "b" in {step.name for step in steps if step.kernel}


def test_the_environment_is_read_on_every_call(monkeypatch):
    fast, x = optimize(written("return self.a(x) * int(os.environ['GAIN'])")[0]), image()
    results = []
    for gain in "1112":
        monkeypatch.setenv("GAIN", gain)
        results.append(fast(x))
    assert_same(results[-1], results[0] * 2)


def test_prints_happen_once_for_each_call(capsys):
    fast = optimize(written("print('here')\nreturn self.a(x)")[0])
    for _ in range(4):
        fast(image())
    assert capsys.readouterr().out == "here\n" * 4


def test_a_cache_is_filled_with_real_tensors_and_then_read():
    setup = "ramp = functools.lru_cache(lambda n: torch.arange(n) * 1.0)"
    module, namespace = written("return self.a(x) * ramp(x.shape[3])", setup)
    fast, x = optimize(module), image()
    results = [fast(x) for _ in range(3)]
    assert type(namespace["ramp"](6)) is torch.Tensor
    assert_same(results, [module(x)] * 3)
    assert is_whole(perflab.explain(fast, x).steps)


def test_one_tensor_given_twice_is_another_kind_of_call():
    module = Model(lambda self, a, b: self.a(a if a is b else a - b))
    fast, x, y = optimize(module), image(), image()
    for arguments in [(x, y), (x, x), (x, x), (x, y), (x, x[:])] * 2:
        assert_same(fast(*arguments), module(*arguments))


def test_an_argument_that_it_also_holds():
    module, namespace = written("return self.a(x) * (2 if x is KEPT else 3)", "KEPT = torch.randn(1, 16, 6, 6)")
    fast = optimize(module)
    for x in [image(), image(), namespace["KEPT"], image(), namespace["KEPT"]]:
        assert_same(fast(x), module(x))


def test_a_stock_encoder_with_a_padding_mask():
    module, x = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2), torch.randn(2, 5, 16)
    fast = optimize(module)
    for length in (5, 5, 5, 3, 2, 3):
        mask = torch.arange(5) >= torch.tensor([[5], [length]])
        assert_same(fast(x, src_key_padding_mask=mask), module(x, src_key_padding_mask=mask))


@pytest.mark.parametrize(
    ("formula", "size"),
    [
        (lambda y: (y * 4 + 12582912) - 12582912, 1),
        (lambda y: y * 1e20 * 1e20, 1e-30),
        (lambda y: y * 1e-22 * 1e-22, 1e30),
        (lambda y: y * 1e30 / 1e30, 1e10),
    ],
)
def test_scales_and_shifts_are_folded_only_where_that_only_rounds(formula, size):
    module = Model(lambda self, x: formula(self.c(x)), c=conv(size=1, bias=False))
    module.c.weight.copy_(torch.eye(16)[:, :, None, None] / 2)
    fast, x = optimize(module), image() * size
    fast(torch.zeros_like(x))
    torch.testing.assert_close(fast(x), module(x), rtol=1e-6, atol=0)
    assert in_torch(perflab.explain(fast, x).steps) == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.a(x).chunk(2, 1)[1] * 2,
        lambda self, x: torch.stack(self.a(x).unbind(1)[:3]) + self.b(x).split(3, 1)[0][0, :, None],
        lambda self, x: self.a(x) * (x > 0),
    ],
)
def test_float64_beside_tensors_of_other_types(forward):
    module, x = Model(forward).double(), image().double()
    fast = optimize(module)
    assert_same([fast(x), fast(x)], [module(x)] * 2)
    assert is_whole(perflab.explain(fast, x).steps)


def test_a_rule_that_raises_leaves_its_step_to_torch(monkeypatch):
    monkeypatch.setitem(translation.RULES, "max_pool2d", lambda *_: [][0])
    steps = steps_after_comparing("return self.b(F.max_pool2d(self.a(x), 2))")
    assert [step.kernel is None for step in steps] == [False, True, False]
    assert "rule for max_pool2d failed with IndexError" in steps[1].reason


@pytest.mark.parametrize("warm_up", [torch.zeros, torch.randn])
def test_a_pass_that_disagrees_is_not_used(monkeypatch, warm_up):
    monkeypatch.setitem(translation.FORMULAS, "tanh", lambda x: x * 1)
    module, x = Model(lambda self, x: self.c(x * 20).tanh(), c=conv(bias=False)), image()
    fast = optimize(module)
    fast(warm_up(x.shape))
    assert_same(fast(x), module(x))
    assert "differed from it in values" in perflab.explain(fast, x).steps[0].reason


def test_what_counts_as_a_difference():
    y = torch.cat([torch.full((3, 2), 0.14), torch.full((1, 2), -1e9)])
    wrong = y.clone()
    wrong[0, 0] = 1000
    pairs = {
        None: (y * (1 + 1e-5), y),
        "values": (wrong, y),
        "structure": ([y, 1], [y, 1.0]),
        "types, shapes or strides": (y.T.contiguous().T, y),
        "shared memory": ((y, y.clone()), (y, y[:])),
    }
    assert [agreement.disagreement(agreement.Comparison(*pair)) for pair in pairs.values()] == list(pairs)


def test_a_reason_gives_the_users_line():
    module = Model(lambda self, x: self.a(x) * random.random())
    assert f"at test_optimize_python.py:{module.code.__code__.co_firstlineno} " in in_torch(steps_of(module))[0]


def steps_of(module):
    return perflab.explain(optimize(module), image()).steps


def test_attention_and_a_function_with_its_own_backward_are_part_of_a_pass():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x.sigmoid()

    def forward(self, x):
        tokens = Swish.apply(self.a(x)).flatten(2).mT
        return self.attention(tokens, tokens, tokens)[0]

    assert is_whole(
        steps_after_checking(Model(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True)), image())
    )


def test_a_norm_that_is_warmed_up_on_zeros_is_captured():
    fast, x = optimize(nn.Sequential(conv(size=1), nn.InstanceNorm2d(16))), torch.zeros(1, 16, 7, 7)
    fast(x)
    assert in_torch(perflab.explain(fast, x).steps) == []
