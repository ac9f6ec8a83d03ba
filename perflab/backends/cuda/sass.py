"""Machine code as the disassembler prints it: instructions with their source lines, and the loops among them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

_SECTION = re.compile(r"^\.text\.(\S+):$(.*?)(?=^\.text\.|\Z)", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(?:(@\S+)\s+)?([\w.]+)\s*([^;]*?)\s*;")
_PLACE = re.compile(r'"([^"]+)", line (\d+)')
_LABEL = re.compile(r"\.L\w+")
_SPILL_MARK = '(*"SpillRefill"*)'
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
# sinf and cosf compare their argument with this, and reduce a larger one in a loop of their own, in local memory.
_LARGE_ANGLE = "105615"


class Place(NamedTuple):
    file: str
    line: int


class Instruction(NamedTuple):
    """`places` runs from the inlined function outwards. `function` is empty in the kernel's own body."""

    address: int
    guard: str
    opcode: str
    operands: str
    is_marked_spill: bool
    places: tuple[Place, ...]
    function: str

    @property
    def operation(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def is_local(self) -> bool:
        return self.operation in ("LDL", "STL")

    @property
    def bytes_moved(self) -> int:
        return next((_ACCESS_BYTES[part] for part in self.opcode.split(".") if part in _ACCESS_BYTES), 4)

    @property
    def stack_offset(self) -> int | None:
        """Of a local access. None if its address is computed at run time, as a spill's never is."""
        address = re.search(r"\[R1(?:\+(0x\w+))?\]", self.operands)
        return int(address[1] or "0", 16) if address else None

    def __str__(self) -> str:
        return f"{self.guard} {self.opcode} {self.operands}".strip()


class MachineCode:
    """Of one kernel, with the functions that it calls."""

    def __init__(self, listing: str) -> None:
        self._all: list[Instruction] = []
        self._labels: dict[str, int] = {}
        self._entries = {0}
        places: list[Place] = []
        function, is_new_place = "", True
        for line in listing.splitlines():
            if found := _INSTRUCTION.match(line):
                text = found[2] or "", found[3], found[4].replace(_SPILL_MARK, "").strip()
                frames = tuple(dict.fromkeys(places))
                self._all.append(Instruction(int(found[1], 16), *text, _SPILL_MARK in line, frames, function))
                is_new_place = True
            elif "//## File" in line:
                places = [] if is_new_place else places
                places += [Place(file, int(number)) for file, number in _PLACE.findall(line)]
                is_new_place = False
            elif line.startswith(".L"):
                self._labels[line.rstrip(":")] = len(self._all)
            elif line.startswith("$"):
                function = line.rstrip(":")
                self._entries.add(len(self._all))

    @cached_property
    def instructions(self) -> list[Instruction]:
        """Without the compiler's own subroutines, such as the slow path of a division."""
        return [each for each in self._all if not _is_internal(each)]

    @cached_property
    def reduces_angles(self) -> bool:
        return any(_LARGE_ANGLE in each.operands for each in self._all if each.operation == "FSETP")

    @cached_property
    def innermost_loops(self) -> list[list[Instruction]]:
        loops = {}
        for head, body in self._natural_loops().items():
            own = [self._all[at] for at in sorted(body)]
            if len(own) > 1 and not _is_internal(own[0]) and not self._is_angle_reduction(own):
                loops[head] = body, own
        return [own for head, (body, own) in loops.items() if not (body & loops.keys()) - {head}]

    @property
    def inner_loop(self) -> list[Instruction]:
        """Of several innermost loops, the one with the most local accesses, and then the longest."""
        return max(self.innermost_loops, key=lambda loop: (sum(each.is_local for each in loop), len(loop)), default=[])

    def _natural_loops(self) -> dict[int, set[int]]:
        """By each one's first instruction. A cold block also branches backwards, but can be reached from outside."""
        comes_from, backward = defaultdict(list), []
        for at, each in enumerate(self._all):
            always_jumps = each.opcode == "BRA" and each.operands.startswith("`")
            if each.guard or not (always_jumps or each.operation in ("EXIT", "RET", "BRX")):
                comes_from[at + 1].append(at)
            if each.operation in ("BRA", "BRX", "CALL"):
                for target in (self._labels[name] for name in _LABEL.findall(each.operands) if name in self._labels):
                    comes_from[target].append(at)
                    backward += [(at, target)] * (target <= at)
        loops: dict[int, set[int]] = {}
        for branch, head in backward:
            body, waiting = {head}, [branch]
            while waiting:
                if (at := waiting.pop()) not in body:
                    body.add(at)
                    waiting += comes_from[at]
            if not (body & self._entries) - {head}:
                loops.setdefault(head, set()).update(body)
        return loops

    def _is_angle_reduction(self, loop: Sequence[Instruction]) -> bool:
        """It multiplies by a table of the bits of 2/pi, in integers alone."""
        opcodes = [each.opcode for each in loop]
        has_floats = any(opcode[0] in "FDH" for opcode in opcodes)
        has_stores = any(opcode.startswith(("STG", "STS", "RED", "ATOM")) for opcode in opcodes)
        return self.reduces_angles and "IMAD.WIDE.U32" in opcodes and not has_floats and not has_stores


def listings(assembly: str) -> dict[str, str]:
    """Each function's part of a disassembly, by its mangled name."""
    return dict(_SECTION.findall(assembly))


def local_traffic(instructions: Iterable[Instruction]) -> tuple[int, int]:
    """How many load from local memory, and how many store to it."""
    operations = [each.operation for each in instructions]
    return operations.count("LDL"), operations.count("STL")


def _is_internal(instruction: Instruction) -> bool:
    return "__internal_" in instruction.function or "$__cuda_" in instruction.function
