"""The CPU against the GPU, over size: measured where there is a GPU, and modelled where there is none."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from perflab.backends.cuda.work import HOST_TERMS
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem, Spec
from perflab.core.target import Gpu
from perflab.fusion.samples import FORMULAS
from perflab.measure.checking import TOLERANCES, check_answer
from perflab.measure.journal import Journal
from perflab.measure.layers import Benchmark, measure_layers
from perflab.measure.limits import FLOAT32
from perflab.measure.records import Measurement
from perflab.measure.timing import Call, Effort, best, time_calls
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.runtime.planner import plan_for
from perflab.workloads.workload import Layer

if TYPE_CHECKING:
    import pandas as pd

WORKLOAD = "crossover"
TITLES = {"conv2d": "3x3 conv of 64 channels", "upsample_trilinear": "upsample by 2", "fused": "fused GELU"}
COLUMNS = "operation", "size", "megabytes", "gpu_kernel", "cpu", "transfer", "launch", "kernel"
_TRANSFER_TERMS, _LAUNCH_TERMS = ("copies", "upload bytes", "download bytes"), (*HOST_TERMS, "launches")


def cases(most_bytes: float) -> list[Layer]:
    """For each operation, sizes that grow about four times a step. The smallest is always there."""

    def case(size: str, problem: Problem) -> Layer:
        return Layer(f"{TITLES[problem.operation]}: {size}", 1, problem)

    def conv(step: int) -> Layer:
        options, side = ConvOptions.checked((64, 64, 3, 3), 1, 1, 1, 1), 8 << step
        return case(f"{side} px", ConvProblem.of(options, (1, 64, side, side), FLOAT32, "channels_last", prepared=True))

    def upsample(step: int) -> Layer:
        side = round(4 * 4 ** (step / 3))
        volume = Spec.dense((1, 8, side, side, side), FLOAT32)
        return case(f"{side} voxels a side", UpsampleProblem.forward_of(volume, None, 2, False, False))

    def fused(step: int) -> Layer:
        return case(f"{2048 * 4**step:,} elements", FORMULAS["gelu"].problem(2048 * 4**step))

    return [
        layer
        for make in (conv, upsample, fused)
        for layer in (make(0), *takewhile(lambda each: each.problem.least_bytes <= most_bytes, map(make, range(1, 20))))
    ]


def modelled(layers: Sequence[Layer], gpu: Gpu, effort: Effort) -> pd.DataFrame:
    """The CPU's times are still measured."""
    rows = []
    for layer, samples in time_calls({layer: _checked_cpu_call(layer) for layer in layers}, effort).items():
        problem, plan = layer.problem, plan_for(layer.problem, device="cuda", gpu=gpu)
        terms = dict(plan[plan.chosen].terms)
        transfer, launch = (sum(terms.pop(term, 0) for term in group) for group in (_TRANSFER_TERMS, _LAUNCH_TERMS))
        heading = problem.operation, layer.name.partition(": ")[2], problem.least_bytes / 1e6, plan.chosen
        rows.append((*heading, best(samples), transfer, launch, sum(terms.values())))
    return _table(rows)


def measure(layers: Sequence[Layer], effort: Effort) -> Iterator[Measurement]:
    benchmark, journal = Benchmark(WORKLOAD, len(layers), effort, "cuda", peers=True, transfers=True), Journal()
    for layer in layers:
        yield from measure_layers([layer], benchmark, journal)


def split(measurements: Iterable[Measurement]) -> pd.DataFrame:
    """The kernel is timed by events. The launch is what a call adds to it, and the transfer what host arrays add."""
    rows = []
    for m in measurements:
        if m.gpu and "from_host" in m.gpu:
            kernel, (call, from_host, on_cpu) = best(m.rounds), (min(m.gpu[k]) for k in ("call", "from_host", "on_cpu"))
            parts = max(from_host - call, 0.0), max(call - kernel, 0.0), kernel
            rows.append(
                (m.operation, m.layer.partition(": ")[2], (m.least_bytes or 0) / 1e6, m.contender, on_cpu, *parts)
            )
    return _table(rows)


def first_win(rows: pd.DataFrame, gpu_seconds: pd.Series) -> Any:
    """The row of the least size from which the GPU stays ahead, or None."""
    behind = rows.megabytes[gpu_seconds >= rows.cpu]
    return next(rows[rows.megabytes > max(behind, default=0)].itertuples(), None)


def _table(rows: list[Any]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=COLUMNS)


def _checked_cpu_call(layer: Layer) -> Call:
    operation, inputs = OPERATIONS[layer.problem.operation], layer.problem.random_inputs()
    call = partial(operation.call(layer.problem, inputs), device="cpu")
    check_answer(layer.name, call(), operation.reference(layer.problem, *inputs), TOLERANCES["float32"])
    return call
