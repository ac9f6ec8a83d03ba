"""Machine code as the disassembler prints it: instructions with their source lines, and the loops among them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from perflab.backends.cuda.calls import has_cycle

_SECTION = re.compile(r"^\.text\.(\S+):$(.*?)(?=^\.text\.|\Z)", re.DOTALL | re.MULTILINE)
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(?:(@\S+)\s+)?([\w.]+)\s*([^;]*?)\s*;")
_PLACE = re.compile(r'"([^"]+)", line (\d+)')
_LABEL = re.compile(r"\.L\w+")
_INTERNAL = re.compile(r"__internal_|(^|\$)__cuda_")
# The operands of an addition that lowers the stack pointer. The amount may be printed without its sign.
_FRAME_CLAIM = re.compile(r"R1, (?:PT, )*R1, (-0x\w+|0xf\w{7})\b")
_SPILL_MARK = '(*"SpillRefill"*)'
_ACCESS_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}
# sinf and cosf compare their argument with this, and reduce a larger one in a loop of their own, in local memory.
_LARGE_ANGLE = "105615"


class Place(NamedTuple):
    file: str
    line: int


class Address(NamedTuple):
    """`section` names a function that was compiled apart from the kernel, and is otherwise empty."""

    section: str
    offset: int


class Instruction(NamedTuple):
    """`places` runs from the inlined function outwards. `function` is empty in the kernel's own body."""

    address: Address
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
    """Of one kernel, with the functions that it calls. `callees` has the listings of those compiled apart from it."""

    def __init__(self, listing: str, callees: Mapping[str, str] | None = None) -> None:
        self._all: list[Instruction] = []
        self._labels: dict[str, int] = {}
        self._entries: set[int] = set()
        self._read("", listing)
        for name, text in (callees or {}).items():
            self._read(name, text)

    def _read(self, section: str, listing: str) -> None:
        self._entries.add(len(self._all))
        places: list[Place] = []
        function, is_new_place = section, True
        for line in listing.splitlines():
            if found := _INSTRUCTION.match(line):
                text = found[2] or "", found[3], found[4].replace(_SPILL_MARK, "").strip()
                frames = tuple(dict.fromkeys(places))
                address = Address(section, int(found[1], 16))
                self._all.append(Instruction(address, *text, _SPILL_MARK in line, frames, function))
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

    def bytes_moved(self, operation: str, addresses: Container[Address]) -> int:
        return sum(each.bytes_moved for each in self._all if each.operation == operation and each.address in addresses)

    @cached_property
    def register_saves(self) -> set[Address]:
        """Where a function stores its caller's registers, and restores them. These are spills, but are not marked."""
        written: set[tuple[str, str]] = set()
        stores: dict[tuple[str, str, int | None], Address] = {}
        saves: set[Address] = set()
        for each in self._all:
            first, last = each.operands.partition(", ")[0], each.operands.rpartition(", ")[2]
            is_fixed_store = each.operation == "STL" and each.stack_offset is not None
            # The assembler's report leaves out its own subroutines.
            is_reported = each.function and "__cuda_" not in each.function
            if is_reported and is_fixed_store and (each.function, last) not in written:
                stores[each.function, last, each.stack_offset] = each.address
            elif each.operation == "LDL" and (store := stores.get((each.function, first, each.stack_offset))):
                saves |= {store, each.address}
            written.add((each.function, first))
        return saves

    @property
    def recursion_bytes(self) -> int:
        """If the kernel's copies of functions recurse, the sum of their frames, which its own then leaves out."""
        calls, frames = defaultdict(set), {}
        for each in self._all:
            if each.function and not each.address.section:
                if each.operation == "CALL":
                    calls[each.function].add(each.operands.strip("`()"))
                elif "ADD" in each.operation and (claim := _FRAME_CLAIM.match(each.operands)):
                    frames[each.function] = -int(claim[1], 16) % (1 << 32)
        return sum(frames.values()) if has_cycle(calls) else 0

    @cached_property
    def reduces_angles(self) -> bool:
        return any(_LARGE_ANGLE in each.operands for each in self._all if each.operation == "FSETP")

    @cached_property
    def angle_reductions(self) -> int:
        """How many loops fill the table of a sinf or a cosf."""
        loops = ([self._all[at] for at in body] for body in self._natural_loops().values())
        return sum(self._is_angle_reduction(loop) and local_traffic(loop) == (0, 1) for loop in loops)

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
        # The assembler may load a constant by adding it to a product of zeros, in 16-bit floats.
        has_floats = any(each.opcode[0] in "FDH" and ", -RZ, RZ, " not in each.operands for each in loop)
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
    return bool(_INTERNAL.search(instruction.function))
