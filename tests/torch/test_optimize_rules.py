"""The operators of a vision model other than its convs: each is ours, and views and copies cost no step."""

import math

import pytest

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
    steps_after_checking,
    unchecked_pass,
)

pytestmark = pytest.mark.slow
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def fused(module, *arguments):
    steps = steps_after_checking(module, *arguments)
    assert in_torch(steps) == []
    return [" ".join(step.fused) for step in steps]


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def heads(self, x):
    return self.qkv(tokens(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reductions_along_any_axes(layout):
    def forward(self, x):
        y = self.a(x)
        return [
            y.sum(1),
            y.mean((0, 3), True),
            y.sum(),
            y.amax(-1),
            y.min(1)[0],
            y.var((1, 2)),
            y[:1].std(0, correction=0),
            y.argmax(1),
            y.argmin(-1, True),
            (y * 2).flatten().argmax(),
            y.norm(dim=1),
            y.softmax(1),
            y.log_softmax(2),
            y[:1].softmax(0),
            F.rms_norm(y, [6, 6]),
            y[:, :1].expand(-1, 5, -1, -1).sum(1),
            F.layer_norm(y, [6], self.b.bias[:6], self.b.bias[6:12]),
        ]

    assert fused(Model(forward), image(2).to(memory_format=layout))


def test_a_softmax_of_hidden_rows_and_of_values_that_are_not_finite():
    x = image()
    x[0, 0, 0], x[0, 1, 0, 1:], x[0, 2, 0, 0], x[0, 3, 0, 0] = -math.inf, -math.inf, math.inf, math.nan
    assert fused(Model(lambda self, x: [(x * 2).softmax(3), (x * 2).log_softmax(3)]), x)


def test_a_long_mean_keeps_its_accuracy():
    x = torch.full((8, 500_000), 0.1)
    ready, call = unchecked_pass(Model(lambda self, x: (x * 1).mean(1)), x)
    ready.build("", progress=False)
    assert torch.equal(ready.run(call), x[:, 0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_convnext_block_has_no_step_for_its_permutes_or_its_residual(layout):
    def forward(self, x):
        y = self.a(x)
        mean = y.mean(1, keepdim=True)
        y = (y - mean) / torch.sqrt((y - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        z = self.down(F.gelu(self.up(self.norm(self.b(y).permute(0, 2, 3, 1))))) * self.b.bias
        return self.a(z.permute(0, 3, 1, 2).contiguous() + y)

    module = Model(forward, norm=nn.LayerNorm(16), up=nn.Linear(16, 32), down=nn.Linear(32, 16))
    steps = fused(module, image(2).to(memory_format=layout))
    assert steps[2:] == ["conv2d", "layer_norm", "linear gelu", "linear mul add", "conv2d"]


def written_out(self, q, k, v):
    return (q @ k.transpose(2, 3) / 8**0.5).softmax(3) @ v


def with_two_masks(self, q, k, v):
    scores = (q @ k.mT * 0.3 + self.bias).view(1, 2, 2, 36, 36) + self.bias[:2, None, None]
    return scores.view(2, 2, 36, 36).softmax(-1) @ v


def by_bmm(self, q, k, v):
    scores = torch.baddbmm(self.bias, q[0], k[0].mT, alpha=0.5)
    return torch.bmm(scores.softmax(2), v[0])[None]


def by_einsum(self, q, k, v):
    return torch.einsum("...ij,...jd->...id", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


@pytest.mark.parametrize(
    "attend",
    [
        written_out,
        with_two_masks,
        by_bmm,
        lambda self, q, k, v: (q * 0.3 @ k.mT).softmax(-1) @ v,
        by_einsum,
        lambda self, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.2),
        lambda self, *qkv: F.scaled_dot_product_attention(*qkv, self.bias > 0),
        lambda self, q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], self.bias, enable_gqa=True),
    ],
)
def test_attention_is_one_step_and_its_heads_are_never_copied(attend):
    def forward(self, x):
        return self.merge(attend(self, *heads(self, x)).transpose(1, 2).flatten(2))

    bias = nn.Parameter(torch.randn(36, 36))
    bias[3] = -math.inf
    assert len(fused(Model(forward, qkv=nn.Linear(16, 48), merge=nn.Linear(16, 16), bias=bias), image(2))) == 3


def test_masks_that_come_with_the_call():
    def forward(self, x, mask):
        q, k, v = heads(self, x)
        hidden = (q @ k.mT).masked_fill(mask, -math.inf)
        return F.scaled_dot_product_attention(q, k, v, mask), hidden.softmax(3) @ v, torch.where(mask[..., :8], 0, q)

    mask = torch.rand(2, 1, 36, 36) < 0.5
    mask[0, 0, 0], mask[0, 0, 1] = False, True
    assert fused(Model(forward, qkv=nn.Linear(16, 48)), image(2), mask)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_attention_layers_of_torch(norm_first):
    def forward(self, x, padding):
        x = self.layer(self.layer(tokens(x), src_key_padding_mask=padding), torch.full((36, 36), -math.inf).triu(2))
        return self.attention(x, x, x, key_padding_mask=padding)[0], self.attention(x, x[:, :5], x[:, 5:10])[0]

    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=norm_first)
    module = Model(forward, layer=layer, attention=nn.MultiheadAttention(16, 2, batch_first=True))
    steps = steps_after_checking(module, image(2), torch.arange(72).view(2, 36) % 5 == 3)
    assert [step.kernel for step in steps].count("gemm_attention") >= 3
    assert all(step.kernel or len(step.shape) < 3 or step.shape[-1] != 16 for step in steps)


def test_products_of_two_activations():
    def forward(self, x):
        y = self.a(x)
        return [
            y @ x,
            y[0, 0, 0] @ y,
            y @ y[0, 0, 0],
            y[0, 0, 0] @ x[0, 0, 0],
            self.b.weight[:, :6, 0, 0] @ y,
            F.linear(y, y[0, 0], y[0, 0, 0]),
            torch.addmm(y[0, 0], y[0, 1], y[0, 2], beta=2, alpha=3),
            torch.einsum("bchw,bdhw->bdc", y, x),
            torch.einsum("bchw,oc", y, self.b.weight[..., 0, 0]),
            torch.einsum("bchw,bchw->bhw", y, x[:1]),
            F.linear(y.view(2, 4, 4, 6, 6), self.b.weight[:, :6, 0, 0]),
        ]

    assert fused(Model(forward), image(2))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operators_that_move_elements(layout):
    def forward(self, x):
        y = self.a(x)
        padded = [F.pad(y, (2, 1, 0, 5), mode) for mode in ("reflect", "replicate", "circular")]
        moved = [y.roll((2, -1, 1), (2, 3, 2)), y.flip(1, 3), y.repeat(2, 1, 1, 2, 1), torch.stack([y, x], 2)]
        shuffled = [F.pixel_shuffle(y, 2), F.pixel_unshuffle(y, 3), F.channel_shuffle(y, 4)]
        return [*padded, *moved, *shuffled, F.pad(y, (1, 0, 0, 0, 2, 1), value=3), y.mT.reshape(4, -1)]

    assert fused(Model(forward), image(2).to(memory_format=layout))


def chunks_and_cat(self, x):
    parts = list(self.wide(x).relu().chunk(2, 1))
    return self.narrow(torch.cat([*parts, self.a(parts[1]) + parts[1]], 1))


def dense_block(self, x):
    y = self.a(x)
    y = torch.cat([y, self.b(y)], 1)
    return self.narrow(torch.cat([y, self.a(y[:, 8:24])], 1))


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (chunks_and_cat, 3),
        (dense_block, 4),
        (lambda self, x: self.b(self.a(x).clone().contiguous(memory_format=torch.channels_last)), 2),
        (lambda self, x: self.b(tokens(self.a(x)).contiguous().mT.reshape(x.shape).relu()), 2),
        (lambda self, x: self.b((y := self.a(x)).mT.contiguous()) + y, 2),
        (lambda self, x: self.a(self.wide(x)[:, 3:19].contiguous()), 2),
    ],
)
def test_views_and_copies_take_no_step(forward, count):
    assert len(fused(Model(forward, wide=conv(16, 32), narrow=conv(48, 16)), image(2))) == count


def test_a_view_does_not_pin_a_tensor_to_the_layout_that_it_was_traced_in():
    module = Model(lambda self, x: self.linear(tokens(self.a(x))[:, 1:]), linear=nn.Linear(16, 16))
    assert steps_after_checking(module, image(side=24))[0].layout == "channels_last"


def test_a_copy_that_torch_writes_to_leaves_its_source_alone():
    def forward(self, x):
        y = self.a(x)
        joined, flat = torch.cat([y, x], 1), y.mT.reshape(-1)
        joined[:, :4] = 0
        flat[:9] = 1
        return self.b(y), joined, flat

    module = Model(forward)
    ready, call = unchecked_pass(module, x := image())
    ready.build("", progress=False)
    assert_same(ready.run(call), module(x))


def test_a_formula_joins_the_reduction_that_it_expands():
    assert fused(Model(lambda self, x: self.b(F.normalize(self.a(x)))), image())[1:-1] == [
        "linalg_vector_norm clamp_min div"
    ]


def test_attention_in_float64():
    def forward(self, x):
        return written_out(self, *heads(self, F.layer_norm(x, [6]))), x.log_softmax(1) @ x

    assert fused(Model(forward, qkv=nn.Linear(16, 48)).double(), image().double())


def test_formulas_of_several_tensors():
    def forward(self, x):
        y = self.a(x)
        return F.glu(y, 1), torch.addcmul(x, y, y, value=2), torch.addcdiv(y, x, y * y + 1)

    assert fused(Model(forward), image())


def test_a_mask_that_is_filled_in_place_from_numbers_alone_is_made_once():
    def forward(self, x):
        mask, early = torch.zeros(6, 6), torch.zeros(6)
        mask[:3] = 1
        mask[:, 2:].mul_(3)
        y = self.a(x) * mask
        if self.reads_too_early:
            y = y + early
            early[:2] = 5
            y = y * early
        return y

    assert fused(Model(forward, reads_too_early=False), image()) == ["conv2d mul"]
    assert "no kernel for fill" in " ".join(
        in_torch(steps_after_checking(Model(forward, reads_too_early=True), image()))
    )


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_decoder_mixes_its_levels_before_it_enlarges_them(mode):
    def forward(self, x):
        levels = [self.a(x), self.b(F.avg_pool2d(x, 2)), F.avg_pool2d(x, 3)]
        maps = [
            each(tokens(level)).mT.reshape(2, 64, *level.shape[2:])
            for each, level in zip(self.project, levels, strict=True)
        ]
        return self.norm(self.mix(torch.cat([F.interpolate(each, (12, 12), mode=mode) for each in maps], 1))).relu()

    project = nn.ModuleList(nn.Linear(16, 64) for _ in range(3))
    module = Model(forward, project=project, mix=conv(192, 32, 1), norm=norm(32))
    steps = steps_after_checking(module, image(2, side=12))
    assert in_torch(steps) == []
    mixes = [step for step in steps if "linear" in step.fused]
    assert [step.shape for step in mixes] == [(2, 32, 6, 6), (2, 32, 4, 4), (2, 32, 12, 12)]
    assert mixes[-1].fused == ("linear", "conv2d", "batch_norm", "add", "relu")
