"""What every GPU conv kernel passes to conv.cuh."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from perflab.backends.cuda.source import C_TYPES, Source, held_type, type_constants
from perflab.core.errors import InputError
from perflab.core.layout import Shape
from perflab.fusion.steps import definitions_of
from perflab.loops.nest import Defined, Operation, Value
from perflab.ops.conv.problem import ConvProblem

# Outputs past the edge whose addresses a tile may work out, though it never reads them.
_TILE_OVERHANG = 4
_AXES = "planes", "rows", "columns"


def filter_by_filter(problem: ConvProblem) -> dict[int, Shape]:
    """The order of the weight's axes in memory, by its place among the inputs."""
    taps = range(2, 2 + problem.rank)
    return {1: (0, *taps, 1) if problem.layout == "channels_last" else (0, 1, *taps)}


def source_for(file: str, problem: ConvProblem, workspace: int = 0, **constants: object) -> Source:
    """`workspace` is the size of any further array that the kernel indexes."""
    batch, channels, *size = problem.input_shape
    axes = zip(size, problem.padding, problem.stride, strict=True)
    padded = batch * channels * math.prod(length + sum(pads) + _TILE_OVERHANG * stride for length, pads, stride in axes)
    sizes = padded, math.prod(problem.output_shape), math.prod(problem.weight_shape), workspace, *problem.dilation
    types = type_constants(problem.dtype, max(sizes))
    kind = {"channels_last": problem.layout == "channels_last", "volume": problem.rank == 3}
    epilogue = {"epilogue": _statements(problem.epilogue), "constants": len(_constants(problem.epilogue))}
    return Source.read(Path(__file__).parent / file, **kind, **types, **epilogue, **constants)


def with_residual(run: Callable[..., None]) -> Callable[..., None]:
    """An executable is given a residual only if its epilogue reads one, and `run` always has a place for it."""
    return lambda x, weight, bias, *rest: run(x, weight, bias, rest[0] if rest[1:] else None, rest[-1])


def _constants(epilogue: Any) -> list[int]:
    return epilogue.constants.view(np.uint64).tolist() if epilogue else [0]


def _statements(epilogue: Any) -> str:
    """The body of `epilogue` in conv.cuh. An operand's place is 0 for the sum, and negative for a constant."""
    if not epilogue:
        return "return sum;"
    if len({place for place in epilogue.places if place > 0}) > 1:
        raise InputError("on a GPU, an epilogue reads at most one array besides the sums")
    steps, known = epilogue.graph.steps, {}
    for number, (function, arguments, dtype) in enumerate(steps):
        if function == "operand":
            constant = f"from_bits<{C_TYPES[dtype.name]}>(conv.constants[{arguments[0]}])"
            place = epilogue.places[arguments[0]]
            known[number] = Defined("sum" if place == 0 else constant if place < 0 else "residual[at]")
    lines = [
        f"const {held_type(step.dtype)} {name} = {_spelled(value)};"
        for step, (name, value) in zip(
            steps, definitions_of(epilogue.graph, range(len(steps)), known, "v"), strict=True
        )
    ]
    return " \\\n    ".join(["", *lines, f"return v{epilogue.graph.outputs[0]};"])


def _spelled(value: Value) -> str:
    return (
        f"np::{value.symbol}({', '.join(map(_spelled, value.operands))})"
        if isinstance(value, Operation)
        else str(value)
    )


def by_axis(values: Sequence[int], names: Sequence[str] = _AXES, flat: int = 1) -> dict[str, int]:
    """An image has `flat` for its depth."""
    return dict(zip(names, (flat, *values)[-3:], strict=True))


def conv_of(problem: ConvProblem) -> dict[str, Any]:
    x, out = ({"channels": shape[1], **by_axis(shape[2:])} for shape in (problem.input_shape, problem.output_shape))
    return (
        {"x": x, "out": out, "channels": problem.channels, "filters": problem.filters}
        | {"constants": _constants(problem.epilogue)}
        | by_axis(problem.filter_size, [f"filter_{axis}" for axis in _AXES])
        | by_axis(problem.stride, [f"stride_{axis}" for axis in "zyx"])
        | by_axis([before for before, _ in problem.padding], ("front", "top", "left"), flat=0)
        | by_axis(problem.dilation, [f"dilation_{axis}" for axis in "zyx"])
    )


def terms_of(problem: ConvProblem) -> dict[str, int]:
    return {"channels": problem.channels, **by_axis(problem.filter_size)}


def threads_of(images: int, channels: int, *size: int) -> dict[str, int]:
    return {"count": images * channels * math.prod(size), "channels": channels, **by_axis(size)}
