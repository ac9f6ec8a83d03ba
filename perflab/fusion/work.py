"""What a fused loop does, counted by term."""

import math
from functools import lru_cache

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.tiling import LONG_RUN, Tiling
from perflab.backends.cpu.traffic import missed_share, summed
from perflab.core.kernel import Work
from perflab.core.layout import ceil_divide
from perflab.fusion.graph import TRANSCENDENTAL, Step
from perflab.fusion.variant import Variant

# Round figures of cycles, which choose among tilings. A calibration must not do that: it would change the order of a
# sum, and so its bits. It gives a rate to each group, since it could not tell the terms within one apart.
_CYCLES = {
    "loop cycles": {
        "block calls": 60.0,
        "rows": 2.0,
        "sums across lanes": 5.0,
        "waits for a sum": 20.0,
        "vector operations": 0.3,
        "gathered elements": 1.5,
    },
    "copy cycles": {"copied runs": 3.0, "copied vectors": 1.0, "copied elements": 1.2, "transposed vectors": 5.0},
    "waiting cycles": {"scattered runs": 20.0},
}
# In simple vector operations. Any other transcendental counts as the first figure, and any other step as one.
_TRANSCENDENTAL_OPERATIONS = 32
_OPERATIONS = {
    **dict.fromkeys(("maximum", "minimum", "max", "min", "fmax", "fmin"), 4),
    **dict.fromkeys(("divide", "reciprocal", "compensated_sum"), 10),
    **dict.fromkeys(("exp", "exp2"), 26),
    **dict.fromkeys(("erf", "erfc", "ndtr", "logaddexp", "arcsinh", "arccosh", "arctan2"), 64),
    **dict.fromkeys(("operand", "store"), 0.5),
    "sqrt": 14,
    "power": 140,
    # The exponent is nearly always one of those that take a multiplication or two.
    "power_by_scalar": 4,
}
# For each lane, of a step that has no vector instruction.
_LANE_OPERATIONS = {"floor_divide": 30, "remainder": 30, "fmod": 30}


def in_cycles(*parts: Work) -> Work:
    """Every group is named, even at zero, so that a calibration gives it a rate."""
    work = summed(*parts)
    return {
        group: sum(work.get(term, 0) * cycles for term, cycles in terms.items()) for group, terms in _CYCLES.items()
    }


def bytes_moved(tiling: Tiling) -> int:
    """An element that has a cache line to itself brings all of that line."""
    walk, total = tiling.walk, 0
    for array, steps in enumerate(walk.steps):
        if array not in tiling.counted:
            is_alone = min((abs(step) for step in steps if step), default=0) >= CACHE_LINE
            total += walk.size_of(array) * (CACHE_LINE // walk.itemsizes[array] if is_alone else 1)
    return total


def scattered_runs(tiling: Tiling) -> Work:
    """The sweeps that start far from where the last one ended, each of which waits for memory."""
    walk, runs = tiling.walk, 0.0
    for array, (run, onward) in tiling.runs(tiling.block).items():
        size = walk.size_of(array)
        if onward != tiling.advancing or run < LONG_RUN:
            runs += size / max(run, CACHE_LINE) * missed_share(size, tiling.target.l2_bytes)
    return {"scattered runs": runs}


def loop_work(variant: Variant, tiling: Tiling) -> Work:
    """Of all the calls of the variant's routine. The last step of a row costs as much as a full one."""
    length, height, _ = tiling.seen.lengths
    rows = math.prod(tiling.walk.lengths) / length
    steps = rows * ceil_divide(length, variant.lanes)
    passes, operations, gathers, once = _counts(variant, tiling.target.vector_bytes)
    work = {"vector operations": steps * operations, "gathered elements": steps * variant.lanes * gathers}
    if variant.down:
        work["vector operations"] += steps / height * once
        return work | {"rows": steps / height * passes}
    # A later pass cannot start until the lanes of the last have been combined.
    waits = rows * (passes - 1)
    return work | {
        "rows": rows * passes,
        "sums across lanes": rows * len(variant.graph.reductions),
        "waits for a sum": waits,
    }


@lru_cache(1024)
def _counts(variant: Variant, vector_bytes: int) -> tuple[int, float, int, float]:
    """The passes, the operations and the gathers of one step in all of them, and the operations that are hoisted."""
    graph, lanes = variant.graph, variant.lanes
    inputs, moves = len(graph.operand_types), variant.moves_along_reduction

    def operations(step: Step) -> float:
        if step.function in _LANE_OPERATIONS or (step.function == "power" and step.dtype.itemsize == 8):
            return lanes * _LANE_OPERATIONS.get(step.function, _OPERATIONS["power"])
        count = _OPERATIONS.get(step.function, _TRANSCENDENTAL_OPERATIONS if step.function in TRANSCENDENTAL else 1)
        if step.function in TRANSCENDENTAL and step.dtype.itemsize == 8:
            count *= 1.5
        return count * max(lanes * step.dtype.itemsize / vector_bytes, 1)

    stored = [number for number, along in zip(graph.outputs, moves[inputs:], strict=True) if along]
    passes = [graph.steps[number].arguments for number in graph.reductions] + ([stored] if stored else [])
    varying = graph.varying([operand for operand in range(inputs) if moves[operand]])
    known, repeated = set(graph.reductions), list[int]()
    for wanted in passes:
        needed = [number for number in graph.needed(wanted, known) if number in varying or not graph.reductions]
        repeated += [number for number in needed if number not in known]
        known.update(number for number in needed if graph.steps[number].function in TRANSCENDENTAL)
    steps = [graph.steps[number] for number in (*repeated, *graph.reductions)]
    steps += [Step("store", (), graph.steps[number].dtype) for number in stored]
    loaded = [step.arguments[0] for step in steps if step.function == "operand"]
    gathers = sum(variant.motions[array] == "strided" for array in (*loaded, *range(inputs, len(moves))))
    hoisted = sum(operations(step) + 1 for number, step in enumerate(graph.steps) if number not in varying)
    return len(passes), sum(map(operations, steps)), gathers, hoisted
