"""The causes that lie in a single statement: where each may be, and the rewrite that removes it."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np
from numba import types
from numba.core import ir
from numba.core.unsafe import eh

from perflab import maths
from perflab.diagnosis.causes import Advice
from perflab.diagnosis.numba_ir.dependence import invariant, reductions
from perflab.diagnosis.numba_ir.program import Program, Suspect, expression, operands, operator_of, replace_operands

DIVISIONS = operator.truediv, operator.floordiv, operator.mod
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow, operator.neg
_VECTOR_MATHS = {
    function: getattr(maths, name)
    for name in maths.__all__
    for function in (getattr(np, name, None), getattr(math, name.replace("arc", "a")))
    if function
}
_SMOOTH = {*_VECTOR_MATHS, *_VECTOR_MATHS.values(), math.sqrt, math.fabs, np.sqrt, np.abs, abs, min, max}


def find_divisions(program: Program) -> Iterator[Suspect]:
    """LLVM can often check a divisor that does not change once, before the loop."""
    catches = any(program.callee(statement) is eh.exception_check for statement in program.labels)
    if program.flags.error_model != "python" or catches:
        return
    advice = Advice(
        "Each division first checks for zero. That is a way out of the loop, so it is not vectorised.",
        'Add error_model="numpy" to the decorator.',
        '@numba.njit(error_model="numpy")',
    )
    for statement in program.statements():
        is_division = operator_of(statement) in DIVISIONS and program.is_a(statement.target, types.Number)
        if is_division and program.constant(statement.value.rhs) is None:
            loop = program.loop_of(statement)
            yield Suspect(statement, advice, not (loop and invariant(program, loop, statement.value.rhs)))


def find_bounds_checks(program: Program) -> Iterator[Suspect]:
    advice = Advice(
        "Each index is checked against the array's bounds. That is a way out of the loop, so it is not vectorised.",
        "Take boundscheck=True out of the decorator, once the function is right.",
    )
    for access in map(program.access, program.statements()):
        if program.flags.boundscheck and access and access.is_element:
            yield Suspect(access.statement, advice)


def find_scalar_maths(program: Program) -> Iterator[Suspect]:
    exact = needed_exactly(program)
    for statement in program.statements():
        ours = _VECTOR_MATHS.get(_smooth_callee(program, statement))
        if ours and program.name(statement.target) not in exact and len(statement.value.args) == 1:
            theirs, kind = program.spelling(statement.value.func), program.type_of(statement.target)
            element = kind.dtype if isinstance(kind, types.Array) and kind.layout == "C" and kind.ndim else kind
            if isinstance(element, types.Float) and program.type_of(statement.value.args[0]) == kind:
                why = f"{theirs} is a call to the C library, which takes one number at a time."
                yield Suspect(statement, Advice(why, f"Call perflab.maths.{ours.__name__}, which takes a vector."))


def use_vector_maths(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    for statement in suspects:
        program.set_callee(statement, _VECTOR_MATHS[program.callee(statement)])


def find_float64(program: Program) -> Iterator[Suspect]:
    """Only the statements that bring in a wider number are to blame. The rest follow from them."""
    widened = _widened(program)
    names = {program.name(statement.target) for statement in widened}
    for statement in filter(_is_computed, widened):
        given = _arguments(statement)
        wide = [var for var in given if program.type_of(var) != types.float32 and program.name(var) not in names]
        if wide:
            constant = program.constant(wide[0])
            text = program.spelling(wide[0]).replace("...", "..." if constant is None else repr(constant))
            kind = program.type_of(wide[0])
            why = f"A number of type {kind} turns float32 arithmetic into float64, with half the lanes and conversions."
            yield Suspect(statement, Advice(why, f"Write np.float32({text}), and so for any other such number here."))


def use_float32(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """Each result is converted back, so no variable changes its type. LLVM removes the conversions that cancel."""
    loops = list(map(program.loop_of, suspects))
    for statement in [each for each in _widened(program) if _is_computed(each) and program.loop_of(each) in loops]:
        before, after, target = program.code_at(statement), program.code_at(statement), statement.target
        given = _arguments(statement)
        # A whole power is a few products, and a float one is a call.
        if operator_of(statement) is operator.pow and program.is_a(given[1], types.Integer):
            given = given[:1]
        replace_operands(statement, {var.name: before.call(np.float32, var) for var in given})
        statement.target = program.scope.redefine("$narrow", statement.loc)
        after.statements.append(ir.Assign(after.call(np.float64, statement.target), target, statement.loc))
        program.insert(before, statement)
        program.insert(after, statement, after=True)


def find_wide_sums(program: Program) -> Iterator[Suspect]:
    """The constants that start a float64 sum of float32 terms. That may be meant, so the remedy is only an edit."""
    for loop in program.loops:
        for name, steps in reductions(program, loop).items():
            starts = [each for each in program.definitions[name] if program.labels[each] not in loop.labels]
            terms = [var for step in steps for var in operands(step) if program.name(var) != name]
            is_wide = all(program.type_of(step.target) == types.float64 for step in steps)
            if is_wide and all(program.type_of(term) == types.float32 for term in terms):
                for start in (each for each in starts if isinstance(_literal(program, each), int | float)):
                    why = "This makes a float64 sum of float32 terms, which has half the lanes and converts each term."
                    edit = f"{program.spelling(start.target)} = np.float32({_literal(program, start)!r})"
                    yield Suspect(
                        start, Advice(why, "Start it as a float32, if that is exact enough.", edit), loop=loop
                    )


def sum_in_float32(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    for statement in suspects:
        code = program.code_at(statement)
        statement.value = code.call(np.float32, code.assign(statement.value))
        program.insert(code, statement)


def _literal(program: Program, statement: ir.Assign) -> object:
    if isinstance(statement.value, ir.Var):
        return program.constant(statement.value)
    return statement.value.value if isinstance(statement.value, ir.Const) else None


def _is_computed(statement: ir.Assign) -> bool:
    return isinstance(statement.value, ir.Expr)


def _arguments(statement: ir.Assign) -> list[ir.Var]:
    if value := expression(statement, "binop", "inplace_binop"):
        return [value.lhs, value.rhs]
    return list(call.args) if (call := expression(statement, "call")) else operands(statement)


def _smooth_callee(program: Program, statement: ir.Stmt) -> object:
    callee = program.callee(statement)
    return callee if callable(callee) and callee in _SMOOTH else None


def _fits_float32(program: Program, var: ir.Var) -> bool:
    """A constant such as the 1e-300 that keeps a logarithm finite would become 0."""
    if not program.is_a(var, types.Float, types.Integer):
        return False
    size, limits = abs(float(program.constant(var) or 0)), np.finfo(np.float32)
    return not (0 < size < float(limits.tiny) or float(limits.max) < size < math.inf)


def _widened(program: Program) -> list[ir.Assign]:
    """The statements that compute in float64 from float32 data, constants and numbers that their loop does not change.

    A sum is left out, since it gains real precision from float64, and so is all that is `needed_wide`.
    """
    sums = {name for loop in program.loops for name in reductions(program, loop)}
    exact = needed_wide(program) | sums

    def may_narrow(statement: ir.Stmt) -> bool:
        if not isinstance(statement, ir.Assign) or program.type_of(statement.target) != types.float64:
            return False
        is_copy = isinstance(statement.value, ir.Var)
        is_smooth = is_copy or operator_of(statement) in ARITHMETIC or _smooth_callee(program, statement)
        are_numbers = all(_fits_float32(program, var) for var in _arguments(statement))
        return bool(is_smooth) and are_numbers and program.name(statement.target) not in exact

    # First all that float32 data reaches, and then less whatever takes float64 data too.
    found: dict[ir.Assign, None] = {}
    waiting = [statement for statement in program.statements() if may_narrow(statement)]
    names: set[str] = set()

    def is_narrow(var: ir.Var) -> bool:
        return program.type_of(var) == types.float32 or program.name(var) in names

    while reached := [each for each in waiting if each not in found and any(map(is_narrow, _arguments(each)))]:
        found |= dict.fromkeys(reached)
        names |= {program.name(each.target) for each in reached}
    while mixed := [
        each for each in found if not all(is_narrow(var) or is_fixed(program, each, var) for var in _arguments(each))
    ]:
        found = {each: None for each in found if each not in mixed}
        names -= {program.name(each.target) for each in mixed}
    return list(found)


def is_fixed(program: Program, statement: ir.Stmt, var: ir.Var) -> bool:
    """Whether `var` is the same throughout the statement's loop, and is not read from memory there."""
    loop = program.loop_of(statement)

    @cache
    def holds_for(var: ir.Var) -> bool:
        if program.constant(var) is not None or (loop and invariant(program, loop, var)):
            return True
        definition = program.definition(var)
        if definition and (operator_of(definition) or _smooth_callee(program, definition)):
            return all(map(holds_for, _arguments(definition)))
        source = program.definition(program.origin(var))
        return not loop and source is not None and isinstance(source.value, ir.Arg)

    return holds_for(var)


def needed_exactly(program: Program) -> set[str]:
    """The floats that lead to an integer, here or in a helper. Another rounding may put such an index out of bounds."""
    rounded = []
    for statement in program.statements():
        is_integer = isinstance(statement, ir.Assign) and program.is_a(statement.target, types.Integer)
        if is_integer or getattr(program.callee(statement), "needs_exact_arguments", False):
            rounded += [var for var in operands(statement) if program.is_a(var, types.Float)]
    return _sources(program, rounded)


def needed_wide(program: Program) -> set[str]:
    """Those, what is stored as float64, and what steers a `while` loop, which in float32 may never converge."""
    stores = [access for access in map(program.access, program.statements()) if access and access.is_store]
    stored = [each.statement.value for each in stores if program.type_of(each.array).dtype == types.float64]
    branches = [each for each in program.statements() if isinstance(each, ir.Branch)]
    tests = [branch.cond for branch in branches if (loop := program.loop_of(branch)) and not loop.step]
    return needed_exactly(program) | _sources(program, [*stored, *tests])


def _sources(program: Program, results: Iterable[ir.Var]) -> set[str]:
    """The names of these values, and of the floats from which they are computed."""
    waiting, names = list(results), set()
    while waiting:
        var = waiting.pop()
        if program.is_a(var, types.Float, types.Boolean, types.BaseTuple) and program.name(var) not in names:
            names.add(program.name(var))
            waiting += [each for step in program.definitions[program.name(var)] for each in operands(step)]
    return names
