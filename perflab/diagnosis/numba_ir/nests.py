"""The causes that lie in a loop as a whole: where each may be, and the rewrite that removes it.

A rewrite holds under conditions that are checked each time the loop starts. If one fails, the loop runs as written.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np
from numba import types
from numba.core import ir

from perflab.diagnosis.causes import Advice
from perflab.diagnosis.numba_ir.dependence import (
    Formula,
    Use,
    array_uses,
    formula,
    independent_uses,
    invariant,
    is_one_kind,
    reductions,
    separation,
    terms_from,
)
from perflab.diagnosis.numba_ir.program import (
    Access,
    Code,
    Loop,
    Program,
    Suspect,
    expression,
    operands,
    replace_operands,
)

_LIBRARY_SUMS = "sum", "prod", "mean", "var", "std", "nansum", "nanprod", "nanmean"
_REORDER = '@numba.njit(fastmath={"reassoc"})'


def innermost(program: Program) -> list[Loop]:
    return [loop for loop in program.loops if not loop.children]


def _loops_of(program: Program, statements: Sequence[ir.Stmt]) -> list[Loop]:
    return list(dict.fromkeys(filter(None, map(program.loop_of, statements))))


def _code_before(program: Program, loop: Loop) -> Code:
    return program.code_at(loop.call or program.blocks[loop.header].terminator)


def _ends(code: Code, arguments: Sequence[ir.Var]) -> tuple[ir.Var, ir.Var]:
    """Of a range with these arguments: its first value, and its last or one beyond that."""
    numbers = [code.call(np.int64, argument) for argument in arguments]
    start, stop = (code.variable(0), numbers[0]) if len(numbers) == 1 else numbers[:2]
    return start, code.binop(operator.sub, stop, code.call(np.sign, numbers[2]) if numbers[2:] else 1)


def find_negative_indices(program: Program) -> Iterator[Suspect]:
    for loop in innermost(program):
        for access, _, index in _signed_indices(program, loop):
            if not _counts_up_from_zero(program, loop, index.result):
                array = program.spelling(access.array)
                yield Suspect(
                    access.statement,
                    Advice(
                        f"An index into {array} might be negative, and so count from the end. Each one is therefore "
                        "tested, and the elements are fetched one by one.",
                        "Slice the array before the loop, and index the slice from 0. Or make the index unsigned.",
                        f"{array}[np.uintp(index)]",
                    ),
                )


def use_unsigned_indices(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """An index is linear, so it is nowhere negative if it is not at either end, or starts so and does not fall."""
    for loop in _loops_of(program, suspects):
        code, conditions, found = _code_before(program, loop), [], list(_signed_indices(program, loop))
        for _, _, index in found:
            (moving,) = index.moving.values()
            if loop.call and program.is_same(moving, loop.variable):
                ends = [index.value(program, code, end) for end in _ends(code, loop.call.value.args)]
                conditions += [code.binop(operator.ge, end, 0) for end in ends]
            else:
                now, then = (index.value(program, code, at) for at in (moving, code.binop(operator.add, moving, 1)))
                conditions += [code.binop(operator.ge, now, 0), code.binop(operator.ge, then, now)]
        program.guard(loop, code, conditions)
        for access, axis, index in found:
            _make_unsigned(program, access, axis, index.result)


def _signed_indices(program: Program, loop: Loop) -> Iterator[tuple[Access, int, Formula]]:
    for access in program.elements(loop):
        for axis, var in enumerate(access.indices):
            if program.type_of(var).signed and (index := formula(program, loop, var)) and len(index.moving) == 1:
                yield access, axis, index


def _counts_up_from_zero(program: Program, loop: Loop, var: ir.Var) -> bool:
    """LLVM sees that much for itself."""
    if not (loop.call and program.is_same(var, loop.variable)):
        return False
    arguments = loop.call.value.args
    return len(arguments) == 1 or (len(arguments) == 2 and program.constant(arguments[0]) == 0)


def _make_unsigned(program: Program, access: Access, axis: int, var: ir.Var) -> None:
    user: ir.Stmt = access.statement if access.subscript is var else program.definition(access.subscript)
    code = program.code_at(user)
    unsigned = code.call(np.uintp, var)
    program.insert(code, user)
    if built := expression(user, "build_tuple"):
        built.items = [unsigned if at == axis else item for at, item in enumerate(built.items)]
    else:
        (user if access.is_store else user.value).index = unsigned


class _Stride(NamedTuple):
    """A statement that moves along one axis of an array, by a stride that is read when the function runs."""

    statement: ir.Stmt
    array: Formula
    axis: int


def find_unknown_layouts(program: Program) -> Iterator[Suspect]:
    for loop in innermost(program):
        for statement, found, _ in _unknown_strides(program, loop):
            array, kind = program.spelling(found.result), program.type_of(found.result)
            if statement is loop.step:
                why = f"Numba's iterator over {array} reads its stride at run time, so each element is fetched alone."
                advice = Advice(why, "Loop over its indices.", f"for i in range(len({array})):")
            else:
                why = f"The type of {array} does not say that its elements are adjacent, so each is fetched on its own."
                remedy = (
                    f"In a signature, declare it as {kind.dtype}[{':, ' * (kind.ndim - 1)}::1]. If it is a view, pass "
                    f"the whole array, or np.ascontiguousarray({array})."
                )
                advice = Advice(why, remedy)
            yield Suspect(statement, advice)


def assume_unit_strides(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """The check is enough: where it has passed, LLVM knows the stride."""
    for loop in _loops_of(program, suspects):
        code, conditions = _code_before(program, loop), []
        for statement, array, axis in _unknown_strides(program, loop):
            if any(statement is each for each in suspects):
                stride = code.stride(array.value(program, code), axis)
                conditions.append(code.binop(operator.eq, stride, program.itemsize(array.result)))
        program.guard(loop, code, conditions)


def _unknown_strides(program: Program, loop: Loop) -> Iterator[_Stride]:
    for array in program.iterated(loop.step.value.value) if loop.step else ():
        yield _Stride(loop.step, Formula(array, (), {}), 0)
    for access in program.elements(loop):
        axes = [axis for axis, index in enumerate(access.indices) if not invariant(program, loop, index)]
        found = invariant(program, loop, access.array)
        if found and len(axes) == 1 and program.type_of(access.array).layout == "A":
            yield _Stride(access.statement, found, axes[0])


def find_reductions(program: Program) -> Iterator[Suspect]:
    why = (
        "Floating-point terms must be taken in the order written, so each waits for the last, and none are vectorised."
    )
    ordered = Advice(why, 'Allow another order, with fastmath={"reassoc"}.', _REORDER)
    may_reorder = bool({"fast", "reassoc"} & program.flags.fastmath.flags)
    for loop in innermost(program):
        for step in (step for steps in reductions(program, loop).values() for step in steps):
            if not may_reorder and program.is_a(step.target, types.Float, types.Complex):
                yield Suspect(step, ordered)
        for total in _totals_in_memory(program, loop):
            array = program.spelling(total.store.array)
            why = f"The sum is kept in an element of {array}, so each term waits for the last to be stored."
            remedy = "Sum into a local variable, and store it after the loop."
            yield Suspect(total.store.statement, Advice(why, remedy if may_reorder else f"{remedy} {ordered.remedy}"))
    for statement in program.statements():
        call = expression(statement, "call")
        is_sum = call and program.spelling(call.func).rpartition(".")[2] in _LIBRARY_SUMS
        if is_sum and not may_reorder and program.is_a(statement.target, types.Float):
            yield Suspect(statement, ordered)


class _Total(NamedTuple):
    """An element to which each iteration adds."""

    load: Access
    store: Access
    indices: list[Formula]
    uses: list[Use]


def sum_in_registers(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    for loop in _loops_of(program, suspects):
        if not (loop.call and (totals := list(_totals_in_memory(program, loop)))):
            continue
        code = _code_before(program, loop)
        # A loop that does not run reads no element, and its index may be anything.
        runs = code.binop(operator.le, *_ends(code, loop.call.value.args))
        program.guard(loop, code, [runs, *separation(program, code, totals[0].uses)])
        before, after = _code_before(program, loop), _code_before(program, loop)
        for load, store, indices, _ in totals:
            array = (invariant(program, loop, store.array) or Formula(store.array, (), {})).value(program, before)
            index = before.assign(ir.Expr.build_tuple([each.value(program, before) for each in indices], before.loc))
            load.statement.value = total = before.assign(ir.Expr.getitem(array, index, before.loc))
            update = program.code_at(store.statement)
            rounded = update.call(program.type_of(store.array).dtype, store.statement.value)
            update.statements.append(ir.Assign(rounded, total, update.loc))
            program.insert(update, store.statement)
            block = program.blocks[program.labels[store.statement]]
            block.body = [each for each in block.body if each is not store.statement]
            after.statements.append(ir.SetItem(array, index, total, after.loc))
        program.insert(before, loop.call)
        end = program.blocks[loop.header].terminator.falsebr
        program.redirect(loop.header, {end: program.add_block([*after.statements, ir.Jump(end, after.loc)], after.loc)})


def _totals_in_memory(program: Program, loop: Loop) -> Iterator[_Total]:
    uses = array_uses(program, loop)
    if not (uses and loop.call and len(loop.call.value.args) < 3) or loop.is_prange:
        return
    accesses = program.elements(loop)
    latches = [label for label, _ in program.graph.predecessors(loop.header) if label in loop.labels]
    for store in (access for access in accesses if access.is_store and invariant(program, loop, access.array)):
        load, *others = [each for each in accesses if program.is_same(each.array, store.array)]
        use = next(use for use in uses if program.is_same(use.array.result, store.array))
        indices = [index for var in store.indices if (index := invariant(program, loop, var))]
        if load.is_store or len(others) != 1 or len(use.indices) != 2 or not indices:
            continue
        is_one_element = len(indices) == len(store.indices) == len(load.indices) and all(
            map(program.is_same, load.indices, store.indices)
        )
        label = program.labels[store.statement]
        always_runs = all(label in program.graph.dominators()[latch] for latch in latches)
        steps = terms_from(program, loop, load.statement.target, program.definition(store.statement.value))
        is_float = isinstance(program.type_of(store.array).dtype, types.Float)
        if is_one_element and always_runs and is_float and is_one_kind(steps):
            yield _Total(load, store, indices, uses)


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
    for inner in _loops_of(program, suspects):
        outer, uses = inner.parent, swappable(program, inner)
        if uses is None or not (outer and outer.call and inner.call):
            continue
        code = _code_before(program, outer)
        ranges = [
            [index.value(program, code) for var in loop.value.args if (index := invariant(program, outer, var))]
            for loop in (outer.call, inner.call)
        ]
        starts = [code.binop(operator.ge, _ends(code, arguments)[0], 0) for arguments in ranges]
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


def _independent_loops(program: Program) -> list[Loop]:
    found: list[Loop] = []
    for loop in program.loops:
        is_within = any(loop.header in outer.labels for outer in found)
        # Numba joins the threads' parts of a reduction rightly only if it has one augmented operator.
        are_plain = all(
            all(expression(step, "inplace_binop") and step.value.fn is steps[0].value.fn for step in steps)
            for steps in reductions(program, loop).values()
        )
        if not is_within and are_plain and independent_uses(program, [loop]) is not None:
            found.append(loop)
    return found


def use_threads(program: Program, suspects: Sequence[ir.Stmt]) -> None:
    """No other loop may become parallel with them, and their variables stay signed, as Numba's own would not."""
    loops = [loop for loop in _independent_loops(program) if any(loop.call is each for each in suspects)]
    for statement in [each for each in program.labels if program.callee(each) is numba.prange]:
        _set_callee(program, statement, range)
    for loop in loops:
        assert loop.call and loop.variable
        code = _code_before(program, loop)
        start = code.binop(operator.ge, _ends(code, loop.call.value.args)[0], 0)
        program.guard(loop, code, [start, *separation(program, code, independent_uses(program, [loop]) or [])])
        _set_callee(program, loop.call, numba.prange)
        _keep_signed(program, loop)


def _set_callee(program: Program, statement: ir.Assign, callee: object) -> None:
    code = program.code_at(statement)
    statement.value.func = code.variable(callee)
    program.insert(code, statement)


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
