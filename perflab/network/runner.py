"""A planned pass: its jobs, and the workspaces that they run in."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.chain import Chain, Team
from perflab.backends.cpu.memory import aligned_empty, output_allocator
from perflab.backends.cpu.pool import current_target
from perflab.core.kernel import Executable
from perflab.core.layout import dense_strides
from perflab.network.bands import banded
from perflab.network.buffers import arrange, extent, lifetimes
from perflab.network.choice import Choice
from perflab.network.folding import folded
from perflab.network.nodes import Conv, Foreign, Network, Node
from perflab.network.plan import Step
from perflab.network.values import Value, steps_of
from perflab.runtime.call import Constants
from perflab.runtime.state import State


class Library(NamedTuple):
    """The library whose tensors a pass takes and gives. Neither conversion copies.

    A pass runs on the library's `team` of threads if it has steps of the library's, or is `surrounded` by them.
    """

    to_array: Callable[[Any], np.ndarray]
    to_tensor: Callable[[np.ndarray], Any]
    team: Team | None
    surrounded: bool


class Link(NamedTuple):
    """A node, built. `weights` come second among its job's arrays."""

    arrays: list[Value]
    executable: Executable
    weights: Constants | None

    def given(self, executable: Executable, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return arrays[0], *(self.weights.packed(executable, 1, None) if self.weights else ()), *arrays[1:]


class Pass:
    """Making one compiles nothing. `store` lets passes for different shapes share their packed weights."""

    def __init__(self, network: Network, library: Library, store: MutableMapping[bytes, Constants]) -> None:
        network = folded(network)
        self.library, self.inputs, self.outputs = library, network.inputs, network.outputs
        self.choice, self.shared = Choice(network, current_target()), network.shared()
        self._whole = [node for node in network.nodes if not (isinstance(node, Foreign) and node.is_view)]
        self._weights = {node: _kept(node, store) for node in network.nodes if isinstance(node, Conv)}
        # Each node that runs, with the node that it is a band of.
        self._origins = banded(network, self.choice)
        self.nodes = list(self._origins)
        self.offsets, self.arena_bytes = arrange(self.nodes, self.shared, self.choice.steps)
        self._candidates = {node: self.choice.candidate(node) for node in self.nodes if not isinstance(node, Foreign)}
        self.steps = self._describe()
        self.links: dict[Node, Link] = {}
        self.is_built, self._building, self._idle = False, threading.Lock(), list[Workspace]()

    def build(self, advance: Callable[[], None]) -> None:
        """Compiles the jobs and packs the weights. It calls `advance` after each of `nodes`."""
        with self._building:
            for node in () if self.is_built else self.nodes:
                if not isinstance(node, Foreign):
                    self.links[node] = self._link(node)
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

    def timed_runner(self) -> Callable[[Sequence[Any]], list[float]]:
        """A function that runs the pass node by node, and gives the seconds of each of `steps`."""
        workspace = Workspace(self, node_by_node=True)

        def run(tensors: Sequence[Any]) -> list[float]:
            marks, seconds = [time.perf_counter()], defaultdict[Node, float](float)
            workspace.run(tensors, lambda: marks.append(time.perf_counter()))
            for node, elapsed in zip(self.nodes, np.diff(marks), strict=True):
                seconds[self._origins[node]] += elapsed
            return [seconds[node] for node in self._whole]

        return run

    def _link(self, node: Node) -> Link:
        kernel, problem, target = self._candidates[node].subject  # type: ignore[misc]
        strides, weights = [spec.steps for spec in self.choice.specs(node)], self._weights.get(self._origins[node])  # type: ignore[call-overload]
        if isinstance(node, Conv):
            problem = node.with_epilogue(problem, target)  # type: ignore[arg-type]
            strides[1:1] = dense_strides(node.weight.shape, "channels_last"), (1,)
        key = problem, kernel.name, False, tuple(strides)
        executable = State.cache.found(key, lambda: kernel.build(problem, target, strides))
        if weights:
            weights.packed(executable, 1, None)
        return Link(node.arrays, executable, weights)

    def _describe(self) -> tuple[Step, ...]:
        bands: dict[Node, list[Node]] = defaultdict(list)
        for node, origin in self._origins.items():
            bands[origin].append(node)

        def step(node: Node) -> Step:
            if isinstance(node, Foreign):
                return Step(node.name, None, node.reason, fused=node.parts, shape=node.output.shape)
            candidate, output = self._candidates[bands[node][0]], self.choice.specs(node)[-1]
            seconds, count = sum(map(self.choice.seconds, bands[node])), len(bands[node])
            described = node.parts, node.output.shape, output.layout, count, candidate
            return Step(node.name, candidate.name, candidate.reason(), seconds, *described)

        return tuple(map(step, self._whole))


class Workspace:
    """The arena and the chain of jobs for one caller at a time.

    A stage is one foreign node, or a run of ours. Stages hand each other shared tensors in `objects`.
    """

    def __init__(self, planned: Pass, node_by_node: bool = False) -> None:
        self._planned, self._library, self._links = planned, planned.library, list(planned.links.values())
        arena = aligned_empty((planned.arena_bytes,), np.dtype(np.uint8), what="the model's buffers")
        self._places = {
            root: _array_in(arena, offset, root, planned.choice.steps.get(root, root.steps))
            for root, offset in planned.offsets.items()
        }
        mixed = any(isinstance(node, Foreign) and not node.is_view for node in planned.nodes)
        jobs = [link.executable.run.__self__ for link in self._links]  # type: ignore[attr-defined]
        self._chain = Chain(jobs, self._library.team if mixed or self._library.surrounded else None)

        lives, self._stages, numbers = lifetimes(planned.nodes), [], {node: n for n, node in enumerate(planned.links)}
        passing = [root for root in planned.shared if root in lives and root not in planned.outputs]
        runs = groupby(enumerate(planned.nodes), lambda item: (node_by_node or item[1] not in numbers) and item[1])
        for places, nodes in (zip(*run, strict=True) for _, run in runs):
            first = nodes[0]
            if isinstance(first, Foreign):
                stage = partial(_run_foreign, first)
            else:
                stage = self._stage(range(numbers[first], numbers[nodes[-1]] + 1))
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
        allocators, exposed = {}, []
        for number in numbers:
            link = self._links[number]
            homes = [self._places.get(value.root, value.root.constant) for value in link.arrays]
            fixed = [home if home is None else v.within(home) for v, home in zip(link.arrays, homes, strict=True)]
            given = link.given(link.executable, fixed)  # type: ignore[arg-type]
            chain.give(number, given)
            places = [0, *range(len(given) - len(fixed) + 1, len(given))]
            if holes := [(at, v, v.root) for at, v in zip(places, link.arrays, strict=True) if v.root in shared]:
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
                for at, value, root in holes:
                    filled[at] = value.within(arrays[root])
                chain.give(number, tuple(filled))
            first = numbers.start
            while first < numbers.stop and (first := chain.run(first, numbers.stop)) < numbers.stop:
                self._redo(first)
                first += 1
            # The caller's tensors must not be kept alive.
            for number, given, _ in exposed:
                chain.give(number, given)

        return run

    def _redo(self, number: int) -> None:
        """A kernel that met an input that it cannot serve, as Winograd does with a NaN, names another."""
        link, (x, _, _, *others) = self._links[number], self._chain.arrays_of(number)
        fallback = link.executable.fallback()  # type: ignore[misc]
        fallback.run(*link.given(fallback, [x, *others]))


def _run_foreign(node: Foreign, objects: dict[Value, Any]) -> None:
    objects[node.output] = node.function(*[objects[value] for value in node.reads])


def _kept(conv: Conv, store: MutableMapping[bytes, Constants]) -> Constants:
    """Taps first and channels last, the order in which a channels-last input is read."""
    by_tap = np.ascontiguousarray(np.moveaxis(conv.weight, 1, -1))
    digest = hashlib.sha256(f"{by_tap.shape}{by_tap.dtype}".encode() + conv.bias.tobytes())
    digest.update(by_tap.data)
    kept = store.setdefault(digest.digest(), Constants(np.moveaxis(by_tap, -1, 1), np.ascontiguousarray(conv.bias)))
    conv.weight = kept.arrays[0]
    return kept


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
