"""The loops of a call that had no effects, run again for a call like it without the function's Python."""

import sys
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from perflab.fusion.arguments import Arguments, view_if_plain
from perflab.fusion.tracing.nested import leaves, mapped
from perflab.fusion.tracing.tape import Source, Tape, View
from perflab.runtime.state import State
from perflab.runtime.tensors import is_tensor


class Replay:
    """For arguments on the host, with the same shapes, strides and numbers as those that made the tape."""

    def __init__(self, tape: Tape, arguments: Arguments) -> None:
        self.tape, self.holds, self.on_tensors = tape, tape.guard.compiled(), arguments.library == "torch"
        self._cache, values = State.cache, arguments.values
        self._others = [tape.outside.get(slot) for slot in range(len(values), tape.slots)]
        arrays = [values[slot] for slot in tape.inputs if slot < len(values)]
        places = [place for place, value in enumerate(values) if any(value is each for each in arrays)]
        # Arguments that were one object were read as one. Those that were not matter only to a function that asks.
        pairs = [(a, b, values[a] is values[b]) for a, b in combinations(places, 2)]
        self._identities = [(a, b, is_one) for a, b, is_one in pairs if is_one or tape.tests_identity]
        self.is_unconditional = not tape.written and all(is_one for _, _, is_one in self._identities)

        self._returned = {id(leaf): leaf for leaf in leaves(tape.result) if type(leaf) is View}
        self._returns_just_them = type(tape.result) is tuple and [*map(id, tape.result)] == [*self._returned]
        uses = ((each, at) for at, stage in enumerate(tape.stages) for each in stage.arrays)
        last_use = {each.slot: at for each, at in uses if type(each) is View}
        # Each stage, with the slots that are freed after it.
        self._schedule = [(stage.run, stage.arrays, list[int]()) for stage in tape.stages]
        for slot in last_use.keys() - {view.slot for view in self._returned.values()}:
            self._schedule[last_use[slot]][2].append(slot)

    def slots_for(self, values: Sequence[Any]) -> list[Any] | None:
        """None if it does not suit these arguments, or if something that the function read has changed."""
        if self._cache is not State.cache or not self.holds():
            return None
        for a, b, is_one in self._identities:
            if (values[a] is values[b]) is not is_one:
                return None
        slots: list[Any] = [*values, *self._others]
        for place, value in enumerate(values) if self.on_tensors else ():
            if is_tensor(value):
                slots[place] = view_if_plain(value, False)
                if slots[place] is None:
                    return None
        for slot in self.tape.written:
            if not slots[slot].flags.writeable:
                return None
            for other in self.tape.inputs:
                if other != slot and np.may_share_memory(slots[slot], slots[other]):
                    return None
        return slots

    def run(self, slots: list[Any]) -> Any:
        for run, sources, freed in self._schedule:
            run(*self._arrays(sources, slots))
            for slot in freed:
                slots[slot] = None
        if (result := self.tape.result) is None:
            return None
        arrays = self._arrays(self._returned.values(), slots)
        if self.on_tensors:
            arrays = [*map(sys.modules["torch"].from_numpy, arrays)]
        if type(result) is View:
            return arrays[0]
        if self._returns_just_them:
            return tuple(arrays)
        made = dict(zip(self._returned, arrays, strict=True))
        return mapped(lambda leaf: made.get(id(leaf), leaf), result)

    def _arrays(self, sources: Iterable[Source], slots: list[Any]) -> list[Any]:
        """A slot gets its memory when it is first used."""
        arrays = []
        for source in sources:
            array: Any = source
            if type(source) is View:
                if (array := slots[source.slot]) is None:
                    array = slots[source.slot] = self.tape.allocators[source.slot]()
                for step in source.steps:
                    array = step(array)
            arrays.append(array)
        return arrays
