"""Measures the CI gate's error rates on this machine: python -m tests.gate_error_rates FOLDER [BENCH OPTIONS]

Not a test, since it depends on time. It makes 40 runs in separate processes, and keeps them in FOLDER. A slowdown
is planted by multiplying the second run's samples, in every layer, or in one layer that changes from pair to pair.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from perflab.measure.comparison import compare_measurements
from perflab.measure.records import read_measurements

PAIRS = 20


def slowed(run, layers, factor=1.25):
    return [
        replace(m, rounds=[[factor * seconds for seconds in samples] for samples in m.rounds])
        if m.layer in layers
        else m
        for m in run
    ]


def main(folder, *options):
    runs = []
    for number in range(2 * PAIRS):
        path = Path(folder, f"{number}.jsonl")
        if not path.exists():
            command = [sys.executable, "-m", "perflab", "bench", "resnet18", "--no-peers", "--out", path, *options]
            subprocess.run(command, check=True, capture_output=True)
        runs.append(read_measurements(path))
    layers = list(dict.fromkeys(m.layer for m in runs[0]))
    cases = {
        "identical code": lambda n: [],
        "every layer 25% slower": lambda n: layers,
        "one layer 25% slower": lambda n: [layers[n % len(layers)]],
    }
    for case, planted in cases.items():
        results = [
            compare_measurements(runs[2 * n], slowed(runs[2 * n + 1], planted(n)), threshold=0.1) for n in range(PAIRS)
        ]
        print(f"{case}: {sum(result.verdict == 'regression' for result in results)} alarms in {PAIRS} pairs")


if __name__ == "__main__":
    main(*sys.argv[1:])
