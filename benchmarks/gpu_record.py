"""`python -m benchmarks.gpu_record FOLDER NAME`: makes one of the records of `make gpu-check`."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from perflab.backends.cuda import device
from perflab.core.errors import GpuUnavailableError
from perflab.cudalab import voxel_bounds
from perflab.cudalab.records import write_bound_records
from perflab.cudalab.tables import load_bounds
from perflab.measure import calibration, crossover
from perflab.measure.records import append_measurements, as_table, latest_run, read_measurements
from perflab.measure.sweeps import benchmark
from perflab.measure.timing import EFFORTS
from perflab.runtime import state
from perflab.workloads.workload import load_workload

CROSSOVER_BYTES, EFFORT = 150e6, "quick"
BOUNDS_FILE = "launch_bounds.jsonl"


def record_workload(name: str, batch: int | None, folder: Path) -> None:
    workload = load_workload(name, batch=batch, layout="channels_first")
    benchmark(workload, out=folder / f"{Path(name).stem}.jsonl", effort=EFFORT, device="cuda", progress=False)


def record_bounds(folder: Path) -> None:
    write_bound_records(folder / BOUNDS_FILE, voxel_bounds.whole_study([device.current().gpu.architecture], "float32"))


def record_calibration(folder: Path) -> None:
    calibration.calibrate(device="cuda", progress=False)
    own = state.own_calibration()
    assert own
    own.write(folder / "calibration.json")


def record_crossover(folder: Path) -> None:
    for measurement in crossover.measure(crossover.cases(CROSSOVER_BYTES), EFFORTS[EFFORT]):
        append_measurements(folder / "crossover.jsonl", [measurement])


# A batch of one would time little but the launch.
RECORDS: dict[str, Callable[[Path], None]] = {
    "resnet18": partial(record_workload, "resnet18", 8),
    "mobilenet_v2": partial(record_workload, "mobilenet_v2", 8),
    "decoder3d": partial(record_workload, "decoder3d", None),
    "bounds": record_bounds,
    "calibration": record_calibration,
    "crossover": record_crossover,
}


def summary(folder: Path) -> Iterator[str]:
    """A table of each record that is there, however much of it."""
    for path in sorted(folder.glob("*.jsonl")):
        yield f"{path}\n{_before_and_after(path) if path.name == BOUNDS_FILE else _against_peers(path)}"


def _against_peers(path: Path) -> str:
    """Our fastest kernel on each layer. The peer of a conv is cuDNN, through torch."""
    if not (run := latest_run(read_measurements(path))):
        return "nothing was measured"
    table = as_table(run).sort_values("seconds").set_index("layer")
    ours, peers = (table[table.peer == is_peer].groupby(level=0).head(1) for is_peer in (False, True))
    copying = ours.least_bytes / ours.limits.map(lambda limits: limits["memory_bandwidth"])
    columns = {
        "fastest": ours.contender,
        "us": ours.seconds * 1e6,
        "chosen, us": table[table.chosen].seconds * 1e6,
        "peer": peers.contender,
        "lead": peers.seconds / ours.seconds,
        "of copy bandwidth": copying / ours.seconds,
    }
    in_order = [layer for layer in dict.fromkeys(m.layer for m in run) if layer in ours.index]
    return str(ours[[]].assign(**columns).loc[in_order].round(2).to_string(na_rep="-"))


def _before_and_after(path: Path) -> str:
    table = load_bounds(path)
    table = table.assign(offsets=table.defines.str.rpartition("OFFSET=")[2], us=table.seconds * 1e6)
    before, after = (table[table[column]].set_index(["kernel", "offsets"]) for column in ("as_written", "recommended"))
    columns = {"written": before.bound, "before, us": before.us, "advised": after.bound, "after, us": after.us}
    return str(after[[]].assign(**columns).round(1).to_string(na_rep="-"))


if __name__ == "__main__":
    try:
        RECORDS[sys.argv[2]](Path(sys.argv[1]))
    except GpuUnavailableError as error:
        sys.exit(f"error: {error}")
