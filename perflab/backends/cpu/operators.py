"""Python's operators on vectors, lane by lane. A plain number on either side takes the vector's type.

Integers wrap, floats round once per operator, and a comparison gives a vector of booleans.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types

from perflab.backends.cpu.internals import STAND_INS
from perflab.backends.cpu.types import I32, Emitter, VectorType, define, primitive, suffix

# LLVM's instruction for floats, for signed integers, and for unsigned integers and booleans.
_INSTRUCTIONS = {
    (operator.add, operator.iadd): ("fadd", "add", "add"),
    (operator.sub, operator.isub): ("fsub", "sub", "sub"),
    (operator.mul, operator.imul): ("fmul", "mul", "mul"),
    (operator.truediv,): ("fdiv", "sdiv", "udiv"),  # on integers, as in C: towards zero
    (operator.mod,): ("frem", "srem", "urem"),  # as in C: with the sign of the dividend
    (operator.and_,): ("", "and_", "and_"),
    (operator.or_,): ("", "or_", "or_"),
    (operator.xor,): ("", "xor", "xor"),
    (operator.lshift,): ("", "shl", "shl"),
    (operator.rshift,): ("", "ashr", "lshr"),
}
_COMPARISONS = {
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
    operator.eq: "==",
    operator.ne: "!=",
}
_PAIRS = [[VectorType, VectorType], [VectorType, types.Number], [types.Number, VectorType]]


def common_vector(*arguments: Any) -> Any:
    vectors = {argument for argument in arguments if isinstance(argument, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


def _booleans(*arguments: Any) -> Any:
    vector = common_vector(*arguments)
    return vector and VectorType("bool", vector.lanes)


def _arithmetic(names: tuple[str, str, str]) -> Callable[..., ir.Value]:
    def emit(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
        instruction = getattr(e.builder, names[{"f": 0, "i": 1}.get(e.result.kind, 2)])
        return instruction(e.as_vector(0, a, e.result), e.as_vector(1, b, e.result))

    return emit


def _comparison(symbol: str) -> Callable[..., ir.Value]:
    def emit(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
        vector, builder = common_vector(*e.types), e.builder
        floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = {"f": floats, "i": builder.icmp_signed}.get(vector.kind, builder.icmp_unsigned)
        return compare(symbol, e.as_vector(0, a, vector), e.as_vector(1, b, vector))

    return emit


def _negative(e: Emitter, a: ir.Value) -> ir.Value:
    return e.builder.fneg(a) if e.result.kind == "f" else e.builder.sub(a.type(None), a)


def _absolute(e: Emitter, a: ir.Value) -> ir.Value:
    if e.result.kind == "f":
        return e.call(f"llvm.fabs.{suffix(a.type)}", a.type, a)
    return e.call(f"llvm.abs.{suffix(a.type)}", a.type, a, ir.IntType(1)(0)) if e.result.kind == "i" else a


def _extreme(symbol: str) -> Any:
    """`min` or `max` of integers, of float vectors lane by lane, or of one vector's lanes. A NaN may be lost."""

    def emit(e: Emitter, *values: ir.Value) -> ir.Value:
        compare = e.builder.icmp_signed if e.result == types.int64 else e.builder.fcmp_ordered

        def better(a: ir.Value, b: ir.Value) -> ir.Value:
            return e.builder.select(compare(symbol, a, b), a, b)

        best = reduce(better, values)
        if len(values) > 1:
            return best
        lanes = best.type.count
        for power in range(1, lanes.bit_length()):
            best = better(best, e.shuffle(best, best, [lane ^ lanes >> power for lane in range(lanes)]))
        return e.builder.extract_element(best, I32(0))

    return primitive(lambda first, *others: types.unliteral(first) if others else first.scalar)(emit)


STAND_INS.update({min: _extreme("<"), max: _extreme(">")})
for _operators, _names in _INSTRUCTIONS.items():
    for _operator in _operators:
        define(_operator, _PAIRS, common_vector, _arithmetic(_names))
for _operator, _symbol in _COMPARISONS.items():
    define(_operator, _PAIRS, _booleans, _comparison(_symbol))
define(operator.neg, [[VectorType]], common_vector, _negative)
define(operator.invert, [[VectorType]], common_vector, lambda e, a: e.builder.not_(a))
define(abs, [[VectorType]], common_vector, _absolute)
