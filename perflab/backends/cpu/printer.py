"""Spells a lowered program as a Numba function."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numba import int64

from perflab.backends.cpu import vectors
from perflab.backends.cpu.compiler import generated_routine
from perflab.backends.cpu.types import INTEGERS, PointerType
from perflab.loops import program as ir
from perflab.loops.index import Index

_PRIMITIVES = ("as_wide_as", "broadcast", "fma", "gather", "load", "load_even", "scatter", "select", "splat")
# Underscores keep these clear of the names in a nest.
_GLOBALS = {f"_{name}": getattr(vectors, name) for name in (*_PRIMITIVES, "store", "prefetch")} | {
    "_range": range,
    "_min": min,
    "_inf": math.inf,
    "_nan": math.nan,
}


def compile_program(program: ir.Program, parameters: Sequence[str], dtype: np.dtype, name: str) -> int:
    """The address of a routine that takes the nest's buffers, tables and sizes in the order given.

    One with a parallel loop also takes `_part` and `_parts`, and runs that share of the loop.
    """
    printer = _Printer(program)
    source = printer.function(name, parameters)
    buffers = {element.buffer.name for element in program.nest.elements}
    pointer = PointerType(dtype, printer.width)
    types = [pointer if p in buffers else INTEGERS if p in program.nest.tables else int64 for p in parameters]
    widths = {f"_lanes{width}": PointerType(dtype, width) for width in printer.other_widths}
    return generated_routine(name, source, _GLOBALS | widths, types)


def print_program(program: ir.Program, parameters: Sequence[str], name: str) -> str:
    return _Printer(program).function(name, parameters)


def _stores(statements: Sequence[ir.Statement]) -> Iterator[ir.Store]:
    for statement in statements:
        if isinstance(statement, ir.Store):
            yield statement
        elif isinstance(statement, ir.For | ir.IfPositive):
            yield from _stores(statement.body)


class _Printer:
    def __init__(self, program: ir.Program) -> None:
        self.program = program
        widths = {store.target.lanes.width for store in _stores(program.body)}
        self.width = max(widths, default=1)
        self.other_widths = widths - {self.width}

    def function(self, name: str, parameters: Sequence[str]) -> str:
        body = [*self.lines(self.program.body, "    "), "    return 0"]
        return "\n".join([f"def {name}({', '.join(parameters)}):", *body, ""])

    def lines(self, statements: Sequence[ir.Statement], indent: str) -> Iterator[str]:
        for statement in statements:
            match statement:
                case ir.For(name, extent, parallel, body):
                    share = f"({extent}) * _part // _parts, ({extent}) * (_part + 1) // _parts"
                    yield f"{indent}for {name} in _range({share if parallel else extent}):"
                    yield from self.lines(body, indent + "    ")
                case ir.IfPositive(room, body):
                    yield f"{indent}if {room} > 0:"
                    yield from self.lines(body, indent + "    ")
                case ir.Assign(register, value):
                    yield f"{indent}{register.name} = {self.expression(value)}"
                case ir.Store(target, value):
                    yield indent + self.store(target, self.expression(value))

    def expression(self, expression: ir.Expression) -> str:
        match expression:
            case ir.Register(name):
                return name
            case ir.Splat(value, width):
                number = repr(value).replace("inf", "_inf").replace("nan", "_nan")
                return f"_splat({self.pointer(self.program.nest.output.buffer.name, width)}, {number})"
            case ir.Select(flag, chosen, otherwise):
                return f"_select({flag}, {self.expression(chosen)}, {self.expression(otherwise)})"
            case ir.Apply("fma", operands):
                return f"_fma({', '.join(map(self.expression, operands))})"
            case ir.Apply(symbol, operands):
                return "(" + f" {symbol} ".join(map(self.expression, operands)) + ")"
        return self.load(expression)

    def load(self, access: ir.Access) -> str:
        place, count = self.place(access), _count(access.lanes)
        match access.step.constant:
            case 0 if not access.lanes.limits:
                return f"_broadcast({place})"
            case 1:
                return f"_load({place}, {count})" if access.lanes.limits else f"_load({place})"
            case 2:
                return f"_load_even({place}, {count})"
        return f"_gather({place}, {access.step}, {count})"

    def store(self, access: ir.Access, value: str) -> str:
        place, count = self.place(access), _count(access.lanes)
        if access.step.constant != 1:
            return f"_scatter({place}, {access.step}, {value}, {count})"
        return f"_store({place}, {value}, {count})" if access.lanes.limits else f"_store({place}, {value})"

    def place(self, access: ir.Access) -> str:
        return f"{self.pointer(access.buffer, access.lanes.width)}, {access.offset}"

    def pointer(self, buffer: str, width: int) -> str:
        return buffer if width == self.width else f"_as_wide_as({buffer}, _lanes{width})"


def _count(lanes: ir.Lanes) -> str:
    limits = lanes.limits or (Index.of(lanes.width),)
    return str(limits[0]) if len(limits) == 1 else f"_min({', '.join(map(str, limits))})"
