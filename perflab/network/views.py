"""Takes views and copies out of the way, so that a permutation or a reshape costs nothing.

Both rewrites make one tensor a view of another. They keep this true: with every root at its own steps, each view that a
node uses can be expressed. So there is always a layout to fall back on.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from perflab.network.nodes import Conv, Elementwise, Network, Node, Product, Rows, Softmax
from perflab.network.placement import Inexpressible, moved
from perflab.network.values import Term, Value


def reframed(network: Network) -> Network:
    """A formula that reads a permutation or a reshape of a node's output is worked out on that output as it is.

    The view then comes after the formula, which can merge with the node.
    """
    shared, nodes = network.shared(), list[Node]()
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in network.nodes:
        for value in node.inputs:
            readers[value.root].append(node)
    # The tensors that only formulas read, by when they are made.
    open_ends: dict[Value, int] = {}
    for place, given in enumerate(network.nodes):
        node = _with_plain_views(given)
        if isinstance(node, Elementwise) and _is_movable(node):
            wholes = [v for v in node.inputs if v.root in open_ends and v.shape == node.output.shape and v.is_whole]
            if wholes and (latest := max(wholes, key=lambda value: open_ends[value.root])).base:
                with suppress(Inexpressible):
                    node = _on_root_of(latest, node, may_rehome=node.output not in shared)
        is_open = node.output not in shared and all(map(_is_movable, readers[given.output]))
        if isinstance(node, Conv | Elementwise | Product) and not node.output.base and is_open:
            open_ends[node.output] = place
        nodes.append(node)
    return replace(network, nodes=nodes)


def _is_movable(node: Node) -> bool:
    return isinstance(node, Elementwise) and (node.rows is None or isinstance(node, Softmax))


def _plain(value: Value) -> Value:
    """One view in place of a chain of them, and none if they undo one another."""
    return value.at(value.placement()) if value.base else value


def _with_plain_views(node: Node) -> Node:
    if isinstance(node, Elementwise):
        return replace(
            node, term=node.term.replaced({value: Term.of(_plain(value).unspread()) for value in node.inputs})
        )
    if isinstance(node, Product):
        return replace(node, left=_plain(node.left), right=_plain(node.right))
    return replace(node, x=_plain(node.x)) if isinstance(node, Conv) else node


def _on_root_of(whole: Value, formula: Elementwise, may_rehome: bool) -> Elementwise:
    root, output, rows = whole.root, formula.output, formula.rows
    if rows:
        # A softmax must stay along one and the same axis.
        rows = Rows(root.shape, tuple(_same_axis(whole, axis) for axis in rows.axes))
    operands = {v: Term.of(v.broadcast_to(output.shape).like_root_of(whole).unspread()) for v in formula.inputs}
    target = output.like_root_of(whole)
    if may_rehome and not output.base:
        target = Value(root.shape, output.dtype, target.placement().steps)
        output.base = target.at(moved(whole.placement(), root.placement(), target.placement()))
    return replace(formula, output=target, term=formula.term.replaced(operands), rows=rows)


def _same_axis(whole: Value, axis: int) -> int:
    """The root's axis that this one of the view is."""
    root, wanted = whole.root, (whole.shape[axis], whole.placement().steps[axis])
    for own, length_and_step in enumerate(zip(root.shape, root.steps, strict=True)):
        if length_and_step == wanted:
            return own
    raise Inexpressible


def without_copies(network: Network) -> Network:
    """A tensor that is copied, as by `cat` or `reshape`, lives in the copy's place from the start. Failing that, the
    copy becomes a view of it."""
    fixed, nodes = network.fixed(), list[Node]()
    uses: dict[Value, list[Value]] = defaultdict(list)
    for node in network.nodes:
        for value in (*node.inputs, node.output):
            uses[value.root].append(value)

    def moves_in(guest: Value, host: Value) -> bool:
        """Makes the `guest` the same elements as the `host`, if the guest's views allow it."""
        root = guest.root
        if root in fixed or root.constant is not None or not guest.is_whole or host.root in network.written:
            return False
        try:
            root.base = host.like_root_of(guest)
            for value in uses[root]:
                value.placement()
        except Inexpressible:
            root.base = None
            return False
        uses[host.root] += uses[root]
        return True

    def vanishes(source: Value, target: Value) -> bool:
        if source.root is target.root:
            return source.placement().is_same_as(target.placement())
        if moves_in(source, target):
            return True
        return _is_as_good(source, target, source.root in fixed) and moves_in(target, source)

    for node in network.nodes:
        if not (isinstance(node, Elementwise) and node.copied and vanishes(node.copied, node.output)):
            nodes.append(node)
    return replace(network, nodes=nodes)


def _is_as_good(source: Value, copy: Value, is_fixed: bool) -> bool:
    """Whether kernels can read it as quickly as they would its copy."""
    lying = source.placement()
    if min((lying.steps[axis] for axis in lying.order), default=1) != 1:
        return False
    return not is_fixed or lying.order[-1:] == copy.placement().order[-1:]
