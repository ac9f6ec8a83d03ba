"""Turns views and writes into pure steps, and groups the steps into stages.

An array that the function makes stays a formula until something needs its memory. A write stays pending, and
answers reads of the same view, until another view of its elements is used. So most functions become one group.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from perflab.core.layout import Shape
from perflab.core.problem import Spec
from perflab.fusion.graph import Graph, needed
from perflab.fusion.tracing.recorder import Node, Recorder, is_plain_array, trimmed
from perflab.fusion.tracing.stages import Blank, Break, Part, Source, Stage, View, leaves, slot_of
from perflab.fusion.walk import memory_order, spread, strides_in_order

# Each may need compiling.
MAX_STAGES = 200
# Steps of NumPy's exact search for an element that two views share.
_OVERLAP_WORK = 1000


class Storage:
    """The memory that tracers view: a `node` until it gets a `slot`.

    Its `shadow` has its layout, and shows what a view would cover. It is never read or written.
    """

    __slots__ = "__weakref__", "dtype", "in_c_order", "node", "pending", "shadow", "shape", "slot"

    def __init__(self, shape: Shape, dtype: np.dtype, node: Any = None, slot: Any = None, shadow: Any = None) -> None:
        self.shape, self.dtype, self.node, self.slot, self.shadow = shape, dtype, node, slot, shadow
        self.pending: list[tuple[Window, Node]] = []
        self.in_c_order = False


class Window(NamedTuple):
    """Some view of a storage. With no `steps` it is the whole, and needs no `shadow` of its own."""

    steps: tuple[Callable[[Any], Any], ...] = ()
    shadow: Any = None


# A value, and the slot for a new array of it or the view to write it to.
Entry = tuple[Node, int | View]


class Draft(NamedTuple):
    """A group's values and where they go, before those that nothing reads are dropped."""

    entries: list[Entry]


class MemoryRecorder(Recorder):
    """`arguments` are those of the call. Arrays on a GPU have stand-ins there, whose strides mean nothing.

    `writes` says whether the function's code shows a write in place.
    It is `entangled` once it has written an argument that shares memory with another.
    """

    on_gpu = False
    # Why writes cannot be followed, to any array and to the arguments.
    against_writes: str | None = None
    against_argument_writes: str | None = None
    # If set, it records an argument as it stands at each use.
    read_argument: Callable[[np.ndarray], Node] | None = None

    def __init__(self, arguments: Sequence[Any], writes: bool) -> None:
        super().__init__(arguments)
        self.writes = writes
        self.arguments, self.slots = arguments, len(arguments)
        self.stages: list[Draft | Blank | Break] = []
        self.written: set[int] = set()
        self.entangled = self.has_changed_arguments = False
        self.commits = 0
        self._formulas: WeakValueDictionary[int, Storage] = WeakValueDictionary()
        self._dirty: list[Storage] = []
        self._read: dict[Hashable, Node] = {}
        self._stored: dict[tuple[int, Shape], Node] = {}

    def made(self, node: Node) -> Storage:
        storage = Storage(node.shape, node.dtype, node)
        if self.writes:
            self._formulas[id(storage)] = storage
        return storage

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def add_stage(self, stage: Draft | Blank | Break) -> None:
        if len(self.stages) >= MAX_STAGES:
            raise self.refuse(f"more than {MAX_STAGES} groups")
        self.stages.append(stage)

    def is_argument(self, storage: Storage) -> bool:
        return storage.slot is not None and storage.slot < len(self.arguments)

    def shadow_of(self, storage: Storage, window: Window) -> np.ndarray:
        if storage.shadow is None:
            is_free = storage.node is not None and not storage.in_c_order
            strides = self._natural_strides(storage.node) if is_free else None
            storage.shadow = np.ndarray(storage.shape, storage.dtype, strides=strides)
        return window.shadow if window.steps else storage.shadow

    def read(self, storage: Storage, window: Window) -> Node:
        if storage.node is not None:
            if not window.steps:
                return storage.node
            if _covers_the_same(window.shadow, storage.shadow):
                return storage.node._replace(shape=window.shadow.shape)
            self.give_memory(storage)
        if self.read_argument and self.is_argument(storage):
            return self.read_argument(window.shadow if window.steps else self.arguments[storage.slot])
        shape = window.shadow.shape if window.steps else storage.shape
        if (place := self._clear(storage, window)) is not None:
            return storage.pending[place][1]._replace(shape=shape)
        key = storage.slot, window.steps and (window.shadow.ctypes.data, shape, window.shadow.strides)
        if key not in self._read:
            shadow = window.shadow if window.steps else storage.shadow
            source = View(storage.slot, window.steps) if window.steps else storage.slot
            self._read[key] = self.operand(source, shape, storage.dtype, () if shadow is None else shadow.strides)
        return self._read[key]

    def open_for_writing(self, storage: Storage, window: Window) -> None:
        """Comes before the value is read, since it may end a group."""
        if not self.writes:
            raise self.refuse("a write that the function's code does not show")
        if reason := self.against_writes or (self.against_argument_writes if self.is_argument(storage) else None):
            raise self.refuse(reason)
        if storage.node is not None and (not window.steps or _covers_the_same(window.shadow, storage.shadow)):
            if window.steps and not window.shadow.flags.writeable:
                raise ValueError("the array is read-only")
            return
        shadow = self.shadow_of(storage, window)
        if not shadow.flags.writeable:
            raise ValueError("the array is read-only")
        if not _is_disjoint_from_itself(shadow):
            raise self.refuse("a write to an array whose elements share memory")
        self.give_memory(storage)
        self._clear(storage, window)

    def write(self, storage: Storage, window: Window, value: Any) -> None:
        shape = window.shadow.shape if window.steps else storage.shape
        node = self.broadcast(self.cast(value, storage.dtype), shape)
        if storage.node is not None:
            if self.has_other_orders:
                self.shadow_of(storage, window)  # an update in place keeps the layout, whatever it reads
            storage.node = node._replace(shape=storage.shape)
            return
        if (place := self._clear(storage, window)) is not None:
            del storage.pending[place]
        storage.pending.append((window, node))
        self._dirty += [storage] * (storage not in self._dirty)
        if self.is_argument(storage):
            self.written.add(storage.slot)
            self.entangled = self.entangled or are_entangled(self.arguments, [storage.slot])
            if self.entangled:
                self.commit()

    def source_of(self, storage: Storage, window: Window) -> View:
        """For a library to read."""
        self.give_memory(storage)
        if storage.pending:
            self.commit()
        return View(storage.slot, window.steps)

    def give_memory(self, storage: Storage) -> None:
        if storage.node is not None:
            self.shadow_of(storage, Window())
            self._emit([self._settled(storage)])

    def stored(self, node: Node) -> Node:
        if (node.step, node.shape) not in self._stored:
            self._emit([self._temporary(node)])
        return self._stored[node.step, node.shape]

    def commit(self) -> None:
        """Makes the pending writes. A formula that reads what they change is worked out in the same group."""
        changed = self._sharing({storage.slot for storage in self._dirty})
        stale = [s for s in self._formulas.values() if s.node is not None and self._slots_read(s.node) & changed]
        nodes = {(s.node.step, s.node.shape): s.node for s in stale}
        self.has_changed_arguments |= any(map(self.is_argument, self._dirty))
        self._emit([self._temporary(node) for key, node in nodes.items() if key not in self._stored], self._writes())
        for storage in stale:
            storage.node = self._stored[storage.node.step, storage.node.shape]
        self._read.clear()
        self.commits += 1

    def finish(self, results: Sequence[Storage]) -> list[Stage]:
        """The stages that the results, and the writes to the arguments, need."""
        formulas = [storage for storage in dict.fromkeys(results) if storage.node is not None]
        self._emit([*map(self._settled, formulas)], self._writes())
        wanted, stages = {*range(len(self.arguments)), *(storage.slot for storage in results)}, list[Stage]()
        for stage in reversed(self.stages):
            if isinstance(stage, Draft):
                if entries := [entry for entry in stage.entries if slot_of(entry[1]) in wanted]:
                    stages.append(part := self.part_of(entries))
                    wanted.update(map(slot_of, part.operands))
            elif isinstance(stage, Break):
                stages.append(stage)
                wanted.update(leaf.slot for leaf in leaves(stage.arguments) if type(leaf) is View)
            elif stage.slot in wanted:
                stages.append(stage)
        return stages[::-1]

    def part_of(self, entries: Sequence[Entry]) -> Part:
        nodes = [node for node, _ in entries]
        graph, numbers = Graph.reaching(self.steps, [node.step for node in nodes])
        shapes, domain = tuple(self.layouts[number][0] for number in numbers), nodes[0].domain
        shape = domain.shape if domain else trimmed(nodes[0].shape)
        shape = _padded(shape, max(len(each) for each in (shape, *shapes, *(node.shape for node in nodes))))
        outputs = [
            output.then(methodcaller("reshape", _padded(node.shape, len(shape))))
            if isinstance(output, View) and len(node.shape) != len(shape)
            else output
            for node, output in entries
        ]
        kept = frozenset(place for place, node in enumerate(nodes) if trimmed(node.shape) != trimmed(shape))
        axes = tuple(len(shape) + axis for axis in domain.axes) if domain else ()
        return Part(graph, tuple(self.operands[n] for n in numbers), shape, tuple(outputs), axes, kept, shapes)

    def _clear(self, storage: Storage, window: Window) -> int | None:
        """The place of a pending write to this very view. One that covers only part of it is made first."""
        for place, (other, _) in enumerate(storage.pending):
            if not (window.steps or other.steps):
                return place
            a, b = self.shadow_of(storage, window), self.shadow_of(storage, other)
            if _covers_the_same(a, b):
                return place
            if overlap(a, b):
                self.commit()
                break
        return None

    def _writes(self) -> list[Entry]:
        writes: list[Any] = [(node, View(s.slot, window.steps)) for s in self._dirty for window, node in s.pending]
        while self._dirty:
            self._dirty.pop().pending = []
        return writes

    def _settled(self, storage: Storage) -> Entry:
        """Gives a formula its slot. The loop itself makes the array, unless its layout or rank must be another."""
        node, storage.slot = storage.node, self.new_slot()
        is_fixed = storage.shadow is not None or (storage.in_c_order and self.has_other_orders)
        if is_blank := is_fixed or self._rank_of(node) > len(node.shape):
            self.add_stage(Blank(storage.slot, Spec.of(self.shadow_of(storage, Window()))))
        storage.node = None
        return node, View(storage.slot) if is_blank else storage.slot

    def _rank_of(self, node: Node) -> int:
        """That of the loop which computes it."""
        rank = max(len(node.shape), len(node.domain.shape) if node.domain else 0)
        if all(len(shape) <= rank for shape, _ in self.layouts):
            return rank
        return max(rank, *(len(self.layouts[number][0]) for number in self._operands_read(node)))

    def _group_of(self, node: Node) -> Hashable:
        return node.domain or trimmed(node.shape), self._rank_of(node)

    def _temporary(self, node: Node) -> Entry:
        storage = Storage(node.shape, node.dtype, node)
        strides, entry = self._natural_strides(node), self._settled(storage)
        self._stored[node.step, node.shape] = self.operand(storage.slot, node.shape, node.dtype, strides)
        return entry

    def _emit(self, entries: Sequence[Entry], writes: Sequence[Entry] = ()) -> None:
        """All values are as they were before any of the `writes`. So a group may have to be worked out early."""
        written = {slot_of(output) for _, output in writes}
        groups: dict[object, list[Entry]] = {}
        for entry in (*entries, *writes):
            groups.setdefault(self._group_of(entry[0]), []).append(entry)
        changed: set[int | None] = set()
        drafts: list[Draft] = []
        for group in groups.values():
            if changed and any(self._slots_read(node) & changed for node, _ in group):
                self.add_stage(Draft([self._temporary(n) if slot_of(o) in written else (n, o) for n, o in group]))
                drafts += [Draft([(self.stored(node), output)]) for node, output in group if slot_of(output) in written]
            else:
                drafts.append(Draft(group))
            changed |= self._sharing(written & {slot_of(output) for _, output in group})
        for draft in drafts:
            self.add_stage(draft)

    def _sharing(self, slots: set[int | None]) -> set[int | None]:
        """All that a write to these may change."""
        return slots | {*range(len(self.arguments))} if slots and self.entangled else slots

    def _operands_read(self, node: Node) -> list[int]:
        steps = (self.steps[number] for number in needed(self.steps, [node.step]))
        return [step.arguments[0] for step in steps if step.function == "operand"]

    def _slots_read(self, node: Node) -> set[int | None]:
        sources: list[Source] = [self.operands[number] for number in self._operands_read(node)]
        return {*map(slot_of, sources)}

    def _natural_strides(self, node: Node) -> Shape:
        """Its axes lie in the order of those that it reads."""
        shape, order = node.shape, list(range(len(node.shape)))
        if self.has_other_orders:
            layouts = [self.layouts[number] for number in self._operands_read(node)]
            shape = _padded(shape, max(len(shape), *(len(own) for own, _ in layouts)))
            order = memory_order(shape, [spread(shape, *layout) for layout in layouts if layout[1]])
        return tuple(step * node.dtype.itemsize for step in strides_in_order(shape, order))[
            len(shape) - len(node.shape) :
        ]


def are_entangled(values: Sequence[Any], written: Sequence[int] | set[int]) -> bool:
    """Whether a write to one of these arguments could change another."""
    for place in written:
        for other, value in enumerate(values):
            if other != place and is_plain_array(value) and np.may_share_memory(values[place], value):
                return True
    return False


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def _covers_the_same(a: np.ndarray, b: np.ndarray) -> bool:
    """Element for element, once they are broadcast together."""
    moves = [[step for length, step in zip(each.shape, each.strides, strict=True) if length != 1] for each in (a, b)]
    return trimmed(a.shape) == trimmed(b.shape) and moves[0] == moves[1] and a.ctypes.data == b.ctypes.data


def overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _is_disjoint_from_itself(array: np.ndarray) -> bool:
    """Each axis must step past all that the shorter steps reach."""
    reach = array.itemsize
    for step, length in sorted((abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1):
        if step < reach:
            return math.prod(array.shape) == 0
        reach += step * (length - 1)
    return True
