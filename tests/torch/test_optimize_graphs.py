"""Seeded modules of any shapes: chains of views, writes through them, copies, reductions, products and attention.

Each pass is compared with its module directly, since `optimize` would hide a wrong one by not using it.
PERFLAB_TEST_MODULES sets how many there are.
"""

import math
import os
import random

import pytest

torch = pytest.importorskip("torch")
from perflab.torch.agreement import Comparison, disagreement  # noqa: E402
from tests.torch.modules import F, Model, few_kernels, unchecked_pass  # noqa: E402, F401

SEEDS = int(os.environ.get("PERFLAB_TEST_MODULES", 8))
MAX_ELEMENTS, MAX_RANK = 20_000, 6


def factors_of(rng, number):
    """A random shape with so many elements."""
    shape = []
    while number > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, number + 1) if number % n == 0]))
        number //= shape[-1]
    return [*shape, number]


def view(rng, shape, other):
    axis, rank = rng.randrange(len(shape)), len(shape)
    start = rng.randrange(shape[axis])
    return rng.choice(
        [
            f"x.permute({rng.sample(range(rank), rank)})",
            f"x.movedim({axis}, -1)",
            f"x.movedim(-1, {axis})",
            f"x.flatten({axis}, {rng.randrange(axis, rank)})",
            f"x.unflatten({axis}, {[*factors_of(rng, shape[axis])[-2:-1], -1]})",
            f"x.reshape({factors_of(rng, math.prod(shape))})",
            f"x.reshape({other})",
            f"x.narrow({axis}, {start}, {shape[axis] - start})",
            f"x[{':, ' * axis}::2]",
            f"x.chunk(2, {axis})[-1]",
            f"x.unbind({axis})[{start}]",
            f"x.unsqueeze({axis}).expand({[*shape[:axis], 2, *shape[axis:]]})",
            "x.diagonal(0, -1, -2)",
            f"x.unfold({axis}, 2, 1)",
        ]
    )


def copy(rng, shape, other):
    axis = rng.randrange(len(shape))
    widths = [rng.randrange(3) for _ in range(rng.choice([2, 4]))]
    return rng.choice(
        [
            "x.contiguous()",
            "x.clone()",
            f"x.masked_fill(weight(*{shape[axis:]}) < 0, 2)",
            "x.contiguous(memory_format=torch.channels_last)",
            f"torch.cat([x, y], {axis})",
            f"torch.cat([*x.chunk(2, {axis}), y], {axis})",
            f"torch.cat(x.chunk(3, {axis})[::-1], {axis})",
            f"torch.stack([x, y], {axis})",
            f"x.roll({rng.randint(-3, 3)}, {axis})",
            f"x.flip({axis})",
            f"x.repeat({[1 + (each == axis) for each in range(len(shape))]})",
            f"F.pad(x, {widths}, {rng.choice(['constant', 'reflect', 'replicate', 'circular'])!r})",
            "F.pixel_shuffle(x, 2)",
            "F.pixel_unshuffle(x, 2)",
        ]
    )


def formula(rng, shape, other):
    return rng.choice(["x + y", "x + y", "x * y", "x.relu()", "x * 0.5", f"x * weight({shape[-1]})", "x.cumsum(0)"])


def layer(rng, shape, other):
    width, channels = shape[-1], shape[1 % len(shape)]
    return rng.choice(
        [
            f"F.linear(x, weight({rng.choice([width, 8])}, {width}))",
            f"F.linear(x, weight({width}, {width}), weight({width}))",
            f"F.conv2d(x, weight({channels}, {channels}, 3, 3), padding=1)",
            "mixed(x, 8)",
            "F.avg_pool2d(x, 2)",
            "F.interpolate(x, scale_factor=2.0, mode='bilinear')",
            "F.group_norm(x, 1, eps=0.1)",
            "mixed(F.interpolate(mixed(x, 32), (5, 7)), 8)",
            f"mixed(torch.cat([F.interpolate(F.avg_pool2d(x, 2), {shape[2:]}), y], 1), 4)",
        ]
    )


def reduction(rng, shape, other):
    axes = rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 2)))
    return rng.choice(
        [
            f"x.{rng.choice(['sum', 'mean', 'amax', 'amin'])}({axes}, {rng.random() < 0.5})",
            f"x - x.mean({axes}, True)",
            f"(x + weight(*{shape})).argmax({axes[0]}).float()",
            f"F.normalize(x, dim={axes[0]}, eps=0.1)",
            f"x.var({axes}, False, True)",
            f"x.{rng.choice(['softmax', 'log_softmax'])}({axes[0]})",
            f"F.layer_norm(x, {list(shape[-len(axes) :])}, eps=0.1)",
        ]
    )


def product(rng, shape, other):
    size = shape[-2:-1] + other[-2:-1]
    mask = (
        f"mask({rng.choice([size, size[-1:], shape[:-2] + size])}, {rng.choice([0, -math.inf, -math.inf, math.nan])})"
    )
    return rng.choice(
        [
            "x @ y.mT / 4",
            "x.mT @ y / 4",
            "torch.einsum('...ik,...jk->j...i', x, y) / 4",
            "torch.baddbmm(x[..., :1], x, y.mT, alpha=0.25)",
            "(x @ y.mT * 0.3).softmax(-1) @ y",
            "(x * 0.3 @ y.mT).softmax(-1) @ y",
            f"(x @ y.mT / 3 + {mask}).softmax(-1) @ y",
            f"F.scaled_dot_product_attention(x, y, y, is_causal={rng.random() < 0.5})",
            f"F.scaled_dot_product_attention(x, y, y, {mask}, scale=0.2)",
            f"F.scaled_dot_product_attention(x, y, y, {mask} > 0)",
            f"F.scaled_dot_product_attention(x, y, y, (x @ y.mT).clamp(0, 1) + {mask} * 1e9 > 0)",
        ]
    )


def write(rng, shape, other):
    return rng.choice(["x.mul_(0.5)", "x.relu_()", "x.add_(y.clone())", "x[..., :1].fill_(1)"])


def weight(*shape):
    return torch.linspace(0, 997, math.prod(shape)).sin().view(shape) / math.sqrt(math.prod(shape[1:]))


def mixed(x, filters):
    return F.conv2d(x, weight(filters, x.shape[1], 1, 1), weight(filters))


def mask(shape, fill):
    """Its first row is filled throughout."""
    values = weight(*shape)
    is_first_row = torch.arange(values.numel()).view(shape) < (shape[-1] if len(shape) > 1 else 0)
    return values.masked_fill(is_first_row if math.isnan(fill) else is_first_row | (values < 0), fill)


NAMES = {"torch": torch, "F": F, "weight": weight, "mixed": mixed, "mask": mask, "inf": math.inf, "nan": math.nan}


def after(statements, tensors):
    """A statement is an expression, and the places of its x and y among the tensors so far."""
    tensors = list(tensors)
    for function, x, y in statements:
        tensors.append(function(tensors[x], tensors[y]))
    return tensors


def drawn(rng, first):
    """Statements are tried on real tensors, and those that torch refuses are dropped."""
    tensors, statements, texts = [first], [], []
    length, weights = rng.randint(4, 12), [8, 4, 5, 4, 2, 3, rng.choice([0, 2])]
    while len(statements) < length:
        x = len(tensors) - 1 if rng.random() < 0.8 else rng.randrange(len(tensors))
        shape = tuple(tensors[x].shape)
        alike = [place for place, each in enumerate(tensors) if each.shape == shape or rng.random() < 0.2]
        y = rng.choice(alike)
        kind = rng.choices([view, copy, formula, layer, reduction, product, write], weights)[0]
        text = kind(rng, shape, tuple(tensors[y].shape))
        function = eval(f"lambda x, y: {text}", NAMES)
        try:
            result = function(tensors[x], tensors[y])
        except (RuntimeError, IndexError, ValueError, NotImplementedError):
            continue
        if 0 < result.numel() <= MAX_ELEMENTS and 0 < result.ndim <= MAX_RANK:
            texts.append(f"t{len(tensors)} = {text}  with x, y = t{x}, t{y}")
            tensors.append(result)
            statements.append((function, x, y))
    return statements, "\n".join(texts)


def check(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(rng.choice([1, 2]), 16, 4, 6).to(memory_format=layout)
    module = Model(None)
    statements, text = drawn(rng, module.a(x))
    returned = [-1, *(place for place in range(len(statements)) if rng.random() < 0.08)]
    module.code = lambda self, x: [*map(after(statements, [self.a(x)]).__getitem__, returned)]
    ready, call = unchecked_pass(module, x)
    ready.build("", progress=False)
    for _ in range(2):
        got, expected = ready.run(call), module(x)
        assert disagreement(Comparison(got, expected)) in (None, "values"), f"{seed} returns {returned} of\n{text}"
        for ours, theirs in zip(got, expected, strict=True):
            scale = theirs.nan_to_num(0, 0, 0).abs().max().item() + 1
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * scale, equal_nan=True, msg=f"{seed}\n{text}")
        x.normal_()
    assert not [step.reason for step in ready.planned.steps if "perflab's" in step.reason], f"seed {seed}\n{text}"
    return ready.planned.steps


@pytest.mark.slow
def test_generated_graphs_give_what_torch_gives():
    steps = [step for seed in range(SEEDS) for step in check(seed)]
    assert sum(step.kernel is not None for step in steps) > len(steps) / 2
