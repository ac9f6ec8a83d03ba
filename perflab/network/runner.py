"""A planned pass: its jobs, and the workspaces that they run in."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.chain import Chain, Team
from perflab.backends.cpu.memory import aligned_empty, output_allocator
from perflab.backends.cpu.pool import current_target
from perflab.network.bands import banded
from perflab.network.buffers import arrange, extent, lifetimes
from perflab.network.choice import Choice
from perflab.network.gates import with_prologues
from perflab.network.linking import Link, Store, links_of
from perflab.network.nodes import Foreign, Network, Node
from perflab.network.placement import Placement
from perflab.network.plan import Step, steps_of_node
from perflab.network.values import Value, steps_of


class Library(NamedTuple):
    """The library whose tensors a pass takes and gives. Neither conversion copies.

    A pass runs on the library's `team` of threads if it has steps of the library's, or is `surrounded` by them.
    """

    to_array: Callable[[Any], np.ndarray]
    to_tensor: Callable[[np.ndarray], Any]
    team: Team | None
    surrounded: bool


class Pass:
    """Of a folded network. Making one compiles nothing."""

    def __init__(self, network: Network, library: Library, store: Store) -> None:
        self.library, self.inputs, self.outputs, self._store = library, network.inputs, network.outputs, store
        self.choice, self.shared = Choice(network, current_target()), network.shared()
        self.nodes = with_prologues(banded(network, self.choice), self.shared, self.choice)
        self.offsets, self.arena_bytes = arrange(self.nodes, self.shared, self.choice)
        self._steps = [steps_of_node(node, self.choice) for node in self.nodes]
        self.steps = tuple(step for steps in self._steps for step in steps)
        self.links: dict[Node, list[Link]] = {}
        self.is_built, self._building, self._idle = False, threading.Lock(), list[Workspace]()

    def build(self, advance: Callable[[], None]) -> None:
        """Compiles the jobs and packs the weights. It calls `advance` after each of `nodes`."""
        with self._building:
            for node in () if self.is_built else self.nodes:
                if not isinstance(node, Foreign):
                    self.links[node] = links_of(node, self.choice, self._store)
                advance()
            self.is_built = True

    def run(self, tensors: Sequence[Any]) -> list[Any]:
        """Callers on several threads each get a workspace."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self)
        results = workspace.run(tensors)
        self._idle.append(workspace)
        return results

    def timed_runner(self) -> Callable[[Sequence[Any]], list[tuple[list[Step], float]]]:
        """A function that runs the pass node by node, and gives each one's steps and seconds."""
        workspace = Workspace(self, node_by_node=True)

        def run(tensors: Sequence[Any]) -> list[tuple[list[Step], float]]:
            marks = [time.perf_counter()]
            workspace.run(tensors, lambda: marks.append(time.perf_counter()))
            return [(steps, seconds) for steps, seconds in zip(self._steps, np.diff(marks), strict=True) if steps]

        return run


class Workspace:
    """The arena and the chain of jobs for one caller at a time.

    A stage is one foreign node, or a run of ours. Stages hand each other shared tensors in `objects`.
    """

    def __init__(self, planned: Pass, node_by_node: bool = False) -> None:
        self._planned, self._library = planned, planned.library
        self._links, numbers = list[Link](), dict[Node, range]()
        for node, links in planned.links.items():
            numbers[node] = range(len(self._links), len(self._links) + len(links))
            self._links += links
        arena = aligned_empty((planned.arena_bytes,), np.dtype(np.uint8), what="the model's buffers")
        self._places = {
            root: _array_in(arena, offset, root, planned.choice.steps.get(root, root.steps))
            for root, offset in planned.offsets.items()
        }
        mixed = any(isinstance(node, Foreign) and not node.is_view for node in planned.nodes)
        self._chain = Chain(
            [link.job for link in self._links], self._library.team if mixed or self._library.surrounded else None
        )

        lives, self._stages = lifetimes(planned.nodes), []
        passing = [root for root in planned.shared if root in lives and root not in planned.outputs]
        runs = groupby(enumerate(planned.nodes), lambda item: (node_by_node or item[1] not in numbers) and item[1])
        for places, nodes in (zip(*run, strict=True) for _, run in runs):
            first = nodes[0]
            if isinstance(first, Foreign):
                stage: Callable[[dict[Value, Any]], None] = partial(_run_foreign, first)
            else:
                stage = self._stage(range(numbers[first].start, numbers[nodes[-1]].stop))
            self._stages.append((stage, [root for root in passing if lives[root][-1] in places]))

    def run(self, tensors: Sequence[Any], after_stage: Callable[[], None] | None = None) -> list[Any]:
        objects = dict(zip(self._planned.inputs, tensors, strict=True))
        for stage, finished in self._stages:
            stage(objects)
            for root in finished:
                del objects[root]
            if after_stage:
                after_stage()
        return [objects[value] for value in self._planned.outputs]

    def _stage(self, numbers: range) -> Callable[[dict[Value, Any]], None]:
        """Jobs get their arrays once, here, except those that touch a shared tensor."""
        chain, (to_array, to_tensor, *_), shared = self._chain, self._library, self._planned.shared
        allocators, exposed = dict[Value, Callable[[], np.ndarray]](), []
        for number in numbers:
            link = self._links[number]
            homes = [self._places.get(value.root, value.root.constant) for value in link.arrays]
            fixed = [home if home is None else v.within(home) for v, home in zip(link.arrays, homes, strict=True)]
            given = link.given(fixed)
            chain.give(number, given)
            places = [0, *range(len(given) - len(fixed) + 1, len(given))]
            if holes := [
                (at, _start_of(v), v.root) for at, v in zip(places, link.arrays, strict=True) if v.root in shared
            ]:
                exposed.append((number, given, holes))
                allocators |= {root: _allocator(root) for _, _, root in holes}

        def run(objects: dict[Value, Any]) -> None:
            arrays = {}
            for root, allocate in allocators.items():
                if root in objects:
                    arrays[root] = _as_traced(to_array(objects[root]), root, allocate)
                else:
                    arrays[root] = allocate()
                    objects[root] = to_tensor(arrays[root])
            for number, given, holes in exposed:
                filled = list(given)
                for at, start, root in holes:
                    filled[at] = start.of(arrays[root]) if start.shift else arrays[root]
                chain.give(number, tuple(filled))
            chain.run(numbers.start, numbers.stop)
            # The caller's tensors must not be kept alive.
            for number, given, _ in exposed:
                chain.give(number, given)

        return run


def _run_foreign(node: Foreign, objects: dict[Value, Any]) -> None:
    objects[node.output] = node.function(*[objects[value] for value in node.reads])


def _start_of(value: Value) -> Placement:
    """A job reads only where an array starts, since it was built for the strides."""
    return Placement((), (), value.placement().shift)


def _array_in(memory: np.ndarray, offset: int, root: Value, steps: Sequence[int]) -> np.ndarray:
    return np.ndarray(root.shape, root.dtype, memory, offset, [step * root.dtype.itemsize for step in steps])


def _allocator(root: Value) -> Callable[[], np.ndarray]:
    length = extent(root.shape, root.steps)
    if length == np.prod(root.shape):
        return output_allocator(root.shape, root.dtype, root.steps)
    return lambda: _array_in(aligned_empty((length,), root.dtype), 0, root, root.steps)


def _as_traced(array: np.ndarray, root: Value, allocate: Callable[[], np.ndarray]) -> np.ndarray:
    """A trace only predicts the strides of the other library's results, and the jobs were built for those."""
    if (array.shape, array.dtype) != (root.shape, root.dtype):
        raise RuntimeError(f"a step gave {array.dtype}{array.shape}, where the trace had {root.dtype}{root.shape}")
    steps = steps_of(array)
    if steps == root.steps or all(n == 1 or a == b for n, a, b in zip(root.shape, steps, root.steps, strict=True)):
        return array
    copy = allocate()
    copy[...] = array
    return copy
