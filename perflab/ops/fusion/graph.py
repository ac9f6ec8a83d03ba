"""A traced function: typed steps over numbered operands, with no sizes and no values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    """`function` is NumPy's name for it, "cast", or "operand", whose one argument is an operand's number.

    The arguments of other steps are the numbers of earlier steps, already in the types that it works on.
    """

    function: str
    arguments: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @staticmethod
    def reaching(steps: Sequence[Step], outputs: Sequence[int]) -> tuple[Graph, list[int]]:
        """Only the steps that the outputs need, and the old numbers of the operands that remain."""
        needed = set(outputs)
        for number in range(max(outputs), -1, -1):
            if number in needed and steps[number].function != "operand":
                needed.update(steps[number].arguments)
        places = {number: place for place, number in enumerate(sorted(needed))}
        kept, operands = [], []
        for step in (steps[number] for number in places):
            if step.function == "operand":
                operands.append(step.arguments[0])
                kept.append(step._replace(arguments=(len(operands) - 1,)))
            else:
                kept.append(step._replace(arguments=tuple(places[argument] for argument in step.arguments)))
        return Graph(tuple(kept), tuple(places[number] for number in outputs)), operands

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
