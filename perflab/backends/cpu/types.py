"""Two Numba types: a pointer that knows its vector width, and a vector that lives in a register."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from perflab.backends.cpu import internals
from perflab.backends.cpu.internals import ValueType

# Inside compiled code these are the Numba types below. To a type checker they are opaque.
Pointer: TypeAlias = Any
Vector: TypeAlias = Any
Vectors: TypeAlias = tuple[Any, ...]

I32, I64 = ir.IntType(32), ir.IntType(64)
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def _in_memory(element: str) -> ir.Type:
    return _FLOATS.get(element) or ir.IntType(8 * np.dtype(element).itemsize)


class VectorType(ValueType):
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.kind = np.dtype(element).kind
        self.llvm = ir.VectorType(ir.IntType(1) if element == "bool" else _in_memory(element), lanes)
        self.scalar = from_dtype(np.dtype(element))
        super().__init__(f"vector_{element}x{lanes}")


class PointerType(ValueType):
    """Float16 is a way to store numbers: through such a pointer they load and store as float32."""

    def __init__(self, element: str | np.dtype, lanes: int = 1) -> None:
        self.element, self.lanes = str(element), lanes
        self.stored = _in_memory(self.element)
        self.llvm = self.stored.as_pointer()
        self.vector = VectorType("float32" if self.element == "float16" else self.element, lanes)
        super().__init__(f"pointer_{element}x{lanes}")


INTEGERS = PointerType("int64")


class Emitter:
    """What a primitive gets to write its instructions with."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any) -> None:
        self.context, self.builder, self.types = context, builder, signature.args
        self.result = signature.return_type

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        function = self.builder.module.globals.get(name) or ir.Function(
            self.builder.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
        )
        return self.builder.call(function, arguments)

    def shuffle(self, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
        return self.builder.shuffle_vector(first, second, ir.VectorType(I32, len(picks))(picks))

    def splat(self, scalar: ir.Value, lanes: int) -> ir.Value:
        single = self.builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def as_vector(self, position: int, value: ir.Value, vector: VectorType) -> ir.Value:
        """An argument as a vector. A scalar takes the vector's type, so `v * 0.5` stays float32."""
        if isinstance(self.types[position], VectorType):
            return value
        scalar = self.context.cast(self.builder, value, self.types[position], vector.scalar)
        return self.splat(scalar, vector.lanes)

    def convert(self, value: ir.Value, element: ir.Type) -> ir.Value:
        """Between memory and registers: float16 is held as float32, and a boolean byte as one bit."""
        is_vector = isinstance(value.type, ir.VectorType)
        wanted = ir.VectorType(element, value.type.count) if is_vector else element
        if value.type == wanted:
            return value
        if element == ir.IntType(1):
            return self.builder.icmp_unsigned("!=", value, value.type(None))
        if element == ir.IntType(8):
            return self.builder.zext(value, wanted)
        return (self.builder.fptrunc if element == ir.HalfType() else self.builder.fpext)(value, wanted)


def suffix(vector: ir.VectorType) -> str:
    """How LLVM's intrinsics name a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def primitive(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(emitter, *values)` callable from compiled code, inline, as `emit(*values)`.

    `result` maps the arguments' types to the result's. Unlike `numba.intrinsic`, this registers one
    lowering for all signatures, which matters to compile time in a tile with hundreds of calls.
    """

    def register(emit: Callable[..., Any]) -> Any:
        def function(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} can be called only from compiled code")

        function.__name__, function.__doc__ = emit.__name__, emit.__doc__
        define(function, [[types.VarArg(types.Any)]], result, emit)
        return function

    return register


def define(function: Any, patterns: list[Any], result: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Give `function`, which may be an operator, a meaning for the arguments on which `result` is not None."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        value = emit(Emitter(context, builder, signature), *values)
        return context.get_dummy_value() if signature.return_type == types.none else value

    internals.define(function, patterns, result, lower)


def _at_index(result: Callable[[PointerType], Any]) -> Callable[[Any, Any], Any]:
    return lambda pointer, index: result(pointer) if isinstance(pointer, PointerType) else None


def _advance(e: Emitter, pointer: ir.Value, count: ir.Value) -> ir.Value:
    return e.builder.gep(pointer, [count])


def _get(e: Emitter, pointer: ir.Value, index: ir.Value) -> ir.Value:
    return e.convert(e.builder.load(_advance(e, pointer, index), align=1), e.types[0].vector.llvm.element)


def _set(e: Emitter, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    scalar = e.context.cast(e.builder, value, e.types[2], e.types[0].vector.scalar)
    e.builder.store(e.convert(scalar, e.types[0].stored), _advance(e, pointer, index), align=1)


for _add in (operator.add, operator.iadd):
    define(_add, [[PointerType, types.Integer]], _at_index(lambda pointer: pointer), _advance)
define(operator.getitem, [[PointerType, types.Integer]], _at_index(lambda pointer: pointer.vector.scalar), _get)
define(
    operator.setitem,
    [[PointerType, types.Integer, types.Number]],
    lambda pointer, index, value: types.none if isinstance(pointer, PointerType) else None,
    _set,
)
