"""What can be proven of a loop: how its indices move, what it sums, and whether its iterations are independent."""

import copy
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import ir

from perflab.diagnosis.numba_ir.intrinsics import are_apart, has_distinct_elements
from perflab.diagnosis.numba_ir.program import (
    CONSTANTS,
    Access,
    Code,
    Loop,
    Program,
    expression,
    operands,
    operator_of,
    replace_operands,
)

_PURE_BUILTINS = abs, bool, complex, float, int, len, max, min, pow, range, round, slice, numba.prange
_PURE_MODULES = "math", "cmath", "perflab.maths"
_VALUE_TYPES = (
    *(types.Number, types.Boolean, types.NoneType, types.SliceType, types.Module, types.Callable),
    *(types.RangeType, types.RangeIteratorType, types.Pair),
)
_DESCRIPTIONS = "shape", "size", "ndim"


class Formula(NamedTuple):
    """Steps that compute `result` anywhere, with no effect and no error. It is linear in the `moving` variables."""

    result: ir.Var
    steps: Sequence[ir.Assign]
    moving: Mapping[str, ir.Var]

    def value(self, program: Program, code: Code, at: ir.Var | None = None) -> ir.Var:
        """Adds the steps to `code`, with `at` for the moving variable."""
        values = dict.fromkeys(self.moving, at)
        for step in map(copy.deepcopy, self.steps):
            replace_operands(step, {var.name: values.get(program.name(var), var) for var in operands(step)})
            values[program.name(step.target)] = code.assign(step.value)
        return values.get(program.name(self.result), self.result)


def formula(program: Program, loop: Loop, var: ir.Var) -> Formula | None:
    """For `var` as the loop computes it. What moves is the loop's own variable, or a counter that only goes up."""

    # A value that is used twice would double the work at each step of a chain.
    @cache
    def of(var: ir.Var) -> Formula | None:
        if not program.is_assigned_in(loop, var):
            return Formula(var, (), {})
        if (loop.variable and var.name == loop.variable.name) or _is_counter(program, loop, var):
            return Formula(var, (), {program.name(var): var})
        definition = program.definition(var)
        # A declared type is a cast, which a copy of the step would lose.
        if not definition or program.state.locals.get(var.name, types.int64) != types.int64:
            return None
        parts = [part for each in operands(definition) if (part := of(each))]
        if len(parts) < len(operands(definition)) or not _is_linear(program, definition, parts):
            return None
        steps = dict.fromkeys(step for part in parts for step in part.steps)
        moving = {name: each for part in parts for name, each in part.moving.items()}
        return Formula(var, (*steps, definition), moving)

    return of(var)


def invariant(program: Program, loop: Loop, var: ir.Var) -> Formula | None:
    found = formula(program, loop, var)
    return found if found and not found.moving else None


def _is_linear(program: Program, step: ir.Assign, parts: Sequence[Formula]) -> bool:
    given, moving, function = operands(step), sum(bool(part.moving) for part in parts), operator_of(step)
    if isinstance(step.value, (*CONSTANTS, ir.Var)) or program.constant(step.target) is not None:
        return True
    if value := expression(step, "getattr"):
        return program.is_a(value.value, types.Array) and value.attr in _DESCRIPTIONS
    if value := expression(step, "static_getitem"):
        return program.is_a(value.value, types.BaseTuple)
    if program.callee(step) is len:
        return program.is_a(given[-1], types.Array)
    if not program.is_a(step.target, types.Integer) or program.type_of(step.target).bitwidth < 64:
        return False
    if any(program.callee(step) is cast for cast in (int, np.int64)):
        return program.is_a(given[-1], types.Integer)
    if not all(program.is_a(each, types.Integer) for each in given):
        return False
    if function is operator.floordiv:
        return not moving and (program.constant(step.value.rhs) or 0) > 0
    return function in (operator.add, operator.sub, operator.neg) or (function is operator.mul and moving < 2)


def _is_counter(program: Program, loop: Loop, var: ir.Var) -> bool:
    def goes_up(step: ir.Assign) -> bool:
        if isinstance(step.value, ir.Var):
            return True
        rises = [program.constant(each) for each in operands(step) if program.name(each) != program.name(var)]
        return operator_of(step) is operator.add and len(rises) == 1 and isinstance(rises[0], int) and rises[0] > 0

    if program.definition(var) or program.type_of(var) != types.int64:
        return False
    return all(chain and all(map(goes_up, chain)) for chain in _updates(program, loop, var))


def _updates(program: Program, loop: Loop, var: ir.Var) -> list[list[ir.Assign]]:
    definitions = program.definitions[program.name(var)]
    return [terms_from(program, loop, var, each) for each in definitions if program.labels[each] in loop.labels]


def terms_from(program: Program, loop: Loop, var: ir.Var, last: ir.Assign | None) -> list[ir.Assign]:
    """The copies, sums and products by which `var` alone becomes the value of `last`. Empty if it does not."""
    if last is None or program.labels[last] not in loop.labels:
        return []
    if isinstance(last.value, ir.Var) or operator_of(last) in (operator.add, operator.mul):
        sources = operands(last)
    else:
        sources = [last.value.lhs] if operator_of(last) is operator.sub else []
    for source in sources:
        if program.name(source) == program.name(var):
            return [last]
        is_private = len(program.uses[program.name(source)]) == 1
        if is_private and (earlier := terms_from(program, loop, var, program.definition(source))):
            return [*earlier, last]
    return []


def is_one_kind(steps: Iterable[ir.Assign]) -> bool:
    """Whether they only add and subtract, or only multiply."""
    return len({function is operator.mul for function in map(operator_of, steps) if function}) == 1


def reductions(program: Program, loop: Loop) -> dict[str, list[ir.Assign]]:
    """The sums and products that the loop reads only to add to, each with the statements that do so."""
    found = {}
    for var in program.carried(loop):
        chains = _updates(program, loop, var)
        reads = [use for use in program.uses[program.name(var)] if program.labels[use] in loop.labels]
        steps = [step for chain in chains for step in chain if operator_of(step)]
        if program.is_a(var, types.Number) and all(chains) and len(reads) == len(chains) and is_one_kind(steps):
            found[program.name(var)] = steps
    return found


class Use(NamedTuple):
    """All that a loop does with one `array`. An access through a view has the indices that made the view."""

    array: Formula
    indices: list[Sequence[ir.Var]]
    is_written: bool


def array_uses(program: Program, loop: Loop) -> list[Use] | None:
    """None if the loop has any other effect, or any other way out than its end."""
    leaving = {label for label in loop.labels for target, _ in program.graph.successors(label) if target in loop.exits}
    if leaving != {loop.header} or len(loop.exits) != 1:
        return None
    uses: dict[str, Use] = {}
    for statement in program.statements(loop):
        access = program.access(statement)
        if access and access.is_element:
            first = _first_view(program, loop, access)
            if not (array := invariant(program, loop, first.array)):
                return None
            name = program.name(program.origin(first.array))
            known = uses.get(name, Use(array, [], False))
            uses[name] = Use(array, [*known.indices, first.indices], known.is_written or access.is_store)
        elif not (is_view(program, access) and not access.is_store if access else is_pure(program, statement)):
            return None
    return list(uses.values())


def is_view(program: Program, access: Access | None) -> bool:
    """Whether the part of the array that it names is a view, which needs no copy."""
    if not access or not access.indices:
        return False
    return all(program.is_a(index, types.Integer, types.SliceType) for index in access.indices)


def _first_view(program: Program, loop: Loop, access: Access) -> Access:
    definition = program.definition(program.origin(access.array))
    if definition and program.labels[definition] in loop.labels and (view := program.access(definition)):
        return _first_view(program, loop, view)
    return access


def is_pure(program: Program, statement: ir.Stmt) -> bool:
    """Whether it has no effect, and reads no memory."""

    def is_value(kind: types.Type) -> bool:
        return all(map(is_value, kind)) if isinstance(kind, types.BaseTuple) else isinstance(kind, _VALUE_TYPES)

    if not isinstance(statement, ir.Assign):
        return isinstance(statement, ir.Jump | ir.Branch | ir.Return)
    if not isinstance(statement.value, ir.Expr):
        return True
    callee, attribute = program.callee(statement), expression(statement, "getattr")
    if callee is len or (attribute and attribute.attr in _DESCRIPTIONS):
        return True
    if not all(is_value(program.type_of(var)) for var in (statement.target, *operands(statement))):
        return False
    if not expression(statement, "call") or program.is_a(statement.value.func, types.NumberClass):
        return True
    is_known = isinstance(callee, np.ufunc) or any(callee is each for each in _PURE_BUILTINS)
    return is_known or getattr(callee, "__module__", None) in _PURE_MODULES or getattr(callee, "is_pure", False)


def independent_uses(program: Program, loops: Sequence[Loop]) -> list[Use] | None:
    """Those of the first of some nested loops, if each element that is written belongs to one iteration of one of them.

    That holds only while the `separation` of the arrays does, and the loops' variables are not negative.
    """
    outer, uses = loops[0], array_uses(program, loops[0])
    if uses is None or not all(loop.call and len(loop.call.value.args) < 3 for loop in loops):
        return None
    if len(reductions(program, outer)) < len(program.carried(outer)):
        return None

    def is_divided_by(use: Use, loop: Loop) -> bool:
        axes = range(min(map(len, use.indices)))
        return any(all(program.is_same(indices[axis], loop.variable) for indices in use.indices) for axis in axes)

    written = [use for use in uses if use.is_written]
    return uses if all(any(is_divided_by(use, loop) for loop in loops) for use in written) else None


def separation(program: Program, code: Code, uses: Sequence[Use]) -> list[ir.Var]:
    """The conditions under which an element that is written has no other name."""
    arrays, conditions = [use.array.value(program, code) for use in uses], []
    for use, array in zip(uses, arrays, strict=True):
        if use.is_written:
            conditions.append(code.call(has_distinct_elements, array))
            conditions += [code.call(are_apart, array, other) for other in arrays if other is not array]
    return conditions
