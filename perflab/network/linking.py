"""Builds the job of each node of a pass."""

import hashlib
from collections.abc import MutableMapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from perflab.backends.cpu.bands import BUFFER, FIXED, Piece, job_of_bands
from perflab.backends.cpu.job import Job
from perflab.backends.cpu.memory import CACHE_LINE
from perflab.core.kernel import Executable
from perflab.core.layout import dense_strides, round_up
from perflab.network.bands import Banded
from perflab.network.choice import Choice
from perflab.network.nodes import Conv, Elementwise, Node
from perflab.network.values import Value
from perflab.runtime.call import Constants
from perflab.runtime.state import State

# Weights by their digest, so that layers which share them, and passes for other shapes, pack them once.
Store = MutableMapping[bytes, Constants]


class Link(NamedTuple):
    """A node, built. `weights` come second among its job's arrays."""

    arrays: list[Value]
    executable: Executable
    weights: Constants | None

    @property
    def job(self) -> Job:
        return self.executable.run.__self__  # type: ignore[attr-defined]

    def packed(self) -> list[np.ndarray]:
        return self.weights.packed(self.executable, 1, None) if self.weights else []

    def given(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return arrays[0], *self.packed(), *arrays[1:]


def links_of(node: Node, choice: Choice, store: Store) -> list[Link]:
    """A loop whose reductions do not lie in rows takes several jobs."""
    if not (isinstance(node, Elementwise) and choice.temporaries(node)):
        return [linked(node, choice, store)]
    arrays = [*node.arrays, *choice.temporaries(node)]
    jobs = [(make(), places) for make, places in choice.loop(node).jobs]
    return [Link([arrays[place] for place in places], Executable(job.run, job.routines), None) for job, places in jobs]


def linked(node: Node, choice: Choice, store: Store, is_piece: bool = False) -> Link:
    if isinstance(node, Banded):
        return _linked_bands(node, choice, store)
    subject: Any = choice.candidate(node, is_piece).subject
    (kernel, problem, target), strides, weights = subject, [spec.steps for spec in choice.specs(node)], None
    if isinstance(node, Conv):
        problem, weights = node.with_epilogue(problem, target), _kept(node, store)
        strides[1:1] = dense_strides(node.weight.shape, "channels_last"), (1,)
    key = problem, kernel.name, target, tuple(strides)
    link = Link(node.arrays, State.cache.found(key, lambda: kernel.build(problem, target, strides)), weights)
    link.packed()
    return link


def _linked_bands(node: Banded, choice: Choice, store: Store) -> Link:
    def pieces_of(band: Sequence[Node]) -> list[Piece]:
        places = {root: (place, 0) for place, root in enumerate(node.arrays)}
        places |= {piece.output: (BUFFER, start) for piece, start in zip(band, starts[:-1], strict=False)}
        pieces = []
        for piece in band:
            link = linked(piece, choice, store, is_piece=True)
            x, *others = ((places[v.root][0], places[v.root][1] + choice.offset(v)) for v in link.arrays)
            pieces.append(Piece(link.job, [x, *((FIXED, form.ctypes.data) for form in link.packed()), *others]))
            kept.append((link, link.packed()))
        return pieces

    by_member = [pieces for pieces in zip(*node.bands, strict=True) if not pieces[0].output.base]
    sizes = [round_up(max(choice.spec(piece.output).nbytes for piece in pieces), CACHE_LINE) for pieces in by_member]
    starts, kept = [0, *accumulate(sizes)], list[Any]()
    job = job_of_bands(list(map(pieces_of, node.bands)), starts[-1], choice.target.threads, kept)
    return Link(node.arrays, Executable(job.run, job.routines), None)


def _kept(conv: Conv, store: Store) -> Constants:
    """Taps first and channels last, the order in which a channels-last input is read."""
    by_tap = np.ascontiguousarray(np.moveaxis(conv.weight, 1, -1))
    digest = hashlib.sha256(f"{by_tap.shape}{by_tap.dtype}".encode() + conv.bias.tobytes())
    digest.update(by_tap.data)
    kept = store.setdefault(digest.digest(), Constants(np.moveaxis(by_tap, -1, 1), np.ascontiguousarray(conv.bias)))
    conv.weight = kept.arrays[0]
    return kept
