"""Second half of lowering: write out unrolled loops, and turn the vector loop into lanes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import cast

from perflab.core.errors import ScheduleError
from perflab.loops import nest as source
from perflab.loops.index import Index
from perflab.loops.program import (
    Access,
    Apply,
    Assign,
    Expression,
    For,
    IfPositive,
    Lanes,
    Masked,
    Prefetch,
    Program,
    Register,
    Select,
    Splat,
    Statement,
    Store,
    Visit,
)
from perflab.loops.schedule import Schedule, summed_lanes, tree_of
from perflab.loops.tree import Guard, Node, Range, Step

_COMBINED_BY = {"sum": "+", "compensated_sum": "compensated_sum", "max": "maximum", "min": "minimum"}
_CACHE_LINE_LANES = 16


def lower(*schedules: Schedule) -> Program:
    """Several schedules must have the same outermost loop. They then take turns within it, and within its tail."""
    lowerer, bodies = _Lowerer(), []
    for schedule in schedules:
        lowerer.nest, lowerer.summed_lanes = schedule.nest, summed_lanes(schedule)
        bodies.append(lowerer.block(tree_of(schedule), _Scope()))
    body = tuple(map(_in_turn, *bodies)) if bodies[1:] else bodies[0]
    return Program(tuple(schedule.nest for schedule in schedules), body)


def _in_turn(*alike: Statement) -> Statement:
    loops = cast(tuple[For | IfPositive, ...], alike)
    return replace(loops[0], body=tuple(statement for loop in loops for statement in loop.body))


@dataclass(frozen=True)
class _Scope:
    fixed: Mapping[str, Index] = field(default_factory=dict)
    vector_loop: str = ""
    lanes: Lanes = field(default_factory=Lanes)

    def across_lanes(self, index: Index) -> tuple[Index, Index]:
        """An index in the first lane, and its step from lane to lane."""
        first, second = (index.substitute({**self.fixed, self.vector_loop: Index.of(n)}) for n in (0, 1))
        return first, second - first


@dataclass
class _Block:
    """Statements that always run together, so that each load is made once."""

    statements: list[Statement] = field(default_factory=list)
    loaded: dict[Access, Register] = field(default_factory=dict)


class _Lowerer:
    nest: source.Nest
    summed_lanes: int

    def __init__(self) -> None:
        self.sums: dict[tuple[object, ...], Register] = {}
        self.load_numbers = count()

    def block(self, nodes: Sequence[Node], scope: _Scope) -> tuple[Statement, ...]:
        block = _Block()
        self.emit(nodes, scope, block)
        return tuple(block.statements)

    def emit(self, nodes: Sequence[Node], scope: _Scope, block: _Block) -> None:
        for node in nodes:
            if isinstance(node, Range):
                self.loop(node, scope, block)
            elif isinstance(node, Guard):
                self.guard(node, scope, block)
            else:
                self.step(node, scope, block)

    def loop(self, node: Range, scope: _Scope, block: _Block) -> None:
        extent = node.extent.constant or 0
        if node.mark == "vector":
            self.emit(node.body, replace(scope, vector_loop=node.name, lanes=Lanes(extent)), block)
        elif node.mark == "unrolled" or (node.mark == "serial" and extent == 1):
            for value in range(extent):
                self.emit(node.body, replace(scope, fixed={**scope.fixed, node.name: Index.of(value)}), block)
        elif body := self.block(node.body, scope):
            block.statements.append(For(node.name, node.extent, node.mark == "parallel", body))

    def guard(self, node: Guard, scope: _Scope, block: _Block) -> None:
        room, step = scope.across_lanes(node.limit - node.position)
        if room.bounds()[1] <= 0:
            return
        if step.constant:
            active = room.ceil_divide(-step.constant)
            if active.bounds()[0] < scope.lanes.width:
                scope = replace(scope, lanes=Lanes(scope.lanes.width, (*scope.lanes.limits, active)))
        if step.constant or room.bounds()[0] > 0:
            self.emit(node.body, scope, block)
        elif body := self.block(node.body, scope):
            block.statements.append(IfPositive(room, body))

    def step(self, step: Step, scope: _Scope, block: _Block) -> None:
        if step.register is None and self.nest.reads_output:
            raise ScheduleError("a nest that reads its output must keep its sums in registers")
        output = _access(source.at_point(self.nest.output, step.point), scope)
        total = output if step.register is None else self.sum_register(step.register, scope)

        finished = self.finished(total) if step.action == "write" and self.nest.summed_axes else total

        def lowered(value: source.Value) -> Expression:
            return self.expression(source.at_point(value, step.point), finished, scope, block)

        is_innermost = step.action == ("add" if self.nest.summed_axes else "write")
        if is_innermost:
            for name, definition in self.nest.definitions:
                block.statements.append(Assign(Register(name.name), lowered(definition)))
            for element, further in self.nest.further_outputs:
                block.statements.append(Store(_access(source.at_point(element, step.point), scope), lowered(further)))
            for element in self.nest.prefetches:
                first = _access(source.at_point(element, step.point), scope)
                for lane in range(0, scope.lanes.width if first.step.constant == 1 else 1, _CACHE_LINE_LANES):
                    hint = Prefetch(replace(first, offset=first.offset + lane))
                    block.statements += [hint] * (hint not in block.statements)

        value: Expression
        term, reduction = self.nest.value, self.nest.reduction
        neutral = Splat(self.nest.neutral, self.summed_lanes or scope.lanes.width, output.buffer)
        if step.action == "clear":
            value = Apply("compensated", (neutral,)) if reduction == "compensated_sum" else neutral
        elif step.action == "write":
            value = lowered(self.nest.result)
        elif self.summed_lanes and scope.lanes.limits:
            value = Apply(_COMBINED_BY[reduction], (total, Masked(lowered(term), neutral, scope.lanes)))
        elif reduction == "sum" and isinstance(term, source.Operation) and term.symbol == "*":
            value = Apply("fma", (*map(lowered, term.operands), total))
        else:
            value = Apply(_COMBINED_BY[reduction], (total, lowered(term)))

        if is_innermost:
            point = {name: scope.across_lanes(index) for name, index in step.point.items()}
            block.statements.append(Visit(point, scope.lanes))
        if isinstance(total, Register) and step.action != "write":
            block.statements.append(Assign(total, value))
        elif value != output:
            block.statements.append(Store(output, value))

    def finished(self, total: Expression) -> Expression:
        if self.summed_lanes:
            return Apply(f"{self.nest.reduction}_of_lanes", (total,))
        return Apply("rounded", (total,)) if self.nest.reduction == "compensated_sum" else total

    def sum_register(self, identity: tuple[Index, ...], scope: _Scope) -> Register:
        width = self.summed_lanes or scope.lanes.width
        key = (self.nest.output.buffer.name, width, *(scope.across_lanes(index)[0] for index in identity))
        return self.sums.setdefault(key, Register(f"_sum{len(self.sums)}"))

    def expression(self, value: source.Value, total: Expression, scope: _Scope, block: _Block) -> Expression:
        def lowered(operand: source.Value) -> Expression:
            return self.expression(operand, total, scope, block)

        match value:
            case source.Number(number):
                return Splat(number, scope.lanes.width, self.nest.output.buffer.name)
            case source.Operation(symbol, operands):
                return Apply(symbol, tuple(map(lowered, operands)))
            case source.Choice(flag, chosen, otherwise):
                return Select(flag, lowered(chosen), lowered(otherwise))
            case source.Defined(name):
                return Register(name)
            case source.Total():
                return total
        access = _access(value, scope)
        if access not in block.loaded:
            block.loaded[access] = Register(f"_{access.buffer}_{next(self.load_numbers)}")
            block.statements.append(Assign(block.loaded[access], access))
        return block.loaded[access]


def _access(element: source.Value, scope: _Scope) -> Access:
    assert isinstance(element, source.Element)
    offset, step = scope.across_lanes(element.offset)
    lanes = scope.lanes
    if not scope.vector_loop:
        step = Index.of(1)
    elif step.constant == 0 and not any(index.mentions(scope.vector_loop) for index in element.indices):
        # The same element in every lane is in bounds whatever the mask says.
        lanes = Lanes(lanes.width)
    for margin in element.margins:
        room, change = scope.across_lanes(margin)
        assert change.constant == 0, "a margin is the same in every lane"
        if room.bounds()[0] <= 0:
            lanes = Lanes(lanes.width, (*lanes.limits, room * lanes.width))
    return Access(element.buffer.name, offset, step, lanes)
