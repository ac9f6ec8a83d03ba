"""Checks, then times, every candidate and peer on each layer of a workload."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from perflab.api.planner import get_num_threads, plan_for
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
# Layers race together, so that each one's rounds spread over more time than a slow spell of the host lasts.
RACE_LAYERS, RACE_BYTES = 12, 128 << 20


def benchmark(
    workload: Workload, effort: Effort, out: Path | None = None, peers: bool = True, progress: bool = True
) -> list[Measurement]:
    """Measurements are added to the file `out` as each race of a few layers ends."""
    for layer in workload.layers:
        problem = layer.problem
        shape = REFERENCE_COPIES, problem.least_bytes // problem.dtype.itemsize
        check_fits(f"checking {layer.name}: a workspace", shape, problem.dtype)
    measure_limits(current_target())
    run = datetime.now(UTC).isoformat(timespec="milliseconds")
    measurements: list[Measurement] = []
    with progress_bar(f"Timing {workload.name}", len(workload.layers), progress) as advance:
        for layers in _batches(workload.layers):
            with contextlib.ExitStack() as cleanup:
                entries: dict[tuple[Layer, str], _Entry] = {}
                for layer in layers:
                    entries |= _checked_entries(layer, cleanup if peers else None)
                    advance()
                samples = race({key: entry.call for key, entry in entries.items()}, effort, _pool_of(entries))
            taken = [_measurement(run, workload.name, key[0], key[1], entries[key], samples[key]) for key in entries]
            if out:
                append_measurements(out, taken)
            measurements += taken
    return measurements


class _Entry(NamedTuple):
    call: Call
    peer: bool
    relative_error: float
    compile_seconds: float


def _batches(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    batch: list[Layer] = []
    for layer in layers:
        if batch and (
            len(batch) == RACE_LAYERS or sum(each.problem.least_bytes for each in (*batch, layer)) > RACE_BYTES
        ):
            yield batch
            batch = []
        batch.append(layer)
    yield batch


def _checked_entries(layer: Layer, peers: contextlib.ExitStack | None) -> dict[tuple[Layer, str], _Entry]:
    problem, inputs = layer.problem, random_inputs(layer.problem)
    call, expected = public_call(problem, inputs), OPERATIONS[problem.operation].reference(problem, *inputs)
    ours: dict[str, Call] = {
        c.name: partial(call, kernel=c.name) for c in plan_for(problem).candidates if not c.rejected
    }
    others = peers.enter_context(peer_calls(problem, inputs, get_num_threads())) if peers else {}
    entries = {}
    for name, contender in (ours | others).items():
        before, tolerance = CompileLog.seconds, PEER_TOLERANCE if name in others else TOLERANCES[problem.dtype.name]
        error = check_answer(f"{name} on {layer.name}", contender(), expected, tolerance)
        entries[layer, name] = _Entry(contender, name in others, error, CompileLog.seconds - before)
    return entries


def _pool_of(entries: Mapping[tuple[Layer, str], _Entry]) -> Callable[[tuple[Layer, str]], Hashable]:
    """ONNX Runtime starts a pool for each model."""
    return lambda key: key if key[1] == "onnxruntime" else key[1] if entries[key].peer else "perflab"


def _measurement(
    run: str, workload: str, layer: Layer, name: str, entry: _Entry, rounds: list[list[float]]
) -> Measurement:
    problem, target, plan = layer.problem, current_target(), plan_for(layer.problem)
    return Measurement(
        run=run,
        workload=workload,
        layer=layer.name,
        count=layer.count,
        operation=problem.operation,
        problem=str(problem),
        flops=problem.flops,
        least_bytes=problem.least_bytes,
        limit_seconds=measure_limits(target).seconds(problem.flops, problem.least_bytes, problem.dtype),
        contender=name,
        peer=entry.peer,
        chosen=name == plan.chosen,
        predicted_seconds=next((c.seconds for c in plan.candidates if c.name == name), None),
        relative_error=entry.relative_error,
        compile_seconds=entry.compile_seconds,
        rounds=rounds,
        threads=target.threads,
        machine=describe_machine(target),
        versions=dict(library_versions(*[name] * entry.peer)),
        source_hash=None if entry.peer else _source_hash(),
    )


@cache
def _source_hash() -> str:
    """Of all that the kernels are made from."""
    files = sorted(path for folder in ("ops", "backends", "loops") for path in (PACKAGE / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
