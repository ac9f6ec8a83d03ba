"""From the lanes of a running total to one number, in an order that never varies. Lanes come in powers of two."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from perflab.backends.cpu.maths.exact import isfinite
from perflab.backends.cpu.maths.primitives import where
from perflab.backends.cpu.types import Emitter, Vector, Vectors, VectorType, primitive

__all__ = [
    "compensated",
    "compensated_sum",
    "compensated_sum_of_lanes",
    "max_of_lanes",
    "min_of_lanes",
    "rounded",
    "sum_of_lanes",
]


def _halves(e: Emitter, vector: ir.Value) -> list[ir.Value]:
    half = vector.type.count // 2
    return [e.shuffle(vector, vector, list(range(start, start + half))) for start in (0, half)]


def _folding(combine: Callable[[Emitter, ir.Value, ir.Value], ir.Value]) -> Any:
    def of_lanes(e: Emitter, total: ir.Value) -> ir.Value:
        while total.type.count > 1:
            total = combine(e, *_halves(e, total))
        return total

    return primitive(lambda total: VectorType(total.element, 1))(of_lanes)


def _extreme(symbol: str) -> Any:
    def combine(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
        builder, kind = e.builder, e.result.kind
        if kind == "f":
            wins = builder.or_(builder.fcmp_ordered(symbol, a, b), builder.fcmp_unordered("!=", a, a))
        else:
            wins = (builder.icmp_signed if kind == "i" else builder.icmp_unsigned)(symbol, a, b)
        return builder.select(wins, a, b)

    return _folding(combine)


sum_of_lanes = _folding(lambda e, a, b: (e.builder.fadd if e.result.kind == "f" else e.builder.add)(a, b))
max_of_lanes, min_of_lanes = _extreme(">"), _extreme("<")


def compensated(zero: Vector) -> Vectors:
    """A running sum, and what rounding has taken from it."""
    return zero, zero


def compensated_sum(total: Vectors, term: Vector) -> Vectors:
    return total[0] + term, total[1] + _lost(total[0], term)


def rounded(total: Vectors) -> Vector:
    """What was lost is NaN once the sum has met an infinity."""
    return where(isfinite(total[1]), total[0] + total[1], total[0])


def compensated_sum_of_lanes(total: Vectors) -> Vector:
    return rounded((sum_of_lanes(total[0]), sum_of_lanes(total[1]) + _lost_between_lanes(total[0])))


def _two_sum_error(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    """Knuth's: exactly what `a + b` loses by rounding."""
    total = builder.fadd(a, b)
    share = builder.fsub(total, a)
    return builder.fadd(builder.fsub(a, builder.fsub(total, share)), builder.fsub(b, share))


@primitive(lambda a, b: a)
def _lost(e: Emitter, a: ir.Value, b: ir.Value) -> ir.Value:
    return _two_sum_error(e.builder, a, b)


@primitive(lambda total: VectorType(total.element, 1))
def _lost_between_lanes(e: Emitter, total: ir.Value) -> ir.Value:
    lost = total.type(None)
    while total.type.count > 1:
        halves = _halves(e, total)
        lost = e.builder.fadd(e.builder.fadd(*_halves(e, lost)), _two_sum_error(e.builder, *halves))
        total = e.builder.fadd(*halves)
    return lost
