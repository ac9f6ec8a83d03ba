"""Indices that might be negative, and strides that are not known. Each remedy is behind a check at the loop's start."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numba.core import ir

from perflab.diagnosis.causes import Advice
from perflab.diagnosis.numba_ir.dependence import (
    Formula,
    formula,
    invariant,
)
from perflab.diagnosis.numba_ir.program import (
    Access,
    Loop,
    Program,
    Suspect,
    expression,
)


def find_negative_indices(program: Program) -> Iterator[Suspect]:
    for loop in program.innermost:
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
    for loop in program.loops_of(suspects):
        code, conditions, found = program.code_before(loop), [], list(_signed_indices(program, loop))
        for _, _, index in found:
            (moving,) = index.moving.values()
            if loop.call and program.is_same(moving, loop.variable):
                ends = [index.value(program, code, end) for end in code.ends(loop.call.value.args)]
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
    for loop in program.innermost:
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
    for loop in program.loops_of(suspects):
        code, conditions = program.code_before(loop), []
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
