"""Which functions a kernel calls, where they are compiled apart from it, as under -rdc or -G.

Otherwise each kernel's code holds its own copies of them, and its graph has no edges.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

# `.nv.callgraph` is pairs of numbers. A pair that ends in one of these opens a group of the pairs that follow.
_DIRECT_CALLS, _ADDRESSES_TAKEN, _CALLS_BY_POINTER = -1, -2, -3
_SYMBOL = re.compile(r"^ *((?:0x)?[0-9a-f]+) .* (\S+)$", re.MULTILINE)
# The driver and the device runtime supply these.
_SUPPLIED = re.compile(r"vprintf|malloc|free|__\w+|cuda[A-Z]\w+")


class CallGraph:
    """From what `cuobjdump --dump-elf` prints. `indices`, `frames` and `registers` are by mangled name."""

    def __init__(self, dump: str) -> None:
        frames = re.findall(r"function: (\S+)\((\w+)\)\s+frame size: (\w+)", dump)
        self.indices = {name: int(index, 16) for name, index, _ in frames}
        self.frames = {name: int(size, 16) for name, _, size in frames}
        self.registers = {
            name: int(n) for name, n in re.findall(r"function: (\S+)\(\w+\)\s+register count: (\d+)", dump)
        }
        self.is_linked = not re.search(r"type=(ET_REL|1)\b", dump[:200])

        names = {int(index, 16): name for index, name in _SYMBOL.findall(_part(dump, ".section .symtab"))}
        groups: dict[int, list[tuple[int, int]]] = defaultdict(list)
        group = _DIRECT_CALLS
        for first, second in re.findall(r"<(\d+),(-?\d+)>", _part(dump, ".nv.callgraph")):
            if int(second) < 0:
                group = int(second)
            else:
                groups[group].append((int(first), int(second)))
        # A call by pointer may reach any function of that prototype whose address is taken.
        by_pointer = [
            (caller, callee)
            for caller, wanted in groups[_CALLS_BY_POINTER]
            for callee, prototype in groups[_ADDRESSES_TAKEN]
            if prototype == wanted
        ]
        self._callees: dict[str, set[str]] = defaultdict(set)
        for caller, callee in (*groups[_DIRECT_CALLS], *by_pointer):
            self._callees[names[caller]].add(names[callee])

    def called_by(self, kernel: str) -> list[str]:
        """The functions here that it calls, directly or through others."""
        return [name for name in self._reached(kernel) if name in self.frames]

    def missing_from(self, kernel: str) -> list[str]:
        """The functions that it calls and that another file must supply."""
        if self.is_linked:
            return []
        return [name for name in self._reached(kernel) if name not in self.frames and not _SUPPLIED.fullmatch(name)]

    def stack_bytes(self, kernel: str) -> int:
        """Along its deepest chain of calls. Recursion has no deepest, so each function then counts once."""
        calls = {name: self._callees[name] for name in (kernel, *self._reached(kernel))}
        if has_cycle(calls):
            return sum(self.frames.get(name, 0) for name in calls)
        depths: dict[str, int] = {}
        for name in TopologicalSorter(calls).static_order():
            depths[name] = self.frames.get(name, 0) + max((depths[callee] for callee in calls[name]), default=0)
        return depths[kernel]

    def _reached(self, kernel: str) -> list[str]:
        found, waiting = {kernel}, [kernel]
        while waiting:
            fresh = self._callees[waiting.pop()] - found
            found |= fresh
            waiting += fresh
        return sorted(found - {kernel})


def has_cycle(calls: Mapping[str, Collection[str]]) -> bool:
    try:
        TopologicalSorter(calls).prepare()
    except CycleError:
        return True
    return False


def _part(dump: str, heading: str) -> str:
    """The indented lines under it."""
    found = re.search(rf"^{re.escape(heading)}\n((?:[ \t].*\n)*)", dump, re.MULTILINE)
    return found[1] if found else ""
