"""What a fused loop does, counted by term. A calibration gives each term its rate."""

import math
from functools import lru_cache

from perflab.backends.cpu.memory import CACHE_LINE
from perflab.backends.cpu.tiling import Tiling
from perflab.backends.cpu.traffic import missed_share
from perflab.core.kernel import Work
from perflab.core.layout import ceil_divide
from perflab.fusion.graph import TRANSCENDENTAL, Step
from perflab.fusion.variant import Variant

# Round figures that choose among tilings. A calibration must not: it would change the order of a sum, and so its bits.
CYCLES = {
    "block calls": 50.0,
    "rows": 2.0,
    "sums across lanes": 20.0,
    "vector operations": 0.4,
    "gathered elements": 3.0,
    "scattered runs": 20.0,
    "copied runs": 3.0,
    "copied vectors": 1.0,
    "copied elements": 1.2,
    "transposed vectors": 3.5,
}
# In simple vector operations. Any other transcendental counts as the first figure, and any other step as one.
_TRANSCENDENTAL_OPERATIONS = 36
_OPERATIONS = {
    **dict.fromkeys(("maximum", "minimum", "max", "min", "fmax", "fmin"), 3),
    **dict.fromkeys(("divide", "reciprocal", "compensated_sum"), 7),
    **dict.fromkeys(("exp", "exp2"), 20),
    **dict.fromkeys(("erf", "erfc", "ndtr", "logaddexp", "arcsinh", "arccosh", "arctan2"), 64),
    "sqrt": 10,
    "power": 140,
    # The exponent is nearly always one of those that take a multiplication or two.
    "power_by_scalar": 4,
}
# For each lane, of a step that has no vector instruction.
_LANE_OPERATIONS = {"floor_divide": 30, "remainder": 30, "fmod": 30}


def cycles_of(work: Work) -> float:
    return sum(count * CYCLES[term] for term, count in work.items())


def bytes_moved(tiling: Tiling) -> int:
    """An element that has a cache line to itself brings all of that line."""
    walk, total = tiling.walk, 0
    for array, steps in enumerate(walk.steps):
        if array not in tiling.counted and (axes := walk.in_memory_order(array)):
            each = CACHE_LINE if abs(steps[axes[0]]) >= CACHE_LINE else walk.itemsizes[array]
            total += each * math.prod(walk.lengths[axis] for axis in axes)
    return total


def scattered_runs(tiling: Tiling) -> Work:
    """The sweeps that start far from where the last one ended, each of which waits for memory."""
    walk, runs = tiling.walk, 0.0
    advancing = next((axis for axis, pieces in enumerate(tiling.pieces) if pieces > 1), None)
    for array in range(len(walk.steps)):
        size = walk.itemsizes[array] * math.prod(walk.lengths[axis] for axis in walk.in_memory_order(array))
        run, onward = tiling.run_of(array, tiling.block)
        if array not in tiling.counted and (onward != advancing or run < 16 * CACHE_LINE):
            runs += size / run * missed_share(size, tiling.target.l2_bytes)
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
    return work | {"rows": rows * passes, "sums across lanes": rows * len(variant.graph.reductions)}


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
