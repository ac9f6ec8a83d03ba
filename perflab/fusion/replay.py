"""The loops of a call that had no effects, kept so that a call like it can skip the function's Python.

Loops pass arrays through numbered slots, the first of which hold the arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from perflab.guards.proxies.nested import leaves, mapped
from perflab.guards.proxies.reads import Reads
from perflab.runtime.state import State

# A longer run of loops is not kept, and its Python runs on every call.
MAX_STAGES = 5000


@dataclass(frozen=True, slots=True)
class View:
    """What `steps` make of a slot's array, without a copy."""

    slot: int
    steps: tuple[Callable[[Any], Any], ...] = ()

    def of(self, slots: Sequence[Any]) -> Any:
        array = slots[self.slot]
        for step in self.steps:
            array = step(array)
        return array


# An array that belongs to the call, or a constant.
Source = View | np.ndarray


class Stage(NamedTuple):
    run: Callable[..., Any]
    arrays: Sequence[Source]


class Tape(Reads):
    """What a run has read, and the loops that it has run.

    `inputs` are the arrays that it did not make, by slot, and `written` the slots of those that it changed.
    """

    def __init__(self, arguments: int) -> None:
        super().__init__()
        self.arguments = self.slots = arguments
        self.stages: list[Stage] = []
        self.allocators: dict[int, Callable[[], Any]] = {}
        self.inputs: dict[int, Any] = {}
        self.written: set[int] = set()

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def add(self, stage: Stage) -> None:
        if len(self.stages) >= MAX_STAGES:
            self.spoil(f"more than {MAX_STAGES:,} loops")
        if not self.obstacle:
            self.stages.append(stage)

    def spoil(self, reason: str) -> None:
        super().spoil(reason)
        self.stages, self.allocators, self.inputs = [], {}, {}


class _Turn(NamedTuple):
    """A stage, with the slots that are allocated before it and freed after it."""

    new: list[int]
    run: Callable[..., Any]
    fetch: Callable[[list[Any]], Sequence[Any]]
    dead: list[int]


class Replay:
    """`values` are a call's arguments. `result` has a `View` for each array in it.

    `repeats` pairs the places of arguments that were one object.
    """

    def __init__(self, tape: Tape, values: Sequence[Any], result: Any) -> None:
        self.stages, self.result, self.allocators = tape.stages, result, tape.allocators
        self.holds = tape.guard.compiled()
        self._cache, self._written, self._inputs = State.cache, tape.written, list(tape.inputs)
        self._others: list[Any] = [tape.inputs.get(slot) for slot in range(len(values), tape.slots)]
        own = [slot for slot in tape.inputs if slot < len(values)]
        arrays = [slot for slot, value in enumerate(values) if any(value is values[each] for each in own)]
        pairs = list(combinations(arrays, 2))
        self.repeats = [(a, b) for a, b in pairs if values[a] is values[b]]
        self._distinct = [pair for pair in pairs if pair not in self.repeats] if tape.tests_identity else []
        self.is_unconditional = not (self._written or self._distinct)

        self._returned = {id(leaf): leaf for leaf in leaves(result) if type(leaf) is View}
        uses = [(place, each) for place, stage in enumerate(tape.stages) for each in stage.arrays if type(each) is View]
        uses += [(len(tape.stages), view) for view in self._returned.values()]
        first, last = {view.slot: at for at, view in reversed(uses)}, {view.slot: at for at, view in uses}
        self._schedule = [_Turn([], stage.run, self._fetcher(stage.arrays, len(values)), []) for stage in tape.stages]
        self._unfilled: list[int] = []
        for slot in first.keys() & tape.allocators.keys():
            (self._schedule[first[slot]].new if first[slot] < len(tape.stages) else self._unfilled).append(slot)
            if last[slot] < len(tape.stages):
                self._schedule[last[slot]].dead.append(slot)
        items = result if type(result) is tuple else ()
        are_whole = len(items) > 1 and all(type(item) is View and not item.steps for item in items)
        self._results = self._fetcher(items, len(values)) if are_whole else None

    def _fetcher(self, sources: Sequence[Source], first_other: int) -> Callable[[list[Any]], Sequence[Any]]:
        """Takes them from the slots, in one step if it can. Constants get slots of their own."""
        if len(sources) < 2 or any(type(each) is View and each.steps for each in sources):
            return lambda slots: [each.of(slots) if type(each) is View else each for each in sources]
        places = []
        for each in sources:
            if type(each) is not View:
                self._others.append(each)
            places.append(each.slot if type(each) is View else first_other + len(self._others) - 1)
        return itemgetter(*places)

    def suits(self, values: Sequence[Any]) -> bool:
        """For arguments with the same shapes, strides and numbers."""
        if self._cache is not State.cache or not self.holds():
            return False
        for a, b in self.repeats:
            if values[a] is not values[b]:
                return False
        if self.is_unconditional:
            return True
        slots = [*values, *self._others]
        for slot in self._written:
            if not slots[slot].flags.writeable:
                return False
            for other in self._inputs:
                if other != slot and np.may_share_memory(slots[slot], slots[other]):
                    return False
        return not any(values[a] is values[b] for a, b in self._distinct)

    def run(self, values: Sequence[Any]) -> Any:
        slots, allocators = [*values, *self._others], self.allocators
        for new, run, fetch, dead in self._schedule:
            for slot in new:
                slots[slot] = allocators[slot]()
            run(*fetch(slots))
            for slot in dead:
                slots[slot] = None
        for slot in self._unfilled:
            slots[slot] = allocators[slot]()
        if self.result is None:
            return None
        if self._results:
            return self._results(slots)
        if type(self.result) is View:
            return self.result.of(slots)
        arrays = {key: view.of(slots) for key, view in self._returned.items()}
        return mapped(lambda leaf: arrays.get(id(leaf), leaf), self.result)
