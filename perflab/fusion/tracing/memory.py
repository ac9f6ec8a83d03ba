"""Lazy arrays, the writes that wait to be made, and the groups that compute them.

An array that the function makes stays a formula until something needs its memory. A write stays pending, and answers
reads of the same view, until another view of its elements is used. Views are real ones, so their addresses show what
overlaps, whichever names they were reached by. Every step reads memory as it is before the pending writes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import numpy as np

from perflab.backends.cpu.memory import output_allocator
from perflab.backends.cuda import arrays
from perflab.core.layout import Shape
from perflab.fusion.arguments import Arguments
from perflab.fusion.graph import Graph, Step, needed
from perflab.fusion.part import Part
from perflab.fusion.tracing.nested import leaves
from perflab.fusion.tracing.recorder import SCALAR_TYPES, Node, Recorder, Unsupported, checked, trimmed
from perflab.fusion.tracing.scope import users_frame
from perflab.fusion.tracing.tape import Source, Stage, Tape, View
from perflab.runtime.arrays import is_addressable
from perflab.runtime.tensors import cuda_tensor

# Compiling takes some milliseconds a step. A loop in the function ends its group at the first of these, and any code at
# the second.
LOOP_STEPS, MAX_STEPS = 128, 1000
# Steps of NumPy's exact search for an element that two views share.
_OVERLAP_WORK = 1000


class Storage:
    """What an array shares with its views. It `is_private` while only lazy arrays can reach its memory.

    It `is_traced` if it is an argument, or is computed from one.
    """

    __slots__ = "__weakref__", "is_private", "is_traced", "slot"

    def __init__(self, slot: int, is_private: bool) -> None:
        self.slot, self.is_private, self.is_traced = slot, is_private, False


class Array:
    """A formula in `node`, until it has `memory`: a NumPy or CuPy array, which `steps` make of its storage's.

    `is_scalar` marks a NumPy scalar, which is what a ufunc makes of 0-d arrays, and which `+=` does not change.
    One with a `mask` stands for what that selects. Until it is taken, it has values for every element, selected or not.
    """

    __slots__ = "__weakref__", "is_scalar", "mask", "memory", "node", "scalar", "steps", "storage", "tensor"

    def __init__(self, storage: Storage, node: Any = None, memory: Any = None) -> None:
        self.storage, self.node, self.memory, self.is_scalar = storage, node, memory, False
        self.steps: tuple[Callable[[Any], Any], ...] = ()
        self.mask: Array | None = None
        # What other code has been given in place of the memory.
        self.tensor: Any = None
        self.scalar: Any = None

    @property
    def shape(self) -> Shape:
        return (self.node or self.memory).shape

    @property
    def dtype(self) -> np.dtype:
        return (self.node or self.memory).dtype

    @property
    def source(self) -> View:
        return View(self.storage.slot, self.steps)


class _Operand(NamedTuple):
    memory: Any
    source: Source


class _Write(NamedTuple):
    """It `is_first` if nothing has read its memory, so that it can be made at any time.

    `storage` is weak, since a write to private memory is dropped with the last array that could read it.
    """

    node: Node
    target: _Operand
    is_first: bool
    storage: Callable[[], Storage | None]
    site: Hashable = None


# Runs a part on its operands and outputs, and gives a function that does so on others like them.
Compute = Callable[[Part, list[Any]], Callable[..., Any]]


class Memory(Recorder):
    """An error that leaves it `is_computing` is not the fault of the operation that was being recorded."""

    def __init__(self, arguments: Arguments, compute: Compute) -> None:
        super().__init__(arguments.values)
        self.tape, self.compute = Tape(len(arguments.values)), compute
        self.library, self.on_gpu = arguments.library, arguments.on_gpu
        # In the other libraries, a single element is an array too.
        self.has_scalars = self.library == "numpy"
        self._operands: list[_Operand] = []
        self._formulas: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._pending: list[_Write] = []
        self._read: dict[Hashable, Node] = {}
        self._stored: dict[tuple[int, Shape], Node] = {}
        self._flushes, self.is_computing = 0, False
        self._sites: set[Hashable] = set()
        self._loop_site: Hashable = None

    def new(self, node: Node, scalar: bool = False) -> Array:
        """`scalar` says that NumPy would give a scalar in place of a 0-d array."""
        if node.strides:
            node = node.shaped(node.shape, node.dense_strides)
        array = Array(Storage(self.tape.new_slot(), is_private=True), node)
        array.is_scalar = scalar and self.has_scalars and not node.shape
        self._formulas[id(array)] = array
        return array

    def copy(self, array: Array, scalar: bool = False, in_c_order: bool = False) -> Array:
        node = self.read(array)
        return self.new(node.shaped(node.shape) if in_c_order else node, scalar)

    def view(self, array: Array, step: Callable[[Any], Any]) -> Array:
        if array.is_scalar:
            array = self.copy(array)
        view = Array(array.storage, memory=step(self.memory_of(array)))
        view.steps = (*array.steps, step)
        return view

    def memory_of(self, array: Array, is_filled: bool = True) -> Any:
        """A formula gets memory here, and its values when they are needed."""
        if array.node:
            array.memory = self._allocated(array.node, array.storage.slot)
            node, array.node = array.node, None
            del self._formulas[id(array)]
            if is_filled:
                self._pending.append(_Write(node, _Operand(array.memory, array.source), True, ref(array.storage)))
        return array.memory

    def public(self, array: Array) -> Any:
        """What a lazy array is to other code, whether or not it has its values yet."""
        whole = self.memory_of(array)
        if self.library != "torch":
            return whole[()] if array.is_scalar else whole
        if array.tensor is None:
            array.tensor = cuda_tensor(whole) if self.on_gpu else sys.modules["torch"].from_numpy(whole)
        return array.tensor

    def constant(self, array: np.ndarray) -> Node:
        return self._operand(_Operand(array, array))

    def stored(self, node: Node) -> Node:
        if (node.step, node.shape) not in self._stored:
            write = self._temporary(node)
            self._run([write])
            self._stored[node.step, node.shape] = self._operand(write.target)
        return self._stored[node.step, node.shape]

    def read(self, value: Any) -> Any:
        """A node, or a scalar as it is. This may flush, which outdates the nodes that were read before."""
        if type(value) is not Array:
            return value if value is None or type(value) in SCALAR_TYPES else self._copied(value)
        if value.node:
            return value.node
        memory = value.memory
        checked(memory.dtype)
        if (place := self._make_way(memory)) is not None:
            return self._pending[place].node.shaped(memory.shape, memory.strides)
        key = value.storage.slot, _address(memory) if value.steps else 0, memory.shape, memory.strides
        if key not in self._read:
            self._read[key] = self._operand(_Operand(memory, value.source))
        return self._read[key]

    def read_all(self, values: Sequence[Any]) -> list[Any]:
        while True:
            flushes, nodes = self._flushes, [self.read(value) for value in values]
            if flushes == self._flushes:
                return nodes

    def assign(self, target: Array, value: Any) -> None:
        """As `target[...] = value` does, for a lazy array or a value of the target's type."""
        if target.node:
            node = self._fitted(self.read(value), target)
            target.node = node.shaped(node.shape, target.node.strides)
            return
        memory, storage, site = target.memory, target.storage, _site()
        self.check_writable(target)
        spared = value if type(value) is Array else None
        # A loop that writes to one part of an array after another takes a group for each, and so reuses it.
        for write in self._pending:
            if write.site == site and write.storage() is storage and not _is_the_same(write.target.memory, memory):
                self.flush(spared)
                break
        self._make_way(memory, spared)
        node, is_first = self._fitted(self.read(value), target), False
        if (place := self._make_way(memory)) is not None:
            is_first = self._pending.pop(place).is_first
        holder = ref(storage) if storage.is_private else lambda: storage
        self._pending.append(_Write(node, _Operand(memory, target.source), is_first, holder, site))
        if storage.slot in self.tape.inputs:
            self.tape.written.add(storage.slot)

    @staticmethod
    def check_writable(target: Array) -> None:
        array = target.memory
        checked(array.dtype)
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError("the array is read-only")
        if not is_addressable(array):
            raise Unsupported("a write to an array that is unaligned, or in another byte order")
        # Each axis must step past all that the shorter steps reach.
        reach = array.itemsize
        for step, length in sorted((abs(step), n) for step, n in zip(array.strides, array.shape, strict=True) if n > 1):
            if step < reach and array.size:
                raise Unsupported("a write to an array whose elements share memory")
            reach += step * (length - 1)

    def prepare(self, view: Array) -> None:
        """Ends the group now if reading this view would, since formulas that are made in between would be stored."""
        for write in self._pending:
            target = write.target.memory
            if not write.is_first and overlap(target, view.memory) and not _is_the_same(target, view.memory):
                return self.flush()

    def end_long_group(self) -> None:
        """A loop is cut at the same place each time, so that its groups are all one graph."""
        if len(self.steps) < LOOP_STEPS:
            return
        site = _site()
        if site == self._loop_site or site in self._sites or len(self.steps) >= MAX_STEPS:
            self._loop_site = site
            self.flush()
        else:
            self._sites.add(site)

    def flush(self, spared: Array | None = None) -> None:
        """Computes every live array, and makes every write. The formula that is `spared` stays one if it can."""
        if spared and not self._outlasts_writes(spared):
            spared = None
        for array in list(self._formulas.values()):
            if array is not spared:
                self.memory_of(array)
        writes, self._pending = self._pending, []
        self._emit([write for write in writes if write.storage()])
        self._flushes += 1
        self._read, self._stored = {}, {}
        if not spared:
            self.steps, self._operands, self._seen, self._sites = [], [], {}, set()

    def elements_of(self, array: Array) -> Iterator[Any]:
        """Of a computed array of one axis, each read when its turn comes."""
        for element in array.memory:
            yield element
            if self._pending:
                self.flush()

    def drop_writes(self) -> None:
        """Those to memory that the caller can see."""
        self._pending = [write for write in self._pending if (storage := write.storage()) and storage.is_private]

    def _outlasts_writes(self, array: Array) -> bool:
        if not array.node or len(self.steps) >= LOOP_STEPS:
            return False
        operands = self._memory_read([array.node])
        return not any(overlap(write.target.memory, each) for write in self._pending for each in operands)

    def _make_way(self, memory: Any, spared: Array | None = None) -> int | None:
        """The place of a pending write to this very view. Any that covers only part of it is made first."""
        for place, write in enumerate(self._pending):
            if write.target.memory is memory:
                return place
            if overlap(write.target.memory, memory):
                if _is_the_same(write.target.memory, memory):
                    return place
                if write.is_first:
                    self._emit([self._pending.pop(place)])
                else:
                    self.flush(spared)
                break
        return None

    def _fitted(self, value: Any, target: Array) -> Node:
        node = self.cast(value, target.dtype)
        if len(node.shape) > len(target.shape):
            node = node.shaped(trimmed(node.shape))
        return self.broadcast(node, target.shape)

    def _copied(self, value: Any) -> Node:
        """A list, or an array that is not lazy, as it stands now."""
        if type(value) is np.ndarray:
            self.tape.spoil("an array that is copied when it is read")
        elif type(value) not in (list, tuple) or not all(type(leaf) in SCALAR_TYPES for leaf in leaves(value)):
            raise Unsupported(f"an operand of type {type(value).__name__}")
        return self.constant(np.array(value, order="C"))

    def _operand(self, operand: _Operand) -> Node:
        memory = operand.memory
        dtype = checked(memory.dtype)
        node = Node(self._append(Step("operand", (len(self._operands),), dtype)), memory.shape, dtype)
        self._operands.append(operand)
        return node.shaped(memory.shape, memory.strides) if memory.ndim > 1 else node

    def _allocated(self, node: Node, slot: int) -> Any:
        allocate = _allocator(node.shape, node.dtype, node.strides, self.on_gpu)
        if not self.tape.obstacle:
            self.tape.allocators[slot] = allocate
        return allocate()

    def _temporary(self, node: Node) -> _Write:
        slot = self.tape.new_slot()
        return _Write(node, _Operand(self._allocated(node, slot), View(slot)), True, lambda: None)

    def _emit(self, writes: Sequence[_Write]) -> None:
        """Makes them as if at once. One that would spoil what is yet to be read goes through a temporary."""
        self.is_computing = True
        by_shape: dict[Hashable, list[_Write]] = {}
        for write in writes:
            by_shape.setdefault(write.node.domain or trimmed(write.node.shape), []).append(write)
        groups = sorted(by_shape.values(), key=lambda group: not all(write.is_first for write in group))
        delayed: list[_Write] = []
        for number, group in enumerate(groups):
            if not all(write.is_first for write in group):
                own = self._memory_read([write.node for write in group])
                later = self._memory_read([write.node for other in groups[number + 1 :] for write in other])
                for place, write in enumerate(group):
                    target = write.target.memory
                    is_read_shifted = any(overlap(target, each) and not _is_the_same(target, each) for each in own)
                    if is_read_shifted or any(overlap(target, each) for each in later):
                        group[place] = self._temporary(write.node)
                        delayed.append(write._replace(node=self._operand(group[place].target)))
            self._run(group)
        for write in delayed:
            self._run([write])
        self.is_computing = False

    def _run(self, writes: Sequence[_Write]) -> None:
        nodes, domain = [write.node for write in writes], writes[0].node.domain
        if 0 in nodes[0].shape:
            return
        graph, numbers = Graph.reaching(self.steps, [node.step for node in nodes])
        given = [*(self._operands[number] for number in numbers), *(write.target for write in writes)]
        shape = domain.shape if domain else trimmed(nodes[0].shape)
        kept = frozenset(place for place, node in enumerate(nodes) if trimmed(node.shape) != shape)
        shape = (1,) * (max(each.memory.ndim for each in given) - len(shape)) + shape
        part = Part(graph, shape, tuple(len(shape) + axis for axis in domain.axes) if domain else (), kept)
        run = self.compute(part, [each.memory for each in given])
        self.tape.add(Stage(part, run, [each.source for each in given]))

    def _memory_read(self, nodes: Sequence[Node]) -> list[Any]:
        steps = (self.steps[number] for number in needed(self.steps, [node.step for node in nodes]))
        operands = (self._operands[step.arguments[0]] for step in steps if step.function == "operand")
        return [operand.memory for operand in operands if type(operand.source) is View]


@lru_cache(1024)
def _allocator(shape: Shape, dtype: np.dtype, strides: Shape, on_gpu: bool) -> Callable[[], Any]:
    steps = Node(0, shape, dtype, None, strides).dense_strides
    return partial(arrays.empty, shape, dtype, steps) if on_gpu else output_allocator(shape, dtype, steps)


def _site() -> Hashable:
    frame = users_frame()
    return frame and (id(frame.f_code), frame.f_lasti)


def _address(array: Any) -> int:
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr


def _is_the_same(a: Any, b: Any) -> bool:
    """Element for element, once they are broadcast together."""
    if a.dtype != b.dtype or a.size != b.size or _address(a) != _address(b) or trimmed(a.shape) != trimmed(b.shape):
        return False
    moves = [[step for length, step in zip(each.shape, each.strides, strict=True) if length != 1] for each in (a, b)]
    return moves[0] == moves[1]


def overlap(a: Any, b: Any) -> bool:
    if not isinstance(a, np.ndarray):
        return arrays.may_overlap(a, b)
    try:
        return np.shares_memory(a, b, _OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
