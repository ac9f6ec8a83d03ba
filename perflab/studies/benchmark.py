"""Checks, then times, every candidate and peer on each layer of a workload."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

from perflab.api.planner import plan_for
from perflab.backends.cpu.compiler import CompileLog
from perflab.backends.cpu.memory import check_fits
from perflab.backends.cpu.pool import current_target
from perflab.bench.checking import TOLERANCES, check_answer
from perflab.bench.limits import measure_limits
from perflab.bench.records import Measurement, append_measurements, describe_machine, library_versions
from perflab.bench.timing import Call, Effort, race
from perflab.core.files import PACKAGE
from perflab.ops import OPERATIONS
from perflab.studies.contenders import public_call, random_inputs
from perflab.studies.peers import peer_calls
from perflab.studies.progress import progress_bar
from perflab.studies.workloads import Layer, Workload

# Peers may round more than we allow ourselves: torch works out resize coordinates in float32.
PEER_TOLERANCE = 1e-4
# The float64 reference holds a few copies of the arrays at twice their size.
REFERENCE_COPIES = 8


def benchmark(
    workload: Workload, effort: Effort, out: Path | None = None, peers: bool = True, progress: bool = True
) -> list[Measurement]:
    """Each layer's measurements are added to the file `out` as soon as they are taken."""
    for layer in workload.layers:
        problem = layer.problem
        shape = REFERENCE_COPIES, problem.least_bytes // problem.dtype.itemsize
        check_fits(f"checking {layer.name}: a workspace", shape, problem.dtype)
    run = datetime.now(UTC).isoformat(timespec="milliseconds")
    measurements: list[Measurement] = []
    with progress_bar(f"Timing {workload.name}", len(workload.layers), progress) as advance:
        for layer in workload.layers:
            taken = list(_measure(run, workload.name, layer, effort, peers))
            if out:
                append_measurements(out, taken)
            measurements += taken
            advance()
    return measurements


def _measure(run: str, workload: str, layer: Layer, effort: Effort, peers: bool) -> Iterator[Measurement]:
    problem, target = layer.problem, current_target()
    limit = measure_limits(target).seconds(problem.flops, problem.least_bytes, problem.dtype)
    plan, inputs = plan_for(problem), random_inputs(problem)
    predicted = {candidate.name: candidate.seconds for candidate in plan.candidates if not candidate.rejected}
    call, expected = public_call(problem, inputs), OPERATIONS[problem.operation].reference(problem, *inputs)
    no_peers: Mapping[str, Call] = {}
    with peer_calls(problem, inputs, target.threads) if peers else contextlib.nullcontext(no_peers) as others:
        calls: dict[str, Call] = {**{name: partial(call, kernel=name) for name in predicted}, **others}
        errors, compiling = {}, {}
        for name, contender in calls.items():
            before = CompileLog.seconds
            tolerance = PEER_TOLERANCE if name in others else TOLERANCES[problem.dtype.name]
            errors[name] = check_answer(f"{name} on {layer.name}", contender(), expected, tolerance)
            compiling[name] = CompileLog.seconds - before
        del expected
        samples = race(calls, effort, pool_of=lambda name: name if name in others else "perflab")

    for name, rounds in samples.items():
        yield Measurement(
            run=run,
            workload=workload,
            layer=layer.name,
            count=layer.count,
            operation=problem.operation,
            problem=str(problem),
            flops=problem.flops,
            least_bytes=problem.least_bytes,
            limit_seconds=limit,
            contender=name,
            peer=name in others,
            chosen=name == plan.chosen,
            predicted_seconds=predicted.get(name),
            relative_error=errors[name],
            compile_seconds=compiling[name],
            rounds=rounds,
            threads=target.threads,
            machine=describe_machine(target),
            versions=library_versions(others),
            source_hash=None if name in others else _source_hash(),
        )


@cache
def _source_hash() -> str:
    """Of all that the kernels are made from."""
    files = sorted(path for folder in ("ops", "backends", "loops") for path in (PACKAGE / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
