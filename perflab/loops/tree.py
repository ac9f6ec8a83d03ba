"""First half of lowering: substitute the splits, and grow a tree of loops from the flat order.

A tail split forks the tree into a main range and a remainder, above the first loop that came from it.
A mask split puts its guard below the last loop that came from it. Both places are found from the final
order, so no reorder can leave a statement outside its range or its guard.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from perflab.loops.index import Index, Variable
from perflab.loops.order import Loop, LoopOrder, Mark, Split


@dataclass(frozen=True)
class Range:
    name: str
    extent: Index
    mark: Mark
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Guard:
    """Runs its body where `position < limit`."""

    position: Index
    limit: Index
    body: tuple[Node, ...]


@dataclass(frozen=True)
class Step:
    """Clear a point's sum, add to it, or write its result.

    `register` tells apart the sums of one register tile. It is None when sums are kept in the output.
    """

    action: Literal["clear", "add", "write"]
    point: Mapping[str, Index]
    register: tuple[Index, ...] | None


Node = Range | Guard | Step


@dataclass(frozen=True)
class _Branch:
    """What is settled on one path from the root."""

    extents: Mapping[str, Index]
    starts: Mapping[str, Index] = field(default_factory=dict)
    unguarded: tuple[Split, ...] = ()
    open_loops: frozenset[str] = frozenset()
    remainders: tuple[Index, ...] = ()


def grow_tree(order: LoopOrder) -> tuple[Node, ...]:
    return _Grower(order).grow()


class _Grower:
    def __init__(self, order: LoopOrder) -> None:
        self.order = order
        self.split_of = {split.parent: split for split in order.splits}
        first_sum = next((i for i, loop in enumerate(order.loops) if loop.summed), len(order.loops))
        self.outside, self.inside = order.loops[:first_sum], order.loops[first_sum:]
        self.tile = [loop for loop in self.inside if not loop.summed]
        self.in_registers = all(loop.mark in ("unrolled", "vector") for loop in self.tile)

    def grow(self) -> tuple[Node, ...]:
        root = _Branch({variable.name: variable.extent for variable in self.order.nest.axes})
        return self.nest(self.outside, root, self.compute)

    def compute(self, branch: _Branch) -> tuple[Node, ...]:
        write = self.nest(self.tile, branch, partial(self.step, "write"))
        if not self.inside:
            return write
        clear = self.nest(self.tile, branch, partial(self.step, "clear"))
        return clear + self.nest(self.inside, branch, partial(self.step, "add")) + write

    def nest(
        self, loops: Sequence[Loop], branch: _Branch, innermost: Callable[[_Branch], tuple[Node, ...]]
    ) -> tuple[Node, ...]:
        if not loops:
            return innermost(branch)
        loop, nodes = loops[0], []
        for fork in self.forks(self.order.ancestry(loop.name), branch):
            opened = fork.open_loops | {loop.name}
            due = [split for split in fork.unguarded if self.leaves(split.parent) <= opened]
            later = tuple(split for split in fork.unguarded if split not in due)
            body = self.nest(loops[1:], replace(fork, open_loops=opened, unguarded=later), innermost)
            for split in due:
                position, limit = self.position(split.parent, fork), fork.extents[split.parent]
                if (limit - position).bounds()[0] <= 0:
                    body = (Guard(position, limit, body),)
            node: Node = Range(loop.name, fork.extents[loop.name], loop.mark, body)
            for remainder in fork.remainders[len(branch.remainders) :]:
                node = Guard(Index(), remainder, (node,))
            nodes.append(node)
        return tuple(nodes)

    def forks(self, splits: Sequence[Split], branch: _Branch) -> Iterator[_Branch]:
        if not splits:
            yield branch
        elif splits[0].parent in branch.starts:
            yield from self.forks(splits[1:], branch)
        else:
            for piece in _pieces(splits[0], branch):
                yield from self.forks(splits[1:], piece)

    def leaves(self, name: str) -> frozenset[str]:
        split = self.split_of.get(name)
        return self.leaves(split.outer) | self.leaves(split.inner) if split else frozenset([name])

    def position(self, name: str, branch: _Branch) -> Index:
        split = self.split_of.get(name)
        if split is None:
            return Index.of(Variable(name, branch.extents[name]))
        outer, inner = self.position(split.outer, branch), self.position(split.inner, branch)
        return branch.starts[name] + outer * split.factor + inner

    def step(self, action: Literal["clear", "add", "write"], branch: _Branch) -> tuple[Node, ...]:
        nest = self.order.nest
        axes = nest.axes if action == "add" else nest.output_axes
        point = {variable.name: self.position(variable.name, branch) for variable in axes}
        if not self.in_registers:
            return (Step(action, point, None),)
        counters = [self.position(loop.name, branch) for loop in self.tile]
        starts = [branch.starts[split.parent] for loop in self.tile for split in self.order.ancestry(loop.name)]
        return (Step(action, point, (*counters, *starts)),)


def _pieces(split: Split, branch: _Branch) -> Iterator[_Branch]:
    """The one or two rectangles of (outer, inner) that cover the split loop."""

    def piece(start: Index, outer: Index, inner: int, guarded: bool) -> _Branch:
        return replace(
            branch,
            extents={**branch.extents, split.outer: outer, split.inner: Index.of(inner)},
            starts={**branch.starts, split.parent: start},
            unguarded=branch.unguarded + (split,) * guarded,
        )

    extent = branch.extents[split.parent]
    if split.uneven == "mask":
        outer = extent.ceil_divide(split.factor)
        yield piece(Index(), outer, split.factor, guarded=outer * split.factor != extent)
        return
    whole = extent.floor_divide(split.factor)
    covered = whole * split.factor
    remainder = (extent - covered).constant
    if whole.constant != 0:
        yield piece(Index(), whole, split.factor, guarded=False)
    if remainder is None:
        # A remainder known only at run time keeps the full width under a guard, and is skipped when empty.
        last = piece(covered, Index.of(1), split.factor, guarded=True)
        yield replace(last, remainders=(*branch.remainders, extent - covered))
    elif remainder:
        yield piece(covered, Index.of(1), remainder, guarded=False)
