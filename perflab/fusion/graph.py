"""A traced function: typed steps over numbered operands, with no sizes and no values."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

TRANSCENDENTAL = frozenset(
    {
        "exp",
        "exp2",
        "expm1",
        "log",
        "log2",
        "log10",
        "log1p",
        "sin",
        "cos",
        "tan",
        "arcsin",
        "arccos",
        "arctan",
        "arctan2",
        "sinh",
        "cosh",
        "tanh",
        "arcsinh",
        "arccosh",
        "arctanh",
        "cbrt",
        "hypot",
        "power",
        "power_by_scalar",
        "logaddexp",
        "erf",
        "erfc",
        "ndtr",
        "expit",
        "gelu",
        "gelu_tanh",
        "mish",
        "silu",
    }
)
# Each gives the position of an extreme, counted in C's order over the reduced axes.
POSITION_REDUCTIONS = {"argmax": "max", "argmin": "min"}
# Over the axes that the graph's problem names.
REDUCTIONS = frozenset({"sum", "compensated_sum", "max", "min", *POSITION_REDUCTIONS})


class Step(NamedTuple):
    """`function` is NumPy's name for it, "cast", or "operand", whose one argument is an operand's number.

    The arguments of other steps are the numbers of earlier steps, already in the types that it works on.
    """

    function: str
    arguments: tuple[int, ...]
    dtype: np.dtype


def needed(steps: Sequence[Step], wanted: Iterable[int], known: Collection[int] = ()) -> list[int]:
    """In order, the steps that lead to those `wanted`, as far back as the operands and those `known`."""
    found = set(wanted)
    for number in range(max(found, default=-1), -1, -1):
        if number in found and number not in known and steps[number].function != "operand":
            found.update(steps[number].arguments)
    return sorted(found)


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def reaching(steps: Sequence[Step], outputs: Sequence[int]) -> tuple[Graph, list[int]]:
        """Only the steps that the outputs need, and the old numbers of the operands that remain."""
        places = {number: place for place, number in enumerate(needed(steps, outputs))}
        kept, operands = [], []
        for step in (steps[number] for number in places):
            if step.function == "operand":
                operands.append(step.arguments[0])
                kept.append(step._replace(arguments=(len(operands) - 1,)))
            else:
                kept.append(step._replace(arguments=tuple(places[argument] for argument in step.arguments)))
        return Graph(tuple(kept), tuple(places[number] for number in outputs)), operands

    def needed(self, wanted: Iterable[int], known: Collection[int] = ()) -> list[int]:
        return needed(self.steps, wanted, known)

    def varying(self, operands: Collection[int]) -> set[int]:
        """The steps that change along the reduced axis, or along a row, if these operands do."""
        found: set[int] = set()
        for number, (function, arguments, _) in enumerate(self.steps):
            sources = operands if function == "operand" else found
            if function not in REDUCTIONS and any(argument in sources for argument in arguments):
                found.add(number)
        return found

    @cached_property
    def reductions(self) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.function in REDUCTIONS]

    @cached_property
    def operand_types(self) -> list[np.dtype]:
        return [step.dtype for step in self.steps if step.function == "operand"]

    @cached_property
    def output_types(self) -> list[np.dtype]:
        return [self.steps[number].dtype for number in self.outputs]

    def __str__(self) -> str:
        lines = []
        for at, (function, arguments, dtype) in enumerate(self.steps):
            names = ", ".join(f"v{number}" for number in arguments)
            lines.append(
                f"v{at}: {dtype} = " + (f"in{arguments[0]}" if function == "operand" else f"{function}({names})")
            )
        return "\n".join([*lines, f"return {', '.join(f'v{number}' for number in self.outputs)}"])
