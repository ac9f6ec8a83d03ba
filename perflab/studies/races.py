"""Checks, then times, every candidate and peer on a few layers."""

from __future__ import annotations

import contextlib
import hashlib
import socket
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from perflab.api.planner import get_num_threads, plan_for
from perflab.backends.cpu.compiler import CompileLog
from perflab.backends.cpu.host import host_target
from perflab.backends.cpu.memory import check_fits
from perflab.backends.cpu.pool import current_target
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.journal import Journal
from perflab.bench.limits import control, measure_limits
from perflab.bench.records import Measurement, describe_machine, library_versions
from perflab.bench.timing import Call, Effort, take_turn, turns
from perflab.core.files import PACKAGE
from perflab.ops import OPERATIONS
from perflab.studies.contenders import public_call, random_inputs
from perflab.studies.peers import peer_calls
from perflab.workloads.workload import Layer

# Peers may round more than we allow ourselves: torch works out resize coordinates in float32.
PEER_TOLERANCE = 1e-4
# The float64 reference holds a few copies of the arrays at twice their size.
REFERENCE_COPIES = 8


def check_memory(layers: Sequence[Layer]) -> None:
    for layer in layers:
        problem = layer.problem
        shape = REFERENCE_COPIES, problem.least_bytes // problem.dtype.itemsize
        check_fits(f"checking {layer.name!r}: a workspace", shape, problem.dtype)


def race_layers(
    layers: Sequence[Layer], journal: Journal, workload: str, effort: Effort, peers: bool
) -> list[Measurement]:
    """Turns that the journal already has are not taken again."""
    measure_limits(current_target())
    steady = control(current_target())
    with contextlib.ExitStack() as cleanup:
        entries: dict[tuple[Layer, str], _Entry] = {}
        for layer in layers:
            entries |= _checked_entries(layer, cleanup if peers else None)
        for number, (layer, name) in turns(entries, effort.rounds, _pool_of(entries)):
            if number >= len(journal.turns[layer.name, name]):
                entry = entries[layer, name]
                samples = take_turn(entry.call, effort.turn_seconds)
                # Our pool's spinning would slow a peer's next turn, so a peer's control has one thread.
                beside = control(host_target()) if entry.peer else steady
                journal.add_turn(layer.name, name, (samples, min(take_turn(beside, 0))))
    return [_measurement(journal, workload, layer, name, entry) for (layer, name), entry in entries.items()]


class _Entry(NamedTuple):
    call: Call
    peer: bool
    relative_error: float
    compile_seconds: float


def _checked_entries(layer: Layer, peers: contextlib.ExitStack | None) -> dict[tuple[Layer, str], _Entry]:
    problem, inputs = layer.problem, random_inputs(layer.problem)
    call, expected = public_call(problem, inputs), OPERATIONS[problem.operation].reference(problem, *inputs)
    ours: dict[str, Call] = {
        c.name: partial(call, kernel=c.name) for c in plan_for(problem, device="cpu").candidates if not c.rejected
    }
    others = peers.enter_context(peer_calls(problem, inputs, get_num_threads())) if peers else {}
    entries = {}
    for name, contender in (ours | others).items():
        before, tolerance = CompileLog.seconds, PEER_TOLERANCE if name in others else TOLERANCES[problem.dtype.name]
        error = check_answer(f"{name} on {layer.name!r}", contender(), expected, tolerance)
        entries[layer, name] = _Entry(contender, name in others, error, CompileLog.seconds - before)
    return entries


def _pool_of(entries: Mapping[tuple[Layer, str], _Entry]) -> Callable[[tuple[Layer, str]], Hashable]:
    """ONNX Runtime starts a pool for each model."""
    return lambda key: key if key[1] == "onnxruntime" else key[1] if entries[key].peer else "perflab"


def _measurement(journal: Journal, workload: str, layer: Layer, name: str, entry: _Entry) -> Measurement:
    problem, target, plan = layer.problem, current_target(), plan_for(layer.problem, device="cpu")
    limits, taken = measure_limits(target), journal.turns[layer.name, name]
    candidate = next((candidate for candidate in plan.candidates if candidate.name == name), None)
    return Measurement(
        run=journal.run,
        workload=workload,
        layer=layer.name,
        count=layer.count,
        operation=problem.operation,
        problem=str(problem),
        flops=problem.flops,
        least_bytes=problem.least_bytes,
        limit_seconds=limits.seconds(problem.flops, problem.least_bytes, problem.dtype),
        limits=limits.summary(),
        contender=name,
        peer=entry.peer,
        chosen=name == plan.chosen,
        predicted_seconds=candidate.seconds if candidate else None,
        largest_costs=candidate.reason() if candidate else None,
        relative_error=entry.relative_error,
        compile_seconds=entry.compile_seconds,
        rounds=[samples for samples, _ in taken],
        control=[seconds for _, seconds in taken],
        threads=target.threads,
        host=socket.gethostname(),
        machine=describe_machine(target),
        versions=dict(library_versions(*[name] * entry.peer)),
        source_hash=None if entry.peer else source_hash(),
    )


@cache
def source_hash() -> str:
    """Of all that the kernels are made from."""
    everything = (path for folder in ("ops", "backends", "loops") for path in (PACKAGE / folder).rglob("*"))
    files = sorted(path for path in everything if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
