"""Seeded modules with side effects, aliases and hidden inputs, optimized and as written, over a history of calls.

PERFLAB_TEST_MODULES sets how many there are.
"""

import collections
import contextlib
import functools
import os
import random
import textwrap
import types

import numpy as np
import pytest

import perflab

torch = pytest.importorskip("torch")
from tests.torch.modules import F, nn, pytree  # noqa: E402

SEEDS = int(os.environ.get("PERFLAB_TEST_MODULES", 16))
CALLS, CHANNELS = 9, 32
# Each keeps the shape of an image. {new} is a new variable, {a} and {b} are earlier ones, and {conv} is a layer.
LAYERS = [
    "{new} = {conv}({a})",
    "{new} = self.norm({conv}({a})).relu_()",
    "{new} = F.relu({conv}({a}) + {b})",
    "{new} = {conv}({a}) * 0.5 - 0.25",
    "{new} = self.squeeze(torch.cat([{a}, {conv}({b})], 1))",
    "{new} = F.max_pool2d({a}, 3, 1, 1)",
    "{new} = {a}.softmax(1)",
    "{new} = {a}.cumsum(1) / 8",
    "{new} = F.layer_norm({a}.permute(0, 2, 3, 1), [32]).permute(0, 3, 1, 2) + {b}",
    "{new} = F.scaled_dot_product_attention({a}, {b}, {conv}({a}))",
]
ALIASES = [
    "{new} = self.dropout({a})",
    "{new} = {a}.contiguous().float()",
    "{new} = {a}.view({a}.shape)",
    "{new} = {a}.data",
    "{new} = {a} * 1",
    "{new} = torch.zeros({a}.shape).type_as({a})",
    "{new} = self.pointwise({a})\n{new}.data = {new}.clamp(-1, 1)",
    "{new} = {a} if {a} is {b} else {a} - {b}",
    "{new} = {a} * (1 if type({b}) is torch.Tensor and not torch.compiler.is_compiling() else 2)",
]
WRITES = [
    "{a}.relu_()",
    "{a} += {b}.clone()",
    "{a}[:, 3:9] = 0.5",
    "{a}.unfold(3, 1, 3).mul_(2)",
    "{a}.as_strided((4, 3), (5, 1), 7).add_(1)",
    "{a}.data.mul_(0.5)",
    "torch.neg({b}.clone(), out={a})",
]
READS = [
    "{new} = {a} * GAIN",
    "{new} = {a} * settings.gains[0]",
    "{new} = {a} + OFFSET",
    "{new} = {a} * float(TABLE[1])",
    "{new} = {a} * self.shared_gain",
    "{new} = {a} * gain",
    "{new} = {a} + ramp({a}.shape[3])",
    "{new} = getattr(self, f'conv{{GAIN > 1:d}}')({a})",
    "if self.mask is None:\n    self.mask = torch.arange(32.0)[:, None, None] / 32\n{new} = {a} * self.mask",
]
EFFECTS = [
    "self.calls += 1\n{new} = {a} * (1 + (self.calls > 5))",
    "type(self).shared_gain += 0.125",
    "settings.gains[0] = 1.5",
    "self.frames.append({a}.mean((2, 3), True))\n{new} = {a} - sum(self.frames) / len(self.frames)",
    "{conv}.weight.data = {conv}.weight * 0.9",
    "{conv}.bias.data.add_(0.1)",
    "{new} = {a} - self.last\nself.last.data = {a}.mean((0, 2, 3))[:, None, None]",
    "log.append({a}.shape)",
    "torch.manual_seed(5)\n{new} = {a} + torch.randn(1)",
    "{new} = {a} + torch.rand(1)",
    "{new} = {a} * self.rng.uniform(0.5, 1)",
    "{new} = {a} * random.uniform(0.5, 1)",
    "try:\n    {new} = {a} / 2 if second.max() > 2 else {a}\nexcept Exception:\n    {new} = {a}",
    "{new} = {a} * torch.tensor([second.max() > 2])",
]
# What the caller does between two calls.
EVENTS = [
    "GAIN = 2.5 - GAIN",
    "settings.gains[0] += 0.25",
    "OFFSET.data += 0.5",
    "TABLE[1] *= 1.5",
    "Net.shared_gain *= 0.5",
    "ramp.cache_clear()",
    "function.load_state_dict({name: each * 0.75 for name, each in function.state_dict().items()})",
    "function.state_dict()['conv0.weight'].data.neg_()",
]
TEMPLATE = """
GAIN, OFFSET, TABLE, log = 0.75, torch.ones(1), np.ones(2), []
settings = types.SimpleNamespace(gains=[0.5])
ramp = functools.lru_cache(lambda length: torch.linspace(0, GAIN, length))

class Net(nn.Module):
    shared_gain = 1.0

    def __init__(self):
        super().__init__()
        self.conv0, self.conv1 = (nn.Conv2d({channels}, {channels}, 3, padding=1) for _ in range(2))
        self.pointwise, self.squeeze = nn.Conv2d({channels}, {channels}, 1), nn.Conv2d(2 * {channels}, {channels}, 1)
        self.norm, self.dropout = nn.BatchNorm2d({channels}), nn.Dropout()
        self.calls, self.mask, self.last = 0, None, torch.zeros({channels}, 1, 1)
        self.frames, self.rng = collections.deque(maxlen=2), np.random.default_rng(0)

    def forward(self, first, second, gain=1.0):
{body}
"""


def source_of(seed):
    rng = random.Random(seed)
    names, lines = ["first", "second", "y0"], ["y0 = self.conv0(first)"]
    weights = [4, 2, 2, 2, rng.choice([0, 0, 1, 2])]
    for group in rng.choices([LAYERS, ALIASES, WRITES, READS, EFFECTS], weights, k=rng.randint(2, 7)):
        # A write to an argument keeps the whole module in torch, so it is made rare.
        a = rng.choice(names[2:] if rng.random() < 0.9 else names)
        statement, new = rng.choice(group), f"y{len(names)}"
        lines.append(statement.format(new=new, a=a, b=rng.choice(names), conv=f"self.conv{rng.randint(0, 1)}"))
        names += [new] if "{new}" in statement else []
    lines.append(f"return {names[-1]}, {{'other': [{rng.choice(names)}, self.conv1({rng.choice(names)}), 3]}}")
    return TEMPLATE.format(channels=CHANNELS, body=textwrap.indent("\n".join(lines), " " * 8))


def history(seed, optimized):
    """All that the caller sees, and the last call's plan."""
    libraries = collections, functools, random, types, torch
    namespace = {each.__name__: each for each in libraries} | {"np": np, "nn": nn, "F": F}
    torch.manual_seed(seed), random.seed(seed)
    exec(source_of(seed), namespace)
    module = namespace["Net"]().eval().requires_grad_(False)
    function = namespace["function"] = perflab.torch.optimize(module, progress=False) if optimized else module
    rng, values, seen = random.Random(seed), torch.Generator().manual_seed(seed), []
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    for number in range(CALLS):
        if number > 1 and rng.random() < 0.3:
            exec(rng.choice(EVENTS), namespace)
        side, size = rng.choice([28] * 5 + [9]), rng.choice([0, 0.1, 1, 1])
        first, second = (torch.randn(1, CHANNELS, side, side, generator=values) * size for _ in range(2))
        first = first.to(memory_format=layout)
        arguments = first, rng.choice([second] * 7 + [first]), rng.choice([1.0] * 7 + [0.5])
        with rng.choice([torch.no_grad, torch.no_grad, torch.inference_mode, contextlib.nullcontext])():
            tensors, structure = pytree.tree_flatten((function(*arguments), arguments))
            tensors = [each for each in tensors if torch.is_tensor(each)]
            memories = [each.untyped_storage().data_ptr() for each in tensors]
            facts = structure, [each.stride() for each in tensors], [*map(memories.index, memories)]
            seen.append((facts, [each.clone() for each in tensors]))
            tensors[0].add_(1)
    state = [each.clone() for each in function.state_dict().values()]
    seen.append(((namespace["log"][:], random.random(), namespace["Net"].shared_gain), [*state, torch.rand(1)]))
    return seen, perflab.explain(function, *(each.clone() for each in arguments[:2])).steps if optimized else ()


def plan_after_comparing(seed):
    (got, steps), (expected, _) = history(seed, optimized=True), history(seed, optimized=False)
    for number, ((facts, tensors), (expected_facts, expected_tensors)) in enumerate(zip(got, expected, strict=True)):
        assert facts == expected_facts, f"call {number} of{source_of(seed)}"
        for ours, theirs in zip(tensors, expected_tensors, strict=True):
            assert torch.allclose(ours, theirs, rtol=1e-4, atol=1e-4), f"call {number} of{source_of(seed)}"
    return steps


@pytest.mark.slow
def test_generated_modules_do_what_they_do_as_written():
    plans = [plan_after_comparing(seed) for seed in range(SEEDS)]
    assert not [step.reason for steps in plans for step in steps if "perflab's" in step.reason]
    assert sum(steps[0].fused != ("forward",) for steps in plans) > SEEDS / 3
    assert sum(any(str(step.kernel).startswith("winograd") for step in steps) for steps in plans) > SEEDS / 3
