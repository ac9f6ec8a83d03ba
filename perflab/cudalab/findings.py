"""What a kernel's machine code shows that its author would want to know, with the source lines where they are known."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath

from perflab.backends.cuda.resources import BuiltKernel
from perflab.backends.cuda.sass import Address, Instruction, MachineCode, Place, local_traffic
from perflab.backends.cuda.symbols import declaration
from perflab.cudalab.records import Language

MAX_LINES = 4
# What sinf and cosf keep on the stack for large arguments, and how often each reads it at a computed place.
ANGLE_REDUCTION_BYTES, ANGLE_REDUCTION_LOADS = 32, 3
_FLOAT64_ARITHMETIC = "DADD", "DMUL", "DFMA", "DSETP", "DMNMX"
_TOOLKIT_HEADER = re.compile(r"[/\\](nvidia|cuda[-\d.]*|CUDA|targets)[/\\](.*[/\\])?include[/\\]")
_COMPILERS_OWN = re.compile(r"[/\\](triton[/\\](language|experimental)|numba[/\\](cuda|core|np|cpython))[/\\]")
# A notebook names the file of a cell by a hash of its text.
_CELL = re.compile(r"ipykernel_\d+[/\\]\d+\.py$|<ipython-input-[\w-]+>$")
_FLOAT64_ARRAY = re.compile(r"\*k?fp64|array\((float64|complex128)")
_FLOAT64_CAUSES = {
    "cuda": "A constant such as 0.5, without its f, is a double.",
    "triton": "A value was made as tl.float64, or converted to it.",
    "numba-cuda": "A Python float such as 0.5 is a float64, and float32(0.5) is not.",
}
_REGISTER = re.compile(r"\bU?R\d+\b")
_DIVISION_ROUTINE = re.compile(r"__cuda_sm\d+_(div|rem)_[su]\d+")


def findings(kernel: BuiltKernel, language: Language, signature: str) -> tuple[str, ...]:
    """A kernel in Python has its types in `signature`, and one in C++ has them in its symbol."""
    float64 = None if _FLOAT64_ARRAY.search(signature) else _float64(kernel, language)
    found = _spills_in_loop(kernel), _local_arrays(kernel), float64, _division_in_loop(kernel)
    return tuple(sentence for sentence in found if sentence)


def kind_of(finding: str) -> str:
    """What it is about, without the counts and line numbers that any edit may move."""
    return re.split(r":|, at |\.$", re.sub(r"^.* of local memory that", "Local memory that", finding))[0]


def file_label(file: str) -> str:
    return "cell" if _CELL.search(file) else PurePath(file).name


def _own_place(instruction: Instruction) -> Place | None:
    """The innermost line that is the user's, and not in one of CUDA's headers or a compiler's library."""
    theirs = _TOOLKIT_HEADER, _COMPILERS_OWN
    return next((place for place in instruction.places if not any(each.search(place.file) for each in theirs)), None)


def _spills(kernel: BuiltKernel) -> set[Address]:
    """Their addresses. Older tools do not mark them, but a spill always has a fixed place on the stack."""
    code, resources = kernel.code, kernel.resources
    if not code:
        return set()
    local = [each for each in code.instructions if each.is_local]
    marked = {each.address for each in local if each.is_marked_spill}
    if marked or (resources.spill_store_bytes or 0) <= code.bytes_moved("STL", code.register_saves):
        return marked | code.register_saves
    return {each.address for each in local if each.stack_offset is not None}


def _spills_in_loop(kernel: BuiltKernel) -> str | None:
    spills, loops = _spills(kernel), kernel.code.innermost_loops if kernel.code else []
    inside = max(([each for each in loop if each.address in spills] for loop in loops), key=len, default=[])
    if not inside:
        return None
    loads, stores = local_traffic(inside)
    return f"Spills in the inner loop: {_counted(loads, 'load')} and {_counted(stores, 'store')}{_at(inside)}."


def _local_arrays(kernel: BuiltKernel) -> str | None:
    resources, code = kernel.resources, kernel.code
    if not code:
        if resources.stack_bytes and resources.spill_store_bytes == 0:
            return f"{_size(resources.stack_bytes)} of local memory that is not spills: arrays, or a call's arguments."
        return None
    spills = _spills(kernel)
    others = [each for each in code.instructions if each.is_local and each.address not in spills]
    indexed = [each for each in others if each.stack_offset is None]
    slots = {
        byte
        for each in code.instructions
        if each.address in spills
        for byte in range(each.stack_offset or 0, (each.stack_offset or 0) + each.bytes_moved)
    }
    size = (resources.stack_bytes - len(slots)) // 8 * 8
    # Stores alone are the arguments of a call such as printf.
    is_read = any(each.operation == "LDL" for each in others)
    if not (indexed and is_read) or size <= ANGLE_REDUCTION_BYTES * code.reduces_angles:
        return None
    # A call's arguments add to the stack, so there its size cannot tell an array from the table of a sine.
    has_call = any(each.opcode.startswith("CALL.ABS") for each in code.instructions)
    loads, stores = local_traffic(indexed)
    if has_call and stores <= code.angle_reductions and loads <= ANGLE_REDUCTION_LOADS * code.angle_reductions:
        return None
    is_upper_limit = resources.spill_store_bytes is None or has_call or code.reduces_angles
    amount = ("up to " if is_upper_limit else "about " if slots else "") + _size(size)
    return f"Arrays in local memory: {amount} for each thread, indexed at run time{_at(indexed)}."


def _float64(kernel: BuiltKernel, language: Language) -> str | None:
    """A float32 kernel converts to or from float32, and neither names nor stores a double."""
    if not kernel.code or re.search(r"[dD]ouble", "".join(declaration(kernel.symbol))):
        return None
    arithmetic = list(_own_float64(kernel.code))
    opcodes = {each.opcode for each in kernel.code.instructions}
    narrows, widens = (any(o.startswith("F2F") and way in o for o in opcodes) for way in (".F32.F64", ".F64.F32"))
    stores_wide = any(re.match(r"(STG|RED|ATOM).*[.F](64|128)", opcode) for opcode in opcodes)
    if not arithmetic or not (narrows or (widens and not stores_wide)):
        return None
    return (
        f"Float64 arithmetic in a float32 kernel: {_counted(len(arithmetic), 'instruction')}{_at(arithmetic)}. "
        f"{_FLOAT64_CAUSES[language]}"
    )


def _own_float64(code: MachineCode) -> Iterator[Instruction]:
    """sinf and cosf scale one 64-bit integer in float64, for large arguments only. That is not the user's doing."""
    theirs: set[str] = set()
    for each in code.instructions:
        written, read = _registers(each)
        starts = each.opcode == "I2F.F64.S64" and code.reduces_angles
        follows = each.operation in ("DMUL", "DSETP") and bool(theirs & read)
        theirs = theirs | {written} if starts or follows else theirs - {written}
        if each.operation in _FLOAT64_ARITHMETIC and not follows:
            yield each


def _division_in_loop(kernel: BuiltKernel) -> str | None:
    if not kernel.code:
        return None
    looped = {each.address for loop in kernel.code.innermost_loops for each in loop}
    if not (inside := [each for each in _divisions(kernel.code) if each.address in looped]):
        return None
    return f"Integer division by a variable in the inner loop{_at(inside)}."


def _divisions(code: MachineCode) -> Iterator[Instruction]:
    """A divisor's reciprocal is estimated in floats, refined by one high multiply, and applied by another.

    The first two steps often move out of the loop, so the registers are followed to the third.
    """
    estimates: set[str] = set()
    reciprocals: set[str] = set()
    for each in code.instructions:
        if each.operation == "CALL" and _DIVISION_ROUTINE.search(each.operands):
            yield each
        written, read = _registers(each)
        if not written:
            continue
        is_high_multiply = each.opcode in ("IMAD.HI.U32", "IMAD.WIDE.U32", "UIMAD.WIDE.U32")
        is_move = "MOV" in each.opcode or each.operation == "R2UR"
        from_estimate, from_reciprocal = bool(estimates & read), bool(reciprocals & read)
        estimates.discard(written)
        reciprocals.discard(written)
        if each.operation in ("I2F", "UI2F") and each.opcode.endswith(".RP"):
            estimates.add(written)
        elif from_estimate and is_high_multiply:
            estimates -= read
            reciprocals.add(_next_register(written) if "WIDE" in each.opcode else written)
        elif from_estimate:
            estimates.add(written)
        elif from_reciprocal and is_move:
            reciprocals.add(written)
        elif from_reciprocal and is_high_multiply:
            yield each


def _registers(instruction: Instruction) -> tuple[str, set[str]]:
    """The one that it writes, if that is its first operand, and those that it reads."""
    names = _REGISTER.findall(instruction.operands)
    return (names[0], {*names[1:]}) if _REGISTER.match(instruction.operands) else ("", {*names})


def _next_register(name: str) -> str:
    return re.sub(r"\d+", lambda number: str(int(number[0]) + 1), name)


def _at(instructions: Iterable[Instruction]) -> str:
    places: Sequence[Place] = sorted({place for each in instructions if (place := _own_place(each))})
    named = [f"{file_label(place.file)}:{place.line}" for place in places[:MAX_LINES]]
    more = f" and {_counted(len(places) - MAX_LINES, 'more line')}" * (len(places) > MAX_LINES)
    return f", at {', '.join(named)}{more}" if named else ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _size(count: int) -> str:
    return f"{count} bytes" + f" ({count / 1024:.3g} KB)" * (count >= 1024)
