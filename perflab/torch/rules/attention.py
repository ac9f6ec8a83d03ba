"""Attention as one operator, and the layers of torch's that are built around it."""

import math
from operator import itemgetter

import numpy as np

from perflab.fusion.torch_formulas import FORMULAS
from perflab.network.attention import constant_mask
from perflab.network.nodes import Attention, Node
from perflab.network.values import Term, Value
from perflab.ops.product.problem import AttentionOptions
from perflab.torch.rules.norms import layer_norm
from perflab.torch.rules.products import linear
from perflab.torch.rules.site import Rule, Site, Unsupported

# torch's `mask_type` for a mask with one row for each item of the batch.
PADDING_MASK = 1


def _additive(site: Site, mask: Value, if_true: float, if_false: float) -> Value:
    """One of these two numbers for each element of the mask. Any but zero is true."""
    mask = mask.unspread()
    if mask.constant is not None:
        return constant_mask(np.where(mask.constant, if_true, if_false).astype(site.output.dtype))
    is_true = mask if mask.dtype.kind == "b" else Term("not_equal", mask, 0)
    return site.made(mask.shape, Site.formula, Term("where", is_true, if_true, if_false))


def _attention(
    site: Site, query: Value, key: Value, value: Value, mask: Value | None, options: AttentionOptions
) -> list[Node]:
    batch = site.output.shape[:-2]
    query, key, value = (each.broadcast_to((*batch, *each.shape[-2:])) for each in (query, key, value))
    mask = mask and mask.broadcast_to((*batch, query.shape[-2], key.shape[-2]))
    return [Attention(*site.heading, query, key, value, mask, options)]


def scaled_dot_product(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> list[Node]:
    """A call that has dropout is never recorded."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    options = AttentionOptions(scale, bool(is_causal), zeroes_blind_queries=True)
    mask = attn_mask
    if mask and mask.dtype.kind == "b":
        mask = _additive(site, mask, 0, -math.inf)
    elif mask and mask.constant is not None:
        mask = constant_mask(mask.constant)
    if enable_gqa:
        key, value = (_with_heads(site, each, query.shape[-3]) for each in (key, value))
    return _attention(site, query, key, value, mask, options)


def _with_heads(site: Site, x: Value, heads: int) -> Value:
    """Each of its own is repeated."""
    *batch, own, length, depth = x.shape
    repeated = x.reshaped((*batch, own, 1, length, depth)).broadcast_to((*batch, own, heads // own, length, depth))
    return site.reshaped(repeated, (*batch, heads, length, depth))


def multi_head(
    site: Site,
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    mask: Value | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> list[Node]:
    """What `nn.MultiheadAttention` runs in evaluation. Its mask hides whatever is not zero."""
    if not query is key is value:
        raise Unsupported("it is not self-attention")
    (batch, length, _), depth = query.shape, width // heads
    site.operator = "linear"
    qkv = site.made((batch, length, 3 * width), linear, query, qkv_weight, qkv_bias)
    by_head = qkv.reshaped((batch, length, 3, heads, depth)).permuted(2, 0, 3, 1, 4)
    if mask and mask_type == PADDING_MASK and len(mask.shape) == 2:
        mask = mask.reshaped((batch, 1, 1, length))
    site.operator = "attention"
    mask = mask and _additive(site, mask, -math.inf, 0)
    parts = (by_head.viewed(itemgetter(place)) for place in range(3))
    mixed = site.made((batch, heads, length, depth), _attention, *parts, mask, AttentionOptions(depth**-0.5))
    site.operator = "linear"
    return linear(site, site.reshaped(mixed.permuted(0, 2, 1, 3), query.shape), out_weight, out_bias)


def encoder_layer(
    site: Site,
    x: Value,
    width: int,
    heads: int,
    qkv_weight: Value,
    qkv_bias: Value,
    out_weight: Value,
    out_bias: Value,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Value,
    first_shift: Value,
    second_gain: Value,
    second_shift: Value,
    up_weight: Value,
    up_bias: Value,
    down_weight: Value,
    down_bias: Value,
    mask: Value | None = None,
    mask_type: int | None = None,
) -> list[Node]:
    """What `nn.TransformerEncoderLayer` runs in evaluation."""

    def step(operator: str, rule: Rule, *arguments: object, channels: int = width) -> Value:
        site.operator = operator
        return site.made((*x.shape[:-1], channels), rule, *arguments)

    def attend(y: Value) -> Value:
        weights = qkv_weight, qkv_bias, out_weight, out_bias
        return step("attention", multi_head, y, y, y, width, heads, *weights, mask, False, False, mask_type)

    def feed_forward(y: Value) -> Value:
        name, wide = "gelu" if use_gelu else "relu", up_weight.shape[0]
        y = step("linear", linear, y, up_weight, up_bias, channels=wide)
        y = step(name, Site.formula, FORMULAS[name](Term.of(y)), channels=wide)
        return step("linear", linear, y, down_weight, down_bias)

    for branch, gain, shift in (attend, first_gain, first_shift), (feed_forward, second_gain, second_shift):
        if norm_first:
            x = step(
                "add", Site.formula, Term.of(x) + branch(step("layer_norm", layer_norm, x, [width], gain, shift, eps))
            )
        else:
            x = step("add", Site.formula, Term.of(x) + branch(x))
            x = step("layer_norm", layer_norm, x, [width], gain, shift, eps)
    return site.copy(x)


RULES: dict[str, Rule] = {
    "scaled_dot_product_attention": scaled_dot_product,
    "_native_multi_head_attention": multi_head,
    "_transformer_encoder_layer_fwd": encoder_layer,
}
