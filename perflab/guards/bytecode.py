"""What a function's bytecode shows: the names that each line mentions, and the kinds of statement that it has."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from dis import Instruction, get_instructions, hasname
from functools import lru_cache
from itertools import takewhile
from types import CodeType

_ON_GLOBALS = "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_VARIABLE_LOADS = "LOAD_FAST", "LOAD_DEREF"
_SIMPLE_LOADS = "LOAD_CONST", "LOAD_GLOBAL", *_VARIABLE_LOADS
_CALLS = "PRECALL", "CALL"
# The place of the attribute's name among each one's arguments.
_FUNCTIONS_OF_NAMES = {"getattr": 1, "hasattr": 1, "setattr": 1}
_METHODS_OF_NAMES = {"__getattribute__": 0, "__setattr__": 0}
_REFLECTIVE = {*_FUNCTIONS_OF_NAMES, *_METHODS_OF_NAMES, "delattr", "vars", "__delattr__", "__dict__", "__reduce_ex__"}


@dataclass
class Line:
    """`paths` start at a global, as ("torch", "nn", "functional") does. `imports` are written as in the source.

    `name_variables` hold the names of further attributes, as in `getattr(self, name)`. A line that is `reflective` may
    reach attributes whose names it works out.
    """

    attributes: set[str] = field(default_factory=set)
    paths: set[tuple[str, ...]] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    name_variables: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    reflective: bool = False


@lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    """By line number."""
    instructions = [each for each in get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    lines: dict[int | None, Line] = defaultdict(Line)
    # What continues the path that starts at a place, as "relu" does in `getattr(torch, "relu")`.
    continuations: dict[int, list[str]] = {}
    for place, instruction in enumerate(instructions):
        line, name = lines[instruction.positions.lineno if instruction.positions else None], instruction.argval
        names = name if isinstance(name, tuple) else [name]
        if instruction.opname.startswith(_VARIABLE_LOADS):
            line.variables.update(names)
        elif instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            line.stored.update(names)
        elif instruction.opname == "MATCH_CLASS":
            line.reflective = True
        elif instruction.opname == "IMPORT_NAME":
            line.imports.add("." * instructions[place - 2].argval + name)
        elif instruction.opcode in hasname:
            following, is_global = instructions[place + 1 :], instruction.opname in _ON_GLOBALS
            given = _name_given(following, (_FUNCTIONS_OF_NAMES if is_global else _METHODS_OF_NAMES).get(name))
            if given is None:
                line.reflective |= name in _REFLECTIVE
                if is_global:
                    line.paths.add((name, *_attribute_path(following), *continuations.get(place, ())))
                else:
                    line.attributes.add(name)
            elif given.opname == "LOAD_CONST":
                line.attributes.add(given.argval)
                continuations[place + 1] = [given.argval]
            else:
                line.name_variables.add(given.argval)
    for line in lines.values():
        # A variable is read as its line starts, which is too early if the line sets it.
        line.reflective |= not line.stored.isdisjoint(line.name_variables)
    return dict(lines)


def _attribute_path(instructions: Sequence[Instruction]) -> list[str]:
    return [each.argval for each in takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, instructions)]


def _name_given(arguments: Sequence[Instruction], place: int | None) -> Instruction | None:
    """What loads the name in a call such as `getattr(self.config, "name", None)`, if its arguments are that simple."""
    if place is None:
        return None
    loads = list(takewhile(lambda each: each.opname.startswith((*_SIMPLE_LOADS, "LOAD_ATTR")), arguments))
    starts = [number for number, each in enumerate(loads) if each.opname != "LOAD_ATTR"]
    call = arguments[len(loads)]
    if call.opname not in _CALLS or call.arg != len(starts) or len(starts) not in (place + 1, place + 2):
        return None
    name, after = arguments[starts[place] : starts[place] + 2]
    is_simple = name.opname != "LOAD_GLOBAL" and isinstance(name.argval, str) and after.opname != "LOAD_ATTR"
    return name if is_simple else None


@lru_cache(4096)
def opcodes_of(code: CodeType) -> frozenset[str]:
    """By name, with those of the functions and comprehensions that it defines."""
    inner = (opcodes_of(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(each.opname for each in get_instructions(code)).union(*inner)


def has_loop(code: CodeType) -> bool:
    return any("BACKWARD" in name for name in opcodes_of(code))


def is_augmented(code: CodeType, offset: int) -> bool:
    """Whether the instruction there is an operator such as `+=`."""
    return offset in _augmented_offsets(code)


@lru_cache(256)
def _augmented_offsets(code: CodeType) -> frozenset[int]:
    operators = (each for each in get_instructions(code) if each.opname == "BINARY_OP")
    return frozenset(each.offset for each in operators if each.argrepr.endswith("="))
