"""Spells a lowered elementwise program as a CUDA kernel, with a thread for each point of its loops."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from perflab.backends.cuda.source import C_TYPES, held_type
from perflab.loops.program import Access, Apply, Assign, Expression, For, Program, Register, Statement, Store, Visit


class Signature(NamedTuple):
    """The kernel takes the `buffers`, the `integers`, each loop's extent from the outermost, and their product.

    A buffer in `by_value` has one element, which is passed in place of a pointer.
    """

    name: str
    buffers: Mapping[str, np.dtype]
    by_value: frozenset[str]
    integers: Sequence[str]
    registers: Mapping[str, np.dtype]


def loops_of(program: Program) -> list[For]:
    loops, body = [], program.body
    while len(body) == 1 and isinstance(body[0], For):
        loops.append(body[0])
        body = body[0].body
    return loops


def print_kernel(program: Program, signature: Signature) -> str:
    loops = loops_of(program)
    written = {statement.target.buffer for statement in loops[-1].body if isinstance(statement, Store)}
    buffers = [
        f"{'const ' * (name not in written)}{C_TYPES[dtype.name]}{'*' * (name not in signature.by_value)} {name}"
        for name, dtype in signature.buffers.items()
    ]
    extents = [*(f"Divisor {loop.name}_extent" for loop in loops), "offset_t threads"]
    groups = buffers, [f"offset_t {name}" for name in signature.integers], extents
    body = [
        "offset_t point = thread_number();",
        "if (point >= threads) return;",
        *(f"const offset_t {loop.name} = take(point, {loop.name}_extent);" for loop in reversed(loops)),
        *_lines(loops[-1].body, signature),
    ]
    lines = [
        '#include "numpy.cuh"\n',
        f'extern "C" __global__ void __launch_bounds__(256) {signature.name}(',
        ",\n".join(f"    {', '.join(group)}" for group in groups) + ") {",
        *(f"    {line}" for line in body),
        "}\n",
    ]
    return "\n".join(lines)


def _lines(statements: Sequence[Statement], signature: Signature) -> Iterator[str]:
    width = next(statement.target.lanes.width for statement in statements if isinstance(statement, Store))
    for statement in statements:
        match statement:
            case Assign(register, Access() as access):
                yield f"const auto {register.name} = {_load(access, width, signature)};"
            case Assign(register, Register(name)):
                yield f"const auto& {register.name} = {name};"
            case Assign(register, value):
                name, held = register.name, held_type(signature.registers[register.name])
                yield f"Vector<{held}, {width}> {name}; EACH_LANE({width}) {name}[lane] = {_in_lane(value)};"
            case Store(target, Register(name)):
                yield f"store({target.buffer} + ({target.offset}), {name}, {_lanes(target)});"
            case Visit():
                pass
            case _:
                raise NotImplementedError(f"the CUDA printer has no spelling for {statement}")


def _load(access: Access, width: int, signature: Signature) -> str:
    held = held_type(signature.buffers[access.buffer])
    if access.buffer in signature.by_value:
        return f"splat<{held}, {width}>({access.buffer})"
    if access.step.constant == 0:
        return f"splat<{held}, {width}>({access.buffer}[{access.offset}])"
    return f"load<{held}, {width}>({access.buffer} + ({access.offset}), {_lanes(access)})"


def _lanes(access: Access) -> str:
    (count,) = access.lanes.limits or (access.lanes.width,)
    return f"{access.step}, {count}"


def _in_lane(value: Expression) -> str:
    if isinstance(value, Apply):
        return f"np::{value.symbol}({', '.join(map(_in_lane, value.operands))})"
    assert isinstance(value, Register), value
    return f"{value.name}[lane]"
