"""The elementwise operators that only a whole model takes. `fusion/torch_formulas.py` has the rest."""

from operator import itemgetter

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


def glu(site: Site, x: Value, dim: int = -1) -> list[Node]:
    before, half = (slice(None),) * (dim % len(x.shape)), x.shape[dim] // 2
    first, second = (x.viewed(itemgetter((*before, part))) for part in (slice(half), slice(half, None)))
    return site.formula(Term.of(first) * Term("expit", second))


def _times(term: Term, factor: float) -> Term:
    return term if factor == 1 else term * factor


RULES: dict[str, Rule] = {
    "addcmul": lambda site, x, a, b, value=1: site.formula(Term.of(x) + _times(Term.of(a), value) * b),
    "addcdiv": lambda site, x, a, b, value=1: site.formula(Term.of(x) + _times(Term.of(a), value) / b),
    "glu": glu,
    "where": where,
    "masked_fill": lambda site, x, mask, value: where(site, mask, value, x),
}
