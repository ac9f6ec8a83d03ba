"""A function's own lists, dicts, sets and cells hold proxies, so other code has a twin of each, with the real objects.

A change to either is copied to the other at the next crossing. So code that keeps the twin never meets a proxy in it,
even on another thread.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from operator import is_
from types import CellType
from typing import Any

from perflab.core.guard import ABSENT, contents_of

TWINNED_TYPES = list, dict, set, CellType
Convert = Callable[[Any], Any]
# One from the attribute that holds it, and one from the call that counts them.
_REFERENCES_IF_UNUSED = 2


@dataclass
class _Side:
    """`seen` are the container's items when the two sides last agreed. A dict's keys and values take turns."""

    container: Any
    seen: list[Any] = field(default_factory=list)

    def items(self) -> list[Any]:
        container = self.container
        if type(container) is CellType:
            return [] if (contents := contents_of(container)) is ABSENT else [contents]
        return list(chain.from_iterable(container.copy().items()) if type(container) is dict else container)

    def has_changed(self) -> bool:
        now = self.items()
        return len(now) != len(self.seen) or not _starts_with(now, self.seen)

    def copy_to(self, other: _Side, convert: Convert) -> None:
        """Writes as little as it can, since a loop or another thread may be using the other container."""
        now, old, target = self.items(), other.seen, other.container
        known = dict(zip(map(id, self.seen), old, strict=True))
        new = [known[id(item)] if id(item) in known else convert(item) for item in now]
        self.seen, other.seen = now, new
        if type(target) is CellType and new:
            target.cell_contents = new[0]
        elif type(target) is CellType:
            del target.cell_contents
        elif type(target) is set:
            target -= set(old) - set(new)
            target |= set(new) - set(old)
        elif type(target) is list and _starts_with(new, old):
            target += new[len(old) :]
        elif type(target) is list:
            target[:] = new
        elif _starts_with(new[::2], old[::2]):
            changed = (at for at in range(1, len(new), 2) if at >= len(old) or new[at] is not old[at])
            target.update((new[at - 1], new[at]) for at in changed)
        else:
            target.clear()
            target.update(zip(new[::2], new[1::2], strict=True))

    @property
    def is_unused(self) -> bool:
        return sys.getrefcount(self.container) <= _REFERENCES_IF_UNUSED


class Twins:
    """`inward` and `outward` are the boundary's. In a `rehearsal`, what is assigned to a closure is not handed on."""

    def __init__(self, inward: Convert, outward: Convert, rehearsal: bool) -> None:
        self._inward, self._outward, self._is_rehearsal = inward, outward, rehearsal
        # Under the id of each container: its side, and then its twin's.
        self._of_own: dict[int, tuple[_Side, _Side]] = {}
        self._of_real: dict[int, tuple[_Side, _Side]] = {}

    def is_own(self, value: Any) -> bool:
        return id(value) in self._of_own

    def is_real(self, value: Any) -> bool:
        return id(value) in self._of_real

    def real(self, own: Any) -> Any:
        return _twin_of(own, self._of_own, self._of_real, self._outward)

    def own(self, real: Any) -> Any:
        return _twin_of(real, self._of_real, self._of_own, self._inward)

    def hand_on(self) -> bool:
        """Whether the function had changed any of its own."""
        has_changed = False
        for inner, outer in list(self._of_own.values()):
            if inner.has_changed():
                has_changed = True
                if not (self._is_rehearsal and type(inner.container) is CellType):
                    inner.copy_to(outer, self._outward)
            # A pair that one side has let go of is dropped, so that a long loop does not keep all its arrays.
            if inner.is_unused or outer.is_unused:
                self._of_own.pop(id(inner.container), None)
                self._of_real.pop(id(outer.container), None)
        return has_changed

    def refresh(self) -> None:
        """After other code has run."""
        for outer, inner in list(self._of_real.values()):
            if outer.has_changed():
                outer.copy_to(inner, self._inward)

    def close(self) -> None:
        self._of_own, self._of_real = {}, {}


def _twin_of(container: Any, on_its_side: dict[int, Any], on_the_other: dict[int, Any], convert: Convert) -> Any:
    """A new pair is entered before it is filled, since its items may lead back to it."""
    if id(container) not in on_its_side:
        side, twin = _Side(container), _Side(type(container)())
        on_its_side[id(container)], on_the_other[id(twin.container)] = (side, twin), (twin, side)
        side.copy_to(twin, convert)
    return on_its_side[id(container)][1].container


def _starts_with(items: list[Any], first: list[Any]) -> bool:
    return len(items) >= len(first) and all(map(is_, items, first))
