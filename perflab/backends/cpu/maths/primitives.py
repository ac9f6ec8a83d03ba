"""Single instructions, casts, and the means to write one function for float32 and float64."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from perflab.backends.cpu.operators import common_vector
from perflab.backends.cpu.types import I32, Emitter, VectorType, primitive, suffix

__all__ = ["ceil", "copysign", "floor", "rint", "round_to_half", "sqrt", "trunc", "where"]

_ELEMENTS = "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), "float32", "float64"


def _instruction(name: str) -> Any:
    def emit(e: Emitter, *values: ir.Value) -> ir.Value:
        vectors = (e.as_vector(i, value, e.result) for i, value in enumerate(values))
        return e.call(f"llvm.{name}.{suffix(e.result.llvm)}", e.result.llvm, *vectors)

    return primitive(common_vector)(emit)


sqrt, floor, ceil, trunc, rint = map(_instruction, ("sqrt", "floor", "ceil", "trunc", "rint"))
copysign = _instruction("copysign")
# Always rounded once, even on a processor that must do it in software: argument reduction depends on that.
fused = _instruction("fma")


def from_c_library(name: str) -> Any:
    """One call for each lane."""

    def emit(e: Emitter, *vectors: ir.Value) -> ir.Value:
        function, result = name + "f" * (e.result.element == "float32"), vectors[0]
        for lane in map(I32, range(e.result.lanes)):
            scalars = (e.builder.extract_element(vector, lane) for vector in vectors)
            result = e.builder.insert_element(result, e.call(function, result.type.element, *scalars), lane)
        return result

    return primitive(common_vector)(emit)


@primitive(lambda mask, chosen, otherwise: common_vector(chosen, otherwise))
def where(e: Emitter, mask: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return e.builder.select(mask, e.as_vector(1, chosen, e.result), e.as_vector(2, otherwise, e.result))


@primitive(lambda like, number: like)
def filled(e: Emitter, like: ir.Value, number: ir.Value) -> ir.Value:
    return e.as_vector(1, number, e.result)


@primitive(lambda vector, pair: pair[vector.element == "float64"])
def by_type(e: Emitter, vector: ir.Value, pair: ir.Value) -> ir.Value:
    """The first of a pair if `vector` is float32, and the second if it is float64."""
    return e.builder.extract_value(pair, int(e.types[0].element == "float64"))


@primitive(lambda x, pair: x)
def polynomial(e: Emitter, x: ir.Value, pair: ir.Value) -> ir.Value:
    """By Horner's rule. `pair` holds the coefficients, lowest power first, for float32 and for float64."""
    which = int(e.result.element == "float64")
    total = None
    for power in reversed(range(len(e.types[1][which]))):
        scalar = e.context.cast(
            e.builder, e.builder.extract_value(pair, [which, power]), types.float64, e.result.scalar
        )
        term = e.splat(scalar, e.result.lanes)
        total = term if total is None else e.call(f"llvm.fmuladd.{suffix(x.type)}", x.type, total, x, term)
    return total


@primitive(lambda x: VectorType(x.element.replace("float", "int"), x.lanes))
def bits_of(e: Emitter, x: ir.Value) -> ir.Value:
    return e.builder.bitcast(x, e.result.llvm)


@primitive(lambda bits: VectorType(bits.element.replace("int", "float"), bits.lanes))
def from_bits(e: Emitter, bits: ir.Value) -> ir.Value:
    return e.builder.bitcast(bits, e.result.llvm)


@primitive(lambda x: types.int64)
def bit_count_of(e: Emitter, x: ir.Value) -> ir.Value:
    return ir.IntType(64)(x.type.element.width)


@primitive(lambda x: x)
def round_to_half(e: Emitter, x: ir.Value) -> ir.Value:
    return e.convert(e.convert(x, ir.HalfType()), ir.FloatType())


def _float_to_integer(e: Emitter, x: ir.Value, target: VectorType) -> ir.Value:
    """Out of range, C leaves the result open. This gives what NumPy does on x86: convert wide, then wrap."""
    b, lanes = e.builder, target.lanes
    width = 64 if target.element in ("int64", "uint64", "uint32") else 32
    wide = ir.VectorType(ir.IntType(width), lanes)
    limit = x.type([2.0 ** (width - 1)] * lanes)
    fits = b.fcmp_ordered("<", e.call(f"llvm.fabs.{suffix(x.type)}", x.type, x), limit)
    value = b.select(fits, b.fptosi(x, wide), wide([-(1 << width - 1)] * lanes))
    if target.element == "uint64":
        upper_half = b.and_(b.fcmp_ordered(">=", x, limit), b.fcmp_ordered("<", x, b.fadd(limit, limit)))
        value = b.select(upper_half, b.fptoui(x, wide), value)
    return b.trunc(value, target.llvm)


def _cast(e: Emitter, x: ir.Value, *_: ir.Value) -> ir.Value:
    b, source, target = e.builder, e.types[0], e.result
    if source.llvm == target.llvm:
        return x
    if target.kind == "b":
        return (b.fcmp_unordered if source.kind == "f" else b.icmp_unsigned)("!=", x, x.type(None))
    if source.kind == "f" and target.kind != "f":
        return _float_to_integer(e, x, target)
    if source.kind != "f" and target.kind == "f":
        return (b.sitofp if source.kind == "i" else b.uitofp)(x, target.llvm)
    if np.dtype(target.element).itemsize < np.dtype(source.element).itemsize:
        return (b.fptrunc if source.kind == "f" else b.trunc)(x, target.llvm)
    return {"f": b.fpext, "i": b.sext}.get(source.kind, b.zext)(x, target.llvm)


def _cast_to(element: str) -> Any:
    return primitive(lambda x: VectorType(element, x.lanes))(_cast)


cast_like = primitive(lambda x, like: like)(_cast)
CASTS = {f"to_{element}": _cast_to(element) for element in _ELEMENTS}
