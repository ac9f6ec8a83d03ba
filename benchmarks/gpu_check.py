"""`python -m benchmarks.gpu_check PART FOLDER`: tests or times perflab on a machine with a GPU, into one archive.

Both parts start with `host`, which lists the machine, the GPU and the packages, and end with `summary`, which writes
summary.txt. The stages between them are these:

  tests    pytest           runs every test that takes the `gpu` fixture; each process takes about 1 GB on the GPU
           sanitizer        runs every kernel under memcheck, racecheck and synccheck, with no memory pool
           compile_scaling, scaling
                            time the CPU kernels at 1 to 16 threads beside torch, since such a machine has many cores
  timings  compile          compiles the kernels of the stages below, on all cores
           resnet18, decoder3d, mobilenet_v2
                            time every kernel on each layer, beside torch and so cuDNN
           bounds           times the launch-bounds study
           calibration      tunes the tiles, and fits the rates
           crossover        times conv, upsample and a fused loop over size, beside the CPU

A stage runs whatever the others did. One that runs out of time keeps each test, layer and case that it finished, but a
calibration is whole or nothing. The archive is written after each stage, and never replaces that of an earlier run.

A rehearsal needs g++, uses small arrays, and hides all other packages. `small` takes one test of each file and one
layer of each workload. Its archive is rehearsal-*.tar.gz, and its records say that no GPU made them.

Each stage has processes of its own, since one illegal address spoils CUDA for the rest of its process. This module
imports only the standard library, so that whatever else breaks, there is an archive of the logs.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import gpu_tests

ROOT = Path(__file__).parents[1]
# The most telling stages come first. Each has its seconds, and any that the stages before it left.
PARTS = {
    "tests": {"host": 40, "pytest": 190, "sanitizer": 60, "compile_scaling": 80, "scaling": 90, "summary": 20},
    "timings": {
        "host": 40,
        "compile": 70,
        "resnet18": 50,
        "bounds": 40,
        "decoder3d": 60,
        "calibration": 90,
        "mobilenet_v2": 50,
        "crossover": 60,
        "summary": 20,
    },
}
# The tools of compute-sanitizer, and the kernels that each watches. Races within cuBLAS are not ours to judge.
SANITIZERS = {"memcheck": "all_kernels", "racecheck": "own_kernels", "synccheck": "own_kernels"}
THREADS = "1", "2", "4", "8", "16"
# Each test process has a CUDA context, of about a gigabyte with torch's.
MAX_TEST_PROCESSES = 16
REHEARSAL = "REHEARSAL: no GPU ran. The CPU stood in for one, so no GPU time here means anything."


class Job(NamedTuple):
    """One process of a stage. If it fails it is started again, for as long as it `has_more` to do."""

    log: str
    command: Sequence[str | Path]
    has_more: Callable[[], bool] = lambda: False


@dataclass
class Check:
    """One run of a part. Its `results` folder is what is archived. `rehearsal` is "small", "full" or None."""

    results: Path
    scratch: Path
    rehearsal: str | None
    processes: int

    def jobs(self, stage: str) -> list[Job]:
        """None at all if the stage's tool is missing."""
        if stage == "pytest":
            command = self._python("benchmarks.gpu_tests", self.results, self.scratch)
            has_more = partial(gpu_tests.are_some_waiting, self.results)
            return [Job(f"pytest-{number}", command, has_more) for number in range(self.processes)]
        if stage == "sanitizer":
            return self._sanitizer_jobs()
        if stage == "scaling":
            options = "--threads", *THREADS, "--out", self.results / "scaling.csv"
            return [Job(stage, self._python("benchmarks.scaling", *options))]
        if stage == "summary":
            return [Job(stage, self._python("benchmarks.gpu_summary", self.results))]
        names = ["compile_gpu", "compile_crossover"] if stage == "compile" else [stage]
        return [Job(name, self._record(name)) for name in names]

    def run(self, stage: str, deadline: float) -> str:
        """How it ended. What it printed and recorded is kept, even if it is stopped."""
        if not (jobs := self.jobs(stage)):
            return "skipped: its tool is not installed"
        running, has_failed = {self._started(job, stage): job for job in jobs}, False
        try:
            while running and time.monotonic() < deadline:
                time.sleep(0.1)
                for process in [each for each in running if each.poll() is not None]:
                    job, has_failed = running.pop(process), has_failed or process.returncode != 0
                    if process.returncode and job.has_more():
                        running[self._started(job, stage)] = job
        finally:
            for process in running:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if running:
            return "ran out of time"
        if stage == "sanitizer" and "Device not supported" in self.log(jobs[0].log):
            return "skipped: compute-sanitizer does not support this device"
        return "failed" if has_failed else "passed"

    def log(self, name: str) -> str:
        return (self.results / f"{name}.log").read_text(errors="replace")

    def _sanitizer_jobs(self) -> list[Job]:
        if self.rehearsal:
            return [Job(kernels, self._record(kernels)) for kernels in dict.fromkeys(SANITIZERS.values())]
        folders = os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")
        if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
            return []
        # Python may take longer to reach CUDA than the default timeout. CuPy probes the driver with calls that fail.
        options = "--error-exitcode", "1", "--launch-timeout", "0", "--report-api-errors", "no"
        return [
            Job(tool, [program, "--tool", tool, *options, *self._record(kernels)])
            for tool, kernels in SANITIZERS.items()
        ]

    def _record(self, name: str) -> list[str | Path]:
        return self._python("benchmarks.gpu_record", self.results, name)

    def _python(self, module: str, *arguments: str | Path) -> list[str | Path]:
        stand_in = ["tests.emulator.rehearsal", self.rehearsal] if self.rehearsal else []
        return [sys.executable, "-m", *stand_in, module, *arguments]

    def _started(self, job: Job, stage: str) -> subprocess.Popen[bytes]:
        """In a session of its own, so that its children can be stopped with it."""
        settings = {
            "PERFLAB_CACHE_DIR": str(self.scratch / "cache"),
            "CUPY_CACHE_DIR": str(ROOT / ".pytest_cache" / "cupy"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
        }
        if stage in ("pytest", "compile"):
            # These stages have a process on each core already.
            settings |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with (self.results / f"{job.log}.log").open("ab") as log:
            return subprocess.Popen(
                job.command,
                cwd=ROOT,
                env=os.environ | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def check(stages: Mapping[str, float], archive: Path, rehearsal: str | None = None, processes: int = 1) -> bool:
    """Whether nothing failed. The archive is written again after each stage, in case this process is killed."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        run = Check(scratch / archive.name.removesuffix(".tar.gz"), scratch, rehearsal, processes)
        run.results.mkdir()
        _make_cache(scratch / "cache")
        if rehearsal:
            (run.results / "REHEARSAL.txt").write_text(f"{REHEARSAL}\n")
        outcomes, deadline = {}, time.monotonic()
        for stage, seconds in stages.items():
            start, deadline = time.monotonic(), deadline + seconds
            outcomes[stage] = "was interrupted"
            try:
                outcomes[stage] = run.run(stage, deadline)
            finally:
                line = f"{stage} {outcomes[stage]} ({time.monotonic() - start:.0f} s)"
                with (run.results / "stages.txt").open("a") as file:
                    print(line, file=file)
                _pack(run.results, archive)
            print(line, flush=True)
            if _is_failure(outcomes[stage]) and stage != "pytest":
                _print_ends(run.log(job.log) for job in run.jobs(stage))
        if (summary := run.results / "summary.txt").exists():
            print(f"\n{summary.read_text()}")
        print((run.results / "stages.txt").read_text())
    print(f"Wrote {archive}")
    if rehearsal:
        print(REHEARSAL)
    return not any(map(_is_failure, outcomes.values()))


def _is_failure(outcome: str) -> bool:
    return not outcome.startswith(("passed", "skipped"))


def _make_cache(cache: Path) -> None:
    """It has no calibration of an earlier run, and shares the tests' compiled code."""
    code = ROOT / ".pytest_cache" / "perflab" / "code"
    code.mkdir(parents=True, exist_ok=True)
    cache.mkdir()
    (cache / "code").symlink_to(code)


def _pack(results: Path, archive: Path) -> None:
    unfinished = archive.with_name(f"{archive.name}.partial")
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(unfinished, "w:gz") as packed:
        packed.add(results, results.name, filter=lambda entry: None if entry.name.endswith(".lock") else entry)
    unfinished.replace(archive)


def _print_ends(logs: Iterable[str]) -> None:
    for log in logs:
        print(*(f"    {line}" for line in log.splitlines()[-8:]), sep="\n", flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("folder", type=Path, help="where to write the part's archive")
    parser.add_argument("--stages", nargs="+", metavar="STAGE", help="run only these, with no time limit")
    parser.add_argument("--rehearse", choices=["small", "full"], help="over the stand-in, with no GPU and no limit")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count() or 1, MAX_TEST_PROCESSES), help="for tests")
    arguments = parser.parse_args(argv)
    stages: dict[str, float] = dict(PARTS[arguments.part])
    if unknown := [name for name in arguments.stages or () if name not in stages]:
        parser.error(f"{arguments.part} has no stage {unknown[0]}; there are {', '.join(stages)}")
    if arguments.processes < 1:
        parser.error(f"--processes must be at least 1, got {arguments.processes}")
    if arguments.stages or arguments.rehearse:
        stages = {name: float("inf") for name in stages if name in (*(arguments.stages or stages), "summary")}
    archive = arguments.folder / f"{'rehearsal' if arguments.rehearse else 'gpu'}-{arguments.part}.tar.gz"
    if archive.exists():
        parser.error(f"{archive} has the results of an earlier run. Move it, or give another folder")
    # The stage that is running is then stopped and archived, as it is after an interrupt.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    return 0 if check(stages, archive.absolute(), arguments.rehearse, arguments.processes) else 1


if __name__ == "__main__":
    sys.exit(main())
