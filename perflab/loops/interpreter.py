"""Runs a lowered program in NumPy and checks every access. This defines what a program means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from perflab.loops import program as ir
from perflab.loops.index import Index


class Visit(NamedTuple):
    """One vector statement, as `visits` gives it.

    Args:
        points: For each active lane, the value of each axis.
        width: The lanes in the vector, counting any that a mask leaves idle.

    Example:
        >>> Visit(points=[{"x": 48}, {"x": 49}], width=16).width
        16
    """

    points: list[dict[str, int]]
    width: int


def run_program(
    program: ir.Program, arrays: Mapping[str, np.ndarray], sizes: Mapping[str, int] | None = None
) -> list[Visit]:
    """Run on flat arrays, the output among them, and return the visits in order."""
    machine = _Machine(arrays, dict(sizes or {}), arrays[program.nest.output.buffer.name].dtype)
    with np.errstate(all="ignore"):
        machine.run(program.body)
    return machine.visits


def _fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    # A float32 product is exact in float64; a float64 one needs fractions.
    result = a.astype(np.float64) * b + c
    if a.dtype == np.float64:
        for lane in np.flatnonzero(np.isfinite(result)):
            result[lane] = float(Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane]))
    return result.astype(a.dtype)


_ARITHMETIC = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "exp": np.exp, "maximum": np.maximum}


class _Machine:
    def __init__(self, arrays: Mapping[str, np.ndarray], integers: dict[str, int], dtype: np.dtype) -> None:
        self.arrays, self.integers, self.dtype = arrays, integers, dtype
        self.registers: dict[ir.Register, np.ndarray] = {}
        self.visits: list[Visit] = []

    def run(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.For(name, extent, _, body):
                    for counter in range(self.integer(extent)):
                        self.integers[name] = counter
                        self.run(body)
                case ir.IfPositive(room, body) if self.integer(room) > 0:
                    self.run(body)
                case ir.Assign(register, value):
                    self.registers[register] = self.vector(value)
                case ir.Store(target, value):
                    places = self.places(target)
                    self.arrays[target.buffer][places] = self.vector(value)[: len(places)]
                case ir.Visit(point, lanes):
                    columns = [self.lane_values(first, step, lanes) for first, step in point.values()]
                    points = [dict(zip(point, row, strict=True)) for row in zip(*columns, strict=True)]
                    self.visits.append(Visit(points, lanes.width))

    def vector(self, expression: ir.Expression) -> np.ndarray:
        match expression:
            case ir.Register():
                return self.registers[expression]
            case ir.Splat(value, width):
                return np.full(width, value, self.dtype)
            case ir.Select(flag, chosen, otherwise):
                return self.vector(chosen if self.integer(flag) else otherwise)
            case ir.Apply("fma", operands):
                return _fused_multiply_add(*map(self.vector, operands))
            case ir.Apply(symbol, operands):
                return _ARITHMETIC[symbol](*map(self.vector, operands))
        assert isinstance(expression, ir.Access)
        places = self.places(expression)
        lanes = np.zeros(expression.lanes.width, self.dtype)
        lanes[: len(places)] = self.arrays[expression.buffer][places]
        return lanes

    def places(self, access: ir.Access) -> list[int]:
        places = self.lane_values(access.offset, access.step, access.lanes)
        return [self.checked(access.buffer, place) for place in places]

    def lane_values(self, first: Index, step: Index, lanes: ir.Lanes) -> list[int]:
        start, spacing = self.integer(first), self.integer(step)
        return [start + lane * spacing for lane in range(min([lanes.width, *map(self.integer, lanes.limits)]))]

    def integer(self, index: Index) -> int:
        return index.evaluate(self.integers, lambda name, at: int(self.arrays[name][self.checked(name, at)]))

    def checked(self, name: str, place: int) -> int:
        if not 0 <= place < len(self.arrays[name]):
            raise IndexError(f"{name}[{place}] is outside its {len(self.arrays[name])} elements")
        return place
