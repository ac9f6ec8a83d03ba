"""`python -m perflab.experiments.gpu_record FOLDER`: the calibration and benchmarks of `make gpu-check`."""

import sys
import time
from pathlib import Path

from perflab.backends.cuda import device
from perflab.core.errors import GpuUnavailableError
from perflab.cudalab.records import write_bound_records
from perflab.experiments import crossover, voxel_bounds
from perflab.measure import calibration
from perflab.measure.records import append_measurements, as_table, latest_run, read_measurements
from perflab.measure.sweeps import benchmark
from perflab.measure.timing import EFFORTS
from perflab.runtime import state
from perflab.workloads.workload import load_workload

# With their batch sizes. A batch of one would time little but the launch.
WORKLOADS = (("resnet18", 8), ("mobilenet_v2", 8), ("decoder3d", None))
CROSSOVER_BYTES, EFFORT = 150e6, "quick"


def record(folder: Path) -> None:
    gpu, start = device.current().gpu, time.monotonic()
    calibration.calibrate(device="cuda", progress=False)
    own = state.own_calibration()
    assert own
    own.write(folder / "calibration.json")
    write_bound_records(folder / "launch_bounds.jsonl", voxel_bounds.whole_study([gpu.architecture], "float32"))
    append_measurements(
        folder / "crossover.jsonl", crossover.measure(crossover.cases(CROSSOVER_BYTES), EFFORTS[EFFORT])
    )
    _report(folder / "crossover.jsonl", start)
    for name, batch in WORKLOADS:
        path, workload = folder / f"{Path(name).stem}.jsonl", load_workload(name, batch=batch, layout="channels_first")
        benchmark(workload, out=path, effort=EFFORT, device="cuda", progress=False)
        _report(path, start)


def _report(path: Path, start: float) -> None:
    table = as_table(latest_run(read_measurements(path)))
    peers = table[table.peer].groupby("layer").seconds.min()
    rows = table[table.chosen].set_index("layer")
    rows = rows.assign(us=rows.seconds * 1e6, over_peer=rows.seconds / peers)
    print(f"\n{path}, after {time.monotonic() - start:.0f} s")
    print(rows[["contender", "us", "share_of_limit", "over_peer"]].round(2).to_string(), flush=True)


if __name__ == "__main__":
    try:
        record(Path(sys.argv[1]))
    except GpuUnavailableError as error:
        sys.exit(f"error: {error}")
