"""Sums that must keep their order, or that are kept in memory."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numba import types
from numba.core import ir

from perflab.diagnosis.causes import Advice
from perflab.diagnosis.numba_ir.dependence import (
    Formula,
    Use,
    array_uses,
    invariant,
    is_one_kind,
    reductions,
    separation,
    terms_from,
)
from perflab.diagnosis.numba_ir.program import (
    Access,
    Loop,
    Program,
    Suspect,
    expression,
)

_LIBRARY_SUMS = "sum", "prod", "mean", "var", "std", "nansum", "nanprod", "nanmean"
_REORDER = '@numba.njit(fastmath={"reassoc"})'


def find_reductions(program: Program) -> Iterator[Suspect]:
    why = (
        "Floating-point terms must be taken in the order written, so each waits for the last, and none are vectorised."
    )
    ordered = Advice(why, 'Allow another order, with fastmath={"reassoc"}.', _REORDER)
    may_reorder = bool({"fast", "reassoc"} & program.flags.fastmath.flags)
    for loop in program.innermost:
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
    for loop in program.loops_of(suspects):
        if not (loop.call and (totals := list(_totals_in_memory(program, loop)))):
            continue
        code = program.code_before(loop)
        # A loop that does not run reads no element, and its index may be anything.
        runs = code.binop(operator.le, *code.ends(loop.call.value.args))
        program.guard(loop, code, [runs, *separation(program, code, totals[0].uses)])
        before, after = program.code_before(loop), program.code_before(loop)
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
