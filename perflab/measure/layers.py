"""Checks, then times, every candidate and peer on a few layers."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from perflab.backends.cpu.memory import check_fits
from perflab.backends.cuda.work import HOST_TERMS
from perflab.core.operation import OPERATIONS, Peer
from perflab.dispatch.plan import Plan, finite
from perflab.measure.checking import TOLERANCES, check_answer, check_repeatedly
from perflab.measure.devices import Device, device_named
from perflab.measure.journal import Journal, Round
from perflab.measure.limits import Limits
from perflab.measure.records import Measurement, library_versions
from perflab.measure.registered import CheckedBuild
from perflab.measure.timing import Call, Effort, in_rounds, take_samples, wall_seconds
from perflab.runtime.planner import plan_for
from perflab.runtime.state import get_num_threads
from perflab.workloads.workload import Layer

# Peers may round more than we do: torch works out resize coordinates in float32, and cuDNN may add in float16.
PEER_TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-4}
# The float64 reference holds a few copies of the arrays at twice their size.
REFERENCE_COPIES = 8


class Benchmark(NamedTuple):
    """How a run of so many `layers` is measured.

    With `transfers`, a GPU's chosen kernel is also timed on host arrays, beside the CPU's choice.
    """

    workload: str
    layers: int
    effort: Effort
    device: str | None
    peers: bool
    transfers: bool = False
    labels: Mapping[str, Any] | None = None


class _Contender(NamedTuple):
    """Our own kernels have no `pool`. `beside` has further calls, to time as their caller sees them."""

    layer: Layer
    name: str
    plan: Plan
    call: Call
    pool: Hashable
    beside: Mapping[str, Call]
    relative_error: float
    compile_seconds: float


def check_memory(layers: Sequence[Layer]) -> None:
    for layer in layers:
        problem = layer.problem
        shape = REFERENCE_COPIES, problem.least_bytes // problem.dtype.itemsize
        check_fits(f"checking {layer.name!r}: a workspace", shape, problem.dtype)


def measure_layers(layers: Sequence[Layer], benchmark: Benchmark, journal: Journal) -> list[Measurement]:
    """Rounds that the journal already has are not taken again."""
    device = device_named(benchmark.device)
    with ExitStack() as cleanup:
        contenders = {
            (c.layer.name, c.name): c for layer in layers for c in _checked(layer, benchmark, device, cleanup)
        }
        results_bytes = [layer.problem.outputs[0].nbytes for layer in layers]
        limits = device.limits(results_bytes)
        device.warm_up()
        for number, key in in_rounds(contenders, benchmark.effort.rounds, lambda key: contenders[key].pool):
            if number >= len(journal.rounds[key]):
                journal.add(*key, _round(contenders[key], device, benchmark.effort.seconds))
    if not limits.busy:
        limits = limits.or_higher(device.limits(results_bytes))
    counts = Counter(layer for layer, _ in contenders)
    return [_recorded(c, counts[c.layer.name], benchmark, device, limits, journal) for c in contenders.values()]


def _checked(layer: Layer, benchmark: Benchmark, device: Device, cleanup: ExitStack) -> Iterator[_Contender]:
    problem, operation = layer.problem, OPERATIONS[layer.problem.operation]
    inputs, plan = device.inputs(problem), plan_for(problem, device=device.name, resident=device.name == "cuda")
    for kernel in operation.kernels_on(device.name):
        if isinstance(kernel.build, CheckedBuild) and not plan[kernel.name].rejected:
            kernel.build.check(problem, device.target)
    call, expected = operation.call(problem, inputs), operation.reference(problem, *problem.random_inputs())
    ours = {c.name: Peer(partial(call, kernel=c.name), None) for c in plan.candidates if not c.rejected}
    peers = operation.peers(problem, inputs, cleanup) if benchmark.peers else {}
    for name, (contender, pool) in {**ours, **peers}.items():
        beside: dict[str, Call] = {}
        if benchmark.transfers and name == plan.chosen:
            on_host_arrays = operation.call(problem, problem.random_inputs())
            beside = {
                "from_host": partial(on_host_arrays, kernel=name),
                "on_cpu": partial(on_host_arrays, device="cpu"),
            }
        first, second = wall_seconds(contender), wall_seconds(contender)
        tolerance = (PEER_TOLERANCES if name in peers else TOLERANCES)[problem.dtype.name]
        who = f"{name} on {layer.name!r}"
        error = check_repeatedly(who, contender, problem, expected, tolerance, device.name == "cuda")
        for other in beside.values():
            check_answer(who, other(), expected, tolerance)
        yield _Contender(layer, name, plan, contender, pool, beside, error, max(first - second, 0.0))
    del expected
    fresh = problem.random_inputs(seed=1)
    call, expected = operation.call(problem, [*map(device.place, fresh)]), operation.reference(problem, *fresh)
    for name in ours:
        who = f"{name} on {layer.name!r}, with fresh values,"
        check_answer(who, call(kernel=name), expected, TOLERANCES[problem.dtype.name])


def _round(contender: _Contender, device: Device, seconds: float) -> Round:
    times = {"samples": take_samples(contender.call, seconds, device.timer)}
    times["control"] = take_samples(device.control(contender.pool is not None), 0, device.timer)
    times |= {kind: take_samples(contender.call, 0, timer) for kind, timer in device.further_timers.items()}
    return times | {kind: take_samples(call, seconds) for kind, call in contender.beside.items()}


def _recorded(
    contender: _Contender, rivals: int, benchmark: Benchmark, device: Device, limits: Limits, journal: Journal
) -> Measurement:
    layer, name, plan = contender[:3]
    problem, rounds = layer.problem, journal.rounds[layer.name, name]
    candidate = plan[name] if contender.pool is None else None
    least = {kind: [min(times[kind]) for times in rounds] for kind in rounds[0] if kind != "samples"}
    return Measurement(
        run=journal.run,
        workload=benchmark.workload,
        layers=benchmark.layers,
        layer=layer.name,
        count=layer.count,
        operation=problem.operation,
        problem=str(problem),
        problem_fields=problem.to_dict(),
        flops=problem.flops,
        least_bytes=problem.least_bytes,
        limit_seconds=limits.seconds(problem.flops, problem.least_bytes, problem.dtype, problem.outputs[0].nbytes),
        limits=limits.summary(),
        busy=limits.busy,
        contenders=rivals,
        contender=name,
        parameters={key: each.value for key, each in candidate.parameters.items()} if candidate else {},
        peer=not candidate,
        chosen=name == plan.chosen,
        # A GPU's own clock does not see the host's call.
        predicted_seconds=finite(candidate.seconds - sum(candidate.terms.get(t, 0) for t in HOST_TERMS))
        if candidate
        else None,
        largest_costs=candidate.reason() if candidate else None,
        relative_error=contender.relative_error,
        compile_seconds=contender.compile_seconds,
        rounds=[times["samples"] for times in rounds],
        control=least.pop("control"),
        gpu=least or None,
        threads=get_num_threads(),
        host=socket.gethostname(),
        machine=device.machine,
        versions={**device.versions, **({} if candidate else library_versions(name))},
        source_hash=candidate.subject[0].digest if candidate and candidate.subject else None,
        labels=benchmark.labels,
    )
