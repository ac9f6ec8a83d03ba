"""Finds attention that a model has written out: a product, a scale and masks, a softmax, and another product."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from perflab.network.nodes import Attention, Elementwise, Network, Node, Product, Softmax
from perflab.network.values import Term, Value
from perflab.ops.product.problem import AttentionOptions

# The queries are scaled before the product. A factor within these bounds makes nothing overflow or vanish for that.
LEAST_SCALE, MOST_SCALE = 1e-6, 1e3


class _Scores(NamedTuple):
    """A product's output times `scale`, plus the `masks`."""

    scale: float = 1.0
    masks: tuple[Value, ...] = ()


def with_attention(network: Network) -> Network:
    """Formulas must have been merged."""
    reads = network.reads()
    makers = {node.output: node for node in network.nodes if not node.output.base and reads[node.output] == 1}
    replacements: dict[Node, list[Node]] = {}
    for mixing in network.nodes:
        if not (isinstance(mixing, Product) and isinstance(softmax := makers.get(mixing.left), Softmax)):
            continue
        if not softmax.rows or softmax.rows.axes != (len(softmax.output.shape) - 1,):
            continue
        before = makers.get(softmax.inputs[0])
        formula = before if isinstance(before, Elementwise) and not before.rows else None
        term = formula.term if formula else Term.of(softmax.inputs[0])
        for scoring in map(makers.get, term.values):
            if not isinstance(scoring, Product) or scoring in replacements:
                continue
            if scoring.output.shape == softmax.output.shape and (scores := _as_scores(term, scoring.output)):
                members = [scoring, *([formula] if formula else []), softmax, mixing]
                query, scale = scoring.left, scores.scale
                if scaling := _as_scaling(makers.get(query), scale):
                    members.insert(0, makers[query])
                    query, scale = scaling
                replacements |= {member: [] for member in members}
                replacements[mixing] = _attention(members, query, scoring, scores._replace(scale=scale), mixing)
                break
    return replace(network, nodes=[each for node in network.nodes for each in replacements.get(node, [node])])


def _as_scaling(node: Node | None, scale: float) -> tuple[Value, float] | None:
    """If the node only scales a tensor: that tensor, and the scale with this one's."""
    if not isinstance(node, Elementwise) or node.rows or [value.shape for value in node.inputs] != [node.output.shape]:
        return None
    scores = _as_scores(node.term, node.inputs[0])
    if not scores or scores.masks or not LEAST_SCALE <= abs(scale * scores.scale) <= MOST_SCALE:
        return None
    return node.inputs[0], scale * scores.scale


def _as_scores(term: Term, product: Value) -> _Scores | None:
    if term.operand is product:
        return _Scores()
    if term.function not in ("add", "multiply", "divide"):
        return None
    inner, other = term.arguments
    if term.function != "divide" and product not in inner.values:
        inner, other = other, inner
    if product in other.values or not (scores := _as_scores(inner, product)):
        return None
    if term.function == "add":
        return scores._replace(masks=(*scores.masks, other.operand)) if isinstance(other.operand, Value) else None
    factor = other.operand.constant if isinstance(other.operand, Value) else other.operand
    if scores.masks or factor is None or np.size(factor) != 1 or not factor:
        return None
    factor = np.asarray(factor).item()
    scale = scores.scale * factor if term.function == "multiply" else scores.scale / factor
    return _Scores(scale) if LEAST_SCALE <= abs(scale) <= MOST_SCALE else None


def _attention(members: list[Node], query: Value, scoring: Product, scores: _Scores, mixing: Product) -> list[Node]:
    name, parts = scoring.name, tuple(part for member in members for part in member.parts)
    mask, nodes = scores.masks[0] if scores.masks else None, list[Node]()
    constants = [each.constant for each in scores.masks if each.constant is not None]
    if constants and len(constants) == len(scores.masks):
        with np.errstate(all="ignore"):
            mask = constant_mask(reduce(np.add, constants))
    elif len(scores.masks) > 1:
        mask = Value.dense(np.broadcast_shapes(*(each.shape for each in scores.masks)), mixing.output.dtype)
        nodes.append(Elementwise(name, ("add",), mask, reduce(Term.__add__, map(Term.of, scores.masks))))
    key, mask = scoring.right.transposed(), mask and mask.broadcast_to(scoring.output.shape)
    options = AttentionOptions(scores.scale)
    return [*nodes, Attention(name, parts, mixing.output, query, key, mixing.right, mask, options)]


def constant_mask(mask: np.ndarray) -> Value:
    """Stored with the queries as neighbours, which is how the kernel reads it. What is broadcast is stored once."""
    once = np.atleast_2d(mask[tuple(slice(None if step else 1) for step in mask.strides)])
    return Value.of(np.ascontiguousarray(once.swapaxes(-1, -2)).swapaxes(-1, -2))
