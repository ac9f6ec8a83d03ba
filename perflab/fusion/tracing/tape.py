"""What a run has read and the loops that it has run, from which a call like it can skip the function's Python.

Loops pass arrays through numbered slots, the first of which hold the arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from perflab.core.guard import Guard, Read
from perflab.fusion.part import Part
from perflab.guards.known import PYTHON_AND_NUMPY

# A longer run of loops is not kept, and its Python runs on every call.
MAX_STAGES = 5000
# A longer container would take too long to check on each call.
MAX_GUARDED_ITEMS = 256


@dataclass(frozen=True, slots=True)
class View:
    """What `steps` make of a slot's array, without a copy."""

    slot: int
    steps: tuple[Callable[[Any], Any], ...] = ()


# An array that belongs to the call, or a constant.
Source = View | np.ndarray


class Stage(NamedTuple):
    """`run` computes the part. It takes the operands and then the outputs."""

    part: Part
    run: Callable[..., Any]
    arrays: Sequence[Source]

    def whole_operands(self, arguments: int) -> tuple[int | np.ndarray, ...] | None:
        """Each as a constant or the place of an argument. None if one is a view, or any other array."""
        operands = self.arrays[: len(self.part.graph.operand_types)]
        if any(isinstance(each, View) and (each.steps or each.slot >= arguments) for each in operands):
            return None
        return tuple(each.slot if isinstance(each, View) else each for each in operands)


class Tape:
    """`obstacle` is the first reason why the function's Python cannot be skipped. Nothing is kept after it.

    `inputs` are the slots of the arrays that the run did not make, and `written` those of them that it changed.
    `outside` has those that are not arguments. `result` has a `View` in place of each array.
    """

    def __init__(self, arguments: int) -> None:
        self.arguments = self.slots = arguments
        self.guard = Guard(PYTHON_AND_NUMPY.immutable_types)
        self.watched: set[tuple[int, Hashable]] = set()
        self.obstacle: str | None = None
        self.tests_identity = False
        self.stages: list[Stage] = []
        self.allocators: dict[int, Callable[[], Any]] = {}
        self.inputs: set[int] = set()
        self.written: set[int] = set()
        self.outside: dict[int, Any] = {}
        self.result: Any = None

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def add(self, stage: Stage) -> None:
        if len(self.stages) >= MAX_STAGES:
            self.spoil(f"more than {MAX_STAGES:,} loops")
        if not self.obstacle:
            self.stages.append(stage)

    def spoil(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason
        self.stages, self.allocators, self.outside = [], {}, {}

    def watch(self, holder: Any, name: Hashable, read: Read, key: Any, label: str) -> None:
        """`read(key)` gives what the holder has under that name."""
        if self._is_new(holder, name):
            self.guard.watch_object(read, key, label)

    def watch_items(self, container: Any) -> None:
        if len(container) > MAX_GUARDED_ITEMS:
            self.spoil(f"a container of more than {MAX_GUARDED_ITEMS} items")
        if self._is_new(container):
            for items in (container, container.values()) if type(container) is dict else (container,):
                self.guard.watch_items(items, f"the items of a {type(container).__name__}")

    def watch_array(self, slot: int, array: Any) -> None:
        """An array from outside is read where it lies, so its values may change."""
        if not self.obstacle:
            self.outside[slot] = array
        if self._is_new(array):
            self.guard.watch_value(attrgetter("shape", "strides", "dtype"), array, "an array's layout")

    def _is_new(self, holder: Any, name: Hashable = None) -> bool:
        if self.obstacle or (id(holder), name) in self.watched:
            return False
        self.watched.add((id(holder), name))
        return True
