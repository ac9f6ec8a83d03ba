"""`python -m benchmarks.gpu_record FOLDER NAME`: one job of the GPU check. Each writes its results as it gets them."""

import os
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from importlib import metadata
from multiprocessing import get_context
from pathlib import Path

from benchmarks.gpu_check import THREADS
from perflab.backends.cpu.host import host_target
from perflab.backends.cuda import device
from perflab.backends.cuda.executable import CudaRoutine
from perflab.backends.cuda.rtc import nvrtc
from perflab.core.errors import GpuUnavailableError
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem
from perflab.cudalab import voxel_bounds
from perflab.cudalab.records import write_bound_records
from perflab.measure import calibration, crossover, tiles
from perflab.measure.checking import check_kernel
from perflab.measure.devices import device_named
from perflab.measure.journal import Journal
from perflab.measure.layers import Benchmark, measure_layers
from perflab.measure.records import append_measurements
from perflab.measure.timing import EFFORTS
from perflab.runtime import state
from perflab.runtime.planner import plan_for
from perflab.workloads.workload import Layer, load_workload

CROSSOVER_BYTES, EFFORT = 150e6, EFFORTS["quick"]
# The most for one kernel of one operation.
SANITIZED_PROBLEMS = 6
BOUNDS_FILE = "launch_bounds.jsonl"
# Each workload's batch. A batch of one image would time little but the launch.
BATCHES = {"resnet18": 8, "mobilenet_v2": 8, "decoder3d": None}


def describe_host(folder: Path) -> None:
    print(sys.version, host_target(), sep="\n")
    print(*sorted(f"{each.name} {each.version}" for each in metadata.distributions()), sep=", ")
    if shutil.which("nvidia-smi"):
        subprocess.run("nvidia-smi", check=False)
    print(device.current().gpu, nvrtc().version, sep="\n")
    import torch

    print(f"torch {torch.__version__}; it has CUDA: {torch.cuda.is_available()}")


def layers_of(workload: str) -> Sequence[Layer]:
    if workload == crossover.WORKLOAD:
        return crossover.cases(CROSSOVER_BYTES)
    return load_workload(workload, batch=BATCHES[workload], layout="channels_first").layers


def record_layers(workload: str, folder: Path) -> None:
    """One layer at a time, so that a failure or a stop costs no other. A peer's failure does not cost ours."""
    layers, journal = layers_of(workload), Journal()
    how = Benchmark(workload, len(layers), EFFORT, "cuda", peers=True, transfers=workload == crossover.WORKLOAD)

    def record(layer: Layer) -> None:
        try:
            append_measurements(folder / f"{workload}.jsonl", measure_layers([layer], how, journal))
        except Exception:
            alone = measure_layers([layer], how._replace(peers=False), journal)
            append_measurements(folder / f"{workload}.jsonl", alone)
            raise

    _try_each({layer.name: partial(record, layer) for layer in layers}.items())


def record_bounds(folder: Path) -> None:
    records = []
    for subject, bounds in voxel_bounds.subjects().items():
        records += voxel_bounds.study(subject, [device.current().gpu.architecture], "float32", bounds)
        write_bound_records(folder / BOUNDS_FILE, records)


def record_calibration(folder: Path) -> None:
    """The stages after this one plan with it."""
    calibration.calibrate(device="cuda")
    own = state.own_calibration()
    assert own
    own.write(folder / "calibration.json")


def run_kernels(folder: Path, with_cublas: bool) -> None:
    """For compute-sanitizer: each kernel on awkward problems. A pool would hide overruns within its blocks."""
    gpu = device.current()
    checks = [
        (f"{kernel.name} on {problem}", partial(check_kernel, kernel.name, problem))
        for operation in OPERATIONS.values()
        for kernel in operation.kernels_on("cuda")
        if with_cublas or not kernel.name.startswith("cublas")
        for problem in _a_few([each for each in operation.awkward() if not kernel.rejects(each, gpu.gpu)])
    ]
    with gpu.selected(allocator=partial(gpu.allocate, kept=True)):
        _try_each(checks)


def _a_few(problems: Sequence[Problem]) -> Sequence[Problem]:
    """Evenly spaced. A sanitizer is slow, and every kernel must have its turn before the stage's time is up."""
    return problems[:: len(problems) // SANITIZED_PROBLEMS + 1]


def compile_for_gpu(folder: Path) -> None:
    """Fills CuPy's disk cache on all cores, since a stage that is timing has only one. NVRTC releases the GIL."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        loading = {}
        for problem, kernel in _kernels_to_time():
            for routine in plan_for(problem, kernel, "cuda", resident=True)[kernel].build().routines:
                if isinstance(routine, CudaRoutine) and routine.launch.source not in loading:
                    loading[routine.launch.source] = f"{routine.name}, for {kernel}", pool.submit(routine.load).result
        _try_each(loading.values())


def _kernels_to_time() -> Iterator[tuple[Problem, str]]:
    """With each single change to a kernel's tiles. The few that a search then combines are compiled as it goes."""
    gpu = device.current().gpu
    in_layers = [layer.problem for name in (*BATCHES, crossover.WORKLOAD) for layer in layers_of(name)]
    for problem in (*in_layers, *calibration.calibration_problems("cuda")):
        for kernel in OPERATIONS[problem.operation].kernels_on("cuda"):
            if not kernel.rejects(problem, gpu):
                yield problem, kernel.name
    for kernel, problems in tiles.tuning_problems(device_named("cuda")).values():
        for name, parameter in kernel.parameters(problems[0], gpu).items():
            for value in parameter.values:
                yield from ((each, tiles.spelled_out(kernel, each, gpu, {name: value})) for each in problems)


def compile_for_crossover(folder: Path) -> None:
    """The CPU's side of it. Numba holds a lock while it compiles, so this takes processes."""
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        names = [layer.name for layer in layers_of(crossover.WORKLOAD)]
        _try_each([(name, pool.submit(_call_on_cpu, name).result) for name in names])


def _call_on_cpu(name: str) -> None:
    """It goes by name, since a fused problem cannot be pickled."""
    (problem,) = (layer.problem for layer in layers_of(crossover.WORKLOAD) if layer.name == name)
    OPERATIONS[problem.operation].call(problem, problem.random_inputs())(device="cpu")


def compile_for_scaling(folder: Path) -> None:
    """All the cases run at once, and their times are thrown away."""
    from benchmarks.scaling import CASES

    command = [sys.executable, "-m", "benchmarks.scaling", "--rounds", "1", "--threads", *THREADS, "--only"]
    run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        _try_each([(name, pool.submit(run, [*command, name]).result) for name in CASES])


def _try_each(steps: Iterable[tuple[str, Callable[[], object]]]) -> None:
    """Each step runs whatever the others did, and the process then fails if any has."""
    failed = []
    for name, step in steps:
        print(name, flush=True)
        try:
            step()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"error: {len(failed)} failed, the first being {failed[0]}")


JOBS: dict[str, Callable[[Path], None]] = {
    "host": describe_host,
    "all_kernels": partial(run_kernels, with_cublas=True),
    "own_kernels": partial(run_kernels, with_cublas=False),
    "compile_gpu": compile_for_gpu,
    "compile_crossover": compile_for_crossover,
    "compile_scaling": compile_for_scaling,
    "bounds": record_bounds,
    "calibration": record_calibration,
    **{name: partial(record_layers, name) for name in (*BATCHES, crossover.WORKLOAD)},
}


def main(arguments: Sequence[str]) -> None:
    folder, name = arguments
    try:
        JOBS[name](Path(folder))
    except GpuUnavailableError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
