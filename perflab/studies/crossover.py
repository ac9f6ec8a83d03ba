"""The CPU against the GPU, over size: measured where there is a GPU, and modelled where there is none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perflab.api.explain import explain
from perflab.api.fuse import fuse
from perflab.api.fusion_plan import fused_gpu_costs
from perflab.api.planner import plan_for
from perflab.backends.cuda import arrays, device
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.journal import Journal
from perflab.bench.limits import FLOAT32
from perflab.bench.records import Measurement
from perflab.bench.timing import Call, Effort, best, race
from perflab.core.kernel import Problem
from perflab.core.target import Gpu
from perflab.ops import OPERATIONS
from perflab.ops.conv.problem import ConvOptions, ConvProblem
from perflab.ops.upsample.problem import UpsampleProblem
from perflab.studies.contenders import public_call, random_inputs
from perflab.studies.formulas import FORMULAS
from perflab.studies.gpu_races import Contest, hold, layer_contest
from perflab.workloads.workload import Layer

if TYPE_CHECKING:
    import pandas as pd

WORKLOAD = "crossover"
FORMULA = FORMULAS["gelu"]
TITLES = {"conv2d": "3x3 conv of 64 channels", "upsample_trilinear": "upsample by 2", "fused": "fused GELU"}
COLUMNS = "operation", "size", "megabytes", "gpu_kernel", "cpu", "transfer", "launch", "kernel"
_TRANSFER_TERMS, _LAUNCH_TERMS = ("copies", "upload bytes", "download bytes"), ("call", "launches")


class Case(NamedTuple):
    """A fused case has a number of elements in place of a problem."""

    operation: str
    size: str
    least_bytes: int
    problem: Problem | int


def cases(most_bytes: float) -> list[Case]:
    """For each operation, sizes that grow about four times a step. The smallest is always there."""

    def conv(step: int) -> Case:
        options, side = ConvOptions.checked((64, 64, 3, 3), 1, 1, 1, 1), 8 << step
        problem = ConvProblem.of(options, (1, 64, side, side), FLOAT32, "channels_last", prepared=True)
        return Case(problem.operation, f"{side} px", problem.least_bytes, problem)

    def upsample(step: int) -> Case:
        side = round(4 * 4 ** (step / 3))
        problem = UpsampleProblem.forward_of((1, 8, *[side] * 3), FLOAT32, "channels_first", None, 2, False, False)
        return Case(problem.operation, f"{side} voxels a side", problem.least_bytes, problem)

    def fused(step: int) -> Case:
        elements = 2048 * 4**step
        return Case("fused", f"{elements:,} elements", 2 * elements * FLOAT32.itemsize, elements)

    return [
        case
        for make in (conv, upsample, fused)
        for case in (make(0), *takewhile(lambda case: case.least_bytes <= most_bytes, map(make, range(1, 20))))
    ]


def modelled(chosen: Sequence[Case], gpu: Gpu, effort: Effort) -> pd.DataFrame:
    """The CPU's times are still measured."""
    rows = []
    for case, samples in race({case: _checked_cpu_call(case) for case in chosen}, effort).items():
        if isinstance(case.problem, int):
            each_way = [case.least_bytes // 2]
            name, terms = "fused", fused_gpu_costs(FORMULA.gpu_loop(case.problem), gpu, each_way, each_way)[0]
        else:
            plan = plan_for(case.problem, device="cuda", gpu=gpu)
            name, terms = next((c.name, dict(c.terms)) for c in plan.candidates if c.name == plan.chosen)
        transfer, launch = (sum(terms.pop(term) for term in group) for group in (_TRANSFER_TERMS, _LAUNCH_TERMS))
        rows.append((*case[:2], case.least_bytes / 1e6, name, best(samples), transfer, launch, sum(terms.values())))
    return _table(rows)


def measure(chosen: Sequence[Case], effort: Effort) -> Iterator[Measurement]:
    run = Journal(None, "").run
    for case in chosen:
        with contextlib.ExitStack() as cleanup:
            if isinstance(case.problem, int):
                contest = _fused_contest(case, case.problem)
            else:
                contest = layer_contest(Layer(f"{case.operation}: {case.size}", 1, case.problem), cleanup, True)
            yield from hold(contest, run, WORKLOAD, effort)


def split(measurements: Iterable[Measurement]) -> pd.DataFrame:
    """The kernel is timed by events. The launch is what a call adds to it, and the transfer what host arrays add."""
    rows = []
    for m in measurements:
        if m.gpu and "from_host" in m.gpu:
            kernel, (call, from_host, on_cpu) = best(m.rounds), (min(m.gpu[k]) for k in ("call", "from_host", "on_cpu"))
            parts = max(from_host - call, 0.0), max(call - kernel, 0.0), kernel
            rows.append((m.operation, m.layer.partition(": ")[2], m.least_bytes / 1e6, m.contender, on_cpu, *parts))
    return _table(rows)


def first_win(rows: pd.DataFrame, gpu_seconds: pd.Series) -> Any:
    """The row of the least size from which the GPU stays ahead, or None."""
    behind = rows.megabytes[gpu_seconds >= rows.cpu]
    return next(rows[rows.megabytes > max(behind, default=0)].itertuples(), None)


def _table(rows: list[Any]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=COLUMNS)


def _checked_cpu_call(case: Case) -> Call:
    call: Call
    if isinstance(case.problem, int):
        inputs = FORMULA.inputs(case.problem)
        call, expected = partial(fuse(FORMULA.function, strict=True), *inputs), FORMULA.function(*inputs)
    else:
        inputs = random_inputs(case.problem)
        call = partial(public_call(case.problem, inputs), device="cpu")
        expected = OPERATIONS[case.operation].reference(case.problem, *inputs)
    check_answer(f"{case.operation} of {case.size}", call(), expected, TOLERANCES["float32"])
    return call


def _gelu_in_cupy(a: Any) -> Any:
    """`cupy.fuse` follows only CuPy's own functions."""
    return 0.5 * a * (1 + device.current().cupy.tanh(0.7978846 * (a + 0.044715 * a * a * a)))


def _fused_contest(case: Case, elements: int) -> Contest:
    function, inputs = fuse(FORMULA.function, strict=True), FORMULA.inputs(elements)
    resident = [arrays.upload(array) for array in inputs]
    peer = device.current().fused_by_cupy(_gelu_in_cupy)
    return Contest(
        f"fused: {case.size}",
        1,
        "fused",
        0,
        case.least_bytes,
        FORMULA.function(*(array.astype(np.float64) for array in inputs)),
        FLOAT32,
        explain(function, *resident),
        {"fused": partial(function, *resident)},
        {"cupy.fuse": partial(peer, *resident)} if peer else {},
        {
            "from_host": lambda: arrays.download(function(*map(arrays.upload, inputs))),
            "on_cpu": partial(function, *inputs),
        },
    )
