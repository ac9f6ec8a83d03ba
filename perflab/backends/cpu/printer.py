"""Spells a lowered program as a Numba function."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numba import int64

from perflab.backends.cpu import vectors
from perflab.backends.cpu.compiler import Definition, Routine, from_source
from perflab.backends.cpu.machine import pinned, pointer_at, unroll
from perflab.backends.cpu.types import INTEGERS, PointerType
from perflab.core.identity import loaded_digest
from perflab.loops import program as ir
from perflab.loops.index import Index
from perflab.loops.lowering import lower
from perflab.loops.schedule import Schedule

Spec = TypeVar("Spec")

_PRIMITIVES = (
    "as_wide_as",
    "broadcast",
    "clamp",
    "first_lanes",
    "fma",
    "gather",
    "load",
    "load_even",
    "permute",
    "prefetch",
    "scatter",
    "select",
    "splat",
    "store",
)
# Underscores keep these clear of the names in a nest.
_GLOBALS: dict[str, Any] = {f"_{name}": getattr(vectors, name) for name in _PRIMITIVES} | {
    "_pointer_at": pointer_at,
    "_pinned": pinned,
    "_unroll": unroll,
    "_range": range,
    "_min": min,
    "_inf": math.inf,
    "_nan": math.nan,
}


@dataclass(frozen=True)
class Signature:
    """How a routine takes a nest's buffers, tables and sizes, by name.

    Those in `packed` come through one more parameter, a table of addresses and integers. Or the routine
    first takes a record of the type `record`, whose fields are all the other names. A nest with a parallel loop
    also takes `_part` and `_parts`, and runs that share of the loop.

    Each row of a buffer that is `pinned` gets a register of its own, before the loop that steps along the rows. LLVM
    may be told to `unroll` that loop so many times, which compiles much sooner than writing it out.
    """

    name: str
    parameters: Sequence[str]
    dtype: np.dtype | Mapping[str, np.dtype]
    packed: Sequence[str] = ()
    record: Any = None
    pinned: Sequence[str] = ()
    unroll: int | None = None

    @property
    def all_parameters(self) -> list[str]:
        return [*["_record"] * bool(self.record), *self.parameters, *["_table"] * bool(self.packed)]

    def dtype_of(self, buffer: str) -> np.dtype:
        return self.dtype[buffer] if isinstance(self.dtype, Mapping) else self.dtype


def generated(schedule: Callable[[Spec], Schedule], spec: Spec, signature: Signature) -> Routine:
    """The routine of `schedule(spec)`. Code that is found on disk is not even lowered."""
    return Routine(
        signature.name,
        lambda: f"{spec} {signature} {loaded_digest(schedule)}",
        lambda: definition(lower(schedule(spec)), signature),
    )


def print_program(program: ir.Program, signature: Signature) -> str:
    return _Printer(program).function(signature)


def definition(program: ir.Program, signature: Signature, functions: Mapping[str, Any] = {}) -> Definition:
    """`functions` are those that the program applies, beyond arithmetic."""
    printer = _Printer(program)
    pointers = {name: PointerType(signature.dtype_of(name), printer.width) for name in printer.buffers}
    scope = _GLOBALS | {f"_{name}": function for name, function in functions.items()}
    scope |= {f"_{pointer.element}": pointer for pointer in pointers.values()}
    scope |= {f"_lanes{width}": PointerType("int64", width) for width in printer.other_widths}
    known = pointers | dict.fromkeys([*program.nest.tables, "_table"], INTEGERS) | {"_record": signature.record}
    types = [known.get(name, int64) for name in signature.all_parameters]
    return from_source(printer.function(signature), signature.name, scope), types


class _Printer:
    """Compile time grows with the operators in the source, so each block names its addresses and counts once."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.buffers = {element.buffer.name for nest in program.nests for element in nest.elements}
        widths = {s.lanes.width for s in ir.walk(program.body) if isinstance(s, ir.Visit)}
        widths |= {s.target.lanes.width for s in ir.walk(program.body) if isinstance(s, ir.Store)}
        self.width = max(widths, default=1)
        self.other_widths = widths - {self.width}
        self.lines: list[str] = []
        self.indent = ""
        self.pinned: Sequence[str] = ()
        self.unroll: int | None = None
        self.named: dict[tuple[str, object], str] = {}

    def function(self, signature: Signature) -> str:
        self.pinned, self.unroll = signature.pinned, signature.unroll
        self.block(f"def {signature.name}({', '.join(signature.all_parameters)}):", self.program.body)
        used = self.buffers.union(*(nest.sizes + nest.tables for nest in self.program.nests))
        for name in sorted(used - {*signature.parameters}, reverse=True):
            value = f"_table[{signature.packed.index(name)}]" if signature.packed else f"_record.{name}"
            if name in self.buffers:
                value = f"_{'pointer_at' if signature.packed else 'as_wide_as'}({value}, _{signature.dtype_of(name)})"
            self.lines.insert(1, f"    {name} = {value}")
        return "\n".join([*self.lines, "    return 0", ""])

    def block(self, heading: str, statements: Sequence[ir.Statement]) -> None:
        self.write(heading)
        outside = self.indent, self.named
        self.indent, self.named = self.indent + "    ", dict(self.named)
        for statement in statements:
            match statement:
                case ir.For(name, extent, parallel, body):
                    self.pin_rows(name, body)
                    share = f"({extent}) * _part // _parts, ({extent}) * (_part + 1) // _parts"
                    self.block(f"for {name} in _range({share if parallel else extent}):", body)
                    if self.unroll and not any(isinstance(inner, ir.For) for inner in ir.walk(body)):
                        self.write(f"    _unroll({self.unroll})")
                case ir.IfPositive(room, body):
                    self.block(f"if {room} > 0:", body)
                case ir.Assign(register, value):
                    self.write(f"{register.name} = {self.expression(value)}")
                case ir.Store(target, value):
                    self.write(self.store(target, self.expression(value)))
                case ir.Prefetch(target):
                    self.write(f"_prefetch({self.place(target)})")
        self.indent, self.named = outside

    def pin_rows(self, loop: str, body: Sequence[ir.Statement]) -> None:
        for access in (statement.value for statement in body if isinstance(statement, ir.Assign)):
            if isinstance(access, ir.Access) and access.buffer in self.pinned:
                row = Index(tuple(term for term in access.offset.terms if not Index((term,)).mentions(loop)))
                self.name(access.buffer, row, f"_pinned({access.buffer} + ({row}))")

    def write(self, line: str) -> None:
        self.lines.append(self.indent + line)

    def name(self, kind: str, key: object, text: str) -> str:
        if (kind, key) not in self.named:
            self.named[kind, key] = f"_{kind}_at{len(self.lines)}"
            self.write(f"{self.named[kind, key]} = {text}")
        return self.named[kind, key]

    def expression(self, expression: ir.Expression) -> str:
        match expression:
            case ir.Register(name):
                return name
            case ir.Splat(value, width, like):
                number = repr(value).replace("inf", "_inf").replace("nan", "_nan")
                return f"_splat({self.sized(like, width)}, {number})"
            case ir.Select(flag, chosen, otherwise):
                return f"_select({flag}, {self.expression(chosen)}, {self.expression(otherwise)})"
            case ir.Masked(active, otherwise, lanes):
                return f"_first_lanes({self.count(lanes)}, {self.expression(active)}, {self.expression(otherwise)})"
            case ir.Apply(symbol, operands) if symbol.isidentifier():
                return f"_{symbol}({', '.join(map(self.expression, operands))})"
            case ir.Apply(symbol, operands):
                return "(" + f" {symbol} ".join(map(self.expression, operands)) + ")"
        return self.load(expression)

    def load(self, access: ir.Access) -> str:
        place, count = self.place(access), self.count(access.lanes)
        match access.step.constant:
            case 0 if not access.lanes.limits:
                return f"_broadcast({place})"
            case 1:
                return f"_load({place}, {count})" if access.lanes.limits else f"_load({place})"
            case 2:
                return f"_load_even({place}, {count})"
        return f"_gather({place}, {access.step}, {count})"

    def store(self, access: ir.Access, value: str) -> str:
        place, count = self.place(access), self.count(access.lanes)
        if access.step.constant != 1:
            return f"_scatter({place}, {access.step}, {value}, {count})"
        return f"_store({place}, {value}, {count})" if access.lanes.limits else f"_store({place}, {value})"

    def place(self, access: ir.Access) -> str:
        """A pointer, reached from the nearest one that already has a name, and a constant offset."""
        moving = Index(tuple(term for term in access.offset.terms if term[0]))
        known = [(Index(), access.buffer)]
        known += [
            (at, name) for (kind, at), name in self.named.items() if kind == access.buffer and isinstance(at, Index)
        ]
        start, pointer = min(known, key=lambda entry: len(str(moving - entry[0])) * (moving != entry[0]))
        if access.buffer in self.pinned:
            start, pointer = max((e for e in known if {*e[0].terms} < {*moving.terms}), key=lambda e: len(e[0].terms))
        if start != moving:
            pointer = self.name(access.buffer, moving, f"{pointer} + ({moving - start})")
        return f"{self.sized(pointer, access.lanes.width)}, {access.offset - moving}"

    def sized(self, pointer: str, width: int) -> str:
        return pointer if width == self.width else f"_as_wide_as({pointer}, _lanes{width})"

    def count(self, lanes: ir.Lanes) -> str:
        if not lanes.limits:
            return str(lanes.width)
        limits = ", ".join(map(str, lanes.limits))
        return self.name("count", lanes.limits, limits if len(lanes.limits) == 1 else f"_min({limits})")
