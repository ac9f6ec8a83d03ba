"""A function's typed IR, with its loops and the definitions of its variables, ready to be read and rewritten."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import analysis, ir, ir_utils, typed_passes, untyped_passes
from scipy.cluster.hierarchy import DisjointSet

from perflab.diagnosis.causes import Advice, Place

RANGES = range, numba.prange
CONSTANTS = ir.Const, ir.Global, ir.FreeVar


class Fallback(ir.Loc):
    """Marks the copy of a loop that runs as it was written, when a remedy's check fails."""


@dataclass(eq=False)
class Loop:
    """A `for` has the `step` to its next item. One over a range has the `call` that makes that, and a `variable`."""

    place: Place
    header: int
    labels: set[int]
    entries: set[int]
    exits: set[int]
    is_fallback: bool
    parent: Loop | None = None
    children: list[Loop] = field(default_factory=list)
    step: ir.Assign | None = None
    call: ir.Assign | None = None
    variable: ir.Var | None = None
    is_prange: bool = False


class Access(NamedTuple):
    """A statement that reads, writes or takes a view of an array. `indices` has one for each axis, where known."""

    statement: ir.Stmt
    array: ir.Var
    subscript: ir.Var | None
    indices: Sequence[ir.Var]
    is_element: bool

    @property
    def is_store(self) -> bool:
        return not isinstance(self.statement, ir.Assign)


class Suspect(NamedTuple):
    """A statement that may cause slowness. One that is not `is_likely` is blamed only if no other is.

    The cost is in the statement itself, unless a `loop` is given.
    """

    statement: ir.Stmt
    advice: Advice
    is_likely: bool = True
    loop: Loop | None = None


def place_of(statement: ir.Stmt) -> Place:
    return Place(statement.loc.filename, statement.loc.line)


def expression(statement: ir.Stmt | None, *kinds: str) -> ir.Expr | None:
    """What the statement assigns, if that is an expression of one of these kinds."""
    is_wanted = (
        isinstance(statement, ir.Assign) and isinstance(statement.value, ir.Expr) and statement.value.op in kinds
    )
    return statement.value if statement and is_wanted else None


def operator_of(statement: ir.Stmt | None) -> Callable[..., Any] | None:
    """That of `a += b` is that of `a + b`."""
    if value := expression(statement, "inplace_binop"):
        return value.immutable_fn
    return value.fn if (value := expression(statement, "binop", "unary")) else None


def operands(statement: ir.Stmt) -> list[ir.Var]:
    if not isinstance(statement, ir.Assign):
        return statement.list_vars()
    if isinstance(statement.value, ir.Var):
        return [statement.value]
    return statement.value.list_vars() if isinstance(statement.value, ir.Expr) else []


def replace_operands(statement: ir.Stmt, replacements: Mapping[str, ir.Var]) -> None:
    target = statement.target if isinstance(statement, ir.Assign) else None
    ir_utils.visit_vars_stmt(statement, lambda var, _: replacements.get(var.name, var), None)
    if target:
        statement.target = target


class Code:
    """New statements, each of which assigns a new variable."""

    def __init__(self, scope: ir.Scope, loc: ir.Loc) -> None:
        self.scope, self.loc = scope, loc
        self.statements: list[ir.Stmt] = []

    def assign(self, value: ir.Inst | ir.Var) -> ir.Var:
        target = self.scope.redefine("$perflab", self.loc)
        self.statements.append(ir.Assign(value, target, self.loc))
        return target

    def variable(self, value: object) -> ir.Var:
        if isinstance(value, ir.Var):
            return value
        if isinstance(value, int):
            return self.assign(ir.Const(value, self.loc, use_literal_type=False))
        return self.assign(ir.Global(getattr(value, "__name__", "perflab"), value, self.loc))

    def call(self, function: object, *arguments: object) -> ir.Var:
        return self.assign(ir.Expr.call(self.variable(function), list(map(self.variable, arguments)), (), self.loc))

    def binop(self, function: Callable[..., Any], left: object, right: object) -> ir.Var:
        return self.assign(ir.Expr.binop(function, self.variable(left), self.variable(right), self.loc))

    def ends(self, arguments: Sequence[ir.Var]) -> tuple[ir.Var, ir.Var]:
        """Of a range with these arguments: its first value, and its last or one between that and its stop."""
        numbers = [self.call(np.int64, argument) for argument in arguments]
        start, stop = (self.variable(0), numbers[0]) if len(numbers) == 1 else numbers[:2]
        return start, self.binop(operator.sub, stop, self.call(np.sign, numbers[2]) if numbers[2:] else 1)

    def attribute(self, owner: ir.Var, name: str) -> ir.Var:
        return self.assign(ir.Expr.getattr(owner, name, self.loc))

    def stride(self, array: ir.Var, axis: int) -> ir.Var:
        return self.assign(
            ir.Expr.static_getitem(self.attribute(array, "strides"), axis, self.variable(axis), self.loc)
        )


class Program:
    """Numba's IR gives each assignment a variable of its own, and joins them by phi nodes. Here the phi nodes are taken
    out, and the variables that they join have one `name`. So a loop can be copied as it stands. `close` puts them back.
    """

    def __init__(self, state: Any) -> None:
        self.state, self.flags, self.blocks = state, state.flags, state.func_ir.blocks
        self.scope = self.blocks[min(self.blocks)].scope
        context = state.typingctx, state.targetctx
        typed = typed_passes.type_inference_stage(*context, state.func_ir, state.args, state.return_type, state.locals)
        self._types = typed.typemap
        self._joined = self._take_out_phis()
        self.definitions: dict[str, list[ir.Assign]] = defaultdict(list)
        self.uses: dict[str, list[ir.Stmt]] = defaultdict(list)
        self.labels = {statement: label for label, block in self.blocks.items() for statement in block.body}
        for statement in self.labels:
            if isinstance(statement, ir.Assign):
                self.definitions[self.name(statement.target)].append(statement)
            for var in operands(statement):
                self.uses[self.name(var)].append(statement)
        self.graph = analysis.compute_cfg_from_blocks(self.blocks)
        self._all_loops = self._find_loops()
        self.loops = [loop for loop in self._all_loops if not loop.is_fallback]
        self.innermost = [loop for loop in self.loops if not loop.children]

    def close(self) -> None:
        for block in self.blocks.values():
            for statement in block.body:
                ir_utils.visit_vars_stmt(statement, lambda var, _: ir.Var(var.scope, self.name(var), var.loc), None)
        untyped_passes.ReconstructSSA().run_pass(self.state)

    def name(self, var: ir.Var) -> str:
        return self._joined.get(var.name, var.name)

    def type_of(self, var: ir.Var) -> types.Type:
        return types.unliteral(self._types[var.name])

    def is_a(self, var: ir.Var, *kinds: type) -> bool:
        return isinstance(self.type_of(var), kinds)

    def itemsize(self, array: ir.Var) -> int:
        return self.state.targetctx.get_abi_sizeof(self.state.targetctx.get_data_type(self.type_of(array).dtype))

    def definition(self, var: ir.Var) -> ir.Assign | None:
        """None for a variable that may have come from several."""
        found = self.definitions[self.name(var)]
        return found[0] if len(found) == 1 and var.name not in self._joined else None

    def origin(self, var: ir.Var) -> ir.Var:
        """The first variable in a chain of copies, each of which is assigned once and keeps its type."""
        copied = getattr(self.definition(var), "value", None)
        is_copy = isinstance(copied, ir.Var) and self.definition(copied) and self.type_of(copied) == self.type_of(var)
        return self.origin(copied) if is_copy else var

    def is_same(self, first: ir.Var, second: ir.Var | None) -> bool:
        return second is not None and self.name(self.origin(first)) == self.name(self.origin(second))

    def constant(self, var: ir.Var) -> Any:
        """The value of a literal, a global or a module's attribute, and otherwise None."""
        definition = self.definition(self.origin(var))
        if definition and isinstance(definition.value, CONSTANTS):
            return definition.value.value
        if (value := expression(definition, "getattr")) and isinstance(owner := self.constant(value.value), ModuleType):
            return getattr(owner, value.attr, None)
        return None

    def callee(self, statement: ir.Stmt | None) -> Any:
        return self.constant(call.func) if (call := expression(statement, "call")) else None

    def spelling(self, var: ir.Var) -> str:
        """What the user calls it, or "..." if it has no name."""
        definition = self.definition(var)
        if not var.is_temp:
            return var.name.partition(".")[0]
        if definition and isinstance(definition.value, ir.Global | ir.FreeVar):
            return definition.value.name
        if value := expression(definition, "getattr"):
            return f"{self.spelling(value.value)}.{value.attr}"
        return self.spelling(definition.value) if definition and isinstance(definition.value, ir.Var) else "..."

    def statements(self, loop: Loop | None = None) -> list[ir.Stmt]:
        """Those of a loop, or of the whole function but for its fallbacks."""
        if loop:
            return [statement for statement, label in self.labels.items() if label in loop.labels]
        return [each for each in self.labels if not ((own := self.loop_of(each)) and own.is_fallback)]

    def loop_of(self, statement: ir.Stmt) -> Loop | None:
        """The innermost one."""
        return next((loop for loop in reversed(self._all_loops) if self.labels[statement] in loop.labels), None)

    def loops_of(self, statements: Iterable[ir.Stmt]) -> list[Loop]:
        return list(dict.fromkeys(filter(None, map(self.loop_of, statements))))

    def is_assigned_in(self, loop: Loop, var: ir.Var) -> bool:
        return any(self.labels[each] in loop.labels for each in self.definitions[self.name(var)])

    def carried(self, loop: Loop) -> list[ir.Var]:
        """The variables that take a value from one iteration to the next, or out of the loop."""
        live = self._live[loop.header].union(*(self._live[label] for label in loop.exits))
        assigned = {
            self.name(each.target): each.target for each in self.statements(loop) if isinstance(each, ir.Assign)
        }
        return [var for name, var in assigned.items() if name in live]

    def access(self, statement: ir.Stmt) -> Access | None:
        if value := expression(statement, "getitem", "static_getitem"):
            array, index = value.value, value.index if value.op == "getitem" else value.index_var
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem):
            array, index = statement.target, getattr(statement, "index_var", statement.index)
        else:
            return None
        if not self.is_a(array, types.Array):
            return None
        if index is None:
            return Access(statement, array, None, (), False)
        kind, built = self.type_of(index), expression(self.definition(index), "build_tuple")
        kinds = list(kind) if isinstance(kind, types.BaseTuple) else [kind]
        is_element = len(kinds) == self.type_of(array).ndim and all(isinstance(each, types.Integer) for each in kinds)
        if not isinstance(kind, types.BaseTuple):
            return Access(statement, array, index, [index], is_element)
        return Access(statement, array, index, list(built.items) if built and index.is_temp else (), is_element)

    def elements(self, loop: Loop) -> list[Access]:
        return [access for access in map(self.access, self.statements(loop)) if access and access.is_element]

    def iterated(self, var: ir.Var) -> list[ir.Var]:
        """The arrays of one axis whose elements this iterator gives, alone or through `enumerate` and `zip`."""
        if self.is_a(var, types.Array):
            return [var] if self.type_of(var).ndim == 1 else []
        source = self.definition(self.origin(var))
        if source and (expression(source, "getiter") or any(self.callee(source) is each for each in (enumerate, zip))):
            return [array for each in operands(source) for array in self.iterated(each)]
        return []

    def code_at(self, statement: ir.Stmt) -> Code:
        return Code(self.scope, statement.loc)

    def code_before(self, loop: Loop) -> Code:
        return self.code_at(loop.call or self.blocks[loop.header].terminator)

    def insert(self, code: Code, statement: ir.Stmt, *, after: bool = False) -> None:
        body = self.blocks[self.labels[statement]].body
        at = next(at for at, each in enumerate(body) if each is statement) + after
        body[at:at] = code.statements

    def set_callee(self, statement: ir.Assign, callee: object) -> None:
        code = self.code_at(statement)
        statement.value.func = code.variable(callee)
        self.insert(code, statement)

    def add_block(self, body: Iterable[ir.Stmt], loc: ir.Loc) -> int:
        label = max(self.blocks) + 1
        self.blocks[label] = ir.Block(self.scope, loc)
        self.blocks[label].body = list(body)
        self.labels |= dict.fromkeys(self.blocks[label].body, label)
        return label

    def redirect(self, label: int, targets: dict[int, int]) -> None:
        jump = self.blocks[label].terminator
        for attribute in ("target", "truebr", "falsebr"):
            if (target := getattr(jump, attribute, None)) in targets:
                setattr(jump, attribute, targets[target])

    def guard(self, loop: Loop, code: Code, conditions: Sequence[ir.Var]) -> int:
        """The loop now runs only if the `conditions` that `code` computes all hold. Otherwise a copy of it does.

        The caller goes on to rewrite the loop. Returns the label of a block that leads only to it.
        """
        start, loc = [], code.loc
        if loop.call:
            body = self.blocks[self.labels[loop.call]].body
            at = next(at for at, each in enumerate(body) if each is loop.call)
            start, body[at:-1] = body[at:-1], []
        entry = self.add_block([*start, ir.Jump(loop.header, loc)], loc)
        copies = {}
        for label in (entry, *sorted(loop.labels)):
            statements = [copy.deepcopy(each) for each in self.blocks[label].body]
            statements[-1].loc = Fallback(*place_of(statements[-1]))
            copies[label] = self.add_block(statements, self.blocks[label].loc)
        for label in copies.values():
            self.redirect(label, copies)

        holds = code.assign(ir.Const(True, loc, use_literal_type=False))
        for condition in conditions:
            holds = code.binop(operator.and_, holds, condition)
        check = self.add_block([*code.statements, ir.Branch(holds, entry, copies[entry], loc)], loc)
        for label in list(self.blocks):
            if label != entry and label not in loop.labels:
                self.redirect(label, {loop.header: check})
        return entry

    def _take_out_phis(self) -> dict[str, str]:
        """Gives the common name of each variable that one joined."""
        joined = DisjointSet()
        for block in self.blocks.values():
            for phi in [each for each in block.body if expression(each, "phi")]:
                joined.add(phi.target.name)
                for var in operands(phi):
                    joined.add(var.name)
                    joined.merge(phi.target.name, var.name)
            block.body = [each for each in block.body if not expression(each, "phi")]
        return {name: joined[name] for name in joined}

    @cached_property
    def _live(self) -> dict[int, set[str]]:
        used: dict[int, set[str]] = {label: set() for label in self.graph.nodes()}
        assigned: dict[int, set[str]] = {label: set() for label in used}
        for label in used:
            for statement in self.blocks[label].body:
                used[label] |= set(map(self.name, operands(statement))) - assigned[label]
                if isinstance(statement, ir.Assign):
                    assigned[label].add(self.name(statement.target))
        return analysis.compute_live_map(self.graph, {label: self.blocks[label] for label in used}, used, assigned)

    def _find_loops(self) -> list[Loop]:
        """Each comes before those within it."""
        loops: list[Loop] = []
        for found in sorted(self.graph.loops().values(), key=lambda each: (-len(each.body), each.header)):
            header = self.blocks[found.header]
            step = next((each for each in header.body if expression(each, "iternext")), None)
            # A `while` has its test at the bottom.
            ends = (place_of(self.blocks[label].terminator) for label in found.body)
            place = place_of(step) if step else min(end for end in ends if end.file == header.terminator.loc.filename)
            is_fallback = isinstance(header.terminator.loc, Fallback)
            loop = Loop(place, found.header, set(found.body), set(found.entries), set(found.exits), is_fallback)
            loop.parent = next((outer for outer in reversed(loops) if loop.header in outer.labels), None)
            if loop.parent:
                loop.parent.children.append(loop)
            if step:
                loop.step = step
                self._find_range(loop, step)
            loops.append(loop)
        return loops

    def _find_range(self, loop: Loop, step: ir.Assign) -> None:
        """The range must be made just before the loop, and serve nothing else."""
        chain = list(self._leading_to(step.value.value))
        entry = self.blocks[min(loop.entries)].body[:-1]
        is_in_place = len(loop.entries) == 1 and chain and list(map(id, entry[-len(chain) :])) == list(map(id, chain))
        if not is_in_place or not any(self.callee(chain[0]) is each for each in RANGES):
            return
        first = [each.target for each in self.blocks[loop.header].body if expression(each, "pair_first")]
        if first and not chain[0].value.vararg and all(len(self.uses[self.name(each.target)]) == 1 for each in chain):
            loop.call, loop.variable, loop.is_prange = chain[0], first[0], self.callee(chain[0]) is numba.prange

    def _leading_to(self, iterator: ir.Var) -> Iterator[ir.Assign]:
        if definition := self.definition(iterator):
            if isinstance(definition.value, ir.Var) or expression(definition, "getiter"):
                yield from self._leading_to(operands(definition)[0])
            yield definition
