"""Benchmarks a whole workload, here or on a cluster, into a results file that survives being killed."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perflab.api.planner import check_device, get_num_threads
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device as cuda
from perflab.bench.journal import Journal
from perflab.bench.records import Measurement, append_measurements, as_table, read_measurements
from perflab.bench.timing import EFFORTS, Effort
from perflab.core.errors import InputError
from perflab.studies.calibration import thread_count
from perflab.studies.cluster import on_cluster
from perflab.studies.gpu_races import race_layer_on_gpu
from perflab.studies.progress import progress_bar
from perflab.studies.races import check_memory, race_layers, source_hash
from perflab.workloads.workload import Layer, Workload, load_workload

if TYPE_CHECKING:
    import pandas as pd

# Layers race together, so that each one's rounds spread over more time than a slow spell of the host lasts.
RACE_LAYERS, RACE_BYTES = 12, 128 << 20


def benchmark(
    workload: Workload | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    effort: str = "standard",
    threads: int | None = None,
    device: str | None = None,
    peers: bool = True,
    client: Any = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Check, then time, every candidate on each layer. The table is as `load_results` gives it.

    Results are added to the file `out`, and a sweep that was stopped resumes there. With a Dask `client` the
    layers are shared among its hosts. `device="cuda"` times the GPU's kernels, on arrays that are there.
    """
    check_device(device)
    gpu = cuda.current().gpu if device == "cuda" and not client else device == "cuda"
    if effort not in EFFORTS:
        raise InputError(f"effort must be one of {', '.join(EFFORTS)}, got {effort!r}")
    loaded = workload if isinstance(workload, Workload) else load_workload(workload)
    path = None if out is None else Path(out)
    earlier = read_measurements(path) if path and path.exists() else []
    if not client:
        check_memory(loaded.layers)
    settings = loaded, effort, threads or get_num_threads(), peers, client is None and host_target(), gpu, source_hash()
    journal = Journal(path, hashlib.sha256(repr(settings).encode()).hexdigest())
    taken = {(m.layer, m.contender): m for m in earlier if m.run == journal.run}
    complete = journal.finished & {layer for layer, _ in taken}
    waiting = [layer for layer in loaded.layers if layer.name not in complete]
    if journal.resumed and progress:
        print(f"Resuming the run of {journal.run}: {len(waiting)} layer(s) to go", file=sys.stderr)

    arguments = loaded.name, EFFORTS[effort], threads, peers, bool(gpu)
    if client:
        results = on_cluster(client, waiting, _measure_one, journal.run, *arguments)
    else:
        results = (_measure(layers, journal, *arguments) for layers in _batches(waiting, 1 if gpu else RACE_LAYERS))
    with progress_bar(f"Timing {loaded.name}", len(waiting), progress) as advance:
        for measurements in results:
            fresh = {(m.layer, m.contender): m for m in measurements if (m.layer, m.contender) not in taken}
            if path:
                append_measurements(path, fresh.values())
            taken |= fresh
            journal.finish(layers := {m.layer for m in measurements})
            for _ in layers:
                advance()
    journal.close()
    order = {layer.name: number for number, layer in enumerate(loaded.layers)}
    return as_table(sorted(taken.values(), key=lambda m: order[m.layer]))


def _measure(
    layers: Sequence[Layer],
    journal: Journal,
    workload: str,
    effort: Effort,
    threads: int | None,
    peers: bool,
    on_gpu: bool,
) -> list[Measurement]:
    with thread_count(threads):
        if on_gpu:
            return [m for layer in layers for m in race_layer_on_gpu(layer, journal.run, workload, effort, peers)]
        return race_layers(layers, journal, workload, effort, peers)


def _measure_one(layer: Layer, run: str, *arguments: Any) -> list[Measurement]:
    """What a cluster's worker runs."""
    check_memory([layer])
    journal = Journal(None, "")
    journal.run = run
    return _measure([layer], journal, *arguments)


def _batches(layers: Sequence[Layer], most: int) -> Iterator[list[Layer]]:
    batch: list[Layer] = []
    for layer in layers:
        if batch and (len(batch) == most or sum(each.problem.least_bytes for each in (*batch, layer)) > RACE_BYTES):
            yield batch
            batch = []
        batch.append(layer)
    if batch:
        yield batch
