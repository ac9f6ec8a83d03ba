"""`python -m benchmarks.gpu_check FOLDER [STAGE ...]`: what `make gpu-check` runs, on a machine with a GPU.

Each stage is a process, since one illegal address spoils CUDA for the rest of its process.
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_record import RECORDS, summary

TESTS = {
    "calls": ["tests/backends/test_gpu_launch.py", "tests/ops/test_gpu_api.py"],
    "kernels": ["tests/ops/test_gpu_kernels.py"],
    "others": ["tests/fusion/test_gpu.py", "tests/dispatch/test_gpu_dispatch.py"],
}
# The most telling come first. Each has its seconds, and any that the stages before it left.
STAGES = {
    "calls": 60,
    "resnet18": 60,
    "decoder3d": 60,
    "bounds": 50,
    "kernels": 90,
    "calibration": 110,
    "mobilenet_v2": 50,
    "crossover": 50,
    "others": 50,
}


def command(stage, folder):
    if stage in RECORDS:
        return [sys.executable, "-m", "benchmarks.gpu_record", folder, stage]
    files = TESTS[stage]
    return [sys.executable, "-u", "-m", "pytest", "-v", "-m", "gpu", *files, *shlex.split(os.environ.get("ARGS", ""))]


def run(stage, folder, seconds):
    """How it ended. What it printed is kept, even if it is stopped."""
    # Without a GPU the tests would skip, and so seem to pass.
    environment = os.environ | {"PERFLAB_TEST_GPU": "1"}
    with (folder / f"{stage}.log").open("wb") as log:
        try:
            done = subprocess.run(command(stage, folder), stdout=log, stderr=log, timeout=seconds, env=environment)
        except subprocess.TimeoutExpired:
            return "ran out of time"
    return "failed" if done.returncode else "passed"


def check(folder, chosen=()):
    """Whether all passed. Stages that are `chosen` by name have no time limit."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes, deadline = {}, time.monotonic()
    for stage in chosen or STAGES:
        start, deadline = time.monotonic(), deadline + STAGES[stage]
        outcomes[stage] = run(stage, folder, None if chosen else deadline - start)
        print(f"{stage} {outcomes[stage]} after {time.monotonic() - start:.0f} s", flush=True)
        if outcomes[stage] != "passed":
            print(*(folder / f"{stage}.log").read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
    report = "\n\n".join([*summary(folder), "\n".join(f"{stage}: {outcome}" for stage, outcome in outcomes.items())])
    (folder / "summary.txt").write_text(report + "\n")
    print(f"\n{report}")
    return set(outcomes.values()) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stages", nargs="*", metavar="stage", help=", ".join(STAGES))
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"no stage {', '.join(sorted(unknown))}; there are {', '.join(STAGES)}")
    sys.exit(not check(arguments.folder, arguments.stages))
