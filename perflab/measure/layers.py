"""Checks, then times, every candidate and peer on a few layers."""

from __future__ import annotations

import socket
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from perflab.backends.cpu.memory import check_fits
from perflab.backends.cuda.work import HOST_TERMS
from perflab.core.kernel import Kernel
from perflab.core.operation import OPERATIONS, Operation
from perflab.dispatch.plan import Candidate, Plan, finite
from perflab.measure.checking import Checker, Passed
from perflab.measure.devices import Device, device_named
from perflab.measure.inputs import Outcome
from perflab.measure.journal import Journal, Round
from perflab.measure.limits import Limits
from perflab.measure.records import Measurement, library_versions
from perflab.measure.registered import CheckedBuild
from perflab.measure.timing import Call, Effort, Timer, in_rounds, take_samples, wall_seconds
from perflab.runtime.planner import plan_for
from perflab.runtime.state import get_num_threads
from perflab.workloads.workload import Layer

# Peers may round more than we do: torch works out resize coordinates in float32, and cuDNN may add in float16.
PEER_TOLERANCES = {"float16": 2e-2, "float32": 1e-4, "float64": 1e-4}
# The float64 reference holds a few copies of the arrays at twice their size.
REFERENCE_COPIES = 8


class Benchmark(NamedTuple):
    """How a run of so many `layers` is measured.

    With `transfers`, a GPU's chosen kernel is also timed on host arrays, beside the CPU's choice. The `operation` is
    a user's, or None where each layer names one of ours.
    """

    workload: str
    layers: int
    effort: Effort
    device: str | None
    peers: bool
    transfers: bool = False
    labels: Mapping[str, Any] | None = None
    operation: Operation | None = None


class _Contender(NamedTuple):
    """Our own kernels have no `pool`. `beside` has further calls, to time as their caller sees them."""

    layer: Layer
    name: str
    plan: Plan
    call: Call
    timer: Timer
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
        # The arithmetic and the traffic of a user's operation are not known, so it has no limit.
        results_bytes = [] if benchmark.operation else [layer.problem.outputs[0].nbytes for layer in layers]
        limits = device.limits(results_bytes) if results_bytes else None
        device.warm_up()
        for number, key in in_rounds(contenders, benchmark.effort.rounds, lambda key: contenders[key].pool):
            if number >= len(journal.rounds[key]):
                journal.add(*key, _round(contenders[key], device, benchmark.effort.seconds))
    if limits and not limits.busy:
        limits = limits.or_higher(device.limits(results_bytes))
    counts = Counter(layer for layer, _ in contenders)
    return [_recorded(c, counts[c.layer.name], benchmark, device, limits, journal) for c in contenders.values()]


def _checked(layer: Layer, benchmark: Benchmark, device: Device, cleanup: ExitStack) -> Iterator[_Contender]:
    operation = benchmark.operation or OPERATIONS[layer.problem.operation]
    example = operation.example(layer.problem, device.place)
    problem, checker = example.problem, Checker(example, f"the reference on {layer.name!r}")
    where = None if benchmark.operation else device.name
    plan = plan_for(problem, device=where, resident=where == "cuda", operation=operation)
    timer = checker.timer_on(device)

    def contender(name: str, call: Call, pool: Hashable, passed: Passed, beside: Mapping[str, Call]) -> _Contender:
        compile_seconds = max(passed.first_seconds - checker.inputs.restoring(wall_seconds)(call), 0.0)
        return _Contender(layer, name, plan, call, timer, pool, beside, passed.error, compile_seconds)

    for kernel in _eligible(plan):
        who, beside = f"{kernel.name} on {layer.name!r}", {}
        if isinstance(kernel.build, CheckedBuild):
            kernel.build.check(problem, device.target)
        passed = checker.check(who, kernel.name, uses_gpu=kernel.device == "cuda")
        if benchmark.transfers and kernel.name == plan.chosen:
            on_host_arrays = operation.call(problem, problem.random_inputs())
            beside["from_host"] = partial(on_host_arrays, kernel=kernel.name)
            beside["on_cpu"] = partial(on_host_arrays, device="cpu")
        for other in beside.values():
            checker.expected.check(who, Outcome(other()))
        yield contender(kernel.name, example.call(kernel.name), None, passed, beside)
    peers = operation.peers(problem, list(example.arrays.values()), cleanup) if benchmark.peers else {}
    for name, (call, pool) in peers.items():
        passed = checker.check_peer(f"{name} on {layer.name!r}", call, PEER_TOLERANCES[problem.dtype.name])
        yield contender(name, call, pool, passed, {})


def _eligible(plan: Plan) -> Iterator[Kernel]:
    """A plan does not ask a kernel's `rejects` about a call that the kernel was never checked on."""
    for candidate in plan.candidates:
        if candidate.subject and not candidate.rejected:
            kernel, problem, target = candidate.subject
            if not kernel.rejects(problem, target):
                yield kernel


def _round(contender: _Contender, device: Device, seconds: float) -> Round:
    times = {"samples": take_samples(contender.call, seconds, contender.timer)}
    times["control"] = take_samples(device.control(contender.pool is not None), 0, device.timer)
    times |= {kind: take_samples(contender.call, 0, timer) for kind, timer in device.further_timers.items()}
    return times | {kind: take_samples(call, seconds) for kind, call in contender.beside.items()}


def _recorded(
    contender: _Contender, rivals: int, benchmark: Benchmark, device: Device, limits: Limits | None, journal: Journal
) -> Measurement:
    layer, name, plan = contender[:3]
    problem, rounds = layer.problem, journal.rounds[layer.name, name]
    candidate = plan[name] if contender.pool is None else None
    least = {kind: [min(times[kind]) for times in rounds] for kind in rounds[0] if kind != "samples"}
    measurement = Measurement(
        run=journal.run,
        workload=benchmark.workload,
        layers=benchmark.layers,
        layer=layer.name,
        count=layer.count,
        operation=problem.operation,
        problem=str(plan.problem),
        problem_fields=problem.to_dict(),
        contenders=rivals,
        contender=name,
        parameters={key: each.value for key, each in candidate.parameters.items()} if candidate else {},
        peer=not candidate,
        chosen=name == plan.chosen,
        predicted_seconds=_predicted(candidate, device) if candidate else None,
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
    if limits is None:
        # As in a tuning's results, the user's sizes then get columns under their own names.
        return replace(measurement, held_out=False)
    return replace(
        measurement,
        flops=problem.flops,
        least_bytes=problem.least_bytes,
        limit_seconds=limits.seconds(problem.flops, problem.least_bytes, problem.dtype, problem.outputs[0].nbytes),
        limits=limits.summary(),
        busy=limits.busy,
    )


def _predicted(candidate: Candidate, device: Device) -> float | None:
    """A GPU's own clock does not see the host's call."""
    unseen = sum(candidate.terms.get(term, 0) for term in HOST_TERMS) if device.name == "cuda" else 0
    return finite(candidate.seconds - unseen)
