"""Merges nodes, so that fewer tensors pass through memory."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from perflab.network.attention import with_attention
from perflab.network.nodes import Conv, Elementwise, Foreign, Network, Node
from perflab.network.pointwise import ahead_of_resizes, composed
from perflab.network.pooling import averaged_first, with_pools
from perflab.network.resizing import with_labels
from perflab.network.values import Term, Value
from perflab.network.views import reframed, without_copies

# Compile time grows with a formula's length.
MAX_TERMS = 100
# A shift that is this many times the size of what is left after later ones was put there to round the sums.
MAX_CANCELLATION = 1024
_ARITHMETIC = "operand", "add", "subtract", "multiply", "divide"


def pruned(network: Network) -> Network:
    """Less the nodes that nothing depends on."""
    needed, kept = {value.root for value in network.outputs}, []
    for node in reversed(network.nodes):
        if node.output.root in needed or (isinstance(node, Foreign) and node.effects):
            needed.update(value.root for value in node.inputs)
            kept.append(node)
    return replace(network, nodes=kept[::-1])


def folded(network: Network) -> Network:
    """Norms go into weights before a residual add can gather two of them into one formula. Formulas then merge, so
    that a conv whose sums are used twice, as in `x * sigmoid(x)`, has one reader to take as its epilogue.

    Scales and shifts that follow one another merge before all that, so that each run of them is judged whole.
    Formulas with reductions merge last, and take what the epilogues have left. The result takes over the values, so a
    network is folded once.
    """
    network = pruned(ahead_of_resizes(_with_scales_folded(with_labels(with_pools(pruned(network))))))
    network = averaged_first(composed(_with_scales_folded(reframed(network))))
    network = _merged(with_attention(_merged(network, Elementwise)), Conv)
    return without_copies(_merged(network, Elementwise, only=lambda node: True))


def _with_scales_folded(network: Network) -> Network:
    """The copies of a `cat` stay apart for now, so that its parts can still be told."""
    network = _merged(network, Elementwise, only=_scales_or_shifts)
    return _merged(network, Conv, epilogues=False, only=lambda node: _has_no_rows(node) and not node.output.base)


def _has_no_rows(node: Node) -> bool:
    return not (isinstance(node, Elementwise) and node.rows)


def _scales_or_shifts(node: Node) -> bool:
    if not isinstance(node, Elementwise) or sum(value.root.constant is None for value in node.inputs) != 1:
        return False
    return all(part.function in _ARITHMETIC for part in node.term.parts())


def _merged(
    network: Network, kind: type[Node], epilogues: bool = True, only: Callable[[Node], bool] = _has_no_rows
) -> Network:
    """Each formula takes in the nodes of this kind that only it reads, and runs where the formula did.

    Both must pass `only`.
    """
    nodes = dict(enumerate(network.nodes))
    makers = {node.output: place for place, node in nodes.items() if not node.output.base}
    readers: dict[Value, set[int]] = defaultdict(set, {value.root: {-1} for value in network.outputs})
    for place, node in nodes.items():
        for value in node.inputs:
            # No place is -1, so what is read through a view is never merged.
            readers[value.root].add(-1 if value.base else place)

    def sources(place: int) -> list[int]:
        node = nodes[place]
        found = (makers[value] for value in node.inputs if value in makers and readers[value] == {place})
        return [
            at for at in found if isinstance(nodes[at], kind) and only(nodes[at]) and _share_a_loop(nodes[at], node)
        ]

    for place in range(len(nodes)):
        while isinstance(node := nodes[place], Elementwise) and only(node) and (found := sources(place)):
            source = nodes[max(found)]
            if isinstance(source, Conv) and not source.epilogue:
                if (conv := _with_formula(source, node)).epilogue and not epilogues:
                    break
                nodes[place] = conv
            elif isinstance(source, Elementwise) and len([*source.term.parts(), *node.term.parts()]) <= MAX_TERMS:
                term = node.term.replaced({source.output: source.term})
                nodes[place] = Elementwise(
                    source.name, _parts(source, node), node.output, term, node.rows or source.rows
                )
            else:
                break
            del nodes[max(found)]
            for value in source.inputs:
                readers[value.root] = readers[value.root] - {max(found)} | {place}
    return replace(network, nodes=list(nodes.values()))


def _share_a_loop(source: Node, formula: Node) -> bool:
    """A loop has one shape, and all its reductions are over the same axes."""
    rows, own_rows = (node.rows if isinstance(node, Elementwise) else None for node in (source, formula))
    if rows:
        return rows == own_rows if own_rows else formula.output.shape in (rows.shape, source.output.shape)
    return source.output.shape == (own_rows.shape if own_rows else formula.output.shape)


def _parts(source: Node, formula: Elementwise) -> tuple[str, ...]:
    """A copy that is merged is gone."""
    return source.parts if formula.copied else source.parts + formula.parts


def _with_formula(conv: Conv, formula: Elementwise) -> Conv:
    """What the formula does first to the sums goes into the weights, as long as that is affine in each channel."""
    term, sums = formula.term, conv.output
    steps = [(np.ones(len(conv.bias)), conv.bias.astype(np.float64))]
    while True:
        uses = [p for p in term.parts() if p.operand is None and any(a.operand is sums for a in p.arguments)]
        affine = _affine(uses[0], conv) if len(uses) == 1 else None
        if affine is None:
            break
        (scale, shift), (factor, addend) = steps[-1], affine
        with np.errstate(over="ignore", invalid="ignore"):
            steps.append((scale * factor, shift * factor + addend))
        term = term.replaced({uses[0]: Term.of(sums)})
    scale, shift = steps[-1]
    if len(steps) > 1 and not _only_rounds(conv.weight, steps):
        term, (scale, shift) = formula.term, steps[0]
    weight, dtype = conv.weight, conv.weight.dtype
    if (scale != 1).any():
        weight = weight * scale.astype(dtype).reshape(-1, *[1] * (weight.ndim - 1))
    epilogue, parts = None if term.operand is sums else term, _parts(conv, formula)
    return replace(
        conv, parts=parts, output=formula.output, weight=weight, bias=shift.astype(dtype), epilogue=epilogue, sums=sums
    )


def _only_rounds(weight: np.ndarray, steps: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether weights and a bias that take in these steps give what the steps give, but for rounding.

    Each step has the scale and the shift of each channel so far.
    """
    limits, (scales, shifts) = np.finfo(weight.dtype), np.abs(np.array(steps)).transpose(1, 0, 2)
    largest = np.abs(weight).reshape(len(weight), -1).max(axis=1).astype(np.float64)
    with np.errstate(all="ignore"):
        sizes = largest * scales
        # A scale keeps to about half of the type's range, and leaves the other half to the weights and the input.
        overflows = (scales > np.sqrt(limits.max)) | ~(sizes + shifts <= limits.max)
        underflows = (scales > 0) & (scales < np.sqrt(limits.tiny) * limits.eps)
        cancels = shifts * (scales[-1] / scales) > MAX_CANCELLATION * (shifts[-1] + sizes[-1] * weight[0].size)
    return not (overflows | underflows | cancels).any()


def _affine(term: Term, conv: Conv) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the addend, if `term` scales or shifts each channel of the conv's output by a finite constant."""
    if term.function not in _ARITHMETIC:
        return None
    first, other = (argument.operand for argument in term.arguments)
    if first is not conv.output:
        other = first if term.function in ("add", "multiply") else None
    constant = other.constant if isinstance(other, Value) else other
    if constant is None:
        return None
    spread = conv.lift(np.broadcast_to(constant, conv.output.shape))
    if any(spread.shape[axis] > 1 and spread.strides[axis] for axis in (0, *range(2, spread.ndim))):
        return None
    each = spread[0].reshape(spread.shape[1], -1)[:, 0].astype(np.float64)
    with np.errstate(divide="ignore"):
        factor = {"multiply": each, "divide": 1 / each}.get(term.function, np.ones_like(each))
    addend = {"add": each, "subtract": -each}.get(term.function, np.zeros_like(each))
    # An infinite factor would turn a sum of finite products into NaN.
    return (factor, addend) if np.isfinite(factor).all() and np.isfinite(addend).all() else None
