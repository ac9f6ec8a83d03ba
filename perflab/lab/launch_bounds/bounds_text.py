"""The words and listings of the launch_bounds notebook. Each sentence is made from the rows that are drawn."""

import html
import inspect
import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from types import FunctionType

from perflab.backends.cuda.sass import Instruction, local_traffic
from perflab.cudalab.advice import advise
from perflab.cudalab.findings import file_label
from perflab.cudalab.records import BoundRecord
from perflab.cudalab.tables import configuration_notes
from perflab.figures import style
from perflab.figures.tables import as_text, listed, paragraphs
from perflab.lab.launch_bounds.bounds_figures import Pair

MAX_SOURCE_LINES, MAX_INSTRUCTIONS = 200, 400
_BOX = (
    "max-height: 36em; overflow: auto; font: 12px/1.35 monospace; white-space: pre; margin: 0 0 1.5em; padding: 0.5em; "
    "border: 1px solid #CCCCCC"
)


def change_size(pair: Pair) -> tuple[float, ...]:
    """For ranking kernels. Of those that do not change, one that spills or has a finding comes first."""
    old, new = pair
    spills = abs((old.spill_bytes or 0) - (new.spill_bytes or 0))
    registers = abs(old.registers - new.registers)
    return spills, old.spill_bytes or 0, abs(old.occupancy - new.occupancy), registers, len(old.findings)


def change(label: str, pair: Pair) -> str:
    old, new = pair
    if old is new:
        spills = {None: "its binary does not tell spills", 0: "it does not spill"}
        state = spills.get(old.spill_bytes, f"it spills {old.spill_bytes} bytes")
        return f"{label} stays {_under(old)}: {state}, at {old.registers} registers and {old.occupancy:.0%} occupancy"
    figures = {
        "bytes of spills": (old.spill_bytes, new.spill_bytes),
        "registers": (old.registers, new.registers),
        "occupancy": (f"{old.occupancy:.0%}", f"{new.occupancy:.0%}"),
    }
    moved = [f"from {was} to {now} {name}" for name, (was, now) in figures.items() if was != now]
    effect = f"goes {listed(moved)}" if moved else "has the same registers, spills and occupancy"
    return f"{label}, {_under(new)} instead of {_under(old)}, {effect}"


def where_it_spills(label: str, pairs: Sequence[Pair]) -> str:
    """Before the change."""
    kinds: dict[str, list[str]] = {}
    for old, _ in pairs:
        if not old.spill_bytes:
            kind = "does not spill" if old.spill_bytes == 0 else "may spill, since its binary does not tell"
        elif old.loop_local_loads is None:
            kind = "spills where no disassembler here can show"
        elif old.loop_local_loads:
            kind = "spills and loads from local memory in its inner loop"
        else:
            kind = "spills but loads nothing from local memory in an inner loop"
        kinds.setdefault(kind, []).append(old.arch)
    parts = [f"on {listed(architectures)} it {kind}" for kind, architectures in kinds.items()]
    return f"{label}, before: {'; '.join(parts)}."


def trend(label: str, sweeps: Sequence[Sequence[BoundRecord]]) -> str:
    kinds: dict[str, list[str]] = {}
    for rivals in sweeps:
        imposed = sorted((r for r in rivals if not r.as_written), key=lambda record: -(record.bound or 0))
        counts = [record.registers for record in imposed]
        rises = [way for way, _ in groupby(b > a for a, b in pairwise(counts) if a != b)]
        if len(counts) < 2:
            kind = "no two bounds were compiled"
        elif not rises:
            kind = f"registers stay at {counts[0]}"
        elif len(rises) == 1:
            kind = f"registers {'rise' if rises[0] else 'fall'} from {counts[0]} to {counts[-1]}"
        elif rises == [True, False]:
            kind = f"registers rise from {counts[0]} to {max(counts)}, then fall to {counts[-1]}"
        else:
            kind = f"registers move between {min(counts)} and {max(counts)}"
        kinds.setdefault(kind, []).append(rivals[0].arch)
    return f"{label}, as the bound falls: {'; '.join(f'on {listed(own)} {kind}' for kind, own in kinds.items())}."


def against_advice(label: str, after: BoundRecord, rivals: Sequence[BoundRecord]) -> str | None:
    """Where the bound that was asked for is not the one advised."""
    advice = advise(rivals)
    if advice.best is None or (after is advice.best and (after.as_written or not advice.keeps)):
        return None
    advised = "to keep it as written" if advice.keeps else f"a bound of {advice.best.label}"
    return f"{label} on {after.arch} is drawn {_under(after)}, as asked. The advice is {advised}."


def kernel_source(label: str, record: BoundRecord, texts: Mapping[str, str]) -> str:
    """From its heading to its closing brace. `texts` has sources that are not files, by name."""
    places = [each.places[-1] for each in record.code.instructions if each.places] if record.code else []
    text = places and (texts.get(Path(places[0].file).name) or _read(Path(places[0].file)))
    if not text:
        return paragraphs([f"{label}: its source is not at hand. A recorded sweep has none, and a binary may not."])
    lines, numbers = text.split("\n"), [place.line for place in places if place.file == places[0].file]
    first = last = min(places[0].line, len(lines))
    while first > 1 and not re.search(r"^\s*(#|$)|[;{}]\s*(//.*)?$|\*/\s*$", lines[first - 2]):
        first -= 1
    depth, opened = 0, False
    for last in range(first, min(len(lines), first + MAX_SOURCE_LINES) + 1):
        code = lines[last - 1].partition("//")[0]
        depth, opened = depth + code.count("{") - code.count("}"), opened or "{" in code
        if depth <= 0 and (
            opened or (last >= max(numbers) and code.rstrip().endswith((")", ";")) and "__" not in code)
        ):
            break
    return _numbered(label, places[0].file, lines[first - 1 : last], first)


def python_source(function: FunctionType) -> str:
    try:
        lines, first = inspect.getsourcelines(function)
    except OSError:
        return paragraphs([f"{function.__name__}: its source is not at hand."])
    return _numbered(function.__name__, function.__code__.co_filename, lines, first)


def _numbered(label: str, file: str, lines: Sequence[str], first: int) -> str:
    listing = "\n".join(f"{number:4}  {html.escape(line.rstrip())}" for number, line in enumerate(lines, first))
    return f'<p><b>{as_text(label)}</b>, in {as_text(file_label(file))}</p><pre style="{_BOX}">{listing}</pre>'


def row_label(label: str, record: BoundRecord) -> str:
    bound = "as written" if record.as_written else f"at {record.label}"
    return " ".join(filter(None, (label, record.defines, bound)))


def by_architecture(records: Sequence[BoundRecord]) -> list[str]:
    """What there is to say of Triton's configurations, each thing once."""
    architectures: dict[str, list[str]] = {}
    for record in records:
        for note in configuration_notes([record]):
            architectures.setdefault(note, []).append(record.arch)
    notes = [f"{note} ({', '.join(own)})" for note, own in architectures.items()]
    return notes or ["Every configuration fits, and the machine code shows nothing to mend."]


def inner_loops(label: str, pair: Pair) -> str:
    """Side by side, with accesses to local memory marked."""
    old, new = pair
    if not (old.code and new.code):
        return paragraphs([f"{label}: there is no machine code to show. It is not recorded, and needs a disassembler."])
    if not (old.code.inner_loop or new.code.inner_loop):
        return paragraphs([f"{label} has no loop in its machine code for {old.arch}."])
    sides = {"before": old, "after": new} if old is not new else {"before and after": old}
    columns = []
    for side, record in sides.items():
        loop = record.code.inner_loop if record.code else []
        loads, stores = local_traffic(loop)
        counts = f"{len(loop)} instructions, {loads} local loads, {stores} local stores"
        lines = [_listed(each) for each in loop[:MAX_INSTRUCTIONS]]
        if len(loop) > MAX_INSTRUCTIONS:
            lines.append("…")
        listing = "\n".join(lines)
        heading = f"<p>{side.capitalize()}, {_under(record)}:<br>{counts}</p>"
        columns.append(f'<div style="flex: 1 1 22em; min-width: 0">{heading}<pre style="{_BOX}">{listing}</pre></div>')
    side_by_side = f'<div style="display: flex; flex-wrap: wrap; gap: 0 2em">{"".join(columns)}</div>'
    return f"<p><b>{as_text(label)}</b> on {old.arch}</p>{side_by_side}"


def _listed(instruction: Instruction) -> str:
    line = instruction.places[-1].line if instruction.places else ""
    text = f"{line:>4}  {html.escape(str(instruction))}"
    return f'<b style="color: {style.RED}">{text}</b>' if instruction.is_local else text


def _under(record: BoundRecord) -> str:
    return record.label if record.as_written else f"at a bound of {record.label}"


def _read(path: Path) -> str | None:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else None
