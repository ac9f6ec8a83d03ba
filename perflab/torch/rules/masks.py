"""Formulas that choose by a mask of booleans."""

from perflab.network.nodes import Node
from perflab.network.values import Term, Value
from perflab.torch.rules.site import Rule, Site, Unsupported

TAKE_MASKS = (
    "where",
    "masked_fill",
    "scaled_dot_product_attention",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
)


def where(site: Site, mask: Value, chosen: Value | float, otherwise: Value | float) -> list[Node]:
    kinds = [each.dtype.kind if isinstance(each, Value) else "f" for each in (mask, chosen, otherwise)]
    if kinds != ["b", "f", "f"]:
        raise Unsupported("it chooses booleans")
    return site.formula(Term("where", mask, chosen, otherwise))


RULES: dict[str, Rule] = {
    "where": where,
    "masked_fill": lambda site, x, mask, value: where(site, mask, value, x),
}
