"""A function that Numba has not compiled: its passes over memory, and the two ways to compile it."""

import dis
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numba

from perflab.diagnosis.causes import Advice, Cause, Function, Place, Remedy, Site
from perflab.fusion.fuse import fuse
from perflab.fusion.plan import FusionPlan
from perflab.runtime.explain import explain

COMPILERS: dict[Cause, Callable[..., Any]] = {Cause.TEMPORARIES: fuse, Cause.INTERPRETER: numba.njit}


def first_line(function: Callable[..., Any], opname: str | tuple[str, ...]) -> Place | None:
    """That of its first instruction whose name starts so."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    for instruction in dis.get_instructions(code) if code else ():
        if instruction.opname.startswith(opname) and instruction.positions and instruction.positions.lineno:
            return Place(Function.of(function).start.file, instruction.positions.lineno)
    return None


def loop_line(function: Callable[..., Any]) -> Place | None:
    return first_line(function, "FOR_ITER") or first_line(function, ("JUMP_BACKWARD", "POP_JUMP_BACKWARD"))


def compiling(function: Callable[..., Any], loop: Place) -> Remedy:
    advice = Advice(
        "Python's interpreter runs this loop, and makes an object of each number.",
        "Compile it with Numba, and then diagnose it again.",
        "@numba.njit",
    )
    return Remedy(Cause.INTERPRETER, Function.of(function), (Site(loop, advice),))


def fusing(function: Callable[..., Any], arguments: Sequence[object]) -> tuple[int, list[Remedy], list[str]]:
    """The count of elements that NumPy computes, the remedy if there is anything to fuse, and notes."""
    plan = cast(FusionPlan, explain(fuse(function), *arguments))
    groups = [group for group in plan.groups if not group.reason]
    notes = [f"Neither counted nor fused: {group.reason}, at {group.line}." for group in plan.groups if group.reason]
    if not groups:
        return 0, [], ["perflab.fuse finds nothing to fuse. If this calls a Numba function, diagnose that one.", *notes]
    passes = sum(len(group.operations) for group in groups)
    why = (
        f"NumPy makes {passes} passes over memory, with {passes - len(groups)} temporary arrays, and moves "
        f"{plan.unfused_bytes:,} bytes. Fused, that is {len(groups)} loop(s) and {plan.fused_bytes:,} bytes."
    )
    named = Function.of(function)
    place = first_line(function, ("BINARY_OP", "CALL", "COMPARE_OP")) or named.start
    remedy = Remedy(Cause.TEMPORARIES, named, (Site(place, Advice(why, "Fuse it.", "@perflab.fuse")),))
    return sum(len(group.operations) * math.prod(group.shape) for group in groups), [remedy], notes
