"""Iterations in another order: with two loops swapped, or on threads. Each is behind a check at the loop's start."""

import operator
from collections.abc import Iterator, Sequence

import numba
from numba import types
from numba.core import ir

from perflab.diagnosis.causes import Advice
from perflab.diagnosis.numba_ir.dependence import (
    Use,
    array_uses,
    independent_uses,
    invariant,
    reductions,
    separation,
)
from perflab.diagnosis.numba_ir.program import (
    RANGES,
    Loop,
    Program,
    Suspect,
    expression,
    operands,
    operator_of,
    replace_operands,
)


def swappable(program: Program, inner: Loop) -> list[Use] | None:
    """The uses of arrays, if the loop is all that its parent does, and the two may be swapped."""
    outer = inner.parent
    if not (outer and outer.call and inner.call) or outer.children != [inner] or outer.is_prange or inner.is_prange:
        return None
    if not all(invariant(program, outer, var) for var in (*outer.call.value.args, *inner.call.value.args)):
        return None
    if program.type_of(outer.variable) != program.type_of(inner.variable) or array_uses(program, inner) is None:
        return None
    for statement in program.statements(outer):
        if program.labels[statement] in inner.labels or isinstance(statement, ir.Jump) or statement is inner.call:
            continue
        if not isinstance(statement, ir.Assign):
            if statement is not program.blocks[outer.header].terminator:
                return None
        elif not (_steers(program, statement, outer) or invariant(program, outer, statement.target)):
            return None
    return independent_uses(program, [outer, inner])


def _steers(program: Program, statement: ir.Assign, outer: Loop) -> bool:
    """Whether it only takes an iterator a step, or names the outer loop's variable."""
    is_iterator = program.is_a(statement.target, types.RangeIteratorType, types.Pair)
    is_flag = expression(statement, "pair_second")
    return bool(is_iterator or is_flag or program.is_same(statement.target, outer.variable))


def swap_loops(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """The two loops exchange their ranges, and the body takes each variable from the other loop."""
    for inner in program.loops_of(suspects):
        outer, uses = inner.parent, swappable(program, inner)
        if uses is None or not (outer and outer.call and inner.call):
            continue
        code = program.code_before(outer)
        ranges = [
            [index.value(program, code) for var in loop.value.args if (index := invariant(program, outer, var))]
            for loop in (outer.call, inner.call)
        ]
        starts = [code.binop(operator.ge, code.ends(arguments)[0], 0) for arguments in ranges]
        program.guard(outer, code, [*starts, *separation(program, code, uses)])
        inner.call.value.args, outer.call.value.args = ranges

        def exchanged(var: ir.Var, outer: Loop = outer, inner: Loop = inner) -> ir.Var:
            if program.is_same(var, outer.variable):
                return inner.variable
            return outer.variable if program.is_same(var, inner.variable) else var

        body = program.statements(inner)
        replacements = {var.name: exchanged(var) for statement in body for var in operands(statement)}
        for statement in body:
            replace_operands(statement, replacements)


def find_serial_loops(program: Program) -> Iterator[Suspect]:
    """The outermost loops whose iterations are proven independent. One that is a `prange` is likely."""
    for loop in _independent_loops(program):
        if loop.is_prange:
            yield Suspect(loop.call, IDLE_PRANGE)
        else:
            why = "The loop runs on one thread, though its iterations are independent."
            yield Suspect(loop.call, Advice(why, "Make it a numba.prange, and add parallel=True."), is_likely=False)


IDLE_PRANGE = Advice(
    "Without parallel=True, a prange is a plain range and runs on one thread.",
    "Add parallel=True to the decorator.",
    "@numba.njit(parallel=True)",
)


def may_raise(program: Program, statement: ir.Stmt) -> bool:
    """Of a statement that has no effect, whether it may raise an error even with error_model="numpy"."""
    callee, function = program.callee(statement), operator_of(statement)
    if any(callee is each for each in (*RANGES, slice)):
        return not all(program.constant(step) for step in statement.value.args[2:])
    if function is operator.truediv:
        return program.is_a(statement.target, types.Complex) and not program.constant(statement.value.rhs)
    if function is operator.pow or callee is pow:
        exponent = statement.value.rhs if function else statement.value.args[1]
        return program.is_a(statement.target, types.Integer) and program.constant(exponent) is None
    if item := expression(statement, "getitem"):
        return program.is_a(item.value, types.BaseTuple)
    return getattr(callee, "may_raise", False)


def _independent_loops(program: Program) -> list[Loop]:
    """None of them may raise an error, which would end its thread's work and might not reach the caller."""
    if program.flags.boundscheck or numba.config.BOUNDSCHECK:
        return []
    found: list[Loop] = []
    for loop in program.loops:
        is_within = any(loop.header in outer.labels for outer in found)
        # Numba joins the threads' parts of a reduction rightly only if it has one augmented operator.
        are_plain = all(
            all(expression(step, "inplace_binop") and step.value.fn is steps[0].value.fn for step in steps)
            for steps in reductions(program, loop).values()
        )
        is_safe = not any(may_raise(program, statement) for statement in program.statements(loop))
        if not is_within and are_plain and is_safe and independent_uses(program, [loop]) is not None:
            found.append(loop)
    return found


def use_threads(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """No other loop may become parallel with them, and their variables stay signed, as Numba's own would not."""
    loops = [loop for loop in _independent_loops(program) if any(loop.call is each for each in suspects)]
    for statement in [each for each in program.labels if program.callee(each) is numba.prange]:
        program.set_callee(statement, range)
    for loop in loops:
        assert loop.call and loop.variable
        code = program.code_before(loop)
        start = code.binop(operator.ge, code.ends(loop.call.value.args)[0], 0)
        program.guard(loop, code, [start, *separation(program, code, independent_uses(program, [loop]) or [])])
        program.set_callee(loop.call, numba.prange)
        _keep_signed(program, loop)


def _keep_signed(program: Program, loop: Loop) -> None:
    """As an index the variable is left as it is, since an unsigned one needs no test."""
    accesses = [access for access in map(program.access, program.statements(loop)) if access and access.indices]
    tuples = {program.definition(access.subscript) for access in accesses}
    for statement in program.statements(loop):
        access = program.access(statement)
        if isinstance(statement, ir.Assign):
            is_index = access or (statement in tuples and expression(statement, "build_tuple"))
            if is_index or program.is_same(statement.target, loop.variable):
                continue
        code, given = program.code_at(statement), [statement.value] if access else operands(statement)
        signed = {
            var.name: code.call(program.type_of(var), var) for var in given if program.is_same(var, loop.variable)
        }
        replace_operands(statement, signed)
        program.insert(code, statement)
