"""A function's own lists, dicts and sets hold proxies, so other code is given a twin of each, with the real objects.

A change to either is copied to the other at the next crossing. So code that keeps the twin never meets a proxy in it,
even on another thread.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from operator import is_
from typing import Any

Convert = Callable[[Any], Any]
# One from the attribute that holds it, and one from the call that counts them.
_REFERENCES_IF_UNUSED = 2


@dataclass
class _Side:
    """`seen` are the container's items when the two sides last agreed. A dict's keys and values take turns."""

    container: Any
    seen: list[Any] = field(default_factory=list)

    def copy_to(self, other: _Side, convert: Convert) -> None:
        """Writes as little as it can, since a loop or another thread may be using the other container."""
        source, target, before = self.container, other.container, self.seen
        is_dict = type(source) is dict
        now = list(chain.from_iterable(source.copy().items()) if is_dict else source)
        has_only_grown = len(now) >= len(before) and all(map(is_, before, now))
        if has_only_grown and len(now) == len(before):
            return
        known, old = dict(zip(map(id, before), other.seen, strict=True)), other.seen
        new = [known[id(item)] if id(item) in known else convert(item) for item in now]
        self.seen, other.seen = now, new
        if type(source) is list:
            if has_only_grown:
                target += new[len(old) :]
            else:
                target[:] = new
        elif not is_dict:
            target -= set(old) - set(new)
            target |= set(new) - set(old)
        elif len(new) >= len(old) and all(map(is_, old[::2], new[::2])):
            changed = (at for at in range(1, len(new), 2) if at >= len(old) or new[at] is not old[at])
            target.update((new[at - 1], new[at]) for at in changed)
        else:
            target.clear()
            target.update(zip(new[::2], new[1::2], strict=True))

    @property
    def is_unused(self) -> bool:
        return sys.getrefcount(self.container) <= _REFERENCES_IF_UNUSED


class Twins:
    def __init__(self) -> None:
        # Under the id of each container: its side, and then its twin's.
        self._of_own: dict[int, tuple[_Side, _Side]] = {}
        self._of_real: dict[int, tuple[_Side, _Side]] = {}

    def has(self, own: Any) -> bool:
        return id(own) in self._of_own

    def real(self, own: Any, outward: Convert) -> Any:
        if id(own) not in self._of_own:
            inner, outer = _Side(own), _Side(type(own)())
            self._of_own[id(own)], self._of_real[id(outer.container)] = (inner, outer), (outer, inner)
            inner.copy_to(outer, outward)
        return self._of_own[id(own)][1].container

    def own(self, real: Any) -> Any:
        """None unless it is a twin."""
        sides = self._of_real.get(id(real))
        return sides[1].container if sides else None

    def hand_on(self, outward: Convert) -> None:
        """A pair that one side has let go of is dropped, so that a long loop does not keep all its arrays."""
        for inner, outer in list(self._of_own.values()):
            inner.copy_to(outer, outward)
            if inner.is_unused or outer.is_unused:
                self._of_own.pop(id(inner.container), None)
                self._of_real.pop(id(outer.container), None)

    def refresh(self, inward: Convert) -> None:
        for outer, inner in list(self._of_real.values()):
            outer.copy_to(inner, inward)
