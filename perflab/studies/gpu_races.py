"""Checks, then times, every GPU candidate and peer on a layer whose arrays are on the GPU."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perflab.api.gpu_arrays import on_host
from perflab.api.planner import plan_for
from perflab.backends.cpu.pool import current_target
from perflab.backends.cuda import arrays, device
from perflab.bench import gpu_timing
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.gpu_timing import take_gpu_turn
from perflab.bench.records import Measurement, describe_machine, library_versions
from perflab.bench.timing import Call, Effort, turns
from perflab.dispatch.plan import Plan
from perflab.ops import OPERATIONS
from perflab.studies.contenders import public_call, random_inputs
from perflab.studies.peers import gpu_peer_calls
from perflab.studies.races import PEER_TOLERANCE, source_hash
from perflab.workloads.workload import Layer

# cuDNN may add float16 products in float16.
_HALF_PEER_TOLERANCE = 2e-2


class Contest(NamedTuple):
    """Calls on resident arrays. `beside` has further calls to time by the clock, for the chosen contender's record."""

    layer: str
    repeats: int
    operation: str
    flops: int
    least_bytes: int
    expected: np.ndarray
    dtype: np.dtype
    plan: Plan
    ours: Mapping[str, Call]
    peers: Mapping[str, Call]
    beside: Mapping[str, Call]


def layer_contest(layer: Layer, peers: contextlib.ExitStack | None, from_host: bool = False) -> Contest:
    problem, inputs = layer.problem, random_inputs(layer.problem)
    resident, plan = [arrays.upload(array) for array in inputs], plan_for(problem, resident=True)
    call, on_host_arrays = public_call(problem, resident), public_call(problem, inputs)
    beside = {"from_host": partial(on_host_arrays, kernel=plan.chosen), "on_cpu": partial(on_host_arrays, device="cpu")}
    return Contest(
        layer.name,
        layer.count,
        problem.operation,
        problem.flops,
        problem.least_bytes,
        OPERATIONS[problem.operation].reference(problem, *inputs),
        problem.dtype,
        plan,
        {c.name: partial(call, kernel=c.name) for c in plan.candidates if not c.rejected},
        peers.enter_context(gpu_peer_calls(problem, resident)) if peers else {},
        beside if from_host else {},
    )


def race_layer_on_gpu(layer: Layer, run: str, workload: str, effort: Effort, peers: bool) -> list[Measurement]:
    with contextlib.ExitStack() as cleanup:
        return hold(layer_contest(layer, cleanup if peers else None), run, workload, effort)


def hold(contest: Contest, run: str, workload: str, effort: Effort) -> list[Measurement]:
    gpu, target, calls = device.current(), current_target(), {**contest.ours, **contest.peers}
    checks = {name: _checked(contest, name, call) for name, call in {**calls, **contest.beside}.items()}
    limits = gpu_timing.gpu_limits(gpu)
    gpu_timing.warm_up()
    times: dict[str, dict[str, list[Any]]] = {
        name: {"hot": [], "control": [], "cold": [], "call": []} for name in calls
    }
    for _, name in turns(calls, effort.rounds, lambda name: ""):
        times[name]["hot"].append(take_gpu_turn(calls[name], effort.turn_seconds))
        times[name]["control"].append(gpu_timing.device_seconds(gpu_timing.gpu_control()))
        times[name]["cold"].append(gpu_timing.cold_seconds(calls[name]))
        clocked = {"call": calls[name], **(contest.beside if name == contest.plan.chosen else {})}
        for kind, call in clocked.items():
            seconds = min(take_gpu_turn(call, effort.turn_seconds, gpu_timing.caller_seconds))
            times[name].setdefault(kind, []).append(seconds)

    measurements = []
    for name, own in times.items():
        candidate, peer = next((c for c in contest.plan.candidates if c.name == name), None), name in contest.peers
        rounds, control = own.pop("hot"), own.pop("control")
        measurement = Measurement(
            run=run,
            workload=workload,
            layer=contest.layer,
            count=contest.repeats,
            operation=contest.operation,
            problem=str(contest.plan.problem),
            flops=contest.flops,
            least_bytes=contest.least_bytes,
            limit_seconds=limits.seconds(contest.flops, contest.least_bytes, contest.dtype),
            limits=limits.summary(),
            contender=name,
            peer=peer,
            chosen=name == contest.plan.chosen,
            predicted_seconds=candidate.seconds - candidate.terms["call"] if candidate else None,
            largest_costs=candidate.reason() if candidate else None,
            relative_error=checks[name][0],
            compile_seconds=checks[name][1],
            rounds=rounds,
            control=control,
            threads=target.threads,
            host=socket.gethostname(),
            machine=describe_machine(target) | {"name": gpu.gpu.name, "cpu": target.name},
            versions={**library_versions(*["torch"] * (name == "torch")), "cupy": gpu.cupy.__version__},
            source_hash=None if peer else source_hash(),
            gpu=own,
        )
        measurements.append(measurement)
    return measurements


def _checked(contest: Contest, name: str, call: Call) -> tuple[float, float]:
    """The relative error, and how much longer the first call took than the second."""
    tolerance = TOLERANCES[contest.dtype.name]
    if name in contest.peers:
        tolerance = _HALF_PEER_TOLERANCE if contest.dtype == np.float16 else PEER_TOLERANCE
    first, second = gpu_timing.caller_seconds(call), gpu_timing.caller_seconds(call)
    error = check_answer(f"{name} on {contest.layer!r}", on_host("the answer", call()), contest.expected, tolerance)
    return error, max(first - second, 0.0)
