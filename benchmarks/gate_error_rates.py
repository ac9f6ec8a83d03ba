"""Measures the gate's error rates on this machine: python -m benchmarks.gate_error_rates FOLDER [RUNS]

Not a test, since it depends on time. It runs `perflab gate` on six benchmarks: 20 times on identical trees, and
20 times with 15% more work in one benchmark, another in each run. Finished runs are kept in FOLDER and are not made
again, so it can be stopped, or told to make only so many RUNS, and go on later.
"""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import perflab

RUNS = 20
BENCHMARKS = "interpret", "softmax", "matmul", "sort", "stream", "parse"
# Each function does 20 equal pieces of work, and a slowed one 23.
LIBRARY = """import json

import numpy as np

PIECES = {pieces}


def interpret(n):
    return [sum(i * i % 7 for i in range(n)) for _ in range(PIECES["interpret"])][-1]


def softmax(x):
    for _ in range(PIECES["softmax"]):
        e = np.exp(x - x.max(axis=1, keepdims=True))
        e /= e.sum(axis=1, keepdims=True)


def matmul(a):
    for _ in range(PIECES["matmul"]):
        a @ a


def sort(x):
    for _ in range(PIECES["sort"]):
        np.sort(x)


def stream(x):
    for _ in range(PIECES["stream"]):
        np.add(x, 1, out=x)


def parse(text):
    for _ in range(PIECES["parse"]):
        json.loads(text)
"""
ARGUMENTS = {
    "interpret": "300",
    "softmax": "rng.random((32, 256), np.float32)",
    "matmul": "rng.random((128, 128), np.float32)",
    "sort": "rng.random(4000)",
    "stream": "rng.random(1 << 19, np.float32)",
    "parse": "json.dumps([{'id': n, 'name': str(n)} for n in range(50)])",
}
HEADER = """import json
from functools import partial

import library
import numpy as np

rng = np.random.default_rng(0)
"""


def one_run(folder, slowed):
    for side in ("old", "new"):
        pieces = {name: 23 if (side, name) == ("new", slowed) else 20 for name in BENCHMARKS}
        (folder / side).mkdir(parents=True, exist_ok=True)
        (folder / side / "library.py").write_text(LIBRARY.format(pieces=pieces))
    functions = [f"def bench_{name}():\n    return partial(library.{name}, {ARGUMENTS[name]})\n" for name in BENCHMARKS]
    (folder / "benchmarks.py").write_text("\n\n".join([HEADER, *functions]))
    command = [sys.executable, "-m", "perflab", "gate", folder / "benchmarks.py", "--out", folder]
    start = time.monotonic()
    finished = subprocess.run([*command, "--old", folder / "old", "--new", folder / "new"], capture_output=True)
    return {"status": finished.returncode, "seconds": time.monotonic() - start}


def main(folder, most=2 * RUNS):
    left, outcomes = int(most), {"identical code": [], "one benchmark 15% slower": []}
    for number in range(RUNS):
        for kind, slowed in zip(outcomes, (None, BENCHMARKS[number % len(BENCHMARKS)]), strict=True):
            record = Path(folder, f"{number}-{slowed or 'identical'}", "outcome.json").absolute()
            if not record.exists() and (left := left - 1) >= 0:
                record.write_text(json.dumps(one_run(record.parent, slowed)))
            if record.exists():
                table = perflab.compare(record.with_name("old.jsonl"), record.with_name("new.jsonl")).table
                table["layer"] = table.layer.str.removeprefix("bench_")
                named = set(table[table.verdict == "slower"].layer)
                changes = list(table[table.layer == slowed].change if slowed else table.change)
                outcomes[kind].append(json.loads(record.read_text()) | {"right": named == {slowed}, "changes": changes})
    for kind, runs in outcomes.items():
        if runs:
            statuses, seconds = [run["status"] for run in runs], [run["seconds"] for run in runs]
            changes = [change for run in runs for change in run["changes"]]
            print(
                f"{kind}, {len(runs)} runs: {statuses.count(0)} no regression, {statuses.count(1)} regression "
                f"({sum(run['right'] for run in runs)} naming just the slowed benchmark), "
                f"{statuses.count(2)} could not compare. Changes from {min(changes):+.1%} to {max(changes):+.1%}. "
                f"A run took {statistics.median(seconds):.0f} s, and at most {max(seconds):.0f} s."
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
