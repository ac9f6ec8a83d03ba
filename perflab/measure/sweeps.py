"""Benchmarks a whole workload, here or on a cluster, into a results file that survives being killed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device as cuda
from perflab.core.errors import InputError
from perflab.core.files import locked
from perflab.core.operation import Operation
from perflab.measure.cluster import on_cluster, usual_malloc
from perflab.measure.journal import Journal
from perflab.measure.layers import Benchmark, check_memory, measure_layers
from perflab.measure.progress import progress_bar
from perflab.measure.records import (
    Measurement,
    append_measurements,
    as_table,
    checked_labels,
    journal_path,
    library_versions,
    read_measurements,
    whole_layers,
)
from perflab.measure.reporting import report_samples
from perflab.measure.timing import EFFORTS, in_batches
from perflab.runtime.planner import check_device
from perflab.runtime.state import all_kernels, get_num_threads, thread_count
from perflab.workloads.workload import Layer, Workload, load_workload

if TYPE_CHECKING:
    import pandas as pd

LAYERS_PER_BATCH = 12


def benchmark(
    workload: Workload | Operation | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    effort: str = "standard",
    threads: int | None = None,
    device: str | None = None,
    peers: bool = True,
    client: Any = None,
    progress: bool = True,
    labels: Mapping[str, Any] | None = None,
    sizes: Mapping[str, Any] | None = None,
) -> pd.DataFrame:
    """Check, then time, every candidate on each layer of a workload, or at each size of an operation of yours.

    Each contender is checked twice with new memory full of rubbish, and each kernel also on fresh values.

    Args:
        workload: A workload, anything that `load_workload` reads, or an operation made by `perflab.operation`.
        out: A file to add the results to. A sweep that was stopped resumes there. While another sweep is writing to
            the file, this one is refused.
        effort: "quick", "standard" or "thorough".
        threads: The thread count for the sweep, by default the current one.
        device: "cuda" times a workload on the GPU's kernels, with arrays that are there.
        peers: Whether to time the other libraries that are installed too.
        client: A Dask client, among whose hosts the layers are shared.
        progress: Whether to show progress on standard error.
        labels: Values to keep with the results, each as a column.
        sizes: For an operation, a list or a pair for some of its sizes. Every combination is timed, with the other
            sizes at their middle. A pair is a range whose steps are primes. By default each size goes through its
            range in turn.

    Returns:
        The table that `load_results` would give.

    Example:
        table = perflab.benchmark("resnet18", out="results.jsonl", effort="quick")
        table = perflab.benchmark(softmax, sizes={"rows": [1, 4096], "columns": [64]})
    """
    check_device(device)
    if effort not in EFFORTS:
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
    operation = workload if isinstance(workload, Operation) else None
    if operation and device:
        raise InputError(f"device is for a workload: each candidate of {operation.name} is timed on its own device")
    machine = None if client else (host_target(), device == "cuda" and cuda.current().gpu)
    loaded = _as_workload(workload, sizes)
    path = None if out is None else Path(out)
    if path and path.exists():
        # A file that is not results is refused before a lock's file is put beside it.
        read_measurements(path)
    if not (client or operation):
        check_memory(loaded.layers)
    how = Benchmark(
        workload=loaded.name,
        layers=len(loaded.layers),
        effort=EFFORTS[effort],
        device=device or "cpu",
        peers=peers,
        labels=checked_labels(labels),
        operation=operation,
    )
    digests = [(kernel.name, kernel.digest) for kernel in (operation.kernels if operation else all_kernels())]
    code = digests, library_versions(), operation and (operation.basis, operation.libraries())
    settings = loaded, how, threads or get_num_threads(), machine, code
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    refusal = f"another sweep is writing to {path}. Wait for it, or give this one a file of its own"
    with locked(journal_path(path.resolve()), refusal) if path else contextlib.nullcontext():
        measurements = _sweep(loaded, how, path, digest, threads, client, progress)
    report_samples(measurements)
    return as_table(measurements)


def _as_workload(source: Workload | Operation | str | os.PathLike[str], sizes: Mapping[str, Any] | None) -> Workload:
    if isinstance(source, Operation):
        problems = source.problems_at(sizes)
        return Workload(source.name, tuple(Layer(name, 1, problem) for name, problem in problems.items()))
    if sizes is not None:
        raise InputError("sizes is for an operation made by perflab.operation; a workload has its own layers")
    return source if isinstance(source, Workload) else load_workload(source)


def _sweep(
    workload: Workload, how: Benchmark, path: Path | None, digest: str, threads: int | None, client: Any, progress: bool
) -> list[Measurement]:
    """It resumes a stopped sweep into `path` whose settings had the same `digest`."""
    earlier = read_measurements(path) if path and path.exists() else []
    journal = Journal(path, digest)
    taken = {(m.layer, m.contender): m for m in earlier if m.run == journal.run}
    complete = whole_layers(list(taken.values()))
    waiting = [layer for layer in workload.layers if layer.name not in complete]
    if journal.resumed and progress:
        print(f"Resuming the run of {journal.run}: {len(waiting)} layer(s) to go", file=sys.stderr)

    if client:
        results = on_cluster(client, waiting, _measure_one, how, threads, journal.run)
    elif how.operation:
        # A user's `inputs` may make the arguments of every size in the same memory.
        results = (_measure([layer], how, threads, journal) for layer in waiting)
    else:
        batches = in_batches(waiting, LAYERS_PER_BATCH, lambda layer: layer.problem.least_bytes)
        results = (_measure(layers, how, threads, journal) for layers in batches)
    with progress_bar(f"Timing {workload.name}", len(waiting), progress) as advance:
        for measurements in results:
            fresh = {(m.layer, m.contender): m for m in measurements if (m.layer, m.contender) not in taken}
            if path:
                append_measurements(path, fresh.values())
            taken |= fresh
            for _ in {m.layer for m in measurements}:
                advance()
    journal.close()
    order = {layer.name: number for number, layer in enumerate(workload.layers)}
    return sorted(taken.values(), key=lambda m: order[m.layer])


def _measure(layers: Sequence[Layer], how: Benchmark, threads: int | None, journal: Journal) -> list[Measurement]:
    with thread_count(threads):
        return measure_layers(layers, how, journal)


def _measure_one(layer: Layer, how: Benchmark, threads: int | None, run: str) -> list[Measurement]:
    """What a cluster's worker runs."""
    if not how.operation:
        check_memory([layer])
    journal = Journal()
    journal.run = run
    with usual_malloc():
        return _measure([layer], how, threads, journal)
