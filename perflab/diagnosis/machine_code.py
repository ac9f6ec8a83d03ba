"""Matches the loops in a function's machine code to those in its source, with their widths and LLVM's reasons."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from perflab.diagnosis.causes import Function, Place

# Line numbers from here on are tags. Smaller ones are in code that Numba wrote around a parallel loop.
FIRST_TAG = 1_000_000
_BLOCK = re.compile(r"(?:\.?L(BB\d+_\d+):|\S+ %bb\.\d+:)\s*(?:\S+ %(\S+))?")
_TARGET = re.compile(r"\bL(BB\d+_\d+)$")


class SourceLoop(NamedTuple):
    place: Place
    function: Function
    is_innermost: bool
    is_prange: bool = False


class Tag(NamedTuple):
    """A statement in a `loop`. It `steers` if it is a branch, and then it may be the one that `starts` another loop.

    One that `takes_arrays` whole has a loop of its own.
    """

    place: Place
    function: Function
    loop: SourceLoop | None
    steers: bool
    starts: SourceLoop | None
    takes_arrays: bool


class Listing(NamedTuple):
    loops: Sequence[SourceLoop]
    tags: Mapping[int, Tag]
    llvm: str
    assembly: str


@dataclass(frozen=True)
class Loop:
    """A loop of the user's, or one that an array expression became.

    Attributes:
        line: Its line, counted from the top of `file`.
        function: The name of the function that it is in.
        lanes: How many iterations a vector instruction does at once. It is 1 where the loop is scalar.
        reason: Why it is scalar, in LLVM's words where it gave any. Of a vectorised loop, what it still does by lane.
        assembly: Its instructions. Of a vectorised loop they are the main part, without the remainder.
    """

    file: str
    line: int
    function: str
    lanes: int
    reason: str
    assembly: str = field(repr=False)
    is_innermost: bool = field(default=True, repr=False)


@dataclass
class _Block:
    """`header` labels the innermost loop that it is in, and `outer` those around a loop that it heads."""

    symbol: str
    label: str
    name: str
    header: str = ""
    outer: list[str] = field(default_factory=list)
    instructions: list[tuple[str, int]] = field(default_factory=list)


def loops_in(listing: Listing, remarks: str) -> list[Loop]:
    blocks, callers = list(_blocks(listing.assembly)), dict[Function, SourceLoop]()
    # LLVM makes several versions of a loop. The widest is the one that long arrays take.
    versions: dict[SourceLoop, list[tuple[str, str]]] = {loop: [] for loop in listing.loops}
    for head in (block for block in blocks if block.label and block.header == block.label):
        within = {block.label for block in blocks if head.label in block.outer} | {head.label}
        members = [block for block in blocks if block.header in within]
        if loop := _source_of(head, members, blocks, listing):
            versions.setdefault(loop, []).append((_vector_body(head, listing.llvm), _text(members)))
            if loop.is_innermost:
                tags = (listing.tags.get(line) for block in members for _, line in block.instructions)
                callers |= {tag.function: loop for tag in tags if tag and tag.function != loop.function}

    reasons = _reasons(listing, remarks, callers)
    loops: dict[Place, Loop] = {}
    for loop, found in versions.items():
        body, assembly = max(found, key=lambda version: (_lanes(version[0]), len(version[1])), default=("", ""))
        if (lanes := _lanes(body)) > 1:
            reason = _scalar_parts(body)
        elif not loop.is_innermost:
            reason = "it holds another loop"
        else:
            reason = (
                "; ".join(reasons[loop.place])
                if found
                else "no loop in the machine code matches it: LLVM may have unrolled or replaced it"
            )
        if not found:
            lines = {line for line, tag in listing.tags.items() if tag.loop == loop}
            assembly = "\n".join(
                f"    {text}" for block in blocks for text, line in block.instructions if line in lines
            )
        if loop.place not in loops or lanes > loops[loop.place].lanes:
            loops[loop.place] = Loop(*loop.place, loop.function.name, lanes, reason, assembly, loop.is_innermost)
    return [loops[place] for place in sorted(loops)]


def _blocks(assembly: str) -> Iterator[_Block]:
    """LLVM's comments give each block's name and its loops."""
    block, symbol, line = _Block("", "", ""), "", 0
    for text in assembly.splitlines():
        if start := _BLOCK.match(text):
            yield block
            block = _Block(symbol, start[1] or "", start[2] or "")
        elif function := re.search(r"-- Begin function (\S+)", text):
            symbol, line = function[1], 0
        elif location := re.match(r"\s+\.loc\s+\d+ (\d+)", text):
            line = int(location[1])
        elif re.match(r"\t[a-z]", text):
            block.instructions.append((re.split(r"\s+(?:#|//|;) ", text.strip())[0].replace("\t", " "), line))
        if member := re.search(r"in Loop: Header=(BB\d+_\d+)", text):
            block.header = member[1]
        elif "Loop Header: Depth" in text:
            block.header = block.label
        elif parent := re.search(r"Parent Loop (BB\d+_\d+)", text):
            block.outer.append(parent[1])
    yield block


def _source_of(head: _Block, members: list[_Block], blocks: list[_Block], listing: Listing) -> SourceLoop | None:
    """The branch that closes a loop has the tag of the loop's own statement."""
    own = [block for block in members if block.header == head.label]
    before = blocks[next(at for at, block in enumerate(blocks) if block is head) - 1]
    branches = [(text, line, block) for block in own for text, line in block.instructions if _TARGET.search(text)]
    closing = [line for text, line, _ in branches if text.endswith(head.label)]
    closing = closing or [line for _, line, block in branches if block is before]
    tags = [listing.tags[line] for block in own for _, line in block.instructions if line in listing.tags]
    last = closing[-1] if closing else 0
    if tag := listing.tags.get(last):
        if tag.steers:
            return tag.loop
        if tag.takes_arrays and not (tag.loop and tag.loop.place == tag.place):
            return SourceLoop(tag.place, tag.function, is_innermost=True)
    loops = Counter(loop for each in tags if (loop := each.loop))
    if 0 < last < FIRST_TAG:
        loops = Counter(loop for each in tags if (loop := each.loop) and loop.is_prange)
    return loops.most_common(1)[0][0] if loops else None


def _vector_body(head: _Block, llvm: str) -> str:
    """The block's LLVM IR, if the vectoriser made it."""
    if not head.name.startswith(("vector.body", "vec.epilog.vector.body")):
        return ""
    function = re.search(rf'^define [^\n]*@"?_*{re.escape(head.symbol.lstrip("_"))}"?\(.*?^}}', llvm, re.M | re.S)
    block = function and re.search(rf"^{re.escape(head.name)}:.*?\n\n", function[0], re.M | re.S)
    return block[0] if block else ""


def _lanes(body: str) -> int:
    """The narrowest vector, since a load of several interleaved fields is wider than the loop."""
    return min(map(int, re.findall(r"<(?:vscale x )?(\d+) x ", body)), default=1)


def _scalar_parts(body: str) -> str:
    parts = {
        "reads or writes elements one by one": r"masked\.(gather|scatter)|insertelement .*, i(32|64) 1\b",
        "calls the C library for each lane": r"@llvm\.(exp|log|pow|a?sin|a?cos|a?tan)\w*\.v",
    }
    return " and ".join(words for words, pattern in parts.items() if re.search(pattern, body))


def _text(blocks: Sequence[_Block]) -> str:
    lines = []
    for block in blocks:
        if block.label:
            lines.append(f".L{block.label}:")
        lines += [f"    {text}" for text, _ in block.instructions]
    return "\n".join(lines)


def _reasons(listing: Listing, remarks: str, callers: Mapping[Function, SourceLoop]) -> Mapping[Place, list[str]]:
    """LLVM gives a loop's reasons, each at the statement to blame, and then its verdict, at the loop's start.

    `callers` has the loop into which each helper was inlined.
    """
    reasons: dict[Place, list[str]] = defaultdict(list)
    waiting: list[tuple[str, list[SourceLoop | None]]] = []
    for line, remark in re.findall(r":(\d+):\d+: (.+)", remarks):
        tag = listing.tags.get(int(line))
        loops = [tag.starts, tag.loop or callers.get(tag.function)] if tag else []
        if remark.startswith(("loop not vectorized: ", "the cost-model")) and "interleaving" not in remark:
            reason = remark.removeprefix("loop not vectorized: ").partition(". ")[0].rstrip(".")
            waiting.append((reason[0].lower() + reason[1:], loops))
        if not remark.startswith("loop not vectorized: "):
            for reason, own in waiting:
                owner = next((loop for loop in (*own, *loops) if loop and loop.is_innermost), None)
                if owner and reason not in reasons[owner.place]:
                    reasons[owner.place].append(reason)
            waiting = []
    return reasons
